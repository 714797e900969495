"""Anthropic's admin API, over plain HTTP: its SDK would cost 60 MiB, and lacks the usage report."""

from collections.abc import Mapping

from pydantic import BaseModel

from spend_watchdog.providers.keys import Account, Key, Listing, segment
from spend_watchdog.providers.paging import every_page

BASE_URL = "https://api.anthropic.com"
_KEYS = "v1/organizations/api_keys"


class _Key(BaseModel):
    id: str
    name: str | None = None
    status: str
    partial_key_hint: str | None = None

    def plain(self) -> Key:
        return Key(
            self.id,
            self.name or "",
            hint=self.partial_key_hint or "",
            setting=self.status,
            disabled=self.status == "inactive",
            dead=self.status in ("archived", "expired"),
        )


class _Page(BaseModel):
    data: list[_Key]
    has_more: bool
    last_id: str | None = None


class Anthropic(Account):
    peer = "Anthropic"
    id_form = r"apikey_\S+"
    advice = "admin_key must be an organization's admin key, sk-ant-admin..."
    headers: Mapping[str, str] = {"anthropic-version": "2026-10-21"}

    def keys(self) -> Listing:
        def page(after: str | None) -> tuple[list[_Key], bool, str | None]:
            parsed = self.call("GET", _KEYS, {"limit": 1000, **({"after_id": after} if after else {})}).parsed(_Page)
            return parsed.data, parsed.has_more, parsed.last_id

        return Listing([key.plain() for key in every_page(self.peer, page)])

    def key(self, id: str, project: str = "") -> Key | None:
        answer = self.get(f"{_KEYS}/{segment(id)}")
        return answer and answer.parsed(_Key).plain()

    def disable(self, key: Key) -> None:
        self.restore(key, "inactive")

    def restore(self, key: Key, setting: bool | int | str | None) -> None:
        self.call("POST", f"{_KEYS}/{segment(key.id)}", body={"status": setting})

    def delete(self, key: Key) -> None:
        self.restore(key, "archived")  # What the Console calls Delete.
