from pathlib import Path

import click

from spend_watchdog.cli.common import config_option, load_config
from spend_watchdog.cli.resume import finish, who
from spend_watchdog.core.inbox import AllowRequest
from spend_watchdog.daemon import offline


@click.command("allow")
@click.argument("rule")
@click.argument("amount")
@click.option("--value", metavar="V", help="Under `each`: only this key, session or other label value.")
@config_option
def command(rule: str, amount: str, value: str | None, path: Path | None) -> None:
    """Raise a limit for this day, week or month.

    For a `per` rule that has not tripped. AMOUNT is in the rule's own unit: dollars, tokens or calls. Once
    it has tripped, use resume --allow.

    \b
    Example:
      spend-watchdog allow daily 20
      spend-watchdog allow per-key 50 --value research
    """
    config = load_config(path, secrets=False, alerts=False)
    finish(offline.submit(config, AllowRequest(rule, amount, value, by=who())))
