"""The gateway leaves an agent alone while it is within its limits."""

import json

import pytest

from tests.support.gateway import HELLO, says

SONNET = "claude-sonnet-4-5"  # $3 in, $0.30 cached and $15 out.
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
BEGUN = {"type": "message_start", "message": {"model": SONNET, "usage": {"input_tokens": 150_000, "output_tokens": 1}}}
CREATED = {"type": "response.created", "response": {"model": SONNET, "status": "in_progress", "usage": None}}
FAILED = {"model": SONNET, "status": "failed", "error": {"code": "server_error"}, "output": [], "usage": None}


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        ("messages", [OVERLOADED]),
        ("messages", [BEGUN, OVERLOADED]),
        ("responses", [CREATED, {"type": "response.failed", "response": FAILED}]),
        ("responses", FAILED),
        ("chat/completions", [{"error": {"code": 502}, "choices": [{"delta": {}, "finish_reason": "error"}]}]),
        ("chat/completions", {"error": {"code": 502, "message": "The provider is down"}}),
    ],
)
def test_an_error_after_the_status_200_costs_nothing(start, provider, path, reply):
    gateway, provider.script = start("spend: $1"), says(reply)
    body = {"model": SONNET, "stream": isinstance(reply, list), "input": "word" * 150_000}
    assert [gateway.http.post(f"/v1/{path}", json=body).status_code for _ in range(10)] == [200] * 10
    assert gateway.charges() == []


@pytest.mark.parametrize(
    ("path", "events"),
    [
        ("messages", [BEGUN, {"type": "content_block_delta", "delta": {"text": "Well"}}, OVERLOADED]),
        (
            "responses",
            [
                {
                    "type": "response.failed",
                    "response": FAILED | {"usage": {"input_tokens": 150_000, "output_tokens": 1}},
                }
            ],
        ),
    ],
)
def test_an_error_that_follows_output_or_reports_usage_is_charged(start, provider, path, events):
    gateway, provider.script = start(), says(events)
    gateway.http.post(f"/v1/{path}", json={"model": SONNET, "stream": True})
    assert gateway.spent() == 0.450015


@pytest.mark.parametrize(("different", "answered"), [(True, 20), (False, 5)])
def test_prompts_that_end_in_one_prefill_repeat_only_if_they_are_the_same(start, provider, different, answered):
    gateway = start("repeats: 5")
    for n in range(20):
        question = {"role": "user", "content": f"Classify ticket {n if different else 0}."}
        messages = [question, {"role": "assistant", "content": "{"}]
        gateway.http.post("/v1/messages", json={"model": SONNET, "messages": messages})
    assert provider.calls == answered


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("progress", "calls"), [(True, 10), (False, 6)])
def test_tool_calls_on_a_thread_repeat_only_if_they_are_the_same(start, provider, stream, progress, calls):
    gateway = start("repeats: 5")
    provider.tool = lambda body: {"part": provider.calls if progress else 0}
    turn = {"thread": {"type": "create"}, "messages": HELLO}
    for n in range(1, 11):
        if gateway.http.post("/v1/messages", json={"model": SONNET, "stream": stream, **turn}).is_error:
            break
        result = {"type": "tool_result", "tool_use_id": f"toolu_{n}", "content": "ok"}
        thread = {"type": "continue", "previous_message_id": f"msg_{n}"}
        turn = {"thread": thread, "messages": [{"role": "user", "content": [result]}]}
    assert provider.calls == calls


def ask(gateway, key, part):
    body = {"model": "gpt-4-turbo", "input": [{"role": "user", "content": [part]}]}
    return gateway.http.post("/v1/responses", json=body, headers={"Authorization": f"Bearer {key}"}).status_code


FILE = {"type": "input_file", "file_id": "file-1"}
QUESTION = {"type": "input_text", "text": "Why?"}


def test_one_keys_stored_file_does_not_get_another_keys_short_question_refused(start, provider):
    gateway = start("spend: $1, each: key")
    provider.tokens = lambda body: (120_000, 10) if "file-1" in json.dumps(body) else (40, 10)
    assert [ask(gateway, "b", QUESTION), ask(gateway, "a", FILE), ask(gateway, "b", QUESTION)] == [200] * 3
    assert ask(gateway, "b", FILE | {"file_id": "file-2"}) == 200


def test_a_stored_file_foretells_the_same_keys_next_file_but_not_its_short_question(start, provider):
    gateway = start("spend: $2")
    provider.tokens = lambda body: (120_000, 10) if "file-1" in json.dumps(body) else (40, 10)
    assert [ask(gateway, "a", part) for part in (FILE, QUESTION, FILE)] == [200, 200, 402]


def test_a_long_calls_stated_cost_does_not_get_a_short_question_refused(start, provider):
    gateway = start("spend: $5")
    provider.script = says({"usage": {"prompt_tokens": 100_000, "completion_tokens": 10, "cost": 3}})
    gateway.chat(model="gpt-4o-mini", messages=[{"role": "user", "content": "word" * 100_000}])
    assert gateway.chat(model="gpt-4o-mini").is_success


def test_an_agent_with_a_long_cached_context_can_use_nearly_all_of_its_limit(start, provider):
    gateway = start("spend: $2")
    usage = {"input_tokens": 0, "cache_read_input_tokens": 190_000, "output_tokens": 200}  # $0.06, or $0.57 uncached.
    provider.script = says({"model": SONNET, "usage": usage})
    body = {"model": SONNET, "max_tokens": 64_000, "system": "word" * 190_000}
    while gateway.http.post("/v1/messages", json=body).is_success:
        pass
    assert 1.8 < gateway.spent() <= 2
