"""Keeps the number of label values bounded. The agent may choose them, and each can be a group with its own totals."""

from collections import defaultdict
from collections.abc import Iterable

from spend_watchdog.core.charges import Labels
from spend_watchdog.core.ports import Notice
from spend_watchdog.core.rules import POOLED, Rule, spelling

MOST_VALUES = 25_000  # Of one label, for one source, in one day (UTC).
_MOST_REMEMBERED = 1000  # Of a label that a `where` names, to suggest what it may have meant.


class LabelValues:
    """The values that one source has reported."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._unmatched = [rule for rule in rules if rule.where]
        self.has_spend = False
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)
        for rule in self._unmatched:
            for label, values in rule.wanted.items():
                self._wanted[label] |= values
        self.today: defaultdict[str, set[str]] = defaultdict(set)
        self.seen: defaultdict[str, set[str]] = defaultdict(set)  # Only of the labels that a `where` names.
        self.notices: dict[str, Notice] = {}

    def pooled(self, labels: Labels) -> Labels:
        """With one shared value in place of each that is past the limit. A value that a `where` names never is."""
        return tuple((label, self._admit(label, value)) for label, value in labels)

    def has_matched(self, rule: Rule) -> bool:
        """Whether any of its spend has passed the rule's `where`."""
        return all(other.name != rule.name for other in self._unmatched)

    def note(self, labels: Labels) -> None:
        self.has_spend = True
        if self._unmatched:
            self._unmatched = [rule for rule in self._unmatched if rule.group_of(labels) is None]
        for label, value in labels if self._wanted else ():
            if label in self._wanted and (self._is_wanted(label, value) or len(self.seen[label]) < _MOST_REMEMBERED):
                self.seen[label].add(spelling(value))

    def _admit(self, label: str, value: str) -> str:
        values = self.today[label]
        if value in values or len(values) < MOST_VALUES or self._is_wanted(label, value):
            values.add(value)
            return value
        text = (
            f"over {MOST_VALUES:,} values of {label} today, so further ones are pooled as {POOLED}. They still count "
            f"towards every total, and under each: {label} they share one limit"
        )
        self.notices[label] = Notice(f"pooled {label}", text)
        return POOLED

    def _is_wanted(self, label: str, value: str) -> bool:
        return spelling(value) in self._wanted.get(label, ())
