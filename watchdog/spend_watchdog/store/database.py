"""Opening the SQLite file, and its schema."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from spend_watchdog.core.errors import Failure
from spend_watchdog.store import sums

FILE = "watchdog.db"

# The file's `user_version` says how many of these it has had. Append to the list; never edit a released one.
MIGRATIONS = [
    """
    CREATE TABLE charges (
        source TEXT NOT NULL, id TEXT NOT NULL, starts REAL NOT NULL, ends REAL NOT NULL,
        usd INTEGER NOT NULL, tokens INTEGER NOT NULL, calls INTEGER NOT NULL, labels TEXT NOT NULL,
        estimated INTEGER NOT NULL, serial INTEGER NOT NULL, revisions TEXT, grain INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (source, id)
    ) WITHOUT ROWID;
    CREATE INDEX charges_by_time ON charges (source, ends);
    CREATE TABLE rolled (fingerprint INTEGER PRIMARY KEY, ends INTEGER NOT NULL);
    CREATE TABLE memos (source TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (source, key));
    CREATE TABLE documents (name TEXT PRIMARY KEY, body TEXT NOT NULL);
    CREATE TABLE incidents (id INTEGER PRIMARY KEY, closed REAL NOT NULL, body TEXT NOT NULL);
    CREATE TABLE journal (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, incident INTEGER NOT NULL,
        target TEXT, event TEXT NOT NULL, detail TEXT NOT NULL
    );
    CREATE INDEX journal_by_incident ON journal (incident);
    """,
    "ALTER TABLE charges ADD COLUMN usage TEXT",  # What an estimate was worked out from, as JSON.
    sums.MIGRATION,
    "CREATE INDEX estimates ON charges (source, id) WHERE estimated",  # So that a new price finds them without a scan.
]


def open_for_writing(path: Path) -> sqlite3.Connection:
    if path.exists():
        _open_as_it_is(path).close()  # Refuses a newer file before anything can change it.
    db = _connect(path, timeout=1)
    try:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA journal_size_limit = 4194304")
        _migrate(db)
        db.execute("PRAGMA busy_timeout = 100")  # Only a stranger can hold it now, and the loop must not wait for one.
    except sqlite3.Error:
        db.close()
        raise
    return db


def open_for_reading(path: Path) -> sqlite3.Connection:
    """One consistent view of the file, which leaves nothing behind in its folder."""
    db = _open_as_it_is(path)
    if _version(db) == len(MIGRATIONS) and not sums.is_behind(db):
        return db
    with closing(db):
        return in_memory(db)  # Only a writer may migrate the file itself.


def _open_as_it_is(path: Path) -> sqlite3.Connection:
    if not Path(f"{path}-wal").exists():
        return _view(path, "immutable=1")  # There is no writer, and a plain read-only open would create a log.
    try:
        return _view(path, "mode=ro")
    except sqlite3.OperationalError as error:
        if not lacks_room(error):
            raise
    # Only the first to open the file has to index its log, so there is no writer. Index it in memory.
    return _view(path, "mode=ro&vfs=unix-none", locking="EXCLUSIVE")


def copy_to_memory(path: Path) -> sqlite3.Connection:
    with closing(_open_as_it_is(path)) as db:
        return in_memory(db)


def open_in_memory() -> sqlite3.Connection:
    db = _connect(":memory:")
    _migrate(db)
    return db


def newer_format(path: Path, version: int) -> Failure:
    return Failure(
        f"{path} was written by a newer spend-watchdog (format {version}; this one reads up to "
        f"{len(MIGRATIONS)}). It is untouched. Upgrade, or choose another state_dir",
        permanent=True,
    )


def is_corrupt(error: sqlite3.Error) -> bool:
    code: int | None = getattr(error, "sqlite_errorcode", None)
    if code is None:  # SQLite read it, and it could not be decoded.
        return type(error) in (sqlite3.DatabaseError, sqlite3.OperationalError)
    return (
        code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        or code in (sqlite3.SQLITE_IOERR_READ, sqlite3.SQLITE_IOERR_SHORT_READ, sqlite3.SQLITE_IOERR_CORRUPTFS)
        or str(error).startswith(("no such table", "unsupported file format"))
    )


def lacks_room(error: sqlite3.Error) -> bool:
    """A full disk or a spent quota, which SQLite also reports as I/O errors."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) and not is_corrupt(error)


@contextmanager
def transaction(db: sqlite3.Connection, *, durable: bool = False) -> Iterator[None]:
    """A commit always outlives the process. A `durable` one, and all before it, also outlive a power cut."""
    if durable:
        db.execute("PRAGMA synchronous = FULL")
    try:
        db.execute("BEGIN IMMEDIATE")
        with db:
            yield
    finally:
        if durable and not db.in_transaction:
            db.execute("PRAGMA synchronous = NORMAL")


def _view(path: Path, options: str, locking: str = "NORMAL") -> sqlite3.Connection:
    db = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True, isolation_level=None)
    with ExitStack() as unless_kept:
        unless_kept.callback(db.close)
        db.execute(f"PRAGMA locking_mode = {locking}")
        db.execute("BEGIN")
        if (version := _version(db)) > len(MIGRATIONS):
            raise newer_format(path, version)
        unless_kept.pop_all()
    return db


def in_memory(db: sqlite3.Connection) -> sqlite3.Connection:
    copy = _connect(":memory:")
    db.backup(copy)
    _migrate(copy)
    return copy


def _connect(path: Path | str, timeout: float = 5) -> sqlite3.Connection:
    """A gateway's thread uses it too, though never while the loop does."""
    return sqlite3.connect(path, timeout, isolation_level=None, check_same_thread=False)


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _migrate(db: sqlite3.Connection) -> None:
    for done in range(_version(db), len(MIGRATIONS)):
        db.executescript(f"BEGIN IMMEDIATE; {MIGRATIONS[done]}; PRAGMA user_version = {done + 1}; COMMIT")
