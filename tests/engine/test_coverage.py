"""Where the watchdog cannot see or cannot act, it says so."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from unicodedata import normalize

import pytest

from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.ports import KEY_IDS, Notice
from tests.support.host import eventually
from tests.support.world import PARTS

DAILY = "daily: {sources: api, spend: $100, per: day, stop: workers, %s}"
LOG = """\
sources:
  log: {type: usage-log, path: usage.jsonl}
targets:
  workers: {type: process, name: %s}
rules:
  burst: {sources: log, spend: $50, within: 10m, stop: workers, %s}
"""


def warnings(world):
    return "\n".join(world.status()["warnings"])


@pytest.mark.parametrize(
    ("typed", "reported"),
    [
        ("/srv/shop/", "/srv/shop"),
        ("/srv/shop", "/srv/shop/"),
        ("~/shop", "~/shop"),
        (normalize("NFD", "/srv/café"), "/srv/café"),
        ("/srv/café", normalize("NFD", "/srv/café")),
    ],
)
def test_where_matches_a_folder_however_it_is_spelt(world, typed, reported):
    world.configure(DAILY % f"where: {{project: {typed}}}")
    world.spend(30, project=os.path.expanduser(reported))
    world.run()
    assert (world.rule(), warnings(world)) == (("ok", 30), "")


@pytest.mark.parametrize("typed", ["/srv/Shop", "shop", "[/srv/blog, /srv/shopp]"])
def test_a_where_that_matches_nothing_names_the_nearest_value(world, typed):
    world.configure(DAILY % f"where: {{project: {typed}}}")
    assert not warnings(world)
    world.spend(30, project="/srv/shop")
    world.spend(1, project="/srv/blog")
    world.run()
    assert 'matches none of the spend so far. The nearest value is "/srv/shop"' in warnings(world)


@pytest.mark.parametrize(
    ("where", "why"), [("project: shop", "none of it has a project"), ("key: a, model: y", "never occur together")]
)
def test_a_where_that_no_charge_can_pass_says_why(world, where, why):
    world.configure(DAILY % f"where: {{{where}}}")
    world.spend(30, key="a", model="x")
    world.spend(30, key="b", model="y")
    world.run()
    assert why in warnings(world)


def test_a_listed_value_that_has_yet_to_spend_is_no_slip(world):
    world.configure(DAILY % "where: {project: [shop, archive]}")
    world.spend(30, project="shop")
    world.spend(1, project="blog")
    world.run()
    assert not warnings(world)


def test_a_key_is_counted_and_resumed_by_its_name(world):
    world.configure(DAILY % "where: {key: nightly}, each: key")
    world.spend(120, key="w1")
    world.spend(500, key="w2")
    world.api.extra = {"memo": {KEY_IDS: {"nightly": "w1"}}, "names": {"w1": "nightly", "w2": "nightly"}}
    world.run()
    assert ([incident["each"] for incident in world.incidents()], warnings(world)) == (["w1"], "")
    world.resume("daily", value="nightly", allow="5")
    assert not world.incidents()


def test_a_name_that_fits_two_tripped_keys_resumes_neither(world):
    world.configure(DAILY % "each: key")
    world.spend(120, key="w1")
    world.spend(120, key="w2")
    world.api.extra = {"names": {"w1": "nightly", "w2": "nightly"}}
    world.run()
    with pytest.raises(Refusal, match='several values are named "nightly"'):
        world.resume("daily", value="nightly", allow="5")


def test_a_sources_fault_is_announced_once_and_stands_until_it_is_mended(world):
    world.configure(DAILY % "")
    world.api.extra = {"faults": ["no key is named nightly"]}
    world.run(60)
    assert world.status()["faults"] == ["source api: no key is named nightly"]
    assert len(world.team.texts("warning")) == 1
    world.api.extra = {"faults": []}
    world.run()
    assert not world.status()["faults"]


def test_no_kind_of_warning_crowds_out_another(world):
    world.configure(DAILY % "")
    prices = [Notice(f"price model-{n}", f"no price for model-{n}") for n in range(100)]
    world.api.extra = {"notices": [*prices, Notice("bad lines", "skipped 50 bad lines")]}
    world.run(60)
    assert "skipped 50 bad lines" in warnings(world)
    assert "skipped 50 bad lines" in world.team.texts("warning")[0]
    assert len(world.status()["warnings"]) == 22


def test_a_rule_says_how_much_of_its_window_a_young_source_misses(world):
    parts = PARTS.replace("type: openai, admin_key", "type: openrouter, api_key")
    world.configure("month: {sources: api, spend: $100, per: month, stop: workers}", parts)
    world.run(60)
    world.restart(down_for=86400)
    assert "what was spent there before 2026-03-10T12:00:00Z is not counted" in warnings(world)
    world.skip_to("2026-04-01T00:01Z")
    assert not warnings(world)


def test_a_source_that_has_never_been_read_is_blind_within_minutes_however_rarely_it_is_polled(world):
    world.latency["source api"] = 1000
    world.configure(DAILY % "", PARTS.replace("every: 10s", "every: 4h"))
    world.run(130)
    assert "rule daily does not count source api, which has never been read" in warnings(world)
    world.run(200)
    assert world.rule() == ("blind", 0)
    assert "source api is blind" in world.team.texts("warning")[0]


def test_check_warns_of_a_where_that_fits_nothing_and_simulate_gives_its_rule_no_credit(host):
    host.configure(LOG % (host.agent, "where: {project: Shop}"))
    host.spend(1, project="shop")
    assert 'The nearest value is "shop"' in host.json("check")["warnings"][0]
    host.start()
    host.until(lambda seen: seen["warnings"])
    done = host.cli("simulate", "fast-loop", "--max-loss", "100")
    assert done.returncode == 3
    assert "Left out: burst" in done.stdout


@pytest.mark.parametrize("command", ["check", "drill"])
def test_a_target_that_finds_nothing_while_the_agents_log_grows_is_a_fault(host, command):
    host.configure(LOG % (host.agent, ""))
    writer = f"""
        import json, time
        for _ in range(1000):
            with open({str(host.usage_log)!r}, "a") as log:
                print(json.dumps({{"time": time.time(), "usd": 0.001}}), file=log)
            time.sleep(0.1)
        """
    host.launch(writer, name=f"other_{host.token}.py")
    eventually(host.usage_log.read_text)
    done = host.cli(command)
    assert done.returncode == 1
    assert "it finds nothing while log logs new spend, so rule burst would stop nothing" in done.stdout


def test_a_target_may_find_nothing_once_its_agent_has_finished(host):
    host.configure(LOG % (host.agent, ""))
    host.spend(1)
    assert host.cli("check").returncode == 0


def test_state_that_cannot_be_read_in_either_copy_is_kept_and_its_loss_is_told(world):
    world.configure(DAILY % "")
    world.spend(120)
    world.run()
    world.close()
    state_dir = world.config.state_dir
    spoilt = (state_dir / "held.json").read_text().replace('"cause":"limit"', '"cause":"other"')
    (state_dir / "held.json").write_text(spoilt)
    with closing(sqlite3.connect(state_dir / "watchdog.db")) as db, db:
        db.execute("UPDATE documents SET body = ? WHERE name = 'state'", [json.dumps(json.loads(spoilt)["state"])])
    world.api.charges.clear()
    world.team.alerts.clear()
    world.restart()
    world.run()
    (kept,) = state_dir.glob("held.json.corrupt-*")
    assert kept.read_text() == spoilt
    assert list(state_dir.glob("watchdog.db.corrupt-*"))
    (critical,) = world.team.texts("critical")
    assert "no longer enforced" in critical and str(kept) in critical
    assert "still hold" not in "".join(world.team.texts())
    assert "no longer enforced" in world.status()["faults"][0]


@pytest.mark.skipif(sys.platform != "linux" and not os.geteuid(), reason="only chattr can keep root from writing")
def test_status_does_not_say_ok_after_a_trip_in_a_state_dir_that_has_turned_read_only(host):
    host.configure(LOG % (host.agent, ""))
    agent = host.launch()
    host.start()
    host.until(lambda seen: seen["sources"]["log"]["state"] == "ok")
    lock, unlock = (["chmod", "a-w"], ["chmod", "u+w"]) if os.geteuid() else (["chattr", "+i"], ["chattr", "-i"])
    if subprocess.run([*lock, host.state_dir]).returncode:
        pytest.skip("this file system has no read-only folders for root")
    try:
        host.spend(60)
        agent.wait(30)
        seen = host.json()
        assert "read-only" in seen["faults"][-1]
        eventually(lambda: host.json()["rules"]["burst"]["state"] == "tripped")
    finally:
        subprocess.run([*unlock, host.state_dir], check=True)
