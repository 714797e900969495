import json
from collections import defaultdict
from email.utils import formatdate

import openai.types.admin.organization as sdk
import pytest

from spend_watchdog.demo.loopback import Response
from spend_watchdog.demo.standins import OpenAIStandIn, fast_loop_row
from spend_watchdog.sources.openai.usage import KINDS
from tests.support import faults
from tests.support.world import PARTS, moment

HOURLY = "r: {sources: api, spend: 100000, within: 1h}"


class Usage(OpenAIStandIn):
    """Also serves any rows that a test adds, and holds every page to the SDK's types."""

    def __init__(self, now):
        super().__init__(now)
        self.extra = defaultdict(list)

    def add(self, at, kind="completions", **row):
        name = {"web_search_calls": "web_searches", "file_search_calls": "file_searches"}.get(kind, kind)
        self.extra[kind].append((at, {"object": f"organization.usage.{name}.result", **row}))

    def rows(self, kind, width):
        rows = super().rows(kind, width)
        for at, row in self.extra[kind]:
            rows.setdefault(int(at // width * width), []).append(row)
        return rows

    def usage_page(self, kind, query):
        page = super().usage_page(kind, query)
        type_ = getattr(sdk, f"Usage{kind.title().replace('_', '')}Response")
        type_.model_validate_json(json.dumps(page), strict=True, extra="forbid")
        return page


@pytest.fixture
def api(world, serve):
    usage = Usage(lambda: world.now)
    server = usage.server = faults.Flaky(lambda request: usage(request)._replace(headers={"Date": ""}))
    real = f'sk-admin-secret, base_url: "{serve(server)}/v1", every: 1m'

    def watch(rules=HOURLY, extra="", **options):
        world.configure(rules, PARTS.replace("scripted, every: 10s", real) + extra, real=["api"], **options)
        return world.rule()[1]

    usage.watch = watch
    return usage


def tokens(input, output=0, requests=1, **more):
    return {"input_tokens": input, "output_tokens": output, "num_model_requests": requests, **more}


@pytest.mark.parametrize(
    ("row", "usd"),
    [
        (tokens(80_000, 1500, model="gpt-4-turbo-2024-04-09"), 0.845),
        (tokens(80_000, 1500, model="gpt-4-turbo", batch=True), 0.4225),
        (tokens(100_000, model="gpt-5.4", input_cached_tokens=80_000), 0.07),
        (tokens(9000, 300, 2, model="gpt-5.6-sol", input_cached_tokens=6000, input_cache_write_tokens=1000), 0.02825),
        (tokens(100_000, model="gpt-5.4", service_tier="flex"), 0.125),
        (tokens(1_000_000, requests=10, model="gpt-5.4"), 2.5),
        (tokens(1_000_000, requests=2, model="gpt-5.4"), 5),
        (tokens(1000, 1000, model="gpt-realtime", input_audio_tokens=500, output_audio_tokens=1000), 0.082),
    ],
    ids=["plain", "batch", "cache read", "cache write", "tier", "many short", "few long", "audio"],
)
def test_completions_are_priced(api, world, row, usd):
    api.add(moment("2026-12-20T11:55Z"), **row)
    assert api.watch(at="2026-12-20T12:00Z") == usd
    assert not world.team.alerts


@pytest.mark.parametrize(
    ("kind", "row", "usd", "announced"),
    [
        ("completions", tokens(1_000_000, model="mystery-9"), 30, "mystery-9"),
        ("decisions", tokens(100_000, model="gpt-5.4"), 0.25, None),
        ("embeddings", {"input_tokens": 10**6, "num_model_requests": 9, "model": "text-embedding-3-small"}, 0.02, None),
        ("images", {"images": 10, "num_model_requests": 10, "model": "dall-e-3"}, 1.2, "dall-e-3 images"),
        ("audio_speeches", {"characters": 10**6, "num_model_requests": 9, "model": "tts-1"}, 15, None),
        ("audio_speeches", {"characters": 10**6, "num_model_requests": 9, "model": "gpt-4o-mini-tts"}, 30, "mini-tts"),
        ("audio_transcriptions", {"seconds": 3600, "num_model_requests": 1, "model": "whisper-1"}, 0.36, None),
        ("web_search_calls", {"num_requests": 100, "num_model_requests": 5, "model": "gpt-5.4"}, 1, None),
        ("file_search_calls", {"num_requests": 1000}, 2.5, None),
        ("code_interpreter_sessions", {"num_sessions": 10}, 0.3, "code interpreter"),
        ("vector_stores", {"usage_bytes": 1440 * 2**30}, 0.1, None),
    ],
)
def test_every_kind_costs_money_and_a_guess_is_announced(api, world, kind, row, usd, announced):
    api.add(world.now - 300, kind, **row)
    assert api.watch() == usd
    assert [announced in text for text in world.team.texts()] == ([True] if announced else [])


def test_the_configs_price_wins_also_under_a_dated_name(api, world):
    api.add(world.now - 300, **tokens(1_000_000, model="gpt-4-turbo-2024-04-09"))
    assert api.watch(extra="prices: {gpt-4-turbo: {input: 1, output: 2}}") == 1


def test_a_revised_bucket_replaces_even_when_its_rows_are_regrouped(api, world):
    api.add(world.now - 3000, **fast_loop_row(10) | {"api_key_id": None})
    assert api.watch() == 8.45
    api.extra.clear()
    api.add(world.now - 3000, **fast_loop_row(12))
    world.run(60)
    world.restart()
    assert world.rule()[1] == 10.14


def test_history_reaches_as_far_as_the_longest_rule_and_is_fetched_once(api, world):
    api.calls += [moment(t) for t in ("2026-02-28T18:29Z", "2026-02-28T18:31Z", "2026-03-05T03:00Z", "01:00", "11:58")]
    assert api.watch() == 0.845
    parts = PARTS.replace("UTC", "Asia/Kolkata").replace("scripted, every: 10s", "x, base_url: URL, every: 1m")
    parts = parts.replace("URL", world.config.sources["api"].base_url)
    world.configure("r: {sources: api, spend: 100, per: month}", parts, real=["api"])
    world.run(300)
    assert world.rule()[1] == 3.38
    api.server.requests.clear()
    world.restart()
    world.run(300)
    assert world.rule()[1] == 3.38
    assert min(int(request.query["start_time"][0]) for request in api.server.requests) >= moment("11:00")


def test_spend_during_downtime_is_read_through_every_page(api, world):
    api.watch("r: {sources: api, spend: 100, per: month}")
    api.calls += [world.now + 3600 * hours for hours in range(1, 60)]
    world.restart(down_for=3 * 86400)
    assert world.rule()[1] == pytest.approx(59 * 0.845)
    assert any("page" in request.query for request in api.server.requests)


def test_rare_kinds_are_polled_less_often_until_they_are_used(api, world):
    api.add(world.now - 300, "file_search_calls", num_requests=1)
    api.watch()
    api.server.requests.clear()
    world.run(600)
    paths = [request.path.rpartition("/")[2] for request in api.server.requests]
    often = {"completions": 10, "file_search_calls": 10}
    assert {kind: paths.count(kind) for kind in KINDS} == dict.fromkeys(KINDS, 2) | often


def test_a_rare_kind_that_fails_is_reported_while_the_rest_is_read(api, world):
    api.calls.append(world.now - 100)
    api.add(world.now - 300, "file_search_calls", num_requests=400)
    api.server.fault = lambda request: faults.error(500) if "images" in request.path else None
    assert api.watch() == 1.845
    world.run(360)
    assert "images usage is unread" in world.status()["sources"]["api"]["error"]
    assert len(world.team.texts("warning")) == 1


def test_a_rate_limit_on_rare_kinds_does_not_slow_completions(api, world):
    api.server.fault = lambda request: None if "completions" in request.path else faults.error(429, Retry_After="600")
    api.watch()
    api.server.requests.clear()
    world.run(540)
    assert [request.path.rpartition("/")[2] for request in api.server.requests] == ["completions"] * 9
    assert "429" in world.status()["sources"]["api"]["error"]


def half_read(request):
    page = {"data": [{"start_time": 1773143880, "end_time": 1773143940, "results": []}], "has_more": True}
    return faults.error(502) if "page" in request.query else Response(page | {"next_page": "2"})


@pytest.mark.parametrize(
    ("fault", "said", "state"),
    [
        (lambda _: Response({"error": {"message": "Bad key sk-admin-secret"}}, 401), "401: Bad key ****", "blind"),
        (lambda _: Response({"error": "Missing scopes: api.usage.read"}, 403), "403: Missing scopes", "blind"),
        (lambda _: faults.error(429, Retry_After="90"), "429", "ok"),
        (lambda _: faults.error(503), "503", "ok"),
        (lambda _: faults.HTML, "an HTML page", "ok"),
        (lambda _: Response({}), "unexpected form: data", "ok"),
        (lambda _: Response(b'{"data": [', headers={"Content-Length": "99"}), "connection to OpenAI failed", "ok"),
        (lambda _: Response({"data": [], "has_more": True, "next_page": "again"}), "more pages", "ok"),
        (half_read, "502", "ok"),
    ],
)
def test_a_failing_provider_shows_why_and_the_last_figures_stand(api, world, fault, said, state):
    api.calls.append(world.now - 100)
    api.watch()
    api.server.fault = fault
    world.run(60)
    source = world.status()["sources"]["api"]
    assert said in source["error"]
    assert (source["state"], world.rule()[1]) == (state, 0.845)
    api.server.fault = lambda request: None
    world.run(120)
    assert world.status()["sources"]["api"]["error"] is None


def test_a_host_clock_an_hour_ahead_hides_no_burst(api, world):
    api.watch("r: {sources: api, spend: 50, within: 10m}")
    world.runtime.step_clock(3600)
    api.now = lambda: world.now - 3600
    api.server.fault = lambda request: api(request)._replace(headers={"Date": formatdate(api.now(), usegmt=True)})
    world.run(120)
    api.calls += [api.now()] * 60
    world.run(60)
    assert world.rule() == ("tripped", 50.7)


def test_a_host_clock_an_hour_behind_neither_hides_nor_invents_a_burst(api, world):
    api.watch("r: {sources: api, spend: 50, within: 10m}")
    api.calls += [world.now - 60 * minute - 1 for minute in range(59)] * 2
    world.runtime.step_clock(-3600)
    api.now = lambda: world.now + 3600
    world.run(120)
    assert world.rule() == ("ok", 16.9)
    api.calls += [api.now()] * 60
    world.run(60)
    assert world.rule()[0] == "tripped"


def test_a_count_with_no_known_price_is_announced_and_the_rest_still_counts(api, world):
    written = {"input_cache_write_tokens": 1000, "input_cache_write_12h_tokens": 1000, "input_uncached_tokens": 79_000}
    api.add(world.now - 300, **tokens(80_000, 1500, model="gpt-4-turbo", **written))
    assert api.watch() == 0.845
    (warning,) = world.team.texts()
    assert "completions.input_cache_write_12h_tokens" in warning
