"""`init`, the schema for editors, and the shipped examples."""

import json
import os
import re
import socket
import time
from datetime import datetime
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from click.testing import CliRunner
from jsonschema import Draft7Validator

from spend_watchdog.cli.main import main
from spend_watchdog.config.load import load
from spend_watchdog.core.units import DOLLAR
from spend_watchdog.install import first_config
from spend_watchdog.install.shipped import shipped
from tests.support.agent_logs import append, reply
from tools import schema

SCHEMA = shipped("deploy/config.schema.json")
SECRET = "sk-very-secret"
NOW = datetime(2026, 3, 20, 18).astimezone()  # In the local zone, which a first config uses.


@pytest.fixture
def home(monkeypatch, host):
    """A bare host: only this test's own agent counts as one, and no socket can be made."""
    for name in ("AWS_ACCESS_KEY_ID", "SLACK_WEBHOOK_URL", "LITELLM_MASTER_KEY", "LITELLM_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(first_config, "_AGENT_PROGRAMS", (host.agent,))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("init contacted something"))
    return Path.home()


def run(command, path, *words):
    with patch.object(time, "time", NOW.timestamp):
        return CliRunner().invoke(main, [command, "-c", str(path), *words], catch_exceptions=False)


def init(path, *words):
    return run("init", path, *words)


def session(home, day, calls, name="s"):
    """It begins at noon on that day of the month. Its calls cost $0.60 and come five seconds apart."""
    id, noon = f"{name}{day}", NOW.replace(day=day, hour=12).timestamp()
    lines = (reply(f"{id}.{n}", noon + 5 * n, 150_000, 10_000, sessionId=id) for n in range(calls))
    append(home / f".claude/projects/app/{id}.jsonl", *lines)


def work(home, days, calls):
    """A session on each of the days before today."""
    for day in range(NOW.day - days, NOW.day):
        session(home, day, calls)


def limits(path):
    return {name: rule.limit / DOLLAR for name, rule in load(path).rules.items()}


def schema_errors(text):
    return [
        error.message for error in Draft7Validator(json.loads(SCHEMA.read_text())).iter_errors(yaml.safe_load(text))
    ]


def test_on_a_bare_host_it_writes_a_valid_dry_run_with_three_rules(home):
    path = home / "new/folder/config.yaml"

    assert f"spend-watchdog check -c {path}" in init(path).output

    config = load(path)
    assert config.dry_run
    assert list(config.rules) == ["burst", "daily", "monthly"]
    assert path.stat().st_mode & 0o777 == 0o600
    assert path.read_text().startswith(f"# yaml-language-server: $schema={SCHEMA.as_uri()}\n")
    assert schema_errors(path.read_text()) == []


def test_it_uses_all_that_it_finds_counts_nothing_twice_and_copies_no_secret(home, host, monkeypatch):
    for folder in (".claude", 'odd: #"codex"', ".aws"):
        (home / folder).mkdir()
    (home / ".aws/credentials").write_text(SECRET)
    monkeypatch.setenv("CODEX_HOME", str(home / 'odd: #"codex"'))
    for name in ("OPENAI_ADMIN_KEY", "ANTHROPIC_ADMIN_KEY", "OPENROUTER_API_KEY", "LITELLM_MASTER_KEY"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("SLACK_WEBHOOK_URL", f"http://127.0.0.1:1/{SECRET}")
    host.launch()

    output = init(host.config).output

    config, text = load(host.config), host.config.read_text()
    assert SECRET not in output + text
    assert {name: (rule.sources, rule.stop) for name, rule in config.rules.items() if "burst" in name} == {
        "burst": (("claude-code", "codex"), ("claude", "codex")),
        "total-burst": (("claude-code", "codex"), ("claude", "codex")),
        "api-burst": (("openai", "anthropic", "openrouter"), (host.agent,)),
        "litellm-burst": (("litellm",), ()),
        "aws-burst": (("ec2",), ()),
    }
    assert yaml.safe_load(text)["sources"]["codex"]["path"] == [os.environ["CODEX_HOME"]]
    assert list(config.alerts) == ["team"]
    assert config.cautions == ()
    assert schema_errors(text) == []


def test_what_it_leaves_commented_out_is_valid_once_taken_in(home, host, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert "it takes an admin key" in init(host.config).output
    assert list(load(host.config).sources) == ["ec2"]

    host.config.write_text(re.sub(r"(?m)^  # (?= |[\w-]+:)", "  ", host.config.read_text()))

    config = load(host.config, secrets=False)
    assert [*config.sources, *config.targets, *config.alerts] == [
        "openai",
        "ec2",
        "instances",
        "team",
        "phone",
        "ntfy",
        "desktop",
    ]


def test_a_heavy_user_gets_limits_that_the_past_never_reached_and_a_session_meets_its_own_first(home, host):
    work(home, days=6, calls=150)

    done = init(host.config, "--enforce")

    chosen, config = limits(host.config), load(host.config)
    assert chosen.pop("monthly") >= 2 * 31 * 6 * 90 / 7
    assert chosen == {"burst": 150, "session": 200, "total-burst": 250, "daily": 300}
    assert [name for name, rule in config.rules.items() if rule.each == "session"] == ["burst", "session"]
    assert not config.dry_run
    assert re.search(r"burst +\$150.00 in 10m, for each session +your peak: \$72.00", done.stdout)
    assert "Reading the history of claude-code: 100%" in done.stderr
    replayed = run("simulate", host.config, "--history", "30d", "--json")
    assert {rule["trips"] for rule in json.loads(replayed.stdout)["history"].values()} == {0}
    assert schema_errors(host.config.read_text()) == []


@pytest.mark.parametrize(
    ("days", "calls", "burst", "daily"), [(6, 25, 30, 100), (6, 1, 25, 100), (2, 20, 50, 200), (1, 150, 150, 300)]
)
def test_a_light_user_gets_lower_limits_but_only_after_some_days(home, host, days, calls, burst, daily):
    work(home, days, calls)
    init(host.config)
    assert (limits(host.config)["burst"], limits(host.config)["daily"]) == (burst, daily)


def test_a_past_runaway_raises_no_limit_but_that_of_the_period_that_still_holds_it(home, host):
    work(home, days=6, calls=20)
    session(home, day=9, calls=400)
    session(home, day=10, calls=1600)

    output = init(host.config).stdout

    assert limits(host.config) == {"burst": 50, "session": 100, "total-burst": 100, "daily": 200, "monthly": 4000}
    assert "Left out, as a likely runaway: Mar 09 ($240.00), Mar 10 ($960.00)." in output
    assert "already spent: monthly." in output


def test_a_runaway_earlier_today_does_not_pause_every_agent(home, host):
    work(home, days=6, calls=20)
    session(home, NOW.day, calls=500)
    init(host.config)
    assert (limits(host.config)["session"], limits(host.config)["daily"]) == (100, 500)


def test_dear_days_that_come_often_are_ordinary_work(home, host):
    work(home, days=6, calls=1)
    for day in range(1, 6):
        session(home, day, calls=350)
    assert "Left out" not in init(host.config).stdout
    assert limits(host.config)["session"] == 500


def test_a_past_that_may_be_nothing_but_a_runaway_raises_the_limits_only_so_far(home, host):
    work(home, days=1, calls=1500)
    assert "between the usual limit and 5 times it.\nIf a peak was itself a runaway" in init(host.config).stdout
    assert [limits(host.config)[name] for name in ("session", "daily", "monthly")] == [500, 1000, 10_000]


def test_logs_that_cannot_be_read_lower_no_limit(home, host):
    work(home, days=6, calls=1)
    append(home / ".codex/something-else", b"")
    assert "warning: source codex:" in init(host.config).output
    assert limits(host.config)["burst"] == 50


def test_an_agent_that_no_source_sees_is_pointed_to_exec(home, host):
    host.launch()
    assert f"no source sees it. Cap it with: spend-watchdog exec --spend 50 -- {host.agent}" in init(host.config).output


def test_ntfy_gets_a_topic_that_is_kept_out_of_the_config(home, host):
    assert "takes the address" in init(host.config, "--ntfy", "my topic").output

    (topic,) = re.findall(r"https://ntfy.sh/(spend-watchdog-\w{24})", init(host.config, "--ntfy").output)

    assert load(host.config).alerts["ntfy"].url.reveal().startswith(f"ntfys://ntfy.sh/{topic}")
    assert topic not in host.config.read_text()
    assert (host.folder / "credentials/NTFY_APPRISE_URL").stat().st_mode & 0o777 == 0o600
    assert init(host.folder / "second.yaml", "--ntfy").exit_code == 2
    assert not (host.folder / "second.yaml").exists()


def test_a_desktop_gets_a_notice(home, host, monkeypatch):
    assert "No alert would tell you of a stop" in init(home / "headless.yaml").output
    (home / "notify-send").touch(0o755)
    monkeypatch.setenv("PATH", str(home))
    monkeypatch.setenv("WAYLAND_DISPLAY", "wayland-0")
    monkeypatch.setattr(os, "geteuid", lambda: 4242)
    init(host.config)
    assert list(load(host.config).alerts) == ["desktop"]


def test_it_replaces_nothing_and_follows_no_link(home):
    (home / "mine.yaml").write_text("mine")
    (home / "link.yaml").symlink_to(home / "elsewhere")

    assert (init(home / "mine.yaml").exit_code, init(home / "link.yaml").exit_code) == (2, 2)
    assert "cannot write" in init(home / "mine.yaml/config.yaml").output
    assert (home / "mine.yaml").read_text() == "mine"
    assert not (home / "elsewhere").exists()


@pytest.mark.parametrize("name", ["laptop", "server", "aws"])
def test_each_example_loads_without_a_warning(name):
    path = shipped(f"deploy/examples/{name}.yaml")
    config = load(path, secrets=False)
    assert config.dry_run
    assert [caution for caution in config.cautions if "other users" not in caution] == []
    assert schema_errors(path.read_text()) == []


def test_the_shipped_schema_is_the_generated_one():
    Draft7Validator.check_schema(json.loads(schema.generate()))
    assert SCHEMA.read_text() == schema.generate(), schema.__doc__


AS_TYPED = """
x-window: &window {within: 10 min}
mode: Dry_Run
alerts:
prices: {"*": {input: 10, output: $40}}
sources:
  log: {type: Usage_Log, path: usage.jsonl, lag: 0}
targets:
  hook: {type: command, run: [sleep, 1, true]}
  instances: {type: ec2, tags: {agent: true}, regions: us-east-1}
rules:
  burst: {<<: *window, sources: log, spend: 50, stop: "hook, instances", where: {key: 7}}
  daily: {sources: [log], tokens: "500,000", per: Day, warn_at: [50, 75%], auto_resume: yes}
"""


def test_the_schema_accepts_what_the_loader_accepts(tmp_path):
    (tmp_path / "config.yaml").write_text(AS_TYPED)
    assert list(load(tmp_path / "config.yaml").rules) == ["burst", "daily"]
    assert schema_errors(AS_TYPED) == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("spend:", "spent:"),
        ("Usage_Log", "usage"),
        ("path: usage.jsonl, ", ""),
        ("lag:", "admin_key:"),
        ("per: Day", "per: fortnight"),
        ("spend: 50", "spend: "),
        ("alerts:", "alert:"),
    ],
)
def test_the_schema_flags_a_mistake(right, wrong):
    assert schema_errors(AS_TYPED.replace(right, wrong))
