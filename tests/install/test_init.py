"""`init`, the schema for editors, and the shipped examples."""

import json
import os
import re
import socket
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from jsonschema import Draft7Validator

from spend_watchdog.cli.main import main
from spend_watchdog.config.load import load
from spend_watchdog.install import first_config
from spend_watchdog.install.shipped import shipped
from tools import schema

SCHEMA = shipped("deploy/config.schema.json")
SECRET = "sk-very-secret"


@pytest.fixture
def home(monkeypatch, host):
    """A bare host: only this test's own agent counts as one, and no socket can be made."""
    for name in ("AWS_ACCESS_KEY_ID", "SLACK_WEBHOOK_URL", "LITELLM_MASTER_KEY", "LITELLM_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(first_config, "_AGENT_PROGRAMS", (host.agent,))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("init contacted something"))
    return Path.home()


def init(path):
    return CliRunner().invoke(main, ["init", "-c", str(path)], catch_exceptions=False)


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
    assert [*config.sources, *config.targets, *config.alerts] == ["openai", "ec2", "instances", "team", "phone"]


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
