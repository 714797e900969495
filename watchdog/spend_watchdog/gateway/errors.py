"""Why the gateway answers a request itself. Each dialect puts that in its own shape."""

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
UNREACHABLE = Kind(502, "upstream_unreachable")


class Rejection(Exception):
    def __init__(self, kind: Kind, reason: str) -> None:
        super().__init__(f"spend-watchdog: {reason}")
        self.kind = kind
