"""`aws-cost-explorer` and `aws-bedrock`."""

import pytest

from spend_watchdog.config.load import load
from spend_watchdog.core.units import DAY, HOUR, MINUTE
from spend_watchdog.demo.loopback import Response
from spend_watchdog.diagnostics import check, status
from tests.support.aws import FAR, SONNET
from tests.support.world import moment

BILL = {"bill": "type: aws-cost-explorer"}
DAILY = "day: {sources: bill, spend: $100, per: day}"
BEDROCK = {"llm": "type: aws-bedrock, regions: us-east-1"}
HOURLY = "hour: {sources: llm, spend: $1000, within: 1h}"
GLOBAL_SONNET = f"global.{SONNET}"  # $3 in, $15 out, $0.30 to read the cache and $3.75 to write it.
NOON = moment("12:00")


def test_credits_and_refunds_hide_nothing(aws, watch):
    aws.bill("2026-03-10", "Amazon S3", "32")
    aws.bill("2026-03-10", "Amazon S3", "-32", kind="Credit")
    aws.bill("2026-03-10", "Amazon S3", "-5", kind="Refund")
    aws.bill("2026-03-10", "Savings Plans", "-7", kind="Discount")
    assert watch(DAILY, BILL, at="12:00").rule() == ("ok", 32)


def test_a_revision_replaces_and_a_line_that_goes_is_dropped(aws, watch):
    aws.bill("2026-03-10", "Amazon S3", "20")
    aws.bill("2026-03-10", "AWS Lambda", "5")
    world = watch(DAILY, BILL, at="12:00")
    aws.lines.clear()
    aws.bill("2026-03-10", "Amazon S3", "17.5")
    world.run(4 * HOUR, tick=HOUR)
    assert world.rule() == ("ok", 17.5)


def test_lines_are_by_service_and_account_across_pages(aws, watch):
    aws.groups_a_page = 2
    for account, usd in (("111111111111", "1"), ("222222222222", "10")):
        for service in ("Amazon S3", "EC2 - Other", "Tax"):
            aws.bill("2026-03-10", service, usd, account)
    rule = "day: {sources: bill, spend: $100, per: day, each: account, where: {service: [Amazon S3, EC2 - Other]}}"
    assert watch(rule, BILL, at="12:00").rule() == ("ok", 20)


@pytest.mark.parametrize(
    "now", ["2026-04-01T00:00:01Z", "2026-03-31T23:59:59Z", "2027-01-01T09:00Z", "2028-02-29T09:00Z"]
)
def test_every_day_of_the_month_works(aws, watch, now):
    aws.bill(now[:8] + "01", "Amazon S3", "3")
    aws.bill(now[:10], "AWS Lambda", "4")
    assert watch("month: {sources: bill, spend: $100, per: month}", BILL, at=now).rule() == ("ok", 7)


def test_yesterdays_bill_still_trips_when_it_arrives(aws, watch):
    world = watch(DAILY, BILL, at="12:00")
    aws.bill("2026-03-09", "EC2 - Other", "120")
    world.run(4 * HOUR, tick=HOUR)
    assert world.rule() == ("tripped", 120)


@pytest.mark.parametrize("trouble", [None, "LimitExceededException"])
def test_restarts_status_and_errors_buy_no_extra_request(aws, watch, trouble):
    if trouble:
        aws.refuse("ce:GetCostAndUsage", trouble)
    world = watch(DAILY, BILL, at="12:00")
    for _ in range(20):
        world.run(DAY / 20, tick=HOUR)
        world.restart()
        status.status(load(world.config.path))
    assert len(aws.made("ce:GetCostAndUsage")) == 7


@pytest.mark.parametrize("restart", [False, True])
def test_a_poll_that_never_reached_aws_does_not_use_up_its_turn(aws, watch, monkeypatch, restart):
    aws.bill("2026-03-10", "Amazon S3", "9")
    with monkeypatch.context() as without:
        without.delenv("AWS_ACCESS_KEY_ID")
        world = watch(DAILY, BILL, at="12:00")
    assert world.rule() == ("blind", 0)
    world.restart() if restart else world.run(MINUTE)
    assert world.rule() == ("ok", 9)
    world.run(HOUR, tick=HOUR)
    assert len(aws.made("ce:GetCostAndUsage")) == 1


@pytest.mark.parametrize(("every", "cost"), [("4h", "$1.80"), ("1m", "$432.00")])
def test_check_says_what_the_polling_costs(aws, watch, every, cost):
    world = watch(DAILY, {"bill": f"type: aws-cost-explorer, every: {every}"}, real_sources=False)
    (warning,) = check.check(load(world.config.path))[0].warnings
    assert f"about {cost} a month" in warning


@pytest.mark.parametrize(
    ("code", "message", "words"),
    [
        ("AccessDeniedException", "User not enabled for cost explorer access", "Cost Explorer is not enabled"),
        ("AccessDeniedException", "User is not authorized", "missing permission ce:GetCostAndUsage"),
        ("DataUnavailableException", "Data is not available", "has no data yet"),
        ("LimitExceededException", "Rate exceeded", "throttled ce:GetCostAndUsage"),
    ],
)
def test_an_error_names_its_cause_and_keeps_the_last_figure(aws, watch, code, message, words):
    aws.bill("2026-03-10", "Amazon S3", "9")
    world = watch(DAILY, BILL, at="12:00")
    aws.refuse("ce:GetCostAndUsage", code, message)
    world.run(4 * HOUR, tick=HOUR)
    assert words in world.status()["sources"]["bill"]["error"] and world.rule()[1] == 9


def test_another_currency_is_not_read_as_dollars(aws, watch):
    day = {"TimePeriod": {"Start": "2026-03-10"}, "Total": {"UnblendedCost": {"Amount": "70", "Unit": "CNY"}}}
    aws.on("ce:GetCostAndUsage", lambda call: Response({"ResultsByTime": [day]}))
    assert watch(DAILY, BILL, at="12:00").rule() == ("blind", 0)


def test_tokens_are_priced_by_model_with_the_cache_counted_once(aws, watch):
    counts = {"InputTokenCount": 1e6, "OutputTokenCount": 1e5, "CacheWriteInputTokens": 1e6, "Invocations": 100}
    aws.tokens(GLOBAL_SONNET, NOON - 150, CacheReadInputTokenCount=2e6, CacheReadInputTokens=2e6, **counts)
    aws.tokens(None, NOON - 150, dimensions={"ModelId": "amazon.nova-pro-v1:0"}, InvocationLatency=900)
    rules = f"{HOURLY}\ntokens: {{sources: llm, tokens: 9m, per: day}}\ncalls: {{sources: llm, calls: 999, per: day}}"
    world = watch(rules, BEDROCK, at="12:00")
    assert [world.rule(name)[1] for name in ("hour", "tokens", "calls")] == [3 + 1.5 + 0.6 + 3.75, 4.1e6, 100]
    assert not world.team.alerts


def test_both_namespaces_count_in_every_region_at_one_level(aws, watch):
    aws.tokens(GLOBAL_SONNET, NOON - 90, FAR, InputTokenCount=1e6)
    for dimensions in ({"Model": "anthropic.claude-sonnet-4-5"}, {"Project": "default"}):
        aws.tokens(None, NOON - 90, namespace="AWS/BedrockMantle", dimensions=dimensions, TotalOutputTokens=1e6)
    world = watch(HOURLY, {"llm": "type: aws-bedrock"}, at="12:00")
    assert (world.rule(), world.team.alerts) == (("ok", 18), [])


def test_a_growing_minute_replaces_and_history_is_read_once(aws, watch):
    aws.tokens(GLOBAL_SONNET, NOON - 5 * DAY, InputTokenCount=1e7)
    aws.tokens(GLOBAL_SONNET, NOON - 3 * HOUR, InputTokenCount=1e6)
    aws.tokens(GLOBAL_SONNET, NOON - 30, InputTokenCount=1e5)
    world = watch("month: {sources: llm, spend: $1000, per: month}", BEDROCK, at="12:00")
    aws.tokens(GLOBAL_SONNET, NOON - 20, InputTokenCount=1e5)
    aws.calls.clear()
    world.restart(down_for=10 * MINUTE)
    assert (world.rule(), len(aws.made("cloudwatch:GetMetricData"))) == (("ok", 33.6), 1)


def test_after_weeks_down_it_asks_only_for_minutes_that_cloudwatch_still_has(aws, watch):
    aws.tokens(GLOBAL_SONNET, NOON - 90, InputTokenCount=1e6)
    world = watch("month: {sources: llm, spend: $1000, per: month}", BEDROCK, at="12:00")
    aws.tokens(GLOBAL_SONNET, NOON + 10 * DAY, InputTokenCount=1e7)
    aws.calls.clear()
    world.restart(down_for=16 * DAY)
    (call,) = aws.made("cloudwatch:GetMetricData")
    assert call.params["StartTime"] > NOON + DAY and world.rule()[1] == 33


@pytest.mark.parametrize(
    "invoked", ["a1b2c3d4e5f6", "arn:aws:bedrock:us-east-1:1:application-inference-profile/a1b2c3d4e5f6"]
)
def test_an_application_profile_is_priced_as_its_model(aws, watch, invoked):
    aws.profiles["a1b2c3d4e5f6"] = SONNET
    aws.tokens(invoked, NOON - 90, InputTokenCount=1e7, Invocations=100)
    world = watch(f"hour: {{sources: llm, spend: $99, within: 1h, where: {{model: '{SONNET}'}}}}", BEDROCK, at="12:00")
    world.restart()
    assert 30 <= world.rule()[1] <= 33 and not world.team.alerts
    assert len(aws.made("bedrock:ListInferenceProfiles")) == 1


def test_a_profile_that_cannot_be_looked_up_gets_the_fallback_price_and_a_warning(aws, watch):
    aws.profiles["a1b2c3d4e5f6"] = SONNET
    aws.tokens("a1b2c3d4e5f6", NOON - 90, InputTokenCount=1e7, Invocations=100)
    mend = aws.refuse("bedrock:ListInferenceProfiles", "AccessDeniedException")
    world = watch(HOURLY, BEDROCK, at="12:00")
    (warning,) = world.team.texts("warning")
    assert world.rule()[1] == 300 and "missing permission bedrock:ListInferenceProfiles" in warning
    mend()
    world.run(MINUTE)
    assert 30 <= world.rule()[1] <= 33


def test_a_region_whose_metrics_cannot_be_read_keeps_its_spend(aws, watch):
    aws.tokens(GLOBAL_SONNET, NOON - 90, FAR, InputTokenCount=1e6)
    world = watch(HOURLY, {"llm": "type: aws-bedrock"}, at="12:00")
    aws.refuse("cloudwatch:GetMetricData", "AccessDenied", region=FAR)
    aws.tokens(GLOBAL_SONNET, NOON, InputTokenCount=1e6)
    world.run(MINUTE)
    assert world.rule()[1] == 6
    assert "ap-southeast-1 unread" in world.status()["sources"]["llm"]["error"]


def test_a_bedrock_count_with_no_known_price_is_announced(aws, watch):
    aws.tokens("amazon.nova-canvas-v1:0", NOON - 90, OutputImageCount=40, InvocationLatency=900)
    (warning,) = watch(HOURLY, BEDROCK, at="12:00").team.texts("warning")
    assert "OutputImageCount" in warning
