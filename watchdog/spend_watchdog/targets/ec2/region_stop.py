"""Stopping the selected instances of one region."""

import shlex
from collections.abc import Iterable, Sequence

from spend_watchdog.clients.aws.account import AwsAccount
from spend_watchdog.clients.aws.errors import AwsFailure, code_of
from spend_watchdog.clients.aws.instances import Instance, batches, instances
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Outcome, Sweep
from spend_watchdog.core.text import listed
from spend_watchdog.host.threads import in_parallel
from spend_watchdog.targets.read_back import read_back

GROUP_TAG = "aws:autoscaling:groupName"
FLEET_TAGS = ("aws:ec2:fleet-id", "aws:ec2spot:fleet-request-id")
# With only Launch suspended, a group still terminates the members that it finds stopped.
_PROCESSES = ("Launch", "Terminate", "HealthCheck", "ReplaceUnhealthy")
_BATCH = 40  # One call each would meet EC2's rate limit. This many ids also fit in one printed command.
_GROUP_WAIT = 10
_READ_BACK_PAUSES = (0, 0.5, 1, 2)


def by_region(fleet: Iterable[Instance]) -> dict[str, list[Instance]]:
    regions: dict[str, list[Instance]] = {}
    for instance in fleet:
        regions.setdefault(instance.region, []).append(instance)
    return regions


class RegionStop:
    """`run` works on a thread of its own. `report` says how far it got, also if it hangs."""

    def __init__(
        self, account: AwsAccount, region: str, fleet: Sequence[Instance], terminate: bool, sweep: Sweep
    ) -> None:
        self._account = account
        self._region = region
        self._fleet = fleet  # Costliest first.
        self._may_terminate = terminate
        self._cancelled = sweep.cancelled
        self._advise = sweep.advise
        self._refused: dict[str, str] = {}  # By id, why.
        self._accepted: set[str] = set()
        self._terminated: set[str] = set()
        self._down: set[str] = set()
        self._suspended: list[str] = []
        self._hinted: set[str] = set()
        self._notes: list[str] = []

    def run(self) -> None:
        groups = {instance.tags[GROUP_TAG] for instance in self._fleet if GROUP_TAG in instance.tags}
        failures = in_parallel(groups, self._suspend, _GROUP_WAIT)
        for instance in self._fleet:
            if failure := failures.get(group := instance.tags.get(GROUP_TAG, "")):
                why = f"Auto Scaling group {group} would terminate and replace it, and cannot be suspended: {failure}"
                self._refused[instance.id] = why
        eligible = [instance for instance in self._fleet if instance.id not in self._refused]
        unstoppable: list[Instance] = []
        for state in ("running", "pending"):  # Apart, since a pending one is likely to fail its batch.
            for batch in batches([i for i in eligible if i.ebs_root and i.state == state], _BATCH):
                unstoppable += self._stop(batch)
                if hints := self._start_hints(instance for instance in batch if instance.id in self._accepted):
                    self._advise(hints)
        for instance in [*unstoppable, *(instance for instance in eligible if not instance.ebs_root)]:
            self._terminate(instance)
        read_back(self._look_for_stopped, self._accepted.issubset, _READ_BACK_PAUSES)

    def report(self, outcome: Outcome, failure: Failure | None) -> None:
        survivors: dict[str, list[str]] = {}
        for instance in self._fleet:
            if instance.id in self._down:
                outcome.stopped.append(
                    instance.label + (" by terminating it" if instance.id in self._terminated else "")
                )
            else:
                survivors.setdefault(self._why_up(instance, failure), []).append(instance.label)
        outcome.survivors += [f"{listed(names, 10)}: {why}" for why, names in survivors.items()]
        if terminated := [instance.label for instance in self._fleet if instance.id in self._terminated]:
            outcome.notes.append(f"terminated, since they cannot be stopped: {listed(terminated, 10)}")
        if self._suspended:
            outcome.notes.append(f"suspended Auto Scaling in {self._region} for {listed(sorted(self._suspended))}")
        if fleets := sorted({i.tags[tag] for i in self._fleet for tag in FLEET_TAGS if tag in i.tags}):
            outcome.notes.append(f"{listed(fleets)} in {self._region} may launch replacements until you delete it")
        outcome.notes += self._notes

    def _why_up(self, instance: Instance, failure: Failure | None) -> str:
        if instance.id in self._refused:
            return self._refused[instance.id]
        if instance.id in self._accepted:
            return f"the stop is unconfirmed: {failure}" if failure else "AWS accepted the stop, but it still runs"
        return str(failure or "the sweep was called off")

    def _suspend(self, group: str) -> None:
        call, region = self._account.call, self._region
        reply = call("autoscaling:DescribeAutoScalingGroups", region, AutoScalingGroupNames=[group])
        for found in reply["AutoScalingGroups"]:
            already = {process["ProcessName"] for process in found.get("SuspendedProcesses", ())}
            if (running := [name for name in _PROCESSES if name not in already]) and not self._cancelled.is_set():
                # The hint is saved first, since afterwards these look the same as any that the owner suspended.
                # The start commands come before it: a group that is resumed terminates its stopped members.
                members = (i for i in self._fleet if i.tags.get(GROUP_TAG) == group and i.ebs_root and not i.spot)
                self._advise([*self._start_hints(members), self._group_hint(group, running)])
                call("autoscaling:SuspendProcesses", region, AutoScalingGroupName=group, ScalingProcesses=running)
                self._suspended.append(group)

    def _stop(self, batch: Sequence[Instance]) -> list[Instance]:
        """Give those of a kind that cannot be stopped."""
        if self._cancelled.is_set():
            return []
        ids = [instance.id for instance in batch]
        try:
            self._account.call("ec2:StopInstances", self._region, InstanceIds=ids)
        except Failure as failure:
            # One instance that refuses fails the whole call.
            if len(batch) > 1 and not (isinstance(failure, AwsFailure) and failure.throttled):
                return [unstoppable for instance in batch for unstoppable in self._stop([instance])]
            if code_of(failure) == "UnsupportedOperation" and (batch[0].spot or "spot" in str(failure).lower()):
                return list(batch)
            self._refused |= dict.fromkeys(ids, _refusal(failure))
        else:
            self._accepted.update(ids)
        return []

    def _terminate(self, instance: Instance) -> None:
        kind = "this Spot instance" if instance.ebs_root else "an instance with its root on instance store"
        if not self._may_terminate:
            self._refused[instance.id] = f"{kind} cannot be stopped, only terminated (action: stop-or-terminate)"
            return
        if self._cancelled.is_set():
            return
        if instance.spot_request:  # A persistent request would launch another.
            try:
                requests = [instance.spot_request]
                self._account.call("ec2:CancelSpotInstanceRequests", self._region, SpotInstanceRequestIds=requests)
            except Failure as failure:
                self._notes.append(f"Spot request {instance.spot_request} may launch a replacement: {failure}")
        try:
            self._account.call("ec2:TerminateInstances", self._region, InstanceIds=[instance.id])
        except Failure as failure:
            self._refused[instance.id] = f"{kind} cannot be stopped, nor terminated: {_refusal(failure)}"
        else:
            self._accepted.add(instance.id)
            self._terminated.add(instance.id)

    def _look_for_stopped(self) -> set[str]:
        """A reply to a stop is only acceptance, so the listing decides. Billing ends at `stopping`."""
        for ids in batches([instance.id for instance in self._fleet if instance.id not in self._down], 200):
            listing = instances(self._account, self._region, {"instance-id": ids})
            self._down.update(instance.id for instance in listing if not instance.up)
        return self._down

    def _start_hints(self, fleet: Iterable[Instance]) -> list[str]:
        ids = [instance.id for instance in fleet if instance.id not in self._hinted]
        self._hinted.update(ids)
        commands = (self._command("ec2", "start-instances", "--instance-ids", *some) for some in batches(ids, _BATCH))
        return [f"To start the stopped instances{self._where()}: {command}" for command in commands]

    def _group_hint(self, group: str, processes: list[str]) -> str:
        options = "--auto-scaling-group-name", group, "--scaling-processes", *processes
        command = self._command("autoscaling", "resume-processes", *options)
        when = "last, when its instances run again, or it will terminate them"
        return f"To restore Auto Scaling group {group}{self._where()} ({when}): {command}"

    def _command(self, *words: str) -> str:
        profile = ["--profile", self._account.profile] if self._account.profile and not self._account.role_arn else []
        return shlex.join(["aws", *words, "--region", self._region, *profile])

    def _where(self) -> str:
        return f" in account {self._account.role_arn.split(':')[4]}" if self._account.role_arn else ""


def _refusal(failure: Failure) -> str:
    if isinstance(failure, AwsFailure) and failure.code == "OperationNotPermitted":
        return f"it is protected, and the watchdog lifts no protection ({failure.code}: {failure.said})"
    if code_of(failure) == "IncorrectInstanceState":
        return "it is still pending, and can be stopped only once it runs"
    return str(failure)
