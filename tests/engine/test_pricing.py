"""An estimate is replaced when the truth arrives, wherever it is stored."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from spend_watchdog.clients.prices import Pricer
from spend_watchdog.config.settings import ModelPrice
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.ports import Reading
from spend_watchdog.core.units import DAY, HOUR
from spend_watchdog.core.usage import Usage
from spend_watchdog.daemon import offline
from spend_watchdog.engine import rule_totals
from spend_watchdog.store import database
from tests.support.world import PARTS, as_format_one

RULE = "r: {sources: api, spend: 10000, within: 90d}"
KNOWN = PARTS + "prices: {mystery: {input: 2, output: 10}}"


def call(world, id, ago=60, model="mystery", tokens=10**6, span=0, keep_largest=False):
    """File a call as a source does that reads it only once."""
    start = world.now - ago
    usd, guesses, usage = Pricer(world.config).cost([Usage(model, {"input_tokens": tokens})], start)
    charge = Charge(id, start, start + span, usd, tokens, 1, labels(model=model), bool(guesses), usage)
    world.engine.pollers["api"].take(Reading([charge], notices=list(guesses), keep_largest=keep_largest), world.now)
    world.run(0)


def tidy(world):
    world.restart()
    world.run(90)


def stored(world):
    return world.store.db.execute("SELECT usd / 1e6, estimated, grain FROM charges ORDER BY ends, usd").fetchall()


def test_adding_the_price_corrects_single_and_merged_estimates_and_withdraws_the_warning(world):
    world.configure(RULE)
    for number, ago in enumerate((60, 2 * DAY - 9, 2 * DAY - 8)):
        call(world, str(number), ago)
    tidy(world)
    call(world, "late", 2 * DAY)
    tidy(world)
    assert stored(world) == [(90, 1, 900), (30, 1, 0)]
    assert "no price is known" in str(world.status()["warnings"])
    world.configure(RULE, KNOWN)
    assert (world.rule()[1], stored(world)) == (8, [(6, 0, 900), (2, 0, 0)])
    assert "no price is known" not in str(world.status()["warnings"])
    world.configure(RULE, KNOWN.replace("input: 2", "input: 5"))
    assert world.rule()[1] == 8  # It is no longer an estimate.


def test_an_estimate_merged_into_a_day_is_still_priced_again(world):
    world.configure(RULE.replace("90d", "1h"))
    call(world, "a", 50 * DAY - 100)
    call(world, "b", 50 * DAY - HOUR)
    tidy(world)
    world.configure(RULE, KNOWN)
    assert stored(world) == [(4, 0, DAY)]


def test_merging_keeps_short_and_long_requests_at_their_own_prices(world):
    world.configure(RULE)
    for number, tokens in enumerate((150_000, 150_000, 300_000)):
        call(world, str(number), 2 * DAY - 9, "gpt-5.7", tokens)
    before = world.rule()[1]
    tidy(world)
    world.restart()
    assert (world.rule()[1], len(stored(world)), before) == (before, 1, 4.5)


def test_a_guess_that_joins_a_corrected_quarter_hour_takes_nothing_from_it(world):
    world.configure(RULE)
    call(world, "a", 2 * DAY - 9)
    tidy(world)
    world.configure(RULE, KNOWN)
    world.configure(RULE)
    call(world, "b", 2 * DAY)
    tidy(world)
    world.configure(RULE, KNOWN)
    assert world.rule()[1] == 4


def test_check_sees_the_corrected_figure_and_writes_nothing(world):
    world.configure(RULE)
    call(world, "a")
    known = replace(world.config, prices={"mystery": ModelPrice(input="2", output="10")})
    with offline.opened(known) as (engine, _):
        assert [entry.charge.usd for entry in engine.context.store.ledger.entries("api", 0)] == [2 * 10**6]
    assert stored(world) == [(30, 1, 0)]


def test_a_log_that_repeats_a_call_neither_brings_back_a_guess_nor_is_outweighed_by_one(world):
    world.configure(RULE)
    call(world, "a", keep_largest=True)
    old_guess = Charge("b", world.now, world.now, 31 * 10**6, 10**6, 1, labels(model="mystery"), True)
    world.engine.pollers["api"].take(Reading([old_guess]), world.now)
    world.run(0)
    world.configure(RULE, KNOWN)
    call(world, "b", keep_largest=True)
    world.configure(RULE)
    call(world, "a", keep_largest=True)
    assert world.rule()[1] == 4


def test_a_higher_price_for_a_long_span_is_no_new_spend_after_a_resume(world):
    rule = "r: {sources: api, spend: 25, per: day, stop: workers}"
    world.configure(rule)
    call(world, "a", 3 * HOUR, span=2 * HOUR)
    world.resume("r", allow="5")
    world.configure(rule, KNOWN.replace("input: 2", "input: 100"))
    world.run()
    assert world.incidents() == []


@pytest.mark.parametrize(("parts", "usd"), [(PARTS, 31.5), (KNOWN, 2.08)], ids=["unknown", "known"])
def test_a_guess_in_the_first_file_format_falls_to_its_uncached_price_once_that_is_known(world, parts, usd):
    world.configure(RULE)
    world.close()
    as_format_one(world.config.state_dir)
    with closing(sqlite3.connect(world.config.state_dir / database.FILE, isolation_level=None)) as db:
        row = "api", "a", world.now, world.now, 990_000 * 30 + 10_000 * 180, 10**6, 1, '{"model":"mystery"}', 1, 1
        db.execute("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, 0)", row)
    for _ in range(2):
        world.configure(RULE, parts)
        assert stored(world) == [(usd, 1, 0)]


def test_a_start_that_prices_estimates_again_counts_each_once_at_its_new_price(world, monkeypatch):
    world.configure(RULE)
    for number in range(4):
        call(world, str(number), ago=number * DAY + 5)
    monkeypatch.setattr(rule_totals, "_BATCH", 1)
    world.configure(RULE, KNOWN)
    world.run(60)
    assert world.rule()[1] == 8
