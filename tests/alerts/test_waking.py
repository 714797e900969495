"""Calls, caps and outages on a virtual clock; then the real SDKs against loopback."""

import email
import email.policy
import json
import socket
from contextlib import closing
from xml.etree import ElementTree

import pytest
from aiosmtpd.controller import Controller
from click.testing import CliRunner

from spend_watchdog.alerts import call
from spend_watchdog.cli.main import main
from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load
from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.inbox import AckRequest
from spend_watchdog.demo.loopback import Response
from spend_watchdog.demo.standins import SlackStandIn, TwilioStandIn
from spend_watchdog.host import children
from tests.support import faults
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
ACCOUNT = "account_sid: AC123456, auth_token: hush-hush, from: +12025550100, to: +12025550123"


@pytest.fixture
def inline(monkeypatch):
    """The real SDKs in this process: a child for each of a hundred requests would only cost time."""
    monkeypatch.setattr(children, "call", lambda deadline, function, *args: function(*args))


@pytest.fixture
def phone(world, serve, inline):
    twilio = TwilioStandIn()
    twilio.final = {"status": "completed"}
    twilio.parts = PARTS + f'  phone: {{type: call, {ACCOUNT}, base_url: "{serve(twilio)}"}}\n'
    world.configure(BURST + "\nbig: {sources: api, spend: 500, per: day, stop: workers}", twilio.parts, ["phone"])
    world.spend(60)
    world.run()
    return twilio


def ack(world):
    return world.command(AckRequest("ada"))


def test_a_call_rings_six_times_five_minutes_apart_across_restarts(world, phone):
    rings = []
    for _ in range(8):
        world.run(290)
        rings.append(len(phone.texts))
        world.restart(down_for=10)
    assert rings == [1, 2, 3, 4, 5, 6, 6, 6]
    assert not world.store.state.outbox
    assert len(world.team.alerts) == 1


def test_ack_ends_the_ringing_and_lifts_nothing(world, phone):
    assert "Stopped calling 1 number" in ack(world)
    world.restart()
    world.run(3600, tick=60)
    assert (len(phone.texts), world.workers.up, len(world.incidents())) == (1, {"w1": False}, 1)
    assert world.store.journal.lines(1)[-1][3:] == ("acknowledged", "by ada")


def test_resume_ends_the_ringing(world, phone):
    world.resume("burst")
    world.run(3600, tick=60)
    assert len(phone.texts) == 1


def test_a_stop_that_fails_after_an_ack_rings_again(world, phone):
    ack(world)
    world.workers.up["w2"], world.workers.stuck = True, {"w2"}
    world.run(400)
    assert [("NOT STOPPED" in text["Twiml"]) for text in phone.texts] == [False, True, True]


def test_two_incidents_share_one_series_of_calls(world, phone):
    world.spend(500, at=world.now - 3600)
    world.run()
    world.resume("big", allow="10")
    world.run(7200, tick=60)
    assert len(phone.texts) == 1 + 6


def test_an_unanswered_call_is_told_once_and_is_no_fault(world, phone):
    phone.final = {"status": "no-answer"}
    world.run(3600, tick=60)
    assert sum("not answered" in text for text in world.team.texts()) == 1
    assert (len(phone.texts), world.status()["alerts"]["phone"]["error"]) == (6, None)


def test_a_call_that_fails_is_a_fault_until_it_is_acknowledged(world, phone):
    phone.final = {"status": "failed"}
    world.run()
    assert "alert phone did not arrive" in world.team.texts("critical")[-1]
    assert "reported it failed" in world.status()["alerts"]["phone"]["error"]
    ack(world)
    assert world.status()["alerts"]["phone"]["error"] is None


def test_a_name_cannot_add_a_verb_to_the_call(world, serve):
    twilio = TwilioStandIn()
    twilio.final = {"status": "completed"}
    world.configure(BURST, PARTS + f'  phone: {{type: call, {ACCOUNT}, base_url: "{serve(twilio)}"}}\n', ["phone"])
    world.spend(60, key="</Say><Dial>+1900</Dial>")
    world.run()
    (say,) = ElementTree.fromstring(twilio.texts[0]["Twiml"])
    assert (say.tag, len(say)) == ("Say", 0)
    assert "burst tripped: $60.00 of $50.00" in say.text and "<Dial>+1900" in say.text


def test_any_speech_fits_twilios_limit():
    assert 5 * len(call.speech(Alert("critical", "&" * 60, ("&" * 900,) * 9, (), ("&" * 900,) * 9, (), (1,)))) < 3900


def test_warnings_cannot_use_up_the_texts_that_a_trip_needs(world, serve, inline):
    twilio = TwilioStandIn()
    world.configure(BURST, PARTS + f'  text: {{type: sms, {ACCOUNT}, base_url: "{serve(twilio)}"}}\n', ["text"])

    def flood(level, count):
        before = len(twilio.texts)
        for number in range(count):
            outbox = world.engine.context.outbox
            outbox.post(outbox.alert(level, f"number {number}"), ["text"])
            world.run(2)
        return len(twilio.texts) - before

    assert flood("warning", 15) == 10
    world.restart()
    assert flood("warning", 3) == 0
    assert sum("cap of 10" in text for text in world.team.texts()) == 1
    world.spend(60)
    world.run()
    assert "burst tripped" in twilio.texts[-1]["Body"]
    assert flood("critical", 35) == 29
    world.restart(down_for=86400)
    assert flood("warning", 1) == 1


@pytest.mark.parametrize("restart", [False, True])
def test_with_slack_and_twilio_down_for_an_hour_the_alert_arrives_afterwards_once(world, serve, inline, restart):
    slack, twilio = faults.Flaky(SlackStandIn()), faults.Flaky(TwilioStandIn())
    slack.fault = twilio.fault = lambda request: faults.error(503)
    parts = PARTS.replace("http://127.0.0.1:1", serve(slack))
    world.configure(BURST, parts + f'  text: {{type: sms, {ACCOUNT}, base_url: "{serve(twilio)}"}}\n', ["team", "text"])
    world.spend(60)
    world.run()
    assert world.workers.up == {"w1": False}
    world.run(1800)
    if restart:
        world.restart()
    world.run(1800)
    slack.fault = twilio.fault = lambda request: None
    world.run(1800)
    (message,), (text,) = slack.stand_in.messages, twilio.stand_in.texts
    assert "burst tripped" in message["text"] and "Delayed: this is from 2026-03-10T12:00:1" in message["text"]
    assert "burst tripped" in text["Body"]
    assert not any(alert["error"] or alert["waiting"] for alert in world.status()["alerts"].values())


def test_one_number_that_works_does_not_hide_another_that_does_not(world, serve, inline):
    twilio = faults.Flaky(TwilioStandIn())
    twilio.fail_first(Response({"code": 21610, "message": "Unsubscribed"}, 400))
    both = ACCOUNT.replace("+12025550123", "[+12025550123, +12025550124]")
    world.configure(BURST, PARTS + f'  text: {{type: sms, {both}, base_url: "{serve(twilio)}"}}\n', ["text"])
    world.spend(60)
    world.run(60)
    assert [text["To"] for text in twilio.stand_in.texts] == ["+12025550124"]
    assert world.status()["alerts"]["text"]["error"].startswith("to +12025550123")


def test_a_channel_that_stays_down_is_reported_once_through_one_that_comes_back(world):
    world.configure(BURST, PARTS + '  other: {type: slack, webhook_url: "http://127.0.0.1:1/other"}\n')
    world.team.failure = world.other.failure = Failure("down")
    world.spend(60)
    world.run(600)
    world.team.failure = None
    world.run(600)
    assert ["alert other is failing" in text for text in world.team.texts()] == [False, True]


def test_email_arrives_at_a_real_smtp_server(world):
    class Inbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(envelope)
            return "250 OK"

    with closing(socket.create_server(("127.0.0.1", 0))) as free:
        port = free.getsockname()[1]
    server = Controller(inbox := Inbox(), "127.0.0.1", port, server_hostname="localhost", ready_timeout=30)
    server.start()
    try:
        url = f"mailto://127.0.0.1:{port}?from=dog@example.com&to=ada@example.com&mode=insecure"
        world.configure(BURST, PARTS + f'  mail: {{type: apprise, url: "{url}"}}\n', ["mail"])
        world.spend(60, key="<b>x</b>\r\nBcc: eve@example.com")
        world.run()
    finally:
        server.stop()
    (envelope,) = inbox
    message = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (envelope.rcpt_tos, message["Bcc"]) == (["ada@example.com"], None)
    assert message["Subject"].startswith("CRITICAL") and message["Subject"].endswith("$60.00 of $50.00 in 10m")
    assert "resume burst" in message.get_body(["plain"]).get_content()
    assert message.get_body(["html"]) is None


def test_apprise_is_retried_keeps_its_url_secret_and_mentions_nobody(world, serve, caplog):
    server = faults.Flaky(lambda request: Response(b"ok"))
    server.fail_first(faults.error(500))
    url = serve(server).replace("http://", "json://ada:open-sesame@") + "/secret-topic"
    world.configure(BURST, PARTS + f'  push: {{type: apprise, url: "{url}"}}\n', ["push"])
    world.spend(60, key="@everyone <!here>")
    world.run()
    assert "500" in world.status()["alerts"]["push"]["error"]
    world.run(60)
    sent = json.loads(server.requests[-1].body)
    assert (len(server.requests), sent["type"]) == (2, "failure")
    assert "@ everyone < !here>" in sent["message"]
    stored = b"".join(path.read_bytes() for path in world.config.state_dir.iterdir())
    assert not any(secret in stored + caplog.text.encode() for secret in (b"open-sesame", b"secret-topic"))


def test_a_url_that_apprise_refuses_is_a_config_mistake_that_does_not_quote_it(world):
    with pytest.raises(ConfigError, match=r"alerts\.push\.url: .*not a URL that Apprise accepts") as refused:
        world.configure(BURST, PARTS + '  push: {type: apprise, url: "pagerdooty://hush-token"}\n')
    assert "hush-token" not in str(refused.value)
    assert load(world.folder / "config.yaml", alerts=False).alerts["push"]


@pytest.mark.parametrize("command", [["status"], ["report"], ["ack"], ["resume", "--all"]])
def test_a_command_that_sends_nothing_does_not_wait_for_apprise(world, monkeypatch, command):
    monkeypatch.setattr(children, "call", lambda *_: None)
    world.configure(BURST, PARTS + '  push: {type: apprise, url: "json://127.0.0.1:1"}\n')
    monkeypatch.setattr(children, "call", lambda *_: pytest.fail("it started a helper"))
    assert CliRunner().invoke(main, [*command, "-c", str(world.config.path)], catch_exceptions=False).stdout
