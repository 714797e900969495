"""Credentials, several accounts, and the settings as people type them."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.config.load import load
from spend_watchdog.core.units import MINUTE, iso
from spend_watchdog.demo.loopback import Response
from spend_watchdog.diagnostics import check
from tests.support.fleet import Fleet

BURN = "burn: {sources: ec2, rate: $20/h}"
OTHER = "arn:aws:iam::210987654321:role/spend-watchdog"


def source(world):
    return world.status()["sources"]["ec2"]


def write_credentials(key, profile="default"):
    path = Path(os.environ["HOME"], ".aws", "credentials")
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = testing\n")


@pytest.mark.parametrize(
    ("code", "words", "state"),
    [
        ("RequestExpired", "credentials have expired", "blind"),
        ("AuthFailure", "refused the credentials", "blind"),
        ("SignatureDoesNotMatch", "refused the credentials", "blind"),
        ("UnauthorizedOperation", "missing permission ec2:DescribeInstances", "blind"),
        ("RequestLimitExceeded", "throttled ec2:DescribeInstances", "starting"),
    ],
)
def test_a_refusal_names_its_cause(aws, watch, monkeypatch, code, words, state):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)
    aws.refuse("ec2:DescribeInstances", code, "x-amz-security-token:SESSIONTOKEN")
    seen = source(watch(BURN, {"ec2": "type: aws-ec2"}))
    assert seen["state"] == state and seen["error"].count(words) == 1 and "SESSIONTOKEN" not in seen["error"]


@pytest.mark.parametrize("status", [200, 403])
def test_a_proxys_page_is_not_an_empty_account(aws, watch, status):
    aws.on("ec2:DescribeInstances", lambda call: Response(b"<html><body>Log in</body></html>", status))
    seen = source(watch(BURN, {"ec2": "type: aws-ec2"}))
    assert seen["last_read"] is None and "ec2:DescribeInstances" in seen["error"]


def test_missing_and_rotated_credentials_are_picked_up_without_a_restart(aws, watch, monkeypatch):
    aws.on("*", Fleet().answer)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    world = watch(BURN, {"ec2": "type: aws-ec2"})
    assert source(world)["state"] == "blind" and "no AWS credentials" in source(world)["error"]
    for key in ("FIRST", "SECOND"):
        write_credentials(key)
        world.run(MINUTE)
        assert (source(world)["state"], aws.calls[-1].key) == ("ok", key)


def test_an_unknown_profile_is_named(aws, watch):
    seen = source(watch(BURN, {"ec2": "type: aws-ec2, profile: sandbox"}))
    assert seen["state"] == "blind" and "(sandbox) could not be found" in seen["error"]


def test_two_accounts_add_up_and_each_is_stopped_with_its_own_credentials(aws, watch):
    write_credentials("SANDBOXKEY", "sandbox")
    fleets, lent = {"SANDBOXKEY": Fleet(), "LENT": Fleet()}, []

    def assume(call):
        lent.append(call)
        expiry = iso(time.time() + (MINUTE if len(lent) == 1 else 60 * MINUTE))
        return call.xml(
            f"<Credentials><AccessKeyId>LENT{len(lent)}</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
            f"<SessionToken>t</SessionToken><Expiration>{expiry}</Expiration></Credentials>"
        )

    aws.on("*", lambda call: fleets[call.key.rstrip("12")].answer(call) or call.error("AccessDenied"))
    aws.on("sts:AssumeRole", assume)
    machines = [fleet.launch() for fleet in fleets.values()]
    ways = {"a": "regions: us-east-1, profile: sandbox", "b": f"regions: us-east-1, role_arn: '{OTHER}'"}
    world = watch(
        "burn: {sources: [a, b], rate: $20/h, stop: [in-a, in-b]}",
        {name: f"type: aws-ec2, prices: {{m5.large: 10}}, {way}" for name, way in ways.items()},
        {f"in-{name}": f"type: ec2, all: true, {way}" for name, way in ways.items()},
    )
    assert [machine.state for machine in machines] == ["stopped"] * 2
    assert [(call.key, call.params["RoleArn"]) for call in lent] == [("testing", OTHER)] * 2
    assert {call.key for call in aws.made("ec2:StopInstances")} == {"SANDBOXKEY", "LENT2"}
    printed = world.resume()
    assert "--profile sandbox" in printed and "in account 210987654321" in printed


@pytest.mark.parametrize(
    ("kind", "account", "region", "warned"),
    [
        ("aws-ec2", "111111111111", "us-east-1", True),
        ("aws-bedrock", "111111111111", "us-east-1", True),
        ("aws-ec2", "222222222222", "us-east-1", False),
        ("aws-ec2", "111111111111", "eu-west-1", False),
    ],
)
def test_check_warns_of_two_ways_into_one_account(aws, watch, kind, account, region, warned):
    write_credentials("SANDBOXKEY", "sandbox")
    accounts = {"testing": "111111111111", "SANDBOXKEY": account}
    aws.on("sts:GetCallerIdentity", lambda call: call.xml(f"<Arn>arn:aws:iam::{accounts[call.key]}:user/me</Arn>"))
    sources = {"a": f"type: {kind}, regions: us-east-1", "b": f"type: {kind}, regions: {region}, profile: sandbox"}
    world = watch("day: {sources: [a, b], spend: $9, per: day}", sources, real_sources=False)
    warnings = check.check(load(world.config.path))[0].warnings
    assert sum("b also reads account 111111111111" in text for text in warnings) == warned


def test_a_role_that_cannot_be_assumed_is_named(aws, watch):
    aws.refuse("sts:AssumeRole", "AccessDenied")
    seen = source(watch(BURN, {"ec2": f"type: aws-ec2, role_arn: '{OTHER}'"}))
    assert seen["state"] == "blind"
    assert f"cannot assume {OTHER}: access denied: missing permission sts:AssumeRole" in seen["error"]


def loaded(folder, a="type: aws-ec2", b=None, target="type: ec2, all: true"):
    sources = f"a: {{{a}}}" + (f", b: {{{b}}}" if b else "")
    rule = f"{{sources: [a{', b' if b else ''}], spend: 9, per: day, stop: it}}"
    path = folder / "config.yaml"
    path.write_text(f"sources: {{{sources}}}\ntargets: {{it: {{{target}}}}}\nrules: {{day: {rule}}}\n")
    return load(path)


def test_settings_as_people_type_them(tmp_path):
    prices = "prices: {M5.Large: $0.096/h, g5.xlarge: 1.200, p5.48xlarge: 55.04 USD per hour}"
    settings = loaded(tmp_path, f"type: aws_ec2, regions: 'US-East-1, us-gov-west-1', {prices}").sources["a"]
    assert settings.regions == ("us-east-1", "us-gov-west-1")
    assert settings.own_prices() == {"m5.large": 96_000, "g5.xlarge": 1_200_000, "p5.48xlarge": 55_040_000}


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"a": "type: aws-ec2, regions: us-east-1a"}, 'Its region is "us-east-1"'),
        ({"a": "type: aws-ec2, regions: []"}, "needs at least one"),
        ({"a": "type: aws-ec2, prices: {m5.large: 0}"}, "more than zero"),
        ({"a": "type: aws-ec2, prices: {m5: 1}"}, "not an instance type"),
        ({"a": "type: aws-ec2, role_arn: watchdog"}, "not a role's ARN"),
        ({"target": "type: ec2"}, "needs a selector"),
        ({"target": "type: ec2, all: false"}, "needs a selector"),
        ({"target": "type: ec2, tags: {}"}, "needs at least one"),
        ({"target": "type: ec2, tags: {owner: }"}, "has no value"),
        ({"target": "type: ec2, all: true, tags: {a: b}"}, "Keep one selector"),
        ({"target": "type: ec2, all: true, except: web-1"}, "not an instance id"),
        ({"target": "type: aws-identity"}, "needs users or roles"),
        ({"target": f"type: aws-identity, roles: '{OTHER}'"}, 'Write "spend-watchdog"'),
        ({"b": "type: aws-cost-explorer"}, "report the same spend"),
        ({"a": "type: aws-bedrock", "b": "type: aws-cost-explorer"}, "report the same spend"),
        ({"b": "type: aws-ec2, regions: eu-west-1"}, "report the same spend"),
    ],
)
def test_mistakes_are_refused(tmp_path, part, words):
    with pytest.raises(ConfigError) as refusal:
        loaded(tmp_path, **part)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("a", "b", "warned"),
    [
        ("type: aws-ec2", "type: aws-bedrock", False),
        ("type: aws-ec2", "type: aws-ec2, profile: other", False),
        ("type: aws-ec2, regions: us-east-1", "type: aws-ec2, regions: eu-west-1", False),
        ("type: aws-ec2, tags: {team: a}", "type: aws-ec2, tags: {team: b}", False),
        ("type: aws-ec2, tags: {team: a}", "type: aws-ec2, except_tags: {team: '*'}", False),
        ("type: aws-ec2, tags: {team: a}", "type: aws-ec2, tags: {env: dev}", True),
        ("type: aws-cost-explorer", "type: aws-cost-explorer, profile: member", True),
    ],
)
def test_sources_that_may_overlap_bring_a_warning(tmp_path, a, b, warned):
    assert any("counts twice" in text for text in loaded(tmp_path, a, b).cautions) == warned


@pytest.mark.parametrize(
    ("source", "options"), [("type: usage-log, path: usage.jsonl", []), ("type: aws-ec2", ["--offline"])]
)
def test_boto3_is_not_imported_until_aws_is_called(host, source, options):
    host.configure(f"sources: {{a: {{{source}}}}}\nrules: {{day: {{sources: a, spend: 9, per: day}}}}\n")
    command = [sys.executable, "-X", "importtime", "-m", "spend_watchdog", "check", "-c", host.config, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "pydantic" in done.stderr and "boto" not in done.stderr
