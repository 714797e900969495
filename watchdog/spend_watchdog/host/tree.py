"""A tree of processes, and how it is stopped: freeze until nothing new appears, then kill.

Killing from a snapshot loses the race against a parent that respawns or a worker that forks. A frozen
process can do neither, and stays the parent of its children until the whole tree is known.
"""

import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from threading import Event

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Outcome
from spend_watchdog.host import processes, terminal
from spend_watchdog.host.names import SHELLS, label
from spend_watchdog.host.processes import ProcessInfo, Table
from spend_watchdog.host.protection import Protection

_FREEZE_FOR = 2
# The parent of a frozen vfork child never shows as stopped itself, so that is not waited for long.
_QUIET_ROUNDS = 5
_WAIT_FOR_DEATH = 1
_GRACE_RESCAN = 0.1
_WAIT_FOR_WRITE = 0.3


class Tree:
    """Its members are the roots, their descendants, and the orphans of any group or session that one leads."""

    def __init__(self, roots: Callable[[Table], Iterable[ProcessInfo]], watchdogs: Sequence[int] = ()) -> None:
        self._roots = roots
        self._watchdogs = watchdogs
        self._seen: dict[tuple[int, float], ProcessInfo] = {}
        self._signalled: dict[tuple[int, float], ProcessInfo] = {}
        self._labels: dict[tuple[int, float], str] = {}
        self._refused: set[tuple[int, float]] = set()
        self.spared: dict[ProcessInfo, str] = {}

    def include(self, procs: Iterable[tuple[ProcessInfo, str]]) -> None:
        """Members from an earlier look, with their labels. They stay members if their root has ended since."""
        for proc, name in procs:
            self._seen[proc.key], self._labels[proc.key] = proc, name

    def members(self) -> list[ProcessInfo]:
        """From a fresh scan, parents before their children."""
        table = processes.scan()
        protection = Protection(table, self._watchdogs)
        linked: defaultdict[int, list[ProcessInfo]] = defaultdict(list)
        for proc in table.values():
            for pid in {proc.parent, proc.group, proc.session} - {proc.pid}:
                linked[pid].append(proc)
        # Dead members are kept to find their orphans. A pid is not reused while its process group has members.
        known = [table.get(proc.pid, proc) for proc in self._seen.values() if table.get(proc.pid, proc).key == proc.key]
        # Known members skip the selectors, since reading names is the slow part of a scan.
        others = {pid: proc for pid, proc in table.items() if proc.key not in self._seen}
        queue, found = [*self._roots(others), *known], {}
        self.spared = {}
        for proc in queue:
            if proc.key in found or proc in self.spared:
                continue
            if reason := protection.reason(proc):
                self.spared[proc] = reason
                continue
            found[proc.key] = proc
            queue += [other for other in linked[proc.pid] if _belongs_to(proc, other, table)]
        self._seen = {key: proc for key, proc in found.items() if proc.pid in table or linked[proc.pid]}
        return sorted((proc for proc in found.values() if proc.pid in table), key=lambda proc: (proc.start, proc.pid))

    def ask_to_end(self, grace: float, cancelled: Event) -> None:
        """SIGTERM, and time to act on it. What is started meanwhile is tracked, and gets no more time."""
        end = time.monotonic() + grace
        frozen = self._freeze(cancelled, _discard_input)
        self._send(frozen, signal.SIGTERM)
        self._continue(frozen)
        while (members := self.members()) and (left := end - time.monotonic()) > 0:
            if all(proc.key in self._refused for proc in members) or cancelled.wait(min(left, _GRACE_RESCAN)):
                return

    def kill(self, cancelled: Event) -> Outcome:
        frozen: list[ProcessInfo] = []

        def prepare(batch: list[ProcessInfo]) -> None:
            frozen.extend(batch)
            _discard_input(batch)

        try:
            self._freeze(cancelled, prepare)
        finally:
            self._send(frozen, signal.SIGKILL)
        if late := [proc for proc in self.members() if proc.key not in self._signalled and not cancelled.is_set()]:
            self._send(late, signal.SIGKILL)
        end = time.monotonic() + _WAIT_FOR_DEATH
        for key, member in self._signalled.items():
            while key not in self._refused and processes.is_alive(member) and time.monotonic() < end:
                time.sleep(0.001)
        outcome = Outcome()
        for key, name in self._labels.items():
            proc = processes.look_up(key[0])
            if proc is None or proc.key != key:
                outcome.stopped.append(name)
            elif not cancelled.is_set():
                outcome.survivors.append(self._why_not(proc, "still there after SIGKILL, perhaps stuck in disk I/O"))
        return outcome

    def pause(self, cancelled: Event, before: Callable[[list[ProcessInfo]], None]) -> Outcome:
        """`before` gets each batch before it is paused. A process that someone else has paused is left alone."""
        outcome = Outcome()
        unnoticed: set[tuple[int, float]] = set()

        def prepare(batch: list[ProcessInfo]) -> None:
            before(batch)
            for proc in batch:
                if not (terminal.is_watched(proc) and processes.send(proc, 0)):
                    continue
                if terminal.pause_unnoticed(proc):
                    unnoticed.add(proc.key)
                if cost := terminal.cost_of_pause(proc, proc.key in unnoticed):
                    outcome.notes.append(cost)

        def needs_no_signal(proc: ProcessInfo) -> bool:
            return proc.key in unnoticed or terminal.is_paused(proc)

        paused = self._freeze(cancelled, prepare, needs_no_signal)
        # An agent's sessions share a database. If one is paused while it writes, the others hang or fail.
        end = time.monotonic() + _WAIT_FOR_WRITE
        while (writers := _writers(paused)) and time.monotonic() < end:
            self._finish_writing(writers)
            unnoticed.difference_update(proc.key for proc in writers)
            paused += self._freeze(cancelled, prepare, needs_no_signal)

        for proc in {proc.key: proc for proc in paused}.values():
            if not processes.is_alive(proc):
                continue
            # Unless it was refused, SIGSTOP takes hold before the process next runs its own code.
            if proc.key in self._refused:
                outcome.survivors.append(self._why_not(proc, ""))
            else:
                outcome.stopped.append(self.label(proc))
        return outcome

    def label(self, proc: ProcessInfo) -> str:
        if proc.key not in self._labels:
            self._labels[proc.key] = label(proc)
        return self._labels[proc.key]

    def _freeze(
        self,
        cancelled: Event,
        before: Callable[[list[ProcessInfo]], None],
        leave: Callable[[ProcessInfo], bool] = lambda proc: False,
    ) -> list[ProcessInfo]:
        """SIGSTOP for every member but those to `leave`, which is asked again after `before` has had its batch."""
        frozen: dict[tuple[int, float], ProcessInfo] = {}
        end, quiet = time.monotonic() + _FREEZE_FOR, 0
        while quiet < _QUIET_ROUNDS and time.monotonic() < end and not cancelled.is_set():
            members = [proc for proc in self.members() if not leave(proc)]
            new = [proc for proc in members if proc.key not in frozen]
            unpaused = [proc for proc in members if not proc.paused and proc.key not in self._refused]
            if not new and not unpaused:
                break
            if new:
                before(new)
                frozen.update((proc.key, proc) for proc in new)
            else:
                time.sleep(0.001)
            quiet = 0 if new else quiet + 1
            due = [*new, *(proc for proc in unpaused if proc not in new)]
            self._send([proc for proc in due if not leave(proc)], signal.SIGSTOP)
        return list(frozen.values())

    def _continue(self, procs: Sequence[ProcessInfo]) -> None:
        self._send(procs, signal.SIGCONT)
        for proc in procs:
            with suppress(Failure):  # It stays frozen, which stops it all the same.
                terminal.thaw(proc)

    def _finish_writing(self, procs: Sequence[ProcessInfo]) -> None:
        self._continue(procs)
        end = time.monotonic() + _WAIT_FOR_WRITE
        while _writers(procs) and time.monotonic() < end:
            time.sleep(0.001)

    def _send(self, procs: Sequence[ProcessInfo], number: int) -> None:
        for proc in procs:
            self._signalled[proc.key] = proc
            self.label(proc)  # While it can still be read.
            if not processes.send(proc, number):
                self._refused.add(proc.key)

    def _why_not(self, proc: ProcessInfo, otherwise: str) -> str:
        return f"{self.label(proc)}: {not_permitted(proc) if proc.key in self._refused else otherwise}"


def not_permitted(proc: ProcessInfo) -> str:
    return f"not permitted, since it runs as uid {proc.uid()} and the watchdog lacks CAP_KILL"


def _writers(procs: Iterable[ProcessInfo]) -> list[ProcessInfo]:
    pids = processes.writing_to_a_database()
    return [proc for proc in procs if proc.pid in pids]


def _discard_input(procs: Iterable[ProcessInfo]) -> None:
    for proc in procs:
        terminal.discard_input(proc)


def _belongs_to(member: ProcessInfo, other: ProcessInfo, table: Table) -> bool:
    if other.start < member.start:
        return False  # The link is to an earlier process with the same pid, or it joined the group from outside.
    if member.pid in (other.parent, other.session):
        return True
    # A shell puts a whole pipeline in its first command's group, but `tee` in `agent | tee` is the shell's.
    shell = table.get(other.parent)
    return not (other.parent == member.parent != 1 and shell and shell.comm in SHELLS)
