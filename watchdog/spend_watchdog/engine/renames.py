"""Recognises renamed sources, targets, alerts and rules by their settings, and moves what is remembered of them.

The state knows each entry by a key that never changes, with its name and digests of its settings. Say that a source
`api` is renamed to `openai`, and a new source with other credentials takes the name `api`:

    key      before                 matched by    after
    api      api, settings 3fa1     settings      openai: it keeps its charges, notices and health
    api,1                           nothing       api, settings 9c07: it starts empty

The ways to match are tried in order, the surest first, and each entry is matched once.
"""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from hashlib import blake2b
from itertools import count
from typing import TypeVar

from spend_watchdog.config.settings import Config, Part
from spend_watchdog.config.values import Secret
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.state import ConfigIdentity, State, Stop
from spend_watchdog.store.store import Store

T = TypeVar("T")

Traits = dict[str, str]
Moves = Mapping[str, str]  # An old name to the new one, which is empty if something else has taken the old.

# What has to agree, the surest match first.
_PARTS = (("name", "settings"), ("settings",), ("name", "type"))
# A tripped rule that comes back with another limit and other targets is not the same rule: those targets
# would be stopped for a limit that was never crossed.
_RULES = (("name", "counts"), ("counts", "limit", "stop"), ("name",), ("counts", "limit"), ("counts", "stop"))


def follow(config: Config, store: Store) -> None:
    """Bring the state in line with this config."""
    before = deepcopy(store.state.known)
    _follow_sources(config, store)
    _follow_targets(config, store.state)
    _follow_alerts(config, store.state, before.get("alerts", {}))
    _follow_rules(config, store.state, before.get("rules", {}))
    store.touch()


def _follow_sources(config: Config, store: Store) -> None:
    state = store.state
    moves = _match(state, "sources", {name: _part(part, state) for name, part in config.sources.items()}, _PARTS)
    store.health = {name: health for name, health in _moved(store.health, moves).items() if name in config.sources}
    notices = {key: key.split("\n", 1) for key in state.notices}
    state.notices = _moved(state.notices, {k: f"{moves[s]}\n{rest}" for k, (s, rest) in notices.items() if s in moves})
    for memory in state.marks.values():
        memory.blind_excused = [moves.get(name, name) for name in memory.blind_excused]
    for hold in state.holds.values():
        if lender := moves.get(hold.undo.get("source", "")):  # Its undo borrows that source's credentials.
            hold.undo["source"] = lender


def _follow_targets(config: Config, state: State) -> None:
    moves = _match(state, "targets", {name: _part(part, state) for name, part in config.targets.items()}, _PARTS)
    replaced = {old for old, new in moves.items() if not new}
    moves = {old: new for old, new in moves.items() if new}  # A hold needs a name, and tells its type by itself.
    for incident in state.incidents:
        for name in replaced & incident.stops.keys():  # What has taken the name has stopped nothing yet.
            incident.stops[name] = Stop(hints=incident.stops[name].hints)
        incident.stops = _moved(incident.stops, moves)
    for hold in state.holds.values():
        hold.target = moves.get(hold.target, hold.target)


def _follow_alerts(config: Config, state: State, before: Mapping[str, ConfigIdentity]) -> None:
    moves = _match(state, "alerts", {name: _part(part, state) for name, part in config.alerts.items()}, _PARTS)
    state.channel_errors = _moved(state.channel_errors, moves)
    for name in _changed(before, state.known["alerts"], "settings"):
        state.channel_errors.pop(name, None)  # The edit may be the cure.
    for delivery in state.outbox:
        delivery.channel = moves.get(delivery.channel, delivery.channel)


def _follow_rules(config: Config, state: State, before: Mapping[str, ConfigIdentity]) -> None:
    moves = _match(state, "rules", {name: _rule(rule, state) for name, rule in config.rules.items()}, _RULES)
    state.marks = _moved(state.marks, moves)
    for incident in state.incidents:
        if incident.rule in moves:  # It keeps a name, by which it can be resumed.
            incident.rule = moves[incident.rule] or f"{incident.rule}-old"
    remeasured = _changed(before, state.known["rules"], "measure")
    edited = {*moves, *remeasured, *_changed(before, state.known["rules"], "counts")}
    # A warning's buttons name their rule and group, which must still mean what they did.
    kept = {rule.name for rule in config.rules.values() if rule.warn_at} - edited
    state.offers = [offer for offer in state.offers if all(rule in kept for rule, _ in offer.alert.warns_of)]
    for name in remeasured:
        memory = state.memory_of(name)  # An allowance of tokens must not be read as one of micro-dollars.
        memory.resumes = {group: replace(resume, allow=None) for group, resume in memory.resumes.items()}
        memory.allowed = {}


def _changed(before: Mapping[str, ConfigIdentity], after: Mapping[str, ConfigIdentity], trait: str) -> list[str]:
    return [after[key].name for key, old in before.items() if old.traits.get(trait) != after[key].traits.get(trait)]


def _match(state: State, section: str, entries: Mapping[str, Traits], ways: Sequence[Sequence[str]]) -> Moves:
    """Entries that have left the config stay known, since they may come back."""
    known = state.known.setdefault(section, {})
    names: dict[str, str] = {}  # By key.
    for way in ways:
        for name, traits in entries.items():
            wanted = [{**traits, "name": name}.get(trait) for trait in way]
            for key, old in known.items():
                fits = None not in wanted and wanted == [{**old.traits, "name": old.name}.get(trait) for trait in way]
                if fits and key not in names and name not in names.values():
                    names[key] = name
    moves = {}
    for key, old in known.items():
        new = names.get(key, "" if old.name in entries else old.name)
        if old.name and new != old.name:
            moves[old.name] = new
        old.name = new
        old.traits |= entries[new] if key in names else {}
    for name in [name for name in entries if name not in names.values()]:
        key = next(key for n in count() if (key := f"{name},{n}" if n else name) not in known)
        known[key] = ConfigIdentity(name, entries[name])
    return moves


def _moved(values: Mapping[str, T], moves: Moves) -> dict[str, T]:
    taken = set(moves.values())
    kept = {name: value for name, value in values.items() if name in moves or name not in taken}
    return {new: value for name, value in kept.items() if (new := moves.get(name, name))}


def _part(part: Part, state: State) -> Traits:
    try:
        settings = part.origin()
        if isinstance(settings.get("source"), str):
            settings["source"] = state.ledger_key(settings["source"])
        return {"type": part.type, "settings": _digest(settings)}
    except Failure:  # A command that contacts no service may lack the secrets.
        return {"type": part.type}


def _rule(rule: Rule, state: State) -> Traits:
    sources = sorted(map(state.ledger_key, rule.sources))
    targets = sorted(key for key, known in state.known["targets"].items() if known.name in rule.stop)
    counts = sources, rule.measure, rule.within, rule.per and rule.per.unit, dict(rule.where), rule.each
    return {"counts": _digest(counts), "measure": rule.measure, "limit": str(rule.limit), "stop": _digest(targets)}


def _digest(value: object) -> str:
    """Long enough to tell two keys apart, and too short to give one away."""

    def plain(value: object) -> object:
        if isinstance(value, Secret):
            return value.reveal()
        return sorted(value) if isinstance(value, frozenset) else str(value)

    return blake2b(json.dumps(value, default=plain, sort_keys=True).encode(), digest_size=3).hexdigest()
