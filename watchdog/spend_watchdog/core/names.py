"""Label values as people know them: a key by its name and a session by its project, never by a hash."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice

from spend_watchdog.core.state import SourceHealth
from spend_watchdog.core.text import safe

_MOST = 10_000  # For each source. The oldest make room.
_SHORTEST_PREFIX = 8
# A hex digest or a UUID, with the start that stands for it. UUIDs made in one minute may share their first part.
_HASH = r"\b(?:([0-9a-f]{8})[0-9a-f]{24,}|([0-9a-f]{8}-[0-9a-f]{4})(?:-[0-9a-f]{4}){2}-[0-9a-f]{12})\b"
_EASY_TO_TYPE = r"[A-Za-z0-9][A-Za-z0-9 _.,:@/+-]*"


def shortened(text: str) -> str:
    """With each hash cut to its start."""
    return re.sub(_HASH, lambda found: found[1] or found[2], text)


class Names(Mapping[str, str]):
    """Values to names, as the sources report them. Whoever makes a key picks its name, so a name may fit several."""

    def __init__(
        self, health: Callable[[], dict[str, SourceHealth]], bound: Callable[[], Iterable[Mapping[str, str]]]
    ) -> None:
        """`bound` gives each source's names that the config uses, with the ids that they are bound to."""
        self._health = health
        self._bound = bound
        self._bearers: defaultdict[str, set[str]] | None = None  # By name. Made when first needed.

    def __getitem__(self, value: str) -> str:
        for health in self._health().values():
            if value in health.names:
                return health.names[value]
        raise KeyError(value)

    def __iter__(self) -> Iterator[str]:
        return iter({value: None for health in self._health().values() for value in health.names})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def learn(self, source: str, names: Mapping[str, str]) -> None:
        known = self._health().setdefault(source, SourceHealth()).names
        for value, name in names.items():
            value, name = safe(value, 200), safe(name, 60)
            known[value] = name
            if self._bearers is not None:
                self._bearers[name].add(value)
        for value in list(islice(known, max(0, len(known) - _MOST))):
            del known[value]
        if self._bearers is not None and len(self._bearers) > 2 * _MOST * len(self._health()):
            self._bearers = None  # Most of it is about values that have been forgotten.

    def shown(self, value: str) -> str:
        """Its name, with the start of the value if others have that name too."""
        if (name := self.get(value) or value) == value:
            return shortened(value)
        is_shared = any(other != value for other in self._named(name))
        return f"{name} ({shortened(value)})" if is_shared else name

    def in_text(self, text: str) -> str:
        """With each hash as it is shown, also where its name follows it in brackets."""
        for value in {found[0] for found in re.finditer(_HASH, text)}:
            shown = self.shown(value)
            text = text.replace(f"{value} ({self.get(value)})", shown).replace(value, shown)
        return text

    def typed(self, value: str, among: Collection[str]) -> str:
        """The easiest text for which `meant` gives this value and no other."""
        name = self.get(value, "")
        for text in (name if re.fullmatch(_EASY_TO_TYPE, name) else value, shortened(value)):
            if text != value and self.meant(text, among) == [value]:
                return text
        return value

    def meant(self, text: str, among: Collection[str]) -> list[str]:
        """The values that a person may mean by this: the value itself, a name, or the start of a hash."""
        if text in among:
            return [text]
        bound = {ids[text] for ids in self._bound() if text in ids}
        if named := bound or set(self._named(text)):
            return sorted(value for value in named if value in among)
        if len(text) < _SHORTEST_PREFIX:
            return []
        return sorted(value for value in among if value.startswith(text) and shortened(value) != value)

    def _named(self, name: str) -> Iterator[str]:
        if self._bearers is None:
            self._bearers = defaultdict(set)
            for value, known in self.items():
                self._bearers[known].add(value)
        return (value for value in self._bearers.get(name, ()) if self.get(value) == name)
