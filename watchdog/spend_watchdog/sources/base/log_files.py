"""Knows the logs under some folders, and notices changes without looking at every file every second."""

import heapq
import math
import os
import stat
import time
from functools import cached_property
from typing import NamedTuple

from spend_watchdog.sources.base.inotify import Inotify

ROUND = 60  # Seconds in which every file is looked at, whatever the kernel says.
_RECENT = 50  # So many of the files last written, and of the folders, are looked at in every poll.
_CLOCK_GRAIN = 2  # A folder that changed this recently can change again under the same time.


class Stamp(NamedTuple):
    inode: str
    size: int
    written: float
    touched: float  # Also moves when its permissions change.


class LogTree:
    """A picture of the disk, and no record of progress: it can be dropped at any time."""

    def __init__(self, roots: list[str], endings: tuple[str, ...]) -> None:
        self.endings = endings  # Of the names of logs.
        self.logs: dict[str, Stamp] = {}
        self.unreadable: dict[str, OSError] = {}
        self._roots = roots
        self._folders: dict[str, Stamp] = {}
        self._unsettled: set[str] = set()
        self._by_inode: dict[str, str] = {}
        self._recent: set[str] = set()
        self._round: list[str] = []
        self._refreshed = 0.0

    def refresh(self, now: float) -> set[str]:
        """The logs that have appeared, changed or gone."""
        told = self._kernel.changes()
        everything = len(self.logs) + len(self._folders)
        share = everything if told is None else math.ceil(everything * min(1, abs(now - self._refreshed) / ROUND))
        self._refreshed = now
        if share > len(self._round):
            self._round = [*{*self._folders, *self.logs}.difference(self._round), *self._round]
            self._recent = {*_latest(self.logs), *_latest(self._folders)}
        due = {*self._roots, *self._recent, *self._unsettled, *self.unreadable, *(told or ())}
        due.update(self._round.pop() for _ in range(min(share, len(self._round))))
        changed: set[str] = set()
        waiting = list(due)
        while waiting:
            waiting += self._look(waiting.pop(), changed)
        self._recent.update(changed if len(changed) <= _RECENT else _latest(self.logs))
        return changed

    def close(self) -> None:
        if "_kernel" in vars(self):
            self._kernel.close()

    @cached_property
    def _kernel(self) -> Inotify:
        return Inotify()

    def _look(self, path: str, changed: set[str]) -> list[str]:
        """Bring one path up to date, and give any new ones inside it."""
        self.unreadable.pop(path, None)
        try:
            info = os.stat(path)
            stamp = stamp_of(info)
            if stat.S_ISDIR(info.st_mode):
                return self._list(path, stamp)
            if stat.S_ISREG(info.st_mode) and path.endswith(self.endings):
                if self.logs.get(path) != stamp:
                    self.logs[path] = stamp
                    changed.add(path)
                return []
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self.unreadable[path] = error
        self._unsettled.discard(path)
        if folder := self._folders.pop(path, None):
            self._by_inode.pop(folder.inode, None)
        if self.logs.pop(path, None):
            changed.add(path)
        return []

    def _list(self, path: str, stamp: Stamp) -> list[str]:
        if self._folders.get(path) == stamp and path not in self._unsettled:
            return []
        twin = self._by_inode.get(stamp.inode, path)
        if twin != path and os.path.exists(twin) and os.path.samefile(twin, path):
            return []  # A link to a folder that is known already, perhaps one above it.
        self._kernel.watch(path)  # Before listing, so that nothing can fall between the two.
        with os.scandir(path) as entries:
            inside = [entry.path for entry in entries if entry.name.endswith(self.endings) or entry.is_dir()]
        self._folders[path], self._by_inode[stamp.inode] = stamp, path
        (self._unsettled.add if abs(time.time() - stamp.written) < _CLOCK_GRAIN else self._unsettled.discard)(path)
        return [path for path in inside if path not in self.logs and path not in self._folders]


def stamp_of(info: os.stat_result) -> Stamp:
    return Stamp(f"{info.st_dev}:{info.st_ino}", info.st_size, info.st_mtime, info.st_ctime)


def _latest(stamps: dict[str, Stamp]) -> list[str]:
    return heapq.nlargest(_RECENT, stamps, key=lambda path: stamps[path].written)
