"""The many names of one model, and how near two models are, going by their names alone."""

import re
from typing import NamedTuple

# A Bedrock id starts with its maker, and perhaps a region before that: us-gov.anthropic.claude-...
BEDROCK_PREFIX = re.compile(r"^(?:[a-z-]+\.)?[a-z]+(?:21)?\.(?=[a-z])")

# What routers, clouds and agents put around a model's own name, from the outside in.
_WRAPPINGS = (
    re.compile(r"\[\w+\]$"),  # Claude Code's context size, as in [1m].
    re.compile(r"(?::(?:nitro|floor|online|exacto|thinking|beta))+$"),  # OpenRouter's routing.
    re.compile(r"^[^/]*/"),  # A router, or a vendor.
    re.compile(r"^.*/"),  # The vendor behind a router, or the rest of a path or an ARN.
    re.compile(r"^[a-z]+--"),  # A vendor, as in anthropic--claude-4.5-sonnet.
    BEDROCK_PREFIX,
    re.compile(r"(?:-v\d+)?:\d(?::\d+k)?$|(?<=\d)-v1$"),  # Bedrock's revision.
    re.compile(r"[-@](?:20\d\d-?\d\d-?\d\d|latest|default)$"),  # A snapshot.
)
_SAYS_NOTHING_OF_PRICE = {"preview", "latest", "exp", "chat", "instruct", "v"}
# Sizes and purposes. Two models that differ in one of these can be ten times apart in price.
_CLASSES = {"nano", "mini", "lite", "pro", "audio", "embedding", "image", "live", "realtime", "transcribe", "tts"}


def spellings(model: str) -> list[str]:
    """The name as given, and then with one wrapping after another taken off."""
    names = [model.strip().lower()]
    for wrapping in _WRAPPINGS:
        if (bare := wrapping.sub("", names[-1])) not in ("", names[-1]):
            names.append(bare)
    return names


class Name(NamedTuple):
    """`claude-opus-4-5` is of the family `claude`, with the word `opus` and the version 4.5."""

    family: str
    words: frozenset[str]
    version: float  # 0 if the name has none.

    @classmethod
    def parse(cls, model: str) -> "Name":
        if model.lower().startswith("ft:"):  # A fine-tuned model: ft:BASE:OWNER:LABEL:ID.
            model = model.split(":")[1]
        bare = re.sub(r"^(?=opus|sonnet|haiku)", "claude-", spellings(model)[-1])  # Aliases leave the family out.
        # A size such as 70b is a word. A number of three digits or more is a date or a serial number.
        words = re.findall(r"\d+(?:\.\d+)?[bk]\b|[a-z]+", bare)
        number = re.search(r"(?<![\d.])(\d\d?)(?:[.-](\d\d?)(?![\dbk]))?(?![\dbk])", bare)
        version = int(number[1]) + min(int(number[2] or 0), 9.9) / 10 if number else 0
        return cls(words[0] if words else "", frozenset(words[1:]) - _SAYS_NOTHING_OF_PRICE, version)

    def distance(self, other: "Name") -> tuple[int, int, float]:
        """Least for the nearest relative. Words come first, since they say more about the price than a version does."""
        other_class = len((self.words ^ other.words) & _CLASSES)
        further = len(other.words - self.words) + abs(self.version - other.version)
        return other_class, -len(self.words & other.words), round(further, 2)

    def is_next_to(self, other: "Name") -> bool:
        """Whether they differ by no more than a point release or two."""
        return self.words == other.words and abs(self.version - other.version) < 0.25
