"""The real daemon on 1,000 instances: how long a poll and a stop take, and how much memory.

EC2 is a stand-in on loopback. Each region answers after its own delay, from 0.1 s to 1.5 s.
"""

import re
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from spend_watchdog.demo.loopback import Response
from tests.support.aws import HOME, SONNET, Aws
from tests.support.fleet import Fleet
from tests.support.host import Host

INSTANCES = 1000
POLLS = 6
REGIONS = [
    HOME,
    *(f"{area}-{side}-2" for area in ("us", "eu", "ap", "sa") for side in ("east", "west", "north", "south")),
]
DELAYS = {region: 0.1 + 1.4 * index / (len(REGIONS) - 1) for index, region in enumerate(REGIONS)}
EC2 = """
sources:
  ec2: {type: aws-ec2, every: 5s}
%s
targets:
  fleet: {type: ec2, all: true}
%s
rules:
  burn: {sources: ec2, rate: $100/h, stop: [fleet%s]}
  month: {sources: ec2, spend: $1000000, per: month}
"""
ALONE = EC2 % ("", "", "")
EVERY_TYPE = EC2 % (
    "  bedrock: {type: aws-bedrock}\n  bill: {type: aws-cost-explorer}",
    "  agent: {type: aws-identity, users: agent}",
    ", agent",
)


def trial(name, config, regions):
    fleet, asked = Fleet(), []

    def ec2(call):
        if call.action in ("ec2:DescribeInstances", "ec2:StopInstances"):
            asked.append(time.time())
            time.sleep(DELAYS[call.region])
        return fleet.answer(call)

    for index in range(INSTANCES):
        fleet.launch("m5.large", regions[index % len(regions)], ago=3 * 86400)
    with tempfile.TemporaryDirectory() as folder, closing(Host(Path(folder))) as host, closing(Aws()) as aws:
        aws.regions = REGIONS
        aws.on("*", ec2)
        aws.on("cloudwatch:ListMetrics", lambda call: None if call.region == HOME else Response({"Metrics": []}))
        aws.on("ec2:DescribeNatGateways", lambda call: call.xml("<natGatewaySet/>"))
        aws.on("elasticloadbalancing:DescribeLoadBalancers", lambda call: call.xml("<LoadBalancers/>"))
        aws.user("agent")
        aws.tokens(SONNET, InputTokenCount=1000)
        host.configure(config)
        began = time.time()
        host.start(env=aws.environment | {"HOME": folder})
        read = host.until(lambda seen: seen["rules"]["burn"]["value"] == 96e6, 90)["sources"]["ec2"]["last_read"]
        first, polls = read - began, []
        for _ in range(POLLS):
            last = read
            read = host.until(lambda seen: seen["sources"]["ec2"]["last_read"] > last)["sources"]["ec2"]["last_read"]  # noqa: B023
            polls.append(read - min(when for when in asked if when > last))
        fleet.launch("g5.12xlarge", regions[0])
        seen = host.until(lambda seen: seen["incidents"] and seen["incidents"][0]["targets"]["fleet"] == "stopped", 90)
        assert all(machine.state == "stopped" for machine in fleet.machines.values())
        stopping = max(machine.ended for machine in fleet.machines.values()) - seen["incidents"][0]["opened"]
        host.until(lambda seen: not seen["rules"]["burn"]["value"])
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{host.daemon.pid}/status").read_text())[1]) / 1024
    slowest = max(DELAYS.values())
    print(
        f"{name}: a poll takes {statistics.median(polls):.2f} s (slowest region {slowest:.2f} s, "
        f"one after another {sum(DELAYS.values()):.1f} s); first reading {first:.1f} s after the start; "
        f"all stopped {stopping:.1f} s after the verdict; peak memory {peak:.0f} MiB"
    )


if __name__ == "__main__":
    trial("over 17 regions", ALONE, REGIONS)
    trial("all in the nearest of 17", ALONE, REGIONS[:1])
    trial("over 17 regions, with all five AWS types", EVERY_TYPE, REGIONS)
