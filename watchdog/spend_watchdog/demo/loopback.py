"""A small HTTP server on loopback, for standing in for a service."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from threading import Thread
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, list[str]]
    headers: Message
    body: bytes


class Response(NamedTuple):
    """`body` is bytes, an iterator of bytes to stream, or a dict to send as JSON."""

    body: bytes | Iterable[bytes] | dict[str, Any]
    status: int = 200
    headers: Mapping[str, str] = {}


class Loopback(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, answer: Callable[[Request], Response]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own would look this host up in DNS.

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Loopback

    def _serve(self) -> None:
        url = urlsplit(self.path)
        with suppress(ConnectionError):  # Its clients get killed.
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body, status, headers = self.server.answer(
                Request(self.command, url.path, parse_qs(url.query), self.headers, sent)
            )
            if isinstance(body, dict):
                body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **headers}
            if isinstance(body, bytes):
                body, headers = [body], {"Content-Length": str(len(body)), **headers}
            self.send_response_only(status)
            for name, value in {"Date": self.date_time_string(), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in body:
                self.wfile.write(chunk)

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = _serve
