"""Binds the key names in the config to ids, for the sources whose provider lists its keys."""

from spend_watchdog.clients.key_names import bind, mentions
from spend_watchdog.clients.keys import KeySource, Listing
from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import KEY_IDS, Finding, Notice, Poll, Reading, Source

_LIST_EVERY = 5  # Polls, once every name is bound and a listing can only show that a key is gone.


class KeyNames:
    """The names that the config uses for one source's keys."""

    def __init__(self, settings: KeySource, config: Config) -> None:
        self.account = settings.account()
        own = [name for name, source in config.sources.items() if source is settings]  # type: ignore[comparison-overlap]
        self._values = mentions(config, own[0]) if own else {}
        self.names = [value for value in self._values if not self.account.is_id(value)]

    def bound(self, poll: Poll) -> dict[str, str]:
        """A name that has left the config is forgotten, which is how its owner frees it for another key."""
        return {name: id for name, id in poll.memo.get(KEY_IDS, {}).items() if name in self._values}

    def note(self, listing: Listing, poll: Poll, reading: Reading) -> None:
        """Add to a reading all that this listing says about names."""
        binding = bind(self._values, self.bound(poll), listing)
        living = {key.id for key in listing.keys if not key.dead}
        # An id of unusual form is bound to itself, or it would be looked for as a name at every poll.
        ids = {key.id: key.id for key in listing.keys if key.id in self.names} | binding.ids
        if ids != poll.memo.get(KEY_IDS, {}):
            reading.memo[KEY_IDS] = ids or None
        reading.names |= {key.id: key.name for key in listing.keys if key.name}
        reading.faults = [
            *(reading.faults or ()),
            *(fault for name, fault in binding.unclear.items() if name in self.names),
            *(fault for name, fault in binding.unknown.items() if name in self.names and self._values[name]),
        ]
        if not listing.problems:
            reading.notices += [_gone(name, id) for name, id in ids.items() if id not in living]


class NamedKeys(Source):
    """Wraps a source that reads usage without listing keys. It lists them only if the config uses a name."""

    def __init__(self, source: Source, settings: KeySource, config: Config) -> None:
        self.deadline = source.deadline
        self._source = source
        self._keys = KeyNames(settings, config)
        self._polls = 0

    def read(self, poll: Poll) -> Reading:
        reading = self._source.read(poll)
        if poll.continued:
            return reading
        self._keys.note(self._listing(poll), poll, reading)
        self._polls += 1
        return reading

    def _listing(self, poll: Poll) -> Listing:
        """One with a problem binds no name and takes no key for gone."""
        names = set(self._keys.names)
        if not names or (names <= self._keys.bound(poll).keys() and self._polls % _LIST_EVERY):
            return Listing(problems=["the keys were not listed"])
        try:
            return self._keys.account.keys()
        except Failure as failure:  # The spend that was read must count all the same.
            return Listing(problems=[f"the list of keys is unread: {failure}"])

    def probe(self) -> list[Finding]:
        return self._source.probe()

    def close(self) -> None:
        self._source.close()


def _gone(name: str, id: str) -> Notice:
    return Notice(
        f"gone {id}",
        f'the key "{name}" ({id}) is gone, and a new key of that name does not take its place in keys, except or '
        "where. Give the new key's id there",
    )
