"""The gateway counts all that a call is billed for, and reserves for it."""

import json
from hashlib import sha256

import pytest

from tests.support.gateway import HELLO, KEY, says
from tests.support.host import eventually

CHAT_USAGE = {"prompt_tokens": 80_000, "completion_tokens": 1_500}  # $0.845 on gpt-4-turbo.
RESPONSE_USAGE = {"input_tokens": 80_000, "output_tokens": 1_500}


def until_refused(gateway, path, **body):
    """How many calls pass."""
    passed = 0
    while passed < 100 and gateway.http.post(f"/v1/{path}", json=body).is_success:
        passed += 1
    return passed


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "extra",
    [
        {"type": "compaction", "input_tokens": 180_000, "output_tokens": 4_000},
        {"type": "advisor_message", "model": "claude-opus-4-5", "input_tokens": 100_000, "output_tokens": 4_000},
        {"type": "message", "model": "claude-opus-4-5", "input_tokens": 100_000, "output_tokens": 4_000},
    ],
    ids=["compaction", "advisor", "declined before a fallback"],
)
def test_iterations_beside_the_answer_are_charged(start, provider, extra, stream):
    own, model = {"input_tokens": 20_000, "output_tokens": 1_000}, "claude-sonnet-4-5"  # $0.075, and `extra` is $0.60.
    last = {"type": "fallback_message" if extra["type"] == "message" else "message", "model": model, **own}
    usage = own | {"iterations": [extra, last]}
    events = [{"type": "message_start", "message": {"model": model}}, {"type": "message_delta", "usage": usage}]
    gateway, provider.script = start(), says(events if stream else {"model": model, "usage": usage})
    for _ in range(10):
        gateway.http.post("/v1/messages", json={"model": model, "stream": stream})
    assert gateway.spent() == 6.75


def test_reasoning_that_xai_leaves_out_of_the_output_is_charged(start, provider):
    gateway = start("spend: $5", top="prices: {grok: {input: 3, output: 15}}")
    usage = {"prompt_tokens": 1_000, "completion_tokens": 100, "total_tokens": 21_100}
    provider.script = says({"usage": usage | {"completion_tokens_details": {"reasoning_tokens": 20_000}}})
    assert until_refused(gateway, "chat/completions", model="grok", max_tokens=100) == 16
    assert gateway.spent() == 4.872


SMALL = {"model": "gpt-4o", "usage": {"input_tokens": 400, "output_tokens": 100}}  # $0.002
PICTURE = {"type": "image_generation_call", "status": "completed", "result": "QUJD"}


@pytest.mark.parametrize(
    "reply",
    [
        SMALL | {"output": [PICTURE], "tool_usage": {"image_gen": {"output_tokens": 6_000}}},
        SMALL | {"output": [PICTURE]},
        [
            {"type": "response.output_item.done", "item": PICTURE},
            {"type": "response.completed", "response": SMALL | {"output": []}},
        ],
    ],
    ids=["with its tokens", "without them", "in an event of its own"],
)
def test_pictures_are_charged_and_expected_again(start, provider, reply):
    gateway, provider.script = start("spend: $1"), says(reply)
    assert until_refused(gateway, "responses", model="gpt-4o") == 5
    assert gateway.spent() == pytest.approx(5 * 0.182, rel=0.05)


@pytest.mark.parametrize("model", ["gpt-4o-mini", "openrouter/auto"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_stated_cost_is_charged_and_expected_again(start, provider, model, stream):
    reply = {"model": model, "usage": {"prompt_tokens": 1_000, "completion_tokens": 100, "cost": 0.98}}
    gateway, provider.script = start("spend: $5"), says([reply] if stream else reply)
    assert until_refused(gateway, "chat/completions", model=model, stream=stream, max_tokens=100) == 5
    assert [(charge.usd, charge.estimated) for charge in gateway.charges()] == [(980_000, False)] * 5


@pytest.mark.parametrize(
    ("usage", "named"),
    [
        (CHAT_USAGE | {"hologram_seconds": 12}, "usage.hologram_seconds"),
        (CHAT_USAGE | {"prompt_tokens": "many"}, "usage.prompt_tokens is not a count"),
        ({"tokens_in": 80_000}, "usage.tokens_in"),
        ([80_000], "usage is not an object"),
    ],
)
def test_usage_that_is_not_understood_is_announced_and_not_free(start, provider, usage, named):
    gateway, provider.script = start(), says({"usage": usage})
    assert gateway.chat().is_success
    assert gateway.spent() > 0
    assert named in " ".join(gateway.status()["warnings"])


def test_a_dearer_model_that_answers_is_charged_and_expected_again(start, provider):
    gateway, provider.script = start("spend: $5"), says({"model": "gpt-4-turbo", "usage": CHAT_USAGE})
    assert until_refused(gateway, "chat/completions", model="gpt-4o-mini") == 5
    assert gateway.spent() == 4.225


def test_azure_names_the_model_that_answers_in_a_header(start, provider):
    gateway = start()
    provider.script = says({"model": "gpt-4o-mini", "usage": RESPONSE_USAGE}, {"x-ms-served-model": "gpt-4-turbo"})
    gateway.http.post("/v1/responses", json={"model": "gpt-4o-mini"})
    assert gateway.spent() == 0.845


def test_the_users_price_for_the_name_in_the_request_comes_first(start, provider):
    gateway = start(top="prices: {my-deployment: {input: 1, output: 2}}")
    provider.script = says({"model": "gpt-4-turbo", "usage": CHAT_USAGE})
    gateway.chat(model="my-deployment")
    assert gateway.spent() == 0.083
    assert "no price" not in json.dumps(gateway.status())


def test_an_answer_from_a_model_with_no_price_is_charged_as_asked_with_a_warning(start, provider):
    gateway, provider.script = start(), says({"model": "mystery", "usage": CHAT_USAGE})
    gateway.chat()
    assert gateway.spent() == 0.845
    assert "mystery, which answered, so it is counted as gpt-4-turbo" in gateway.status()["warnings"][-1]


@pytest.mark.parametrize("many", [{"n": 128}, {"best_of": 128}, {"n": 2, "prompt": ["Hello"] * 64}])
def test_a_call_for_many_answers_reserves_for_each(start, provider, many):
    gateway = start("spend: $10")
    assert (gateway.chat(**many).status_code, provider.calls) == (402, 0)


def test_many_answers_pass_if_they_fit_and_do_not_pass_for_one_long_answer(start, provider):
    gateway, provider.tokens = start("spend: $3"), lambda body: (10, 500 * body.get("n", 1))
    assert [gateway.chat(n=128, max_tokens=500).status_code, gateway.chat().status_code] == [200, 200]


BACKGROUND = {"model": "gpt-4-turbo", "input": "Go", "background": True, "stream": True, "max_output_tokens": 100_000}


def test_a_background_response_must_fit_in_full(start, provider):
    gateway = start("spend: $2")
    assert (gateway.http.post("/v1/responses", json=BACKGROUND).status_code, provider.calls) == (402, 0)


def test_a_background_response_whose_client_hangs_up_stays_reserved_and_is_charged_what_it_cost(start, provider):
    gateway = start()
    provider.go.clear()
    with gateway.http.stream("POST", "/v1/responses", json=BACKGROUND):
        eventually(lambda: provider.open)
    for _ in range(2):  # By the second, the gateway has seen it go.
        assert gateway.http.get("/budget").json()["rules"]["cap"]["reserved"] == pytest.approx(3, rel=0.001)
    provider.go.set()
    assert [(charge.usd, charge.estimated) for charge in gateway.charges()] == [(845_000, False)]


@pytest.mark.parametrize(("status", "usd"), [("in_progress", 3), ("cancelled", 0)])
def test_a_background_response_that_is_lost_from_sight_is_charged_in_full(start, provider, status, usd):
    gateway = start()
    provider.script = says([{"type": f"response.{status}", "response": {"model": "gpt-4-turbo", "status": status}}])
    gateway.http.post("/v1/responses", json=BACKGROUND)
    assert gateway.spent() == pytest.approx(usd, abs=0.001)
    assert ("background response broke off" in json.dumps(gateway.status())) == bool(usd)


@pytest.mark.parametrize(
    ("api", "used", "ignored"),
    [
        ("openai", "Authorization", "x-api-key"),
        ("openai", "Authorization", "api-key"),
        ("anthropic", "x-api-key", "Authorization"),
    ],
)
def test_each_key_goes_by_the_credential_that_the_upstream_uses(start, provider, api, used, ignored):
    gateway = start("spend: $2, each: key", settings=f"api: {api}")
    for n in range(5):
        headers = {used: f"Bearer {KEY}" if used == "Authorization" else KEY, ignored: f"decoy-{n}"}
        gateway.http.post("/v1/chat/completions", json={"model": "gpt-4-turbo", "messages": HELLO}, headers=headers)
    assert provider.billed == 1.69
    assert {dict(charge.labels)["key"] for charge in gateway.charges()} == {sha256(KEY.encode()).hexdigest()[:16]}
