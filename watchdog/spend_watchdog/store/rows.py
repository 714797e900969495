"""A charge as a row of the database, and back."""

import json
import sqlite3
from collections.abc import Iterable
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from spend_watchdog.core.charges import LABELS_CACHED, Charge, Entry, Labels, Revision
from spend_watchdog.core.usage import Usage

COLUMNS = "id, starts, ends, usd, tokens, calls, labels, estimated, serial, revisions, usage"

# SQLite checks the structure of its file, and not what the cells hold.
_GARBLED = "a charge is garbled"


def to_row(source: str, entry: Entry) -> tuple[Any, ...]:
    charge, serial, revisions = entry
    history = json.dumps(revisions) if revisions else None
    usage = encode_usage(charge.usage) if charge.usage else None
    return source, *charge[:6], _encode_labels(charge.labels), charge.estimated, serial, history, usage


def from_row(row: tuple[Any, ...]) -> Entry:
    id, start, end, usd, tokens, calls, labels, estimated, serial, history, usage = row
    try:
        revisions = tuple(Revision(*revision) for revision in json.loads(history)) if history else ()
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError(_GARBLED) from None
    used = decode_usage(usage) if usage else ()
    return Entry(
        Charge(id, start, end, usd, tokens, calls, decode_labels(labels), bool(estimated), used), serial, revisions
    )


def fingerprint(source: str, id: str) -> int:
    return int.from_bytes(blake2b(f"{source}\0{id}".encode(), digest_size=8).digest(), signed=True)


def encode_usage(usage: Iterable[Usage]) -> str | None:
    rows = [(part.model, dict(part.counts), part.provider, part.variant, part.request_size) for part in usage]
    return json.dumps(rows, separators=(",", ":")) if rows else None


def decode_usage(text: str) -> tuple[Usage, ...]:
    try:
        return tuple(
            Usage(model, dict(counts), provider, tuple(map(tuple, variant)), size)
            for model, counts, provider, variant, size in json.loads(text)
        )
    except (ValueError, TypeError):
        raise sqlite3.DatabaseError(_GARBLED) from None


@lru_cache(maxsize=LABELS_CACHED)
def decode_labels(text: str) -> Labels:
    try:
        return tuple(json.loads(text).items())
    except (ValueError, TypeError, AttributeError):
        raise sqlite3.DatabaseError(_GARBLED) from None


@lru_cache(maxsize=LABELS_CACHED)
def _encode_labels(labels: Labels) -> str:
    return json.dumps(dict(labels), separators=(",", ":"))
