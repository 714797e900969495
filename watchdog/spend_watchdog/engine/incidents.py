"""Opens, finds and closes incidents, and writes their journal."""

import logging
from bisect import bisect_left
from collections.abc import Collection, Iterator

from spend_watchdog.core.rules import EVERYTHING
from spend_watchdog.core.runtime import Runtime
from spend_watchdog.core.state import Cause, Incident
from spend_watchdog.store.journal import NO_INCIDENT, JournalLine
from spend_watchdog.store.store import Store

log = logging.getLogger(__name__)

_MOST_LOGGED = 50  # Lines in one pass. When thousands of keys trip together, only the journal lists them all.


class Incidents:
    def __init__(self, store: Store, runtime: Runtime) -> None:
        self._store = store
        self._runtime = runtime
        self._index: dict[tuple[str, Cause], dict[str, Incident]] = {}

    def __iter__(self) -> Iterator[Incident]:
        """The open ones, oldest first."""
        return iter(self._store.state.incidents)

    def load(self) -> None:
        for incident in self:
            self.by_group(incident.rule, incident.cause)[incident.group] = incident

    def by_group(self, rule: str, cause: Cause = "limit") -> dict[str, Incident]:
        return self._index.setdefault((rule, cause), {})

    def find(self, rule: str, group: str = EVERYTHING, cause: Cause = "limit") -> Incident | None:
        return self.by_group(rule, cause).get(group)

    def over(self, rule: str, group: str) -> Iterator[Incident]:
        """The open ones that bear on this group, whatever their cause."""
        whole_rule = self.find(rule, cause="blind"), self.find(rule, cause="hand") if group else None
        return filter(None, (self.find(rule, group), self.find(rule, group, "hand"), *whole_rule))

    def groups(self, rule: str) -> Collection[str]:
        """Those that have an open incident."""
        by_hand = self.by_group(rule, "hand")
        return self.by_group(rule) | by_hand if by_hand else self.by_group(rule)

    def by_id(self, id: int) -> Incident | None:
        incidents = self._store.state.incidents
        place = bisect_left(incidents, id, key=lambda other: other.id)
        return incidents[place] if place < len(incidents) and incidents[place].id == id else None

    def open(self, incident: Incident) -> None:
        """Gives it its id."""
        state = self._store.state
        incident.id = state.last_incident = state.last_incident + 1
        state.incidents.append(incident)
        self.by_group(incident.rule, incident.cause)[incident.group] = incident
        self.note(incident.id, "opened", incident.headline)

    def close(self, incident: Incident, why: str) -> None:
        incidents = self._store.state.incidents
        del incidents[bisect_left(incidents, incident.id, key=lambda other: other.id)]
        self.by_group(incident.rule, incident.cause).pop(incident.group, None)
        self._store.journal.close(incident, self._runtime.now())
        self.note(incident.id, "closed", why)

    def note(self, incident: int, event: str, detail: str, target: str | None = None) -> None:
        """Write a line in the journal. What is worth a line has changed the state, so that is saved too."""
        self._store.journal.note(JournalLine(self._runtime.now(), incident, target, event, detail))
        self._store.touch()
        if self._store.journal.unsaved_lines <= _MOST_LOGGED or self._store.trouble:
            about = "" if incident == NO_INCIDENT else f"incident {incident}: "
            log.info("%s%s%s: %s", about, f"{target} " if target else "", event, detail)
