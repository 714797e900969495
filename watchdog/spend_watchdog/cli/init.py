import gc
import os
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

import click

from spend_watchdog.cli import display
from spend_watchdog.cli.common import config_option
from spend_watchdog.cli.progress import ProgressLine
from spend_watchdog.config import locations
from spend_watchdog.config.traits import NTFY_VARIABLE
from spend_watchdog.core.errors import Failure, Refusal
from spend_watchdog.core.text import counted, listed, safe
from spend_watchdog.core.units import DOLLAR, dollars
from spend_watchdog.install import first_limits, ntfy
from spend_watchdog.install.first_config import FirstConfig, inspect_machine
from spend_watchdog.simulate.history import limit_in_words


@click.command("init")
@config_option
@click.option("--enforce", is_flag=True, help="Write a config that really stops, rather than one in dry-run.")
@click.option(
    "--ntfy",
    "server",
    metavar="[URL]",
    is_flag=False,
    flag_value=ntfy.PUBLIC_SERVER,
    help="Send alerts to your phone through ntfy: a new topic on ntfy.sh, or on the server or topic given.",
)
def command(path: Path | None, enforce: bool, server: str | None) -> None:
    """Write a first config for what is on this host.

    It looks for coding agents' logs, providers' variables, AWS config and running agents, and chooses limits
    from the last 30 days of those logs. It contacts nothing, copies no secret, and never replaces a file.

    \b
    Example:
      spend-watchdog init
      spend-watchdog init --enforce --ntfy
    """
    file = locations.find_config(path).absolute()
    if os.path.lexists(file):
        raise Refusal(f"{file} exists, and is left as it is. Name a new file with --config")
    machine, topic = inspect_machine(file), None if server is None else ntfy.topic_address(server)
    if topic:
        if os.path.lexists(ntfy.secret_file(file)):
            raise Refusal(f"{ntfy.secret_file(file)} names a topic already. Without --ntfy, that one is used")
        machine = machine._replace(variables=machine.variables | {NTFY_VARIABLE})
    config = FirstConfig(machine)
    click.echo("\n".join(["Found:", *(f"  {safe(line)}" for line in config.found)]))
    gc.disable()  # A month of calls has no reference cycles, and collecting would take a fifth of the time.
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        limits = first_limits.fit(config.text(), file.parent, time.time(), ProgressLine())
        _write_new(file, config.text(limits, enforce=enforce))
        if topic:
            ntfy.secret_file(file).parent.mkdir(mode=0o700, exist_ok=True)
            _write_new(ntfy.secret_file(file), f"{ntfy.apprise_url(topic)}\n")
    except OSError as error:
        raise Failure(f"cannot write in {file.parent}: {error.strerror}") from None
    finally:
        gc.enable()

    click.echo("\n".join(_limit_lines(limits)))
    for warning in limits.warnings:
        display.remark("warning", warning)
    if topic:
        click.echo(f"\nFor alerts on your phone, subscribe to this in the ntfy app, and keep it secret:\n  {topic}")
    elif not config.has_alert:
        click.echo("\nNo alert would tell you of a stop. The file offers a desktop notice, ntfy, Slack and SMS.")
    mode = "in enforce mode" if enforce else "in dry-run, which stops nothing. Change mode to enforce when it suits you"
    click.echo(f"\nWrote {file}, {mode}. Next:")
    click.echo("\n".join(_next_steps(file, named=path is not None, has_past=bool(limits.rules))))


def _write_new(file: Path, text: str) -> None:
    with open(file, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as made:
        made.write(os.fsencode(text))


def _limit_lines(limits: first_limits.FirstLimits) -> Iterator[str]:
    if not limits.rules:
        yield "\nThere is no history to go by, so the limits are guesses."
        return
    yield f"\nLimits, from your spend at API prices on {counted(limits.days, 'day')} of the last {first_limits.DAYS}:"
    width = max(map(len, limits.rules))
    for name, (rule, limit, peak) in limits.rules.items():
        yield f"  {name:{width}}  {limit_in_words(rule, limit * DOLLAR):36}  your peak: {dollars(peak)}"
    if limits.is_thin:
        yield f"That is little to go by, so each is between the usual limit and {first_limits.MOST_RAISE} times it."
    if limits.runaways:
        days = listed([f"{day:%b %d} ({dollars(spent)})" for day, spent in limits.runaways.items()])
        yield f"Left out, as a likely runaway: {days}. If that was ordinary work, raise the limits in the file."
    else:
        yield "If a peak was itself a runaway, lower that limit in the file."
    if limits.raised:
        yield f"Raised, so as not to trip on what is already spent: {listed(limits.raised)}. Lower that later."


def _next_steps(file: Path, *, named: bool, has_past: bool) -> Iterator[str]:
    is_system = file == locations.SYSTEM_CONFIG
    steps = {"simulate --history 30d": "see your past against these limits"} if has_past else {}
    steps["check"] = "see what it reads and would stop"
    steps["install" if is_system else "install --user"] = "keep watch. Without systemd, use run"
    steps["drill"] = "test the alerts and the stops"
    option = f" -c {shlex.quote(str(file))}" if named else ""
    for words, why in steps.items():
        line = f"{words}{option}".ljust(max(map(len, steps)) + len(option))
        yield f"  {'sudo ' if is_system else ''}spend-watchdog {line}  # {why}"
