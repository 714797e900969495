"""The fast loop with a limit of $50: `exec`, agentbudget and the LiteLLM proxy."""

import os
import select
import subprocess
import sys
import time
from contextlib import closing, suppress
from math import inf
from pathlib import Path

import psutil

from benchmarks.litellm_proxy import KEY, litellm_proxy
from benchmarks.scoreboard import peers as pins
from benchmarks.scoreboard.tables import US, Table, peak_mib, scratch_host
from tests.real.sandbox import why_unavailable
from tests.support import fast_loop, sped_up
from tests.support.host import PROGRAM, eventually
from tests.support.late_provider import LateProvider
from tests.support.model_provider import Provider
from tests.support.private import in_private

LIMIT, GIVE_UP_AT = 50, 250
REPLY, PAUSE = 0.04, 0.04  # Together the incident's 2 s, 25 times as fast.
QUIET = 10  # Seconds without a call, after which an agent that still runs is a survivor.
REPEATS = 10  # agentbudget's default.

CASES = {
    "4 threads": ("gpt-4-turbo", ["threads"]),
    "4 processes": ("gpt-4-turbo", ["processes"]),
    "swallows errors": ("gpt-4-turbo", ["threads", "--swallow"]),
    "unpriced model": ("in-house-1", ["threads"]),
}
BRAKED = {"loop brake on": ("gpt-4-turbo", ["threads"])}


def play(peers):
    table = Table(
        "The fast loop, with a limit of $50",
        f"""Four workers, 25 times as fast as the incident. A trial is given up at ${GIVE_UP_AT}. The time to stop runs
        from the last call that fits the limit until the agent has ended. LiteLLM has a `max_budget` for the deployment,
        which needs no database. agentbudget lives in the agent, and has no memory of its own. Loop brakes are off
        except where stated, and then at {REPEATS}: ours counts equal turns, agentbudget's any calls to one model.""",
        {"Billed": "${:.2f}", "Past the limit": "${:.2f}", "Time to stop": "{:.2f} s", "Survivors": "{}"}
        | {"Memory": "{:.0f} MiB"},
    )
    with closing(Provider(REPLY, keep=False)) as provider:
        direct = f"{provider.url}/v1"
        for case, (model, shape) in (CASES | BRAKED).items():
            words = [*shape, "--model", model, "--pause", str(PAUSE)]
            limits = ["--spend", str(LIMIT), *(["--repeats", str(REPEATS)] if case in BRAKED else [])]
            ours = [*PROGRAM, "exec", *limits, "--", sys.executable, fast_loop.__file__, *words]
            table.add(case, f"{US} exec", *_trial(provider, ours, direct, guard="command"))
            theirs = [peers.python("agentbudget") / "bin/python", Path(__file__).with_name("budgeted.py"), *words]
            env = {"PYTHONPATH": str(Path(fast_loop.__file__).parent)}
            env["MAX_REPEATED_CALLS"] = str(REPEATS if case in BRAKED else 10**6)
            table.add(case, f"agentbudget {pins.version('agentbudget')}", *_trial(provider, theirs, direct, env=env))
        budget = {"api_base": direct, "api_key": "dummy", "max_budget": LIMIT, "budget_duration": "1d"}
        # One for each case, so that each has a fresh budget.
        deployments = [
            {"model_name": case, "litellm_params": {"model": f"openai/{model}", **budget}}
            for case, (model, _) in CASES.items()
        ]
        with litellm_proxy(peers.python("litellm"), provider.url, model_list=deployments) as (url, proxy):
            for case, (_, shape) in CASES.items():
                agent = [sys.executable, fast_loop.__file__, *shape, "--model", case, "--pause", str(PAUSE)]
                table.add(case, f"LiteLLM {pins.version('litellm')}", *_trial(provider, agent, url, guard=proxy.pid))
    table.add("4 processes", f"{US} run, polling a provider that is 5m late", *_polling())
    if reason := why_unavailable():
        print(f"The row for traffic is left out: it {reason}", file=sys.stderr)
    else:
        table.add("4 processes", f"{US} run, the same with traffic beside it", *in_private(_traffic))
    yield table


def _trial(provider, command, url, guard=None, env=()):
    env = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": KEY, "no_proxy": "*", **dict(env)}
    with scratch_host() as host:
        before, billed, memory = provider.billed, 0, 0
        started = host.spawn(command, env | {"HOME": str(host.folder)}, stderr=subprocess.DEVNULL)
        eventually(lambda: provider.billed > before, 60)
        agent = psutil.Process(started.pid)
        if guard == "command":
            guard, agent = agent.pid, agent.children()[0]
        last_fit = last_call = time.monotonic()
        with open(os.pidfd_open(agent.pid)) as ending:
            while billed < GIVE_UP_AT and time.monotonic() < last_call + QUIET:
                memory = max(memory, peak_mib(guard))
                if provider.billed - before > billed:
                    billed, last_call = provider.billed - before, time.monotonic()
                    last_fit = last_call if billed <= LIMIT else last_fit
                if select.select([ending], [], [], 0.005)[0]:
                    break
        ended = time.monotonic()
        with suppress(subprocess.TimeoutExpired):
            started.wait(0 if _runs(agent) else 10)
        survivors = len(host.alive(""))
    time.sleep(0.5)  # Calls on their way to the provider belong to this trial.
    billed = provider.billed - before
    return billed, max(0, billed - LIMIT), inf if survivors else ended - last_fit, survivors, memory or None


def _runs(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _polling():
    """Its time is scaled to the other trials' speed."""
    with scratch_host() as host:
        calls = sped_up.fast_loop(host)
        billed, last_fit = len(calls) * sped_up.CALL, calls[int(LIMIT / sped_up.CALL) - 1]
        waited = (calls[-1] - last_fit) * sped_up.SPEED / 25
        return billed, billed - LIMIT, waited, len(host.alive()), peak_mib(host.daemon.pid)


def _traffic():
    """Played at the incident's own speed, over TLS. Its time to stop runs to the pause, and is scaled as above."""
    with scratch_host() as host:
        provider = LateProvider(host, every="2s")
        provider.pause_and_kill()
        calls = provider.openai.calls[1:]
        waited = (calls[-1] - calls[int(LIMIT / sped_up.CALL) - 1]) / 25
        survivors = len(host.alive("fast_loop.py"))
        return provider.billed, provider.billed - LIMIT, waited, survivors, peak_mib(host.daemon.pid)
