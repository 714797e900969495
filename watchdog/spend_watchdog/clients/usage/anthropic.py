"""Anthropic's Messages API. Claude Code's logs and the organization's usage report have the same counts."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from spend_watchdog.clients.usage.fields import ELSEWHERE, FREE, Table, counts_in, text, tier
from spend_watchdog.clients.usage.report import Report, unpriced
from spend_watchdog.clients.usage.stated import COST_FIELDS, stated_cost
from spend_watchdog.core.usage import Usage, Variant

_TOKENS: Table = {
    "input_tokens": "uncached",
    "cache_read_input_tokens": "read",
    "cache_creation_input_tokens": "written",
    # The same tokens again, by how long they are kept.
    "cache_creation": {"ephemeral_5m_input_tokens": "written 5m", "ephemeral_1h_input_tokens": "written 1h"},
    "output_tokens": "output",
    "output_tokens_details": {"thinking_tokens": FREE},
}
ITERATION: Table = {**_TOKENS, "type": ELSEWHERE, "model": ELSEWHERE}
USAGE: Table = {
    **_TOKENS,
    **COST_FIELDS,
    "server_tool_use": {
        "web_search_requests": "searches",
        "web_fetch_requests": FREE,
        "tool_calls_requested": FREE,  # OpenRouter's own tools, which its stated cost covers.
        "tool_calls_executed": FREE,
    },
    "iterations": ELSEWHERE,
    "service_tier": ELSEWHERE,
    "speed": ELSEWHERE,
    "inference_geo": ELSEWHERE,
    "fallback_credit": FREE,  # Says only whether a discount was given.
    "total_tokens": FREE,  # Added by relays.
}
# A row of the organization's usage report.
ROW: Table = {
    **USAGE,
    "uncached_input_tokens": "uncached",
    **dict.fromkeys(("model", "context_window"), ELSEWHERE),
    **dict.fromkeys(("api_key_id", "workspace_id", "account_id", "service_account_id"), FREE),
}
# The kinds of iteration that write the reply. Any other kind is left out of the reply's own counts.
_REPLYING = ("message", "fallback_message")


class _Iteration(NamedTuple):
    kind: str
    model: str | None
    found: dict[str, int]


def read(reply: Mapping[str, Any], *, model: str | None = None, provider: str | None = None) -> Report:
    """`model` stands in where the reply names none. Raises ValueError for a garbage count."""
    unknown: list[str] = []
    usage = reply.get("usage") or {}
    found = counts_in(usage, USAGE, "usage", unknown)
    own = Usage(text(reply.get("model")) or model, _units(found), provider, _variant(usage))
    if iterations := usage.get("iterations"):
        parts = _split(own, found, _iterations(iterations, own.model, unknown))
    else:
        parts = {"": own}
    stated = stated_cost(usage, unknown)
    notices = unpriced(unknown) if unknown and stated is None else ()
    return Report(tuple(parts.values()), tuple(parts), stated, notices)


def read_row(row: Mapping[str, Any]) -> Report:
    """A row of the organization's usage report. Raises ValueError for a garbage count."""
    unknown: list[str] = []
    counts = _units(counts_in(row, ROW, "usage", unknown))
    return Report((Usage(text(row.get("model")), counts, "anthropic", _variant(row)),), notices=unpriced(unknown))


def _units(found: Mapping[str, int]) -> dict[str, int]:
    """In the pricer's terms, where input includes what was cached. At Anthropic it does not."""
    read, long = found.get("read", 0), found.get("written 1h", 0)
    written = max(found.get("written", 0), found.get("written 5m", 0) + long)
    return {
        "input_tokens": found.get("uncached", 0) + read + written,
        "cache_read_tokens": read,
        "cache_write_tokens": written,
        "cache_write_1h_tokens": long,
        "output_tokens": found.get("output", 0),
        "web_searches": found.get("searches", 0),
    }


def _variant(usage: Mapping[str, Any]) -> Variant:
    found = tier(usage.get("service_tier"))
    if speed := text(usage.get("speed")):
        found += (("speed", speed[:20]),)
    if usage.get("inference_geo") == "us":  # The only region with a price of its own.
        found += (("inference_geo", "us"),)
    return found


def _iterations(entries: object, model: str | None, unknown: list[str]) -> list[_Iteration]:
    if not isinstance(entries, list):
        raise ValueError("usage.iterations is not a list")
    found = [(entry, counts_in(entry, ITERATION, "usage.iterations", unknown)) for entry in entries if entry]
    return [_Iteration(text(e.get("type")) or "message", text(e.get("model")) or model, counts) for e, counts in found]


def _split(own: Usage, found: Mapping[str, int], iterations: list[_Iteration]) -> dict[str, Usage]:
    """The reply's own part, and one for each iteration that is billed beside it, by their names."""
    if len(iterations) == 1 and iterations[0].kind == "message" and iterations[0].found.items() <= found.items():
        return {"": own}  # Most replies are like this, and the sums below would triple the time to read one.
    replying = [each for each in iterations if each.kind in _REPLYING]
    parts = {"": own}
    served: Counter[str] = Counter()
    declined: Counter[str] = Counter()  # By models that handed the request on to a fallback.
    largest = 0
    for index, each in enumerate(iterations):
        counts = _units(each.found)
        if each.kind in _REPLYING:
            if each.model == replying[-1].model:
                served.update(each.found)
                largest = max(largest, counts["input_tokens"])
                continue
            declined.update(each.found)
        name = f"{each.kind.removesuffix('_message')[:40]} {index}"
        # Fast mode is asked of the request's model, and an advisor does not share it.
        context = tuple(pair for pair in own.variant if pair[0] != "speed" or each.kind != "advisor_message")
        parts[name] = Usage(each.model, counts, own.provider, context)
    if replying:
        # Whether or not the reply's own counts include the declined attempts, each token counts once.
        counts = _units((Counter(found) - declined) | served)
        model = replying[-1].model if replying[-1].kind == "fallback_message" else own.model
        parts[""] = own._replace(model=model, counts=counts, request_size=largest or None)
    return parts
