"""`type: systemd`: units, stopped at once and kept from starting.

A kill alone is answered by `Restart=`, and a stop alone waits out `TimeoutStopSec=`. So the stop is queued
first, and the kill follows. Masking does not hold a unit whose file is in /etc; what does is a latch, an
empty file that the drop-in from `install` names in `ConditionPathExists=`.
"""

import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from threading import Event
from typing import Annotated, Literal

from pydantic import Field

from spend_watchdog.config.settings import Config, TargetSettings
from spend_watchdog.config.traits import Needs
from spend_watchdog.config.values import Interval, Words, choice, typed
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.state import Hold
from spend_watchdog.host import processes, systemctl
from spend_watchdog.host.names import label
from spend_watchdog.host.protection import Protection
from spend_watchdog.host.systemctl import Denied, Manager, Unit
from spend_watchdog.store import folder
from spend_watchdog.targets.process import daemons

DROP_IN = "spend-watchdog.conf"
LATCH = "held-"  # In state_dir, followed by the unit's name.

_STOPPABLE = ("service", "scope", "slice", "timer", "socket", "path")
_OTHER_KINDS = ("target", "mount", "automount", "swap", "device")
_CLEAN_UP_FOR = 1  # A unit's own ExecStop may be what ends its container.
_DOWN_WITHIN = 3


def _unit_name(text: str) -> str:
    """With its suffix, and with `@*` for every instance of a template."""
    stem, _, kind = text.rpartition(".")
    if kind in _OTHER_KINDS:
        raise ValueError(f"is a {kind}, which runs nothing itself. Name the services")
    if kind not in _STOPPABLE:
        stem, kind = text, "service"
    if len(text) > 200 or not re.fullmatch(r"\w[\w:.\\-]*(@(\*|[\w:.@\\-]*))?", stem, re.ASCII):
        raise ValueError("is not a unit's name, such as agent.service, or worker@*.service for all its instances")
    return f"{stem}{('*' if stem.endswith('@') else '')}.{kind}"


class SystemdSettings(TargetSettings):
    units: Annotated[Words[Annotated[str, typed(_unit_name)]], Field(min_length=1)]
    action: Annotated[Literal["stop"], choice("stop")] = "stop"
    every: Interval = 1

    def build(self, config: Config) -> Target:
        return SystemdTarget(self.units, config.state_dir)

    @classmethod
    def undoer(cls, config: Config, hold: Hold) -> Target:
        return SystemdTarget((), config.state_dir)

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        if "spend-watchdog.service" in self.units:
            yield "units", "names the watchdog itself"

    def needs(self, name: str) -> Needs:
        return Needs(units=self.units)


class SystemdTarget(Target):
    nouns = ("unit", "units")

    def __init__(self, names: Sequence[str], state_dir: Path) -> None:
        self._names = names
        self._state_dir = state_dir

    def find(self, sweep: Sweep) -> Found:
        found, selected = Found(), []
        for name in self._names:
            try:
                manager, units = _look_up(name, sweep)
            except Failure as failure:
                found.problems.append(f"{name}: {failure}")
                continue
            if not units and not _is_held(manager, name, sweep):
                (found.notes if "*" in name else found.problems).append(f"{name}: systemd knows no such unit")
            selected += units
        protected = self._protected() if any(unit.cgroup for unit in selected) else {}
        for key, unit in {_key(unit.manager, unit.name): unit for unit in selected}.items():
            # A unit is stopped whole, so one protected process in it spares it, and whatever else runs there.
            if why := next((protected[g] for g in protected if unit.cgroup and g.is_relative_to(unit.cgroup)), None):
                found.problems.append(f"spared {unit.name}: {why}")
                continue
            # One that is down can still be started, by its timer for one, until it is latched.
            running = _is_up(unit) or (DROP_IN in unit.drop_ins and key not in sweep.holds)
            found.resources.append(Resource(key, unit.name, running, unit))
        return found

    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        outcome, units = Outcome(), [resource.detail for resource in resources]
        sweep.hold([(resource, {"unit": resource.label}) for resource in resources])
        if sweep.cancelled.is_set():
            return outcome
        for unit in units:
            try:
                folder.touch(self._latch(unit.name))
            except OSError as error:
                outcome.notes.append(f"{unit.name} is not blocked from starting: {error.strerror}")
        up = list(filter(_is_up, units))
        outcome.notes += [f"{unit.name} was not running" for unit in units if unit not in up]
        for manager in {unit.manager for unit in up}:
            names = [unit.name for unit in up if unit.manager == manager]
            left = _bring_down(manager, names, sweep.cancelled)
            outcome.survivors += [f"{name}: {why}" for name, why in left.items()]
            outcome.stopped += [name for name in names if name not in left]
            outcome.hints.append(f"To start again: {shlex.join((*manager.command, 'start', *names))}")
        return outcome

    def undo(self, hold: Hold) -> None:
        try:
            self._latch(hold.undo["unit"]).unlink(missing_ok=True)
        except OSError as error:
            raise Failure(f"cannot remove {error.filename}: {error.strerror}") from None

    def probe(self) -> list[Finding]:
        findings = []
        for resource in self.find(Sweep()).resources:
            findings.append(_permission(resource.detail))
            if DROP_IN not in resource.detail.drop_ins:
                text = "nothing blocks it from starting between two sweeps. `spend-watchdog install` adds that"
                findings.append(Finding("warning", f"{resource.label}: {text}"))
        return findings

    def _latch(self, unit: str) -> Path:
        return self._state_dir / f"{LATCH}{Path(unit).name}"

    def _protected(self) -> dict[Path, str]:
        """The cgroup of each process that is never touched, and why."""
        table = processes.scan()
        protection = Protection(table, daemons(self._state_dir))
        reasons = {proc: why for proc in table.values() if not proc.kernel and (why := protection.reason(proc))}
        return {g: f"it holds {label(proc)}, and {why}" for proc, why in reasons.items() for g in _cgroups_of(proc.pid)}


def _look_up(name: str, sweep: Sweep) -> tuple[Manager, list[Unit]]:
    """From the first manager that knows the name, or knew it: a transient unit is gone once it is stopped."""
    for manager in systemctl.managers():
        units = [unit for unit in manager.units(name) if unit.exists]
        if units or _is_held(manager, name, sweep):
            break
    return manager, units


def _is_held(manager: Manager, name: str, sweep: Sweep) -> bool:
    return any(fnmatchcase(key, _key(manager, name)) for key in sweep.holds)


def _key(manager: Manager, name: str) -> str:
    return " ".join((*manager.command, name))


def _bring_down(manager: Manager, names: list[str], cancelled: Event) -> dict[str, str]:
    """Those that are left, and why. They go together, so that fifty take little longer than one."""
    refused = _queue_stops(manager, names)
    began = time.monotonic()
    while up := list(filter(_is_up, manager.units(*names))):
        waited = time.monotonic() - began
        if waited > _DOWN_WITHIN or cancelled.is_set():
            break
        if due := [unit.name for unit in up if waited > _CLEAN_UP_FOR or not unit.cleaning_up]:
            with suppress(Failure):  # It also fails for a unit that has just ended, so the next look decides.
                manager.run("kill", "--signal=KILL", "--", *due)
        if all(unit.name in refused for unit in up):
            break
        time.sleep(0.02)
    # With no stop queued, one that is down now may be restarted in a moment.
    return dict.fromkeys((unit.name for unit in up), "still up after SIGKILL, perhaps stuck in disk I/O") | refused


def _queue_stops(manager: Manager, names: list[str]) -> dict[str, str]:
    """Those that were refused, and why."""
    try:
        manager.run("stop", "--no-block", "--", *names)
    except Failure as failure:
        if len(names) > 1:
            return {name: why for each in names for name, why in _queue_stops(manager, [each]).items()}
        # A transient unit that has ended meanwhile is no longer there to be stopped.
        return {unit.name: str(failure) for unit in manager.units(*names) if unit.exists}
    return {}


def _is_up(unit: Unit) -> bool:
    """A unit can be inactive while processes run in it: a latched slice, or a service with `KillMode=process`."""
    if unit.active or not unit.cgroup:
        return unit.active
    return any(group.is_relative_to(unit.cgroup) for pid in processes.scan() for group in _cgroups_of(pid))


def _cgroups_of(pid: int) -> list[Path]:
    """A host may have both versions of the hierarchy, and systemd may keep either."""
    with suppress(OSError):
        listing = Path(f"/proc/{pid}/cgroup").read_text(errors="replace")
        return [Path(path) for path in re.findall(r"^\d+:(?:name=systemd)?:(.+)", listing, re.M)]
    return []


def _permission(unit: Unit) -> Finding:
    """Asks to signal a unit's control process, which it seldom has, with a signal that is ignored by default."""
    name = unit.name
    try:
        unit.manager.run("kill", "--kill-who=control", "--signal=URG", "--", name)
    except Denied as denied:
        return Finding("fault", f"{name}: {denied}")
    except Failure as failure:
        # systemd checks the right first, and only then finds that there is no such process.
        if not re.search("control process|process killing", str(failure)):
            return Finding("warning", f"{name}: the right to stop it can be proven only while it runs ({failure})")
    return Finding("proven", f"{name}: systemd lets the watchdog manage it")
