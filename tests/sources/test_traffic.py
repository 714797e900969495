"""The `traffic` source on the real kernel. Whatever runs it does so in private namespaces."""

import json
import os
import socket
import struct
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from spend_watchdog.cli.main import main
from spend_watchdog.config.load import load
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Poll
from spend_watchdog.core.units import DAY, HOUR
from spend_watchdog.host import sockets
from spend_watchdog.install import files, first_config
from spend_watchdog.sources.base import sent_bytes
from spend_watchdog.sources.traffic import TrafficSettings
from tests.support.host import eventually
from tests.support.private import private, set_names
from tests.support.uploads import ADDRESS, HOST, PORT, Sender, reset, sink

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the source is refused elsewhere")

PARTS = """
    timezone: UTC
    sources:
      api: {type: openai, admin_key: scripted, every: 10s}
      wire: {type: traffic, hosts: provider.test, priced_like: api}
    targets:
      workers: {type: process, name: scripted}
      agents: {type: process, name: agent.py, action: pause}
    alerts:
      team: {type: slack, webhook_url: "http://127.0.0.1:1/scripted"}
"""


class Meter:
    """Polls the source as the engine does, and keeps what it reads."""

    def __init__(self, hosts=HOST, names=None):
        set_names(names or {ADDRESS: HOST})
        self.accepted = sink()
        self.settings = TrafficSettings(type="traffic", hosts=hosts, price="10")
        self.now, self.memo, self.charges, self.source = 1e9, {}, {}, None
        self.restart()

    def restart(self, down_for=0):
        if self.source:
            self.source.close()
        self.now += down_for
        self.source = self.settings.build(None)
        self.source.open("wire", None)
        return self.read()

    def read(self, after=1, *, lost=False):
        self.now += after
        reading = self.source.read(Poll(self.now, 0, self.memo))
        if not lost:
            self.memo = json.loads(json.dumps(self.memo | reading.memo))
            self.charges |= {charge.id: charge for charge in reading.charges}
        return reading

    @property
    def tokens(self):
        return sum(charge.tokens for charge in self.charges.values())

    def comes_to(self, tokens):
        """Close events come a moment late. One more reading shows that nothing is counted again."""
        eventually(lambda: self.read(0.01) and self.tokens >= tokens, 10)
        self.read()
        assert self.tokens == tokens


@private
def test_four_bytes_are_a_token_and_a_charge_names_its_host_user_and_process(tmp_path):
    meter, agent = Meter(), Sender(tmp_path)
    agent.send(400_000)

    (charge,) = meter.read().charges

    assert (charge.tokens, charge.usd, charge.estimated) == (100_000, 1_000_000, True)
    tags = dict(charge.labels)
    assert (tags["host"], tags["user"]) == (HOST, "root")
    assert tags["process"].startswith(f"agent.py[{agent.process.pid}]")


@private
def test_short_connections_count_over_both_families(tmp_path):
    meter, agent = Meter(names={ADDRESS: HOST, "::1": HOST}), Sender(tmp_path)
    for address in (ADDRESS, "::1", f"::ffff:{ADDRESS}"):
        agent.send(4_000, address, connections=20, keep=False)
        agent.send(40_000, address)
    meter.comes_to(3 * (20 * 1_000 + 10_000))


@private
def test_traffic_to_other_addresses_and_ports_counts_nothing(tmp_path):
    meter, agent = Meter(), Sender(tmp_path)
    sink(8443)
    for keep in (False, True):
        for address, port in (("127.0.0.3", PORT), (ADDRESS, 8443), ("::1", PORT)):
            agent.send(400_000, address, port, keep=keep)
    agent.send(400, keep=False)
    meter.comes_to(100)


@private
def test_the_kernels_filters_pick_exactly_the_most_addresses_that_can_be_watched(tmp_path):
    sink()
    agent = Sender(tmp_path)
    watched = [f"127.{n % 7}.{n % 3}.{n}" for n in range(1, 255)] + ["::1", "2001:db8::1"]
    endpoints = [endpoint for address in watched for endpoint in sockets.resolve(address, PORT)]
    meter, reached, closed = sockets.SocketMeter(endpoints), set(endpoints[:-1]), set()
    assert len(endpoints) == sockets.MOST_ENDPOINTS
    for address in (*watched[:-1], "127.0.0.1", "127.3.1.9", "127.200.0.1"):
        agent.send(4, address)
    assert {each.peer for each in meter.sample().open} == reached

    agent.process.kill()
    eventually(lambda: closed.update(each.peer for each in meter.sample().closed) or closed == reached)


@private
def test_each_byte_counts_once_across_polls_lost_readings_and_restarts(tmp_path):
    meter, agent = Meter(), Sender(tmp_path)
    agent.send(4_000)
    meter.comes_to(1_000)
    agent.send(4_000)
    meter.restart()
    meter.comes_to(2_000)
    agent.send(4_000, keep=False)
    for _ in range(3):
        meter.read(20, lost=True)
    meter.comes_to(3_000)
    meter.restart()
    meter.read(20)
    assert (meter.tokens, meter.memo["sent"]) == (3_000, {})


@private
def test_a_connection_that_is_reset_and_closed_an_hour_later_counts_once(tmp_path):
    """As happens to a paused agent. The close event then tells of all that the connection ever sent."""
    meter, agent = Meter(), Sender(tmp_path)
    agent.send(4_000_000)
    meter.comes_to(1_000_000)
    reset(meter.accepted[0])
    meter.read()
    meter.restart()
    meter.read(HOUR)
    assert len(meter.memo["sent"]) == 1
    agent.hang_up()
    eventually(lambda: meter.read() and not meter.memo["sent"])
    assert meter.tokens == 1_000_000


@private
def test_a_connection_that_was_reset_before_the_first_start_counts_nothing_when_it_closes(tmp_path, monkeypatch):
    """A client's pool keeps a dead connection until its next call."""
    meter, agent = Meter(), Sender(tmp_path)
    agent.send(4_000_000)
    reset(meter.accepted[0])
    time.sleep(0.2)
    monkeypatch.setattr(sent_bytes, "time", SimpleNamespace(monotonic=lambda: 0))  # The run stays younger than that.
    meter.restart()
    agent.hang_up()
    eventually(lambda: meter.read() and meter.memo["sent"])
    assert meter.tokens == 0


@private
def test_what_an_open_connection_has_sent_does_not_count_again_when_the_database_is_replaced(tmp_path):
    meter, agent = Meter(), Sender(tmp_path)
    agent.send(4_000_000)
    meter.comes_to(1_000_000)
    meter.memo, meter.charges = {}, {}
    meter.read()
    agent.send(400)
    meter.comes_to(100)


@private
def test_after_a_request_too_brief_to_be_named_it_looks_between_polls(tmp_path):
    meter, agent = Meter(), Sender(tmp_path)
    agent.send(40_000, keep=False)
    meter.comes_to(10_000)
    assert [charge.labels for charge in meter.charges.values()] == [(("host", HOST),)]

    def named():
        agent.send(40_000, keep=False, lasting=0.1)
        return ["process" for charge in meter.read().charges if "process" in dict(charge.labels)]

    eventually(named)


@pytest.mark.parametrize("down_for", [70, DAY])
@private
def test_what_was_sent_while_the_watchdog_was_down_is_spread_over_that_time(tmp_path, down_for):
    meter, agent = Meter(), Sender(tmp_path)
    agent.send(4_000_000)
    (charge,) = meter.restart(down_for).charges
    assert charge.end - charge.start == pytest.approx(down_for, abs=60)


@private
def test_a_new_address_counts_from_when_it_is_learnt_and_an_old_one_for_an_hour_more(tmp_path):
    meter, agent = Meter(), Sender(tmp_path)
    agent.send(4_000_000, "127.0.0.3")
    set_names({"127.0.0.3": HOST})
    eventually(lambda: meter.read(10) and len(meter.memo["addresses"]) == 2)
    agent.send(4_000, "127.0.0.3")
    agent.send(4_000, keep=False)
    meter.comes_to(2_000)

    meter.read(HOUR)
    eventually(lambda: meter.read(10) and len(meter.memo["addresses"]) == 1)
    agent.send(4_000, keep=False)
    agent.send(400, "127.0.0.3", keep=False)
    meter.comes_to(2_100)


@private
def test_the_watchdogs_own_connections_count_nothing_however_short(tmp_path):
    meter = Meter()
    mine = [socket.create_connection((ADDRESS, PORT)) for _ in range(2)]
    for connection in mine:
        connection.sendall(struct.pack("I", 100_000) + bytes(100_000))
        connection.recv(1)
    mine[0].close()
    Sender(tmp_path).send(400, keep=False)
    meter.comes_to(100)


@private
def test_without_privilege_it_counts_another_users_bytes_and_names_the_user(tmp_path):
    meter, agent = Meter(), Sender(tmp_path)
    os.setuid(65534)
    meter.restart()
    agent.send(4_000)
    (charge,) = meter.read().charges
    assert (charge.tokens, dict(charge.labels)) == (1_000, {"host": HOST, "user": "root"})


@private
def test_lost_close_events_are_reported_and_other_addresses_cause_none(tmp_path, monkeypatch):
    monkeypatch.setattr(sockets, "_BACKLOG", 1)
    meter, agent = Meter(), Sender(tmp_path)
    agent.send(400, "127.0.0.3", connections=50, keep=False)
    assert meter.read().error is None

    agent.send(400, connections=50, keep=False)
    reading = meter.read()
    assert "the kernel dropped some counts" in reading.error
    assert [notice.text for notice in reading.notices] == [reading.error]


@private
def test_a_name_that_does_not_resolve_is_reported_and_never_taken_for_zero(tmp_path):
    meter = Meter(hosts=[HOST, "missing.test"])
    assert meter.read().error == "cannot look up missing.test"

    set_names({})
    meter.restart()
    Sender(tmp_path).send(400)
    meter.comes_to(100)

    meter.memo = {}
    with pytest.raises(Failure, match=r"cannot look up provider\.test, missing\.test"):
        meter.restart()


def watch(world, rules, real=("wire",)):
    set_names({ADDRESS: HOST})
    sink()
    world.configure(rules, PARTS, real=real)


@private
def test_priced_like_is_blind_until_there_is_a_price_and_then_takes_the_last_day_with_spend(world, tmp_path):
    watch(world, "early: {sources: wire, spend: 50, within: 10m}")
    world.run(2, tick=1)
    Sender(tmp_path).send(200_000)
    world.run(2, tick=1)
    assert world.rule() == ("blind", 0)
    assert "it has no price, since api shows no spend" in world.team.texts("warning")[0]

    world.spend(900, at=world.now - 5 * DAY, tokens=1_000_000)
    world.spend(20, at=world.now - 2.5 * DAY, tokens=1_000_000)
    world.run(11, tick=1)
    Sender(tmp_path).send(400_000)
    world.run(2, tick=1)
    assert world.rule() == ("ok", 3)


@private
def test_a_tokens_limit_needs_no_price_and_each_process_pauses_only_the_offender(world, tmp_path):
    rule = "early: {sources: wire, tokens: 100000, within: 10m, each: process, stop: agents, resume_after: 1m}"
    watch(world, rule, real=("wire", "agents"))
    agents = [Sender(tmp_path), Sender(tmp_path)]

    def paused():
        return [psutil.Process(agent.process.pid).status() == psutil.STATUS_STOPPED for agent in agents]

    agents[0].send(390_000)
    agents[1].send(410_000)
    world.run(2, tick=1)
    assert paused() == [False, True]

    world.run(70)
    assert paused() == [False, False]


@private
def test_alerts_that_found_nothing_to_stop_or_are_still_spending_name_the_sender(world, tmp_path):
    watch(world, "burst: {sources: api, spend: 50, within: 10m, stop: workers}")
    world.workers.up.clear()
    helper = Sender(tmp_path, "helper.py")
    for _ in range(2):
        helper.send(4_000)
        world.spend(60)
        world.run(90)

    tripped, leak = world.team.texts("critical")
    assert ("found nothing to stop" in tripped, "still spending" in leak) == (True, True)
    for text in (tripped, leak):
        assert f"helper.py[{helper.process.pid}]" in text
        assert f"of user root to {HOST}" in text


@private
def test_check_reads_the_price_before_the_source_that_needs_it(tmp_path):
    set_names({ADDRESS: HOST})
    call = {"time": time.time() - 3 * DAY, "model": "gpt-4-turbo", "input_tokens": 1000, "output_tokens": 0}
    (tmp_path / "usage.jsonl").write_text(f"{json.dumps(call)}\n" * 2000)
    parts = PARTS.replace("openai, admin_key: scripted", "usage-log, path: usage.jsonl")
    done = run(tmp_path, "check", "--json", parts=parts, rule="spend: 50")
    assert json.loads(done.stdout)["sources"]["wire"]["state"] == "ok"


def run(folder, *words, parts=PARTS, rule="spend: 50, stop: agents"):
    path = folder / "config.yaml"
    path.write_text(f"{parts}    state_dir: state\n    rules:\n      early: {{sources: wire, within: 10m, {rule}}}\n")
    return CliRunner().invoke(main, [*words, "-c", str(path)], catch_exceptions=False)


@linux_only
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (", action: pause", "", 'rule early reads traffic, and its target "agents" does not pause'),
        ("process, name: agent.py, action: pause", "command, run: [halt]", 'target "agents" does not pause'),
        (", priced_like: api", "", "needs priced_like or price, since rule early limits its spend"),
        ("like: api", "like: apy", 'no source named "apy" reports dollars and tokens. Did you mean "api"?'),
        ("like: api", "like: wire", 'no source named "wire" reports dollars and tokens'),
        ("like: api", "like: api, price: 3", "does not go with priced_like"),
        ("priced_like: api", "price: 0", "must be more than zero"),
        ("provider.test", '"*.provider.test"', "is not HOST or HOST:PORT"),
        ("provider.test", '"provider.test:http"', "is not HOST or HOST:PORT"),
    ],
)
def test_a_mistake_is_named(tmp_path, right, wrong, message):
    done = run(tmp_path, "simulate", parts=PARTS.replace(right, wrong))
    assert (done.exit_code, message in " ".join(done.output.split())) == (2, True)


def test_on_macos_it_is_a_config_error(tmp_path, monkeypatch):
    monkeypatch.setattr("spend_watchdog.sources.traffic.sys", type("sys", (), {"platform": "darwin"}))
    done = run(tmp_path, "simulate")
    assert (done.exit_code, "traffic works only on Linux" in done.output) == (2, True)


def test_hosts_are_read_as_people_type_them():
    typed = "API.example.com., https://llm.example.com/v1, 10.0.0.1:8443, [::1]:8443, http://plain.example.com"
    assert list(map(str, TrafficSettings(type="traffic", hosts=typed).hosts)) == [
        *("api.example.com", "llm.example.com", "10.0.0.1:8443", "[::1]:8443", "plain.example.com:80")
    ]


@private
def test_init_adds_an_early_pause_beside_a_provider_and_install_lets_it_ask_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "dummy-key")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setattr(first_config, "_AGENT_PROGRAMS", ("agent.py",))
    Sender(tmp_path)
    path = tmp_path / "first.yaml"
    CliRunner().invoke(main, ["init", "-c", str(path)], catch_exceptions=False)

    config = load(path)
    (early,) = (rule for rule in config.rules.values() if rule.sources == ("traffic",))
    assert (config.sources["traffic"].priced_like, early.stop, early.resume_after) == ("openai", ("agent.py",), 600)
    assert (config.rules["burst"].stop, config.cautions) == (("agent.py",), ())
    assert "\nRestrictAddressFamilies=AF_NETLINK\n" in files.system_unit(config, tmp_path, [])
    del config.sources["traffic"]
    assert "AF_NETLINK" not in files.system_unit(config, tmp_path, [])


@linux_only
@pytest.mark.parametrize(("backstop", "least", "most"), [("50", 50, 55), ("5000", 250, 350)])
def test_simulate_shows_the_early_pause_its_lifts_and_its_error(tmp_path, backstop, least, most):
    rules = f"spend: 50, stop: agents, resume_after: 10m}}\n      burst: {{sources: api, spend: {backstop}"
    arguments = {"rule": f"{rules}, within: 10m, stop: workers"}
    result = json.loads(run(tmp_path, "simulate", "fast-loop", "--json", **arguments).stdout)
    assert "about 5% low" in " ".join(run(tmp_path, "simulate", "fast-loop", **arguments).output.split())
    assert least <= result["scenarios"]["fast-loop"]["loss"] <= most
