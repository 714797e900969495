"""The `ec2` target."""

import json
import re
import shlex

import pytest

from spend_watchdog.clients.aws import metadata
from spend_watchdog.config.load import load
from spend_watchdog.core.units import MINUTE
from spend_watchdog.demo.loopback import Response
from spend_watchdog.diagnostics import check
from tests.support.aws import FAR, HOME
from tests.support.fleet import Fleet
from tests.support.host import PROGRAM, eventually

AGENTS = "type: ec2, regions: us-east-1, tags: {owner: agent}"
TERMINATING = AGENTS + ", action: stop-or-terminate"
SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}
STACK = {
    "Resources": {
        f"Scanner{n}": {
            "Type": "AWS::EC2::Instance",
            "Properties": {"ImageId": "ami-12345678", "InstanceType": "m8g.12xlarge"},
        }
        for n in range(5)
    }
}


def state(world, target="it"):
    return world.incidents()[0]["targets"][target]


def told(world):
    return "\n".join(world.team.texts())


def stopped_ids(aws):
    return [id for call in aws.made("ec2:StopInstances") for id in call.values("InstanceId")]


def one_time_spot(aws):
    (id,) = aws.launch(options=SPOT, owner="agent")
    aws.refuse("ec2:StopInstances", "UnsupportedOperation", "associated with a one-time Spot request", naming=id)
    return id


def protected(aws):
    (id,) = aws.launch(owner="agent")
    aws.client("ec2").modify_instance_attribute(InstanceId=id, DisableApiStop={"Value": True})
    return id


def group_of_three(aws, name="scan pool; rm -rf"):
    scaling = aws.client("autoscaling")
    scaling.create_launch_configuration(LaunchConfigurationName="c", ImageId="ami-12345678", InstanceType="m5.large")
    scaling.create_auto_scaling_group(
        AutoScalingGroupName=name,
        LaunchConfigurationName="c",
        MinSize=3,
        MaxSize=3,
        AvailabilityZones=[f"{HOME}a"],
        Tags=[{"Key": "owner", "Value": "agent", "PropagateAtLaunch": True}],
    )
    scaling.suspend_processes(AutoScalingGroupName=name, ScalingProcesses=["AZRebalance", "HealthCheck"])
    return name


def suspended(aws):
    (group,) = aws.client("autoscaling").describe_auto_scaling_groups()["AutoScalingGroups"]
    return {process["ProcessName"] for process in group["SuspendedProcesses"]}


def test_dn42_is_stopped_within_two_polls_of_each_stack(aws, watch):
    """A reconstruction: one template, deployed again and again far from the home region."""

    def deploy(number):
        aws.client("cloudformation", FAR).create_stack(StackName=f"scan-{number}", TemplateBody=json.dumps(STACK))

    world = watch(
        "burn: {sources: ec2, rate: $20/h, stop: it}", {"ec2": "type: aws-ec2"}, {"it": "type: ec2, all: true"}
    )
    deploy(1)
    world.run(2 * MINUTE)
    assert (len(aws.running(FAR)), world.rule()) == (5, ("ok", 10.7712))
    for number in (2, 3, 4):
        deploy(number)
        world.run(MINUTE)
        assert list(aws.states(FAR).values()) == ["stopped"] * 5 * number
        world.restart()
    assert (state(world), len(world.team.texts("critical"))) == ("stopped", 1)


def test_instances_where_nobody_looks_are_stopped_though_another_region_refuses(aws, host):
    """End to end, with the real daemon and commands."""
    aws.regions.append("eu-west-1")
    aws.refuse("*", "UnauthorizedOperation", "with an explicit deny in a service control policy", region="eu-west-1")
    ids = aws.launch(8, "g5.12xlarge", FAR)
    host.configure("""
        sources:
          ec2: {type: aws-ec2, every: 1s}
        targets:
          it: {type: ec2, all: true}
        rules:
          burn: {sources: ec2, rate: $20/h, stop: it}
    """)
    host.start()
    seen = host.until(lambda seen: seen["incidents"] and seen["incidents"][0]["targets"]["it"] != "stopping")
    assert list(aws.states(FAR).values()) == ["stopped"] * 8
    assert "$45.38/h" in seen["incidents"][0]["headline"]
    assert seen["incidents"][0]["targets"]["it"] == "failed"
    assert "eu-west-1 unread: access denied: a service control policy denies" in seen["sources"]["ec2"]["error"]
    printed = host.cli("resume", "burn").stdout
    assert set(re.findall(r"i-\w+", printed)) == set(ids) and f"--region {FAR}" in printed
    assert not aws.running(FAR) and "Traceback" not in host.log()


def test_only_what_is_selected_is_stopped_and_the_spared_are_named(aws, trip):
    aws.launch(2, owner="agent")
    others = [*aws.launch(owner="Agent"), *aws.launch(owner="agent-2"), *aws.launch(team="agent")]
    (by_id,), (by_tag,) = aws.launch(owner="agent"), aws.launch(owner="agent", keep="true")
    (far,) = aws.launch(region=FAR, owner="agent")
    world = trip(it=f"{AGENTS}, except: {by_id}, except_tags: {{keep: true, env: prod}}")
    assert (aws.running(), aws.running(FAR)) == ({*others, by_id, by_tag}, {far})
    assert state(world) == "stopped"
    assert re.search(rf"listed in except\): {by_id}", told(world))
    assert re.search(rf"tag keep is in except_tags\): {by_tag}", told(world))


def test_an_unknown_id_does_not_save_the_others(aws, trip):
    chosen, other = aws.launch(2)
    world = trip(it=f"type: ec2, ids: [{chosen}, i-0000000000000dead]")
    assert aws.running() == {other}
    assert "not found: i-0000000000000dead" in told(world)


def test_the_costliest_go_first(aws, trip):
    ids = [aws.launch(1, kind, owner="agent")[0] for kind in ("m5.large", "g5.12xlarge", "t3.micro", "m8g.12xlarge")]
    trip(it=AGENTS)
    assert stopped_ids(aws) == [ids[1], ids[3], ids[0], ids[2]]


def test_one_instance_does_not_save_the_batch(aws, trip):
    spot, guarded = one_time_spot(aws), protected(aws)
    aws.launch(8, owner="agent")
    world = trip(it=AGENTS)
    assert aws.running() == {spot, guarded} and "terminated" not in aws.states().values()
    assert state(world) == "failed"
    assert re.search(rf"{spot}[^;]*Spot instance cannot be stopped", told(world))
    assert re.search(rf"{guarded}[^;]*it is protected", told(world))
    assert "stopped 8 instances" in told(world)


def test_stop_or_terminate_ends_what_cannot_be_stopped_but_nothing_protected_or_refused(aws, trip):
    spot, guarded, (ordinary, denied) = one_time_spot(aws), protected(aws), aws.launch(2, owner="agent")
    aws.refuse("ec2:StopInstances", "UnauthorizedOperation", naming=denied)
    aws.rewrite(
        "ec2:DescribeInstances", "<instanceLifecycle>", r"<spotInstanceRequestId>sir-1</spotInstanceRequestId>\g<0>"
    )
    aws.on("ec2:CancelSpotInstanceRequests", lambda call: call.xml(""))
    world = trip(it=TERMINATING)
    assert aws.states() == {spot: "terminated", guarded: "running", ordinary: "stopped", denied: "running"}
    order = [call.action for call in aws.calls]
    assert order.index("ec2:CancelSpotInstanceRequests") < order.index("ec2:TerminateInstances")
    assert "missing permission ec2:StopInstances" in told(world)
    assert spot not in world.resume()


@pytest.mark.parametrize(("target", "fate"), [(AGENTS, "running"), (TERMINATING, "terminated")])
def test_a_root_on_instance_store(aws, trip, target, fate):
    (id,) = aws.launch(owner="agent")
    aws.rewrite("ec2:DescribeInstances", "<rootDeviceType>ebs", "<rootDeviceType>instance-store")
    world = trip(it=target)
    assert aws.states() == {id: fate}
    assert ("root on instance store cannot be stopped" if fate == "running" else "terminated") in told(world)


def test_a_pending_instance_is_stopped_once_it_runs_and_never_terminated(aws, trip):
    (id,) = aws.launch(owner="agent")
    mends = [
        aws.rewrite("ec2:DescribeInstances", "<name>running", "<name>pending"),
        aws.refuse("ec2:StopInstances", "IncorrectInstanceState"),
    ]
    world = trip(it=TERMINATING)
    assert state(world) == "failed" and "still pending" in told(world)
    for mend in mends:
        mend()
    world.run(5)
    assert (state(world), aws.states()) == ("stopped", {id: "stopped"})


def test_an_accepted_stop_is_not_a_stop(aws, trip, monkeypatch):
    monkeypatch.setattr("spend_watchdog.targets.ec2.region_stop._READ_BACK_PAUSES", (0, 0))
    aws.launch(owner="agent")
    aws.on("ec2:StopInstances", lambda call: call.xml(""))
    world = trip(it=AGENTS)
    assert state(world) == "failed" and "accepted the stop, but it still runs" in told(world)


def test_a_group_is_suspended_first_and_resume_says_how_to_restore_it(aws, trip):
    name = group_of_three(aws)
    before = suspended(aws)
    at_the_stop = []
    aws.on("ec2:StopInstances", lambda call: at_the_stop.append(suspended(aws)))
    world = trip(it=AGENTS)
    assert at_the_stop == [{"AZRebalance", "Launch", "Terminate", "HealthCheck", "ReplaceUnhealthy"}]
    assert list(aws.states().values()) == ["stopped"] * 3
    world.restart()
    start, restore = world.resume().splitlines()[-2:]  # In the other order, the group would terminate them.
    assert "aws ec2 start-instances" in start and start.count(" i-") == 3 and suspended(aws) == at_the_stop[0]
    words = shlex.split(restore.partition(": aws ")[2])
    assert words[:4] == ["autoscaling", "resume-processes", "--auto-scaling-group-name", name]
    assert at_the_stop[0] - set(words) == before


def test_a_crash_in_the_middle_of_a_stop_does_not_lose_how_to_restore_it(aws, host):
    group_of_three(aws)
    aws.on("ec2:DescribeNatGateways", lambda call: host.crash())
    host.configure(f"""
        sources: {{ec2: {{type: aws-ec2, regions: us-east-1}}}}
        targets: {{it: {{{AGENTS}}}}}
        rules: {{burn: {{sources: ec2, rate: $0.1/h, stop: it}}}}
    """)
    host.daemon = host.spawn([*PROGRAM, "run", "-c", host.config])
    host.daemon.wait(60)
    printed = host.cli("resume", "burn").stdout
    assert set(re.findall(r"i-\w+", printed)) == set(aws.states())
    assert "--scaling-processes Launch Terminate ReplaceUnhealthy" in printed


def test_members_of_a_group_that_cannot_be_suspended_are_not_fed_to_it(aws, trip):
    group_of_three(aws)
    members = aws.running()
    aws.launch(owner="agent")
    aws.refuse("autoscaling:SuspendProcesses", "AccessDenied")
    world = trip(it=AGENTS)
    assert (aws.running(), state(world)) == (members, "failed")
    assert "missing permission autoscaling:SuspendProcesses" in told(world)


def test_the_alert_names_what_still_bills(aws, trip):
    ec2 = aws.client("ec2")
    subnets = [subnet["SubnetId"] for subnet in ec2.describe_subnets()["Subnets"][:2]]
    aws.client("elbv2").create_load_balancer(Name="scan-front", Subnets=subnets)
    gateway = ec2.create_nat_gateway(SubnetId=subnets[0], ConnectivityType="private")["NatGateway"]["NatGatewayId"]
    aws.launch(2, owner="agent")
    expected = f"2 EBS volumes of these instances; 1 load balancer (scan-front); 1 NAT gateway ({gateway})"
    assert expected in told(trip(it=AGENTS))


@pytest.mark.parametrize("hangs", ["ec2:DescribeInstances", "ec2:StopInstances"])
def test_a_hung_region_holds_up_no_stop_elsewhere(aws, trip, impatient, monkeypatch, hangs):
    monkeypatch.setattr("spend_watchdog.targets.ec2.target.LONG_WAIT", 2)
    fleet = Fleet()
    aws.on(
        "*", lambda call: fleet.answer(call) or (call.error("AccessDenied") if "Regions" not in call.action else None)
    )
    near, far = fleet.launch("g5.12xlarge"), fleet.launch(region=FAR)
    aws.hang(hangs, region=HOME)
    world = trip(it="type: ec2, all: true" + ", every: 1s" * ("Describe" in hangs))
    eventually(lambda: far.state == "stopped")
    assert (near.state, far.state, state(world)) == ("running", "stopped", "failed")
    assert re.search(r"us-east-1.*no answer in time", told(world))


def test_a_slow_region_is_stopped_in_the_same_sweep_without_being_waited_for(aws, trip, impatient):
    fleet = Fleet()
    near, far = fleet.launch(), fleet.launch(region=FAR)

    def answer(call):
        if call.region == FAR:
            eventually(lambda: near.state == "stopped")
        return fleet.answer(call)

    aws.on("*", answer)
    world = trip(it="type: ec2, all: true")
    assert (near.state, far.state, state(world)) == ("stopped", "stopped", "stopped")
    assert "NOT STOPPED" not in told(world)


def test_the_watchdogs_own_instance_is_known_from_its_firmware(aws, trip):
    own, _ = aws.launch(2, owner="agent")
    metadata.ASSET_TAG.write_text(own + "\n")
    world = trip(it=AGENTS)
    assert (aws.running(), state(world)) == ({own}, "stopped")
    assert "the watchdog runs on it" in told(world)


@pytest.mark.parametrize("disabled", ["false", "true"])
def test_or_from_the_metadata_service_unless_that_is_disabled(aws, trip, serve, monkeypatch, disabled):
    own, _ = aws.launch(2, owner="agent")
    asked = []

    def service(request):
        asked.append(request.path)
        if request.method == "PUT":
            return Response(b"a-token")
        return Response(own.encode(), 200 if request.headers["x-aws-ec2-metadata-token"] == "a-token" else 401)

    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", serve(service))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", disabled)
    trip(it=AGENTS)
    assert (aws.running(), bool(asked)) == (({own}, True) if disabled == "false" else (set(), False))


def checked(watch, target, source="type: aws-ec2, regions: us-east-1", limit="$1000/h"):
    """`watch` only loads the config here: its own engine has scripted parts."""
    world = watch(f"burn: {{sources: ec2, rate: {limit}, stop: it}}", {"ec2": source}, {"it": target}, None, False)
    return check.check(load(world.config.path))[1]["it"].public()


def test_check_shows_what_would_stop_and_what_it_could_prove_and_changes_nothing(aws, watch):
    (disks,), (plain,), guarded = aws.launch(1, "g5.12xlarge", owner="agent"), aws.launch(owner="agent"), protected(aws)
    group_of_three(aws)
    before = aws.states(), suspended(aws)
    found = checked(watch, AGENTS)
    warnings = "\n".join(found["warnings"])
    assert (len(found["would_stop"]), found["faults"]) == (6, [])
    assert found["proven"] == ["us-east-1: ec2:StopInstances is allowed"]
    assert f"erase the instance storage of {disks}" in warnings and plain not in warnings
    assert re.search(f"cannot stop {guarded}.*protection", warnings)
    assert "autoscaling:SuspendProcesses is unproven" in warnings
    assert (aws.states(), suspended(aws)) == before


def test_check_names_a_missing_permission(aws, watch):
    aws.launch(owner="agent")
    aws.refuse("ec2:TerminateInstances", "UnauthorizedOperation")
    (fault,) = checked(watch, TERMINATING)["faults"]
    assert "missing permission ec2:TerminateInstances" in fault


@pytest.mark.parametrize(("limit", "fails"), [("$3/h", True), ("$3.01/h", False)])
def test_check_fails_where_what_no_target_may_stop_reaches_the_rate(aws, watch, limit, fails):
    aws.launch(5, owner="agent")
    beyond = [*aws.launch(), *aws.launch(owner="agent", keep="yes"), protected(aws)]
    source = "type: aws-ec2, regions: us-east-1, prices: {m5.large: $1}"
    faults = checked(watch, AGENTS + ", except_tags: {keep: yes}", source, limit)["faults"]
    assert [set(re.findall(r"i-\w+", fault)) for fault in faults] == [set(beyond)] * fails
