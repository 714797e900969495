import os
import shlex
from pathlib import Path

import click

from spend_watchdog.cli.common import config_option
from spend_watchdog.config import locations
from spend_watchdog.core.errors import Failure, Refusal
from spend_watchdog.core.text import safe
from spend_watchdog.install.first_config import FirstConfig, inspect_machine


@click.command("init")
@config_option
def command(path: Path | None) -> None:
    """Write a first config, in dry-run, for what is on this host.

    It looks for coding agents' logs, providers' variables, AWS config and running agents. It contacts
    nothing, copies no secret, and never replaces a file.

    \b
    Example:
      spend-watchdog init
    """
    file = locations.find_config(path).absolute()
    if os.path.lexists(file):
        raise Refusal(f"{file} exists, and is left as it is. Name a new file with --config")
    config = FirstConfig(inspect_machine(file))
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(file, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as made:
            made.write(os.fsencode(config.text()))
    except OSError as error:
        raise Failure(f"cannot write {file}: {error.strerror}") from None
    sudo = "sudo " if file == locations.SYSTEM_CONFIG else ""
    option = f" -c {shlex.quote(str(file))}" if path else ""
    click.echo("\n".join(["Found:", *(f"  {safe(line)}" for line in config.found)]))
    click.echo(f"\nWrote {file}, in dry-run. Set its limits and alerts, then:")
    next_steps = {"check": "see what it reads and would stop", "drill": "test the alerts", "run": "keep watch"}
    for name, why in next_steps.items():
        click.echo(f"  {sudo}spend-watchdog {name + option:{5 + len(option)}}  # {why}")
