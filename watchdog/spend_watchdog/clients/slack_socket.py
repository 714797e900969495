"""Keeps a Socket Mode connection to Slack open, on a thread of its own, and acknowledges what arrives on it.

The SDK asks Slack for the address, and aiohttp holds the socket. The SDK's own socket client gives up if its first
attempt fails, only logs later failures, and can be deaf for three seconds after a refresh, which is all the time that
Slack allows for an acknowledgement.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp
from pydantic import BaseModel, ValidationError
from yarl import URL

from spend_watchdog.clients import http
from spend_watchdog.clients.proxies import proxy_for
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding
from spend_watchdog.core.runtime import attempt
from spend_watchdog.core.units import HOUR, MINUTE
from spend_watchdog.host.threads import spawn

log = logging.getLogger(__name__)

_HANDSHAKE = 10
_PING_EVERY = 10  # A socket that has not answered within half of this is dead.
_SHORTEST_PAUSE = 1  # From one attempt to the next.
_LONGEST_PAUSE = 15
_PAUSE_IF_REFUSED = MINUTE  # Its owner may yet switch Socket Mode on.
_OVERLAP = 1  # An old socket is read for this long after its successor is open.
_REMEMBERED = 1000


class _Frame(BaseModel):
    type: str
    envelope_id: str = ""
    payload: Any = None
    num_connections: int = 1


class Socket:
    def __init__(self, name: str, new_url: Callable[[], str], receive: Callable[[str, Any], None]) -> None:
        """`new_url` may block. `receive` is given each request's type and payload once, and must not."""
        self._name = name
        self._new_url = new_url
        self._receive = receive
        self._closed: Future[None] = Future()
        self._readers: set[asyncio.Task[None]] = set()
        self._seen: deque[str] = deque(maxlen=_REMEMBERED)  # Envelopes.
        self._was_lost = False  # The last socket ended without notice, so Slack may still count it.
        self.health: Finding | None = None
        spawn(lambda: attempt(lambda: http.run(self._run())))

    def close(self) -> None:
        self._closed.cancel()

    async def _run(self) -> None:
        async with aiohttp.ClientSession() as session:
            keeper = asyncio.create_task(self._keep_open(session))
            await asyncio.wait([asyncio.wrap_future(self._closed)])
            tasks = [keeper, *self._readers]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _keep_open(self, session: aiohttp.ClientSession) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            try:
                await self._use_one_socket(session)
                failures, pause = 0, began + _SHORTEST_PAUSE - time.monotonic()
            except Exception as error:  # Whatever it was, the buttons must not stay dead.
                failure = error if isinstance(error, Failure) else Failure(_described(error))
                self._note(Finding("fault", f"its buttons and slash command do not work: {failure}"))
                pause = min(_SHORTEST_PAUSE * 2 ** min(failures, 10), _LONGEST_PAUSE)
                pause = max(_PAUSE_IF_REFUSED if failure.permanent else pause, min(failure.retry_after, HOUR))
                failures += 1
            await asyncio.sleep(pause)

    async def _use_one_socket(self, session: aiohttp.ClientSession) -> None:
        """Returns once it has ended, or Slack has said that it soon will. Then it is read until the next is open."""
        url = await asyncio.wrap_future(spawn(self._new_url))
        proxy = proxy_for(URL(url).with_scheme("https"))
        async with asyncio.timeout(_HANDSHAKE):
            socket = await session.ws_connect(url, heartbeat=_PING_EVERY, proxy=proxy, ssl=http.tls())
        for old in self._readers:
            asyncio.get_running_loop().call_later(_OVERLAP, old.cancel)
        greeted, retired = asyncio.Event(), asyncio.Event()
        reader = asyncio.create_task(self._read(socket, greeted, retired))
        reader.add_done_callback(self._readers.discard)
        self._readers.add(reader)
        with suppress(TimeoutError):
            await asyncio.wait_for(retired.wait(), _HANDSHAKE)
        if not greeted.is_set():
            reader.cancel()
            raise Failure("Slack accepted the socket, but did not greet it")
        await retired.wait()

    async def _read(
        self, socket: aiohttp.ClientWebSocketResponse, greeted: asyncio.Event, retired: asyncio.Event
    ) -> None:
        try:
            async for message in socket:
                if message.type != aiohttp.WSMsgType.TEXT or not (frame := _parsed(message.data)):
                    continue
                if frame.type == "hello":
                    greeted.set()
                    self._note(_greeting(others=frame.num_connections - len(self._readers) - self._was_lost))
                elif frame.type == "disconnect":
                    retired.set()
                elif frame.envelope_id:
                    await socket.send_json({"envelope_id": frame.envelope_id})
                    if frame.envelope_id not in self._seen:
                        self._seen.append(frame.envelope_id)
                        attempt(partial(self._receive, frame.type, frame.payload))
        except (OSError, aiohttp.ClientError):
            pass  # The next socket is on its way, and says so if it fails.
        finally:
            self._was_lost = not retired.is_set()
            retired.set()
            await socket.close()

    def _note(self, health: Finding) -> None:
        if health != self.health:
            log.log(
                logging.INFO if health.kind == "proven" else logging.WARNING, "alert %s: %s", self._name, health.text
            )
        self.health = health


def _parsed(text: str) -> _Frame | None:
    with suppress(ValidationError):
        return _Frame.model_validate_json(text)
    return None


def _greeting(others: int) -> Finding:
    if others <= 0:
        return Finding("proven", "connected to Slack for buttons and the slash command")
    advice = "Slack gives each press to just one, so give every watchdog an app of its own"
    return Finding("warning", f"when it connected, its Slack app had {others + 1} sockets open. {advice}")


def _described(error: Exception) -> str:
    """Never in the error's own words, which may quote the socket's address."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"the socket was refused with HTTP {error.status}"
    return f"the socket could not be opened ({type(error).__name__})"
