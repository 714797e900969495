"""`type: process`: trees of processes on this host."""

import os
import pwd
import re
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil

from spend_watchdog.config.settings import Config, Runaway, TargetSettings
from spend_watchdog.config.traits import Effect, Needs
from spend_watchdog.config.values import Duration, FilePath, Interval, Text, choice, typed
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.state import Hold
from spend_watchdog.core.units import MINUTE
from spend_watchdog.host import cgroups, pidfile, processes, terminal
from spend_watchdog.host.names import AGENTS, is_owners_command, label, names_of
from spend_watchdog.host.processes import ProcessInfo, Table
from spend_watchdog.host.tree import Tree, not_permitted
from spend_watchdog.store import folder
from spend_watchdog.targets import process_narrowing

_SELECTORS = ("name", "match", "pidfile", "user", "cgroup")
_MOST_SPARED_NAMED = 5
_MATCH_DEADLINE = 0.25
_MANY_COMEBACKS = 3  # One or two may be its owner, who has not yet seen the alert.
_GONE_FOR_GOOD_AFTER = 2 * MINUTE  # Docker waits up to a minute before a restart.
_KEEPS_COMING_BACK = (
    "it keeps coming back, and can spend each time until the next sweep. If it is a container with a restart policy, "
    "use a docker target; if a service, a systemd target. Otherwise select what starts it too"
)
_KEEPS_BEING_CONTINUED = "it keeps coming back: something lifts the pause, as tmux does for a pane's first process"


def _compile(text: str) -> Any:
    import regex  # Only now, since it takes over a megabyte.

    try:
        return regex.compile(text)
    except (regex.error, OverflowError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None


# Unlike `re`, this engine takes a deadline and lets the loop run. A command line can hold a whole prompt.
Pattern = Annotated[Any, typed(_compile, lambda text: _compile(re.escape(text)))]


class ProcessSettings(TargetSettings):
    probe_proves = "it may signal each of them"  # It tries a null signal on each, and reports only refusals.

    name: Text | None = None
    match: Pattern | None = None
    pidfile: FilePath | None = None
    user: Text | None = None
    cgroup: Text | None = None
    action: Annotated[Literal["kill", "pause"], choice("kill", "pause")] = "kill"
    grace: Duration = 0
    every: Interval = 1

    def build(self, config: Config) -> Target:
        return ProcessTarget(self, config)

    @classmethod
    def undoer(cls, config: Config, hold: Hold) -> Target:
        return cls(type="process").build(config)

    def selectors(self) -> list[str]:
        return [key for key in _SELECTORS if getattr(self, key) is not None]

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        if not self.selectors():
            yield "", f"needs at least one selector: {', '.join(_SELECTORS)}"
        if self.name and "/" in self.name:
            yield ("name", f'is a file name alone. Write "{os.path.basename(self.name)}", or use match for a path')
        if self.selectors() == ["match"] and self.match and self.match.search("") and self.match.search("\0"):
            yield "match", "fits every process on this host. Make it narrower, or add user"
        if self.cgroup and os.path.normpath("/" + self.cgroup.lstrip("/")) in ("/", "/sys/fs/cgroup"):
            yield "cgroup", "is the root cgroup, which holds every process on this host"
        if self.grace and self.action == "pause":
            yield "grace", "goes with action: kill. A pause loses no work"

    def cautions(self, name: str, config: Config) -> Iterator[str]:
        if self.name and (" " in self.name or "*" in self.name):
            yield f"target {name}: name is one exact file name. For a command line or a pattern, use match"
        if self.selectors() == ["user"]:
            yield f"target {name} selects every process of user {self.user}, login shells included"

    def effect(self, agent: Runaway, config: Config) -> Effect:
        programs = {source.agent_program() for source in agent.sources} - {None}
        if programs and self.name in AGENTS and self.name not in programs:
            return Effect()
        return super().effect(agent, config)._replace(grace=self.grace)

    def needs(self, name: str) -> Needs:
        capabilities = {}
        if self.pidfile:
            capabilities["CAP_DAC_READ_SEARCH"] = f"To read the pidfile of target {name}, and any logs."
        if self.selectors() == ["cgroup"] and self.action == "kill":
            capabilities["CAP_DAC_OVERRIDE"] = f"To write cgroup.kill for target {name}. Files stay read-only."
        if any(part.mountpoint == "/proc" and "hidepid" in part.opts for part in psutil.disk_partitions(all=True)):
            capabilities["CAP_SYS_PTRACE"] = "To see other users' processes, which this host hides (hidepid)."
        return Needs(capabilities, paths=["pidfile"] if self.pidfile else [])


class _Comebacks:
    """How often what was stopped has run again, for each incident."""

    def __init__(self) -> None:
        self._runs: dict[str, tuple[int, float]] = {}  # How many came in a row, and when the last did.

    def add(self, sweep: Sweep) -> None:
        self._runs[sweep.about.get("incident", "")] = self.count(sweep) + 1, time.monotonic()

    def count(self, sweep: Sweep) -> int:
        count, last = self._runs.get(sweep.about.get("incident", ""), (0, 0))
        return count if time.monotonic() < last + _GONE_FOR_GOOD_AFTER else 0


class ProcessTarget(Target):
    nouns = ("process", "processes")
    may_widen = True

    def __init__(self, settings: ProcessSettings, config: Config) -> None:
        self._settings = settings
        self._config = config
        self._comebacks = _Comebacks()
        self.verbs = ("kill", "killed") if settings.action == "kill" else ("pause", "paused")
        self.deadline = Target.deadline + settings.grace

    def narrows(self, label: str) -> bool:
        return label in process_narrowing.LABELS

    def find(self, sweep: Sweep) -> Found:
        found = Found()
        tree = self._narrowed_tree(found, sweep) if sweep.each else self._tree(found, sweep.pursued)
        for proc in tree.members():
            # The parent of a paused vfork child waits in state D, with its own stop pending.
            down = self._settings.action == "pause" and (
                terminal.is_paused(proc) or (proc.state == "D" and _id(proc) in sweep.holds)
            )
            found.resources.append(Resource(_id(proc), label(proc), not down, proc))
        spared = [(proc, why) for proc, why in tree.spared.items() if not proc.kernel]
        found.notes += [f"spared {label(proc)}: {why}" for proc, why in spared[:_MOST_SPARED_NAMED]]
        if not found.resources and processes.HAS_PROC and processes.look_up(1) is None:
            found.notes.append("other users' processes are hidden from the watchdog (hidepid or ProtectProc)")
        # Also while it is paused, or the target would seem to fail and recover each time.
        if self._settings.action == "pause" and self._comebacks.count(sweep) >= _MANY_COMEBACKS:
            found.problems.append(_KEEPS_BEING_CONTINUED)
        return found

    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        settings = self._settings
        tree = self._empty_tree() if sweep.each else self._tree(Found())
        tree.include((resource.detail, resource.label) for resource in resources)

        def hold(batch: list[ProcessInfo]) -> None:
            sweep.hold([(Resource(_id(proc), tree.label(proc)), _undo_data(proc)) for proc in batch])

        if settings.action == "pause":
            outcome = tree.pause(sweep.cancelled, hold)
            # A new process is paused for good. One that was held already has been continued by something.
            if outcome.stopped and not sweep.first and any(resource.id in sweep.holds for resource in resources):
                self._comebacks.add(sweep)
            return outcome
        if settings.grace and sweep.first:  # What starts during an incident has no work to save.
            tree.ask_to_end(settings.grace, sweep.cancelled)
        if settings.cgroup and settings.selectors() == ["cgroup"] and not sweep.each:
            tree.members()
            if not tree.spared and not sweep.cancelled.is_set():
                cgroups.kill(cgroups.folder(settings.cgroup))
        outcome = tree.kill(sweep.cancelled)
        outcome.hints.append("Killed processes are not started again: start the agent as you usually do.")
        if outcome.stopped and not sweep.first:
            self._comebacks.add(sweep)
            if self._comebacks.count(sweep) >= _MANY_COMEBACKS:
                outcome.caveat = _KEEPS_COMING_BACK
        return outcome

    def undo(self, hold: Hold) -> None:
        proc = processes.look_up(hold.undo["pid"])
        if proc and proc.start == hold.undo["start"] and hold.undo["boot"] == processes.boot_id():
            terminal.discard_input(proc)
            if not processes.send(proc, signal.SIGCONT) and proc.paused:
                raise Failure(not_permitted(proc))
            terminal.thaw(proc)
        if freezer := hold.undo.get("freezer"):  # A process that was killed while frozen has left its cgroup behind.
            cgroups.thaw(Path(freezer))

    def probe(self) -> list[Finding]:
        findings = []
        pauses = self._settings.action == "pause"
        for proc in self._tree(Found()).members():
            if not processes.send(proc, 0):
                findings.append(Finding("fault", f"{label(proc)}: {not_permitted(proc)}"))
            elif pauses and not proc.paused and terminal.is_watched(proc):
                cost = terminal.cost_of_pause(proc, terminal.can_pause_unnoticed(proc))
                findings += [Finding("warning", cost)] if cost else []
        return sorted(findings, key=lambda finding: finding.kind != "fault")[:_MOST_SPARED_NAMED]

    def _tree(self, remarks: Found, pursued: frozenset[str] = frozenset()) -> Tree:
        def roots(table: Table) -> list[ProcessInfo]:
            # A survivor whose root has died no longer fits any selector, and is still the agent's.
            return [*self._roots(table, remarks), *(proc for proc in table.values() if _id(proc) in pursued)]

        return Tree(roots, daemons(self._config.state_dir))

    def _empty_tree(self) -> Tree:
        """It has no roots but those that it is told to include."""
        return Tree(lambda table: (), daemons(self._config.state_dir))

    def _narrowed_tree(self, remarks: Found, sweep: Sweep) -> Tree:
        """The link is looked up at every sweep, since a session can be resumed in a new process."""
        settings, table = self._settings, processes.scan()
        roots = self._roots(table, remarks)
        selected = Tree(lambda table: filter(processes.is_alive, roots), daemons(self._config.state_dir))
        members = selected.members()
        named_keys = {proc.key for proc in roots if settings.name or settings.match or settings.pidfile}
        named = [proc for proc in members if proc.key in named_keys]
        choice = process_narrowing.narrow(self._config, sweep, members, named)
        if choice.note:
            remarks.notes.append(choice.note)
        tree = self._empty_tree()
        pursued = (proc for proc in table.values() if _id(proc) in sweep.pursued)
        # What this incident has paused must stay so, also if only the first sweep could tell it by its folder.
        held = {id for id, hold in sweep.holds.items() if int(sweep.about.get("incident", 0)) in hold.incidents}
        paused = (proc for proc in members if _id(proc) in held)
        tree.include((proc, label(proc)) for proc in (*choice.procs, *pursued, *paused))
        return tree

    def _roots(self, table: Table, remarks: Found) -> list[ProcessInfo]:
        """Those that fit every selector, the cheapest test first."""
        settings = self._settings
        procs = list(table.values())
        if settings.pidfile:
            try:
                procs = [pidfile.process_in(settings.pidfile, table)]
            except pidfile.NotSelected as why:
                remarks.notes.append(f"pidfile {settings.pidfile} selects nothing: {why}")
                return []
            except OSError as error:
                raise Failure(f"cannot read pidfile {settings.pidfile}: {error.strerror}") from None
        if settings.cgroup:
            group = cgroups.folder(settings.cgroup)
            if not group.is_dir():
                remarks.notes.append(f"cgroup {group} does not exist")
            inside = cgroups.members(group)
            procs = [proc for proc in procs if proc.pid in inside]
        procs = [proc for proc in procs if not proc.kernel]
        if settings.user:
            uid = _uid(settings.user)
            procs = [proc for proc in procs if proc.uid() == uid]
        if settings.name:
            procs = [proc for proc in procs if settings.name in names_of(proc)]
        if settings.match:
            procs = [proc for proc in procs if _matches(settings.match, proc, remarks)]
        return procs


def daemons(state_dir: Path) -> list[int]:
    """The running daemon's pid, if any. `check` runs beside the daemon, and must show it as spared too."""
    with suppress(Failure):
        return [pid] if (pid := folder.daemon_pid(state_dir)) else []
    return []


def _id(proc: ProcessInfo) -> str:
    return f"process {processes.boot_id()} {proc.pid} {proc.start}"


def _undo_data(proc: ProcessInfo) -> dict[str, Any]:
    data = {"pid": proc.pid, "start": proc.start, "boot": processes.boot_id()}
    freezer = terminal.freezer_for(proc)
    return data | {"freezer": str(freezer)} if freezer else data


def _matches(pattern: Pattern, proc: ProcessInfo, remarks: Found) -> bool:
    argv = proc.argv()
    try:
        # An agent gains nothing by posing as `resume`: it could as well pose as anything else that does not match.
        fits = pattern.search(" ".join(argv), timeout=_MATCH_DEADLINE, concurrent=True)
        return bool(fits) and not is_owners_command(argv)
    except TimeoutError:
        remarks.problems.append(f"{label(proc)}: match is too slow on its command line to tell whether it fits")
        return False


def _uid(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except KeyError:
        raise Failure(f'this host has no user named "{user}"') from None
