"""`report --csv`: one row for each day, source and set of labels."""

import csv
import io
from collections import defaultdict
from datetime import datetime
from decimal import Decimal

from spend_watchdog.core.charges import Charge, Labels
from spend_watchdog.core.units import DOLLAR, Period
from spend_watchdog.diagnostics.report import SpendReport, database_errors
from spend_watchdog.engine.context import Context

_FORMULA_STARTS = ("=", "+", "-", "@")


def as_csv(context: Context, report: SpendReport) -> str:
    with database_errors(context.store):
        days = _by_day(context, report)
    sources = context.config.sources.values()
    # The columns follow the config rather than the spend, so that one month's file can be added to another's.
    columns = sorted({*(label for s in sources for label in s.labels), *(n for _, _, tags in days for n, _ in tags)})
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    text.write(",".join(["day", "source", *columns, "usd", "tokens", "calls", "estimated"]) + "\n")
    for (day, source, labels), parts in sorted(days.items()):
        names = [source, *(dict(labels).get(column, "") for column in columns)]
        usd, tokens, calls = (sum(part.amount(measure) for part in parts) for measure in ("spend", "tokens", "calls"))
        if usd or tokens or calls:
            estimated = "yes" if any(part.estimated for part in parts) else "no"
            writer.writerow([day, *map(_as_text, names), Decimal(usd) / DOLLAR, tokens, calls, estimated])
    return text.getvalue()


def _by_day(context: Context, report: SpendReport) -> dict[tuple[str, str, Labels], list[Charge]]:
    """By day, source and labels: the part of each charge that falls there."""
    day, starts = Period("day", context.config.zone), [report.since]
    while (midnight := day.around(starts[-1])[1]) < report.until:
        starts.append(midnight)
    dates = [f"{datetime.fromtimestamp(start, day.zone):%Y-%m-%d}" for start in starts]
    found = defaultdict(list)
    for source in context.config.sources:
        for charge in report.charges(source, starts):
            for slot, part in report.parts(charge, starts):
                found[dates[slot], source, charge.labels].append(part)
    return found


def _as_text(cell: str) -> str:
    """An agent can choose a label, and a spreadsheet runs a cell that looks like a formula, even in quotes."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell
