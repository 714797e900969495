"""Turns a flood of news into a few messages, without holding back news that comes alone."""

_FIRST_PAUSE = 1.5  # With the loop's own tick, a second piece of news still leaves within 2 s.
_LONGEST_PAUSE = 30


class Pace:
    """When to send one kind of message. A pause follows each, and doubles for as long as news comes during it."""

    def __init__(self, gather_for: float) -> None:
        """News waits up to `gather_for` seconds for more that is known to be on its way."""
        self._gather_for = gather_for
        self._waiting_since: float | None = None
        self._pause = 0.0
        self._not_before = float("-inf")

    @property
    def is_waiting(self) -> bool:
        return self._waiting_since is not None

    def is_due(self, now: float, *, has_news: bool, more_to_come: bool) -> bool:
        """If so, the caller sends all that it has."""
        if not has_news:
            self._waiting_since = None
            return False
        if self._waiting_since is None:
            self._waiting_since = now
            if now >= self._not_before:
                self._pause = 0
        if now < self._not_before or (more_to_come and now - self._waiting_since < self._gather_for):
            return False
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._waiting_since, self._not_before = None, now + self._pause
        return True
