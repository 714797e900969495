"""`type: codex`: the rollouts that Codex keeps, each step counted once however often it is logged.

A fork or a sub-agent may begin by replaying its parent's steps, under new times and with no mark at the end:

    parent   10:00:05 total 100    10:00:20 total 250                  10:06:00 total 400
    fork     10:05:00 total 100    10:05:00 total 250    10:05:09 total 400

The fork, made at 10:05:00, is charged only for its third step. Its parent took the first two before then. The parent
reached 400 too, but after the fork, so that is no copy. A replay is always a prefix, so all later steps are its own.
If the parent's log is gone, the replay is taken to be the opening burst: a model needs seconds to answer.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Set
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec

from spend_watchdog.clients.usage import openai
from spend_watchdog.clients.usage.fields import as_object, tier
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_files import Stamp
from spend_watchdog.sources.base.log_format import (
    ANY_USAGE,
    Call,
    LogFormat,
    Record,
    State,
    folder_in,
    only,
    text_at,
    time_of,
)
from spend_watchdog.sources.base.log_reader import records_in
from spend_watchdog.sources.base.log_source import AgentSettings

_UNNAMED = "unnamed"
_BURST_GAP = 1  # Seconds between the steps of a burst, at most.
_LONGEST_BURST = 30
_DEEPEST_SUB_AGENT = 16
_USUAL_NAME = re.compile(r"-([0-9a-f-]{36})\.jsonl$")  # Codex ends a log's name with the id of its session.
_STEP_FIELDS = ("type", "info", "usage", "response_id", "model", "service_tier")
_CONTEXT_FIELDS = ("id", "session_id", "forked_from_id", "source", "cwd", "thread_settings")
_COUNTS = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens")

Tokens = list[int]  # By `_COUNTS`, just as they are logged. Stored charge ids are made of them.


class Step(msgspec.Struct):
    """One call, logged as a `token_count` event, as a `token_usage_record` in newer versions, or as both."""

    key: str  # The same in a replay.
    time: float
    reply: Record  # Holds its `usage`, as a reply of the API does.
    used: Tokens | None
    total: Tokens | None = None  # The session's so far.
    is_record: bool = False


class Codex(LogFormat):
    agent, program = "Codex", "codex"
    home_files = ("config.toml", "auth.json", "history.jsonl", "version.json")
    folders = ("sessions", "archived_sessions")
    markers = (ANY_USAGE, b'"token_', b'"turn_context"', b'"session_meta"', b'"thread_settings_applied"')
    repeats = (b"token_usage",)
    fields = only("type", "timestamp", payload=only(*_STEP_FIELDS, *_CONTEXT_FIELDS, "rate_limits"))

    def __init__(self, logs: Mapping[str, Stamp]) -> None:
        super().__init__(logs)
        self._steps_of = lru_cache(maxsize=8)(self._read_steps)
        self._unindexed: set[str] = set()  # Logs that have appeared or changed since a parent was last looked for.
        self._by_session: defaultdict[str | None, set[str]] = defaultdict(set)

    @staticmethod
    def homes(user_home: Path) -> list[Path]:
        return [folder_in("CODEX_HOME") or user_home / ".codex"]

    def note_changes(self, paths: Set[str]) -> None:
        if paths:
            self._steps_of.cache_clear()
            self._unindexed |= paths

    def can_skip(self, line: bytes) -> bool:
        return b'"type":"response_item"' in line[:80]

    def calls(self, record: Record, state: State) -> list[Call]:
        if (step := _step_in(record)) is None:
            if record.get("type") == "session_meta" and "session" not in state:
                state["root"] = self._root_of(record.get("payload"))
            _note_context(record, state)
            return []
        if not step.is_record:
            self.note_plan(record, bool(text_at(record, "payload", "rate_limits", "plan_type")))
        used = _advance(step, state)
        if used is None or ("parent" in state and self._is_replayed(step, state)) or _is_twin(step, used, state):
            return []
        id = step.key
        if not step.is_record:
            # Siblings can reach equal totals honestly, so a step is known by its session too.
            session = state["session"] = state.get("session") or str(step.time)
            id = f"{state.get('shared with') or session} {state.get('restarts', 0)} {id}"
        model = text_at(record, "payload", "model") or state.get("model")
        reply = step.reply if step.used else {"usage": dict(zip(_COUNTS, used, strict=True))}
        report = openai.read(reply, model=model)
        parts = report.parts
        if not parts[0].variant:
            parts = Usage(model, parts[0].counts, None, tier(state.get("tier") or "default")), *parts[1:]
        call = Call(id, step.time, state.get("project"), parts, report.stated, notices=report.notices)
        call.session = state.get("root") or state.get("session")
        if call.session == state.get("session"):
            call.opened = state.get("opened")
        return [call]

    def _root_of(self, meta: object) -> str | None:
        """The session that a sub-agent works for. A fork that the user made is a session of its own."""
        for _ in range(_DEEPEST_SUB_AGENT):
            if not as_object(as_object(meta).get("source")).get("subagent"):
                break
            if root := text_at(meta, "session_id"):
                return root
            # Older versions name only the parent.
            if not (parent := text_at(meta, "source", "subagent", "thread_spawn", "parent_thread_id")):
                break
            meta = {"id": parent}
            with suppress(OSError):
                meta = _meta_of(path) if (path := self._log_of(parent)) else meta
        return text_at(meta, "id")

    def _is_replayed(self, step: Step, state: State) -> bool:
        """At a fork's first step of its own, `parent` leaves the state, and this is not asked again."""
        forked: float = state.setdefault("opened", step.time)
        last: float = state.get("copied at", forked)
        in_burst = step.time < min(last + _BURST_GAP, forked + _LONGEST_BURST)
        parents = self._steps_of(state["parent"])
        if parents is None or step.key not in parents:
            replayed = parents is None and in_burst
        elif in_burst or step.is_record or parents[step.key] == step.time:
            replayed = True
        else:
            replayed = parents[step.key] <= forked and ("copied" in state or self._opens_replay(step, parents, state))
        if replayed:
            state["copied at"], state["copied"] = max(last, step.time), state.get("copied", 0) + 1
            return True
        if parents is None and state.get("copied", 0) < 2:
            # A slow replay cannot be ruled out. Under the parent's name, its forks at least share one copy.
            state["shared with"] = state["parent"]
        elif parents is None and step.time < forked + _LONGEST_BURST:
            state["copied at"] = step.time  # The replay may only have stalled. If so, the burst goes on.
            return False
        del state["parent"]
        return False

    def _opens_replay(self, step: Step, parents: dict[str, float], state: State) -> bool:
        """A sub-agent with no replay can take the same first step as its parent, but then the others do not follow."""
        earlier = [key for key, time in parents.items() if time <= state["opened"]]
        own = self._steps_of(state["session"])
        if own is None or earlier[-1] in own:
            return True
        return any(key != step.key and abs(own.get(key, 0) - step.time) < _BURST_GAP for key in earlier)

    def _read_steps(self, session: str) -> dict[str, float] | None:
        """When each step was first logged, by its key. None if the session's log is gone, compressed or unreadable."""
        steps: dict[str, float] = {}
        with suppress(OSError):
            if path := self._log_of(session):
                for record in records_in(path, [b'"token_']):
                    with suppress(ValueError):
                        if step := _step_in(record):
                            steps.setdefault(step.key, step.time)
                return steps
        return None

    def _log_of(self, session: str) -> str | None:
        while self._unindexed:
            with suppress(OSError):
                if (path := self._unindexed.pop()) in self.logs:
                    named = _USUAL_NAME.search(path)
                    self._by_session[named[1] if named else text_at(_meta_of(path), "id")].add(path)
        paths = (path for path in self._by_session.get(session, ()) if path in self.logs)
        return max(paths, key=lambda path: self.logs[path].size, default=None)


class CodexSettings(AgentSettings):
    format = Codex
    providers = ("openai",)
    environment = ("CODEX_HOME",)
    vendors = frozenset({"openai", "openrouter"})


def _meta_of(path: str) -> object:
    return next(records_in(path, [b'"session_meta"']), {}).get("payload")


def _step_in(record: Record) -> Step | None:
    payload = as_object(record.get("payload"))
    if record.get("type") == "token_usage_record":
        if (used := _tokens(payload.get("usage"))) is None:
            raise ValueError("no usage")
        time = time_of(record)
        return Step(text_at(payload, "response_id") or f"{time} {used}", time, payload, used, is_record=True)
    if payload.get("type") == "token_count" and isinstance(info := payload.get("info"), dict):
        last = info.get("last_token_usage")
        total, used = _tokens(info.get("total_token_usage")), _tokens(last)
        if total or used:
            time = time_of(record)
            return Step(str(total or (time, used)), time, {"usage": last}, used, total)
    return None


def _tokens(value: object) -> Tokens | None:
    if value is None:
        return None
    if not isinstance(value, dict) or value.get("input_tokens") is None:
        raise ValueError("no input count")
    get = value.get
    counts = [get(_COUNTS[0]) or 0, get(_COUNTS[1]) or 0, get(_COUNTS[2]) or 0, get(_COUNTS[3]) or 0]
    return counts if {*map(type, counts)} == {int} else msgspec.convert(counts, Tokens, strict=False)


def _note_context(record: Record, state: State) -> None:
    payload = record.get("payload")
    if record.get("type") == "session_meta":
        session = text_at(payload, "id")
        if "session" not in state:
            state.update(session=session or text_at(record, "timestamp") or "", project=text_at(payload, "cwd"))
            match payload:
                case {"forked_from_id": str(parent)} if parent:
                    state["parent"] = parent[:200]
                case {"source": {"subagent": {"thread_spawn": spawn}}}:
                    state["parent"] = text_at(spawn, "parent_thread_id") or _UNNAMED
            with suppress(ValueError):
                state["opened"] = time_of(record)
        elif (
            session not in (None, state["session"]) and "total" not in state and state.get("parent") in (None, _UNNAMED)
        ):
            state["parent"] = session  # A replay opens with its parent's own first line.
        return
    if text_at(payload, "type") == "thread_settings_applied" and isinstance(payload, dict):
        payload = payload.get("thread_settings")
        state["tier"] = None
    elif record.get("type") != "turn_context":
        return
    state["model"] = text_at(payload, "model") or state.get("model")
    state["tier"] = text_at(payload, "service_tier") or state.get("tier")
    state["project"] = state.get("project") or text_at(payload, "cwd")


def _advance(step: Step, state: State) -> Tokens | None:
    """What a step used, or None if it only says again what the last one said."""
    if step.total is None:
        repeated = step.key == state.get("record")
        state["record"] = step.key
        return None if repeated else step.used
    before, then = state.get("total"), state.get("time", 0)
    fell = before and step.total[0] < before[0]
    # A count that began again may pass the same totals. Any other fall is an old step said again.
    fresh = step.used in (None, step.total)
    if fell and not fresh and "record" in state:
        return None  # It was counted under its record's id, so the ledger would take it for new.
    state["total"], state["time"] = step.total, max(then, step.time)
    if before == step.total:
        return None
    if fell:
        if fresh and step.time > then:
            state["restarts"] = state.get("restarts", 0) + 1
        before = None
    if step.used or (before is None and "parent" in state):  # A fork's first total may be inherited.
        return step.used
    return [max(0, now - was) for now, was in zip(step.total, before or [0] * len(step.total), strict=True)]


def _is_twin(step: Step, used: Tokens, state: State) -> bool:
    """Whether the step was counted already, from its line of the other kind. Either may come first."""
    if step.is_record:
        if state.pop("lone event", None) == used:
            return True
        state["lone records"] = state.get("lone records", 0) + 1
    elif state.get("lone records"):
        state["lone records"] -= 1
        return True
    else:
        state["lone event"] = used
    return False
