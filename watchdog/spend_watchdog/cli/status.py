import sys
import time
from pathlib import Path

import click

from spend_watchdog.cli import display
from spend_watchdog.cli.common import config_option, json_option, load_config, print_json
from spend_watchdog.diagnostics import status
from spend_watchdog.diagnostics.burn import burns


@click.command("status")
@config_option
@json_option
def command(path: Path | None, as_json: bool) -> None:
    """Show sources, rules and open incidents.

    It reads the state folder and contacts nothing. Exits 3 if a rule has tripped, else 1 if no daemon
    runs or something does not work.

    \b
    Example:
      spend-watchdog status --json
    """
    config = load_config(path, secrets=False, alerts=False)
    snapshot = status.status(config)
    if as_json:
        print_json(snapshot.public())
    else:
        display.show(snapshot, burns(config, snapshot, time.time()))
    sys.exit(snapshot.exit_status or int(not snapshot.running))
