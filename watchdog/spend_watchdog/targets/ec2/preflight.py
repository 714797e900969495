"""What `check` can tell about a stop before there is one. Nothing here changes anything."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from spend_watchdog.clients.aws.account import AwsAccount
from spend_watchdog.clients.aws.errors import AwsFailure, code_of
from spend_watchdog.clients.aws.fanout import LONG_WAIT
from spend_watchdog.clients.aws.instances import Instance, batches
from spend_watchdog.config.settings import Config
from spend_watchdog.core.charges import Gauge
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Poll
from spend_watchdog.core.rules import Rule
from spend_watchdog.core.text import listed
from spend_watchdog.core.units import quantity
from spend_watchdog.host.threads import in_parallel
from spend_watchdog.targets.ec2.region_stop import GROUP_TAG, by_region

_MOST_ASKED = 25  # The costliest of each region. Protection takes a call for each instance.


class Preflight:
    def __init__(self, account: AwsAccount, running: Sequence[Instance], terminate: bool) -> None:
        self._account = account
        self._fleets = by_region(running)
        self._may_terminate = terminate

    def findings(self) -> list[Finding]:
        if not self._fleets:
            return [Finding("warning", "ec2:StopInstances is unproven: there is no instance to try it on")]
        findings: list[Finding] = []
        regions: defaultdict[Finding, list[str]] = defaultdict(list)
        for region, found in in_parallel(self._fleets, lambda r: list(self._region(r)), LONG_WAIT).items():
            for finding in [Finding("warning", f"not rehearsed: {found}")] if isinstance(found, Failure) else found:
                regions[finding].append(region)
        for (kind, text), names in regions.items():
            findings.append(Finding(kind, f"{listed(names)}: {text}"))
        return findings

    def stoppable(self) -> set[str]:
        ids = {instance.id for fleet in self._fleets.values() for instance in fleet}
        for found in in_parallel(self._fleets, lambda r: list(self._obstacles(r)), LONG_WAIT).values():
            ids -= set() if isinstance(found, Failure) else {instance.id for instance, _ in found}
        return ids

    def _region(self, region: str) -> Iterator[Finding]:
        fleet = self._fleets[region]
        yield self._dry_run("ec2:StopInstances", region)
        if self._may_terminate:
            yield self._dry_run("ec2:TerminateInstances", region)
        if groups := sorted({instance.tags[GROUP_TAG] for instance in fleet if GROUP_TAG in instance.tags}):
            yield self._groups(region, groups)
        obstacles = defaultdict(list)
        for instance, why in self._obstacles(region):
            obstacles[why].append(instance.label)
        yield from (Finding("warning", f"cannot stop {listed(names)}: {why}") for why, names in obstacles.items())
        yield from self._erased_storage(region)

    def _dry_run(self, action: str, region: str) -> Finding:
        for batch in batches(self._fleets[region], 100):
            try:
                self._account.call(action, region, InstanceIds=[instance.id for instance in batch], DryRun=True)
            except Failure as failure:
                if isinstance(failure, AwsFailure) and failure.denied:
                    return Finding("fault", str(failure))
                if code_of(failure) != "DryRunOperation":
                    return Finding("warning", f"{action} is unproven: {failure}")
        return Finding("proven", f"{action} is allowed")

    def _groups(self, region: str, groups: list[str]) -> Finding:
        try:
            self._account.call("autoscaling:DescribeAutoScalingGroups", region, AutoScalingGroupNames=groups[:1])
        except Failure as failure:
            return Finding("fault", str(failure))
        unproven = "autoscaling:SuspendProcesses is unproven, as it has no dry run"
        return Finding("warning", f"would suspend Auto Scaling for {listed(groups)}; {unproven}")

    def _obstacles(self, region: str) -> Iterator[tuple[Instance, str]]:
        """Instances that are known to refuse. One that AWS cannot be asked about is taken to be stoppable."""
        for rank, instance in enumerate(self._fleets[region]):
            if not instance.ebs_root and not self._may_terminate:
                yield instance, "its root is on instance store, so it can only be terminated"
            elif rank < _MOST_ASKED and (why := self._ask_about(instance)):
                yield instance, why

    def _ask_about(self, instance: Instance) -> str | None:
        call, region = self._account.call, instance.region
        try:
            if instance.spot_request and not self._may_terminate:
                reply = call("ec2:DescribeSpotInstanceRequests", region, SpotInstanceRequestIds=[instance.spot_request])
                if any(request.get("Type") == "one-time" for request in reply["SpotInstanceRequests"]):
                    return "a one-time Spot instance can only be terminated"
            reply = call("ec2:DescribeInstanceAttribute", region, InstanceId=instance.id, Attribute="disableApiStop")
        except Failure:
            return None
        return "stop protection is on" if reply.get("DisableApiStop", {}).get("Value") else None

    def _erased_storage(self, region: str) -> Iterator[Finding]:
        fleet = self._fleets[region]
        try:
            erased = {
                found["InstanceType"]
                for kinds in batches(sorted({instance.type for instance in fleet}), 100)
                for found in self._account.items(
                    "ec2:DescribeInstanceTypes", "InstanceTypes", region, InstanceTypes=list(kinds)
                )
                if found.get("InstanceStorageSupported")
            }
        except Failure as failure:
            yield Finding("warning", f"cannot tell whether a stop would erase instance storage: {failure}")
            return
        if names := [instance.label for instance in fleet if instance.type in erased]:
            yield Finding("warning", f"a stop would erase the instance storage of {listed(names)}")


def unreachable_limits(rule: Rule, config: Config, within_reach: Callable[[], set[str]]) -> Iterator[Finding]:
    """A fault for a `rate` rule that would still be over its limit after every possible stop."""
    try:
        gauges = [gauge for source in rule.sources for gauge in _running(source, config)]
        if sum(gauge.hourly for gauge in gauges) < rule.limit:
            return
        reach = within_reach()
    except Failure:
        return  # The source or target that cannot be read says so itself.
    rest: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for gauge in gauges:
        id = dict(gauge.labels)["instance"]
        if (group := rule.group_of(gauge.labels)) is not None and id not in reach:
            rest[group][id] += gauge.hourly
    for costs in rest.values():
        if costs.total() >= rule.limit:
            yield Finding(
                "fault",
                f"rule {rule.name} can never get under {quantity('rate', rule.limit)}: instances that no target may "
                f"stop already cost {quantity('rate', costs.total())} ({listed([id for id, _ in costs.most_common()])})"
                ". Raise the limit, or leave them out with the source's except_tags",
            )


def _running(name: str, config: Config) -> list[Gauge]:
    source, now = config.sources[name].build(config), time.time()
    reading = source.read(Poll(now, now, {}))
    memo: dict[str, object] = {}
    while reading.more:
        memo |= {key: value for key, value in reading.memo.items() if value is not None}
        reading = source.read(Poll(now, now, memo, continued=True))
    return reading.running or []
