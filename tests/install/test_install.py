"""`install`: the system service on paper, and the user service under a real manager."""

import grp
import os
import re
import shutil
import signal
import subprocess
import textwrap
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from spend_watchdog.cli.main import main
from spend_watchdog.host import cgroups
from spend_watchdog.install.shipped import shipped
from spend_watchdog.targets.docker import target as docker
from tests.support.host import eventually
from tests.support.manager import STUBBORN, private_manager

needs_analyze = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")

PLAIN = """
sources:
  api: {type: openai, admin_key: "${ADMIN_KEY}"}  # Not ${IN_A_COMMENT}.
targets:
  workers: {type: process, name: agent.py}
alerts:
  team: {type: slack, webhook_url: "http://127.0.0.1:1/typed-in-secret"}
rules:
  burst: {sources: api, spend: 5, within: 10m, stop: workers}
"""
GREEDY = """
sources:
  log: {type: usage-log, path: /home/agent/usage.jsonl}
targets:
  group: {type: process, cgroup: /agents.slice}
  units: {type: systemd, units: [my.agent, "worker@*"]}
rules:
  burst: {sources: log, spend: 5, within: 10m, stop: [group, units]}
"""


def printed(host, config, *words):
    host.config.write_text(config)
    line = ["install", "--print", "-c", str(host.config), *words]
    done = CliRunner(env={"ADMIN_KEY": "sk-admin-secret"}).invoke(main, line, catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done.stdout


def file_in(output, name):
    return textwrap.dedent(re.search(rf"^write \S*/{name} .*\n((?:    .*\n|\n)+)", output, re.M)[1])


def assert_sound(unit):
    verify = subprocess.run(["systemd-analyze", "verify", "--recursive-errors=no", unit], capture_output=True)
    assert (verify.returncode, verify.stdout + verify.stderr) == (0, b"")
    security = ["systemd-analyze", "security", "--offline=true", "--threshold=25", unit]
    assert subprocess.run(security, capture_output=True).returncode == 0


@needs_analyze
def test_the_shipped_unit_verifies_and_scores_2_5_or_better():
    assert_sound(shipped("systemd/spend-watchdog.service"))


@needs_analyze
def test_so_does_the_unit_with_every_extra_right(host):
    output = printed(host, GREEDY)
    (unit := host.folder / "spend-watchdog.service").write_text(file_in(output, unit.name))

    assert_sound(unit)
    rights = re.findall("^AmbientCapabilities=(.*)", unit.read_text(), re.M)
    assert rights == ["CAP_KILL", "CAP_DAC_READ_SEARCH", "CAP_DAC_OVERRIDE"]
    assert r"/^(my\.agent\.service|worker@.+\.service)$/" in file_in(output, "50-spend-watchdog.rules")
    assert "=!/var/lib/spend-watchdog/held-%n" in file_in(output, "worker@.service.d/spend-watchdog.conf")


def test_print_shows_no_secret_grants_nothing_extra_and_changes_nothing(host):
    output = printed(host, PLAIN)

    unit = file_in(output, "spend-watchdog.service")
    assert re.findall("^AmbientCapabilities=(.*)", unit, re.M) == ["CAP_KILL"]
    assert re.findall(r"^LoadCredential=(\w+)", unit, re.M) == ["ADMIN_KEY"]
    assert "credentials/ADMIN_KEY (root:root, 0600)" in output
    assert not re.search("polkit|sk-admin-secret|typed-in-secret", output)

    assert f"{host.folder}/credentials/ADMIN_KEY (0600)" in printed(host, PLAIN, "--user")
    assert sorted(os.listdir(host.folder)) == ["config.yaml", "usage.jsonl"]
    assert os.listdir(os.environ["HOME"]) == []


def test_a_user_service_for_another_config_is_not_replaced_in_silence(host):
    unit = Path.home() / ".config/systemd/user/spend-watchdog.service"
    unit.parent.mkdir(parents=True)
    unit.write_text(file_in(printed(host, PLAIN, "--user"), unit.name))
    assert "replaces" not in printed(host, PLAIN, "--user")

    unit.write_text(unit.read_text().replace("config.yaml", "laptop.yaml"))
    assert f"replaces your service for {host.folder}/laptop.yaml" in printed(host, PLAIN, "--user")


def test_aws_keys_that_only_this_shell_has_are_pointed_out(host, monkeypatch):
    fleet = "sources: {fleet: {type: aws-ec2}}\nrules: {burn: {sources: fleet, rate: $20/h}}"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    assert "~/.aws/credentials" in printed(host, fleet, "--user")
    assert "~/.aws/credentials" not in printed(host, PLAIN, "--user")


def test_what_would_blind_the_system_service_or_expose_it_is_named(host):
    (script := host.folder / "stop.sh").touch()
    script.chmod(0o777)
    config = f"""
state_dir: {host.folder}
sources:
  log: {{type: usage-log, path: [/var/log/usage.jsonl, ~/usage.jsonl]}}
targets:
  worker: {{type: process, pidfile: agent.pid}}
  hook: {{type: command, run: [sh, {script}]}}
rules:
  burst: {{sources: log, spend: 5, within: 10m, stop: [worker, hook]}}
"""
    output = printed(host, config)
    assert "refused: sources.log.path must be given, as a path that starts with /" in output
    assert "refused: targets.worker.pidfile must" in output
    assert f"refused: state_dir {host.folder} holds other files" in output
    assert f"target hook uses {script} with the service's rights, and others than root can change" in output


@pytest.fixture
def manager():
    with private_manager() as made:
        yield made


@pytest.mark.slow
def test_the_user_service_from_install_to_removal(manager):
    manager.add("agent.service")
    manager.add("idle.service", start=False)
    manager.add("sliced.service", STUBBORN + "Slice=agents.slice\n", start=False)
    manager.configure(["${AGENT}", "idle", "agents.slice"])
    odd = manager.home / 'a "50%" $HOME/config.yaml'
    manager.write(odd, manager.config.read_text())
    install, remove = ("install", "--user", "-c", str(odd)), ("install", "--user", "--remove")
    untouched = set(manager.units.rglob("*"))
    assert "takes root" in manager.cli("install").stderr

    assert manager.cli(*install, AGENT="agent").returncode == 0
    again = manager.cli(*install)
    assert "an agent that runs as you can stop this service" in again.stdout
    assert (odd.parent / "credentials/AGENT").stat().st_mode & 0o777 == 0o600
    assert manager.show("spend-watchdog", "ActiveState") == "active"
    manager.systemctl("reload", "spend-watchdog")

    manager.spend(6)
    eventually(lambda: manager.targets() == ["stopped"])
    assert "stopped 1 unit (agent.service)" in manager.cli("status", "-c", str(odd)).stdout
    manager.run("systemctl", "--user", "start", "sliced")  # A latch does not keep a service out of a slice.
    eventually(lambda: not manager.pids("sliced.service"))
    refused = manager.cli(*remove)
    assert (refused.returncode, "a stop is still held (rule burst, agent.service" in refused.stderr) == (2, True)
    manager.systemctl("stop", "spend-watchdog")
    manager.systemctl("start", "agent", "idle")
    assert not manager.pids("agent.service") + manager.pids("idle.service")

    assert manager.cli("resume", "burst", "-c", str(odd)).returncode == 0
    manager.systemctl("start", "agent")
    assert manager.pids("agent.service")
    assert manager.cli(*remove).returncode == 0
    assert set(manager.units.rglob("*")) == untouched
    assert "Nothing to remove" in manager.cli(*remove).stdout


@pytest.mark.skipif(not shutil.which("script"), reason="needs script, to make a terminal")
@pytest.mark.slow
def test_a_restart_of_the_user_service_leaves_a_paused_agent_its_terminal(manager, host):
    manager.write(
        manager.config,
        f"""
        sources: {{log: {{type: usage-log, path: {manager.usage_log}}}}}
        targets: {{agent: {{type: process, name: {host.agent}, action: pause}}}}
        rules: {{burst: {{sources: log, spend: 5, within: 10m, stop: agent}}}}
        """,
    )
    variables = {"TEST_OWNER": host.token, "SHELL": "/bin/bash"}
    manager.spawn("script", "-qc", f"exec -a {host.agent} sleep 300", os.devnull, env=variables)
    agent = eventually(lambda: [p for p in map(psutil.Process, host.alive()) if p.name() == "sleep"])[0]
    (login := cgroups.of(agent.pid) / "login").mkdir()  # It is root's, as over ssh, so only ptrace is left.
    (login / "cgroup.procs").write_text(str(agent.pid))
    manager.spend(6)
    assert manager.cli("install", "--user").returncode == 0
    eventually(lambda: manager.targets() == ["stopped"])
    if Path("/proc/sys/kernel/yama").exists() and agent.status() != psutil.STATUS_TRACING_STOP:
        pytest.skip("Yama forbids ptrace here")

    manager.systemctl("stop", "spend-watchdog")

    assert agent.status() == psutil.STATUS_TRACING_STOP
    assert manager.cli("resume", "burst").returncode == 0
    eventually(lambda: agent.status() == psutil.STATUS_SLEEPING and not manager.pids("spend-watchdog.service"))


@pytest.mark.slow
def test_a_hung_loop_is_restarted(manager):
    manager.configure("agent")
    manager.write(manager.units / "spend-watchdog.service.d/sooner.conf", "[Service]\nWatchdogSec=3\nTimeoutAbortSec=1")
    assert manager.cli("install", "--user").returncode == 0
    (hung,) = manager.pids("spend-watchdog.service")

    os.kill(hung, signal.SIGSTOP)

    eventually(lambda: manager.show("spend-watchdog", "NRestarts") != "0")
    eventually(lambda: manager.show("spend-watchdog", "SubState") == "running")
    assert hung not in manager.pids("spend-watchdog.service")


def test_a_missing_secret_or_a_unit_of_the_owners_stops_it_before_any_change(manager):
    manager.write(manager.config, PLAIN)
    manager.write(unit := manager.units / "spend-watchdog.service", "[Service]\nExecStart=/bin/true\n")

    unset, foreign = manager.cli("install", "--user"), manager.cli("install", "--user", ADMIN_KEY="sk-admin-secret")

    assert (unset.returncode, "${ADMIN_KEY} is not set" in unset.stderr) == (2, True)
    assert (foreign.returncode, "was not written by install" in foreign.stderr) == (2, True)
    assert manager.cli("install", "--user", "--remove").returncode == 2
    assert unit.read_text() == "[Service]\nExecStart=/bin/true\n"
    assert os.listdir(manager.config.parent) == ["config.yaml"]


@pytest.mark.parametrize(
    ("group", "socket", "note"),
    [
        ("the socket's", 0o660, None),
        ("the socket's", None, None),  # The engine is down.
        (None, None, "there is no group docker"),
        (None, 0o660, "there is no group docker"),
        ("another", 0o660, "the group docker does not open"),
        ("the socket's", 0o600, "the group docker does not open"),
    ],
)
def test_the_service_joins_the_group_docker_only_if_that_opens_the_socket(host, monkeypatch, group, socket, note):
    path = host.folder / "docker.sock"
    if socket:
        path.touch()
        path.chmod(socket)
    gid = host.folder.stat().st_gid + (group == "another")
    groups = {"docker": grp.struct_group(("docker", "x", gid, []))} if group else {}
    monkeypatch.setattr(grp, "getgrnam", groups.__getitem__)
    monkeypatch.setattr(docker, "_USUAL_HOST", f"unix://{path}")

    output = printed(host, PLAIN.replace("type: process, name: agent.py", "type: docker, names: agent"))
    assert ("SupplementaryGroups=docker" in output) == (note is None)
    notes = re.findall("^note: target workers may be unable to stop anything: (.*)", output, re.M)
    assert [text.startswith(note) for text in notes] == ([True] if note else [])
