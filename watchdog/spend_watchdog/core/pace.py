"""Turns a flood of news into a few messages, without holding back news of anything else."""

from collections.abc import Hashable, Iterable

_FIRST_PAUSE = 1.5  # With the loop's own tick, a second piece of news still leaves within 2 s.
_LONGEST_PAUSE = 30


class Pace:
    """When to send one kind of message. A pause follows each, and doubles for as long as news comes during it.

    Only more of the same waits that long. A topic that is new to the flood, such as another rule, has the first pause.
    """

    def __init__(self, gather_for: float) -> None:
        """News waits up to `gather_for` seconds for more that is known to be on its way."""
        self._gather_for = gather_for
        self._waiting: dict[Hashable, float] = {}  # By topic: since when.
        self._told: set[Hashable] = set()  # The topics of this flood's messages.
        self._sent_at = float("-inf")
        self._pause = 0.0

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def is_due(self, now: float, topics: Iterable[Hashable], *, more_to_come: bool) -> bool:
        """`topics` are those of all the news that waits. If it is due, the caller sends all of it."""
        if not self._waiting and now >= self._sent_at + self._pause:
            self._pause, self._told = 0, set()
        self._waiting = {topic: self._waiting.get(topic, now) for topic in topics}
        gathered = [t for t, since in self._waiting.items() if not more_to_come or now - since >= self._gather_for]
        pause = self._pause if self._told.issuperset(gathered) else min(self._pause, _FIRST_PAUSE)
        if not gathered or now < self._sent_at + pause:
            return False
        self._told.update(self._waiting)
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._waiting, self._sent_at = {}, now
        return True
