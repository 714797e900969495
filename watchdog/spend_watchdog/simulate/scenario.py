"""A scenario: how a runaway agent spends if nothing stops it."""

import os
from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path
from typing import Annotated

from pydantic import Field

from spend_watchdog.config.document import ConfigError, Document, Place
from spend_watchdog.config.settings import Settings
from spend_watchdog.config.traits import PROVIDERS, Provider
from spend_watchdog.config.values import (
    LONGEST_DURATION,
    Count,
    Flag,
    Interval,
    Many,
    Money,
    Rate,
    Text,
    choice,
    suggestion,
)
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import DAY, HOUR, Measure, dollars

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("incidents").glob("*.yaml"))}

_LABELS = ("key", "project", "model", "region", "instance_type", "service", "account")
_MOST_LAUNCHES = 1000
_MOST_SPEND = 10**18  # Micro-dollars. The ledger holds 64 bits.
_STEADY_FOR = 30 * DAY


class CallSize(Settings):
    spend: Money = 845_000
    tokens: Count = 81_500


class Phase(Settings):
    length: Interval = Field(alias="for")
    rate: Rate | None = None
    spend: Money | None = None
    instances: Count = 1
    again_every: Interval | None = None

    @property
    def hourly(self) -> float:
        return self.rate or (self.spend or 0) * HOUR / self.length

    @property
    def launches(self) -> int:
        return ceil(self.length / self.again_every) if self.again_every else 1


class Scenario(Settings):
    description: Text = ""
    provider: Annotated[Provider, choice(*PROVIDERS)] | None = None  # Default: each model provider that is watched.
    labels: dict[str, Text] = Field(default_factory=dict)
    call: CallSize = CallSize()
    repeats: Flag = False
    phases: Annotated[Many[Phase], Field(min_length=1)]

    @property
    def length(self) -> float:
        return sum(phase.length for phase in self.phases)

    def per_micro(self, measure: Measure) -> float:
        """How much of `measure` goes with each micro-dollar."""
        if measure in ("spend", "rate"):
            return 1
        return (self.call.tokens if measure == "tokens" else 1) / self.call.spend


def steady(hourly: int, provider: Provider | None) -> Scenario:
    """The scenario that `--rate` stands for."""
    scenario = Scenario.model_construct(
        description=f"A steady {dollars(hourly)}/h for {_STEADY_FOR // DAY} days",
        provider=provider,
        phases=(Phase.model_construct(length=_STEADY_FOR, rate=hourly),),
    )
    for _, message in _mistakes(scenario):
        raise Refusal(f"--rate {message}")
    return scenario


def find(words: Sequence[str]) -> dict[str, Scenario]:
    """Scenarios by name, each word being a built-in one or a file. Raises the mistakes of all files at once."""
    scenarios, mistakes = {}, []
    for word in dict.fromkeys(words):
        path = BUILT_IN.get(word, Path(word))
        if not path.suffix and not os.path.exists(word):
            raise Refusal(f'no scenario or file is named "{safe(word)}". {suggestion(word, BUILT_IN)}')
        shared = sum(Path(other).stem == path.stem for other in set(words)) > 1
        try:
            scenarios[word if shared else path.stem] = load(path)
        except ConfigError as error:
            mistakes.append(str(error))
    if mistakes:
        raise ConfigError("\n".join(mistakes))
    return scenarios


def load(path: Path) -> Scenario:
    document = Document(path)
    if isinstance(alone := document.data.get("phases"), dict):  # One phase, not a list: its line numbers have no index.
        document.validate(Phase, alone, ("phases",))
        document.finish()
    scenario = document.validate(Scenario, document.data)
    for place, message in _mistakes(scenario) if scenario else ():
        document.complain(place, message)
    document.finish()
    assert scenario
    return scenario


def _mistakes(scenario: Scenario) -> Iterator[tuple[Place, str]]:
    phases, is_fleet = scenario.phases, scenario.provider == "ec2"
    for label in scenario.labels:
        if label not in _LABELS:
            yield ("labels", label), f"unknown label. {suggestion(label, _LABELS)}"
    for key in scenario.model_fields_set & {"call", "repeats"} if is_fleet else ():
        yield (key,), "is for calls to a model, and does not go with provider: ec2"
    for index, phase in enumerate(phases):
        if bool(phase.rate) == bool(phase.spend):
            yield ("phases", index), "needs either a rate, such as $500/h, or the spend of the whole phase"
        if phase.spend and phase.again_every:
            yield ("phases", index, "again_every"), "goes with rate, the price of one launch"
        for key in () if is_fleet else phase.model_fields_set & {"instances", "again_every"}:
            yield ("phases", index, key), "needs provider: ec2"
    if scenario.length > LONGEST_DURATION:
        yield ("phases",), "last over the limit of 366d together"
    elif sum(phase.launches * phase.instances for phase in phases) > _MOST_LAUNCHES:
        yield ("phases",), f"are over the limit of {_MOST_LAUNCHES:,} {'instances' if is_fleet else 'phases'}"
    elif (
        sum(p.hourly * p.length * p.launches for p in phases) / HOUR * max(1, scenario.per_micro("tokens"))
        > _MOST_SPEND
    ):
        yield ("phases",), "would spend more than can be counted"
