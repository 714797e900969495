"""The proxy of `exec` in this process, and what it does with each kind of request. No host is metered here."""

import socket
import ssl
import threading
import time
from asyncio import create_task
from collections import Counter
from contextlib import asynccontextmanager, closing

import pytest

from spend_watchdog.exec import proxy
from spend_watchdog.exec.callers import Caller
from spend_watchdog.gateway.server import Server
from tests.exec import servers

PASSWORD = "Basic right"


@pytest.fixture
def ask(monkeypatch):
    """Sends a request's first line, as a caller that cannot be traced, and gives the connection to read from."""

    async def no_gateway(scheme, host):
        return None

    @asynccontextmanager
    async def serving():
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        task = create_task(proxy.ConnectProxy(tls, PASSWORD, no_gateway, print, Counter()).serve(listener))
        yield
        task.cancel()

    def send(line):
        client = socket.socket()
        client.settimeout(30)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(listener.getsockname())
        client.sendall(f"{line} HTTP/1.1\r\nProxy-Authorization: {PASSWORD}\r\n\r\n".encode())
        return client

    monkeypatch.setattr(proxy, "caller_of", lambda _: Caller.UNKNOWN)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # The connections that it accepts inherit this.
        with closing(Server(serving())):
            yield send


def answer(client):
    with client, client.makefile("rb") as file:
        return file.read().decode()


def test_a_bad_request_gets_its_answer_and_the_proxy_goes_on(ask):
    lines = ["nonsense", "CONNECT a\0b:443", "CONNECT localhost:1", "GET http://localhost:1/"]
    assert [answer(ask(line)).split()[1] for line in lines] == ["400", "502", "502", "502"]


def test_a_slow_reader_that_has_finished_sending_gets_the_last_byte(ask):
    def serve():
        with server.accept()[0] as connection:
            connection.sendall(b"x" * 50_000)

    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = threading.Thread(target=serve)
        sender.start()
        client = ask(f"CONNECT 127.0.0.1:{server.getsockname()[1]}")
        client.shutdown(socket.SHUT_WR)
        sender.join()
    time.sleep(0.1)
    assert answer(client).count("x") == 50_000


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_request_that_comes_with_no_connect_is_sent_on(ask, tmp_path, monkeypatch, scheme):
    with closing(servers.site(tmp_path, tls=scheme == "https")) as site:
        (site.files / "a.txt").write_text("hello")
        line = f"GET {scheme}://localhost:{site.port}/a.txt"
        if scheme == "https":
            assert "certificate verify failed" in answer(ask(line))
            monkeypatch.setenv("SSL_CERT_FILE", str(site.authority))
        assert answer(ask(line)).endswith("\r\n\r\nhello")
