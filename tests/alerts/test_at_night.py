"""Alerts as someone who was asleep meets them on a phone."""

import hashlib
import re
import shlex

import pytest

from spend_watchdog.alerts import call, sms
from spend_watchdog.cli import display
from spend_watchdog.core.errors import Failure, Refusal
from spend_watchdog.core.inbox import Command, ResumeRequest
from spend_watchdog.core.ports import Found, Resource
from spend_watchdog.daemon.snapshot import snapshot
from spend_watchdog.demo.loopback import Response
from spend_watchdog.demo.standins import TwilioStandIn
from spend_watchdog.host import children
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
PER_KEY = "per-key: {sources: api, spend: 50, per: day, each: key, stop: workers, auto_resume: true}"
ACCOUNT = "account_sid: AC123456, auth_token: hush-hush, from: +12025550100, to: +12025550123"
WITH_SMS = PARTS + f"  text: {{type: sms, {ACCOUNT}}}\n"
ONE, TWO = (hashlib.sha256(secret).hexdigest() for secret in (b"one", b"two"))


@pytest.fixture
def ring(world, serve, monkeypatch):
    """Configure a `call` channel, with the real SDK in this process."""
    monkeypatch.setattr(children, "call", lambda deadline, function, *args: function(*args))
    return lambda twilio: world.configure(
        BURST, WITH_SMS + f'  phone: {{type: call, {ACCOUNT}, base_url: "{serve(twilio)}"}}\n', ["phone"]
    )


def value_in(command):
    words = shlex.split(command)
    return words[words.index("--value") + 1]


@pytest.mark.parametrize(
    ("value", "names", "shown", "typed"),
    [
        (ONE, {ONE: "research"}, "research", "research"),
        (ONE, {}, ONE[:8], ONE[:8]),
        (ONE, {ONE: "bot", TWO: "bot"}, f"bot ({ONE[:8]})", "bot"),
        (ONE, {ONE: "$(café) 😀"}, "$(café) 😀", ONE[:8]),
        ("019a3f2c-7b1d-7e02-a3c4-5d6e7f8091a2", {}, "019a3f2c-7b1d", "019a3f2c-7b1d"),
        ("ses_1", {"ses_1": "app, 2026-03-10 09:30"}, "app, 2026-03-10 09:30", "app, 2026-03-10 09:30"),
    ],
)
def test_a_value_is_shown_by_its_name_and_its_command_can_be_typed(world, capsys, value, names, shown, typed):
    world.configure(PER_KEY)
    label = f"{value} ({names[value]})" if value == ONE and names else value
    world.workers.find = lambda sweep: Found([Resource(value, label)], notes=[f"key {label} may lag"])
    world.api.extra = {"names": names}
    world.spend(60, key=value)
    world.run()
    (alert,) = world.team.alerts
    assert f"per-key tripped for key {shown}: $60.00" in alert.headlines[0]
    display.show(snapshot(world.engine, running=True))
    everything = [sms.render(alert), call.speech(alert), *alert.lines(), capsys.readouterr().out]
    assert value_in(alert.commands[0]) == typed
    assert not re.search("[0-9a-f]{9}", "".join([*everything, world.resume("per-key", value=typed, allow="5")]))
    assert not world.incidents()


def test_a_name_that_could_mean_another_key_is_never_put_in_a_command(world):
    world.configure(PER_KEY)
    world.api.extra = {"names": {ONE: "bot", TWO: "bot", "key_c": "key_d"}}
    keys = [ONE, TWO, "key_c", "key_d"]
    for key in keys:
        world.spend(60, key=key)
    world.run()
    with pytest.raises(Refusal, match=f"Give an id: .*{ONE[:8]}"):
        world.resume("per-key", value="bot", allow="5")
    views = snapshot(world.engine, running=True).incidents
    assert [value_in(view.commands[0]) for view in views] == [ONE[:8], TWO[:8], "key_c", "key_d"]


def test_whoever_was_told_still_stopping_hears_the_outcome(world, ring):
    twilio = TwilioStandIn()
    twilio.final = {"status": "completed"}
    world.latency["target workers"] = 20
    ring(twilio)
    world.spend(60)
    world.run(400, tick=1)
    first, outcome = world.text.texts()
    assert "still stopping" in first and "workers: stopped 1 worker" in outcome
    # The alarm, its outcome, and the alarm's first repeat.
    assert ["stopped 1 worker" in text["Twiml"] for text in twilio.texts] == [False, True, True]


def test_a_resume_is_the_outcome_of_a_stop_that_had_none(world):
    world.latency["target workers"] = 100
    world.configure(BURST, WITH_SMS)
    world.spend(60)
    world.run(20, tick=1)
    world.engine.inbox.send(Command(ResumeRequest(), lambda reply: None))
    world.run()
    assert "burst resumed" in world.text.texts()[-1]


def test_still_spending_gives_the_whole_sum_and_the_spender_at_most_once_in_five_minutes(world):
    world.configure(f"{BURST}\ndaily: {{sources: api, spend: 55, per: day, stop: workers}}")
    world.spend(60, key="stopped")
    world.run()
    world.run(20)
    world.spend(188, key="missed")
    world.run(60)
    for _ in range(7):
        world.spend(100, key="missed")
        world.run()
        world.restart()
    _, first = world.team.alerts
    assert first.headlines == tuple(f"{rule} is still spending: $288.00 since the stop" for rule in ("burst", "daily"))
    assert first.brief[0] == "Top key missed: $288.00."
    world.run(220)
    assert len(world.team.alerts) == 2
    world.run(20)
    assert "burst is still spending: $888.00 since the stop" in world.team.texts()[2]


def test_three_hundred_incidents_warn_open_and_close_in_one_message_each(world):
    world.latency["target workers"] = 1  # With 64 sweeps at a time, they take five seconds.
    world.configure(PER_KEY)
    world.workers.find = lambda sweep: Found([Resource(sweep.only, sweep.only, running=False)])
    for usd in (40, 20):
        for number in range(300):
            world.spend(usd, key=f"k{number}")
        world.run(10 if usd == 40 else 20, tick=2)
    world.runtime.step_clock(86400)
    world.run(5, tick=1)
    assert not world.incidents()
    assert [alert.level for alert in world.team.alerts] == ["warning", "critical", "info", "info"]
    warning, trip, _outcome, resumed = world.team.texts()
    assert all("And 290 more." in text for text in (warning, trip, resumed))


def test_incidents_that_trickle_in_share_a_few_messages_and_none_is_left_out(world):
    world.configure(PER_KEY.replace("stop: workers, ", "warn_at: [], "), PARTS.replace("every: 10s", "every: 1s"))
    for number in range(30):
        world.spend(60, key=f"k{number}")
        world.run(1, tick=1)
    world.run(30)
    assert len(world.team.alerts) <= 6
    assert sum(len(alert.incidents) for alert in world.team.alerts) == 30


def test_a_flood_holds_back_neither_another_rule_nor_a_stop_that_fails(world):
    rules = PER_KEY.replace("auto_resume: true", "warn_at: []") + "\n" + BURST.replace("}", ", where: {model: m}}")
    world.configure(rules, PARTS.replace("every: 10s", "every: 1s"))
    world.workers.up, world.workers.stuck = {"stuck": True}, {"stuck"}
    for number in range(13):  # By then the pause is 12 s.
        world.spend(60, key=f"k{number}")
        world.run(1, tick=1)
    world.spend(60, key="stuck")
    world.run(2, tick=1)
    assert "NOT STOPPED" in world.team.texts()[-1]
    world.spend(60, key="k0", model="m")
    world.run(3, tick=1)
    assert "burst tripped" in world.team.texts()[-1]


def test_a_warning_never_follows_its_own_trip(world):
    world.configure(PER_KEY)
    world.team.failure = Failure("down")
    world.spend(40, key="fast")
    world.spend(40, key="slow")
    world.run()
    world.spend(20, key="fast")
    world.run()
    world.team.failure = None
    world.run(120)
    trip, warning = world.team.texts()
    assert "tripped for key fast" in trip
    assert "passed 75% for key slow" in warning and "fast" not in warning


def test_what_someone_switches_back_on_is_stopped_again_and_announced(world):
    world.configure(BURST, WITH_SMS)
    world.spend(60)
    world.run()
    world.workers.up["w1"] = True
    world.run(60)
    assert world.workers.up == {"w1": False}
    _, update = world.text.texts()
    assert "workers: w1 came back on, and was stopped again" in update
    assert "stopped 1 worker" in update and "To resume: " in update


def test_twilios_reason_is_kept_when_its_code_is_zero(world, ring):
    ring(lambda request: Response({"code": 0, "message": "Trial accounts have limited parameter access"}, 400))
    world.spend(60)
    world.run()
    assert "limited parameter access" in world.status()["alerts"]["phone"]["error"]
