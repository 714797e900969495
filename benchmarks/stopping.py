"""How long the real daemon takes to kill: from its verdict, and from the call that crosses the limit."""

import os
import random
import select
import sqlite3
import statistics
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from spend_watchdog.demo.loopback import Loopback
from spend_watchdog.demo.standins import OpenAIStandIn
from tests.support.host import Host

TRIALS = 20


def trial(processes):
    openai = OpenAIStandIn()
    with tempfile.TemporaryDirectory() as folder, closing(Host(Path(folder))) as host, closing(Loopback(openai)) as api:
        host.configure(f"""
            sources: {{openai: {{type: openai, admin_key: dummy, base_url: "{api.url}/v1", every: 1s}}}}
            targets: {{workers: {{type: process, name: {host.agent}}}}}
            rules: {{burst: {{sources: openai, spend: 50, within: 10m, stop: workers}}}}
        """)
        openai.calls += [time.time()] * 59
        (host.folder / host.agent).write_text(f"for i in $(seq {processes - 1}); do sleep 300 & done; echo; wait")
        host.spawn(["sh", str(host.folder / host.agent)], stdout=subprocess.PIPE).stdout.readline()
        host.start()
        host.until(lambda seen: seen["rules"]["burst"]["value"])
        pidfds = [os.pidfd_open(pid) for pid in host.alive("") if pid != host.daemon.pid]
        assert len(pidfds) == processes
        time.sleep(random.random())
        openai.calls.append(crossed := time.time())
        for pidfd in pidfds:
            assert select.select([pidfd], [], [], 10)[0], "a survivor"
            os.close(pidfd)
        dead = time.time()
        host.until(lambda seen: seen["incidents"])
        with closing(sqlite3.connect(host.state_dir / "watchdog.db")) as db:
            (verdict,) = db.execute("SELECT time FROM journal WHERE event = 'opened'").fetchone()
        return (dead - verdict) * 1000, (dead - crossed) * 1000


if __name__ == "__main__":
    columns = zip(*(trial(100) for _ in range(TRIALS)), strict=True)
    for name, times in zip(("the verdict", "the 60th call, polling every 1s"), columns, strict=True):
        print(f"last of 100 deaths after {name}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")
