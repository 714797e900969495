"""Results as lines of text, and as JSON."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from spend_watchdog.config.settings import Config
from spend_watchdog.core.text import counted
from spend_watchdog.core.units import DOLLAR, as_number, dollars, duration
from spend_watchdog.simulate.advice import advise
from spend_watchdog.simulate.cases import Case, cases_of, watched
from spend_watchdog.simulate.ceilings import Ceilings, ceilings
from spend_watchdog.simulate.play import Event, Result
from spend_watchdog.simulate.scenario import steady
from spend_watchdog.simulate.spending import total

_WIDTH, _HEIGHT = 56, 5
_FIRST_EVENTS = 30


def cents(amount: int) -> int:
    """To the cent, which is how a loss is shown and so how it is compared."""
    return round(amount, -4)


def public(config: Config, results: Mapping[str, Result]) -> dict[str, Any]:
    def money(amount: int) -> float:
        return as_number("spend", cents(amount))

    return {
        "mode": "dry-run" if config.dry_run else "enforce",
        "scenarios": {
            name: {
                "stopped": result.stopped_at is not None,
                "rule": result.rule,
                "after_seconds": None if result.stopped_at is None else _seconds(result.stopped_at),
                "loss": money(result.loss),
                "unguarded_loss": money(result.unguarded_loss),
            }
            for name, result in results.items()
        },
        "untripped": {
            provider: {"hour": money(most.hour_over_midnight), "month": money(most.month)}
            if most and not most.scope
            else None
            for provider, most in _ceilings(config).items()
        },
    }


def outcome(case: Case, result: Result) -> Iterator[str]:
    yield from _chart(result, case.scenario.length)
    loss = f"{dollars(result.loss)} lost, against {dollars(result.unguarded_loss)} unguarded"
    if result.stopped_at is not None:
        again = f" It comes back, and trips {counted(result.restarts, 'more time')}." if result.restarts else ""
        yield f"Stopped by {result.rule} after {duration(result.stopped_at)}: {loss}.{again}"
    else:
        yield f"NOT STOPPED: {loss}."
        yield from (f"After {duration(time)}, {text}." for time, text in result.timeline[:3])
    if advice := advise(case, result):
        yield f"To cut it most: {advice.text}. The loss is then {dollars(advice.loss)}."
    yield from case.assumptions()


def assumed(cases: Iterable[Case]) -> Iterator[str]:
    yield "Each scenario starts at midnight with nothing else spent, where it is least guarded. Nobody steps in."
    yield "A source has its typical delay and sees only spend of its kind. On a bad day it is later."
    example = ": killing a process stops no instance" if any(case.provider == "ec2" for case in cases) else ""
    yield f"A target selects the agent and works at once, but ends only what it can{example}."


def timeline(case: Case, result: Result) -> Iterator[str]:
    events = [Event(0, "the spending starts"), *result.timeline[:_FIRST_EVENTS]]
    if left_out := result.timeline[_FIRST_EVENTS:]:
        events.append(Event(left_out[-1].time, f"the last of {counted(len(left_out), 'more event')}"))
    ending = "the scenario ends" if result.rule else "the scenario ends, and no rule has tripped"
    events.append(Event(case.scenario.length, ending))
    for time, text in events:
        yield f"{duration(time):>11}  {dollars(round(total(result.flows, time))):>12}  {text}"


def untripped(config: Config) -> Iterator[str]:
    for provider, most in _ceilings(config).items():
        if most is None:
            yield f"{provider}: no limit, since no rule is sure to count its dollars."
            continue
        hour, midnight, month = (dollars(cents(amount)) for amount in most[:3])
        across = f" ({midnight} across midnight)" if midnight != hour else ""
        scope = f", {most.scope}" if most.scope else ""
        yield f"{provider}: just under {hour} in an hour{across} and {month} in a 31-day month{scope}."
    yield "Spend that no source sees has no limit."


def _ceilings(config: Config) -> dict[str, Ceilings | None]:
    """By provider, those of its least guarded account."""
    return {
        provider: max(
            map(ceilings, cases_of(config, steady(DOLLAR, provider))),
            key=lambda most: (most is None, most and (bool(most.scope), most.month, most.hour_over_midnight)),
        )
        for provider in watched(config)
    }


def _seconds(time: float) -> float:
    time = round(time, 3)
    return time if time % 1 else int(time)


def _chart(result: Result, length: float) -> Iterator[str]:
    """The running total with this config, and without. A loss too small for one # is a _."""
    top = max(1, result.unguarded_loss)
    times = [length * (column + 1) / _WIDTH for column in range(_WIDTH)]
    columns = [(total(result.flows, time), total(result.plan, time)) for time in times]
    margin = len(dollars(top))
    for row in reversed(range(_HEIGHT)):
        middle = top * (row + 0.5) / _HEIGHT
        small = "_" if row == 0 else ""
        marks = "".join(
            "#" if lost > middle else small if small and lost else "." if unguarded > middle else " "
            for lost, unguarded in columns
        )
        label = dollars(top) if row == _HEIGHT - 1 else ""
        yield f"{label:>{margin}} |{marks}".rstrip()
    legend = "_ and # lost   . unguarded"
    yield f"{'':{margin}} 0{legend:^{_WIDTH - len(duration(length))}}{duration(length)}"
