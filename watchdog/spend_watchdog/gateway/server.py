"""The gateway's own thread and event loop, so that no client can hold up the engine's."""

import asyncio
import socket
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from threading import Event, Thread

from aiohttp import web

from spend_watchdog.clients import http
from spend_watchdog.core.errors import Failure
from spend_watchdog.gateway.bridge import Bridge
from spend_watchdog.gateway.calls import ProxySettings
from spend_watchdog.gateway.proxy import Proxy
from spend_watchdog.host.processes import allow_many_handles

_PATIENCE = 10
_TIME_TO_CLOSE = 1


class Server:
    def __init__(self, work: AbstractAsyncContextManager[object]) -> None:
        """Keeps `work` open on a thread of its own."""
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def serve() -> None:
            loop, ending = asyncio.get_running_loop(), asyncio.Event()
            async with work:
                started.set_result((loop, ending))
                await ending.wait()

        self._thread = Thread(target=http.run, args=[serve()], name="gateway", daemon=True)
        self._thread.start()
        self._loop, self._ending = started.result(_PATIENCE)

    def ping(self) -> None:
        answered = Event()
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(answered.set)
        if not answered.wait(_PATIENCE):
            raise Failure("the gateway has stopped taking calls")

    def close(self) -> None:
        """Cuts off the calls in flight."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._ending.set)
            self._thread.join(_TIME_TO_CLOSE)


@asynccontextmanager
async def listening(listener: socket.socket, settings: ProxySettings, bridge: Bridge) -> AsyncIterator[None]:
    async with serving(settings, bridge) as handler:
        with closing(await asyncio.get_running_loop().create_server(handler, sock=listener, backlog=socket.SOMAXCONN)):
            yield


@asynccontextmanager
async def serving(settings: ProxySettings, bridge: Bridge) -> AsyncIterator[web.Server]:
    """A protocol factory for connections to one upstream. Leaving the context cuts them off."""
    allow_many_handles()  # Each open call takes two.
    proxy = Proxy(settings, bridge)
    handler = web.Server(proxy.handle, handler_cancellation=True, access_log=None, auto_decompress=False)
    async with proxy.upstream:
        try:
            yield handler
        finally:
            for connection in handler.connections:
                if connection.transport:
                    connection.transport.abort()
