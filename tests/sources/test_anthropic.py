import pytest

from spend_watchdog.core.ports import Poll
from tests.support import faults
from tests.support.providers import Anthropic, watch
from tests.support.world import moment

MILLION = 1_000_000


@pytest.fixture
def api(world, serve):
    api = Anthropic(lambda: world.now)
    api.buckets_per_page = 1440
    source = api.source(serve(api.server))

    def start(*rules, **options):
        watch(world, source, *rules, **options)
        return world.rule()[1]

    api.start = start
    return api


@pytest.mark.parametrize(
    ("row", "usd"),
    [
        ({"uncached": MILLION, "output_tokens": 100_000}, 4.5),
        ({"cache_read_input_tokens": MILLION}, 0.3),
        ({"short": MILLION}, 3.75),
        ({"long": MILLION}, 6),
        ({"uncached": MILLION, "service_tier": "batch"}, 1.5),
        ({"uncached": MILLION, "service_tier": "priority"}, 3),
        ({"uncached": MILLION, "output_tokens": 100_000, "context_window": "200k-1M"}, 8.25),
        ({"uncached": MILLION, "model": "claude-opus-4-8", "speed": "standard"}, 5),
        ({"uncached": MILLION, "model": "claude-opus-4-8", "speed": "fast"}, 10),
        ({"searches": 100}, 1),
        ({"uncached": MILLION, "cache_creation": None, "server_tool_use": None, "output_tokens": None}, 3),
    ],
    ids=["plain", "read", "5m", "1h", "batch", "priority", "long", "standard", "fast", "searches", "nulls"],
)
def test_usage_is_priced(api, world, row, usd):
    api.use(moment("2026-11-20T11:55Z"), **row)
    assert api.start(at="2026-11-20T12:00Z") == usd
    assert not world.team.alerts


def test_tokens_are_all_four_kinds_of_input_and_the_output(api, world):
    api.use(world.now - 300, 1, short=20, long=300, cache_read_input_tokens=4000, output_tokens=50_000)
    assert api.start("r: {sources: api, tokens: 1m, within: 1h}") == 54_321


def test_an_unknown_model_gets_the_fallback_price_and_one_warning(api, world):
    api.use(world.now - 300, MILLION, model="mystery-9")
    assert api.start() == 30
    world.run(180)
    (warning,) = world.team.texts()
    assert "mystery-9" in warning


def test_charges_carry_key_workspace_and_model(api, world):
    api.use(world.now - 300, MILLION, api_key_id="a", workspace_id="wrkspc_1")
    api.use(world.now - 300, 2 * MILLION, api_key_id="b", workspace_id=None)
    api.start("""
        a: {sources: api, spend: 99, within: 1h, where: {key: a, project: wrkspc_1, model: claude-sonnet-4-5}}
        b: {sources: api, spend: 99, within: 1h, where: {project: default}}
    """)
    assert (world.rule("a")[1], world.rule("b")[1]) == (3, 6)


def test_a_bucket_that_comes_late_and_grows_replaces_itself(api, world):
    api.start("r: {sources: api, spend: 10, within: 1m}")
    api.use(world.now - 300, 2 * MILLION)
    world.run(60)
    assert world.rule() == ("ok", 6)
    api.rows[0][1]["uncached_input_tokens"] = 4 * MILLION
    world.restart()
    assert world.rule() == ("tripped", 12)


def test_a_month_of_history_is_read_once_with_no_bucket_lost_at_a_seam(api, world):
    for at in ("03-01T00:00", "03-01T00:59", "03-01T01:00", "03-09T11:59", "03-09T12:00", "03-10T10:59", "03-10T11:00"):
        api.use(moment(f"2026-{at}Z"), MILLION)
    api.use(moment("2026-02-28T23:59Z"), MILLION)
    assert api.start("r: {sources: api, spend: 1000, per: month}") == 21
    api.server.requests.clear()
    world.run(120)
    assert (world.rule()[1], len(api.server.requests)) == (21, 2)


def test_without_the_fast_mode_beta_it_reads_on_and_says_so(api, world):
    api.server.fault = lambda request: faults.error(400) if request.headers["anthropic-beta"] else None
    api.use(world.now - 300, MILLION)
    assert api.start() == 3
    assert "fast mode" in world.team.texts()[0]


def test_a_row_in_another_shape_is_an_error_and_not_zero(api, world):
    api.use(world.now - 300, MILLION)
    del api.rows[0][1]["uncached_input_tokens"]
    api.start()
    assert "unexpected form" in world.status()["sources"]["api"]["error"]


def test_an_unknown_count_is_announced_once_and_the_rest_still_counts(api, world):
    api.use(world.now - 300, MILLION, server_tool_use={"code_execution_requests": 3})
    assert api.start() == 3
    world.run(180)
    (warning,) = world.team.texts()
    assert "server_tool_use.code_execution_requests" in warning


def test_rows_of_two_regions_are_one_charge_that_can_be_priced_again(api, world):
    for region in ("global", "us"):
        api.use(world.now - 300, MILLION, model="claude-opus-9", inference_geo=region, speed="standard")
    api.start()
    (charge,) = world.config.sources["api"].build(world.config).read(Poll(world.now, world.now - 600, {})).charges
    assert charge.id.endswith("/None/None/claude-opus-9/standard/0-200k/standard")
    assert charge.estimated and sum(part.tokens for part in charge.usage) == charge.tokens == 2 * MILLION
