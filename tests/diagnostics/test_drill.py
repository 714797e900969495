"""`drill`: what it proves, and that it harms nothing."""

import json

import pytest
from click.testing import CliRunner

from spend_watchdog.cli.main import main
from spend_watchdog.config.load import load
from spend_watchdog.demo.loopback import Response
from spend_watchdog.demo.standins import SlackStandIn, TwilioStandIn
from spend_watchdog.diagnostics import drill, status


@pytest.fixture
def slack():
    return SlackStandIn()


@pytest.fixture
def twilio():
    return TwilioStandIn()


@pytest.fixture
def configure(host, serve, slack, twilio):
    def configure(mode="enforce", slack=slack, run="[touch, ran]"):
        host.configure(f"""
            mode: {mode}
            sources:
              log: {{type: usage-log, path: usage.jsonl}}
            targets:
              workers: {{type: process, name: {host.agent}}}
              hook: {{type: command, run: {run}}}
            alerts:
              team: {{type: slack, webhook_url: "{serve(slack)}/the-secret-path", min_level: critical}}
              phone: {{type: sms, account_sid: AC123456, auth_token: t0ken-t0ken, from: "+12025550100",
                       to: "+12025550123", base_url: "{serve(twilio)}"}}
            rules:
              burst: {{sources: log, spend: 5, within: 10m, stop: [workers, hook]}}
        """)

    return configure


def sections(output):
    return {block.partition("\n")[0]: block for block in output.split("\n\n")}


def test_it_proves_alerts_and_stops_and_harms_nothing(host, configure, slack, twilio):
    configure()
    agent = host.launch()
    host.start()

    done = host.cli("drill")

    said = sections(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        "alert team: the test was accepted",
        "alert phone: the test was delivered",
        "a kill: a dummy tree of 3 processes was frozen and killed",
        f"target workers: would kill 1 process: {host.agent}[{agent.pid}]",
        "target workers: it may signal each of them",
    ):
        assert line in said["Proven"]
    assert "target hook: whether the command works" in said["Not proven"]
    assert done.stdout.endswith("The watchdog is armed.\n")
    (message,), (text,) = slack.messages, twilio.texts
    assert "DRILL" in json.dumps(message)
    assert "DRILL" in text["Body"]
    assert host.alive() == [agent.pid]
    assert not (host.folder / "ran").exists()
    assert host.seen()["incidents"] == []

    configure(run="[touch, other]")
    edited = load(host.config)
    seen = status.status(edited)
    assert drill.why_unarmed(edited, seen) == ["the config has changed since the daemon read it"]
    assert "the config has changed" in seen.warnings[-1]


def test_every_failure_is_shown_and_a_queued_text_is_not_a_delivered_one(host, configure, twilio):
    configure(slack=lambda request: Response(b"no_service", 404), run="./absent.sh")
    twilio.final = {"status": "undelivered", "error_code": 30034}

    done = host.cli("drill")

    failed = sections(done.stdout)["FAILED"]
    assert done.returncode == 1
    assert all(word in failed for word in ("alert team", "queued", "undelivered", "30034", "absent.sh is not found"))
    assert "NOT ARMED" in done.stdout
    assert "the-secret-path" not in done.stdout + done.stderr


def test_it_says_why_the_watchdog_is_not_armed(host, configure):
    configure(mode="dry-run")

    done = host.cli("drill")

    assert done.returncode == 0
    assert "target workers: it finds nothing to stop now" in sections(done.stdout)["Not proven"]
    assert "sources: no daemon is reading them" in sections(done.stdout)["Not proven"]
    assert done.stdout.endswith("NOT ARMED: no daemon is running; it is in dry-run.\n")
    assert not host.state_dir.exists()


def test_with_nothing_to_stop_and_nobody_to_tell_it_is_not_armed(host):
    host.configure(f"""
        sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
        targets: {{workers: {{type: process, name: {host.agent}}}}}
        rules: {{burst: {{sources: log, spend: 5, within: 10m, stop: workers}}}}
    """)
    host.start()

    def verdict():
        return CliRunner().invoke(main, ["drill", "-c", str(host.config)]).stdout.splitlines()[-1]

    assert verdict().endswith("NOT ARMED: no alert would tell you of a stop; no target finds anything to stop now.")
    host.launch()
    assert verdict() == "The watchdog is armed, but no alert would tell you of a stop."


def test_a_rate_limit_is_waited_out_and_a_text_that_is_never_confirmed_fails(host, configure, twilio, monkeypatch):
    answers = [Response(b"rate_limited", 429, {"Retry-After": "1"}), Response(b"ok")]
    configure(slack=lambda request: answers.pop(0))
    twilio.final = {"status": "sent", "error_code": None}
    monkeypatch.setattr(drill, "DELIVERY_WAIT", 1)

    team, phone, *_ = drill.rehearse(load(host.config)).findings

    assert team == ("proven", "alert team: the test was accepted")
    assert phone == ("fault", "alert phone: the test was sent, but its delivery was not confirmed within 1s")
