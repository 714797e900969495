"""What `LogSource` needs to know about one coding agent: where its logs are, and which calls a record reports."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, TypedDict

from msgspec import Struct, structs

from spend_watchdog.core.ports import Notice
from spend_watchdog.core.units import DOLLAR
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_files import Stamp
from spend_watchdog.sources.base.log_reader import MOST_BAD_LINES, Block, Bookmark

ANY_USAGE = b'okens"'  # As in input_tokens and inputTokens.
_DEAREST_CALL = 10_000  # Dollars.

Record = dict[str, Any]
State = dict[str, Any]  # What a log's earlier records mean for its later ones. Stored as JSON, so never a prompt.


class Call(Struct, gc=False):
    """One response of a model."""

    id: str  # From what the record says and not where it stands, so that reading a log or a copy again adds nothing.
    time: float
    project: str | None
    usage: tuple[Usage, ...]  # The first names the model.
    stated: int | None = None  # The biller's own figure.
    logged: int = 0  # The agent's own figure, for a model whose price is unknown.
    notices: tuple[Notice, ...] = ()
    span: float = 0  # Seconds before `time` over which it is spread, if its moment is not known.
    session: str | None = None  # For a sub-agent, that of the session at the root.
    opened: float | None = None  # When that session began. A sub-agent's log need not say.
    tokens: int = 0  # Worked out from `usage`.

    def __post_init__(self) -> None:
        self.tokens = self.usage[0].tokens if len(self.usage) == 1 else sum(part.tokens for part in self.usage)

    def add_to(self, calls: dict[str, "Call"]) -> None:
        """Of the records that report one call, the first gives its time and the largest its counts."""
        if known := calls.get(self.id):
            if self.tokens > known.tokens:
                calls[self.id] = structs.replace(self, time=known.time)
        elif self.tokens or self.notices or any(count for part in self.usage for count in part.counts.values()):
            calls[self.id] = self


class LogFormat(ABC):
    """A reading may be lost and a log read again, so only `State` may hold progress. All else is a cache."""

    agent: ClassVar[str]  # Its name in messages.
    program: ClassVar[str]  # Its name for a `process` target.
    home_files: ClassVar[tuple[str, ...]] = ()  # Any of them shows a folder to be its home before it has logs.
    folders: ClassVar[tuple[str, ...]]  # Those under its home that hold logs. The main one is first. "" is the home.
    depth: ClassVar[int | None] = None  # How many folders below those a log may be, if there is a limit.
    endings: ClassVar[tuple[str, ...]] = (".jsonl",)  # Of the names of logs.
    outdated: ClassVar[str] = ""  # A glob, under its home, for the logs of versions that are too old to be read.
    is_store: ClassVar[bool] = False  # Its logs are SQLite databases.
    most_bad_lines: ClassVar[int] = MOST_BAD_LINES  # So many in a row mean that the format has changed.
    markers: ClassVar[tuple[bytes, ...]] = (ANY_USAGE,)  # Every line that matters holds one of these.
    fields: ClassVar[Any] = Record  # With `only`, the rest of a line is not decoded, which is faster.
    repeats: ClassVar[tuple[bytes, ...]] = ()  # A line with one of these may show tokens that are counted elsewhere.

    def __init__(self, logs: Mapping[str, Stamp]) -> None:
        self.logs = logs  # All of the source's, by path, and always up to date.
        self.subscription: bool | None = None  # Whether the latest record that tells was made on one.
        self._plan_seen = 0.0

    def note_plan(self, record: Record, subscription: bool) -> None:
        """For a record that shows whether a subscription or an API key paid for its call."""
        with suppress(ValueError):
            if (time := time_of(record)) >= self._plan_seen:
                self.subscription, self._plan_seen = subscription, time

    @staticmethod
    @abstractmethod
    def homes(user_home: Path) -> list[Path]:
        """Where it keeps its files, unless the config says."""

    def recall(self, states: Iterable[State]) -> None:  # noqa: B027
        """Told at a start what earlier runs left of each log."""

    def note_changes(self, paths: Set[str]) -> None:  # noqa: B027
        """Told at each poll which logs have appeared, changed or gone."""

    def read_on(self, file: BinaryIO, bookmark: Bookmark, state: State) -> Iterator[Block]:
        """The new records of a log that has changed, in batches. A store gives rows, and keeps its place in `state`."""
        return bookmark.read_on(file, self.markers)

    def can_skip(self, line: bytes) -> bool:
        """Whether its first bytes show that a line does not matter. Most of a log's bytes are tools' output."""
        return False

    @abstractmethod
    def calls(self, record: Record, state: State) -> list[Call]:
        """Those that one record reports. Raise `ValueError` if it should report one and cannot."""

    def closing_calls(self, path: str, state: State) -> list[Call]:
        """Those that no single record reports. It is asked whenever a log has been read to its end."""
        return []


def only(*names: str, **nested: Any) -> Any:
    """A type for `LogFormat.fields`: an object of which these fields are decoded, the `nested` ones as their types."""
    return TypedDict("Fields", dict.fromkeys(names, Any) | nested, total=False)  # type: ignore[operator]


def folder_in(variable: str) -> Path | None:
    return Path(os.environ[variable]).expanduser().absolute() if os.environ.get(variable) else None


def time_of(record: Record) -> float:
    moment = datetime.fromisoformat(str(record.get("timestamp")))
    time = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return time if time > 0 else 0


def seconds(milliseconds: object) -> float:
    if not isinstance(milliseconds, int | float) or not 10**12 <= milliseconds < 10**14:
        raise ValueError("not a time in Unix milliseconds")
    return milliseconds / 1000


def logged_cost(dollars: object) -> int:
    """For `Call.logged`. An agent logs 0 for a model whose price it does not know."""
    return round(dollars * DOLLAR) if isinstance(dollars, float | int) and 0 < dollars < _DEAREST_CALL else 0


def text_at(value: Any, name: str, *deeper: str) -> str | None:
    """A name or an id from a record, if it is there."""
    try:
        value = value.get(name)
        for step in deeper:
            value = value.get(step)
    except AttributeError:
        return None
    return value[:200] if value and isinstance(value, str) else None
