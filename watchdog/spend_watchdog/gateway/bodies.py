"""Reads and unpacks request bodies and WebSocket frames, within a cap on the memory that they take together."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator
from typing import cast

from aiohttp import WSMessage, WSMsgType, web

from spend_watchdog.core.text import safe
from spend_watchdog.gateway import errors
from spend_watchdog.gateway.errors import Rejection

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LARGEST_BODY = 64_000_000

_ALL_TOGETHER = 100_000_000
_SMALL = 256_000  # A body up to this size never waits for room. A connection's own buffers hold as much.
# A sender that has room set aside must use it, or it would keep others waiting.
_LONGEST_PAUSE = 10
_SLOWEST = 100_000  # Bytes a second.
_MOST_FRAMES = 100  # Of a compressed body. Encoders write one.


class Room:
    """The bytes that one server's large bodies and frames take."""

    def __init__(self, largest: int = LARGEST_BODY) -> None:
        self.largest = largest  # Of one body, unpacked.
        self._taken = 0
        self._freed = asyncio.Event()

    async def take(self, size: int) -> None:
        while self._taken + size > _ALL_TOGETHER:
            self._freed.clear()
            await self._freed.wait()
        self._taken += size

    def give_back(self, size: int) -> None:
        self._taken -= size
        self._freed.set()


class _Holder:
    """What takes some of the room for a while."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._held = 0

    def release(self, keep: int = 0) -> None:
        if self._held > keep:
            self._room.give_back(self._held - keep)
            self._held = keep

    async def _hold(self, size: int) -> None:
        """Only once. Two that each held some room and waited for more could wait for each other for ever."""
        if not self._held:
            await self._room.take(size)
            self._held = size


class Body(_Holder):
    """One request's body. It keeps its room until it has been sent on, or `release` is called."""

    def __init__(self, room: Room, data: bytes = b"") -> None:
        super().__init__(room)
        self.data: bytes | bytearray = data

    async def read(self, request: web.BaseRequest) -> None:
        encoding = request.headers.get("Content-Encoding", "").strip().lower().replace("identity", "")
        largest = self._room.largest
        _check_length(request.content_length or 0, largest)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        content, data = request.content, bytearray()
        try:
            while not content.at_eof() and len(data) <= _SMALL:
                data += await content.readany()
            if len(data) > _SMALL:
                await self._hold(largest if encoding else request.content_length or largest)
                await _read_the_rest(request, data, largest)
        except web.RequestPayloadError:
            raise Rejection(errors.MALFORMED, "the request's body is cut short") from None
        self.data = await self._unpack(data, encoding) if encoding and data else data
        self.release(keep=len(self.data))

    def payload(self) -> bytes | bytearray | AsyncIterator[bytes]:
        """A large body is let go of as soon as it is sent, and not held for as long as the model thinks."""
        return self._pieces() if len(self.data) > _SMALL else self.data

    def discard(self) -> None:
        self.data = b""
        self.release()

    async def _pieces(self) -> AsyncIterator[bytes]:
        whole, self.data = memoryview(self.data), b""
        for start in range(0, len(whole), _SMALL):
            yield bytes(whole[start : start + _SMALL])
        self.release()

    async def _unpack(self, packed: bytearray, encoding: str) -> bytes:
        if len(data := _unpacked(packed, encoding, _SMALL)) > _SMALL:
            await self._hold(largest := self._room.largest)
            _check_length(len(data := _unpacked(packed, encoding, largest)), largest)
        return data


class Frames(_Holder, asyncio.Protocol):
    """An agent's WebSocket frames. A large one waits for room as a body does, and keeps it until it has been sent on.

    aiohttp shows a frame only when all of it is in memory. So this stands between aiohttp and the connection, counts
    the bytes as they arrive, and stops reading when they need room.
    """

    def __init__(self, room: Room, transport: asyncio.Transport) -> None:
        super().__init__(room)
        self._transport = transport
        self._aiohttp = cast(asyncio.Protocol, transport.get_protocol())
        self._clock = asyncio.get_running_loop().time
        self._unread = 0  # Bytes that aiohttp holds.
        self._deadline: asyncio.Timeout | None = None  # Present while a frame is waited for.
        transport.set_protocol(self)

    async def receive(self, agent: web.WebSocketResponse) -> WSMessage:
        """The caller must have let go of the frame before."""
        self.release()
        if (frame := await self._wait_for(agent, None)) is None:
            await self._hold(self._room.largest)  # Its size is not known yet.
            if (frame := await self._wait_for(agent, _LONGEST_PAUSE)) is None:
                raise Rejection(errors.TOO_SLOW, "the frame stopped arriving")
        size = len(frame.data) if frame.type in (WSMsgType.TEXT, WSMsgType.BINARY) else 0
        self.release(keep=size)
        self._read_on(max(0, self._unread - size))
        return frame

    async def _wait_for(self, agent: web.WebSocketResponse, seconds: float | None) -> WSMessage | None:
        """None if the time runs out, which it does at once for a frame that needs room."""
        # This runs only if no whole frame is waiting. Counting afresh then keeps headers and pings from adding up.
        afresh = asyncio.get_running_loop().call_soon(self._read_on, 0)
        try:
            async with asyncio.timeout(seconds) as self._deadline:
                return await agent.receive()
        except TimeoutError:
            return None
        finally:
            afresh.cancel()
            self._deadline = None

    def _read_on(self, unread: int) -> None:
        self._unread = unread
        if unread <= _SMALL and not self._transport.is_closing():
            self._transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        self._aiohttp.data_received(data)
        self._unread += len(data)
        deadline = self._deadline if self._deadline and not self._deadline.expired() else None
        if deadline and self._held and (due := deadline.when()):
            deadline.reschedule(_extended(due, len(data), self._clock()))
        elif self._unread > _SMALL and not self._transport.is_closing():
            self._transport.pause_reading()
            if deadline:
                deadline.reschedule(self._clock())

    def eof_received(self) -> bool | None:
        return self._aiohttp.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._aiohttp.connection_lost(exc)

    def pause_writing(self) -> None:
        self._aiohttp.pause_writing()

    def resume_writing(self) -> None:
        self._aiohttp.resume_writing()


async def _read_the_rest(request: web.BaseRequest, data: bytearray, largest: int) -> None:
    clock = asyncio.get_running_loop().time
    due = clock() + _LONGEST_PAUSE
    try:
        async with asyncio.timeout_at(due) as deadline:
            async for chunk in request.content.iter_any():
                data += chunk
                _check_length(len(data), largest)
                due = _extended(due, len(chunk), clock())
                deadline.reschedule(due)
    except TimeoutError:
        raise Rejection(errors.TOO_SLOW, "the request's body stopped arriving") from None


def _extended(due: float, arrived: int, now: float) -> float:
    """A sender's deadline, once so many more bytes have come."""
    return min(due + arrived / _SLOWEST, now + _LONGEST_PAUSE)


def _unpacked(packed: bytes | bytearray, encoding: str, most: int) -> bytes:
    """It stops one byte past `most`, so a bomb costs no more than a body that is just too large."""
    if encoding not in ("gzip", "x-gzip", "deflate", "zstd"):
        raise Rejection(errors.MALFORMED, f"a body may be in gzip, deflate or zstd, but not {safe(encoding, 40)}")
    # Some clients send deflate without zlib's header, whose first byte ends in 8.
    window = -zlib.MAX_WBITS if encoding == "deflate" and packed[0] & 0xF != 8 else zlib.MAX_WBITS | 32
    data = b""
    try:
        for _ in range(_MOST_FRAMES):
            frame = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(window)
            data += frame.decompress(packed, most + 1 - len(data))
            if len(data) > most or (frame.eof and not frame.unused_data):
                return data
            packed = frame.unused_data
    except (zlib.error, zstd.ZstdError):
        pass
    raise Rejection(errors.MALFORMED, f"the request's body is cut short, or is not {encoding} as its header says")


def _check_length(length: int, largest: int) -> None:
    if length > largest:
        raise Rejection(errors.TOO_LARGE, f"the request is over the limit of {largest // 10**6} MB")
