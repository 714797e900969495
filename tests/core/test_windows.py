"""Seeded properties: the tallies against plain arithmetic, and periods against the calendar."""

import random
from datetime import UTC, datetime
from fractions import Fraction
from zoneinfo import ZoneInfo

import pytest

from spend_watchdog.core.charges import Charge
from spend_watchdog.core.units import Period
from spend_watchdog.core.windows import PeriodTally, RollingTally

START = 1_773_144_000


def within(charges, start, end):
    total = Fraction()
    for charge in charges:
        if charge.start == charge.end:
            total += charge.usd if start <= charge.start < end else 0
        else:
            overlap = max(0, min(end, charge.end) - max(start, charge.start))
            total += charge.usd * Fraction(overlap) / Fraction(charge.end - charge.start)
    return total


@pytest.mark.parametrize("seed", range(12))
def test_the_peak_is_the_highest_window_through_revisions_and_time(seed):
    dice = random.Random(seed)
    width, lag = dice.choice([600, 900]), dice.choice([0, 30, 120])  # Both move in steps of one second.
    tally, charges, now = RollingTally(width), [], START
    for _ in range(25):
        now += dice.choice([0, 1, 20, 300])
        if charges and dice.random() < 0.3:
            gone = charges.pop(dice.randrange(len(charges)))
            tally.add(gone, gone.usd, -1)
        else:
            end = now - dice.randrange(800)
            charges.append(Charge("", end - dice.choice([0, 0, 1, 60, 2000]), end, dice.randrange(10**8)))
            tally.add(charges[-1], charges[-1].usd, 1)
        totals = [within(charges, end - width, end) for end in range(now - lag + 1, now + 2)]
        assert abs(tally.peak(now - lag) - max(totals)) <= 0.51
        assert abs(tally.total(now) - totals[-1]) <= 0.51


@pytest.mark.parametrize("width", [1, 30, 61, 3600, 86400, 30 * 86400])
def test_calls_a_whole_window_apart_are_never_added_up(width):
    dice = random.Random(width)
    for _ in range(50):
        first = START + dice.random() * width
        for apart, expected in ((width + 0.001, 1), (width * 0.997, 2)):
            tally = RollingTally(width)
            for time in (first, first + apart):
                tally.add(Charge("", time, time, 1), 1, 1)
            assert tally.peak(START) == expected


def test_a_tally_forgets_what_has_left_its_reach():
    tally = RollingTally(600)
    tally.add(Charge("", START, START + 60, 7), 7, 1)
    assert (tally.peak(START + 700), bool(tally)) == (0, False)


@pytest.mark.parametrize(
    "zone", ["UTC", "America/New_York", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"]
)
@pytest.mark.parametrize("unit", ["day", "week", "month"])
def test_periods_tile_the_year_and_a_span_loses_nothing_across_them(zone, unit):
    period, tally = Period(unit, ZoneInfo(zone)), PeriodTally(Period(unit, ZoneInfo(zone)), lag=0)
    start = period.start(START)
    while start < START + 366 * 86400:
        assert period.around(start)[0] == start
        end = period.around(start)[1]
        assert period.around(end - 0.001) == (start, end)
        before, first = (datetime.fromtimestamp(time, period.zone) for time in (end - 1, end))
        assert before.day != first.day
        assert {"day": True, "week": first.weekday() == 0, "month": first.day == 1}[unit]
        start = end
    tally.add(Charge("", START, START + 100 * 86400, 0), 1_000_003, 1)
    assert sum(tally.totals.values()) == 1_000_003


def test_a_span_over_midnight_is_shared_between_the_days():
    tally = PeriodTally(Period("day", UTC), lag=0)
    tally.add(Charge("", 86400 - 3600, 86400 + 3 * 3600, 0), 100, 1)
    assert tally.totals == {0: 25, 86400: 75}
