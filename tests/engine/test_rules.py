"""Counting and tripping, told on a timeline."""

import pytest

from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
DAILY = "daily: {sources: api, spend: 100, per: day, stop: workers}"


def test_a_rule_trips_when_its_value_reaches_the_limit(world):
    world.configure(BURST)
    world.spend("49.999999")
    world.run()
    assert world.rule()[0] == "ok"
    world.spend("0.000001")
    world.run()
    assert world.rule() == ("tripped", 50)
    assert world.workers.up == {"w1": False}


@pytest.mark.parametrize(("limit", "value"), [("tokens: 3000", 3000), ("calls: 3", 3)])
def test_tokens_and_calls_are_limits_too(world, limit, value):
    world.configure(f"r: {{sources: api, {limit}, within: 1h}}")
    for expected in ("ok", "ok", "tripped"):
        world.spend(0, tokens=1000)
        world.run()
        assert world.rule()[0] == expected
    assert world.rule()[1] == value


def test_a_one_minute_rule_works_on_data_five_minutes_late(world):
    world.configure("burst: {sources: api, spend: 50, within: 1m}")
    world.spend(60, at="11:54", until="11:55")
    world.run()
    assert world.rule() == ("tripped", 60)


def test_an_old_burst_trips_nothing(world):
    world.configure(BURST)
    world.spend(500, at="11:30", until="11:31")
    world.run()
    assert world.rule() == ("ok", 0)


def test_late_data_is_not_lumped_into_one_window(world):
    world.configure(BURST)
    world.spend(40, at="11:41")
    world.spend(40, at="11:59")
    world.run()
    assert world.rule() == ("ok", 40)


def test_a_span_is_spread_evenly(world):
    world.configure(BURST)
    world.spend(120, at="11:00", until="12:00")
    world.run()
    assert world.rule() == ("ok", 20)


def test_a_span_never_reaches_past_the_moment_of_reading(world):
    world.configure(DAILY, at="23:00")
    world.spend(80, at="22:00", until="2026-03-11T06:00Z")
    world.run()
    assert world.rule() == ("warning", 80)


def test_a_revision_replaces_up_or_down(world):
    world.configure(BURST)
    for usd in (30, 45, 10):
        world.spend(usd, at="11:58", until="11:59", id="bucket")
        world.run(60)
        assert world.rule() == ("ok", usd)


def test_where_counts_only_matching_charges(world):
    world.configure("r: {sources: api, spend: 50, within: 10m, where: {model: [a, b], project: p}}")
    world.spend(1, model="a", project="p")
    world.spend(2, model="b", project="p")
    world.spend(100, model="c", project="p")
    world.spend(100, model="a")
    world.run()
    assert world.rule() == ("ok", 3)


def test_each_gives_every_value_the_limit_and_stops_only_the_offender(world):
    world.configure("r: {sources: api, spend: 50, within: 10m, each: key, stop: workers}")
    world.workers.up = {"a": True, "b": True}
    world.spend(40, key="a")
    world.spend(45, key="b")
    world.run()
    assert world.rule() == ("ok", 45)
    world.spend(10, key="a")
    world.run()
    assert [incident["each"] for incident in world.incidents()] == ["a"]
    assert world.workers.up == {"a": False, "b": True}


def test_spend_without_the_label_does_not_escape_each(world):
    world.configure("r: {sources: api, spend: 50, within: 10m, each: key}")
    world.spend(60)
    world.run()
    assert [incident["each"] for incident in world.incidents()] == ["(none)"]


def test_the_day_begins_in_the_configured_zone_and_may_have_25_hours(world):
    world.configure(DAILY, PARTS.replace("UTC", "America/New_York"), at="2026-11-02T04:30Z")
    world.spend(7, at="2026-11-01T03:59Z")
    world.spend(20, at="2026-11-01T04:01Z")
    world.spend(3)
    world.run()
    assert world.rule() == ("ok", 23)
    world.skip_to("2026-11-02T05:00Z")
    assert world.rule() == ("ok", 0)


def test_yesterday_can_still_trip_until_its_data_is_in(world):
    world.configure(DAILY, at="2026-03-11T00:05Z")
    world.spend(120, at="23:58", until="23:59")
    world.run()
    assert world.rule() == ("tripped", 120)
    world.resume("daily")
    world.run(60)
    assert world.rule() == ("ok", 0)


def test_yesterday_is_closed_once_the_lag_has_passed(world):
    world.configure(DAILY, at="2026-03-11T00:16Z")
    world.spend(120, at="23:58", until="23:59")
    world.run()
    assert world.rule() == ("ok", 0)


def test_with_auto_resume_a_late_trip_only_alerts(world):
    world.configure(DAILY.replace("}", ", auto_resume: true}"), at="2026-03-11T00:05Z")
    world.spend(120, at="23:58")
    world.run(60)
    world.restart()
    assert world.workers.up == {"w1": True}
    assert not world.incidents()
    assert len(world.team.texts("critical")) == 1


def test_auto_resume_lifts_the_stop_when_the_next_period_begins(world):
    world.configure(DAILY.replace("}", ", auto_resume: true}"), at="23:58")
    world.spend(120)
    world.run_until("23:59:59")
    assert world.workers.up == {"w1": False}
    world.run(120)
    assert world.workers.up == {"w1": True}
    assert world.rule() == ("ok", 0)
    assert [alert.level for alert in world.team.alerts] == ["critical", "info"]


def test_without_auto_resume_the_stop_outlasts_the_period(world):
    world.configure(DAILY, at="23:58")
    world.spend(120)
    world.run()
    world.skip_to("2026-03-11T09:00Z")
    assert world.rule() == ("tripped", 0)
    assert world.workers.up == {"w1": False}


def test_each_warning_is_announced_once_in_a_period(world):
    world.configure(DAILY)
    for usd in (49, 2, 1, 40):
        world.spend(usd)
        world.run()
        world.restart()
    assert [alert.headlines for alert in world.team.alerts] == [
        ("daily has passed 50%: $51.00 of $100.00 today",),
        ("daily has passed 90%: $92.00 of $100.00 today",),
    ]
    world.skip_to("2026-03-11T09:00Z")
    world.spend(60)
    world.run()
    assert len(world.team.alerts) == 3


def test_a_rolling_warning_is_announced_once_in_an_episode(world):
    world.configure("r: {sources: api, spend: 50, within: 10m, warn_at: 50%}")
    for _ in range(2):
        world.spend(30)
        world.run(600)
        assert world.rule()[0] == "warning"
        world.run(1000)
        assert world.rule() == ("ok", 0)
    assert len(world.team.texts("warning")) == 2


def test_an_incident_that_stops_nothing_closes_itself(world):
    world.configure("r: {sources: api, spend: 50, within: 10m}")
    world.spend(60)
    world.run()
    assert "Nothing was stopped" in world.team.texts("critical")[0]
    world.run(1500)
    assert not world.incidents()
    assert [alert.level for alert in world.team.alerts] == ["critical", "info"]


def test_sources_of_a_rule_are_added_up(world):
    parts = PARTS.replace("sources:\n", "sources:\n  log: {type: usage-log, path: x}\n")
    world.configure("r: {sources: [api, log], spend: 50, within: 10m}", parts)
    world.spend(25, id="same")
    world.spend(25, id="same", source="log")
    world.run()
    assert world.rule() == ("tripped", 50)
