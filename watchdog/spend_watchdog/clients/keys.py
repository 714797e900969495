"""What the `api-key` target asks of a provider, and what the four providers' clients share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from hashlib import sha256
from typing import Annotated, Any, ClassVar, TypeVar
from urllib.parse import quote

from pydantic import AfterValidator, Field

from spend_watchdog.clients import http
from spend_watchdog.config.values import Secret
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding
from spend_watchdog.host.threads import in_parallel

T = TypeVar("T")

SECRET = re.compile(r"sk-\S{6}")  # How a key's secret starts, at all four providers.
AT_ONCE = 8  # Requests to one provider.
_FEW = 16  # Up to this many keys are quicker to ask for one by one than to find in a listing.

Moment = Annotated[datetime, AfterValidator(lambda moment: moment if moment.tzinfo else moment.replace(tzinfo=UTC))]
Dollars = Annotated[float, Field(ge=-1e12, le=1e12)]


@dataclass(frozen=True)
class KeyTotals:
    """What one key has spent, in micro-dollars."""

    lifetime: int | None = None
    period: int | None = None  # Since its budget was last reset.
    period_ends: float | None = None
    created: float | None = None


@dataclass(frozen=True)
class Key:
    id: str
    name: str = ""
    hint: str = ""  # The start and the end of its secret, as the provider shows them.
    project: str = ""  # Where it lives, if calls about it must say so.
    setting: bool | int | str | None = None  # The value that `disable` overwrites.
    disabled: bool = False
    dead: bool = False  # Deleted or expired, but still listed.
    caveat: str = ""  # Why a stop that the provider has accepted may not bite yet.
    tally: KeyTotals = KeyTotals()
    team: str = ""  # The id of the one that its spend belongs to.

    @property
    def label(self) -> str:
        return f"{self.id} ({self.name})" if self.name else self.id

    def has_secret(self, secret: str) -> bool:
        ends = re.fullmatch(r"([^.*…]*)[.*…]+([^.*…]{3,})", self.hint)
        return self.id == hashed(secret) or bool(ends and secret.startswith(ends[1]) and secret.endswith(ends[2]))


@dataclass
class Listing:
    keys: list[Key] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # The parts that could not be listed.


class KeyAccount(ABC):
    """The keys that one credential reaches at one provider."""

    peer: ClassVar[str]
    id_form: ClassVar[str] = "[0-9a-f]{64}"
    advice: ClassVar[str] = ""  # For when the credential is refused.
    lag_note: ClassVar[str] = ""  # Why any key that has been stopped may work for a little longer.
    lists_all_that_spend: ClassVar[bool] = True  # So a key that has spent and is not listed has been deleted.
    headers: Mapping[str, str] = {}

    def __init__(self, base_url: str, credential: Secret, deadline: float = 30) -> None:
        self.base_url = base_url.rstrip("/")
        self.credential = credential
        self._deadline = deadline

    @abstractmethod
    def keys(self) -> Listing: ...

    @abstractmethod
    def key(self, id: str, project: str = "") -> Key | None:
        """As it stands this moment, which a listing may trail. None if there is no such key."""

    @abstractmethod
    def disable(self, key: Key) -> None: ...

    @abstractmethod
    def restore(self, key: Key, setting: bool | int | str | None) -> None: ...

    @abstractmethod
    def delete(self, key: Key) -> None: ...

    def is_id(self, text: str) -> bool:
        """By its form alone, so that a config without names costs no request to look for them."""
        return bool(re.fullmatch(self.id_form, text))

    def require_power(self) -> None:  # noqa: B027
        """Raise if the credential is known to read only."""

    def prove_power(self) -> Finding:
        """For `check`, once the keys have been listed."""
        return Finding("proven", f"the credential may change keys at {self.peer}")

    def current(self, id: str, project: str = "") -> Key | None:
        """As `key`, but a 404 alone is no proof that it is gone: a proxy in between may not pass that route."""
        return self.key(id, project) or next((key for key in self.keys().keys if key.id == id), None)

    def among(self, ids: Collection[str]) -> Listing:
        """At least those of these keys that exist."""
        if len(ids) > _FEW:
            return self.keys()
        return gathered(lambda id: [key] if (key := self.current(id)) else [], {f"key {id}": id for id in ids})

    def call(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> http.Answer:
        headers = {"Authorization": f"Bearer {self.credential.reveal()}", **self.headers, **(headers or {})}
        url = f"{self.base_url}/{path}"
        try:
            return http.request(
                self.peer, method, url, deadline=self._deadline, headers=headers, params=params, body=body
            )
        except http.HttpFailure as failure:
            if not (failure.permanent and self.advice):
                raise
            raise http.HttpFailure(f"{failure} ({self.advice})", failure.status) from None

    def get(self, path: str, params: Mapping[str, Any] | None = None) -> http.Answer | None:
        """None if the provider has no such thing."""
        try:
            return self.call("GET", path, params)
        except http.HttpFailure as failure:
            if failure.status != 404:
                raise
            return None


class KeySource(ABC):
    """The settings of a source whose credential an `api-key` target can use."""

    @abstractmethod
    def account(self) -> KeyAccount: ...


class KeySelector(ABC):
    """The settings of a target that selects a source's keys."""

    @abstractmethod
    def keys_of(self, source: str) -> list[str]:
        """The ids and names that it gives for this source's keys."""


def hashed(secret: str) -> str:
    """A key's id at OpenRouter and LiteLLM."""
    return sha256(secret.encode()).hexdigest()


def segment(id: str) -> str:
    """An id as one step of a URL's path, whatever it holds."""
    return quote(id, safe="").replace(".", "%2E")


def gathered(fetch: Callable[[T], list[Key]], parts: Mapping[str, T]) -> Listing:
    """The keys of several named parts. One that fails hides none of the others."""
    results = in_parallel(parts, lambda name: fetch(parts[name]), at_once=AT_ONCE)
    failures = {name: result for name, result in results.items() if isinstance(result, Failure)}
    if failures and len(failures) == len(results):
        raise next(iter(failures.values()))
    keys = {key.id: key for result in results.values() if not isinstance(result, Failure) for key in result}
    return Listing(list(keys.values()), [f"{name} is unread: {failure}" for name, failure in failures.items()])
