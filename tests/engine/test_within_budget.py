"""Nothing is stopped for spend that is old, forgiven, or no longer running."""

import pytest

from spend_watchdog.core.charges import Gauge
from spend_watchdog.core.units import DOLLAR
from tests.support.world import PARTS

FLEET = PARTS.replace("type: openai, admin_key: scripted", "type: aws-ec2")
RATE = "burn: {sources: api, rate: $20/h, stop: workers}"
MONTH = "month: {sources: api, spend: $100, per: month, stop: workers}"


def test_a_fleet_that_an_earlier_run_saw_trips_nothing(world):
    world.configure(RATE, "mode: dry-run\n" + FLEET)
    world.api.running = [Gauge((), 50 * DOLLAR)]
    world.run()
    assert world.rule() == ("tripped", 50)
    world.api.running, world.latency["source api"] = [Gauge((), DOLLAR)], 20
    world.configure(RATE, FLEET)
    world.run(60)
    assert world.rule() == ("ok", 1)
    assert world.workers.up["w1"]


def test_a_restart_does_not_clear_and_reopen_an_incident_of_a_fleet_that_still_runs(world):
    world.configure("burn: {sources: api, rate: $20/h}", FLEET)
    world.api.running, world.latency["source api"] = [Gauge((), 50 * DOLLAR)], 5
    world.run(30)
    world.restart()
    world.run(30)
    assert [incident["id"] for incident in world.incidents()] == [1]
    assert len(world.team.alerts) == 1


def test_a_poll_that_passes_its_deadline_is_a_failure_and_its_answer_is_not_used(world):
    world.configure(MONTH)
    world.spend(500)
    world.latency["source api"] = world.api.deadline + 1
    world.run(10 + world.api.deadline)
    assert world.status()["sources"]["api"]["error"] == "no answer within 2m"
    assert world.workers.up["w1"]


@pytest.mark.parametrize(("early", "late", "stopped"), [(900, 0, False), (900, 5, False), (99, 5, True)])
def test_a_period_that_is_over_trips_only_if_late_spend_crossed_its_limit(world, early, late, stopped):
    world.configure(MONTH, at="2027-01-01T00:05Z")
    world.spend(early, at="2026-12-03T10:00Z")
    world.spend(late, at="2026-12-31T23:58Z")
    world.spend(12)
    world.run()
    assert world.workers.up["w1"] is not stopped
    assert world.rule() == (("tripped", 104) if stopped else ("ok", 12))


@pytest.mark.parametrize("edited_before_resume", [False, True])
@pytest.mark.parametrize(("before", "after"), [("", "each: key"), ("each: key", ""), ("each: key", "each: model")])
def test_resumed_spend_stays_forgiven_when_each_is_edited(world, before, after, edited_before_resume):
    rule = "burst: {sources: api, spend: $50, within: 1h, stop: workers, %s}"
    world.configure(rule % before)
    world.spend(60, key="w1", model="big")
    world.run()
    if edited_before_resume:
        world.configure(rule % after)
        world.resume()
    else:
        world.resume()
        world.configure(rule % after)
    world.run()
    assert world.rule() == ("ok", 0)
    world.spend(51, key="w1", model="big")
    world.run()
    assert world.rule() == ("tripped", 51)


def test_a_resume_of_one_key_forgives_no_other_when_each_is_removed(world):
    world.configure("burst: {sources: api, spend: $50, within: 1h, stop: workers, each: key}")
    world.spend(60, key="w1")
    world.spend(7, key="other", project="w1")
    world.run()
    world.resume()
    world.configure("burst: {sources: api, spend: $50, within: 1h, stop: workers}")
    assert world.rule() == ("ok", 7)
