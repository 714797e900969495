"""Runs a function as the first process of private PID, network and mount namespaces.

There it sees no other process or socket, reaches only its own loopback, and resolves only the names that it is given.
All that it starts ends with it.
"""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import tempfile
from functools import cache, partial, wraps
from pathlib import Path

import pytest

from tests.real.sandbox import why_unavailable

_NAMESPACES = 0x20000 | 0x20000000 | 0x40000000  # CLONE_NEWNS, CLONE_NEWPID and CLONE_NEWNET.
_PR_SET_PDEATHSIG = 1
_SET_UP = 'mount --make-rprivate /; mount -t proc proc /proc; mount --bind "$0" /etc/hosts; ip link set lo up'
_FORK = multiprocessing.get_context("fork")

_hosts = None  # Inside, the file that stands in for /etc/hosts.
_why_unavailable = cache(why_unavailable)


def private(test):
    """Decorates a test. Its fixtures are made outside, so they must start no thread or server."""

    @wraps(test)
    def run(**fixtures):
        if reason := _why_unavailable():
            pytest.skip(reason)
        in_private(partial(test, **fixtures))

    return run


def in_private(work):
    """Gives what `work` returns. If it raises, the traceback goes to the standard error."""
    results = _FORK.SimpleQueue()

    def first_process(hosts):
        global _hosts
        assert os.getpid() == 1
        _hosts = hosts
        set_names({})
        subprocess.run(["sh", "-ec", _SET_UP, hosts], check=True)
        results.put(work())

    def unshare(hosts):
        assert ctypes.CDLL(None).unshare(_NAMESPACES) == 0
        _fork(first_process, hosts)

    with tempfile.TemporaryDirectory() as folder:
        _fork(unshare, Path(folder, "hosts"))
    assert not results.empty(), "it failed inside its namespaces: see the standard error"
    return results.get()


def set_names(addresses):
    """From now on these addresses have these names, and no other name resolves."""
    _hosts.write_text(
        "".join(f"{address} {name}\n" for address, name in {"127.0.0.1": "localhost", **addresses}.items())
    )


def _fork(work, *arguments):
    def run():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        work(*arguments)

    child = _FORK.Process(target=run)
    child.start()
    try:
        child.join()
    finally:
        child.kill()
