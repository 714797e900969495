"""Reads a listing that comes in pages. It is apart from `http`, so that an AWS call does not load that client."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from spend_watchdog.core.errors import Failure

T = TypeVar("T")

_MOST_PAGES = 2000


def every_page(peer: str, fetch: Callable[[str | None], tuple[Iterable[T], bool, str | None]]) -> Iterator[T]:
    """`fetch` takes a page's token, and gives its items, whether there are more, and the next token."""
    token: str | None = None
    seen: set[str] = set()
    while True:
        items, has_more, token = fetch(token)
        yield from items
        if not has_more:
            return
        if not token or token in seen or len(seen) >= _MOST_PAGES:
            raise Failure(f"{peer} says that there are more pages, but gives no way to the last one")
        seen.add(token)
