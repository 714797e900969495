"""Carries a connection that is not metered to its host, byte for byte, through the user's own proxy if there is one."""

import asyncio
import socket
from base64 import b64encode
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress

from yarl import URL

from spend_watchdog.clients.proxies import proxy_for
from spend_watchdog.core.errors import Failure
from spend_watchdog.gateway.upstream import verifying_context

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_TIME_TO_CONNECT = 60
_CHUNK = 2**16


async def open_tunnel(url: URL) -> Streams:
    """A connection to the URL's host and port. Raises Failure."""
    address, proxy = f"{url.host_subcomponent}:{url.port}", proxy_for(url)
    async with _connecting(url, proxy) as (reader, writer):
        if proxy:
            writer.write(_head(f"CONNECT {address} HTTP/1.1", [f"Host: {address}"], proxy))
            status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].partition(b" ")[2]
            if not status.startswith(b"2"):
                raise ConnectionRefusedError(f"it answered {status.decode(errors='replace')}")
        return reader, writer


async def send_plain(
    method: str, url: URL, headers: list[str], gateway: Callable[[], asyncio.BaseProtocol] | None
) -> Streams:
    """Sends the head of an http:// request, which some clients give to HTTPS_PROXY too. Raises Failure.

    With a `gateway`, it goes there and not to the URL's host.
    """
    proxy = None if gateway else proxy_for(url)
    if not any(line.lower().startswith("upgrade:") for line in headers):
        # The client's next request may be for another host, so it has to come on a new connection.
        headers = [*(line for line in headers if not line.lower().startswith("connection:")), "Connection: close"]
    async with nullcontext(await _pair_with(gateway)) if gateway else _connecting(url, proxy) as (reader, writer):
        writer.write(_head(f"{method} {url if proxy else url.raw_path_qs} HTTP/1.1", headers, proxy))
        return reader, writer


async def _pair_with(server: Callable[[], asyncio.BaseProtocol]) -> Streams:
    ours, theirs = socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(server, theirs)
    return await asyncio.open_connection(sock=ours)


@asynccontextmanager
async def _connecting(url: URL, proxy: URL | None) -> AsyncIterator[Streams]:
    """The connection stays open unless the block fails."""
    tls = verifying_context() if proxy and proxy.scheme == "https" else None
    try:
        async with asyncio.timeout(_TIME_TO_CONNECT):
            reader, writer = await asyncio.open_connection((proxy or url).raw_host, (proxy or url).port, ssl=tls)
            with ExitStack() as on_failure:
                on_failure.callback(writer.close)
                yield reader, writer
                on_failure.pop_all()
    except (OSError, EOFError, UnicodeError, asyncio.LimitOverrunError) as error:
        route = f" through the proxy {proxy.host}" if proxy else ""
        raise Failure(f"cannot reach {url.host}:{url.port}{route}: {str(error) or 'timed out'}") from None


def _head(first_line: str, headers: list[str], proxy: URL | None) -> bytes:
    if proxy and proxy.user is not None:
        headers = [*headers, f"Proxy-Authorization: {basic(proxy.user, proxy.password or '')}"]
    return "\r\n".join([first_line, *headers, "", ""]).encode("latin-1")


def basic(user: str, password: str) -> str:
    return "Basic " + b64encode(f"{user}:{password}".encode()).decode()


async def splice(client: socket.socket, far: Streams, sent: Callable[[int], None]) -> None:
    """Until both sides have finished, or either has failed. `sent` is told the size of each piece from the client."""
    near = await asyncio.open_connection(sock=client)
    try:
        await asyncio.gather(_copy(near[0], far[1], sent), _copy(far[0], near[1], lambda _: None))
    finally:
        near[1].close()
        far[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, copied: Callable[[int], None]) -> None:
    with suppress(OSError):
        while chunk := await reader.read(_CHUNK):
            copied(len(chunk))
            writer.write(chunk)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()  # The other direction may have more to say.
            return
    writer.close()
