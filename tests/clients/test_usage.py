"""What each API's reader makes of a reply."""

import random
from contextlib import suppress
from copy import deepcopy

import pytest

from spend_watchdog.clients.prices import Pricer
from spend_watchdog.clients.usage import anthropic, openai
from spend_watchdog.config.load import load
from tests.support.world import moment

SONNET, OPUS = "claude-sonnet-4-5", "claude-opus-4-8"  # $3 in and $15 out; $5 and $25.
OWN = {"input_tokens": 20_000, "output_tokens": 1000}  # $0.075 on Sonnet.
MORE = {"input_tokens": 100_000, "output_tokens": 4000}  # $0.36 on Sonnet and $0.60 on Opus.


@pytest.fixture(scope="module")
def usd(tmp_path_factory):
    path = tmp_path_factory.mktemp("usage") / "config.yaml"
    path.write_text("sources: {log: {type: usage-log, path: u}}\nrules: {r: {sources: log, spend: 1, per: day}}\n")
    pricer = Pricer(load(path))
    return lambda report: pricer.cost(report.parts, moment("2026-12-20T12:00Z"), stated=report.stated).usd / 1e6


def used(report):
    return {unit: count for unit, count in report.parts[0].counts.items() if count}


def announced(report):
    return [notice.key.removeprefix("usage ") for notice in report.notices]


def step(kind, counts, model=None):
    return {"type": kind, "model": model, **counts}


@pytest.mark.parametrize(
    ("iterations", "names", "cost"),
    [
        ([step("message", OWN)], [], 0.075),
        ([step("message", OWN, f"{SONNET}-20250929")], [], 0.075),
        ([step("compaction", MORE), step("message", OWN)], ["compaction 0"], 0.435),
        ([step("message", OWN), step("advisor_message", MORE, OPUS)], ["advisor 1"], 0.675),
        ([step("advisor_message", MORE, OPUS)], ["advisor 0"], 0.675),
        ([step("message", MORE, OPUS), step("fallback_message", OWN, SONNET)], ["message 0"], 0.675),
        ([step("message", OWN), step("new_kind", MORE, OPUS)], ["new_kind 1"], 0.675),
    ],
    ids=["plain", "dated name", "compaction", "advisor", "advisor alone", "fallback", "a kind yet to come"],
)
def test_each_iteration_is_billed_once_at_its_own_models_price(usd, iterations, names, cost):
    report = anthropic.read({"model": SONNET, "usage": OWN | {"iterations": iterations}})
    assert (usd(report), report.names, report.model, report.notices) == (cost, ("", *names), SONNET, ())


@pytest.mark.parametrize("own", [MORE, {"input_tokens": 120_000, "output_tokens": 5000}], ids=["apart", "included"])
def test_a_fallback_is_the_served_model_though_the_stream_began_with_another(usd, own):
    iterations = [step("message", OWN), step("fallback_message", MORE, OPUS)]
    report = anthropic.read({"model": SONNET, "usage": own | {"iterations": iterations}})
    assert (usd(report), report.model, report.tokens) == (0.675, OPUS, 125_000)


def test_short_turns_of_a_tool_loop_do_not_add_up_to_a_long_context(usd):
    usage = {"input_tokens": 300_000, "iterations": [step("message", {"input_tokens": 100_000})] * 3}
    assert usd(anthropic.read({"usage": usage}, model=SONNET)) == 0.9


def test_a_compaction_shares_the_replys_fast_mode_and_an_advisor_does_not(usd):
    usage = {"speed": "fast", "iterations": [step("compaction", MORE), step("advisor_message", MORE, OPUS)]}
    assert usd(anthropic.read({"model": OPUS, "usage": usage})) == 1.8


def chat(sent, received, total=None, cached=0, reasoning=0, **more):
    return {
        "prompt_tokens": sent,
        "completion_tokens": received,
        "total_tokens": total,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
        **more,
    }


@pytest.mark.parametrize(
    ("usage", "sent", "cached", "received"),
    [
        pytest.param(chat(1000, 300, 1300, 600, 200), 1000, 600, 300, id="OpenAI"),
        pytest.param(chat(1000, 100, 21_100, 0, 20_000), 1000, 0, 20_100, id="xAI"),
        pytest.param(chat(1000, 100, 1150, 50, 50), 1000, 50, 150, id="xAI, with little reasoning"),
        pytest.param(chat(1000, 100, None, 0, 20_000), 1000, 0, 20_100, id="reasoning apart, and no total"),
        pytest.param(chat(1000, 100, 5100), 1000, 0, 4100, id="reasoning only in the total"),
        pytest.param(chat(10, 100, 110, 600), 610, 600, 100, id="cache apart"),
        pytest.param(chat(1000, 100, 1700, 600), 1600, 600, 100, id="cache apart, and in the total"),
        pytest.param(
            chat(1000, 9, 1009, 600, prompt_cache_hit_tokens=600, prompt_cache_miss_tokens=400),
            1000,
            600,
            9,
            id="DeepSeek",
        ),
        pytest.param(chat("1000", 100.0, queue_time=0.02), 1000, 0, 100, id="loose numbers"),
        pytest.param({"prompt_tokens": 8, "total_tokens": 8}, 8, 0, 0, id="embeddings"),
        pytest.param({"total_tokens": 8}, 8, 0, 0, id="only a total"),
        pytest.param({"input_tokens": 90, "cached_input_tokens": 60, "output_tokens": 3}, 90, 60, 3, id="Codex"),
        pytest.param({"input_tokens": 0, "total_tokens": 272_000}, 0, 0, 0, id="Codex's full window"),
        pytest.param(None, 0, 0, 0, id="none"),
    ],
)
def test_every_token_counts_once_however_a_service_reports_it(usage, sent, cached, received):
    report = openai.read({"usage": usage})
    counts = report.parts[0].counts
    assert (counts["input_tokens"], counts.get("cache_read_tokens", 0), counts["output_tokens"]) == (
        sent,
        cached,
        received,
    )
    assert not report.notices


def response(*output, **more):
    return {"model": "gpt-5.4", "usage": {"input_tokens": 0, "output_tokens": 0}, "output": list(output), **more}


PICTURE = {"type": "image_generation_call", "status": "completed"}
DRAWN = {"image_gen": {"input_tokens": 0, "output_tokens": 6000}, "web_search": {"num_requests": 0}}
SVG = {"model": "gpt-5.4", "input_tokens": 0, "output_tokens": 2000, "reasoning_tokens": 500, "total_tokens": 2000}
SEARCH, OPENING = {"type": "web_search_call"}, {"type": "web_search_call", "action": {"type": "open_page"}}


@pytest.mark.parametrize(
    ("reply", "cost", "warnings"),
    [
        (response(PICTURE, tool_usage=DRAWN), 0.18, []),
        (response(tool_usage=DRAWN, tools=[{"type": "image_generation", "model": "gpt-image-1.5"}]), 0.192, []),
        (response(PICTURE), 0.186, ["image_generation_call"]),
        (response(PICTURE | {"status": "failed"}), 0, []),
        (response(PICTURE | {"svg_usage": SVG}), 0.03, []),
        (response(SEARCH, SEARCH, OPENING), 0.02, []),
        (response(SEARCH, SEARCH, tool_usage={"web_search": {"num_requests": 3}}), 0.03, []),
        (response({"type": "code_interpreter_call"}), 0, ["output.code_interpreter_call"]),
        (response(tool_usage={"video_gen": {"seconds": 8}}), 0, ["tool_usage.video_gen"]),
    ],
    ids=[
        "picture",
        "named model",
        "no tokens",
        "failed",
        "svg",
        "searches",
        "stated searches",
        "container",
        "new tool",
    ],
)
def test_a_hosted_tool_is_priced_or_announced(usd, reply, cost, warnings):
    report = openai.read(reply)
    assert (usd(report), announced(report)) == (cost, warnings)


def test_a_search_that_both_the_usage_and_the_output_show_counts_once():
    usage = {
        "num_server_side_tools_used": 3,
        "server_side_tool_usage_details": {"web_search_calls": 1, "x_search_calls": 2},
    }
    report = openai.read(response(SEARCH, SEARCH, usage=usage))
    assert (used(report), report.notices) == ({"web_searches": 1, "social_searches": 2}, ())


@pytest.mark.parametrize("api", [anthropic, openai])
@pytest.mark.parametrize(
    ("fields", "stated"),
    [
        ({"cost": 0.98, "cost_details": {"upstream_inference_cost": 0.9}, "novelty": 5}, 980_000),
        ({"cost": 0}, 0),
        ({"cost": {"total_cost": 0.98, "request_cost": 0.005}}, 980_000),
        ({"cost_in_usd_ticks": 9_800_000_000}, 980_000),
        ({"cost": 0.05, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}, 1_050_000),
        ({"cost": 0, "is_byok": True}, None),
        ({"cost": None}, None),
    ],
)
def test_the_billers_own_figure_covers_everything(api, fields, stated):
    report = api.read({"usage": OWN | fields})
    assert (report.stated, report.notices) == (stated, ())


@pytest.mark.parametrize("cost", [-1, float("nan"), float("inf"), 10**400, "free", True, {}])
def test_a_senseless_cost_is_announced_and_the_counts_are_priced(usd, cost):
    report = anthropic.read({"model": SONNET, "usage": OWN | {"cost": cost}})
    assert (usd(report), announced(report)) == (0.075, ["usage.cost"])


@pytest.mark.parametrize("api", [anthropic, openai])
def test_an_unknown_field_is_announced_once_it_shows_some_use(api):
    idle = {"a": 0, "b": None, "c": "standard", "d": {"e": [0]}, "f": True}
    report = api.read({"usage": OWN | idle | {"dreams": [{"tokens": 7}], "server_tool_use": {"calls": 2}}})
    assert (announced(report), report.tokens) == (["usage.dreams", "usage.server_tool_use.calls"], 21_000)


def test_a_reply_cannot_flood_the_owner_or_move_the_cursor():
    report = openai.read({"usage": {f"\x1b[2J{n}" * 100: 1 for n in range(1000)}})
    assert len(report.notices) == 5
    assert all(notice.text.isprintable() and len(notice.text) < 250 for notice in report.notices)


@pytest.mark.parametrize("api", [anthropic, openai])
@pytest.mark.parametrize("count", [-1, 1.5, 10**13, 10**400, float("nan"), "a secret", True, [1], {"a": 1}])
def test_a_garbage_count_is_refused_by_name_and_not_quoted(api, count):
    with pytest.raises(ValueError, match=r"^usage\.output_tokens is not a count$"):
        api.read({"usage": {"input_tokens": 1, "output_tokens": count}})


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("api", [anthropic, openai])
def test_a_damaged_reply_gives_sound_counts_or_a_value_error(api):
    chance = random.Random(1)
    usage = chat(9, 9, 18, 3, 3, cost=1, is_byok=True, cost_details={"upstream_inference_cost": 1}, speed="fast", **OWN)
    usage["iterations"] = [step("message", OWN, OPUS), step("fallback_message", OWN, SONNET)]
    tools = [{"type": "image_generation", "model": "m"}]
    whole = response(OPENING, PICTURE | {"quality": "low"}, PICTURE | {"svg_usage": SVG}, usage=usage, tools=tools)
    for _ in range(1000):
        reply = deepcopy(whole | {"tool_usage": DRAWN, "service_tier": "flex"})
        for holder, key in chance.sample(list(places(reply)), 2):
            holder[key] = chance.choice([None, 0, -1, 7, 0.5, "", "x", True, [], [1], [[]], {}, {"a": 1}])
        with suppress(ValueError):
            for part in api.read(reply).parts:
                assert all(type(count) is int and count >= 0 for count in part.counts.values())
                assert isinstance(part.model, str | None)
