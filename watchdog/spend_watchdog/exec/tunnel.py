"""Carries a connection that is not metered to its host, byte for byte, through the user's own proxy if there is one."""

import asyncio
import socket
from base64 import b64encode
from collections.abc import Callable
from contextlib import ExitStack, suppress

from yarl import URL

from spend_watchdog.clients.proxies import proxy_for
from spend_watchdog.core.errors import Failure
from spend_watchdog.gateway.upstream import verifying_context

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_TIME_TO_CONNECT = 60
_CHUNK = 2**16


async def connect(url: URL, *, encrypt: bool = False) -> Streams:
    """To the URL's host and port. For an http:// URL it ends at the user's proxy, if there is one. Raises Failure."""
    proxy = proxy_for(url)
    tls = verifying_context() if proxy and proxy.scheme == "https" else None
    try:
        async with asyncio.timeout(_TIME_TO_CONNECT):
            reader, writer = await asyncio.open_connection((proxy or url).raw_host, (proxy or url).port, ssl=tls)
            with ExitStack() as on_failure:
                on_failure.callback(writer.close)
                if proxy and url.scheme == "https":
                    await _ask_for_tunnel(reader, writer, f"{url.host_subcomponent}:{url.port}", proxy)
                if encrypt:
                    await writer.start_tls(verifying_context(), server_hostname=url.raw_host)
                on_failure.pop_all()
    except (OSError, EOFError, UnicodeError, asyncio.LimitOverrunError) as error:
        route = f" through the proxy {proxy.host}" if proxy else ""
        raise Failure(f"cannot reach {url.host}:{url.port}{route}: {str(error) or 'timed out'}") from None
    return reader, writer


async def _ask_for_tunnel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, address: str, proxy: URL) -> None:
    writer.write(_head(f"CONNECT {address} HTTP/1.1", [f"Host: {address}"], proxy))
    status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].partition(b" ")[2]
    if not status.startswith(b"2"):
        raise ConnectionRefusedError(f"it answered {status.decode(errors='replace')}")


async def send_plain(
    method: str, url: URL, headers: list[str], gateway: Callable[[], asyncio.BaseProtocol] | None
) -> Streams:
    """Sends on the head of a request that came with no CONNECT. axios sends even an https:// one so. Raises Failure.

    With a `gateway`, it goes there and not to the URL's host.
    """
    if not any(line.lower().startswith("upgrade:") for line in headers):
        # The client's next request may be for another host, so it has to come on a new connection.
        headers = [*(line for line in headers if not line.lower().startswith("connection:")), "Connection: close"]
    secure = url.scheme == "https"
    reader, writer = await (_pair_with(gateway) if gateway else connect(url, encrypt=secure))
    proxy = None if gateway or secure else proxy_for(url)
    writer.write(_head(f"{method} {url if proxy else url.raw_path_qs} HTTP/1.1", headers, proxy))
    return reader, writer


async def _pair_with(server: Callable[[], asyncio.BaseProtocol]) -> Streams:
    ours, theirs = socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(server, theirs)
    return await asyncio.open_connection(sock=ours)


def _head(first_line: str, headers: list[str], proxy: URL | None) -> bytes:
    if proxy and proxy.user is not None:
        headers = [*headers, f"Proxy-Authorization: {basic(proxy.user, proxy.password or '')}"]
    return "\r\n".join([first_line, *headers, "", ""]).encode("latin-1")


def basic(user: str, password: str) -> str:
    return "Basic " + b64encode(f"{user}:{password}".encode()).decode()


async def splice(client: socket.socket, far: Streams, sent: Callable[[int], None]) -> None:
    """Until both sides have finished, or either has failed. `sent` is told the size of each piece from the client."""
    # The last bytes may leave after this returns and the caller closes its socket, so they need one of their own.
    near = await asyncio.open_connection(sock=client.dup())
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
