"""A listening source's own thread and event loop, so that no client can hold up the engine's."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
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
        """Keeps `work` open on a thread of its own. Raises the Failure of one that does not open."""
        started: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def serve() -> None:
            loop, ending = asyncio.get_running_loop(), asyncio.Event()
            async with AsyncExitStack() as stack:
                try:
                    await stack.enter_async_context(work)
                except Failure as failure:
                    started.set_exception(failure)
                else:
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
            raise Failure("it has stopped taking requests")

    def close(self) -> None:
        """Cuts off the calls in flight."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._ending.set)
            self._thread.join(_TIME_TO_CLOSE)


@asynccontextmanager
async def accepting(listener: socket.socket, server: AbstractAsyncContextManager[web.Server]) -> AsyncIterator[None]:
    async with server as handler:
        with closing(await asyncio.get_running_loop().create_server(handler, sock=listener, backlog=socket.SOMAXCONN)):
            yield


@asynccontextmanager
async def serving(settings: ProxySettings, bridge: Bridge) -> AsyncIterator[web.Server]:
    """A gateway to one upstream."""
    proxy = Proxy(settings, bridge)
    async with proxy.upstream, answering(proxy.handle) as handler:
        yield handler


@asynccontextmanager
async def answering(handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> AsyncIterator[web.Server]:
    """A protocol factory for connections. Leaving the context cuts them off."""
    allow_many_handles()  # A gateway's open call takes two.
    handler = web.Server(handle, handler_cancellation=True, access_log=None, auto_decompress=False)
    try:
        yield handler
    finally:
        for connection in handler.connections:
            if connection.transport:
                connection.transport.abort()
