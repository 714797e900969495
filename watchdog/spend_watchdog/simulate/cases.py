"""A case is one scenario at one provider and account, with the part of a config that applies to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC
from typing import NamedTuple

from spend_watchdog.config.settings import Config, Runaway, SourceSettings
from spend_watchdog.config.traits import MODEL_PROVIDERS, PROVIDERS, Activity, Provider
from spend_watchdog.core.charges import labels as as_labels
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import Period, dollars, duration
from spend_watchdog.simulate.scenario import Scenario

_ENDS = {"calls": "ends the calls", "instances": "stops the instances", "launches": "prevents launches"}


def longest_wait(source: SourceSettings) -> float:
    """From spending to the engine's knowing of it."""
    return 0 if source.admits_calls else source.delay + source.every


def _timing(source: SourceSettings) -> str:
    if source.admits_calls:
        return "before each call"
    polls = f"read every {duration(source.every)}"
    return f"{duration(source.delay)} late, {polls}" if source.delay else polls


class SimulatedTarget(NamedTuple):
    """A target, and what it ends of the spend."""

    ends: tuple[Activity, ...]
    every: float = 1
    grace: float = 0
    condition: str = ""  # What has to be true for that, and cannot be known here.

    @property
    def does(self) -> str:
        return " and ".join(_ENDS[activity] for activity in self.ends) or "cannot end this spend"

    @property
    def stops_spend(self) -> bool:
        return "calls" in self.ends or "instances" in self.ends


@dataclass(frozen=True)
class Case:
    scenario: Scenario
    provider: Provider
    labels: Mapping[str, str]
    sources: Mapping[str, SourceSettings]
    targets: Mapping[str, SimulatedTarget]
    rules: Mapping[str, Rule]  # Those that count the spend, each left with the one source that shows it first.
    notes: tuple[str, ...] = ()  # What else was assumed or left out.

    def assumptions(self) -> Iterator[str]:
        seen = [f"{name} ({_timing(source)})" for name, source in self.sources.items()]
        seen_by = f"Seen by {', '.join(seen)}." if seen else "No rule sees it."
        yield f"Spent at {self.provider}. {seen_by}"
        effective = {name: target for name, target in self.targets.items() if target.ends}
        for name, target in (effective or self.targets).items():
            grace = f", after {duration(target.grace)} of grace" if target.grace else ""
            condition = f", if {target.condition}" if target.condition else ""
            yield f"Target {name} {target.does}{grace}{condition}."
        if any(rule.measure == "repeats" for rule in self.rules.values()):
            yield "Every call sends the same turn."
        if any(rule.measure in ("tokens", "calls") for rule in self.rules.values()):
            call = self.scenario.call
            yield f"A call costs {dollars(call.spend)} and has {call.tokens:,} tokens."
        yield from self.notes


def watched(config: Config) -> list[Provider]:
    """The providers at which some rule sees spend. A source that sees several may stand for its first."""
    sources = [config.sources[name] for rule in config.rules.values() for name in rule.sources]
    seen = [tuple(filter(source.sees, PROVIDERS)) for source in sources]
    models = [provider for provider in MODEL_PROVIDERS if (provider,) in seen]
    for several in seen:
        if several and "ec2" not in several and set(several).isdisjoint(models):
            models.append(several[0])
    return [*models, "ec2"] if any(source.sees("ec2") for source in sources) else models


def usual_scenarios(config: Config) -> list[str]:
    """The built-in ones that this config is meant to meet."""
    providers = watched(config)
    has_agent = any(config.sources[name].agent_program() for rule in config.rules.values() for name in rule.sources)
    has_models = providers != ["ec2"]
    fits = {"coding-agent": has_agent, "fast-loop": has_models, "fleet": "ec2" in providers, "slow-burn": has_models}
    return [name for name in fits if fits[name]]


def cases_of(config: Config, scenario: Scenario) -> Iterator[Case]:
    """One for each provider and account at which the agent could be spending. There is always one."""
    models = [provider for provider in watched(config) if provider != "ec2"] or MODEL_PROVIDERS[:1]
    used = {name for rule in config.rules.values() for name in rule.sources}
    if region := scenario.labels.get("region"):
        used = {name for name in used if region in (config.sources[name].only_regions() or [region])}
    for provider in [scenario.provider] if scenario.provider else models:
        able = {name: source for name, source in config.sources.items() if name in used and source.sees(provider)}
        for seeing in dict.fromkeys(_seeing(able, chosen) for chosen in able.values()) or [()]:
            others = sorted(able.keys() - seeing)
            notes = [f"It is taken not to show in {listed(others)}."] if others else []
            yield _case(config, scenario, provider, {name: able[name] for name in seeing}, notes)


def _seeing(able: Mapping[str, SourceSettings], chosen: SourceSettings) -> tuple[str, ...]:
    """Two sources of one kind are two accounts or two logs, and the agent spends in only one of them."""

    def kind(source: SourceSettings) -> str:
        return "an agent's logs" if source.agent_program() else source.type

    used = {kind(source): source for source in [*reversed([*able.values()]), chosen]}
    return tuple(name for name, source in able.items() if source.is_same(used[kind(source)]))


def _case(
    config: Config, scenario: Scenario, provider: Provider, seeing: Mapping[str, SourceSettings], notes: list[str]
) -> Case:
    labels, rules = dict(scenario.labels), {}
    for rule in config.rules.values():
        readers = [name for name in rule.sources if name in seeing]
        if not readers or (rule.measure == "repeats" and not scenario.repeats):
            continue
        # No rule can name an instance that the agent has yet to launch.
        for label in sorted(rule.where.keys() - labels.keys() - {"instance"}):
            labels[label] = min(rule.where[label])
            notes.append(f"Its {label} is taken to be {labels[label]}, as in rule {rule.name}.")
        if rule.group_of(as_labels(**labels)) is None:
            notes.append(f"Rule {rule.name} does not count it: its where leaves it out.")
            continue
        # Keep only the fastest source. With several, the same spend would count twice and trip too soon.
        first = min(readers, key=lambda name: longest_wait(seeing[name]))
        # In UTC, so that neither the host's zone nor daylight saving changes the answer.
        rules[rule.name] = replace(rule, sources=(first,), per=rule.per and Period(rule.per.unit, UTC))
    read = {name: seeing[name] for rule in rules.values() for name in rule.sources}
    for name, source in read.items():
        if (regions := source.only_regions()) and "region" not in labels:
            notes.append(f"It is taken to be in {listed(regions)}. In any other region, {name} would miss it.")
        notes += source.assumptions(name)
    agent, targets = Runaway(provider, labels, list(seeing.values())), {}
    for name in (name for rule in rules.values() for name in rule.stop):
        settings = config.targets[name]
        ends, provided, grace = settings.effect(agent, config)
        targets[name] = SimulatedTarget(ends, settings.every, grace if ends else 0, " and ".join(provided))
    return Case(scenario, provider, labels, read, targets, rules, tuple(notes))
