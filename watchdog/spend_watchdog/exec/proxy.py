"""The command's HTTPS_PROXY. It decrypts connections to the metered hosts for a gateway, and tunnels all others."""

import asyncio
import secrets
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import web
from yarl import URL

from spend_watchdog.core.errors import Failure
from spend_watchdog.exec import tunnel
from spend_watchdog.exec.callers import Caller, caller_of
from spend_watchdog.exec.hosts import Host

_LONGEST_HEAD = 2**16
_TIME_TO_ASK = 60
_ACCEPTED = b"HTTP/1.1 200 Connection established\r\n\r\n"


class _Request(NamedTuple):
    method: str
    url: URL
    credentials: str
    headers: list[str]  # Without those that are meant for the proxy.


class _Refused(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status

    def response(self) -> bytes:
        body = f"spend-watchdog: {self}\n".encode()
        head = f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\nContent-Length: {len(body)}\r\n"
        return f'{head}Proxy-Authenticate: Basic realm="exec"\r\nConnection: close\r\n\r\n'.encode() + body


@dataclass
class ConnectProxy:
    tls: ssl.SSLContext
    credentials: str  # Asked of a caller that cannot be traced to a process.
    gateway_to: Callable[[str, Host], Awaitable[web.Server | None]]  # By scheme and host. None: it is not metered.
    warn: Callable[[str, str], None]  # Takes a key and a text, and says each key once.
    sent_unmetered: Counter[Host]  # Bytes.
    _trusted_for: set[Host] = field(default_factory=set)  # Some client has accepted the certificate for these.

    async def serve(self, listener: socket.socket) -> None:
        """Until it is cancelled, which also ends its tunnels."""
        listener.setblocking(False)
        async with asyncio.TaskGroup() as connections:
            while True:
                try:
                    client, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # Out of descriptors, or the client has gone already.
                    await asyncio.sleep(0.1)
                else:
                    connections.create_task(self._handle(client))

    async def _handle(self, client: socket.socket) -> None:
        """Raises nothing, since that would end `serve` and every other connection."""
        with client:
            try:
                async with asyncio.timeout(_TIME_TO_ASK):
                    request = _parse(await _read_head(client))
                await self._check_caller(client, request.credentials)
                await self._connect(client, request)
            except _Refused as refusal:
                _answer(client, refusal.response())
            except (OSError, EOFError):
                pass  # The client has gone.
            except Exception as error:
                # Any other error's text may quote a URL, with its password.
                reason = str(error) if isinstance(error, Failure) else f"cannot pass this on ({type(error).__name__})"
                _answer(client, _Refused(HTTPStatus.BAD_GATEWAY, reason).response())

    async def _check_caller(self, client: socket.socket, credentials: str) -> None:
        caller = await asyncio.to_thread(caller_of, client)
        if caller is Caller.OUTSIDE:
            reason = "only the command's own processes may use its proxy"
            self.warn("outsider", f"refused a connection from another process: {reason}")
            raise _Refused(HTTPStatus.FORBIDDEN, reason)
        if caller is Caller.UNKNOWN and not secrets.compare_digest(credentials.encode(), self.credentials.encode()):
            raise _Refused(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, "send the password that HTTPS_PROXY holds")

    async def _connect(self, client: socket.socket, request: _Request) -> None:
        host = Host((request.url.raw_host or "").lower().removesuffix("."), request.url.port or 0)
        gateway = await self.gateway_to(request.url.scheme, host)
        if request.method != "CONNECT":
            far = await tunnel.send_plain(request.method, request.url, request.headers, gateway)
        elif gateway:
            await self._decrypt(client, host, gateway)
            return
        else:
            far = await tunnel.connect(request.url)
            _answer(client, _ACCEPTED)
        await tunnel.splice(client, far, lambda size: None if gateway else self.sent_unmetered.update({host: size}))

    async def _decrypt(self, client: socket.socket, host: Host, gateway: web.Server) -> None:
        _answer(client, _ACCEPTED)
        try:
            # The gateway keeps the connection after this returns, so it gets a descriptor of its own.
            await asyncio.get_running_loop().connect_accepted_socket(gateway, client.dup(), ssl=self.tls)
        except OSError as error:
            # Node.js hangs up without saying why. So does a client that is only stopped, but it has come before.
            if isinstance(error, ssl.SSLError) or host not in self._trusted_for:
                self.warn(f"certificate {host}", _distrust(host, error))
        else:
            self._trusted_for.add(host)


def _answer(client: socket.socket, response: bytes) -> None:
    """It is the first on its connection, and short, so the socket takes it whole."""
    with suppress(OSError):  # If the client has gone, the next read says so.
        client.send(response)


def _distrust(host: Host, error: OSError) -> str:
    detail = (
        error.reason.lower().replace("_", " ") if isinstance(error, ssl.SSLError) and error.reason else "it hung up"
    )
    return (
        f"a client refused the certificate with which exec meters {host} ({detail}). It probably has its own list of "
        "authorities: have it read $SSL_CERT_FILE, or give exec --no-intercept, which meters only the base URLs"
    )


async def _read_head(client: socket.socket) -> str:
    """A byte at a time, since what follows the head must stay in the socket for its next reader."""
    head = bytearray()
    while not head.endswith((b"\r\n\r\n", b"\n\n")):
        if len(head) > _LONGEST_HEAD:
            raise _Refused(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "the request's head is over 64 kB")
        if not (byte := await asyncio.get_running_loop().sock_recv(client, 1)):
            raise EOFError
        head += byte
    return head.decode("latin-1")


def _parse(head: str) -> _Request:
    first_line, *lines = (line.removesuffix("\r") for line in head.rstrip("\r\n").split("\n"))
    with suppress(ValueError):
        method, target, _ = first_line.split(" ")
        url = URL(f"https://{target}" if method == "CONNECT" else target, encoded=True)
        if url.host and url.port and url.scheme in ("http", "https"):
            sent = (line.partition(":")[2].strip() for line in lines if line.lower().startswith("proxy-authorization:"))
            return _Request(method, url, next(sent, ""), [line for line in lines if line[:6].lower() != "proxy-"])
    raise _Refused(HTTPStatus.BAD_REQUEST, "this proxy takes CONNECT, and requests for a whole http:// or https:// URL")
