"""Carries questions from a gateway's event loop to the engine's inbox, and the answers back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from spend_watchdog.core.inbox import Inbox, Push
from spend_watchdog.core.ports import Notice, Reading
from spend_watchdog.gateway import errors
from spend_watchdog.gateway.calls import BudgetQuery, Call, Settled, Settlement, Ticket, Unwatch, Watch

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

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
        ticket = Ticket(call, on_this_loop(partial(_resolve, answer)))
        self._ask(ticket)
        try:
            refusal = await answer
        except asyncio.CancelledError:
            self.settle(ticket, None)
            raise
        if refusal:
            raise errors.exhausted(refusal)
        return ticket

    def book(self, call: Call, refused: Callable[[str], None]) -> Ticket:
        """For a call that is already under way. The ticket must be settled, whether or not it is refused."""
        ticket = Ticket(call, on_this_loop(lambda refusal: refused(refusal) if refusal else None), under_way=True)
        self._ask(ticket)
        return ticket

    def watch(self, watch: Watch) -> None:
        self._tell(watch)

    def unwatch(self, watch: Watch) -> None:
        self._tell(Unwatch(watch))

    async def budget(self, call: Call) -> dict[str, Any]:
        answer: asyncio.Future[dict[str, Any]] = asyncio.Future()
        self._ask(BudgetQuery(call, on_this_loop(partial(_resolve, answer))))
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


def on_this_loop(callback: Callable[[*Ts], None]) -> Callable[[*Ts], None]:
    """The callback, for the engine to call from its own thread."""
    loop = asyncio.get_running_loop()

    def call(*arguments: *Ts) -> None:
        with suppress(RuntimeError):  # The server has closed meanwhile.
            loop.call_soon_threadsafe(callback, *arguments)

    return call


def _resolve(future: asyncio.Future[T], value: T) -> None:
    if not future.done():  # The agent may have hung up.
        future.set_result(value)
