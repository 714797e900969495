"""The cost that a biller states in a reply's usage. Routers add it to whichever API they serve."""

from typing import Any

from spend_watchdog.clients.usage.fields import ELSEWHERE, FREE, Table, as_object, number
from spend_watchdog.core.units import DOLLAR

_DEAREST_CALL = 10_000 * DOLLAR
# Micro-dollars for one of each field's unit.
_SCALES = {
    "cost": DOLLAR,  # OpenRouter, Perplexity
    "cost_in_usd_ticks": DOLLAR / 10**10,  # xAI
    "estimated_cost": DOLLAR,  # DeepInfra
}

COST_FIELDS: Table = {
    **dict.fromkeys(_SCALES, ELSEWHERE),
    "is_byok": ELSEWHERE,
    "cost_details": {
        "upstream_inference_cost": ELSEWHERE,
        "upstream_inference_prompt_cost": FREE,
        "upstream_inference_completions_cost": FREE,
        "upstream_inference_input_cost": FREE,
        "upstream_inference_output_cost": FREE,
        "server_tool_cost": FREE,
    },
}


def stated_cost(usage: dict[str, Any], unknown: list[str]) -> int | None:
    """In micro-dollars. One that makes no sense is added to `unknown`, so that the counts are priced instead."""
    for field, scale in _SCALES.items():
        if (value := usage.get(field)) is None:
            continue
        cost = _micros(value.get("total_cost") if isinstance(value, dict) else value, scale)
        upstream = _micros(as_object(usage.get("cost_details")).get("upstream_inference_cost"), DOLLAR)
        if cost is None:
            unknown.append(f"usage.{field}")
        elif usage.get("is_byok") or (upstream and not cost):
            # With the user's own provider key, the cost is only the router's fee, and the provider bills the rest.
            return cost + upstream if upstream else None
        else:
            return cost
    return None


def _micros(value: object, scale: float) -> int | None:
    amount = number(value)
    return round(amount * scale) if amount is not None and 0 <= amount * scale <= _DEAREST_CALL else None
