"""Finds the calls, such as web searches, that Claude Code logs nowhere but in a session's totals.

It writes a `cost-state` line at each exit. The totals run on through resumes and into forks, and keep
their `startTime` as they do. What they hold beyond the logged calls is worked out from the files alone:
a tally in the memo would lack the calls that were never read, and those would then count as new.
"""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from spend_watchdog.clients.usage import anthropic
from spend_watchdog.clients.usage.fields import as_object
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_files import LogTree, Stamp
from spend_watchdog.sources.base.log_source import Call, State, parse, text_at, time_of
from spend_watchdog.sources.base.skimming import Bookmark, Marked
from spend_watchdog.sources.claude_replies import calls_in

MARKER = b'"cost-state"'
CALL_MARKERS = (b'"usage"', b'"model_call"')

Counts = Counter[tuple[str, str]]  # By model and unit. No unit is a part of another.


@dataclass
class _Total:
    started: float  # When the count began.
    counts: Counts
    until: float = math.inf  # Just before the session went on after it.


class SessionTotals:
    def __init__(self, tree: LogTree) -> None:
        self._tree = tree
        self._cache: dict[str, tuple[Stamp, list[_Total]]] = {}  # By path. One folder may hold thousands of logs.

    def unlogged_calls(self, path: str, session: str) -> list[Call]:
        """For each total in a log, a call for each model that used more than the session's logs show."""
        totals, own, copied = _read_session(path, session, self._tree)
        found: list[Call] = []
        accounted: dict[float, Counts] = {}  # By start: what a fork inherited, and what earlier totals gave.
        since = 0.0
        for total in totals:
            logged = _covered_by(total, own)
            if total.started not in accounted:
                rest = _beyond(total.counts, _sum(logged))
                accounted[total.started] = self._inherited(total, path) if rest else Counter()
                if not accounted[total.started] and any(call.time >= total.started for call in copied):
                    # A fork whose parent left no total. Its own share cannot be told before its next one.
                    accounted[total.started] = total.counts - _sum(logged)
            rest = _beyond(total.counts, _sum(logged) + accounted[total.started])
            accounted[total.started] += rest
            # When they were made is not known, so they are spread over the run and not piled up at its end.
            times = [call.time for call in logged if call.time >= since] or [max(since, total.started)]
            project = next((call.project for call in (*copied, *own)), None)
            for model in {model for model, _ in rest}:
                id = f"unlogged {total.started} {total.counts.total()} {model}"
                found.append(Call(id, max(times), project, (_usage(model, rest),), span=max(times) - min(times)))
            since = total.until
        return found

    def _inherited(self, total: _Total, path: str) -> Counts:
        """At least what a fork began with: the largest earlier total of the same count in the logs beside it."""
        most: Counts = Counter()
        folder, logs = os.path.dirname(path) + os.sep, self._tree.logs
        if len(self._cache) > len(logs):
            self._cache.clear()
        for log, stamp in logs.items():
            if stamp.written >= total.started and log.startswith(folder) and os.sep not in log[len(folder) :]:
                for other in self._totals_in(log, stamp) if log != path else ():
                    if other.started == total.started and other.counts < total.counts:
                        most |= other.counts
        return most

    def _totals_in(self, path: str, stamp: Stamp) -> list[_Total]:
        if path not in self._cache or self._cache[path][0] != stamp:
            totals = []
            with suppress(OSError):
                for line in _lines(path, (MARKER,)):
                    with suppress(ValueError, OverflowError):
                        totals.append(total_in(parse(line)))
            self._cache[path] = stamp, totals
        return self._cache[path][1]


def _covered_by(total: _Total, calls: Sequence[Call]) -> list[Call]:
    return [call for call in calls if total.started <= call.time <= total.until]


def _read_session(path: str, session: str, tree: LogTree) -> tuple[list[_Total], list[Call], list[Call]]:
    """Its totals, its calls with those of its sub-agents, and the calls that it copied from a parent."""
    folder = os.path.join(os.path.dirname(path), session)
    # The tree may have yet to notice a new log, and the folder may be under another project.
    others = {os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names}
    inside = f"{os.sep}{session}{os.sep}"
    others.update(log for log in tree.logs if inside in log)
    totals: list[_Total] = []
    own: dict[str, Call] = {}
    copied: dict[str, Call] = {}
    for log in (path, *sorted(other for other in others if other.endswith(tree.endings))):
        state: State = {}
        open_totals: list[_Total] = []
        latest = 0.0
        for line in _lines(log, (b'"timestamp"', MARKER)):
            if not (open_totals or any(marker in (line.text or b"") for marker in (MARKER, *CALL_MARKERS))):
                continue
            with suppress(ValueError, OverflowError):  # A bad line is reported when the log is followed.
                record = parse(line)
                if record.get("type") == "cost-state":
                    if log == path and record.get("sessionId") == session:
                        totals.append(total_in(record))
                        open_totals.append(totals[-1])
                    continue
                time = time_of(record)
                while open_totals:
                    open_totals.pop().until = max(latest, math.nextafter(time, 0))
                latest = max(latest, time)
                is_copy = (text_at(record, "requestSessionId") or session) != session
                for call in calls_in(record, state):
                    call.add_to(copied if is_copy else own)
    return totals, list(own.values()), list(copied.values())


def _lines(path: str, markers: Sequence[bytes]) -> Iterator[Marked]:
    with open(path, "rb", buffering=0) as file:
        for lines in Bookmark().skim(file, markers):
            yield from lines


def total_in(record: dict[str, Any]) -> _Total:
    """Raises `ValueError` unless the line is a total that can be read."""
    started, models = record.get("startTime"), record.get("modelUsage")
    if not (isinstance(started, int | float) and isinstance(models, dict)):
        raise ValueError("not a total")
    counts: Counts = Counter()
    for model, value in models.items():
        used = as_object(value)
        usage = {
            "input_tokens": used.get("inputTokens"),
            "cache_read_input_tokens": used.get("cacheReadInputTokens"),
            "cache_creation_input_tokens": used.get("cacheCreationInputTokens"),
            "output_tokens": used.get("outputTokens"),
            "server_tool_use": {"web_search_requests": used.get("webSearchRequests")},
        }
        counts += _counts(anthropic.read({"usage": usage}, model=model).parts[0])
    return _Total(started / 1000, counts)


def _beyond(total: Counts, known: Counts) -> Counts:
    """A model may go by another name in the totals, so no unit's rest exceeds what is left over all models."""
    left: Counter[str] = Counter()
    for (_, unit), count in total.items():
        left[unit] += count
    for (_, unit), count in known.items():
        left[unit] -= count
    rest: Counts = Counter()
    for (model, unit), count in reversed((total - known).most_common()):
        rest[model, unit] = max(0, min(count, left[unit]))
        left[unit] -= rest[model, unit]
    return +rest


def _sum(calls: Sequence[Call]) -> Counts:
    counts: Counts = Counter()
    for call in calls:
        for usage in call.usage:
            counts.update(_counts(usage))
    return counts


def _counts(usage: Usage) -> Counts:
    model = (usage.model or "")[:200].removesuffix("[1m]")
    counts = {unit: count for unit, count in usage.counts.items() if unit != "cache_write_1h_tokens"}
    counts["input_tokens"] -= counts["cache_read_tokens"] + counts["cache_write_tokens"]
    return Counter({(model, unit): count for unit, count in counts.items()})


def _usage(model: str, counts: Counts) -> Usage:
    own = Counter({unit: count for (name, unit), count in counts.items() if name == model})
    own["input_tokens"] += own["cache_read_tokens"] + own["cache_write_tokens"]
    return Usage(model, dict(own), request_size=0)  # It may be many requests, so no long-context price applies.
