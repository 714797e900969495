"""Sees the pods of stopped workloads out. An object's own status reads zero while its pods still run."""

import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from threading import Event

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import counted, listed
from spend_watchdog.host.threads import in_parallel
from spend_watchdog.targets.kubernetes.cluster import AT_ONCE, SHORTEST_GRACE, Cluster
from spend_watchdog.targets.kubernetes.objects import Workload, link

_STALLED_AFTER = 5  # Seconds in which no pod has gone, after which those that are left count as survivors.
_LONGEST_WAIT = 30  # No other sweep runs meanwhile, so a workload that is deployed again goes unnoticed.


def wait_for_pods(cluster: Cluster, workloads: Sequence[Workload], cancelled: Event) -> dict[Workload, str]:
    """The workloads that still have pods in the end, each with the words for an alert."""
    began = progressed = time.monotonic()
    fewest, refusal = sum(len(workload.pods()) for workload in workloads), ""
    while True:
        try:
            left = _pods_left(cluster, workloads)
        except Failure as failure:
            return dict.fromkeys(workloads, f"its pods may be left: {failure}")
        if (count := sum(map(len, left.values()))) < fewest:
            fewest, progressed = count, time.monotonic()
        if not left or cancelled.is_set() or time.monotonic() > min(progressed + _STALLED_AFTER, began + _LONGEST_WAIT):
            return {
                workload: f"{counted(len(pods), 'pod')} left: {listed([pod.name for pod in pods], 3)}{refusal}"
                for workload, pods in left.items()
            }
        results = in_parallel(_to_hurry(left), cluster.delete_pod, at_once=AT_ONCE)
        refusal = next((f" ({failure})" for failure in results.values() if failure), "")
        cancelled.wait(0.25)


def runs_in_a_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def is_own_pod(pod: Workload) -> bool:
    """A pod's host name is its own name, cut to 63 characters."""
    return runs_in_a_pod() and pod.name[:63].rstrip("-.") == socket.gethostname()


def _pods_left(cluster: Cluster, workloads: Sequence[Workload]) -> dict[Workload, list[Workload]]:
    # ReplicaSets are listed again too, since a Deployment may have gained one.
    now = {str(each): each.pods() for each in link({kind: cluster.list(kind) for kind in ("pod", "replicaset")})}
    return {workload: pods for workload in workloads if (pods := now.get(str(workload)))}


def _to_hurry(left: Mapping[Workload, Sequence[Workload]]) -> Iterator[str]:
    """The pods whose grace is to be cut short.

    Their controller deletes them first, since a Job counts a pod that anyone else deletes as a failure.
    A StatefulSet's is not waited for: it would end one pod at a time.
    """
    for workload, pods in left.items():
        for pod in pods:
            grace = pod.body.metadata.deletionGracePeriodSeconds
            if (grace is None and workload.kind == "statefulset") or (grace or 0) > SHORTEST_GRACE:
                yield pod.name
