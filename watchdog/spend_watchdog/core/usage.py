"""What a model call used: all that its price is worked out from."""

from collections.abc import Mapping
from typing import NamedTuple

Variant = tuple[tuple[str, str], ...]  # What changes a model's price, such as a service tier.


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
