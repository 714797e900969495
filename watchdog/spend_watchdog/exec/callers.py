"""Tells whether a connection to the proxy comes from one of the command's processes."""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

import psutil


class Caller(Enum):
    INSIDE = auto()
    OUTSIDE = auto()
    UNKNOWN = auto()  # There is no /proc, or a process of the command hides its open files, as under sudo.


def caller_of(connection: socket.socket) -> Caller:
    """Looks for the other end of a loopback connection among the open files of this process's descendants."""
    if (other_end := _other_end(connection)) is None:
        return Caller.UNKNOWN
    hidden = False
    for _ in range(2):  # A scan can miss a process whose parent ends during it.
        for process in psutil.Process().children(recursive=True):
            try:
                if other_end in _open_files(process.pid):
                    return Caller.INSIDE
            except PermissionError:
                hidden = True
    gone = _other_end(connection) != other_end  # As when the caller has just been killed.
    return Caller.UNKNOWN if hidden or gone else Caller.OUTSIDE


def _other_end(connection: socket.socket) -> str | None:
    """As a link in /proc/PID/fd names it."""
    with suppress(OSError), Path("/proc/net/tcp").open() as table:
        ends = tuple(_as_listed(*end) for end in (connection.getpeername(), connection.getsockname()))
        for row in map(str.split, table):
            if (row[1], row[2]) == ends and row[9] != "0":  # A closed socket has no inode.
                return f"socket:[{row[9]}]"
    return None


def _as_listed(address: str, port: int) -> str:
    return f"{socket.ntohl(int.from_bytes(socket.inet_aton(address))):08X}:{port:04X}"


def _open_files(pid: int) -> Iterator[str]:
    with suppress(FileNotFoundError, ProcessLookupError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                yield os.readlink(f"/proc/{pid}/fd/{number}")
