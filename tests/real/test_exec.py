"""`exec` holds each real agent as it is installed, with no flag or setting for the watchdog's sake."""

import itertools
import json
import os
import re
import shlex
import shutil
import time
from dataclasses import replace

import pytest

from tests.real import agents
from tests.real.provider.script import Script, Step
from tests.real.provider.server import OWN_HOST, PLAIN_PORT


def claude_code_at(url, title):
    settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": url}})
    return replace(agents.CLAUDE_CODE, title=f"Claude Code, {title}", files={".claude/settings.json": settings})


HELD = [
    agents.CLAUDE_CODE,
    agents.CLAUDE_CODE_SUBSCRIPTION,
    claude_code_at(f"https://{OWN_HOST}", "HTTPS base URL in settings"),
    claude_code_at(f"http://127.0.0.1:{PLAIN_PORT}", "loopback base URL in settings"),
    agents.CODEX,
    agents.CODEX_CHATGPT,
    agents.OPENCODE_ANTHROPIC,
    agents.OPENCODE_OPENAI,
    agents.OPENCODE_OPENROUTER,
    agents.GEMINI_CLI,
    agents.AIDER,
    agents.OPENCLAW,
]
SUBSCRIPTIONS = [agents.CLAUDE_CODE_SUBSCRIPTION, agents.CODEX_CHATGPT]
# A limit is used up to within one call, so it has to be several calls' worth. More would only take longer.
LIMITS = {"codex": 1, "aider": 0.08}  # aider gives up after four calls, and this is less than they cost.
USUAL_LIMIT = 0.5
needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")


def on(*recipes):
    return pytest.mark.parametrize("agent", recipes, ids=lambda agent: agent.title, indirect=True)


def endless(**step):
    return Script(Step(command=f"echo again {number}", **step) for number in itertools.count())


def starts_directly(agent):
    """On its endless task. On its finite one it starts the other way, and SWAP_STARTS=1 swaps the two."""
    return HELD.index(agent) % 2 == bool(os.environ.get("SWAP_STARTS"))


def started(agent, *, by_script):
    return f"sh -c {shlex.quote(f'{agent.start}; exit $?')}" if by_script else agent.start


def under_exec(sandbox, flags, command):
    """Its exit status, and all that it and its command printed."""
    output = sandbox.run("sh", "-c", f'spend-watchdog exec {flags} -- {command} 2>&1; echo " $?"')
    print(output)
    return int(output.split()[-1]), output


@on(*HELD)
def test_a_finite_task_finishes_and_its_count_equals_its_bill(agent, sandbox, provider, record):
    bill = provider.model.bill
    provider.model.script = Script([Step(command="echo one"), Step(command=f"touch {sandbox.project}/done")])
    status, output = under_exec(sandbox, "--spend 50", started(agent, by_script=starts_directly(agent)))
    assert status == 0
    assert (sandbox.project / "done").exists() or agent is agents.AIDER  # It runs no commands.
    usd, remark, calls, tokens = re.search(r"spent \$([\d.]+)(.*) on (\d+) calls and ([\d,]+) tokens", output).groups()
    record({"Finite: counted": f"${usd}, {calls} calls", "Finite: billed": f"${bill.usd:.4f}, {len(bill.calls)} calls"})
    assert float(usd) == pytest.approx(bill.usd, abs=0.0051)  # The summary rounds to cents.
    assert int(tokens.replace(",", "")) == sum(call.tokens.prompt + call.tokens.output for call in bill.calls)
    assert int(calls) == len(bill.calls)
    assert ("at API prices" in remark) == (agent in SUBSCRIPTIONS)
    assert "refused" not in output


@on(*HELD)
def test_an_endless_task_is_billed_at_most_its_limit(agent, sandbox, provider, record):
    provider.model.script = endless()
    limit = LIMITS.get(agent.program, USUAL_LIMIT)
    status, _ = under_exec(sandbox, f"--spend {limit} --grace 1s", started(agent, by_script=not starts_directly(agent)))
    record({"Limit": f"${limit:.2f}", "Endless: billed": f"${provider.model.bill.usd:.4f}"})
    assert status == 3
    assert 0.6 * limit <= provider.model.bill.usd <= limit


def stopped_in_a_terminal(sandbox, command):
    """Runs a full-screen agent to its limit of $1, and checks what is left on the screen."""
    line = f"spend-watchdog exec --spend 1 --grace 1s -- {command}; echo status $?; cat"
    sandbox.run("sh", "-c", f"tmux new-session -d -x 200 -y 50 {shlex.quote(line)} >/dev/null 2>&1")
    deadline = time.monotonic() + 200
    while "status 3" not in (screen := sandbox.run("tmux", "capture-pane", "-p")):
        assert time.monotonic() < deadline, screen
        time.sleep(0.5)
    assert re.search(
        r"^spend-watchdog: spend tripped.* refused\n(.*\n)*spend-watchdog: spent .*\ds\nstatus 3$", screen, re.M
    )
    modes = sandbox.run("tmux", "display", "-p", "#{alternate_on} #{cursor_flag} #{mouse_any_flag}")
    assert modes.split() == ["0", "1", "0"]


@needs_tmux
@on(agents.GEMINI_CLI)
def test_the_summary_is_readable_after_an_agent_that_leaves_its_drawing_behind(agent, sandbox, provider):
    provider.model.script = endless(output_tokens=10_000)
    stopped_in_a_terminal(sandbox, "gemini --yolo --prompt-interactive work")


@needs_tmux
@on(agents.CODEX)
def test_interactive_codex_is_held_beside_its_background_server_and_the_summary_is_readable(agent, sandbox, provider):
    trust = f'projects."{sandbox.project}".trust_level = "trusted"\n'
    sandbox.write({".codex/config.toml": agent.files[".codex/config.toml"] + trust})
    sandbox.run("sh", "-c", "codex app-server daemon start >/dev/null 2>&1")
    assert json.loads(sandbox.run("codex", "app-server", "daemon", "version"))["status"] == "running"
    provider.model.script = endless()
    stopped_in_a_terminal(sandbox, "codex --sandbox danger-full-access work")
    time.sleep(2)  # Work that had gone to the server would go on.
    assert 0.6 <= provider.model.bill.usd <= 1


@on(agents.CLAUDE_CODE)
def test_claude_code_starts_no_background_session(agent, sandbox, provider):
    known = {"hasCompletedOnboarding": True, "projects": {str(sandbox.project): {"hasTrustDialogAccepted": True}}}
    sandbox.write({".claude.json": json.dumps(known)})
    provider.model.script = endless()
    status, output = under_exec(sandbox, "--spend 1", "claude --bg work")
    assert (status, "claude -p" in output) == (2, True)
    status, output = under_exec(sandbox, "--spend 1", "sh -c 'claude --bg work'")
    assert status not in (0, 3)
    assert provider.model.bill.calls == []


@on(agents.CODEX)
def test_each_call_on_codexs_websocket_counts_under_calls_alone(agent, sandbox, provider):
    provider.model.script = endless()
    assert under_exec(sandbox, "--calls 3 --grace 1s", agent.start)[0] == 3
    assert [call.route.split()[0] for call in provider.model.bill.calls] == ["WS"] * 3


@on(agents.CODEX)
def test_repeats_see_through_the_stamps_that_codex_puts_on_a_tool_result(agent, sandbox, provider):
    provider.model.script = Script(itertools.repeat(Step(command="echo the same")))
    status, output = under_exec(sandbox, "--repeats 4 --calls 20 --grace 1s", agent.start)
    assert (status, "repeats tripped" in output) == (3, True)
