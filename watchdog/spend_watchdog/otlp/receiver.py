"""The HTTP side of OTLP. It answers 200 only once a request's charges are on disk, so senders retry the rest."""

import asyncio
import hmac
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web

from spend_watchdog.core.inbox import Inbox, Push
from spend_watchdog.core.ports import Notice, Poll, Reading
from spend_watchdog.core.units import MINUTE
from spend_watchdog.gateway.bodies import Body, Room
from spend_watchdog.gateway.errors import Rejection
from spend_watchdog.otlp import conventions, wire
from spend_watchdog.otlp.conventions import CallReport, Sample
from spend_watchdog.otlp.counting import Counting
from spend_watchdog.otlp.nesting import Nesting

LARGEST_REQUEST = 16_000_000  # Unpacked.
_MOST_RECORDS = 100_000  # Millions of empty ones would fit in that, and keep every other sender waiting.
_MOST_OBJECTS = 1_500_000  # Each takes some hundred bytes once it is decoded, however few it took in the body.
_STORED_WITHIN = 8  # Seconds. Senders wait for ten.


class _Refused(Exception):
    def __init__(self, status: int, why: str) -> None:
        super().__init__(why)
        self.status = status


@dataclass
class _Contents:
    """What a request says about model calls."""

    calls: list[CallReport] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    parents: dict[str, str] = field(default_factory=dict)  # Of every span: any may lie between two of one call.
    rejected: int = 0  # Records that are garbage.
    why: str = ""

    def add(self, record: wire.Record | wire.Point) -> None:
        try:
            item = conventions.read(record)
        except ValueError as error:
            self.rejected, self.why = self.rejected + 1, str(error)
            return
        if isinstance(record, wire.Record) and record.is_span and record.span:
            self.parents[record.span] = record.parent
        if isinstance(item, CallReport):
            self.calls.append(item)
        elif item:
            self.samples.append(item)


class Receiver:
    def __init__(self, name: str, inbox: Inbox, counting: Counting, token: str | None) -> None:
        self._name, self._inbox, self._counting, self._token = name, inbox, counting, token
        self._room = Room(LARGEST_REQUEST)
        self._nesting = Nesting()
        self._quiet_until: dict[int, float] = {}  # By status: a flood of refusals must not keep the engine busy.

    async def handle(self, request: web.BaseRequest) -> web.Response:
        kind = wire.PROTOBUF if request.content_type == wire.PROTOBUF else wire.JSON
        try:
            return web.Response(body=await self._take(request), content_type=kind)
        except _Refused as refused:
            self._warn_of(refused, request)
            response = web.Response(status=refused.status, body=wire.failure(kind, str(refused)), content_type=kind)
            response.force_close()  # Its body may be unread, and of any size.
            return response

    async def _take(self, request: web.BaseRequest) -> bytes:
        signal = self._admit(request)
        contents = await self._read(request, signal)
        if contents.rejected:
            self._warn_of(_Refused(200, contents.why), request)
        calls, repeated = self._nesting.distinct(contents.calls, contents.parents)
        count = partial(self._counting.count, calls, contents.samples, repeated)
        if (calls or contents.samples or repeated) and not await self._store(count):
            raise _Refused(503, "the spend could not be stored. Try again")
        return signal.success(request.content_type, contents.rejected, contents.why)

    def _admit(self, request: web.BaseRequest) -> wire.Signal:
        if "Origin" in request.headers:  # Any web page can post to loopback, and could make up spend.
            raise _Refused(403, "requests from a browser are not taken")
        if request.method != "POST":
            raise _Refused(405, "OTLP is sent by POST")
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        if self._token and not hmac.compare_digest(given, self._token.encode()):
            raise _Refused(401, "the Bearer token is missing or wrong")
        if request.path not in wire.SIGNALS:
            raise _Refused(404, f"the path is none of {', '.join(wire.SIGNALS)}")
        if request.content_type not in (wire.JSON, wire.PROTOBUF):
            raise _Refused(415, f"the Content-Type is neither {wire.JSON} nor {wire.PROTOBUF}")
        return wire.SIGNALS[request.path]

    async def _read(self, request: web.BaseRequest, signal: wire.Signal) -> _Contents:
        """All else in the request is let go of here."""
        body, contents = Body(self._room), _Contents()
        try:
            await body.read(request)
            if sum(map(body.data.count, wire.OPENERS[request.content_type])) > _MOST_OBJECTS:
                raise _Refused(413, f"the request has over {_MOST_OBJECTS:,} parts")
            for number, record in enumerate(signal.decode(bytes(body.data), request.content_type)):
                if number == _MOST_RECORDS:
                    raise _Refused(413, f"the request has over {_MOST_RECORDS:,} records")
                contents.add(record)
        except Rejection as rejection:
            raise _Refused(rejection.kind.status, str(rejection).removeprefix("spend-watchdog: ")) from None
        except ValueError as error:
            raise _Refused(400, str(error)) from None
        finally:
            body.discard()
        return contents

    async def _store(self, read: Callable[[Poll], Reading]) -> bool:
        stored: Future[bool] = Future()
        stored.set_running_or_notify_cancel()  # So that it can still be set after its sender has hung up.
        self._inbox.send(Push(self._name, read, stored.set_result))
        with suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.wrap_future(stored), _STORED_WITHIN)
        return False

    def _warn_of(self, refused: _Refused, request: web.BaseRequest) -> None:
        """A sender drops what is refused, and tells nobody. Browsers and probes of the port had no spend to lose."""
        status, now = refused.status, time.monotonic()
        if status not in (403, 405, 503) and now >= self._quiet_until.get(status, now):
            self._quiet_until[status] = now + MINUTE
            text = f"a report from {request.remote} is refused, and not counted: {refused}"
            self._inbox.send(Push(self._name, Reading(notices=[Notice(f"refused {status}", text)])))
