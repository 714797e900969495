"""Calls that Claude Code logs outside its replies: compactions, and what only a session's totals show."""

import shutil

import pytest

from tests.support.agent_logs import append, prompt, reply, stamp, total, watch

SONNET = "claude-sonnet-4-5"


@pytest.fixture
def log(world):
    path = world.folder / "home/projects/-work-app/s1.jsonl"
    append(path)
    watch(world, "claude-code")
    return path


def totals(started, calls, session="s1", model=SONNET, **more):
    """The line written at exit, after so many calls of $0.06."""
    used = {"inputTokens": 15_000 * calls, "outputTokens": 1000 * calls, **more}
    return {"type": "cost-state", "sessionId": session, "startTime": started * 1000, "modelUsage": {model: used}}


def compaction(time):
    usage = {"input_tokens": 15_000, "output_tokens": 1000}
    halves = {"sent": {"model": SONNET}}, {"came": {"requestId": "req_compact", "usage": usage}}
    return [{"type": "attachment", "timestamp": stamp(time), "attachment": {"type": "model_call", **h}} for h in halves]


def test_a_compaction_counts_at_once_and_a_search_at_exit(log, world):
    began, (sent, came) = world.now, compaction(world.now)
    append(log, reply("a", began))
    append(log.parent / "s1/subagents/agent-a.jsonl", reply("b", began))
    append(record := log.parent / "s1/subagents/model-calls/calls.jsonl.record", sent)
    assert total(world) == 0.12
    world.restart()
    append(record, came)
    assert total(world) == 0.18
    append(log, totals(began, 4, webSearchRequests=2))
    assert total(world) == 0.26
    assert not world.team.alerts


@pytest.mark.parametrize("live", [True, False])
@pytest.mark.parametrize("parent_gone", [False, True])
def test_totals_that_run_on_through_resumes_and_forks_count_once(log, world, live, parent_gone):
    began = world.now - 100
    runs = [
        [reply("a", began + 1), totals(began, 2)],
        [prompt(began + 10), totals(began, 2)],
        [prompt(began + 20), reply("b", began + 21), totals(began, 4)],
    ]
    for run in runs:
        append(log, *run)
        if live:
            total(world)
    if parent_gone:
        assert total(world) == 0.24
        log.unlink()
    fork = log.with_name("s2.jsonl")
    append(fork, reply("b", began + 21, requestSessionId="s1"), reply("c", began + 30), totals(began, 6, "s2"))
    assert total(world) == (0.30 if parent_gone else 0.36)
    append(fork, reply("d", began + 40), totals(began, 8, "s2"))
    append(log.with_name("copy.jsonl"), fork.read_bytes())
    assert total(world) == (0.42 if parent_gone else 0.48)


def test_a_session_that_is_moved_away_from_its_sub_agents_counts_nothing_more(log, world):
    append(log.parent / "s1/subagents/agent-a.jsonl", reply("b", world.now))
    append(log, reply("a", world.now), totals(world.now, 2))
    assert total(world) == 0.12
    shutil.copytree(log.parent, log.parent.with_name("-work-moved"), ignore=shutil.ignore_patterns("s1"))
    assert total(world) == 0.12


def test_calls_in_logs_too_old_to_follow_are_no_new_spend_at_exit(log, world):
    began = world.now - 5 * 86400
    append(log.parent / "s1/subagents/agent-a.jsonl", *(reply(f"m{n}", began) for n in range(50)), written=began)
    append(log, reply("a", world.now), totals(began, 51))
    assert total(world) == 0.06


@pytest.mark.parametrize("name", [f"{SONNET}[1m]", "arn:aws:bedrock:profile/team"])
def test_a_model_under_another_name_in_the_totals_counts_once(log, world, name):
    append(log, reply("a", world.now), totals(world.now, 1, model=name))
    assert total(world) == 0.06


def test_a_long_sessions_unlogged_calls_are_spread_over_it(log, world):
    began = world.now - 10 * 3600
    append(log, reply("a", began), reply("b", world.now), totals(began, 102))
    assert total(world) == pytest.approx(0.66, abs=0.1)


def test_totals_that_cannot_be_read_are_announced(log, world):
    append(log, reply("a", world.now), totals(world.now, 1, outputTokens="many"))
    assert total(world) == 0.06
    assert "may report usage but cannot be read" in world.team.texts()[0]
