from pathlib import Path

import click

from spend_watchdog.cli.common import config_option, load_config
from spend_watchdog.cli.resume import finish, who
from spend_watchdog.core.inbox import StopRequest
from spend_watchdog.daemon import offline


@click.command("stop")
@click.argument("rules", nargs=-1, required=True, metavar="RULE...")
@click.option("--value", metavar="V", help="Under `each`: only this key, session or other label value.")
@config_option
def command(rules: tuple[str, ...], value: str | None, path: Path | None) -> None:
    """Trip rules by hand, so that their targets are stopped.

    The stop holds until you resume it. It does not end the daemon.

    \b
    Example:
      spend-watchdog stop burst
      spend-watchdog stop per-key --value research
    """
    config = load_config(path, secrets=False, alerts=False)
    finish(offline.submit(config, StopRequest(rules, value, by=who())))
