"""Namespaces in which a server may be root: it sees no other process, and reaches only its own loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.host import PROGRAM, eventually

SCRIPTS = Path(__file__).parent
NAMESPACES = ["--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup"]
PATIENCE = 120  # For busy machines. It measures nothing.
# Moves this shell to each cgroup before the --, and then becomes the command after it.
JOIN_CGROUPS = 'while [ "$1" != -- ]; do echo $$ > "$1/cgroup.procs"; shift; done; shift; exec "$@"'
SLACK_URL = "http://127.0.0.1:8099/hook"
SLACK = """
from http.server import BaseHTTPRequestHandler, HTTPServer

class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        print(self.rfile.read(int(self.headers["Content-Length"])).decode(), flush=True)
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nok")

server = HTTPServer(("127.0.0.1", 8099), Webhook)
print("ready", flush=True)
server.serve_forever()
"""


class Private:
    def __init__(self, folder: Path, programs: Sequence[Path], controllers: Sequence[str] = ()) -> None:
        self.folder = folder
        path = os.pathsep.join([*map(str, programs), "/usr/sbin:/usr/bin:/sbin:/bin"])
        self.env = {"PATH": path, "HOME": str(folder), "LANG": "C.UTF-8", "TZ": "UTC"}
        self.env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
        self._cgroups = _make_cgroups(controllers)
        self._join = ["sh", "-ec", JOIN_CGROUPS, "sh", *map(str, self._cgroups), "--"]
        self._started: list[subprocess.Popen] = []
        unshare = ["unshare", *NAMESPACES, "--fork", "--mount-proc", "--kill-child"]
        self._unshare = subprocess.Popen(
            [*self._join, *unshare, "bash", SCRIPTS / "private.sh", *controllers],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (said := self._unshare.stdout.readline()) != "ready\n":
            self.close()
            pytest.skip(f"cannot set up private namespaces here: {said}")
        [self._first] = psutil.Process(self._unshare.pid).children()

    def close(self) -> None:
        self._unshare.communicate()  # Closes the input of process 1, with which all the others end.
        for process in self._started:
            process.wait()
        for cgroup in self._cgroups:
            eventually(lambda cgroup=cgroup: _removed(cgroup))

    def command(self, *words, cwd: Path | None = None) -> list[str]:
        enter = ["nsenter", f"--target={self._first.pid}", *NAMESPACES]
        return [*self._join, *enter, "env", f"--chdir={cwd or self.folder}", *map(str, words)]

    def attempt(self, *words, input: str = "", cwd: Path | None = None) -> subprocess.CompletedProcess:
        command = self.command(*words, cwd=cwd)
        return subprocess.run(command, env=self.env, input=input, capture_output=True, text=True, timeout=600)

    def run(self, *words, **options) -> str:
        done = self.attempt(*words, **options)
        assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}"
        return done.stdout.strip()

    def start(self, log: Path, *words) -> subprocess.Popen:
        with log.open("ab") as file:
            process = subprocess.Popen(
                self.command(*words), env=self.env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self._started.append(process)
        return process

    def serve(self, name: str, *arguments, ready: Sequence[str]) -> subprocess.Popen:
        """Starts the script of this name, and waits until the command `ready` succeeds."""
        log = self.folder / f"{name}.log"
        server = self.start(log, "bash", SCRIPTS / f"{name}.sh", *arguments)
        eventually(lambda: server.poll() is not None or self.attempt(*ready).returncode == 0, PATIENCE)
        assert server.poll() is None, log.read_text()
        return server

    def slack(self) -> Callable[[], str]:
        """Starts a webhook at `SLACK_URL`. Gives a way to read all that has been posted to it."""
        self.start(log := self.folder / "slack.log", sys.executable, "-c", SLACK)
        eventually(log.read_text, PATIENCE)
        return log.read_text


def end(process: subprocess.Popen, signal: int) -> None:
    """Signals a command from `Private.start`, and waits for it. nsenter stays outside, as its parent."""
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children():
                child.send_signal(signal)
    process.wait()


class Watchdog:
    """The real daemon in those namespaces, with one target, which a rule stops past $10 in a usage log."""

    def __init__(self, private: Private, folder: Path) -> None:
        self._private, self.folder, self._daemon = private, folder, None
        self.config, self.state_dir = folder / "config.yaml", folder / "state"
        (folder / "usage.jsonl").touch()

    def configure(self, target: dict, rule: str = "") -> None:
        text = f"""
            state_dir: state
            sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
            targets: {{it: {json.dumps(target)}}}
            rules: {{burst: {{sources: log, spend: 10, within: 1h, stop: it, {rule}}}}}
        """
        self.config.write_text(textwrap.dedent(text))

    def start(self) -> None:
        (self.state_dir / "status.json").unlink(missing_ok=True)
        self._daemon = self._private.start(self.folder / "daemon.log", *PROGRAM, "run", "-c", self.config)
        self._until(lambda: (self.state_dir / "status.json").exists())

    def close(self) -> None:
        if self._daemon:
            end(self._daemon, 9)

    def lose_state(self) -> None:
        self.close()
        shutil.rmtree(self.state_dir)

    def cli(self, command: str, *words: str) -> subprocess.CompletedProcess:
        return self._private.attempt(*PROGRAM, command, "-c", self.config, *words)

    def check(self) -> dict:
        return json.loads(self.cli("check", "--json").stdout)["targets"]["it"]

    def resume(self, *words: str) -> str:
        done = self.cli("resume", *(words or ["burst"]))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def spend(self, **labels: str) -> None:
        with (self.folder / "usage.jsonl").open("a") as log:
            log.write(json.dumps({"time": time.time(), "usd": 11, **labels}) + "\n")

    def until_target(self, state: str, count: int = 0) -> dict:
        """How the target stands in the one incident, once it is in this state and has stopped this many."""

        def stop():
            with suppress(FileNotFoundError):
                for incident in json.loads((self.state_dir / "held.json").read_text())["state"]["incidents"]:
                    if (its := incident["stops"]["it"])["state"] == state and its["count"] >= count:
                        return its
            return None

        return self._until(stop)

    def _until(self, check):
        def holds():
            assert self._daemon.poll() is None, self.log()
            return check()

        try:
            return eventually(holds, PATIENCE)
        except AssertionError:
            print(self.log(), file=sys.stderr)
            raise

    def log(self) -> str:
        return (self.folder / "daemon.log").read_text()


def _make_cgroups(controllers: Sequence[str]) -> list[Path]:
    """One in each hierarchy, below this process's own."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parents = [Path(f"/sys/fs/cgroup/{name}{own.get(name, '/missing')}") for name in controllers]
    if not all(os.access(parent, os.W_OK) for parent in parents):
        pytest.skip(f"needs to make version 1 cgroups for {', '.join(controllers)}")
    made = [parent / f"spend-watchdog-test-{secrets.token_hex(4)}" for parent in parents]
    for cgroup in made:
        cgroup.mkdir()
    return made


def _removed(cgroup: Path) -> bool:
    with suppress(OSError):  # Busy, until its last process is gone.
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)
    return not cgroup.exists()
