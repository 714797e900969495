"""Options and output that commands share."""

import json
import os
from pathlib import Path

import click

from spend_watchdog.config import locations
from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load
from spend_watchdog.config.settings import Config

config_option = click.option(
    "-c",
    "--config",
    "path",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Default: $SPEND_WATCHDOG_CONFIG, else spend-watchdog/config.yaml in ~/.config (not for root), else in /etc.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def load_config(given: Path | None, *, secrets: bool, alerts: bool = True) -> Config:
    path = locations.existing_config(given)
    if given is None and not os.path.lexists(path):
        if os.geteuid() and locations.SYSTEM_CONFIG.parent.is_dir():
            raise ConfigError(f"{path}: there is no config here. For the system service, use sudo")
        raise ConfigError(
            f"{path}: there is no config here. Write one with spend-watchdog init, or name another with --config"
        )
    return load(path, secrets=secrets, alerts=alerts)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
