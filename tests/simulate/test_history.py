"""`simulate --history`: real logs and real stored state, replayed against the rules."""

import json
import random
import time
from contextlib import closing

import pytest
from click.testing import CliRunner

from spend_watchdog.cli.main import main
from spend_watchdog.core.units import DAY, DOLLAR, HOUR, MINUTE
from spend_watchdog.simulate import past
from spend_watchdog.simulate.past import Past
from spend_watchdog.simulate.replay import replay
from spend_watchdog.sources.base import log_source
from tests.support.agent_logs import append, reply
from tests.support.agent_stores import Opencode
from tests.support.world import PARTS, moment

NOW = moment("2026-03-20T12:00Z")
LOGS = "logs: {type: claude-code, path: home}"
BURST = "burst: {sources: logs, spend: 50, within: 10m, stop: claude}"


@pytest.fixture
def history(tmp_path, monkeypatch):
    def run(rules, *words, sources=LOGS, span="30d"):
        targets = "targets: {claude: {type: process, name: claude}}"
        path = tmp_path / "config.yaml"
        path.write_text(f"state_dir: state\ntimezone: UTC\nsources: {{{sources}}}\n{targets}\nrules: {{{rules}}}")
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: NOW)
            return CliRunner().invoke(main, ["simulate", "-c", str(path), "--history", span, *words])

    return run


@pytest.fixture
def work(tmp_path):
    def work(session, days_ago, calls, log=None):
        """Calls of $0.60, five seconds apart."""
        times = (NOW - days_ago * DAY + 5 * n for n in range(calls))
        lines = (reply(f"{session}.{n}", at, 150_000, 10_000, sessionId=session) for n, at in enumerate(times))
        append(tmp_path / f"home/projects/app/{log or session}.jsonl", *lines)

    return work


def figures(done):
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)["history"]


def test_it_gives_the_trips_the_peak_and_a_limit_and_changes_nothing(history, work, tmp_path):
    work("a", 9, 102)
    work("a", 9, 102, log="a-fork")
    work("b", 3, 90)
    work("c", 1, 20)
    work("long-ago", 45, 120)

    assert figures(history(BURST, "--json")) == {"burst": {"trips": 2, "peak": 61.2, "suggested": 125}}
    assert figures(history(BURST, "--json", span="2d")) == {"burst": {"trips": 0, "peak": 12, "suggested": 25}}
    done = history(BURST)
    for part in (
        "limit $50.00 |---",
        "tripped 2 times:\n    Mar 11 12:06\n    Mar 17 12:06\n",
        "Peak: $61.20, on Mar 11",
    ):
        assert part in done.stdout
    assert "Suggested limit: $125.00." in done.stdout
    assert "the fast-loop runaway ends after 1m14s, and costs $125.06." in done.stdout
    assert "Reading the history of logs: 100%" in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "home"]


def test_a_past_that_is_read_in_several_processes_gives_the_same_figures(history, work, monkeypatch):
    for day in range(1, 5):
        work(f"s{day}", day, 20 * day)
    work("s1", 1, 20, log="z-fork")
    rules = "all: {sources: logs, calls: 50, within: 30d}, own: {sources: logs, spend: 30, per: day, each: session}"
    alone = figures(history(rules, "--json"))
    assert (alone["all"]["peak"], alone["own"]["trips"]) == (200, 2)

    monkeypatch.setattr(log_source, "_SMALLEST_PART", 1000)
    monkeypatch.setattr(past, "_MOST_READERS", 3)
    assert figures(history(rules, "--json")) == alone

    monkeypatch.setattr(past, "_send_readings", lambda *_: None)
    done = history(rules, "--json")
    assert (done.exit_code, json.loads(done.stdout)["incomplete"]) == (1, ["logs"])


def test_progress_is_shown_within_one_sqlite_store(history, tmp_path, monkeypatch):
    monkeypatch.setattr(log_source, "_CALLS_PER_READING", 1)
    with closing(Opencode(tmp_path / "home", lambda: NOW - DAY)) as agent:
        for _ in range(1000):
            agent.spend()
        assert "logs: 50%" in history(BURST, "--json", sources="logs: {type: opencode, path: home}").stderr


def test_a_shared_limit_leaves_room_for_one_runaway_beside_the_usual_work(history, work):
    work("a", 2, 50)
    work("b", 2, 10)
    rules = f"{BURST}, own: {{sources: logs, spend: 5, within: 10m, each: session}}"

    assert figures(history(rules, "--json")) == {
        "burst": {"trips": 0, "peak": 36, "suggested": 100},
        "own": {"trips": 2, "peak": 30, "suggested": 60},
    }
    assert "for session app, 2026-03-18 12:00" in history(rules).stdout


def test_a_month_counts_from_its_first_day_and_two_days_of_past_do_not_pass_for_a_month(history, work):
    work("a", 2, 50)
    monthly = "monthly: {sources: logs, calls: 1000, per: month}"
    assert figures(history(monthly, "--json"))["monthly"] == {"trips": 0, "peak": 50, "suggested": 2000}
    work("before-the-range", 15, 30)
    assert figures(history(monthly, "--json", span="7d"))["monthly"]["peak"] == 80


def test_what_cannot_be_read_or_replayed_is_unknown_and_never_zero(history, work):
    work("a", 2, 50)
    sources = f"{LOGS}, gone: {{type: codex, path: gone}}, bill: {{type: aws-cost-explorer}}, gate: {{type: gateway}}"
    rules = """both: {sources: [logs, gone], spend: 5, per: day}, gone: {sources: gone, spend: 5, per: day},
        bill: {sources: bill, spend: 5, per: day}, loop: {sources: gate, repeats: 5, within: 1m}"""

    done = history(rules, "--json", sources=sources)

    unknown = dict.fromkeys(["trips", "peak", "suggested"])
    assert json.loads(done.stdout) == {
        "history": {"both": unknown | {"trips": 1, "peak": 30}, "gone": unknown, "bill": unknown, "loop": unknown},
        "incomplete": ["gone", "bill"],
    }
    assert (done.exit_code, "gone does not exist" in done.stderr) == (1, True)
    assert "source bill" not in done.stderr  # Asked, it would have failed.
    assert "Not replayed: gone cannot be read." in history(rules, sources=sources).stdout


def test_a_paid_source_is_replayed_from_what_the_daemon_stored(history, world):
    bill, daily = "api: {type: aws-cost-explorer}", "daily: {sources: api, spend: 50, per: day}"
    world.configure(daily, f"sources: {{{bill}}}")
    world.spend(70, at="2026-03-09T00:00Z", until="2026-03-10T00:00Z")
    world.run(5 * HOUR, tick=HOUR)
    world.store.close()

    assert figures(history(daily, "--json", sources=bill)) == {"daily": {"trips": 1, "peak": 70, "suggested": 150}}


def test_an_hours_total_may_have_been_spent_in_one_window(world):
    world.configure("burst: {sources: api, spend: 50, within: 10m}")
    world.spend(60, at="08:00", until="09:00")
    result = replay(world.config.rules["burst"], {"api": Past([*world.api.charges.values()])}, 0, world.now)
    assert (result.peak.value, result.expected, result.is_coarse) == (10 * DOLLAR, 60 * DOLLAR, True)


@pytest.mark.parametrize("words", [["--history", "7"], ["--history", "400d"], ["--history", "7d", "fast-loop"]])
def test_bad_usage_is_refused(words):
    done = CliRunner().invoke(main, ["simulate", *words])
    assert (done.exit_code, "--history" in done.stderr) == (2, True)


def test_the_replay_agrees_with_the_daemon(world):
    dice = random.Random(1)
    rules = """
        rolling: {sources: api, spend: 40, within: 10m}
        each: {sources: api, spend: 20, within: 10m, each: key, where: {model: large}}
        daily: {sources: api, calls: 30, per: day}"""
    world.configure(rules, PARTS.replace("every: 10s, lag: 15m", "every: 1m, lag: 90s"), at="22:30")
    began, peaks = world.now, dict.fromkeys(world.config.rules, 0)
    for _ in range(180):
        if dice.random() < 0.6:
            world.spend(
                dice.randint(1, 12), world.now + MINUTE, key=dice.choice("ab"), model=dice.choice(["large", "s"])
            )
        world.run(MINUTE, tick=MINUTE)
        peaks = {name: max(peak, world.rule(name)[1]) for name, peak in peaks.items()}

    pasts = {"api": Past([*world.api.charges.values()])}
    for name, rule in world.config.rules.items():
        result, unit = replay(rule, pasts, began, world.now), DOLLAR if rule.measure == "spend" else 1
        trips = sum(text.count(f"{name} tripped") for text in world.team.texts("critical"))
        assert (len(result.trips), result.peak.value) == (trips, peaks[name] * unit)
        assert trips
