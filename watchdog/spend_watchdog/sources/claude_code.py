"""`type: claude-code`: the transcripts that Claude Code keeps.

One reply is logged as many lines, and again in every fork, side conversation and resumed session. All of them carry
its message id. Some calls, such as web searches, show only in the totals that it writes at each exit.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from spend_watchdog.clients.usage import anthropic
from spend_watchdog.clients.usage.fields import as_object, counts_in, objects
from spend_watchdog.core.units import DOLLAR
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_files import Stamp
from spend_watchdog.sources.base.log_format import (
    ANY_USAGE,
    Call,
    LogFormat,
    Record,
    State,
    folder_in,
    text_at,
    time_of,
)
from spend_watchdog.sources.base.log_reader import EVERY_LINE, records_in
from spend_watchdog.sources.base.log_source import AgentSettings

_DEAREST_REPLY = 10_000  # Dollars.
_TOTAL_UNITS = {
    "inputTokens": "input_tokens",
    "cacheReadInputTokens": "cache_read_tokens",
    "cacheCreationInputTokens": "cache_write_tokens",
    "outputTokens": "output_tokens",
    "webSearchRequests": "web_searches",
}

Counts = Counter[tuple[str, str]]  # By model and unit. Here input leaves out the cache, so that no units overlap.


@dataclass
class _Total:
    """A `cost-state` line. Totals run on through resumes and into forks, and keep `started` as they do."""

    started: float
    counts: Counts
    until: float = math.inf  # Just before the session went on after it.


class ClaudeCode(LogFormat):
    agent, program = "Claude Code", "claude"
    home_files = ("settings.json", ".credentials.json", ".claude.json", "history.jsonl", "statsig")
    folders = ("projects",)
    endings = (".jsonl", ".jsonl.record")
    markers = (ANY_USAGE, b'"usage"', b'"model_call"', b'"cost-state"')
    # A tool's result and a progress report repeat a sub-agent's usage, but that has its own transcript.
    repeats = (b'"toolUseResult"', b'"role":"assistant"', b'"cost-state"')

    @staticmethod
    def homes(user_home: Path) -> list[Path]:
        usual = [user_home / ".claude", (folder_in("XDG_CONFIG_HOME") or user_home / ".config") / "claude"]
        return [moved] if (moved := folder_in("CLAUDE_CONFIG_DIR")) else usual

    def calls(self, record: Record, state: State) -> list[Call]:
        if record.get("type") == "cost-state":
            _total_in(record)  # Only so that a bad one is reported.
            state["totals of"] = text_at(record, "sessionId")
            return []
        attachment = as_object(record.get("attachment"))
        if model := text_at(attachment, "sent", "model"):
            state["model"] = model  # A compaction's model is on one line, and its usage on a later one.
        message = as_object(record.get("message") or attachment.get("came"))
        if message.get("usage") is None or message.get("model") == "<synthetic>":
            return []
        if as_object(message["usage"]).get("input_tokens") is None:
            raise ValueError("no input count")
        report, time = anthropic.read(message, model=state.get("model")), time_of(record)
        id = _reply_id(record, message, report.parts[0], state)
        # The first folder of the session, since the agent moves about as it works.
        project = state["project"] = state.get("project") or text_at(record, "cwd")
        cost = record.get("costUSD")
        logged = round(cost * DOLLAR) if isinstance(cost, float | int) and 0 < cost < _DEAREST_REPLY else 0
        # An advisor is a call of its own, but a stated cost covers it. Any other part belongs to the reply.
        parts = dict(zip(report.names, report.parts, strict=True))
        covered = None if report.stated is None else 0
        advisors = [name for name in parts if name.startswith("advisor")]
        call = Call(id, time, project, (), session=_session(record, time, state), opened=state.get("opened"))
        advice = [call._replace(id=f"{id} {name}", usage=(parts.pop(name),), stated=covered) for name in advisors]
        own = call._replace(usage=tuple(parts.values()), stated=report.stated, logged=logged, notices=report.notices)
        return [own, *advice]

    def closing_calls(self, path: str, state: State) -> list[Call]:
        """For each total in a log, a call for each model that used more than the session's logs show."""
        if not (session := state.pop("totals of", None)) or not session.replace("-", "").isalnum():
            return []
        totals, own, copied = self._read_session(path, session)
        project = next((call.project for call in (*copied, *own)), None)
        found: list[Call] = []
        accounted: dict[float, Counts] = {}  # By start: what a fork inherited, and what earlier totals gave.
        since = 0.0
        for total in totals:
            calls = [call for call in own if total.started <= call.time <= total.until]
            logged = _counts_of(calls)
            if total.started not in accounted:
                accounted[total.started] = self._inherited(total, path) if _beyond(total.counts, logged) else Counter()
                if not accounted[total.started] and any(call.time >= total.started for call in copied):
                    # A fork whose parent left no total. Its own share cannot be told before its next one.
                    accounted[total.started] = total.counts - logged
            rest = _beyond(total.counts, logged + accounted[total.started])
            accounted[total.started] += rest
            # When they were made is not known, so they are spread over the run and not piled up at its end.
            times = [call.time for call in calls if call.time >= since] or [max(since, total.started)]
            for model in {model for model, _ in rest}:
                id = f"unlogged {total.started} {total.counts.total()} {model}"
                span = max(times) - min(times)
                found.append(Call(id, max(times), project, (_usage(model, rest),), span=span, session=session))
            since = total.until
        return found

    def _read_session(self, path: str, session: str) -> tuple[list[_Total], list[Call], list[Call]]:
        """Its totals, its calls with those of its sub-agents, and the calls that it copied from a parent."""
        # A new log may be missing from `logs`, and the session's folder may be under another project.
        others = {str(log) for log in Path(path).with_name(session).rglob("*")}
        others.update(log for log in self.logs if f"{os.sep}{session}{os.sep}" in log)
        totals: list[_Total] = []
        own: dict[str, Call] = {}
        copied: dict[str, Call] = {}
        for log in (path, *sorted(other for other in others if other.endswith(self.endings))):
            state: State = {}
            ended, latest = len(totals), 0.0
            for record in records_in(log, EVERY_LINE):
                with suppress(ValueError, OverflowError):
                    if record.get("type") == "cost-state":
                        if log == path and record.get("sessionId") == session:
                            totals.append(_total_in(record))
                        continue
                    time = time_of(record)
                    for total in totals[ended:]:
                        total.until = max(latest, math.nextafter(time, 0))
                    ended, latest = len(totals), max(latest, time)
                    for call in self.calls(record, state):
                        call.add_to(own if record.get("requestSessionId") in (None, session) else copied)
        return totals, list(own.values()), list(copied.values())

    def _inherited(self, total: _Total, path: str) -> Counts:
        """At least what a fork began with: the largest earlier total of the same count in the logs beside it."""
        most: Counts = Counter()
        for log, stamp in self.logs.items():
            if stamp.written >= total.started and log != path and os.path.dirname(log) == os.path.dirname(path):
                for other in _totals_in(log, stamp):
                    if other.started == total.started and other.counts < total.counts:
                        most |= other.counts
        return most


class ClaudeCodeSettings(AgentSettings):
    format = ClaudeCode
    providers = ("anthropic",)
    environment = ("CLAUDE_CONFIG_DIR",)
    vendors = frozenset({"anthropic", "aws", "openrouter"})


def _session(record: Record, time: float, state: State) -> str | None:
    """A sub-agent's lines have its root's id. Those that a fork copied stay with the session that made the call."""
    session = text_at(record, "sessionId")
    maker = text_at(record, "requestSessionId") or session
    if maker == session and not record.get("isSidechain"):
        state.setdefault("opened", time)
    return maker


def _reply_id(record: Record, message: dict[str, Any], usage: Usage, state: State) -> str:
    message_id, request_id = text_at(message, "id"), text_at(record, "requestId") or text_at(message, "requestId")
    if request_id or not message_id:
        return message_id or request_id or text_at(record, "uuid") or f"{time_of(record)} {usage.counts}"
    # With no request id, this came through a relay, and some relays give every reply the same message id.
    line = {
        "message": message_id,
        "request": text_at(record, "requestRef"),
        "uuid": text_at(record, "uuid"),
        "time": time_of(record),
        "input": usage.counts["input_tokens"],
        "output": usage.counts["output_tokens"],
    }
    id, last = message_id, state.get("last line", {})
    if last.get("message") == message_id:
        id = last["id"] if _continues(record, line, last) else f"{message_id} {line['uuid'] or line['time']}"
    state["last line"] = line | {"id": id}
    return id


def _continues(record: Record, line: dict[str, Any], last: dict[str, Any]) -> bool:
    """Whether a line is one more block of the last line's reply. In doubt it is, so that none counts twice."""
    if line["request"] and last["request"]:
        return bool(line["request"] == last["request"])
    follows_at_once = last["uuid"] and last["uuid"] == record.get("parentUuid")
    # The result of one tool can be logged before the same reply's call of the next.
    calls_a_tool = any(block.get("type") == "tool_use" for block in objects(record["message"].get("content"))[:1])
    same_line = (line["uuid"], line["time"]) == (last["uuid"], last["time"])
    has_grown = line["output"] > last["output"]
    return bool(line["input"] == last["input"] and (follows_at_once or calls_a_tool or same_line or has_grown))


@lru_cache(maxsize=8192)
def _totals_in(path: str, stamp: Stamp) -> list[_Total]:
    """`stamp` makes the cache miss once the log has changed."""
    totals = []
    with suppress(OSError):
        for record in records_in(path, [b'"cost-state"']):
            with suppress(ValueError, OverflowError):
                totals.append(_total_in(record))
    return totals


def _total_in(record: Record) -> _Total:
    started, models = record.get("startTime"), record.get("modelUsage")
    if not (isinstance(started, int | float) and isinstance(models, dict)):
        raise ValueError("not a total")
    counts: Counts = Counter()
    for model, used in models.items():
        for unit, count in counts_in(used, _TOTAL_UNITS, "modelUsage", []).items():
            counts[model[:200].removesuffix("[1m]"), unit] += count
    return _Total(started / 1000, counts)


def _counts_of(calls: Iterable[Call]) -> Counts:
    counts: Counts = Counter()
    for usage in (usage for call in calls for usage in call.usage):
        model = (usage.model or "")[:200].removesuffix("[1m]")
        for unit in _TOTAL_UNITS.values():
            counts[model, unit] += usage.counts[unit]
        counts[model, "input_tokens"] -= usage.counts["cache_read_tokens"] + usage.counts["cache_write_tokens"]
    return counts


def _beyond(total: Counts, known: Counts) -> Counts:
    """A model may go by another name in the totals, so no unit's rest exceeds what is left over all models."""
    rest: Counts = Counter()
    for (model, unit), count in reversed((total - known).most_common()):
        left = sum(total[key] - known[key] - rest[key] for key in {*total, *known} if key[1] == unit)
        rest[model, unit] = max(0, min(count, left))
    return +rest


def _usage(model: str, counts: Counts) -> Usage:
    own = {unit: counts[model, unit] for unit in _TOTAL_UNITS.values()}
    own["input_tokens"] += own["cache_read_tokens"] + own["cache_write_tokens"]
    return Usage(model, own, request_size=0)  # It may be many requests, so no long-context price applies.
