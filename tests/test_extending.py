"""A new source, log format, dialect, target or channel is one module, in toys/, and one registry line."""

import json
import subprocess
import sys
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest
from click.testing import CliRunner

from spend_watchdog.cli.main import main
from spend_watchdog.config.load import load
from spend_watchdog.config.registry import KINDS
from spend_watchdog.core.charges import Charge
from spend_watchdog.core.units import DOLLAR, iso
from spend_watchdog.demo.loopback import Response
from spend_watchdog.gateway.dialects import DIALECTS
from spend_watchdog.host import processes
from tests.support.gateway import Running
from tests.toys.toy_dialect import Oracle

TOYS = Path(__file__).with_name("toys")
REGISTRY_LINES = {
    "sources": {"bill": "toy_bill:BillSettings", "toy": "toy_log:ToyLogSettings", "till": "toy_till:TillSettings"},
    "targets": {"lamp": "toy_lamp:LampSettings"},
    "alerts": {"diary": "toy_diary:DiarySettings", "button": "toy_button:ButtonSettings"},
}


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A host with the toys' files and no processes."""
    for section, lines in REGISTRY_LINES.items():
        package = import_module(f"spend_watchdog.{section}")
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(TOYS)])  # As if the toys were in its folder.
        for kind, line in lines.items():
            monkeypatch.setitem(KINDS[section], kind, line)
    monkeypatch.setattr(processes, "scan", dict)
    for name in ("AWS_ACCESS_KEY_ID", "SLACK_WEBHOOK_URL", "LITELLM_MASTER_KEY"):
        monkeypatch.delenv(name, raising=False)
    home = Path.home()
    (home / "bill").write_text("6")
    (home / "lamp").write_text("on")
    (home / ".toy/logs").mkdir(parents=True)
    call = {"id": "1", "timestamp": iso(time.time()), "model": "toy-1", "tokens": 2_000_000}
    (home / ".toy/logs/today.jsonl").write_text(json.dumps(call) + "\n")
    return home


@pytest.fixture
def config(home):
    (home / "toys.yaml").write_text(f"""
prices: {{toy-1: {{input: 2, output: 2}}}}
sources:
  bill: {{type: bill, file: bill}}
  agent: {{type: toy, path: {home}/.toy}}
targets:
  desk: {{type: lamp, file: {home}/lamp}}
alerts:
  notes: {{type: diary, file: {home}/diary}}
rules:
  billed: {{sources: bill, spend: 50, per: month, stop: desk}}
  logged: {{sources: agent, spend: 900, per: month, stop: desk}}
""")
    return home / "toys.yaml"


def run(command, config, *words):
    done = CliRunner().invoke(main, [command, "-c", str(config), *words], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def python(code, *arguments):
    return subprocess.check_output(
        [sys.executable, "-c", code, *arguments], cwd=TOYS.parents[1], text=True, timeout=120
    )


def test_init_detects_each_toy_and_writes_its_rules(home):
    output = run("init", home / "first.yaml")

    config = load(home / "first.yaml")
    assert f"toy logs in {home}/.toy\n  a toy bill\n  a toy lamp\n" in output
    assert [*config.sources, *config.targets, *config.alerts] == [
        "toy",
        "bill",
        "spend-watchdog-toy-agent",
        "lamp",
        "diary",
    ]
    assert config.rules["burst"].stop == ("spend-watchdog-toy-agent",)
    assert (config.rules["toys-early"].sources, config.rules["toys-early"].limit) == (("bill",), 9 * DOLLAR)


def test_asking_every_type_what_it_detects_loads_no_large_library():
    code = """
import sys, pathlib
from spend_watchdog.config.traits import Machine
from spend_watchdog.install.first_config import FirstConfig
FirstConfig(Machine("me", pathlib.Path.home(), frozenset({"AWS_PROFILE", "OPENAI_ADMIN_KEY"}), ()))
print(*sys.modules)
"""
    loaded = python(code).split()
    assert "spend_watchdog.sources.aws_ec2" in loaded
    assert not {"boto3", "botocore", "aiohttp", "apprise", "twilio", "slack_sdk"} & set(loaded)


def test_install_grants_what_each_toy_needs(config, monkeypatch):
    output = run("install", config, "--print")

    assert "# To read source bill.\n    AmbientCapabilities=CAP_NET_RAW\n" in output
    assert "AmbientCapabilities=CAP_DAC_READ_SEARCH" in output
    assert "SupplementaryGroups=diarists\n    SupplementaryGroups=lamps\n" in output
    assert "sources.bill.file must be given, as a path that starts with /" in output

    monkeypatch.setenv("TOY_CURRENCY", "USD")
    assert "Environment=TOY_CURRENCY=USD\n" in run("install", config, "--print", "--user")


def test_check_reads_the_toy_sources_and_lists_what_the_toy_target_would_stop(config, home):
    report = json.loads(run("check", config, "--json"))

    assert {name: rule["value"] for name, rule in report["rules"].items()} == {"billed": 6, "logged": 4}
    assert report["targets"]["desk"]["would_stop"] == ["the lamp"]
    assert (home / "lamp").read_text() == "on"


def test_simulate_plays_the_toys_with_their_own_delay_and_effect(config, home):
    (home / "steady.yaml").write_text("provider: litellm\nphases: {rate: $60/h, for: 1d}")

    output = run("simulate", config, str(home / "steady.yaml"))

    assert "Seen by bill (1h late, read every 1m), agent (read every 1s)." in output
    assert "Target desk ends the calls, after 7s of grace, if the agent needs light." in output
    assert "Stopped by billed after 1h50m7s:" in output  # 50m to spend $50, 1h of delay, 7s of grace.


def test_a_gateway_bills_and_refuses_calls_in_the_toy_dialect(home, serve, monkeypatch):
    monkeypatch.setitem(DIALECTS, "oracle", Oracle())
    upstream = serve(lambda request: Response({"engine": "toy-1", "words": 3_000_000}))
    prices = "prices: {toy-1: {input: 2, output: 2}}"

    with closing(Running(home, f"{upstream}/oracle", "spend: $5", top=prices)) as gateway:
        assert gateway.http.post("/ask", json={"engine": "toy-1"}).status_code == 200
        assert gateway.spent() == 6
        assert "cap" in gateway.http.post("/ask", json={"engine": "toy-1"}).json()["sorry"]


def test_check_install_and_simulate_accept_the_toy_dialect(home):
    """In a new process, since the choices of `api` are fixed when the gateway's settings are first imported."""
    (home / "oracle.yaml").write_text(
        "sources: {gw: {type: gateway, api: oracle}}\nrules: {cap: {sources: gw, spend: 5, per: day}}"
    )
    code = """
import sys
from spend_watchdog.gateway.dialects import DIALECTS
from tests.toys.toy_dialect import Oracle
DIALECTS["oracle"] = Oracle()
from spend_watchdog.cli.main import main
for words in ("check --offline", "install --print", "simulate fast-loop"):
    main([*words.split(), "-c", sys.argv[1]], standalone_mode=False)
"""
    output = python(code, home / "oracle.yaml")

    assert "is valid: 1 source and 1 rule" in output
    assert "ExecStart=" in output
    assert "Spent at bedrock. Seen by gw (before each call)." in output


def test_a_pushed_reading_trips_a_rule_and_a_pushed_command_lifts_the_stop(world, home):
    parts = f"""
    sources: {{shop: {{type: till, every: 1h}}}}
    targets: {{desk: {{type: lamp, file: {home}/lamp}}}}
    alerts: {{notes: {{type: diary, file: {home}/diary}}, red: {{type: button}}}}
    """
    world.configure(
        "cap: {sources: shop, spend: 5, within: 1h, stop: desk}", parts, real=["shop", "desk", "notes", "red"]
    )
    stored, replies = [], []

    import_module("spend_watchdog.sources.toy_till").OPEN["shop"](
        Charge("sale", world.now, world.now, 6 * DOLLAR), stored.append
    )
    world.run()
    assert (stored, (home / "lamp").read_text()) == ([True], "off")
    assert "the lamp" in (home / "diary").read_text()

    import_module("spend_watchdog.alerts.toy_button").OPEN["red"](replies.append)
    world.run()
    assert ([reply.status for reply in replies], (home / "lamp").read_text()) == ([0], "on")
