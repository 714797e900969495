"""What would cut a loss most. Each change is played through the engine like the config itself."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from typing import NamedTuple

from spend_watchdog.core.rules import Rule
from spend_watchdog.core.units import DOLLAR, HOUR, MINUTE, Period, duration, quantity
from spend_watchdog.simulate.assumptions import TARGETS, Brake, Setup, Watch
from spend_watchdog.simulate.play import MOST_WORK, Result, TooFine, play

# A change that is less work wins if its loss is nearly as low.
_NEARLY = 1.1

_USUAL_RULES = {
    "$50 within 10m": Rule("", (), "spend", 50 * DOLLAR, within=10 * MINUTE),
    "$100 per day": Rule("", (), "spend", 100 * DOLLAR, per=Period("day", UTC)),
    "rate $20/h": Rule("", (), "rate", 20 * DOLLAR),
}
_NEW = ",new"  # No name in a config has a comma.

Change = tuple[str, Setup]


class Advice(NamedTuple):
    text: str
    loss: int


def advise(setup: Setup, result: Result) -> Advice | None:
    tried = []
    for text, changed in _changes(setup, result):
        with suppress(TooFine):
            tried.append(Advice(text, play(changed, work=MOST_WORK // 4).loss))
    helpful = [advice for advice in tried if advice.loss <= result.loss - DOLLAR // 100]
    lowest = min((advice.loss for advice in helpful), default=0)
    return next((advice for advice in helpful if advice.loss <= _NEARLY * lowest), None)


def _changes(setup: Setup, result: Result) -> Iterator[Change]:
    """The least work first."""
    yield from _settings(setup)
    braked, target, stopping = _with_a_stop(setup)
    for name, rule in setup.rules.items():
        if not any(setup.brakes[stop].stops_spend for stop in rule.stop):
            yield f"have rule {name} stop {stopping}", _with(braked, replace(rule, stop=(*rule.stop, target)))
    if setup.watches:
        name = min(setup.watches, key=lambda name: setup.watches[name].delay)
        for text, rule in _usual_rules(setup.watches[name]):
            added = replace(rule, name=_NEW, sources=(name,), lag=setup.watches[name].lag, stop=(target,))
            yield f"add a rule of {text} on {name} that stops {stopping}", _with(braked, added)
    yield from _earlier_sources(braked, target, stopping)
    if result.rule and result.stopped_at is not None:
        rule = setup.rules[result.rule]
        if setup.provider == "ec2":
            identity = replace(setup, brakes={**setup.brakes, _NEW: Brake("aws-identity", ("launches",))})
            text = f"have rule {rule.name} also stop an aws-identity target, so that nothing more is launched"
            yield text, _with(identity, replace(rule, stop=(*rule.stop, _NEW)))
        if half := rule.limit // 2:
            yield f"lower rule {rule.name} to {quantity(rule.measure, half)}", _with(setup, replace(rule, limit=half))


def _settings(setup: Setup) -> Iterator[Change]:
    if lifted := [replace(rule, auto_resume=False) for rule in setup.rules.values() if rule.auto_resume]:
        yield "turn auto_resume off", _with(setup, *lifted)
    for name, brake in setup.brakes.items():
        if brake.grace:
            yield f"give {name} no grace", replace(setup, brakes={**setup.brakes, name: brake._replace(grace=0)})
    for name, watch in setup.watches.items():
        if watch.every > MINUTE and watch.delay < HOUR:
            faster = replace(setup, watches={**setup.watches, name: watch._replace(every=MINUTE)})
            yield f"read {name} every 1m", faster
        if late := [rule for rule in setup.rules.values() if name in rule.sources and rule.lag < watch.delay]:
            lag = 3 * watch.delay
            yield f"raise the lag of {name} to {duration(lag)}", _with(setup, *(replace(r, lag=lag) for r in late))


def _earlier_sources(setup: Setup, target: str, stopping: str) -> Iterator[Change]:
    offers = {"a usage-log": Watch("usage-log", 1, MINUTE)}
    if setup.provider == "ec2":
        offers = {"an aws-ec2": Watch("aws-ec2", MINUTE, 0)}
    elif setup.provider != "bedrock":
        offers["a gateway"] = Watch("gateway", 1, 0)
    for source, watch in offers.items():
        if any(other.type in (watch.type, "gateway") for other in setup.watches.values()):
            continue
        watching = replace(setup, watches={**setup.watches, _NEW: watch})
        if own := [rule for rule in setup.rules.values() if target in rule.stop and not rule.where]:
            copies = (replace(rule, name=rule.name + _NEW, sources=(_NEW,), lag=watch.lag) for rule in own)
            yield f"put the same limits on {source} source", _with(watching, *copies)
        for text, rule in _usual_rules(watch) if not own or setup.provider == "ec2" else ():
            added = replace(rule, name=_NEW, sources=(_NEW,), lag=watch.lag, stop=(target,))
            yield f"add {source} source, with a rule of {text} that stops {stopping}", _with(watching, added)


def _usual_rules(watch: Watch) -> Iterator[tuple[str, Rule]]:
    for text, rule in _USUAL_RULES.items():
        if rule.per or (watch.delay < HOUR if rule.within else watch.type == "aws-ec2"):
            yield text, rule


def _with_a_stop(setup: Setup) -> tuple[Setup, str, str]:
    """A setup with a target that ends this spend, that target's name, and what to call it."""
    if name := next((name for name, brake in setup.brakes.items() if brake.stops_spend), None):
        return setup, name, name
    kind, words = ("ec2", "an ec2 target") if setup.provider == "ec2" else ("process", "a process target")
    return replace(setup, brakes={**setup.brakes, _NEW: Brake(kind, TARGETS[kind][setup.provider])}), _NEW, words


def _with(setup: Setup, *rules: Rule) -> Setup:
    return replace(setup, rules={**setup.rules, **{rule.name: rule for rule in rules}})
