"""A snapshot as a few short lines, for `status` in a chat. What needs attention comes first."""

import shlex
import time
from collections.abc import Iterator

from spend_watchdog.core.text import counted, safe
from spend_watchdog.core.units import duration
from spend_watchdog.daemon.snapshot import Snapshot
from spend_watchdog.engine.messages import MOST_LINES

_STALE = 30


def summary(seen: Snapshot, host: str, taken: float, program: str) -> list[str]:
    """`taken` is on the monotonic clock. `program` is what commands start with in that chat."""
    lines = [f"spend-watchdog on {host} ({'dry-run: nothing will be stopped' if seen.dry_run else 'enforce'})"]
    if (age := time.monotonic() - taken) > _STALE:
        lines.append(f"FAILING: it has not finished a pass for {duration(round(age))}, so this is out of date.")
    lines += [*_troubles(seen), *(f"{name}: {rule.state}, {rule.standing}" for name, rule in seen.rules.items())]
    described = [incident for incident in seen.incidents if incident.headline][:MOST_LINES]
    for incident in described:
        lines += ["", incident.headline + (" (acknowledged)" if incident.acknowledged else ""), *incident.details]
        lines += [f"To resume: {program} {shlex.join(words)}" for words in incident.words]
    if more := len(seen.incidents) - len(described):
        lines.append(f"And {counted(more, 'more incident')}.")
    return [safe(line) for line in (*lines, *(f"Warning: {warning}" for warning in seen.warnings))]


def _troubles(seen: Snapshot) -> Iterator[str]:
    yield from (f"FAILING: source {name}: {source.error}" for name, source in seen.sources.items() if source.error)
    yield from (f"FAILING: alert {name}: {alert.error}" for name, alert in seen.alerts.items() if alert.error)
    yield from (f"FAILING: {fault}" for fault in seen.faults)
