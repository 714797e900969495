"""Carries questions from a gateway's event loop to the engine's inbox, and the answers back.

Waking another thread and being woken by it would take longer than the decision itself. So if the engine's loop is
idle, the gateway's thread runs the engine's admission in its place.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any, TypeVar, TypeVarTuple

from spend_watchdog.core.inbox import Inbox, Push
from spend_watchdog.core.ports import Notice, Reading
from spend_watchdog.gateway import errors
from spend_watchdog.gateway.calls import BudgetQuery, Call, Settled, Settlement, Ticket, Unwatch, Watch

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# News that needs no answer waits this long for `flush`, so that the agent can have its reply first.
_LINGER = 0.005
_PASS_EVERY = 0.2  # The engine is asked for a whole pass this often, while calls keep coming.


class Bridge:
    def __init__(self, source: str, inbox: Inbox) -> None:
        self.source = source
        self.subscription = False  # A call has come with a login in place of a key, so a plan pays for it.
        self._inbox = inbox
        self._lingering: asyncio.Handle | None = None
        self._flushing = False
        self._pass_due = False
        self._unsettled = 0

    @property
    def dry_run(self) -> bool:
        return self._inbox.dry_run

    async def admit(self, call: Call) -> Ticket:
        """Wait for the call's turn. The ticket must then be settled."""
        answer: asyncio.Future[str | None] = asyncio.Future()
        ticket = Ticket(call, on_this_loop(partial(_resolve, answer)))
        self._open(ticket)
        try:
            refusal = await answer
        except asyncio.CancelledError:
            self.settle(ticket, None)
            raise
        if refusal:
            self._unsettled -= 1
            raise errors.exhausted(refusal)
        return ticket

    def book(self, call: Call, refused: Callable[[str], None]) -> Ticket:
        """For a call that is already under way. The ticket must be settled, whether or not it is refused."""
        ticket = Ticket(call, on_this_loop(lambda refusal: refused(refusal) if refusal else None), under_way=True)
        self._open(ticket)
        return ticket

    def watch(self, watch: Watch) -> None:
        self._tell(watch)

    def unwatch(self, watch: Watch) -> None:
        self._tell(Unwatch(watch))

    async def budget(self, call: Call) -> dict[str, Any]:
        answer: asyncio.Future[dict[str, Any]] = asyncio.Future()
        self._inbox.send(BudgetQuery(call, on_this_loop(partial(_resolve, answer))), wake=False)
        self.flush()
        return await answer

    async def give_way(self) -> None:
        """Threads share one interpreter, so parsing a flood of requests would slow a stop down."""
        while self._inbox.stopping:
            await asyncio.sleep(0.02)

    def settle(self, ticket: Ticket, settlement: Settlement | None) -> None:
        self._unsettled -= 1
        self._tell(Settled(ticket, settlement))

    def warn(self, key: str, text: str) -> None:
        self._tell(Push(self.source, Reading(notices=[Notice(key, text)])))

    def flush(self) -> None:
        """Have the engine take what was sent. All that comes in one turn of the event loop shares one commit."""
        if not self._flushing:
            self._flushing = True
            asyncio.get_running_loop().call_soon(self._deliver)

    def _open(self, ticket: Ticket) -> None:
        self._unsettled += 1
        self._inbox.send(ticket, wake=False)
        if self._unsettled == 1:  # There is no other call to share a commit with.
            self._deliver()
        else:
            self.flush()

    def _tell(self, message: object) -> None:
        self._inbox.send(message, wake=False)
        self._lingering = self._lingering or asyncio.get_running_loop().call_later(_LINGER, self.flush)

    def _deliver(self) -> None:
        if self._lingering:
            self._lingering.cancel()
        self._lingering, self._flushing = None, False
        if not self._inbox:
            return
        if not self._inbox.take_now():
            self._inbox.wake()
        elif not self._pass_due:
            self._pass_due = True
            asyncio.get_running_loop().call_later(_PASS_EVERY, self._ask_for_pass)

    def _ask_for_pass(self) -> None:
        self._pass_due = False
        self._inbox.wake()


def on_this_loop(callback: Callable[[*Ts], None]) -> Callable[[*Ts], None]:
    """The callback, for the engine to call from whichever thread runs it."""
    loop, thread = asyncio.get_running_loop(), get_ident()

    def call(*arguments: *Ts) -> None:
        if get_ident() == thread:
            callback(*arguments)
            return
        with suppress(RuntimeError):  # The server has closed meanwhile.
            loop.call_soon_threadsafe(callback, *arguments)

    return call


def _resolve(future: asyncio.Future[T], value: T) -> None:
    if not future.done():  # The agent may have hung up.
        future.set_result(value)
