"""`type: docker` under the real daemon, against real Docker and real Podman."""

import json
import secrets
from contextlib import closing

import pytest

from tests.real.servers.engines import Engine
from tests.real.servers.private import PATIENCE, Watchdog
from tests.support.host import eventually

only_docker = pytest.mark.parametrize("running_engine", ["docker"], indirect=True)


@pytest.fixture(scope="module", params=["docker", "podman"])
def running_engine(request, cache, tmp_path_factory):
    with closing(Engine(request.param, cache, tmp_path_factory.mktemp(request.param))) as made:
        yield made


@pytest.fixture
def engine(running_engine):
    yield running_engine
    running_engine.clear()


@pytest.fixture
def watchdog(engine, tmp_path):
    with closing(Watchdog(engine.private, tmp_path)) as made:
        yield made


def trip(watchdog, rule="", **settings):
    watchdog.configure({"type": "docker", **settings}, rule)
    watchdog.start()
    watchdog.spend(model="one")
    return watchdog.until_target("stopped")


def test_a_kill_holds_against_the_restart_policy_and_new_containers_and_spares_lookalikes(engine, watchdog):
    engine.launch("agent", "--label=team=ai", "--restart=always")
    engine.launch("looping", "--label=team=ai", "--restart=always", command=["sh", "-c", "sleep 0.2; exit 1"])
    bystanders = {"kept": "team=ai", "longer-value": "team=ai2", "longer-key": "team2=ai"}
    for name, label in bystanders.items():
        engine.launch(name, f"--label={label}")

    trip(watchdog, labels={"team": "ai"}, **{"except": "kept"})
    eventually(lambda: [engine.state("agent"), engine.state("looping")] == ["exited", "exited"])
    began = engine.inspect("looping")["State"]["StartedAt"]
    engine.launch("late", "--label=team=ai")
    eventually(lambda: engine.state("late") == "exited")

    assert f"To start again: {engine.name} start" in watchdog.resume()
    assert (engine.state("agent"), engine.policy("agent")[0]) == ("exited", "always")
    assert engine.inspect("looping")["State"]["StartedAt"] == began
    assert {engine.state(name) for name in bystanders} == {"running"}


def test_a_pause_outlasts_a_crash_and_a_resume_lifts_only_the_watchdogs_own(engine, watchdog):
    engine.launch("agent", "--restart=on-failure:3")
    for name in ("agent-2", "paused-before"):
        engine.launch(name)
    engine("pause", "paused-before")
    id_prefix = engine.inspect("agent-2")["Id"][:12]

    stop = trip(watchdog, names=["agent", "paused-before", id_prefix], action="pause")
    assert (stop["names"], engine.state("agent"), engine.state("agent-2")) == (["agent"], "paused", "running")
    assert f"there is no container named {id_prefix}" in stop["notes"]

    watchdog.close()
    assert "Restored: agent." in watchdog.resume()
    assert (engine.state("agent"), engine.policy("agent")) == ("running", ("on-failure", 3))
    assert engine.state("paused-before") == "paused"


def test_check_warns_of_a_deletion_and_a_trip_for_one_value_stops_that_container_alone(engine, watchdog):
    engine.launch("one", "--label=team=ai", "--label=service=one", "--rm")
    engine.launch("two", "--label=team=ai", "--label=service=one-more")
    watchdog.configure({"type": "docker", "labels": {"team": "ai"}})
    checked = watchdog.check()
    assert (sorted(checked["would_stop"]), checked["faults"]) == (["one", "two"], [])
    assert [warning.split(",")[0] for warning in checked["warnings"]] == ["one was run with --rm"]

    stop = trip(watchdog, "each: model", labels={"team": "ai"}, narrow_by="service")
    assert (stop["names"], engine.state("two")) == (["one"], "running")
    eventually(lambda: engine("ps", "--all", "--format={{.Names}}") == "two")


@only_docker
def test_a_stop_holds_against_compose_up_and_a_restart_of_docker(engine, watchdog, compose):
    service = {"image": "busybox", "command": "sleep 600", "restart": "always", "network_mode": "none"}
    up = [compose, "--project-name=team", "--file=-", "up", "--detach", "--timeout=0"]
    deploy = lambda *more: engine.private.run(*up, *more, input=json.dumps({"services": {"agent": service}}))  # noqa: E731
    deploy()
    trip(watchdog, labels={"com.docker.compose.project": "team"})

    deploy("--force-recreate")
    watchdog.until_target("stopped", count=2)
    engine.stop()
    eventually(lambda: "cannot reach the container engine" in watchdog.until_target("failed")["problems"][0])
    watchdog.close()
    engine.start()
    assert (engine.state("team-agent-1"), engine.policy("team-agent-1")[0]) == ("exited", "no")

    watchdog.resume()
    assert (engine.state("team-agent-1"), engine.policy("team-agent-1")[0]) == ("exited", "always")


@only_docker
def test_a_process_target_that_a_restart_policy_undoes_says_so_and_points_to_this_one(engine, watchdog):
    seconds = f"600.{secrets.randbelow(10**9)}"
    engine.launch("agent", "--restart=always", command=["sleep", seconds])
    watchdog.configure({"type": "process", "match": f"^sleep {seconds}$"})
    watchdog.start()
    watchdog.spend()
    caveat = eventually(lambda: watchdog.until_target("stopped")["caveat"], PATIENCE)
    assert ("keeps coming back" in caveat, "docker" in caveat) == (True, True)
