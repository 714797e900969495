import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from spend_watchdog.config.values import parse_count, parse_duration, parse_interval, parse_money
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import Measure
from spend_watchdog.exec.hosts import parse_host

T = TypeVar("T")


def _typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Flags are read as the config reads the same values."""

    def convert(text: str) -> T:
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
@click.option("--max-input-tokens", type=_typed(parse_count), metavar="N", help="Refuse a call with a longer context.")
@click.option(
    "--max-tool-output",
    type=_typed(parse_count),
    metavar="N",
    help="Cut the middle out of a tool result over N tokens.",
)
@click.option(
    "--host", "hosts", type=_typed(parse_host), multiple=True, metavar="HOST", help="Meter this HTTPS host too."
)
@click.option("--no-intercept", is_flag=True, help="Set only the base URLs, and no proxy or certificate.")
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
    repeats: int | None,
    no_intercept: bool,
    path: Path | None,
    argv: tuple[str, ...],
    **options: Any,
) -> None:
    """Run one agent inside the limits given. Needs no config.

    The agent's calls to model providers go through a proxy, which refuses the one that would pass a
    limit. The agent and all that it started are then stopped, and the exit status is 3. Otherwise it
    is the agent's own. Connections to other hosts are not decrypted.

    \b
    Examples:
      spend-watchdog exec --spend 2 -- codex
      spend-watchdog exec --spend 50 --calls 200 --time 1h -- python agent.py
    """
    from spend_watchdog.exec.child import exit_as
    from spend_watchdog.exec.plan import Flags, config_for
    from spend_watchdog.exec.session import run

    given: dict[Measure, int | None] = {"spend": spend, "tokens": tokens, "calls": calls, "repeats": repeats}
    flags = Flags({measure: limit for measure, limit in given.items() if limit}, intercept=not no_intercept, **options)
    if flags.hosts and no_intercept:
        raise click.UsageError("--host is metered by the proxy that --no-intercept turns off. Leave one of them out")
    exit_as(run(config_for(flags, os.environ, path), flags, argv))
