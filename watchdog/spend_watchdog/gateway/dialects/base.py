"""What a gateway has to know about an API. An agent wrote the request, so its fields may hold anything."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

from spend_watchdog.clients.usage.fields import as_object
from spend_watchdog.clients.usage.report import Report
from spend_watchdog.config.traits import Provider
from spend_watchdog.core.usage import Variant
from spend_watchdog.gateway.errors import Rejection

Json = dict[str, Any]

_NOT_OUTPUT = {"type", "role", "id", "signature", "stop_reason", "finish_reason", "native_finish_reason", "error"}
_NOT_OUTPUT |= {"thoughtSignature", "inlineData"}


class Request(NamedTuple):
    model: object
    stream: bool
    max_output: int | None  # Of each choice.
    choices: int = 1  # How many answers are generated and billed.
    background: bool = False  # The provider carries on if the connection is lost.
    variant: Variant = ()
    messages: object = None  # The conversation, in OpenAI's or Anthropic's form. Its newest turn is for `repeats`.
    preamble: object = None  # What the model reads before that, such as a system prompt.
    continues: object = None  # The name of an earlier reply or conversation that the provider keeps.


class Stream:
    """Gathers a stream's events into what a plain reply would have been."""

    def __init__(self) -> None:
        self.reply: Json = {}
        self.usage: Json = {}
        self.final = False  # Whether `usage` counts the output too.
        self.failed = False
        self.output = 0  # Tokens, going by the length of the text so far.

    def add(self, event: Json, state: Json | None = None) -> None:
        """`state` is the reply so far, for an API whose events wrap it."""
        if state or event.get("model"):
            self.reply = state or event
        if usage := as_object((state or event).get("usage")):
            # Counts only grow, so a later null or 0 means that this event leaves one out.
            self.usage |= {name: value for name, value in usage.items() if value or name not in self.usage}
            self.final = True
        self.failed |= is_failure(state or event)
        if length := text_length(event.get("delta") or event.get("choices")):
            self.output += max(1, round(length / 4))

    def whole(self) -> Json:
        return self.reply | {"usage": self.usage}


class Dialect(ABC):
    provider: Provider | None = None  # Whose calls these are, to `simulate`.
    upstream: str  # The provider's own base URL, as its SDK takes it.
    variables: tuple[str, ...]  # Those that give a client its base URL. The official SDK reads the first.
    variables_are_safe: bool = True  # Otherwise setting one that was unset can break a client that worked.
    hosts: tuple[str, ...]  # Of the providers that speak it. One that starts with a dot stands for its subdomains.
    # Where the key is looked for, in order. `?key` would be a parameter of the query.
    key_headers: tuple[str, ...] = ("Authorization", "api-key", "x-api-key")
    # Patterns for the paths of POSTs. They go by the end, since compatible services put their own names in front.
    metered: str
    # This one sees the host before the path. What matches neither is refused, such as a route invented tomorrow.
    free: str
    stream: type[Stream] = Stream

    @abstractmethod
    def describe(self, path: str, body: Json) -> Request: ...

    @abstractmethod
    def usage(self, reply: Json) -> Report:
        """Raises ValueError for a count that makes no sense."""

    @abstractmethod
    def error(self, rejection: Rejection) -> Json:
        """The gateway's own answer, in the shape that the agent's SDK expects of its provider."""

    def tool_results(self, body: Json) -> Iterator[tuple[Json, str]]:
        """Where each is in the body: an object, and the name of its field."""
        return iter(())

    def ask_for_usage(self, path: str, body: Json) -> bool:
        """Change a request whose reply would not report its usage. Whether it did."""
        return False

    def upstream_path(self, path: str, base: str) -> str:
        """`base` is the path of the upstream's base URL."""
        return base + path


def count(*values: object) -> int | None:
    """The first that is a positive whole number."""
    return next((min(value, 10**9) for value in values if isinstance(value, int) and value > 0), None)


def variant(body: Json, *names: str) -> Variant:
    return tuple((name, value[:20]) for name in names if isinstance(value := body.get(name), str))


def is_failure(reply: Json) -> bool:
    return bool(reply.get("error")) or reply.get("type") == "error" or reply.get("status") == "failed"


def text_length(value: object) -> int:
    if isinstance(value, dict):
        return sum(text_length(each) for name, each in value.items() if name not in _NOT_OUTPUT)
    if isinstance(value, list):
        return sum(map(text_length, value))
    return len(value) if isinstance(value, str) else 0
