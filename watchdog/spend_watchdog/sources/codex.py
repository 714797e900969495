"""`type: codex`: the rollouts that Codex keeps, each step counted once however often it is logged."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from spend_watchdog.clients.prices import Pricer
from spend_watchdog.clients.usage import openai
from spend_watchdog.clients.usage.fields import tier
from spend_watchdog.clients.usage.report import Report
from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import Poll, Source
from spend_watchdog.sources.base.log_source import AgentLogs, AgentSettings, Call, State, text_at, time_of
from spend_watchdog.sources.codex_replays import Replays
from spend_watchdog.sources.codex_steps import MARKER, Step, Tokens, step_in

_UNNAMED = "unnamed"


class CodexSettings(AgentSettings):
    vendors = frozenset({"openai", "openrouter"})

    def usual_homes(self) -> list[Path]:
        return [Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser()]

    def build(self, config: Config) -> Source:
        return Codex(self, Pricer(config))


class Codex(AgentLogs):
    agent = "Codex"
    folders = ("sessions", "archived_sessions")
    keepsakes = ("config.toml", "auth.json", "history.jsonl", "version.json")
    markers = (MARKER, b'"turn_context"', b'"session_meta"', b'"thread_settings_applied"')
    understood = frozenset({"token_usage_record", "latest_token_usage_record", "total_token_usage", "last_token_usage"})

    def __init__(self, settings: AgentSettings, pricer: Pricer) -> None:
        super().__init__(settings, pricer)
        self._replays = Replays(self.tree)

    def calls(self, record: dict[str, Any], state: State, poll: Poll) -> list[Call]:
        if (step := step_in(record)) is None:
            _note_context(record, state)
            return []
        used = _advance(step, state)
        if used is None or self._replays.is_copy(step, state, poll) or _is_twin(step, used, state):
            return []
        id = step.mark
        if not step.is_record:
            # Siblings can reach equal totals honestly, so a step is known by its session too.
            session = state["session"] = state.get("session") or str(step.time)
            id = f"{state.get('shared with') or session} {state.get('restarts', 0)} {id}"
        report = step.report or _report_of(used)
        own, *others = report.parts
        model = text_at(record, "payload", "model") or state.get("model")
        own = own._replace(model=model, variant=own.variant or tier(state.get("tier") or "default"))
        return [Call(id, step.time, state.get("project"), (own, *others), report.stated, notices=report.notices)]


def _report_of(used: Tokens) -> Report:
    """For a step that is known only by the growth of the session's total."""
    names = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens")
    return openai.read({"usage": dict(zip(names, used, strict=True))})


def _note_context(record: dict[str, Any], state: State) -> None:
    payload = record.get("payload")
    if record.get("type") == "session_meta":
        session = text_at(payload, "id")
        if "session" not in state:
            state.update(session=session or text_at(record, "timestamp") or "", project=text_at(payload, "cwd"))
            if parent := text_at(payload, "forked_from_id") or _spawner(payload):
                state["parent"] = parent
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


def _spawner(meta: object) -> str | None:
    match meta:
        case {"source": {"subagent": {"thread_spawn": spawn}}}:
            return text_at(spawn, "parent_thread_id") or _UNNAMED
    return None


def _advance(step: Step, state: State) -> Tokens | None:
    """What a step used, or None if it only says again what the last one said."""
    if step.total is None:
        repeated = step.mark == state.get("record")
        state["record"] = step.mark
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
