"""`stop` and `allow`, and what a refused `resume` says."""

import shlex

import pytest
from click.testing import CliRunner

from spend_watchdog.cli.main import main
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import AllowRequest, Command, StopRequest
from spend_watchdog.daemon import offline
from spend_watchdog.store.journal import NO_INCIDENT
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
DAILY = "daily: {sources: api, spend: 100, per: day, stop: workers}"
PER_KEY = "per-key: {sources: api, spend: 100, per: day, each: key, stop: workers}"


def stop(world, *rules, value=None):
    return world.command(StopRequest(rules, value, by="ada"))


def allow(world, rule, amount, value=None):
    return world.command(AllowRequest(rule, amount, value, by="ada"))


def standing(world, rule="daily"):
    return tuple(world.status()["rules"][rule].values())


@pytest.fixture
def run_printed(world, monkeypatch):
    """Give a command that was printed to the real command line, with this world for its daemon."""

    def submit(config, request):
        world.command(request)
        return offline.Reply([], 0)

    monkeypatch.setattr(offline, "submit", submit)
    return lambda line: CliRunner().invoke(main, shlex.split(line)[1:]).exit_code


def test_a_stop_by_hand_holds_until_it_is_resumed_and_forgives_nothing(world):
    world.configure(DAILY.replace("}", ", auto_resume: true}"))
    world.spend(30)
    world.run()
    assert "workers: stopped 1 worker (w1)." in stop(world, "daily")
    stop(world, "daily")
    world.run()
    assert "daily tripped: stopped by ada" in world.team.texts("critical")[0]
    assert world.store.journal.lines(1)[0][3:] == ("opened", "daily tripped: stopped by ada")
    assert (standing(world), len(world.incidents())) == (("tripped", 30, 100), 1)
    world.resume("daily")
    assert (standing(world), world.workers.up) == (("ok", 30, 100), {"w1": True})
    stop(world, "daily")
    world.restart(down_for=86400)
    world.workers.up["w2"] = True
    world.run(600)
    assert world.workers.up == {"w1": False, "w2": False}


def test_a_limit_that_is_crossed_during_a_stop_by_hand_still_needs_its_allowance(world):
    world.configure(DAILY)
    stop(world, "daily")
    world.spend(120)
    world.run()
    with pytest.raises(Refusal, match="resume daily --allow 10"):
        world.resume("daily")
    world.resume("daily", allow="5")
    world.run()
    assert (standing(world), world.workers.up) == (("ok", 0, 5), {"w1": True})


def test_under_each_a_stop_takes_one_value_or_all_and_points_out_one_never_seen(world):
    world.configure(PER_KEY)
    world.workers.up = dict.fromkeys(("alpha", "beta"), True)
    world.spend(1, key="alpha")
    world.run()
    assert 'No spend has been seen for key "alpah"' in stop(world, "per-key", value="alpah")
    assert "No spend" not in stop(world, "per-key", value="alpha")
    assert world.workers.up == {"alpha": False, "beta": True}
    stop(world, "per-key")
    world.resume("per-key", value="alpha")
    assert world.workers.up == {"alpha": False, "beta": False}
    world.resume("per-key")
    assert world.workers.up == {"alpha": True, "beta": True}


def test_an_allowance_for_a_crossed_limit_does_not_replace_the_limit_of_what_was_stopped_by_hand(world):
    world.configure(PER_KEY)
    world.workers.up = dict.fromkeys("abc", True)
    world.spend(120, key="a")
    world.run()
    stop(world, "per-key", value="b")
    stop(world, "per-key")
    world.resume("per-key", allow="10")
    for key in "abc":
        world.spend(50, key=key)
    world.run()
    assert world.workers.up == {"a": False, "b": True, "c": True}


def test_a_session_never_seen_is_refused_where_a_target_would_stop_the_others_in_its_place(world):
    parts = PARTS.replace("openai, admin_key: scripted", "claude-code, path: logs")
    world.configure(BURST.replace("}", ", each: session}"), parts)
    world.workers.narrows_by, world.workers.may_widen = "session", True
    world.spend(1, session="night-run")
    world.run()
    with pytest.raises(Refusal, match='Did you mean "night-run"'):
        stop(world, "burst", value="nihgt-run")
    assert not world.incidents()
    assert "tripped for session night-run" in stop(world, "burst", value="night-run")


def test_a_stop_by_hand_says_when_it_stopped_nothing(world):
    world.configure(BURST, PARTS + "mode: dry-run")
    assert "nothing was stopped" in stop(world, "burst")
    assert world.workers.up == {"w1": True}
    world.configure(BURST)
    world.workers.stuck = {"w1"}
    replies = []
    world.engine.inbox.send(Command(StopRequest(("burst",)), replies.append))
    world.run(0)
    assert (replies[0].status, replies[0].lines[1]) == (1, "NOT STOPPED, workers: w1: refuses. Retrying.")


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        (StopRequest(("burst", "dialy")), 'Did you mean "daily"'),
        (StopRequest(("burst",), "a"), "burst has none"),
        (StopRequest(("per-key",), ""), "is empty"),
        (StopRequest(("per-key",)), "stop per-key --value KEY"),
        (AllowRequest("burst", "5"), "These do: daily, per-key"),
        (AllowRequest("daily", "-5"), "is negative"),
        (AllowRequest("daily", "5 EUR"), "not in US dollars"),
    ],
)
def test_a_refused_command_changes_nothing(world, request_, said):
    world.configure("\n".join([BURST, DAILY, PER_KEY.replace("each:", "where: {project: p}, each:")]))
    before = world.status()
    with pytest.raises(Refusal, match=said):
        world.command(request_)
    assert (world.status(), world.workers.up) == (before, {"w1": True})


def test_allow_adds_to_the_limit_of_this_period_only(world):
    world.configure(DAILY)
    world.spend(95)
    world.run()
    allow(world, "daily", "$20")
    assert allow(world, "daily", "30") == "daily is allowed $30.00 more by ada, so its limit today is $150.00."
    assert "$30.00 more by ada" in world.store.journal.lines(NO_INCIDENT)[-1].detail
    world.restart()
    world.spend(45)
    world.run()
    assert (standing(world), world.workers.up) == (("warning", 140, 150), {"w1": True})
    assert "passed 90%: $140.00 of $150.00" in world.team.texts("warning")[-1]
    world.skip_to("2026-03-11T00:01Z")
    assert (standing(world), world.incidents()) == (("ok", 0, 100), [])


def test_allow_under_each_is_for_one_value_or_for_each(world):
    world.configure(PER_KEY)
    allow(world, "per-key", "10")
    assert standing(world, "per-key") == ("ok", 0, 110)
    allow(world, "per-key", "20", value="a")
    for key, usd in {"a": 129, "b": 109, "c": 110}.items():
        world.spend(usd, key=key)
    world.run()
    assert [incident["each"] for incident in world.incidents()] == ["c"]


def test_allow_on_a_rule_that_has_tripped_gives_the_resume_that_does_it(world, run_printed):
    world.configure(DAILY)
    allow(world, "daily", "10")
    world.spend(120)
    world.run()
    with pytest.raises(Refusal, match="has tripped already") as refusal:
        allow(world, "daily", "$7.50")
    assert run_printed(str(refusal.value).splitlines()[-1]) == 0
    assert standing(world) == ("ok", 0, 7.5)


@pytest.mark.parametrize("cause", ["by hand", "yesterday"])
def test_allow_on_a_stop_that_needs_no_allowance_gives_commands_that_raise_the_limit(world, run_printed, cause):
    world.configure(DAILY)
    if cause == "by hand":
        stop(world, "daily")
    else:
        world.spend(120)
        world.run()
        world.skip_to("2026-03-11T07:00Z")
    with pytest.raises(Refusal, match="has tripped already") as refusal:
        allow(world, "daily", "20")
    assert {run_printed(line) for line in str(refusal.value).splitlines()[1:]} == {0}
    assert standing(world) == ("ok", 0, 120)


def test_allow_for_every_value_reaches_one_that_was_resumed_with_an_allowance(world):
    world.configure(PER_KEY)
    allow(world, "per-key", "1")
    world.spend(120, key="a")
    world.run()
    world.resume("per-key", allow="5")
    allow(world, "per-key", "20")
    world.run()
    world.spend(24, key="a")
    world.run()
    assert standing(world, "per-key") == ("warning", 24, 25)


@pytest.mark.parametrize("options", [{}, {"allow": "5"}, {"value": "x"}])
def test_a_refused_resume_prints_commands_that_work_and_the_unit_of_each_allowance(world, run_printed, options):
    world.configure("\n".join([BURST, DAILY, "words: {sources: api, tokens: 5000, per: day, stop: workers}"]))
    world.spend(120, tokens=6000)
    world.run()
    with pytest.raises(Refusal) as refusal:
        world.resume(**options)
    lines = str(refusal.value).splitlines()
    assert lines[1::2] == [
        "To resume burst:",
        "To resume daily, with $10.00 more:",
        "To resume words, with 500 tokens more:",
    ]
    assert [run_printed(line) for line in lines[2::2]] == [0, 0, 0]
    assert world.workers.up == {"w1": True}


def test_the_command_line_stops_and_allows_with_a_daemon_and_without(host):
    host.configure(f"""
        sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
        targets: {{agent: {{type: process, name: {host.agent}}}}}
        rules: {{daily: {{sources: log, spend: 100, per: day, stop: agent}}}}
    """)

    def cli(*words):
        done = CliRunner().invoke(main, [*words, "-c", str(host.config)])
        assert done.exit_code == 0, done.output
        return done.output

    for has_daemon in (False, True):
        if has_daemon:
            host.start()
        agent = host.launch()
        assert ("No daemon is running" in cli("allow", "daily", "20")) != has_daemon
        assert "killed 1 process" in cli("stop", "daily")
        assert agent.wait(10) == -9
        cli("resume", "daily")
    assert host.seen()["rules"]["daily"]["limit"] == 140_000_000
    assert cli("report").count("daily is allowed $20.00 more by") == 2
