"""Version 2 control groups: the one grouping of processes that an agent cannot leave by itself."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from spend_watchdog.core.errors import Failure


def folder(name: str) -> Path:
    """`name` is a path in the mounted hierarchy, or a name as /proc/PID/cgroup gives it."""
    mounts = [Path(part.mountpoint) for part in psutil.disk_partitions(all=True) if part.fstype == "cgroup2"]
    mounts = [mount for mount in mounts if os.path.exists(mount / "cgroup.procs")]  # Another may cover it.
    if not mounts:
        raise Failure("this host has no version 2 cgroups")
    path = Path(os.path.normpath("/" + name.lstrip("/")))
    if path in mounts or path == Path("/"):
        raise Failure("the root cgroup holds every process, and is never stopped")
    return path if any(path.is_relative_to(mount) for mount in mounts) else mounts[0] / path.relative_to("/")


def members(group: Path) -> set[int]:
    """Those of its child groups too."""
    pids: set[int] = set()
    for parent, _, _ in os.walk(group):
        try:
            pids.update(map(int, Path(parent, "cgroup.procs").read_text().split()))
        except PermissionError:
            raise Failure(f"cannot read {parent}/cgroup.procs: permission denied") from None
        except OSError:
            continue  # Removed meanwhile, or a threaded group, whose processes its parent lists.
    return pids


def kill(group: Path) -> None:
    """All at once, forks in flight included. Needs Linux 5.14 and write access; signals do the rest."""
    with suppress(OSError):
        (group / "cgroup.kill").write_text("1")
