"""`update_prices`, against a server on loopback."""

import json
import time
from functools import cache

import pytest
from genai_prices.update_prices import DEFAULT_UPDATE_URL

from spend_watchdog.clients.price_list import price_list, utc
from spend_watchdog.clients.price_updates import vetted
from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load, load_for_exec
from spend_watchdog.core.errors import Failure
from spend_watchdog.demo.loopback import Response

CONFIG = """
    sources: {usage: {type: usage-log, path: usage.jsonl}}
    rules: {day: {sources: usage, spend: 1000, within: 1d}}
    update_prices: %s
"""
NOW = utc(time.time())


@cache
def bundled_as_json():
    def entry(model):
        listed = vars(model.get_prices(NOW)).items()
        prices = {key: price for key, price in listed if price is not None}
        return {"id": model.id, "match": {"equals": model.id}, "prices": prices}

    providers = [
        {"id": p.id, "name": p.name, "api_pattern": p.api_pattern, "models": list(map(entry, p.models))}
        for p in price_list(None).providers
    ]
    return json.dumps(providers, default=lambda value: getattr(value, "__dict__", None) or float(value))


def published(change=lambda models: None, provider="openai"):
    """The bundled list with one more model, after `change` has had the provider's models by id."""
    providers = {provider["id"]: provider for provider in json.loads(bundled_as_json())}
    new = {"id": "mystery", "match": {"equals": "mystery"}, "prices": {"input_mtok": 2, "output_mtok": 10}}
    providers["openai"]["models"].append(new)
    models = {model["id"]: model for model in providers[provider]["models"]}
    change(models)
    providers[provider]["models"] = list(models.values())
    return json.dumps({"units": {}, "providers": list(providers.values())}).encode()


def test_a_new_list_corrects_estimates_and_outlives_a_bad_one_and_the_daemon(host, serve):
    answer = [Response(b"", 503)]
    host.configure(CONFIG % serve(lambda request: answer[0]))
    host.spend(0, model="mystery", input_tokens=10**6)
    host.start()
    seen = host.until(lambda seen: "HTTP 503" in str(seen["warnings"]) and seen["rules"]["day"]["value"])
    assert (host.json()["rules"]["day"]["value"], seen["faults"]) == (30, [])
    answer[0] = Response(published())
    host.crash()
    host.start()
    host.until(lambda seen: "price" not in str(seen["warnings"]))
    assert host.json()["rules"]["day"]["value"] == 2
    answer[0] = Response(published(dict.clear))
    host.crash()
    host.start()
    host.until(lambda seen: "loses models" in str(seen["warnings"]))
    host.crash()
    host.spend(0, model="mystery", input_tokens=10**6)
    assert host.json("check")["rules"]["day"]["value"] == 4
    assert load_for_exec(host.config).price_list.read_bytes() == published()


def priced(**prices):
    return lambda models: models["gpt-5"]["prices"].update(prices)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (lambda: b"<html>Sign in to the Wi-Fi</html>", "not a price list"),
        (lambda: published()[:5000], "not a price list"),
        (lambda: b'{"error": 1}', "not a price list"),
        (lambda: b"[]", "loses models"),
        (lambda: published(dict.clear, "anthropic"), "loses models: claude"),
        (lambda: published(priced(input_mtok=1250)), "10 times or more: gpt-5"),
        (lambda: published(priced(output_mtok=0)), "10 times or more: gpt-5"),
        (lambda: published(priced(cache_read_mtok=125)), "10 times or more: gpt-5"),
        (lambda: published(priced(cache_read_mtok=-1)), "cannot be used"),
        (lambda: published(lambda models: models["gpt-5"].update(match={"regex": "("})), "cannot be used"),
    ],
)
def test_a_bad_list_is_refused_with_the_reason(text, reason):
    with pytest.raises(Failure, match=reason):
        vetted(text(), price_list(None), NOW)


def test_a_price_cut_is_taken_and_a_retired_model_keeps_its_bundled_price():
    def change(models):
        priced(input_mtok=0.25)(models)
        del models["o1-pro"]

    newer = vetted(published(change), price_list(None), NOW)
    assert newer.tiers(newer.find("gpt-5"), NOW)[0][1]["input_tokens"] == 0.25
    assert newer.find("o1-pro") is price_list(None).find("o1-pro")


def test_a_saved_list_that_is_damaged_gives_the_bundled_one_and_a_warning(tmp_path, caplog):
    (tmp_path / "prices.json").write_text("[{")
    assert price_list(tmp_path / "prices.json") is price_list(None)
    assert "the bundled prices are used" in caplog.text


def test_update_prices_is_true_or_false_or_a_url(host):
    for typed, url in (("yes", DEFAULT_UPDATE_URL), ("False", None), ("http://127.0.0.1:1/p", "http://127.0.0.1:1/p")):
        host.configure(CONFIG % typed)
        assert load(host.config).update_prices == url
    host.configure(CONFIG % "daily")
    with pytest.raises(ConfigError, match="must be true, false or the URL"):
        load(host.config)
