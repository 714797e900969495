"""What is remembered of a model's latest calls, and what that says about the next one."""

from collections.abc import Sequence
from statistics import median_high, median_low
from typing import Any, NamedTuple

from spend_watchdog.gateway.calls import Call

_KEPT = 64  # Several times `_CONSULTED`, so that a busy key does not push out all the calls of a quiet one.
_CONSULTED = 16
_USUAL_MAX_OUTPUT = 4096  # For a call that sets none.
_UNSEEN_MARGIN = 1.5  # Dense text has more tokens than its length suggests.
_DENSEST = 4  # No text has more than a token for each byte, which is this many times its `size`.


class PastCall(NamedTuple):
    """Stored as a list, so a new field goes last and has a default."""

    size: int
    input: int
    output: int  # Of one choice.
    cached: int = 0  # The part of `input` that was read from the cache.
    surcharge: int = 0  # Micro-dollars beyond the price of those tokens: pictures, searches, a dearer model.
    group: str | None = None  # The call's `peer_group`. One that was stored without it is a peer of every call.


class Expected(NamedTuple):
    input: int
    output: int
    cached: int
    surcharge: int


class ModelHistory(NamedTuple):
    priced_as: str
    calls: Sequence[PastCall] = ()

    @classmethod
    def from_memo(cls, memo: dict[str, Any]) -> "ModelHistory":
        return cls(memo["priced_as"], [PastCall(*call) for call in memo["calls"]])

    def as_memo(self) -> dict[str, Any]:
        return {"priced_as": self.priced_as, "calls": [list(call) for call in self.calls]}

    def after(self, call: PastCall, priced_as: str) -> "ModelHistory":
        return ModelHistory(priced_as, [*self.calls[1 - _KEPT :], call])

    def likely(self, call: Call) -> Expected:
        """A call can be refused on this figure, so only its peers count: not what another key has the model do."""
        groups = call.peer_group, None
        peers = [past for past in self.calls if past.group in groups][-_CONSULTED:]
        alike = _alike(call.size, peers)
        input = _input(call.size, peers, alike)
        output = most = _most_output(call, peers)
        if not call.background:  # That is meant for long answers, and hanging up does not end it.
            output = min(most, call.choices * median_high([past.output for past in peers] or [0]))
        cached_share = median_low([past.cached / (past.input or 1) for past in alike] or [0])
        surcharge = median_low([past.surcharge for past in alike] or [0])
        return Expected(input, output, round(input * cached_share), surcharge)

    def most(self, call: Call) -> Expected:
        """Other calls wait on this figure, so every recent call to the model counts, and so do its older peers."""
        recent = self.calls[-_CONSULTED:]
        only_peers = {past.group for past in recent} <= {call.peer_group, None}
        # If so, `likely` would consult the same calls, and could not come out higher.
        likely = Expected(0, 0, 0, 0) if only_peers else self.likely(call)
        return Expected(
            input=max(likely.input, _input(call.size, recent, _alike(call.size, recent), _UNSEEN_MARGIN)),
            output=max(likely.output, _most_output(call, recent)),
            cached=0,
            surcharge=max([likely.surcharge, *[past.surcharge for past in recent]]),
        )


def _alike(size: int, calls: Sequence[PastCall]) -> list[PastCall]:
    least, most = size / 2, size * 2
    return [past for past in calls if least <= past.size <= most]


def _input(size: int, calls: Sequence[PastCall], alike: Sequence[PastCall], margin: float = 1) -> int:
    """The input tokens of a request of this size. `margin` applies if none of the calls is `alike` in size."""
    if not size:
        return 0
    if alike:
        return round(max([_resized(past, size) for past in alike]))
    # What the provider adds by itself, such as a stored conversation, is in no request.
    hidden = max([0, *(past.input - past.size * _DENSEST for past in calls)])
    return hidden + round(size * margin)


def _resized(past: PastCall, size: int) -> float:
    """The input tokens of an earlier call, had it been of another size."""
    density = past.input / past.size
    least, most = (1, 2) if size > past.size else (0, _DENSEST)
    return past.input + (size - past.size) * (least if density < least else most if density > most else density)


def _most_output(call: Call, calls: Sequence[PastCall]) -> int:
    if call.max_output is not None:
        return call.choices * call.max_output
    return call.choices * max([_USUAL_MAX_OUTPUT, *[2 * past.output for past in calls]])
