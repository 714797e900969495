"""`type: claude-code`: the transcripts that Claude Code keeps."""

import os
from pathlib import Path
from typing import Any

from spend_watchdog.clients.prices import Pricer
from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import Poll, Source
from spend_watchdog.sources.base.log_source import AgentLogs, AgentSettings, Call, State, text_at
from spend_watchdog.sources.claude_replies import calls_in
from spend_watchdog.sources.claude_totals import CALL_MARKERS, MARKER, SessionTotals, total_in


class ClaudeCodeSettings(AgentSettings):
    vendors = frozenset({"anthropic", "aws", "openrouter"})

    def usual_homes(self) -> list[Path]:
        if chosen := os.environ.get("CLAUDE_CONFIG_DIR"):
            return [Path(chosen).expanduser()]
        return [Path.home() / ".claude", Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "claude"]

    def build(self, config: Config) -> Source:
        return ClaudeCode(self, Pricer(config))


class ClaudeCode(AgentLogs):
    agent = "Claude Code"
    folders = ("projects",)
    keepsakes = ("settings.json", ".credentials.json", ".claude.json", "history.jsonl", "statsig")
    endings = (".jsonl", ".jsonl.record")
    markers = (*CALL_MARKERS, MARKER)
    # A tool's result and a progress report repeat a sub-agent's usage, but that has its own transcript.
    understood = frozenset({"message", "toolUseResult", "cost-state"})

    def __init__(self, settings: AgentSettings, pricer: Pricer) -> None:
        super().__init__(settings, pricer)
        self._totals = SessionTotals(self.tree)

    def calls(self, record: dict[str, Any], state: State, poll: Poll) -> list[Call]:
        if record.get("type") == "cost-state":
            total_in(record)  # Only so that a bad one is reported.
            state["totals of"] = text_at(record, "sessionId")
            return []
        return calls_in(record, state)

    def closing_calls(self, path: str, state: State) -> list[Call]:
        session = state.pop("totals of", None)
        return self._totals.unlogged_calls(path, session) if session and session.replace("-", "").isalnum() else []
