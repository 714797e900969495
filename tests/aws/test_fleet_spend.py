"""`aws-ec2`: the rate of what runs, and the spend that it adds up to."""

import random
from threading import Event

import pytest

from spend_watchdog.core.ports import Poll
from spend_watchdog.core.units import DAY, HOUR, MINUTE
from spend_watchdog.sources.aws_ec2 import Ec2SourceSettings
from tests.support.aws import FAR, HOME
from tests.support.fleet import Fleet

RULES = """\
burn: {sources: ec2, rate: $1000/h}
month: {sources: ec2, spend: $1000000, per: month}
"""
PRICED = "type: aws-ec2, prices: {m5.large: $6}"  # Ten cents a minute.


@pytest.fixture
def fleet(aws, world):
    made = Fleet(lambda: world.now)
    aws.on("*", made.answer)
    return made


@pytest.fixture
def begin(watch, fleet):
    return lambda source=PRICED, rules=RULES: watch(rules, {"ec2": source}, at="12:00")


def rate(world):
    return world.rule("burn")[1]


def spent(world):
    return pytest.approx(world.rule("month")[1], abs=0.001)


def error(world):
    return world.status()["sources"]["ec2"]["error"]


def test_the_rate_is_what_runs_in_every_region(aws, fleet, begin):
    for _ in range(5):
        fleet.launch("m8g.12xlarge", FAR)
    fleet.launch("t3.micro")
    fleet.stop(fleet.launch("g5.12xlarge"))
    fleet.launch("g5.12xlarge", state="pending")
    world = begin("type: aws-ec2")
    assert rate(world) == pytest.approx(5 * 2.15424 + 0.0104)
    assert {call.region for call in aws.made("pricing:GetProducts")} == {HOME}
    assert all(call.params["IncludeManagedResources"] == "true" for call in aws.made("ec2:DescribeInstances"))
    assert not world.team.alerts


def test_every_page_is_read(fleet, begin):
    for _ in range(450):
        fleet.launch()
    assert rate(begin()) == 2700


def test_tags_choose_what_counts(aws, watch):
    aws.launch(1, owner="agent")
    aws.launch(2, owner="agent", keep="until friday")
    aws.launch(4, owner="ag*")
    aws.launch(8)
    source = PRICED + ", regions: us-east-1, tags: {owner: [agent, bot]}, except_tags: {keep: '*'}"
    assert rate(watch(RULES, {"ec2": source})) == 6
    assert not aws.made("ec2:DescribeRegions")


def test_spend_begins_at_the_launch_not_at_the_first_poll(fleet, begin):
    fleet.launch(ago=3 * DAY)
    fleet.launch(ago=20 * DAY)  # Since February: only March counts.
    fleet.stop(fleet.launch(ago=5 * HOUR), ago=3 * HOUR)
    assert spent(begin()) == 6 * (3 * 24 + (9 * 24 + 12) + 2)


def test_a_rolling_rule_trips_on_accrued_spend(fleet, begin):
    fleet.launch()
    world = begin(rules="hour: {sources: ec2, spend: $2, within: 1h}")
    world.run(19 * MINUTE, tick=60)
    assert world.rule() == ("ok", 1.9)
    world.run(MINUTE)
    assert world.rule() == ("tripped", 2)


def test_the_ledger_gets_a_row_a_quarter_hour_not_a_poll(fleet, begin):
    fleet.launch()
    world = begin(PRICED + ", regions: us-east-1")
    world.run(HOUR, tick=60)
    assert spent(world) == 6
    assert len(list(world.store.ledger.entries("ec2", 0))) == 4


@pytest.mark.parametrize("down", [0, 7 * MINUTE, 5 * HOUR, 3 * DAY])
def test_a_restart_counts_the_time_between_once(fleet, begin, down):
    fleet.launch(ago=HOUR)
    world = begin()
    world.run(2 * MINUTE)
    world.restart(down_for=down)
    world.restart()
    assert spent(world) == 6 + 0.2 + down / 600


def test_what_ran_only_while_the_daemon_was_down_counts(fleet, begin):
    stays, goes = fleet.launch(), fleet.launch()
    world = begin()
    world.runtime.step_clock(4 * HOUR)
    fleet.stop(stays, ago=3 * HOUR)
    del fleet.machines[goes.id]  # Nobody knows when: a guess of four hours could be a false trip.
    fleet.stop(fleet.launch(ago=3 * HOUR), ago=HOUR)
    fleet.stop(fleet.launch(ago=40 * MINUTE), "terminated", ago=10 * MINUTE)
    world.restart()
    world.run(3 * MINUTE)
    assert (rate(world), spent(world)) == (0, 6 + 12 + 3)


def test_time_spent_stopped_before_a_termination_is_not_charged(fleet, begin):
    fleet.stop(fleet.launch(ago=5 * DAY), "terminated", ago=MINUTE)
    assert spent(begin()) == 0


def test_a_listing_that_misses_an_instance_once_does_not_charge_its_past_again(fleet, begin):
    machine = fleet.launch(ago=10 * HOUR)
    world = begin()
    del fleet.machines[machine.id]
    world.run(MINUTE)
    fleet.machines[machine.id] = machine
    world.run(MINUTE)
    assert spent(world) == 60.1


@pytest.mark.parametrize("seed", range(3))
def test_spend_is_exact_through_stops_starts_outages_and_restarts(aws, fleet, begin, seed):
    chance, truth = random.Random(seed), 0
    machines = [fleet.launch() for _ in range(3)]
    world = begin(PRICED + ", regions: [us-east-1, ap-southeast-1], every: 10m")
    for _ in range(15):
        machine = chance.choice(machines)
        (fleet.stop if machine.state == "running" else fleet.start)(machine)
        began, event = world.now, chance.choice(["outage", "restart", "quiet"])
        if event == "outage":
            mend = aws.refuse("ec2:DescribeInstances", "UnauthorizedOperation", region=HOME)
            world.run(chance.randrange(600, 1500), tick=600)
            mend()
        elif event == "restart":
            world.restart(down_for=chance.choice([1, 900, 9000, DAY + 5]))
        world.run(chance.randrange(600, 1200), tick=600)
        truth += (world.now - began) / 600 * sum(machine.state == "running" for machine in machines)
    world.restart()
    assert spent(world) == truth


def test_old_spend_does_not_trip_again_but_a_restarted_instance_does(fleet, watch):
    machine = fleet.launch(ago=HOUR)
    rule = "hour: {sources: ec2, spend: $0.50, within: 1h, stop: it}"
    world = watch(rule, {"ec2": PRICED}, at="12:00", targets={"it": "type: ec2, all: true, regions: us-east-1"})
    assert machine.state == "stopped"
    world.run(2 * MINUTE)
    world.resume()
    world.run(MINUTE)
    fleet.start(machine)
    world.run(4 * MINUTE)
    assert world.rule() == ("ok", 0.4)
    world.run(MINUTE)
    assert machine.state == "stopped"


def test_an_unread_region_keeps_its_fleet_and_is_corrected_afterwards(aws, fleet, begin):
    far = fleet.launch(region=FAR)
    world = begin(PRICED + ", every: 5m")
    mend = aws.refuse("ec2:DescribeInstances", "UnauthorizedOperation", region=FAR)
    fleet.launch()
    world.run(10 * MINUTE)
    fleet.stop(far)
    world.run(30 * MINUTE)
    assert (rate(world), spent(world)) == (12, 8)
    world.restart()  # The rate counts only what this run has seen.
    assert (rate(world), spent(world)) == (6, 8)
    assert "ap-southeast-1 unread: access denied: missing permission ec2:DescribeInstances" in error(world)
    assert any("partly blind" in text for text in world.team.texts("warning"))
    mend()
    world.run(5 * MINUTE)
    assert (rate(world), spent(world), error(world)) == (6, 4.5 + 1, None)


def test_a_region_that_is_unread_for_days_is_not_charged_twice(aws, fleet, begin):
    fleet.launch(region=FAR)
    world = begin(PRICED + ", every: 3h")
    mend = aws.refuse("ec2:DescribeInstances", "UnauthorizedOperation", region=FAR)
    world.run(45 * HOUR, tick=HOUR)
    mend()
    world.run(3 * HOUR, tick=HOUR)
    assert spent(world) == 6 * 48


def test_a_hung_region_does_not_hold_up_what_the_others_found(aws, fleet, begin, impatient):
    fleet.launch(region=FAR)
    aws.hang("*", region=HOME)  # Also for the list of regions.
    world = begin(PRICED + ", every: 1s")
    assert (rate(world), error(world)) == (6, "us-east-1 unread: no answer in time")
    fleet.launch(region=FAR)
    world.run(5)
    assert rate(world) == 12
    assert len([call for call in aws.made("ec2:DescribeInstances") if call.region == HOME]) == 1


def test_news_is_handed_over_before_a_slow_region_answers(aws, fleet, world, impatient):
    fleet.launch()
    fleet.launch(region=FAR)
    go = Event()
    aws.on("ec2:DescribeInstances", lambda call: None if go.wait(60) else call.error("Late"), region=FAR)
    source = Ec2SourceSettings(type="aws-ec2").build(None)
    first = source.read(Poll(world.now, world.now, {}))
    assert (len(first.running), first.more, first.error) == (1, True, None)
    go.set()
    memo = {key: value for key, value in first.memo.items() if value}
    second = source.read(Poll(world.now, world.now, memo, continued=True))
    assert (len(second.running), second.more, second.error) == (2, False, None)
    assert len(aws.made("ec2:DescribeInstances")) == 2


def test_a_price_is_asked_for_once_and_outlives_a_restart(aws, fleet, begin, monkeypatch):
    fleet.launch("m8g.12xlarge")
    world = begin("type: aws-ec2")
    world.run(3 * MINUTE)
    assert len(aws.made("pricing:GetProducts")) == 1
    aws.refuse("pricing:GetProducts", "AccessDeniedException")
    monkeypatch.setenv("AWS_NEW_PROCESS", "so nothing is remembered in memory")
    world.restart(down_for=2 * DAY)
    assert (rate(world), world.team.alerts) == (2.15424, [])


@pytest.mark.parametrize(
    ("kind", "true_price"),
    [
        ("t3.micro", 0.0104),
        ("m8g.12xlarge", 2.15424),
        ("g5.xlarge", 1.006),
        ("p6-b200.48xlarge", 113.9328),
        ("u7in-32tb.224xlarge", 360.98695),
        ("m8g.metal", 2.15424),
    ],
)
def test_an_unpriced_instance_is_a_marked_high_guess(aws, fleet, begin, kind, true_price):
    aws.refuse("pricing:GetProducts", "AccessDeniedException")
    fleet.launch(kind)
    world = begin("type: aws-ec2, regions: us-east-1", "burn: {sources: ec2, rate: $0.01/h}")
    world.run(3 * MINUTE)
    assert true_price <= rate(world) < 4 * true_price
    (warning,) = world.team.texts("warning")
    assert kind in warning and "missing permission pricing:GetProducts" in warning
    assert "partly estimated" in world.team.texts("critical")[0]


def test_a_guess_leaves_the_books_once_the_price_is_known(aws, fleet, begin):
    aws.prices = {}
    fleet.launch(ago=2 * DAY)
    world = begin("type: aws-ec2, every: 10m")
    assert world.rule("month")[1] > 48 * 0.2
    aws.prices = {"m5.large": "0.06"}
    world.run(10 * MINUTE)
    assert spent(world) == 48 * 0.06 + 0.01


def test_a_licence_is_part_of_the_price(aws, fleet, begin):
    fleet.launch(operation="RunInstances:0002")
    fleet.launch(operation="RunInstances:0006")
    begin("type: aws-ec2")
    asked = [{f["Field"]: f["Value"] for f in call.params["Filters"]} for call in aws.made("pricing:GetProducts")]
    assert {each.get("operatingSystem") or each["operation"] for each in asked} == {"Windows", "RunInstances:0006"}


@pytest.mark.parametrize(("quoted", "expected", "warnings"), [("0.031", 0.031, 0), ("0.00001", 0.096, 1)])
def test_spot_has_its_own_price_or_else_the_on_demand_one(aws, watch, quoted, expected, warnings):
    aws.launch(options={"InstanceMarketOptions": {"MarketType": "spot"}})
    aws.rewrite("ec2:DescribeSpotPriceHistory", r"<spotPrice>.*?<", f"<spotPrice>{quoted}<")
    world = watch(RULES, {"ec2": "type: aws-ec2, regions: us-east-1"})
    assert (rate(world), len(world.team.alerts)) == (expected, warnings)
