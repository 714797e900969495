"""Why the gateway answers a request itself. Each dialect puts that in its own shape."""

from collections.abc import Mapping
from typing import NamedTuple


class Kind(NamedTuple):
    status: int
    code: str


# Not the 429 that OpenAI sends for this: frameworks retry a 429 whatever its headers say.
EXHAUSTED = Kind(402, "budget_exhausted")
TOO_LONG = Kind(400, "context_length_exceeded")
MALFORMED = Kind(400, "invalid_request")
FORBIDDEN = Kind(403, "not_allowed")
TOO_LARGE = Kind(413, "request_too_large")
TOO_SLOW = Kind(408, "request_timeout")
UNREACHABLE = Kind(502, "upstream_unreachable")
PASSING = (TOO_SLOW, UNREACHABLE)  # Another try may succeed.


class Rejection(Exception):
    def __init__(self, kind: Kind, reason: str) -> None:
        super().__init__(f"spend-watchdog: {reason}")
        self.kind = kind

    def status_for(self, headers: Mapping[str, str]) -> int:
        """Codex retries every other status for a while, but shows the message of a 400 at once."""
        is_codex = headers.get("originator", "").lower().startswith("codex")
        return 400 if is_codex and self.kind in (EXHAUSTED, FORBIDDEN) else self.kind.status


def exhausted(reason: str) -> Rejection:
    return Rejection(EXHAUSTED, f"budget exhausted: {reason}")
