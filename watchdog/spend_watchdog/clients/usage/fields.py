"""Reads a usage object by a table of its fields, and finds those that the table does not have."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from spend_watchdog.core.usage import Variant

_LARGEST_COUNT = 10**12


class Skip(Enum):
    FREE = "adds nothing to the bill: it is not billed, or another count includes it at the same price"
    ELSEWHERE = "changes the bill, but is not a count, so the API's reader looks at it itself"
    UNPRICED = "changes the bill by an amount that is not known, so it is announced like an unknown field"


FREE, ELSEWHERE, UNPRICED = Skip.FREE, Skip.ELSEWHERE, Skip.UNPRICED

# For each field: what to call its count, the table of the object that it holds, or why it is skipped.
Table = Mapping[str, "str | Table | Skip"]


def counts_in(value: object, table: Table, path: str, unknown: list[str]) -> dict[str, int]:
    """The counts above 0. Where two fields mean one thing, the larger counts and never their sum.

    Fields that could hide money are added to `unknown`, by their path. A garbage count raises ValueError.
    """
    found: dict[str, int] = {}
    if value is not None:
        _collect(value, table, path, found, unknown)
    return found


def _collect(value: object, table: Table, path: str, found: dict[str, int], unknown: list[str]) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{path} is not an object")
    for field, item in value.items():
        if not item:
            continue
        meaning = table.get(field, UNPRICED)
        if isinstance(meaning, str):
            if type(item) is not int or not 0 < item <= _LARGEST_COUNT:
                item = _count(item, f"{path}.{field}")
            if item > found.get(meaning, 0):
                found[meaning] = item
        elif not isinstance(meaning, Skip):
            _collect(item, meaning, f"{path}.{field}", found, unknown)
        elif meaning is UNPRICED and _holds_a_quantity(item):
            unknown.append(f"{path}.{field}")


def _count(value: object, path: str) -> int:
    """Some relays write 12 as 12.0 or "12". The message never quotes the value, which may hold a prompt."""
    count = number(value)
    if count is None or not 0 <= count <= _LARGEST_COUNT or not count.is_integer():
        raise ValueError(f"{path} is not a count")
    return int(count)


def _holds_a_quantity(value: object) -> bool:
    pending = [value]  # Not by recursion, since the reply chooses how deep it goes.
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif number(item):
            return True
    return False


def number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def tier(name: object) -> Variant:
    """The price list knows a batch as a way of processing, and not as a tier."""
    if name == "batch":
        return (("processing", "batch"),)
    return (("service_tier", name[:20]),) if isinstance(name, str) and name else ()
