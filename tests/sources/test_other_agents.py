"""The sources `opencode`, `openclaw` and `gemini-cli`."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from spend_watchdog.config.traits import Machine
from spend_watchdog.core.ports import Poll
from spend_watchdog.sources.openclaw import zstd
from tests.sources.test_agent_logs import as_another_user
from tests.support.agent_logs import append, sessions, total, watch
from tests.support.agent_stores import GeminiCli, OpenClaw, Opencode


def only(*writers):
    return pytest.mark.parametrize("agent", writers, indirect=True)


stores = only(Opencode, OpenClaw)


@pytest.fixture(params=[Opencode, OpenClaw, GeminiCli])
def agent(request, world):
    with closing(request.param(world.folder / "home", lambda: world.now)) as made:
        watch(world, made.kind)
        yield made


def error(world):
    return world.status()["sources"]["logs"]["error"]


def test_each_call_counts_once_at_the_next_poll_and_no_prompt_is_kept(agent, world):
    for number in (1, 2):
        agent.spend()
        assert total(world) == number * 0.25
    world.restart()
    agent.spend()
    assert (total(world), world.team.alerts) == (0.75, [])
    assert not any(b"swordfish" in file.read_bytes() for file in world.config.state_dir.iterdir() if file.is_file())


def test_a_sub_agents_spend_is_its_roots_which_is_named_by_project_and_start(agent, world):
    agent.session("child", "s1", "/elsewhere", ago=60)
    agent.session("s2", folder="/work/other", ago=120)
    for session in ("s1", "child", "s2"):
        agent.spend(session)
    assert sessions(world) == (
        {"s1": 0.5, "s2": 0.25},
        {"s1": "app, 2026-03-10 11:50", "s2": "other, 2026-03-10 11:58"},
    )
    watch(world, agent.kind, rules="r: {sources: logs, calls: 9, per: day, where: {project: /work/app}}")
    assert total(world) == 2


def test_counts_under_new_names_are_blindness_and_not_zero(agent, world):
    agent.spend()
    for _ in range(3):
        agent.spend(counted_as="prompt")
    world.run(302, tick=60)
    assert world.rule() == ("blind", 0.25)


def test_init_finds_the_usual_home(agent, world):
    usual = {"opencode": ".local/share/opencode", "openclaw": ".openclaw", "gemini-cli": ".gemini"}[agent.kind]
    detect, machine = world.config.sources["logs"].detect, Machine("dev", world.folder, frozenset(), ())
    assert detect(machine) is None
    (world.folder / usual).mkdir(parents=True)
    found = detect(machine)
    assert (found.settings, found.programs) == ({"path": [world.folder / usual]}, [agent.kind.removesuffix("-cli")])


@pytest.mark.parametrize(
    ("kind", "file", "said"),
    [
        ("opencode", ".bashrc", "has no file *.db. Set path to"),
        ("opencode", "opencode.db", "file is not a database"),
        ("opencode", "storage/message/s/m.json", "Upgrade opencode"),
        ("openclaw", "agents/main/sessions/s.jsonl", "Upgrade OpenClaw"),
        ("gemini-cli", "tmp/app/chats/session-1.json", "Upgrade Gemini CLI"),
    ],
)
def test_a_home_that_holds_something_else_is_blindness_with_the_cause(world, kind, file, said):
    append(world.folder / "home" / file, b"something else\n" * 99)
    watch(world, kind)
    assert said in error(world)


def test_an_older_version_is_blindness_only_once_it_is_used_again(world):
    log = world.folder / "home/tmp/app/chats/session-1.json"
    append(log, b"{}", written=world.now - 365 * 86400)
    watch(world, "gemini-cli")
    assert error(world) is None
    append(log, b"{}", written=world.now)
    world.run(120, tick=60)
    assert "Upgrade Gemini CLI" in error(world)


@stores
@pytest.mark.parametrize("change", ["RENAME TO moved", "RENAME session_id TO thread"])
def test_a_table_that_has_changed_is_blindness_and_not_zero(agent, world, change):
    agent.spend()
    total(world)
    agent.db.execute(f"ALTER TABLE {agent.table} {change}")
    world.run(302, tick=60)
    assert world.rule() == ("blind", 0.25)
    assert "changed how it stores calls" in error(world)


@stores
def test_a_row_that_takes_the_place_of_deleted_ones_counts(agent, world):
    for _ in range(3):
        agent.spend()
    total(world)
    agent.db.execute(f"DELETE FROM {agent.table} WHERE rowid > 1")
    agent.spend()
    assert total(world) == 1
    agent.db.execute(f"DELETE FROM {agent.table} WHERE rowid = 1")
    agent.db.execute("VACUUM")
    agent.spend()
    assert total(world) == 1.25


@only(Opencode)
def test_a_backlog_is_read_in_parts_and_a_row_that_ends_after_all_of_it_counts_once(agent, world):
    parent = agent.spend(input=0)
    for _ in range(1200):
        agent.spend()
    with closing(world.config.sources["logs"].build(world.config)) as source:
        first = source.read(Poll(world.now, 0, {}))
    assert first.more
    assert len(first.charges) < 1250
    assert total(world) == 300
    world.restart()
    agent.spend(id=parent, time={"created": world.now * 1000})
    assert total(world) == 300.25
    agent.spend(id=parent, input=100_000)
    assert total(world) == 300.5


@pytest.mark.parametrize("state", ["running", "ended", "killed"])
def test_a_store_is_read_beside_a_writer_with_no_right_to_write_and_no_file_changes(world, state):
    with tempfile.TemporaryDirectory() as scratch:  # Other users cannot enter pytest's folders.
        os.chmod(scratch, 0o755)
        with closing(Opencode(Path(scratch, "100%25#"), lambda: world.now)) as agent:
            agent.spend()
        # In another process, since the connections of one share their locks.
        script = """if True:
            import sqlite3, sys
            db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=0)
            db.execute("INSERT INTO message SELECT 'two', session_id, time_created, time_updated, data FROM message")
            db.executescript("BEGIN IMMEDIATE; DELETE FROM message")
            print(flush=True)
            sys.stdin.read()
            db.close()
        """
        with subprocess.Popen([sys.executable, "-c", script, agent.path], stdin=-1, stdout=-1) as writer:
            writer.stdout.readline()
            if state == "killed":
                writer.kill()
            if state != "running":
                writer.communicate()
            watch(world, "opencode", agent)
            assert total(world) == 0.5
            before = {file: file.read_bytes() for file in agent.home.iterdir()}
            assert len(before) == (1 if state == "ended" else 3)
            with closing(world.config.sources["logs"].build(world.config)) as source:
                assert len(source.read(Poll(world.now, 0, {})).charges) == 2
                with as_another_user():
                    assert len(source.read(Poll(world.now, 0, {})).charges) == 2
            assert {file: file.read_bytes() for file in agent.home.iterdir()} == before


@only(Opencode)
def test_the_rows_that_a_fork_copies_are_no_new_spend(agent, world):
    agent.spend()
    world.run(5)
    agent.session("fork", ago=0)
    agent.db.execute(
        "INSERT INTO message SELECT 'copy', 'fork', time_created, ?, data FROM message", [world.now * 1000]
    )
    agent.spend("fork")
    assert sessions(world)[0] == {"s1": 0.25, "fork": 0.25}


@only(Opencode)
def test_replies_that_have_moved_to_another_table_are_blindness(agent, world):
    agent.db.execute("INSERT INTO session_message VALUES ('m', 's1', 'assistant', '{}')")
    total(world)
    assert "not in the table message" in error(world)


@pytest.mark.parametrize(
    ("agent", "fields", "usd"),
    [
        (Opencode, {"tokens": {"input": 0, "output": 1000, "reasoning": 3000, "cache": {"read": 10**5}}}, 0.15),
        (Opencode, {"modelID": "mystery-9", "cost": 0.125}, 0.125),
        (Opencode, {"modelID": "mystery-9", "providerID": "ollama"}, 0),
        (OpenClaw, {"usage": {"input": 0, "output": 0, "cacheWrite": 10**5, "cacheWrite1h": 10**5}}, 1),
        (OpenClaw, {"model": "delivery-mirror", "provider": "openclaw", "usage": None}, 0),
        (
            GeminiCli,
            {"tokens": {"input": 10**5, "cached": 10**5, "output": 1000, "thoughts": 4000, "tool": 10**4}},
            0.1,
        ),
        (GeminiCli, {"tokens": None}, 0),
    ],
    indirect=["agent"],
)
def test_calls_are_priced(agent, world, fields, usd):
    agent.spend(**fields)
    assert (total(world), world.team.alerts) == (usd, [])


@only(OpenClaw)
def test_a_compressed_reply_counts_and_one_written_again_as_a_new_event_does_not(agent, world):
    message = agent.spend()
    event = agent.db.execute("SELECT event_json FROM transcript_events WHERE rowid = 2").fetchone()[0]
    compress = "UPDATE transcript_events SET event_json = NULL, event_zstd = ? WHERE rowid = 2"
    agent.db.execute(compress, [zstd.compress(event.encode())])
    assert total(world) == 0.25
    agent.event("s1", type="message", message=message)
    agent.event("s1", type="message", message={"role": "toolResult", "usage": {"input_tokens": 9}})
    assert (total(world), world.team.alerts) == (0.25, [])


@only(OpenClaw)
def test_a_turn_that_another_agent_ran_is_left_to_that_agents_source_with_a_warning(agent, world):
    agent.spend(api="cli", provider="claude-cli")
    assert total(world) == 0
    assert "in that agent's own logs" in world.team.texts()[0]


@only(GeminiCli)
def test_other_files_of_a_project_are_not_taken_for_chats(agent, world):
    append(agent.home / "tmp/app/logs/debug.jsonl", *[{"model": "m", "request": json.dumps({})}] * 9)
    assert (total(world), world.team.alerts, error(world)) == (0, [], None)
