"""Stops that lift themselves."""

import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.core.errors import Failure

EARLY = "early: {sources: api, spend: 50, within: 10m, stop: workers, resume_after: 5m}"
DAILY = "daily: {sources: api, spend: 100, per: day, stop: workers}"


def trip_and_lift(world):
    world.spend(60)
    world.run(20)
    assert not world.workers.up["w1"]
    world.run(300)
    assert world.workers.up["w1"]


def test_the_stop_lifts_itself_on_time_across_a_restart_and_old_spend_does_not_trip_again(world):
    world.configure(EARLY)
    world.spend(60)
    world.run_until("12:03")
    assert "early resumes by itself 5m after the trip." in world.team.texts("critical")[0]
    world.restart(down_for=60)
    world.run_until("12:05")
    assert not world.workers.up["w1"]
    world.run_until("12:06")
    assert (world.workers.up["w1"], world.incidents(), world.rule()) == (True, [], ("ok", 0))
    assert "early resumed: 5m have passed" in world.team.texts("info")[-1]


def test_it_lifts_nothing_that_another_incident_holds(world):
    world.configure(f"{EARLY}\n{DAILY}")
    world.spend(60)
    world.run(60)
    world.spend(60)
    world.run_until("12:10")
    assert [incident["rule"] for incident in world.incidents()] == ["daily"]
    assert not world.workers.up["w1"]


def test_it_does_not_lift_a_stop_for_blindness(world):
    world.configure(EARLY.replace("}", ", when_blind: stop}"))
    world.api.failure = Failure("HTTP 401", permanent=True)
    world.run_until("12:20")
    assert (world.workers.up["w1"], len(world.team.texts("critical")), world.team.texts("info")) == (False, 1, [])


def test_the_owner_hears_once_that_a_rule_keeps_tripping_and_again_after_a_quiet_spell(world):
    world.configure(EARLY)
    for _ in range(5):
        trip_and_lift(world)
        world.restart()
    assert ["keeps tripping" in text for text in world.team.texts()] == [False, False, True]
    world.skip_to("14:00")
    trip_and_lift(world)
    assert [alert.level for alert in world.team.alerts[3:]] == ["critical", "info"]


def test_a_stop_that_fails_is_announced_however_often_the_rule_has_tripped(world):
    world.configure(EARLY)
    for _ in range(3):
        trip_and_lift(world)
    world.workers.stuck = {"w1"}
    world.spend(60)
    world.run(20)
    assert "NOT STOPPED" in world.team.texts("critical")[-1]


def test_it_needs_within_and_another_rule_that_stops_for_good(world):
    with pytest.raises(ConfigError, match="resume_after: needs within"):
        world.configure(EARLY.replace("within: 10m", "per: day"))
    world.configure(EARLY)
    assert "no other rule stops for good" in str(world.status()["warnings"])
    world.configure(f"{EARLY}\n{DAILY}")
    assert "no other rule stops for good" not in str(world.status()["warnings"])
