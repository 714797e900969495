"""`check`: read every source once and list what each target would stop. Nothing is saved, sent or stopped."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Sweep, Target
from spend_watchdog.core.text import counted, listed, safe
from spend_watchdog.core.units import MINUTE
from spend_watchdog.daemon import control
from spend_watchdog.daemon.offline import RunUntil, opened
from spend_watchdog.daemon.snapshot import Snapshot, snapshot
from spend_watchdog.engine.engine import Engine
from spend_watchdog.engine.polling import Poller
from spend_watchdog.store import folder

T = TypeVar("T")

_RECENT = MINUTE  # An agent that has logged spend this recently is probably still at work.
_WATCH_FOR = 3  # Seconds of waiting for it to log more.


@dataclass
class TargetCheck:
    summary: str = ""
    would_stop: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    selects_nothing: bool = False  # It looked everywhere, and found nothing, running or already down.

    def public(self) -> dict[str, list[str]]:
        lists = {"proven": "proven", "warnings": "warning", "faults": "fault"}
        texts = {key: [text for its, text in self.findings if its == kind] for key, kind in lists.items()}
        return {"would_stop": self.would_stop} | texts


def check(config: Config) -> tuple[Snapshot, dict[str, TargetCheck]]:
    running = folder.daemon_pid(config.state_dir) is not None
    with opened(config) as (engine, run_until):
        engine.judge.close_outdated()
        engine.enforcer.follow_rules()
        checker = _Checker(engine, run_until)
        checker.read(config.sources)  # First, since a poll may bind the name of a key that a target lists.
        targets = checker.targets()
        probes = checker.run_all({name: (r.source.probe, r.source.deadline) for name, r in engine.pollers.items()})
        found = snapshot(engine, running=running)
    if running and (latest := control.read_status(config.state_dir)) and latest[0].config_modified != config.modified:
        found.warnings.append("the running daemon has another config, so this is not what it does. Reload it")
    for name, result in probes.items():
        for kind, text in [Finding("fault", str(result))] if isinstance(result, Failure) else result:
            (found.faults if kind == "fault" else found.warnings).append(f"source {name}: {safe(text)}")
    return found, targets


def check_targets(config: Config) -> dict[str, TargetCheck]:
    """That part of `check` alone. It reads no source but this host's own logs."""
    with opened(config) as (engine, run_until):
        return _Checker(engine, run_until).targets()


class _Checker:
    def __init__(self, engine: Engine, run_until: RunUntil) -> None:
        self._engine = engine
        self._run_until = run_until

    def read(self, sources: Iterable[str]) -> None:
        pollers = [self._engine.pollers[name] for name in sources]
        self._read_at_once([poller for poller in pollers if not poller.settings.price_source()])
        self._read_at_once([poller for poller in pollers if poller.settings.price_source()])  # Their prices are in now.

    def _read_at_once(self, pollers: list[Poller]) -> None:
        for poller in pollers:
            poller.read_once()
        self._run_until(lambda: all(poller.finished for poller in pollers))

    def run_all(self, jobs: Mapping[str, tuple[Callable[[], T], float]]) -> dict[str, T | Failure]:
        """Run these jobs at once, each under its deadline."""
        results: dict[str, T | Failure] = {}
        for name, (work, deadline) in jobs.items():
            self._engine.context.runtime.start(f"check {name}", work, partial(results.__setitem__, name), deadline)
        self._run_until(lambda: len(results) == len(jobs))
        return {name: results[name] for name in jobs}

    def targets(self) -> dict[str, TargetCheck]:
        """A target may find nothing because no agent runs. If the agent's log grows meanwhile, it misses the agent."""
        config = self._engine.context.config
        checks = self._try(config.targets)
        suspects = [r for r in config.rules.values() if r.stop and all(checks[t].selects_nothing for t in r.stop)]
        if not (growing := self._growing({name for rule in suspects for name in rule.sources})):
            return checks
        checks |= self._try({name for rule in suspects for name in rule.stop})  # The agent may have only just begun.
        for rule in suspects:
            logs = [name for name in rule.sources if (rule.name, name) in growing]
            if logs and all(checks[name].selects_nothing for name in rule.stop):
                text = f"it finds nothing while {listed(logs)} logs new spend, so rule {rule.name} would stop nothing"
                for name in rule.stop:
                    checks[name].findings.append(Finding("fault", text))
        return checks

    def _try(self, names: Iterable[str]) -> dict[str, TargetCheck]:
        sweep, targets = Sweep(key_ids=self._engine.context.key_ids()), self._engine.enforcer.targets
        results = self.run_all({name: (partial(_try, targets[name], sweep), targets[name].deadline) for name in names})
        return {
            name: TargetCheck("cannot be checked", [], [Finding("fault", str(r))]) if isinstance(r, Failure) else r
            for name, r in results.items()
        }

    def _growing(self, sources: set[str]) -> set[tuple[str, str]]:
        """Watch the local ones of these sources for a moment. Gives each rule and source that gained a charge."""
        local = [name for name in sources if self._engine.context.config.sources[name].local]
        since, give_up = time.time() - _RECENT, time.monotonic() + _WATCH_FOR
        self.read(local)
        before = self._charges(local, since)
        while before and time.monotonic() < give_up:
            time.sleep(0.25)
            self.read(local)
            if new := self._charges(local, since) - before:
                return {(rule, source) for rule, source, _ in new}
        return set()

    def _charges(self, sources: list[str], since: float) -> set[tuple[str, str, str]]:
        """The rule, source and id of each charge that a rule counts."""
        context = self._engine.context
        return {
            (meter.rule.name, source, entry.charge.id)
            for source in sources
            for entry in context.store.ledger.entries(source, since)
            for meter, _ in context.totals.routes(source, entry.charge.labels)
        }


def _try(target: Target, sweep: Sweep) -> TargetCheck:
    found = target.find(sweep)
    running = [safe(resource.label) for resource in found.resources if resource.running]
    findings = [
        *(Finding("fault", text) for text in found.problems),
        *(Finding("warning", text) for text in found.notes),
    ]
    summary = (
        f"would {target.verbs[0]} {counted(len(running), *target.nouns)}" if running else "finds nothing to stop now"
    )
    unique = dict.fromkeys(Finding(kind, safe(text)) for kind, text in (*findings, *target.probe()))
    return TargetCheck(summary, running, list(unique), selects_nothing=not (found.resources or found.problems))
