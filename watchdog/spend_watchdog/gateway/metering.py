"""What happens to a call whether it comes by HTTP or on a WebSocket: its brakes, its description, its settlement."""

from hashlib import sha256

from aiohttp import web
from yarl import URL

from spend_watchdog.core.text import safe
from spend_watchdog.gateway import errors, requests
from spend_watchdog.gateway.bridge import Bridge
from spend_watchdog.gateway.calls import Call, ProxySettings, Settlement
from spend_watchdog.gateway.dialects import DIALECTS
from spend_watchdog.gateway.dialects.base import Dialect, Json, Request
from spend_watchdog.gateway.errors import Rejection
from spend_watchdog.gateway.fingerprint import Turns
from spend_watchdog.gateway.replies import Tap, provider_at
from spend_watchdog.gateway.tool_output import shortened

# Where a provider looks for the key, in order. It ignores the rest, so an agent may put anything in them.
_KEY_HEADERS = {
    "anthropic": ("x-api-key", "Authorization", "api-key"),
    "azure": ("api-key", "x-api-key", "Authorization"),
}


class Metering:
    def __init__(self, settings: ProxySettings, bridge: Bridge) -> None:
        self.bridge = bridge
        self.provider = provider_at(settings.base_url)
        self.host = URL(settings.base_url).host
        self._settings = settings
        self._dialect = DIALECTS[settings.api]
        self._key_headers = _KEY_HEADERS.get(self.provider or settings.api, self._dialect.key_headers)
        self._turns = Turns()

    def cut_tool_output(self, dialect: Dialect, fields: Json) -> bool:
        """Whether it changed `fields`."""
        if not (most := self._settings.max_tool_output):
            return False
        changed = False
        for holder, name in dialect.tool_results(fields):
            if (short := shortened(holder.get(name), most)) is None:
                continue
            cut = "would have cut" if self.bridge.dry_run else "cut"
            self.bridge.warn("max_tool_output", f"{cut} the middle out of a tool result of over {most:,} tokens")
            if not self.bridge.dry_run:
                holder[name], changed = short, True
        return changed

    def describe(
        self, request: web.BaseRequest, asked: Request, body: bytes | bytearray, earlier: int | None = None
    ) -> Call:
        """`earlier` is the tokens of the conversation that it continues, if they are known."""
        size, most = requests.size(body) + (earlier or 0), self._settings.max_input_tokens
        if most and size > most:
            reason = f"prompt is too long: about {size:,} tokens, and max_input_tokens is {most:,}"
            self.bridge.warn("max_input_tokens", f"{self._refused} a call whose context is over {most:,} tokens")
            if not self.bridge.dry_run:
                raise Rejection(errors.TOO_LONG, reason)
        self.bridge.subscription |= self._is_login(request)
        return Call(
            source=self.bridge.source,
            model=safe(asked.model, 200) if isinstance(asked.model, str) else "",
            size=size,
            max_output=asked.max_output,
            key=self.key(request),
            turn=self._turns.fingerprint(asked),
            provider=self.provider,
            variant=asked.variant,
            cache_writes=requests.cache_writes(body),
            choices=asked.choices,
            background=asked.background,
            stored_input=(bool(asked.continues) and earlier is None) or requests.refers_to_files(body),
        )

    def finish(self, tap: Tap, *, answered: bool) -> Settlement | None:
        settlement = tap.finish(answered=answered)
        self._turns.remember(tap.reply, tap.call.turn)
        for notice in tap.notices:
            self.bridge.warn(notice.key, notice.text)
        return settlement

    async def let_unmetered(self, request: web.BaseRequest, what: str) -> Call:
        """If it is allowed at all, it counts as a call that costs nothing, and a stop holds it too."""
        what = safe(what, 100)
        if self._settings.allow_unmetered:
            self.bridge.warn("unmetered", f"{what} cannot be metered, so what it costs is not counted")
        else:
            self.bridge.warn("unmetered", f"{self._refused} {what}, which may cost money and cannot be metered")
            if not self.bridge.dry_run:
                how = "set allow_unmetered: true, or give exec --allow-unmetered"
                raise Rejection(errors.FORBIDDEN, f"{what} may cost money and cannot be metered. To allow it, {how}")
        call = Call(self.bridge.source, max_output=0, key=self.key(request))
        self.bridge.settle(await self.bridge.admit(call), Settlement())
        return call

    def key(self, request: web.BaseRequest) -> str:
        for name in self._key_headers:
            given = request.query.get(name[1:], "") if name.startswith("?") else request.headers.get(name, "")
            if key := given.rpartition(" ")[2]:
                return sha256(key.encode(errors="replace")).hexdigest()[:16]
        return ""

    def _is_login(self, request: web.BaseRequest) -> bool:
        chatgpt = self.host == "chatgpt.com" or "chatgpt-account-id" in request.headers
        return chatgpt or request.headers.get("Authorization", "").startswith("Bearer sk-ant-oat")

    @property
    def _refused(self) -> str:
        return "would have refused" if self.bridge.dry_run else "refused"
