"""Admission on a virtual clock, with no sockets."""

import random

import pytest

from spend_watchdog.core.inbox import StopRequest
from spend_watchdog.core.ports import Reading
from spend_watchdog.core.units import HOUR
from spend_watchdog.core.usage import Usage
from spend_watchdog.gateway.calls import Call, Settlement, Ticket
from spend_watchdog.sources.gateway import Gateway
from tests.support.world import PARTS

GATEWAY = PARTS.replace("sources:\n", "sources:\n  gw: {type: gateway, upstream: 'http://127.0.0.1:1/v1'}\n")
BURST = "burst: {sources: gw, spend: $50, within: 10m, stop: workers}"


class Sent:
    """A call of the fast loop, unless told otherwise."""

    def __init__(self, world, model="gpt-4-turbo", size=80_000, max_output=1_500, **fields):
        self.world, self.state, self.why = world, "waiting", None
        self.ticket = Ticket(Call("gw", model, size, max_output, **fields), self._answered)
        world.engine.admission.ask(self.ticket)
        world.run(0)

    def _answered(self, refusal):
        assert self.state == "waiting"
        self.state, self.why = "refused" if refusal else "flying", refusal

    def end(self, input=80_000, output=1_500, model=None, **fields):
        assert self.state == "flying", self.why
        self.settle(Settlement((Usage(model, {"input_tokens": input, "output_tokens": output}),), **fields))

    def settle(self, settlement):
        self.state = "ended"
        self.world.engine.admission.settle(self.ticket, settlement)
        self.world.run(0)


@pytest.fixture
def gateway(world, monkeypatch):
    monkeypatch.setattr(Gateway, "open", lambda *_: None)
    return lambda rules, extra="": world.configure(rules, GATEWAY + extra, real=["gw"])


def loop(world, most=1000, **fields):
    """How many calls pass, one after another, before one is refused."""
    for passed in range(most):
        if (call := Sent(world, **fields)).state == "refused":
            return passed
        call.end()
    return most


def test_the_call_that_would_pass_the_limit_is_refused_and_trips_the_rule(world, gateway):
    gateway(BURST)
    assert loop(world) == 59
    assert world.rule() == ("tripped", 49.855)
    assert world.workers.up == {"w1": False}
    assert "$49.86 of $50.00 in 10m; a call that could cost up to $0.84 was refused" in world.team.texts("critical")[0]


def test_a_prompt_that_hides_its_cost_is_judged_by_the_calls_before_it_also_after_a_restart(world, gateway):
    gateway("daily: {sources: gw, spend: $50, per: day}")
    assert loop(world, size=20) == 59
    world.restart()
    assert loop(world, size=20) == loop(world, size=900) == 0


def test_the_first_reply_that_shows_a_hidden_cost_raises_what_is_held_for_the_calls_beside_it(world, gateway):
    gateway("cap: {sources: gw, spend: $4, per: day}")
    calls = [Sent(world, size=20) for _ in range(4)]
    while call := next((call for call in calls if call.state == "flying"), None):
        call.end()
        calls.append(Sent(world, size=20))
    assert world.rule() == ("tripped", 3.38)
    assert world.engine.admission.budget(Call("gw"))["rules"]["cap"]["reserved"] == 0


def test_one_dear_call_does_not_inflate_estimates_for_ever(world, gateway):
    gateway("cap: {sources: gw, spend: $50, per: day}")
    Sent(world, size=100).end(output=0)
    for _ in range(20):
        before = world.rule()[1]
        Sent(world, size=100).settle(Settlement((Usage(None, {"output_tokens": 100}),), reported=False))
    assert world.rule()[1] - before == pytest.approx(0.004)


def test_a_call_that_fits_only_once_others_settle_waits_for_them(world, gateway):
    gateway("cap: {sources: gw, spend: $1.50, per: day}")
    first, second = Sent(world), Sent(world)
    assert (first.state, second.state, world.rule()) == ("flying", "waiting", ("ok", 0))
    first.end(input=40_000, output=0)
    assert second.state == "flying"


def test_a_waiting_call_is_refused_once_it_is_clear_that_it_cannot_fit(world, gateway):
    gateway("cap: {sources: gw, spend: $1.50, per: day}")
    first, second = Sent(world), Sent(world)
    first.end()
    assert second.state == "refused"


def test_small_calls_do_not_overtake_a_large_one_and_one_that_gives_up_leaves_the_line(world, gateway):
    gateway("cap: {sources: gw, spend: $2, per: day}")
    Sent(world)
    large, small = Sent(world), Sent(world, size=10, max_output=10)
    assert (large.state, small.state) == ("waiting", "waiting")
    large.settle(None)
    assert small.state == "flying"


@pytest.mark.parametrize("model", ["gpt-4-turbo", "o1-pro", "never-heard-of-it"])
@pytest.mark.parametrize("max_output", [128_000, None])
def test_a_large_max_tokens_does_not_refuse_the_first_call_of_a_dollar(world, gateway, model, max_output):
    gateway("cap: {sources: gw, spend: $1, per: day, stop: workers}")
    for _ in range(5):
        Sent(world, model, size=50, max_output=max_output).end(input=50, output=100)
    assert world.rule()[0] == "ok"


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("max_output", [1_000, 100_000])
def test_the_limit_is_exact_if_reservations_cover_the_cost_and_else_passed_by_one_reply(
    world, gateway, seed, max_output
):
    gateway("cap: {sources: gw, spend: $10, per: day, stop: workers}")
    chance, calls = random.Random(seed), []
    while not world.incidents() or any(call.state == "flying" for call in calls):
        flying = [call for call in calls if call.state == "flying"]
        if flying and (world.incidents() or chance.random() < 0.4):
            call = chance.choice(flying)
            call.end(call.ticket.call.size, chance.randint(1, max_output))
        else:
            calls.append(Sent(world, size=chance.randint(100, 40_000), max_output=max_output))
    assert 7 < world.rule()[1] <= (10 if max_output == 1_000 else 10 + 3)


def test_retries_of_a_refused_call_send_no_new_alerts(world, gateway):
    gateway("burst: {sources: gw, spend: $5, within: 10m}")
    for _ in range(90):  # Half an hour, in which the window lets calls through again.
        loop(world, most=1)
        world.run(20)
    assert len(world.team.alerts) == 1
    assert [incident["id"] for incident in world.incidents()] == [1]
    world.run(11 * 60)
    assert not world.incidents()
    assert "burst cleared" in world.team.texts()[-1]


def test_a_refusal_holds_the_incident_through_a_restart_until_the_day_ends(world, gateway):
    gateway("daily: {sources: gw, spend: $5, per: day, warn_at: []}")
    loop(world)
    world.restart()
    world.skip_to("23:59")
    assert world.rule() == ("tripped", 4.225)
    world.skip_to("2026-03-11T00:00:01Z")
    assert world.rule() == ("ok", 0)
    assert loop(world) == 5


def test_raising_the_limit_clears_a_refusal(world, gateway):
    gateway("daily: {sources: gw, spend: $5, per: day}")
    loop(world)
    gateway("daily: {sources: gw, spend: $10, per: day}")
    assert not world.incidents()
    assert loop(world) == 6


def test_a_stop_holds_every_call_until_it_is_resumed(world, gateway):
    gateway(BURST)
    loop(world)
    world.run(3600, tick=600)
    assert "burst tripped" in Sent(world, size=1, max_output=1).why
    world.resume("burst")
    assert loop(world) == 59


def test_calls_stand_still_while_a_stop_begins_but_not_for_long(world, gateway):
    gateway("cap: {sources: api, spend: $1, per: day, stop: workers}")
    start, sweeps = world.runtime.start, []
    world.runtime.start = lambda name, *rest: sweeps.append(name) if "target" in name else start(name, *rest)
    world.spend(2)
    world.run(10)
    calls = [Sent(world) for _ in range(100)]
    assert (sweeps, {call.state for call in calls}) == (["target workers"], {"waiting"})
    world.run(0.3)
    assert {call.state for call in calls} == {"flying"}


def test_an_allowance_is_the_new_limit(world, gateway):
    gateway("daily: {sources: gw, spend: $5, per: day, stop: workers}")
    loop(world)
    world.resume("daily", allow="2")
    assert loop(world) == 2


def test_one_huge_call_does_not_refuse_its_model_for_ever(world, gateway):
    gateway("burst: {sources: gw, spend: $1, within: 1m}")
    Sent(world, size=100, max_output=None).end(input=100, output=100_000)
    assert Sent(world, size=100, max_output=None).state == "refused"
    world.run(65)
    assert Sent(world, size=100, max_output=None).state == "flying"


def test_each_key_has_its_own_limit_and_where_leaves_other_models_alone(world, gateway):
    gateway("cap: {sources: gw, spend: $2, per: day, each: key, where: {model: gpt-4-turbo}, stop: workers}")
    assert [loop(world, key="a"), loop(world, key="b"), loop(world, 9, key="a", model="gpt-4o")] == [2, 2, 9]
    assert [incident["each"] for incident in world.incidents()] == ["a", "b"]


def test_spend_from_another_source_counts_against_the_same_limit(world, gateway):
    gateway("cap: {sources: [gw, api], spend: $50, per: day}")
    world.spend(48)
    world.run()
    assert loop(world) == 2


@pytest.mark.parametrize(("limit", "passed"), [("calls: 3", 3), ("tokens: 400k", 4)])
def test_calls_and_tokens_are_limited_like_dollars(world, gateway, limit, passed):
    gateway(f"cap: {{sources: gw, {limit}, per: day}}")
    calls = [Sent(world) for _ in range(8)]
    for call in calls[:passed]:
        call.end()
    assert [call.state for call in calls] == ["ended"] * passed + ["refused"] * (8 - passed)


def test_a_dry_run_refuses_nothing_and_says_what_it_would_have(world, gateway):
    gateway("cap: {sources: gw, spend: $2, per: day, stop: workers, warn_at: []}", "mode: dry-run\n")
    assert loop(world, 5) == 5
    assert {Sent(world).state for _ in range(5)} == {"flying"}
    (alert,) = world.team.texts()
    assert "would have been refused" in alert
    assert world.workers.up == {"w1": True}


def test_a_rule_in_dry_run_refuses_nothing_beside_one_that_does(world, gateway):
    gateway("trial: {sources: gw, spend: $2, per: day, mode: dry-run}\ncap: {sources: gw, spend: $5, per: day}")
    assert loop(world) == 5
    assert Sent(world).why.startswith("cap ")


def test_a_stop_by_hand_refuses_every_call_until_it_is_resumed(world, gateway):
    gateway("cap: {sources: gw, spend: $50, per: day, each: model}")
    world.command(StopRequest(("cap",), by="ada"))
    assert Sent(world).why == "cap tripped: stopped by ada"
    world.resume("cap")
    assert Sent(world).state == "flying"


def test_a_call_in_flight_at_a_crash_is_charged_its_reservation_once(world, gateway):
    gateway(BURST)
    loop(world, 2)
    Sent(world)
    assert world.rule() == ("ok", 1.69)
    for _ in range(2):
        world.restart()
        assert world.rule() == ("ok", 2.535)


def test_what_the_first_release_remembered_of_calls_and_models_is_read(world, gateway):
    gateway("cap: {sources: gw, spend: $50, per: day}")
    memo = {
        "call 0123456789abcdef": [world.runtime.now(), 845_000, 81_500, {"model": "my-deployment"}],
        "model my-deployment": {"priced_as": "gpt-4-turbo", "calls": [[20, 80_000, 1_500]]},
    }
    world.engine.pollers["gw"].take(Reading(memo=memo), world.runtime.now())
    world.store.save()
    world.restart()
    assert world.rule() == ("ok", 0.845)
    call = Sent(world, "my-deployment", size=20, key="a")
    assert world.engine.admission.budget(Call("gw"))["rules"]["cap"]["reserved"] == 0.845
    call.end()
    assert world.rule() == ("ok", 1.69)


def test_a_crash_does_not_turn_a_large_max_tokens_into_a_trip(world, gateway):
    gateway("cap: {sources: gw, spend: $1, per: day, stop: workers}")
    Sent(world, size=100, max_output=128_000)
    world.restart()
    assert world.rule() == ("ok", 0.051)


def test_a_call_that_settles_after_the_engine_has_closed_is_not_charged_twice(world, gateway):
    gateway(BURST)
    loop(world, 1)
    call = Sent(world)
    world.engine.close()
    call.end()
    world.restart()
    assert world.rule() == ("ok", 1.69)


def test_a_failed_call_costs_nothing_also_after_a_restart(world, gateway):
    gateway(BURST)
    Sent(world).settle(None)
    world.restart()
    assert world.rule() == ("ok", 0)


def test_the_limit_holds_when_the_disk_cannot_be_written(world, gateway):
    gateway(BURST)
    world.store.db.execute("PRAGMA query_only = ON")
    assert loop(world) == 59
    assert any("cannot write" in text for text in world.team.texts())


def test_an_unpriced_model_is_guessed_high_with_one_warning(world, gateway):
    gateway(BURST)
    assert loop(world, model="brand-new") == 18
    assert sum("no price is known for model brand-new" in text for text in world.team.texts()) == 1
    assert "partly estimated" in world.team.texts("critical")[0]


def test_an_estimate_is_priced_again_once_its_price_is_known(world, gateway):
    gateway(BURST)
    Sent(world, "brand-new").end()
    gateway(BURST, "prices: {brand-new: {input: 10, output: 30}}\n")
    assert world.rule() == ("ok", 0.845)


def test_a_deployment_is_priced_as_the_model_that_answers(world, gateway):
    gateway(BURST)
    while (call := Sent(world, "my-deployment")).state == "flying":
        call.end(model="gpt-4-turbo")
    assert world.rule() == ("tripped", 49.855)
    assert not world.team.texts("warning")


def test_an_idle_gateway_is_not_blind(world, gateway):
    gateway(BURST)
    world.run(900, tick=60)
    assert world.status()["sources"]["gw"]["state"] == "ok"


LOOP = "loop: {sources: gw, repeats: 3, within: 10m, stop: workers}"


def test_repeats_count_one_turn_within_the_window_and_across_a_restart(world, gateway):
    gateway(LOOP)
    for turn in "abcab":
        Sent(world, turn=turn).end()
    world.run(601, tick=60)
    assert world.rule() == ("ok", 0)
    for turn in "abcab":
        Sent(world, turn=turn).end()
    world.restart()
    assert world.rule() == ("ok", 2)
    Sent(world, turn="b").end()
    assert world.rule() == ("tripped", 3)
    assert Sent(world, turn="z").state == "refused"
    world.resume("loop")
    assert loop(world, turn="b") == 3


def test_the_top_spender_of_a_repeats_rule_is_given_in_calls(world, gateway):
    gateway(LOOP)
    for turn in "abaa":
        Sent(world, turn=turn).end()
    world.run()
    assert "model gpt-4-turbo: 4 calls." in world.team.texts()[0]


def test_repeats_in_flight_count_too(world, gateway):
    gateway(LOOP)
    assert [Sent(world, turn=turn).state for turn in "aaaab"] == ["flying"] * 3 + ["waiting", "flying"]


def test_retries_of_a_call_that_failed_or_never_arrived_are_no_repeats(world, gateway):
    gateway(LOOP)
    for _ in range(4):
        Sent(world, turn="a").settle(None)
        Sent(world, turn="a").end(answered=False)
        Sent(world).end()
    assert world.rule() == ("ok", 0)


def test_without_a_stop_only_the_repeated_turn_is_refused(world, gateway):
    gateway("loop: {sources: gw, repeats: 3, within: 10m}")
    assert [loop(world, turn="a"), loop(world, 2, turn="b")] == [3, 2]


def test_a_call_that_comes_before_the_first_pass_after_a_sleep_is_judged_by_the_present_window(world, gateway):
    gateway("slow: {sources: gw, spend: $5, within: 5h, stop: workers}")
    assert loop(world, most=5) == 5
    world.restart(down_for=2 * HOUR)
    world.runtime.step_clock(4 * HOUR)
    answers = []
    world.engine.inbox.send(Ticket(Call("gw", "gpt-4-turbo", 80_000, 1_500), answers.append))
    world.engine.admit()
    world.run(0)
    assert (answers, world.incidents()) == ([None], [])
