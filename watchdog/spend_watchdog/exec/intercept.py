"""The source behind the command's HTTPS_PROXY: that proxy, and a gateway for each metered host that is called."""

import asyncio
import secrets
import socket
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
        self._hosts = settings.hosts()
        self._password = secrets.token_hex(16)

    def prepare(self, environment: Mapping[str, str], folder: Path) -> dict[str, str]:
        """Call before it is opened. Puts certificates in `folder`, and gives the variables that the command needs."""
        self._authority = make_authority(list(self._hosts), folder)
        url = f"http://{_USER}:{self._password}@{LOOPBACK}:{self.bind().getsockname()[1]}"
        proxy = through_proxy(url, list(self._hosts), environment)
        return proxy | trusting(self._authority.certificate, environment, folder)

    @asynccontextmanager
    async def serve(self, listener: socket.socket, bridge: "Bridge") -> AsyncIterator[None]:
        # These take a while to import, which by now the command can use to start up.
        from aiohttp import web

        from spend_watchdog.exec.proxy import ConnectProxy
        from spend_watchdog.exec.tunnel import basic
        from spend_watchdog.gateway.server import serving

        gateways: dict[Host, web.Server] = {}
        opening = asyncio.Lock()

        async def gateway_to(host: Host) -> web.Server | None:
            api = next((api for metered, api in self._hosts.items() if metered.covers(host)), None)
            async with opening:
                if api and host not in gateways:
                    settings = self._settings.proxy_settings()
                    settings = settings._replace(base_url=f"https://{host}", api=api, intercepted=True)
                    gateways[host] = await stack.enter_async_context(serving(settings, bridge))
            return gateways.get(host)

        proxy = ConnectProxy(self._authority.server, basic(_USER, self._password), gateway_to, bridge.warn)
        async with AsyncExitStack() as stack:
            stack.callback(asyncio.create_task(proxy.serve(listener)).cancel)
            yield
