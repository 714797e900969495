"""`type: docker`, under the real engine, against a stand-in. tests/real has it against Docker and Podman."""

import json
import subprocess
import sys

import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.daemon.snapshot import snapshot
from spend_watchdog.demo.loopback import Response
from spend_watchdog.diagnostics.report import SpendReport
from spend_watchdog.targets.docker import target
from tests.support.containers import DockerStandIn
from tests.support.world import PARTS

AI = {"team": "ai"}


@pytest.fixture
def docker(serve, monkeypatch):
    made = DockerStandIn()
    monkeypatch.setenv("DOCKER_HOST", serve(made).replace("http", "tcp"))
    return made


def configure(world, rule="", top="", **settings):
    it = json.dumps({"type": "docker", "every": "5s", **settings})
    parts = top + PARTS.replace("{type: process, name: scripted}", it)
    world.configure(f"burst: {{sources: api, spend: 5, within: 10m, stop: workers, {rule}}}", parts, real=["workers"])


def trip(world, **settings):
    configure(world, **settings)
    world.spend(6, key="one")
    world.run()
    return world.incidents()[0]["targets"]["workers"], world.team.texts("critical")[0]


def test_a_kill_outlasts_a_new_deploy_and_a_resume_restores_the_policy_but_starts_nothing(world, docker):
    agent, bystander = docker.run("agent", policy="always"), docker.run("agent-2", policy="always")
    assert trip(world, names="agent")[0] == "stopped"
    assert (agent.state, agent.policy) == ("exited", "no")

    agent.state = "running"
    world.restart()
    assert agent.state == "exited"
    assert "To start again: docker start agent" in world.resume("burst")
    assert [(c.state, c.policy) for c in (agent, bystander)] == [("exited", "always"), ("running", "always")]


def test_the_policy_is_on_disk_and_off_before_the_kill(world, docker):
    agent, at_the_kill = docker.run("agent", policy="unless-stopped"), []

    def watch(request):
        if request.path.endswith("/kill"):
            at_the_kill.append((agent.policy, "unless-stopped" in (world.config.state_dir / "held.json").read_text()))

    docker.fault = watch
    trip(world, names="agent")
    assert at_the_kill == [("no", True)]


def test_all_labels_must_fit_exactly_and_one_value_stops_one_container(world, docker):
    labels = {"one": "one", "longer": "one-more", "kept": "one"}
    for name, service in labels.items():
        docker.run(name, AI | {"tier": "batch", "service": service})
    docker.run("other-tier", AI | {"tier": "web", "service": "one"})
    selector = {"labels": AI | {"tier": ["batch", "cron"]}, "except": "kept"}
    trip(world, rule="each: key", narrow_by="service", **selector)
    assert [c.name for c in docker.containers if c.state != "running"] == ["one"]


def test_a_value_that_no_container_bears_does_not_pass_for_a_stop(world, docker):
    docker.run("other", AI | {"service": "two"})
    _, alert = trip(world, rule="each: key", labels=AI, narrow_by="service")
    [shown] = snapshot(world.engine, running=True).incidents
    for text in (alert, " ".join(shown.details)):
        assert "workers: found nothing to stop; the spend may be going on." in text
        assert 'has the label service with the value "one"' in text
    for public in (world.status(), SpendReport(world.engine.context, world.now - 3600).public()):
        assert public["incidents"][0]["found_nothing"] == ["workers"]

    docker.run("late", AI | {"service": "one"})
    world.run(10)
    assert "found_nothing" not in world.incidents()[0]


def test_a_pause_ends_a_crash_loop_and_a_resume_keeps_what_others_have_changed(world, docker):
    looping, agent = docker.run("looping", AI, state="restarting"), docker.run("agent", AI, policy="always")
    paused_before = docker.run("paused", AI, state="paused")
    assert trip(world, labels=AI, action="pause")[0] == "stopped"
    assert (looping.state, agent.state) == ("exited", "paused")

    agent.policy = "on-failure"
    assert "To start again: docker start looping" in world.resume("burst")
    assert (agent.state, agent.policy, paused_before.state) == ("running", "on-failure", "paused")


def test_a_container_that_is_removed_while_it_is_inspected_is_no_failure(world, docker):
    agent = docker.run("agent", auto_remove=True)

    def remove(request):  # As Podman does.
        if agent.state == "exited" and agent in docker.containers:
            docker.containers.remove(agent)
            return Response({"message": "container has already been removed"}, 500)
        return None

    docker.fault = remove
    assert "workers: killed 1 container (agent)." in trip(world, names="agent")[1]


def test_a_kill_that_is_accepted_and_does_nothing_is_no_stop(world, docker, monkeypatch):
    monkeypatch.setattr(target, "_DOWN_WITHIN", 0.05)
    docker.run("agent")
    docker.fault = lambda request: request.path.endswith("/kill") and Response(b"", 204)
    state, alert = trip(world, names="agent")
    assert (state, "agent: still running" in alert) == ("failed", True)


@pytest.mark.parametrize(
    ("answer", "said"), [(None, "cannot reach the container engine"), (b"<html>", "is neither Docker nor Podman")]
)
def test_what_is_down_or_is_no_engine_is_a_failure(world, serve, answer, said):
    host = serve(lambda _: Response(answer)).replace("http", "tcp") if answer else f"{world.folder}/absent.sock"
    state, alert = trip(world, names="agent", host=host)
    assert (state, said in alert) == ("failed", True)


def test_the_watchdogs_own_container_is_spared(world, docker, monkeypatch):
    own, agent = docker.run("watchdog", AI), docker.run("agent", AI)
    (mounts := world.folder / "mountinfo").write_text(f"9 8 8:1 /containers/{own.id}/hostname /etc/hostname rw - ext4")
    monkeypatch.setattr(target, "_MOUNTS", mounts)
    assert "spared watchdog: the watchdog runs in it" in trip(world, labels=AI)[1]
    assert (own.state, agent.state) == ("running", "exited")


def test_a_probe_and_a_dry_run_change_nothing_and_a_probe_finds_a_guarded_socket(world, docker):
    agent = docker.run("agent", policy="always", auto_remove=True)
    assert trip(world, top="mode: dry-run\n", names="agent")[0] == "dry-run"
    probe = world.engine.enforcer.targets["workers"].probe
    assert [(kind, "a kill deletes it" in text) for kind, text in probe()] == [("warning", True), ("proven", False)]
    assert (agent.state, agent.policy) == ("running", "always")

    docker.fault = lambda request: request.method == "POST" and Response(b"Forbidden", 403)
    assert probe()[-1].kind == "fault"


def test_a_resume_still_unpauses_after_the_target_has_left_the_config(world, docker):
    agent = docker.run("agent")
    trip(world, names="agent", action="pause")
    world.configure("burst: {sources: api, spend: 5, within: 10m}")
    world.resume("burst")
    assert agent.state == "running"


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "needs a selector"),
        ({"labels": {}}, "labels"),
        ({"names": "agent*"}, "exact name"),
        ({"labels": {"team": "a*"}}, "no pattern"),
        ({"names": "agent", "labels": AI}, "does not go with names"),
        ({"names": "agent", "host": "ssh://box"}, "is not an address"),
    ],
)
def test_a_selector_that_is_not_exact_is_refused(world, settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        configure(world, **settings)


def test_a_config_without_container_targets_imports_none_of_their_code(world):
    world.configure("burst: {sources: api, spend: 5, within: 10m, stop: workers}")
    code = """
import sys, pathlib, spend_watchdog.cli.run, spend_watchdog.cli.resume
from spend_watchdog.config.load import load
config = load(pathlib.Path("config.yaml"))
[target.build(config) for target in config.targets.values()]
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=world.folder, text=True)
    assert [word for word in ("targets.process", "docker", "kubernetes", "lightkube") if word in loaded] == [
        "targets.process"
    ]
