"""The real daemon, run from a loopback Slack."""

import signal
from contextlib import closing

import pytest

from tests.support.host import eventually
from tests.support.slack import OPERATOR, STRANGER, Slack, buttons


@pytest.fixture
def slack():
    with closing(Slack()) as made:
        yield made


def test_the_daemon_is_run_from_slack_through_reloads_and_a_drill_and_keeps_its_secrets(host, slack):
    def configure(limit, operators):
        host.configure(f"""
            sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
            targets: {{agent: {{type: process, name: {host.agent}}}}}
            alerts: {{team: {slack.settings(operators)}}}
            rules: {{burst: {{sources: log, spend: {limit}, within: 10m, stop: agent}}}}
        """)

    def latest(label):
        return eventually(lambda: [message for message in slack.messages if label in buttons(message)])[-1]

    configure(50, OPERATOR)
    host.start()
    host.until(lambda seen: seen["alerts"]["team"]["listening"])
    agent = host.launch()
    assert "the daemon is connected" in host.cli("drill", check=True).stdout
    slack.press(latest("Test the buttons"), "Test the buttons")
    assert "The buttons work" in eventually(lambda: slack.private)[0]

    configure(60, OPERATOR)
    host.daemon.send_signal(signal.SIGHUP)
    host.until(lambda seen: seen["rules"]["burst"]["limit"] == 60_000_000)
    slack.type("stop burst")
    assert agent.wait(30) == -signal.SIGKILL
    host.until(lambda seen: seen["incidents"])
    slack.type("status")
    assert "To resume: /watchdog resume burst" in eventually(lambda: [t for t in slack.private if "(enforce)" in t])[0]
    assert len(slack.sockets) == 1

    configure(60, STRANGER)
    host.daemon.send_signal(signal.SIGHUP)
    eventually(lambda: len(slack.sockets) == 2 and slack.sockets[0].closed)
    slack.press(latest("Resume"), "Resume", user=STRANGER)
    host.until(lambda seen: not seen["incidents"])
    eventually(lambda: slack.updates)
    host.daemon.terminate()
    assert host.daemon.wait(30) == 0
    assert b"-secret" not in host.log().encode() + b"".join(path.read_bytes() for path in host.state_dir.iterdir())
    assert "Traceback" not in host.log()
