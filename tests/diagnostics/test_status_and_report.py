"""`status` and `report` at a glance."""

import csv
import json
import random
import time

import pytest
from click.testing import CliRunner

from spend_watchdog.cli.main import main
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.units import DAY, HOUR
from spend_watchdog.daemon.snapshot import snapshot
from spend_watchdog.diagnostics.burn import burns
from spend_watchdog.diagnostics.report import SpendReport
from tests.support.world import PARTS

BURST = "burst: {sources: api, spend: 50, within: 10m, stop: workers}"
DAILY = "daily: {sources: api, spend: 400, per: day, stop: workers}"


@pytest.fixture
def cli(world, monkeypatch):
    """The command line, at the world's time."""

    def run(*words):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: world.now)
            return CliRunner().invoke(main, [*words, "-c", str(world.config.path)], catch_exceptions=False)

    return run


def burning(world):
    return burns(world.config, snapshot(world.engine, running=True), world.now)


def test_status_shows_a_bar_the_burn_and_when_the_limit_comes_in_plain_text(world, cli):
    world.configure(f"{BURST}\n{DAILY}")
    world.spend(30, at="11:50", until="11:55")  # Five minutes late, as a provider's usage is.
    world.run(0)
    world.run(10)
    world.store.close()
    text = cli("status").stdout
    assert "[############........]  $30.00 of $50.00 in 10m; burning $360.00/h, limit in 3m20s" in text
    assert "[##..................]  $30.00 of $400.00 today; burning $360.00/h, limit in 1h2m" in text
    assert "api  ok        read 0s ago" in text
    assert text.isascii() and "\x1b" not in text


def test_a_pace_that_never_reaches_the_limit_says_no_time_and_an_old_one_is_no_burn(world):
    world.configure(f"{BURST}\n{DAILY}")
    world.spend(1, at="11:55", until="12:00")
    world.run()
    assert burning(world) == {"burst": (12_000_000, None), "daily": (12_000_000, None)}
    world.run(1200)
    assert burning(world) == {}


def test_a_burst_burns_at_its_own_pace_until_it_is_stopped(world):
    world.configure(f"{BURST}\n{DAILY}")
    world.spend(1, at="11:57")
    world.run()
    assert burning(world) == {}  # One call has no pace.
    for _ in range(6):
        world.spend(5)
        world.run()
    assert burning(world)["daily"].hourly == 1_800_000_000
    world.spend(20)
    world.run()
    assert (world.workers.up, burning(world)) == ({"w1": False}, {})
    for _ in range(3):  # Something that the stop missed.
        world.spend(1)
        world.run()
    assert burning(world)["daily"].hourly == 360_000_000


def test_a_subscriptions_dollars_are_marked_in_alerts_status_and_report(world, cli):
    world.configure(f"{BURST}\ndaily: {{sources: api, spend: 100, per: day}}\nn: {{sources: api, calls: 9, per: day}}")
    world.spend(10)
    world.run()
    assert "API prices" not in cli("status").stdout + cli("report").stdout
    world.api.extra = {"subscription": True}
    world.spend(50)
    world.run()
    world.api.extra = {}
    world.restart()
    assert "burst tripped: $60.00 of $50.00 at API prices in 10m" in world.team.texts("critical")[0]
    assert "$60.00 of $100.00 at API prices today" in world.team.texts("warning")[0]
    assert "$60.00 of $100.00 at API prices today" in cli("status").stdout
    assert "2 of 9 calls today" in cli("status").stdout
    assert "The last 7d: $60.00 at API prices" in cli("report").stdout


def test_a_calendar_range_has_whole_days_of_the_configs_zone_and_its_csv_adds_up(world, cli):
    world.configure("r: {sources: api, spend: 100, per: month}", PARTS.replace("UTC", "Asia/Kathmandu"))
    world.spend(1, at="2026-03-03T23:59:59+05:45", key="a")
    world.spend(2, at="2026-03-04T00:00+05:45", key="a", tokens=7)
    world.spend(4, at="2026-03-04T23:59:59+05:45", key="a")
    world.spend("0.000008", at="2026-03-04T12:00+05:45", key='=HYPERLINK("x"),y', model=" @é")
    world.spend(32, at="2026-03-05T12:00+05:45", until="2026-03-06T12:00+05:45", key="b")
    world.spend(64, at="2026-03-06T00:00+05:45", key="a")
    world.run()
    days = "report", "--since", "2026-03-04", "--until", "2026-03-05"

    assert "From 2026-03-04 to 2026-03-05: $22.00" in cli(*days).stdout
    report = json.loads(cli(*days, "--json").stdout)
    assert (report["usd"], report["until"], report["incidents"]) == (22.000008, "2026-03-05T18:15:00Z", [])
    assert sum(report["sources"]["api"]["series"].values()) == pytest.approx(22.000008, abs=1e-9)
    rows = csv.DictReader(cli(*days, "--csv").stdout.splitlines())
    assert [[row[column] for column in ("day", "source", "key", "model", "usd", "tokens")] for row in rows] == [
        ["2026-03-04", "api", '\'=HYPERLINK("x"),y', "' @é", "0.000008", "0"],
        ["2026-03-04", "api", "a", "", "6", "7"],
        ["2026-03-05", "api", "b", "", "16", "0"],
    ]
    everything = cli("report", "--since", "2001-01-01", "--until", "2099-01-01", "--csv")
    assert sum(float(row["usd"]) for row in csv.DictReader(everything.stdout.splitlines())) == pytest.approx(103.000008)
    assert "spend before 2026-03-01 00:00 may be missing from api" in everything.stderr


@pytest.mark.parametrize(
    ("words", "why"),
    {
        "--since 2026-02-30": "is not a date",
        "--since 03/04/2026": "is not a date",
        "--since 2026-03-11": "is in the future",
        "--since 2026-03-05 --until 2026-03-04": "is after --until",
        "--until 2020-01-01": "only the last 400d",
        "--until 9999-12-31": "is not a date",
        "--csv --json": "does not go with",
    }.items(),
)
def test_a_bad_range_is_refused(world, cli, words, why):
    world.configure(BURST)
    done = cli("report", *words.split())
    assert (done.exit_code, why in done.stderr) == (2, True)


def test_before_the_first_run_the_report_is_unknown_and_not_zero(host):
    host.configure(
        "sources: {log: {type: usage-log, path: usage.jsonl}}\nrules: {r: {sources: log, spend: 5, per: day}}"
    )
    host.spend(3)
    text, as_json, as_csv = (
        CliRunner().invoke(main, ["report", "-c", str(host.config), *form]) for form in ([], ["--json"], ["--csv"])
    )
    assert "The last 7d: unknown" in text.stdout and "$0" not in text.stdout and "simulate --history" in text.stdout
    assert json.loads(as_json.stdout)["usd"] is None
    assert "has read nothing of this time" in as_csv.stderr


def test_a_range_from_before_anything_was_read_is_unknown_and_not_zero(world, cli):
    world.configure(DAILY)
    world.run()
    february = "report", "--since", "2026-02-01", "--until", "2026-02-28"
    assert "$0" not in cli(*february).stdout
    report = json.loads(cli(*february, "--json").stdout)
    assert (report["usd"], report["incomplete"]) == (None, ["api"])


def test_the_report_charts_the_spend_names_the_top_and_tells_each_incident(world, cli):
    world.configure(BURST)
    world.spend(4, at="2026-03-05T09:00Z", key="key_b", model="small")
    world.spend(60, key="key_a \x1b[2J", model="large")
    world.run()
    for launch in range(30):
        world.workers.up[f"cron{launch}"] = True
        world.run(1)
    world.resume("burst", by="ada")
    text = cli("report").stdout
    assert "The last 7d: $64.00" in text and "-^\n" in text and "$60.00 |" in text
    assert text.index("$60.00  key_a ?[2J") < text.index("$4.00  key_b")
    assert "Incident 1, closed after 30s" in text and "Mar 10 12:00:10  workers stopped: w1" in text
    assert "more, which --json lists" in text and text.isascii() and "\x1b" not in text
    report = json.loads(cli("report", "--json", "--since", "1 day").stdout)
    assert (report["usd"], report["sources"]["api"]["top"]["model"]) == (60, {"large": 60})
    assert "burst resumed by ada" in [line["detail"] for line in report["incidents"][0]["timeline"]]


@pytest.mark.parametrize("seed", range(5))
def test_the_chart_adds_up_to_the_total(world, seed):
    dice = random.Random(seed)
    world.configure("r: {sources: api, spend: 1000000, per: month}", PARTS.replace("UTC", "Asia/Kathmandu"))
    for _ in range(100):
        start = world.now - dice.uniform(0, 9 * DAY)
        world.spend(dice.randint(1, 99), at=start, until=start + dice.choice([0, 60, DAY]))
    world.run()
    for span in (1, HOUR, 7 * DAY, 366 * DAY):
        report = SpendReport(world.engine.context, world.now - span)
        assert sum(report.total.steps[step] for step in range(report.width)) == report.total.usd
    assert report.total.usd == sum(charge.usd for charge in world.api.charges.values())


def test_sources_that_may_overlap_get_no_total_and_one_never_read_is_not_zero(world, cli):
    world.configure(BURST, PARTS.replace("sources:\n", "sources:\n  log: {type: usage-log, path: gone}\n"), ["log"])
    world.spend(5)
    world.run()
    text = cli("report").stdout
    assert "no total" in text and "log  unknown: never read" in text and "api  $5.00" in text
    assert json.loads(cli("report", "--json").stdout)["usd"] is None


def test_the_report_says_so_when_a_source_has_stopped_reading(world, cli):
    world.configure(BURST)
    world.run(60)
    assert "there may be more" not in cli("report").stdout
    world.api.failure = Failure("down")
    world.run(60)
    assert "not all has been read from api" in cli("report").stdout
    assert json.loads(cli("report", "--json").stdout)["incomplete"] == ["api"]


def test_status_does_not_show_a_source_that_was_never_read_as_no_spend(world, cli):
    parts = PARTS.replace("sources:\n", "sources:\n  log: {type: usage-log, path: gone}\n")
    world.configure(BURST.replace("api", "[api, log]"), parts, ["log"])
    world.run(60)
    assert "$0.00 of $50.00 in 10m, not counting log (never read)" in cli("status").stdout


def test_since_needs_a_unit(world, cli):
    world.configure(BURST)
    done = cli("report", "--since", "7")
    assert (done.exit_code, "needs a unit" in done.stderr) == (2, True)


def test_ack_is_recorded_with_and_without_a_daemon(host):
    host.configure(
        "sources: {log: {type: usage-log, path: usage.jsonl}}\nrules: {r: {sources: log, spend: 5, per: day}}"
    )
    ack = ["ack", "-c", str(host.config)]
    assert "No daemon is running" in CliRunner().invoke(main, ack).stdout
    host.start()
    host.spend(6)
    host.until(lambda seen: seen["incidents"])
    assert "Acknowledged: r tripped" in CliRunner().invoke(main, ack).stdout
    host.until(lambda seen: seen["incidents"][0]["acknowledged"])
