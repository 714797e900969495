"""How a sweep's result changes a target's standing in an incident."""

from collections.abc import Sequence

from spend_watchdog.core.ports import Found, Outcome, Sweep, Target
from spend_watchdog.core.state import Stop
from spend_watchdog.core.text import counted, safe

_MOST_LINES = 20


def rehearsed(stop: Stop, target: Target, found: Found) -> None:
    running = [resource.label for resource in found.resources if resource.running]
    stop.state, stop.count, stop.names = "dry-run", len(running), _lines(running, quietly=True)
    stop.summary = f"would {target.verbs[0]} {counted(len(running), *target.nouns)}" if running else ""
    stop.problems, stop.notes = _lines(found.problems), _lines(found.notes)


def revived(sweep: Sweep, found: Found, outcome: Outcome) -> list[str]:
    """The labels of what was held and down, and yet had to be stopped again: someone has switched it back on."""
    stopped = set(outcome.stopped) if sweep.succeeded else set()
    return [resource.label for resource in found.resources if resource.id in sweep.holds and resource.label in stopped]


def enforced(stop: Stop, target: Target, found: Found, outcome: Outcome, revived: Sequence[str]) -> None:
    if stop.state == "dry-run":
        stop.count, stop.names, stop.summary = 0, [], ""
    stop.problems = _lines([*outcome.survivors, *found.problems])
    stop.state = "failed" if stop.problems else "stopped"
    stop.count = max(stop.count + len(outcome.stopped) - len(revived), len(outcome.stopped))
    stop.revived = _lines([*stop.revived, *revived], quietly=True)
    stop.names = _lines([*stop.names, *outcome.stopped[:_MOST_LINES]], quietly=True)
    stop.caveat = safe(outcome.caveat) or stop.caveat
    advised(stop, outcome.hints)
    if outcome.stopped or outcome.survivors or not stop.notes:
        stop.notes = _lines([*outcome.notes, *found.notes])
    if stop.count:
        stop.summary = f"{target.verbs[1]} {counted(stop.count, *target.nouns)}"
    elif down := sum(not resource.running for resource in found.resources):
        stop.summary = f"{counted(down, *target.nouns)} already {target.verbs[1]}"


def advised(stop: Stop, hints: Sequence[str]) -> None:
    stop.hints = _lines([*stop.hints, *hints], most=200, quietly=True)


def _lines(lines: Sequence[str], most: int = _MOST_LINES, quietly: bool = False) -> list[str]:
    unique = list(dict.fromkeys(lines))
    more = [f"and {len(unique) - most:,} more"] if len(unique) > most and not quietly else []
    return [*(safe(line) for line in unique[:most]), *more]
