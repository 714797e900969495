"""The source behind the command's HTTPS_PROXY: that proxy, and a gateway for each metered host that is called."""

import asyncio
import secrets
import socket
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import Source
from spend_watchdog.exec.authority import make_authority
from spend_watchdog.exec.environment import through_proxy
from spend_watchdog.exec.hosts import Host
from spend_watchdog.exec.trust import trusting
from spend_watchdog.gateway.dialects import DIALECTS
from spend_watchdog.sources.base.port import LOOPBACK
from spend_watchdog.sources.gateway import Gateway, GatewaySettings

if TYPE_CHECKING:
    from spend_watchdog.gateway.bridge import Bridge

_USER = "exec"


class InterceptSettings(GatewaySettings):
    more_hosts: tuple[Host, ...] = ()
    plain_hosts: tuple[Host, ...] = ()  # Metered when a client gives the proxy an http:// request for them.

    def build(self, config: Config) -> Source:
        return Interceptor(self)

    def hosts(self) -> dict[Host, str]:
        """Each metered host, and the API that it mainly speaks. A call to any of them is metered by its path."""
        known = {name: api for api, dialect in DIALECTS.items() for name in dialect.hosts}
        hosts = {Host(f"*{name}" if name.startswith(".") else name): api for name, api in known.items()}
        return hosts | {host: "openai" for host in self.more_hosts if host not in hosts}


class Interceptor(Gateway):
    def __init__(self, settings: InterceptSettings) -> None:
        super().__init__(settings)
        self.sent_unmetered: Counter[Host] = Counter()  # Bytes. The proxy's thread adds to it.
        self._hosts, self._plain_hosts = settings.hosts(), settings.plain_hosts
        self._password = secrets.token_hex(16)

    def prepare(self, environment: Mapping[str, str], folder: Path) -> dict[str, str]:
        """Call before it is opened. Puts certificates in `folder`, and gives the variables that the command needs."""
        self._authority = make_authority(list(self._hosts), folder)
        url = f"http://{_USER}:{self._password}@{LOOPBACK}:{self.bind().getsockname()[1]}"
        proxy = through_proxy(url, [*self._hosts, *self._plain_hosts], environment)
        return proxy | trusting(self._authority.certificate, environment, folder)

    @asynccontextmanager
    async def serve(self, listener: socket.socket, bridge: "Bridge") -> AsyncIterator[None]:
        # These take a while to import, which by now the command can use to start up.
        from aiohttp import web
        from yarl import URL

        from spend_watchdog.exec.proxy import ConnectProxy
        from spend_watchdog.exec.tunnel import basic
        from spend_watchdog.gateway.server import serving

        gateways: dict[URL, web.Server] = {}
        opening = asyncio.Lock()

        async def gateway_to(scheme: str, host: Host) -> web.Server | None:
            apis = self._hosts if scheme == "https" else dict.fromkeys(self._plain_hosts, "anthropic")
            if not (api := next((api for metered, api in apis.items() if metered.covers(host)), None)):
                return None
            origin = URL.build(scheme=scheme, host=host.name, port=host.port)
            async with opening:
                if origin not in gateways:
                    settings = self._settings.proxy_settings()._replace(base_url=str(origin), api=api, intercepted=True)
                    gateways[origin] = await stack.enter_async_context(serving(settings, bridge))
            return gateways[origin]

        credentials = basic(_USER, self._password)
        proxy = ConnectProxy(self._authority.server, credentials, gateway_to, bridge.warn, self.sent_unmetered)
        async with AsyncExitStack() as stack:
            stack.callback(asyncio.create_task(proxy.serve(listener)).cancel)
            yield
