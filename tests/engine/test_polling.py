"""What a source may report, and when its silence counts against it."""

import pytest

from spend_watchdog.core.charges import Charge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Notice, Reading
from tests.support.world import PARTS

FAIL_CLOSED = "daily: {sources: api, spend: $50, per: day, stop: workers, when_blind: stop}"


def test_blindness_from_an_earlier_run_stops_nothing_before_this_run_has_tried(world):
    world.configure(FAIL_CLOSED, PARTS + "mode: dry-run\n")
    world.api.failure = Failure("HTTP 401", permanent=True)
    world.run()
    world.api.failure = None
    run, world.run = world.run, lambda *_: world.engine.step()  # A pass before the first poll has answered.
    world.configure(FAIL_CLOSED)
    assert world.status()["sources"]["api"]["state"] == "blind"
    run()
    assert (world.incidents(), world.workers.up) == ([], {"w1": True})


def test_a_healthy_source_is_not_blind_between_two_polls(world):
    world.configure(FAIL_CLOSED, PARTS.replace("every: 10s", "every: 1m, blind_after: 2s"))
    world.run(300)
    assert (world.rule(), world.team.alerts) == (("ok", 0), [])


def test_a_poll_that_hangs_is_blindness(world):
    world.configure(FAIL_CLOSED, PARTS.replace("every: 10s", "every: 10s, blind_after: 30s"))
    start = world.runtime.start
    world.runtime.start = lambda name, work, done, *rest: start(name, work, print if "source" in name else done, *rest)
    world.run(60)
    assert world.workers.up == {"w1": False}


@pytest.mark.parametrize(
    "spoil", [{"start": 1.8e12, "end": 1.8e12}, {"end": 0}, {"end": float("inf")}, {"usd": -1}, {"tokens": 10**19}]
)
def test_an_impossible_charge_fails_its_poll_and_is_not_stored(world, spoil):
    world.configure(FAIL_CLOSED)
    world.api.charges["bad"] = Charge("bad", world.now, world.now, 1)._replace(**spoil)
    world.run()
    assert "impossibl" in world.status()["sources"]["api"]["error"]
    world.api.charges.clear()
    world.restart()
    assert world.rule() == ("ok", 0)


def test_an_unsound_reading_is_filed_and_counts_as_a_failed_poll(world):
    world.configure(FAIL_CLOSED.replace(", when_blind: stop", ""))
    charges, notices = [Charge("a", world.now, world.now, 10**6)], [Notice("odd", "something is odd")]
    world.api.read = lambda poll: Reading(
        charges, notices=notices, error="all junk", sound=False, more=not poll.continued
    )
    world.run(320)
    assert (world.rule(), world.status()["sources"]["api"]["error"]) == (("blind", 1), "all junk")
    assert "something is odd" in world.team.texts()[0]


def test_a_rule_that_loses_its_targets_stops_no_more_and_keeps_what_it_holds_until_resumed(world):
    world.configure("burst: {sources: api, spend: $50, within: 10m, stop: workers}")
    world.spend(60)
    world.run()
    for _ in range(2):
        world.configure("burst: {sources: api, spend: $50, within: 10m}")
        world.workers.up["w2"] = True
        world.run(3600, tick=60)
        assert world.workers.up == {"w1": False, "w2": True}
    world.resume("burst")
    assert (world.incidents(), world.workers.up) == ([], {"w1": True, "w2": True})
