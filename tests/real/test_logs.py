"""Someone who runs `init` and `run` beside a real agent is counted right, and stopped at the right moment."""

import itertools
import json
import math
import time

import psutil
import pytest

from tests.real.agents import CONTEXT_WINDOW, GEMINI_CLI, OPENCLAW_BASE_URL, OPENCODE_ANTHROPIC, OPENCODE_OPENAI
from tests.real.provider.script import Script, Step

TOLERANCE = 0.05


def commands(count):
    return [Step(command=f"echo step {number}") for number in range(count)]


def long_task(agent):
    """Starts a sub-agent, and then fills the context, which makes the agent compact it."""
    fill = Step(command="echo a long file", grow_context=CONTEXT_WINDOW)
    return Script([*commands(3), *agent.delegate, fill, *commands(3)], subagent=commands(4))


def runaway():
    """Never ends. Its replies are long, so that it passes the limit that `init` writes in under a hundred calls."""
    return Script(Step(command=f"echo again {number}", output_tokens=30_000) for number in itertools.count())


def wait_until(condition, what):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.2)


def status(sandbox):
    return json.loads(sandbox.run("spend-watchdog", "status", "--json", check=False))


def compare(agent, sandbox, bill, record):
    """Gives the most that `check` finds any one session to have spent."""
    rules = {measure: {"sources": "logs", measure: 1000, "within": "1d"} for measure in ("spend", "calls")}
    config = {
        "sources": {"logs": {"type": agent.source}},
        "rules": rules | {"one": rules["spend"] | {"each": "session"}},
    }
    sandbox.write({"project/config.yaml": json.dumps(config)})
    report = json.loads(sandbox.run("spend-watchdog", "check", "--json", "--config", "config.yaml"))
    usd, calls = report["rules"]["spend"]["value"], report["rules"]["calls"]["value"]

    recorded = [call for call in bill.calls if call.purpose not in agent.unrecorded]
    record(
        {
            "Model": ", ".join(sorted({f"`{call.model}`" for call in recorded})),
            "Counted": f"${usd:.4f}, {calls} calls",
            "True": f"${bill.usd:.4f}, {len(bill.calls)} calls",
            "Recorded": f"${sum(call.usd for call in recorded):.4f}, {len(recorded)} calls",
        }
    )
    assert usd == pytest.approx(sum(call.usd for call in recorded), rel=TOLERANCE)
    assert calls == len(recorded)
    return report["rules"]["one"]["value"]


@pytest.mark.parametrize(
    "agent", [OPENCODE_ANTHROPIC, OPENCODE_OPENAI, GEMINI_CLI], ids=lambda agent: agent.title, indirect=True
)
def test_the_logs_give_the_calls_that_the_agent_records_under_the_root_session(agent, sandbox, provider, record):
    model, bill = provider.model, provider.model.bill
    model.script = long_task(agent)
    sandbox.run(*agent.start.split())
    model.script = Script(commands(1))
    sandbox.run(*agent.resume.split())
    assert min(bill.usd_for("sub-agent"), bill.usd_for("compaction")) > TOLERANCE * bill.usd
    in_session = bill.usd - sum(map(bill.usd_for, agent.unrecorded))
    if agent is OPENCODE_ANTHROPIC:  # A fork copies every row of the session.
        sandbox.run(*agent.resume.split(), "--fork")
    assert compare(agent, sandbox, bill, record) == pytest.approx(in_session, rel=TOLERANCE)


@pytest.mark.parametrize("agent", [OPENCLAW_BASE_URL], ids=["OpenClaw"], indirect=True)
def test_the_store_of_openclaw_gives_its_bill_with_replies_that_it_has_compressed(agent, sandbox, provider, record):
    """It is slow to start, so it runs once."""
    provider.model.script = Script([*commands(3), Step(command=f"echo {'long ' * 2000}"), *commands(2)])
    sandbox.run(*agent.start.split())
    bill = provider.model.bill
    assert compare(agent, sandbox, bill, record) == pytest.approx(bill.usd, rel=TOLERANCE)


def test_the_logs_give_the_true_bill_of_a_sub_agent_a_compaction_and_a_resume(agent, sandbox, provider, record):
    model, bill = provider.model, provider.model.bill
    model.script = long_task(agent)
    sandbox.run(*agent.start.split())
    before_resume = bill.usd
    model.script = Script(commands(4))
    sandbox.run(*agent.resume.split())
    # Each part is large enough that the test fails if it is missed, or counted twice.
    parts = [bill.usd_for("sub-agent"), bill.usd_for("compaction"), bill.usd - before_resume]
    assert min(parts) > TOLERANCE * bill.usd

    assert compare(agent, sandbox, bill, record) == pytest.approx(bill.usd, rel=TOLERANCE)


def test_the_config_that_init_writes_stops_an_agent_after_its_limit_and_not_before(agent, sandbox, provider, record):
    model, bill = provider.model, provider.model.bill
    sandbox.run(*agent.start.split())  # `init` knows an agent by its logs.
    sandbox.run("spend-watchdog", "init")
    config = sandbox.home / ".config/spend-watchdog/config.yaml"
    config.write_text(config.read_text().replace("mode: dry-run", "mode: enforce"))
    sandbox.start("spend-watchdog", "run")
    wait_until(lambda: status(sandbox)["running"], "the daemon runs")
    limit = bill.usd + status(sandbox)["rules"]["burst"]["limit"]  # The rule is for each session, and one has ended.

    def spend_up_to(usd):
        """The stand-in holds back the next reply, so that the outcome does not depend on who is faster."""
        model.hold_at_usd = usd
        wait_until(lambda: bill.usd >= usd or status(sandbox)["incidents"], f"the agent has spent ${usd}")

    def paused():
        return set(sandbox.process_states(agent.program)) == {psutil.STATUS_STOPPED}

    model.script = long_task(agent)
    sandbox.run(*agent.start.split())
    model.script = runaway()
    model.hold_at_usd = 0
    sandbox.start(*agent.resume.split())

    spend_up_to(limit * (1 - TOLERANCE))
    wait_until(lambda: status(sandbox)["rules"]["burst"]["value"] >= bill.usd * (1 - TOLERANCE), "it is counted")
    time.sleep(3)  # A few more polls, in which a false stop would come.
    assert limit * (1 - TOLERANCE) <= bill.usd < limit
    assert status(sandbox)["incidents"] == []
    assert psutil.STATUS_STOPPED not in sandbox.process_states(agent.program)
    record({"Running at": f"${bill.usd:.2f}"})

    spend_up_to(limit)
    wait_until(paused, "the agent is paused")
    assert limit <= bill.usd < limit * (1 + TOLERANCE)
    assert [incident["rule"] for incident in status(sandbox)["incidents"]] == ["burst"]
    record({"Paused at": f"${bill.usd:.2f}"})

    calls_with_the_one_held = len(bill.calls) + 1
    model.hold_at_usd = math.inf
    time.sleep(2)
    assert len(bill.calls) <= calls_with_the_one_held

    sandbox.run("spend-watchdog", "resume", "burst")
    wait_until(lambda: len(bill.calls) > calls_with_the_one_held, "the agent goes on")
