"""What it takes to read agents' logs, in bytes, charges and imports. benchmarks/agent_logs.py has the times."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

from spend_watchdog.core.ports import Poll
from tests.support.agent_logs import Rollout, append, prompt, reply, total, watch


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, pread = [], os.pread

    def counting(*arguments):
        sizes.append(len(data := pread(*arguments)))
        return data

    monkeypatch.setattr(os, "pread", counting)
    return sizes


def test_a_backlog_comes_in_readings_of_about_a_thousand_charges_with_the_bytes_that_are_left(world):
    append(log := world.folder / "home/projects/p/s.jsonl", *(reply(f"m{n}", world.now) for n in range(2500)))
    watch(world, "claude-code")
    memo, readings = {}, []
    with closing(world.config.sources["logs"].build(world.config)) as source:
        while not readings or readings[-1].more:
            readings.append(source.read(Poll(world.now, 0, memo)))
            memo = memo | readings[-1].memo
    counts = [len(reading.charges) for reading in readings]
    assert (sum(counts), max(counts) < 1400) == (2500, True)
    assert readings[0].backlog == pytest.approx(log.stat().st_size * (1 - counts[0] / 2500), rel=0.01)


def test_a_session_that_was_followed_is_not_read_again_for_its_totals(world, bytes_read):
    log = world.folder / "home/projects/p/s1.jsonl"
    for number, path in enumerate([log, log.parent / "s1/subagents/agent-a.jsonl"]):
        append(path, prompt(world.now, "x" * 10**6), reply(f"m{number}", world.now))
    watch(world, "claude-code")
    assert total(world) == 0.12
    bytes_read.clear()
    used = {"claude-sonnet-4-5": {"inputTokens": 30_000, "outputTokens": 2000, "webSearchRequests": 1}}
    append(log, {"type": "cost-state", "sessionId": "s1", "startTime": (world.now - 60) * 1000, "modelUsage": used})
    assert total(world) == 0.13
    assert sum(bytes_read) < 10**5


def test_finding_the_parents_of_forks_reads_each_log_only_a_few_times(world, bytes_read):
    for number in range(30):
        (parent := Rollout(world.folder / "home", f"p{number}", world.now - 60)).step(world.now - 50)
        parent.fork(f"f{number}", world.now - 40).step(world.now - 30)
    watch(world, "codex")
    assert total(world) == 15
    assert sum(bytes_read) < 8 * sum(log.stat().st_size for log in world.folder.rglob("*.jsonl"))


def test_checking_one_agents_logs_imports_no_other_type(host):
    append(host.folder / "home/projects/p/s.jsonl", reply("m", 1798274786))
    host.configure("sources: {logs: {type: claude-code, path: home}}\nrules: {r: {sources: logs, spend: 9, per: day}}")
    command = [sys.executable, "-v", "-m", "spend_watchdog", "check", "-c", host.config]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.split("'")[1].removeprefix("spend_watchdog.") for line in lines if line.startswith("import '")}
    types = {name for name in loaded if name.startswith(("sources.", "targets.", "alerts.")) and ".base" not in name}
    assert types == {"sources.claude_code"}
    assert not loaded & {"aiohttp", "apprise", "apscheduler", "boto3", "cryptography", "lightkube"}
