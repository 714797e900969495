"""What would cut a loss most. Each change is played through the engine like the config itself."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from typing import NamedTuple, cast

from spend_watchdog.config.registry import settings_class
from spend_watchdog.config.settings import SourceSettings
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.units import DOLLAR, HOUR, MINUTE, Period, duration, quantity
from spend_watchdog.simulate.cases import Case, SimulatedTarget
from spend_watchdog.simulate.play import MOST_WORK, Result, TooFine, play

# A change that is less work wins if its loss is nearly as low.
_NEARLY = 1.1

_USUAL_RULES = {
    "$50 within 10m": Rule("", (), "spend", 50 * DOLLAR, within=10 * MINUTE),
    "$100 per day": Rule("", (), "spend", 100 * DOLLAR, per=Period("day", UTC)),
    "rate $20/h": Rule("", (), "rate", 20 * DOLLAR),
}
_NEW = ",new"  # No name in a config has a comma.

Change = tuple[str, Case]


class Advice(NamedTuple):
    text: str
    loss: int


def advise(case: Case, result: Result) -> Advice | None:
    tried = []
    for text, changed in _changes(case, result):
        with suppress(TooFine):
            tried.append(Advice(text, play(changed, work=MOST_WORK // 4).loss))
    helpful = [advice for advice in tried if advice.loss <= result.loss - DOLLAR // 100]
    lowest = min((advice.loss for advice in helpful), default=0)
    return next((advice for advice in helpful if advice.loss <= _NEARLY * lowest), None)


def _changes(case: Case, result: Result) -> Iterator[Change]:
    """The least work first."""
    yield from _settings(case)
    stopped, stop, stopping = _with_a_stop(case)
    for name, rule in case.rules.items():
        if not any(case.targets[each].stops_spend for each in rule.stop):
            yield f"have rule {name} stop {stopping}", _with(stopped, replace(rule, stop=(*rule.stop, stop)))
    if case.sources:
        name = min(case.sources, key=lambda name: case.sources[name].delay)
        for text, rule in _usual_rules(case.sources[name]):
            added = replace(rule, name=_NEW, sources=(name,), lag=case.sources[name].lag, stop=(stop,))
            yield f"add a rule of {text} on {name} that stops {stopping}", _with(stopped, added)
    yield from _faster_sources(stopped, stop, stopping)
    if result.rule and result.stopped_at is not None:
        rule = case.rules[result.rule]
        if case.provider == "ec2":
            identity = replace(case, targets={**case.targets, _NEW: SimulatedTarget(("launches",))})
            text = f"have rule {rule.name} also stop an aws-identity target, so that nothing more is launched"
            yield text, _with(identity, replace(rule, stop=(*rule.stop, _NEW)))
        if half := rule.limit // 2:
            yield f"lower rule {rule.name} to {quantity(rule.measure, half)}", _with(case, replace(rule, limit=half))


def _settings(case: Case) -> Iterator[Change]:
    if lifted := [replace(rule, auto_resume=False) for rule in case.rules.values() if rule.auto_resume]:
        yield "turn auto_resume off", _with(case, *lifted)
    for name, target in case.targets.items():
        if target.grace:
            yield f"give {name} no grace", replace(case, targets={**case.targets, name: target._replace(grace=0)})
    for name, source in case.sources.items():
        if source.every > MINUTE and source.delay < HOUR:
            faster = replace(case, sources={**case.sources, name: source.model_copy(update={"every": MINUTE})})
            yield f"read {name} every 1m", faster
        if late := [rule for rule in case.rules.values() if name in rule.sources and rule.lag < source.delay]:
            lag = 3 * source.delay
            yield f"raise the lag of {name} to {duration(lag)}", _with(case, *(replace(r, lag=lag) for r in late))


def _faster_sources(case: Case, stop: str, stopping: str) -> Iterator[Change]:
    offers = {"a usage-log": _new_source("usage-log", every=1)}
    if case.provider == "ec2":
        offers = {"an aws-ec2": _new_source("aws-ec2", every=MINUTE)}
    elif case.provider != "bedrock":
        offers["a gateway"] = _new_source("gateway", every=1)
    for words, source in offers.items():
        if any(other.type == source.type or other.admits_calls for other in case.sources.values()):
            continue
        extended = replace(case, sources={**case.sources, _NEW: source})
        if own := [rule for rule in case.rules.values() if stop in rule.stop and not rule.where]:
            copies = (replace(rule, name=rule.name + _NEW, sources=(_NEW,), lag=source.lag) for rule in own)
            yield f"put the same limits on {words} source", _with(extended, *copies)
        for text, rule in _usual_rules(source) if not own or case.provider == "ec2" else ():
            added = replace(rule, name=_NEW, sources=(_NEW,), lag=source.lag, stop=(stop,))
            yield f"add {words} source, with a rule of {text} that stops {stopping}", _with(extended, added)


def _new_source(kind: str, every: float) -> SourceSettings:
    return cast(type[SourceSettings], settings_class("sources", kind)).model_construct(type=kind, every=every)


def _usual_rules(source: SourceSettings) -> Iterator[tuple[str, Rule]]:
    for text, rule in _USUAL_RULES.items():
        if rule.per or (source.delay < HOUR if rule.within else "rate" in source.measures):
            yield text, rule


def _with_a_stop(case: Case) -> tuple[Case, str, str]:
    """A case with a target that ends this spend, that target's name, and what to call it."""
    if name := next((name for name, target in case.targets.items() if target.stops_spend), None):
        return case, name, name
    added, words = SimulatedTarget(("calls",)), "a process target"
    if case.provider == "ec2":
        added, words = SimulatedTarget(("instances",)), "an ec2 target"
    return replace(case, targets={**case.targets, _NEW: added}), _NEW, words


def _with(case: Case, *rules: Rule) -> Case:
    return replace(case, rules={**case.rules, **{rule.name: rule for rule in rules}})
