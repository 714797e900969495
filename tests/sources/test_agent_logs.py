"""What `claude-code` and `codex` share: finding logs, following them, and saying when they cannot."""

import json
import os
import shutil
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Poll
from spend_watchdog.sources.base import log_files
from tests.support.agent_logs import PROMPT, Rollout, append, reply, total, watch
from tests.support.host import eventually


class Agent:
    """Writes $0.25 at a time into numbered logs."""

    def __init__(self, kind, home, now):
        self.kind, self.home, self.now = kind, home, now
        self.main = home / ("projects" if kind == "claude-code" else "sessions")
        self.main.mkdir(parents=True)
        self._rollouts = {}
        self._ids = count()

    def spend(self, log=0, ago=0):
        at = self.now() - ago
        if self.kind == "claude-code":
            path = self.main / f"-work-{log}/s{log}.jsonl"
            append(path, reply(f"msg_{next(self._ids)}", at, 50_000, 0, "claude-opus-4-8"))
            return path
        if log not in self._rollouts:
            self._rollouts[log] = Rollout(self.home, f"s{log}", at - log * 86400)
        self._rollouts[log].step(at)
        return self._rollouts[log].path


@pytest.fixture(params=["claude-code", "codex"])
def kind(request):
    return request.param


@pytest.fixture
def agent(kind, world):
    watch(world, kind, made := Agent(kind, world.folder / "home", lambda: world.now))
    return made


def test_new_lines_files_and_folders_are_seen_at_the_next_poll(agent, world):
    for number, log in enumerate([0, 0, 1, 40, 0], 1):
        agent.spend(log)
        assert total(world) == number * 0.25
    world.restart()
    assert total(world) == 1.25


def test_with_no_help_from_the_kernel_busy_logs_are_seen_at_once_and_others_in_a_round(agent, world, monkeypatch):
    monkeypatch.setattr(log_files.LogTree, "_watch", lambda self, folder: None)
    monkeypatch.setattr(log_files, "_RECENT", 2)
    for log in range(20):
        os.utime(agent.spend(log), (world.now + log, world.now + log))
    world.restart()
    agent.spend(19)
    assert total(world) == 5.25
    agent.spend(3)
    agent.spend(77)
    world.run(2 * log_files.ROUND)
    assert total(world) == 5.75


def test_a_torn_line_waits_and_a_whole_one_needs_no_newline(agent, world):
    path = agent.spend()
    whole = path.read_bytes()
    path.write_bytes(whole[:-30])
    assert total(world) == 0
    append(path, whole[-30:-1])
    assert total(world) == 0.25
    append(path, b"\n")
    agent.spend()
    assert (total(world), world.team.alerts) == (0.5, [])


def test_a_log_that_is_copied_linked_moved_or_rewritten_adds_nothing(agent, world):
    agent.spend()
    path = agent.spend()
    assert total(world) == 0.5
    shutil.copy(path, path.with_name("copy.jsonl"))
    path.with_name("link.jsonl").symlink_to(path)
    path.with_name("loop").symlink_to(agent.main)
    os.mkfifo(path.with_name("pipe.jsonl"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    agent.spend()
    assert total(world) == 0.75
    path.parent.rename(agent.main / "moved")
    assert total(world) == 0.75
    assert (world.team.alerts, world.status()["sources"]["logs"]["error"]) == ([], None)


def test_a_lost_reading_and_a_lost_ledger_are_read_again(agent, world):
    source = world.config.sources["logs"].build(world.config)
    agent.spend()

    def read(memo):
        return source.read(Poll(world.now, 0, memo))

    assert read({"begun": True}).charges == (again := read({"begun": True})).charges != []
    assert read(again.memo).charges == []
    assert read({}).charges == again.charges
    source.close()


def test_logs_older_than_the_longest_window_are_not_read_until_a_rule_needs_them(agent, world):
    os.utime(agent.spend(ago=7200), (world.now - 7200,) * 2)
    world.restart()
    assert list(world.store.ledger.entries("logs", 0)) == []
    watch(world, agent.kind, rules="r: {sources: logs, spend: 100, within: 1d}")
    assert total(world) == 0.25


def test_deleted_logs_are_forgotten_and_their_spend_is_not(agent, world):
    paths = [agent.spend(log) for log in range(3)]
    total(world)
    for path in paths[1:]:
        path.unlink()
    assert total(world) == 0.75
    assert sum(key.startswith("log ") for key in world.store.ledger.memo("logs")) == 1


def test_a_flood_is_skimmed_in_parts_and_never_held(agent, world):
    path = agent.spend()
    total(world)
    append(path, *[b'{"type":"noise"}\n' * 2**16] * 30, *[b"x" * 2**20] * 40, b"\n")
    for _ in range(23):
        agent.spend()
    serial = world.store.ledger.head.serial
    tracemalloc.start()
    assert total(world) == 6
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 2**20
    assert world.store.ledger.head.serial > serial + 1
    assert not world.team.alerts


def test_a_bad_line_is_reported_and_no_prompt_reaches_state_log_or_alert(agent, world, caplog):
    path = agent.spend()
    line = path.read_bytes().splitlines(keepends=True)[-1]
    wrong = line.replace(b'"input_tokens":', b'"input_tokens":"%s","x":' % PROMPT.encode())
    append(path, wrong, line[:-9] + b"\n", b"[" * 100_000 + line, line.replace(b'"timestamp":"', b'"timestamp":"x'))
    agent.spend()
    assert total(world) == 0.5
    (warning,) = world.team.texts()
    assert f"{path}: the line at byte" in warning
    stored = b"".join(file.read_bytes() for file in world.config.state_dir.rglob("*") if file.is_file())
    assert "swordfish" not in warning + caplog.text + json.dumps(world.status()) + stored.decode("latin-1")


def test_a_format_that_has_changed_is_blindness_and_not_zero(agent, world):
    path = agent.spend()
    append(path, path.read_bytes().splitlines(keepends=True)[-1].replace(b'"input_tokens"', b'"in"') * 50)
    world.run(302, tick=60)
    assert world.rule() == ("blind", 0.25)


def test_a_line_from_the_future_counts_now_and_once(agent, world):
    agent.spend(ago=-(10**7))
    assert total(world) == 0.25
    world.skip_to("14:00")
    world.restart()
    assert total(world) == 0


def test_a_folder_that_is_missing_or_wrong_is_blindness_with_the_remedy(agent, world):
    agent.spend()
    total(world)
    for gone, said in ((agent.main, "the folder that holds"), (agent.home, "does not exist. Set path to")):
        shutil.rmtree(gone)
        world.run(301, tick=60)
        assert world.rule() == ("blind", 0.25)
        assert said in world.status()["sources"]["logs"]["error"]
    agent.main.mkdir(parents=True)
    agent.spend(1)
    assert (total(world), world.rule()[0]) == (0.5, "ok")


@pytest.mark.parametrize(("holds", "sound"), [("history.jsonl", True), (".bashrc", False)])
def test_a_home_with_no_logs_yet_is_sound_only_if_it_is_the_agents(kind, world, holds, sound):
    append(world.folder / "home" / holds)
    watch(world, kind)
    assert (world.status()["sources"]["logs"]["error"] is None) == sound


def test_one_missing_home_of_two_is_blindness_while_the_other_still_counts(agent, world):
    agent.spend()
    source = f"sources: {{logs: {{type: {agent.kind}, path: [{agent.home}, typo]}}}}"
    world.configure("r: {sources: logs, spend: 9, per: day}", source, real=["logs"])
    world.run(301, tick=60)
    assert world.rule() == ("blind", 0.25)


@contextmanager
def as_another_user():
    me = os.geteuid()
    os.seteuid(me or 65534)
    try:
        yield
    finally:
        os.seteuid(me)


@pytest.mark.parametrize("locked", ["home", "main", "folder", "one folder of two", "latest", "earlier"])
def test_logs_out_of_reach_are_never_zero(kind, world, locked):
    with tempfile.TemporaryDirectory() as scratch:  # Other users cannot enter pytest's folders.
        os.chmod(scratch, 0o755)
        agent = Agent(kind, Path(scratch, "home"), lambda: world.now)
        earlier = agent.spend(0)
        os.utime(earlier, (world.now, world.now))
        latest = agent.spend(0 if locked in ("folder", "latest") else 1)
        watch(world, kind, agent)
        source = world.config.sources["logs"].build(world.config)
        path = {"home": agent.home, "main": agent.main, "folder": latest.parent, "one folder of two": latest.parent}
        (path | {"latest": latest, "earlier": earlier})[locked].chmod(0)
        with as_another_user():
            try:
                reading = source.read(Poll(world.now, 0, {}))
                error, blind = reading.error, not reading.sound
            except Failure as failure:
                error, blind = str(failure), failure.permanent
        source.close()
    assert "permission denied" in error
    assert "Run the watchdog as the agent's user" in error
    assert blind == (locked != "earlier")


@pytest.mark.parametrize(
    ("kind", "variable", "folder"),
    [
        ("claude-code", None, ".claude"),
        ("claude-code", None, ".config/claude"),
        ("claude-code", "CLAUDE_CONFIG_DIR", "elsewhere"),
        ("codex", None, ".codex"),
        ("codex", "CODEX_HOME", "elsewhere"),
    ],
)
def test_the_usual_home_is_the_default(world, monkeypatch, kind, variable, folder):
    if variable:
        monkeypatch.setenv(variable, str(Path.home() / folder))
    Agent(kind, Path.home() / folder, lambda: world.now).spend()
    world.configure("r: {sources: logs, spend: 9, per: day}", f"sources: {{logs: {{type: {kind}}}}}", real=["logs"])
    assert (total(world), world.status()["sources"]["logs"]["error"]) == (0.25, None)


def test_one_home_under_two_names_is_refused_and_two_agents_are_not_warned_of(host):
    rule = "rules: {r: {sources: [a, b], spend: 9, per: day}}"
    host.configure(f"sources: {{a: {{type: codex}}, b: {{type: codex, path: ~/.codex}}}}\n{rule}")
    with pytest.raises(ConfigError, match="report the same spend"):
        load(host.config)
    host.configure(f"sources: {{a: {{type: codex}}, b: {{type: claude-code}}}}\n{rule}")
    assert not [caution for caution in load(host.config).cautions if "twice" in caution]


def test_a_line_in_a_new_log_stops_a_real_agent(host):

    (host.folder / "home/projects").mkdir(parents=True)
    host.configure(f"""
        sources: {{logs: {{type: claude-code, path: home}}}}
        targets: {{agent: {{type: process, name: {host.agent}}}}}
        rules: {{burst: {{sources: logs, spend: 1, within: 1m, stop: agent}}}}
    """)
    agent = host.launch()
    host.start()
    append(host.folder / "home/projects/-new/s/subagents/agent-1.jsonl", reply("m", time.time(), output=100_000))
    eventually(lambda: agent.poll() is not None)
    assert "swordfish" not in host.log()


@pytest.mark.parametrize("counts", [{"usage": {"input_tokens": 9000}}, {"spent": [{"outputTokens": 9000}]}])
def test_usage_on_a_line_of_an_unknown_type_is_announced(agent, world, counts):
    append(agent.spend(), {"type": "dream", "payload": counts}, {"type": "request", "max_tokens": 9000})
    assert total(world) == 0.25
    (warning,) = world.team.texts()
    assert "a line of type dream shows usage that is not counted" in warning
    assert "request" not in warning.replace(str(world.folder), "")


def test_a_log_whose_clock_runs_two_hours_ahead_is_not_counted_all_at_once(agent, world):
    for minutes in range(285, -1, -30):
        agent.spend(ago=(minutes - 120) * 60)
    assert total(world) == 0.5
    assert "in the future" in world.team.texts()[0]


def test_a_line_with_a_trillion_tokens_is_skipped_and_the_rest_is_read(agent, world):
    path = agent.spend()
    counts = {"input_tokens": 10**12, "output_tokens": 10**12}
    step = {"type": "event_msg", "payload": {"type": "token_count", "info": {"last_token_usage": counts}}}
    append(path, reply("huge", world.now, usage=counts) | (step if agent.kind == "codex" else {}))
    agent.spend()
    assert total(world) == 0.5
    assert "cannot be read" in world.team.texts()[0]
