"""The real daemon with a million charges today, spread over 5,000 keys that then all trip."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.ports import Reading
from spend_watchdog.demo.loopback import Loopback
from spend_watchdog.demo.standins import SlackStandIn
from spend_watchdog.store import folder
from spend_watchdog.store.store import Store
from tests.support.host import PROGRAM, Host

KEYS = 5000
CONFIG = """
timezone: {zone}
sources:
  log: {{type: usage-log, path: usage.jsonl}}
targets:
  agent: {{type: process, name: {agent}}}
alerts:
  team: {{type: slack, webhook_url: "{url}/hook"}}
rules:
  burst: {{sources: log, spend: 1e9, within: 10m}}
  rolling: {{sources: log, spend: 1e9, within: 24h}}
  daily: {{sources: log, spend: 1e9, per: day}}
  monthly: {{sources: log, spend: 1e9, per: month}}
  per-key: {{sources: log, spend: 100, per: day, each: key, stop: agent}}
"""
# The daemon, with each time round its loop noted, less the wait for something to happen.
TIMED = """
import atexit, sys, time
from spend_watchdog.cli.main import main
from spend_watchdog.daemon import runtime

class Timed(runtime.SimpleQueue):
    woke, passes = None, []
    def get(self, timeout=None):
        if timeout is None:
            return super().get()
        if self.woke:
            self.passes.append(time.monotonic() - self.woke)
        try:
            return super().get(timeout=timeout)
        finally:
            self.woke = time.monotonic()

runtime.SimpleQueue = Timed
atexit.register(lambda: print(max(Timed.passes), Timed.passes[-2], flush=True))
main()
"""


def store(state_dir, count):
    """Spread evenly over the last 20 hours."""
    folder.prepare(state_dir)
    now = time.time()
    with closing(Store.open(state_dir, writable=True)) as stored:
        stored.db.execute("PRAGMA cache_size = -500000")
        for first in range(0, count, 100_000):
            times = ((n, now - (count - n) * 20 * 3600 / count) for n in range(first, min(count, first + 100_000)))
            charges = [
                Charge(f"{hash(str(n)):x}", t, t, 1000, 900, 1, labels(key=f"k{n % KEYS}", model="m")) for n, t in times
            ]
            stored.ledger.record("log", Reading(charges), now)
            stored.save()


def to_enforcing(host):
    """Seconds from the command to the death of an agent whose spend is waiting in the log."""
    agent = host.launch()
    host.spend(200, key=f"late{time.time()}")
    began = time.monotonic()
    daemon = host.spawn([*PROGRAM, "run", "-c", host.config], stderr=subprocess.DEVNULL)
    agent.wait()
    took = time.monotonic() - began
    daemon.terminate()
    daemon.wait()
    host.cli("resume", "--all", "--allow", "100")
    return took


def timed(call):
    began = time.monotonic()
    call()
    return time.monotonic() - began


def all_trip(host, slack):
    line = [sys.executable, "-c", TIMED, "run", "-c", host.config]
    host.daemon = host.spawn(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    host.until(lambda seen: seen["sources"]["log"]["state"] == "ok")
    host.launch()
    time.sleep(3)
    slack.messages.clear()
    lines = (json.dumps({"time": time.time(), "usd": 100, "key": f"k{n}", "model": "m"}) for n in range(KEYS))
    with host.usage_log.open("a") as log:
        log.write("\n".join(lines) + "\n")
    written = time.time()
    while not any("tripped" in message["text"] for message in slack.messages):
        time.sleep(0.01)
    arrived = time.time()
    tripped = host.until(lambda seen: len(seen["incidents"]) >= KEYS)["incidents"][0]["opened"]
    time.sleep(5)
    shown = len(host.cli("status").stdout.splitlines())
    host.daemon.terminate()
    longest, last = map(float, host.daemon.communicate()[0].split())
    print(f"{KEYS:,} keys trip: the longest pass takes {longest * 1000:.0f} ms, and a later one {last * 1000:.0f} ms")
    print(f"  the alert arrives {arrived - tripped:.1f} s after the first trip", end="")
    print(f", and {arrived - written:.1f} s after the lines are written. status prints {shown} lines")


def main(count):
    slack = SlackStandIn()
    # A zone in which it is now past 20:00, so that all the charges are today's.
    zone = f"Etc/GMT{(time.gmtime().tm_hour - 22 + 12) % 24 - 12:+d}"
    starts = {}
    with closing(Loopback(slack)) as server:
        for stored in (0, count):
            with tempfile.TemporaryDirectory() as path, closing(Host(Path(path))) as host:
                host.configure(CONFIG.format(zone=zone, agent=host.agent, url=server.url))
                store(host.state_dir, stored)
                starts[stored] = statistics.median(to_enforcing(host) for _ in range(5))
                print(f"{stored:,} charges: {starts[stored]:.2f} s from the start to a stop", end="")
                print(f", {starts[stored] / starts[0]:.2f} times an empty start")
                if stored:
                    print(f"report takes {timed(lambda: host.cli('report', check=True)):.1f} s")
                    print(f"report --since 1d takes {timed(lambda: host.cli('report', '--since', '1d')):.1f} s")
                    all_trip(host, slack)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", nargs="?", type=int, default=1_000_000)
    main(parser.parse_args().count)
