"""The real daemon against a loopback Slack: how soon a press is acknowledged and acted on, and the socket's cost."""

import signal
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from tests.support.host import Host, eventually
from tests.support.slack import Slack, buttons

ROUNDS = 5
IDLE = 20
CONFIG = """
sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
targets: {{agent: {{type: process, name: {agent}, action: pause}}}}
alerts: {{team: {channel}}}
rules:
"""
# One for each press. Alerts for a rule that trips again and again are spaced out, up to 30 s apart.
RULES = "".join(
    f"  r{n}: {{sources: log, spend: 50, within: 10m, where: {{key: k{n}}}, stop: agent}}\n" for n in range(4 * ROUNDS)
)
KEYS = (f"k{n}" for n in range(4 * ROUNDS))


def seconds_until(check, began):
    while not check():
        assert time.monotonic() < began + 60, "it never happened"
        time.sleep(0.001)
    return time.monotonic() - began


def press(host, slack, agent, disturb):
    """Seconds until the acknowledgement, until the paused agent runs again, and until the message is edited."""
    slack.messages.clear()
    slack.updates.clear()
    host.spend(60, key=next(KEYS))
    (trip,) = eventually(lambda: [message for message in slack.messages if "Resume" in buttons(message)])
    assert agent.status() == psutil.STATUS_STOPPED
    disturb()
    began = time.monotonic()
    envelope = slack.press(trip, "Resume")
    checks = (
        lambda: envelope["envelope_id"] in slack.acks,
        lambda: agent.status() != psutil.STATUS_STOPPED,
        lambda: slack.updates,
    )
    return [seconds_until(check, began) for check in checks]


def presses(host, slack):
    def new_socket(cause):
        sockets = len(slack.sockets)
        cause()
        eventually(lambda: len(slack.sockets) > sockets)

    def reload():
        reloads = host.log().count("reloaded")
        host.daemon.send_signal(signal.SIGHUP)
        eventually(lambda: host.log().count("reloaded") > reloads)

    agent = psutil.Process(host.launch().pid)
    for name, disturb in {
        "as it is": lambda: None,
        "after a refresh": lambda: new_socket(
            lambda: slack.send({"type": "disconnect", "reason": "refresh_requested"})
        ),
        "after a dropped socket": lambda: new_socket(slack.drop),
        "after a reload": reload,
    }.items():
        times = zip(*(press(host, slack, agent, disturb) for _ in range(ROUNDS)), strict=True)
        spans = [f"{statistics.median(each) * 1000:.0f} ms (worst {max(each) * 1000:.0f})" for each in times]
        print(f"A press {name}: acknowledged in {spans[0]}, agent running in {spans[1]}, message edited in {spans[2]}")


def main():
    with closing(Slack()) as slack:
        plain = f'{{type: slack, token: xoxb-123456, channel: c, base_url: "{slack.url}/api"}}'
        for name, channel in {"Without": plain, "With": slack.settings()}.items():
            with tempfile.TemporaryDirectory() as path, closing(Host(Path(path))) as host:
                host.configure(CONFIG.format(agent=host.agent, channel=channel) + RULES)
                host.start()
                eventually(lambda: slack.sockets or channel == plain)  # noqa: B023
                daemon = psutil.Process(host.daemon.pid)
                before = sum(daemon.cpu_times()[:2])
                time.sleep(IDLE)
                share = (sum(daemon.cpu_times()[:2]) - before) / IDLE
                print(f"{name} app_token: {daemon.memory_info().rss / 2**20:.0f} MiB, {share:.2%} of a core when idle")
                if channel != plain:
                    presses(host, slack)


if __name__ == "__main__":
    main()
