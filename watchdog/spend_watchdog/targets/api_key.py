"""`type: api-key`: switches keys off at the provider, wherever the agent runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from threading import Event
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field

from spend_watchdog.clients.key_names import Binding, bind, has_name, mentions
from spend_watchdog.clients.keys import AT_ONCE, SECRET, Key, KeyAccount, KeySelector, KeySource, Listing
from spend_watchdog.config.settings import Config, Runaway, TargetSettings
from spend_watchdog.config.traits import Effect
from spend_watchdog.config.values import Text, Unquotable, Words, choice, suggestion, typed
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.rules import UNLABELLED
from spend_watchdog.core.state import Hold
from spend_watchdog.core.text import conceal
from spend_watchdog.core.units import MINUTE
from spend_watchdog.host.threads import in_parallel
from spend_watchdog.targets.read_back import read_back

_ALL = "all"
_BATCH = 32  # Keys whose undo is written down together.
READ_BACK_AFTER = (0, 0.5, 1.5)  # Seconds of waiting before each look.


def _key_id(text: str) -> str:
    if SECRET.match(text):
        conceal(text)
        raise Unquotable("holds a key's secret. Give its name, or its id, which check lists under keys: all")
    return _ALL if text.lower() == _ALL else text


KeyIds = Words[Annotated[str, typed(_key_id, str)]]


class ApiKeySettings(TargetSettings, KeySelector):
    source: Text
    keys: Annotated[KeyIds, Field(min_length=1)]
    spared: KeyIds = Field((), alias="except")
    action: Annotated[Literal["disable", "delete"], choice("disable", "delete")] = "disable"

    def build(self, config: Config) -> Target:
        return ApiKeyTarget(self, config)

    @classmethod
    def undoer(cls, config: Config, hold: Hold) -> Target:
        return cls.model_construct(type=hold.type, source=hold.undo["source"], keys=()).build(config)

    def keys_of(self, source: str) -> list[str]:
        return [value for value in (*self.keys, *self.spared) if value != _ALL and source == self.source]

    def chosen(self, ids: Mapping[str, str]) -> list[str]:
        """What `keys` lists and `except` does not, with each bound name as its id."""
        given = dict.fromkeys(ids.get(value, value) for value in self.keys if value != _ALL)
        return [id for id in given if self.selects(id, ids)]

    def selects(self, id: str, ids: Mapping[str, str]) -> bool:
        keys, spared = ({ids.get(value, value) for value in values} for values in (self.keys, self.spared))
        return (_ALL in keys or id in keys) and id not in spared

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        if source := config.sources.get(self.source):
            if not isinstance(source, KeySource):
                yield "source", f"a {source.type} source has no keys. Use openai, anthropic, openrouter or litellm"
        elif ("sources", self.source) not in config.broken:
            yield "source", f'no source is named "{self.source}". {suggestion(self.source, config.sources)}'
        if _ALL in self.keys and len(self.keys) > 1:
            yield "keys", "is either all or a list of keys, not both"
        if _ALL in self.spared or set(self.keys) <= set(self.spared):
            yield "except", "leaves no key to stop"
        for rule in config.rules.values():
            if name in rule.stop and rule.each == "key" and rule.sources != (self.source,):
                yield "source", f'rule "{rule.name}" has each: key, so it must read "{self.source}" and nothing else'

    def effect(self, agent: Runaway, config: Config) -> Effect:
        source, key = config.sources[self.source], agent.labels.get("key")
        same_account = all(source.is_same(other) for other in agent.sources if other.type == source.type)
        if not source.sees(agent.provider) or not same_account or (key and not self.selects(key, {})):
            return Effect()
        is_sure = key or (_ALL in self.keys and not self.spared)
        return Effect(("calls",), [] if is_sure else ["they use a key that it covers"])


class ApiKeyTarget(Target):
    deadline = 10 * MINUTE  # Each request has its own, and there may be hundreds of keys.
    nouns = ("key", "keys")
    narrows_by = "key"

    def __init__(self, settings: ApiKeySettings, config: Config) -> None:
        self._settings = settings
        self._deletes = settings.action == "delete"
        self.verbs = ("delete", "deleted") if self._deletes else ("disable", "disabled")
        self._accounts = {name: s.account() for name, s in config.sources.items() if isinstance(s, KeySource)}
        self._mentioned = mentions(config, settings.source)
        self._bound: Mapping[str, str] = {}  # As of the last `find`, which comes before `probe`.
        self._existed: set[str] = set()  # To tell a key that was deleted from an id that was mistyped.

    def find(self, sweep: Sweep) -> Found:
        settings, account = self._settings, self._account
        if sweep.only == UNLABELLED:
            return Found(notes=["this spend was made without a key, so there is none to stop"])
        bound = self._bound = sweep.key_ids.get(settings.source, {})
        unbound = any(value not in bound and not account.is_id(value) for value in self._mentioned)
        not_selected = Found(notes=[f"key {sweep.only} was spared: this target does not select it"])
        if sweep.only and not unbound and not settings.selects(sweep.only, bound):
            return not_selected
        account.require_power()
        wanted = [sweep.only] if sweep.only else settings.chosen(bound)
        listing = account.among(wanted) if wanted and not unbound else account.keys()
        # A stop can come before the source's first poll. Until then a name means what that poll would bind it to.
        binding = bind(self._mentioned, bound, listing)
        if sweep.only and not settings.selects(sweep.only, binding.ids):
            return not_selected
        return self._select(listing, binding, sweep)

    def _select(self, listing: Listing, binding: Binding, sweep: Sweep) -> Found:
        settings, account = self._settings, self._account
        named = [sweep.only] if sweep.only else settings.chosen(binding.ids)
        keys = {k.id: k for k in listing.keys if settings.selects(k.id, binding.ids) and sweep.only in (None, k.id)}
        self._existed.update(named if sweep.succeeded or (sweep.only and account.lists_all_that_spend) else keys)
        missing = [id for id in named if id not in keys]
        found = Found(problems=listing.problems if missing or not named else [])
        found.names = {key.id: key.name for key in keys.values() if key.name}
        for id in missing if not listing.problems else ():
            if id in {*self._existed, *self._bound.values()} or self._resource_id(id) in {*sweep.holds, *sweep.pursued}:
                found.notes.append(f"key {id} no longer exists")
            else:
                found.problems.append(binding.unclear.get(id) or binding.unknown.get(id) or self._unknown(id))
        for key in keys.values():
            doubt = next((fault for name, fault in binding.unclear.items() if has_name(key, name)), None)
            if doubt and (key.id not in settings.keys or any(has_name(key, name) for name in settings.spared)):
                found.notes.append(f"key {key.label} was spared: {doubt}")
            elif any(key.has_secret(other.credential.reveal()) for other in self._accounts_at(account.peer).values()):
                why = f"key {key.label} was spared: the watchdog itself uses it"
                (found.problems if named else found.notes).append(why)
            elif named or not key.dead:
                found.resources.append(Resource(self._resource_id(key.id), key.label, not self._is_down(key), key))
        return found

    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        outcome = Outcome()
        # Hundreds of keys take many seconds, in which the dearest would go on spending.
        resources = sorted(resources, key=lambda resource: -sweep.shares.get(resource.detail.id, 0))
        for first in range(0, len(resources), _BATCH):
            if sweep.cancelled.is_set():
                break
            batch = self._still_up(resources[first : first + _BATCH], outcome)
            if batch and not self._deletes:
                sweep.hold([(resource, self._undo_record(resource.detail)) for resource in batch])
            results = in_parallel(batch, lambda each: self._bring_down(each.detail, sweep.cancelled), at_once=AT_ONCE)
            for resource, result in results.items():
                if isinstance(result, Failure):
                    outcome.survivors.append(f"{resource.label}: {result}")
                else:
                    outcome.stopped.append(resource.label)
                    outcome.notes += [f"{resource.label}: {result}"] if result else []
        outcome.notes += [self._account.lag_note] if outcome.stopped and self._account.lag_note else []
        if self._deletes and outcome.stopped:
            outcome.hints.append("Deleted keys cannot be brought back. Create new ones.")
        return outcome

    def undo(self, hold: Hold) -> None:
        """Through the source that made the hold or, if that was renamed, any other that can see the key."""
        record = hold.undo
        accounts = self._accounts_at(record["provider"])
        home = {name: (name == record["source"], _host(a) == record["host"]) for name, a in accounts.items()}
        failure = Failure(f'no source can see this key. Put "{record["source"]}" back in the config', permanent=True)
        for name in sorted(accounts, key=lambda name: home[name][::-1], reverse=True):
            try:
                accounts[name].require_power()
                key = accounts[name].current(record["key"], record["project"])
            except Failure as refused:
                failure = refused
                continue
            if key:
                return _restore(accounts[name], key, record["setting"])
            if all(home[name]):
                return None  # Its owner has deleted it since.
        raise failure

    def probe(self) -> list[Finding]:
        unknown = bind(self._settings.spared, self._bound, self._account.keys()).unknown
        findings = [Finding("fault", f"except spares nothing: {fault}") for fault in unknown.values()]
        return [*findings, self._account.prove_power()]

    @cached_property
    def _account(self) -> KeyAccount:
        return self._accounts[self._settings.source]

    def _accounts_at(self, provider: str) -> dict[str, KeyAccount]:
        return {name: account for name, account in self._accounts.items() if account.peer == provider}

    def _resource_id(self, id: str) -> str:
        return f"key {id} at {_host(self._account)}"

    def _unknown(self, id: str) -> str:
        return f'{self._account.peer} has no key with the id "{id}"'

    def _is_down(self, key: Key | None) -> bool:
        return key is None or key.dead or (key.disabled and not self._deletes)

    def _still_up(self, resources: Sequence[Resource], outcome: Outcome) -> list[Resource]:
        """Each key is read again, so that what a stale listing says is not saved as the owner's setting."""
        current, batch = self._account.current, []
        keys = in_parallel(resources, lambda each: current(each.detail.id, each.detail.project), at_once=AT_ONCE)
        for resource, key in keys.items():
            if isinstance(key, Failure):
                key = resource.detail  # The stop matters more than the second look.
            if isinstance(key, Key) and not self._is_down(key):
                batch.append(replace(resource, detail=key))
            elif key is None:
                outcome.notes.append(f"key {resource.label} no longer exists")
        return batch

    def _undo_record(self, key: Key) -> dict[str, Any]:
        where = {"provider": self._account.peer, "host": _host(self._account), "source": self._settings.source}
        return {**where, "key": key.id, "project": key.project, "setting": key.setting}

    def _bring_down(self, key: Key, cancelled: Event) -> str:
        """Stop one key and read it back. Gives any caveat."""
        account = self._account
        if cancelled.is_set():
            raise Failure("left as it was, since the incident is over")
        change, look = (account.delete, account.key) if self._deletes else (account.disable, account.current)
        change(key)
        after = read_back(partial(look, key.id, key.project), self._is_down, READ_BACK_AFTER, cancelled)
        caveat = after.caveat if after and not after.dead else ""
        if not self._is_down(after):
            raise Failure(caveat or f"{account.peer} accepted the change, but the key is as it was")
        return caveat


def _restore(account: KeyAccount, key: Key, setting: bool | int | str | None) -> None:
    def is_restored(now: Key | None) -> bool:
        return now is None or now.setting == setting

    if not key.dead and not is_restored(key):
        account.restore(key, setting)
        if not is_restored(read_back(partial(account.current, key.id, key.project), is_restored, READ_BACK_AFTER)):
            raise Failure(f"{account.peer} accepted the change, but the key is still disabled")


def _host(account: KeyAccount) -> str:
    return urlsplit(account.base_url).netloc.rpartition("@")[2]
