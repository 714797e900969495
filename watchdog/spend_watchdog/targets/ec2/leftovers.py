"""What goes on billing when the instances are down. The watchdog deletes none of it."""

from collections.abc import Sequence

from spend_watchdog.clients.aws.account import AwsAccount
from spend_watchdog.clients.aws.fanout import SHORT_WAIT
from spend_watchdog.clients.aws.instances import Instance
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import counted, listed
from spend_watchdog.host.threads import in_parallel
from spend_watchdog.targets.ec2.region_stop import by_region


def _load_balancers(account: AwsAccount, region: str) -> list[str]:
    found = account.items("elasticloadbalancing:DescribeLoadBalancers", "LoadBalancers", region)
    return [balancer["LoadBalancerName"] for balancer in found]


def _nat_gateways(account: AwsAccount, region: str) -> list[str]:
    found = account.items("ec2:DescribeNatGateways", "NatGateways", region)
    return [gateway["NatGatewayId"] for gateway in found if gateway["State"] in ("pending", "available")]


_KINDS = {"load balancer": _load_balancers, "NAT gateway": _nat_gateways}


def still_billing(account: AwsAccount, selected: Sequence[Instance]) -> list[str]:
    """A line for each region that holds one of the `selected` instances."""
    fleets = by_region(selected)
    questions = [(region, kind) for region in fleets for kind in _KINDS]
    answers = in_parallel(questions, lambda asked: _KINDS[asked[1]](account, asked[0]), SHORT_WAIT)
    lines = []
    for region, fleet in fleets.items():
        volumes = sum(instance.volumes for instance in fleet)
        parts = [f"{counted(volumes, 'EBS volume')} of these instances"] if volumes else []
        for kind in _KINDS:
            if isinstance(names := answers[region, kind], Failure):
                parts.append(f"any {kind}s ({names})")
            elif names:
                parts.append(f"{counted(len(names), kind)} ({listed(names)})")
        if parts:
            lines.append(f"still billing in {region}: {'; '.join(parts)}")
    return lines
