import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click

from spend_watchdog.config.values import parse_count, parse_duration, parse_interval, parse_money
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import Measure


def _typed(parse: Callable[[str], float]) -> Callable[[str], float]:
    """Flags are read as the config reads the same values."""

    def convert(text: str) -> float:
        try:
            return parse(text.strip())
        except ValueError as error:
            raise click.BadParameter(f'"{safe(text, 80)}" {error}') from None

    return convert


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--spend", type=_typed(parse_money), metavar="USD", help="The most that it may spend.")
@click.option("--tokens", type=_typed(parse_count), metavar="N", help="The most tokens, in and out.")
@click.option("--calls", type=_typed(parse_count), metavar="N", help="The most calls.")
@click.option("--time", type=_typed(parse_interval), metavar="DURATION", help="The longest that it may run.")
@click.option("--repeats", type=_typed(parse_count), metavar="N", help="Stop when one turn is sent N times in an hour.")
@click.option(
    "--grace", type=_typed(parse_duration), default="5s", metavar="DURATION", help="From SIGTERM to the kill (5s)."
)
@click.option("--allow-unmetered", is_flag=True, help="Let calls through whose cost cannot be counted, such as images.")
@click.option(
    "-c",
    "--config",
    "path",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Use this file's alerts and prices. By default, no file is read.",
)
@click.argument("argv", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(
    spend: int | None,
    tokens: int | None,
    calls: int | None,
    time: float | None,
    repeats: int | None,
    grace: float,
    allow_unmetered: bool,
    path: Path | None,
    argv: tuple[str, ...],
) -> None:
    """Run one agent inside the limits given. Needs no config.

    OPENAI_BASE_URL and ANTHROPIC_BASE_URL point the agent at a gateway, which refuses the call that
    would pass a limit. The agent and all that it started are then stopped, and the exit status is 3.
    Otherwise it is the agent's own.

    \b
    Example:
      spend-watchdog exec --spend 50 --calls 200 --time 1h -- python agent.py
    """
    from spend_watchdog.exec.child import exit_as
    from spend_watchdog.exec.plan import Limits, config_for
    from spend_watchdog.exec.session import run

    given: dict[Measure, int | None] = {"spend": spend, "tokens": tokens, "calls": calls, "repeats": repeats}
    limits = Limits({measure: limit for measure, limit in given.items() if limit}, time, grace, allow_unmetered)
    config = config_for(limits, os.environ, path)
    if not limits.amounts and not time:
        _say("no limit was given, so calls are only counted")
    exit_as(run(config, argv, time, _say))


def _say(text: str) -> None:
    with suppress(OSError):  # A terminal that has gone is no reason to leave the agent running.
        click.echo(f"spend-watchdog: {safe(text)}", err=True)
