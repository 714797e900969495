"""The line from a gateway's event loop to the engine's. What is said on it arrives in order."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from spend_watchdog.core.ports import Notice
from spend_watchdog.gateway import errors
from spend_watchdog.gateway.calls import Admitter, Call, Settlement, Ticket
from spend_watchdog.gateway.errors import Rejection

T = TypeVar("T")

# News that needs no answer waits this long for a question to travel with, which saves the engine a pass.
_LINGER = 0.005


class Bridge:
    def __init__(self, source: str, admitter: Admitter, post: Callable[[Callable[[], None]], None]) -> None:
        self.source = source
        self._admitter = admitter
        self._post = post
        self._said: deque[Callable[[], None]] = deque()
        self._timer: asyncio.Handle | None = None

    async def admit(self, call: Call) -> Ticket:
        """Wait for the call's turn. The ticket must then be settled."""
        answer: asyncio.Future[str | None] = asyncio.Future()
        ticket = Ticket(call, partial(_resolve, answer))
        self._ask(partial(self._admitter.ask, ticket))
        try:
            refusal = await answer
        except asyncio.CancelledError:
            self.settle(ticket, None)
            raise
        if refusal:
            raise Rejection(errors.EXHAUSTED, f"budget exhausted: {refusal}")
        return ticket

    async def budget(self, call: Call) -> dict[str, Any]:
        answer: asyncio.Future[dict[str, Any]] = asyncio.Future()
        self._ask(lambda: _resolve(answer, self._admitter.budget(call)))
        return await answer

    async def give_way(self) -> None:
        """Threads share one interpreter, so parsing a flood of requests would slow a stop down."""
        while self._admitter.stopping:
            await asyncio.sleep(0.02)

    def settle(self, ticket: Ticket, settlement: Settlement | None) -> None:
        self._tell(partial(self._admitter.settle, ticket, settlement))

    def warn(self, key: str, text: str) -> None:
        self._tell(partial(self._admitter.warn, self.source, Notice(key, text)))

    def hear(self) -> None:
        """On the engine's loop: act on what has been said so far."""
        for _ in range(len(self._said)):
            self._said.popleft()()

    def _ask(self, call: Callable[[], None]) -> None:
        self._said.append(call)
        self._wake()

    def _tell(self, call: Callable[[], None]) -> None:
        self._said.append(call)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_LINGER, self._wake)

    def _wake(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._post(self.hear)


def _resolve(future: asyncio.Future[T], value: T) -> None:
    """From the engine's thread. The agent may have hung up meanwhile, or the server closed."""
    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else future.set_result(value))
