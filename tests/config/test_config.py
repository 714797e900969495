"""Configs as people type them, and errors that teach."""

import os
from pathlib import Path

import pytest

from spend_watchdog.config import locations
from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load

CLEAN = """\
sources:
  openai:
    type: openai
    admin_key: sk-admin-secret
targets:
  workers:
    type: process
    name: agent.py
alerts:
  phone:
    type: sms
    account_sid: AC123456
    auth_token: hush-hush
    from: +12025550100
    to: +12025550123
rules:
  burst:
    sources: [openai]
    spend: 50
    within: 10m
    stop: [workers]
"""


@pytest.fixture
def read(tmp_path):
    def read(*edits, text=CLEAN, **options):
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / "config.yaml", **options)

    return read


@pytest.fixture
def mistakes(read, tmp_path):
    def mistakes(*edits, **options):
        with pytest.raises(ConfigError) as raised:
            read(*edits, **options)
        return str(raised.value).replace(f"{tmp_path}/config.yaml:", "").splitlines()

    return mistakes


@pytest.mark.parametrize(
    ("typed", "usd"),
    [
        *((typed, 50) for typed in ("50", "$50", "50 USD", "050", "'$ 50.00'", "50$", "USD 50", "5e1")),
        *((typed, 1000) for typed in ("1,000", "1_000", "$1k", "1 000")),
        ("$1,250.50", 1250.5),
        ("0.845", 0.845),
    ],
)
def test_money(read, typed, usd):
    assert read("spend: 50", f"spend: {typed}").rules["burst"].limit == round(usd * 1e6)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("12,50", "comma"),
        ("0,500", "comma"),
        ("1.000", "could mean 1000 or 1.00"),
        ("€50", "US dollars"),
        ("0", "more than zero"),
        ("-7", "negative"),
        (".nan", "not a number"),
        (".inf", "not a number"),
        ("1e99", "is over"),
        ("", "has no value"),
        ("[50]", "single value"),
    ],
)
def test_money_that_is_refused(mistakes, typed, cause):
    (line,) = mistakes("spend: 50", f"spend: {typed}")
    assert line.startswith("19: rules.burst.spend: ")
    assert cause in line


@pytest.mark.parametrize(
    ("typed", "seconds"), [("10m", 600), ("10 min", 600), ("1h30m", 5400), ("2 hours", 7200), ("1.5 Days", 129600)]
)
def test_durations(read, typed, seconds):
    assert read("10m", typed).rules["burst"].within == seconds


@pytest.mark.parametrize("typed", ["+12025550123", "+1 (202) 555-0123", "[+1.202.555.0123]"])
def test_phone_numbers(read, typed):
    assert read("to: +12025550123", f"to: {typed}").alerts["phone"].to == ("+12025550123",)


@pytest.mark.parametrize("per", ["Day", "daily"])
def test_words_and_counts(read, per):
    rule = f"tokens: 500,000\n    per: {per}\n    warn_at: [75%, 50]"
    config = read("spend: 50\n    within: 10m", rule, "rules:", "mode: dry_run\nrules:")
    rule = config.rules["burst"]
    assert (config.dry_run, rule.limit, rule.per.unit, rule.warn_at) == (True, 500_000, "day", (50, 75))


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        "---\n# Mine.\n" + CLEAN.replace("\n", "   # why\n\n"),
        CLEAN.replace("[openai]", "openai").replace("[workers]", "\n      - workers"),
        "x-common: &common {within: 10m, spend: 1}\n" + CLEAN.replace("within: 10m", "<<: *common"),
    ],
)
def test_other_ways_to_save_the_same_file(read, text):
    assert read(text=text) == read()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("10m", "10", '20: rules.burst.within: "10" needs a unit'),
        ("to: +1", "to: ", '15: alerts.phone.to: "2025550123" needs a + and the country code'),
        ("within", "witin", '20: rules.burst.witin: unknown key. Did you mean "within"?'),
        ("admin_key", "adminkey", '4: sources.openai.adminkey: unknown key. Did you mean "admin_key"?'),
        ("alerts:", "alert:", '9: alert: unknown key. Did you mean "alerts"?'),
        ("within: 10m", "within: 10m\n    spend: 500", "21: rules.burst.spend: is repeated: it is also on line 19"),
        ("[workers]", "[worker]", '21: rules.burst.stop[0]: no target is named "worker". Did you mean "workers"?'),
        ("    spend", "\tspend", "19: a tab is not allowed here"),
        ("spend: 50", "spend:\u00a050", "20: this line or the one above has a no-break space"),
        ("rules:", "```yaml\nrules:", "16: a backtick is not allowed here"),
        ("    name: agent.py\n", "", "6: targets.workers: needs at least one selector"),
        ("name: agent.py", "match: .*", "8: targets.workers.match: fits every process"),
        ("name: agent.py", "match: '['", '8: targets.workers.match: "[" is not a regular expression'),
        ("name: agent.py", "name: agent.py\n    user:", "9: targets.workers.user: has no value"),
        ("type: process", "type: proces", '7: targets.workers.type: "proces" is unknown. Did you mean "process"?'),
        ("within: 10m", "within: 10m\n    per: day", "21: rules.burst.per: does not go with within"),
        ("    within: 10m\n", "", "17: rules.burst: needs a window"),
        ("within: 10m", "within: 10m\n    each: keys", '21: rules.burst.each: source "openai" (openai) has no label'),
        ("spend: 50\n    within: 10m", "rate: $20/h", '19: rules.burst.rate: source "openai" (openai) cannot answer'),
        ("within: 10m", "within: 10m\n    auto_resume: yes", "21: rules.burst.auto_resume: needs per"),
        ("within: 10m", "within: 10m\n    warn_at: 0.5", '21: rules.burst.warn_at: "0.5" could mean 0.5% or 50%'),
        ("type: openai", "type: openai\n    every: 100ms", '4: sources.openai.every: "100ms" must be 1s or more'),
        ("rules:", "timezone: Berlin\nrules:", '16: timezone: "Berlin" is not a time zone such as Europe/Berlin. Did'),
        ("rules:", "prices: {m: {input: 1, outptu: 2}}\nrules:", '16: prices.m.outptu: unknown key. Did you mean "out'),
        ("sk-admin-secret", "${NOPE}", "4: sources.openai.admin_key: ${NOPE} is not set"),
        ("sk-admin-secret", "$OPENAI_KEY", "4: sources.openai.admin_key: needs braces"),
    ],
)
def test_a_mistake_is_named_with_its_line(mistakes, old, new, said):
    (line,) = mistakes(old, new)
    assert line.startswith(said)


def test_every_mistake_is_reported_at_once(mistakes):
    lines = mistakes("admin_key", "admin", "to: +", "to: ", "50\n", "-1\n", "10m", "10", "[workers]", "[w]")
    assert [line.split(":")[0] for line in lines] == ["4", "15", "19", "20", "21"]


@pytest.mark.parametrize(
    "typed",
    [
        "admin_key: sk-admin-secret x",
        'admin_key: "sk-admin-secret',
        "admin_key:sk-admin-secret",
        "admin_key=sk-admin-secret: x",
        "admin_key sk-admin-secret:",
        "admin_key: [sk-admin-secret]",
    ],
)
def test_a_mistake_never_quotes_a_secret(mistakes, typed):
    assert "admin-secret" not in "".join(mistakes("admin_key: sk-admin-secret", typed))


def test_secrets_print_masked(read):
    assert "secret" not in repr(read().sources) + str(read().sources["openai"].admin_key)


def test_a_variable_comes_from_systemd_then_the_folder_then_the_environment(read, tmp_path, monkeypatch):
    def key():
        return read("sk-admin-secret", "sk-${KEY}").sources["openai"].admin_key.reveal()

    monkeypatch.setenv("KEY", "environment")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path / "systemd"))
    assert key() == "sk-environment"
    for place in ("credentials", "systemd"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "KEY").write_text(f"{place}\n")
        assert key() == f"sk-{place}"


def test_commands_that_contact_nothing_need_no_variable(read):
    assert read("sk-admin-secret", "${KEY}", "+12025550123", "${PHONE}", secrets=False).rules["burst"].limit == 50e6


def test_paths_start_at_the_file_and_never_at_the_working_folder(read, tmp_path, monkeypatch):
    assert read("rules:", "state_dir: here\nrules:").state_dir == tmp_path / "here"
    assert read("rules:", "state_dir: ~/s\nrules:").state_dir == Path.home() / "s"
    assert read().state_dir == Path.home() / ".local/state/spend-watchdog"
    assert locations.usual_state_dir(Path("/etc/spend-watchdog/config.yaml")) == Path("/var/lib/spend-watchdog")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setenv("XDG_CONFIG_HOME", "relative")
    assert locations.find_config(None) == Path.home() / ".config/spend-watchdog/config.yaml"


def test_a_config_that_others_can_write_is_warned_about(read, tmp_path):
    assert not read().cautions
    (tmp_path / "config.yaml").chmod(0o666)
    assert "other users can write" in read().cautions[0]


@pytest.mark.parametrize(("kind", "cautions"), [("gateway", []), ("otlp", ["rule r stops nothing and alerts nobody"])])
def test_a_rule_with_no_target_and_no_alert_is_warned_about_unless_it_refuses_calls(read, kind, cautions):
    text = f"sources: {{s: {{type: {kind}}}}}\nrules: {{r: {{sources: s, spend: 200, per: day}}}}\n"
    assert list(read(text=text).cautions) == cautions


def bomb(entry):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {entry.replace('@', f'*a{n}')}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN + "#" * 1_000_000, "over the limit of 1 MB"),
        (bomb("[@, @, @, @, @, @, @, @, @]"), "once aliases are expanded"),
        (bomb("{<<: [@, @, @, @, @, @, @, @, @]}"), "once aliases are expanded"),
        ("a: &a [*a]", "alias holds itself"),
        ("a: " + "[" * 5000, "nested"),
        ("", "empty"),
        (CLEAN.encode() + b"# caf\xe9\n", "22: not plain UTF-8"),
    ],
    ids=range(7),
)
def test_input_past_a_limit_is_refused(mistakes, text, said):
    (line,) = mistakes(text=text)
    assert said in line
