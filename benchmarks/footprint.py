"""What the daemon costs at rest, and whether it grows in 30 days.

python -m benchmarks.footprint [rest] [month] [hung]
"""

import gc
import json
import logging
import multiprocessing
import socket
import sys
import tempfile
import time
from contextlib import closing
from email.utils import formatdate
from pathlib import Path
from unittest.mock import patch

import psutil

from spend_watchdog.alerts.slack import channel as slack
from spend_watchdog.clients import http
from spend_watchdog.config.load import load
from spend_watchdog.core.inbox import Command, ResumeRequest
from spend_watchdog.core.units import DAY, HOUR, MINUTE
from spend_watchdog.daemon.runtime import LiveRuntime
from spend_watchdog.daemon.snapshot import snapshot
from spend_watchdog.demo.loopback import Loopback
from spend_watchdog.demo.standins import OpenAIStandIn, SlackStandIn, TwilioStandIn
from spend_watchdog.engine import outbox
from spend_watchdog.engine.engine import Engine
from spend_watchdog.store import folder
from spend_watchdog.store.store import Store
from tests.support.host import Host, eventually

MIB = 2**20
AT_REST = 180  # Seconds measured: three polls of OpenAI.
STEP = 5 * MINUTE


def configure(host, openai, slack, twilio, polls=("1m", "1s")):
    host.configure(f"""
        sources:
          openai: {{type: openai, admin_key: sk-admin-x, base_url: "{openai}", every: {polls[0]}}}
          log: {{type: usage-log, path: usage.jsonl, every: {polls[1]}, lag: 10m}}
        targets:
          workers: {{type: process, name: {host.agent}}}
        alerts:
          team: {{type: slack, webhook_url: "{slack}/hook"}}
          phone: {{type: sms, account_sid: AC123456, auth_token: hush-hush, from: +12025550100,
                  to: +12025550123, base_url: "{twilio}"}}
        rules:
          burst: {{sources: log, spend: 50, within: 10m, stop: workers}}
          daily: {{sources: openai, spend: 200, per: day, stop: workers}}
          monthly: {{sources: log, spend: 100000, per: month, stop: workers}}
    """)


def rest(host):
    """The real daemon with default polls, after a trip has made it use all its parts."""
    openai, inbox, twilio = OpenAIStandIn(), SlackStandIn(), TwilioStandIn()
    openai.calls += [time.time() - 100 * n for n in range(50)]
    configure(host, *(Loopback(peer).url for peer in (openai, inbox, twilio)))
    agent = host.launch()
    host.start()
    host.spend(0, model="gpt-4-turbo", input_tokens=1, output_tokens=1)
    host.spend(60)
    agent.wait()
    eventually(lambda: inbox.messages and twilio.texts)
    host.cli("resume", "burst")
    time.sleep(15)
    daemon = psutil.Process(host.daemon.pid)
    before = sum(daemon.cpu_times()[:4])
    time.sleep(AT_REST)
    core = (sum(daemon.cpu_times()[:4]) - before) / AT_REST
    assert all(source["state"] == "ok" for source in host.seen()["sources"].values())
    print(f"at rest: {daemon.memory_info().rss / MIB:.1f} MiB, {core:.2%} of a core over {AT_REST} s")


def serve_peers(clock, urls):
    """In a process of their own, so that their threads and sockets are not counted."""
    openai = OpenAIStandIn(lambda: clock.value)

    def dated(request):
        if not openai.calls or clock.value - openai.calls[-1] >= HOUR:
            openai.calls = [*openai.calls[-100:], clock.value]
        return openai(request)._replace(headers={"Date": formatdate(clock.value, usegmt=True)})

    silent = socket.create_server(("127.0.0.1", 0))
    peers = [Loopback(peer).url for peer in (dated, SlackStandIn(), TwilioStandIn())]
    urls.put([*peers, f"http://127.0.0.1:{silent.getsockname()[1]}"])
    held = []
    while True:
        held = [*held[-8:], silent.accept()[0]]


class SkippingRuntime(LiveRuntime):
    """Real threads, sockets and child processes. Only the waits between them are skipped."""

    def settle(self, engine):
        while True:
            self.turn(0)
            engine.step()
            if all(job.started is None for job in self._jobs):
                return
            while any(job.started is not None for job in self._jobs):
                self.turn(0.1)


def month(host, hung=False):
    """Five calls every five minutes, and a trip and a resume every day."""
    skipped, wall, steady = 0, time.time, time.monotonic
    clock, urls = multiprocessing.Value("d", wall()), multiprocessing.Queue()
    peers = multiprocessing.Process(target=serve_peers, args=[clock, urls], daemon=True)
    peers.start()
    openai, inbox, twilio, silent = urls.get()
    configure(host, *((silent, silent) if hung else (openai, inbox)), twilio, polls=("899s", "299s"))
    config, request, me = load(host.config), http.request, psutil.Process()
    folder.prepare(config.state_dir)
    patches = [
        patch("time.time", lambda: wall() + skipped),
        patch("time.monotonic", lambda: steady() + skipped),
    ]
    if hung:  # Its deadlines are waited out for real, so they are short, and the retries are few.
        patches += [
            patch.object(http, "request", lambda *args, **options: request(*args, **options | {"deadline": 0.02})),
            patch.object(slack, "_DEADLINE", 0.02),
            patch.object(outbox, "_LONGEST_PAUSE", HOUR),
        ]
    for each in patches:
        each.start()
    print("30 days, OpenAI and Slack hung:" if hung else "30 days:")
    with closing(SkippingRuntime()) as runtime, closing(Store.open(config.state_dir, writable=True)) as store:
        engine = Engine(config, store, runtime)
        engine.start()
        for skipped in range(0, 30 * DAY + 1, STEP):
            clock.value = time.time()
            for call in range(5):
                host.spend(60 if (skipped % DAY, call) == (HOUR, 0) else 0.01, key=f"key_{call}")
            runtime.settle(engine)
            if skipped % DAY == 2 * HOUR:
                engine.inbox.send(Command(ResumeRequest(), lambda reply: None))
            if skipped in (2 * DAY, 10 * DAY, 20 * DAY, 30 * DAY):
                gc.collect()
                size = sum(file.stat().st_size for file in config.state_dir.iterdir())
                print(
                    f"  day {skipped // DAY:2}: {me.memory_info().rss / MIB:.1f} MiB, {me.num_threads()} threads, "
                    f"{me.num_fds()} descriptors, {size / MIB:.1f} MiB of state, {store.state.last_incident} incidents",
                    flush=True,
                )
        print("  at the end:", json.dumps(snapshot(engine, running=True).public()["sources"]))
    patch.stopall()
    peers.kill()


if __name__ == "__main__":
    logging.disable()
    runs = {"rest": rest, "month": month, "hung": lambda host: month(host, hung=True)}
    for name in sys.argv[1:] or runs:
        with tempfile.TemporaryDirectory() as scratch, closing(Host(Path(scratch))) as host:
            runs[name](host)
