"""From the real daemon's verdict to a container's end, and to 100 Deployments at zero. It needs root.

The servers are those of `make test-real`, in private namespaces. Name any of docker, podman and kubernetes.
"""

import os
import select
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from tests.real.servers.cluster import Cluster, Namespace
from tests.real.servers.engines import Engine
from tests.real.servers.private import PATIENCE, Watchdog, end
from tests.support.host import eventually
from tests.support.manifests import deployment

CACHE = Path(os.environ.get("AGENT_CACHE", "~/.cache/spend-watchdog/agents")).expanduser()
DEPLOYMENTS = 100


def journal_time(watchdog, event):
    with closing(sqlite3.connect(watchdog.state_dir / "watchdog.db")) as db:
        return db.execute("SELECT max(time) FROM journal WHERE event = ?", [event]).fetchone()[0]


def container(engine, watchdog):
    seconds = str(600 + time.time() % 1)  # Tells its process from any other.
    engine.launch("agent", "--restart=always", command=["sleep", seconds])
    [process] = [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", seconds]]
    pidfd = os.pidfd_open(process.pid)
    watchdog.configure({"type": "docker", "names": "agent"})
    watchdog.start()
    watchdog.spend()
    assert select.select([pidfd], [], [], PATIENCE)[0], "a survivor"
    dead = time.time()
    os.close(pidfd)
    watchdog.until_target("stopped")
    engine.clear()
    return {"a container's process has ended": dead - journal_time(watchdog, "opened")}


def deployments(cluster, watchdog):
    space = Namespace(cluster, watchdog.folder)
    space.apply(*(deployment(f"agent-{n}", {"team": "ai"}) for n in range(DEPLOYMENTS)))
    eventually(lambda: len(space.pods("team=ai")) == DEPLOYMENTS, PATIENCE)
    watchdog.configure(space.target(labels={"team": "ai"}))
    watchdog.start()
    watch = [
        "get",
        "deployments",
        "--watch",
        "--no-headers",
        "-o=custom-columns=NAME:.metadata.name,SIZE:.spec.replicas",
    ]
    watcher = cluster.private.start(
        log := watchdog.folder / "sizes", *cluster.as_admin, "kubectl", "-n", space.name, *watch
    )
    eventually(lambda: log.read_text().count("\n") > DEPLOYMENTS, PATIENCE)
    watchdog.spend()
    eventually(
        lambda: len({line.split()[0] for line in log.read_text().splitlines() if line.endswith(" 0")}) == DEPLOYMENTS,
        PATIENCE,
    )
    at_zero = time.time()
    end(watcher, 15)
    watchdog.until_target("stopped")
    verdict = journal_time(watchdog, "opened")
    return {f"{DEPLOYMENTS} Deployments are at zero": at_zero - verdict, "their pods are gone": time.time() - verdict}


def measure(name, scratch):
    (folder := scratch / name).mkdir()
    if name == "kubernetes":
        server, trial, trials = Cluster(CACHE, folder), deployments, 3
    else:
        server, trial, trials = Engine(name, CACHE, folder), container, 10
    results = []
    with closing(server):
        for _ in range(trials):
            with closing(Watchdog(server.private, Path(tempfile.mkdtemp(dir=scratch)))) as watchdog:
                results.append(trial(server, watchdog))
    for what in results[0]:
        times = [result[what] * 1000 for result in results]
        median, worst = statistics.median(times), max(times)
        print(f"{name}, from the verdict until {what}: median {median:,.0f} ms, worst {worst:,.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or ("docker", "podman", "kubernetes"):
            measure(name, Path(scratch))
