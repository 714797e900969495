"""Writes calls in the shapes that opencode, OpenClaw and Gemini CLI do. Each costs $0.25 as it stands."""

import json
import sqlite3
from itertools import count

from tests.support.agent_logs import PROMPT, append, stamp


class Store:
    """Its connection stays open, as a running agent's does."""

    def __init__(self, home, now):
        self.home, self.now, self.path = home, now, home / self.name
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._numbers = count(1)
        self.start()
        self.db.executescript(f"PRAGMA journal_mode = WAL; {self.schema}")
        self.session("s1")

    def start(self):
        self.db = sqlite3.connect(self.path, isolation_level=None, timeout=0)
        self.db.execute("PRAGMA synchronous = OFF")

    def close(self):
        self.db.close()


class Opencode(Store):
    kind, name, table = "opencode", "opencode.db", "message"
    schema = """
        CREATE TABLE message (id TEXT PRIMARY KEY, session_id, time_created, time_updated, data);
        CREATE TABLE session (id TEXT PRIMARY KEY, parent_id, directory, time_created);
        CREATE TABLE session_message (id TEXT PRIMARY KEY, session_id, type, data);
    """

    def session(self, id, parent=None, folder="/work/app", ago=600):
        self.db.execute("INSERT INTO session VALUES (?, ?, ?, ?)", (id, parent, folder, (self.now() - ago) * 1000))

    def spend(self, session="s1", input=50_000, id=None, counted_as="input", **fields):
        """With `id`, that row is updated. With no input, the call has only begun."""
        id, now = id or f"msg_{next(self._numbers)}", int(self.now() * 1000)
        data = {
            "role": "assistant",
            "modelID": "claude-opus-4-8",
            "providerID": "anthropic",
            "cost": 0,
            "tokens": {counted_as: input, "output": 0, "reasoning": 0, "cache": {"write": 0, "read": 0}},
            "time": {"created": now} | ({"completed": now} if input else {}),
            "note": PROMPT,
        }
        update = "ON CONFLICT DO UPDATE SET data = excluded.data, time_updated = excluded.time_updated"
        row = id, session, now, now, json.dumps(data | fields)
        self.db.execute(f"INSERT INTO message VALUES (?, ?, ?, ?, ?) {update}", row)
        return id


class OpenClaw(Store):
    kind, name, table = "openclaw", "agents/main/agent/openclaw-agent.sqlite", "transcript_events"
    schema = """
        CREATE TABLE transcript_events (session_id, seq, event_json, created_at, event_zstd, PRIMARY KEY (session_id, seq));
        CREATE TABLE session_windows (session_id PRIMARY KEY, session_key, created_at, spawned_by, reason, previous_session_id);
    """  # noqa: E501

    def session(self, id, parent=None, folder="/work/app", ago=600):
        row = id, f"agent:{id}", (self.now() - ago) * 1000, parent and f"agent:{parent}"
        self.db.execute("INSERT INTO session_windows VALUES (?, ?, ?, ?, NULL, NULL)", row)
        self.event(id, type="session", cwd=folder)

    def event(self, session, **fields):
        number = next(self._numbers)
        event = json.dumps({"id": f"e{number}", "timestamp": stamp(self.now()), **fields})
        row = session, number, event, int(self.now() * 1000)
        self.db.execute("INSERT INTO transcript_events VALUES (?, ?, ?, ?, NULL)", row)

    def spend(self, session="s1", input=50_000, counted_as="input", **fields):
        message = {
            "role": "assistant",
            "content": [{"type": "text", "text": PROMPT}],
            "provider": "anthropic",
            "model": "claude-opus-4-8",
            "responseId": f"msg_{next(self._numbers)}",
            "timestamp": int(self.now() * 1000),
            "usage": {counted_as: input, "output": 0, "totalTokens": input, "cost": {"total": 0}},
        }
        self.event(session, type="message", message=message | fields)
        return message


class GeminiCli:
    kind = "gemini-cli"

    def __init__(self, home, now):
        self.home, self.now, self.logs = home, now, {}
        self._numbers = count(1)
        self.session("s1")

    def session(self, id, parent=None, folder="/work/app", ago=600):
        project = self.logs[parent].parent.parent if parent else self.home / "tmp" / folder.rpartition("/")[2]
        self.logs[id] = project / "chats" / (f"{parent}/{id}.jsonl" if parent else f"session-2026-03-10-{id}.jsonl")
        append(self.logs[id], {"sessionId": id, "startTime": stamp(self.now() - ago), "projectHash": "9c2f"})
        if not parent:
            (project / ".project_root").write_text(folder)

    def spend(self, session="s1", input=125_000, counted_as="input", **fields):
        tokens = {counted_as: input, "output": 0, "cached": 0, "thoughts": 0, "tool": 0, "total": input}
        line = {"id": f"m{next(self._numbers)}", "timestamp": stamp(self.now()), "type": "gemini", "content": PROMPT}
        line |= {"tokens": tokens, "model": "gemini-3.1-pro-preview"} | fields
        with_tools = line | {"toolCalls": [{"name": "run_shell_command"}]}
        append(self.logs[session], line, {"$set": {"lastUpdated": line["timestamp"]}}, with_tools, with_tools)

    def close(self):
        pass
