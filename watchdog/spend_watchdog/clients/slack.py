"""Slack, through its SDK. Call these with `children.call`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import conceal, safe

_TIMEOUT = 10
_PASSING = ("ratelimited", "internal_error", "fatal_error", "service_unavailable", "request_timeout")
# With formatting off and three characters escaped, nothing in the text is a mention, a link or a style.
_PLAIN: dict[str, Any] = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}

Blocks = list[dict[str, Any]]


def answer_privately(response_url: str, text: str) -> None:
    """To whoever pressed a button or typed a command, leaving the message as it is."""
    post_to_webhook(response_url, text, response_type="ephemeral", replace_original=False)


def post_to_webhook(url: str, text: str, **more: object) -> None:
    from slack_sdk.webhook import WebhookClient

    path = urlsplit(url).path
    for secret in (path, path.rpartition("/")[2]):  # Here, before an answer that quotes one is cut short.
        conceal(secret)
    # No retry handlers: the outbox retries, and the SDK's own would send duplicates.
    client = WebhookClient(url, timeout=_TIMEOUT, retry_handlers=[])
    try:
        reply = client.send_dict({"text": text, **_PLAIN, **more})
    except OSError as error:
        raise Failure(f"connection to Slack failed: {error}") from None
    said = str(reply.body).strip()
    if said.startswith("<"):
        said = "an HTML page"
    if reply.status_code != 200 or said == "an HTML page":
        raise _failure(reply.status_code, said, reply.headers, permanent=400 <= reply.status_code < 500)


def post_as_bot(base_url: str, token: str, channel: str, text: str, blocks: Blocks | None = None) -> None:
    with _client(base_url, token) as client:
        client.chat_postMessage(channel=channel, text=text, blocks=blocks, **_PLAIN)


def update(base_url: str, token: str, channel_id: str, ts: str, text: str, blocks: Blocks) -> None:
    with _client(base_url, token) as client:
        # Unlike a post, an edit looks for names and links in its text unless it is told not to.
        client.chat_update(channel=channel_id, ts=ts, text=text, blocks=blocks, parse="none")


def socket_url(base_url: str, app_token: str) -> str:
    """Good for one connection, and a secret. Asking for it opens nothing."""
    with _client(base_url, None) as client:
        url = client.apps_connections_open(app_token=app_token).get("url")
    if not isinstance(url, str):
        raise Failure("Slack answered without a socket's address")
    return url


@contextmanager
def _client(base_url: str, token: str | None) -> Iterator[Any]:
    from slack_sdk import WebClient
    from slack_sdk.errors import SlackApiError

    client = WebClient(token, base_url=base_url.rstrip("/") + "/", timeout=_TIMEOUT, retry_handlers=[])
    try:
        yield client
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
