import re
from collections.abc import Iterator
from datetime import datetime, tzinfo
from pathlib import Path

import click

from spend_watchdog.cli import display
from spend_watchdog.cli.common import config_option, json_option, load_config, print_json
from spend_watchdog.config.settings import Config
from spend_watchdog.config.values import parse_interval
from spend_watchdog.core.text import counted, safe
from spend_watchdog.core.units import Period, dollars, duration
from spend_watchdog.daemon import offline
from spend_watchdog.diagnostics import daily
from spend_watchdog.diagnostics.report import LABELS, SpendReport, Story, Totals
from spend_watchdog.engine import messages
from spend_watchdog.store.rollup import KEEP_DAYS

_DATE = re.compile(r"\d+[-/]")  # A date begins like this, and a duration does not.
_HEIGHT = 6
_TOP = 5
_TIMELINE_ENDS = 8  # Lines shown from each end. A respawning agent adds one a second.


@click.command("report")
@click.option(
    "--since", default="7d", show_default=True, metavar="WHEN", help="A duration, or a first day: 2026-03-01."
)
@click.option("--until", metavar="DATE", help="The last day, which is included. Default: now.")
@config_option
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print one row for each day, source and set of labels.")
def command(since: str, until: str | None, path: Path | None, as_json: bool, as_csv: bool) -> None:
    """Show where the money went, and each incident's timeline.

    It reads the state folder and contacts nothing. Days are those of the config's time zone.

    \b
    Example:
      spend-watchdog report --since 24h
      spend-watchdog report --since 2026-03-01 --until 2026-03-31 --csv > march.csv
    """
    if as_json and as_csv:
        raise click.UsageError("--json does not go with --csv")
    config = load_config(path, secrets=False, alerts=False)
    with offline.opened(config) as (engine, _):
        report = SpendReport(engine.context, *_range(since.strip(), until, config.zone, engine.context.runtime.now()))
        table = daily.as_csv(engine.context, report) if as_csv else ""
    if as_json:
        print_json(report.public())
    elif as_csv:
        click.echo(table.encode(), nl=False)
        for warning in _warnings(report, config):
            click.echo(f"warning: {warning}", err=True)
    elif until or _DATE.match(since.strip()):
        first, last = (datetime.fromtimestamp(time, config.zone) for time in (report.since, report.until - 1))
        _show(report, config, f"From {first:%Y-%m-%d} to {last:%Y-%m-%d}")
    else:
        _show(report, config, f"The last {duration(round(report.until - report.since))}")


def _range(since: str, until: str | None, zone: tzinfo, now: float) -> tuple[float, float | None]:
    """Its start, and its end unless that is the present."""
    end = None if until is None else _day(until.strip(), zone, "--until")[1]
    if _DATE.match(since):
        start = _day(since, zone, "--since")[0]
    else:
        try:
            start = min(now, end or now) - parse_interval(since)
        except ValueError as error:
            hint = ", or be a date such as 2026-03-01" if since.isdigit() else ". A date is written as 2026-03-01"
            raise click.BadParameter(f'"{safe(since, 40)}" {error}{hint}', param_hint="--since") from None
    oldest = Period("day", zone).start(now - KEEP_DAYS)
    if end is not None and end <= oldest:
        raise click.BadParameter(f"only the last {duration(KEEP_DAYS)} are kept", param_hint="--until")
    if start >= min(now, end or now):
        raise click.BadParameter("is in the future" if start >= now else "is after --until", param_hint="--since")
    return max(start, oldest), end if end and end < now else None


def _day(text: str, zone: tzinfo, option: str) -> tuple[float, float]:
    try:
        noon = datetime.strptime(text, "%Y-%m-%d").replace(hour=12, tzinfo=zone)
        return Period("day", zone).around(noon.timestamp())
    except (ValueError, OverflowError):
        raise click.BadParameter(f'"{safe(text, 40)}" is not a date such as 2026-03-01', param_hint=option) from None


def _warnings(report: SpendReport, config: Config) -> Iterator[str]:
    if report.is_unknown:
        replay = messages.command(config, "simulate", "--history", "30d")
        yield f"a report shows what the daemon has read, and it has read nothing of this time. Try: {replay}"
    elif report.unseen:
        yield f"there may be more, since not all has been read from {', '.join(report.unseen)}"
    for name, time in report.begin_late.items():
        yield f"spend before {datetime.fromtimestamp(time, config.zone):%Y-%m-%d %H:%M} may be missing from {name}"


def _show(report: SpendReport, config: Config, title: str) -> None:
    total = "unknown" if report.is_unknown else "no total, as these sources may see the same spend"
    click.secho(f"{title}: {_dollars(report.total) if report.total else total} (times in {config.zone})", bold=True)
    for warning in _warnings(report, config):
        display.remark("warning", warning)
    width = max(map(len, report.sources))
    for name, totals in report.sources.items():
        click.echo(f"  {name:{width}}  {_summary(totals)}")
    for name, totals in ({"Spend": report.total} if report.total else report.sources).items():
        if totals.usd > 0:
            click.secho(f"\n{name} per {duration(report.step)}", bold=True)
            _chart(report, totals, config.zone)
            _tops(report, totals)
    if report.allowances:
        click.secho("\nAllowances", bold=True)
    for line in report.allowances:
        click.echo(f"  {datetime.fromtimestamp(line.time, config.zone):%b %d %H:%M:%S}  {safe(line.detail, 300)}")
    for story in report.stories:
        _tell(story, config.zone)
    if not report.stories:
        click.echo("\nNo incidents.")


def _dollars(totals: Totals) -> str:
    return dollars(totals.usd) + (" at API prices" if totals.subscription else "")


def _summary(totals: Totals) -> str:
    if totals.last_read is None and not totals.usd:
        return "unknown: never read"
    counts = (counted(n, unit) for n, unit in ((totals.tokens, "token"), (totals.calls, "call")) if n)
    amounts = ", ".join([_dollars(totals) + (" (partly estimated)" if totals.estimated else ""), *counts])
    return f"{amounts}; {display.age(totals.last_read)}"


def _chart(report: SpendReport, totals: Totals, zone: tzinfo) -> None:
    shades = " ▁▂▃▄▅▆▇█" if display.is_terminal() else " ...::::#"
    peak = max(totals.steps.values())
    # Rounded up, so that no spend looks like none.
    eighths = [-(-totals.steps[step] * _HEIGHT * 8 // peak) for step in range(report.width)]
    margin = len(dollars(peak))
    for row in reversed(range(_HEIGHT)):
        cells = "".join(shades[min(max(height - row * 8, 0), 8)] for height in eighths).rstrip()
        click.echo(f"  {dollars(peak) if row == _HEIGHT - 1 else '':{margin}} |{click.style(cells, fg='cyan')}")
    trips = {report.step_of(s.incident.opened) for s in report.stories if s.incident.opened >= report.since}
    axis = "".join(click.style("^", fg="red", bold=True) if n in trips else "-" for n in range(report.width))
    click.echo(f"  {'$0':>{margin}} +{axis}")
    start = f"{datetime.fromtimestamp(report.first, zone):%b %d %H:%M} "
    end = f"{datetime.fromtimestamp(report.until, zone):%b %d %H:%M}" if report.cut == report.until else "now"
    legend = "  ^ incident" if trips else ""
    click.echo(f"  {'':{margin}}  {start}{end:>{max(0, report.width - len(start))}}{legend}")


def _tops(report: SpendReport, totals: Totals) -> None:
    for label in LABELS:
        if top := totals.top(label)[:_TOP]:
            click.secho(f"\nTop {label}s", bold=True)
            width = len(dollars(top[0][1]))
            for value, usd in top:
                name = safe(report.names.shown(value))
                click.echo(f"  {display.bar(usd / totals.usd, 'cyan')}  {dollars(usd):>{width}}  {name}")


def _tell(story: Story, zone: tzinfo) -> None:
    incident, closed, timeline = story
    state = "still open" if closed is None else f"closed after {duration(round(max(0, closed - incident.opened)))}"
    click.secho(f"\nIncident {incident.id}, {state}: {safe(incident.headline)}", bold=True)
    lines = [
        f"{datetime.fromtimestamp(time, zone):%b %d %H:%M:%S}  {f'{target} ' if target else ''}{event}: {detail}"
        for time, _, target, event, detail in timeline
    ]
    if (hidden := len(lines) - 2 * _TIMELINE_ENDS) > 1:
        lines[_TIMELINE_ENDS:-_TIMELINE_ENDS] = [f"... and {hidden:,} more, which --json lists"]
    for line in lines:
        click.echo(f"  {safe(line, 300)}")
