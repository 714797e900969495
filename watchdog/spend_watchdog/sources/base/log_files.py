"""Finds logs, and notices changes without looking at every file every second."""

import glob
import heapq
import os
import stat
import sys
import time
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

ROUND = 60  # Seconds between looks at every file, whatever inotify says.
WAL = "-wal"  # After a SQLite database's name, that of the file in which its latest changes are.
_RECENT = 50  # So many of the files last written, and of the folders, are looked at in every poll.
_CLOCK_GRAIN = 2
_OVERFLOW = -1  # The watch that inotify names when it has lost events.


class Stamp(NamedTuple):
    inode: str
    size: int
    written: float
    touched: float  # Also moves when its permissions change.

    @classmethod
    def of(cls, info: os.stat_result) -> "Stamp":
        return cls(f"{info.st_dev}:{info.st_ino}", info.st_size, info.st_mtime, info.st_ctime)

    def with_wal(self, path: str) -> "Stamp":
        """A database changes long before its own file does."""
        try:
            wal = os.stat(os.path.realpath(path) + WAL)
        except OSError:
            return self
        return self._replace(size=self.size + wal.st_size, written=max(self.written, wal.st_mtime))

    @property
    def is_fresh(self) -> bool:
        """Whether it can change again and keep its time, within the grain of the file system's clock."""
        return abs(time.time() - self.written) < _CLOCK_GRAIN


class LogTree:
    """The logs under some folders. inotify misses network mounts and has limits, so they are looked at as well."""

    def __init__(self, roots: list[str], endings: tuple[str, ...], depth: int | None, are_stores: bool) -> None:
        self.logs: dict[str, Stamp] = {}
        self.unreadable: dict[str, OSError] = {}
        self._roots, self._endings, self._depth, self._are_stores = roots, endings, depth, are_stores
        self._folders: dict[str, Stamp] = {}
        self._by_inode: dict[str, str] = {}
        self._recent: set[str] = set()
        self._last_round = 0.0
        self._inotify: Any = None
        self._watched: dict[int, str] = {}

    def refresh(self, now: float) -> set[str]:
        """The logs that have appeared, changed or gone."""
        events = self._inotify.read(timeout=0) if self._inotify else []
        told = {os.path.join(self._watched[e.wd], e.name).rstrip(os.sep) for e in events if e.wd in self._watched}
        due = {*self._roots, *self._recent, *self.unreadable, *(path.removesuffix(WAL) for path in told)}
        if abs(now - self._last_round) >= ROUND or any(event.wd == _OVERFLOW for event in events):
            due, self._last_round = {*due, *self._folders, *self.logs}, now
        changed: set[str] = set()
        waiting, folders = list(due), len(self._folders)
        while waiting:
            waiting += self._look(waiting.pop(), changed)
        if changed or len(self._folders) != folders:
            self._recent = {*_latest(self.logs), *_latest(self._folders)}
        return changed

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _watch(self, folder: str) -> None:
        if sys.platform == "linux":
            from inotify_simple import INotify, flags  # Only now: a `usage-log` needs none, and it brings in ctypes.

            with suppress(OSError):
                self._inotify = self._inotify or INotify()
                mask = flags.MODIFY | flags.ATTRIB | flags.MOVED_FROM | flags.MOVED_TO | flags.CREATE | flags.DELETE
                self._watched[self._inotify.add_watch(folder, mask)] = folder

    def _look(self, path: str, changed: set[str]) -> list[str]:
        """Bring one path up to date, and give any new ones inside it."""
        self.unreadable.pop(path, None)
        try:
            info = os.stat(path)
            stamp = Stamp.of(info)
            if stat.S_ISDIR(info.st_mode):
                return self._list(path, stamp) if self._is_in_reach(path) else []
            if stat.S_ISREG(info.st_mode) and path.endswith(self._endings):
                stamp = stamp.with_wal(path) if self._are_stores else stamp
                if self.logs.get(path) != stamp:
                    self.logs[path] = stamp
                    changed.add(path)
                return []
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self.unreadable[path] = error
        self._folders.pop(path, None)
        if self.logs.pop(path, None):
            changed.add(path)
        return []

    def _is_in_reach(self, folder: str) -> bool:
        if self._depth is None:
            return True
        return any(folder.startswith(root) and folder.count(os.sep, len(root)) <= self._depth for root in self._roots)

    def _list(self, path: str, stamp: Stamp) -> list[str]:
        if self._folders.get(path) == stamp:
            return []
        twin = self._by_inode.get(stamp.inode, path)
        if twin != path and os.path.exists(twin) and os.path.samefile(twin, path):
            return []  # A link to a folder that is known already, perhaps one above it.
        self._watch(path)  # Before listing, so that nothing can fall between the two.
        with os.scandir(path) as entries:
            inside = [entry.path for entry in entries if entry.name.endswith(self._endings) or entry.is_dir()]
        self._folders[path] = stamp._replace(size=-1) if stamp.is_fresh else stamp  # If fresh, it is listed once more.
        self._by_inode[stamp.inode] = path
        return [path for path in inside if path not in self.logs and path not in self._folders]


def _latest(stamps: dict[str, Stamp]) -> list[str]:
    return heapq.nlargest(_RECENT, stamps, key=lambda path: stamps[path].written)


def expand(pattern: str) -> list[str]:
    """As `glob` does, but `**` enters each folder once. The standard library's follows a loop of links for hours."""
    parts = PurePath(pattern).parts
    if "**" not in parts:
        return glob.glob(pattern)
    at, paths, seen = parts.index("**"), [], set()
    for root in glob.glob(os.path.join(*parts[:at], "")):
        for folder, inside, _ in os.walk(root, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:
                inside.clear()
                continue
            seen.add(real)
            inside[:] = sorted(name for name in inside if not name.startswith("."))
            paths += expand(os.path.join(glob.escape(folder), *(parts[at + 1 :] or ["*"])))
    return paths
