"""Hands a reply to the agent as it arrives, without letting an agent that stops reading hold the call open."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

import aiohttp
from aiohttp import web

from spend_watchdog.gateway.replies import Tap
from spend_watchdog.gateway.upstream import HOP_BY_HOP, without

# Other calls may be waiting for this one's reservation. So its reply is read ahead of the agent, which nearly
# always ends the call. An agent that is further behind than this, and takes nothing for a while, is cut off.
_READ_AHEAD = 8_000_000
_LONGEST_STALL = 5
_LONGEST_COMPLAINT = 65_536


class Outlet:
    """The agent's connection, while calls that hold a reservation are written to it."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._transport = request.transport
        if self._transport:
            self._transport.set_write_buffer_limits(_READ_AHEAD, _READ_AHEAD)

    async def write(self, writing: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(_LONGEST_STALL):
                await writing
        except TimeoutError:
            if self._transport:
                self._transport.abort()
        except ConnectionError:
            pass


class Relay:
    def __init__(self, request: web.BaseRequest, reply: aiohttp.ClientResponse) -> None:
        self.reply = reply
        self.heard = False  # The agent was still there when the reply began.
        self.broken = False  # The provider broke it off.
        self._request = request
        self._begun = b""  # What has been read of it already.

    async def complains_of(self, *names: bytes) -> bool:
        """Whether the provider refused the request for one of these fields. If so, the reply is dropped."""
        if self.reply.status not in (400, 422):
            return False
        with suppress(aiohttp.ClientError):
            while len(self._begun) < _LONGEST_COMPLAINT and (chunk := await self.reply.content.readany()):
                self._begun += chunk
        if complains := any(name in self._begun for name in names):
            self.reply.close()
        return complains

    async def run(self, tap: Tap | None = None) -> web.StreamResponse:
        """An agent that hangs up does not end this: cancel it, if the rest of the reply is not wanted."""
        async with self.reply as reply:
            headers = without(reply.headers, HOP_BY_HOP | {"content-length"} if tap and tap.hides else HOP_BY_HOP)
            if tap and reply.content.is_eof() and not reply.content.exception():
                # It has all come, so the headers and the body can leave in one write.
                body = tap.feed(self._begun + reply.content.read_nowait()) + tap.rest()
                whole = web.Response(status=reply.status, reason=reply.reason, headers=headers, body=body)
                self.heard = self._request.transport is not None
                await Outlet(self._request).write(self._send_whole(whole))
                return whole
            response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)
            with suppress(ConnectionError):
                await response.prepare(self._request)
                self.heard = True
            try:
                await (self._pass_metered(response, tap) if tap else self._pass(response))
            except aiohttp.ClientError:
                self.broken = True
                if transport := self._request.transport:
                    transport.close()  # A proper ending would pass half a reply off as a whole one.
            return response

    async def _send_whole(self, response: web.Response) -> None:
        """aiohttp would send it only when the handler returns, which is after the call's usage has been parsed."""
        await response.prepare(self._request)
        await response.write_eof()

    async def _pass(self, response: web.StreamResponse) -> None:
        with suppress(ConnectionResetError):
            await response.write(self._begun)
            async for chunk in self.reply.content.iter_any():
                await response.write(chunk)

    async def _pass_metered(self, response: web.StreamResponse, tap: Tap) -> None:
        outlet = Outlet(self._request)
        async for chunk in self.reply.content.iter_any():
            if (shown := tap.feed(chunk)) and self.heard:
                await outlet.write(response.write(shown))
        if (shown := tap.rest()) and self.heard:
            await outlet.write(response.write(shown))
