"""`type: claude-code`: the transcripts that Claude Code keeps.

One reply is logged as many lines, and again in every fork, side conversation and resumed session. All of them carry
its message id. Some calls, such as web searches, show only in the totals that it writes at each exit.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from types import GenericAlias
from typing import BinaryIO

from msgspec.structs import replace

from spend_watchdog.clients.usage import anthropic
from spend_watchdog.clients.usage.fields import as_object, counts_in
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_files import Stamp
from spend_watchdog.sources.base.log_format import (
    ANY_USAGE,
    Call,
    LogFormat,
    Record,
    State,
    folder_in,
    logged_cost,
    only,
    text_at,
    time_of,
)
from spend_watchdog.sources.base.log_reader import Block, Bookmark, records_in
from spend_watchdog.sources.base.log_source import AgentSettings
from spend_watchdog.sources.base.reply_ids import RelayedReplies

_TOTAL_UNITS = {
    "inputTokens": "input_tokens",
    "cacheReadInputTokens": "cache_read_tokens",
    "cacheCreationInputTokens": "cache_write_tokens",
    "outputTokens": "output_tokens",
    "webSearchRequests": "web_searches",
}
_TRANSCRIPTS_KEPT = 16

Counts = Counter[tuple[str, str]]  # By model and unit. Here input leaves out the cache, so that no units overlap.


@dataclass
class _Total:
    """A `cost-state` line. Totals run on through resumes and into forks, and keep `started` as they do."""

    session: str | None
    started: float
    counts: Counts
    until: float = field(default=math.inf, compare=False)  # Just before the session went on after it.


class _Transcript:
    """What one log holds, for setting its calls against its totals."""

    def __init__(self) -> None:
        # By the session that a fork copied them from, or None, and then by id.
        self.calls: defaultdict[str | None, dict[str, Call]] = defaultdict(dict)
        self.totals: list[_Total] = []
        self.read_to = 0  # The offset up to which its log has been added.
        self._latest = 0.0

    @property
    def ends_in_total(self) -> bool:
        """If so, the time of its next line matters, whatever the line is."""
        return bool(self.totals) and self.totals[-1].until == math.inf

    def add(self, record: Record, calls: list[Call]) -> None:
        """Adding a line again changes nothing."""
        if record.get("type") == "cost-state":
            if (total := _total_in(record)) not in self.totals:
                self.totals.append(total)
        elif self.totals and self.ends_in_total and "timestamp" in record:
            went_on = time_of(record)
            for total in self.totals if went_on > self._latest else ():
                total.until = min(total.until, math.nextafter(went_on, 0))
        for call in calls:
            if call.time > self._latest:
                self._latest = call.time
            call.add_to(self.calls[text_at(record, "requestSessionId")])


class ClaudeCode(LogFormat):
    agent, program = "Claude Code", "claude"
    home_files = ("settings.json", ".credentials.json", ".claude.json", "history.jsonl", "statsig")
    folders = ("projects",)
    endings = (".jsonl", ".jsonl.record")
    markers = (ANY_USAGE, b'"usage"', b'"model_call"', b'"cost-state"')
    # A tool's result and a progress report repeat a sub-agent's usage, but that has its own transcript.
    repeats = (b'"toolUseResult"', b'"role":"assistant"', b'"cost-state"')
    fields = only(
        *("type", "timestamp", "cwd", "sessionId", "requestSessionId", "isSidechain", "costUSD"),
        *("requestId", "requestRef", "uuid", "parentUuid", "startTime", "modelUsage"),
        message=only("id", "model", "usage", "requestId", content=GenericAlias(list, only("type")) | str),
        attachment=only("came", sent=only("model")),
        params=only("betas"),
    )

    def __init__(self, logs: Mapping[str, Stamp]) -> None:
        super().__init__(logs)
        self._transcripts: dict[int, _Transcript] = {}  # By inode: the last few logs that were read from their start.
        self._relayed = RelayedReplies()
        self._current: _Transcript | None = None
        self._last_reply: tuple[object, list[Call]] = None, []
        self._sub_agents: defaultdict[str, set[str]] = defaultdict(set)  # Their logs, by session.
        self._unsearched: defaultdict[str, set[str]] = defaultdict(set)  # Logs that may have new totals, by folder.
        self._totals: defaultdict[float, list[tuple[str, Counts]]] = defaultdict(list)  # With their log, by start.

    @staticmethod
    def homes(user_home: Path) -> list[Path]:
        usual = [user_home / ".claude", (folder_in("XDG_CONFIG_HOME") or user_home / ".config") / "claude"]
        return [moved] if (moved := folder_in("CLAUDE_CONFIG_DIR")) else usual

    def recall(self, states: Iterable[State]) -> None:
        self._relayed.recall(states)

    def note_changes(self, paths: Set[str]) -> None:
        for path in paths:
            self._unsearched[os.path.dirname(path)].add(path)
            if folder := path.rpartition("/subagents/")[0]:
                self._sub_agents[os.path.basename(folder)].add(path)

    def read_on(self, file: BinaryIO, bookmark: Bookmark, state: State) -> Iterator[Block]:
        """The calls are kept as they pass, so that the log need not be read again when its totals come."""
        inode = os.fstat(file.fileno()).st_ino
        known = self._transcripts.pop(inode, None)
        self._current, self._last_reply = known if bookmark.offset else _Transcript(), (None, [])
        if self._current:
            self._transcripts[inode] = self._current
        if len(self._transcripts) > _TRANSCRIPTS_KEPT:
            del self._transcripts[next(iter(self._transcripts))]
        yield from super().read_on(file, bookmark, state)
        if self._current:
            self._current.read_to = bookmark.offset

    def can_skip(self, line: bytes) -> bool:
        is_users = line.startswith(b'"message":{"role":"user"', line.find(b'"message":{', 0, 1000))
        return is_users and not (self._current and self._current.ends_in_total)

    def calls(self, record: Record, state: State) -> list[Call]:
        if "params" in record and isinstance(betas := as_object(record["params"]).get("betas"), list):
            self.note_plan(record, any(str(beta).startswith("oauth-") for beta in betas))  # Sent only with a login.
        message = as_object(record.get("message"))
        reply = record.get("requestId"), message.get("id"), message.get("usage")
        if reply == self._last_reply[0]:
            return self._last_reply[1]  # One more block of the same reply, as most lines with usage are.
        calls = _calls_in(record, state, self._relayed)
        if calls and all(reply):
            self._last_reply = reply, calls
        if self._current:
            self._current.add(record, calls)
        return calls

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
        others = {str(log) for log in Path(path).with_name(session).rglob("*") if log.name.endswith(self.endings)}
        others.update(log for log in self._sub_agents.get(session, ()) if log in self.logs)
        main = self._current or _read_transcript(path, self._relayed)
        own: dict[str, Call] = {}
        copied: dict[str, Call] = {}
        for transcript in chain([main], map(self._transcript_of, sorted(others))):
            for maker, calls in transcript.calls.items():
                for call in calls.values():
                    call.add_to(own if maker in (None, session) else copied)
        return [total for total in main.totals if total.session == session], list(own.values()), list(copied.values())

    def _transcript_of(self, path: str) -> _Transcript:
        info = os.stat(path)
        known = self._transcripts.get(info.st_ino)
        return known if known and known.read_to == info.st_size else _read_transcript(path, self._relayed)

    def _inherited(self, total: _Total, path: str) -> Counts:
        """At least what a fork began with: the largest earlier total of the same count in the logs beside it."""
        unsearched = self._unsearched[os.path.dirname(path)]
        for log in unsearched - {path}:
            if log in self.logs and self.logs[log].written >= total.started:
                unsearched.remove(log)
                for other in _totals_in(log):
                    self._totals[other.started].append((log, other.counts))
        most: Counts = Counter()
        for log, counts in self._totals.get(total.started, ()):
            if log != path and log in self.logs and counts < total.counts:
                most |= counts
        return most


class ClaudeCodeSettings(AgentSettings):
    format = ClaudeCode
    providers = ("anthropic",)
    environment = ("CLAUDE_CONFIG_DIR",)
    vendors = frozenset({"anthropic", "aws", "openrouter"})


def _calls_in(record: Record, state: State, relayed: RelayedReplies) -> list[Call]:
    if record.get("type") == "cost-state":
        state["totals of"] = _total_in(record).session
        return []
    if (message := record.get("message")) is None:
        if model := text_at(record, "attachment", "sent", "model"):
            state["model"] = model  # A compaction's model is on one line, and its usage on a later one.
        message = as_object(record.get("attachment")).get("came")
    if not isinstance(message, dict) or message.get("usage") is None or message.get("model") == "<synthetic>":
        return []
    if as_object(message["usage"]).get("input_tokens") is None:
        raise ValueError("no input count")
    report, time = anthropic.read(message, model=state.get("model")), time_of(record)
    id, request = text_at(message, "id"), text_at(record, "requestId") or text_at(message, "requestId")
    if id and not request and "message" in record:
        id = relayed.id_of(record, id, report.parts[0], state)
    id = id or request or text_at(record, "uuid") or f"{time} {report.parts[0].counts}"
    # The first folder of the session, since the agent moves about as it works.
    project = state["project"] = state.get("project") or text_at(record, "cwd")
    # A sub-agent's lines have its root's id. Those that a fork copied stay with the session that made the call.
    session = text_at(record, "requestSessionId" if record.get("requestSessionId") else "sessionId")
    is_root = session == record.get("sessionId") and not record.get("isSidechain")
    opened = state.setdefault("opened", time) if is_root else None
    logged = logged_cost(record["costUSD"]) if "costUSD" in record else 0
    own = Call(id, time, project, report.parts, report.stated, logged, report.notices, 0, session, opened)
    return [own] if len(report.parts) == 1 else _without_advisors(own, report.names)


def _without_advisors(reply: Call, names: tuple[str, ...]) -> list[Call]:
    """An advisor is a call of its own, but a stated cost covers it. Any other part belongs to the reply."""
    parts, advice, covered = [], [], None if reply.stated is None else 0
    for name, part in zip(names, reply.usage, strict=True):
        if name.startswith("advisor"):
            advice.append(
                Call(f"{reply.id} {name}", reply.time, reply.project, (part,), covered, session=reply.session)
            )
        else:
            parts.append(part)
    return [replace(reply, usage=tuple(parts), tokens=sum(part.tokens for part in parts)), *advice]


def _read_transcript(path: str, relayed: RelayedReplies) -> _Transcript:
    transcript = _Transcript()
    state: State = {}
    for record in records_in(path, [b'"timestamp"', b'"cost-state"']):
        with suppress(ValueError, OverflowError):
            transcript.add(record, _calls_in(record, state, relayed))
    return transcript


def _totals_in(path: str) -> list[_Total]:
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
    return _Total(text_at(record, "sessionId"), started / 1000, counts)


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
