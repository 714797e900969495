"""What `resume` and `allow` leave behind: a line under spend, a higher limit, or leave for a source to stay blind."""

from dataclasses import replace

from spend_watchdog.core.rules import Resume, Rule
from spend_watchdog.core.runtime import Runtime
from spend_watchdog.core.state import Incident
from spend_watchdog.core.units import HOUR
from spend_watchdog.store.store import Store

# A trip that follows a lift by `resume_after` within this time, plus the rule's window, is a repeat.
_REPEAT_WITHIN = HOUR


class Resumes:
    def __init__(self, store: Store, runtime: Runtime) -> None:
        self._store = store
        self._runtime = runtime

    def draw_line(self, incident: Incident, allow: int | None) -> None:
        """What the incident's group has spent so far no longer counts towards its rule."""
        head = self._store.ledger.head
        resume = Resume(self._runtime.now(), head.serial, allow, incident.each, head.newest)
        memory = self._store.state.memory_of(incident.rule)
        memory.resumes[incident.group] = resume
        memory.lifted.pop(incident.group, None)
        if allow:  # That is all it may use from here on.
            memory.allowed.pop(incident.group, None)
        self._store.touch()

    def allow(self, rule: str, group: str, amount: int) -> None:
        self._store.state.memory_of(rule).allowed.setdefault(group, []).append((self._runtime.now(), amount))
        self._store.touch()

    def lift(self, incident: Incident) -> None:
        """Draw the line for `resume_after`, and remember that nobody asked for it."""
        self.draw_line(incident, None)
        self._store.state.memory_of(incident.rule).lifted[incident.group] = self._runtime.now(), incident.repeat + 1

    def lifts_in_a_row(self, rule: Rule, group: str) -> int:
        at, count = self._store.state.memory_of(rule.name).lifted.get(group, (0, 0))
        return count if rule.resume_after and self._runtime.now() - at < _REPEAT_WITHIN + (rule.within or 0) else 0

    def excuse(self, rule: str, sources: list[str]) -> None:
        """The rule does not stop for the blindness of these sources, until each has been read again."""
        self._store.state.memory_of(rule).blind_excused = sources
        self._store.touch()

    def end_excuses(self, source: str) -> None:
        for rule, memory in self._store.state.marks.items():
            if source in memory.blind_excused:
                self.excuse(rule, [other for other in memory.blind_excused if other != source])

    def mend(self) -> None:
        """A line in the future, or in a ledger that has been replaced, would hide new spend. Move it to the present."""
        now, serial = self._runtime.now(), self._store.ledger.head.serial
        for memory in self._store.state.marks.values():
            for group, resume in memory.resumes.items():
                if resume.at > now or resume.serial > serial:
                    at, newest = min(resume.at, now), max(resume.at, resume.newest)
                    memory.resumes[group] = replace(resume, at=at, serial=min(resume.serial, serial), newest=newest)
        self._store.touch()

    def times(self) -> list[float]:
        return sorted({resume.at for memory in self._store.state.marks.values() for resume in memory.resumes.values()})

    def forget_before(self, time: float) -> None:
        for memory in self._store.state.marks.values():
            for group in [group for group, resume in memory.resumes.items() if resume.at < time]:
                del memory.resumes[group]
                memory.lifted.pop(group, None)
                self._store.touch()
            for group in [group for group, grants in memory.allowed.items() if grants[-1][0] < time]:
                del memory.allowed[group]
                self._store.touch()
