"""A snapshot as text."""

import math
import sys
import time
from collections.abc import Mapping, Sequence

import click

from spend_watchdog.core.text import counted, safe
from spend_watchdog.core.units import DAY, HOUR, MINUTE, duration, iso, quantity
from spend_watchdog.daemon.snapshot import RuleView, Snapshot
from spend_watchdog.diagnostics.burn import Burn

_BAR = 20
_COLOURS = {
    "ok": "green",
    "starting": "yellow",
    "warning": "yellow",
    "blind": "red",
    "tripped": "red",
    "failing": "red",
}


def show(snapshot: Snapshot, burns: Mapping[str, Burn] | None = None) -> None:
    mode = "dry-run: nothing will be stopped" if snapshot.dry_run else "enforce"
    running = click.style("running", fg="green") if snapshot.running else click.style("NOT RUNNING", fg="red")
    click.echo(f"Daemon: {running} ({mode})")
    sources = snapshot.sources.items()
    _table("Sources", [(n, s.state, age(s.last_read) + (f"; {safe(s.error)}" if s.error else "")) for n, s in sources])
    _table("Rules", [(n, rule.state, _standing(rule, (burns or {}).get(n))) for n, rule in snapshot.rules.items()])
    failing = {name: alert for name, alert in snapshot.alerts.items() if alert.error}
    _table("Alerts", [(name, "failing", safe(f"{a.error}; {a.waiting} waiting")) for name, a in failing.items()])
    described = [incident for incident in snapshot.incidents if incident.headline]
    for incident in described:
        when = iso(incident.opened) + (", acknowledged" if incident.acknowledged else "")
        click.secho(f"\nIncident {incident.id}, {when}: {incident.headline}", bold=True)
        for line in (*incident.details, *(f"To resume: {command}" for command in incident.commands)):
            click.echo(f"  {safe(line, 4000)}")
    if more := len(snapshot.incidents) - len(described):
        click.secho(f"\nAnd {counted(more, 'more incident')}. status --json lists them all.", bold=True)
    if snapshot.warnings or snapshot.faults:
        click.echo()
    for warning in snapshot.warnings:
        remark("warning", warning)
    for fault in snapshot.faults:
        remark("failing", fault)


def remark(kind: str, text: str, indent: str = "") -> None:
    click.echo(f"{indent}{click.style(kind, fg=_COLOURS[kind])}: {safe(text)}")


def is_terminal() -> bool:
    return sys.stdout.isatty() and sys.stdout.encoding.lower() == "utf-8"


def bar(share: float, colour: str) -> str:
    """Empty only at nothing, and full only at the whole."""
    filled = _BAR if share >= 1 else min(math.ceil(max(0, share) * _BAR), _BAR - 1)
    if is_terminal():
        return click.style("█" * filled, fg=colour) + click.style("░" * (_BAR - filled), dim=True)
    return f"[{'#' * filled:.<{_BAR}}]"


def age(last_read: float | None) -> str:
    return f"read {_roughly(time.time() - last_read)} ago" if last_read else "never read"


def _roughly(seconds: float) -> str:
    unit = HOUR if seconds >= DAY else MINUTE if seconds >= 10 * MINUTE else 1
    return duration(max(0, round(seconds / unit) * unit))


def _standing(rule: RuleView, burn: Burn | None) -> str:
    text = f"{bar(rule.value / rule.limit, _COLOURS[rule.state])}  {safe(rule.standing)}"
    if rule.unread:
        text += f", not counting {', '.join(rule.unread)} (never read)"
    if burn:
        unit = "" if rule.measure == "spend" else f" {rule.measure}"
        text += f"; burning {quantity(rule.measure, burn.hourly)}{unit}/h"
        text += f", limit in {_roughly(burn.limit_in)}" if burn.limit_in else ""
    return text


def _table(title: str, rows: Sequence[tuple[str, str, str]]) -> None:
    if rows:
        click.secho(f"\n{title}", bold=True)
        width = max(len(name) for name, _, _ in rows)
        for name, state, text in rows:
            click.echo(f"  {name:{width}}  {click.style(f'{state:8}', fg=_COLOURS[state])}  {text}")
