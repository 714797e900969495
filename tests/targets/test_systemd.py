"""`type: systemd`, against a real manager."""

import json
import re

import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load
from tests.support.host import PROGRAM, eventually
from tests.support.manager import STUBBORN, private_manager

pytestmark = pytest.mark.slow


@pytest.fixture
def manager():
    with private_manager() as made:
        yield made


def test_stubborn_units_go_down_and_stay_down_until_resumed(manager):
    manager.add("agent.service")
    manager.add("leaky.service", "[Service]\nKillMode=process\nExecStart=/bin/sh -c 'sleep 600 & wait'\n")
    manager.add("bystander.service")
    manager.add("worker@.service", start=False)
    manager.systemctl("start", "worker@1", "worker@2")
    manager.run("systemd-run", "--user", "--unit=passing", "sleep", "600")
    manager.add("tidy.service", f"{STUBBORN}ExecStop=/bin/sh -c 'sleep 0.1; touch {manager.home}/tidied; sleep 600'\n")
    manager.add("agent.timer", "[Timer]\nOnActiveSec=1h\n")
    manager.configure(["agent", "agent.timer", "leaky.service", "worker@*", "passing", "tidy"])
    selected = [f"{name}.service" for name in ("agent", "leaky", "worker@1", "worker@2", "passing", "tidy")]
    assert all(map(manager.pids, selected))
    manager.spawn(*PROGRAM, "run")

    manager.spend(6)
    eventually(lambda: manager.targets() == ["stopped"])
    assert not any(map(manager.pids, selected))
    assert (manager.home / "tidied").exists()
    assert manager.show("agent", "NRestarts") == "0"
    assert manager.show("agent.timer", "ActiveState") == "inactive"

    manager.systemctl("start", "agent", "worker@3")
    eventually(lambda: not manager.pids("agent.service") and not manager.pids("worker@3.service"))
    eventually(lambda: manager.targets() == ["stopped"])
    assert len(manager.pids("bystander.service")) == 3

    resumed = manager.cli("resume", "burst")
    assert resumed.returncode == 0, resumed.stderr
    assert "systemctl --user start agent.service" in resumed.stdout
    assert not manager.pids("agent.service")
    assert not list(manager.state_dir.glob("held-*"))


def test_check_names_what_it_would_stop_and_what_it_cannot_find(manager):
    manager.add("agent.service")
    manager.add("idle.service", start=False)
    manager.configure(["agent", "idle", "agnet"])
    before = manager.pids("agent.service")

    done = manager.cli("check", "--json")

    target = json.loads(done.stdout)["targets"]["agents"]
    assert (done.returncode, target["would_stop"]) == (1, ["agent.service"])
    assert target["proven"][0] == "agent.service: systemd lets the watchdog manage it"
    assert [fault.partition(":")[0] for fault in target["faults"]] == ["agnet.service"]
    assert manager.pids("agent.service") == before


def test_its_own_unit_is_spared_and_a_refused_stop_is_a_failure(manager):
    manager.add("agent.service", f"[Unit]\nRefuseManualStop=yes\nStartLimitIntervalSec=0\n{STUBBORN}")
    manager.add("willing.service")
    manager.configure(["app.slice", "guard", "agent", "willing"])
    manager.spend(6)
    manager.add("guard.service", f"[Service]\nType=notify\nExecStart={' '.join(PROGRAM)} run\n")

    eventually(lambda: manager.targets() == ["failed"])

    status = manager.cli("status").stdout
    assert "NOT STOPPED, agents: agent.service: Failed to stop agent.service: Operation refused" in status
    assert "stopped 1 unit (willing.service)" in status
    assert re.search("NOT STOPPED.*spared app.slice: it holds.*spared guard.service: it holds", status)
    assert manager.show("guard", "ActiveState") == "active"


RULE = "burst: {sources: api, spend: 5, within: 10m, stop: agents}"


def parts(units):
    return (
        f"sources:\n  api: {{type: openai, admin_key: k}}\ntargets:\n  agents:\n    type: systemd\n    units: {units}\n"
    )


def test_a_host_without_systemd_is_a_failed_stop(world, monkeypatch):
    monkeypatch.setenv("PATH", str(world.folder))
    world.configure(RULE, parts("agent"), real=["agents"])
    world.spend(6)
    world.run(60)
    assert world.incidents()[0]["targets"] == {"agents": "failed"}


def loaded(folder, units):
    (folder / "config.yaml").write_text(f"{parts(units)}rules:\n  {RULE}")
    return load(folder / "config.yaml").targets["agents"].units


def test_units_as_people_type_them(tmp_path):
    typed = "agent, my.bot, agent.timer, worker@, worker@*.service, worker@a-1"
    assert loaded(tmp_path, typed) == (
        "agent.service",
        "my.bot.service",
        "agent.timer",
        "worker@*.service",
        "worker@*.service",
        "worker@a-1.service",
    )


@pytest.mark.parametrize(
    ("units", "complaint"),
    [
        ('"*"', "is not a unit's name"),
        ("agent*", "is not a unit's name"),
        ("-.slice", "is not a unit's name"),
        ("/etc/systemd/system/agent.service", "is not a unit's name"),
        ("a b", "is not a unit's name"),
        ("multi-user.target", "runs nothing itself"),
        ("spend-watchdog", "names the watchdog itself"),
        ("[]", "needs at least one"),
    ],
)
def test_what_is_not_one_unit_is_refused(tmp_path, units, complaint):
    with pytest.raises(ConfigError, match=complaint):
        loaded(tmp_path, units)
