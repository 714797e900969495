import pytest

from tests.support.agent_logs import append, prompt, reply, sessions, total, watch

MILLION = 1_000_000


@pytest.fixture
def log(world):
    path = world.folder / "home/projects/-work-app/s1.jsonl"
    append(path)
    watch(world, "claude-code", more='prices: {"*": {input: 10, output: 30}}')
    return path


def test_one_reply_logged_as_many_lines_counts_once_across_a_poll_and_a_restart(log, world):
    lines = [reply(f"msg_{n}", world.now, output=1000 if line == 18 else 1) for n in range(100) for line in range(19)]
    append(log, *lines[:500])
    total(world)
    append(log, *lines[500:1000])
    total(world)
    world.restart()
    append(log, *lines[1000:], lines[0])
    assert total(world) == 6


def test_forks_resumed_sessions_and_side_conversations_repeat_nothing(log, world):
    append(log, *(reply(f"msg_{n}", world.now) for n in range(10)))
    replays = [reply(f"msg_{n}", world.now + 1, requestId=f"new_{n}", isSidechain=True) for n in range(10)]
    append(log.with_name("s2.jsonl"), log.read_bytes(), reply("own 1", world.now))
    append(log.parent / "s1/subagents/agent-a.jsonl", *replays, reply("own 2", world.now, requestId=None))
    assert total(world) == 0.72


@pytest.mark.parametrize("age", [2 * 3600, 3 * 86400])
def test_an_old_reply_repeated_under_a_new_time_is_no_new_spend(log, world, age):
    append(log, reply("old", world.now - age))
    world.run(70)
    append(log.parent / "s1/subagents/agent-a.jsonl", reply("old", world.now, requestId="new"))
    assert total(world) == 0


def test_a_repeat_that_is_read_before_its_original_ends_up_at_the_originals_time(log, world):
    append(log.with_name("fork.jsonl"), reply("old", world.now), written=world.now)
    append(log, reply("old", world.now - 7200))
    assert total(world) == 0


def test_lines_that_only_mention_usage_count_nothing(log, world):
    summary = {"usage": {"input_tokens": MILLION, "output_tokens": MILLION}}
    append(log, prompt(world.now, toolUseResult=summary), prompt(world.now, str(reply("quoted", world.now))))
    append(log, reply("error", world.now, model="<synthetic>"), b'["usage"]\n')
    assert (total(world), world.team.alerts) == (0, [])


@pytest.mark.parametrize(
    ("usage", "usd"),
    [
        ({"cache_read_input_tokens": 100_000}, 0.05),
        ({"cache_creation_input_tokens": 100_000}, 0.625),
        ({"cache_creation_input_tokens": 100_000, "cache_creation": {"ephemeral_1h_input_tokens": 100_000}}, 1),
        ({"output_tokens": 10_000, "speed": "fast"}, 0.5),
        ({"output_tokens": 10_000, "server_tool_use": {"web_search_requests": 10}}, 0.35),
        ({"input_tokens": 100_000, "iterations": [{"type": "message", "input_tokens": 100_000}]}, 0.5),
        ({"iterations": [{"type": "advisor_message", "model": "claude-sonnet-4-5", "input_tokens": 100_000}]}, 0.3),
    ],
    ids=["read", "write", "1h write", "fast", "searches", "iterations", "advisor"],
)
def test_replies_are_priced(log, world, usage, usd):
    append(log, *[reply("m", world.now, 0, 0, "claude-opus-4-8", usage=usage)] * 2)
    assert total(world) == usd


def test_each_reply_gets_the_long_context_price_by_its_own_size(log, world):
    append(log, *(reply(f"m{n}", world.now, size, 0) for n, size in enumerate([150_000, 150_000, 250_000])))
    assert total(world) == 2.4


def test_an_unknown_model_logged_at_zero_gets_the_fallback_price_and_one_warning(log, world):
    for number in range(30):
        append(log, reply(f"m{number}", world.now, 100_000, 0, "mystery-9", costUSD=0))
        total(world)
    append(log, reply("priced by the agent", world.now, 100_000, 0, "mystery-9", costUSD=0.5))
    assert total(world) == 30.5
    (warning,) = world.team.texts()
    assert "mystery-9, so as an estimate" in warning


def test_the_project_is_the_folder_in_which_the_session_began(log, world):
    append(log, reply("a", world.now), reply("b", world.now, cwd="/work/app/src"))
    append(log.with_name("s2.jsonl"), reply("c", world.now, cwd="/work/other"))
    watch(world, "claude-code", rules="r: {sources: logs, calls: 9, per: day, where: {project: /work/app}}")
    assert total(world) == 2


@pytest.mark.parametrize("kind", ["compaction", "advisor_message", "a_kind_to_come"])
def test_iterations_that_are_billed_beside_a_reply_count(log, world, kind):
    own = {"type": "message", "input_tokens": 20_000, "output_tokens": 1000}
    beside = {"type": kind, "model": "claude-sonnet-4-5", "input_tokens": 180_000, "output_tokens": 4000}
    append(log, *[reply(f"m{n}", world.now, 20_000, usage={"iterations": [beside, own]}) for n in range(10)] * 2)
    assert total(world) == 6.75


@pytest.mark.parametrize("marked", [True, False], ids=["with requestRef", "without"])
def test_a_relay_that_gives_every_reply_one_id_hides_none(log, world, marked):
    lines = []
    for n in range(100):
        fields = {"requestId": None, "requestRef": f"ref{n}" if marked else None}
        for parent, uuid in ((f"prompt{n}", f"first{n}"), (f"first{n}", f"second{n}")):
            lines.append(reply("msg_1", world.now - 100 + n, 100_000, uuid=uuid, parentUuid=parent, **fields))
    append(log, *lines[:101])
    total(world)
    world.restart()
    append(log, *lines[101:])
    append(log.with_name("fork.jsonl"), *lines)
    assert total(world) == 31.5


def test_a_reply_with_no_request_id_counts_once_although_tool_results_come_between_its_lines(log, world):
    for n in range(3):
        line = reply("msg_bdrk_1", world.now - 9 + n, requestId=None, uuid=f"call{n}", parentUuid=f"result{n}")
        line["message"]["content"] = [{"type": "tool_use"}]
        append(log, line, prompt(world.now - 9 + n))
    assert total(world) == 0.06


def test_a_usage_field_that_has_no_price_is_announced(log, world):
    append(log, reply("a", world.now, usage={"video_seconds": 9}))
    assert total(world) == 0.06
    assert "usage.video_seconds is reported" in world.team.texts()[0]


def test_a_sub_agents_spend_is_its_sessions_and_a_fork_is_a_session_of_its_own(log, world):
    append(log, reply("a", world.now - 600), reply("b", world.now))
    append(log.parent / "s1/subagents/agent-a.jsonl", reply("c", world.now, isSidechain=True, cwd="/elsewhere"))
    copied = reply("a", world.now - 600, sessionId="s2", requestSessionId="s1", cwd="/" + "long" * 30)
    append(log.with_name("s2.jsonl"), copied, reply("d", world.now, sessionId="s2"), written=world.now)
    spent, names = sessions(world)
    assert spent == {"s1": 0.18, "s2": 0.06}
    assert names == {"s1": "app, 2026-03-10 11:50", "s2": f"{'long' * 9}l..., 2026-03-10 12:00"}


def test_a_relay_that_gives_one_id_and_equal_counts_hides_no_loop_of_tool_calls(log, world):
    for n in range(10):
        line = reply("msg_1", world.now - 10 + n, requestId=None, uuid=f"call{n}", parentUuid=f"result{n}")
        line["message"]["content"] = [{"type": "tool_use"}]
        append(log, line, line | {"uuid": f"second{n}", "parentUuid": f"call{n}"}, prompt(world.now - 10 + n))
    assert total(world) == 0.6


@pytest.mark.parametrize(("id", "marked"), [("msg_1", False), ("msg_1", True), ("msg_" + "0" * 24, True)])
def test_a_relay_that_gives_one_id_hides_no_session_and_its_forks_add_nothing(log, world, id, marked):
    logs = [log.with_name(f"s{n}.jsonl") for n in range(4)]
    for n, path in enumerate(logs):
        append(path, reply(id, world.now - 9, requestId=None, uuid=f"u{n}", requestRef=f"r{n}" if marked else None))
        assert total(world) == round(0.06 * (n + 1), 2)
        if n == 1:
            world.restart()
    world.restart()
    for path in logs[::-1]:
        append(path.with_suffix(".fork.jsonl"), path.read_bytes())
        assert total(world) == 0.24


def test_a_unique_id_from_a_relay_counts_once_in_a_replay_with_new_ids_and_times(log, world):
    for n, path in enumerate([log, log.with_name("aside.jsonl")]):
        append(path, reply("gen-1798274786-a8Xk2LmQ9zR4tYw7", world.now - n, requestId=None, uuid=f"u{n}"))
    assert total(world) == 0.06
