from pathlib import Path

import click

from spend_watchdog.cli.common import config_option, load_config
from spend_watchdog.cli.resume import who
from spend_watchdog.core.inbox import AckRequest
from spend_watchdog.daemon import offline


@click.command("ack")
@config_option
def command(path: Path | None) -> None:
    """Silence repeated calls. Stops still hold.

    A new incident, or a stop that fails, rings again.

    \b
    Example:
      spend-watchdog ack
    """
    click.echo("\n".join(offline.submit(load_config(path, secrets=False, alerts=False), AckRequest(who())).lines))
