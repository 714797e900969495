"""Bodies that are compressed, too large or too many, and clients that stall."""

import gzip
import json
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard

from spend_watchdog.gateway import bodies, relay
from tests.support.gateway import HELLO, says
from tests.support.host import eventually

PACKERS = {"gzip": lambda data: gzip.compress(data, 1), "deflate": zlib.compress, "zstd": zstandard.compress}


def request(size=0, **fields):
    return json.dumps({"model": "gpt-4-turbo", "messages": HELLO, "padding": "x" * size, **fields}).encode()


def post(gateway, body, encoding="identity"):
    return gateway.http.post("/v1/chat/completions", content=body, headers={"Content-Encoding": encoding})


def begin(gateway, length, sent):
    client = socket.create_connection(("127.0.0.1", gateway.port), timeout=30)
    client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length + sent)
    return client


@pytest.mark.parametrize("encoding", PACKERS)
def test_a_compressed_request_is_metered_and_a_bomb_is_refused(start, provider, encoding):
    gateway, pack, large = start(), PACKERS[encoding], request(500_000)
    assert post(gateway, pack(request()), encoding).is_success
    assert post(gateway, pack(large[:99]) + pack(large[99:]), encoding).is_success
    assert (provider.requests[1][3], gateway.spent()) == (large, 1.69)
    refusals = [post(gateway, body, encoding) for body in (pack(bytes(65_000_000)), b"plain", pack(large)[:-9])]
    assert ([reply.status_code for reply in refusals], len(provider.requests)) == ([413, 400, 400], 2)


def test_an_unknown_encoding_and_a_body_of_countless_values_are_refused_with_the_reason(start):
    gateway = start()
    assert "but not br" in post(gateway, request(), "br").text
    assert "5,000,000 values" in post(gateway, b"[" + b"[]," * 3_000_000 + b"[]]").text


def test_a_body_over_the_limit_is_refused_before_it_is_sent(start, provider):
    gateway = start()
    with begin(gateway, 64_000_001, b"") as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 413")
    reply = post(gateway, (b" " * 10**6 for _ in range(65)))
    assert (reply.status_code, provider.requests) == (413, [])
    assert "64 MB" in reply.json()["error"]["message"]


def test_half_an_emoji_hides_nothing(start):
    gateway = start()
    post(gateway, request(stream=True, user="\ud83d"))
    assert [(dict(charge.labels)["model"], charge.usd) for charge in gateway.charges()] == [("gpt-4-turbo", 845_000)]


def test_a_large_body_gives_up_its_room_once_it_is_sent(start, provider, monkeypatch):
    monkeypatch.setattr(bodies, "_ALL_TOGETHER", 1_000_000)
    gateway = start("calls: 10")
    provider.go.clear()
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: post(gateway, request(900_000)).status_code, range(4))
        eventually(lambda: provider.open == 4)
        provider.go.set()
        assert list(replies) == [200] * 4


def test_large_bodies_wait_for_room_but_not_long_for_a_sender_that_stalls(start, provider, monkeypatch):
    monkeypatch.setattr(bodies, "_ALL_TOGETHER", 1_000_000)
    monkeypatch.setattr(bodies, "_LONGEST_PAUSE", 1)
    gateway = start("calls: 10")
    with begin(gateway, 900_000, b" " * 300_000) as stalled:
        assert gateway.chat().is_success
        assert post(gateway, request(900_000)).is_success
        stalled.setblocking(False)  # Its answer must be there already, since the other had to wait for it.
        assert stalled.recv(4096).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(("megabytes", "estimated"), [(6, False), (30, True)])
def test_a_client_that_stops_reading_does_not_hold_up_the_next_call(start, provider, monkeypatch, megabytes, estimated):
    monkeypatch.setattr(relay, "_LONGEST_STALL", 0.3)
    gateway = start("tokens: 100m")
    words = [{"choices": [{"delta": {}}], "padding": "x" * 100_000}] * (10 * megabytes)
    provider.script = says([*words, {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 5}}])
    body = request(stream=True, max_tokens=10**8)
    with begin(gateway, len(body), body):
        eventually(lambda: provider.requests)
        provider.script = None
        assert gateway.chat().is_success
        assert gateway.charges()[0].estimated == estimated
