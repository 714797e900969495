"""What a model call used: all that its price is worked out from."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

Variant = tuple[tuple[str, str], ...]  # What changes a model's price, such as a service tier.

# The request sizes above which some model's price steps up.
_PRICE_STEPS = (32_000, 100_000, 128_000, 200_000, 256_000, 272_000, 512_000)


class Usage(NamedTuple):
    """One model's share of a call, or of a bucket of calls. A call that used several models has one for each."""

    model: str | None
    counts: Mapping[str, int]  # By unit, such as `input_tokens`. A total includes its parts, such as the cached ones.
    provider: str | None = None  # Whose prices apply, if that is known.
    variant: Variant = ()
    # Long-context prices go by the input tokens of one request. Give that where `counts` sums several.
    request_size: float | None = None

    @property
    def tokens(self) -> int:
        return self.counts.get("input_tokens", 0) + self.counts.get("output_tokens", 0)

    @property
    def size(self) -> float:
        return self.counts.get("input_tokens", 0) if self.request_size is None else self.request_size


def summed(usage: Iterable[Usage]) -> tuple[Usage, ...]:
    """Add up what would be priced alike, whatever its price turns out to be."""
    sums: dict[object, Usage] = {}
    for part in usage:
        key = part.model, part.provider, part.variant, bisect_left(_PRICE_STEPS, part.size)
        counts, size = Counter({"requests": 1, **part.counts}), part.size
        if earlier := sums.get(key):
            counts, size = counts + Counter(earlier.counts), max(size, earlier.size)
        sums[key] = part._replace(counts=dict(counts), request_size=size)
    return tuple(sums.values())
