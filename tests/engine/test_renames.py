"""Renaming or removing an entry neither doubles spend nor strands a block."""

import json

import pytest

from spend_watchdog.alerts.apprise import AppriseSettings
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Reading
from spend_watchdog.core.units import DAY
from spend_watchdog.daemon.snapshot import snapshot
from spend_watchdog.diagnostics.report import SpendReport
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
MONTHLY = "monthly: {sources: api, spend: 100, per: month, stop: workers}"


def trip(world, rules=BURST, usd=60):
    world.configure(rules)
    world.spend(usd)
    world.run()


def rename(world, old, new, rules, parts=PARTS):
    if old in world.parts:
        world.parts[new] = world.parts.pop(old)
    world.configure(rules.replace(old, new), parts.replace(f"{old}:", f"{new}:"))
    world.run()


def logs(world, **paths):
    sources = "".join(f"  {name}: {{type: usage-log, path: {path}}}\n" for name, path in paths.items())
    rules = "".join(f"r_{name}: {{sources: {name}, spend: 1000, per: month}}\n" for name in paths)
    world.configure(rules, f"timezone: UTC\nsources:\n{sources}", real=paths)
    world.run(2)
    return {name: world.rule(f"r_{name}")[1] for name in paths}


def reported(world):
    return SpendReport(world.engine.context, 7 * DAY).public()["usd"]


def test_a_renamed_source_keeps_its_spend_and_counts_it_once_also_when_rolled_up(world):
    trip(world, MONTHLY, 30)
    world.restart(down_for=3 * DAY)
    world.run(120)
    rename(world, "api", "openai", MONTHLY)
    assert (world.rule(), reported(world)) == (("ok", 30), 30)
    world.openai.charges.clear()  # As with a running total, the past cannot be read again.
    rename(world, "openai", "again", MONTHLY.replace("api", "openai"), PARTS.replace("api:", "openai:"))
    assert (world.rule(), reported(world)) == (("ok", 30), 30)


def test_a_hold_that_borrows_a_renamed_sources_credentials_still_finds_them(world):
    trip(world)
    world.store.state.holds["w1"].undo["source"] = "api"
    world.store.touch()
    world.run()
    rename(world, "api", "openai", BURST)
    assert world.store.state.holds["w1"].undo == {"source": "openai"}


def test_a_renamed_source_keeps_its_running_totals(world):
    world.configure(MONTHLY)
    world.engine.pollers["api"].take(Reading(memo={"key_a": 812}), world.now)
    world.run()
    rename(world, "api", "router", MONTHLY)
    assert world.store.ledger.memo("router") == {"key_a": 812}


def test_sources_that_swap_leave_and_return_keep_their_own_spend(world):
    for name, usd in (("one", 1), ("two", 20), ("new", 300)):
        (world.folder / name).write_text(json.dumps({"time": world.now, "usd": usd}) + "\n")
    assert logs(world, a="one", b="two") == {"a": 1, "b": 20}
    for name in ("one", "two"):
        (world.folder / name).write_text("")
    assert logs(world, a="two", b="one") == {"a": 20, "b": 1}
    assert logs(world, a="new", c="two") == {"a": 300, "c": 20}
    assert logs(world, d="one") == {"d": 1}
    assert reported(world) == 1


def test_a_source_with_a_new_name_and_a_new_key_starts_afresh_and_does_not_double(world):
    for name in ("one", "copy"):
        (world.folder / name).write_text(json.dumps({"time": world.now, "usd": 5, "id": "x"}) + "\n")
    logs(world, a="one")
    assert (logs(world, b="copy"), reported(world)) == ({"b": 5}, 5)


@pytest.mark.parametrize("limit", ["100", "110"])
def test_a_renamed_rule_does_not_trip_again_on_spend_that_was_resumed(world, limit):
    trip(world, MONTHLY, 120)
    world.resume("monthly", allow="10")
    rename(world, "monthly", "budget", MONTHLY.replace("100", limit))
    assert (world.status()["rules"]["budget"], world.workers.up) == (
        {"state": "ok", "value": 0, "limit": 10},
        {"w1": True},
    )


def test_an_allowance_is_not_read_in_another_unit(world):
    world.configure(MONTHLY.replace("spend", "tokens"))
    world.spend(1, tokens=200)
    world.run()
    world.resume("monthly", allow="50")
    world.configure(MONTHLY)
    world.spend(1, at=world.now + 1)
    world.run()
    assert world.status()["rules"]["monthly"] == {"state": "ok", "value": 1, "limit": 100}


def test_mending_a_channel_clears_its_failure(world):
    world.configure(BURST, real=["team"])
    world.store.state.channel_errors["team"] = "no_service"
    world.store.touch()
    world.run()
    world.restart()
    assert world.status()["alerts"]["team"]["error"] == "no_service"
    world.configure(BURST, PARTS.replace("/scripted", "/mended"), real=["team"])
    assert world.status()["alerts"]["team"]["error"] is None


def test_an_open_incident_follows_its_rule_and_pages_nobody_again(world):
    trip(world)
    rename(world, "burst", "spike", BURST)
    assert ([(i["id"], i["rule"]) for i in world.incidents()], len(world.team.alerts)) == ([(1, "spike")], 1)
    assert "Restored: w1" in world.resume("spike")
    world.run()
    assert not world.incidents()


def test_an_incident_does_not_pass_to_a_rule_with_another_limit_and_other_targets(world):
    trip(world)
    parts = PARTS.replace("targets:\n", "targets:\n  servers: {type: process, name: other}\n")
    world.configure("huge: {sources: api, spend: 5000, within: 10m, stop: servers}", parts)
    world.run()
    assert (world.servers.up, world.workers.up) == ({"w1": True}, {"w1": False})
    assert "Restored: w1" in world.resume("burst")


def test_a_renamed_target_keeps_its_holds(world):
    trip(world)
    rename(world, "workers", "agents", BURST)
    assert (world.incidents()[0]["targets"], len(world.team.alerts)) == ({"agents": "stopped"}, 1)
    world.resume("burst")
    assert world.agents.up == {"w1": True}


def test_a_waiting_alert_follows_its_channel(world):
    world.configure(BURST)
    world.team.failure = Failure("down")
    world.spend(60)
    world.run()
    world.team.failure = None
    rename(world, "team", "ops", BURST)
    assert len(world.ops.texts("critical")) == 1
    assert world.status()["alerts"] == {"ops": {"error": None, "waiting": 0}}


def test_a_removed_rule_that_was_resumed_does_not_trip_when_it_is_put_back(world):
    trip(world)
    world.configure(MONTHLY)
    assert "Restored: w1" in world.resume("burst")
    world.configure(BURST)
    world.run()
    assert (world.rule(), world.workers.up) == (("ok", 0), {"w1": True})


def test_nothing_that_is_stored_depends_on_a_password(world, monkeypatch):
    monkeypatch.setattr(AppriseSettings, "mistakes", lambda *_: ())
    parts = PARTS.replace("targets:\n", 'targets:\n  hook: {type: command, run: [login, "--password=${WORD}"]}\n')
    parts += '  mail: {type: apprise, url: "mailtos://ada:${WORD}@example.com"}\n'
    known = []
    for password in ("hunter2", "letmein"):
        monkeypatch.setenv("WORD", password)
        world.configure(BURST, parts, real=["hook", "mail"])
        known.append(world.store.state.known)
    assert known[0] == known[1]


def test_a_sweep_that_outlives_the_rename_of_its_target_still_leaves_its_hints(world, monkeypatch):
    sweeps = []
    world.configure(BURST)
    find = world.workers.find
    monkeypatch.setattr(world.workers, "find", lambda sweep: sweeps.append(sweep) or find(sweep))
    world.spend(60)
    world.run()
    (incident,) = world.store.state.incidents
    incident.stops = {"agents": incident.stops["workers"]}  # As a reload does.
    sweeps[0].advise(["Scale it up again."])
    world.run(0)
    assert incident.stops["agents"].hints == ["Scale it up again."]


def test_status_shows_how_to_resume_a_rule_that_has_lost_its_targets(world):
    trip(world)
    world.configure(BURST.replace(", stop: workers", ""))
    world.run()
    (incident,) = snapshot(world.engine, running=True).incidents
    (command,) = incident.commands
    assert command.startswith("spend-watchdog resume burst")
    assert world.workers.up == {"w1": False}
    world.resume("burst")
    assert world.workers.up == {"w1": True}


def test_resuming_another_rule_names_what_a_rule_with_no_targets_still_holds(world):
    trip(world, f"{BURST}\n{MONTHLY}", usd=120)
    world.configure(f"{BURST}\n{MONTHLY.replace(', stop: workers', '')}")
    world.run()
    assert "Still held by monthly: w1. To lift that: spend-watchdog resume monthly" in world.resume("burst")
    assert world.workers.up == {"w1": False}
