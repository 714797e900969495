import json
import random
from pathlib import Path

import pytest

from spend_watchdog.clients.keys import Key, KeyTotals, Listing
from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import Poll
from spend_watchdog.core.units import iso
from spend_watchdog.demo.loopback import Response
from spend_watchdog.sources.base.counters import Counter
from spend_watchdog.sources.openrouter import OpenRouterSettings
from tests.support import faults, providers
from tests.support.providers import LiteLLM, OpenRouter, watch

pytestmark = pytest.mark.filterwarnings(providers.SDK_DEPRECATIONS)

DAILY = "r: {sources: api, spend: 100000, per: day}"


def started(provider, world, serve):
    api = provider(lambda: world.now)
    api.url = serve(api.server)
    api.agent = api.add("agent", usage=40)
    api.start = lambda rules=DAILY, secret=None, **more: watch(world, api.source(api.url, secret), rules, **more)

    def total():
        world.run(15)
        return world.rule()[1]

    api.total = total
    return api


@pytest.fixture(params=[OpenRouter, LiteLLM])
def api(request, world, serve):
    return started(request.param, world, serve)


@pytest.fixture
def litellm(world, serve):
    return started(LiteLLM, world, serve)


@pytest.fixture
def openrouter(world, serve):
    return started(OpenRouter, world, serve)


def test_the_first_sight_of_a_key_is_only_a_baseline(api):
    api.start()
    assert api.total() == 0
    api.add("moved here", usage=500)
    api.agent.usage += 0.845
    assert api.total() == 0.845


def test_a_key_created_since_the_last_reading_counts_from_zero(api, world):
    api.start()
    api.add("new", "a new workspace", created=world.now + 5, usage=7)
    assert api.total() == 7
    api.add("listed late", created=world.now - 5, usage=2)
    assert api.total() == 9


def test_a_key_created_while_the_daemon_was_down_counts_from_zero(api, world):
    api.start()
    api.add("new", created=world.now + 600, usage=7)
    world.restart(down_for=3600)
    assert api.total() == 7


def test_an_ordinary_key_watches_itself_under_its_hash(api):
    other = api.add("other")
    api.start(f"r: {{sources: api, spend: 99, per: day, where: {{key: {api.agent.id}}}}}", api.agent.secret)
    api.agent.usage += 2
    other.usage += 5
    assert api.total() == 2


def test_a_long_gap_is_spread_over_it_and_trips_no_short_rule(api, world):
    api.start("burst: {sources: api, spend: 50, within: 10m}\nday: {sources: api, spend: 900, per: day}")
    api.agent.usage += 1440
    world.restart(down_for=86400)
    assert (world.rule("burst"), world.rule("day")) == (("ok", 10), ("warning", 720))


@pytest.mark.parametrize(
    ("totals", "usd"),
    [
        ((4970, 5000), 0),
        ((4000, 4500, 5002), 2),
        ((0, 5000), 0),
        ((0, 0, 4970, 5001), 1),
        ((0, 3, 7), 7),
    ],
    ids=["dip", "slow dip", "false zero", "false zero and dip", "reset"],
)
def test_a_total_that_falls_counts_nothing_twice_even_across_restarts(api, world, totals, usd):
    api.agent.usage = 5000
    api.start("r: {sources: api, spend: 25, per: day, each: key, stop: keys}", target="keys: all")
    for api.agent.usage in totals:
        world.restart(down_for=15)
    assert (api.total(), api.writes) == (usd, [])


def test_a_total_that_stays_a_little_lower_hides_spend_for_ten_minutes_at_most(api, world):
    api.start()
    api.agent.usage = 30
    api.total()
    world.restart(down_for=600)
    api.agent.usage = 31
    assert api.total() == 1


def test_a_memo_of_the_first_release_is_carried_on():
    tally = {"lifetime": 5000, "period": None, "period_ends": None, "created": 1.0}
    memo = {"readings": 7, "read": 100.0, "new since": 50, "listed whole": "abcdef", "key k": {"tally": tally}}
    read = reader(memo)
    assert [read(115 + turn, KeyTotals(total, created=1.0)) for turn, total in enumerate((4970, 5000, 5003))] == [
        0,
        0,
        3,
    ]


@pytest.mark.parametrize("kind", ["lifetime", "period", "period with an end"])
@pytest.mark.parametrize("seed", range(20))
def test_totals_that_dip_reset_and_vanish_never_count_too_much_and_catch_up(seed, kind):
    dice, read, now = random.Random(seed), reader({}), 1000
    total, ends, spent, seen = 5000, 10**6, 0, 0

    def show(amount):
        nonlocal now, seen
        now += 15
        tally = KeyTotals(amount) if kind == "lifetime" else KeyTotals(None, amount, ends if "end" in kind else None)
        seen += read(now, None if amount is None else tally)
        assert seen <= spent

    show(total)
    for _ in range(60):
        fault = dice.choice(["none", "dip", "zero", "vanish", "reset"])
        if fault == "reset" and total > 1000:
            total, ends = 0, ends + 1
            show(total)
        for _ in range(dice.randint(1, 4)):
            show({"dip": round(total * dice.uniform(0.6, 1)), "zero": 0, "vanish": None}.get(fault, total))
        usd = dice.randint(1, 400)
        total, spent = total + usd, spent + usd
        show(total)
        assert seen == spent


def reader(memo):
    """Reads one key's tally, or its absence, and gives the new spend. The memo passes through JSON, as in the store."""
    settings = OpenRouterSettings(type="openrouter", api_key="sk-dummy-0123456789")

    def read(now, tally):
        source = settings.build(Config(None, Path(), {}, {}))
        source._account.keys = lambda: Listing([Key("k", tally=tally)] if tally else [])
        reading = source.read(Poll(now, 0, {name: value for name, value in memo.items() if value is not None}))
        memo.update(json.loads(json.dumps(reading.memo)))
        return sum(charge.usd for charge in reading.charges)

    return read


def test_a_key_that_one_listing_leaves_out_loses_and_doubles_nothing(api, world):
    api.start("r: {sources: api, spend: 1000, within: 1m}")
    api.agent.deleted = True
    world.run(285)
    api.agent.deleted = False
    api.agent.usage += 10
    assert api.total() == 2  # A fifth of the five minutes.


def test_a_clock_that_steps_back_loses_nothing(api, world):
    api.start()
    for _ in range(3):
        api.agent.usage += 1
        api.total()
        world.runtime.step_clock(-15)
    assert api.total() == 3


def test_the_alert_names_the_key(api, world):
    api.start("r: {sources: api, spend: 5, within: 10m, each: key}")
    api.agent.usage += 6
    api.total()
    assert "tripped for key agent:" in world.team.texts("critical")[0]


@pytest.mark.parametrize("seed", range(2))
def test_any_mix_of_spend_new_keys_errors_and_crashes_adds_up(api, world, seed):
    dice, spent = random.Random(seed), 0
    api.page_size = 100
    api.start()
    for turn in range(25):
        action = dice.choice(["spend", "spend", "new", "poll", "error", "crash"])
        if action in ("spend", "new"):
            key = api.add(f"k{turn}", created=world.now) if action == "new" else dice.choice(api.live())
            key.usage += (usd := dice.randint(1, 99))
            spent += usd
        elif action == "crash":
            world.restart(down_for=dice.choice([0, 600]))
        else:
            api.server.fail_first(*[faults.error(500)] * (action == "error"))
            world.run(15)
    world.run(120)
    assert api.total() == spent


def test_spend_on_the_owners_own_provider_keys_counts_too(openrouter):
    openrouter.start()
    openrouter.agent.extra = {"byok_usage": 3}
    assert openrouter.total() == 3


def test_a_workspace_that_fails_is_reported_and_caught_up_with(openrouter, world):
    api = openrouter
    far = api.add("far", "second")
    api.start()
    api.server.fault = lambda request: faults.error(500) if request.query.get("workspace_id") == ["second"] else None
    api.agent.usage += 1
    far.usage += 2
    api.add("new", "second", created=world.now + 1, usage=4)
    world.run(180)
    assert api.total() == 1
    assert "workspace second is unread" in world.status()["sources"]["api"]["error"]
    api.server.fault = lambda request: None
    assert api.total() == 7


def test_a_management_key_confined_to_one_workspace_reads_that(openrouter):
    openrouter.server.fault = lambda request: faults.error(403) if "workspaces" in request.path else None
    openrouter.start()
    openrouter.agent.usage += 1
    assert openrouter.total() == 1


def test_a_counter_that_resets_still_trips_and_only_that_key_is_blocked(litellm, world):
    litellm.add("other", usage=9)
    litellm.agent.usage = 0
    litellm.start("r: {sources: api, spend: 10, per: day, each: key, stop: keys}", target="keys: all")
    for litellm.agent.usage in (8, 0, 3):
        litellm.total()
    assert world.rule() == ("tripped", 11)
    assert litellm.writes == [("agent", {"off": True})]


@pytest.mark.parametrize(
    ("ended", "reads", "usd"),
    [(True, 3, 3), (True, 45, 45), (False, 3, 3), (False, 45, 5)],
    ids=["reset", "reset and overtaken", "reset early", "budget edited"],
)
def test_a_total_counts_whole_when_the_proxy_shows_a_reset(litellm, world, ended, reads, usd):
    litellm.agent.extra = {"budget_reset_at": iso(world.now + (10 if ended else 5000))}
    litellm.start()
    litellm.agent.usage, litellm.agent.extra = reads, {"budget_reset_at": iso(world.now + 9000)}
    assert litellm.total() == usd


def test_a_dip_while_a_budget_is_edited_is_no_reset(litellm, world):
    litellm.agent.extra = {"budget_reset_at": iso(world.now + 5000)}
    litellm.start()
    litellm.agent.usage, litellm.agent.extra = 39, {"budget_reset_at": iso(world.now + 9000)}
    assert litellm.total() == 0


def test_a_stale_copy_of_the_last_period_counts_nothing(litellm, world):
    last, this = ({"spend": usd, "budget_reset_at": iso(world.now + ends)} for usd, ends in ((40, 10), (3, 9000)))
    litellm.agent.extra = last
    litellm.start()
    for litellm.agent.extra in (this, last, this):
        assert litellm.total() == 3


def test_a_newer_proxys_lifetime_total_sees_through_resets(litellm):
    litellm.start()
    for spend, lifetime, usd in [(40, 0, 0), (42, 2, 2), (1, 9, 9), (500, 9, 9)]:
        litellm.agent.usage, litellm.agent.extra = spend, {"total_spend": lifetime}
        assert litellm.total() == usd


def test_a_regenerated_key_does_not_count_its_past_again(litellm, world):
    litellm.start()
    young = litellm.add("young", created=world.now + 1, usage=8)
    assert litellm.total() == 8
    young.deleted = True
    litellm.add("young again", created=young.created, usage=8)
    assert litellm.total() == 8


@pytest.mark.parametrize(("role", "usd"), [("internal_user", 1), ("proxy_admin_viewer", 3), ("proxy_admin", 3)])
def test_a_virtual_key_watches_the_others_only_if_it_is_an_admins(litellm, role, usd):
    other = litellm.add("other")
    litellm.roles["agent"] = role
    litellm.start(secret=litellm.agent.secret)
    litellm.agent.usage += 1
    other.usage += 2
    assert litellm.total() == usd


@pytest.mark.parametrize(
    ("role", "usd", "said"),
    [("proxy_admin", 3, []), ("internal_user", 1, ["it watches 1 key: api_key itself, and no other"])],
)
def test_a_key_that_may_not_ask_for_its_role_sees_all_if_an_admins_or_says_how_few(litellm, world, role, usd, said):
    other = litellm.add("other")
    litellm.roles["agent"] = role
    litellm.server.fault = lambda request: faults.error(403) if request.path == "/user/info" else None
    litellm.start(secret=litellm.agent.secret)
    litellm.agent.usage += 1
    other.usage += 2
    assert litellm.total() == usd
    source = world.config.sources["api"].build(world.config)
    source.read(Poll(world.now, 0, {}))
    assert [text for _, text in source.probe()] == said


def test_a_virtual_key_that_its_own_listing_leaves_out_is_not_taken_for_the_master(litellm):
    litellm.roles["agent"] = "internal_user"
    litellm.server.fault = lambda request: Response({"keys": []}) if request.path == "/key/list" else None
    litellm.start(secret=litellm.agent.secret)
    litellm.agent.usage += 1
    assert litellm.total() == 1


def test_a_master_key_refused_once_is_not_taken_for_an_ordinary_one(litellm, world):
    litellm.server.fail_first(faults.error(401))
    litellm.start()
    assert "401" in world.status()["sources"]["api"]["error"]
    litellm.total()
    litellm.agent.usage += 1
    assert litellm.total() == 1


def test_an_admins_key_with_no_user_watches_keys_that_come_later(litellm, world):
    litellm.roles["agent"] = "proxy_admin"
    litellm.server.fault = lambda request: faults.error(404) if request.path == "/user/info" else None
    litellm.start(secret=litellm.agent.secret)
    litellm.add("later", created=world.now + 1, usage=2)
    assert litellm.total() == 2


def test_a_virtual_key_needs_no_route_but_its_own(litellm):
    litellm.server.fault = lambda request: None if request.path == "/key/info" else faults.error(404)
    litellm.start(secret=litellm.agent.secret)
    litellm.agent.usage += 1
    assert litellm.total() == 1


def test_a_reset_between_an_unused_keys_first_two_readings_hides_nothing(litellm):
    litellm.agent.extra = {"spend": 0, "total_spend": 0}
    litellm.start()
    litellm.agent.extra = {"spend": 3, "total_spend": 11}
    assert litellm.total() == 11


def test_a_key_with_no_date_is_new_only_to_the_same_accounts_listing(litellm):
    litellm.add("old", usage=500, extra={"created_at": None})
    litellm.start(secret=litellm.agent.secret)
    litellm.start()
    assert litellm.total() == 0
    litellm.add("new", usage=7, extra={"created_at": None})
    assert litellm.total() == 7


def test_a_management_key_that_may_not_ask_about_itself_still_lists(openrouter):
    openrouter.server.fault = lambda request: faults.error(401) if request.path.endswith("/key") else None
    openrouter.start()
    openrouter.agent.usage += 1
    assert openrouter.total() == 1


@pytest.mark.parametrize(
    ("totals", "step", "spent"),
    [((2000, 2001, 5001), 15, 1), ((0, 1, 5001), 15, 1), ((0, 2000, 4000, 6000), 15, 6000), ((0, 1, 5001), 600, 5001)],
)
def test_a_wrong_low_total_that_rises_for_a_while_is_no_spend_when_it_comes_back(totals, step, spent):
    counter, counted = Counter(5000), 0
    for number, total in enumerate(totals):
        counter, usd = counter.advance(total, number * step)
        counted += usd
    assert counted == spent
