"""deploy/aws."""

import re
import subprocess
import sys
from pathlib import Path

import botocore.session
import pytest

import spend_watchdog
from spend_watchdog.clients.aws.models import LOADER
from tests.support.templates import FOLDER, UNLISTED, actions, granted, resources

PACKAGE = Path(spend_watchdog.__file__).parent


def called(*patterns):
    """Every call goes through `Account.call`, and names its IAM action in full."""
    text = "".join(path.read_text() for pattern in patterns for path in PACKAGE.glob(pattern))
    return set(re.findall(r'"([a-z0-9]+:[A-Z][a-z]+[A-Za-z]+)"', text)) - {"iam:PolicyARN"} - UNLISTED


@pytest.mark.slow
def test_cfn_lint_passes():
    program = [sys.executable, "-c", "from cfnlint.runner import main; main()"]
    done = subprocess.run([*program, "-c", "I", "--", *FOLDER.glob("*.yaml")], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_role_allows_every_call_in_the_code_and_no_other():
    # That one is reached only on an emulator that lacks AWSDenyAll. To grant it would be to grant anything.
    everything = called("clients/aws/*.py", "sources/aws_*.py", "targets/**/*.py") - {"iam:CreatePolicy"}
    assert everything == granted()


def test_the_trimmed_ec2_model_differs_from_botocores_in_nothing_that_a_call_uses():
    def without_prose(entry):
        if not isinstance(entry, dict):
            return entry
        return {key: without_prose(value) for key, value in entry.items() if key != "documentation"}

    whole, lean = (
        without_prose(loader.load_service_model("ec2", "service-2"))
        for loader in (botocore.session.Session().get_component("data_loader"), LOADER)
    )
    used = [action.removeprefix("ec2:") for action in granted() if action.startswith("ec2:")]
    assert len(used) <= len(lean["operations"]) < len(whole["operations"]) / 10
    for model in (whole, lean):
        model["operations"] = {name: model["operations"][name] for name in used}
    assert lean == whole


def test_reading_needs_nothing_that_stops():
    assert called("sources/aws_*.py", "providers/aws/[!i]*.py", "providers/aws/instances.py") <= granted("Read")
    assert all(re.search(r":(Describe|Get|List)", action) for action in granted("Read"))
    others = {name: r for name, r in resources("role.yaml").items() if name not in ("Role", "Read")}
    assert all("Condition" in resource for resource in others.values())


def test_the_role_can_attach_one_policy_and_write_none():
    statements = resources("role.yaml")["DisableAgents"]["Properties"]["PolicyDocument"]["Statement"]
    (attaching,) = [s for s in statements if any("Attach" in a and "List" not in a for a in actions(s))]
    assert attaching["Condition"]["ArnEquals"]["iam:PolicyARN"]["Sub"].endswith(":iam::aws:policy/AWSDenyAll")
    assert not [action for action in granted() if re.search(r"\*|:(Put|Create|Modify|Start|Delete)", action)]


def test_the_brakes_only_deny_and_the_budget_cuts_the_agent_off():
    brakes = resources("brakes.yaml")
    statements = [s["If"][1] if "If" in s else s for s in brakes["Limits"]["Properties"]["PolicyDocument"]["Statement"]]
    assert {statement["Effect"] for statement in statements} == {"Deny"}
    assert all(key in str(statements) for key in ("ec2:InstanceType", "aws:RequestedRegion", "aws:TagKeys"))
    notifications = brakes["Budget"]["Properties"]["NotificationsWithSubscribers"]
    assert [each["Notification"]["Threshold"] for each in notifications] == [50, 75, 90]
    denial = brakes["Denial"]["Properties"]
    policy = brakes[denial["Definition"]["IamActionDefinition"]["PolicyArn"]["Ref"]]["Properties"]["PolicyDocument"]
    assert (denial["ApprovalModel"], policy["Statement"][0]["Effect"]) == ("AUTOMATIC", "Deny")


@pytest.mark.parametrize(
    ("region", "by_profile", "denied"),
    [
        ("us-east-1", False, False),
        ("us-west-2", True, False),
        ("unspecified", True, False),  # How a global profile's model is checked.
        ("us-west-2", False, True),
    ],
)
def test_the_brakes_deny_other_regions_unless_a_bedrock_profile_routes_there(region, by_profile, denied):
    statements = resources("brakes.yaml")["Limits"]["Properties"]["PolicyDocument"]["Statement"]
    (statement,) = [each for each in statements if each.get("Sid") == "OtherRegions"]
    request = {"aws:RequestedRegion": region} | ({"bedrock:InferenceProfileArn": "arn"} if by_profile else {})
    operators = {
        "StringNotEquals": lambda key, value: value == {"Ref": "Regions"} and request.get(key) != "us-east-1",
        "Null": lambda key, value: (key not in request) == (value == "true"),
    }
    met = [operators[name](*pair) for name, pairs in statement["Condition"].items() for pair in pairs.items()]
    assert all(met) == denied
