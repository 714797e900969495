"""Reads and unpacks the bodies of requests, within a cap on the memory that they take together."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator

from aiohttp import web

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
    """The bytes that one server's large bodies take."""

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


class Body:
    """One request's body. It keeps its room until it has been sent on, or `release` is called."""

    def __init__(self, room: Room, data: bytes = b"") -> None:
        self.data: bytes | bytearray = data
        self._room = room
        self._held = 0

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

    def release(self, keep: int = 0) -> None:
        if self._held > keep:
            self._room.give_back(self._held - keep)
            self._held = keep

    async def _pieces(self) -> AsyncIterator[bytes]:
        whole, self.data = memoryview(self.data), b""
        for start in range(0, len(whole), _SMALL):
            yield bytes(whole[start : start + _SMALL])
        self.release()

    async def _hold(self, size: int) -> None:
        """Only once. Bodies that each held some room and waited for more could wait for each other for ever."""
        if not self._held:
            await self._room.take(size)
            self._held = size

    async def _unpack(self, packed: bytearray, encoding: str) -> bytes:
        if len(data := _unpacked(packed, encoding, _SMALL)) > _SMALL:
            await self._hold(largest := self._room.largest)
            _check_length(len(data := _unpacked(packed, encoding, largest)), largest)
        return data


async def _read_the_rest(request: web.BaseRequest, data: bytearray, largest: int) -> None:
    clock = asyncio.get_running_loop().time
    due = clock() + _LONGEST_PAUSE
    try:
        async with asyncio.timeout_at(due) as deadline:
            async for chunk in request.content.iter_any():
                data += chunk
                _check_length(len(data), largest)
                due = min(due + len(chunk) / _SLOWEST, clock() + _LONGEST_PAUSE)
                deadline.reschedule(due)
    except TimeoutError:
        raise Rejection(errors.TOO_SLOW, "the request's body stopped arriving") from None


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
