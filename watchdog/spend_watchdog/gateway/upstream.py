"""The one place that requests are sent to."""

import os
import ssl
from contextlib import suppress
from functools import cache
from typing import Literal, cast

import aiohttp
import httpx2
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from spend_watchdog.clients.proxies import proxy_for
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE
from spend_watchdog.gateway import errors
from spend_watchdog.gateway.bodies import LARGEST_BODY, Body
from spend_watchdog.gateway.calls import ProxySettings
from spend_watchdog.gateway.dialects import DIALECTS
from spend_watchdog.gateway.errors import Rejection
from spend_watchdog.gateway.replies import ENCODINGS

HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding"}
    | {"upgrade"}
)
# A compressed request has been unpacked by now.
_NOT_FORWARDED = HOP_BY_HOP | {"host", "expect", "content-length", "content-encoding", "accept-encoding"}
_TIMEOUT = aiohttp.ClientTimeout(connect=30, sock_read=30 * MINUTE)  # A model may think for long, in silence.
# Where the agent itself would have found the user's own authorities, besides SSL_CERT_FILE and SSL_CERT_DIR.
_AUTHORITIES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE")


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


class NotUpgraded(Exception):
    """The provider refused a WebSocket. The agent should see how: after a 426, for one, Codex turns to HTTP."""

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self.reply = reply


class ProviderSocket(aiohttp.ClientWebSocketResponse[Literal[False]]):
    @property
    def headers(self) -> CIMultiDict[str]:
        """Those of its handshake that are meant for the agent."""
        return _without_handshake(self._response.headers)


class Upstream:
    def __init__(self, settings: ProxySettings) -> None:
        self._base = URL(settings.base_url)
        self._base_path = self._base.raw_path.rstrip("/")
        self._dialect = None if settings.intercepted else DIALECTS[settings.api]  # What adjusts paths, if anything.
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
            ws_response_class=ProviderSocket,  # type: ignore[arg-type]  # aiohttp's hint allows only decoded text.
        )

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def send(self, request: web.BaseRequest, body: Body, *, unpacked: bool = False) -> aiohttp.ClientResponse:
        """`unpacked` asks for a reply that is not compressed."""
        headers = without(request.headers, _NOT_FORWARDED)
        accepted = "" if unpacked else request.headers.get("Accept-Encoding", "")
        headers["Accept-Encoding"] = ", ".join(name for name in ENCODINGS if name in accepted) or "identity"
        if body.data:
            headers["Content-Length"] = str(len(body.data))
        try:
            return await self._session.request(
                request.method,
                self._url(request),
                headers=headers,
                data=body.payload() or None,
                allow_redirects=False,
                middlewares=(),
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError) as error:
            raise NeverSent(errors.UNREACHABLE, f"cannot reach {self._name}: {_why(error)}") from None
        except aiohttp.ClientError as error:
            raise Rejection(errors.UNREACHABLE, f"{self._name} did not answer: {_why(error)}") from None

    async def connect(self, request: web.BaseRequest) -> ProviderSocket:
        headers = _without_handshake(request.headers)
        offered = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
        try:
            socket = await self._session.ws_connect(
                self._url(request), headers=headers, protocols=offered, max_msg_size=LARGEST_BODY, decode_text=False
            )
        except aiohttp.ClientError as error:
            raise Rejection(errors.UNREACHABLE, f"{self._name} opened no WebSocket: {_why(error)}") from None
        return cast(ProviderSocket, socket)

    def _url(self, request: web.BaseRequest) -> URL:
        asked, path = request.rel_url, request.rel_url.raw_path
        if self._dialect:
            path = path.removeprefix("/v1") if path.startswith("/v1/v1/") else path
            if not (self._base_path and path.startswith(self._base_path + "/")):
                path = self._dialect.upstream_path(path, self._base_path)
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
            if response.status >= 400:
                raise NotUpgraded(response)
            response.close()
            raise Rejection(errors.UNREACHABLE, f"{self._name} answered the WebSocket with HTTP {response.status}")
        return response


def without(headers: CIMultiDictProxy[str], names: frozenset[str]) -> CIMultiDict[str]:
    return CIMultiDict([header for header in headers.items() if header[0].lower() not in names])


def _without_handshake(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    return without(headers, _NOT_FORWARDED | {name for name in map(str.lower, headers) if "sec-websocket-" in name})


def _why(error: aiohttp.ClientError) -> str:
    # The text of a response error quotes the URL, and a proxy's URL may hold a password.
    return safe(error.message if isinstance(error, aiohttp.ClientResponseError) else str(error), 200)
