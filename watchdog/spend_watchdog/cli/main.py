"""The `spend-watchdog` command. Each subcommand is imported only when it is used."""

import atexit
import gc
import logging
import sys
from importlib import import_module
from typing import Any

import click

from spend_watchdog.core.errors import Failure, Refusal

# Each is a module in this folder with a click command named `command`.
COMMANDS = [
    "demo",
    "init",
    "check",
    "simulate",
    "drill",
    "install",
    "run",
    "exec",
    "status",
    "report",
    "stop",
    "resume",
    "allow",
    "ack",
]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"spend_watchdog.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        # Collect less often: a start makes many lasting objects, which the default of 700 would scan over and over.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)  # Or Python would take a tenth of a second to free them, just before it exits.
        from spend_watchdog.config.document import ConfigError  # Only now, since it brings in pydantic.

        try:
            return super().invoke(ctx)
        except ConfigError as error:
            click.echo(error, err=True)
            sys.exit(2)
        except (Refusal, Failure) as error:
            click.echo(f"spend-watchdog: {error}", err=True)
            sys.exit(2 if isinstance(error, Refusal) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="spend-watchdog", prog_name="spend-watchdog", message="%(prog)s %(version)s")
def main() -> None:
    """Stops runaway AI agents from spending their owners' money.

    \b
    Example:
      spend-watchdog demo                       see it work, with no account
      spend-watchdog exec --spend 2 -- codex    limit one run, with no config
      spend-watchdog init                       write a config for this host
      spend-watchdog run                        keep watch

    Exit status: 0 fine, 1 something does not work, 2 bad usage or config, 3 a limit is crossed.
    """
    logging.getLogger().addHandler(logging.NullHandler())  # Only commands that ask for a log get one.
