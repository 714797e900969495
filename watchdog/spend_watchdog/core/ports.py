"""What the engine asks of sources, targets and alert channels.

Their methods run off the loop, each under a deadline, and raise `Failure` for anything that a user
could meet. Building one does no I/O and needs no secret.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Literal, NamedTuple

from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.charges import Charge, Gauge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.state import Hold

# In the memo of a source that knows keys by name: each name that the config uses, to the id that it is bound to.
KEY_IDS = "bound names"
# In the memo of a source whose type promises no history: true if it has found one all the same.
HAS_HISTORY = "has history"


class Notice(NamedTuple):
    """A warning for the owner, sent once for each `key`. The key's first word is its kind, as in `price gpt-9`."""

    key: str
    text: str


class Finding(NamedTuple):
    """A line for `check` and `drill`."""

    kind: Literal["proven", "warning", "fault"]
    text: str


class Cover(NamedTuple):
    """A reading holds every charge whose id starts with `prefix` and whose span starts in this range."""

    prefix: str
    start: float
    end: float


@dataclass(frozen=True)
class Poll:
    now: float
    since: float  # No rule needs spend from before this.
    memo: Mapping[str, Any]  # What earlier readings asked to have remembered. Read only.
    continued: bool = False  # The previous reading said `more`.
    part: frozenset[str] | None = None  # If set, read only this, which is one item of `Source.split`.


@dataclass
class Reading:
    """Charges and memo are stored in one transaction, so a crash cannot keep one and lose the other."""

    charges: list[Charge] = field(default_factory=list)
    memo: dict[str, Any] = field(default_factory=dict)  # JSON values to set; None removes a key.
    covers: list[Cover] = field(default_factory=list)  # Stored charges missing from these are dropped.
    withdrawn: list[str] = field(default_factory=list)  # Ids of stored charges to drop, if there are any such.
    keep_largest: bool = False  # A charge replaces a stored one only if it is larger.
    all_new: bool = False  # No charge has an id that was used before, so none need be looked for.
    running: list[Gauge] | None = None  # For `rate` rules: all that runs now.
    names: dict[str, str] = field(default_factory=dict)  # A label value, such as a key's id, to its name.
    notices: list[Notice] = field(default_factory=list)
    # What is wrong although all was read. It stands until a reading gives another list.
    faults: list[str] | None = None
    error: str | None = None  # A part could not be read, although the rest was.
    sound: bool = True  # If False, it is filed but counts as a failed poll, for the reason in `error`.
    more: bool = False  # Poll again at once.
    backlog: int = 0  # With `more`: how much is left to read, in any unit, if that is known. For a progress bar.
    subscription: bool | None = None  # Whether a flat fee covers the latest calls. None if this reading cannot tell.
    clock_ahead: float = 0  # Seconds by which this host's clock is ahead of the one that dated the charges.


class Source(ABC):
    deadline: float = 120

    @abstractmethod
    def read(self, poll: Poll) -> Reading:
        """Fetch what is new. A reading may be lost, so progress is kept in the memo and nowhere else."""

    def split(self, poll: Poll, most: int) -> list[frozenset[str]]:
        """Parts of a long past that can be read side by side, in the order in which one reader would take them."""
        return []

    def probe(self) -> list[Finding]:
        """What else `check` should say."""
        return []

    def close(self) -> None:  # noqa: B027
        """Give up any port or thread, at once."""


@dataclass(frozen=True)
class Resource:
    """One process, key or instance that a target selects."""

    id: str  # The same for the same resource, whichever target selects it.
    label: str
    running: bool = True  # False if it is already down.
    detail: Any = None  # For the target's own use in `stop`.


@dataclass
class Found:
    resources: list[Resource] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What was spared or still bills, and why.
    problems: list[str] = field(default_factory=list)  # Where it could not look. The target is `failed`.
    names: dict[str, str] = field(default_factory=dict)  # As in a reading, for a source that reports only ids.


@dataclass(frozen=True)
class Sweep:
    """One pass of a target over what it selects."""

    each: str | None = None  # A label that the target `narrows` by.
    only: str | None = None  # The one value of that label to stop.
    labels: Mapping[str, str] = field(default_factory=dict)  # The others that its spend bore, such as its project.
    source: str | None = None  # The name of the one that reported its spend, if that is known.
    dry_run: bool = False  # No `stop` will follow the `find`.
    first: bool = True  # No earlier sweep of this incident has reported.
    succeeded: bool = False  # An earlier sweep for these incidents left nothing running.
    about: Mapping[str, str] = field(default_factory=dict)  # The incident's id, rule, each and headline.
    holds: Mapping[str, Hold] = field(default_factory=dict)  # By resource id, whichever incident holds it.
    # Call before a change that `undo` must reverse, with each resource and the data to reverse it.
    # An existing hold keeps its first data. It returns once that is on disk, or after a second.
    hold: Callable[[Sequence[tuple[Resource, dict[str, Any]]]], None] = lambda changes: None
    # Adds to `Outcome.hints` ahead of a change, so that a crash cannot lose them. It waits as `hold` does.
    advise: Callable[[Sequence[str]], None] = lambda hints: None
    cancelled: Event = field(default_factory=Event)  # Set by a resume: do no more harm.
    key_ids: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # Each source's `KEY_IDS`, by its name.
    # Ids that the last sweep set out to stop. They stay selected until they are down.
    pursued: frozenset[str] = frozenset()
    # At an incident's first sweep: what each value of the target's `narrows_by` has added to the rule's total.
    shares: Mapping[str, int] = field(default_factory=dict)


@dataclass
class Outcome:
    stopped: list[str] = field(default_factory=list)  # Labels, each verified.
    survivors: list[str] = field(default_factory=list)  # "label: why". The target is `failed`.
    notes: list[str] = field(default_factory=list)
    caveat: str = ""  # Why the stop is not enough, although it worked. Unlike a note, it gets an alert of its own.
    hints: list[str] = field(default_factory=list)  # How to start again what `undo` does not.
    untouched: list[str] = field(default_factory=list)  # Ids that this sweep was first to hold, and did not change.


class Target(ABC):
    deadline: float = 120
    verbs: tuple[str, str] = ("stop", "stopped")
    nouns: tuple[str, str] = ("resource", "resources")
    narrows_by: str | None = None
    may_widen = False  # If it cannot tell what belongs to a value, it stops more than that.

    @abstractmethod
    def find(self, sweep: Sweep) -> Found:
        """List what is selected. Reads only: `check` and `dry-run` end here."""

    @abstractmethod
    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        """Stop the running resources that `find` gave, and verify it. Safe to repeat."""

    def undo(self, hold: Hold) -> None:
        """Put one held resource back. Safe to repeat, and safe if the change was never made."""
        raise Failure(f"a {hold.type} target cannot undo this", permanent=True)

    def narrows(self, label: str) -> bool:
        """Whether, under `each` with this label, only the value that tripped is stopped."""
        return label == self.narrows_by

    def stranded(self) -> list[tuple[Resource, dict[str, Any]]]:
        """Resources that `stop` has marked, each with the undo data in its mark. For when `state_dir` is lost."""
        return []

    def probe(self) -> list[Finding]:
        """Prove what can be proven without harm, such as permissions."""
        return []


class Channel(ABC):
    deadline: float = 30

    @abstractmethod
    def send(self, alert: Alert, recipient: str) -> str | None:
        """Hand the alert over. Return a receipt if its arrival has yet to be checked."""

    def arrived(self, receipt: str) -> bool:
        """False while on its way. Raise `Undelivered` once it is known to be lost."""
        return True

    def probe(self) -> list[Finding]:
        """What else `drill` can prove, without getting in the daemon's way."""
        return []


class Undelivered(Failure):
    """The channel accepted an alert and then lost it."""
