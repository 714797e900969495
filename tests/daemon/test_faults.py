"""The host is in trouble, and the stop still happens."""

import glob
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from spend_watchdog.core.units import DAY
from spend_watchdog.demo.standins import SlackStandIn
from spend_watchdog.store.ledger import Ledger
from tests.support import faults
from tests.support.host import PROGRAM, eventually

pytestmark = pytest.mark.slow

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
# It takes every block as soon as it is freed, as a runaway's log does.
GLUTTON = """
import os, sys, time
file = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
while True:
    try:
        os.write(file, bytes(4096))
    except OSError:
        time.sleep(0.002)
"""


@pytest.fixture
def slack(host, serve):
    inbox = SlackStandIn()
    host.configure(f"""
        sources: {{log: {{type: usage-log, path: usage.jsonl}}}}
        targets: {{workers: {{type: process, name: {host.agent}, action: pause}}}}
        alerts: {{team: {{type: slack, webhook_url: "{serve(inbox)}/hook"}}}}
        rules: {{burst: {{sources: log, spend: 50, within: 10m, stop: workers}}}}
    """)
    return lambda words: eventually(lambda: [m["text"] for m in inbox.messages if words in m["text"]])


def paused(agent):
    return psutil.Process(agent.pid).status() == "stopped"


def value(seen):
    return seen["rules"]["burst"]["value"] / 1e6


class SmallDisk:
    """The state folder on a tmpfs that only this test's processes see."""

    def __init__(self, host):
        host.state_dir.mkdir()
        script = 'mount -t tmpfs -o size=4m,mode=700 tmpfs "$0" && echo mounted && exec sleep 300'
        holder = host.spawn(["unshare", "--mount", "sh", "-c", script, host.state_dir], stdout=subprocess.PIPE)
        with holder.stdout:
            if not holder.stdout.readline():
                pytest.skip("needs root, to mount a small disk in a private namespace")
        self.host, self.enter = host, ["nsenter", "--mount", "--target", str(holder.pid)]
        self.filler = host.state_dir / "filler"
        host.state_dir = Path(f"/proc/{holder.pid}/root{host.state_dir}")

    def fill(self):
        self.glutton = self.host.spawn([*self.enter, sys.executable, "-c", GLUTTON, self.filler])
        eventually(lambda: not os.statvfs(self.host.state_dir).f_bfree)

    def free(self):
        self.glutton.kill()
        self.glutton.wait()
        (self.host.state_dir / "filler").unlink()

    def cli(self, *words):
        line = [*self.enter, *PROGRAM, *words, "-c", self.host.config]
        return subprocess.run(line, capture_output=True, text=True)


needs_namespaces = pytest.mark.skipif(sys.platform != "linux", reason="needs mount namespaces")


@needs_namespaces
def test_on_a_full_disk_it_stops_reports_restarts_and_resumes(host, slack):
    disk, agent = SmallDisk(host), host.launch()
    host.start(disk.enter)
    host.spend(20)
    host.until(lambda seen: value(seen) == 20)
    disk.fill()
    host.spend(40)
    eventually(lambda: paused(agent))
    assert slack("burst tripped") and slack("cannot write in")
    status = disk.cli("status", "--json")
    assert (status.returncode, json.loads(status.stdout)["incidents"][0]["targets"]) == (3, {"workers": "stopped"})

    host.crash()
    assert json.loads(disk.cli("status", "--json").stdout)["incidents"][0]["id"] == 1
    second = host.launch()
    host.start(disk.enter)
    eventually(lambda: paused(second))
    assert "Restored" in disk.cli("resume", "burst").stdout
    assert not paused(agent) and not paused(second)

    disk.free()
    seen = host.until(lambda seen: not seen["faults"])
    assert (value(seen), seen["incidents"]) == (0, [])
    host.crash()
    assert json.loads(disk.cli("report", "--json").stdout)["usd"] == 60


@needs_namespaces
def test_a_first_start_on_a_full_disk_still_stops_and_saves_later(host, slack):
    disk, agent = SmallDisk(host), host.launch()
    disk.fill()
    host.daemon = host.spawn([*disk.enter, *PROGRAM, "run", "-c", host.config], stderr=subprocess.DEVNULL)
    host.spend(60)
    eventually(lambda: paused(agent))
    assert slack("cannot write in")
    assert "Is the disk full?" in disk.cli("status").stdout
    disk.free()
    eventually(lambda: (host.state_dir / "ballast").exists() and (host.state_dir / "held.json").exists())
    host.crash()
    disk.fill()
    assert "Restored" in disk.cli("resume", "burst").stdout
    assert not paused(agent)
    assert json.loads(disk.cli("status", "--json").stdout)["incidents"] == []


def test_a_corrupt_database_is_set_aside_and_announced_and_its_stops_hold_and_lift(host, slack):
    agent = host.launch()
    host.start()
    host.spend(60)
    slack("burst tripped")
    host.daemon.terminate()
    host.daemon.wait()
    wreck = os.urandom(20_000)
    (host.state_dir / "watchdog.db").write_bytes(wreck)
    assert host.json()["incidents"][0]["rule"] == "burst"
    assert "corrupt" in host.cli("report").stderr
    second = host.launch()
    host.start()
    eventually(lambda: paused(second))
    (aside,) = host.state_dir.glob("*.corrupt-*")
    assert aside.read_bytes() == wreck and str(aside) in slack("set aside")[0]
    host.until(lambda seen: value(seen) == 60)
    assert host.cli("resume", "burst").returncode == 0
    assert not paused(agent) and not paused(second)


def test_a_state_folder_that_is_deleted_under_the_daemon_is_written_again(host, slack):
    agent = host.launch()
    host.start()
    host.spend(60)
    host.until(lambda seen: "'stopped'" in str(seen["incidents"]))
    host.usage_log.write_text("")
    shutil.rmtree(host.state_dir.rename(host.folder / "trash"))
    eventually(lambda: (host.state_dir / "ballast").exists() and host.seen())
    assert "already running" in host.cli("run").stderr
    host.crash()
    assert host.json("report")["usd"] == 60
    assert "Restored" in host.cli("resume", "burst").stdout
    assert not paused(agent)


def run(world, seconds=30):
    """As the service does."""
    end = world.now + seconds
    while world.now < end:
        world.engine.shielded(lambda: world.run(end - world.now))


def wreck_table(world, table):
    store = world.store
    store.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    (page,) = store.db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [table]).fetchone()
    with open(world.config.state_dir / "watchdog.db", "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    store.db.execute("PRAGMA shrink_memory")


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("table", ["charges", "charges_by_time", "documents", "journal"])
def test_damage_anywhere_in_the_file_costs_no_stop_and_counts_nothing_twice(world, table, restart):
    world.configure(BURST)
    world.spend(30)
    world.run()
    wreck_table(world, table)
    if restart:
        world.close()
        world.engine = None
        world.restart()
    world.spend(30)
    run(world)
    assert (world.workers.up, world.rule()) == ({"w1": False}, ("tripped", 60))
    assert len(world.team.texts("critical")) == sum("set aside" in text for text in world.team.texts()) == 1
    assert list(world.config.state_dir.glob("*.corrupt-*"))
    assert "Restored: w1" in world.resume("burst")
    world.spend(1)
    run(world)
    assert world.rule() == ("ok", 1)


def test_a_garbled_cell_and_a_lost_file_are_announced_too(world):
    world.configure(BURST)
    world.spend(60, key="a")
    world.run()
    world.store.db.execute("UPDATE charges SET labels = '{\"key'")
    world.restart()
    world.close()
    (world.config.state_dir / "watchdog.db").unlink()
    world.restart()
    assert ["set aside" in text or "missing" in text for text in world.team.texts()] == [False, True, True]
    assert (world.rule(), len(world.incidents())) == (("tripped", 60), 1)


def test_corruption_met_on_the_way_out_loses_no_hold(world):
    world.configure(BURST)
    world.spend(60)
    world.run()
    wreck_table(world, "documents")
    world.store.close()
    world.restart()
    assert "Restored: w1" in world.resume("burst")


def test_a_database_file_that_is_deleted_or_locked_by_a_stranger_loses_nothing(world):
    world.configure(BURST)
    world.spend(20)
    world.run()
    (path := world.config.state_dir / "watchdog.db").unlink()
    world.run()
    with closing(sqlite3.connect(path, isolation_level=None)) as stranger:
        stranger.execute("BEGIN IMMEDIATE")
        world.spend(40)
        world.run()
        assert world.workers.up == {"w1": False}
    world.run()
    world.api.charges.clear()
    world.restart()
    assert world.rule() == ("tripped", 60)
    assert ["database is locked" in text for text in world.team.texts("warning")] == [True]


def test_a_passing_database_error_costs_one_poll(world, monkeypatch):
    world.configure(BURST)
    world.spend(60)
    with closing(sqlite3.connect(":memory:")) as db, pytest.raises(sqlite3.Error) as caught:
        db.execute("SELECT abs(-9223372036854775807 - 1)")

    def fail(*args):
        monkeypatch.undo()
        raise caught.value

    monkeypatch.setattr(Ledger, "_look_up", fail)
    run(world)
    assert (world.workers.up, world.rule()) == ({"w1": False}, ("tripped", 60))
    assert not list(world.config.state_dir.glob("*.corrupt-*"))


def test_a_clock_that_was_months_ahead_for_a_while_loses_neither_history_nor_new_spend(world):
    world.configure("r: {sources: api, spend: 50, per: month, stop: workers}")
    world.spend(60)
    world.run()
    world.resume("r", allow="40")
    world.spend(5, at=world.now + 1)
    world.run()
    world.runtime.step_clock(500 * DAY)
    world.run(120)
    world.runtime.step_clock(-500 * DAY)
    world.run()
    assert world.rule() == ("ok", 5)
    world.runtime.step_clock(90 * DAY)
    world.run(3 * 3600, tick=60)
    world.runtime.step_clock(-90 * DAY)
    world.api.charges.clear()
    world.spend(70)
    world.run()
    assert world.workers.up == {"w1": False}


def test_with_the_clock_stepped_an_hour_either_way_the_stop_still_happens(host, slack):
    library = next(iter(glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")), None)
    if not library:
        pytest.skip("needs libfaketime (Debian's faketime)")
    clock, agent = host.folder / "clock", host.launch()
    clock.write_text("+0\n")
    fake = {"FAKETIME_TIMESTAMP_FILE": str(clock), "FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    host.start(env={"LD_PRELOAD": library, "NO_FAKE_STAT": "1", **fake})
    for offset in (-3600, 0, 3600):  # An hour back, then forward twice.
        (host.folder / "next").write_text(f"{offset:+}\n")
        (host.folder / "next").replace(clock)
        host.until(lambda seen, by=offset: abs((seen["sources"]["log"]["last_read"] or 0) - time.time() - by) < 60)
        assert not host.seen()["incidents"]
        host.spend(60, time=time.time() + offset)
        eventually(lambda: paused(agent))
        assert "Restored" in host.cli("resume", "burst").stdout
        host.until(lambda seen: not seen["incidents"])
    assert "blind" not in host.log()


@pytest.mark.parametrize("fault", ["hung", "dripping"])
def test_with_every_peer_hung_or_dripping_the_stop_still_happens(host, serve, fault):
    with closing(socket.create_server(("127.0.0.1", 0), backlog=64)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}" if fault == "hung" else serve(lambda _: faults.drip())
        twilio = f'account_sid: AC123456, auth_token: hush, from: +12025550100, to: +12025550123, base_url: "{url}"'
        host.configure(f"""
            heartbeat: {url}/ping
            sources:
              log: {{type: usage-log, path: usage.jsonl}}
              api: {{type: openai, admin_key: sk-admin-x, base_url: "{url}"}}
            targets: {{workers: {{type: process, name: {host.agent}}}}}
            alerts:
              team: {{type: slack, webhook_url: "{url}/hook"}}
              text: {{type: sms, {twilio}}}
              ring: {{type: call, {twilio}}}
            rules: {{burst: {{sources: [log, api], spend: 50, within: 10m, stop: workers}}}}
        """)
        agent = host.launch()
        host.start()
        host.spend(60)
        assert agent.wait(30) == -9
        host.until(lambda seen: all(alert["waiting"] for alert in seen["alerts"].values()))
        assert host.launch().wait(30) == -9
        assert host.cli("resume", "burst").returncode == 0
        host.daemon.terminate()
        assert host.daemon.wait(10) == 0  # Sooner than any of their deadlines.
