"""Version 2 control groups: the one grouping of processes that an agent cannot leave by itself."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from spend_watchdog.core.errors import Failure


def folder(name: str) -> Path:
    """`name` is a path in the mounted hierarchy, or a name as /proc/PID/cgroup gives it."""
    if not (mounts := _mounts()):
        raise Failure("this host has no version 2 cgroups")
    path = Path(os.path.normpath("/" + name.lstrip("/")))
    if path in mounts or path == Path("/"):
        raise Failure("the root cgroup holds every process, and is never stopped")
    return path if any(path.is_relative_to(mount) for mount in mounts) else mounts[0] / path.relative_to("/")


def of(pid: int, prefix: str = "") -> Path | None:
    """The folder of the group that it is in, if the watchdog can see that and its name starts with `prefix`."""
    with suppress(OSError):
        for line in os.fsdecode(Path(f"/proc/{pid}/cgroup").read_bytes()).split("\n"):
            version, *names = line.split("/")
            # A group outside the watchdog's cgroup namespace is given as /../NAME.
            if version == "0::" and ".." not in names and names[-1].startswith(prefix) and (mounts := _mounts()):
                return mounts[0].joinpath(*names)
    return None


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


def freeze(group: Path, pid: int) -> bool:
    """Make a frozen group, and move a process into it. Needs Linux 5.2, and write access to the group above."""
    try:
        group.mkdir(exist_ok=True)
        (group / "cgroup.freeze").write_text("1")
        (group / "cgroup.procs").write_text(str(pid))
    except OSError:
        with suppress(OSError):
            group.rmdir()
        return False
    return True


def is_frozen(group: Path) -> bool:
    with suppress(OSError):
        return (group / "cgroup.freeze").read_text().strip() == "1"
    return False


def thaw(group: Path) -> None:
    """Undo `freeze`, if it was done."""
    if not os.path.exists(group):
        return
    try:
        (group / "cgroup.freeze").write_text("0")
    except FileNotFoundError:
        return
    except OSError as error:
        raise Failure(f"cannot thaw {group}: {error.strerror}") from None
    # Its processes run again. The rest only tidies up, and a group that is left over does no harm.
    for pid in members(group):
        with suppress(OSError):
            (group.parent / "cgroup.procs").write_text(str(pid))
    with suppress(OSError):
        group.rmdir()


def _mounts() -> list[Path]:
    mounts = [Path(part.mountpoint) for part in psutil.disk_partitions(all=True) if part.fstype == "cgroup2"]
    return [mount for mount in mounts if os.path.exists(mount / "cgroup.procs")]  # Another may cover it.
