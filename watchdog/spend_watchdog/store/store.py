"""All that is stored, saved in one transaction. A failed save never stops the caller."""

import errno
import json
import shutil
import sqlite3
import time
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.state import SourceHealth, State
from spend_watchdog.store import database, folder, sums
from spend_watchdog.store.journal import Journal
from spend_watchdog.store.ledger import Ledger

# A copy of the working state outside the database, so that stops hold and can be undone without it.
MIRROR = "held.json"

_ELBOW_ROOM = 256 * 1024
_STATE = TypeAdapter(State)
_HEALTH = TypeAdapter(dict[str, SourceHealth])


class Store:
    db: sqlite3.Connection
    ledger: Ledger
    journal: Journal

    def __init__(self, state_dir: Path | None, *, writable: bool) -> None:
        """Use `open`."""
        self.dir = state_dir
        self.writable = writable
        self.trouble: str | None = None  # Why the last save failed.
        self.untold_trouble: str | None = None  # Also if the ballast got over it, until someone announces it.
        self.damage: sqlite3.Error | None = None  # Corruption that a save ran into, until `recover`.
        self.set_aside: str | None = None  # What became of a corrupt database, until someone announces it.
        self.state_lost: str | None = None  # Neither copy of the working state could be read.
        self.untold_loss = False
        self.changes = 0  # Counts the calls of `touch`, so that others can tell when what they derived is out of date.
        self._saved_changes = -1
        self._in_database = self._in_mirror = -1  # The revision that each holds.
        self.state = State()
        self.health: dict[str, SourceHealth] = {}
        self._stranded = False  # The file is gone or the disk had no room to open it, and `db` is a copy in memory.

    @classmethod
    def open(cls, state_dir: Path | None, *, writable: bool) -> "Store":
        """With no `state_dir`, it lives in memory. If not `writable`, changes are never saved."""
        store = cls(state_dir, writable=writable)
        store._load()
        return store

    def _load(self) -> None:
        mirrored = self._read_mirror()
        try:
            self._attach(self._connect())
            self._read_documents()
        except (sqlite3.Error, ValueError) as error:
            self.recover(error)
        if mirrored is None and not self.state.revision:
            self._keep_unreadable_mirror()
        if mirrored and mirrored.revision > self.state.revision:
            if self.writable and not self.state.revision and not (self.set_aside or self._stranded):
                self.set_aside = f"the database in {self.dir} was missing or empty"
            self.state = mirrored
        self._seen = _STATE.dump_json(self.state)

    @property
    def is_touched(self) -> bool:
        return self.changes != self._saved_changes

    def touch(self) -> None:
        """The working state or a source's health may have changed."""
        self.changes += 1

    @property
    def state_is_saved(self) -> bool:
        return self._in_mirror == self.state.revision or (
            self._in_database == self.state.revision and not self._stranded
        )

    def save(self) -> None:
        """Write what has changed. Only after a `touch` does it wait for the disk, or look at more than the ledger."""
        touched, self._saved_changes = self.is_touched, self.changes
        if not self.writable or (not touched and not self.trouble and self._write_ledger()):
            return
        if (text := _STATE.dump_json(self.state)) != self._seen:
            self.state.revision += 1
            self._seen = b'{"revision":%d,%b' % (self.state.revision, text.partition(b",")[2])
        self.trouble = self._write()
        if self.trouble and self.dir and not self.damage:
            self.untold_trouble = self.trouble
            if folder.drop_ballast(self.dir):
                self.trouble = self._write()

    def sum_batch(self) -> bool:
        """After an upgrade, sum some of the charges that were stored before it. True if there are more."""
        if sums.is_behind(self.db):
            with database.transaction(self.db):
                sums.catch_up(self.db)
        return sums.is_behind(self.db)

    def carry_on_without(self, error: sqlite3.Error) -> None:
        """Counting has failed. On a full disk, where sums cannot be written, go on with a copy in memory."""
        if database.lacks_room(error) and not self._stranded:
            self._move_to(database.in_memory(self.db), stranded=True)
        else:
            self.recover(error)

    def recover(self, error: sqlite3.Error | ValueError) -> None:
        """Set a corrupt database aside and carry on with an empty one. The working state is kept."""
        assert self.dir
        path = self.dir / database.FILE
        if isinstance(error, sqlite3.Error) and not database.is_corrupt(error):
            raise Failure(f"cannot use {path}: {error}") from None
        if self.writable:
            aside = f"{path}.corrupt-{time.time_ns()}"
            for suffix in ("-wal", "-shm", ""):
                with suppress(FileNotFoundError):
                    Path(f"{path}{suffix}").rename(aside + suffix)
            self.set_aside = f"the database was corrupt and is set aside as {aside}"
        else:
            self.set_aside = f"the database {path} is corrupt"
        with suppress(AttributeError):
            self.db.close()  # Only now: SQLite would fold its log into the damaged file, and delete the log.
        self._attach(self._connect() if self.writable else database.open_in_memory())
        self._in_database, self.damage = -1, None
        self.health.clear()
        self.touch()

    def close(self) -> None:
        self.touch()
        self.save()
        self.db.close()

    def _connect(self) -> sqlite3.Connection:
        if self.dir is None:
            return database.open_in_memory()
        path = self.dir / database.FILE
        if not self.writable:
            return database.open_for_reading(path) if path.exists() else database.open_in_memory()
        try:
            db = self._open_file()
        except sqlite3.Error as error:
            self._stranded = database.lacks_room(error)
            if not self._stranded:
                raise
            return database.copy_to_memory(path)
        self._stranded = False
        folder.lay_reserves(self.dir)
        return db

    def _return_to_disk(self) -> None:
        assert self.dir
        (pages,), (page,) = (self.db.execute(f"PRAGMA {name}").fetchone() for name in ("page_count", "page_size"))
        if shutil.disk_usage(self.dir).free < 2 * pages * page + _ELBOW_ROOM:  # The log holds a second copy.
            raise OSError(errno.ENOSPC, "the disk is full")
        disk = self._open_file()
        try:
            self.db.backup(disk)
        except sqlite3.Error:
            disk.close()
            raise
        self._move_to(disk, stranded=False)
        folder.lay_reserves(self.dir)

    def _open_file(self) -> sqlite3.Connection:
        assert self.dir
        path = self.dir / database.FILE
        if not path.exists():
            folder.touch(path)  # SQLite gives its other files the owner and mode of this one.
        return database.open_for_writing(path)

    def _move_to(self, db: sqlite3.Connection, *, stranded: bool) -> None:
        self.db.close()
        self.db = self.ledger.db = self.journal.db = db
        self._stranded = stranded

    def _attach(self, db: sqlite3.Connection) -> None:
        self.db = db
        self.ledger = Ledger(db, lambda source: self.state.ledger_key(source))
        self.ledger.load()
        self.journal = Journal(db)

    def _read_documents(self) -> None:
        documents = dict(self.db.execute("SELECT name, body FROM documents"))
        self.state = _STATE.validate_json(documents.get("state", "{}"))
        self.health = _HEALTH.validate_json(documents.get("sights", "{}"))

    def _read_mirror(self) -> State | None:
        if self.dir is None:
            return None
        try:
            mirror = json.loads((self.dir / MIRROR).read_bytes())
            if mirror["format"] > len(database.MIGRATIONS):
                raise database.newer_format(self.dir / MIRROR, mirror["format"])
            return _STATE.validate_python(mirror["state"])
        except PermissionError:
            raise Failure(f"cannot read state_dir {self.dir}: permission denied. Try with sudo") from None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _keep_unreadable_mirror(self) -> None:
        """With no working state in the database either, it is the only record of what was stopped."""
        if self.dir is None or not ((kept := self.dir / MIRROR).exists() or self.set_aside):
            return
        if self.writable:
            with suppress(OSError):
                kept = kept.rename(f"{kept}.corrupt-{time.time_ns()}")
        self.untold_loss = True
        self.state_lost = (
            "the record of open stops cannot be read, so earlier stops are no longer enforced and resume cannot undo "
            "them. Whatever was paused, disabled or stopped stays so until you put it back by hand"
        )
        if kept.exists():
            self.state_lost += f". The record is kept as {kept}"

    def _write_ledger(self) -> bool:
        """False if that fails. `_write` knows what to do about a full disk, and how to tell of one."""
        if self.ledger.has_unsaved:
            try:
                with database.transaction(self.db):
                    self.ledger.write()
            except sqlite3.Error:
                return False
            self.ledger.written()
        return True

    def _write(self) -> str | None:
        """The database first: a mirror that is ahead of it would be an incident without its charges."""
        trouble = None
        revision = self.state.revision
        try:
            if self.dir and not self._stranded and not (self.dir / database.FILE).exists():
                # SQLite would go on writing to the deleted file without a word.
                self._move_to(database.in_memory(self.db), stranded=True)
                self._in_mirror = -1
            self._write_database()
            if self._stranded:
                self._return_to_disk()
        except sqlite3.Error as error:
            trouble, self.damage = str(error), error if database.is_corrupt(error) else None
        except OSError as error:
            trouble = error.strerror
        if self.dir and self._in_mirror != revision:
            try:
                body = b'{"format":%d,"state":%b}' % (len(database.MIGRATIONS), self._seen)
                folder.replace(self.dir / MIRROR, body)
                self._in_mirror = revision
            except OSError as error:
                trouble = error.strerror
        return trouble

    def _write_database(self) -> None:
        documents = {"sights": _HEALTH.dump_json(self.health).decode()}
        if self._in_database != self.state.revision:
            documents["state"] = self._seen.decode()
        with database.transaction(self.db, durable=True):
            self.ledger.write()
            self.journal.write()
            self.db.executemany("INSERT OR REPLACE INTO documents VALUES (?, ?)", documents.items())
        self.ledger.written()
        self.journal.written()
        self._in_database = self.state.revision
