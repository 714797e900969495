"""Tells apart the replies in Claude Code's logs that came through a relay, and so have no request id.

Most relays pass on a message id that is unique. Some give every reply the same one, or count from 1 in each session.
The first reply that is seen with a message id is known by that alone, and any other by its line's id as well.
"""

import re
from collections.abc import Iterable
from typing import Any

from spend_watchdog.clients.usage.fields import objects
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_format import Record, State, text_at, time_of

_LOOKS_UNIQUE = re.compile(r"^msg_(bdrk|vrtx)_|[^\W_]{12}")
_MOST_OWNERS = 10_000

Line = dict[str, Any]  # What tells one line from another. It is stored in a log's state.


class RelayedReplies:
    def __init__(self) -> None:
        self._owners: dict[str, Line] = {}  # By message id: the first line of the reply that is known by it alone.

    def recall(self, states: Iterable[State]) -> None:
        for state in states:
            if owner := state.get("owner"):
                self._owners.setdefault(owner["message"], owner)

    def id_of(self, record: Record, message_id: str, usage: Usage, state: State) -> str:
        line = {
            "message": message_id,
            "request": text_at(record, "requestRef"),
            "uuid": text_at(record, "uuid"),
            "time": time_of(record),
            "input": usage.counts["input_tokens"],
            "output": usage.counts["output_tokens"],
        }
        last = state.get("last line", {})
        follows = last.get("message") == message_id
        if last and last["input"] != line["input"]:
            state["counts vary"] = True
        if follows and _continues(record, line, last, state):
            id: str = last["id"]
        elif not follows and _is_copy(line, self._owner(line)):
            id, state["owner"] = message_id, self._owners[message_id]
        else:
            id = f"{message_id} {line['uuid'] or line['time']}"
        state["last line"] = line | {"id": id}
        return id

    def _owner(self, line: Line) -> Line:
        if len(self._owners) > _MOST_OWNERS:
            self._owners = dict(list(self._owners.items())[_MOST_OWNERS // 2 :])
        return self._owners.setdefault(line["message"], line)


def _is_copy(line: Line, original: Line) -> bool:
    """Whether a line, which may be in a fork or a side conversation, is from the same reply as `original`."""
    if line["uuid"] and line["uuid"] == original["uuid"]:
        return True
    if line["request"] and original["request"]:
        return bool(line["request"] == original["request"])
    is_alike = line["time"] == original["time"] or _LOOKS_UNIQUE.search(line["message"])
    return bool(is_alike and line["input"] == original["input"])


def _continues(record: Record, line: Line, last: Line, state: State) -> bool:
    """Whether a line is one more block of the last line's reply."""
    if line["request"] and last["request"]:
        return bool(line["request"] == last["request"])
    follows_at_once = last["uuid"] and last["uuid"] == record.get("parentUuid")
    same_line = (line["uuid"], line["time"]) == (last["uuid"], last["time"])
    has_grown = line["output"] > last["output"]
    # Results of tools can come between a reply's lines, so such a line looks like the next reply of a loop. Only an
    # id that is unique, or counts that differ from reply to reply, can show that it is not.
    calls_a_tool = any(block.get("type") == "tool_use" for block in objects(record["message"].get("content"))[:1])
    after_results = calls_a_tool and (state.get("counts vary") or _LOOKS_UNIQUE.search(line["message"]))
    return bool(line["input"] == last["input"] and (follows_at_once or same_line or has_grown or after_results))
