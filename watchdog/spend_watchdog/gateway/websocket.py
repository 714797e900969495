"""WebSockets. On one to OpenAI's Responses API, each `response.create` frame is a call like any other."""

import asyncio
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import dataclass, replace

from aiohttp import WSCloseCode, WSMessage, WSMsgType, web

from spend_watchdog.clients.usage.fields import as_object, text
from spend_watchdog.gateway import errors, requests
from spend_watchdog.gateway.bodies import LARGEST_BODY, Frames, Room
from spend_watchdog.gateway.bridge import on_this_loop
from spend_watchdog.gateway.calls import Call, Settlement, Ticket, Watch
from spend_watchdog.gateway.dialects import DIALECTS
from spend_watchdog.gateway.dialects.base import Json
from spend_watchdog.gateway.errors import Rejection
from spend_watchdog.gateway.metering import Metering
from spend_watchdog.gateway.relay import Outlet
from spend_watchdog.gateway.replies import Tap
from spend_watchdog.gateway.upstream import ProviderSocket

_OPENAI = DIALECTS["openai"]
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.cancelled", "error")
_DATA = (WSMsgType.TEXT, WSMsgType.BINARY)
_TIME_TO_CLOSE = 2
_MOST_REMEMBERED = 1000
_SENDABLE_CODES = {*range(1000, 1004), *range(1007, 1015), *range(3000, 5000)}  # The others only describe a failure.


class Socket:
    """Passes frames both ways until either side closes or a rule trips. It knows no costs, but it counts calls."""

    def __init__(self, request: web.BaseRequest, metering: Metering, call: Call) -> None:
        self._request = request
        self._metering = metering
        self._bridge = metering.bridge
        self._watch = Watch(call, on_this_loop(self._tripped))
        self._outlet = Outlet(request)
        self._refusal: Rejection | None = None  # Why it closes, as soon as no call is in flight.
        self._told = False  # The agent has had that as the answer to a frame.
        self._ending = asyncio.Event()

    async def run(self, provider: ProviderSocket, room: Room) -> web.StreamResponse:
        protocols = [provider.protocol] if provider.protocol else []
        # Without compression a frame's header gives its true size, so one that is too large is refused at once.
        agent = web.WebSocketResponse(protocols=protocols, max_msg_size=LARGEST_BODY, compress=False, decode_text=False)
        agent.headers.extend(provider.headers)  # Codex reads its model and its turn's state from them.
        self._agent, self._provider = agent, provider
        try:
            await agent.prepare(self._request)
            if transport := self._request.transport:
                await self._pass_frames(Frames(room, transport))
        finally:
            await _close(provider, agent.close_code)
        if self._refusal and not self._told:
            await self._tell(self._refusal)
        await _close(agent, WSCloseCode.POLICY_VIOLATION if self._refusal else provider.close_code)
        return agent

    async def _pass_frames(self, frames: Frames) -> None:
        self._bridge.watch(self._watch)
        try:
            async with asyncio.TaskGroup() as group:
                pumps = [group.create_task(self._pump_up(frames)), group.create_task(self._pump_down())]
                await self._ending.wait()
                for pump in pumps:
                    pump.cancel()
        finally:
            frames.release()
            self._bridge.unwatch(self._watch)
            self._settle_the_rest()

    async def _pump_up(self, frames: Frames) -> None:
        try:
            while (frame := await frames.receive(self._agent)).type in _DATA:
                await self._send_on(frame)
                del frame  # Or an idle socket would keep its last one.
        except Rejection as rejection:
            self._refusal = self._refusal or rejection
        except ConnectionError:
            pass
        self._ending.set()

    async def _send_on(self, frame: WSMessage) -> None:
        await self._bridge.give_way()
        try:
            data = await self._admit(frame.data)
        except Rejection as rejection:
            await self._refuse(rejection, frame)
        else:
            await self._provider.send_frame(data, frame.type)

    async def _pump_down(self) -> None:
        while (frame := await self._provider.receive()).type in _DATA:
            self._observe(frame.data)
            await self._outlet.write(self._agent.send_frame(frame.data, frame.type))
            del frame
            self._end_if_due()
        self._ending.set()

    async def _refuse(self, rejection: Rejection, frame: WSMessage) -> None:
        """The socket stays open for a call that was only too long, since the agent may shorten it."""
        stream_id = None if rejection.kind == errors.TOO_LARGE else text(requests.parsed(frame.data).get("stream_id"))
        await self._tell(rejection, stream_id)
        if rejection.kind != errors.TOO_LONG:
            self._told, self._refusal = True, rejection
            self._end_if_due()

    async def _tell(self, rejection: Rejection, stream_id: str | None = None) -> None:
        event = {"type": "error", "status": rejection.status_for(self._request.headers), **_OPENAI.error(rejection)}
        await self._outlet.write(self._agent.send_json(event | {"stream_id": stream_id} if stream_id else event))

    def _tripped(self, reason: str, stops: bool) -> None:
        """A rule that stops nothing lets the calls in flight finish, as it does over HTTP."""
        self._refusal = self._refusal or errors.exhausted(reason)
        if stops:
            self._ending.set()
        self._end_if_due()

    def _end_if_due(self) -> None:
        if self._refusal and not self._is_busy():
            self._ending.set()

    async def _admit(self, data: bytes) -> bytes:
        """What to send on, once it may go."""
        if b"response.create" in data and requests.parsed_request(data).get("type") == "response.create":
            self._bridge.settle(await self._bridge.admit(self._watch.call), Settlement())
        return data

    def _observe(self, data: bytes) -> None:
        """A frame from the provider."""

    def _is_busy(self) -> bool:
        return False

    def _settle_the_rest(self) -> None:
        """The socket has ended."""


@dataclass
class _Flight:
    ticket: Ticket
    tap: Tap
    warm_up: bool = False  # It asks for no output, and costs only what it reports.
    begun: bool = False


class MeteredSocket(Socket):
    def __init__(self, request: web.BaseRequest, metering: Metering) -> None:
        super().__init__(request, metering, Call(metering.bridge.source, key=metering.key(request)))
        # By `stream_id`. The provider answers the calls of one stream in order, and several streams at once.
        self._flights: dict[str | None, deque[_Flight]] = {}
        # The tokens of each conversation so far, by its latest response. A later frame carries only what is new.
        self._contexts: OrderedDict[str, int] = OrderedDict()

    async def _admit(self, data: bytes) -> bytes:
        fields = requests.parsed_request(data)
        if fields.get("type") == "response.steer":
            # It may start another response, which is charged when it begins. So there must be room for one.
            latest = self._watch.call
            successor = replace(latest, size=latest.size + requests.size(data), turn="")
            self._bridge.settle(await self._bridge.admit(successor), None)
        elif fields.get("type") == "response.create":
            if self._metering.cut_tool_output(_OPENAI, fields):
                data = requests.encoded(fields)
            await self._admit_call(fields, data)
        return data

    async def _admit_call(self, fields: Json, data: bytes) -> None:
        asked, warm_up = _OPENAI.describe("/responses", fields), fields.get("generate") is False
        if warm_up:
            asked = asked._replace(max_output=0, messages=None)
        call = self._metering.describe(self._request, asked, data, self._contexts.get(text(asked.continues) or ""))
        self._open(text(fields.get("stream_id")), await self._bridge.admit(call)).warm_up = warm_up
        self._watch.call = call

    def _observe(self, data: bytes) -> None:
        event = requests.parsed(data)
        kind, stream_id, response = event.get("type"), text(event.get("stream_id")), as_object(event.get("response"))
        if kind == "response.created" and stream_id in self._flights and self._flights[stream_id][0].begun:
            self._settle(stream_id, answered=True)
        if stream_id not in self._flights:
            if kind != "response.created" and not (kind in _ENDINGS and response.get("usage")):
                return
            self._open(stream_id, self._book(response))
        flight = self._flights[stream_id][0]
        flight.begun |= kind == "response.created"
        flight.tap.add(event)
        if kind in _ENDINGS:
            self._settle(stream_id, answered=True)

    def _book(self, response: Json) -> Ticket:
        """The provider has begun a response that no frame asked for, as it does after `response.steer`."""
        latest = self._watch.call
        size = self._contexts.get(text(response.get("previous_response_id")) or "", latest.size)
        call = replace(latest, size=size, turn="", max_output=latest.max_output or None)
        return self._bridge.book(call, lambda reason: self._tripped(reason, stops=True))

    def _open(self, stream_id: str | None, ticket: Ticket) -> _Flight:
        flight = _Flight(ticket, Tap(_OPENAI, ticket.call, self._provider.headers, stream=True))
        self._flights.setdefault(stream_id, deque()).append(flight)
        return flight

    def _settle(self, stream_id: str | None, *, answered: bool) -> None:
        flight = self._flights[stream_id].popleft()
        if not self._flights[stream_id]:
            del self._flights[stream_id]
        settlement = self._metering.finish(flight.tap, answered=answered and not flight.warm_up)
        reported = settlement.usage[0].tokens if settlement and settlement.reported else 0
        self._bridge.settle(flight.ticket, None if flight.warm_up and not reported else settlement)
        if name := text(flight.tap.reply.get("id")):
            self._contexts[name] = reported or flight.ticket.call.size
            if len(self._contexts) > _MOST_REMEMBERED:
                self._contexts.popitem(last=False)

    def _is_busy(self) -> bool:
        return bool(self._flights)

    def _settle_the_rest(self) -> None:
        while self._flights:
            self._settle(next(iter(self._flights)), answered=False)


async def _close(socket: web.WebSocketResponse | ProviderSocket, code: int | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_TIME_TO_CLOSE):
            await socket.close(code=code if code and code in _SENDABLE_CODES else WSCloseCode.GOING_AWAY)
