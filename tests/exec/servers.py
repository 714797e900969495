"""A TLS server with an authority of its own, and a company's proxy that leads every host name to it."""

import json
import select
import socket
import ssl
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

from spend_watchdog.exec.authority import make_authority
from spend_watchdog.exec.hosts import Host

NAMES = ("localhost", "llm.test", "files.test")
COMPLETION = {"model": "gpt-4-turbo", "choices": [], "usage": {"prompt_tokens": 80_000, "completion_tokens": 1_500}}


class _Server(ThreadingHTTPServer):
    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]
        self.seen = []

    def start(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Some tests mean a client to hang up."""


class _Site(SimpleHTTPRequestHandler):
    """Serves files, and answers any POST as a model call that costs $0.845."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append(self.path)
        body = json.dumps(COMPLETION).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def site(folder, *, tls=True):
    (folder / "www").mkdir(parents=True)
    server = _Server(partial(_Site, directory=folder / "www"))
    server.files = folder / "www"
    if tls:
        authority = make_authority([Host(name) for name in NAMES], folder)
        server.authority = folder / "authority.pem"
        server.authority.write_bytes(authority.certificate)
        server.certificate = ssl.PEM_cert_to_DER_cert((folder / "proxy.pem").read_text())
        server.socket = authority.server.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    return server.start()


class _CompanyProxy(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        with socket.create_connection(("127.0.0.1", self.server.target)) as far, suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {self.connection: far, far: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


def company_proxy(target):
    server = _Server(_CompanyProxy)
    server.target = target.port
    return server.start()
