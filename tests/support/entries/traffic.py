"""The daemon runs in a sandbox, since this source sees every connection of its network."""

import os
import signal
import sys
from contextlib import closing

import psutil
import pytest

from spend_watchdog.daemon import control
from tests.real.sandbox import Sandbox, why_unavailable
from tests.support.entries import SECRET, Entry
from tests.support.host import PROGRAM, eventually

# Three connections of 800 kB each, at $10 for a million tokens.
UPLOADS = f"""
import socket, threading

server, body = socket.create_server(("127.0.0.1", 8443)), b"{SECRET}".ljust(800_000)
for _ in range(3):
    with socket.create_connection(("127.0.0.1", 8443)) as near, server.accept()[0] as far:
        threading.Thread(target=near.sendall, args=[body]).start()
        far.recv(len(body), socket.MSG_WAITALL)
"""


class Sandboxed:
    """Drives `spend-watchdog run` in the sandbox."""

    def __init__(self, sandbox):
        self.sandbox, self.state_dir = sandbox, sandbox.project / "state"
        self.config = sandbox.project / "config.yaml"

    def start(self, rule, parts):
        self.config.write_text(f"state_dir: state\n{parts}\nrules: {{{rule}}}")
        self._run()

    def restart(self):
        (daemon,) = (each for each in psutil.Process(self.shell.pid).children(recursive=True) if not each.children())
        os.kill(daemon.pid, signal.SIGKILL)
        self.shell.wait()
        (self.state_dir / "status.json").unlink()
        self._run()

    def until(self, check):
        eventually(lambda: (latest := control.read_status(self.state_dir)) and check(latest[0].public()))

    def traces(self):
        return [file.read_text(errors="replace") for file in self.state_dir.glob("watchdog.db*")]

    def _run(self):
        self.shell = self.sandbox.start(*PROGRAM, "run", "-c", "config.yaml")


def entry(bench):
    if reason := why_unavailable():
        pytest.skip(reason)
    sandbox = bench.enter(closing(Sandbox(bench.tmp_path)))
    daemon = Sandboxed(sandbox)

    def fail():
        daemon.config.write_text(daemon.config.read_text().replace('"localhost:8443"', '"localhost:8443", new.test'))
        daemon.restart()
        return mend

    def mend():
        sandbox.resolve_to_loopback(["new.test"])
        daemon.restart()

    def spend():
        sandbox.run(sys.executable, "-c", UPLOADS)

    return Entry('hosts: ["localhost:8443"], price: 10', fail, spend, driver=daemon)
