"""`type: usage-log`: a file of JSON lines, one for each call, that the agent or its wrapper writes."""

import json
import os
import re
import time
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import Field

from spend_watchdog.clients.prices import Cost, Pricer
from spend_watchdog.config.settings import Config
from spend_watchdog.config.values import FilePath, Many
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Notice, Poll, Reading, Source
from spend_watchdog.core.text import counted
from spend_watchdog.core.units import MINUTE, duration, micros
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_files import expand
from spend_watchdog.sources.base.log_keys import KeyLabels
from spend_watchdog.sources.base.log_reader import MOST_TOKENS, BadLines, LogClock, clock_of, digest
from spend_watchdog.sources.base.log_rotation import Line, Place, RotatedLogs
from spend_watchdog.sources.base.log_skew import Redated, redate
from spend_watchdog.sources.base.log_source import LogSettings

_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_OPENAI_NAMES = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}
_ANTHROPIC_NAMES = {"cache_read_input_tokens": "cache_read_tokens", "cache_creation_input_tokens": "cache_write_tokens"}
_USAGE_NAME = re.compile(r"(?!max)\w{0,40}(tokens|token_?count|usage)|iterations", re.IGNORECASE)
# Reasoning is a part of the output. Where it is not, the total shows that.
_UNDERSTOOD = {*_TOKENS, *_OPENAI_NAMES, "total_tokens", "reasoning_tokens"}
_ONLY_COUNTED = "Include all that is billed in input_tokens and output_tokens, or give usd"
_CHECK_CLOCK = "Check the writer's clock, and end each time with Z or an offset"
_LATE = 25 * MINUTE  # Longer than a call takes, and less than time zones differ by.
_LARGEST = {"usd": 10**9, "time": 10**14}
_YEAR_2001 = 10**9
_MILLISECONDS = 10**11  # No time in seconds is this large, and no time in milliseconds this small.
_BAD_LINES_NAMED = 5

_Remark = Callable[[str, str], None]  # Warns about a line, given the key and the text.


class UsageLogSettings(LogSettings):
    labels = ("key", "project", "model")
    vendors = frozenset({"openai", "anthropic", "aws", "openrouter"})

    path: Annotated[Many[FilePath], Field(min_length=1)]

    def build(self, config: Config) -> Source:
        rules = [rule for rule in config.rules.values() if any(config.sources[name] is self for name in rule.sources)]
        named_keys = frozenset(key for rule in rules for key in rule.wanted.get("key", ()))
        return UsageLog([str(path) for path in self.path], Pricer(config), named_keys)


class BadLine(ValueError):
    """Its message never quotes the line, which may hold a prompt."""


class RunTogether(BadLine):
    """Unlike a torn line, this one is not mended by waiting for its end."""


class UsageLog(Source):
    def __init__(self, patterns: list[str], pricer: Pricer, named_keys: frozenset[str]) -> None:
        self._patterns = patterns
        self._pricer = pricer
        self._named_keys = named_keys
        self._redated: dict[tuple[str, str], Redated] = {}  # By path and first line, while a backlog is read in parts.

    def read(self, poll: Poll) -> Reading:
        reading = Reading()
        clocks: dict[str, LogClock] = {}
        bad_lines, keys = BadLines(poll), KeyLabels(self._named_keys, poll, reading)
        if not poll.continued:
            self._redated.clear()
        matches = {pattern: _matches(pattern) for pattern in self._patterns}
        for line in RotatedLogs(poll, reading).lines(path for paths in matches.values() for path in paths):
            place = line.place
            if (path := place.path) not in clocks:
                backlog = poll.continued or not line.offset
                clocks[path] = clock_of(path, _date, poll.now, backlog=backlog)
            try:
                if line.too_long:
                    raise BadLine("longer than 16 MB")
                if text := line.text.strip(b"\0").strip():
                    reading.charges += self._charges(line._replace(text=text), clocks[path], keys, reading)
                    bad_lines.reset()
                    place.note_read(text, line.finished)
            except BadLine as bad:
                if line.finished or isinstance(bad, RunTogether):
                    bad_lines.add(_count_bad(place, str(bad)))
        bad_lines.report(reading)
        if missing := [pattern for pattern, paths in matches.items() if not paths]:
            reading.error = _why_missing(missing[0])
            if len(missing) == len(matches) and not reading.charges:
                raise Failure(reading.error)
        return reading

    def _redate(self, line: Line, now: float) -> float | None:
        """When a line was written, if its writer's clock runs ahead."""
        known = self._redated.get(key := (line.place.path, line.place.head))
        if not known or line.offset >= known.end:
            known = self._redated[key] = redate(line.place.path, line.offset, _date, now)
        if (moved := known.times.get(line.offset)) and line.place.stamp:
            return max(moved, min(now, line.place.stamp[1] / 10**9))  # It was not there when the file was last read.
        return moved

    def _charges(self, line: Line, clock: LogClock, keys: KeyLabels, reading: Reading) -> list[Charge]:
        """The line's call, unless it is known to have been counted."""

        def remark(key: str, what: str) -> None:
            if all(notice.key != key for notice in reading.notices):
                reading.notices.append(Notice(key, f"{line.place.path}:{line.place.line + 1}: {what}"))

        record = _record(line.text)
        date = _dated(record, clock, remark)
        when = self._redate(line, clock.now) or min(date, clock.now)
        counts = _counts(record, remark)
        usage = Usage(_label(record, "model"), counts or {})
        if record.get("usd") is None and not (usage.model and counts):
            raise BadLine("needs usd, or model with input_tokens and output_tokens")
        # A cost of 0 is what many tools log for a model that they do not know.
        cost = Cost(0 if record.get("usd") is None else micros(_number(record["usd"], "usd")))
        if not cost.usd:
            _remark_on_uncounted(record, remark)
            cost = self._pricer.cost([usage], when) if usage.tokens else cost
        reading.notices += [guess for guess in cost.guesses if guess not in reading.notices]
        call, key = _label(record, "id"), _label(record, "key")
        is_new = line.place.is_new(line, date, clock.now)
        if not (call or is_new):
            return []
        identity = f"id {call}".encode(errors="replace") if call else line.identity
        tags = labels(key=key and keys.label(key), project=_label(record, "project"), model=usage.model)
        return [Charge(digest(identity), when, when, cost.usd, usage.tokens, 1, tags, bool(cost.guesses), cost.usage)]


def _dated(record: dict[str, Any], clock: LogClock, remark: _Remark) -> float:
    when, has_zone = _time(record.get("time"))
    if not has_zone and time.localtime(when).tm_gmtoff:
        remark("zone", "time has no zone, and is read as this host's local time. End it with Z or an offset")
    if when > clock.now + MINUTE:
        remark("future", f"time is in the future, so calls are dated by when the file was written. {_CHECK_CLOCK}")
    if clock.lead < -_LATE and not (clock.backlog and has_zone):
        late = duration(round(-clock.lead / MINUTE) * MINUTE)
        remark("past", f"new lines are dated {late} ago, so a shorter window never sees them. {_CHECK_CLOCK}")
    return when


def _date(record: dict[str, Any]) -> float:
    return _time(record.get("time"))[0]


def _counts(record: dict[str, Any], remark: _Remark) -> dict[str, int] | None:
    """None if the line gives neither input nor output."""
    record = {ours: record.get(theirs) for theirs, ours in _OPENAI_NAMES.items()} | record
    counts = {name: _whole(record, name) for name in _TOKENS}
    if (cached := counts["cache_read_tokens"] + counts["cache_write_tokens"]) > counts["input_tokens"]:
        remark("cache", "input_tokens should include the cached ones. They were added, since it cannot have")
        counts["input_tokens"] += cached
    given = record.get("usd") is not None or any(record.get(name) is not None for name in _TOKENS[:2])
    if given and not record.get("usd"):
        total, counted_tokens = record.get("total_tokens"), counts["input_tokens"] + counts["output_tokens"]
        if isinstance(total, int) and total > counted_tokens:
            remark("usage total_tokens", f"total_tokens is more than input and output together. {_ONLY_COUNTED}")
    return counts if given else None


def _remark_on_uncounted(record: dict[str, Any], remark: _Remark) -> None:
    """A line that is priced by its tokens may show more of them under other names."""
    for name, value in record.items():
        if value and name not in _UNDERSTOOD and _USAGE_NAME.fullmatch(name):
            if (ours := _ANTHROPIC_NAMES.get(name)) is None:
                remark(f"usage {name}", f"{name} is not counted. {_ONLY_COUNTED}")
            elif ours not in record:
                remark(name, f"{name} is not counted. Call it {ours}, and include it in input_tokens")


def _matches(pattern: str) -> list[str]:
    paths = [pattern] if os.path.isfile(pattern) else expand(pattern)
    return paths if any(map(os.path.isfile, paths)) else []


def _why_missing(pattern: str) -> str:
    if os.path.isdir(pattern):
        return f"{pattern} is a folder. Name the files, as in {os.path.join(pattern, '*.jsonl')}"
    try:
        os.scandir(os.path.dirname(pattern)).close()
    except PermissionError:
        return f"cannot read {os.path.dirname(pattern)}: permission denied for uid {os.geteuid()}"
    except OSError:
        pass
    return f"no file matches {pattern}. If the agent has yet to write it, create it empty"


def _count_bad(place: Place, why: str) -> Notice:
    extra = place.extra
    extra["bad"] = extra.get("bad", 0) + 1
    named = [*extra.get("bad_lines", []), f"{place.line + 1}: {why}"]
    # The first says when it began, and the latest whether it goes on.
    extra["bad_lines"] = named[:1] + named[1:][-(_BAD_LINES_NAMED - 1) :]
    places = "; ".join(f"{place.path}:{named}" for named in extra["bad_lines"])
    return Notice(f"bad lines {place.path}", f"skipped {counted(extra['bad'], 'bad line')}: {places}")


def _record(text: bytes) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except UnicodeError:
        raise BadLine("not UTF-8") from None
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.doc.startswith("{", error.pos) and "Extra" in error.msg:
            raise RunTogether("several objects on one line. End each with a newline") from None
        raise BadLine("not JSON, or not one object on one line") from None
    if not isinstance(record, dict):
        raise BadLine("not a JSON object")
    return record


def _time(value: object) -> tuple[float, bool]:
    """Unix seconds, and whether the value said which zone it meant."""
    if value is None:
        raise BadLine("has no time")
    if isinstance(value, str) and not value.strip().replace(".", "", 1).isdecimal():
        try:
            moment = datetime.fromisoformat(value.strip().upper())
            seconds, has_zone = moment.timestamp(), moment.tzinfo is not None
        except (ValueError, OverflowError):
            raise BadLine("time is neither ISO 8601 nor Unix seconds") from None
        if len(value.strip()) <= len("2026-12-25"):
            raise BadLine("time has a date but no time of day")
    else:
        seconds, has_zone = float(_number(value, "time")), True
        seconds /= 1000 if seconds > _MILLISECONDS else 1
    if seconds < _YEAR_2001:
        raise BadLine("time is before 2001")
    return seconds, has_zone


def _number(value: object, name: str) -> Decimal:
    try:
        number = Decimal(str(value).strip().removeprefix("$" if name == "usd" else ""))
        if 0 <= number <= _LARGEST.get(name, MOST_TOKENS):
            return number
    except InvalidOperation:
        raise BadLine(f"{name} is not a number") from None
    raise BadLine(f"{name} is {'negative' if number < 0 else 'impossibly large'}")


def _whole(record: dict[str, Any], name: str) -> int:
    value = record.get(name)
    return 0 if value is None else round(_number(value, name))


def _label(record: dict[str, Any], name: str) -> str | None:
    value = record.get(name)
    return None if value is None else str(value).strip()[:1000]
