"""What a config brings to bear on one scenario. Every assumption about a type of source or target is here."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC
from typing import Literal, NamedTuple

from spend_watchdog.config.settings import Config, SourceSettings, TargetSettings
from spend_watchdog.core.charges import labels as as_labels
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import HOUR, MINUTE, Period, dollars, duration
from spend_watchdog.simulate.scenario import PROVIDERS, Provider, Scenario

Effect = Literal["calls", "instances", "launches"]

MODELS: tuple[Provider, ...] = tuple(provider for provider in PROVIDERS if provider != "ec2")


class Visibility(NamedTuple):
    providers: tuple[Provider, ...]
    delay: float  # Typical, from spending to being reported.


SOURCES = {
    "openai": Visibility(("openai",), 5 * MINUTE),
    "anthropic": Visibility(("anthropic",), 5 * MINUTE),
    "openrouter": Visibility(("openrouter",), MINUTE),
    "litellm": Visibility(("litellm",), 10),
    "usage-log": Visibility(MODELS, 0),
    "claude-code": Visibility(("anthropic",), 0),
    "codex": Visibility(("openai",), 0),
    "aws-ec2": Visibility(("ec2",), 0),
    "aws-bedrock": Visibility(("bedrock",), 5 * MINUTE),
    "aws-cost-explorer": Visibility(("bedrock", "ec2"), 12 * HOUR),
    "gateway": Visibility(("openai", "anthropic", "openrouter"), 0),  # Whichever it forwards to.
}

_ALL_CALLS: dict[Provider, tuple[Effect, ...]] = dict.fromkeys(MODELS, ("calls",))

TARGETS: dict[str, dict[Provider, tuple[Effect, ...]]] = {
    "process": _ALL_CALLS,  # Stacks and groups go on launching without the agent.
    "systemd": _ALL_CALLS,
    "api-key": _ALL_CALLS,  # At the provider of its `source`.
    "ec2": {"ec2": ("instances",)},
    "aws-identity": {"bedrock": ("calls",), "ec2": ("launches",)},
    "command": {**_ALL_CALLS, "ec2": ("instances", "launches")},
}

_ENDS = {"calls": "ends the calls", "instances": "stops the instances", "launches": "prevents launches"}


class Watch(NamedTuple):
    """A source that sees the spend."""

    type: str
    every: float
    lag: float

    @property
    def delay(self) -> float:
        return SOURCES[self.type].delay

    @property
    def wait(self) -> float:
        """The longest from spending to the engine's knowing of it."""
        return 0 if self.type == "gateway" else self.delay + self.every


class Brake(NamedTuple):
    """A target, and what it ends of the spend."""

    type: str
    effects: tuple[Effect, ...]
    every: float = 1
    grace: float = 0
    proviso: str = ""  # What has to be true for that, and cannot be known here.

    @property
    def does(self) -> str:
        return " and ".join(_ENDS[effect] for effect in self.effects) or "cannot end this spend"

    @property
    def stops_spend(self) -> bool:
        return "calls" in self.effects or "instances" in self.effects


@dataclass(frozen=True)
class Setup:
    scenario: Scenario
    provider: Provider
    labels: Mapping[str, str]
    watches: Mapping[str, Watch]
    brakes: Mapping[str, Brake]
    rules: Mapping[str, Rule]  # Those that count the spend, each left with the one source that shows it first.
    notes: tuple[str, ...] = ()  # What else was assumed or left out.

    def assumptions(self) -> Iterator[str]:
        seen = [f"{name} ({_timing(watch)})" for name, watch in self.watches.items()]
        yield f"Spent at {self.provider}. " + (f"Seen by {', '.join(seen)}." if seen else "No rule sees it.")
        for name, brake in self.brakes.items():
            grace = f", after {duration(brake.grace)} of grace" if brake.grace else ""
            yield f"Target {name} {brake.does}{grace}" + (f", if {brake.proviso}" if brake.proviso else "") + "."
        if any(rule.measure == "repeats" for rule in self.rules.values()):
            yield "Every call sends the same turn."
        if any(rule.measure in ("tokens", "calls") for rule in self.rules.values()):
            call = self.scenario.call
            yield f"A call costs {dollars(call.spend)} and has {call.tokens:,} tokens."
        yield from self.notes


def watched(config: Config) -> list[Provider]:
    """The providers at which some rule sees spend. A source that could be any model's names only the first."""
    seen = [_providers(config.sources[name]) for rule in config.rules.values() for name in rule.sources]
    models = [provider for provider in MODELS if (provider,) in seen] or ([MODELS[0]] if MODELS in seen else [])
    return [*models, "ec2"] if any("ec2" in sight for sight in seen) else models


def arrangements(config: Config, scenario: Scenario) -> Iterator[Setup]:
    """One for each provider and account at which the agent could be spending. There is always one."""
    models = [provider for provider in watched(config) if provider != "ec2"] or MODELS[:1]
    read = {name for rule in config.rules.values() for name in rule.sources}
    for provider in [scenario.provider] if scenario.provider else models:
        able = {
            name: source
            for name, source in config.sources.items()
            if name in read and provider in _providers(source) and _covers(source, scenario.labels.get("region"))
        }
        for seeing in dict.fromkeys(_seeing(able, chosen) for chosen in able.values()) or [()]:
            notes = (
                [f"It is taken not to show in {listed(others)}."] if (others := sorted(able.keys() - seeing)) else []
            )
            yield _arrange(config, scenario, provider, {name: able[name] for name in seeing}, notes)


def _seeing(able: Mapping[str, SourceSettings], chosen: SourceSettings) -> tuple[str, ...]:
    """Two sources of one type are two accounts or two logs, and the agent spends in only one of them."""
    used = {source.type: source for source in [*reversed([*able.values()]), chosen]}
    return tuple(name for name, source in able.items() if _is_same(source, used[source.type]))


def _is_same(one: SourceSettings, other: SourceSettings) -> bool:
    return one.origin() == other.origin() or one.overlap(other) == "sure"


def _arrange(
    config: Config, scenario: Scenario, provider: Provider, seeing: Mapping[str, SourceSettings], notes: list[str]
) -> Setup:
    watches = {name: Watch(source.type, source.every, source.lag) for name, source in seeing.items()}
    labels, rules = dict(scenario.labels), {}
    for rule in config.rules.values():
        sources = [name for name in rule.sources if name in seeing]
        if not sources or (rule.measure == "repeats" and not scenario.repeats):
            continue
        # No rule can name an instance that the agent has yet to launch.
        for label in sorted(rule.where.keys() - labels.keys() - {"instance"}):
            labels[label] = min(rule.where[label])
            notes.append(f"Its {label} is taken to be {labels[label]}, as in rule {rule.name}.")
        if rule.group_of(as_labels(**labels)) is None:
            notes.append(f"Rule {rule.name} does not count it: its where leaves it out.")
            continue
        # Counted twice, it would trip sooner than it does if only one of them shows it.
        first = min(sources, key=lambda name: watches[name].wait)
        # In UTC, so that neither the host's zone nor daylight saving changes the answer.
        rules[rule.name] = replace(rule, sources=(first,), per=rule.per and Period(rule.per.unit, UTC))
    read = {name: watches[name] for rule in rules.values() for name in rule.sources}
    for name in read:
        if (regions := _regions(seeing[name])) and "region" not in labels:
            notes.append(f"It is taken to be in {listed(regions)}. In any other region, {name} would miss it.")
        if getattr(seeing[name], "max_input_tokens", None):
            notes.append(f"Its calls are taken to be under the max_input_tokens of {name}.")
    brakes = {
        name: _brake(config, config.targets[name], provider, labels, seeing.values())
        for rule in rules.values()
        for name in rule.stop
    }
    return Setup(scenario, provider, labels, read, brakes, rules, tuple(notes))


def _providers(source: SourceSettings) -> tuple[Provider, ...]:
    providers = SOURCES[source.type].providers
    if source.type != "gateway":
        return providers
    behind = "openrouter" if "openrouter" in getattr(source, "base_url", "") else getattr(source, "dialect", "")
    return tuple(provider for provider in providers if provider == behind)


def _regions(part: SourceSettings | TargetSettings) -> tuple[str, ...]:
    return getattr(part, "regions", None) or ()


def _covers(part: SourceSettings | TargetSettings, region: str | None) -> bool:
    return not region or not _regions(part) or region in _regions(part)


def _brake(
    config: Config,
    target: TargetSettings,
    provider: Provider,
    labels: Mapping[str, str],
    seeing: Iterable[SourceSettings],
) -> Brake:
    own = {field.alias or name: getattr(target, name) for name, field in type(target).model_fields.items()}
    provisos = ["its command does what it should"] if target.type == "command" else []
    selects = True
    if target.type == "ec2":
        regions = [labels["region"]] if "region" in labels else [r for source in seeing for r in _regions(source)]
        # A list of ids holds no instance that the agent has yet to launch.
        selects = not own["ids"] and any(_covers(target, region) for region in regions or [""])
        provisos += ["they have its tags"] if own["tags"] else []
        provisos += [f"they are in {listed(_regions(target))}"] if own["regions"] and "region" not in labels else []
    elif target.type == "api-key":
        lender, key = config.sources[own["source"]], labels.get("key")
        is_same_account = all(_is_same(source, lender) for source in seeing if source.type == lender.type)
        is_covered = not key or (key not in own["except"] and not {"all", key}.isdisjoint(own["keys"]))
        selects = provider in _providers(lender) and is_same_account and is_covered
        provisos += (
            ["they use a key that it covers"] if not key and bool(own["except"] or "all" not in own["keys"]) else []
        )
    if effects := TARGETS[target.type].get(provider, ()) if selects else ():
        return Brake(target.type, effects, target.every, own.get("grace", 0), " and ".join(provisos))
    return Brake(target.type, (), target.every)


def _timing(watch: Watch) -> str:
    if watch.type == "gateway":
        return "before each call"
    return (f"{duration(watch.delay)} late, " if watch.delay else "") + f"read every {duration(watch.every)}"
