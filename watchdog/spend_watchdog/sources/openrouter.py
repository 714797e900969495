"""`type: openrouter`: each key's running total. An ordinary key sees itself; a management key sees and changes all."""

from functools import cached_property
from typing import Generic, TypeVar

from pydantic import BaseModel

from spend_watchdog.clients.http import HttpFailure
from spend_watchdog.clients.keys import Dollars, Key, KeyAccount, KeyTotals, Listing, Moment, gathered, hashed, segment
from spend_watchdog.clients.paging import every_page
from spend_watchdog.config.traits import Machine, Suggestion, suggest_provider
from spend_watchdog.config.values import Url
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.units import DOLLAR, MINUTE
from spend_watchdog.sources.base.running_totals import TotalsSettings

BASE_URL = "https://openrouter.ai/api/v1"


class _Counters(BaseModel):
    label: str | None = None
    usage: Dollars
    byok_usage: Dollars = 0  # Billed by the owner's own provider, and so no part of `usage`.
    created_at: Moment | None = None

    def tally(self) -> KeyTotals:
        created = self.created_at.timestamp() if self.created_at else None
        return KeyTotals(lifetime=round((self.usage + self.byok_usage) * DOLLAR), created=created)


class _Own(_Counters):
    is_management_key: bool = False
    is_provisioning_key: bool = False  # Its earlier name.


class _Key(_Counters):
    hash: str
    name: str | None = None
    disabled: bool

    def plain(self) -> Key:
        off = self.disabled
        return Key(self.hash, self.name or "", self.label or "", setting=off, disabled=off, tally=self.tally())


class _Workspace(BaseModel):
    id: str


Data = TypeVar("Data")


class _Reply(BaseModel, Generic[Data]):
    data: Data


class _Workspaces(BaseModel):
    data: list[_Workspace]
    total_count: int = 0


class OpenRouter(KeyAccount):
    peer = "OpenRouter"

    def keys(self) -> Listing:
        if not self._manages:
            own = self._own()
            return Listing([Key(hashed(self.credential.reveal()), own.label or "", tally=own.tally())])
        workspaces = {f"workspace {id}": id for id in self._workspaces()}
        return gathered(self._keys_in, workspaces or {"the default workspace": ""})

    def key(self, id: str, project: str = "") -> Key | None:
        answer = self.get(f"keys/{segment(id)}")
        return answer and answer.parsed(_Reply[_Key]).data.plain()

    def disable(self, key: Key) -> None:
        self.restore(key, True)

    def restore(self, key: Key, setting: bool | int | str | None) -> None:
        self.call("PATCH", f"keys/{segment(key.id)}", body={"disabled": setting})

    def delete(self, key: Key) -> None:
        self.call("DELETE", f"keys/{segment(key.id)}")

    def require_power(self) -> None:
        if not self._manages:
            raise Failure("api_key is an ordinary key, which can read but not stop. Use a management key")

    @cached_property
    def _manages(self) -> bool:
        try:
            own = self._own()
        except HttpFailure as failure:
            if failure.status not in (401, 403, 404):
                raise
            self.call("GET", "keys")  # Only an ordinary key is promised an answer above, and only the other kind here.
            return True
        return own.is_management_key or own.is_provisioning_key

    def _own(self) -> _Own:
        return self.call("GET", "key").parsed(_Reply[_Own]).data

    def _workspaces(self) -> list[str]:
        """None for a management key that is confined to one."""

        def page(offset: str | None) -> tuple[list[_Workspace], bool, str]:
            parsed = self.call("GET", "workspaces", {"limit": 100, "offset": offset or 0}).parsed(_Workspaces)
            reached = int(offset or 0) + len(parsed.data)
            return parsed.data, reached < parsed.total_count, str(reached)

        try:
            return [workspace.id for workspace in every_page(self.peer, page)]
        except HttpFailure as failure:
            if failure.status not in (403, 404):
                raise
            return []

    def _keys_in(self, workspace: str) -> list[Key]:
        query = {"include_disabled": True, "include_expired": True} | ({"workspace_id": workspace} if workspace else {})
        seen: set[str] = set()

        def page(offset: str | None) -> tuple[list[_Key], bool, str]:
            # Pages have no stated size and no mark on the last, so the end is the first with nothing new.
            keys = self.call("GET", "keys", {**query, "offset": offset or 0}).parsed(_Reply[list[_Key]]).data
            fresh = [key for key in keys if key.hash not in seen]
            seen.update(key.hash for key in fresh)
            return fresh, bool(fresh), str(int(offset or 0) + len(keys))

        return [key.plain() for key in every_page(self.peer, page)]


class OpenRouterSettings(TotalsSettings):
    vendors = frozenset({"openrouter"})
    providers = ("openrouter",)
    delay = MINUTE

    base_url: Url = BASE_URL

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion | None:
        variables = "OPENROUTER_MANAGEMENT_KEY", "OPENROUTER_PROVISIONING_KEY", "OPENROUTER_API_KEY"
        return suggest_provider(machine, "api_key", *variables)

    def account(self) -> OpenRouter:
        return OpenRouter(self.base_url, self.api_key, deadline=min(30, max(10, self.every)))
