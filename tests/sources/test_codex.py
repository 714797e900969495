import os
import random

import pytest

from tests.support.agent_logs import Rollout, append, sessions, total, usage, watch

KINDS = [("event",), ("record",), ("record", "event"), ("event", "record")]


@pytest.fixture
def session(world):
    (home := world.folder / "home").mkdir()
    watch(world, "codex", at="2026-11-20T12:00Z")

    def start(id="parent", ago=1000, steps=0, **options):
        rollout = Rollout(home, id, world.now - ago, **options)
        for step in range(steps):
            rollout.step(world.now - ago + 5 * (step + 1))
        return rollout

    return start


def fork_twenty(parent, world, **how):
    for number in range(20):
        parent.fork(f"fork{number}", world.now - 100, **how).step(world.now - 10)


@pytest.mark.parametrize("kinds", KINDS, ids="+".join)
@pytest.mark.parametrize(
    "how",
    [{}, {"pace": 2}, {"replay": "verbatim"}, {"spawned": True, "replay": "events"}, {"spawned": True, "replay": None}],
    ids=["fork", "slow replay", "original times", "sub-agent", "fresh sub-agent"],
)
def test_forks_that_replay_their_parent_count_only_their_own_steps(session, world, kinds, how):
    parent = session(steps=40, kinds=kinds)
    fork_twenty(parent, world, **how)
    assert total(world) == 15


@pytest.mark.parametrize(("how", "usd"), [({}, 5), ({"replay": "verbatim"}, 5), ({"pace": 2}, 10.25)])
def test_with_the_parents_file_gone_a_replay_is_not_counted_for_each_fork(session, world, how, usd):
    parent = session(steps=40)
    parent.path.rename(parent.path.with_suffix(".jsonl.zst"))
    fork_twenty(parent, world, **how)
    assert total(world) == usd


def test_a_parent_older_than_every_window_is_read_for_its_forks_alone(session, world):
    parent = session(ago=30 * 86400, steps=40)
    parent.archive()
    os.utime(parent.path, (world.now - 29 * 86400,) * 2)
    fork_twenty(parent, world, pace=2)
    assert total(world) == 5


def test_a_parent_is_found_under_another_name_and_without_a_link(session, world):
    parent = session(steps=4)
    parent.path.rename(parent.path.with_name("renamed.jsonl"))
    child = parent.fork("child", world.now - 100, pace=5)
    child.path.write_bytes(child.path.read_bytes().replace(b"forked_from_id", b"other"))
    child.step(world.now)
    assert total(world) == 1.25


def test_what_parent_and_fork_do_alike_after_the_fork_counts_for_both(session, world):
    parent = session(steps=4)
    child = parent.fork("child", world.now - 100)
    parent.step(world.now - 90)
    child.step(world.now - 80)
    assert total(world) == 1.5


def test_a_replay_that_starts_late_and_stops_short_is_still_one(session, world):
    parent = session(steps=10)
    child = parent.fork("child", world.now - 100, replay=None)
    for line in parent.lines[:7]:
        child.log(world.now - 90, line["type"], **line["payload"])
    assert total(world) == 2.5


def test_a_poll_and_a_restart_inside_a_replay(session, world):
    child = session(steps=40).fork("child", world.now - 100)
    child.step(world.now)
    whole = child.path.read_bytes()
    child.path.write_bytes(whole[: len(whole) // 2])
    assert total(world) == 10
    world.restart()
    append(child.path, whole[len(whole) // 2 :])
    assert total(world) == 10.25


def test_repeated_and_empty_events_count_nothing(session, world):
    rollout = session(steps=1)
    rollout.log(world.now, "event_msg", **rollout.lines[-1]["payload"])
    rollout.log(world.now, "event_msg", type="token_count", info=None)
    assert (total(world), world.team.alerts) == (0.25, [])


def test_events_with_only_a_total_or_only_a_step(session, world):
    rollout = session()
    for second, info in enumerate([{"total_token_usage": usage(n)} for n in (100_000, 200_000)]):
        rollout.log(world.now - 9 + second, "event_msg", type="token_count", info=info)
    for second in range(2):
        rollout.log(world.now - second, "event_msg", type="token_count", info={"last_token_usage": usage(100_000)})
    assert total(world) == 1


def test_a_session_resumed_in_other_versions_and_with_a_fresh_count(session, world):
    rollout = session(steps=2)
    for turn, rollout.kinds in enumerate([("record", "event"), ("event",), ("event", "record")]):
        rollout.total = usage(0)
        rollout.step(world.now - 100 + turn * 10)
        rollout.step(world.now - 95 + turn * 10)
    assert total(world) == 2


def test_the_model_and_the_tier_are_those_of_the_turn(session, world):
    rollout = session()
    rollout.step(world.now - 30, 100_000, 80_000, 1000)
    assert total(world) == 0.085
    rollout.log(world.now - 20, "event_msg", type="thread_settings_applied", thread_settings={"service_tier": "fast"})
    rollout.step(world.now - 20)
    assert total(world) == 0.585
    rollout.log(world.now - 10, "turn_context", model="gpt-4-turbo")
    world.restart()
    rollout.step(world.now - 10)
    assert total(world) == 1.585


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_steps_forks_archiving_and_crashes_counts_each_step_once(session, world, seed):
    dice, tokens = random.Random(seed), 0
    watch(world, "codex", rules="r: {sources: logs, tokens: 1e12, per: day}")
    rollouts = [session(ago=0, kinds=dice.choice(KINDS))]
    for turn in range(80):
        rollout, action = dice.choice(rollouts), dice.choice(["step"] * 5 + ["fork", "fork", "archive", "crash"])
        world.runtime.step_clock(5)
        if action == "step":
            rollout.step(world.now, input := dice.randint(1, 99_999))
            tokens += input
        elif action == "fork":
            replay = dice.choice(["restamped", "verbatim", "events", None])
            rollouts.append(rollout.fork(f"f{turn}", world.now, dice.random() < 0.5, replay))
        elif action == "archive":
            rollout.archive()
        else:
            world.restart()
        if dice.random() < 0.3:
            assert total(world) == tokens
    assert total(world) == tokens


@pytest.mark.parametrize("lacks", [b'"parent_thread_id"', b'"timestamp"'])
def test_a_sub_agent_whose_first_line_lacks_a_field_is_still_one(session, world, lacks):
    parent = session(steps=40)
    del parent.lines[0]
    for number in range(3):
        child = parent.fork(f"fork{number}", world.now - 100, spawned=True)
        child.step(world.now - 10)
        child.path.write_bytes(child.path.read_bytes().replace(lacks, b'"other"', 1))
    assert total(world) == 10.75


@pytest.mark.parametrize("kinds", [kinds for kinds in KINDS if "event" in kinds], ids="+".join)
def test_an_earlier_step_said_again_is_no_fresh_count(session, world, kinds):
    rollout = session(steps=4, kinds=kinds)
    for line in [line for line in rollout.lines if line["type"] == "event_msg"][1:]:
        rollout.log(world.now, "event_msg", **line["payload"])
    rollout.step(world.now)
    assert total(world) == 1.25


@pytest.mark.parametrize("kinds", KINDS, ids="+".join)
def test_a_stall_in_an_orphans_replay_costs_one_step_and_not_the_rest(session, world, kinds):
    parent = session(steps=40, kinds=kinds)
    parent.path.unlink()
    child = parent.fork("child", world.now - 100, replay=None)
    for index, line in enumerate(parent.lines):
        child.log(world.now - (100 if index < 22 else 98), line["type"], **line["payload"])
    child.total = parent.total
    for ago in (90, 85, 50, 40):
        child.step(world.now - ago)
    assert total(world) == 1.25


def test_a_compaction_counts_once_and_warns_of_nothing(world):
    session = Rollout(world.folder / "home", "s", world.now, kinds=("record", "event"))
    watch(world, "codex")
    session.step(world.now)
    record = {"response_id": "resp_compaction", "model": "gpt-5.4-mini", "usage": usage(100_000)}
    session.log(world.now, "token_usage_record", **record)
    session.log(world.now, "compacted", latest_token_usage_record=record)
    info = {"total_token_usage": session.total, "last_token_usage": usage(0) | {"total_tokens": 13_000}}
    session.log(world.now, "event_msg", type="token_count", info=info)
    session.step(world.now)
    assert (total(world), world.team.alerts) == (0.575, [])


@pytest.mark.parametrize("names_its_root", [True, False])
def test_a_sub_agents_spend_is_its_roots_and_a_fork_is_a_session_of_its_own(session, world, names_its_root):
    root = session("root", ago=600, steps=2)
    child = root.fork("child", world.now - 300, spawned=True)
    child.step(world.now - 200)
    grandchild = child.fork("grandchild", world.now - 100, spawned=True, replay=None)
    grandchild.step(world.now)
    if names_its_root:
        child.path.write_bytes(child.path.read_bytes().replace(b'"id":"child"', b'"id":"child","session_id":"root"'))
    root.fork("fork", world.now - 60).step(world.now)
    spent, names = sessions(world)
    assert spent == {"root": 1, "fork": 0.25}
    assert names == {"root": "app, 2026-11-20 11:50", "fork": "app, 2026-11-20 11:59"}
