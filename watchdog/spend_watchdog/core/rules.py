"""A rule, what a resume changes about it, and what it finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple
from unicodedata import normalize

from spend_watchdog.core.charges import Entry, Labels
from spend_watchdog.core.units import DAY, Measure, Period

# A group is what gets a limit to itself: one label value under `each`, otherwise everything.
EVERYTHING = ""
UNLABELLED = "(none)"
POOLED = "(other)"  # Stands for the values of a label that come after too many others.
WHOLE_RUN = 3650 * DAY  # The window of a rule made by `exec`. No config can name one so long.


def spelling(value: str) -> str:
    """One form for label values that mean the same: a folder's closing slash, and accents typed in two ways."""
    return normalize("NFC", value).rstrip("/") or value


@dataclass(frozen=True)
class Rule:
    name: str
    sources: tuple[str, ...]
    measure: Measure
    limit: int
    within: float | None = None
    per: Period | None = None
    lag: float = 0
    where: Mapping[str, frozenset[str]] = field(default_factory=dict)
    each: str | None = None
    warn_at: tuple[float, ...] = ()  # Percentages, lowest first.
    stop: tuple[str, ...] = ()
    alert: tuple[str, ...] = ()
    stop_when_blind: bool = False
    auto_resume: bool = False
    resume_after: float | None = None
    mode: Literal["enforce", "dry-run"] | None = None  # Its own. Ask `Config.is_dry_run`, which knows the file's too.

    @cached_property
    def wanted(self) -> dict[str, frozenset[str]]:
        """`where`, in the spelling in which values are compared."""
        return {label: frozenset(map(spelling, values)) for label, values in self.where.items()}

    def group_of(self, labels: Labels) -> str | None:
        """The group in which a charge with these labels counts, or None if `where` leaves it out."""
        values = dict(labels)
        for label, wanted in self.wanted.items():
            if spelling(values.get(label, "")) not in wanted:
                return None
        return values.get(self.each, UNLABELLED) if self.each else EVERYTHING

    def reaches_back_to(self, now: float) -> float:
        """The earliest moment whose spend can still trip this rule."""
        if self.per:
            return self.per.start(now - self.lag)
        return now - self.lag - (self.within or 0)

    def warning_reached(self, value: int, limit: int) -> float:
        """The highest `warn_at` percentage that `value` has reached, or 0."""
        return max((percent for percent in self.warn_at if value * 100 >= percent * limit), default=0)


@dataclass(frozen=True)
class Resume:
    """When a group was resumed. Its spend from before that no longer counts."""

    at: float
    serial: int  # Of the last reading before the resume.
    allow: int | None = None  # The limit for the rest of the period that holds `at`.
    each: str | None = None  # The label whose value the group was. Format 1 did not store it.
    newest: float = 0  # The latest start of a charge that was read before it. A wrong clock can put that after `at`.

    def counts(self, entry: Entry, rule: Rule) -> int:
        """How much of a charge is new spend."""
        amount = entry.charge.amount(rule.measure)
        if entry.charge.start >= self.at and entry.serial > self.serial:
            return amount
        if entry.charge.is_long:
            return max(0, amount - entry.amount_as_of(self.at + rule.lag, rule.measure))
        return 0


def latest_resume(resumes: Mapping[str, Resume], rule: Rule, labels: Labels) -> Resume | None:
    """The latest resume that applies to a charge with these labels, even if `each` has been edited since."""
    values = dict(labels)
    found = []
    for group in (EVERYTHING, UNLABELLED, *values.values()):
        resume = resumes.get(group)
        if resume and (group == EVERYTHING or values.get(resume.each or rule.each or "", UNLABELLED) == group):
            found.append(resume)
    return max(found, key=lambda resume: resume.at, default=None)


class Verdict(NamedTuple):
    """Where one group stands against its limit."""

    group: str
    value: int
    limit: int
    period: float | None = None  # Its start, for a `per` rule.
    late: bool = False  # The period is over, but data for it may still arrive.
    crossed_early: bool = False  # The period is over, and was at its limit without any of the late data.

    @property
    def crossed(self) -> bool:
        return self.value >= self.limit
