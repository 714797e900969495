"""How much a running total has grown, when it may also dip, be reset, or read wrong for a while."""

from dataclasses import dataclass

from spend_watchdog.core.units import MINUTE

LONGEST_DIP = 10 * MINUTE
_DEEPEST_DIP = 0.5  # Of the total.
_REBOUND = 0.9  # Of the fall.


@dataclass(frozen=True)
class Counter:
    counted: int  # Only what lies above this is new spend.
    dipped_at: float | None = None  # Since when the total has read less than that.
    fell_from: int | None = None  # What was counted before a reset, until the total next rises.

    def advance(self, total: int, now: float) -> tuple["Counter", int]:
        """The counter after this reading, and the new spend."""
        counted = self.counted
        if self.fell_from is not None and total - counted >= _REBOUND * (self.fell_from - counted):
            # Back in one leap to where it was: the low reading was wrong, and nothing was reset.
            return Counter(self.fell_from).advance(total, now)
        if total > counted:
            return Counter(total), total - counted
        if total == counted:
            return Counter(total, fell_from=self.fell_from), 0
        since = now if self.dipped_at is None else min(self.dipped_at, now)
        if self.is_reset_by(total) or now - since >= LONGEST_DIP:
            # Waiting for the total to pass its old mark would hide that much spend.
            return Counter(total, fell_from=self.fell_from or counted), 0
        return Counter(counted, since, self.fell_from), 0

    def is_reset_by(self, total: int) -> bool:
        """A replica or a cache that trails reads a little low. A reset reads far lower."""
        return total < _DEEPEST_DIP * self.counted
