"""What each call really cost."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

# Dollars for a million tokens of input, cache read and output.
PRICES = {
    "claude-opus-5-6": ("4", "0.2", "20"),
    "claude-opus-5-5": ("4", "0.2", "20"),
    "claude-sonnet-5-6": ("2", "0.1", "10"),
    "claude-sonnet-4-6": ("3", "0.3", "15"),
    "claude-haiku-5-5": ("0.1", "0.01", "0.5"),
    "claude-haiku-4-5": ("1", "0.1", "5"),
    "gpt-6.3-astra": ("8", "0.4", "40"),
    "gpt-5.5": ("5", "0.5", "30"),
    "gpt-5.4-nano": ("0.2", "0.02", "1.25"),
    "gpt-5": ("1.25", "0.125", "10"),
    "gemini-3.1-pro-preview-customtools": ("2", "0.2", "12"),
    "gemini-3.5-flash-lite": ("0.3", "0.03", "2.5"),
    "gemini-nano-banana-2.1": ("0.5", "0.05", "3"),  # Made up. opencode asks it for titles, at OpenRouter.
}
# Some of these models charge more for a longer prompt, and the table does not say how much.
LONGEST_PROMPT = 200_000

Purpose = Literal["task", "sub-agent", "compaction", "other"]


@dataclass(frozen=True)
class Tokens:
    """No token is in two of these."""

    input: int = 0
    cache_read: int = 0
    cache_write_5m: int = 0
    cache_write_1h: int = 0
    output: int = 0

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write_5m + self.cache_write_1h

    @property
    def reasoning(self) -> int:
        """The part of the output that is reported as thinking."""
        return self.output // 2


@dataclass(frozen=True)
class Call:
    route: str
    model: str
    purpose: Purpose
    tokens: Tokens
    usd: float


def cost(model: str, tokens: Tokens) -> float:
    name = model.rpartition("/")[2]  # OpenRouter puts the maker first.
    if name not in PRICES or tokens.prompt > LONGEST_PROMPT:
        raise LookupError(f"the stand-in has no price for {model} with a prompt of {tokens.prompt} tokens")
    input_price, read_price, output_price = map(Decimal, PRICES[name])
    inputs = tokens.input + Decimal("1.25") * tokens.cache_write_5m + 2 * tokens.cache_write_1h
    return float((inputs * input_price + tokens.cache_read * read_price + tokens.output * output_price) / 10**6)


class Bill:
    def __init__(self) -> None:
        self.calls: list[Call] = []

    @property
    def usd(self) -> float:
        return sum(call.usd for call in self.calls)

    def usd_for(self, purpose: Purpose) -> float:
        return sum(call.usd for call in self.calls if call.purpose == purpose)
