"""`drill`: a real alert through every channel, a real kill of dummies, and each target's harmless checks."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from threading import Event
from typing import NamedTuple

from spend_watchdog.config.settings import Config
from spend_watchdog.core.alerts import TEST_BUTTON, Alert
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Channel, Finding, Target, Undelivered
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import duration
from spend_watchdog.daemon.runtime import LiveRuntime
from spend_watchdog.daemon.snapshot import Snapshot
from spend_watchdog.diagnostics.check import TargetCheck, check_targets
from spend_watchdog.host.tree import Tree

DELIVERY_WAIT = 120  # A call rings for a minute before it counts as unanswered.
_SENDS = 3
_LONGEST_PAUSE = 10
# A parent, a child and an orphan, all deaf to SIGTERM. Each ends by itself if the drill does not end it.
_DUMMIES = 'trap "" TERM; sleep 60 & (sleep 60 &); echo; wait'

Trial = Callable[[], list[Finding]]


class Rehearsal(NamedTuple):
    findings: list[Finding]
    gaps: list[str]  # Each is reason to doubt an armed watchdog. With all of them, it is not armed.


NO_ALERT, NOTHING_FOUND = GAPS = "no alert would tell you of a stop", "no target finds anything to stop now"


def rehearse(config: Config) -> Rehearsal:
    """All at once, each under a deadline."""
    alert = _test_alert(config)
    trials: dict[str, tuple[Trial, float]] = {}
    for name, settings in config.alerts.items():
        channel = settings.build(config)
        deadline = (_SENDS + 1) * (channel.deadline + _LONGEST_PAUSE) + DELIVERY_WAIT
        for number, recipient in enumerate(settings.recipients(), 1):
            title = f"alert {name}" + (f" to {recipient or number}" if len(settings.recipients()) > 1 else "")
            trials[title] = partial(_deliver, channel, alert, recipient), deadline
        if settings.has_buttons():
            trials[f"the buttons of alert {name}"] = channel.probe, channel.deadline
    trials["a kill"] = _kill_dummies, Target.deadline
    results: dict[str, list[Finding] | Failure] = {}
    with closing(LiveRuntime()) as runtime:
        for title, (trial, deadline) in trials.items():
            runtime.start(title, trial, partial(results.__setitem__, title), deadline)
        while len(results) < len(trials):
            runtime.turn(0.25)
    findings = [] if config.alerts else [Finding("warning", "alerts: there is none, so a trip wakes nobody")]
    for title in trials:
        result = results[title]
        lines = [Finding("fault", str(result))] if isinstance(result, Failure) else result
        findings += [Finding(kind, f"{title}: {text}") for kind, text in dict.fromkeys(lines)]
    checks = check_targets(config)
    for name, check in checks.items():
        findings += [
            Finding(kind, f"target {name}: {text}") for kind, text in _proof(config.targets[name].probe_proves, check)
        ]
    rules = [rule for rule in config.rules.values() if rule.stop and rule.mode != "dry-run"]
    gaps = {
        NO_ALERT: not any(rule.alert for rule in rules),
        NOTHING_FOUND: all(checks[name].selects_nothing for rule in rules for name in rule.stop),
    }
    return Rehearsal(findings, [gap for gap, holds in gaps.items() if rules and holds])


def listening(config: Config, snapshot: Snapshot) -> list[Finding]:
    """Whether the daemon is connected for buttons. Slack would give a second socket some of the presses."""
    findings = []
    for name in (name for name, settings in config.alerts.items() if settings.has_buttons()):
        if name in snapshot.alerts and snapshot.alerts[name].listening:
            last_step = f'To prove that you may use them, press "{TEST_BUTTON.label}"'
            findings.append(Finding("proven", f"the buttons of alert {name}: the daemon is connected. {last_step}"))
        else:
            findings.append(Finding("warning", f"the buttons of alert {name}: no daemon is connected for them"))
    return findings


def why_unarmed(config: Config, snapshot: Snapshot) -> list[str]:
    """What stands between a runaway and its stop, apart from what the trials find."""
    reasons = {
        "no daemon is running": not snapshot.running,
        "it is in dry-run": snapshot.dry_run,
        "no rule stops anything": not any(rule.stop and rule.mode != "dry-run" for rule in config.rules.values()),
    }
    found = [reason for reason, holds in reasons.items() if holds]
    if snapshot.running:
        unread = (name for name, source in snapshot.sources.items() if source.state == "blind" or source.error)
        found += [f"source {name} cannot be read" for name in unread]
        if snapshot.config_modified != config.modified:  # The trials then prove nothing about the daemon.
            found.append("the config has changed since the daemon read it")
    return found


def _test_alert(config: Config) -> Alert:
    """Critical, so that it takes the path that a real trip takes, past every filter."""
    details = ("No limit was crossed, and nothing was stopped.",)
    headline = "DRILL: this is only a test"
    return Alert("critical", config.host, (headline,), details, details, dry_run=config.dry_run, buttons=(TEST_BUTTON,))


def _deliver(channel: Channel, alert: Alert, recipient: str) -> list[Finding]:
    receipt = _send(channel, alert, recipient)
    if receipt is None:
        return [Finding("proven", "the test was accepted")]
    began, trouble = time.monotonic(), ""
    while (waited := time.monotonic() - began) < DELIVERY_WAIT:
        try:
            if channel.arrived(receipt):
                return [Finding("proven", "the test was delivered")]
        except Undelivered:
            raise
        except Failure as failure:
            trouble = f" ({failure})"
            if failure.permanent:
                break
        time.sleep(min(0.5 + waited / 4, 5))
    raise Failure(f"the test was sent, but its delivery was not confirmed within {duration(DELIVERY_WAIT)}{trouble}")


def _send(channel: Channel, alert: Alert, recipient: str) -> str | None:
    """A peer that asks for a short pause is working. Any other failure is what the drill is there to show."""
    for _ in range(_SENDS - 1):
        try:
            return channel.send(alert, recipient)
        except Failure as failure:
            if not 0 < failure.retry_after <= _LONGEST_PAUSE:
                raise
            time.sleep(failure.retry_after)
    return channel.send(alert, recipient)


def _kill_dummies() -> list[Finding]:
    with subprocess.Popen(["/bin/sh", "-c", _DUMMIES], stdout=subprocess.PIPE, start_new_session=True) as root:
        assert root.stdout
        try:
            root.stdout.readline()
            outcome = Tree(lambda table: [table[root.pid]] if root.pid in table else []).kill(Event())
        finally:
            with suppress(OSError):  # The root is not reaped yet, so the group's id is still its own.
                os.killpg(root.pid, signal.SIGKILL)
    if outcome.survivors or len(outcome.stopped) < 3:
        raise Failure(f"only {len(outcome.stopped)} of 3 dummy processes died. {'; '.join(outcome.survivors)}")
    return [Finding("proven", "a dummy tree of 3 processes was frozen and killed, an orphan among them")]


def _proof(proves: str, check: TargetCheck) -> list[Finding]:
    if not check.would_stop:
        if any(finding.kind == "fault" for finding in check.findings):
            return check.findings
        return [Finding("warning", "it finds nothing to stop now. Drill again while the agent runs"), *check.findings]
    findings = [Finding("proven", f"{check.summary}: {listed(check.would_stop)}"), *check.findings]
    if all(finding.kind == "warning" for finding in check.findings):
        unproven = Finding("warning", "that the watchdog has the right to stop it")
        findings.append(Finding("proven", proves) if proves else unproven)
    return findings
