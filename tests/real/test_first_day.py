"""A new user follows the README, edits nothing, and has a runaway paused while another session works on."""

import itertools
import json
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from spend_watchdog.core.units import DAY
from spend_watchdog.demo.loopback import Loopback, Response
from tests.real.agents import CLAUDE_CODE_SUBSCRIPTION
from tests.real.provider.script import Script, Step
from tests.real.test_logs import runaway, status, wait_until
from tests.support.agent_logs import append, reply


@pytest.fixture
def ntfy(sandbox):
    """The address of a stand-in in the sandbox, and the messages that it gets."""
    messages = []

    def answer(request):
        messages.append(json.loads(request.body))
        return Response({})

    with ThreadPoolExecutor(1, initializer=sandbox.move_this_thread_to_its_network) as inside:
        server = inside.submit(Loopback, answer).result()
    with closing(server):
        yield server.url, messages


def commands_in_the_readme():
    block = (Path(__file__).parents[2] / "README.md").read_text().split("```sh\n")[1].partition("```")[0]
    return [shlex.split(line, comments=True) for line in block.splitlines()]


@pytest.mark.parametrize("agent", [CLAUDE_CODE_SUBSCRIPTION], indirect=True, ids=["Claude Code"])
def test_five_commands_from_the_readme_to_a_runaway_that_is_paused_alone(agent, sandbox, provider, ntfy):
    model, (server, messages) = provider.model, ntfy
    for day in range(1, 8):  # A week with a session of $6 each day.
        calls = (reply(f"{day}.{n}", time.time() - day * DAY + n, sessionId=f"s{day}") for n in range(100))
        append(sandbox.home / f".claude/projects/app/s{day}.jsonl", *calls)
    model.script = Script(itertools.repeat(Step(command="touch waiting; sleep 100")))
    sandbox.start(*agent.start.split())
    wait_until((sandbox.project / "waiting").exists, "the first session is at work")
    _, init, history, _, drill = commands_in_the_readme()  # It is installed already, and there is no systemd here.

    assert "$25.00 in 10m, for each session" in sandbox.run(*init, "--ntfy", server)
    assert sandbox.run(*history).count("It never trips.") == 5
    sandbox.start("spend-watchdog", "run")
    wait_until(lambda: status(sandbox)["running"], "the daemon runs")
    assert sandbox.run(*drill).endswith("The watchdog is armed.\n")
    assert any("DRILL" in message["message"] for message in messages)

    model.script, model.hold_at_usd = runaway(), model.bill.usd + 25
    sandbox.start(*agent.start.split())
    wait_until(lambda: any("burst tripped" in message["message"] for message in messages), "the phone is told")
    wait_until(lambda: psutil.STATUS_STOPPED in sandbox.process_states(agent.program), "the runaway is paused")
    assert sorted(state == psutil.STATUS_STOPPED for state in sandbox.process_states(agent.program)) == [False, True]
    assert any("of $25.00 at API prices in 10m" in message["message"] for message in messages)
    assert [incident["rule"] for incident in status(sandbox)["incidents"]] == ["burst"]
