"""The working state: everything besides the ledger that must outlive a crash.

It is stored whole, as JSON, so these fields are a file format. Add fields with defaults; anything
else takes a migration.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.charges import Gauge
from spend_watchdog.core.rules import Resume

StopState = Literal["stopping", "stopped", "failed", "dry-run"]
Cause = Literal["limit", "blind", "hand"]  # The last is the `stop` command.


@dataclass
class Stop:
    """How one target stands in one incident."""

    state: StopState = "stopping"
    count: int = 0  # Resources stopped so far; in a dry run, those that would be.
    names: list[str] = field(default_factory=list)  # The first few of them.
    summary: str = ""  # "killed 5 processes"
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    caveat: str = ""  # Why the stop is not enough, although it worked. It stays until the incident closes.
    hints: list[str] = field(default_factory=list)  # How to start again what `resume` does not.
    told: str = ""  # The `news` that the owner last heard. The announcer writes it.
    revived: list[str] = field(default_factory=list)  # Held, found up and stopped again. The announcer empties it.
    pursued: list[str] = field(default_factory=list)  # Ids of the resources that the latest sweep set out to stop.

    @property
    def news(self) -> str:
        if self.state == "stopped" and self.caveat:
            return "caveat"
        return "idle" if self.state == "stopped" and not self.summary else self.state

    @property
    def is_untold(self) -> bool:
        return bool(self.revived) or self.news not in (self.told, "stopping")


@dataclass
class Incident:
    id: int
    rule: str
    group: str
    cause: Cause
    opened: float
    headline: str  # "burst tripped: $50.70 of $50.00 in 10m"
    dry_run: bool = False
    each: str | None = None  # The label whose value `group` is.
    period: float | None = None
    labels: dict[str, str] = field(default_factory=dict)  # Under `each`, the other labels of the group's latest charge.
    source: str | None = None  # Under `each`, the source of that charge.
    repeat: int = 0  # How many trips came just before it, each of which `resume_after` lifted.
    # The rest changes while it is open. Each field's writer is named beside it.
    stops: dict[str, Stop] = field(default_factory=dict)  # Enforcer
    announced: bool = False  # Announcer
    stopped_at: float | None = None  # Announcer: when every target had first reported.
    leak_told: int = 0  # Announcer: the spend after the stop at the last alarm about it, in tenths of the limit.
    acknowledged: bool = False  # Commands
    refusal: tuple[float, int] | None = None  # Judge: when a gateway last refused a call, and what that call needed.

    @property
    def holds_something(self) -> bool:
        """A stop by hand does even with no target: a gateway refuses all its calls."""
        return (bool(self.stops) or self.cause == "hand") and not self.dry_run

    @property
    def found_nothing(self) -> list[str]:
        return [name for name, stop in self.stops.items() if stop.news == "idle"]

    @property
    def is_stopping(self) -> bool:
        return any(stop.state == "stopping" for stop in self.stops.values())

    @property
    def is_routine(self) -> bool:
        """The owner has been told already that its rule keeps tripping, so only a failure is news."""
        return self.repeat > 1


@dataclass
class Hold:
    """One change that the watchdog made and owes an undo for, once no incident needs it."""

    id: str
    label: str
    target: str
    type: str
    undo: dict[str, Any]  # Whatever the target needs to put the resource back. Never a secret.
    incidents: list[int] = field(default_factory=list)
    error: str | None = None  # Why the last undo failed.


@dataclass
class Delivery:
    """An alert on its way to one recipient of one channel."""

    id: int
    channel: str
    recipient: str
    alert: Alert
    posted: float
    receipt: str | None = None  # The channel has accepted it, and can be asked whether it arrived.
    accepted: float | None = None
    about_channel: bool = False  # Its own failure is not reported, or two broken channels would never stop.
    ring: int = 1  # On a channel that repeats itself: which time this is.


@dataclass
class Offer:
    """An alert that has buttons, as it stands now: one that has been pressed is gone from it."""

    alert: Alert
    pressed: list[str] = field(default_factory=list)  # A line for each press so far.


@dataclass
class RuleMemory:
    """What one rule remembers, by group. `Resumes` writes the first and the last three, and `Judge` the others."""

    resumes: dict[str, Resume] = field(default_factory=dict)
    warned: dict[str, tuple[float | None, float]] = field(default_factory=dict)  # Period and percentage.
    tripped: dict[str, list[float]] = field(default_factory=dict)  # Periods.
    rehearsed: dict[str, list[float]] = field(default_factory=dict)  # Periods that tripped in a dry run.
    blind_excused: list[str] = field(default_factory=list)  # Sources that `when_blind` ignores until each reads again.
    lifted: dict[str, tuple[float, int]] = field(default_factory=dict)  # By `resume_after`: when last, and how often.
    allowed: dict[str, list[tuple[float, int]]] = field(default_factory=dict)  # By `allow`: when, and how much.


@dataclass
class SourceHealth:
    """How the polls of one source are going."""

    state: Literal["starting", "ok", "blind"] = "starting"
    last_read: float | None = None
    last_attempt: float | None = None
    error: str | None = None
    unseen: float = 0  # Seconds of running time since the last good reading.
    running: list[Gauge] = field(default_factory=list)
    running_seen: float = 0
    names: dict[str, str] = field(default_factory=dict)  # A label value to its human name.
    first_read: float | None = None  # Format 1 did not store it.
    subscription: bool = False  # A flat fee covers its calls, so its dollars are only what the API would charge.
    faults: list[str] = field(default_factory=list)  # What is wrong although it can be read.


@dataclass
class ConfigIdentity:
    """How an entry of the config is recognised after it has been renamed."""

    name: str  # Empty once another entry has taken it.
    traits: dict[str, str]  # Digests of its settings.


@dataclass
class State:
    """Each field has one writer, named beside it, which calls `Store.touch` after a change.

    Before any of them runs, `engine/renames.py` follows the config's renames through all the fields.
    """

    revision: int = 0  # Store
    last_incident: int = 0  # Incidents
    last_letter: int = 0  # Outbox: the id of the latest delivery.
    incidents: list[Incident] = field(default_factory=list)  # Incidents
    holds: dict[str, Hold] = field(default_factory=dict)  # Undo
    outbox: list[Delivery] = field(default_factory=list)  # Outbox
    offers: list[Offer] = field(default_factory=list)  # Offers
    channel_errors: dict[str, str] = field(default_factory=dict)  # Outbox
    marks: dict[str, RuleMemory] = field(default_factory=dict)  # By rule. See its fields.
    notices: dict[str, tuple[float, str]] = field(default_factory=dict)  # Notices: when last seen, and the text.
    bought: dict[str, list[float]] = field(default_factory=dict)  # Outbox: when paid alerts were sent.
    known: dict[str, dict[str, ConfigIdentity]] = field(default_factory=dict)  # renames: by section and lasting key.
    leak_told_at: float | None = None  # Announcer: the last alarm about spend after a stop.
    crashes: list[float] = field(default_factory=list)  # announce_return: those of the last hour.

    def ledger_key(self, source: str) -> str:
        """What a source's charges are filed under, whatever it is called now."""
        return next((key for key, known in self.known.get("sources", {}).items() if known.name == source), source)

    def needs_resume(self, incident: Incident) -> bool:
        """Also if its rule has lost its targets since: what they changed is undone only when it closes."""
        return incident.holds_something or incident.cause == "hand" or bool(self.holds_of(incident))

    def holds_of(self, incident: Incident) -> list[Hold]:
        return [hold for hold in self.holds.values() if incident.id in hold.incidents]

    def owed(self) -> list[Hold]:
        """The holds that no open incident needs, and that are yet to be undone."""
        open_ids = {incident.id for incident in self.incidents}
        return [hold for hold in self.holds.values() if open_ids.isdisjoint(hold.incidents)]

    def memory_of(self, rule: str) -> RuleMemory:
        if rule not in self.marks:
            self.marks[rule] = RuleMemory()
        return self.marks[rule]
