"""How the contract test drives a type. One that it does not list has a module here, with `entry(bench) -> Entry`."""

from collections.abc import Callable
from dataclasses import dataclass

SECRET = "sk-contract-5ecret-0123456789"


@dataclass
class Entry:
    settings: str  # Inside the braces, after the type.
    fail: Callable[[], Callable[[], object]]  # Breaks it, echoing SECRET where it can. Gives what mends it.
    spend: Callable[[], object] = lambda: None  # For a source: what must come after the first reading.
    down: Callable[[], list[bool]] = list  # For a target: whether each resource is down. The last is a bystander.
    restores: bool = True  # `resume` brings them back.
    sources: str = ""  # Any that a target needs.
    window: str = "2h"  # For a source: that of the rule.
    delivered: Callable[[], list[bytes]] = list  # For a channel: the requests that its service accepted.
    driver: object = None  # For what cannot run on a virtual clock.
