"""The journal of what was done to what, and the incidents that have closed."""

import sqlite3
from collections import deque
from typing import NamedTuple

from pydantic import TypeAdapter

from spend_watchdog.core.state import Incident

_INCIDENT = TypeAdapter(Incident)
_MOST_UNSAVED = 10_000

NO_INCIDENT = 0  # In place of an id, for a line about a command such as `allow`.


class JournalLine(NamedTuple):
    time: float
    incident: int
    target: str | None
    event: str
    detail: str


class Journal:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self._lines: deque[JournalLine] = deque(maxlen=_MOST_UNSAVED)
        self._closed: deque[tuple[int, float, str]] = deque(maxlen=_MOST_UNSAVED)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._lines or self._closed)

    @property
    def unsaved_lines(self) -> int:
        return len(self._lines)

    def note(self, line: JournalLine) -> None:
        self._lines.append(line)

    def close(self, incident: Incident, now: float) -> None:
        self._closed.append((incident.id, now, _INCIDENT.dump_json(incident).decode()))

    def lines(self, incident: int) -> list[JournalLine]:
        query = "SELECT time, incident, target, event, detail FROM journal WHERE incident = ? ORDER BY id"
        return [JournalLine(*row) for row in self.db.execute(query, (incident,))]

    def closed_since(self, since: float) -> list[tuple[Incident, float]]:
        rows = self.db.execute("SELECT body, closed FROM incidents WHERE closed >= ? ORDER BY id", (since,))
        return [(_INCIDENT.validate_json(body), closed) for body, closed in rows]

    def write(self) -> None:
        self.db.executemany("INSERT INTO journal VALUES (NULL, ?, ?, ?, ?, ?)", self._lines)
        self.db.executemany("INSERT OR REPLACE INTO incidents VALUES (?, ?, ?)", self._closed)

    def written(self) -> None:
        self._lines.clear()
        self._closed.clear()
