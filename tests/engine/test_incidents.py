"""A stop holds, says what it did, and is lifted only by a person."""

import pytest

from spend_watchdog.core.errors import Failure, Refusal
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
DAILY = "daily: {sources: api, spend: 100, per: day, stop: workers}"


def trip(world, rules=BURST, usd=60, parts=PARTS):
    world.configure(rules, parts)
    world.spend(usd, key="key_a", model="gpt-4-turbo")
    world.run()


def test_the_alert_tells_a_sleeper_all_that_they_need(world):
    trip(world, usd="50.7")
    (text,) = world.team.texts()
    first, stopped, top, command = text.splitlines()
    assert first.endswith(f"on {world.engine.context.outbox.host}: burst tripped: $50.70 of $50.00 in 10m")
    assert stopped == "workers: stopped 1 worker (w1)."
    assert top == "Top key key_a: $50.70, model gpt-4-turbo: $50.70."
    assert command == f"To resume: spend-watchdog resume burst -c {world.config.path}"


@pytest.mark.parametrize(("limit", "top"), [("tokens: 1000", "3,000 tokens"), ("calls: 2", "3 calls")])
def test_the_top_spender_has_its_unit(world, limit, top):
    world.configure(f"burst: {{sources: api, {limit}, within: 10m, stop: workers}}")
    for _ in range(3):
        world.spend(1, tokens=1000, key="key_a")
    world.run()
    assert f"Top key key_a: {top}." in world.team.texts()[0]


@pytest.mark.parametrize(("keys", "named"), [(10, True), (11, False)])
def test_an_alert_about_more_trips_than_it_lists_names_no_top_spender(world, keys, named):
    world.configure("burst: {sources: api, spend: 50, within: 10m, each: key, stop: workers}")
    for key in range(keys):
        world.spend(60, key=f"key_{key}", model="gpt-4-turbo")
    world.run()
    assert ("Top model" in world.team.texts()[0]) == named


def test_a_restart_keeps_the_brake_on_and_pages_nobody(world):
    trip(world)
    for launch in range(6):
        if launch == 3:
            world.restart(down_for=3600)
        world.workers.up[f"cron{launch}"] = True
        world.run(1)
        assert not any(world.workers.up.values())
    assert len(world.incidents()) == len(world.team.alerts) == 1
    journal = [(line.event, line.detail) for line in world.store.journal.lines(1)]
    assert journal[1:] == [("stopped", name) for name in world.workers.up]


def test_rules_that_trip_together_share_one_alert(world):
    trip(world, f"{BURST}\n{DAILY}", 120)
    (alert,) = world.team.alerts
    assert len(alert.headlines) == 2
    assert "nothing to stop" not in str(alert)
    assert "resume burst daily --allow 10 " in alert.commands[0]


def test_a_rule_alerts_only_its_own_channels(world):
    parts = PARTS + '  other: {type: slack, webhook_url: "http://127.0.0.1:1/other"}\n'
    trip(world, BURST.replace("}", ", alert: other}"), parts=parts)
    assert (len(world.team.alerts), len(world.other.alerts)) == (0, 1)


def test_a_target_that_found_nothing_says_so(world):
    world.configure(BURST)
    world.workers.up = {}
    world.spend(60)
    world.run()
    assert "workers: found nothing to stop" in world.team.texts("critical")[0]


def test_a_failed_stop_is_named_retried_and_followed_up(world):
    world.configure(BURST)
    world.workers.up["w2"], world.workers.stuck = True, {"w2"}
    world.spend(60)
    world.run(120)
    assert world.incidents()[0]["targets"] == {"workers": "failed"}
    (text,) = world.team.texts()
    assert "NOT STOPPED, workers: w2: refuses" in text
    world.workers.stuck = set()
    world.run(120)
    assert world.incidents()[0]["targets"] == {"workers": "stopped"}
    assert [alert.level for alert in world.team.alerts] == ["critical", "warning"]


def test_a_flapping_stop_does_not_flood_the_phone(world):
    trip(world)
    for flap in range(20):
        world.workers.up["w1"], world.workers.stuck = True, {"w1"} if flap % 2 else set()
        world.run(5)
    assert len(world.team.alerts) == 4


def test_spend_that_goes_on_alarms_at_a_tenth_and_at_each_doubling(world):
    trip(world)
    world.spend(30, at=world.now + 30)  # In flight at the stop.
    world.run(120)
    alarms = []
    for usd in (4, 1, 4, 1, 9, 1):
        world.spend(usd)
        world.run(310, tick=60)
        world.restart()
        alarms.append(len(world.team.texts("critical")) - 1)
    assert alarms == [0, 1, 1, 2, 2, 3]
    assert "burst is still spending: $50.00 since the stop" in world.team.texts()[-1]


def test_dry_run_does_everything_but_the_stop(world):
    trip(world, parts=PARTS + "mode: dry-run")
    assert world.workers.up == {"w1": True}
    assert world.incidents()[0]["targets"] == {"workers": "dry-run"}
    assert "(dry-run)" in world.team.texts()[0]
    assert "would stop 1 worker (w1)" in world.team.texts()[0]
    world.run(1600)
    assert not world.incidents()


def test_starting_in_enforce_judges_dry_run_incidents_afresh(world):
    trip(world, DAILY, 120, PARTS + "mode: dry-run")
    world.configure(DAILY)
    assert [(i["id"], i["targets"]) for i in world.incidents()] == [(2, {"workers": "stopped"})]


def test_old_spend_never_trips_again_however_late_it_is_reported(world):
    trip(world)
    assert "Restored: w1" in world.resume("burst")
    world.spend(500, at=world.now - 30, until=world.now + 30)
    world.run(60)
    world.restart()
    assert (world.rule(), world.workers.up) == (("ok", 0), {"w1": True})
    world.spend(50)
    world.run()
    assert world.rule() == ("tripped", 50)


def test_of_a_long_span_only_growth_reported_after_the_lag_counts(world):
    world.configure(DAILY)
    world.spend(120, at="00:00", until="23:59", id="today")
    world.run()
    world.resume("daily", allow="$20")
    world.spend(150, at="00:00", until="23:59", id="today")
    world.run(1000)
    assert world.rule() == ("ok", 0)
    world.spend(155, at="00:00", until="23:59", id="today")
    world.run()
    world.restart()
    assert world.rule() == ("ok", 5)


def test_a_per_rule_needs_an_allowance_in_the_period_in_which_it_tripped(world):
    trip(world, DAILY, 120)
    with pytest.raises(Refusal, match="resume daily --allow 10"):
        world.resume("daily")
    assert world.incidents()
    world.resume("daily", allow="20")
    world.spend(5)
    world.run()
    assert world.status()["rules"]["daily"] == {"state": "ok", "value": 5, "limit": 20}
    world.spend(15)
    world.run()
    assert world.rule() == ("tripped", 20)
    world.skip_to("2026-03-11T00:01Z")
    world.resume("daily")
    world.run()
    assert world.status()["rules"]["daily"] == {"state": "ok", "value": 0, "limit": 100}


@pytest.mark.parametrize(
    ("rule", "options", "said"),
    [
        ("brust", {}, 'Did you mean "burst"'),
        ("burst", {"allow": "5"}, "--allow is for"),
        ("burst", {"value": "a"}, "--value is for a rule with each"),
        ("daily", {"allow": "12,50"}, "comma"),
    ],
)
def test_a_refused_resume_changes_nothing(world, rule, options, said):
    trip(world, f"{BURST}\n{DAILY}", 120)
    with pytest.raises(Refusal, match=said):
        world.resume(rule, **options)
    assert len(world.incidents()) == 2


def test_what_another_incident_holds_stays_held(world):
    trip(world, f"{BURST}\n{DAILY}")
    world.spend(60)
    world.run()
    assert "Still held by daily: workers (w1). To lift that: spend-watchdog resume daily" in world.resume("burst")
    assert world.workers.up == {"w1": False}
    world.resume("daily", allow="5")
    assert world.workers.up == {"w1": True}


def test_under_each_a_resume_forgives_only_the_value_that_tripped(world):
    world.configure("r: {sources: api, spend: 50, within: 10m, each: key, stop: workers}")
    world.workers.up = dict.fromkeys("abc", True)
    for key, usd in {"a": 60, "b": 60, "c": 45}.items():
        world.spend(usd, key=key)
    world.run()
    world.resume("r", value="a")
    assert world.workers.up == {"a": True, "b": False, "c": True}
    world.spend(5, key="c")
    world.run()
    assert [incident["each"] for incident in world.incidents()] == ["b", "c"]


def test_a_failed_undo_is_reported_and_retried_across_a_restart(world):
    trip(world)
    world.workers.undo_failure = "no permission"
    assert "NOT restored: w1: no permission" in world.resume("burst")
    world.workers.undo_failure = None
    world.restart()
    assert world.workers.up == {"w1": True}


def test_an_incident_outlives_its_rule(world):
    trip(world)
    world.configure(DAILY)
    world.workers.up["w2"] = True
    world.run()
    assert not any(world.workers.up.values())
    world.resume("burst")
    assert all(world.workers.up.values())


def test_a_source_is_blind_after_its_patience_and_keeps_its_figures(world):
    world.configure(DAILY)
    world.spend(30)
    world.run()
    world.api.failure = Failure("HTTP 500")
    world.run(290)
    assert world.status()["sources"]["api"] | {"last_read": 0} == {"state": "ok", "last_read": 0, "error": "HTTP 500"}
    world.run(20)
    assert world.rule() == ("blind", 30)
    world.restart()
    world.api.failure = None
    world.run(120)
    assert [alert.level for alert in world.team.alerts] == ["warning", "info"]


def test_time_asleep_or_shut_down_is_not_blindness(world):
    world.configure(BURST.replace("}", ", when_blind: stop}"))
    world.api.failure = Failure("no network yet")
    world.skip_to("20:00")
    world.restart(down_for=7200)
    world.run(60)
    assert not world.incidents()


def test_a_crash_loop_does_not_hide_blindness(world):
    world.configure(BURST)
    world.api.failure = Failure("HTTP 500")
    for _ in range(6):
        world.run(61)
        world.restart()
    assert world.rule()[0] == "blind"


def test_failing_polls_back_off_and_honour_retry_after(world):
    world.configure(BURST)
    world.api.failure = Failure("HTTP 503")
    world.run(200)
    assert [round(poll - world.api.polls[0]) for poll in world.api.polls] == [0, 10, 20, 40, 80, 160]
    world.api.failure = Failure("HTTP 429", retry_after=300)
    world.run(400)
    assert world.api.polls[-1] - world.api.polls[-2] == 300


def test_when_blind_stop_fails_closed_and_a_resume_suspends_it_until_the_source_reads(world):
    world.configure(DAILY.replace("}", ", when_blind: stop}"))
    world.spend(30)
    world.run()
    for _ in range(2):
        world.api.failure = Failure("HTTP 401", permanent=True)
        world.run()
        assert world.workers.up == {"w1": False}
        world.resume("daily")
        world.restart()
        world.run(600)
        assert (world.rule(), world.workers.up) == (("blind", 30), {"w1": True})
        world.api.failure = None
        world.run(120)


@pytest.mark.parametrize("step", [3600, -3600])
def test_the_stop_still_happens_after_the_clock_steps(world, step):
    trip(world)
    world.resume("burst")
    world.run(60)
    world.runtime.step_clock(step)
    world.run(60)
    assert not world.incidents()
    world.spend(60)
    world.run()
    assert world.workers.up == {"w1": False}
