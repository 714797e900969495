"""Gemini, the services that copy OpenAI, and the two ways in which the gateway changes a request."""

import json
from hashlib import sha256

import openai
import pytest
from aiohttp import web

from spend_watchdog.gateway import dialects
from spend_watchdog.gateway.tool_output import shortened
from tests.support.gateway import HELLO, KEY, says

GEMINI = "/v1beta/models/gemini-3.1-pro-preview"
CONTENTS = {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}
USAGE = {
    "promptTokenCount": 9000,
    "cachedContentTokenCount": 6000,
    "toolUsePromptTokenCount": 500,
    "candidatesTokenCount": 300,
    "thoughtsTokenCount": 700,
    "totalTokenCount": 10_500,
    "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 9000}],
}
FIRST = {"candidates": [{"content": {"parts": [{"text": "Hi"}]}}], "usageMetadata": {"promptTokenCount": 9000}}
LAST = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": USAGE, "modelVersion": "gemini-3.1-pro-preview"}


@pytest.fixture
def gemini(start, provider):
    return lambda *rule: start(*rule, upstream=provider.url, settings="api: gemini")


def test_gemini_is_charged_its_last_running_total_however_it_answers(gemini, provider):
    async def one_array(request):
        return web.json_response([FIRST, LAST])

    gateway = gemini()
    wrapped = {"model": "gemini-3.1-pro-preview", "request": CONTENTS}
    for provider.script, path, body in [
        (says(LAST), f"{GEMINI}:generateContent", CONTENTS),
        (says([FIRST, LAST]), f"{GEMINI}:streamGenerateContent?alt=sse", CONTENTS),
        (one_array, f"{GEMINI}:streamGenerateContent", CONTENTS),
        (says([{"response": FIRST}, {"response": LAST}]), "/v1internal:streamGenerateContent?alt=sse", wrapped),
    ]:
        assert gateway.http.post(path, json=body).is_success
    charged = [
        (dict(charge.labels)["model"], charge.usd, charge.tokens, charge.estimated) for charge in gateway.charges()
    ]
    assert charged == [("gemini-3.1-pro-preview", 20_200, 10_500, False)] * 4
    assert "usage" not in str(gateway.status()["warnings"])


def test_gemini_has_its_own_keys_and_errors(gemini):
    gateway = gemini("calls: 1, each: key")
    gateway.http.post(f"{GEMINI}:generateContent", json=CONTENTS, headers={"x-goog-api-key": "a"})
    error = gateway.http.post(f"{GEMINI}:generateContent?key=a", json=CONTENTS).json()["error"]
    assert (error["code"], error["status"]) == (402, "RESOURCE_EXHAUSTED")
    assert dict(gateway.charges()[0].labels)["key"] == sha256(b"a").hexdigest()[:16]
    assert gateway.http.post(f"{GEMINI}:predictLongRunning").json()["error"]["status"] == "PERMISSION_DENIED"


def test_an_azure_deployment_names_the_model_where_the_body_does_not(start, provider):
    gateway = start(upstream=provider.url)
    client = openai.AzureOpenAI(azure_endpoint=gateway.url, api_key=KEY, api_version="1", http_client=gateway.http)
    client.chat.completions.create(model="gpt-4-turbo", messages=HELLO)
    gateway.http.post("/openai/deployments/gpt-4-turbo/chat/completions", json={"messages": HELLO})
    assert [(dict(charge.labels)["model"], charge.usd) for charge in gateway.charges()] == [
        ("gpt-4-turbo", 845_000)
    ] * 2


@pytest.mark.parametrize(
    ("url", "free"),
    [
        ("chatgpt.com/backend-api/plugins/list", True),
        ("chatgpt.com/backend-api/codex/analytics-events/events", True),
        ("chatgpt.com/backend-api/codex/images/generations", False),
        ("api.anthropic.com/api/claude_code/metrics", True),
        ("api.anthropic.com/v1/messages/batches", False),
        ("openrouter.ai/api/v1/images", False),
        ("cloudcode-pa.googleapis.com/v1internal:loadCodeAssist", True),
        ("cloudcode-pa.googleapis.com/v1internal:generateChat", False),
    ],
)
def test_only_what_is_known_to_be_free_passes_at_a_providers_host(url, free):
    assert dialects.is_free(url) == free


def test_usage_is_asked_for_and_the_agent_gets_the_stream_that_it_would_have_got(start, provider):
    gateway, provider.compress, provider.pause = start(), True, 0.01
    body = {"model": "gpt-4-turbo", "messages": HELLO, "stream": True}
    direct = gateway.http.post(f"{provider.url}/v1/chat/completions", json=body).text
    assert gateway.chat(stream=True).text == direct.replace("chatcmpl-1", "chatcmpl-2")
    assert "usage" not in gateway.chat(stream=True, stream_options={"include_usage": False}).text
    assert "usage" in gateway.chat(stream=True, stream_options={"include_usage": True}).text
    assert [(charge.usd, charge.estimated) for charge in gateway.charges()] == [(845_000, False)] * 3


def test_an_upstream_that_refuses_to_be_asked_for_usage_still_works_and_is_not_asked_again(start, provider):
    async def strict(request):
        body = provider.requests[-1][3]
        if b"unknown" in body:
            return web.Response(status=400, text="no such model")
        return web.Response(status=422, text="stream_options is not allowed") if b"stream_options" in body else None

    gateway, provider.script = start(), strict
    assert (gateway.chat(stream=True, model="unknown").text, len(provider.requests)) == ("no such model", 1)
    assert [gateway.chat(stream=True).status_code for _ in range(2)] == [200, 200]
    assert (len(provider.requests), len(gateway.charges())) == (4, 2)


def test_a_relay_that_says_that_a_priced_model_is_free_is_announced(start, provider):
    gateway, provider.script = start(), says({"usage": {"prompt_tokens": 10**5, "completion_tokens": 1, "cost": 0}})
    gateway.chat()
    assert gateway.spent() == 0
    assert "cost nothing" in gateway.status()["warnings"][-1]


@pytest.mark.parametrize(
    ("more", "usd"),
    [
        ({"is_byok": True}, 1.0),
        ({"is_byok": True, "cost_details": {"upstream_inference_cost": 0.9}}, 0.9),
        ({"cost_details": {"upstream_inference_cost": 0.9}}, 0.9),
    ],
)
def test_a_routers_call_on_the_users_own_key_is_not_free(start, provider, more, usd):
    gateway, provider.script = start(), says({"usage": {"prompt_tokens": 10**5, "cost": 0, **more}})
    gateway.chat()
    assert gateway.spent() == usd


WITH_A_RESULT = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "tool", "content": text}]},
    "/v1/responses": lambda text: {"input": [{"type": "function_call_output", "output": text}]},
    "/v1/messages": lambda text: {
        "messages": [{"content": [{"type": "tool_result", "content": [{"type": "text", "text": text}]}]}]
    },
    f"{GEMINI}:generateContent": lambda text: {
        "contents": [{"parts": [{"functionResponse": {"response": {"output": text}}}]}]
    },
}
LONG = "Start " + "語 " * 5000 + "End"


def test_only_a_long_tool_result_is_cut_and_the_same_way_each_time(start, provider):
    gateway, short = start(settings="max_tool_output: 100, max_input_tokens: 1000"), shortened(LONG, 100)
    for path, body in WITH_A_RESULT.items():
        for text in (LONG, LONG, "Short"):
            assert gateway.http.post(path, json=body(text)).is_success
        first, second, whole = (request[3] for request in provider.requests[-3:])
        assert (first, json.loads(first), json.loads(whole)) == (second, body(short), body("Short"))
    assert (short[:5], short[-3:], "cut about 4,921 tokens" in short) == ("Start", "End", True)
    assert len(short.encode()) <= 400
    assert gateway.chat(messages=[{"role": "user", "content": LONG}]).status_code == 400


def test_a_result_in_many_parts_is_cut_as_one_and_keeps_its_picture_and_cache_mark():
    picture, texts = {"type": "image", "source": {"data": "x" * 9000}}, [{"type": "text", "text": "A line"}] * 500
    kept, text = shortened([*texts, picture, texts[0] | {"cache_control": {}}], 100)
    assert (kept, len(text["text"]) <= 400, text["cache_control"]) == (picture, True, {})
    assert shortened([picture, texts[0]], 100) is None
    assert len(shortened({"rows": list(range(1000))}, 100)["output"]) <= 400


def test_a_dry_run_cuts_nothing(start, provider):
    gateway = start(settings="max_tool_output: 100", top="mode: dry-run")
    gateway.chat(messages=[{"role": "tool", "content": LONG}])
    assert json.loads(provider.requests[0][3])["messages"][0]["content"] == LONG
    assert "would have cut" in gateway.status()["warnings"][-1]
