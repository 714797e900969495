"""Pausing a process that has a terminal, so that it still has it afterwards.

A shell that sees its job stop takes the terminal back, and runs whatever is typed next. tmux continues a stopped pane
at once. Neither is told when a process is frozen in a cgroup, or held with ptrace.
"""

import os
import signal
import subprocess
import sys
import termios
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock

import psutil

from spend_watchdog.core.errors import Failure
from spend_watchdog.host import cgroups, children, processes
from spend_watchdog.host.names import fingerprint, label
from spend_watchdog.host.processes import ProcessInfo

_FREEZER = "spend-watchdog-pause-"
_TRACER_DEADLINE = 5
_pausing = Lock()


def is_watched(proc: ProcessInfo) -> bool:
    """Whether its parent would act on its SIGSTOP: it is a shell's foreground job, or the first in its terminal."""
    if not processes.HAS_PROC:
        with suppress(psutil.Error):
            return proc.pid == proc.group and psutil.Process(proc.pid).terminal() is not None
        return False
    if not proc.terminal:
        return False
    parent = processes.look_up(proc.parent)
    return proc.pid == proc.session or (proc.in_foreground and (parent is None or parent.group != proc.group))


def pause_unnoticed(proc: ProcessInfo) -> bool:
    """False if neither way is open."""
    with _pausing:  # Two sweeps may want the same process, and only one can trace it.
        now = processes.look_up(proc.pid)
        return now is None or now.key != proc.key or is_paused(now) or _freeze(proc) or _trace(proc)


def can_pause_unnoticed(proc: ProcessInfo) -> bool:
    """Asks for the same rights, and changes nothing."""
    group = freezer_for(proc)
    if group and all(os.access(path, os.W_OK) for path in (group.parent, group.parent / "cgroup.procs")):
        return True
    with suppress(OSError), open(f"/proc/{proc.pid}/mem", "rb"):  # The kernel allows this to those who may trace it.
        return True
    return False


def cost_of_pause(proc: ProcessInfo, unnoticed: bool) -> str | None:
    """A warning for the owner of a process that `is_watched`, or None if the pause is safe."""
    if not unnoticed:
        return (
            f"a pause takes the terminal from {label(proc)}, since the watchdog may neither freeze nor trace it. "
            "Its shell runs whatever is typed there. After the resume, type fg"
        )
    try:
        with _terminal_of(proc):
            return None
    except PermissionError:
        return f"what is typed at {label(proc)} during a pause reaches it: the watchdog may not open its terminal"


def freezer_for(proc: ProcessInfo) -> Path | None:
    """The cgroup in which it is, or would be, frozen. That is below its own, so it stays in its unit and its limits."""
    if not proc.terminal or (own := cgroups.of(proc.pid)) is None:
        return None
    name = f"{_FREEZER}{proc.pid}-{fingerprint(proc)}"
    return own if own.name == name else own / name


def is_paused(proc: ProcessInfo) -> bool:
    """In any way. A frozen process shows as sleeping."""
    return proc.paused or _frozen_in(proc) is not None


def thaw(proc: ProcessInfo) -> None:
    """Until then a frozen process acts on no signal but a fatal one."""
    if group := _frozen_in(proc):
        cgroups.thaw(group)


def discard_input(proc: ProcessInfo) -> None:
    """What was typed at a paused agent would be its next prompt or, if it is killed, its shell's next command."""
    if not (proc.in_foreground and is_paused(proc)):
        return
    # If the watchdog is a background job of the same terminal, this signal would stop it for the flush.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        with suppress(OSError, termios.error), _terminal_of(proc) as descriptor:
            if descriptor is not None:
                termios.tcflush(descriptor, termios.TCIFLUSH)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


@contextmanager
def _terminal_of(proc: ProcessInfo) -> Iterator[int | None]:
    """A descriptor of its terminal, or None if none of its standard streams is that."""
    with ExitStack() as stack:
        descriptor = None
        for stream in range(3):
            try:
                # Opening a device can set it to work, and the process chooses what is here. O_PATH only points at it.
                stack.callback(os.close, handle := os.open(f"/proc/{proc.pid}/fd/{stream}", os.O_PATH))
                if os.fstat(handle).st_rdev == proc.terminal:
                    descriptor = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NOCTTY | os.O_NONBLOCK)
                    stack.callback(os.close, descriptor)
                    break
            except PermissionError:
                raise
            except OSError:
                continue  # It is closed, or has hung up.
        yield descriptor


def _frozen_in(proc: ProcessInfo) -> Path | None:
    """It may have lost its terminal since. A child that was being forked at the time is in its parent's group."""
    own = cgroups.of(proc.pid, _FREEZER)
    return own if own and cgroups.is_frozen(own) else None


def _freeze(proc: ProcessInfo) -> bool:
    group = freezer_for(proc)
    return group is not None and cgroups.freeze(group, proc.pid)


def _trace(proc: ProcessInfo) -> bool:
    try:
        folder = os.open(f"/proc/{proc.pid}", os.O_RDONLY)
    except OSError:
        return False
    line = [sys.executable, "-I", "-S", str(Path(__file__).with_name("tracer.py")), str(folder)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    try:
        if not processes.is_alive(proc):
            return False
        with children.running("the tracer", line, pass_fds=[folder], cwd="/", **streams) as child:
            return bool(child.communicate(timeout=_TRACER_DEADLINE)[0] == b"held")
    except Failure:
        return False
    finally:
        os.close(folder)
