"""Warnings about a source, each sent once however often its polls repeat it."""

import logging
from collections.abc import Callable, Iterable

from spend_watchdog.core.ports import Notice
from spend_watchdog.core.runtime import Runtime
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import DAY, HOUR
from spend_watchdog.store.store import Store

log = logging.getLogger(__name__)

_SHOWN_FOR = DAY
_KEPT_FOR = 7 * DAY  # One that has not come up for this long is news again.
_MOST = 20  # Of each kind, for each source. The agent chooses model names, and must not be able to flood the phone.


class Notices:
    """Each is stored under its source's name, a line break and its own key."""

    def __init__(self, store: Store, runtime: Runtime) -> None:
        self._store = store
        self._runtime = runtime

    def add(self, source: str, notices: Iterable[Notice]) -> list[str]:
        """Gives the texts of those that are news."""
        known, now, news = self._store.state.notices, self._runtime.now(), []
        for notice in notices:
            name, text = safe(notice.key, 300), f"source {source}: {safe(notice.text)}"
            key, kind = f"{source}\n{name}", f"{source}\n{name.partition(' ')[0]} "
            if key not in known and sum(other.startswith(kind) for other in known) >= _MOST:
                key, text = f"{kind}...", f"source {source}: there are more warnings than can be listed"
            if key not in known:
                news.append(text)
            elif known[key][1] != text:
                log.warning("%s", text)
            elif now - known[key][0] < HOUR:
                continue  # Renewing it at every poll would be a write at every poll.
            known[key] = now, text
            self._store.touch()
        return news

    def current(self, source: str) -> list[str]:
        since, known = self._runtime.now() - _SHOWN_FOR, self._store.state.notices
        return [text for key, (seen, text) in known.items() if seen > since and key.startswith(f"{source}\n")]

    def withdraw(self, is_over: Callable[[str, str], bool]) -> None:
        """`is_over` is given a source's name and a notice's key."""
        for key in [key for key in self._store.state.notices if is_over(*key.partition("\n")[::2])]:
            del self._store.state.notices[key]
            self._store.touch()

    def forget_old(self) -> None:
        known, since = self._store.state.notices, self._runtime.now() - _KEPT_FOR
        self.withdraw(lambda source, key: known[f"{source}\n{key}"][0] <= since)
