"""The real SDKs against loopback stand-ins, on a virtual clock."""

import random

import pytest

from spend_watchdog.alerts import sms
from spend_watchdog.alerts.slack import channel as slack
from spend_watchdog.core.alerts import Alert
from spend_watchdog.demo.loopback import Response
from spend_watchdog.demo.standins import SlackStandIn, TwilioStandIn
from tests.support import faults
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
HOOK = "/services/T000/B000/very-secret-path"
PHONE = "type: sms, account_sid: AC123456, auth_token: hush-hush, from: +12025550100"


def trip(world, channel, rules=BURST, **labels):
    world.configure(rules, PARTS + f"  real: {{{channel}}}\n", real=["real"])
    world.spend(120, **labels)
    world.run()


def stored(world):
    return b"".join(path.read_bytes() for path in world.config.state_dir.iterdir())


def test_names_that_the_agent_chose_stay_text_in_slack(world, serve):
    inbox = SlackStandIn()
    trip(world, f'type: slack, webhook_url: "{serve(inbox)}{HOOK}"', key="<!channel> & \x1b[2J\n<https://x|y>")
    (message,) = inbox.messages
    assert "Top key &lt;!channel&gt; &amp; ?[2J &lt;https://x|y&gt;: $120.00." in message["text"]
    assert message["mrkdwn"] is False


def test_a_bot_token_posts_to_its_channel(world, serve):
    server = faults.Flaky(SlackStandIn())
    trip(world, f'type: slack, token: xoxb-123456, channel: "#ops", base_url: "{serve(server)}/api"')
    (request,) = server.requests
    assert (request.path, request.headers["Authorization"]) == ("/api/chat.postMessage", "Bearer xoxb-123456")
    assert server.stand_in.messages[0]["channel"] == "#ops"


def test_a_rate_limited_alert_waits_as_asked_and_arrives_once(world, serve):
    server = faults.Flaky(SlackStandIn())
    server.fail_first(*[faults.error(429, Retry_After="20")] * 2)
    trip(world, f'type: slack, webhook_url: "{serve(server)}{HOOK}"')
    assert world.workers.up == {"w1": False}
    world.run(39)
    assert not server.stand_in.messages
    world.run(600)
    assert (len(server.requests), len(server.stand_in.messages)) == (3, 1)


@pytest.mark.parametrize(
    ("channel", "response", "said", "retried"),
    [
        (f'webhook_url: "URL{HOOK}"', Response(f"no_service {HOOK}".encode(), 404), "404: no_service", False),
        (f'webhook_url: "URL{HOOK}"', Response(b"rollup_error", 500), "500: rollup_error", True),
        (f'webhook_url: "URL{HOOK}"', faults.HTML, "an HTML page", True),
        ("token: t, channel: c, base_url: URL", Response({"ok": False, "error": "not_in_channel"}), "not_in_ch", False),
        ("token: t, channel: c, base_url: URL", faults.HTML, "not JSON", True),
    ],
)
def test_a_slack_failure_is_visible_and_keeps_the_url_secret(world, serve, caplog, channel, response, said, retried):
    trip(world, "type: slack, " + channel.replace("URL", serve(lambda request: response)))
    world.run(4, tick=1)
    assert said in world.status()["alerts"]["real"]["error"]
    assert world.status()["alerts"]["real"]["waiting"] == retried
    assert said in world.team.texts()[-1]
    assert HOOK not in caplog.text + str(world.status())
    assert HOOK.encode() not in stored(world)


def test_a_slack_that_never_finishes_is_given_up_on_and_retried(world, serve, monkeypatch):
    monkeypatch.setattr(slack, "_DEADLINE", 1)
    trip(world, f'type: slack, webhook_url: "{serve(lambda request: faults.drip())}{HOOK}"')
    assert world.status()["alerts"]["real"] == {"error": "timed out: no full answer within 1s", "waiting": 1}


def test_rules_that_trip_together_share_one_text_for_each_number(world, serve):
    server = faults.Flaky(TwilioStandIn())
    rules = BURST + "\ndaily: {sources: api, spend: 100, per: day, stop: workers}"
    trip(world, f'{PHONE}, to: [+12025550123, +1 (202) 555-0124], base_url: "{serve(server)}"', rules)
    world.run()
    assert [text["To"] for text in server.stand_in.texts] == ["+12025550123", "+12025550124"]
    body = server.stand_in.texts[0]["Body"]
    assert "burst tripped: $120.00 of $50.00 in 10m\ndaily tripped: $120.00 of $100.00 today\nworkers: stopped" in body
    assert [request.method for request in server.requests] == ["POST", "POST", "GET", "GET"]
    assert not world.store.state.outbox


def test_a_text_that_was_queued_and_then_lost_is_reported_through_the_others(world, serve):
    twilio = TwilioStandIn()
    twilio.final = {"status": "sent", "error_code": None}
    trip(world, f'{PHONE}, to: +12025550123, base_url: "{serve(twilio)}"')
    world.run(1)
    twilio.final = {"status": "undelivered", "error_code": 30034}
    world.restart()
    world.run(60)
    assert len(twilio.texts) == 1
    assert "alert real did not arrive" in world.team.texts()[-1]
    assert "undelivered: error 30034" in world.team.texts()[-1]


def test_twilios_refusal_is_explained_and_not_retried(world, serve):
    server = faults.Flaky(lambda request: Response({"code": 21610, "message": "Unsubscribed"}, 400))
    trip(world, f'{PHONE}, to: +12025550123, base_url: "{serve(server)}"')
    world.run(60)
    assert len(server.requests) == 1
    assert "opted out" in world.status()["alerts"]["real"]["error"]


@pytest.mark.parametrize("seed", range(5))
def test_any_alert_fits_two_segments_and_slacks_limit(seed):
    dice = random.Random(seed)

    def words(count):
        return tuple("".join(dice.choices("ab &<[~`é€😀", k=dice.randint(1, 300))) for _ in range(count))

    for _ in range(30):
        lines = words(dice.randint(0, 12))
        alert = Alert("critical", "h" * 60, words(dice.randint(1, 11)), lines, lines, ("spend-watchdog resume r",))
        text = sms.render(alert)
        assert text.isascii() and "`" not in text
        assert len(text) + sum(c in "^{}[]~|\\" for c in text) <= 306
        assert len(slack.render(alert)) <= 4000
        assert text.endswith("resume r") and slack.render(alert).endswith("resume r")


@pytest.mark.parametrize("padding", [0, 150])
@pytest.mark.parametrize(
    "channel", [f'{PHONE}, to: +12025550123, base_url: "URL"', f'type: slack, webhook_url: "URL{HOOK}"']
)
def test_a_peer_that_quotes_the_request_gives_no_part_of_a_secret_away(world, serve, channel, padding):
    def quote(request):
        return Response({"code": 1, "message": "." * padding + request.headers.get("Authorization", request.path)}, 400)

    trip(world, channel.replace("URL", serve(quote)))
    assert "********" in world.status()["alerts"]["real"]["error"]
    assert not any(start in stored(world) for start in (b"/services/T000", b"QUMxMjM0"))
