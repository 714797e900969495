"""Today's code, started on what the release left behind. See README.md here before you change anything."""

import json
from contextlib import closing

import pytest

from tests.release.machine import FAKETIME, LOGS, PINNED, RESTARTED, Machine

pytestmark = pytest.mark.skipif(not FAKETIME, reason="needs Linux and libfaketime (Debian's faketime)")

STOPPED = {
    "agent paused": True,
    "unit running": False,
    "unit blocked": True,
    "commands": ["stop", "undo", "stop"],
    "openai limit": 1,
    "anthropic": "inactive",
    "openrouter disabled": True,
    "litellm blocked": True,
    "instances": {"i-0000000000000000a": "running", "i-0000000000000000b": "stopped"},
    "policies": ["arn:aws:iam::aws:policy/AWSDenyAll"],
    "access keys": {"KEYINUSE000000000": "Inactive", "KEYRETIRED0000000": "Inactive"},
}
# The owner's own limit is back, the key that the owner retired stays off, and nothing is started.
RESUMED = STOPPED | {
    "agent paused": False,
    "unit blocked": False,
    "commands": ["stop", "undo", "stop", "undo"],
    "openai limit": 50_000,
    "anthropic": "active",
    "openrouter disabled": False,
    "litellm blocked": False,
    "policies": [],
    "access keys": {"KEYINUSE000000000": "Active", "KEYRETIRED0000000": "Inactive"},
}
# Text for people may be reworded, and a later version may have more to warn of.
WORDING = ("warnings", "detail")


@pytest.fixture
def machine(tmp_path):
    with closing(Machine.restored(tmp_path)) as restored:
        yield restored


def answer(name):
    return json.loads((PINNED / "answers" / f"{name}.json").read_text())


def differences(pinned, today, path=""):
    """Where today's JSON does not say what the release's did. It may have more keys."""
    if isinstance(pinned, dict) and isinstance(today, dict):
        pairs = {key: (value, today.get(key, "(missing)")) for key, value in pinned.items() if key not in WORDING}
    elif isinstance(pinned, list) and isinstance(today, list) and len(pinned) == len(today):
        pairs = dict(enumerate(zip(pinned, today, strict=True)))
    else:
        return [] if pinned == today else [f"{path}: was {pinned!r}, is {today!r}"]
    return [line for key, pair in pairs.items() for line in differences(*pair, f"{path}/{key}")]


def spend(report):
    return {name: (source["usd"], source["tokens"], source["calls"]) for name, source in report["sources"].items()}


@pytest.mark.parametrize("name", answer("configs"))
def test_the_releases_configs_give_the_same_sources_rules_and_limits(machine, name):
    assert differences(answer("configs")[name], machine.json("status", config=f"configs/{name}")) == []


def test_status_and_report_give_the_releases_figures(machine):
    assert differences(answer("opened"), machine.figures()) == []


def test_the_daemon_counts_nothing_twice_sends_the_waiting_alerts_and_keeps_the_stops(machine):
    machine.start(RESTARTED)
    machine.until(lambda: machine.samples("alert_waiting") == [0])
    today = machine.figures() | {"metrics": machine.metrics()}
    assert differences(answer("restarted"), today) == []
    # All that is new is the call that was in flight, and the hours of the instance that still runs.
    before, after = spend(answer("opened")["report"]), spend(today["report"])
    assert {name for name in before if before[name] != after[name]} == {"gateway", "ec2"}
    for rule in ("burst", "openai", "anthropic", "routers", "fleet"):
        assert sum(f"{rule} tripped" in message for message in machine.providers.messages) == 1, rule
    assert machine.switches() == STOPPED

    machine.agent.resume()
    machine.write("unit-is-running", "")
    machine.until(lambda: machine.switches() == STOPPED)

    assert machine.cli("resume", "--all").returncode == 0
    machine.until(lambda: machine.switches() == RESUMED)
    assert machine.json("status")["incidents"] == []


def test_logs_that_were_copied_count_once_and_new_spend_adds_to_the_old(machine):
    for log in list(machine.root.glob(LOGS)):  # With a new inode, a log is known only by what is in it.
        machine.write("copy", log.read_text())
        (machine.root / "copy").replace(log)
    with (machine.root / "logs/usage.jsonl").open("a") as log:
        log.write('{"time": "2026-03-10T12:00:00Z", "usd": 4}\n')
    known = machine.providers.known
    known["openrouter"]["usage"] += 2
    known["litellm"]["spend"] += 1
    machine.start(RESTARTED)
    before, after = answer("restarted")["report"]["sources"], machine.json("report", "--since", "60d")["sources"]
    grown = {name: round(after[name]["usd"] - source["usd"], 6) for name, source in before.items()}
    assert {name: usd for name, usd in grown.items() if usd} == {"log": 4, "openrouter": 2, "litellm": 1}


@pytest.mark.parametrize("lost", ["held.json", "watchdog.db"])
def test_resume_undoes_every_hold_with_no_daemon_from_either_file_alone(machine, lost):
    (machine.root / "state" / lost).unlink()
    assert machine.switches() == STOPPED
    done = machine.cli("resume", "--all")
    assert done.returncode == 0, done
    assert machine.switches() == RESUMED
    assert "start-instances --instance-ids i-0000000000000000b" in done.stdout
