import random
from email.utils import formatdate

import pytest

from spend_watchdog.core.ports import Poll
from spend_watchdog.sources.base import spend_logs
from tests.support import faults
from tests.support.providers import LiteLLM, watch

WEEK = "r: {sources: api, spend: 100000, within: 7d}"


@pytest.fixture
def proxy(world, serve):
    proxy = LiteLLM(lambda: world.now)
    proxy.calls, proxy.agent, url = [], proxy.add("agent", usage=40), serve(proxy.server)
    proxy.start = lambda rules=WEEK, secret=None, **more: watch(world, proxy.source(url, secret), rules, **more)

    def call(usd, key=proxy.agent, **fields):
        world.run(1)
        proxy.log(key, usd, **fields)
        proxy.spend(key, usd)

    def total(rule="r"):
        world.run(15, tick=15)
        return pytest.approx(world.rule(rule)[1], abs=1e-4)

    proxy.call, proxy.total = call, total
    return proxy


def test_a_first_reading_has_the_history_and_a_restart_adds_nothing(proxy, world):
    for number in range(250):
        proxy.log(proxy.agent, 0.1, ago=number * 600)
    proxy.log(proxy.agent, 500, ago=9 * 86400)
    proxy.start()
    assert proxy.total() == 25
    world.restart()
    assert (proxy.total(), world.status()["warnings"]) == (25, [])


def test_a_short_lived_key_and_the_master_key_are_seen_by_team_and_model(proxy, world):
    proxy.start(
        f"{WEEK}\nred: {{sources: api, tokens: 1000000, within: 1h, where: {{team: red, model: big}}}}"
        "\neach: {sources: api, spend: 5, within: 1h, each: key}"
    )
    brief = proxy.add("brief", created=world.now)
    proxy.call(6, brief, team_id="red", model="big")
    proxy.log(None, 2)
    proxy.log(proxy.agent, 0, status="failure", team_id="red", model="big")
    brief.deleted = True
    assert (proxy.total(), proxy.total("red")) == (8, 1000)
    assert [incident["each"] for incident in world.incidents()] == [brief.id]
    assert "brief" in world.team.texts("critical")[0]


def test_going_from_totals_to_logs_and_back_counts_each_call_once(proxy, world):
    logged, proxy.calls = proxy.calls, None
    proxy.start()
    proxy.spend(proxy.agent, 3)
    assert proxy.total() == 3
    proxy.calls = logged
    proxy.log(proxy.agent, 3, ago=10)
    proxy.log(proxy.agent, 1, ago=1)  # Made before that reading, but not yet in its totals.
    proxy.spend(proxy.agent, 1)
    proxy.call(5)
    world.restart()
    assert proxy.total() == 9
    proxy.spend(proxy.agent, 7)
    assert proxy.total() == 16


def test_a_state_of_the_first_release_goes_on_from_its_last_totals(proxy, world):
    logged, proxy.calls = proxy.calls, None
    proxy.start()
    proxy.spend(proxy.agent, 3)
    assert proxy.total() == 3
    world.store.db.execute("DELETE FROM memos WHERE key = 'spend logs'")
    world.store.db.commit()
    proxy.calls = logged
    proxy.log(proxy.agent, 3, ago=10)
    proxy.call(5)
    world.restart(down_for=3600)
    assert proxy.total() == 8


@pytest.mark.parametrize("seed", range(3))
def test_whichever_of_a_row_and_its_total_comes_first_or_never_the_call_counts_once(proxy, world, seed):
    chance, keys, waiting, true = random.Random(seed), [proxy.agent, proxy.add("other")], [], 0
    proxy.start()
    for _ in range(15):
        world.run(1)
        key, usd, ended = chance.choice(keys), chance.randint(1, 9), world.now
        true += usd
        waiting.append(lambda key=key, usd=usd: proxy.spend(key, usd))
        if chance.random() < 0.8:
            waiting.append(lambda key=key, usd=usd, ended=ended: proxy.log(key, usd, ago=world.now - ended))
        chance.shuffle(waiting)
        for _ in range(len(waiting) if world.now % 4 < 1 else chance.randint(0, len(waiting))):
            waiting.pop()()
        world.run(15, tick=15)
        assert world.rule()[1] <= true + 1e-4
    for arrive in waiting:
        arrive()
    assert proxy.total() == true


def test_logs_that_fail_for_a_while_leave_the_totals_counting_and_double_nothing(proxy, world):
    proxy.start()
    proxy.server.fault = lambda request: faults.error(500) if "spend" in request.path else None
    proxy.call(4)
    assert proxy.total() == 4
    assert "spend logs are unread" in world.status()["sources"]["api"]["error"]
    proxy.server.fault = lambda request: None
    assert (proxy.total(), world.status()["sources"]["api"]["error"]) == (4, None)


def test_a_proxy_whose_clock_is_fast_doubles_nothing(proxy, world):
    proxy.date = lambda: formatdate(world.now + 40, usegmt=True)
    proxy.start()
    world.run(10)
    ended = world.now + 40
    proxy.spend(proxy.agent, 4)
    assert proxy.total() == 4
    proxy.log(proxy.agent, 4, ago=world.now - ended)
    assert proxy.total() == 4


def test_teams_within_their_limits_do_not_trip_as_one_while_the_rows_are_late(proxy, world):
    keys = [proxy.add(team, extra={"team_id": team}) for team in ("red", "blue")]
    proxy.start(f"{WEEK}\nteams: {{sources: api, spend: 10, within: 1h, each: team}}")
    for key in keys:
        proxy.spend(key, 6)
    assert (proxy.total(), proxy.total("teams"), world.incidents()) == (12, 6, [])


def test_models_within_their_limits_do_not_trip_as_one_while_the_rows_are_late(proxy, world):
    proxy.start(f"{WEEK}\nmodels: {{sources: api, spend: 10, within: 1h, each: model}}")
    proxy.spend(proxy.agent, 12)
    assert proxy.total() == 12
    for model in ("big", "small"):
        proxy.log(proxy.agent, 6, ago=15, model=model)
    assert (proxy.total(), proxy.total("models")) == (12, 6)
    assert world.team.texts("critical") == []


def test_a_failure_at_the_first_poll_does_not_cost_the_history(proxy, world):
    proxy.log(proxy.agent, 7, ago=3600)
    proxy.server.fault = lambda request: faults.error(500) if "spend" in request.path else None
    proxy.start()
    proxy.call(4)
    assert proxy.total() == 4
    proxy.server.fault = lambda request: None
    assert proxy.total() == 11


def test_the_history_is_read_even_if_each_poll_takes_longer_than_the_wait_between_them(proxy, world):
    proxy.log(proxy.agent, 7, ago=3600)
    proxy.start()
    source, memo, usd = world.config.sources["api"].build(world.config), {}, 0
    for number in range(2):
        reading = source.read(Poll(world.now + number * 20, world.now - 86400, memo, continued=number > 0))
        memo, usd = memo | reading.memo, usd + sum(charge.usd for charge in reading.charges)
    assert (usd, reading.more) == (7_000_000, False)


@pytest.mark.parametrize("limit", [("_MOST_PAGES", 1), ("_LONGEST_READ", 0)])
def test_more_rows_than_one_poll_reads_are_all_counted_once(proxy, world, monkeypatch, caplog, limit):
    monkeypatch.setattr(spend_logs, *limit)
    proxy.start()
    for _ in range(350):
        proxy.log(proxy.agent, 0.1)
    proxy.spend(proxy.agent, 35)
    assert [proxy.total(), proxy.total()] == [35, 35]
    assert "more new calls than one poll can read" in caplog.text


@pytest.mark.parametrize("logs", [None, []])
def test_a_rule_that_needs_logs_is_told_when_there_are_none(proxy, world, logs):
    proxy.calls = logs
    proxy.start(f"{WEEK}\nteams: {{sources: api, spend: 100, within: 1h, each: team}}")
    proxy.spend(proxy.agent, 3)
    world.run(180, tick=15)
    assert proxy.total() == 3
    assert ["rule teams needs the proxy's spend logs" in fault for fault in world.status()["faults"]] == [True]


def test_an_ordinary_key_counts_only_its_own_rows(proxy):
    proxy.roles["agent"] = "internal_user"
    proxy.log(proxy.agent, 2, ago=600)
    proxy.log(proxy.add("colleague"), 30, ago=600)
    proxy.start(secret=proxy.agent.secret)
    assert proxy.total() == 2


def test_the_dearest_key_is_blocked_first_and_the_alert_says_how_long_that_takes(proxy, world):
    proxy.page_size = 100
    for number in range(12):
        proxy.add(f"idle {number}")
    proxy.start("r: {sources: api, spend: 10, within: 10m, stop: keys}", target="keys: all")
    proxy.call(20)
    world.run(20)
    assert len(proxy.writes) == 13
    assert "agent" in [name for name, _ in proxy.writes[:8]]  # Eight are blocked at once.
    assert "for another minute" in world.team.texts("critical")[0]
