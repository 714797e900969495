"""Lists, disables and deletes an OpenAI organization's keys.

The admin API is called over plain HTTP: the SDK would cost 40 MiB. It has no switch for a key, so `disable` is a
spend limit of one cent a month.
"""

import time
from collections.abc import Collection, Iterator
from typing import Generic, TypeVar

from pydantic import BaseModel

from spend_watchdog.clients.http import HttpFailure
from spend_watchdog.clients.keys import Key, KeyAccount, Listing, gathered, segment
from spend_watchdog.clients.paging import every_page
from spend_watchdog.core.ports import Finding
from spend_watchdog.core.units import DAY, MINUTE
from spend_watchdog.sources.openai.usage import UsagePage

_ONE_CENT = 1
_IN_USE = 10 * MINUTE


class _Named(BaseModel):
    id: str
    name: str | None = None


class _Enforcement(BaseModel):
    status: str


class _Limit(BaseModel):
    threshold_amount: int
    enforcement: _Enforcement | None = None


class _Key(_Named):
    redacted_value: str | None = None
    status: str | None = None
    last_used_at: float | None = None
    spend_limit: _Limit | None = None


Item = TypeVar("Item", bound=_Named)


class _Page(BaseModel, Generic[Item]):
    data: list[Item]
    has_more: bool | None = None


class OpenAI(KeyAccount):
    peer = "OpenAI"
    id_form = r"key_\S+"
    lists_all_that_spend = False  # Only a project's keys can be listed, and a person's own are in none.
    advice = "admin_key must be an admin key, sk-admin-..."

    def keys(self) -> Listing:
        def of(project: str) -> list[Key]:
            # Left out, this filter hides the keys of people who have left the project.
            listed = self._list(_Page[_Key], _path(project), owner_project_access="any")
            return [_key(key, project, now) for key, now in listed]

        projects, problems = self._projects()
        listing = gathered(of, {f"project {project}": project for project in projects})
        return Listing(listing.keys, problems + listing.problems)

    def among(self, ids: Collection[str]) -> Listing:
        return self.keys()  # Only a listing tells which project a key is in.

    def key(self, id: str, project: str = "") -> Key | None:
        answer = self.get(_path(project, id), {"include_disabled": True})
        return answer and _key(answer.parsed(_Key), project, answer.date)

    def current(self, id: str, project: str = "") -> Key | None:
        return self.key(id, project)  # A listing goes on showing a deleted key for a while.

    def disable(self, key: Key) -> None:
        self.restore(key, _ONE_CENT)

    def restore(self, key: Key, setting: bool | int | str | None) -> None:
        limit = None if setting is None else {"threshold_amount": setting, "currency": "USD", "interval": "month"}
        self.call("POST", _path(key.project, key.id), body={"spend_limit": limit})

    def delete(self, key: Key) -> None:
        try:
            self.call("DELETE", _path(key.project, key.id))
        except HttpFailure as failure:
            if failure.status != 400:
                raise
            raise HttpFailure(f"{failure} (if it is a service account's key, use action: disable)", 400) from None

    def prove_power(self) -> Finding:
        """An admin key may be read-only, and nothing shows that but a write: an empty one, to no real key."""
        projects, _ = self._projects()
        try:
            self.call("POST", _path(min(projects, default="none"), "key_spend_watchdog_check"), body={})
        except HttpFailure as failure:
            if failure.permanent:
                return Finding("fault", f"admin_key can read but not stop. Give it write access to keys: {failure}")
            if failure.status != 404:
                return Finding("warning", f"whether admin_key may change keys is unproven: {failure}")
        return super().prove_power()

    def _projects(self) -> tuple[list[str], list[str]]:
        """Their ids, and any problem. If they cannot be listed, those that have been spending can still be stopped."""
        try:
            return [project.id for project, _ in self._list(_Page[_Named], "organization/projects")], []
        except HttpFailure as failure:
            if failure.status not in (403, 404):
                raise
            query = {
                "start_time": int(time.time() - 30 * DAY),
                "bucket_width": "1d",
                "limit": 31,
                "group_by[]": "project_id",
            }
            days = self.call("GET", "organization/usage/completions", query).parsed(UsagePage).data
            if not (projects := {row.project_id for day in days for row in day.results if row.project_id}):
                raise
            return sorted(projects), [f"projects with no recent usage are unread: {failure}"]

    def _list(self, model: type[_Page[Item]], path: str, **query: str) -> Iterator[tuple[Item, float | None]]:
        """Each item, with the provider's clock."""

        def page(after: str | None) -> tuple[list[tuple[Item, float | None]], bool, str | None]:
            answer = self.call("GET", path, {"limit": 100, **query, **({"after": after} if after else {})})
            items = (parsed := answer.parsed(model)).data
            return [(item, answer.date) for item in items], bool(parsed.has_more), items[-1].id if items else None

        return every_page(self.peer, page)


def _path(project: str, key: str | None = None) -> str:
    return f"organization/projects/{segment(project)}/api_keys" + (f"/{segment(key)}" if key else "")


def _key(key: _Key, project: str, now: float | None) -> Key:
    limit = key.spend_limit
    capped = limit is not None and limit.threshold_amount <= _ONE_CENT
    lax = capped and limit is not None and limit.enforcement is not None and limit.enforcement.status != "enforcing"
    # The limit of an idle key is not enforced until it has spent its cent. That of a busy one must be.
    busy = (key.last_used_at or 0) > (now or time.time()) - _IN_USE
    return Key(
        key.id,
        key.name or "",
        hint=key.redacted_value or "",
        project=project,
        setting=limit.threshold_amount if limit else None,
        disabled=capped and not (lax and busy),
        dead=key.status == "inactive",
        caveat="its limit is one cent, but OpenAI does not enforce it yet" if lax else "",
    )
