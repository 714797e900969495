"""Which price a call gets, and how good a guess is."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from genai_prices import Usage as LibraryUsage
from genai_prices.data_units import unit_data

from spend_watchdog.clients import price_list
from spend_watchdog.clients.prices import Pricer
from spend_watchdog.config.settings import Config, ModelPrice
from spend_watchdog.core.usage import Usage
from tests.support.world import moment

NOW = moment("2026-12-20T12:00Z")
STEP = {"input_tokens": 100_000, "cache_read_tokens": 100_000, "output_tokens": 1_000}
CODING = {"input_tokens": 64_000, "cache_read_tokens": 60_000, "cache_write_tokens": 3_000, "output_tokens": 1_000}
BUNDLED = price_list.price_list(None)


def pricer(prices="{}", saved=None):
    own = {name: ModelPrice(**price) for name, price in yaml.load(prices, yaml.BaseLoader).items()}
    return Pricer(Config(None, Path(), {}, {}, prices=own, price_list=saved))


def cost(model, counts=STEP, prices="{}", provider=None, variant=(), **figures):
    return pricer(prices).cost([Usage(model, counts, provider, variant)], NOW, **figures)


def twenty_steps(model, **options):
    return 20 * cost(model, **options).usd / 1e6


def test_a_new_point_release_costs_what_the_last_one_did():
    assert cost("claude-opus-5-6", CODING).usd == 1_000 * 4 + 60_000 * 0.2 + 3_000 * 5 + 1_000 * 20


@pytest.mark.parametrize(
    "model", ["codex-auto-review", "never-heard-of-it", None, "x" * 10**6], ids=lambda m: str(m)[:20]
)
def test_every_guess_keeps_a_cache_discount_and_its_usage(model):
    assert 0 < twenty_steps(model) < 10
    assert cost(model).usage == (Usage(model, STEP),)


@pytest.mark.parametrize(
    ("model", "usd"),
    [
        ("global.anthropic.claude-sonnet-4-5-20250929-v1:0", 0.9),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 0.99),  # Bedrock's regional price is a tenth higher.
        ("us-gov.anthropic.claude-sonnet-4-5-20250929-v1:0", 0.99),
        ("arn:aws:bedrock:us-east-1:1:inference-profile/global.anthropic.claude-sonnet-4-5-20250929-v1:0", 0.9),
        ("bedrock/global.anthropic.claude-sonnet-4-5-20250929-v1:0", 0.9),
        ("anthropic/claude-sonnet-4.5", 0.9),
        ("openrouter/anthropic/claude-sonnet-4.5:nitro", 0.9),
        ("vertex_ai/claude-sonnet-4-5@20250929", 0.9),
        (" Claude-Sonnet-4-5[1m]", 0.9),
        ("ft:gpt-4o-mini-2024-07-18:acme::a1b2", 0.624),
    ],
)
def test_a_model_is_found_under_any_of_its_names(model, usd):
    assert (twenty_steps(model), cost(model).guesses) == (pytest.approx(usd), ())


def test_a_fine_tuned_model_that_is_not_listed_is_guessed_from_its_base():
    assert "the price of gpt-4.1-mini." in cost("ft:gpt-4.1-mini-2025-04-14:acme::a1b2").guesses[0].text


def test_a_provider_that_does_not_list_a_model_gets_its_makers_price():
    assert cost("us.anthropic.claude-v1", provider="groq").guesses == ()
    assert cost("gpt-5", provider="aws") == cost("gpt-5")


def test_the_order_is_own_then_stated_then_listed_then_logged_then_guessed():
    own = "gpt-5: {input: 0, output: 1}"
    assert cost("gpt-5", prices=own, stated=7, logged=9).usd == 1_000
    assert cost("gpt-5", {}, prices=own, stated=7).usd == 7  # There is nothing for the price to apply to.
    assert cost("gpt-5.1", prices=own, stated=7, logged=9).usd == 7
    assert cost("gpt-5", stated=0).usd == 0
    assert cost("gpt-5", logged=9).usd == 22_500
    assert cost("gpt-9", logged=9) == (9, (), ())
    star = '"*": {input: 10, output: 1000}'
    assert cost("gpt-9", prices=star).usd == cost("gpt-9").usd
    assert cost("mystery", prices=star).usd == 1_100_000
    assert cost("mystery", prices=star, stated=7).usd == 7


@pytest.mark.parametrize(
    ("model", "price", "rates"),
    [
        ("claude-sonnet-4-6", "", (1, 12.5, 20)),
        ("claude-opus-5-6", "", (0.5, 12.5, 20)),
        ("claude-opus-5-6", ", cache_write: 20", (0.5, 20, 32)),
        ("claude-opus-5-6", ", cache_read: 2, cache_write: 3, cache_write_1h: 4", (2, 3, 4)),
        ("mystery", "", (1, 10, 10)),
    ],
)
def test_a_cache_price_that_is_left_out_keeps_the_ratio_of_the_model_or_its_family(model, price, rates):
    parts = (["cache_read_tokens"], ["cache_write_tokens"], ["cache_write_tokens", "cache_write_1h_tokens"])
    prices = f"{model}: {{input: 10, output: 50{price}}}"
    costs = [cost(f"anthropic/{model}", dict.fromkeys(["input_tokens", *part], 10**6), prices) for part in parts]
    assert costs == [(rate * 10**6, (), ()) for rate in rates]


@pytest.mark.parametrize("model", ["claude-opus-5-6", "gpt-9-pro", 'my: "odd" {name}#1', "ft:gpt-4.1:a::b"])
def test_the_warning_ends_with_lines_that_can_be_pasted(model):
    guess = cost(model, CODING)
    pasted = "prices: " + guess.guesses[0].text.partition(" prices: ")[2]
    assert cost(model, CODING, yaml.safe_dump(yaml.safe_load(pasted)["prices"])) == (guess.usd, (), ())


@pytest.mark.parametrize(("tier", "times"), [("flex-tier", 0.5), ("flex", 0.5), ("Priority_Tier", 2), ("batch", 0.5)])
def test_a_service_tier_has_its_price_however_it_is_spelt(tier, times):
    assert cost("gpt-5", variant=(("service_tier", tier),)).usd == cost("gpt-5").usd * times


@pytest.mark.parametrize("unit", sorted({*unit_data, "holograms"} - {"requests"}))
def test_no_unit_is_free(unit):
    for model in ("gpt-5", "claude-sonnet-4-6", "whisper-1", "mystery"):
        assert cost(model, {unit: 1000}).usd > 0, model


def test_listed_prices_are_what_the_library_itself_works_out():
    counts = CODING | {"cache_write_1h_tokens": 500, "input_audio_tokens": 700, "cache_audio_read_tokens": 200}
    counts |= {"output_image_tokens": 100, "output_reasoning_tokens": 300}
    for provider, model in makers_models():
        if BUNDLED.find(model.id, provider.id) is model and BUNDLED.step_cost(model, price_list.utc(NOW)):
            for size in (64_000, 300_000):
                usage = counts | {"input_tokens": size}
                true = model.get_prices(price_list.utc(NOW)).calc_price(LibraryUsage(**usage))["total_price"]
                assert cost(model.id, usage, provider=provider.id).usd == pytest.approx(true * 10**6, abs=1), model.id


def makers_models():
    makers = [provider for provider in BUNDLED.providers if provider.id in ("anthropic", "openai", "google")]
    return [(maker, model) for maker in makers for model in maker.models if maker.model_match.is_match(model.id)]


def test_a_model_taken_out_of_the_list_costs_half_to_four_times_the_truth_or_is_named_in_the_docs(tmp_path):
    outliers = {}
    for _, model in makers_models():
        if model.deprecated or "cache_read_tokens" not in BUNDLED.tiers(model, price_list.utc(NOW))[-1][1]:
            continue
        rest = [replace(p, models=[m for m in p.models if m.id != model.id]) for p in BUNDLED.providers]
        price_list.use(tmp_path, price_list.PriceList(rest, unit_data))
        times = pricer(saved=tmp_path).cost([Usage(model.id, CODING)], NOW).usd / cost(model.id, CODING).usd
        if not 0.5 <= times <= 4:
            outliers[model.id] = f"{times:.2f}"
    page = (Path(__file__).parents[2] / "docs/prices.md").read_text()
    assert outliers == dict(re.findall(r"(?m)^\| `(\S+)` \| ([\d.]+) \|", page))
