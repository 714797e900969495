"""EC2 instances, reduced to what prices and stops them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from spend_watchdog.clients.aws.account import AwsAccount
from spend_watchdog.core.text import safe

T = TypeVar("T")

_PAGE = 200  # A page is parsed whole, and a thousand instances would be some 50 MiB.


@dataclass(frozen=True, slots=True)
class Instance:
    id: str
    region: str
    zone: str
    type: str
    state: str
    launched: float  # Its latest start.
    ended: float | None  # When it was last stopped or terminated, where EC2 says.
    tags: Mapping[str, str]
    operation: str  # Tells the licence: "RunInstances" is plain Linux.
    tenancy: str
    spot: bool
    spot_request: str | None
    ebs_root: bool
    volumes: int
    vcpus: int

    @property
    def up(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def label(self) -> str:
        name = f'"{safe(self.tags["Name"], 40)}", ' if self.tags.get("Name") else ""
        return f"{self.id} ({name}{self.type}, {self.region})"


def instances(account: AwsAccount, region: str, filters: Mapping[str, Sequence[str]] | None = None) -> list[Instance]:
    pages = account.pages(
        "ec2:DescribeInstances",
        "Reservations",
        region,
        Filters=[{"Name": name, "Values": list(values)} for name, values in (filters or {}).items()],
        MaxResults=_PAGE,
        IncludeManagedResources=True,  # An account can hide those that a service runs for it. They bill all the same.
    )
    found = {
        raw["InstanceId"]: _instance(raw, region)
        for page in pages
        for reservation in page
        for raw in reservation["Instances"]
    }
    return list(found.values())


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _instance(raw: Mapping[str, Any], region: str) -> Instance:
    placement, cpu = raw.get("Placement", {}), raw.get("CpuOptions", {})
    ended = re.search(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) (GMT|UTC)\)", raw.get("StateTransitionReason", ""))
    windows = raw.get("Platform", "").lower() == "windows"
    return Instance(
        id=raw["InstanceId"],
        region=region,
        zone=placement.get("AvailabilityZone", ""),
        type=raw["InstanceType"],
        state=raw["State"]["Name"],
        launched=raw["LaunchTime"].timestamp(),
        ended=datetime.fromisoformat(f"{ended[1]}Z").timestamp() if ended else None,
        tags={tag["Key"]: tag.get("Value", "") for tag in raw.get("Tags", ())},
        operation=raw.get("UsageOperation") or ("RunInstances:0002" if windows else "RunInstances"),
        tenancy=placement.get("Tenancy") or "default",
        spot=raw.get("InstanceLifecycle") == "spot",
        spot_request=raw.get("SpotInstanceRequestId"),
        ebs_root=raw.get("RootDeviceType") != "instance-store",
        volumes=len(raw.get("BlockDeviceMappings", ())),
        vcpus=cpu.get("CoreCount", 0) * cpu.get("ThreadsPerCore", 1),
    )
