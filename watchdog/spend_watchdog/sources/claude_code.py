"""`type: claude-code`: the transcripts that Claude Code keeps.

One reply is logged as many lines, and again in every fork, side conversation and resumed session.
All of them carry its message id, and the largest counts.
"""

import os
from pathlib import Path
from typing import Any

from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import Poll, Source
from spend_watchdog.core.units import DOLLAR
from spend_watchdog.providers.prices import Pricer
from spend_watchdog.sources.agent_logs import AgentLogs, AgentSettings, Call, State, text_at, time_of
from spend_watchdog.sources.anthropic_usage import Usage
from spend_watchdog.sources.counts import Count, Needed

_DEAREST_REPLY = 10_000


class ClaudeCodeSettings(AgentSettings):
    vendors = frozenset({"anthropic", "aws", "openrouter"})

    def usual_homes(self) -> list[Path]:
        if chosen := os.environ.get("CLAUDE_CONFIG_DIR"):
            return [Path(chosen).expanduser()]
        return [Path.home() / ".claude", Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "claude"]

    def build(self, config: Config) -> Source:
        return ClaudeCode(self, Pricer(config))


class _Iteration(Usage):
    input_tokens: Count = 0
    type: str | None = None
    model: str | None = None


class _Usage(Usage):
    input_tokens: Needed
    iterations: list[_Iteration] | None = None


class ClaudeCode(AgentLogs):
    agent = "Claude Code"
    folders = ("projects",)
    keepsakes = ("settings.json", ".credentials.json", ".claude.json", "history.jsonl", "statsig")
    markers = (b'"usage"',)

    def calls(self, record: dict[str, Any], state: State, poll: Poll) -> list[Call]:
        # A tool's result can hold a sub-agent's usage too, but that has its own transcript.
        message = record.get("message")
        if not isinstance(message, dict) or message.get("usage") is None:
            return []
        if (model := text_at(message, "model")) == "<synthetic>":
            return []
        usage, time = _Usage.model_validate(message["usage"]), time_of(record)
        counts = usage.counts(usage.input_tokens)
        id = text_at(message, "id") or text_at(record, "requestId") or text_at(record, "uuid") or f"{time} {counts}"
        # The first folder of the session, since the agent moves about as it works.
        project = state["project"] = state.get("project") or text_at(record, "cwd")
        cost = record.get("costUSD")
        logged = round(cost * DOLLAR) if isinstance(cost, float | int) and 0 < cost < _DEAREST_REPLY else 0
        calls = [Call(id, time, project, model, counts, usage.variant, logged)]
        for index, part in enumerate(usage.iterations or ()):
            if part.type == "advisor_message":  # The other kinds are in the reply's own counts.
                calls.append(Call(f"{id} advisor {index}", time, project, part.model, part.counts(part.input_tokens)))
        return calls
