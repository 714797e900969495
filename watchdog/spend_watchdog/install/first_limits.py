"""Fits the limits of a first config to what the user's coding agents have spent. It reads only their local logs."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.units import DAY, DOLLAR
from spend_watchdog.simulate.past import Progress, read_past
from spend_watchdog.simulate.replay import replay, suggestions

DAYS = 30
_ENOUGH_DAYS = 5  # With spend on fewer, the past may raise a usual limit but not lower it.
_LOWEST_SHARE = 5  # No limit goes under this part of the usual one. One call with a full context can cost $10.


class Fitted(NamedTuple):
    rule: Rule
    dollars: int  # Whole ones.
    peak: int


@dataclass
class FirstLimits:
    rules: dict[str, Fitted] = field(default_factory=dict)  # Those that the logs show spend for, by name.
    days: int = 0  # With spend.
    warnings: list[str] = field(default_factory=list)

    @property
    def is_thin(self) -> bool:
        return self.days < _ENOUGH_DAYS


def fit(draft: str, folder: Path, now: float, progress: Progress) -> FirstLimits:
    """`draft` is the config's text, with the usual limits. It lies in `folder` for a moment."""
    with tempfile.NamedTemporaryFile(suffix=".yaml", dir=folder) as file:
        Path(file.name).write_bytes(os.fsencode(draft))
        try:
            config = load(Path(file.name), secrets=False, alerts=False)
        except ConfigError:
            return FirstLimits(warnings=["the config has a mistake, which `check` shows, so its limits are guesses"])
    since, logs = now - DAYS * DAY, [name for name, source in config.sources.items() if source.agent_program()]
    pasts = {name: read_past(config, name, since, now, progress) for name in logs}
    replays = [replay(rule, pasts, since, now) for rule in config.rules.values() if pasts.keys() >= set(rule.sources)]
    limits = FirstLimits(
        days=len({(now - charge.end) // DAY for past in pasts.values() for charge in past.charges}),
        warnings=[f"source {name}: {past.error}" for name, past in pasts.items() if past.error],
    )
    suggested = suggestions(replays)
    for result in (result for result in replays if result.rule.name in suggested):
        rule = result.rule
        lowest = rule.limit if limits.is_thin or limits.warnings else rule.limit // _LOWEST_SHARE
        limits.rules[rule.name] = Fitted(rule, -(-max(lowest, suggested[rule.name]) // DOLLAR), result.peak.value)
    return limits
