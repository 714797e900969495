"""A rule's settings, checked against the rest of the config."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from os.path import expanduser
from typing import Annotated, Any, Literal

from pydantic import Field

from spend_watchdog.config.document import Place
from spend_watchdog.config.settings import Config, Settings, SourceSettings
from spend_watchdog.config.values import (
    Count,
    Flag,
    Interval,
    Many,
    Money,
    Percent,
    Rate,
    Text,
    Words,
    choice,
    suggestion,
)
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.units import HOUR, Measure, Period, Unit, duration

MEASURES: tuple[Measure, ...] = ("spend", "tokens", "calls", "rate", "repeats")
Per = Annotated[Unit, choice("day", "week", "month", daily="day", weekly="week", monthly="month")]
Mode = Annotated[Literal["enforce", "dry-run"], choice("enforce", "dry-run", dryrun="dry-run")]


class RuleSettings(Settings):
    sources: Annotated[Words[Text], Field(min_length=1)]
    spend: Money | None = None
    tokens: Count | None = None
    calls: Count | None = None
    rate: Rate | None = None
    repeats: Count | None = None
    within: Interval | None = None
    per: Per | None = None
    where: dict[str, Annotated[Many[Text], Field(min_length=1)]] = Field(default_factory=dict)
    each: Text | None = None
    warn_at: Words[Percent] | None = None
    stop: Words[Text] = ()
    alert: Words[Text] | None = None
    when_blind: Annotated[Literal["alert", "stop"], choice("alert", "stop")] = "alert"
    auto_resume: Flag = False
    resume_after: Interval | None = None
    mode: Mode | None = None

    def compile(self, name: str, config: Config) -> Rule:
        measure = next(measure for measure in MEASURES if getattr(self, measure))
        usual_warnings = (50, 75, 90) if self.per else ()
        return Rule(
            name=name,
            sources=tuple(dict.fromkeys(self.sources)),
            measure=measure,
            limit=getattr(self, measure),
            within=self.within,
            per=Period(self.per, config.zone) if self.per else None,
            lag=max((config.sources[s].lag for s in self.sources if s in config.sources), default=0),
            where={label: frozenset(map(expanduser, values)) for label, values in self.where.items()},
            each=self.each,
            warn_at=tuple(sorted(set(usual_warnings if self.warn_at is None else self.warn_at))),
            stop=tuple(dict.fromkeys(self.stop)),
            alert=tuple(dict.fromkeys(config.alerts if self.alert is None else self.alert)),
            stop_when_blind=self.when_blind == "stop",
            auto_resume=self.auto_resume,
            resume_after=self.resume_after,
            mode=self.mode,
        )


def shape_mistakes(typed: Mapping[str, Any]) -> Iterator[tuple[Place, str]]:
    """Keys that are missing or clash. It looks at keys alone, so a bad value hides none of these."""
    measures = [measure for measure in MEASURES if measure in typed]
    windows = [window for window in ("within", "per") if window in typed]
    if not measures:
        yield (), "needs a limit: spend, tokens, calls, rate or repeats"
    elif len(measures) > 1:
        yield ((measures[1],), f"a rule has one limit, and this one has {measures[0]} already. Add another rule")
    elif measures == ["rate"]:
        for window in windows:
            yield (window,), "does not go with rate, which limits what runs right now"
    elif measures == ["repeats"] and windows != ["within"]:
        yield ("repeats",), "goes with within, such as within: 10m"
    elif not windows:
        yield (), "needs a window, such as within: 10m or per: day"
    elif len(windows) > 1:
        yield ("per",), "does not go with within. Keep one, or add another rule"


def dangling_names(typed: Mapping[str, Any], names: Mapping[str, list[str]]) -> Iterator[tuple[Place, str]]:
    for key, section in (("sources", "sources"), ("stop", "targets"), ("alert", "alerts")):
        value = typed.get(key)
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else []
        for index, item in enumerate(items):
            if isinstance(item, str) and item.strip() and item.strip() not in names[section]:
                place = (key, index) if isinstance(value, list) else (key,)
                hint = suggestion(item.strip(), names[section]) or f"Add it under {section}."
                yield place, f'no {section[:-1]} is named "{item.strip()}". {hint}'


def fit_mistakes(rule: Rule, config: Config) -> Iterator[tuple[Place, str]]:
    """Where the rule asks what its sources cannot answer."""
    if rule.auto_resume and not rule.per:
        yield ("auto_resume",), "needs per: it lifts the stop when the next day, week or month begins"
    if rule.resume_after and not rule.within:
        yield ("resume_after",), "needs within. With per, auto_resume lifts the stop when the next period begins"
    if rule.stop_when_blind and not rule.stop:
        yield ("when_blind",), "is stop, but the rule has no stop targets"
    for name, source in _sources(rule, config):
        about = f'source "{name}" ({source.type})'
        if rule.measure not in source.measures:
            yield (rule.measure,), f"{about} cannot answer this. It reports: {', '.join(source.measures)}"
        if rule.within and source.resolution >= HOUR and rule.within < source.resolution:
            yield ("within",), f"{about} reports in steps of {duration(source.resolution)}. Use that or more"
        asked: list[tuple[Place, str]] = [(("where", label), label) for label in rule.where]
        for place, label in [*asked, (("each",), rule.each)] if rule.each else asked:
            if label not in source.labels:
                yield place, f'{about} has no label "{label}". {suggestion(label, source.labels)}'
    for first, second in _overlapping(rule, config, "sure"):
        yield ("sources",), f'"{first}" and "{second}" report the same spend. Give each a rule of its own'


def rule_cautions(rule: Rule, config: Config) -> Iterator[str]:
    for first, second in _overlapping(rule, config, "maybe"):
        yield f"rule {rule.name} adds {first} and {second}: a call that both of them see counts twice"
    for name, source in _sources(rule, config):
        if rule.within and rule.within < source.resolution:
            yield (
                f"rule {rule.name} is finer than the {duration(source.resolution)} steps of {name}, "
                "so it sees only their average"
            )
        if rule.within and source.every > rule.within + rule.lag:
            yield f"rule {rule.name} can miss a burst between two polls of {name}: poll more often or raise lag"
    if rule.resume_after and not any(_stops_for_good(other, config) for other in config.rules.values()):
        yield (
            f"rule {rule.name} gets a fresh limit at each resume_after, and no other rule stops for good. "
            "Add one without resume_after, such as a limit per day"
        )
    if rule.mode == "enforce" and config.dry_run:
        yield f"rule {rule.name} says mode: enforce, but stops nothing while the file says mode: dry-run"
    if not rule.alert and not _stops(rule, config):
        yield f"rule {rule.name} stops nothing and alerts nobody"


def _stops(rule: Rule, config: Config) -> bool:
    """With a target, or by refusing calls."""
    return bool(rule.stop) or any(source.admits_calls for _, source in _sources(rule, config))


def _stops_for_good(rule: Rule, config: Config) -> bool:
    return not rule.resume_after and rule.mode != "dry-run" and _stops(rule, config)


def _sources(rule: Rule, config: Config) -> list[tuple[str, SourceSettings]]:
    return [(name, config.sources[name]) for name in rule.sources if name in config.sources]


def _overlapping(rule: Rule, config: Config, how: str) -> Iterator[tuple[str, str]]:
    for (first, one), (second, other) in combinations(_sources(rule, config), 2):
        verdicts = (one.overlap(other), other.overlap(one))
        if how == ("sure" if "sure" in verdicts else verdicts[0] or verdicts[1]):
            yield first, second
