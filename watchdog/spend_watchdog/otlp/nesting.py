"""A framework and a client library may each make a span for one call, the one inside the other. The inner one counts.

A span directly around a model call never counts. One further out counts unless it has the same usage, since a tool may
make a call of its own within another. Spans come in any order, so an outer one may have to be taken back.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from spend_watchdog.otlp.conventions import CallReport, Size, id_by_span

_MOST_COVERED = 50_000
_MOST_SPANS = 10_000  # Spans of every kind. Those of one call arrive within seconds of each other.
_MOST_LEVELS = 16  # Parents may form a circle.
_MOST_WITHIN = 8  # An agent's run may hold thousands of calls.


@dataclass(slots=True)
class _Span:
    parent: str = ""
    own: Size | None = None  # If it is a model call.
    within: tuple[Size, ...] = ()  # Of the latest model calls below it.


class Nesting:
    def __init__(self) -> None:
        # Spans that a counted call stands for. True if a child's does, and False if only its own report with an id.
        self._covered: OrderedDict[str, bool] = OrderedDict()
        self._spans: OrderedDict[str, _Span] = OrderedDict()

    def distinct(self, calls: Sequence[CallReport], parents: Mapping[str, str]) -> tuple[list[CallReport], list[str]]:
        """Those of a request's calls that count, and the ids of charges to take back. `parents` has all its spans."""
        covered = self._covered
        for id, parent in parents.items():
            self._span(id).parent = parent
        for call in (call for call in calls if call.span and call.counts):
            if call.span in parents and any(call.size):  # An event is no span: one span may hold those of many calls.
                self._spans[call.span].own = call.size
            if call.parent:
                covered[call.parent] = True
            if call.id_by_span:
                covered.setdefault(call.span, False)
        repeated = [charge for id in parents for charge in self._climb(id)]
        kept = [call for call in calls if call.span not in covered or (call.id_by_span and not covered[call.span])]
        for known, most in ((covered, _MOST_COVERED), (self._spans, _MOST_SPANS)):
            while len(known) > most:
                known.popitem(last=False)
        return kept, repeated

    def _climb(self, id: str) -> Iterator[str]:
        """From this span outwards, covers each that repeats a call below it, and gives the id of its charge."""
        span = self._spans[id]
        for _ in range(_MOST_LEVELS):
            if span.own and span.own in span.within:
                self._covered[id] = True
                yield id_by_span(id, span.own)
            sizes = (span.own,) if span.own else span.within
            if not sizes or not (id := span.parent):
                return
            span = self._span(id)
            span.within = (*(size for size in span.within if size not in sizes), *sizes)[-_MOST_WITHIN:]

    def _span(self, id: str) -> _Span:
        return self._spans.setdefault(id, _Span())
