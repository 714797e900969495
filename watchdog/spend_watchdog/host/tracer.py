"""A program that keeps one process stopped with ptrace, which its parent is not told of as it is of SIGSTOP.

It stops every thread and then sends SIGSTOP, which stays pending. So if this program is killed, the process stops in
the usual way and does not run on. SIGCONT, from anyone, discards that signal, and this program then lets go.

Its argument is an open descriptor of /proc/PID, which cannot come to mean another process. It is run as a bare script,
to start quickly, so it imports only from the standard library.
"""

import ctypes
import os
import signal
import sys
import time

_SEIZE, _INTERRUPT = 0x4206, 0x4207
_WAIT_FOR_THREADS = 1
_LOOK_EVERY = 0.1


def _status(folder: str) -> dict[str, str]:
    with open(f"{folder}/status", errors="replace") as file:
        return {key: value.strip() for key, _, value in (line.partition(":") for line in file)}


def _stop_threads(folder: str) -> None:
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    seized: set[str] = set()
    # A thread that waits for a disk is slow to stop, but it does so before it runs any more of its own code.
    end = time.monotonic() + _WAIT_FOR_THREADS
    while time.monotonic() < end:
        try:
            # In this order, since a thread can start another until it has stopped.
            settled = all(_status(f"{folder}/task/{thread}")["State"][0] in "tZ" for thread in seized)
        except (FileNotFoundError, ProcessLookupError):
            settled = False
        threads = set(os.listdir(f"{folder}/task"))
        if settled and threads <= seized:
            return
        for thread in threads - seized:
            if ptrace(_SEIZE, int(thread), 0, 0) == 0:
                ptrace(_INTERRUPT, int(thread), 0, 0)
            elif (
                os.path.exists(f"{folder}/task/{thread}") and _status(f"{folder}/task/{thread}")["State"][0] not in "ZX"
            ):
                raise PermissionError("ptrace was refused")
        seized = threads
        time.sleep(0.001)


def _is_to_stay_stopped(folder: str) -> bool:
    status = _status(folder)
    return status["State"][0] != "Z" and bool(int(status["ShdPnd"], 16) & 1 << (signal.SIGSTOP - 1))


def _hold(descriptor: int) -> None:
    folder = f"/proc/self/fd/{descriptor}"
    _stop_threads(folder)
    signal.pidfd_send_signal(descriptor, signal.SIGSTOP)
    os.write(1, b"held")
    os.close(1)
    while _is_to_stay_stopped(folder):
        time.sleep(_LOOK_EVERY)


if __name__ == "__main__" and os.fork() == 0:  # The child outlives the watchdog, which has only the parent to reap.
    _hold(int(sys.argv[1]))
