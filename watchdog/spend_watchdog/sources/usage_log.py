"""`type: usage-log`: a file of JSON lines, one for each call, that the agent or its wrapper writes."""

import glob
import json
import os
import re
import time
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import Field

from spend_watchdog.config.settings import Config, SourceSettings
from spend_watchdog.config.values import Duration, FilePath, Interval, Many
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.failure import Failure
from spend_watchdog.core.ports import Notice, Poll, Reading, Source
from spend_watchdog.core.text import counted
from spend_watchdog.core.units import MINUTE, micros
from spend_watchdog.providers.prices import Pricer
from spend_watchdog.sources.following import Follower, Line
from spend_watchdog.sources.junk import Junk
from spend_watchdog.sources.lineage import digest

_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_OPENAI_NAMES = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}
_ANTHROPIC_NAMES = {"cache_read_input_tokens": "cache_read_tokens", "cache_creation_input_tokens": "cache_write_tokens"}
_LARGEST = {"usd": 10**9, "time": 10**14}
_YEAR_2001 = 10**9
_MILLISECONDS = 10**11  # No time in seconds is this large, and no time in milliseconds this small.
_BAD_LINES_NAMED = 5


class UsageLogSettings(SourceSettings):
    labels = ("key", "project", "model")
    measures = ("spend", "tokens", "calls")
    vendors = frozenset({"openai", "anthropic", "aws", "openrouter"})
    local = True

    path: Annotated[Many[FilePath], Field(min_length=1)]
    every: Interval = 1
    lag: Duration = MINUTE

    def build(self, config: Config) -> Source:
        return UsageLog([str(path) for path in self.path], Pricer(config))


class BadLine(ValueError):
    """Its message never quotes the line, which may hold a prompt."""


class RunTogether(BadLine):
    """Unlike a torn line, this one is not mended by waiting for its end."""


class UsageLog(Source):
    def __init__(self, patterns: list[str], pricer: Pricer) -> None:
        self._patterns = patterns
        self._pricer = pricer

    def read(self, poll: Poll) -> Reading:
        reading = Reading()
        notices: dict[str, Notice] = {}
        junk = Junk(poll, reading)
        matches = {pattern: _matches(pattern) for pattern in self._patterns}
        for line in Follower(poll, reading).lines(path for paths in matches.values() for path in paths):
            try:
                if line.text is None:
                    raise BadLine("longer than 16 MB")
                if text := line.text.strip(b"\0").strip():
                    reading.charges.append(self._charge(line, text, poll, notices))
                    junk.good()
                    if line.finished:
                        line.place.anchor = digest(text)
            except BadLine as bad:
                if line.finished or isinstance(bad, RunTogether):
                    junk.bad(_count_bad(line, str(bad)))
        reading.notices += notices.values()
        junk.close()
        if missing := [pattern for pattern, paths in matches.items() if not paths]:
            reading.error = _why_missing(missing[0])
            if len(missing) == len(matches) and not reading.charges:
                raise Failure(reading.error)
        return reading

    def _charge(self, line: Line, text: bytes, poll: Poll, notices: dict[str, Notice]) -> Charge:
        def remark(kind: str, what: str) -> None:
            notices.setdefault(kind, Notice(kind, f"{line.place.path}:{line.number}: {what}"))

        record = _record(text)
        when, has_zone = _time(record.get("time"))
        if not has_zone and time.localtime(when).tm_gmtoff:
            remark("zone", "time has no zone, and is read as this host's local time. End it with Z or an offset")
        if when > poll.now + MINUTE:
            remark("future", "time is in the future, so the call is counted at the moment it was read")
        when = min(when, poll.now)
        record = {ours: record.get(theirs) for theirs, ours in _OPENAI_NAMES.items()} | record
        for theirs, ours in _ANTHROPIC_NAMES.items():
            if record.get(theirs) and not record.get("usd") and ours not in record:
                remark(theirs, f"{theirs} is not counted. Call it {ours}, and include it in input_tokens")
        counts = {name: _whole(record, name) for name in _TOKENS}
        if (cached := counts["cache_read_tokens"] + counts["cache_write_tokens"]) > counts["input_tokens"]:
            remark("cache", "input_tokens should include the cached ones. They were added, since it cannot have")
            counts["input_tokens"] += cached
        model, tokens = _label(record, "model"), counts["input_tokens"] + counts["output_tokens"]
        usd, guess = None if record.get("usd") is None else micros(_number(record["usd"], "usd")), None
        if usd is None and (not model or all(record.get(name) is None for name in _TOKENS[:2])):
            raise BadLine("needs usd, or model with input_tokens and output_tokens")
        if not usd and tokens:  # A cost of 0 is what many tools log for a model that they do not know.
            usd, guess = self._pricer.price(model, counts, when)
        if guess:
            notices[guess.key] = guess
        call = _label(record, "id")
        identity = (
            f"id {call}".encode(errors="replace") if call else f"{line.place.family} {line.offset} ".encode() + text
        )
        tags = labels(key=_not_a_secret(_label(record, "key")), project=_label(record, "project"), model=model)
        return Charge(digest(identity), when, when, usd or 0, tokens, 1, tags, estimated=guess is not None)


def _matches(pattern: str) -> list[str]:
    paths = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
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


def _count_bad(line: Line, why: str) -> Notice:
    extra = line.place.extra
    extra["bad"] = extra.get("bad", 0) + 1
    named = [*extra.get("bad_lines", []), f"{line.number}: {why}"]
    # The first says when it began, and the latest whether it goes on.
    extra["bad_lines"] = named[:1] + named[1:][-(_BAD_LINES_NAMED - 1) :]
    places = "; ".join(f"{line.place.path}:{place}" for place in extra["bad_lines"])
    return Notice(f"bad lines {line.place.path}", f"skipped {counted(extra['bad'], 'bad line')}: {places}")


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
        if 0 <= number <= _LARGEST.get(name, 10**12):
            return number
    except InvalidOperation:
        raise BadLine(f"{name} is not a number") from None
    raise BadLine(f"{name} is {'negative' if number < 0 else 'impossibly large'}")


def _whole(record: dict[str, Any], name: str) -> int:
    value = record.get(name)
    return 0 if value is None else round(_number(value, name))


def _not_a_secret(key: str | None) -> str | None:
    """A wrapper may log the key itself in place of its id. It is then shown as providers show it."""
    return f"sk-...{key[-4:]}" if key and re.fullmatch(r"sk-\S{20,}", key) else key


def _label(record: dict[str, Any], name: str) -> str | None:
    value = record.get(name)
    return None if value is None else str(value).strip()[:1000]
