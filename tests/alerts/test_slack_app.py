"""Buttons and the slash command, with the real SDK and a real socket against a loopback Slack."""

import json
import subprocess
import sys
from contextlib import closing

import pytest
import yaml

from spend_watchdog.alerts.slack import slash
from spend_watchdog.clients import slack_socket
from spend_watchdog.config.document import ConfigError
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.inbox import AllowRequest, ResumeRequest, StopRequest
from spend_watchdog.demo.standins import TwilioStandIn
from spend_watchdog.host import children
from spend_watchdog.install.shipped import shipped
from spend_watchdog.store.journal import NO_INCIDENT
from tests.support.host import eventually, free_port
from tests.support.slack import OPERATOR, STRANGER, Slack, buttons
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
DAILY = "daily: {sources: api, spend: 100, per: day, stop: workers}"
PER_KEY = "per-key: {sources: api, spend: 50, within: 10m, each: key, stop: workers}"
AUTHOR = f"ada (Slack {OPERATOR})"


@pytest.fixture
def slack():
    with closing(Slack()) as made:
        yield made


class Night:
    """The engine on its virtual clock, with a real socket to its inbox."""

    def __init__(self, world, slack):
        self.world, self.slack = world, slack

    def begin(self, rules, operators=OPERATOR, more="", real=(), connects=True):
        self.end()
        sockets = len(self.slack.sockets)
        self.world.configure(rules, PARTS + f"  chat: {self.slack.settings(operators)}\n{more}", ["chat", *real])
        if connects:
            eventually(lambda: len(self.slack.sockets) > sockets)

    def end(self):
        if self.world.engine:
            self.world.engine.context.listeners.close()
            eventually(lambda: all(each.closed for each in self.slack.sockets))

    def spend(self, usd, **labels):
        """Gives the message that follows."""
        self.world.spend(usd, **labels)
        self.world.run()
        return self.slack.messages[-1]

    def answer(self, act):
        """An edit of the message, or the text of a private answer."""
        edits, private = len(self.slack.updates), len(self.slack.private)
        envelope = act()
        (answer,) = eventually(lambda: self.world.run(0) or self.slack.updates[edits:] + self.slack.private[private:])
        assert envelope["envelope_id"] in self.slack.acks
        return answer

    def press(self, *args, **options):
        return self.answer(lambda: self.slack.press(*args, **options))

    def type(self, *args):
        return self.answer(lambda: self.slack.type(*args))

    def journal(self, incident=1):
        return [f"{line.event}: {line.detail}" for line in self.world.store.journal.lines(incident)]


@pytest.fixture
def night(world, slack, monkeypatch):
    monkeypatch.setattr(children, "call", lambda deadline, function, *args: function(*args))
    for pause in ("_SHORTEST_PAUSE", "_LONGEST_PAUSE", "_PAUSE_IF_REFUSED"):
        monkeypatch.setattr(slack_socket, pause, 0.02)
    made = Night(world, slack)
    yield made
    made.end()


def test_each_press_is_carried_out_shown_in_the_message_and_journalled_with_its_author(world, night):
    night.begin(BURST)
    trip = night.spend(60)
    assert list(buttons(trip)) == ["Acknowledge", "Resume"]
    edited = night.press(trip, "Acknowledge")
    assert (edited["ts"], list(buttons(edited)), world.workers.up) == (trip["ts"], ["Resume"], {"w1": False})
    night.begin(BURST)  # A button outlives a restart.
    edited = night.press(edited, "Resume")
    assert (buttons(edited), world.workers.up) == ({}, {"w1": True})
    for words in ("burst tripped", f"{AUTHOR} pressed Acknowledge.", f"resumed by {AUTHOR}", "Restored: w1"):
        assert words in json.dumps(edited["blocks"])
    assert {f"acknowledged: by {AUTHOR}", f"closed: burst resumed by {AUTHOR}"} <= set(night.journal())


def test_a_second_tap_or_an_old_button_cannot_lift_a_new_stop(world, night):
    night.begin(BURST)
    pressed = night.spend(60)
    night.press(pressed, "Resume")
    unpressed = night.spend(60)
    world.resume("burst")
    night.spend(60)
    for message in (pressed, unpressed):
        for label in ("Resume", "Acknowledge"):
            assert "nothing was changed" in night.press(message, label)
    assert (world.workers.up, world.store.state.incidents[0].acknowledged) == ({"w1": False}, False)


def test_a_button_acts_on_its_own_incident_and_silences_no_call_about_another(world, night, serve):
    twilio = TwilioStandIn()
    twilio.final = {"status": "completed"}
    account = "account_sid: AC123456, auth_token: hush-hush, from: +12025550100, to: +12025550123"
    night.begin(PER_KEY, more=f'  phone: {{type: call, {account}, base_url: "{serve(twilio)}"}}\n', real=["phone"])
    world.workers.up = {"a": True, "b": True}
    first, second = night.spend(60, key="a"), night.spend(60, key="b")
    assert "Not acknowledged: 1 other incident" in night.press(first, "Acknowledge")["text"]
    world.run(310, tick=60)
    assert len(twilio.texts) == 3
    assert "Stopped calling 1 number" in night.press(second, "Acknowledge")["text"]
    night.press(first, "Resume")
    assert world.workers.up == {"a": True, "b": False}


def test_a_stranger_a_forged_value_a_replay_and_a_malformed_frame_change_nothing(world, night, slack):
    night.begin(BURST)
    old = slack.type("resume burst")
    eventually(lambda: world.run(0) or slack.private)
    trip = night.spend(60)
    before = night.journal()
    assert "not among the operators" in night.press(trip, "Resume", user=STRANGER)
    for text in ("status", "resume --all"):
        assert "not among the operators" in night.type(text, STRANGER)
    value = buttons(trip)["Resume"]["value"]
    for forged in ("1", "", value[:-1], value + "0", '{"incident": 1}'):
        assert "nothing was changed" in night.press(trip, "Resume", value=forged)
    nonsense = [None, [], {"type": "block_actions", "user": OPERATOR}, {"user_id": [OPERATOR], "text": "resume --all"}]
    kinds = ("interactive", "slash_commands", "events_api")
    frames = [{"type": kind, "envelope_id": f"{kind}{each}", "payload": each} for kind in kinds for each in nonsense]
    for frame in (old, "", "{", "[1]", "[" * 100_000, b"\xff\x00", {"type": 5}, {"envelope_id": {}}, *frames):
        slack.send(frame)
    assert "The commands are" in night.type("help")  # It comes after them all, on the same socket.
    world.run()
    assert (world.workers.up, night.journal(), len(slack.sockets)) == ({"w1": False}, before, 1)


def test_an_empty_list_allows_nobody(world, night):
    night.begin(BURST, operators="")
    assert "not among the operators" in night.press(night.spend(60), "Resume")
    assert world.workers.up == {"w1": False}
    assert "lists no operators" in world.status()["warnings"][0]


def test_a_per_rule_is_resumed_with_an_allowance_that_the_next_day_does_not_need(world, night):
    night.begin(DAILY)
    trip = night.spend(120)
    assert list(buttons(trip))[1:] == [f"Resume with ${usd}.00 more" for usd in (10, 20, 50)]
    night.press(trip, "Resume with $20.00 more")
    assert "nothing was changed" in night.press(trip, "Resume with $50.00 more")
    assert world.status()["rules"]["daily"] == {"state": "ok", "value": 0, "limit": 20}
    trip = night.spend(20)
    world.skip_to("2026-03-11T07:00Z")
    night.press(trip, "Resume with $10.00 more")
    assert (world.status()["rules"]["daily"]["limit"], world.workers.up) == (100, {"w1": True})


def test_a_warning_offers_a_stop_or_an_allowance_once_and_only_while_it_stands(world, night):
    night.begin(DAILY)
    warning = night.spend(55)
    assert list(buttons(warning)) == ["Stop now", *(f"Allow ${usd}.00 more" for usd in (10, 20, 50))]
    assert buttons(night.press(warning, "Allow $10.00 more")) == {}
    assert "nothing was changed" in night.press(warning, "Allow $10.00 more")
    assert world.status()["rules"]["daily"]["limit"] == 110
    assert f"$10.00 more by {AUTHOR}" in night.journal(NO_INCIDENT)[0]
    earlier, warning = night.spend(30), night.spend(15)
    assert "stopped 1 worker" in night.press(warning, "Stop now")["text"]
    assert world.workers.up == {"w1": False}
    world.resume("daily")
    for message in (earlier, warning):
        assert "nothing was changed" in night.press(message, "Stop now")
    world.skip_to("2026-03-11T07:00Z")
    yesterday = night.spend(55)
    world.skip_to("2026-03-12T07:00Z")
    night.spend(55)
    assert "nothing was changed" in night.press(yesterday, "Stop now")
    assert world.workers.up == {"w1": True}


@pytest.mark.parametrize("edit", ["warn_at: []", "where: {model: m}"])
def test_a_warnings_buttons_end_when_its_rule_comes_to_mean_something_else(world, night, edit):
    night.begin(DAILY)
    warning = night.spend(55, model="m")
    night.begin(DAILY.replace("}", f", {edit}}}"))
    assert "nothing was changed" in night.press(warning, "Stop now")


def test_names_that_the_agent_chose_stay_text_in_blocks(world, night, slack):
    night.begin(PER_KEY)
    names = [f"<!channel> *<https://x|y>* {number} {'&' * 150}" for number in range(12)]
    world.workers.up = dict.fromkeys(names, True)
    for name in names:
        world.spend(60, key=name)
    world.run()
    (trip,) = slack.messages
    for message in (trip, night.press(trip, "Resume all 12")):
        assert "&lt;!channel&gt;" in json.dumps(message["blocks"])
        assert "<" not in json.dumps(message) and "mrkdwn" not in json.dumps(message["blocks"])


def test_a_refusal_in_slack_gives_a_slash_command_that_works(world, night):
    night.begin(DAILY)
    night.spend(120)
    command = night.type("resume daily").splitlines()[-1].strip()
    assert command == "/watchdog resume daily --allow 10"
    assert f"resumed by {AUTHOR}, with $10.00" in night.type(command.removeprefix("/watchdog"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Resume daily \u2014allow $20", ResumeRequest(("daily",), None, "$20", "ada")),
        ("stop a b --value \u201cR&amp;D bot\u201d", StopRequest(("a", "b"), "R&D bot", "ada")),
        ("allow daily 20 --value=x", AllowRequest("daily", "20", "x", "ada")),
        *((text, None) for text in ("", "resume", "resume a --all", "stop", "stop 'a", "ack a", "stop a --allow 1")),
        ("stop a --value x --value y", None),
    ],
)
def test_what_a_phone_types_is_read_as_the_command_line_would(text, expected):
    if expected:
        assert slash.parse("/watchdog", text, "ada") == expected
    else:
        with pytest.raises(Refusal, match="/watchdog status"):
            slash.parse("/watchdog", text, "ada")


def test_a_press_works_during_and_after_a_refresh_and_after_a_dropped_socket(world, night, slack):
    night.begin(BURST)
    trip = night.spend(60)
    slack.refusal = "internal_error"  # So the old socket has no successor yet.
    slack.send({"type": "disconnect", "reason": "refresh_requested"})
    night.press(trip, "Acknowledge")
    slack.refusal = None
    eventually(lambda: len(slack.sockets) == 2)
    night.press(trip, "Resume")
    assert world.status()["warnings"] == world.status()["faults"] == []
    eventually(lambda: slack.sockets[0].closed)
    slack.other_sockets = 1  # As if it had yet to notice the loss.
    slack.drop()
    eventually(lambda: len(slack.sockets) == 3)
    night.press(night.spend(60), "Resume")
    assert (world.workers.up, world.status()["warnings"]) == ({"w1": True}, [])


@pytest.mark.parametrize(
    ("fault", "said"), [({"refusal": "invalid_auth"}, "invalid_auth"), ({"handshake_status": 503}, "503")]
)
def test_a_dead_socket_shows_and_holds_up_no_stop_or_alert_and_is_tried_again(world, night, slack, fault, said):
    vars(slack).update(fault)
    night.begin(BURST, connects=False)
    assert said in eventually(lambda: world.status()["faults"])[0]
    trip = night.spend(60)
    assert world.workers.up == {"w1": False}
    world.run(900, tick=60)
    (warning,) = world.team.texts("warning")
    assert "buttons and slash command do not work" in warning and "secret" not in warning
    vars(slack).update(dict.fromkeys(fault))
    eventually(lambda: not world.status()["faults"] and slack.sockets)
    night.press(trip, "Resume")


def test_it_connects_after_a_start_with_no_network(world, night, slack):
    port = free_port()
    slack.url = f"http://127.0.0.1:{port}"
    night.begin(BURST, connects=False)
    assert "connection to Slack failed" in eventually(lambda: world.status()["faults"])[0]
    with closing(Slack(port)) as night.slack:
        eventually(lambda: not world.status()["faults"] and night.slack.sockets)
        night.press(night.spend(60), "Resume")
        night.end()


def test_another_socket_of_the_same_app_is_warned_of(world, night, slack):
    slack.other_sockets = 1
    night.begin(BURST)
    assert "an app of its own" in eventually(lambda: world.status()["warnings"])[0]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("webhook_url: 'http://127.0.0.1:1/', app_token: xapp-123456", "a webhook cannot carry buttons"),
        ("token: xoxb-123456, channel: c, operators: U1", "needs app_token"),
        ("token: xoxb-123456, channel: c, app_token: xapp-123456, operators: [ada]", "Copy member ID"),
    ],
)
def test_settings_that_cannot_work_are_refused(world, settings, said):
    with pytest.raises(ConfigError, match=said):
        world.configure(BURST, PARTS + f"  chat: {{type: slack, {settings}}}\n")


def test_the_manifest_asks_for_a_socket_and_for_no_right_to_read():
    manifest = yaml.safe_load(shipped("deploy/slack/manifest.yaml").read_text())
    assert manifest["settings"] == {"socket_mode_enabled": True, "interactivity": {"is_enabled": True}}
    assert manifest["oauth_config"]["scopes"] == {"bot": ["chat:write", "commands"]}


def test_without_app_token_there_is_no_button_and_no_socket_and_none_of_their_code(world, slack, monkeypatch):
    monkeypatch.setattr(children, "call", lambda deadline, function, *args: function(*args))
    settings = slack.settings().partition(", app_token")[0]
    world.configure(BURST, PARTS + f'  chat: {settings}, channel: c, base_url: "{slack.url}/api"}}\n', ["chat"])
    world.spend(60)
    world.run()
    assert ("blocks" in slack.messages[0], slack.sockets, world.store.state.offers) == (False, [], [])
    code = (
        "import sys, pathlib; from spend_watchdog.config.load import load; config = load(pathlib.Path(sys.argv[1]));"
        "config.alerts['chat'].build(config); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, world.config.path], text=True).split()
    assert not {"aiohttp", "slack_sdk", "spend_watchdog.alerts.slack.app"} & set(loaded)
