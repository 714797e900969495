"""The Responses API over WebSocket."""

import gc
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from aiohttp import WSMessage, web
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from spend_watchdog.gateway import bodies
from tests.support.gateway import KEY
from tests.support.host import eventually


def opened(gateway, path="/v1/responses", **headers):
    url = f"ws://127.0.0.1:{gateway.port}{path}"
    return connect(url, additional_headers={"Authorization": f"Bearer {KEY}", **headers}, proxy=None)


def create(connection, **fields):
    connection.send(json.dumps({"type": "response.create", "model": "gpt-4-turbo", "input": "Hello", **fields}))


def receive(connection):
    return json.loads(connection.recv(30))


def outcome(connection):
    while (event := receive(connection))["type"] not in ("response.completed", "error"):
        pass
    return event


def ask(connection, **fields):
    create(connection, **fields)
    return outcome(connection)


def assert_closed(connection):
    with pytest.raises(ConnectionClosed) as closed:
        connection.recv(30)
    assert closed.value.rcvd.code == 1008


def test_each_call_is_charged_until_one_does_not_fit(start, provider):
    gateway = start("spend: $3")
    with opened(gateway) as connection:
        assert connection.response.headers["x-codex-turn-state"] == "kept"
        *answers, refusal = [ask(connection, stream_id="a") for _ in range(4)]
        assert_closed(connection)
    assert {event["type"] for event in answers} == {"response.completed"}
    assert (refusal["status"], refusal["stream_id"], refusal["error"]["code"]) == (402, "a", "budget_exhausted")
    assert [(charge.usd, charge.estimated) for charge in gateway.charges()] == [(845_000, False)] * 3
    assert provider.calls == 3


def test_the_official_sdk_is_metered(start):
    gateway = start()
    with gateway.openai.responses.connect() as connection:
        connection.response.create(model="gpt-4-turbo", input="Hello")
        next(event for event in connection if event.type == "response.completed")
    assert gateway.spent() == 0.845


def test_codex_is_refused_with_a_status_that_it_does_not_retry(start):
    gateway = start("calls: 1")
    gateway.chat()
    with opened(gateway, originator="codex_exec") as connection:
        assert ask(connection)["status"] == 400
    assert gateway.http.post("/v1/responses", json={}, headers={"originator": "codex_exec"}).status_code == 400


def test_a_warm_up_that_reports_nothing_is_no_call(start):
    gateway = start("calls: 1")
    with opened(gateway) as connection:
        ask(connection, generate=False)
        assert ask(connection)["type"] == "response.completed"
    assert len(gateway.charges()) == 1
    assert "no usage" not in str(gateway.status()["warnings"])


def test_a_frame_is_as_long_as_the_conversation_that_it_continues(start, provider):
    gateway = start(settings="max_input_tokens: 50k")
    with opened(gateway) as connection:
        parent = ask(connection)["response"]["id"]
        assert ask(connection, previous_response_id=parent)["error"]["code"] == "context_length_exceeded"
        assert ask(connection)["type"] == "response.completed"
    assert provider.calls == 2


def test_streams_on_one_socket_run_side_by_side_and_each_is_charged_its_own(start, provider):
    gateway, provider.tokens = start(), lambda body: (1000 * len(body["stream_id"]), 0)
    provider.go.clear()
    with opened(gateway) as connection:
        create(connection, stream_id="a")
        create(connection, stream_id="bb", model="gpt-4o")
        eventually(lambda: provider.calls == 2)
        provider.go.set()
        outcome(connection), outcome(connection)
    charged = {dict(charge.labels)["model"]: charge.tokens for charge in gateway.charges()}
    assert charged == {"gpt-4-turbo": 1000, "gpt-4o": 2000}


def test_steering_is_charged_and_held_to_the_limit(start, provider):
    gateway = start("spend: $2")
    with opened(gateway) as connection:
        ask(connection)
        assert [ask(connection, type="response.steer")["type"] for _ in range(2)] == ["response.completed", "error"]
    assert gateway.spent() == provider.billed == 1.69


def test_a_response_that_nothing_admitted_is_charged_and_ends_the_socket_if_it_does_not_fit(start, provider):
    async def endless(request):
        connection = web.WebSocketResponse()
        await connection.prepare(request)
        usage = {"input_tokens": 80_000, "output_tokens": 1_500}
        async for _ in connection:
            await connection.send_json({"type": "response.created", "response": {"model": "gpt-4-turbo"}})
            await connection.send_json(
                {"type": "response.completed", "response": {"model": "gpt-4-turbo", "usage": usage}}
            )
        return connection

    gateway, provider.script = start("calls: 1"), endless
    with opened(gateway) as connection:
        ask(connection, type="invented.tomorrow")
        assert gateway.spent() == 0.845
        assert outcome(connection)["type"] == "error"
        assert_closed(connection)


def test_a_loop_is_seen_although_frames_carry_only_what_is_new(start, provider):
    gateway, provider.tool = start("repeats: 3"), lambda body: {}
    with opened(gateway) as connection:
        event = ask(connection)
        while event["type"] != "error" and provider.calls < 8:
            reply = event["response"]
            result = {"type": "function_call_output", "call_id": reply["output"][0]["call_id"], "output": "ok"}
            event = ask(connection, previous_response_id=reply["id"], input=[result])
    assert provider.calls == 4


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/realtime"])
def test_a_trip_closes_idle_sockets(start, path):
    gateway = start("spend: $1", settings="allow_unmetered: true")
    with opened(gateway, path) as connection:
        assert [gateway.chat().status_code for _ in range(2)] == [200, 402]
        assert "cap" in receive(connection)["error"]["message"]
        assert_closed(connection)


def test_a_stop_cuts_off_the_call_in_flight_and_charges_an_estimate(start, provider):
    gateway = start("spend: $1, stop: mark", top="targets: {mark: {type: command, run: 'true'}}")
    provider.go.clear()
    with opened(gateway) as connection:
        create(connection)
        assert receive(connection)["type"] == "response.created"
        assert gateway.chat(messages="word" * 200_000).status_code == 402
        assert receive(connection)["type"] == "error"
        assert_closed(connection)
    assert [charge.estimated for charge in gateway.charges()] == [True]


def test_calls_on_a_socket_that_cannot_be_metered_are_still_counted(start, provider):
    gateway = start("calls: 3", settings="allow_unmetered: true")
    with opened(gateway, "/v1/realtime") as connection:
        ask(connection)
        create(connection)
        with pytest.raises(ConnectionClosed):
            for _ in range(5):
                ask(connection)
    assert provider.calls <= 2


def test_the_providers_refusal_of_a_socket_reaches_the_agent(start, provider):
    async def use_http(request):
        return web.Response(status=426)

    gateway, provider.script = start(), use_http
    with pytest.raises(InvalidStatus, match="426"), opened(gateway):
        pass


def test_a_web_page_cannot_open_one(start):
    with (
        pytest.raises(InvalidStatus, match="403"),
        opened(start(), Origin="https://a.example", **{"User-Agent": "Mozilla"}),
    ):
        pass


def test_an_oversized_frame_is_refused_by_its_header(start, provider):
    with socket.create_connection(("127.0.0.1", start().port), timeout=30) as client:
        client.sendall(
            b"GET /v1/responses HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert b" 101 " in client.recv(4096)
        client.sendall(b"\x81\xff" + (65_000_000).to_bytes(8) + b"mask")
        assert client.recv(4096) == b"\x88\x02" + (1009).to_bytes(2)  # Closed: too big.
    assert provider.frames == []


def begin_frame(connection, length, sent):
    connection.socket.sendall(b"\x81\xff" + length.to_bytes(8) + bytes(4) + sent)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/realtime"])
def test_large_frames_wait_for_room_but_not_long_for_a_sender_that_stalls(start, provider, monkeypatch, path):
    monkeypatch.setattr(bodies, "_LONGEST_PAUSE", 1)
    gateway = start("calls: 10", settings="allow_unmetered: true")
    with opened(gateway, path) as stalled, opened(gateway) as other:
        began = time.monotonic()
        begin_frame(stalled, 60_000_000, bytes(30_000_000))  # More than the kernel's buffers take.
        assert ask(other, padding="x" * 2_000_000)["type"] == "response.completed"
        assert time.monotonic() - began >= 1
        assert receive(stalled)["status"] == 408
        assert_closed(stalled)


def test_frames_sent_back_to_back_all_pass_and_are_not_kept_by_their_idle_sockets(start, provider):
    async def count(request):
        connection = web.WebSocketResponse(max_msg_size=0)
        await connection.prepare(request)
        async for frame in connection:
            await connection.send_json(len(frame.data))
            del frame
        return connection

    gateway, provider.script = start("calls: 10", settings="allow_unmetered: true"), count
    sizes = [1, 300_000, 3_000_000, *[50_000] * 30, 600_000, 3_000_000]

    def exchange(connection):
        for size in sizes:
            connection.send(bytes(size))
        return [receive(connection) for _ in sizes]

    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        connections = [stack.enter_context(opened(gateway, "/v1/realtime")) for _ in range(8)]
        assert list(pool.map(exchange, connections)) == [sizes] * 8
        eventually(lambda: not any(type(o) is WSMessage and o.data == bytes(sizes[-1]) for o in gc.get_objects()))


def test_a_sender_that_hangs_up_in_a_large_frame_gives_up_its_room(start):
    gateway = start("calls: 10")
    with opened(gateway) as gone, opened(gateway) as other:
        begin_frame(gone, 60_000_000, bytes(30_000_000))
        gone.socket.shutdown(socket.SHUT_RDWR)
        assert ask(other, padding="x" * 2_000_000)["type"] == "response.completed"
