"""Verifies a change at a provider, whose reads can trail its writes by a few seconds."""

from collections.abc import Callable, Sequence
from threading import Event
from typing import TypeVar

T = TypeVar("T")


def read_back(
    look: Callable[[], T], done: Callable[[T], bool], pauses: Sequence[float], hurry: Event | None = None
) -> T:
    """Look after each pause until the result is `done`, and give the last. Setting `hurry` cuts the pauses short."""
    for pause in pauses:
        (hurry or Event()).wait(pause)
        if done(seen := look()):
            break
    return seen
