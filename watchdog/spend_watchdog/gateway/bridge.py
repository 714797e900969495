"""Carries questions from a gateway's event loop to the engine's inbox, and the answers back."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from spend_watchdog.core.inbox import Inbox, Push
from spend_watchdog.core.ports import Notice, Reading
from spend_watchdog.gateway import errors
from spend_watchdog.gateway.calls import BudgetQuery, Call, Settled, Settlement, Ticket
from spend_watchdog.gateway.errors import Rejection

T = TypeVar("T")

# News that needs no answer waits this long for a question to travel with, which saves the engine a pass.
_LINGER = 0.005


class Bridge:
    def __init__(self, source: str, inbox: Inbox) -> None:
        self.source = source
        self.subscription = False  # A call has come with a login in place of a key, so a plan pays for it.
        self._inbox = inbox
        self._timer: asyncio.Handle | None = None

    @property
    def dry_run(self) -> bool:
        return self._inbox.dry_run

    async def admit(self, call: Call) -> Ticket:
        """Wait for the call's turn. The ticket must then be settled."""
        answer: asyncio.Future[str | None] = asyncio.Future()
        ticket = Ticket(call, partial(_resolve, answer))
        self._ask(ticket)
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
        self._ask(BudgetQuery(call, partial(_resolve, answer)))
        return await answer

    async def give_way(self) -> None:
        """Threads share one interpreter, so parsing a flood of requests would slow a stop down."""
        while self._inbox.stopping:
            await asyncio.sleep(0.02)

    def settle(self, ticket: Ticket, settlement: Settlement | None) -> None:
        self._tell(Settled(ticket, settlement))

    def warn(self, key: str, text: str) -> None:
        self._tell(Push(self.source, Reading(notices=[Notice(key, text)])))

    def _ask(self, message: object) -> None:
        self._inbox.send(message, wake=False)
        self._wake()

    def _tell(self, message: object) -> None:
        self._inbox.send(message, wake=False)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_LINGER, self._wake)

    def _wake(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._inbox.wake()


def _resolve(future: asyncio.Future[T], value: T) -> None:
    """From the engine's thread. The agent may have hung up meanwhile, or the server closed."""
    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else future.set_result(value))
