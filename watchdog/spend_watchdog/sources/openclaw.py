"""`type: openclaw`: the transcripts in the SQLite store of each of OpenClaw's agents. A reply is one row."""

import sqlite3
import sys
from contextlib import suppress
from pathlib import Path

from spend_watchdog.clients.usage.fields import ELSEWHERE, FREE, Table, as_object, counts_in
from spend_watchdog.clients.usage.report import unpriced
from spend_watchdog.core.ports import Notice
from spend_watchdog.core.units import MINUTE
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_format import Call, Record, State, folder_in, seconds, text_at, time_of
from spend_watchdog.sources.base.log_reader import parse
from spend_watchdog.sources.base.log_source import AgentSettings
from spend_watchdog.sources.base.log_store import DEEPEST_SUB_AGENT, Session, StoreFormat, call_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_USAGE: Table = {
    "input": "uncached",
    "cacheRead": "read",
    "cacheWrite": "written",
    "cacheWrite1h": "written 1h",  # A part of the one above.
    "output": "output",
    "cost": ELSEWHERE,
    **dict.fromkeys(("totalTokens", "total", "reasoning", "reasoningTokens", "contextUsage", "cacheTelemetry"), FREE),
}
_LARGEST_EVENT = 4 * 1024 * 1024  # OpenClaw compresses none that is larger.
_LONGEST_CALL = 15 * MINUTE
# A session goes on under a new id after a compaction. A sub-agent's names its parent only by key, which is reused.
_SESSION = """
    SELECT created_at, coalesce(
        iif(reason IN ('compaction', 'recovery'), previous_session_id, NULL),
        (SELECT session_id FROM session_windows WHERE session_key = own.spawned_by AND created_at <= own.created_at
         ORDER BY created_at DESC LIMIT 1)
    ) AS parent FROM session_windows AS own WHERE session_id = ?
"""
_OTHER_AGENT = Notice(
    "usage of another agent",
    "OpenClaw hands some turns to another agent's program, such as Claude Code. "
    "Those are in that agent's own logs, so they count only in a source of its type",
)


class OpenClaw(StoreFormat):
    agent, program = "OpenClaw", "openclaw"
    home_files = ("openclaw.json", "workspace", "state")
    folders, depth = ("agents",), 2
    endings = ("openclaw-agent.sqlite",)
    outdated = "agents/*/sessions/*.jsonl"
    repeats = (b'"toolResult"',)  # It may quote a sub-agent's usage, but that has its own transcript.
    table = "transcript_events"
    columns = """session_id || ' ' || seq || ' ' || created_at AS id, session_id AS session, created_at AS time,
        CAST(event_json AS BLOB) AS json, event_zstd"""

    @staticmethod
    def homes(user_home: Path) -> list[Path]:
        return [folder_in("OPENCLAW_STATE_DIR") or (folder_in("OPENCLAW_HOME") or user_home) / ".openclaw"]

    def data(self, row: sqlite3.Row) -> bytes:
        with suppress(zstd.ZstdError, TypeError):
            return row["json"] or zstd.ZstdDecompressor().decompress(row["event_zstd"], _LARGEST_EVENT)
        return b""

    def session(self, db: sqlite3.Connection, id: str) -> Session:
        root, opened, parent = id, None, id
        with suppress(sqlite3.OperationalError):
            for _ in range(DEEPEST_SUB_AGENT):
                if not (row := db.execute(_SESSION, (parent,)).fetchone()):
                    break
                root, opened, parent = parent, seconds(row["created_at"]), row["parent"]
        query = f"SELECT {self.columns} FROM {self.table} WHERE session_id = ? ORDER BY seq LIMIT 1"
        if first := db.execute(query, (root,)).fetchone():
            return Session(root, text_at(parse(self.data(first)), "cwd"), opened or seconds(first["time"]))
        return Session(root, None, opened)

    def calls(self, record: Record, state: State) -> list[Call]:
        event = as_object(record["data"])
        if "type" not in event or (event["type"] == "message" and not text_at(event, "message", "role")):
            raise ValueError("not an event")
        message = as_object(event.get("message")) or event
        if message.get("role") != "assistant" and (message.get("role") == "toolResult" or "usage" not in message):
            return []
        usage, model = as_object(message.get("usage")), text_at(message, "model")
        if message.get("provider") == "openclaw":
            return []  # Text that OpenClaw wrote itself, such as a copy of what it sent to a chat.
        time = time_of(event)
        if message.get("api") == "cli":
            return [Call(_OTHER_AGENT.key, time, None, (Usage(None, {}),), notices=(_OTHER_AGENT,))]
        if usage.get("input") is None or usage.get("output") is None:
            raise ValueError("no counts")
        unknown: list[str] = []
        found = counts_in(usage, _USAGE, "usage", unknown)
        id = text_at(message, "responseId") or text_at(event, "id") or str(record["id"])
        if isinstance(asked := message.get("timestamp"), int):
            # An edit of the history writes later replies again, as events with new ids and times.
            id = f"{text_at(message, 'responseId') or (model, usage['input'], usage['output'])} {asked}"
            time = min(time, seconds(asked) + _LONGEST_CALL)
        cost = as_object(usage.get("cost")).get("total")
        call = call_of(record, id, time, model, text_at(message, "provider"), found, cost)
        call.notices = unpriced(unknown)
        return [call]


class OpenClawSettings(AgentSettings):
    format = OpenClaw
    providers = ("anthropic", "openai", "google", "openrouter")
    environment = ("OPENCLAW_STATE_DIR", "OPENCLAW_HOME")
    vendors = frozenset({"anthropic", "openai", "google", "aws", "openrouter"})
