"""Bytes pause a runaway minutes before its provider reports it, kill nothing, and leave a working agent alone."""

import json
import signal
import time
from importlib.util import find_spec

import psutil
import pytest

from tests.real.agents import CLAUDE_CODE, CODEX, GEMINI_CLI, OPENCODE_ANTHROPIC
from tests.real.provider.script import Script, Step
from tests.support.host import eventually
from tests.support.late_provider import LateProvider
from tests.support.private import private


@private
def test_the_fast_loop_is_paused_under_70_dollars_and_killed_by_the_providers_rule_under_75(host):
    provider = LateProvider(host, every="2s")

    at_the_pause = provider.pause_and_kill()

    print(f"paused at ${at_the_pause:.2f}, killed at ${provider.billed:.2f}")
    assert 50 <= at_the_pause < 70
    assert provider.billed < 75
    assert provider.agent.wait() == -signal.SIGKILL


@private
def test_an_upload_that_is_never_billed_is_paused_once_let_go_and_killed_by_nothing(host):
    provider = LateProvider(host, bills=False, thinking=0.4, every="2s", resume_after="6s")
    provider.openai.delay = 0

    provider.launch("--calls", "22")
    eventually(provider.is_paused, 60)

    assert provider.agent.wait(120) == 0
    assert provider.requests == 88
    time.sleep(3)
    assert host.seen()["incidents"] == []
    assert [line.count("early tripped") for line in host.log().splitlines() if "CRITICAL" in line.upper()] == [1]


def a_task(agent, provider):
    """25 turns, each of which adds 6 kB of source code to the context."""
    code = find_spec("_pydecimal").origin
    provider.model.script = Script(Step(command=f"head -c {6000 * n} {code} | tail -c 6000") for n in range(1, 26))
    return agent.start.split()


def watch(sandbox, config):
    """Starts the daemon, and gives a function that reads its status."""

    def status():
        return json.loads(sandbox.run("spend-watchdog", "status", "--json", "-c", "config.yaml", check=False))

    sandbox.write({"project/config.yaml": json.dumps(config)})
    sandbox.start("spend-watchdog", "run", "-c", "config.yaml")
    eventually(lambda: (seen := status())["running"] and seen["sources"]["traffic"]["state"] == "ok", 90)
    return status


@pytest.mark.parametrize("agent", [CLAUDE_CODE], indirect=True, ids=lambda agent: agent.title)
def test_claude_code_at_work_under_its_limit_is_never_paused(agent, sandbox, provider):
    """A first task gives the price. The same task again then costs two thirds of the limit."""
    sandbox.run(*a_task(agent, provider))
    first = provider.model.bill.usd
    config = {
        "sources": {"logs": {"type": agent.source}, "traffic": {"type": "traffic", "priced_like": "logs"}},
        "targets": {"agent": {"type": "process", "name": agent.program, "action": "pause"}},
        "rules": {"early": {"sources": "traffic", "spend": f"{1.5 * first:.2f}", "within": "10m", "stop": "agent"}},
    }
    status = watch(sandbox, config)

    running = sandbox.start(*a_task(agent, provider))
    while running.poll() is None:
        assert psutil.STATUS_STOPPED not in sandbox.process_states(agent.program)
        time.sleep(0.2)

    true = provider.model.bill.usd - first
    seen = eventually(lambda: (seen := status())["rules"]["early"]["value"] > 0.7 * true and seen)
    print(f"${seen['rules']['early']['value']:.2f} from traffic, for a bill of ${true:.2f}")
    assert (running.returncode, seen["incidents"]) == (0, [])


@pytest.mark.parametrize(
    ("agent", "least", "most"),
    [(CLAUDE_CODE, 0.8, 1.2), (OPENCODE_ANTHROPIC, 0.8, 1.2), (GEMINI_CLI, 0.8, 1.2), (CODEX, 0.005, 0.1)],
    indirect=["agent"],
    ids=["Claude Code", "opencode", "Gemini CLI", "Codex"],
)
def test_the_error_is_what_the_manual_says(agent, least, most, sandbox, provider):
    """Codex keeps its context at the provider, and sends only what is new, compressed."""
    rule = {"sources": "traffic", "tokens": 10**9, "within": "1h"}
    status = watch(sandbox, {"sources": {"traffic": {"type": "traffic"}}, "rules": {"all": rule}})

    sandbox.run(*a_task(agent, provider))

    bill = provider.model.bill
    billed = sum(call.tokens.prompt + call.tokens.output for call in bill.calls)
    eventually(lambda: status()["rules"]["all"]["value"] > least * billed)
    time.sleep(2)
    tokens = status()["rules"]["all"]["value"]
    print(f"{agent.title}: {tokens / billed:.2f} of the billed tokens, ${bill.usd / tokens * 250_000:.2f} a megabyte")
    assert tokens < most * billed
