"""A scratch machine on which the product runs through its command line, with its clock held at a given time."""

import ctypes
import glob
import json
import os
import re
import secrets
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from hashlib import blake2b
from pathlib import Path
from subprocess import DEVNULL
from urllib.request import ProxyHandler, build_opener

import psutil

from tests.release.providers import Providers, seconds

PINNED = Path(__file__).parent / "pinned"
CLOCK = Path(__file__).parent / "clock"
FAKETIME = next(iter(glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")), None)

WRITTEN = "2026-03-10T11:29:00Z"  # The modification time of every file.
CRASHED = "2026-03-10T11:32:00Z"
RESTARTED = "2026-03-10T12:45:00Z"

SOURCES = 11  # In config.yaml.
LOGS = "**/*.jsonl*"
DUMP = "state/watchdog.sql"
LIBC = ctypes.CDLL(None)
PR_SET_PDEATHSIG = 1
HTTP = build_opener(ProxyHandler({}))


def die_with_the_test():
    """Run in a new child. A paused process never ends by itself, so a test run that is killed would leave it."""
    LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Machine:
    """`checkout` is the code to run. The default is the installed package."""

    def __init__(self, root, known, checkout=None):
        self.root = root
        self.providers = Providers(known)
        self.gateway, self.metrics_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.daemon = None
        self._python_path = [CLOCK, checkout / "watchdog"] if checkout else [CLOCK]
        self._agent_name = f"agent-{secrets.token_hex(6)}"  # The process target selects this name alone.
        line = [self._agent_name, "600"]
        self.agent = psutil.Popen(
            line,
            executable="sleep",
            start_new_session=True,
            preexec_fn=die_with_the_test,
            stdout=DEVNULL,
            stderr=DEVNULL,
        )
        self.set_clock(CRASHED)

    @classmethod
    def restored(cls, root, checkout=None):
        """The machine as the release left it."""
        machine = cls(root, json.loads((PINNED / "providers.json").read_text()), checkout)
        machine.agent.suspend()
        saved = {path.relative_to(PINNED / "root"): path for path in (PINNED / "root").rglob("*") if path.is_file()}
        for name, path in saved.items():
            machine.write(name, path.read_text())
        for name, path in saved.items():  # Now that the logs have inodes.
            machine.write(name, machine.fill(path.read_text()))
        with closing(sqlite3.connect(root / "state/watchdog.db")) as db:
            db.executescript((root / DUMP).read_text())
            db.execute("PRAGMA journal_mode = WAL")
        (root / DUMP).unlink()
        return machine

    def close(self):
        for process in filter(None, (self.daemon, self.agent)):
            process.kill()
            process.wait()
        self.providers.close()

    def particulars(self):
        """What differs from one run to the next, by the placeholder that stands for it in the saved files."""
        pid, boot = self.agent.pid, Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        start = int(Path(f"/proc/{pid}/stat").read_text().split()[21]) / os.sysconf("SC_CLK_TCK")
        found = {
            "root": str(self.root),
            "providers": self.providers.address,
            "gateway": self.gateway,
            "metrics": self.metrics_address,
            "agent name": self._agent_name,
            "agent [pid]": f"[{pid}]",
            "agent boot pid start": f"{boot} {pid} {start}",
            "agent as JSON fields": f'"pid":{pid},"start":{start},"boot":"{boot}"',
        }
        for log in self.root.glob(LOGS):
            found[f"inode of {log.name}"] = f"{log.stat().st_dev}:{log.stat().st_ino}"
            found[f"hash of the path of {log.name}"] = blake2b(bytes(log), digest_size=12).hexdigest()
        return found

    def fill(self, text):
        particulars = self.particulars()
        return re.sub(r"<<(.+?)>>", lambda match: particulars[match[1]], text)

    def blank(self, text):
        for name, value in self.particulars().items():
            text = re.sub(rf"{re.escape(value)}(?!\d)", f"<<{name}>>", text)
        return text

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o700 if text.startswith("#!") else 0o600)
        os.utime(path, (seconds(WRITTEN), seconds(WRITTEN)))

    def set_clock(self, when):
        """For what starts from now on."""
        self.providers.now, self._clock = seconds(when), when.replace("T", " ").removesuffix("Z")

    def environment(self):
        secret_names = ("OPENAI_ADMIN_KEY", "ANTHROPIC_ADMIN_KEY", "OPENROUTER_API_KEY", "LITELLM_MASTER_KEY")
        return {
            "PATH": f"{self.root}/bin:/usr/bin:/bin",  # Its systemctl is a stand-in.
            "HOME": str(self.root / "home"),
            "PYTHONPATH": os.pathsep.join(map(str, self._python_path)),
            "TZ": "UTC",
            "LD_PRELOAD": FAKETIME,
            "FAKETIME": self._clock,
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # That "fix" ends each timed wait at once, so threads spin on the GIL.
            "NO_FAKE_STAT": "1",
            "AWS_ENDPOINT_URL": f"http://{self.providers.address}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "dummy-access-key",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
            **{name: f"sk-dummy-{name}" for name in secret_names},
        }

    def command(self, *words, config="config.yaml"):
        return [sys.executable, "-m", "spend_watchdog", *words, "-c", str(self.root / config)]

    def cli(self, *words, config="config.yaml"):
        line = self.command(*words, config=config)
        return subprocess.run(line, env=self.environment(), cwd=self.root, capture_output=True, text=True, timeout=100)

    def json(self, *words, config="config.yaml"):
        done = self.cli(*words, "--json", config=config)
        assert done.stdout, done.stderr
        return json.loads(self.blank(done.stdout))

    def figures(self):
        return {"status": self.json("status"), "report": self.json("report", "--since", "60d")}

    def metrics(self):
        with suppress(OSError), HTTP.open(f"http://{self.metrics_address}/metrics", timeout=10) as reply:
            samples = re.findall(r"^spend_watchdog_(.*) (\S+)$", reply.read().decode(), re.M)
            return {name: float(value) for name, value in samples if name != "last_pass_age_seconds"}
        return {}

    def start(self, when):
        """Start the daemon, and wait until it has read every source."""
        self.set_clock(when)
        with open(self.root / "daemon.log", "ab") as log:
            self.daemon = subprocess.Popen(
                self.command("run"), env=self.environment(), cwd=self.root, stderr=log, preexec_fn=die_with_the_test
            )
        self.until(lambda: self.samples("source_last_read_timestamp_seconds") == [seconds(when)] * SOURCES)

    def stop(self, number=signal.SIGTERM):
        self.daemon.send_signal(number)
        self.daemon.wait()

    def samples(self, metric):
        return [value for name, value in self.metrics().items() if name.partition("{")[0] == metric]

    def until(self, check, patience=60):
        """The patience is for busy machines, and measures nothing."""
        give_up = time.monotonic() + patience
        while not check():
            assert self.daemon.poll() is None and time.monotonic() < give_up, (self.root / "daemon.log").read_text()
            time.sleep(0.1)

    def switches(self):
        """All that a stop changes, here and at the providers."""
        return self.providers.switches() | {
            "agent paused": self.agent.status() == psutil.STATUS_STOPPED,
            "unit running": (self.root / "unit-is-running").exists(),
            "unit blocked": (self.root / "state/held-pinned-agent.service").exists(),  # Installed drop-ins name it.
            "commands": (self.root / "commands.txt").read_text().split(),
        }
