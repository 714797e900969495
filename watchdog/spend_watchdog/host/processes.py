"""This host's processes: a fresh table of them, and signals that cannot hit a reused pid."""

import os
import re
import resource
import signal
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

HAS_PROC = os.path.exists("/proc/self/stat")
HAS_PIDFD = hasattr(os, "pidfd_open")

_KERNEL_THREAD = 0x00200000
_PAGE = 4096
_STATES: dict[str, str] = {psutil.STATUS_STOPPED: "T", psutil.STATUS_ZOMBIE: "Z", psutil.STATUS_DISK_SLEEP: "D"}


class ProcessInfo(NamedTuple):
    pid: int
    start: float  # Seconds since boot on Linux, else since the epoch. With the pid, this is its identity.
    parent: int
    group: int
    session: int
    state: str
    comm: str
    kernel: bool = False
    terminal: int = 0  # The device number of its controlling terminal. Known only from /proc.
    in_foreground: bool = False  # Its process group is the one that gets that terminal's input.

    @property
    def key(self) -> tuple[int, float]:
        return self.pid, self.start

    @property
    def paused(self) -> bool:
        return self.state in "Tt"

    def argv(self) -> list[str]:
        with suppress(psutil.Error, OSError):
            # Read directly, since every scan asks this of every process. psutil parses titles that programs set.
            if HAS_PROC and (line := _read(self.pid, "cmdline")).endswith(b"\0") and line.count(0) > 1:
                return os.fsdecode(line[:-1]).split("\0")
            return psutil.Process(self.pid).cmdline()
        return []

    def uid(self) -> int | None:
        with suppress(psutil.Error, OSError):
            return psutil.Process(self.pid).uids().real
        return None

    def exe(self) -> str | None:
        """The real program, or None. psutil would guess it from the command line, which the agent writes."""
        with suppress(psutil.Error, OSError):
            path = os.readlink(f"/proc/{self.pid}/exe") if HAS_PROC else psutil.Process(self.pid).exe()
            return path.removesuffix(" (deleted)")
        return None

    def started_at(self) -> float:
        if not psutil.LINUX:
            return self.start
        return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - self.start)


Table = dict[int, ProcessInfo]


def scan() -> Table:
    """Every living process. Never cached: `psutil.process_iter` keeps stale entries for reused pids."""
    return {pid: proc for pid in psutil.pids() if (proc := look_up(pid))}


def look_up(pid: int) -> ProcessInfo | None:
    """None if it is gone, or dead and only waiting to be reaped."""
    try:
        return _from_proc(pid) if HAS_PROC else _from_psutil(pid)
    except (FileNotFoundError, ProcessLookupError, PermissionError, psutil.Error):
        return None


@cache
def boot_id() -> str:
    """Pids and start times begin again at each boot."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def writing_to_a_database() -> set[int]:
    """The pids that hold a write lock on a part of a file, as SQLite does during a transaction. Only Linux tells."""
    with suppress(OSError):
        locks = Path("/proc/locks").read_text()
        return {int(pid) for pid in re.findall(r"^\d+: POSIX +\w+ +WRITE (\d+) \S+ \d+ \d+$", locks, re.M)}
    return set()


def allow_many_handles() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_alive(proc: ProcessInfo) -> bool:
    """False too if its pid now belongs to another process."""
    now = look_up(proc.pid)
    return now is not None and now.key == proc.key


def send(proc: ProcessInfo, number: int) -> bool:
    """Signal this process, and no later one with its pid. False if that is not permitted."""
    pidfd = None
    with suppress(OSError):
        pidfd = os.pidfd_open(proc.pid) if HAS_PIDFD else None
    try:
        # Checked after the open: a pidfd stays with its process, so the pid cannot change hands before the signal.
        if is_alive(proc):
            if pidfd is None:
                os.kill(proc.pid, number)
            else:
                signal.pidfd_send_signal(pidfd, number)
    except (ProcessLookupError, PermissionError) as error:
        return isinstance(error, ProcessLookupError)  # One that is gone needs no signal.
    finally:
        if pidfd is not None:
            os.close(pidfd)
    return True


def _read(pid: int, name: str) -> bytes:
    """Half the cost of `open`. /proc gives all that it has to one read, if that asks for enough."""
    descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        text = more = os.read(descriptor, _PAGE)
        while len(more) == _PAGE:
            text += (more := os.read(descriptor, _PAGE))
        return text
    finally:
        os.close(descriptor)


def _from_proc(pid: int) -> ProcessInfo | None:
    before, _, after = _read(pid, "stat").rpartition(b") ")
    fields = after.split(maxsplit=20)
    # A process whose main thread has ended reads as a zombie while its other threads run on.
    if len(fields) < 20 or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    state = fields[0].decode()
    return ProcessInfo(
        pid=pid,
        start=int(fields[19]) / os.sysconf("SC_CLK_TCK"),
        parent=int(fields[1]),
        group=int(fields[2]),
        session=int(fields[3]),
        state=_state_of_threads(pid) if state == "Z" else state,
        comm=os.fsdecode(before.partition(b"(")[2]),
        kernel=bool(int(fields[6]) & _KERNEL_THREAD),
        terminal=int(fields[4]),
        in_foreground=int(fields[5]) == int(fields[2]) != 0,
    )


def _state_of_threads(pid: int) -> str:
    states = {(task / "stat").read_bytes().rpartition(b") ")[2][:1] for task in Path(f"/proc/{pid}/task").iterdir()}
    return "T" if b"T" in states else "R"


def _from_psutil(pid: int) -> ProcessInfo | None:
    process = psutil.Process(pid)
    with process.oneshot():
        state = _STATES.get(process.status(), "R")
        # On macOS `create_time()` shifts whenever the clock is corrected, and a paused process would then be taken
        # for another and never resumed. The time by which psutil itself tells processes apart stays fixed.
        _, start = process._ident  # type: ignore[attr-defined]
        if state == "Z" or start is None:
            return None
        group, session = os.getpgid(pid), os.getsid(pid)
        return ProcessInfo(pid, start, process.ppid(), group, session, state, process.name(), pid == 0)
