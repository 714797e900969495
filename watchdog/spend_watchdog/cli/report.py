from datetime import datetime, tzinfo
from pathlib import Path

import click

from spend_watchdog.cli import display
from spend_watchdog.cli.common import config_option, json_option, load_config, print_json
from spend_watchdog.config.values import parse_interval
from spend_watchdog.core.text import counted, safe
from spend_watchdog.core.units import dollars, duration
from spend_watchdog.daemon import offline
from spend_watchdog.diagnostics.report import LABELS, Report, Spending, Story
from spend_watchdog.engine import messages

_HEIGHT = 6
_TOP = 5
_TIMELINE_ENDS = 8  # Lines shown from each end. A respawning agent adds one a second.


@click.command("report")
@click.option("--since", default="7d", show_default=True, metavar="DURATION", help="How far back to look.")
@config_option
@json_option
def command(since: str, path: Path | None, as_json: bool) -> None:
    """Show where the money went, and each incident's timeline.

    It reads the state folder and contacts nothing.

    \b
    Example:
      spend-watchdog report --since 24h
    """
    try:
        span = parse_interval(since)
    except ValueError as error:
        raise click.BadParameter(f'"{safe(since, 40)}" {error}', param_hint="--since") from None
    config = load_config(path, secrets=False, alerts=False)
    with offline.opened(config) as (engine, _):
        report = Report(engine.context, span)
    if as_json:
        print_json(report.public())
        return
    total = dollars(report.total.usd) if report.total else "no total, as these sources may see the same spend"
    click.secho(f"The last {duration(span)}: {total} (times in {config.zone})", bold=True)
    if report.unseen:
        display.remark("warning", f"there may be more, since not all has been read from {', '.join(report.unseen)}")
    width = max(map(len, report.sources))
    for name, spending in report.sources.items():
        click.echo(f"  {name:{width}}  {_summary(spending)}")
    for title, spending in ({"Spend": report.total} if report.total else report.sources).items():
        if spending.usd > 0:
            click.secho(f"\n{title} per {duration(report.step)}", bold=True)
            _chart(report, spending, config.zone)
            _tops(report, spending)
    for story in report.stories:
        _tell(story, config.zone)
    if not report.stories:
        click.echo("\nNo incidents.")


def _summary(spending: Spending) -> str:
    if spending.last_read is None and not spending.usd:
        return "unknown: never read"
    counts = (counted(n, unit) for n, unit in ((spending.tokens, "token"), (spending.calls, "call")) if n)
    amounts = ", ".join([dollars(spending.usd) + (" (partly estimated)" if spending.estimated else ""), *counts])
    return f"{amounts}; {display.age(spending.last_read)}"


def _chart(report: Report, spending: Spending, zone: tzinfo) -> None:
    shades = " ▁▂▃▄▅▆▇█" if display.is_terminal() else " ...::::#"
    peak = max(spending.steps.values())
    # Rounded up, so that no spend looks like none.
    eighths = [-(-spending.steps[step] * _HEIGHT * 8 // peak) for step in range(report.width)]
    margin = len(dollars(peak))
    for row in reversed(range(_HEIGHT)):
        cells = "".join(shades[min(max(height - row * 8, 0), 8)] for height in eighths).rstrip()
        click.echo(f"  {dollars(peak) if row == _HEIGHT - 1 else '':{margin}} |{click.style(cells, fg='cyan')}")
    trips = {report.step_of(s.incident.opened) for s in report.stories if s.incident.opened >= report.since}
    axis = "".join(click.style("^", fg="red", bold=True) if n in trips else "-" for n in range(report.width))
    click.echo(f"  {'$0':>{margin}} +{axis}")
    start = f"{datetime.fromtimestamp(report.first, zone):%b %d %H:%M} "
    click.echo(
        f"  {'':{margin}}  {start}{'now':>{max(3, report.width - len(start))}}" + ("  ^ incident" if trips else "")
    )


def _tops(report: Report, spending: Spending) -> None:
    for label in LABELS:
        if top := spending.top(label)[:_TOP]:
            click.secho(f"\nTop {label}s", bold=True)
            width = len(dollars(top[0][1]))
            for value, usd in top:
                name = safe(messages.named(value, report.names))
                click.echo(f"  {display.bar(usd / spending.usd, 'cyan')}  {dollars(usd):>{width}}  {name}")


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
