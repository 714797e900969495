"""`type: opencode`: the messages in opencode's SQLite store.

A call is one row. It is inserted with counts of zero, and updated in place when the call and its tools have ended.
"""

import sqlite3
from contextlib import suppress
from pathlib import Path

from spend_watchdog.clients.usage.fields import FREE, Table, as_object, counts_in
from spend_watchdog.clients.usage.report import unpriced
from spend_watchdog.sources.base.log_format import Call, Record, State, folder_in, seconds, text_at
from spend_watchdog.sources.base.log_source import AgentSettings
from spend_watchdog.sources.base.log_store import DEEPEST_SUB_AGENT, Session, StoreFormat, call_of

# No token is in two of these.
_TOKENS: Table = {
    "input": "uncached",
    "cache": {"read": "read", "write": "written"},
    "output": "output",
    "reasoning": "reasoning",
    "total": FREE,
}
_ONLY_IN_NEWER_TABLE = """
    SELECT 1 FROM (SELECT session_id, type FROM session_message ORDER BY rowid DESC LIMIT 20) AS newer
    WHERE type = 'assistant' AND NOT EXISTS (SELECT 1 FROM message WHERE session_id = newer.session_id)
"""


class Opencode(StoreFormat):
    agent = program = "opencode"
    folders, depth = ("",), 0
    endings = (".db",)  # A build from another channel, such as Nix's, has its own: opencode-stable.db.
    outdated = "storage/message/*"  # A folder for each session.
    table = "message"
    columns = "id, session_id AS session, time_updated AS time, CAST(data AS BLOB) AS data"

    @staticmethod
    def homes(user_home: Path) -> list[Path]:
        return [(folder_in("XDG_DATA_HOME") or user_home / ".local/share") / "opencode"]

    def data(self, row: sqlite3.Row) -> bytes:
        return row["data"] or b""

    def is_unfinished(self, data: bytes) -> bool:
        return b'"assistant"' in data and b'"completed"' not in data

    def check(self, db: sqlite3.Connection) -> None:
        moved = None
        with suppress(sqlite3.OperationalError):  # Older versions have no such table.
            moved = db.execute(_ONLY_IN_NEWER_TABLE).fetchone()
        if moved:
            raise sqlite3.DataError("its latest replies are not in the table message")

    def session(self, db: sqlite3.Connection, id: str) -> Session:
        found, parent = Session(id), id
        for _ in range(DEEPEST_SUB_AGENT):
            query = "SELECT id, directory, time_created, parent_id FROM session WHERE id = ?"
            if not (row := db.execute(query, (parent,)).fetchone()):
                break
            began, parent = seconds(row["time_created"]), row["parent_id"]
            found = Session(row["id"], row["directory"], began, found.created or began)
        return found

    def calls(self, record: Record, state: State) -> list[Call]:
        message = as_object(record["data"])
        if message.get("role") == "user":
            return []
        tokens, times = as_object(message.get("tokens")), as_object(message.get("time"))
        if tokens.get("input") is None or tokens.get("output") is None:
            raise ValueError("no counts")
        written = seconds(record["time"])
        time = seconds(times["completed"]) if times.get("completed") else written
        if record["created"] and seconds(times.get("created", record["time"])) < record["created"] <= written:
            return []  # A fork begins with copies of its parent's rows, under new ids and with their old times.
        unknown: list[str] = []
        found = counts_in(tokens, _TOKENS, "tokens", unknown)
        model, provider = text_at(message, "modelID"), text_at(message, "providerID")
        call = call_of(record, str(record["id"]), time, model, provider, found, message.get("cost"))
        call.project, call.notices = call.project or text_at(message, "path", "cwd"), unpriced(unknown)
        return [call] if found else []


class OpencodeSettings(AgentSettings):
    format = Opencode
    providers = ("anthropic", "openai", "google", "openrouter")
    environment = ("XDG_DATA_HOME",)
    vendors = frozenset({"anthropic", "openai", "google", "aws", "openrouter"})
