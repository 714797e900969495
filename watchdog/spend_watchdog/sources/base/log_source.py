"""The source of every coding agent: it follows the logs in the agent's home, and prices the calls in them."""

import glob
import os
import re
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import lru_cache
from itertools import accumulate, pairwise
from pathlib import Path, PurePath
from typing import Any, ClassVar, Literal

import msgspec

from spend_watchdog.clients.prices import Pricer
from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.traits import AGENT_LIMITS, Machine, Needs, Suggestion
from spend_watchdog.config.values import Duration, FilePath, Interval, Many
from spend_watchdog.core.charges import Charge, Labels, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Notice, Poll, Reading, Source
from spend_watchdog.core.rules import UNLABELLED
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE
from spend_watchdog.sources.base.log_files import ROUND, LogTree, Stamp
from spend_watchdog.sources.base.log_format import ANY_USAGE, Call, LogFormat, Record, State, text_at, time_of
from spend_watchdog.sources.base.log_reader import (
    MOST_TOKENS,
    BadLines,
    Block,
    Bookmark,
    clock_of,
    digest,
    has_any,
    parse,
)

_LOG = "log "  # With an inode after it, the memo's key for how far that log has been read.
_BYTES_PER_READING = 32 * 1024 * 1024
_CALLS_PER_READING = 1000
_SMALLEST_PART = 32 * 1024 * 1024  # Fewer bytes are not worth a process of their own.
_LATEST_DATE = 10**11  # The year 5138. Later ones can overflow a datetime.
_TOKEN_COUNT = re.compile(rb'"(input|output|prompt|completion)_?tokens": *[1-9]', re.IGNORECASE)


class LogSettings(SourceSettings):
    measures = ("spend", "tokens", "calls")
    local = True

    every: Interval = 1
    lag: Duration = MINUTE

    def needs(self, name: str) -> Needs:
        # An ACL would not do: agents create their logs with mode 0600, which cancels one.
        why = f"To read the logs of source {name}, which are another user's."
        return Needs({"CAP_DAC_READ_SEARCH": why}, paths=["path"])


class AgentSettings(LogSettings):
    format: ClassVar[type[LogFormat]]
    labels = ("project", "model", "session")
    mixed_labels = ("session",)  # Version 0.1 stored none. As one session, its calls would stop every agent.

    path: Many[FilePath] = ()

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion | None:
        usual = cls.format.homes(machine.home)
        homes = list(filter(os.path.isdir, usual)) or (usual[:1] if cls.format.program in machine.agents else [])
        if not homes:
            return None
        remark = "Its own logs, at API prices, also on a subscription."
        found = f"{{type}} logs in {' and '.join(map(str, homes))}"
        source = Suggestion("{type}", {"path": homes}, remark, found, group="logs", programs=[cls.format.program])
        return source._replace(limits=AGENT_LIMITS)

    def agent_program(self) -> str:
        return self.format.program

    def homes(self) -> list[Path]:
        return list(self.path) or self.format.homes(Path.home())

    def build(self, config: Config) -> Source:
        return LogSource(self, config)

    def overlap(self, other: SourceSettings) -> Literal["sure", "maybe"] | None:
        if isinstance(other, AgentSettings) and other.type == self.type:
            return "sure" if {*map(os.path.realpath, self.homes())} & {*map(os.path.realpath, other.homes())} else None
        return None if isinstance(other, AgentSettings) else super().overlap(other)


class LogSource(Source):
    def __init__(self, settings: AgentSettings, config: Config) -> None:
        self._pricer, self._zone = Pricer(config), config.zone
        self._homes = [str(home) for home in settings.homes()]
        self._needs_every_home = bool(settings.path)
        format = settings.format
        roots = [str(Path(home, folder)) for home in self._homes for folder in format.folders]
        self._tree = LogTree(roots, format.endings, format.depth, format.is_store)
        self._format = format(self._tree.logs)
        self._unread: set[str] = set()  # A log leaves only once the memo shows that it has been read.
        self._since = float("inf")

    def read(self, poll: Poll) -> Reading:
        reading, logs = Reading(keep_largest=True, memo={"begun": True}), self._tree.logs
        self._find_unread(poll, reading)
        wrong_homes = [failure for home in self._homes if (failure := self._why_no_logs(home, poll))]
        if len(wrong_homes) == len(self._homes):
            raise wrong_homes[0]
        unreadable = dict(self._tree.unreadable)
        batch = _Batch(self._format, self._pricer, poll, reading)
        for path in self._unread_in_order():
            if batch.is_full():
                reading.more = True
                break
            try:
                logs[path] = batch.read_log(path)
            except FileNotFoundError:
                self._unread.discard(path)
            except OSError as error:
                unreadable[path] = error
        if reading.more:
            reading.backlog = self._backlog({**poll.memo, **reading.memo})
        reading.subscription = self._format.subscription
        reading.names = {session: _name(call, self._zone) for session, call in batch.openers.items()}
        reading.notices = list({notice.key: notice for notice in reading.notices}.values())
        if unreadable:
            # An earlier log hides only a part of the past. The latest, or a folder, can hide a runaway.
            latest = max(logs, key=lambda path: logs[path].written, default=None)
            vital = [path for path in unreadable if path == latest or not path.endswith(self._format.endings)]
            failure = _cannot_read(path := min(vital or unreadable), unreadable[path])
            reading.error, reading.sound = str(failure), bool(latest and not vital)
            if not reading.sound and not any(key.startswith(_LOG) for key in (*reading.memo, *poll.memo)):
                raise failure
        if reading.sound and wrong_homes and self._needs_every_home:
            reading.error, reading.sound = str(wrong_homes[0]), False
        batch.bad_lines.report(reading)
        return reading

    def split(self, poll: Poll, most: int) -> list[frozenset[str]]:
        self._find_unread(poll, Reading())
        paths = self._unread_in_order()
        sizes = [self._tree.logs[path].size for path in paths]
        count, starts = min(most, sum(sizes) // _SMALLEST_PART), [0, *accumulate(sizes)]
        cuts = [bisect_left(starts, starts[-1] * number / count) for number in range(count)]
        return [frozenset(paths[start:end]) for start, end in pairwise([*cuts, len(paths)]) if start < end]

    def probe(self) -> list[Finding]:
        text = f"{self._format.agent} has no logs in {self._homes[0]} yet"
        return [] if self._tree.logs else [Finding("warning", text)]

    def close(self) -> None:
        self._tree.close()

    def _backlog(self, memo: Mapping[str, Any]) -> int:
        """The bytes that are still to be read."""
        stamps = [self._tree.logs[path] for path in self._unread]
        offsets = (
            stamp.size * known["state"].get("share", 0) if self._format.is_store else known["mark"][0]
            for stamp in stamps
            if (known := memo.get(_LOG + stamp.inode))
        )
        return max(0, sum(stamp.size for stamp in stamps) - int(sum(offsets)))

    def _unread_in_order(self) -> list[str]:
        """Originals come before the sub-agents and forks that repeat them."""
        return sorted(self._unread, key=lambda path: (path.count(os.sep), self._tree.logs[path].written, path))

    def _find_unread(self, poll: Poll, reading: Reading) -> None:
        """Also forgets the logs that are gone."""
        changed, logs = self._tree.refresh(poll.now), self._tree.logs
        self._format.note_changes(changed)
        afresh = poll.since < self._since or "begun" not in poll.memo  # A start, a longer rule or a new database.
        self._since = poll.since
        if afresh:
            self._format.recall(known["state"] for key, known in poll.memo.items() if key.startswith(_LOG))
        if afresh or not changed <= logs.keys():
            present = {_LOG + stamp.inode for stamp in logs.values()}
            reading.memo.update({key: None for key in poll.memo if key.startswith(_LOG) and key not in present})
        suspects = logs.keys() if afresh else self._unread | changed
        suspects = suspects if poll.part is None else suspects & poll.part
        self._unread = {path for path in suspects if path in logs and _is_unread(logs[path], poll)}

    def _why_no_logs(self, home: str, poll: Poll) -> Failure | None:
        agent, main = self._format.agent, self._format.folders[0]
        if error := self._tree.unreadable.get(root := str(Path(home, main))):
            return _cannot_read(root, error)
        if any(path.startswith(home + os.sep) for path in self._tree.logs):
            return None
        if self._format.outdated and (written := _last_written(home, self._format.outdated, poll.now // ROUND)):
            if written < poll.since:
                return None  # Left from long ago, so they hide nothing that a rule counts.
            return Failure(f"{home} has only logs of an older {agent}, which cannot be read. Upgrade {agent}")
        if any(os.path.isdir(os.path.join(home, folder)) for folder in self._format.folders if folder):
            return None
        try:
            names = set(os.listdir(home))
        except FileNotFoundError:
            return Failure(f"{home} does not exist. Set path to the {agent} folder of the user who runs it")
        except OSError as error:
            return _cannot_read(home, error)
        had_logs = len(self._homes) == 1 and any(key.startswith(_LOG) for key in poll.memo)
        if not had_logs and (not names or names.intersection(self._format.home_files)):
            return None  # It has yet to run.
        missing = f"folder {main}" if main else f"file *{self._format.endings[0]}"
        return Failure(f"{home} has no {missing}. Set path to {agent}'s home, the folder that holds {main or 'it'}")


class _Batch:
    """Fills one reading. A backlog takes many, so that memory stays small and the loop is never held up."""

    def __init__(self, format: LogFormat, pricer: Pricer, poll: Poll, reading: Reading) -> None:
        self._format, self._pricer, self._poll, self._reading = format, pricer, poll, reading
        self._decode = msgspec.json.Decoder(format.fields).decode
        self._bytes = 0
        self.bad_lines = BadLines(poll, format.most_bad_lines)
        self.openers: dict[str, Call] = {}  # For each session, a call that says when it began.

    def is_full(self, bytes_more: int = 0, calls_more: int = 0) -> bool:
        calls = len(self._reading.charges) + calls_more
        return self._bytes + bytes_more >= _BYTES_PER_READING or calls >= _CALLS_PER_READING

    def read_log(self, path: str) -> Stamp:
        """Read on until the log ends or the reading is full. Gives the log's stamp when it was opened."""
        poll, reading = self._poll, self._reading
        calls: dict[str, Call] = {}
        with open(path, "rb", buffering=0) as file:
            stamp = Stamp.of(os.fstat(file.fileno()))
            stamp = stamp.with_wal(path) if self._format.is_store else stamp
            known = poll.memo.get(_LOG + stamp.inode)
            if known and (mark := Bookmark(*known["mark"])).fits(file):
                state = dict(known["state"])
            else:
                mark, state = Bookmark(), {}
            began, seen = mark.offset, [stamp.size, stamp.written]
            if self._format.is_store and stamp.is_fresh:
                seen = []  # A transaction shows only some time after it is written, so the store is read once more.
            for block in self._format.read_on(file, mark, state):
                self._read_block(path, block, state if block.finished else dict(state), calls)
                if self.is_full(mark.offset - began, len(calls)) and block.finished:
                    seen, reading.more = [], True
                    break
            else:
                calls |= {c.id: c for c in self._format.closing_calls(path, state) if c.tokens <= MOST_TOKENS}
        clock = clock_of(path, time_of, poll.now, backlog=poll.continued or not began)
        if clock.is_ahead:
            text = f"{path}: its times are in the future, so calls are dated by when it was written. Check the clocks"
            reading.notices.append(Notice("future", text))
        reading.charges += [self._charge(call, clock.corrected(call.time)) for call in calls.values()]
        reading.memo[_LOG + stamp.inode] = {"mark": list(vars(mark).values()), "seen": seen, "state": state}
        self._bytes += mark.offset - began
        return stamp

    def _read_block(self, path: str, block: Block, state: State, calls: dict[str, Call]) -> None:
        format, decode = self._format, self._decode
        for offset, line in block.with_offsets():
            if format.can_skip(line):
                continue
            try:
                try:
                    record: Record = decode(line)
                except (ValueError, RecursionError):
                    record = parse(line)  # A field has an unusual shape, and the format can judge if that matters.
                found = format.calls(record, state)
                for call in found:
                    if call.tokens > MOST_TOKENS:
                        raise ValueError("impossibly large")
                    call.add_to(calls)
            except (ValueError, OverflowError):  # The error is not shown, since it may quote a prompt.
                if block.finished and has_any(line, format.markers):
                    place = "a row" if format.is_store else f"the line at byte {offset:,}"
                    text = f"{path}: {place} may report usage but cannot be read, and was skipped"
                    self.bad_lines.add(Notice("bad lines", text))
                continue
            if found:
                self.bad_lines.reset()
            elif ANY_USAGE in line and not has_any(line, format.repeats) and _TOKEN_COUNT.search(line):
                kind = safe(text_at(record, "type") or "unnamed", 40)
                text = f"{path}: a line of type {kind} shows usage that is not counted, so the total may be too low"
                self._reading.notices.append(Notice(f"usage line {kind}", text))

    def _charge(self, call: Call, end: float) -> Charge:
        cost = self._pricer.cost(call.usage, end, stated=call.stated, logged=call.logged)
        if cost.guesses or call.notices:
            self._reading.notices += cost.guesses + call.notices
        if call.session and call.opened:
            self.openers[call.session] = call
        id = digest(call.id.encode(errors="replace"))
        tags = _labels(call.project, call.usage[0].model, call.session)
        start = max(0, end - call.span) if call.span else end
        return Charge(id, start, end, cost.usd, call.tokens, 1, tags, bool(cost.guesses), cost.usage)


@lru_cache(maxsize=256)
def _labels(project: str | None, model: str | None, session: str | None) -> Labels:
    """`labels` has a cache too, but looking up keyword arguments takes three times as long."""
    return labels(project=project, model=model, session=session or UNLABELLED)


def _name(call: Call, zone: tzinfo) -> str:
    """What people know a session by, such as `app, 2026-03-10 09:30`."""
    began = datetime.fromtimestamp(min(call.opened or 0, _LATEST_DATE), zone)
    return f"{safe(PurePath(call.project or '').name or 'session', 40)}, {began:%Y-%m-%d %H:%M}"


def _is_unread(stamp: Stamp, poll: Poll) -> bool:
    known = poll.memo.get(_LOG + stamp.inode)
    return stamp.written >= poll.since and not (known and known["seen"] == [stamp.size, stamp.written])


@lru_cache(maxsize=16)
def _last_written(home: str, pattern: str, round: float) -> float:
    """Of the files that match, or 0. They may be thousands, so the answer is kept for as long as `round` stays."""
    times = [0.0]
    for path in glob.iglob(pattern, root_dir=home):
        with suppress(OSError):
            times.append(os.path.getmtime(os.path.join(home, path)))
    return max(times)


def _cannot_read(path: str, error: OSError) -> Failure:
    if not isinstance(error, PermissionError):
        return Failure(f"cannot read {path}: {error.strerror}")
    remedy = "Run the watchdog as the agent's user, or run `sudo spend-watchdog install` to let its service read them"
    return Failure(f"cannot read {path}: permission denied for uid {os.geteuid()}. {remedy}", permanent=True)
