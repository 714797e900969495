"""Runs the command so that neither it nor whoever started `exec` can tell that there is a process in between.

It stays in this process group, so it keeps the terminal, and a pipeline or a script around it works as before.
"""

import ctypes
import os
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import psutil

from spend_watchdog.exec.terminal import in_foreground
from spend_watchdog.host import children

_PASSED_ON = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "TSTP")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36

_prctl: Callable[..., int] = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0


class Child:
    def __init__(self) -> None:
        self.status: int | None = None  # Negative if a signal ended it.
        self.follows_stops = True  # When the command is suspended, so is this process, and the shell sees it.
        self.interrupted = False  # A signal came when there was no command left to take it.
        self._orphans_ended = False
        self._group = _GroupSignals()

    def start(self, argv: Sequence[str], env: Mapping[str, str], post: Callable[[Callable[[], None]], None]) -> None:
        """Raises OSError if it cannot be started. Signals are dealt with in calls given to `post`."""
        self._group.watch()
        for number in (signal.Signals[f"SIG{name}"] for name in _PASSED_ON):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup: the command inherits that.
                signal.signal(number, lambda number, _: post(partial(self._pass_on, number)))
        signal.signal(signal.SIGCHLD, lambda *_: post(self._check_status))
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        die_with_us = partial(_prctl, _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        self._process = subprocess.Popen(argv, env=env, close_fds=False, preexec_fn=die_with_us)
        for number in (signal.SIGTTIN, signal.SIGTTOU):
            signal.signal(number, signal.SIG_IGN)

    def reap_orphans(self) -> None:
        """By pid, since waiting for any child would take the status of the watchdog's own helpers."""
        if self._orphans_ended:
            self._orphans_ended = False
            for pid in {child.pid for child in psutil.Process().children()} - children.helpers - {self._process.pid}:
                with suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)

    def _pass_on(self, number: int) -> None:
        if self.status is not None:
            self.interrupted = True
        elif not self._group.got_one():
            with suppress(PermissionError):
                os.kill(self._process.pid, number)  # It is not reaped yet, so the pid is still its own.

    def _check_status(self) -> None:
        self._orphans_ended = True
        if self.status is not None:
            return
        pid, status = os.waitpid(self._process.pid, os.WNOHANG | os.WUNTRACED)
        if pid and not os.WIFSTOPPED(status):
            self.status = self._process.returncode = os.waitstatus_to_exitcode(status)
        # A SIGSTOP away from a terminal is someone's pause of that one process, and they will not continue this one.
        elif pid and self.follows_stops and (os.WSTOPSIG(status) != signal.SIGSTOP or in_foreground()):
            _raise_unhandled(signal.SIGTSTP if os.WSTOPSIG(status) == signal.SIGSTOP else os.WSTOPSIG(status))
            with suppress(PermissionError):
                os.kill(pid, signal.SIGCONT)


def exit_as(status: int) -> NoReturn:
    """End as the command did. A shell leaves its loop on Ctrl-C only if the program died of the signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _raise_unhandled(-status)
    sys.exit(status if status >= 0 else 128 - status)


def _raise_unhandled(number: int) -> None:
    """Let a signal do to this process what it does by default. After a stop, this returns."""
    handler = None if number == signal.SIGKILL else signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.signal(number, handler)


class _GroupSignals:
    """Tells whether a signal went to the whole process group, as Ctrl-C does, or to this process alone.

    The first kind has reached the command already, and a second Ctrl-C would cut its clean-up short. Nothing
    in a signal says which kind it is, so this is an idle shell in the same group that any of them ends.
    """

    def got_one(self) -> bool:
        assert self._shell.stdin and self._shell.stdout
        with suppress(BrokenPipeError):
            self._shell.stdin.write(b"\n")
            if not select.select([self._shell.stdout], [], [], 1)[0] or self._shell.stdout.read(1):
                return False
        self._shell.communicate()
        children.helpers.discard(self._shell.pid)
        self.watch()
        return True

    def watch(self) -> None:
        script = f"trap exit {' '.join(_PASSED_ON)}; trap '' TTIN TTOU; while read _; do echo; done"
        pipe = subprocess.PIPE
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", script], bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env={}
        )
        children.helpers.add(self._shell.pid)
