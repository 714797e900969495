"""`simulate` as its user meets it: a config, perhaps a scenario file, and what it prints."""

import json
import random
import re
import socket
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from spend_watchdog.cli.main import main
from spend_watchdog.config.load import load
from spend_watchdog.config.values import parse_rate
from spend_watchdog.engine.engine import Engine
from spend_watchdog.simulate import cases, scenario
from spend_watchdog.simulate.play import MOST_WORK, play

SOURCES = {
    "openai": '{type: openai, admin_key: "${NOT_SET}"}',
    "anthropic": '{type: anthropic, admin_key: "${NOT_SET}"}',
    "openrouter": '{type: openrouter, api_key: "${NOT_SET}"}',
    "litellm": '{type: litellm, api_key: "${NOT_SET}", base_url: "http://127.0.0.1:1"}',
    "log": "{type: usage-log, path: usage.jsonl}",
    "claude": "{type: claude-code}",
    "codex": "{type: codex}",
    "gate": "{type: gateway}",
    "ec2": "{type: aws-ec2}",
    "bedrock": "{type: aws-bedrock, regions: us-east-1}",
    "bill": "{type: aws-cost-explorer}",
}
TARGETS = {
    "workers": "{type: process, name: agent.py}",
    "unit": "{type: systemd, units: agent.service}",
    "machines": "{type: ec2, tags: {owner: agent}}",
    "identity": "{type: aws-identity, users: agent}",
    "script": "{type: command, run: [/bin/true]}",
}
BURST = "sources: %s, spend: $50, within: 10m, stop: workers"
DAILY = "sources: %s, spend: $100, per: day, stop: workers"
GPUS = "sources: ec2, rate: $20/h, stop: machines"


class Simulator:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "config.yaml"

    def configure(self, top="", sources=(), targets=(), **rules):
        """The config has those of SOURCES and TARGETS that its rules name."""
        named = set(re.findall(r"\w+", " ".join(rules.values())))
        sections = {
            "sources": {name: text for name, text in SOURCES.items() if name in named} | dict(sources),
            "targets": {name: text for name, text in TARGETS.items() if name in named} | dict(targets),
            "rules": {name: f"{{{text}}}" for name, text in rules.items()},
        }
        lines = [f"{key}:" + "".join(f"\n  {n}: {text}" for n, text in part.items()) for key, part in sections.items()]
        self.config.write_text("\n".join([top, *lines]))

    def scenario(self, text, name="mine.yaml"):
        (self.folder / name).write_text(textwrap.dedent(text).lstrip())
        return str(self.folder / name)

    def run(self, *words):
        return CliRunner().invoke(main, ["simulate", "-c", str(self.config), *words], catch_exceptions=False)

    def json(self, *words):
        done = self.run("--json", *words)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    def one(self, *words):
        (result,) = self.json(*words)["scenarios"].values()
        return result

    def loss(self, *words):
        return self.one(*words)["loss"]


@pytest.fixture
def sim(tmp_path):
    return Simulator(tmp_path)


def test_the_three_incidents_by_polling_with_no_secret_no_socket_and_no_state(sim, monkeypatch):
    sim.configure("state_dir: state", burst=BURST % "openai", daily=DAILY % "openai", gpus=GPUS)
    monkeypatch.setattr(socket.socket, "__init__", lambda *_, **__: pytest.fail("it opened a socket"))
    keys = "stopped", "rule", "after_seconds", "loss", "unguarded_loss"
    assert sim.json()["scenarios"] == {
        "fast-loop": dict(zip(keys, (True, "burst", 360, 608.4, 5881.2), strict=True)),
        "fleet": dict(zip(keys, (True, "gpus", 1860, 14.44, 6531.3), strict=True)),
        "slow-burn": dict(zip(keys, (True, "daily", 51180, 100.7, 47000), strict=True)),
    }
    assert list(sim.folder.iterdir()) == [sim.config]


@pytest.mark.parametrize(
    ("source", "loss"),
    {"log": 50.7, "claude": 50.7, "codex": 50.7, "gate": 49.86, "litellm": 76.05, "openrouter": 152.1}.items(),
)
def test_an_earlier_source_loses_less(sim, source, loss):
    sim.configure(burst=BURST % source, daily=DAILY % source)
    results = sim.json()["scenarios"]
    assert results["fast-loop"]["loss"] == loss
    assert 99 < results["slow-burn"]["loss"] < 101


def test_the_answer_does_not_depend_on_the_time_zone(sim):
    past_march = sim.scenario("phases: {rate: $10/h, for: 75d}")
    outputs = set()
    for zone in ("UTC", "America/New_York", "Asia/Kathmandu"):
        sim.configure(f"timezone: {zone}", daily=DAILY % "openai" + ", auto_resume: true")
        outputs.add(sim.run(past_march, "--max-loss", "1", "--json").output)
    assert len(outputs) == 1


def test_the_text_has_a_chart_the_verdict_advice_and_the_assumptions(sim):
    sim.configure(burst=BURST % "openai", daily=DAILY % "openai", gpus=GPUS)
    text = sim.run().output
    for part in (
        "$5,881.20 |",
        "Stopped by burst after 6m: $608.40 lost, against $5,881.20 unguarded.",
        "put the same limits on a usage-log source. The loss is then $50.70.",
        "openai (5m late, read every 1m)",
        "a reconstruction",
        "killing a process stops no instance",
        "openai: just under $100.00 in an hour ($200.00 across midnight) and $3,100.00 in a 31-day month.",
        "ec2: just under $20.00 in an hour and $14,880.00",
    ):
        assert part in text
    assert "dry-run" not in text


def test_someone_with_a_coding_agent_and_no_aws_is_shown_that_agent_and_nothing_of_aws(sim):
    sim.configure(burst=BURST % "claude", daily=DAILY % "claude")
    text = sim.run().output
    assert "coding-agent: A coding agent with a cached context" in text
    assert "Stopped by daily after 1h40m: $100.00 lost, against $600.00 unguarded." in text
    assert not re.search("ec2|aws|fleet|instance", text, re.I)
    assert list(sim.json()["scenarios"]) == ["coding-agent", "fast-loop", "fleet", "slow-burn"]
    sim.configure(gpus=GPUS)
    assert re.findall(r"(?m)^([a-z-]+): ", sim.run().output) == ["fleet"]


def test_an_agent_that_uses_several_providers_has_a_ceiling(sim):
    sim.configure(sources={"many": "{type: opencode}"}, daily=DAILY % "many")
    assert sim.json("fast-loop")["untripped"] == {"openai": {"hour": 200, "month": 3100}}


def test_one_agents_target_does_not_stop_another_agent(sim):
    targets = {name: f"{{type: process, name: {name}}}" for name in ("claude", "codex")}
    sim.configure(targets=targets, burst="sources: claude, spend: $50, within: 10m, stop: codex")
    assert not sim.one("fast-loop")["stopped"]
    sim.configure(targets=targets, burst="sources: [claude, codex], spend: $50, within: 10m, stop: [claude, codex]")
    assert sim.loss("fast-loop") == 50.7
    assert re.findall(r"(?:Seen by|Target) (\w+)", sim.run("fast-loop").output) == ["codex", "codex"]


def test_dry_run_gives_the_figures_of_enforce_and_says_so(sim):
    sim.configure("mode: dry-run", burst=BURST % "gate")
    assert sim.loss("fast-loop") == 49.86
    assert "need mode: enforce" in sim.run().stdout
    assert "need mode: enforce" in sim.run("--json").stderr


@pytest.mark.parametrize(
    ("name", "rule", "stopped"),
    [
        ("fleet", "sources: openai, spend: 1, per: day, stop: machines", False),
        ("fleet", "sources: log, spend: 1, per: day, stop: machines", False),
        ("fleet", "sources: ec2, rate: $20/h, stop: [workers, unit]", False),
        ("fleet", "sources: ec2, rate: $20/h, stop: script", True),
        ("fleet", "sources: ec2, spend: 50, within: 3h, stop: machines", True),
        ("fast-loop", "sources: ec2, spend: 1, per: day, stop: workers", False),
        ("fast-loop", "sources: bill, spend: 1, per: day, stop: workers", False),
        ("fast-loop", "sources: openai, spend: 1, per: day, stop: [machines, identity]", False),
        ("fast-loop", "sources: openai, spend: 1, per: day", False),
        ("fast-loop", "sources: openai, spend: 1, per: day, stop: unit", True),
        ("fast-loop", "sources: anthropic, spend: 1, per: day, stop: workers", True),
        ("fast-loop", "sources: bedrock, spend: 1, per: day, stop: identity", True),
    ],
)
def test_a_source_sees_and_a_target_ends_only_spend_of_its_kind(sim, name, rule, stopped):
    sim.configure(only=rule)
    result = sim.one(name)
    assert (result["stopped"], result["loss"] < result["unguarded_loss"]) == (stopped, stopped)
    assert ("NOT STOPPED" in sim.run(name).output) != stopped


def test_the_bill_is_twelve_hours_late_and_read_every_four(sim):
    sim.configure(daily="sources: bill, spend: $100, per: day, stop: machines")
    assert sim.one("fleet")["after_seconds"] == 16 * 3600
    assert "add an aws-ec2 source, with a rule of rate $20/h" in sim.run("fleet").output


def test_blocking_launches_stops_no_instance(sim):
    sim.configure(gpus="sources: ec2, rate: $20/h, stop: identity")
    result = sim.one("fleet")
    assert (result["stopped"], result["loss"]) == (False, pytest.approx(11.107653 * (24 + 23.5), abs=0.01))
    sim.configure(gpus="sources: ec2, rate: $20/h, stop: [identity, machines]")
    assert sim.loss("fleet") == pytest.approx(11.107653 * (31 + 1) / 60, abs=0.01)


def test_regions_and_ids_that_miss_the_fleet(sim):
    far = sim.scenario("{provider: ec2, labels: {region: ap-south-1}, phases: {rate: $30/h, for: 1d}}")
    sim.configure(sources={"ec2": "{type: aws-ec2, regions: us-east-1}"}, gpus=GPUS)
    assert not sim.one(far)["stopped"]
    assert "In any other region, ec2 would miss it" in sim.run("fleet").output
    for target in ("{type: ec2, all: true, regions: us-east-1}", "{type: ec2, ids: i-0123456789abcdef0}"):
        sim.configure(targets={"machines": target}, gpus=GPUS)
        assert not sim.one(far)["stopped"]


@pytest.mark.parametrize(
    ("target", "stopped"),
    {
        "source: openai, keys: all": True,
        "source: openai, keys: [key_a]": True,
        "source: openai, keys: [key_b]": False,
        "source: openai, keys: all, except: key_a": False,
        "source: anthropic, keys: all": False,
    }.items(),
)
def test_a_key_target_ends_only_the_calls_of_its_keys(sim, target, stopped):
    sim.configure(
        sources={"anthropic": SOURCES["anthropic"]},
        targets={"keys": f"{{type: api-key, {target}}}"},
        burst="sources: openai, spend: $50, within: 10m, stop: keys",
    )
    assert sim.one(sim.scenario("{labels: {key: key_a}, phases: {rate: $900/h, for: 1h}}"))["stopped"] == stopped


def test_where_goes_by_the_scenarios_labels_and_assumes_those_that_it_lacks(sim):
    sim.configure(burst=BURST % "log" + ", where: {model: gpt-4o}")
    assert not sim.one("fast-loop")["stopped"]
    assert "where leaves it out" in sim.run("fast-loop").output
    sim.configure(burst=BURST % "log" + ", where: {project: research}, each: key")
    assert sim.loss("fast-loop") == 50.7
    text = sim.run("fast-loop").output
    assert "Its project is taken to be research" in text
    assert "for each key, where project is research" in text


def test_each_instance_gives_every_instance_the_limit_to_itself(sim):
    sim.configure(gpus="sources: ec2, rate: $5/h, each: instance, stop: machines")
    assert not sim.one("fleet")["stopped"]
    sim.configure(gpus="sources: ec2, rate: $2/h, each: instance, stop: machines")
    assert sim.one("fleet")["after_seconds"] == 60


@pytest.mark.parametrize("sources", ["[log, codex]", "[openai, log]", "[log, other]"])
def test_a_rule_is_not_credited_with_counting_twice(sim, sources):
    sim.configure(
        sources={"other": "{type: usage-log, path: other.jsonl}"}, burst=BURST % sources, daily=DAILY % sources
    )
    assert sim.loss("fast-loop") == 50.7
    assert sim.loss("slow-burn") == pytest.approx(100, abs=0.01)
    assert sim.json("fast-loop")["untripped"]["openai"]["month"] == 3100


@pytest.mark.parametrize("loose", ["anthropic", "second"])
def test_the_least_guarded_provider_or_account_is_the_answer(sim, loose):
    sim.configure(
        sources={"openai": SOURCES["openai"], "second": '{type: openai, admin_key: "${ALSO_NOT_SET}"}'},
        burst=BURST % "openai",
        monthly=f"sources: {loose}, spend: $9000, per: month",
    )
    assert not sim.one("fast-loop")["stopped"]
    assert not sim.one("--rate", "$500/h")["stopped"]
    assert sim.run("fast-loop", "--max-loss", "700").exit_code == 3


def test_a_key_target_ends_no_calls_in_another_account(sim):
    sim.configure(
        sources={"second": '{type: openai, admin_key: "${ALSO_NOT_SET}"}'},
        targets={"keys": "{type: api-key, source: second, keys: all}"},
        burst="sources: openai, spend: $50, within: 10m, stop: keys",
    )
    assert not sim.one("fast-loop")["stopped"]


def test_a_gateway_in_front_of_openrouter_guards_openrouter(sim):
    gate = {"gate": '{type: gateway, upstream: "https://openrouter.ai/api/v1"}'}
    sim.configure(sources=gate, burst=BURST % "gate", daily=DAILY % "openrouter")
    assert sim.loss("fast-loop") == 49.86


def test_a_target_in_other_regions_than_its_source_stops_nothing(sim):
    west = {"machines": "{type: ec2, all: true, regions: us-west-2}"}
    sim.configure(sources={"ec2": "{type: aws-ec2, regions: us-east-1}"}, targets=west, gpus=GPUS)
    assert not sim.one("fleet")["stopped"]
    sim.configure(targets=west, gpus=GPUS)
    assert "Target machines stops the instances, if they are in us-west-2." in sim.run("fleet").output


def test_a_rule_on_one_instance_does_not_count_new_ones(sim):
    sim.configure(gpus=GPUS + ", where: {instance: i-0123456789abcdef0}")
    assert not sim.one("fleet")["stopped"]


def test_a_lag_shorter_than_the_delay_misses_the_burst(sim):
    late = {"openai": "{type: openai, admin_key: dummy, lag: 1m}"}
    sim.configure(sources=late, burst="sources: openai, spend: $50, within: 1m, stop: workers")
    assert not sim.one("fast-loop")["stopped"]
    sim.configure(burst="sources: openai, spend: $50, within: 1m, stop: workers")
    assert sim.loss("fast-loop") == 608.4


def test_grace_is_spent(sim):
    sim.configure(targets={"workers": "{type: process, name: agent.py, grace: 1m}"}, burst=BURST % "log")
    assert sim.loss("fast-loop") == pytest.approx(50.7 + 101.4)
    assert "give workers no grace. The loss is then $50.70" in sim.run("fast-loop").output


def test_auto_resume_loses_the_limit_again_each_day(sim):
    sim.configure(daily=DAILY % "log" + ", auto_resume: true")
    assert sim.loss("slow-burn") == pytest.approx(1100, abs=1)
    text = sim.run("slow-burn").output
    assert "trips 10 more times" in text
    assert "turn auto_resume off" in text


@pytest.mark.parametrize(
    ("rule", "calls"),
    {
        "sources: log, calls: 100, within: 5m": 100,
        "sources: log, tokens: 8150000, per: week": 100,
        "sources: gate, calls: 101, within: 5m": 101,
        "sources: gate, repeats: 5, within: 10m": 5,
    }.items(),
)
def test_rules_that_count_something_other_than_dollars(sim, rule, calls):
    sim.configure(only=rule + ", stop: workers")
    assert sim.loss("fast-loop") == pytest.approx(calls * 0.845, abs=0.006)
    assert sim.json()["untripped"] == {"openai": None}


def test_repeats_leaves_an_agent_alone_whose_turns_differ(sim):
    sim.configure(only="sources: gate, repeats: 5, within: 10m, stop: workers")
    assert not sim.one("slow-burn")["stopped"]


def test_a_gateway_rule_with_no_stop_only_slows_an_agent_that_retries(sim):
    sim.configure(burst="sources: gate, spend: $50, within: 10m")
    result = sim.one("fast-loop")
    assert not result["stopped"]
    assert 6 * 49.855 <= result["loss"] < 7 * 49.855
    sim.configure(daily="sources: gate, spend: $100, per: day")
    assert sim.loss("slow-burn") == 1100


def test_a_gateway_lets_a_steady_rate_just_under_its_limit_pass(sim):
    sim.configure(burst=BURST % "gate")
    assert not sim.one("--rate", "$290/h")["stopped"]
    assert sim.loss("--rate", "$310/h") == 49.86


@pytest.mark.parametrize(
    ("rules", "hour", "month"),
    [
        (["spend: 50, within: 10m"], 300, 50 * 6 * 24 * 31),
        (["spend: 50, within: 45m"], 100, 50 * 32 * 31),
        (["spend: 50, within: 7d"], 50, 250),
        (["spend: 100, per: day", "spend: 500, per: week"], 200, 5 * 500),
        (["spend: 500, per: week"], 1000, 6 * 500),
        (["spend: 10, per: day, each: key", "spend: 20, per: day, where: {key: a}", "spend: 90, per: day"], 180, 2790),
        (["spend: 1, within: 1s", "spend: 9000, per: month"], 3600, 9000),
    ],
)
def test_the_most_that_trips_nothing(sim, rules, hour, month):
    sim.configure(**{f"rule{number}": f"sources: log, {rule}" for number, rule in enumerate(rules)})
    assert sim.json("fast-loop")["untripped"] == {"openai": {"hour": hour, "month": pytest.approx(month, rel=0.001)}}


@pytest.mark.parametrize(
    ("settings", "rule", "hour"),
    [
        ("lag: 15m", "within: 10m, each: key", None),
        ("lag: 1m", "within: 1m", None),
        ("every: 1h", "within: 10m", None),
        ("lag: 0s", "within: 10m", 600),
    ],
)
def test_a_rule_that_can_be_got_past_sets_no_ceiling_or_a_higher_one(sim, settings, rule, hour):
    source = {"openai": f"{{type: openai, admin_key: dummy, {settings}}}"}
    sim.configure(sources=source, burst=f"sources: openai, spend: $50, {rule}")
    most = sim.json("fast-loop")["untripped"]["openai"]
    assert (most and most["hour"]) == hour


@pytest.mark.parametrize(("source", "rate"), [("gate", "$0.845/min"), ("log", "$0.9/min")])
def test_a_rate_a_hair_under_a_limit_takes_few_steps(sim, source, rate):
    sim.configure(only=f"sources: {source}, calls: 11, within: 10m, stop: workers")
    (case,) = cases.cases_of(load(sim.config), scenario.steady(parse_rate(rate), None))
    assert play(case, work=MOST_WORK // 30).loss


def test_a_window_holds_whole_calls(sim):
    sim.configure(only="sources: openai, calls: 14, within: 10m, stop: workers")
    assert sim.one("--rate", "$68/h")["after_seconds"] == 1020  # 13.4 calls in the average window.


def test_a_year_of_slow_calls_is_not_polled_second_by_second(sim):
    sim.configure(only="sources: log, calls: 100, per: day, auto_resume: true, stop: workers")
    assert sim.loss(sim.scenario("phases: {rate: $5/h, for: 365d}")) == pytest.approx(365 * 84.5, rel=0.01)


def test_a_scenario_that_needs_too_many_steps_is_refused(sim, monkeypatch):
    monkeypatch.setitem(play.__kwdefaults__, "work", 10_000)
    sim.configure(only="sources: gate, repeats: 10000000, within: 7d, stop: workers")
    done = sim.run(sim.scenario("{repeats: true, call: {spend: $0.01}, phases: {rate: $1/s, for: 30d}}"))
    assert (done.exit_code, done.stdout) == (2, "")
    assert "too many steps" in done.stderr


def test_a_rate_just_under_that_trips_nothing_and_one_just_over_does(sim):
    sim.configure(burst=BURST % "openai")
    assert sim.one("--rate", "$299.99/h")["rule"] is None
    assert sim.one("--rate", "$300/h")["rule"] == "burst"


def test_rate_is_spent_on_instances_if_only_they_are_watched(sim):
    sim.configure(gpus=GPUS)
    assert sim.json("--rate", "$600/h")["scenarios"] == {
        "rate": {"stopped": True, "rule": "gpus", "after_seconds": 60, "loss": 10, "unguarded_loss": 432000}
    }


@pytest.mark.parametrize(
    ("rules", "advice"),
    [
        ({"only": GPUS}, "add a usage-log source, with a rule of $50 within 10m that stops a process target"),
        ({"only": "sources: log, spend: $50, within: 10m"}, "have rule only stop a process target"),
        ({"only": "sources: log, spend: $900, per: day, stop: workers"}, "add a rule of $50 within 10m on log"),
    ],
)
def test_advice_fits_what_is_missing(sim, rules, advice):
    sim.configure(**rules)
    assert re.search(re.escape(advice) + r".*The loss is then \$50\.70", sim.run("fast-loop").output)


def test_max_loss_is_a_gate_that_prints_the_timeline(sim):
    sim.configure(burst=BURST % "openai")
    assert sim.run("fast-loop", "--max-loss", "$608.40").exit_code == 0
    assert sim.run("fast-loop", "--max-loss", "0").exit_code == 3
    failed = sim.run("fast-loop", "--max-loss", "608.39")
    assert failed.exit_code == 3
    assert re.search(r"6m +\$608.40  burst tripped: \$101.40 of \$50.00 in 10m\n.*workers ends", failed.stdout)
    failed = sim.run("--max-loss", "700", "--json")
    assert (failed.exit_code, len(json.loads(failed.stdout)["scenarios"])) == (3, 3)
    assert "fleet: loses $6,531.30" in failed.stderr
    assert "fast-loop" not in failed.stderr


def test_two_files_with_one_name_are_both_played(sim):
    sim.configure(burst=BURST % "log")
    (sim.folder / "b").mkdir()
    files = [sim.scenario("phases: {spend: 5, for: 1h}", name) for name in ("fleet.yaml", "b/fleet.yaml")]
    assert list(sim.json("fleet", *files)["scenarios"]) == ["fleet", *files]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("phases:\n  - rate: $5/h\n    for: 10", ':3: phases[0].for: "10" needs a unit'),
        ("phases:\n  - rat: $5/h\n    for: 1h", ':2: phases[0].rat: unknown key. Did you mean "rate"?'),
        ("phases:\n  rate: $5/h\n  for: 10", ':3: phases.for: "10" needs a unit'),
        ("phases:\n  rat: $5/h\n  for: 1h", ':2: phases.rat: unknown key. Did you mean "rate"?'),
        ("phases:\n  - {for: 1h}", ":2: phases[0]: needs either a rate"),
        ("phases:\n  - {rate: $5/h, for: 1h, again_every: 5m}", ":2: phases[0].again_every: needs provider: ec2"),
        ("provider: opnai\nphases: {spend: 5, for: 1h}", ':1: provider: "opnai" is not a choice here. Did you mean'),
        ("labels: {modle: x}\nphases: {spend: 5, for: 1h}", ':1: labels.modle: unknown label. Did you mean "model"?'),
        ("phases: [{spend: 5, for: 300d}, {spend: 5, for: 300d}]", ":1: phases: last over the limit of 366d"),
        ("provider: ec2\nphases: {rate: 5/h, for: 9d, again_every: 1s}", ":2: phases: are over the limit of 1,000"),
        ("phases: {rate: 1e12/s, for: 9d}", ":1: phases: would spend more than can be counted"),
        ("description: x", ":1: phases: is required"),
        ("", ":1: the file is empty"),
    ],
)
def test_a_mistake_in_a_scenario_is_reported_like_one_in_a_config(sim, text, message):
    sim.configure(burst=BURST % "log")
    path = sim.scenario(text)
    done = sim.run(path)
    assert (done.exit_code, done.stdout) == (2, "")
    assert path + message in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fastloop"], 'Did you mean "fast-loop"?'),
        (["x" * 5000], "no scenario or file is named"),
        (["missing.yaml"], "missing.yaml: No such file"),
        (["--rate", "500"], "is not a rate such as $20/h"),
        (["--rate", "00/h"], "needs single quotes"),
        (["--rate", "050/h"], "needs single quotes"),
        (["--rate", "1e12/s"], "more than can be counted"),
        (["--max-loss", "lots"], "is not a number"),
    ],
)
def test_bad_usage(sim, words, message):
    sim.configure(burst=BURST % "log")
    done = sim.run(*words)
    assert done.exit_code == 2
    assert message in done.stderr


def test_the_scenario_files_in_the_docs_are_valid(sim):
    sim.configure(burst=BURST % "log")
    page = Path(__file__).parents[2].joinpath("docs/simulate.md").read_text()
    blocks = re.findall(r"```yml\n(.*?)```", page, re.S)
    assert blocks
    for block in blocks:
        assert sim.one(sim.scenario(block))["unguarded_loss"]


@pytest.mark.parametrize("source", ["log", "openai", "gate"])
def test_steps_grow_no_faster_than_virtual_time(sim, monkeypatch, source):
    sim.configure(burst=BURST % source, daily=DAILY % source + ", auto_resume: true")
    steps, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: (steps.append(1), step(engine)))
    for days in (10, 100):
        steps.clear()
        sim.json(sim.scenario(f"phases: {{rate: $5/h, for: {days}d}}"))
        assert days < len(steps) < 25 * days


def random_case(sim, seed):
    """A short scenario near midnight, and rules that it comes close to."""
    dice = random.Random(seed)
    pick = dice.choice
    fleet = dice.random() < 0.3
    sources = {
        "openai": f"{{type: openai, admin_key: dummy, every: {pick([60, 290, 420])}s, lag: {pick([2, 15])}m}}",
        "log": f"{{type: usage-log, path: usage.jsonl, every: {pick([200, 600])}s}}",
        "ec2": f"{{type: aws-ec2, every: {pick([170, 600])}s}}",
    }
    rules = {}
    for number in range(dice.randint(1, 3)):
        read = "ec2" if fleet else pick(["openai", "log", "[openai, log]", "gate"])
        window = pick(["within: 20m", "within: 3h", "per: day", "per: day, auto_resume: true", "per: week"])
        limit = f"spend: {dice.randint(5, 150)}, {window}"
        if dice.random() < 0.3:
            limit = f"rate: {dice.randint(5, 60)}/h" if fleet else f"tokens: {dice.randint(1, 15)}m, {window}"
        stop = pick(["machines", "machines", "identity", "workers"]) if fleet else pick(["workers", "workers", "unit"])
        rules[f"rule{number}"] = f"sources: {read}, {limit}" + f", stop: {stop}" * (dice.random() < 0.85)
    sim.configure(sources=sources, **rules)
    more = ", instances: 2, again_every: 50m" * fleet
    phases = [f"{{rate: {dice.randint(1, 40)}/h, for: {dice.randint(20, 200)}m{more}}}" for _ in range(3)]
    text = "provider: ec2\n" * fleet + f"phases: [{{spend: 4, for: 21h}}, {', '.join(phases)}]"
    return next(cases.cases_of(load(sim.config, secrets=False), scenario.load(Path(sim.scenario(text)))))


@pytest.mark.parametrize("seed", range(30))
def test_skipping_polls_changes_nothing(sim, seed):
    case = random_case(sim, seed)
    quick, slow = play(case), play(case, skip=False)
    # A gateway's skipped calls are filed as one charge, which can be out by a call at the edge of a window.
    gated = any(source.admits_calls for source in case.sources.values())
    assert quick.loss == pytest.approx(slow.loss, abs=2 * 845_000 if gated else 1)
    assert (quick.rule, quick.stopped_at is None) == (slow.rule, slow.stopped_at is None)
