"""The state folder: its lock, and files that are replaced whole."""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from spend_watchdog.core.errors import Failure

_LOCK = "lock"  # Held by whoever may write the state: the daemon, or a `resume` in its absence.
_DAEMON = "daemon.pid"  # Held by the daemon alone.
_BALLAST = "ballast"
_BALLAST_BYTES = 256 * 1024
_SPARES = 5
_SPARE_BYTES = 128 * 1024


class Busy(Failure):
    """Another process is writing the state."""


class Absence(NamedTuple):
    """How the previous daemon left."""

    since: float
    crashed: bool


def prepare(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Failure(f"cannot create state_dir {folder}: {error.strerror}") from None


def replace(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Write JSON. A reader sees the old content or the new, never a part.

    A runaway that has filled the disk takes every block that is freed. So on a full disk this writes
    over a spare file, and a file that was a spare goes back to being one when it is replaced.
    """
    draft, old = path.with_name(f".{path.name}.new"), path.with_name(f".{path.name}.old")
    try:
        _write(draft, "wb", data, durable)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(data) > _SPARE_BYTES or not _take_spare(draft):
            draft.unlink(missing_ok=True)
            raise
        _write(draft, "r+b", data.ljust(_SPARE_BYTES), durable)
    with suppress(OSError):
        if path.stat().st_size == _SPARE_BYTES:
            old.hardlink_to(path)
    draft.replace(path)
    discard(old)


def discard(path: Path) -> None:
    with suppress(FileNotFoundError):
        if path.stat().st_size == _SPARE_BYTES:
            path.rename(_new_spare(path.parent))
        else:
            path.unlink()


def writing(folder: Path, wait: float = 0) -> AbstractContextManager[int]:
    """The right to write the state. The kernel drops it when its holder dies, so it is never stale."""
    return _locked(folder / _LOCK, wait)


@contextmanager
def announced(folder: Path, lock: int) -> Iterator[tuple[Absence | None, Callable[[], None]]]:
    """Show as the running daemon. Only an orderly end blanks the pid, so one that is left tells of a crash.

    `lock` is from `writing`. Call the function that this gives to note that the daemon was alive until now.
    """

    def write(text: str) -> None:
        with suppress(OSError):
            os.pwrite(descriptor, f"{text:10}\n".encode(), 0)  # In place, which needs no room.

    def pulse() -> None:
        with suppress(OSError):
            # If the folder is deleted, the daemon must not live on where `status` and `resume` cannot find it.
            _lock_again(folder / _LOCK, lock)
            if _lock_again(folder / _DAEMON, descriptor):
                write(str(os.getpid()))
            os.utime(descriptor)

    with _locked(folder / _DAEMON, wait=5) as descriptor:
        left = os.read(descriptor, 11)
        absence = Absence(os.fstat(descriptor).st_mtime, crashed=bool(left.strip())) if left else None
        write(str(os.getpid()))
        yield absence, pulse
        write("")


def daemon_pid(folder: Path) -> int | None:
    """The live daemon's pid (0 if it could not write it down), or None if there is none."""
    try:
        with open(folder / _DAEMON, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read().strip() or 0)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise Failure(f"cannot read state_dir {folder}: {error.strerror}. Try with sudo") from None
    return None


def lay_reserves(folder: Path) -> None:
    """Set room aside for a full disk: spare files for `replace`, and ballast to give up for the database."""
    missing = [(_new_spare(folder), _SPARE_BYTES) for _ in range(_SPARES - len(_spares(folder)))]
    for path, size in [*missing, (folder / _BALLAST, _BALLAST_BYTES)]:
        if not path.exists():
            try:
                _write(path, "wb", os.urandom(size), durable=False)  # Zeros take no room on a compressing disk.
            except OSError:
                with suppress(OSError):
                    path.unlink()
    for surplus in _spares(folder)[_SPARES:]:
        surplus.unlink(missing_ok=True)


def drop_ballast(folder: Path) -> bool:
    with suppress(OSError):
        (folder / _BALLAST).unlink()
        return True
    return False


def _spares(folder: Path) -> list[Path]:
    return list(folder.glob(".spare-*"))


def _new_spare(folder: Path) -> Path:
    return folder / f".spare-{os.urandom(4).hex()}"


def _take_spare(path: Path) -> bool:
    for spare in _spares(path.parent):
        with suppress(FileNotFoundError):  # Another process was quicker.
            spare.replace(path)
            return True
    return False


def _write(path: Path, mode: str, data: bytes, durable: bool) -> None:
    with open(path, mode, opener=_private) as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _private(path: str | Path, flags: int) -> int:
    """Open a file that only the folder's owner can read, even when `sudo` creates it."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    if os.geteuid() == 0:
        owner = os.stat(os.path.dirname(path))
        with suppress(PermissionError):
            os.fchown(descriptor, owner.st_uid, owner.st_gid)
    return descriptor


def touch(path: Path) -> None:
    os.close(_private(path, os.O_CREAT | os.O_WRONLY))


def _lock_again(path: Path, descriptor: int) -> bool:
    """If the locked file is no longer at `path`, move the lock to a new one there."""
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return False
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    touch(path)
    with _locked(path, wait=5) as new:
        os.dup2(new, descriptor, inheritable=False)
    return True


@contextmanager
def _locked(path: Path, wait: float) -> Iterator[int]:
    try:
        descriptor = _private(path, os.O_CREAT | os.O_RDWR)
    except OSError as error:
        raise Failure(f"cannot write in state_dir {path.parent}: {error.strerror}") from None
    try:
        give_up = time.monotonic() + wait
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= give_up:
                    raise Busy(f"another spend-watchdog is using {path.parent}") from None
                time.sleep(0.02)
        yield descriptor
    finally:
        os.close(descriptor)
