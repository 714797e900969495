"""`max_tool_output`: cuts the middle out of a tool result.

The cut depends on nothing but the result and the limit. An agent sends an old result again with every call, and
the provider's prompt cache hits only if it is the same each time.
"""

import json
from typing import Any

from spend_watchdog.gateway.requests import BYTES_PER_TOKEN

_NOTICE = "\n[spend-watchdog cut about {:,} tokens from the middle of this tool result]\n"


def shortened(result: object, most: int) -> Any:
    """The result in the form that it had: text, a list of parts, or an object. None if it is within `most` tokens."""
    if isinstance(result, str):
        return _cut(result, most)
    if isinstance(result, list):
        return _shortened_parts(result, most)
    if not isinstance(result, dict):
        return None
    name, text = next(iter(result.items()), ("", ""))
    if len(result) > 1 or not isinstance(text, str):
        name, text = "output", json.dumps(result, ensure_ascii=False)
    short = _cut(text, most)
    return {name: short} if short else None


def _shortened_parts(parts: list[Any], most: int) -> list[Any] | None:
    """Pictures stay. The texts become one, in the place of the last, since that one may mark the end of a cache."""
    texts = {at: part["text"] for at, part in enumerate(parts) if isinstance(part, dict) and _is_text(part)}
    if not (short := _cut("\n".join(texts.values()), most)):
        return None
    last = max(texts)
    return [
        part | {"text": short} if at == last else part for at, part in enumerate(parts) if at == last or at not in texts
    ]


def _is_text(part: dict[str, Any]) -> bool:
    return isinstance(part.get("text"), str)


def _cut(text: str, most: int) -> str | None:
    whole, room = text.encode(errors="replace"), most * BYTES_PER_TOKEN
    half = max(0, room - len(_NOTICE.format(len(whole)))) // 2
    notice = _NOTICE.format((len(whole) - 2 * half) // BYTES_PER_TOKEN)
    if len(whole) <= max(room, len(notice)):
        return None
    # A character that the cut goes through is dropped.
    return whole[:half].decode(errors="ignore") + notice + whole[len(whole) - half :].decode(errors="ignore")
