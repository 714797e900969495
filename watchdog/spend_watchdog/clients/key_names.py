"""Finds the key that a name in the config stands for. Names are not unique, and anyone who makes a key picks one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from unicodedata import normalize

from spend_watchdog.clients.keys import SECRET, Key, KeySelector, KeySource, Listing
from spend_watchdog.config.settings import Config
from spend_watchdog.config.values import suggestion
from spend_watchdog.core.text import MASK, listed


@dataclass
class Binding:
    ids: dict[str, str]  # By name.
    unclear: dict[str, str] = field(default_factory=dict)  # Names that may fit several keys, each with its fault.
    unknown: dict[str, str] = field(default_factory=dict)  # Those that fit none, likewise.


def mentions(config: Config, source: str) -> dict[str, bool]:
    """Each id or name that the config gives for this source's keys.

    Its value is False if only rules with several sources give it, so that it may mean another source's key.
    """
    values: dict[str, bool] = {}
    for rule in config.rules.values():
        if source in rule.sources:
            others = [config.sources[name] for name in rule.sources if name != source]
            for value in sorted(rule.where.get("key", ())):
                if not any(isinstance(other, KeySource) and other.account().is_id(value) for other in others):
                    values[value] = values.get(value, False) or not others
    for target in config.targets.values():
        if isinstance(target, KeySelector):
            values |= dict.fromkeys(target.keys_of(source), True)
    return values


def bind(values: Iterable[str], bound: Mapping[str, str], listing: Listing) -> Binding:
    """Add each name that fits exactly one living key. What is bound stays so, whatever is listed now."""
    binding = Binding(dict(bound))
    ids = {key.id for key in listing.keys}
    living = [key for key in listing.keys if not key.dead]
    for value in values:
        if value in bound or value in ids:
            continue
        fits = [key.id for key in living if has_name(key, value)]
        shown = MASK if SECRET.match(value) else value
        if len(fits) > 1:
            binding.unclear[value] = f'{len(fits)} keys are named "{shown}". Give the id of one: {listed(fits)}'
        elif listing.problems:  # The part that is missing may hold a key of this name.
            binding.unclear[value] = f'cannot tell which key is named "{shown}": {listing.problems[0]}'
        elif fits:
            binding.ids[value] = fits[0]
        else:
            hint = suggestion(value, [key.name for key in living if key.name])
            binding.unknown[value] = f'there is no key with the id or name "{shown}". {hint}'.strip()
    return binding


def has_name(key: Key, name: str) -> bool:
    """An accent is the same whether it was typed as one character or as two."""
    return normalize("NFC", key.name) == normalize("NFC", name)
