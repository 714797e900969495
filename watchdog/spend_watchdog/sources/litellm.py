"""`type: litellm`: spend logs and keys' totals. A virtual key sees itself; the master key, or an admin's, sees all."""

import math
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, Field

from spend_watchdog.clients.http import HttpFailure
from spend_watchdog.clients.keys import Dollars, Key, KeyAccount, KeyTotals, Listing, Moment, hashed
from spend_watchdog.clients.paging import every_page
from spend_watchdog.clients.usage.fields import as_object, text
from spend_watchdog.config.settings import Config
from spend_watchdog.config.traits import Machine, Suggestion
from spend_watchdog.config.values import Url
from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Source
from spend_watchdog.core.units import DOLLAR
from spend_watchdog.sources.base.running_totals import TotalsSettings
from spend_watchdog.sources.base.spend_logs import Page, Row, SpendLogs

BASE_URL = "http://localhost:4000"
_ADMIN, _VIEWER, _ORDINARY = "proxy_admin", "proxy_admin_viewer", "ordinary"
_ROWS_A_PAGE = 100  # Each is about 10 kB.


class _Key(BaseModel):
    key_alias: str | None = None
    spend: Dollars
    total_spend: Dollars | None = None  # Older proxies lack it.
    budget_reset_at: Moment | None = None
    created_at: Moment | None = None
    blocked: bool | None = None
    status: str | None = None
    team_id: str | None = None

    def plain(self, id: str) -> Key:
        # It starts from zero at the upgrade that brings it, so a zero beside some spend says nothing.
        lifetime = self.total_spend if self.total_spend or not self.spend else None
        tally = KeyTotals(
            lifetime=None if lifetime is None else round(lifetime * DOLLAR),
            period=round(self.spend * DOLLAR),
            period_ends=self.budget_reset_at.timestamp() if self.budget_reset_at else None,
            created=self.created_at.timestamp() if self.created_at else None,
        )
        off, dead, team = bool(self.blocked), self.status == "deleted", self.team_id or ""
        return Key(id, self.key_alias or "", setting=off, disabled=off, dead=dead, tally=tally, team=team)


class _Listed(_Key):
    token: str


class _Page(BaseModel):
    keys: list[_Listed]
    total_pages: int | None = None


class _Info(BaseModel):
    info: _Key


class _User(BaseModel):
    user_role: str | None = None


class _UserInfo(BaseModel):
    user_info: _User | None = None


class _Call(BaseModel):
    request_id: str
    api_key: str | None = None
    spend: Dollars
    total_tokens: Annotated[int, Field(ge=0, le=10**12)] | None = None
    began: Moment = Field(alias="startTime")
    ended: Moment | None = Field(None, alias="endTime")
    model: str | None = None
    team_id: str | None = None
    status: str | None = None
    metadata: Any = None

    def row(self, key: str | None) -> Row:
        ended, calls = (self.ended or self.began).timestamp(), int(self.status != "failure")
        amounts = max(0, round(self.spend * DOLLAR)), calls * (self.total_tokens or 0), calls
        tags = labels(key=key, team=self.team_id, model=self.model)
        return Row(Charge(f"call {self.request_id}", ended, ended, *amounts, tags), self.began.timestamp(), key or "")

    def names(self) -> dict[str, str]:
        """A key that has been deleted has its name nowhere else."""
        fields = (self.api_key, "user_api_key_alias"), (self.team_id, "user_api_key_team_alias")
        return {id: name for id, field in fields if id and (name := text(as_object(self.metadata).get(field)))}


class _Calls(BaseModel):
    data: list[_Call]
    total_pages: int | None = None


class LiteLLM(KeyAccount):
    peer = "LiteLLM"
    lag_note = "the proxy's other workers and replicas may honour a stopped key for another minute"
    _proven_role: str | None = None

    def keys(self) -> Listing:
        return Listing([self._own()] if self._role() == _ORDINARY else self._all())

    def key(self, id: str, project: str = "") -> Key | None:
        answer = self.get("key/info", {"key": id})
        return answer and answer.parsed(_Info).info.plain(id)

    def disable(self, key: Key) -> None:
        self.restore(key, True)

    def restore(self, key: Key, setting: bool | int | str | None) -> None:
        self.call("POST", "key/block" if setting else "key/unblock", body={"key": key.id})

    def delete(self, key: Key) -> None:
        self.call("POST", "key/delete", body={"keys": [key.id]})

    def spend_logs(self, start: float, end: float, order: str, number: int) -> Page:
        own, is_admin = hashed(self.credential.reveal()), self._role() != _ORDINARY
        query = {"start_date": _date(start), "end_date": _date(math.ceil(end)), "page": number}
        query |= {"page_size": _ROWS_A_PAGE, "sort_by": order, "sort_order": "desc"}
        try:
            answer = self.call("GET", "spend/logs/v2", query if is_admin else query | {"api_key": own})
        except HttpFailure as failure:
            raise Failure(str(failure), permanent=_is_refusal(failure)) from None
        page = answer.parsed(_Calls)
        calls = [call for call in page.data if is_admin or call.api_key == own]
        # The master key and the proxy's own health checks go by a word. Neither is a key that could be stopped.
        rows = [call.row(call.api_key if self.is_id(call.api_key or "") else None) for call in calls]
        # The proxy counts no further than 10,000 rows, so a full page may be followed by more than it says.
        has_more = bool(page.data) and (number < (page.total_pages or 0) or len(page.data) == _ROWS_A_PAGE)
        return Page(rows, has_more, {id: name for call in calls for id, name in call.names().items()}, answer.date)

    def require_power(self) -> None:
        if self._role() != _ADMIN:
            raise Failure("api_key is a virtual key that can read but not stop. Use the master key, or an admin's")

    def _role(self) -> str:
        self._proven_role = self._proven_role or self._ask_role()
        return self._proven_role or _ORDINARY

    def _ask_role(self) -> str | None:
        """That a key may list proves little: an ordinary user's lists all the keys of that user."""
        own = hashed(self.credential.reveal())
        try:
            listed = {key.id for key in self._all()}
            if own not in listed and (listed or not self._has_row()):
                return _ADMIN  # The master key.
            role = self._users_role()
        except HttpFailure as failure:
            if not (_is_refusal(failure) and self._has_row()):
                raise
            return _ORDINARY
        # With no user to go by, an admin's key that is alone so far is known once there are others.
        return role or (_ADMIN if listed - {own} else None)

    def _users_role(self) -> str | None:
        """None if the proxy does not say, of a key that may be an admin's."""
        try:
            answer = self.get("user/info")
        except HttpFailure as failure:
            if not _is_refusal(failure):
                raise
            # A key can be confined to the key routes. The proxy refuses this listing to all but admins.
            self.call("GET", "key/list", {"user_id": "spend-watchdog-check", "page": 1, "size": 1})
            return None
        if answer is None:
            return None
        user = answer.parsed(_UserInfo).user_info
        return user.user_role if user and user.user_role in (_ADMIN, _VIEWER) else _ORDINARY

    def _has_row(self) -> bool:
        try:
            self.call("GET", "key/info")
        except HttpFailure as failure:
            if not _is_refusal(failure):
                raise
            return False
        return True

    def _own(self) -> Key:
        return self.call("GET", "key/info").parsed(_Info).info.plain(hashed(self.credential.reveal()))

    def _all(self) -> list[Key]:
        def page(number: str | None) -> tuple[list[_Listed], bool, str]:
            query = {"return_full_object": True, "size": 100, "page": (at := int(number or 1))}
            parsed = self.call("GET", "key/list", query).parsed(_Page)
            return parsed.keys, at < (parsed.total_pages or 0), str(at + 1)

        # A key created meanwhile pushes another on to the next page, where it is listed again.
        return list({key.token: key.plain(key.token) for key in every_page(self.peer, page)}.values())


def _date(time: float) -> str:
    return f"{datetime.fromtimestamp(max(0, time), UTC):%Y-%m-%d %H:%M:%S}"


def _is_refusal(failure: HttpFailure) -> bool:
    return failure.status in (400, 401, 403, 404, 422)


class LiteLLMSettings(TotalsSettings):
    labels = ("key", "team", "model")
    mixed_labels = ("model",)  # A key's total names none. Its dollars are split by model when their rows arrive.
    measures = ("spend", "tokens", "calls")
    vendors = frozenset({"openai", "anthropic", "aws", "openrouter"})
    providers = ("litellm",)
    delay = 10

    base_url: Url = BASE_URL

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion | None:
        if not machine.first_set("LITELLM_MASTER_KEY"):
            return None
        address = machine.first_set("LITELLM_PROXY_API_BASE", "LITELLM_BASE_URL")
        settings = {"base_url": f"${{{address}}}" if address else BASE_URL, "api_key": "${LITELLM_MASTER_KEY}"}
        remark = "The spend of each of the proxy's keys."
        return Suggestion("litellm", settings, remark, "LITELLM_MASTER_KEY is set", group="litellm")

    def build(self, config: Config) -> Source:
        needing_logs = [
            rule.name
            for rule in config.rules.values()
            if any(config.sources[name] is self for name in rule.sources)
            and (rule.measure != "spend" or {rule.each, *rule.where} & {"team", "model"})
        ]
        return SpendLogs(super().build(config), self.account().spend_logs, self.lag, self.every, needing_logs)

    def account(self) -> LiteLLM:
        # Clients are given the proxy's address with /v1 or without. Its key routes are at the root.
        root = self.base_url.rstrip("/").removesuffix("/v1")
        return LiteLLM(root, self.api_key, deadline=min(30, max(10, self.every)))
