"""JSON over HTTP, with a true deadline and errors that name the cause."""

import asyncio
import json
import socket
import ssl
import time
from collections.abc import Coroutine, Mapping
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, NamedTuple, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import duration
from spend_watchdog.host.threads import spawn

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

_LARGEST_REPLY = 64 * 1024 * 1024


class HttpFailure(Failure):
    """The peer answered, with an error status."""

    def __init__(self, reason: str, status: int, retry_after: float = 0) -> None:
        super().__init__(reason, permanent=status in (401, 403), retry_after=retry_after)
        self.status = status


class Answer(NamedTuple):
    peer: str
    body: bytes
    date: float | None  # By the peer's own clock.

    def parsed(self, model: type[Model]) -> Model:
        try:
            return model.model_validate_json(self.body)
        except ValidationError as failed:
            error = failed.errors()[0]
        if error["type"] == "json_invalid":
            what = "an HTML page" if self.body.lstrip().startswith(b"<") else "something that is not JSON"
            raise Failure(f"{self.peer} answered with {what}. Check base_url, and any proxy in between")
        where = ".".join(map(str, error["loc"])) or "the reply"
        raise Failure(f"{self.peer} answered in an unexpected form: {where}: {error['msg']}")


def request(
    peer: str,
    method: str,
    url: str,
    *,
    deadline: float,
    headers: Mapping[str, str] | None = None,
    params: Mapping[str, Any] | None = None,
    body: object = None,
) -> Answer:
    """A successful answer. Errors name `peer` and never the URL, which may be a secret."""

    async def exchange() -> tuple[httpx2.Response, bytes]:
        # A client's own timeouts start afresh at each byte, so a dripping peer could hold it for ever.
        async with (
            asyncio.timeout(deadline),
            httpx2.AsyncClient(verify=tls(), timeout=None) as client,
            client.stream(method, url, headers=headers, params=params, json=body) as response,
        ):
            content = bytearray()
            async for chunk in response.aiter_bytes():
                content += chunk
                if len(content) > _LARGEST_REPLY:
                    raise Failure(f"{peer} sent a reply of over 64 MB")
            return response, bytes(content)

    try:
        response, content = run(exchange())
    except TimeoutError:
        raise Failure(f"{peer} timed out: no full answer within {duration(deadline)}") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise Failure(f"connection to {peer} failed: {str(error) or type(error).__name__}") from None
    if not response.is_success:
        said = _complaint(content) or response.reason_phrase
        wait = retry_after(response.headers.get("retry-after"))
        raise HttpFailure(f"{peer} answered HTTP {response.status_code}: {said}", response.status_code, wait)
    return Answer(peer, content, _http_date(response.headers.get("date")))


def run(main: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, but a resolver that never answers holds up neither its return nor the program's exit."""
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(main)


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(
        self, host: Any, port: Any, *, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> Any:
        """A lookup cannot be interrupted. asyncio's own thread pool would be waited for; a daemon thread is not."""
        return await asyncio.wrap_future(spawn(lambda: socket.getaddrinfo(host, port, family, type, proto, flags)))


def retry_after(header: str | None) -> float:
    """Seconds to wait, from either form of the header."""
    if header and header.replace(".", "", 1).isdecimal():
        return float(header)
    return max(0, (_http_date(header) or 0) - time.time())


def _http_date(header: str | None) -> float | None:
    try:
        return parsedate_to_datetime(header).timestamp() if header else None
    except ValueError:
        return None


def _complaint(content: bytes) -> str:
    try:
        error = json.loads(content)["error"]
        return safe(str(error["message"] if isinstance(error, dict) else error), 300)
    except (ValueError, LookupError, TypeError):
        return ""


@cache
def tls() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
