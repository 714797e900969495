"""One step of a Codex session: a `token_count` event or, in newer versions, a `token_usage_record`."""

from typing import Any, NamedTuple

from spend_watchdog.clients.usage import openai
from spend_watchdog.clients.usage.fields import as_object, counts_in
from spend_watchdog.clients.usage.report import Report
from spend_watchdog.sources.base.log_source import text_at, time_of

MARKER = b'"token_'

_UNITS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")

Tokens = list[int]  # By `_UNITS`, just as they are logged. Stored charge ids are made of them.


class Step(NamedTuple):
    mark: str  # The same in a replay.
    time: float
    used: Tokens | None
    total: Tokens | None = None  # The session's so far.
    is_record: bool = False
    report: Report | None = None  # All that the line says about `used`.


def step_in(record: dict[str, Any]) -> Step | None:
    payload = as_object(record.get("payload"))
    if record.get("type") == "token_usage_record":
        if (used := _tokens(payload.get("usage"))) is None:
            raise ValueError("no usage")
        time = time_of(record)
        mark = text_at(payload, "response_id") or f"{time} {used}"
        return Step(mark, time, used, is_record=True, report=openai.read(payload))
    if payload.get("type") == "token_count" and isinstance(info := payload.get("info"), dict):
        last = info.get("last_token_usage")
        total, used = _tokens(info.get("total_token_usage")), _tokens(last)
        if total or used:
            time = time_of(record)
            report = openai.read({"usage": last}) if used else None
            return Step(str(total or (time, used)), time, used, total, report=report)
    return None


def _tokens(value: object) -> Tokens | None:
    if value is None:
        return None
    if as_object(value).get("input_tokens") is None:
        raise ValueError("no input count")
    found = counts_in(value, openai.USAGE, "usage", [])
    return [found.get(unit, 0) for unit in _UNITS]
