"""What passes between a gateway and the engine. None of it holds a key, a prompt or a reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from spend_watchdog.core.charges import Labels, labels
from spend_watchdog.core.inbox import Listener
from spend_watchdog.core.ports import Source
from spend_watchdog.core.usage import Usage, Variant


class ProxySettings(NamedTuple):
    base_url: str
    api: str
    max_input_tokens: int | None
    allow_unmetered: bool
    max_tool_output: int | None = None
    intercepted: bool = False  # The agent takes the gateway for the provider itself, so paths go as they are.


@dataclass(frozen=True)
class Call:
    """A request, before it is forwarded."""

    source: str
    model: str = ""
    size: int = 0  # Its input tokens, going by its length.
    max_output: int | None = None  # Of each choice.
    key: str = ""  # A hash.
    turn: str = ""  # A hash of its newest turn, for `repeats`.
    provider: str | None = None  # Whose prices apply, if the upstream tells.
    variant: Variant = ()
    cache_writes: tuple[str, ...] = ()  # The dearer units in which its input may be billed.
    choices: int = 1  # How many answers it asks for.
    background: bool = False  # The provider carries on if the connection is lost.
    stored_input: bool = False  # It has the model read what the provider keeps, such as a file.

    @property
    def peer_group(self) -> str:
        """Calls to one model that agree in this are likely to use about as much as each other."""
        return f"{self.key}+stored" if self.stored_input else self.key

    @property
    def labels(self) -> Labels:
        return labels(key=self.key, model=self.model)


@dataclass(frozen=True)
class Settlement:
    """How a call ended, and what its reply showed of its cost."""

    usage: tuple[Usage, ...] = ()  # First that of the model that answered. A part with no model is that one's too.
    stated: int | None = None  # Micro-dollars, if the reply says what it cost.
    reported: bool = True  # Otherwise the counts are only what was seen before it ended.
    answered: bool = True  # The agent got its answer, so the same turn again is a repeat and no retry.
    still_running: bool = False  # The gateway lost sight of a background response, which goes on being billed.


@dataclass(eq=False)
class Ticket:
    """One call's place in line. `answer` is told once: None to go ahead, or why the call is refused."""

    call: Call
    answer: Callable[[str | None], None]
    under_way: bool = False  # The provider began it unasked. It never waits, and is charged even if it is refused.


@dataclass(eq=False)
class Watch:
    """An open socket. `tripped` is told why a rule that judges `call` has tripped, and whether it stops anything."""

    call: Call
    tripped: Callable[[str, bool], None]


class Unwatch(NamedTuple):
    watch: Watch


class Settled(NamedTuple):
    """Ends a ticket, wherever it stands. With no settlement, the call has cost nothing."""

    ticket: Ticket
    settlement: Settlement | None


class BudgetQuery(NamedTuple):
    """Asks how each rule that would judge this call stands."""

    call: Call
    answer: Callable[[dict[str, Any]], None]


class Gate(Source, Listener):
    """A source that asks before each call: it sends the inbox a `Ticket`, and later a `Settled`."""
