"""The calls that one line of a Claude Code transcript reports.

One reply is logged as many lines, and again in every fork, side conversation and resumed session.
All of them carry its message id, and the largest counts.
"""

from typing import Any

from spend_watchdog.clients.usage import anthropic
from spend_watchdog.clients.usage.fields import as_object, objects
from spend_watchdog.clients.usage.report import Report
from spend_watchdog.core.units import DOLLAR
from spend_watchdog.core.usage import Usage
from spend_watchdog.sources.base.log_source import Call, State, text_at, time_of

_DEAREST_REPLY = 10_000


def calls_in(record: dict[str, Any], state: State) -> list[Call]:
    """Raises `ValueError` for a line that should report one and cannot."""
    attachment = as_object(record.get("attachment"))
    if model := text_at(attachment, "sent", "model"):
        state["model"] = model  # A compaction's model is on one line, and its usage on a later one.
    message = as_object(record.get("message") or attachment.get("came"))
    if message.get("usage") is None or message.get("model") == "<synthetic>":
        return []
    if as_object(message["usage"]).get("input_tokens") is None:
        raise ValueError("no input count")
    report, time = anthropic.read(message, model=state.get("model")), time_of(record)
    id = _reply_id(record, message, report.parts[0], state)
    # The first folder of the session, since the agent moves about as it works.
    project = state["project"] = state.get("project") or text_at(record, "cwd")
    cost = record.get("costUSD")
    logged = round(cost * DOLLAR) if isinstance(cost, float | int) and 0 < cost < _DEAREST_REPLY else 0
    own, advisors = _without_advisors(report)
    covered = None if report.stated is None else 0  # A stated cost is that of the advisors too.
    return [
        Call(id, time, project, own, stated=report.stated, logged=logged, notices=report.notices),
        *(Call(f"{id} {name}", time, project, (part,), stated=covered) for name, part in advisors.items()),
    ]


def _without_advisors(report: Report) -> tuple[tuple[Usage, ...], dict[str, Usage]]:
    """An advisor is a call of its own. A compaction or a declined attempt is a part of the reply."""
    parts = dict(zip(report.names, report.parts, strict=True))
    advisors = {name: part for name, part in parts.items() if name.startswith("advisor")}
    return tuple(part for name, part in parts.items() if name not in advisors), advisors


def _reply_id(record: dict[str, Any], message: dict[str, Any], usage: Usage, state: State) -> str:
    message_id, request_id = text_at(message, "id"), text_at(record, "requestId") or text_at(message, "requestId")
    if request_id or not message_id:
        return message_id or request_id or text_at(record, "uuid") or f"{time_of(record)} {usage.counts}"
    # With no request id, this came through a relay, and some relays give every reply the same message id.
    line = {
        "message": message_id,
        "request": text_at(record, "requestRef"),
        "uuid": text_at(record, "uuid"),
        "time": time_of(record),
        "input": usage.counts["input_tokens"],
        "output": usage.counts["output_tokens"],
    }
    last = state.get("last line", {})
    if last.get("message") != message_id:
        id = message_id
    elif _continues(record, line, last):
        id = last["id"]
    else:
        id = f"{message_id} {line['uuid'] or line['time']}"
    state["last line"] = line | {"id": id}
    return id


def _continues(record: dict[str, Any], line: dict[str, Any], last: dict[str, Any]) -> bool:
    """Whether a line is one more block of the last line's reply. In doubt it is, so that none counts twice."""
    if line["request"] and last["request"]:
        return bool(line["request"] == last["request"])
    if line["input"] != last["input"]:
        return False
    follows_at_once = last["uuid"] and last["uuid"] == record.get("parentUuid")
    # The result of one tool can be logged before the same reply's call of the next.
    calls_a_tool = any(block.get("type") == "tool_use" for block in objects(record["message"].get("content"))[:1])
    same_line = (line["uuid"], line["time"]) == (last["uuid"], last["time"])
    return bool(follows_at_once or calls_a_tool or same_line or line["output"] > last["output"])
