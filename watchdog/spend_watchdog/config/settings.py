"""What the settings of every source, target and alert share, and the loaded config."""

import socket
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, field_validator

from spend_watchdog.config.traits import MODEL_PROVIDERS, Effect, Machine, Needs, Provider, Suggestion
from spend_watchdog.config.values import Duration, Interval, Price, Secret, Text, choice, scalar
from spend_watchdog.core.alerts import LEVELS, Level
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Channel, Source, Target
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.state import Hold
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import MINUTE, Measure

MinLevel = Annotated[Level, choice(*LEVELS, warn="warning")]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    @field_validator("*", mode="before")
    @classmethod
    def _has_a_value(cls, value: object) -> object:
        # Read as "left out", a forgotten value would quietly drop a limit or widen a selector.
        return scalar(value) if value is None else value


class ModelPrice(Settings):
    """Dollars per million tokens."""

    input: Price
    output: Price
    cache_read: Price | None = None
    cache_write: Price | None = None
    cache_write_1h: Price | None = None


class Part(Settings):
    """A source, a target or an alert channel."""

    environment: ClassVar[tuple[str, ...]] = ()  # Variables that it reads, none a secret. A user's service gets them.

    type: Text

    def origin(self) -> dict[str, Any]:
        """The settings by which it is recognised after a rename: all but those for timing and alert level.

        A short digest of them is stored. A key is too long to guess from that, but leave out any password.
        """
        return {key: value for key, value in self if key not in ("every", "lag", "blind_after", "min_level")}

    def mistakes(self, name: str, config: "Config") -> Iterator[tuple[str, str]]:
        """Keys that do not fit the rest of the config, and why. Broken entries are missing from `config`."""
        yield from ()

    def cautions(self, name: str, config: "Config") -> Iterator[str]:
        """What is allowed but probably not meant."""
        yield from ()

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion | None:
        """What `init` should write for this type. It contacts nothing, and reads no secret."""
        return None

    def needs(self, name: str) -> Needs:
        return Needs()

    def adopt(self, listener: Any, config: "Config") -> None:
        """A reload has kept the `Listener` that these settings built. Give it what it uses of the new config."""


class SourceSettings(Part):
    labels: ClassVar[tuple[str, ...]] = ()
    measures: ClassVar[tuple[Measure, ...]] = ("spend",)
    # A charge that lacks one of these mixes many of its values, so under `each` it counts for none of them.
    mixed_labels: ClassVar[tuple[str, ...]] = ()
    resolution: ClassVar[float] = 0  # The span of one charge.
    vendors: ClassVar[frozenset[str]] = frozenset()  # Whose bills its charges may be on.
    paid: ClassVar[bool] = False  # Polls cost money, so a restart or an error buys no extra one.
    local: ClassVar[bool] = False  # Polls bother nobody, so errors need no backing off.
    has_history: ClassVar[bool] = True  # Its first reading can tell what was spent before it.
    admits_calls: ClassVar[bool] = False  # It is asked before each call, and refuses those that do not fit.
    providers: ClassVar[tuple[Provider, ...]] = MODEL_PROVIDERS  # Where `simulate` takes it to see spend.
    delay: ClassVar[float] = 0  # The typical time from spending to being reported, for `simulate`.

    every: Interval = MINUTE
    lag: Duration = 15 * MINUTE
    blind_after: Interval | None = None

    @abstractmethod
    def build(self, config: "Config") -> Source: ...

    @property
    def patience(self) -> float:
        return self.blind_after or max(5 * MINUTE, 3 * self.every)

    def overlap(self, other: "SourceSettings") -> Literal["sure", "maybe"] | None:
        """Whether a rule that adds both would count some spend twice."""
        if self.origin() == other.origin():
            return "sure"
        return "maybe" if self.type != other.type and self.vendors & other.vendors else None

    def is_same(self, other: "SourceSettings") -> bool:
        return self.origin() == other.origin() or self.overlap(other) == "sure"

    def price_source(self) -> str | None:
        """The source at whose dollars for a token the engine prices this one's tokens, if any."""
        return None

    def sees(self, provider: Provider) -> bool:
        return provider in self.providers

    def agent_program(self) -> str | None:
        """The one program whose calls it sees, if it reads an agent's own logs."""
        return None

    def only_regions(self) -> tuple[str, ...]:
        """The regions that it is limited to, if any."""
        return ()

    def assumptions(self, name: str) -> Iterator[str]:
        """What else `simulate` has to take for granted about the agent, as sentences."""
        yield from ()


class Runaway(NamedTuple):
    """The agent that `simulate` plays: where it spends, and the sources that see it."""

    provider: Provider
    labels: Mapping[str, str]
    sources: Sequence[SourceSettings]


class TargetSettings(Part):
    probe_proves: ClassVar[str] = ""  # What `drill` may claim if a probe finds no fault.

    every: Interval = 30

    @abstractmethod
    def build(self, config: "Config") -> Target: ...

    def effect(self, agent: Runaway, config: "Config") -> Effect:
        """By default it stops the agent itself. That ends its calls, but not the instances that it has launched."""
        return Effect() if agent.provider == "ec2" else Effect(("calls",))

    @classmethod
    def undoer(cls, config: "Config", hold: Hold) -> Target:
        """A target that can undo a hold whose own target has left the config."""
        raise Failure(f'put a {hold.type} target named "{hold.target}" back in the config', permanent=True)


class AlertSettings(Part):
    paid: ClassVar[bool] = False  # Each alert costs money, so a day has only so many.

    min_level: MinLevel = "info"

    @abstractmethod
    def build(self, config: "Config") -> Channel: ...

    def recipients(self) -> tuple[str, ...]:
        """Each gets a delivery of its own, so that retrying one does not repeat the others."""
        return ("",)

    def has_buttons(self) -> bool:
        """Whether it shows an alert's buttons, and sends a `ButtonRequest` for each press."""
        return False

    def repeat_after(self) -> float | None:
        """How soon a critical alert is sent again if nobody acknowledges it."""
        return None


@dataclass(frozen=True)
class Config:
    path: Path | None
    state_dir: Path
    sources: Mapping[str, SourceSettings]
    rules: Mapping[str, Rule]
    targets: Mapping[str, TargetSettings] = field(default_factory=dict)
    alerts: Mapping[str, AlertSettings] = field(default_factory=dict)
    prices: Mapping[str, ModelPrice] = field(default_factory=dict)
    update_prices: str | None = None  # The URL that newer price lists come from.
    price_list: Path | None = None  # Where the last good one of them is kept.
    zone: tzinfo = UTC
    dry_run: bool = False
    hostname: str | None = None
    heartbeat: Secret | None = None
    metrics: tuple[str, int] | None = None
    cautions: tuple[str, ...] = ()
    modified: float | None = field(default=None, compare=False)  # The file's time, just before it was read.
    broken: frozenset[tuple[str, str]] = frozenset()  # While loading: the section and name of bad entries.

    @property
    def host(self) -> str:
        """What alerts call this watchdog."""
        return safe(self.hostname or socket.gethostname(), 60)

    def is_dry_run(self, rule: str) -> bool:
        """By the file's `mode` or by the rule's own. An incident may name a rule that has left the config."""
        return self.dry_run or (rule in self.rules and self.rules[rule].mode == "dry-run")

    def parts(self) -> Iterator[tuple[str, str, Part]]:
        """Every source, target and alert, with its section and its name."""
        for section in ("sources", "targets", "alerts"):
            yield from ((section, name, part) for name, part in getattr(self, section).items())
