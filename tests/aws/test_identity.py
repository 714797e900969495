"""The `aws-identity` target."""

import json
import os
from pathlib import Path

import pytest

from spend_watchdog.config.load import load
from spend_watchdog.diagnostics import check
from tests.support.aws import ACCOUNT

BOTH = "type: aws-identity, users: agent, roles: worker"
DENY_ALL = "arn:aws:iam::aws:policy/AWSDenyAll"


@pytest.fixture
def attached(aws):
    """Stands in for attaching AWS's own policies, which moto takes seconds to load. By name, their ARNs."""
    policies = {}

    def answer(call):
        name = (call.params.get("UserName") or call.params.get("RoleName") or "").lower()
        if call.action.startswith("iam:Attach"):
            policies.setdefault(name, set()).add(call.params["PolicyArn"])
        elif call.action.startswith("iam:Detach"):
            policies[name].remove(call.params["PolicyArn"])
        elif not call.action.startswith("iam:ListAttached") or name not in policies:
            return None
        members = "".join(f"<member><PolicyArn>{arn}</PolicyArn></member>" for arn in policies[name])
        return call.xml(f"<AttachedPolicies>{members}</AttachedPolicies>")

    aws.on("*", answer)
    return policies


def state(world):
    return world.incidents()[0]["targets"]["who"]


def told(world):
    return "\n".join(world.team.texts())


def work_as(aws, monkeypatch, name):
    aws.user(name, keys=0)
    key = aws.client("iam").create_access_key(UserName=name)["AccessKey"]["AccessKeyId"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
    return key


def test_keys_go_off_and_a_deny_goes_on_and_resume_restores_exactly_that(aws, trip, attached):
    live, retired = aws.user("agent", keys=2)
    (bystander,) = aws.user("person")
    aws.role("worker")
    aws.role("shut")
    aws.client("iam").update_access_key(UserName="agent", AccessKeyId=retired, Status="Inactive")
    aws.bedrock_keys["agent"] = {"ACCALIVE0000000000000": "Active", "ACCAOFF00000000000000": "Inactive"}
    attached["shut"] = {DENY_ALL}
    world = trip(who="type: aws-identity, users: agent, roles: [worker, shut]")
    assert state(world) == "stopped"
    assert {*aws.keys("agent").values(), *aws.bedrock_keys["agent"].values()} == {"Inactive"}
    assert attached == {"agent": {DENY_ALL}, "worker": {DENY_ALL}, "shut": {DENY_ALL}}
    assert aws.keys("person") == {bystander: "Active"}
    world.restart()
    assert "NOT restored" not in world.resume()
    assert aws.keys("agent") == {live: "Active", retired: "Inactive"}
    assert list(aws.bedrock_keys["agent"].values()) == ["Active", "Inactive"]
    assert attached == {"agent": set(), "worker": set(), "shut": {DENY_ALL}}
    assert not aws.made("iam:CreatePolicy")


def test_an_emulator_without_aws_policies_or_bedrock_keys_gets_a_deny_all_the_same(aws, trip):
    aws.user("agent")
    aws.role("worker")
    aws.on("iam:ListServiceSpecificCredentials", aws.moto)
    world = trip(who=BOTH)
    assert state(world) == "stopped" and "only the deny policy blocks any Bedrock keys" in told(world)
    (name,) = {*aws.policies(user="agent"), *aws.policies(role="worker")}
    version = aws.client("iam").get_policy_version(PolicyArn=f"arn:aws:iam::{ACCOUNT}:policy/{name}", VersionId="v1")
    assert '{"Effect": "Deny", "Action": "*", "Resource": "*"}' in json.dumps(version["PolicyVersion"]["Document"])
    world.resume()
    assert aws.policies(user="agent") == aws.policies(role="worker") == []


def test_the_stop_holds_against_a_new_key_and_a_detached_policy(aws, trip, attached):
    aws.user("agent")
    world = trip(who="type: aws-identity, users: agent")
    aws.client("iam").create_access_key(UserName="agent")
    attached["agent"].clear()
    world.run(30)
    assert (list(aws.keys("agent").values()), attached["agent"]) == (["Inactive"] * 2, {DENY_ALL})


def test_a_hold_is_undone_after_its_target_has_left_the_config(aws, trip, watch, attached):
    kept, deleted = aws.user("agent", keys=2)
    trip(who="type: aws-identity, users: agent")
    aws.client("iam").delete_access_key(UserName="agent", AccessKeyId=deleted)
    world = watch(
        "burst: {sources: api, spend: $1, within: 1h}", {"api": "type: openai, admin_key: x"}, None, None, False
    )
    assert "NOT restored" not in world.resume()
    assert (aws.keys("agent"), attached["agent"]) == ({kept: "Active"}, set())


def test_each_failure_stands_alone_and_names_its_cause(aws, trip, attached):
    aws.user("agent")
    aws.role("worker")
    aws.refuse("iam:AttachUserPolicy", "AccessDenied")
    world = trip(who="type: aws-identity, users: [nobody, agent], roles: worker")
    assert (state(world), attached, set(aws.keys("agent").values())) == ("failed", {"worker": {DENY_ALL}}, {"Inactive"})
    assert "missing permission iam:AttachUserPolicy" in told(world) and "has no user nobody" in told(world)
    assert "NOT restored" not in world.resume()


def test_resume_leaves_what_the_owner_did_by_hand_after_aws_refused_the_watchdog(aws, trip, attached):
    (key,) = aws.user("agent")
    mends = [aws.refuse("iam:AttachUserPolicy", "LimitExceeded"), aws.refuse("iam:UpdateAccessKey", "AccessDenied")]
    world = trip(who="type: aws-identity, users: agent")
    world.run(10)
    aws.client("iam").update_access_key(UserName="agent", AccessKeyId=key, Status="Inactive")
    attached["agent"] = {DENY_ALL}
    for mend in mends:
        mend()
    world.restart()
    assert "Restored" not in world.resume()
    assert (aws.keys("agent"), attached) == ({key: "Inactive"}, {"agent": {DENY_ALL}})


def test_a_change_that_works_after_a_refusal_is_restored(aws, trip, attached):
    (key,) = aws.user("agent")
    mend = aws.refuse("iam:UpdateAccessKey", "AccessDenied")
    world = trip(who="type: aws-identity, users: agent")
    mend()
    world.run(10)
    assert aws.keys("agent") == {key: "Inactive"}
    world.resume()
    assert aws.keys("agent") == {key: "Active"}


def test_an_accepted_change_is_read_back(aws, trip, attached, monkeypatch):
    monkeypatch.setattr("spend_watchdog.targets.aws_identity._READ_BACK_PAUSES", (0,))
    aws.user("agent")
    aws.on("iam:UpdateAccessKey", lambda call: call.xml(""))
    assert state(trip(who="type: aws-identity, users: agent")) == "failed"


def test_it_refuses_its_own_user_however_that_is_spelt(aws, trip, attached, monkeypatch):
    key = work_as(aws, monkeypatch, "watchdog")
    aws.user("agent")
    world = trip(who="type: aws-identity, users: [WatchDog, agent]")
    assert (aws.keys("watchdog"), list(attached), state(world)) == ({key: "Active"}, ["agent"], "failed")
    assert "user WatchDog is the watchdog's own identity" in told(world)


def test_it_refuses_its_role_and_the_user_that_it_assumes_the_role_with(aws, trip, attached, monkeypatch):
    key = work_as(aws, monkeypatch, "watchdog")
    arn = aws.role("guard")
    aws.role("worker")
    trip(who=f"type: aws-identity, role_arn: '{arn}', users: watchdog, roles: [guard, worker]")
    assert (aws.keys("watchdog"), list(attached)) == ({key: "Active"}, ["worker"])


def test_it_refuses_the_user_behind_another_parts_profile(aws, trip, attached):
    (key,) = aws.user("reader")
    config = Path(os.environ["HOME"], ".aws", "config")
    config.parent.mkdir()
    config.write_text(
        f"[profile base]\naws_access_key_id = {key}\naws_secret_access_key = testing\n"
        f"[profile guard]\nsource_profile = base\nrole_arn = {aws.role('guard')}\n"
    )
    world = trip(who="type: aws-identity, users: reader, roles: guard", it="type: ec2, all: true, profile: guard")
    assert world.incidents()[0]["targets"]["it"] == "stopped"
    assert (aws.keys("reader"), attached) == ({key: "Active"}, {})


def test_check_shows_which_permissions_it_could_prove(aws, watch, monkeypatch):
    work_as(aws, monkeypatch, "watchdog")
    aws.user("agent")
    aws.role("worker")

    def simulate(call):
        if "role/" in call.values("ResourceArns")[0]:
            return call.error("AccessDenied")
        results = "".join(
            f"<member><EvalActionName>{action}</EvalActionName>"
            f"<EvalDecision>{'implicitDeny' if 'Detach' in action else 'allowed'}</EvalDecision></member>"
            for action in call.values("ActionNames")
        )
        return call.xml(f"<EvaluationResults>{results}</EvaluationResults>")

    aws.on("iam:SimulatePrincipalPolicy", simulate)
    world = watch(
        "burn: {sources: ec2, rate: $9/h, stop: who}", {"ec2": "type: aws-ec2, regions: us-east-1"}, {"who": BOTH}
    )
    found = check.check(load(world.config.path))[1]["who"].public()
    assert len(found["would_stop"]) == 3 and set(aws.keys("agent").values()) == {"Active"}
    assert found["faults"] == ["missing permission iam:DetachUserPolicy on user agent"]
    assert "iam:UpdateAccessKey" in found["proven"][0]
    assert "unproven for role worker" in found["warnings"][0]
