"""Who watches the watchdog."""

import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from spend_watchdog.config.document import ConfigError
from spend_watchdog.core.errors import Failure
from spend_watchdog.daemon.heartbeat import Heartbeat, announce_return
from spend_watchdog.demo.loopback import Response
from spend_watchdog.demo.standins import SlackStandIn
from spend_watchdog.store.folder import Absence
from tests.support import faults
from tests.support.host import eventually
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
RULES = Path(__file__).parents[2] / "deploy/prometheus/spend-watchdog.rules.yml"


@pytest.fixture
def pings(world, serve):
    """Runs the world, and gives the number of pings meanwhile."""
    server = faults.Flaky(lambda request: Response(b"OK"))
    world.configure(BURST, f"heartbeat: {serve(server)}/5f1c-secret-check-id\n{PARTS}")
    heartbeat = Heartbeat(world.engine.context)

    def run(seconds):
        before = len(server.requests)
        world.runtime.run_for(seconds, lambda: (world.engine.step(), heartbeat.step()), 5)
        return len(server.requests) - before

    run.server = server
    return run


def test_the_heartbeat_is_pinged_only_while_every_source_reads(world, pings):
    assert pings(59) == 3
    world.api.failure = Failure("down")
    assert pings(30) <= 1
    assert pings(600) == 0
    world.api.failure = None
    assert pings(180) > 0


@pytest.mark.parametrize("answer", [faults.error(404), Response(b"OK (not found)")])
def test_a_heartbeat_that_fails_is_reported_once_without_its_url(world, pings, answer):
    pings.server.fault = lambda request: answer
    pings(200)
    (text,) = world.team.texts()
    assert "the heartbeat is failing" in text and "secret" not in text


def test_a_crash_loop_is_reported_once_and_a_short_stop_not_at_all(world):
    world.configure(BURST)
    for away, crashed in [(20, False), *[(2, True)] * 20, (4000, True), (4000, False)]:
        world.restart(down_for=away)
        announce_return(world.engine.context, Absence(world.now - away, crashed))
        world.run(0)
    assert [(alert.level, alert.headlines[0]) for alert in world.team.alerts] == [
        ("info", "back after a crash: nothing was watched for 2s"),
        ("warning", "back after a crash: nothing was watched for 2s"),
        ("warning", "back after a crash: nothing was watched for 1h6m40s"),
        ("warning", "back after a gap: nothing was watched for 1h6m40s"),
    ]


def test_a_real_daemon_pings_and_tells_of_a_crash_and_of_a_gap(host, serve):
    slack, switch = SlackStandIn(), faults.Flaky(lambda request: Response(b"OK"))
    host.configure(f"""
        heartbeat: {serve(switch)}/ping
        sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
        alerts: {{team: {{type: slack, webhook_url: "{serve(slack)}/hook"}}}}
        rules: {{burst: {{sources: log, spend: 50, within: 10m}}}}
    """)
    host.start()
    eventually(lambda: switch.requests)
    host.crash()
    host.start()
    host.until(lambda seen: slack.messages and not seen["alerts"]["team"]["waiting"])
    host.daemon.terminate()
    host.daemon.wait()
    os.utime(host.state_dir / "daemon.pid", (time.time() - 7200,) * 2)
    host.start()
    eventually(lambda: len(slack.messages) == 2)
    assert "back after a crash" in slack.messages[0]["text"]
    assert "back after a gap: nothing was watched for 2h" in slack.messages[1]["text"]


def test_metrics_wait_for_their_port_and_hold_all_that_the_shipped_rules_ask_for(host):
    with closing(socket.create_server(("127.0.0.1", 0))) as taken:
        port = taken.getsockname()[1]
        host.configure(f"""
            metrics: 127.0.0.1:{port}
            sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
            targets: {{broken: {{type: command, run: ["false"]}}}}
            rules: {{'a "b"': {{sources: log, spend: 50, within: 10m, stop: broken}}}}
        """)
        host.start()
        host.spend(60.5)
        host.until(lambda seen: "cannot serve metrics" in str(seen["faults"]))
    host.until(lambda seen: not seen["faults"] and "'failed'" in str(seen["incidents"]))
    with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        families = {f.name: f.samples for f in text_string_to_metric_families(reply.read().decode())}
    (sample,) = families["spend_watchdog_rule_value"]
    assert (sample.labels, sample.value) == ({"rule": 'a "b"', "measure": "spend"}, 60.5)
    shown = [families[f"spend_watchdog_{name}"][0].value for name in ("rule_tripped", "target_failed", "source_blind")]
    assert shown == [1, 1, 0]
    asked = " ".join(rule["expr"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"])
    assert set(re.findall(r"spend_watchdog_\w+", asked)) <= set(families)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool (Debian's prometheus)")
def test_prometheus_accepts_the_shipped_rules():
    assert subprocess.run(["promtool", "check", "rules", RULES], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    "address", ["9464", ":9464", "localhost", "http://localhost:9464", "localhost:99999", "a..b:1"]
)
def test_metrics_needs_a_host_and_a_port(world, address):
    with pytest.raises(ConfigError, match="is not HOST:PORT"):
        world.configure(BURST, f'metrics: "{address}"\n{PARTS}')


def test_idle_clients_of_the_metrics_keep_neither_a_stop_nor_a_scrape_from_happening(host):
    with closing(socket.create_server(("127.0.0.1", 0))) as free:
        port = free.getsockname()[1]
    host.configure(f"""
        metrics: 127.0.0.1:{port}
        sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
        targets: {{workers: {{type: process, name: {host.agent}}}}}
        rules: {{burst: {{sources: log, spend: 50, within: 10m, stop: workers}}}}
    """)
    agent = host.launch()
    host.start(["sh", "-c", 'ulimit -n 64; exec "$@"', "sh"])
    eventually(lambda: any(each.status == "LISTEN" for each in psutil.Process(host.daemon.pid).net_connections()))
    with ExitStack() as idle:
        for _ in range(100):
            idle.enter_context(socket.create_connection(("127.0.0.1", port), timeout=30))
        host.spend(60)
        assert agent.wait(30) == -9
        with urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
            assert b"spend_watchdog_rule_limit" in reply.read()
