"""The one place that requests are sent to, and the relaying of what comes back."""

import asyncio
import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE
from spend_watchdog.gateway import errors
from spend_watchdog.gateway.dialects.base import Dialect
from spend_watchdog.gateway.errors import Rejection
from spend_watchdog.gateway.replies import ENCODINGS

LARGEST_BODY = 64_000_000

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding"}
    | {"upgrade"}
)
# The server has already unpacked a compressed request.
_NOT_FORWARDED = _HOP_BY_HOP | {"host", "expect", "content-length", "content-encoding", "accept-encoding"}
_TIMEOUT = aiohttp.ClientTimeout(connect=30, sock_read=30 * MINUTE)  # A model may think for long, in silence.
# Where the agent itself would have found the user's own authorities, besides SSL_CERT_FILE and SSL_CERT_DIR.
_AUTHORITIES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE")


def proxy_for(url: URL) -> URL | None:
    """The user's own HTTP proxy for this URL, going by the environment."""
    if url.host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = getproxies()
    if not (named := proxies.get(url.scheme) or proxies.get("all")):
        return None
    proxy = URL(named if "://" in named else f"http://{named}")
    # An ALL_PROXY is often for SOCKS, which aiohttp does not speak.
    return proxy if url.scheme in proxies or proxy.scheme in ("http", "https") else None


def verifying_context() -> ssl.SSLContext:
    return _context(os.environ.get("SSL_CERT_FILE"), tuple(filter(None, map(os.environ.get, _AUTHORITIES))))


@cache
def _context(main_file: str | None, more_files: tuple[str, ...]) -> ssl.SSLContext:
    """Loading the authorities is slow, so gateways share them. httpx reads `main_file` from the environment itself."""
    context = httpx2.create_ssl_context()
    for file in more_files:
        with suppress(OSError):
            context.load_verify_locations(file)
    return context


class NeverSent(Rejection):
    """The provider did not get the request, so it cannot have billed it."""


class Upstream:
    def __init__(self, base_url: str, dialect: Dialect) -> None:
        self._base = URL(base_url)
        self._dialect = dialect
        self._name = self._base.host or ""
        # Looked up once: aiohttp's `trust_env` does so for every call, and adds passwords from ~/.netrc.
        self._proxy = proxy_for(self._base)
        self._tls = verifying_context() if self._base.scheme == "https" else None

    async def __aenter__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
            auto_decompress=False,
            timeout=_TIMEOUT,
            proxy=self._proxy,
            middlewares=[self._stay_here],
        )

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def send(self, request: web.BaseRequest, body: bytes) -> aiohttp.ClientResponse:
        headers = _without(request.headers, _NOT_FORWARDED)
        accepted = request.headers.get("Accept-Encoding", "")
        headers["Accept-Encoding"] = ", ".join(name for name in ENCODINGS if name in accepted) or "identity"
        try:
            return await self._session.request(
                request.method, self._url(request), headers=headers, data=body or None, allow_redirects=False
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError) as error:
            raise NeverSent(errors.UNREACHABLE, f"cannot reach {self._name}: {_why(error)}") from None
        except aiohttp.ClientError as error:
            raise Rejection(errors.UNREACHABLE, f"{self._name} did not answer: {_why(error)}") from None

    async def tunnel(self, request: web.BaseRequest) -> web.StreamResponse:
        """Pass a WebSocket through."""
        headers = _without(request.headers, _NOT_FORWARDED | {h.lower() for h in request.headers if _is_handshake(h)})
        offered = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
        try:
            far = await self._session.ws_connect(
                self._url(request), headers=headers, protocols=offered, max_msg_size=LARGEST_BODY
            )
        except aiohttp.ClientError as error:
            raise Rejection(errors.UNREACHABLE, f"{self._name} opened no WebSocket: {_why(error)}") from None
        async with far:
            near = web.WebSocketResponse(protocols=[far.protocol] if far.protocol else (), max_msg_size=LARGEST_BODY)
            await near.prepare(request)
            await asyncio.gather(_pump(near, far), _pump(far, near))
        return near

    def _url(self, request: web.BaseRequest) -> URL:
        asked, base = request.rel_url, self._base.raw_path.rstrip("/")
        path = (
            asked.raw_path
            if asked.raw_path.startswith(base + "/")
            else self._dialect.upstream_path(asked.raw_path, base)
        )
        return URL.build(
            scheme=self._base.scheme,
            authority=self._base.raw_authority,
            path=path,
            query_string=asked.raw_query_string,
            encoded=True,
        )

    async def _stay_here(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """`ws_connect` cannot be told not to follow a redirect."""
        response = await send(request)
        if "Upgrade" in request.headers and response.status != 101:
            response.close()
            raise Rejection(errors.UNREACHABLE, f"{self._name} answered the WebSocket with HTTP {response.status}")
        return response


class Relay:
    """Hands one reply to the agent, chunk by chunk as it arrives."""

    def __init__(self, request: web.BaseRequest, reply: aiohttp.ClientResponse) -> None:
        self._request = request
        self._reply = reply
        headers = _without(reply.headers, _HOP_BY_HOP)
        self.response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)
        self.heard = False  # The agent was still there when the reply began.
        self.broken = False  # The provider broke it off.

    async def run(self, watch: Callable[[bytes], None] = lambda chunk: None) -> None:
        """An agent that hangs up does not end this: cancel it, if the rest of the reply is not wanted."""
        async with self._reply:
            with suppress(ConnectionError):
                await self.response.prepare(self._request)
                self.heard = True
            try:
                async for chunk in self._reply.content.iter_any():
                    watch(chunk)
                    if self.heard:
                        with suppress(ConnectionError):
                            await self.response.write(chunk)
            except aiohttp.ClientError:
                self.broken = True
                if transport := self._request.transport:
                    transport.close()  # A proper ending would pass half a reply off as a whole one.


_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: _Socket, sink: _Socket) -> None:
    with suppress(ConnectionError):
        async for message in source:
            if message.type == aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type == aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    await sink.close()


def _without(headers: CIMultiDictProxy[str], names: frozenset[str]) -> CIMultiDict[str]:
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in names)


def _is_handshake(header: str) -> bool:
    return header.lower().startswith("sec-websocket-")


def _why(error: aiohttp.ClientError) -> str:
    # The text of a response error quotes the URL, and a proxy's URL may hold a password.
    return safe(error.message if isinstance(error, aiohttp.ClientResponseError) else str(error), 200)
