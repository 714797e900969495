"""One request's way through the gateway: described, admitted, forwarded, settled."""

import asyncio
from hashlib import sha256

from aiohttp import web

from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE
from spend_watchdog.core.usage import Variant
from spend_watchdog.gateway import dialects, errors, requests
from spend_watchdog.gateway.bridge import Bridge
from spend_watchdog.gateway.calls import Call, ProxySettings, Settlement, Ticket
from spend_watchdog.gateway.dialects.base import Dialect, Request
from spend_watchdog.gateway.errors import Rejection
from spend_watchdog.gateway.fingerprint import Turns
from spend_watchdog.gateway.replies import Tap, provider_at
from spend_watchdog.gateway.upstream import LARGEST_BODY, NeverSent, Relay, Upstream

# A provider finishes and bills a plain call whose client has gone, so its true cost is worth waiting for.
_WAIT_AFTER_HANG_UP = MINUTE

# Where a provider looks for the key, in order. It ignores the rest, so an agent may put anything in them.
_KEY_HEADERS = {
    "anthropic": ("x-api-key", "Authorization", "api-key"),
    "azure": ("api-key", "x-api-key", "Authorization"),
}


class Proxy:
    def __init__(self, settings: ProxySettings, bridge: Bridge) -> None:
        self._settings = settings
        self._bridge = bridge
        self._provider = provider_at(settings.base_url)
        self._dialect = dialects.DIALECTS[settings.api]
        self._key_headers = _KEY_HEADERS.get(self._provider or settings.api, self._dialect.key_headers)
        self._turns = Turns()
        self.upstream = Upstream(settings.base_url, self._dialect)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        dialect = dialects.metering(request.path.rstrip("/")) if request.method == "POST" else None
        try:
            return await self._dispatch(request, dialect)
        except Rejection as rejection:
            retry = {"x-should-retry": "true" if rejection.kind == errors.UNREACHABLE else "false"}
            error = (dialect or self._dialect).error(rejection)
            return web.json_response(error, status=rejection.kind.status, headers=retry)

    async def _dispatch(self, request: web.BaseRequest, dialect: Dialect | None) -> web.StreamResponse:
        if not request.path.startswith("/") or {".", ".."} & set(request.path.split("/")):
            raise Rejection(errors.MALFORMED, "the path must start with / and hold no . or .. segment")
        if request.headers.get("Sec-Fetch-Site") == "cross-site":
            # A call that is too large trips a rule before any key is checked, and any page may post to loopback.
            raise Rejection(errors.FORBIDDEN, "the gateway takes no calls from other sites' web pages")
        if request.method == "GET" and request.path.rstrip("/") in ("/budget", "/v1/budget"):
            return await self._budget(request)
        if request.headers.get("Upgrade", "").lower() == "websocket":
            await self._let_unmetered(request, f"a WebSocket to {request.path}")
            return await self.upstream.tunnel(request)
        body = await _body(request)
        await self._bridge.give_way()
        if dialect:
            fields = requests.parsed(body)
            asked = dialect.describe(request.path.rstrip("/"), fields)
            if not asked.background or asked.stream:
                call, stream = self._describe(request, asked, body, requests.variant(fields)), asked.stream
                del fields, asked  # A long context is not held twice while the model thinks.
                return await self._meter(request, dialect, body, call, stream=stream)
            await self._let_unmetered(request, "a background response")
        elif request.method == "POST" and not dialects.is_free(request.path.rstrip("/")):
            await self._let_unmetered(request, f"POST {request.path}")
        relay = Relay(request, await self.upstream.send(request, body))
        await relay.run()
        return relay.response

    def _describe(self, request: web.BaseRequest, asked: Request, body: bytes, variant: Variant) -> Call:
        size, most = requests.size(body), self._settings.max_input_tokens
        if most and size > most:
            reason = f"prompt is too long: about {size:,} tokens, and max_input_tokens is {most:,}"
            self._bridge.warn("max_input_tokens", f"{self._refused} a call whose context is over {most:,} tokens")
            if not self._bridge.dry_run:
                raise Rejection(errors.TOO_LONG, reason)
        return Call(
            source=self._bridge.source,
            model=safe(asked.model, 200) if isinstance(asked.model, str) else "",
            size=size,
            max_output=asked.max_output,
            key=self._key(request),
            turn=self._turns.fingerprint(asked),
            provider=self._provider,
            variant=variant,
            cache_writes=requests.cache_writes(body),
            choices=asked.choices,
            background=asked.background,
            stored_input=bool(asked.continues) or requests.refers_to_files(body),
        )

    async def _meter(
        self, request: web.BaseRequest, dialect: Dialect, body: bytes, call: Call, *, stream: bool
    ) -> web.StreamResponse:
        exchange = self._exchange(request, dialect, body, await self._bridge.admit(call))
        if stream and not call.background:
            return await exchange  # A hang-up cancels this, which ends the generation too.
        task = asyncio.create_task(exchange)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not call.background:  # That one is read to its end, however long it takes.
                asyncio.get_running_loop().call_later(_WAIT_AFTER_HANG_UP, task.cancel)
            raise

    async def _exchange(
        self, request: web.BaseRequest, dialect: Dialect, body: bytes, ticket: Ticket
    ) -> web.StreamResponse:
        # Unless more is learnt, it may have been billed.
        settlement: Settlement | None = Settlement(reported=False, answered=False)
        try:
            reply = await self.upstream.send(request, body)
            relay = Relay(request, reply)
            if reply.status >= 300:
                settlement = None
                await relay.run()
                return relay.response
            stream = reply.content_type == "text/event-stream"
            tap = Tap(dialect, ticket.call, reply.headers, stream=stream)
            try:
                await relay.run(tap.feed)
            finally:
                settlement = tap.finish(answered=relay.heard and not relay.broken)
                self._turns.remember(tap.reply)
                for notice in tap.notices:
                    self._bridge.warn(notice.key, notice.text)
            return relay.response
        except NeverSent:
            settlement = None
            raise
        finally:
            self._bridge.settle(ticket, settlement)

    async def _let_unmetered(self, request: web.BaseRequest, what: str) -> None:
        """If it is allowed at all, it counts as a call that costs nothing, and a stop holds it too."""
        what = safe(what, 100)
        if self._settings.allow_unmetered:
            self._bridge.warn("unmetered", f"{what} cannot be metered, so what it costs is not counted")
        else:
            self._bridge.warn("unmetered", f"{self._refused} {what}, which may cost money and cannot be metered")
            if not self._bridge.dry_run:
                how = "set allow_unmetered: true, or give exec --allow-unmetered"
                raise Rejection(errors.FORBIDDEN, f"{what} may cost money and cannot be metered. To allow it, {how}")
        ticket = await self._bridge.admit(Call(self._bridge.source, max_output=0, key=self._key(request)))
        self._bridge.settle(ticket, Settlement())

    async def _budget(self, request: web.BaseRequest) -> web.Response:
        call = Call(self._bridge.source, model=safe(request.query.get("model", ""), 200), key=self._key(request))
        return web.json_response(await self._bridge.budget(call))

    def _key(self, request: web.BaseRequest) -> str:
        for name in self._key_headers:
            if key := request.headers.get(name, "").rpartition(" ")[2]:
                return sha256(key.encode(errors="replace")).hexdigest()[:16]
        return ""

    @property
    def _refused(self) -> str:
        return "would have refused" if self._bridge.dry_run else "refused"


async def _body(request: web.BaseRequest) -> bytes:
    too_large = Rejection(errors.TOO_LARGE, f"the request is over the gateway's limit of {LARGEST_BODY // 10**6} MB")
    if (request.content_length or 0) > LARGEST_BODY:
        raise too_large
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, length = [], 0
    try:
        async for chunk in request.content.iter_any():
            if (length := length + len(chunk)) > LARGEST_BODY:
                raise too_large
            chunks.append(chunk)
    except web.RequestPayloadError:
        raise Rejection(errors.MALFORMED, "the request's body is cut short or wrongly encoded") from None
    return b"".join(chunks)
