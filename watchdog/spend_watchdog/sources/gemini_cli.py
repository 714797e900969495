"""`type: gemini-cli`: the chats that Gemini CLI keeps. A reply is written again, under one id, as its tools run.

tmp/PROJECT/.project_root                  the project's folder
tmp/PROJECT/chats/session-DATE-ID.jsonl    a session
tmp/PROJECT/chats/SESSION/ID.jsonl         one of its sub-agents
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from spend_watchdog.clients.usage.fields import FREE, Table, as_object, counts_in
from spend_watchdog.clients.usage.report import unpriced
from spend_watchdog.core.usage import Usage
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
from spend_watchdog.sources.base.log_reader import Block, Bookmark
from spend_watchdog.sources.base.log_source import AgentSettings

# Input includes what was cached. Thoughts are billed as output, and what a built-in tool fetched as input.
_TOKENS: Table = {name: name for name in ("input", "cached", "output", "thoughts", "tool")} | {"total": FREE}


class GeminiCli(LogFormat):
    agent, program = "Gemini CLI", "gemini"
    home_files = ("settings.json", "installation_id", "oauth_creds.json", "GEMINI.md", "antigravity")
    folders, depth = ("tmp",), 3
    outdated = "tmp/*/chats/session-*.json"
    markers = (ANY_USAGE, b'"model"', b'"sessionId"')
    repeats = (b'"toolCalls"', b'"$set"', b'"$patch"', b'"functionResponse"')  # A tool's result may quote usage.
    fields = only("id", "type", "timestamp", "model", "tokens", "sessionId", "startTime", "toolCalls")
    most_bad_lines = 6

    @staticmethod
    def homes(user_home: Path) -> list[Path]:
        return [(folder_in("GEMINI_CLI_HOME") or user_home) / ".gemini"]

    def read_on(self, file: BinaryIO, bookmark: Bookmark, state: State) -> Iterator[Block]:
        folder, chats, inside = str(file.name).rpartition("/chats/")
        if not chats:
            return iter(())
        if "/" in inside:
            state["session"] = inside.partition("/")[0]
        if not state.get("project") and os.path.isfile(marker := os.path.join(folder, ".project_root")):
            with suppress(OSError), open(marker, errors="replace") as named:
                state["project"] = named.read(200).strip()
        return super().read_on(file, bookmark, state)

    def calls(self, record: Record, state: State) -> list[Call]:
        if "session" not in state and (session := text_at(record, "sessionId")):
            state["session"] = session
            state["opened"] = time_of({"timestamp": record.get("startTime")})
        if record.get("tokens") is None:
            # A reply whose counts are still to come has them as null, and one that only holds tool calls has none.
            if "model" in record and "tokens" not in record and "toolCalls" not in record:
                raise ValueError("no counts")
            return []
        if as_object(record["tokens"]).get("input") is None or record["tokens"].get("output") is None:
            raise ValueError("no counts")
        unknown: list[str] = []
        found, time = counts_in(record["tokens"], _TOKENS, "tokens", unknown), time_of(record)
        counts = {
            "input_tokens": found.get("input", 0) + found.get("tool", 0),
            "cache_read_tokens": found.get("cached", 0),
            "output_tokens": found.get("output", 0) + found.get("thoughts", 0),
        }
        usage = Usage(text_at(record, "model"), counts)
        call = Call(text_at(record, "id") or f"{time} {counts}", time, state.get("project"), (usage,))
        call.session, call.opened, call.notices = state.get("session"), state.get("opened"), unpriced(unknown)
        return [call]


class GeminiCliSettings(AgentSettings):
    format = GeminiCli
    providers = ("google",)
    environment = ("GEMINI_CLI_HOME",)
    vendors = frozenset({"google"})
