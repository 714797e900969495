"""Changes that must be undone: written down before they are made, and undone when no incident needs them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from spend_watchdog.config.registry import KINDS, settings_class
from spend_watchdog.config.settings import TargetSettings
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Resource, Target
from spend_watchdog.core.state import Hold, Incident
from spend_watchdog.core.text import safe
from spend_watchdog.engine.context import Context

_RETRY_AFTER = 30
_AT_ONCE = 8


class Undo:
    def __init__(self, context: Context, targets: Mapping[str, Target]) -> None:
        self._context = context
        self._targets = targets
        self._undoing: dict[str, Hold] = {}
        self._due: dict[str, float] = {}
        self._owed: tuple[int, list[Hold]] = -1, []  # As of a count of the store's changes.

    @property
    def owed(self) -> list[Hold]:
        if self._owed[0] != (changes := self._context.store.changes):
            self._owed = changes, self._context.state.owed()
        return self._owed[1]

    @property
    def settled(self) -> bool:
        """Whether every undo that is owed has been tried."""
        return not self._undoing and all(hold.error for hold in self.owed)

    def is_undoing(self, kind: str) -> bool:
        return any(hold.type == kind for hold in self._undoing.values())

    def add(self, target: str, incidents: list[Incident], changes: Sequence[tuple[Resource, dict[str, Any]]]) -> None:
        holds, kind = self._context.state.holds, self._context.config.targets[target].type
        for resource, undo in changes:
            holds.setdefault(resource.id, Hold(resource.id, safe(resource.label), target, kind, undo))
        self.claim([resource for resource, _ in changes], incidents)
        self._context.store.touch()

    def drop(self, ids: Sequence[str]) -> None:
        """These were never changed. If they are found down later, that is someone else's doing and must stay."""
        for id in ids:
            self._context.state.holds.pop(id, None)

    def claim(self, resources: Sequence[Resource], incidents: list[Incident]) -> None:
        """These incidents need these resources down, whoever brought them down."""
        for resource in resources:
            if hold := self._context.state.holds.get(resource.id):
                hold.incidents = sorted({*hold.incidents, *(incident.id for incident in incidents)})

    def release(self, busy: set[str]) -> None:
        """Start the undos that are owed, except for the types in `busy`."""
        runtime = self._context.runtime
        for hold in self.owed:
            waiting = hold.type in busy or runtime.monotonic() < self._due.get(hold.id, 0)
            if not waiting and hold.id not in self._undoing and len(self._undoing) < _AT_ONCE:
                self._undoing[hold.id] = hold
                work, done = partial(self._undo, deepcopy(hold)), partial(self._undone, hold)
                runtime.start(f"undo {hold.target}", work, done, Target.deadline)

    def retry_now(self) -> None:
        self._due.clear()
        for hold in self.owed:
            hold.error = None
            self._context.store.touch()

    def _undo(self, hold: Hold) -> None:
        config = self._context.config
        if hold.target in config.targets and config.targets[hold.target].type == hold.type:
            self._targets[hold.target].undo(hold)
            return
        settings = settings_class("targets", hold.type) if hold.type in KINDS["targets"] else TargetSettings
        assert issubclass(settings, TargetSettings)
        settings.undoer(config, hold).undo(hold)

    def _undone(self, hold: Hold, failure: Failure | None) -> None:
        context = self._context
        del self._undoing[hold.id]
        if failure is None:
            del context.state.holds[hold.id]
            self._due.pop(hold.id, None)
            context.incidents.note(hold.incidents[-1], "restored", hold.label, hold.target)
            return
        if hold.error is None:
            context.incidents.note(hold.incidents[-1], "could not restore", f"{hold.label}: {failure}", hold.target)
            if not any(other.error and other.target == hold.target for other in context.state.holds.values()):
                headline = context.names().in_text(f"{hold.target} could not restore {hold.label}: {failure}")
                context.outbox.post(context.outbox.alert("warning", headline, "Retrying."))
        hold.error = str(failure)
        context.store.touch()
        self._due[hold.id] = context.runtime.monotonic() + _RETRY_AFTER
