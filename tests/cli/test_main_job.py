"""The real daemon, through the command line."""

import json
import os
import random
import signal
import socket
import sqlite3
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest

from spend_watchdog.demo.standins import OpenAIStandIn, SlackStandIn, TwilioStandIn
from tests.support import faults
from tests.support.host import PROGRAM, eventually

# Four workers make as many calls as the test allows, one for each byte on their input.
WORKERS = """
    import os, sys, openai
    for _ in range(4):
        if os.fork() == 0:
            client = openai.OpenAI(api_key="dummy", base_url=sys.argv[1])
            while os.read(0, 1):
                client.chat.completions.create(model="gpt-4-turbo", messages=[{"role": "user", "content": "Go on."}])
    os.wait()
"""


def configure(host, rule="within: 10m", target="", top="", sources=""):
    host.configure(f"""
        sources: {{log: {{type: usage-log, path: usage.jsonl}}, {sources}}}
        targets: {{workers: {{type: process, name: {host.agent}, {target}}}}}
        rules: {{burst: {{sources: log, spend: 50, stop: workers, {rule}}}}}
        {top}
    """)


def stopped(seen):
    return seen["incidents"] and seen["incidents"][0]["targets"] == {"workers": "stopped"}


def spent(usd):
    return lambda seen: seen["rules"]["burst"]["value"] == round(usd * 1e6)


def test_sixty_calls_of_the_fast_loop_kill_the_tree_and_fifty_nine_do_not(host, serve, monkeypatch):
    openai, slack, twilio = OpenAIStandIn(), SlackStandIn(), TwilioStandIn()
    url = serve(openai) + "/v1"
    secrets = {"KEY": "sk-admin-very-secret", "HOOK": serve(slack) + "/services/secret-hook", "TOKEN": "secret-token"}
    host.configure(f"""
        sources:
          openai: {{type: openai, admin_key: "${{KEY}}", base_url: "{url}", every: 1s}}
        targets:
          workers: {{type: process, name: {host.agent}}}
        alerts:
          team: {{type: slack, webhook_url: "${{HOOK}}"}}
          phone: {{type: sms, account_sid: AC123456, auth_token: "${{TOKEN}}", from: +12025550100, to: +12025550123,
                  base_url: "{serve(twilio)}"}}
        rules:
          burst: {{sources: [openai], spend: 50, within: 10m, stop: [workers]}}
    """)
    host.start(env=secrets)
    agent = host.launch(WORKERS, url, stdin=subprocess.PIPE, bufsize=0)
    agent.stdin.write(b"x" * 59)
    first = host.until(spent(59 * 0.845), patience=60)["sources"]["openai"]["last_read"]
    host.until(lambda seen: seen["sources"]["openai"]["last_read"] > first)
    assert len(host.alive()) == 5
    agent.stdin.write(b"x")
    host.until(stopped)
    assert not host.alive()
    done = host.cli("status", "--json")
    status = json.loads(done.stdout)
    assert (done.returncode, status["running"], status["mode"]) == (3, True, "enforce")
    assert status["rules"] == {"burst": {"state": "tripped", "value": 50.7, "limit": 50}}
    assert status["incidents"][0] | {"opened": 0} == {
        "id": 1, "rule": "burst", "each": None, "opened": 0, "targets": {"workers": "stopped"}
    }  # fmt: skip
    eventually(lambda: slack.messages and twilio.texts)
    assert "burst tripped: $50.70 of $50.00 in 10m" in slack.messages[0]["text"]
    command = twilio.texts[0]["Body"].splitlines()[-1].split()
    assert subprocess.run([*PROGRAM, *command[1:]], capture_output=True).returncode == 0
    assert host.cli("status").returncode == 0
    kept = host.log().encode() + b"".join(path.read_bytes() for path in host.state_dir.glob("[!.]*"))
    assert not [secret for secret in secrets.values() if secret.encode() in kept]
    assert host.state_dir.stat().st_mode & 0o777 == 0o700


def test_a_schedule_that_keeps_starting_the_agent_loses_every_time(host):
    configure(host, "per: month")
    host.spend(51)
    host.start()
    host.until(stopped)
    for launch in range(4):
        if launch == 2:
            host.crash()
            host.start()
        assert host.launch().wait(30) == -signal.SIGKILL
    assert host.json()["rules"]["burst"] == {"state": "tripped", "value": 51, "limit": 50}
    refused = host.cli("resume", "burst")
    assert (refused.returncode, "resume burst --allow 5 " in refused.stderr) == (2, True)
    assert host.cli("resume", "--all", "--allow", "$7.50").returncode == 0
    assert host.json()["rules"]["burst"] == {"state": "ok", "value": 0, "limit": 7.5}


def test_kill_9_at_any_moment_loses_and_doubles_nothing(host, serve):
    slack, dice, calls = SlackStandIn(), random.Random(9), 0
    configure(host, top=f'alerts: {{team: {{type: slack, webhook_url: "{serve(slack)}/hook"}}}}')
    for _ in range(6):
        for _ in range(3000):
            host.spend(0.005)
            calls += 1
        host.start()
        time.sleep(dice.random() / 5)
        host.crash()
    host.start()
    seen = host.until(lambda seen: spent(calls * 0.005)(seen) and stopped(seen))
    assert [incident["id"] for incident in seen["incidents"]] == [1]
    eventually(lambda: any("burst tripped" in message["text"] for message in slack.messages))


def test_with_no_daemon_resume_does_the_restoring_itself(host):
    configure(host, target="action: pause")
    agent = psutil.Process(host.launch().pid)
    host.spend(60)
    host.start()
    host.until(stopped)
    host.crash()
    assert agent.status() == psutil.STATUS_STOPPED
    assert (host.json()["running"], host.cli("status").returncode) == (False, 3)
    assert f"Restored: {host.agent}[{agent.pid}]" in host.cli("resume", "burst").stdout
    assert agent.status() != psutil.STATUS_STOPPED
    assert host.cli("status").returncode == 1


def test_check_shows_what_would_happen_and_changes_nothing(host, serve):
    slack = SlackStandIn()
    configure(host, top=f'alerts: {{team: {{type: slack, webhook_url: "{serve(slack)}/hook"}}}}')
    agent = host.launch()
    host.spend(60, model="unknown", key="\x1b]0;title\x07")
    done = host.cli("check")
    assert done.returncode == 3
    assert "$60.00 of $50.00 in 10m" in done.stdout
    assert f"would kill 1 process: {host.agent}[{agent.pid}]" in done.stdout
    assert (agent.poll(), slack.messages, host.state_dir.exists()) == (None, [], False)


def test_check_works_beside_a_daemon_in_dry_run(host):
    configure(host, top="mode: dry-run")
    agent = host.launch()
    host.spend(60, key="\x1b[2J")
    host.start()
    host.until(lambda seen: seen["incidents"] and seen["incidents"][0]["targets"] == {"workers": "dry-run"})
    checked = host.json("check")
    assert (checked["running"], checked["mode"], checked["rules"]["burst"]["value"]) == (True, "dry-run", 60)
    assert "dry-run" in host.cli("status").stdout
    assert "\x1b" not in host.log()
    assert agent.poll() is None


def test_a_hung_source_and_a_hung_slack_delay_neither_a_stop_nor_the_exit(host, serve):
    reached = threading.Event()
    url = serve(lambda request: reached.set() or faults.drip())
    top = f'alerts: {{team: {{type: slack, webhook_url: "{url}/hook"}}}}'
    configure(host, sources=f'hung: {{type: openai, admin_key: k, base_url: "{url}", every: 1m}}', top=top)
    host.start()
    assert reached.wait(30)
    agent = host.launch()
    host.spend(60)
    assert host.until(stopped)["sources"]["hung"] | {"last_read": None} == host.seen()["sources"]["hung"]
    assert agent.wait(30) == -signal.SIGKILL
    host.daemon.terminate()
    assert host.daemon.wait(20) == 0


def test_a_log_that_nobody_reads_delays_neither_a_stop_nor_the_exit(host):
    configure(host)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while os.write(writer, b"x" * 4096):
            continue
    os.set_blocking(writer, True)
    agent = host.launch()
    host.spend(60)
    daemon = host.spawn([*PROGRAM, "run", "-c", str(host.config)], stderr=writer)
    assert agent.wait(30) == -signal.SIGKILL
    daemon.terminate()
    assert daemon.wait(20) == 0
    os.close(reader)
    os.close(writer)


def test_a_hang_ends_at_the_deadline_and_is_shown(host, serve):
    url = serve(lambda request: faults.drip())
    configure(host, sources=f'hung: {{type: openai, admin_key: k, base_url: "{url}", every: 1s}}')
    done = host.cli("check", "--json")
    assert (done.returncode, "timed out" in json.loads(done.stdout)["sources"]["hung"]["error"]) == (1, True)


def test_there_is_one_daemon_for_each_state_dir_and_it_tells_systemd_how_it_is(host):
    configure(host)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(host.folder / "notify"))
        manager.settimeout(30)
        host.start(env={"NOTIFY_SOCKET": str(host.folder / "notify")})
        assert b"READY=1" in manager.recv(1000)
        assert b"WATCHDOG=1" in manager.recv(1000)
    second = host.cli("run")
    assert (second.returncode, f"already running on {host.state_dir}" in second.stderr) == (1, True)


@pytest.mark.parametrize("command", [["run"], ["status"], ["check"], ["resume", "--all"]])
def test_a_users_mistake_gets_a_message_and_no_traceback(host, command):
    host.configure("sources: {log: {type: usage-log}}")
    done = host.cli(*command)
    assert (done.returncode, done.stderr.startswith(f"{host.config}:")) == (2, True)
    configure(host)
    host.state_dir.mkdir()
    sqlite3.connect(host.state_dir / "watchdog.db").executescript("PRAGMA user_version = 999").connection.close()
    done = host.cli(*command)
    assert (done.returncode, "newer spend-watchdog" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_the_config_is_never_taken_from_the_working_folder(host):
    configure(host)
    line = [*PROGRAM, "check", "--offline"]
    named = subprocess.run(line, capture_output=True, env=os.environ | {"SPEND_WATCHDOG_CONFIG": str(host.config)})
    assert named.returncode == 0
    assert str(host.config).encode() not in subprocess.run(line, cwd=host.folder, capture_output=True).stdout
