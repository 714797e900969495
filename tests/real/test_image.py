"""The project's Dockerfile and its Compose example, on real Docker."""

import json
import shutil
import time
from contextlib import closing

import pytest
import yaml

from tests.real.servers import downloads
from tests.real.servers.engines import Engine
from tests.real.servers.private import PATIENCE, SLACK_URL
from tests.support.host import eventually

# There is no registry here. This takes the place of python:3.11-slim, and of the package index.
BASE = """
FROM debian-python
COPY . /wheels
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
"""


@pytest.fixture(scope="module")
def docker(cache, tmp_path_factory):
    base, wheels = downloads.python_base(cache), downloads.wheels(cache)
    with closing(Engine("docker", cache, tmp_path_factory.mktemp("image"))) as engine:
        engine("import", base, "debian-python")
        engine("build", "--network=none", "--tag=base", "--file=-", wheels, input=BASE)
        engine("build", "--network=none", "--tag=spend-watchdog", "--build-arg=BASE=base", downloads.ROOT)
        yield engine


def test_the_image_runs_the_demo_as_an_ordinary_user_on_a_read_only_root(docker):
    run = ["run", "--rm", "--network=none", "--read-only", "--tmpfs=/tmp"]
    done = docker.private.attempt("docker", *run, "spend-watchdog", "demo")
    assert (done.returncode, done.stderr, "killed" in done.stdout) == (0, "", True)
    assert docker(*run, "--entrypoint=id", "spend-watchdog", "-u") == "10001"


def test_the_compose_example_stops_its_agent_and_the_alerts_command_resumes_it(docker, compose, tmp_path):
    project = shutil.copytree(downloads.ROOT / "deploy/docker", tmp_path / "project", ignore=lambda *_: ["secrets"])
    (project / "secrets").mkdir(0o700)
    (project / "secrets/SLACK_WEBHOOK_URL").write_text(f"{SLACK_URL}\n")
    (project / ".env").write_text(f"DOCKER_GID={docker.private.run('stat', '-c', '%g', '/var/run/docker.sock')}")
    # These namespaces have no bridge. With the agent's label, the watchdog has to recognise itself.
    services = {"agent": {"network_mode": "none"}}
    services["watchdog"] = {"network_mode": "host", "labels": {"spend-watchdog": "guarded"}}
    (project / "compose.override.yaml").write_text(json.dumps({"services": services}))
    said = docker.private.slack()
    docker.private.run(compose, "up", "--no-build", "--wait", cwd=project)
    assert docker.inspect("spend-watchdog")["State"]["Health"]["Status"] == "healthy"

    config = yaml.safe_load((file := project / "config/config.yaml").read_text()) | {"mode": "enforce"}
    config["sources"]["log"] = {"type": "usage-log", "path": "usage.jsonl"}
    config["rules"]["burst"]["sources"] = ["log"]
    file.with_name("usage.jsonl").write_text(json.dumps({"time": time.time(), "usd": 51}) + "\n")
    file.with_name("new").write_text(yaml.safe_dump(config))
    file.with_name("new").replace(file)

    resume = "docker exec spend-watchdog spend-watchdog resume burst"
    eventually(lambda: resume in said() and "spared spend-watchdog: the watchdog runs in it" in said(), PATIENCE)
    assert (docker.state("agents-agent-1"), docker.policy("agents-agent-1")[0]) == ("exited", "no")
    assert "To start again: docker start agents-agent-1" in docker.private.run("sh", "-c", resume)
    assert docker.policy("agents-agent-1")[0] == "always"
    assert "The watchdog is armed" in docker("exec", "spend-watchdog", "spend-watchdog", "drill")
    logged = docker.private.attempt("docker", "logs", "spend-watchdog")
    assert "Warning" not in logged.stdout + logged.stderr
