"""A start reads sums in place of charges. It must come to the same figures, then and ever after."""

import random
from contextlib import closing

import pytest

from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.ports import Reading
from spend_watchdog.core.units import DAY, HOUR, MINUTE
from spend_watchdog.engine import judge, label_values, rule_totals
from spend_watchdog.store import ledger, rollup, rows, sums
from tests.support.world import PARTS, World, as_format_one

SLOW = PARTS.replace("every: 10s", "every: 300d").replace("UTC", "Asia/Kathmandu")
RULES = """
day: {sources: api, spend: 900, per: day, each: key, stop: workers}
month: {sources: api, calls: 1000000, per: month}
hours: {sources: api, spend: 1500, within: 3h, stop: workers}
days: {sources: api, spend: 1000000, within: 2d, each: key}
"""


def file(world, charges):
    world.engine.pollers["api"].take(Reading(list(charges)), world.now)


def figures(engine):
    now = engine.context.runtime.now()
    verdicts = {name: meter.verdicts(now) for name, meter in engine.context.totals.meters.items()}
    return {name: sorted(v for v in each if v.value) for name, each in verdicts.items()}


@pytest.mark.parametrize("seed", range(8))
def test_an_engine_that_is_restarted_agrees_with_one_that_never_is(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(rollup, "KEEP_SINGLE", 30 * DAY)  # Merging blurs the times within a quarter hour.
    dice = random.Random(seed)
    for name in ("steady", "restarted"):
        (tmp_path / name).mkdir()
    with closing(World(tmp_path / "steady")) as steady, closing(World(tmp_path / "restarted")) as restarted:
        for world in (steady, restarted):
            world.configure(RULES, SLOW)
        for _ in range(30):
            charges = []
            for _ in range(12):
                end = steady.now - dice.choice([0, MINUTE, HOUR, 5 * HOUR]) * dice.random()
                start, id = end - dice.choice([0, 0, 0, 60, 2000]), f"{steady.now // 9000}/{dice.randrange(25)}"
                charges.append(Charge(id, start, end, dice.randrange(10**8), 0, 1, labels(key=dice.choice("abc"))))
            wait, resume = dice.choice([7, 400, 1000, 4000, 20_000]), dice.random() < 0.3
            for world in (steady, restarted):
                file(world, charges)
                world.run(2, tick=2)
                if resume and world.incidents():
                    world.resume(allow="800" if any(i["rule"] == "day" for i in world.incidents()) else None)
            if dice.random() < 0.4:
                restarted.restart()
            for world in (steady, restarted):
                world.run(wait, tick=800)
            assert figures(restarted.engine) == figures(steady.engine)
            assert restarted.incidents() == steady.incidents()


@pytest.mark.parametrize("seed", range(4))
def test_calls_that_a_start_sums_by_the_step_leave_a_window_as_they_would_one_by_one(tmp_path, seed):
    dice = random.Random(seed)
    rules = """
        short: {sources: api, spend: 1000000, within: 10m}
        long: {sources: api, spend: 1000000, within: 1h}
        """
    for name in ("steady", "restarted"):
        (tmp_path / name).mkdir()
    with closing(World(tmp_path / "steady")) as steady, closing(World(tmp_path / "restarted")) as restarted:
        wait = dice.uniform(0, 900)
        ends = [steady.now + wait - dice.randrange(0, 5400, 30) - dice.random() * 3 for _ in range(1500)]
        charges = [
            Charge(str(n), end - dice.choice([0, 0, 0, 60]), end, dice.randrange(10**6), 0, 1)
            for n, end in enumerate(ends)
        ]
        for world in (steady, restarted):
            world.configure(rules, SLOW)
            world.run(wait, tick=900)
            file(world, charges)
            world.run(0)
        restarted.restart()
        for _ in range(25):
            revised = [charge._replace(usd=0) for charge in dice.sample(charges, 5)]
            for world in (steady, restarted):
                file(world, revised)
                world.run(197, tick=197)
            assert figures(restarted.engine) == figures(steady.engine)


def test_what_check_has_read_but_not_saved_replaces_its_part_of_a_sum(world):
    world.configure(RULES, SLOW)
    file(world, [Charge(id, world.now - HOUR, world.now - HOUR, 5 * 10**6, 0, 1) for id in "ab"])
    world.run(0)
    world.store.writable = False
    file(world, [Charge("a", world.now - HOUR, world.now - HOUR, 7 * 10**6, 0, 1)])
    world.engine.context.totals.rebuild(world.now)
    assert (world.rule("hours")[1], world.rule("month")[1]) == (12, 2)


@pytest.mark.parametrize("passes_before_each_crash", [0, 1, 3])
def test_an_upgrade_keeps_its_stops_while_it_sums_and_no_crash_spoils_it(world, monkeypatch, passes_before_each_crash):
    world.configure(RULES, SLOW)
    file(world, (Charge(str(n), world.now - n * 9, world.now - n * 9, 10**6, 0, 1) for n in range(1000)))
    world.run()
    before = world.status()
    world.close()
    as_format_one(world.config.state_dir)
    monkeypatch.setattr(sums, "_BATCH", 50)
    monkeypatch.setattr(rule_totals, "_BATCH", 50)
    monkeypatch.setattr(world, "run", lambda seconds: None)
    for _ in range(3):
        world.workers.up["w1"] = True
        world.restart()
        world.engine.context.state.incidents[0].each = None  # The scripted target would look for a worker "(none)".
        for _ in range(passes_before_each_crash):
            world.runtime.run_for(0, lambda: None)
            world.engine.step()
        assert world.engine.is_counting
        assert world.workers.up["w1"] is (passes_before_each_crash < 2)
    assert "still being counted" in world.status()["warnings"][-1]
    world.runtime.run_for(100, world.engine.step)
    assert (world.status()["rules"], len(world.incidents())) == (before["rules"], 1)


def test_a_start_and_an_alert_read_few_of_the_charges(world, monkeypatch):
    world.configure(RULES, SLOW)
    times = [world.now - n * 10 for n in range(4000)]
    file(world, (Charge(str(t), t, t, 10**5, 0, 1, labels(key="a", model="m")) for t in times))
    world.run(0)
    decoded = []
    monkeypatch.setattr(ledger, "from_row", lambda row: decoded.append(row) or rows.from_row(row))
    world.restart()
    world.spend(600, key="a", model="n")
    file(world, world.api.charges.values())
    world.run(2)
    assert "day tripped for key a: $1,000.00 of $900.00" in world.team.texts("critical")[0]
    assert "Top model n: $600.00" in world.team.texts("critical")[0]
    assert len(decoded) < 600


def test_label_values_past_the_limit_are_pooled_announced_and_still_counted(world, monkeypatch):
    monkeypatch.setattr(label_values, "MOST_VALUES", 10)
    rules = """
        all: {sources: api, spend: 1000, per: month}
        each: {sources: api, spend: 1000, per: month, each: project}
        one: {sources: api, spend: 1000, per: month, where: {project: p99}}
        """
    world.configure(rules, SLOW)
    when = world.now - 2 * DAY
    file(world, (Charge(str(n), when, when, 10**6, 0, 1, labels(project=f"p{n}", key="k")) for n in range(100)))
    world.run(120)
    world.restart()
    assert [world.rule(name)[1] for name in ("all", "each", "one")] == [100, 89, 1]
    assert "values of project today, so further ones are pooled as (other)" in world.team.texts("warning")[0]
    assert world.store.db.execute("SELECT count(*) FROM charges").fetchone() == (12,)


def test_more_keys_than_a_pass_judges_trip_in_one_alert_and_resume_lists_only_a_few(world, monkeypatch):
    monkeypatch.setattr(judge, "_MOST_CHANGED", 50)
    world.configure("day: {sources: api, spend: 1, per: day, each: project, stop: workers}", SLOW)
    file(world, (Charge(str(n), world.now, world.now, 10**6, 0, 1, labels(project=f"p{n}")) for n in range(250)))
    world.run(5, tick=0.25)
    (alert,) = world.team.alerts
    assert (len(alert.incidents), alert.headlines[-1], len(world.incidents())) == (250, "And 240 more.", 250)
    assert len(world.resume(allow="5").splitlines()) < 20
    assert (world.incidents(), world.workers.up) == ([], {"w1": True})


def test_looking_for_estimates_does_not_scan_the_other_charges(world):
    world.configure(RULES, SLOW)
    file(world, (Charge(str(n), world.now, world.now, 1, 0, 1, estimated=n == 999) for n in range(1000)))
    world.run(0)
    steps = []
    world.store.db.set_progress_handler(lambda: steps.append(1), 1)
    found, _ = world.store.ledger.estimates("api", "", 10)
    assert ([entry.charge.id for entry in found], len(steps) < 200) == (["999"], True)


def test_what_may_change_the_ledger_starts_only_once_that_is_counted(world, monkeypatch):
    world.configure(RULES, SLOW)
    file(world, [Charge("a", world.now, world.now, 10**6, 0, 1)])
    world.run(0)
    monkeypatch.setattr(rule_totals, "_BATCH", 1)
    seen = []
    world.engine.start(then=lambda: seen.append(world.rule("days")[1]))
    assert seen == []
    world.run(60)
    assert seen == [1]


def test_a_charge_from_the_future_neither_trips_a_restarted_window_nor_has_every_pass_count_again(world, monkeypatch):
    world.configure("hours: {sources: api, spend: 100, within: 3h, stop: workers}", SLOW)
    times = {"past": world.now - 2 * HOUR, "future": world.now + 2 * HOUR}  # No window holds both.
    file(world, (Charge(id, time, time, 60 * 10**6, 0, 1) for id, time in times.items()))
    world.run(0)
    world.restart()
    rebuilds = []
    monkeypatch.setattr(world.engine.context.totals, "rebuild", rebuilds.append)
    world.run()
    assert (world.rule()[1], world.incidents(), rebuilds) == (60, [], [])


def test_a_start_does_not_put_charges_from_days_ahead_into_one_window(world):
    world.configure("hour: {sources: api, spend: 100, within: 1h, stop: workers}", SLOW)
    times = [world.now + 3 * DAY, world.now + 4 * DAY]
    file(world, (Charge(str(time), time, time, 60 * 10**6, 0, 1) for time in times))
    world.run(0)
    world.restart()
    assert (world.rule()[1], world.incidents()) == (60, [])
