"""The gateway on real sockets, with the official SDKs."""

import asyncio
import json
import shutil
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256

import anthropic
import httpx2
import openai
import pytest
from aiohttp import ClientSession, WSServerHandshakeError, web

from spend_watchdog.demo.loopback import Loopback, Response
from tests.support.gateway import HELLO, KEY, says
from tests.support.host import eventually, free_port
from tests.support.model_provider import sse

WORDS = "Checked it again."
CLAUDE = {"model": "claude-sonnet-4-5", "max_tokens": 2000, "messages": HELLO}  # $3 in and $15 out.


def answer(provider, response):
    async def script(request):
        return response()

    provider.script = script


def ask_chat(gateway, stream):
    create = gateway.openai.chat.completions.create
    if not stream:
        return create(model="gpt-4-turbo", messages=HELLO).choices[0].message.content
    chunks = create(model="gpt-4-turbo", messages=HELLO, stream=True, stream_options={"include_usage": True})
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def ask_responses(gateway, stream):
    reply = gateway.openai.responses.create(model="gpt-4-turbo", input="Hello", stream=stream)
    return "".join(event.delta for event in reply if event.type.endswith("delta")) if stream else reply.output_text


def ask_messages(gateway, stream):
    if not stream:
        return gateway.anthropic.messages.create(**CLAUDE).content[0].text
    with gateway.anthropic.messages.stream(**CLAUDE) as events:
        return events.get_final_text()


@pytest.mark.parametrize(("ask", "usd"), [(ask_chat, 845_000), (ask_responses, 845_000), (ask_messages, 262_500)])
def test_the_sdks_are_metered_plain_and_streaming_compressed_or_not(start, provider, ask, usd):
    gateway = start()
    for provider.compress in (False, True):
        assert [ask(gateway, stream) for stream in (False, True)] == [WORDS] * 2
    assert [(c.usd, c.tokens, c.estimated) for c in gateway.charges()] == [(usd, 81_500, False)] * 4


def test_embeddings_are_metered_and_never_repeats(start):
    gateway = start("repeats: 2")
    for _ in range(3):
        reply = gateway.openai.embeddings.create(model="text-embedding-3-small", input="Hi", encoding_format="float")
    assert reply.data[0].embedding == [0.5, 0.25]
    assert gateway.spent() == 0.0048


def test_tool_calls_pass_through_whole(start, provider):
    gateway, provider.tool = start(), lambda body: {"part": "all"}
    with gateway.openai.chat.completions.stream(model="gpt-4-turbo", messages=HELLO) as events:
        (call,) = events.get_final_completion().choices[0].message.tool_calls
    with gateway.anthropic.messages.stream(**CLAUDE) as events:
        (block,) = events.get_final_message().content
    assert json.loads(call.function.arguments) == block.input == {"part": "all"}


@pytest.mark.parametrize(
    ("path", "reply", "usd"),
    [
        (
            "chat/completions",
            {
                "usage": {
                    "prompt_tokens": 10**5,
                    "completion_tokens": 0,
                    "prompt_tokens_details": {"cached_tokens": 10**5},
                }
            },
            0.125,
        ),
        (
            "chat/completions",
            {"service_tier": "priority", "usage": {"prompt_tokens": 10**5, "completion_tokens": 0}},
            0.425,
        ),
        (
            "responses",
            {"output": [{"type": "web_search_call"}], "usage": {"input_tokens": 400, "output_tokens": 0}},
            0.011,
        ),
        (
            "messages",
            {
                "usage": {
                    "input_tokens": 0,
                    "output_tokens": 0,
                    "cache_read_input_tokens": 10**5,
                    "cache_creation_input_tokens": 10**4,
                }
            },
            0.0675,
        ),
    ],
)
def test_caches_tiers_and_searches_are_priced(start, provider, path, reply, usd):
    gateway = start()
    answer(provider, lambda: web.json_response(reply))
    gateway.http.post(f"/v1/{path}", json={"model": "claude-sonnet-4-5" if path == "messages" else "gpt-4o"})
    assert gateway.spent() == usd


def test_bytes_headers_and_errors_pass_through_and_an_error_costs_nothing(start, provider):
    gateway = start()
    headers = {"Retry-After": "7", "Set-Cookie": "a=b", "X-Request-Id": "req_1"}
    answer(provider, lambda: web.Response(status=429, body=b"slow \xff down", headers=headers))
    body = b'{ "model":"gpt-4-turbo",\n"messages": "\xc3\xa9" }'
    reply = gateway.http.post("/v1/chat/completions?a=%2F&b", content=body, headers={"X-Own": "1"})
    assert (reply.status_code, reply.content) == (429, b"slow \xff down")
    assert {name: reply.headers[name] for name in headers} == headers
    _, path, sent, raw = provider.requests[0]
    assert (path, raw, sent["X-Own"], sent["Authorization"]) == (
        "/v1/chat/completions?a=%2F&b",
        body,
        "1",
        f"Bearer {KEY}",
    )
    assert gateway.charges() == []
    httpx2.get(f"{gateway.url}/v1/models")
    assert "Cookie" not in provider.requests[1][2]


def test_a_charge_is_labelled_with_the_model_and_a_hash_of_the_key(start):
    gateway = start()
    gateway.chat()
    assert dict(gateway.charges()[0].labels) == {"key": sha256(KEY.encode()).hexdigest()[:16], "model": "gpt-4-turbo"}


@pytest.mark.parametrize(
    ("base", "api", "asked", "forwarded"),
    [
        ("/v1", "openai", "/chat/completions", "/v1/chat/completions"),
        ("", "openai", "/v1/chat/completions", "/v1/chat/completions"),
        ("/api/v1/", "openai", "/v1/chat/completions", "/api/v1/chat/completions"),
        ("/v1", "openai", "/v1/v1/chat/completions", "/v1/chat/completions"),
        ("/backend-api/codex", "openai", "/v1/responses", "/backend-api/codex/responses"),
        ("/openai/v1", "openai", "/v1/responses", "/openai/v1/responses"),
        ("", "openai", "/openai/responses?api-version=1", "/openai/responses?api-version=1"),
        ("", "anthropic", "/messages", "/v1/messages"),
        ("", "anthropic", "/v1/v1/messages", "/v1/messages"),
        ("/v1", "anthropic", "/messages", "/v1/messages"),
        ("/api/v1", "anthropic", "/v1/messages", "/api/v1/messages"),
        ("/v1beta", "gemini", "/v1/models/gpt-4-turbo:generateContent", "/v1/models/gpt-4-turbo:generateContent"),
        ("/v1beta", "gemini", "/models/gpt-4-turbo:generateContent", "/v1beta/models/gpt-4-turbo:generateContent"),
        ("/compatible", "anthropic", "/v1/messages", "/compatible/v1/messages"),
    ],
)
def test_a_base_url_works_with_or_without_its_version(start, provider, base, api, asked, forwarded):
    gateway = start(upstream=provider.url + base, settings=f"api: {api}")
    gateway.http.post(asked, json={"model": "gpt-4-turbo"})
    assert (provider.requests[0][1], gateway.spent()) == (forwarded, 0.845)


def test_it_forwards_only_to_its_upstream_and_follows_no_redirect(start, provider, serve):
    elsewhere = []
    other = serve(elsewhere.append)
    gateway = start(settings="allow_unmetered: true")
    with httpx2.Client(proxy=gateway.url) as client:
        client.get(f"{other}/v1/models")
    gateway.http.get("/v1/models", headers={"Host": other.removeprefix("http://")})
    answer(provider, lambda: web.Response(status=307, headers={"Location": other}))
    assert gateway.chat().status_code == 307
    with pytest.raises(WSServerHandshakeError):
        asyncio.run(talk(gateway))
    assert (len(provider.requests), elsewhere) == (4, [])


def test_a_stream_is_not_buffered(start, provider):
    gateway = start()
    provider.go.clear()
    chunks = gateway.openai.chat.completions.create(model="gpt-4-turbo", messages=HELLO, stream=True)
    assert next(chunks).choices[0].delta.content == "Checked"
    chunks.close()


def test_a_client_that_hangs_up_ends_the_stream_and_is_charged_an_estimate(start, provider):
    gateway = start()
    provider.go.clear()
    with gateway.anthropic.messages.stream(**CLAUDE) as events:
        next(events)
    (charge,) = gateway.charges()
    assert (charge.usd, charge.estimated) == (240_015, True)
    eventually(lambda: provider.open == 0)


def test_a_client_that_hangs_up_on_a_plain_call_is_charged_what_it_cost_and_has_not_repeated(start, provider):
    gateway = start("repeats: 5")
    provider.go.clear()
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:
        body = json.dumps({"model": "gpt-4-turbo", "messages": HELLO})
        client.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: provider.open)
    gateway.http.get("/budget")  # By now the gateway has seen it go.
    provider.go.set()
    assert (gateway.spent(), gateway.status()["rules"]["cap"]["value"]) == (0.845, 0)


def test_a_client_that_gives_up_while_waiting_is_never_forwarded(start, provider):
    gateway = start("calls: 1")
    provider.go.clear()
    answer(provider, lambda: None)
    with gateway.anthropic.messages.stream(**CLAUDE):
        with pytest.raises(httpx2.ReadTimeout):
            gateway.http.post("/v1/messages", json=CLAUDE, timeout=0.2)
        gateway.http.get("/budget")
    assert (len(gateway.charges()), provider.calls) == (1, 1)
    assert "refused" not in json.dumps(gateway.status())


def test_a_stream_that_breaks_off_breaks_for_the_client_and_is_charged_an_estimate(start, provider):
    gateway = start()

    async def script(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(sse({"choices": [{"delta": {"content": "word" * 1000}}]}))
        request.transport.close()
        return response

    provider.script = script
    with pytest.raises(httpx2.RemoteProtocolError):
        gateway.chat(stream=True, messages=[{"role": "user", "content": "word" * 10_000}])
    (charge,) = gateway.charges()
    assert charge.estimated
    assert charge.usd == pytest.approx(130_000, rel=0.01)


def test_a_stream_that_reports_no_usage_is_charged_an_estimate_with_a_warning(start, provider):
    gateway, provider.script = start(), says([{"choices": [{"delta": {"content": "Hi"}}]}, "[DONE]"])
    gateway.chat(stream=True, messages=[{"role": "user", "content": "word" * 10_000}])
    assert gateway.spent() == pytest.approx(0.1, rel=0.01)
    assert "reported no usage" in gateway.status()["warnings"][-1]


@pytest.mark.parametrize(
    "reply",
    [b"<html>", b"[]", b'{"usage": {"prompt_tokens": -5}}', b'{"usage": {"prompt_tokens": 0, "completion_tokens": 0}}'],
)
def test_a_reply_that_makes_no_sense_is_never_free(start, provider, reply):
    gateway = start()
    answer(provider, lambda: web.Response(body=reply))
    assert gateway.chat().content == reply
    assert gateway.spent() > 0


def test_a_request_that_makes_no_sense_is_for_the_provider_to_judge(start, provider):
    gateway = start()
    answer(provider, lambda: web.Response(status=400, text="no"))
    odd = [{"model": {}, "max_tokens": "x", "n": -1, "messages": [1, None, {"content": [[]], "role": "assistant"}]}]
    odd += [{"model": "\ud800\n", "max_tokens": 10**30, "input": {"type": []}, "service_tier": 1, "conversation": 5}]
    for body in (b"", b"\xff", b"[" * 10**5, *(json.dumps(each).encode() for each in odd)):
        assert gateway.http.post("/v1/chat/completions", content=body).text == "no"


def test_an_upstream_that_is_down_costs_nothing_and_may_be_retried(start):
    gateway = start(upstream=f"http://127.0.0.1:{free_port()}/v1")
    reply = gateway.chat()
    assert (reply.status_code, reply.headers["x-should-retry"]) == (502, "true")
    assert "cannot reach 127.0.0.1" in reply.json()["error"]["message"]
    assert gateway.charges() == []


def test_a_refusal_has_the_providers_shape_and_the_sdks_do_not_retry_it(start, provider):
    gateway, sent = start("calls: 1"), []
    gateway.chat()
    gateway.http.event_hooks["request"].append(sent.append)
    with pytest.raises(openai.APIStatusError, match="budget exhausted") as refusal:
        ask_chat(gateway, stream=True)
    assert (refusal.value.status_code, refusal.value.type) == (402, "insufficient_quota")
    with pytest.raises(anthropic.APIStatusError, match="budget exhausted") as refusal:
        ask_messages(gateway, stream=False)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "billing_error")
    assert (len(sent), provider.calls) == (2, 1)


def test_calls_run_side_by_side_up_to_the_limit_and_never_past_it(start, provider):
    gateway = start("spend: $10")
    gateway.chat(max_tokens=1500)
    provider.go.clear()
    threading.Thread(target=lambda: (eventually(lambda: provider.open == 10), provider.go.set())).start()
    with ThreadPoolExecutor(30) as pool:
        statuses = list(pool.map(lambda _: gateway.chat(max_tokens=1500).status_code, range(30)))
    assert (statuses.count(200), statuses.count(402), provider.most_open, provider.billed) == (10, 20, 10, 9.295)


def test_sdk_retries_of_a_failed_call_are_no_repeats(start, provider):
    gateway = start("repeats: 2")
    answer(
        provider,
        lambda: web.Response(status=500, headers={"retry-after-ms": "1"}) if len(provider.requests) < 3 else None,
    )
    assert ask_chat(gateway, stream=False) == WORDS
    assert (len(provider.requests), len(gateway.charges()), gateway.status()["rules"]["cap"]["value"]) == (3, 1, 1)


@pytest.mark.parametrize(("progress", "calls"), [(False, 4), (True, 8)])
def test_a_loop_is_told_from_progress_where_the_provider_keeps_the_conversation(start, provider, progress, calls):
    gateway = start("repeats: 3")
    provider.tool = lambda body: {"part": provider.calls if progress else 0}
    reply = gateway.http.post("/v1/responses", json={"model": "gpt-4o", "input": "Go"})
    while reply.is_success and provider.calls < 8:
        output = {"type": "function_call_output", "call_id": reply.json()["output"][0]["call_id"], "output": "ok"}
        body = {"model": "gpt-4o", "previous_response_id": reply.json()["id"], "input": [output]}
        reply = gateway.http.post("/v1/responses", json=body)
    assert provider.calls == calls


def test_a_context_that_has_blown_up_is_refused_and_trips_nothing(start, provider):
    gateway = start(settings="max_input_tokens: 10k")
    with pytest.raises(openai.BadRequestError, match="max_input_tokens is 10,000") as refusal:
        gateway.openai.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "word" * 10_000}])
    assert (refusal.value.code, provider.calls) == ("context_length_exceeded", 0)
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 250_000}}
    assert gateway.chat(messages=[{"role": "user", "content": [picture]}]).is_success
    assert gateway.status()["incidents"] == []


def test_text_is_as_long_escaped_as_not(start):
    gateway = start(settings="max_input_tokens: 10k")
    for escaped in (False, True):
        for characters, status in [(12_000, 200), (14_000, 400)]:
            body = json.dumps({"model": "gpt-4o", "input": "語" * characters}, ensure_ascii=escaped)
            assert gateway.http.post("/v1/responses", content=body).status_code == status


def test_a_zero_late_in_a_stream_does_not_erase_its_input(start, provider):
    async def script(request):
        start = {"type": "message_start", "message": {"usage": {"input_tokens": 80_000, "output_tokens": 0}}}
        end = {"type": "message_delta", "usage": {"input_tokens": 0, "output_tokens": 1_500, "server_tool_use": None}}
        return web.Response(body=sse(start) + sse(end), content_type="text/event-stream")

    gateway, provider.script = start(), script
    gateway.http.post("/v1/messages", json={"model": "gpt-4-turbo", "messages": HELLO, "stream": True})
    assert gateway.spent() == 0.845


def test_budget_tells_an_agent_what_is_left(start, provider):
    gateway = start("spend: $50, each: key")
    gateway.chat()
    figures = {"measure": "spend", "limit": 50, "value": 0.845, "reserved": 0, "remaining": 49.155}
    assert gateway.http.get("/budget").json() == gateway.http.get("/v1/budget").json() == {"rules": {"cap": figures}}
    assert gateway.http.get("/budget", headers={"Authorization": "Bearer b"}).json()["rules"]["cap"]["remaining"] == 50
    assert len(provider.requests) == 1


def test_free_routes_pass_also_when_the_budget_is_gone(start):
    gateway = start("calls: 1")
    gateway.chat()
    assert gateway.openai.models.list().data == []
    assert gateway.anthropic.messages.count_tokens(model="claude-sonnet-4-5", messages=HELLO).input_tokens == 1
    for path in ("/v1/traces/ingest", "/api/event_logging/v2/batch", "/backend-api/ps/mcp", "/v1/models/m:countTokens"):
        assert gateway.http.post(path, json={}).status_code == 200
    assert len(gateway.charges()) == 1


async def talk(gateway):
    async with ClientSession() as session, session.ws_connect(f"{gateway.url}/v1/realtime") as connection:
        await connection.send_str("hello")
        return await connection.receive_str()


async def shout_back(request):
    if request.path.endswith("realtime"):
        connection = web.WebSocketResponse()
        await connection.prepare(request)
        await connection.send_str((await connection.receive_str()).upper())
        return connection
    return None


def test_what_cannot_be_metered_is_refused_with_the_reason(start, provider):
    gateway = start()
    with pytest.raises(openai.PermissionDeniedError, match=r"POST /v1/images/generations .* allow_unmetered"):
        gateway.openai.images.generate(prompt="A cat")
    with pytest.raises(openai.PermissionDeniedError, match="background"):
        gateway.openai.responses.create(model="gpt-4o", input="Hello", background=True)
    with pytest.raises(WSServerHandshakeError, match="403"):
        asyncio.run(talk(gateway))
    assert gateway.http.post("/v1/messages/batches").status_code == 403
    assert gateway.http.post("/v1/images/%2e%2e/files").status_code == 400
    assert provider.requests == []


def test_what_cannot_be_metered_passes_if_allowed_and_counts_as_a_call(start, provider):
    gateway = start("calls: 2", settings="allow_unmetered: true")
    provider.script = shout_back
    assert asyncio.run(talk(gateway)) == "HELLO"
    assert [gateway.http.post("/v1/images/generations").status_code for _ in range(2)] == [200, 402]
    assert "not counted" in gateway.status()["warnings"][-1]


def test_a_dry_run_refuses_nothing(start, provider):
    gateway = start("calls: 1", settings="max_input_tokens: 1", top="mode: dry-run")
    replies = [gateway.chat(), gateway.chat(), gateway.http.post("/v1/images/generations")]
    assert [reply.status_code for reply in replies] == [200] * 3
    assert gateway.status()["rules"]["cap"]["state"] == "tripped"


def test_a_web_page_cannot_trip_a_rule(start):
    gateway = start("spend: $0.01")
    reply = gateway.http.post("/v1/responses", content="x" * 10**5, headers={"Sec-Fetch-Site": "cross-site"})
    assert (reply.status_code, gateway.status()["incidents"]) == (403, [])


def test_a_call_that_may_write_a_cache_reserves_the_dearer_price(start, provider):
    gateway, provider.tokens = start("spend: $1000"), lambda body: (100_000, 0)
    request = {"model": "claude-sonnet-4-5", "max_tokens": 1, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    gateway.http.post("/v1/messages", json=request)
    provider.go.clear()
    with gateway.http.stream("POST", "/v1/messages", json=request | {"stream": True}):
        assert gateway.http.get("/budget").json()["rules"]["cap"]["reserved"] == pytest.approx(0.6, rel=0.001)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize(("trusted", "status"), [(True, 200), (False, 502)])
def test_an_https_upstream_is_verified(start, tmp_path, monkeypatch, trusted, status):
    pem, tls = tmp_path / "upstream.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=upstream -addext"
    subprocess.run([*making.split(), "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem], capture_output=True)
    tls.load_cert_chain(pem)
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    with closing(Loopback(lambda request: Response({}))) as upstream:
        upstream.get_request = lambda: (tls.wrap_socket(upstream.socket.accept()[0], server_side=True), None)
        assert start(upstream=upstream.url.replace("http", "https")).chat().status_code == status
