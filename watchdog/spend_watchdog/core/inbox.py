"""How news reaches the engine from outside its loop: readings that are pushed, and commands from a person."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.ports import Finding, Poll, Reading


@dataclass(frozen=True)
class ResumeRequest:
    rules: tuple[str, ...] = ()  # None of them means all.
    value: str | None = None
    allow: str | None = None  # As typed: it is dollars to one rule, and tokens or calls to another.
    by: str = ""


@dataclass(frozen=True)
class AckRequest:
    acknowledged_by: str  # Not `by`: in a request file, this name is what tells it from a resume.


@dataclass(frozen=True)
class StopRequest:
    rules: tuple[str, ...]
    value: str | None = None
    by: str = ""


@dataclass(frozen=True)
class AllowRequest:
    rule: str
    amount: str  # As typed.
    value: str | None = None
    by: str = ""


@dataclass(frozen=True)
class ButtonRequest:
    token: str
    by: str


Request = AckRequest | ResumeRequest | StopRequest | AllowRequest | ButtonRequest


@dataclass(frozen=True)
class Reply:
    lines: list[str]
    status: int  # For the command line to exit with. 2 is a refusal, which has changed nothing.
    alert: Alert | None = None  # After a button: its alert, with the buttons that are left.


class Command(NamedTuple):
    """`reply` is called once, on the engine's loop, when the command has been carried out and saved."""

    request: Request
    reply: Callable[[Reply], None]
    program: str | None = None  # The first word of any command that the reply suggests, such as `/watchdog`.


class Push(NamedTuple):
    """A reading that nobody polled for. Its functions are called on the engine's loop, so they must be quick."""

    source: str
    reading: Reading | Callable[[Poll], Reading]  # A function, for one that builds on the source's memo.
    stored: Callable[[bool], None] | None = None  # Told whether the reading reached the disk.


class Inbox:
    """Any thread may send. The engine takes the messages in order, at the start of a pass.

    Besides `Push` and `Command`, they may be a gateway's: see `gateway/calls.py`.
    """

    def __init__(self, wake: Callable[[], None]) -> None:
        self.wake = wake
        # Has the engine take the messages on the caller's own thread, if that is possible now. False if it did not.
        self.take_now: Callable[[], bool] = lambda: False
        self._messages: deque[object] = deque()
        # The engine sets these two, for listeners to read.
        self.dry_run = False
        self.stopping = False  # A stop has just begun, and should have the processor to itself.
        # The daemon sets this. It gives the lines of `status`, with `program` as the first word of commands in them.
        self.status: Callable[[str], list[str]] = lambda program: ["The watchdog is starting."]

    def __bool__(self) -> bool:
        return bool(self._messages)

    def send(self, message: object, *, wake: bool = True) -> None:
        self._messages.append(message)
        if wake:
            self.wake()

    def take(self) -> Iterator[object]:
        for _ in range(len(self._messages)):
            yield self._messages.popleft()


class Listener(ABC):
    """A source or a channel that waits for news on a port or a socket of its own.

    Only the daemon opens one, and `exec` its sources, so other commands work beside them. One with unchanged settings
    stays open through a reload, so it must be built from those settings alone, or see `Part.adopt`.
    """

    @abstractmethod
    def open(self, name: str, inbox: Inbox) -> None:
        """Start listening. `name` is its name in the config. A source reports any trouble when it is next polled."""

    @abstractmethod
    def close(self) -> None:
        """Give up the port and the thread, at once."""

    def health(self) -> Finding | None:
        """For a channel, which is never polled: whether commands can reach it now. None if that is not known."""
        return None
