import getpass
import os
import sys
from contextlib import suppress
from pathlib import Path

import click

from spend_watchdog.cli.common import config_option, load_config
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import Reply, ResumeRequest
from spend_watchdog.core.text import safe
from spend_watchdog.daemon import offline, stranded


@click.command("resume")
@click.argument("rules", nargs=-1, metavar="[RULE]...")
@click.option("--all", "everything", is_flag=True, help="Every rule that has tripped.")
@click.option("--value", metavar="V", help="Under `each`: only this key, model or other label value.")
@click.option("--allow", metavar="AMOUNT", help="For a `per` rule: how much more it may use in this period.")
@config_option
def command(rules: tuple[str, ...], everything: bool, value: str | None, allow: str | None, path: Path | None) -> None:
    """Lift the stops of tripped rules.

    It restores what the watchdog changed, and starts nothing but a kubernetes target's pods. Spend from before
    now does not trip these rules again.

    \b
    Example:
      spend-watchdog resume burst
      spend-watchdog resume daily --allow 20
    """
    if bool(rules) == everything:
        raise click.UsageError("name the rules to resume, or give --all")
    request = ResumeRequest(rules, value and safe(value, 200), allow, by=who())
    config = load_config(path, secrets=False, alerts=False)
    reply = offline.submit(config, request)
    if everything and not value and reply.status == 0:
        reply = stranded.restore(config, reply)
    finish(reply)


def finish(reply: Reply) -> None:
    """Print the engine's reply, and exit with its status."""
    if reply.status == 2:
        raise Refusal("\n".join(reply.lines))
    click.echo("\n".join(reply.lines))
    sys.exit(reply.status)


def who() -> str:
    with suppress(KeyError, OSError):
        return os.environ.get("SUDO_USER") or getpass.getuser()
    return ""
