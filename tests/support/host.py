"""The product as its user meets it: a config file, the command line, and real processes."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil

PROGRAM = [sys.executable, "-m", "spend_watchdog"]


def eventually(check, patience=30):
    """The first true result of `check`. The patience is for busy machines, and measures nothing."""
    give_up = time.monotonic() + patience
    while not (result := check()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Host:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "config.yaml"
        self.state_dir = folder / "state"
        self.usage_log = folder / "usage.jsonl"
        self.usage_log.touch()
        self.token = secrets.token_hex(6)
        self.agent = f"agent_{self.token}.py"  # Targets select this name, which only this test uses.
        self.daemon = None
        self._children = []

    def configure(self, text):
        self.config.write_text("state_dir: state\n" + textwrap.dedent(text))

    def cli(self, command, *words, **options):
        line = [*PROGRAM, command, "-c", str(self.config), *words]
        return subprocess.run(line, capture_output=True, text=True, timeout=100, **options)

    def json(self, command="status"):
        done = self.cli(command, "--json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def start(self, wrapper=(), **options):
        with open(self.folder / "daemon.log", "ab") as log:
            self.daemon = self.spawn([*wrapper, *PROGRAM, "run", "-c", str(self.config)], stderr=log, **options)
        self.until(lambda seen: True)

    def seen(self):
        """What `status` would read from the daemon, without the cost of starting a command."""
        with suppress(FileNotFoundError, ValueError):
            if int((self.state_dir / "daemon.pid").read_text()) == self.daemon.pid:
                return json.loads((self.state_dir / "status.json").read_text())
        return None

    def until(self, check, patience=30):
        def holds():
            assert self.daemon.poll() is None, self.log()
            return (seen := self.seen()) and check(seen) and seen

        return eventually(holds, patience)

    def crash(self):
        self.daemon.kill()
        self.daemon.wait()

    def log(self):
        return (self.folder / "daemon.log").read_text()

    def spend(self, usd, **fields):
        with self.usage_log.open("a") as file:
            file.write(json.dumps({"time": time.time(), "usd": usd, **fields}) + "\n")

    def launch(self, code="import time; time.sleep(300)", *args, name=None, **options):
        """Start a Python agent, and wait until it shows under its own name."""
        script = self.folder / (name or self.agent)
        script.write_text(textwrap.dedent(code))
        child = self.spawn([sys.executable, str(script), *args], **options)
        eventually(lambda: child.poll() is not None or child.pid in self.alive(script.name))
        return child

    def spawn(self, command, env=None, **options):
        """Every descendant inherits a marker, by which the test finds and ends its own processes."""
        child = subprocess.Popen(command, env={**os.environ, **(env or {}), "TEST_OWNER": self.token}, **options)
        self._children.append(child)
        return child

    def alive(self, word=None):
        """Pids of this test's living processes with `word` in their command line. Default: the agent's name."""
        word = self.agent if word is None else word
        found = []
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if word in " ".join(process.cmdline()) and process.environ().get("TEST_OWNER") == self.token:
                    found.append(pid)
        return found

    def close(self):
        for child in self._children:
            child.kill()
        while pids := self.alive(""):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for child in self._children:
            child.wait()
