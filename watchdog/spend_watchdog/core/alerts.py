"""What the owner is told, apart from how each channel words it."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Literal

from spend_watchdog.core.units import Measure

Level = Literal["info", "warning", "critical"]
LEVELS: tuple[Level, ...] = ("info", "warning", "critical")

Subject = tuple[str, str]  # A rule and one of its groups.


@dataclass(frozen=True)
class Button:
    """A channel sends back only the token. What that stands for is kept in the state, so it cannot be forged."""

    token: str
    label: str
    action: Literal["ack", "resume", "stop", "allow"]
    allowance: tuple[Measure, int] | None = None


TEST_BUTTON = Button("drill", "Test the buttons", "ack")  # Pressing it changes nothing.


@dataclass(frozen=True)
class Alert:
    """Every string here has been through `safe`, but may still hold any markup that the agent likes."""

    level: Level
    host: str
    headlines: tuple[str, ...]  # One for each rule that tripped together; otherwise one.
    details: tuple[str, ...] = ()
    brief: tuple[str, ...] = ()  # The details for a channel with little room, most urgent first.
    commands: tuple[str, ...] = ()  # What to type to resume.
    incidents: tuple[int, ...] = ()
    dry_run: bool = False
    is_outcome: bool = False  # It completes a critical alert that said "still stopping", so it goes where that went.
    warns_of: tuple[Subject, ...] = ()  # For `warn_at`: whom each headline is about.
    buttons: tuple[Button, ...] = ()

    @property
    def reach(self) -> Level:
        """The level that is compared with a channel's `min_level`."""
        return "critical" if self.is_outcome else self.level

    @property
    def origin(self) -> str:
        mode = " (dry-run)" if self.dry_run else ""
        return f"{self.level.upper()} spend-watchdog on {self.host}{mode}"

    def lines(self) -> list[str]:
        """The whole alert as plain text, with what matters most on the first line."""
        first, *others = self.headlines
        resume = [f"To resume: {command}" for command in self.commands]
        return [f"{self.origin}: {first}", *others, *self.details, *resume]

    def reaches(self, min_level: Level) -> bool:
        return LEVELS.index(self.reach) >= LEVELS.index(min_level)

    def without(self, outdated: Container[Subject]) -> "Alert | None":
        """This alert without its warnings about `outdated`. None if nothing is left."""
        kept = {
            subject: line
            for subject, line in zip(self.warns_of, self.headlines, strict=False)
            if subject not in outdated
        }
        if len(kept) == len(self.warns_of):
            return self
        headlines = (*kept.values(), *self.headlines[len(self.warns_of) :])
        return replace(self, headlines=headlines, warns_of=tuple(kept)) if kept else None
