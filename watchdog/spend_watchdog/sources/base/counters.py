"""How much a running total has grown, when it may also dip, be reset, or read wrong for a while."""

from dataclasses import dataclass, replace

from spend_watchdog.core.units import MINUTE

LONGEST_DIP = 10 * MINUTE
_DEEPEST_DIP = 0.5  # Of the total.
_REBOUND = 0.9  # Of the fall.


@dataclass(frozen=True)
class Counter:
    counted: int  # Only what lies above this is new spend.
    dipped_at: float | None = None  # Since when the total has read less than that.
    fell_from: int | None = None  # After a reset: what the total would be if the low reading was wrong.
    rose_at: float | None = None  # The first rise after that reset, which stays in doubt for LONGEST_DIP from then.

    def advance(self, total: int, now: float) -> tuple["Counter", int]:
        """The counter after this reading, and the new spend."""
        counted, growth = self.counted, total - self.counted
        if self.rose_at is not None and now - self.rose_at >= LONGEST_DIP:
            return Counter(counted, self.dipped_at).advance(total, now)
        if self.fell_from is not None and growth >= _REBOUND * (self.fell_from - counted):
            # Back in one leap to where it was: the low reading was wrong, and nothing was reset.
            return Counter(self.fell_from).advance(total, now)
        if growth > 0 and self.fell_from is not None:  # A wrong low total also rises while the key is in use.
            return Counter(total, None, self.fell_from + growth, self.rose_at or now), growth
        if growth >= 0:
            return replace(self, counted=total, dipped_at=None), growth
        since = now if self.dipped_at is None else min(self.dipped_at, now)
        if self.is_reset_by(total) or now - since >= LONGEST_DIP:
            # Waiting for the total to pass its old mark would hide that much spend.
            return Counter(total, fell_from=self.fell_from if self.fell_from and not self.rose_at else counted), 0
        return replace(self, dipped_at=since), 0

    def is_reset_by(self, total: int) -> bool:
        """A replica or a cache that trails reads a little low. A reset reads far lower."""
        return total < _DEEPEST_DIP * self.counted
