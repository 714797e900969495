"""The words of alerts about rules and incidents, for someone half asleep."""

import os
import shlex
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from spend_watchdog.config import locations
from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import Labels
from spend_watchdog.core.names import Names
from spend_watchdog.core.rules import WHOLE_RUN, Rule, Verdict
from spend_watchdog.core.state import Incident, Stop
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import Measure, as_number, duration, quantity

MOST_LINES = 10  # About one incident each, in one message.
_TELLING_LABELS = (
    "key",
    "user",
    "process",
    "model",
    "instance_type",
    "region",
    "service",
    "project",
    "session",
    "host",
)


def first_few(lines: list[str]) -> list[str]:
    more = len(lines) - MOST_LINES
    return [*lines[:MOST_LINES], f"And {more:,} more."] if more > 0 else lines


def window(rule: Rule, late: bool = False) -> str:
    if rule.within == WHOLE_RUN:
        return "in this run"
    if rule.per is None:
        return f"in {duration(rule.within)}" if rule.within else "right now"
    if rule.per.unit == "day":
        return "in an earlier day (reported late)" if late else "today"
    return f"last {rule.per.unit} (reported late)" if late else f"this {rule.per.unit}"


def standing(rule: Rule, verdict: Verdict, *, estimated: bool = False, subscription: bool = False) -> str:
    """`$50.70 of $50.00 in 10m`."""
    unit = "" if rule.measure in ("spend", "rate") else f" {rule.measure}"
    if subscription and rule.measure == "spend":
        unit = " at API prices"
    value, limit = quantity(rule.measure, verdict.value), quantity(rule.measure, verdict.limit)
    return f"{value} of {limit}{unit} {window(rule, verdict.late)}" + (" (partly estimated)" if estimated else "")


def amount(measure: Measure, number: int) -> str:
    """With its unit: `$3.00`, `500 tokens`."""
    return quantity(measure, number) + ("" if measure in ("spend", "rate") else f" {measure}")


def for_group(each: str | None, group: str, names: Names) -> str:
    return f" for {each} {names.shown(group)}" if each and group else ""


def top(rule: Rule, shares: Counter[Labels], names: Names) -> str | None:
    """`Top key key_a: $48.10, model gpt-4-turbo: $50.70.`"""
    measure = "calls" if rule.measure == "repeats" else rule.measure  # A share includes the calls that were no repeats.
    parts = []
    for label in _TELLING_LABELS:
        totals: Counter[str] = Counter()
        for labels, share in shares.items():
            if value := dict(labels).get(label):
                totals[value] += share
        if totals and label != rule.each:
            value, share = totals.most_common(1)[0]
            parts.append(f"{label.replace('_', ' ')} {names.shown(value)}: {amount(measure, share)}")
    return f"Top {', '.join(parts[:2])}." if parts else None


def senders(busiest_first: Sequence[Mapping[str, str]]) -> str | None:
    """`Sending in the last minute: agent.py[42] of user bob to api.openai.com`."""
    parts = []
    for labels in busiest_first:
        user = f" of user {labels['user']}" if "user" in labels else ""
        parts.append(f"{labels.get('process', 'an unknown process')}{user} to {labels.get('host', 'a provider')}")
    return f"Sending in the last minute: {listed(parts, 3)}." if parts else None


def stop_line(target: str, stop: Stop, *, brief: bool = False) -> str:
    """What was stopped, and above all what was not."""
    done = stop.summary if brief or not stop.names else f"{stop.summary} ({listed(stop.names, 5, stop.count)})"
    if stop.state == "failed":
        problems = "; ".join(stop.problems[:2] if brief else stop.problems)
        return f"NOT STOPPED, {target}: {problems}." + (f" Otherwise {done}." if done else "") + " Retrying."
    if stop.state == "stopping":
        return f"{target}: still stopping."
    if stop.state == "dry-run":
        problems = f" It would fail: {'; '.join(stop.problems)}." if stop.problems else ""
        return f"{target}: dry-run, {done or 'found nothing to stop'}; nothing was stopped.{problems}"
    if stop.caveat:
        return f"{target}: {done}, but {stop.caveat}."
    return f"{target}: {done or 'found nothing to stop; the spend may be going on'}."


def revived_line(target: str, stop: Stop) -> str:
    return f"{target}: {listed(stop.revived)} came back on, and was stopped again. Only a resume lets it stay on."


def refuses_calls(config: Config, rule: Rule) -> bool:
    return not config.is_dry_run(rule.name) and any(config.sources[name].admits_calls for name in rule.sources)


def nothing_stopped(config: Config, incidents: Sequence[Incident]) -> str:
    rules = [config.rules[incident.rule] for incident in incidents if incident.rule in config.rules]
    if any(refuses_calls(config, rule) for rule in rules):
        return "Nothing was stopped, but the gateway refuses calls that do not fit."
    return "Nothing was stopped: the rule only alerts."


def lifts_itself(config: Config, incidents: Sequence[Incident]) -> Iterator[str]:
    for incident in incidents:
        if incident.cause == "limit" and (rule := config.rules.get(incident.rule)) and rule.resume_after:
            yield f"{rule.name} resumes by itself {duration(rule.resume_after)} after the trip."
            if incident.repeat:
                yield f"{rule.name} keeps tripping. While that goes on, only a stop that fails is announced."


def command(config: Config, *words: str, program: str | None = None) -> str:
    """A command line that works as typed, in another shell and another folder. Or, with `program`, in a chat."""
    if program:
        return f"{program} {shlex.join(words)}"
    if prefix := os.environ.get("SPEND_WATCHDOG_COMMAND_PREFIX", "").strip():  # It leads into our own environment.
        named = [] if config.path in (None, locations.find_config(None)) else ["-c", str(config.path)]
        return f"{prefix.replace('{hostname}', socket.gethostname())} {shlex.join(['spend-watchdog', *words, *named])}"
    system = config.path == locations.SYSTEM_CONFIG or config.state_dir == locations.SYSTEM_STATE
    usual = config.path in (None, locations.SYSTEM_CONFIG if system else locations.usual_config())
    line = ["spend-watchdog", *words, *([] if usual else ["-c", str(config.path)])]
    return shlex.join(["sudo", *line] if system else line)


def needs_allowance(incident: Incident, rule: Rule | None, now: float) -> bool:
    """Resumed as it is, a `per` rule would have its whole limit a second time in one period."""
    return bool(rule and rule.per and incident.cause == "limit" and incident.period == rule.per.start(now))


def suggested_allowance(config: Config, incidents: Sequence[Incident], now: float) -> dict[Measure, int]:
    """For each measure among the rules that need an allowance: a tenth of the lowest limit."""
    suggested: dict[Measure, int] = {}
    for incident in {(i.rule, i.cause, i.period): i for i in incidents}.values():  # Thousands may be alike.
        if (rule := config.rules.get(incident.rule)) and needs_allowance(incident, rule, now):
            tenth = max(1, rule.limit // 10)
            suggested[rule.measure] = min(tenth, suggested.get(rule.measure, tenth))
    return suggested


def as_typed(measure: Measure, number: int) -> str:
    """With no `$`, which a shell would take for a variable."""
    return f"{as_number(measure, number):f}".rstrip("0").rstrip(".")


def allowance_units(config: Config, incidents: Sequence[Incident], now: float) -> Iterator[str]:
    """What the bare number in a suggested command means."""
    for measure, number in suggested_allowance(config, incidents, now).items():
        yield f"--allow {as_typed(measure, number)} lets it use {amount(measure, number)} more in this period."


def resume_words(
    config: Config, incidents: Sequence[Incident], now: float, typed: Callable[[Incident], str]
) -> Iterator[list[str]]:
    """The words of as few commands as lift all these stops. `typed` gives an incident's `--value`."""
    by_rule: dict[str, list[Incident]] = {}
    for incident in incidents:
        by_rule.setdefault(incident.rule, []).append(incident)
    batches: dict[tuple[str, str], list[Incident]] = {}
    for own in by_rule.values():
        groups = {incident.group for incident in own}
        value = typed(own[0]) if len(groups) == 1 and own[0].group else ""
        measure = next(iter(suggested_allowance(config, own, now)), "spend")
        batches.setdefault((value, measure), []).extend(own)
    for (value, _), batch in batches.items():
        words = ["resume", *dict.fromkeys(incident.rule for incident in batch)]
        words += ["--value", value] if value else []
        for measure, number in suggested_allowance(config, batch, now).items():
            words += ["--allow", as_typed(measure, number)]
        yield words
