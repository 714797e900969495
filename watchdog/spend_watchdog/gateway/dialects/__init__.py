"""The APIs that a gateway speaks. A config imports this, so nothing here may import aiohttp."""

import re

from spend_watchdog.gateway.dialects import anthropic, gemini, openai
from spend_watchdog.gateway.dialects.base import Dialect

DIALECTS: dict[str, Dialect] = {
    "openai": openai.OpenAI(),
    "anthropic": anthropic.Anthropic(),
    "gemini": gemini.Gemini(),
}


def metering(path: str) -> Dialect | None:
    """The dialect that meters a POST to this path. It need not be the upstream's own: a router speaks several."""
    return next((dialect for dialect in DIALECTS.values() if re.search(dialect.metered, path)), None)


def is_free(host_and_path: str) -> bool:
    """Whether a POST to it costs nothing."""
    return any(re.search(dialect.free, host_and_path) for dialect in DIALECTS.values())
