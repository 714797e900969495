"""Which requests are metered, which are free, and where each one goes."""

import re
from typing import NamedTuple


class Route(NamedTuple):
    """A metered endpoint. Its `vendor` decides how usage is read, and the shape of an error."""

    vendor: str
    name: str


CHAT = Route("openai", "chat")
RESPONSES = Route("openai", "responses")
EMBEDDINGS = Route("openai", "embeddings")
MESSAGES = Route("anthropic", "messages")

# By how the path ends, since compatible services put their own names in front.
_METERED = {
    re.compile(r"/completions$"): CHAT,
    re.compile(r"/responses(/compact)?$"): RESPONSES,
    re.compile(r"/embeddings$"): EMBEDDINGS,
    re.compile(r"(^|/v1)/messages$"): MESSAGES,
}
# A list of what is known to be free, so that an endpoint invented tomorrow is refused.
_FREE = re.compile(
    r"""/( count_tokens | input_tokens | moderations | cancel | oauth/token
         | files | uploads(/[^/]+/(parts|complete))? | conversations(/[^/]+(/items)?)? )$""",
    re.VERBOSE,
)


def metered(path: str) -> Route | None:
    return next((route for pattern, route in _METERED.items() if pattern.search(path.rstrip("/"))), None)


def is_free(path: str) -> bool:
    """Whether a POST to it costs nothing."""
    return bool(_FREE.search(path.rstrip("/")))


def upstream_path(path: str, base: str, api: str) -> str:
    """`base` is the path of the upstream's base URL. To OpenAI's SDK that includes the /v1, to Anthropic's not."""
    if path.startswith(base + "/"):
        return path
    return base + (path.removeprefix("/v1") if api == "openai" and path.startswith("/v1/") else path)
