"""What a reply says about its own bill."""

from collections.abc import Iterable
from typing import NamedTuple

from spend_watchdog.core.ports import Notice
from spend_watchdog.core.text import safe
from spend_watchdog.core.usage import Usage

_MOST_NOTICES = 5  # For one reply. Whoever writes it chooses the names of its fields, and each name is an alert.


class Report(NamedTuple):
    # The reply's own counts come first, even if all are 0. Then what is billed beside them, such as an advisor.
    parts: tuple[Usage, ...]
    names: tuple[str, ...] = ("",)  # One for each part, such as `advisor 1`. Stored charge ids are made of them.
    stated: int | None = None  # The biller's own figure for all the parts, in micro-dollars.
    notices: tuple[Notice, ...] = ()  # What could not be counted exactly.

    @property
    def model(self) -> str | None:
        """The model that was served."""
        return self.parts[0].model

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.parts)


def unpriced(fields: Iterable[str]) -> tuple[Notice, ...]:
    """A warning for each field that shows some use and has no price."""
    names = [safe(field, 100) for field in sorted(set(fields))[:_MOST_NOTICES]]
    text = "is reported, but its price is not known, so the true spend may be higher than what is counted"
    return tuple(Notice(f"usage {name}", f"{name} {text}") for name in names)
