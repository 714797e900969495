"""Private PID, network and mount namespaces, with one ordinary user, an empty home folder and a clean environment.

What runs inside sees no other process and reaches only the sandbox's own loopback. So a target that names `claude`
cannot stop the developer's own, and an agent cannot reach a real provider. Closing it kills all that is in it.
"""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

USER_ID = 4242  # Not root, for whom `init` would write to /etc.
UNSHARE = ["unshare", "--pid", "--net", "--mount-proc", "--fork", "--kill-child"]
BECOME_USER = ["unshare", f"--map-user={USER_ID}", f"--map-group={USER_ID}"]
# Process 1. It reaps orphans, and ends with its input, so that the sandbox cannot outlive the tests.
FIRST_PROCESS = f"""
ip link set lo up
mount --bind hosts /etc/hosts
mount --bind passwd /etc/passwd
exec {" ".join(BECOME_USER)} bash -c 'echo ready; cat; exit'
"""
ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "SHELL": "/bin/bash",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
}


def why_unavailable() -> str | None:
    if sys.platform != "linux" or os.geteuid() != 0:
        return "needs root on Linux, to make namespaces"
    if missing := [tool for tool in ("unshare", "nsenter", "mount", "ip", "openssl") if not shutil.which(tool)]:
        return f"needs {' and '.join(missing)}"
    trial = subprocess.run([*UNSHARE, *BECOME_USER, "true"], capture_output=True, text=True)
    return f"cannot make namespaces here: {trial.stderr.strip()}" if trial.returncode else None


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder, self.home = folder, folder / "home"
        self.project = self.home / "project"
        self.project.mkdir(parents=True)
        (folder / "tmp").mkdir()
        (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        (folder / "passwd").write_text(f"dev:x:{USER_ID}:{USER_ID}::{self.home}:/bin/bash\n")
        self.env = ENVIRONMENT | {"PATH": os.defpath, "HOME": str(self.home), "TMPDIR": str(folder / "tmp")}
        self._started: list[subprocess.Popen[bytes]] = []
        self._unshare = subprocess.Popen(
            [*UNSHARE, "sh", "-ec", FIRST_PROCESS],
            cwd=folder,
            env={"PATH": os.environ["PATH"]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if self._unshare.stdout.readline() != b"ready\n":
            raise RuntimeError("the sandbox did not start")
        [self._first] = psutil.Process(self._unshare.pid).children()

    def close(self) -> None:
        self._unshare.communicate()  # Closes the input of process 1.
        for process in self._started:
            process.wait()

    def add_to_path(self, *folders: Path) -> None:
        self.env["PATH"] = os.pathsep.join([*map(str, folders), self.env["PATH"]])

    def write(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)

    def resolve_to_loopback(self, hosts: Iterable[str]) -> None:
        with (self.folder / "hosts").open("a") as file:
            file.writelines(f"127.0.0.1 {host}\n" for host in hosts)

    def move_this_thread_to_its_network(self) -> None:
        with open(f"/proc/{self._first.pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter the sandbox's network")

    def run(self, *command: str, check: bool = True) -> str:
        """Runs a command to its end, and gives its output."""
        process = self._spawn(command, subprocess.PIPE)
        output, errors = (stream.decode() for stream in process.communicate())
        print(errors, end="", file=sys.stderr)  # For pytest to show if the test fails.
        if check and process.returncode:
            raise RuntimeError(f"{' '.join(command)} ended with status {process.returncode}:\n{output}")
        return output

    def start(self, *command: str) -> subprocess.Popen[bytes]:
        return self._spawn(command, None)

    def _spawn(self, command: Iterable[str], output: int | None) -> subprocess.Popen[bytes]:
        enter = ["nsenter", f"--target={self._first.pid}", "--pid", "--net", "--mount", "--user"]
        # nsenter pauses itself when its child is paused, and no resume wakes it. So its child is a shell.
        shell = ["sh", "-c", 'cd "$0" && "$@"; exit $?', str(self.project)]
        process = subprocess.Popen(
            [*enter, "--preserve-credentials", *shell, *command],
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        self._started.append(process)
        return process

    def process_states(self, name: str) -> list[str]:
        """The state of each process of this name in the sandbox, as psutil words it."""
        inside = os.readlink(f"/proc/{self._first.pid}/ns/pid")
        states = []
        for process in psutil.process_iter():
            try:
                if os.readlink(f"/proc/{process.pid}/ns/pid") == inside and process.name() == name:
                    states.append(process.status())
            except (OSError, psutil.Error):  # It has ended, or is not ours to look at.
                continue
        return states
