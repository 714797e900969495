"""Asks Linux which entries of some folders have changed. It needs no thread: the kernel queues the news."""

import ctypes
import os
import struct
import sys
from contextlib import suppress

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED = 0x4000, 0x8000
_EVENT = struct.Struct("iIII")


class Inotify:
    """Silent on other systems, on network mounts and past the kernel's limits, so callers must also look."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._fd: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        self._folders: dict[int, str] = {}

    def watch(self, folder: str) -> None:
        mask = _MODIFY | _ATTRIB | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE
        if self._fd >= 0 and (watch := self._libc.inotify_add_watch(self._fd, os.fsencode(folder), mask)) >= 0:
            self._folders[watch] = folder

    def changes(self) -> set[str] | None:
        """The paths that changed since the last call, or None if there were too many to keep."""
        paths, overflowed = set(), False
        with suppress(BlockingIOError):
            while self._fd >= 0:
                events, at = os.read(self._fd, 65536), 0
                while at < len(events):
                    watch, mask, _, size = _EVENT.unpack_from(events, at)
                    at += _EVENT.size + size
                    overflowed |= bool(mask & _OVERFLOW)
                    if folder := self._folders.get(watch):
                        name = os.fsdecode(events[at - size : at].rstrip(b"\0"))
                        paths.add(os.path.join(folder, name) if name else folder)
                    if mask & _IGNORED:
                        self._folders.pop(watch, None)
        return None if overflowed else paths

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)
