"""What `claude-code` and `codex` share: a home folder of logs that only grow.

A charge's id comes from what the line says, never from where it stands, so reading a log again, or a
copy of it, adds nothing. Bookmarks only save time.
"""

import json
import os
import pwd
import re
from abc import abstractmethod
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from spend_watchdog.clients.prices import Pricer
from spend_watchdog.config.settings import SourceSettings
from spend_watchdog.config.values import Duration, FilePath, Interval, Many
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Notice, Poll, Reading, Source
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.clocks import LogClock, clock_of
from spend_watchdog.sources.base.junk import Junk
from spend_watchdog.sources.base.log_files import LogTree, Stamp, stamp_of
from spend_watchdog.sources.base.log_reader import MOST_TOKENS
from spend_watchdog.sources.base.log_rotation import digest
from spend_watchdog.sources.base.skimming import Bookmark, Marked

_LOG = "log "
_BYTES_PER_READING = 32 * 1024 * 1024
_CALLS_PER_READING = 2000
_ANY_USAGE = b'okens"'  # As in input_tokens and inputTokens.
_COUNT_NAME = re.compile(r"(input|output|prompt|completion)_?tokens", re.IGNORECASE)

State = dict[str, Any]  # What a log's earlier lines mean for its later ones. JSON, and never its text.


class AgentSettings(SourceSettings):
    labels = ("project", "model")
    measures = ("spend", "tokens", "calls")
    local = True

    path: Many[FilePath] = ()
    every: Interval = 1
    lag: Duration = MINUTE

    @abstractmethod
    def usual_homes(self) -> list[Path]: ...

    def homes(self) -> list[Path]:
        return list(self.path) or self.usual_homes()

    def overlap(self, other: SourceSettings) -> Literal["sure", "maybe"] | None:
        if isinstance(other, AgentSettings) and other.type == self.type:
            return "sure" if {*map(os.path.realpath, self.homes())} & {*map(os.path.realpath, other.homes())} else None
        return None if isinstance(other, AgentSettings) else super().overlap(other)


class Call(NamedTuple):
    """One response of a model."""

    id: str
    time: float
    project: str | None
    usage: tuple[Usage, ...]  # The first names the model.
    stated: int | None = None  # The biller's own figure.
    logged: int = 0  # The agent's own figure, for a model whose price is unknown.
    notices: tuple[Notice, ...] = ()
    span: float = 0  # Seconds before `time` over which it is spread, if its moment is not known.

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.usage)

    def add_to(self, calls: dict[str, "Call"]) -> None:
        """Of the lines that report one call, the first gives its time and the largest its counts."""
        if known := calls.get(self.id):
            if self.tokens > known.tokens:
                calls[self.id] = self._replace(time=known.time)
        elif self.notices or any(count for part in self.usage for count in part.counts.values()):
            calls[self.id] = self


class AgentLogs(Source):
    agent: ClassVar[str]
    folders: ClassVar[tuple[str, ...]]  # Under the agent's home. The first is the main one.
    keepsakes: ClassVar[tuple[str, ...]]  # Files that show a folder to be its home before it has any logs.
    markers: ClassVar[tuple[bytes, ...]]  # A line with none of these is not parsed, unless it has a token count.
    understood: ClassVar[frozenset[str]]  # Types of line, and fields, whose counts `calls` reads or can skip.
    endings: ClassVar[tuple[str, ...]] = (".jsonl",)

    def __init__(self, settings: AgentSettings, pricer: Pricer) -> None:
        self._homes = [str(home) for home in settings.homes()]
        self._any_will_do = not settings.path
        self._pricer = pricer
        self.tree = LogTree(
            [os.path.join(home, folder) for home in self._homes for folder in self.folders], self.endings
        )
        self._pending: set[str] = set()  # A log leaves only once the memo shows that it has been read.
        self._since = float("inf")

    @abstractmethod
    def calls(self, record: dict[str, Any], state: State, poll: Poll) -> list[Call]:
        """Those that one line reports. Raise `ValueError` if it should report one and cannot."""

    def closing_calls(self, path: str, state: State) -> list[Call]:
        """Those that no single line reports. It is asked whenever a log has been read to its end."""
        return []

    def read(self, poll: Poll) -> Reading:
        reading = Reading(keep_largest=True, memo={"begun": True})
        self._look_around(poll, reading)
        homeless = [problem for home in self._homes if (problem := self._why_no_logs(home, poll))]
        if len(homeless) == len(self._homes):
            raise homeless[0]
        unreadable, junk = dict(self.tree.unreadable), Junk(poll, reading)
        room = _BYTES_PER_READING
        # Originals come before the sub-agents and forks that repeat them.
        for path in sorted(self._pending, key=lambda path: (path.count(os.sep), self.tree.logs[path].written, path)):
            if room <= 0 or len(reading.charges) >= _CALLS_PER_READING:
                reading.more = True
                break
            try:
                room -= self._read_log(path, poll, reading, junk, room)
            except FileNotFoundError:
                self._pending.discard(path)
            except OSError as error:
                unreadable[path] = error
        reading.notices = list({notice.key: notice for notice in reading.notices}.values())
        if unreadable:
            self._report(unreadable, poll, reading)
        if reading.sound and homeless and not self._any_will_do:
            reading.error, reading.sound = str(homeless[0]), False
        junk.close()
        return reading

    def probe(self) -> list[Finding]:
        return [] if self.tree.logs else [Finding("warning", f"{self.agent} has no logs in {self._homes[0]} yet")]

    def close(self) -> None:
        self.tree.close()

    def _look_around(self, poll: Poll, reading: Reading) -> None:
        """Find the logs that have unread lines, and forget those that are gone."""
        changed, logs = self.tree.refresh(poll.now), self.tree.logs
        afresh = poll.since < self._since or "begun" not in poll.memo  # A start, a longer rule or a new database.
        self._since = poll.since
        if afresh or not changed <= logs.keys():
            present = {_LOG + stamp.inode for stamp in logs.values()}
            reading.memo.update({key: None for key in poll.memo if key.startswith(_LOG) and key not in present})
        suspects = logs if afresh else self._pending | changed
        self._pending = {path for path in suspects if path in logs and _has_news(logs[path], poll)}

    def _read_log(self, path: str, poll: Poll, reading: Reading, junk: Junk, room: int) -> int:
        """Read on until there is no more room, and say how many bytes that took."""
        with open(path, "rb", buffering=0) as file:
            stamp = self.tree.logs[path] = stamp_of(os.fstat(file.fileno()))
            known = poll.memo.get(_LOG + stamp.inode)
            mark, state = (Bookmark(*known["mark"]), dict(known["state"])) if known else (Bookmark(), {})
            if not mark.fits(file):
                mark, state = Bookmark(), {}
            began, seen = mark.offset, [stamp.size, stamp.written]
            calls: dict[str, Call] = {}
            for lines in mark.skim(file, (*self.markers, _ANY_USAGE)):
                for line in lines:
                    for call in self._calls_in(path, line, state, poll, reading, junk):
                        call.add_to(calls)
                full = mark.offset - began >= room or len(reading.charges) + len(calls) >= _CALLS_PER_READING
                if full and began < mark.offset < stamp.size:
                    seen, reading.more = [], True
                    break
        if seen:
            calls.update((call.id, call) for call in self.closing_calls(path, state) if call.tokens <= MOST_TOKENS)
        clock = clock_of(path, time_of, poll.now, backlog=poll.continued or not began)
        if clock.is_ahead:
            text = f"{path}: its times are in the future, so calls are dated by when it was written. Check the clocks"
            reading.notices.append(Notice("future", text))
        reading.charges += [self._charge(call, clock, reading) for call in calls.values()]
        place = [mark.offset, mark.tail, mark.skipping]
        reading.memo[_LOG + stamp.inode] = {"mark": place, "seen": seen, "state": state}
        return mark.offset - began

    def _calls_in(self, path: str, line: Marked, state: State, poll: Poll, reading: Reading, junk: Junk) -> list[Call]:
        try:
            record = parse(line)
            calls = self.calls(record, state if line.finished else dict(state), poll)
            if any(call.tokens > MOST_TOKENS for call in calls):
                raise ValueError("impossibly large")
        except (ValueError, OverflowError):
            if line.finished:
                # The error itself may quote a prompt.
                text = f"{path}: the line at byte {line.offset:,} may report usage but cannot be read, and was skipped"
                junk.bad(Notice("bad lines", text))
            return []
        if calls:
            junk.good()
        elif shows_usage(record, self.understood):
            kind = safe(text_at(record, "type") or "unnamed", 40)
            text = f"{path}: a line of type {kind} shows usage that is not counted, so the total may be too low"
            reading.notices.append(Notice(f"usage line {kind}", text))
        return calls

    def _charge(self, call: Call, clock: LogClock, reading: Reading) -> Charge:
        end = clock.corrected(call.time)
        cost = self._pricer.cost(call.usage, end, stated=call.stated, logged=call.logged)
        reading.notices += (*cost.guesses, *call.notices)
        id, tags = digest(call.id.encode(errors="replace")), labels(project=call.project, model=call.usage[0].model)
        return Charge(id, max(0, end - call.span), end, cost.usd, call.tokens, 1, tags, bool(cost.guesses), cost.usage)

    def _report(self, unreadable: dict[str, OSError], poll: Poll, reading: Reading) -> None:
        """Part of the logs is a part of the spend. The latest, or a folder, can hide the spend that matters."""
        logs = self.tree.logs
        latest = max(logs, key=lambda path: logs[path].written, default=None)
        vital = [path for path in unreadable if path == latest or not path.endswith(self.endings)]
        path = min(vital or unreadable)
        failure = _denied(path, unreadable[path])
        reading.error, reading.sound = str(failure), bool(latest and not vital)
        if not (reading.sound or _knows_logs(reading.memo) or _knows_logs(poll.memo)):
            raise failure

    def _why_no_logs(self, home: str, poll: Poll) -> Failure | None:
        if error := self.tree.unreadable.get(os.path.join(home, self.folders[0])):
            return _denied(os.path.join(home, self.folders[0]), error)
        if any(os.path.isdir(os.path.join(home, folder)) for folder in self.folders):
            return None
        try:
            names = set(os.listdir(home))
        except FileNotFoundError:
            return Failure(f"{home} does not exist. Set path to the {self.agent} folder of the user who runs it")
        except OSError as error:
            return _denied(home, error)
        had_logs = len(self._homes) == 1 and _knows_logs(poll.memo)
        if not had_logs and (not names or names.intersection(self.keepsakes)):
            return None  # It has yet to run.
        main = self.folders[0]
        return Failure(f"{home} has no folder {main}. Set path to {self.agent}'s home, the folder that holds {main}")


def parse(line: Marked) -> dict[str, Any]:
    try:
        record = json.loads(line.text or b"")
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return record if isinstance(record, dict) else {}


def time_of(record: dict[str, Any]) -> float:
    moment = datetime.fromisoformat(str(record.get("timestamp")))
    return max(0, (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp())


def text_at(value: object, *path: str) -> str | None:
    """A name or an id from deep in a record, if it is there."""
    for step in path:
        value = value.get(step) if isinstance(value, dict) else None
    return value[:200] if isinstance(value, str) and value else None


def shows_usage(record: dict[str, Any], understood: frozenset[str]) -> bool:
    """Whether a record has a count of tokens outside the `understood` types of line and fields."""
    pending: list[object] = [] if text_at(record, "type") in understood else [record]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            if any(isinstance(item, int) and item and _COUNT_NAME.fullmatch(name) for name, item in value.items()):
                return True
            pending += (item for name, item in value.items() if name not in understood)
    return False


def _knows_logs(memo: Mapping[str, Any]) -> bool:
    return any(key.startswith(_LOG) for key in memo)


def _has_news(stamp: Stamp, poll: Poll) -> bool:
    known = poll.memo.get(_LOG + stamp.inode)
    return stamp.written >= poll.since and not (known and known["seen"] == [stamp.size, stamp.written])


def _denied(path: str, error: OSError) -> Failure:
    if not isinstance(error, PermissionError):
        return Failure(f"cannot read {path}: {error.strerror}")
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        user = f"uid {os.geteuid()}"
    remedy = "Run the watchdog as the agent's user, or run `sudo spend-watchdog install` to let its service read them"
    return Failure(f"cannot read {path}: permission denied for {user}. {remedy}", permanent=True)
