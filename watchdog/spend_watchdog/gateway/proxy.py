"""One request's way through the gateway: described, admitted, forwarded, settled."""

import asyncio
from typing import NamedTuple

from aiohttp import web

from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE
from spend_watchdog.gateway import dialects, errors, requests
from spend_watchdog.gateway.bodies import Body, Room
from spend_watchdog.gateway.bridge import Bridge
from spend_watchdog.gateway.calls import Call, ProxySettings, Settlement, Ticket
from spend_watchdog.gateway.dialects.base import Dialect
from spend_watchdog.gateway.errors import Rejection
from spend_watchdog.gateway.metering import Metering
from spend_watchdog.gateway.relay import Relay
from spend_watchdog.gateway.replies import Tap
from spend_watchdog.gateway.upstream import NeverSent, NotUpgraded, Upstream
from spend_watchdog.gateway.websocket import MeteredSocket, Socket

# A provider finishes and bills a plain call whose client has gone, so its true cost is worth waiting for.
_WAIT_AFTER_HANG_UP = MINUTE


class _Outgoing(NamedTuple):
    """A request that is ready to be admitted and sent."""

    call: Call
    dialect: Dialect
    body: Body
    stream: bool
    asking_for_usage: Body | None  # The body with that added, if the agent did not ask for it.


class Proxy:
    def __init__(self, settings: ProxySettings, bridge: Bridge) -> None:
        self._bridge = bridge
        self._dialect = dialects.DIALECTS[settings.api]
        self._metering = Metering(settings, bridge)
        self._room = Room()
        self._asks_for_usage = self._metering.provider != "openrouter"  # It always reports usage.
        self.upstream = Upstream(settings)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, body = request.path.rstrip("/"), Body(self._room)
        dialect = dialects.metering(path) if request.method == "POST" else None
        try:
            return await self._dispatch(request, path, dialect, body)
        except Rejection as rejection:
            retry = {"x-should-retry": "true" if rejection.kind in errors.PASSING else "false"}
            error = (dialect or self._dialect).error(rejection)
            return web.json_response(error, status=rejection.status_for(request.headers), headers=retry)
        finally:
            body.release()

    async def _dispatch(
        self, request: web.BaseRequest, path: str, dialect: Dialect | None, body: Body
    ) -> web.StreamResponse:
        if not request.path.startswith("/") or {".", ".."} & set(path.split("/")):
            raise Rejection(errors.MALFORMED, "the path must start with / and hold no . or .. segment")
        if request.headers.get("Sec-Fetch-Site") == "cross-site":
            # A call that is too large trips a rule before any key is checked, and any page may post to loopback.
            raise Rejection(errors.FORBIDDEN, "the gateway takes no calls from other sites' web pages")
        if request.method == "GET" and path in ("/budget", "/v1/budget"):
            return await self._budget(request)
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return await self._websocket(request, path)
        await body.read(request)
        await self._bridge.give_way()
        if dialect:
            if outgoing := self._prepare(request, path, dialect, body):
                return await self._meter(request, outgoing)
            await self._metering.let_unmetered(request, "a background response")
        elif request.method == "POST" and not dialects.is_free(f"{self._metering.host}{path}"):
            await self._metering.let_unmetered(request, f"POST {request.path}")
        return await Relay(request, await self.upstream.send(request, body)).run()

    def _prepare(self, request: web.BaseRequest, path: str, dialect: Dialect, body: Body) -> _Outgoing | None:
        """None for a call whose reply will not show its usage. The parsed body is not kept beyond this."""
        fields = requests.parsed_request(body.data)
        if self._metering.cut_tool_output(dialect, fields):
            body.data = requests.encoded(fields)
        asked = dialect.describe(path, fields)
        if asked.background and not asked.stream:
            return None
        call = self._metering.describe(request, asked, body.data)
        asking = None
        if self._asks_for_usage and dialect.ask_for_usage(path, fields):
            asking = Body(self._room, requests.encoded(fields))
        return _Outgoing(call, dialect, body, asked.stream, asking)

    async def _meter(self, request: web.BaseRequest, outgoing: _Outgoing) -> web.StreamResponse:
        call = outgoing.call
        if handler := asyncio.current_task():  # It ends when the agent has been sent its reply.
            handler.add_done_callback(lambda _: self._bridge.flush())
        exchange = self._exchange(request, outgoing, await self._bridge.admit(call))
        if outgoing.stream and not call.background:
            return await exchange  # A hang-up cancels this, which ends the generation too.
        task = asyncio.create_task(exchange)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not call.background:  # That one is read to its end, however long it takes.
                asyncio.get_running_loop().call_later(_WAIT_AFTER_HANG_UP, task.cancel)
            raise

    async def _exchange(self, request: web.BaseRequest, outgoing: _Outgoing, ticket: Ticket) -> web.StreamResponse:
        # Unless more is learnt, it may have been billed.
        settlement: Settlement | None = Settlement(reported=False, answered=False)
        try:
            relay, hide_usage = await self._send(request, outgoing)
            reply = relay.reply
            if reply.status >= 300:
                settlement = None
                return await relay.run()
            # Some upstreams, ChatGPT's among them, may not say what type a stream is.
            stream = "event-stream" in reply.content_type or (outgoing.stream and "Content-Type" not in reply.headers)
            tap = Tap(outgoing.dialect, ticket.call, reply.headers, stream=stream, hide_usage=hide_usage)
            try:
                return await relay.run(tap)
            finally:
                settlement = self._metering.finish(tap, answered=relay.heard and not relay.broken)
        except NeverSent:
            settlement = None
            raise
        finally:
            self._bridge.settle(ticket, settlement)

    async def _send(self, request: web.BaseRequest, outgoing: _Outgoing) -> tuple[Relay, bool]:
        """The reply, and whether it will hold usage that the agent did not ask for."""
        if outgoing.asking_for_usage:
            relay = Relay(request, await self.upstream.send(request, outgoing.asking_for_usage, unpacked=True))
            outgoing.asking_for_usage.discard()
            if not await relay.complains_of(b"stream_options", b"include_usage"):
                outgoing.body.discard()
                return relay, True
        relay = Relay(request, await self.upstream.send(request, outgoing.body))
        if outgoing.asking_for_usage and relay.reply.ok:
            self._asks_for_usage = False  # This upstream does not know the option.
        return relay, False

    async def _websocket(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        if (origin := request.headers.get("Origin")) and request.headers.get("User-Agent", "").startswith("Mozilla"):
            # Browsers do not say of a WebSocket whether it is for another site.
            raise Rejection(errors.FORBIDDEN, f"the gateway takes no WebSocket from the web page {safe(origin, 100)}")
        socket: Socket
        if path.endswith("/responses"):
            socket = MeteredSocket(request, self._metering)
        else:
            call = await self._metering.let_unmetered(request, f"a WebSocket to {request.path}")
            socket = Socket(request, self._metering, call)
        try:
            return await socket.run(await self.upstream.connect(request), self._room)
        except NotUpgraded as answer:
            return await Relay(request, answer.reply).run()

    async def _budget(self, request: web.BaseRequest) -> web.Response:
        model, key = safe(request.query.get("model", ""), 200), self._metering.key(request)
        return web.json_response(await self._bridge.budget(Call(self._bridge.source, model=model, key=key)))
