"""Slack, through its SDK. Call these with `children.call`."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import conceal, safe

_TIMEOUT = 10
_PASSING = ("ratelimited", "internal_error", "fatal_error", "service_unavailable", "request_timeout")
# With formatting off and three characters escaped, nothing in the text is a mention, a link or a style.
_PLAIN: dict[str, Any] = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}


def post_to_webhook(url: str, text: str) -> None:
    from slack_sdk.webhook import WebhookClient

    path = urlsplit(url).path
    for secret in (path, path.rpartition("/")[2]):  # Here, before an answer that quotes one is cut short.
        conceal(secret)
    # No retry handlers: the outbox retries, and the SDK's own would send duplicates.
    client = WebhookClient(url, timeout=_TIMEOUT, retry_handlers=[])
    try:
        reply = client.send_dict({"text": text, **_PLAIN})
    except OSError as error:
        raise Failure(f"connection to Slack failed: {error}") from None
    said = str(reply.body).strip()
    if said.startswith("<"):
        said = "an HTML page"
    if reply.status_code != 200 or said == "an HTML page":
        raise _failure(reply.status_code, said, reply.headers, permanent=400 <= reply.status_code < 500)


def post_as_bot(base_url: str, token: str, channel: str, text: str) -> None:
    from slack_sdk import WebClient
    from slack_sdk.errors import SlackApiError

    client = WebClient(token, base_url=base_url.rstrip("/") + "/", timeout=_TIMEOUT, retry_handlers=[])
    try:
        client.chat_postMessage(channel=channel, text=text, **_PLAIN)
    except OSError as error:
        raise Failure(f"connection to Slack failed: {error}") from None
    except SlackApiError as error:
        reply = error.response
        if isinstance(reply, dict):
            raise _failure(reply["status"], "something that is not JSON", reply["headers"], False) from None
        code = str(reply.get("error") or "")
        # Slack's own refusals are one word. Anything else came from something in between.
        refused = code.isidentifier() and code not in _PASSING and reply.status_code < 500
        said = code if code.isidentifier() else "something that is not JSON"
        raise _failure(reply.status_code, said, reply.headers, refused) from None


def _failure(status: int, said: str, headers: Mapping[str, Any], permanent: bool) -> Failure:
    wait = next((str(value) for name, value in headers.items() if name.lower() == "retry-after"), "")
    return Failure(
        f"Slack answered HTTP {status}: {safe(said, 200)}",
        permanent=permanent and status not in (408, 429),
        retry_after=int(wait) if wait.isdecimal() else 0,
    )
