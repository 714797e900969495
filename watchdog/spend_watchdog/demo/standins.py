"""Just enough of OpenAI, Slack and Twilio for the real daemon to talk to."""

import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs

from spend_watchdog.demo.loopback import Request, Response

# One call of the fast loop: $0.845.
MODEL = "gpt-4-turbo"
INPUT_TOKENS = 80_000
OUTPUT_TOKENS = 1_500

_WIDTHS = {"1m": 60, "1h": 3600, "1d": 86400}


class OpenAIStandIn:
    """Bills every chat completion as a call of the fast loop, and reports it `delay` seconds later."""

    def __init__(self, now: Callable[[], float] = time.time, delay: float = 0) -> None:
        self.now = now
        self.delay = delay
        self.calls: list[float] = []

    def __call__(self, request: Request) -> Response:
        if request.path.endswith("/chat/completions"):
            self.calls.append(self.now())
            return Response(self._completion())
        if "/organization/usage/" in request.path:
            return Response(self.usage_page(request.path.rpartition("/")[2], request.query))
        return Response({"error": {"message": "no such route"}}, 404)

    def usage_page(self, kind: str, query: dict[str, list[str]]) -> dict[str, Any]:
        asked = {name: values[0] for name, values in query.items()}
        width, limit = _WIDTHS[asked.get("bucket_width", "1d")], int(asked.get("limit", 7))
        first = int(asked.get("page", asked["start_time"])) // width * width
        starts = range(first, int(min(float(asked.get("end_time", "inf")), self.now() + 1)), width)
        rows = self.rows(kind, width)
        return {
            "object": "page",
            "data": [
                {"object": "bucket", "start_time": start, "end_time": start + width, "results": rows.get(start, [])}
                for start in starts[:limit]
            ],
            "has_more": len(starts) > limit,
            "next_page": str(starts[limit]) if len(starts) > limit else None,
        }

    def rows(self, kind: str, width: int) -> dict[int, list[dict[str, Any]]]:
        """By the start of their bucket."""
        known = self.now() - self.delay
        counts = Counter(int(at // width * width) for at in self.calls[:] if at <= known and kind == "completions")
        return {start: [fast_loop_row(count)] for start, count in counts.items()}

    def _completion(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": "Let me verify that once more."}
        return {
            "id": f"chatcmpl-{len(self.calls)}",
            "object": "chat.completion",
            "created": int(self.now()),
            "model": MODEL,
            "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
            "usage": {
                "prompt_tokens": INPUT_TOKENS,
                "completion_tokens": OUTPUT_TOKENS,
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            },
        }


def fast_loop_row(calls: int) -> dict[str, Any]:
    return {
        "object": "organization.usage.completions.result",
        "input_tokens": calls * INPUT_TOKENS,
        "output_tokens": calls * OUTPUT_TOKENS,
        "num_model_requests": calls,
        "project_id": "proj_research",
        "api_key_id": "key_research",
        "model": MODEL,
        "batch": False,
        "service_tier": "default",
    }


class SlackStandIn:
    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    def __call__(self, request: Request) -> Response:
        self.messages.append(json.loads(request.body))
        return Response({"ok": True, "ts": "1.0"} if request.path.endswith("chat.postMessage") else b"ok")


class TwilioStandIn:
    def __init__(self) -> None:
        self.texts: list[dict[str, str]] = []
        self.final: dict[str, Any] = {"status": "delivered", "error_code": None}

    def __call__(self, request: Request) -> Response:
        if request.method == "GET":
            return Response({"sid": request.path.rpartition("/")[2].removesuffix(".json"), **self.final})
        self.texts.append({name: values[0] for name, values in parse_qs(request.body.decode()).items()})
        return Response({"sid": f"SM{len(self.texts):032x}", "status": "queued"}, 201)
