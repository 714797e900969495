"""Scales workloads to zero or suspends them, and waits until their pods are gone."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.runtime import attempt
from spend_watchdog.core.state import Hold
from spend_watchdog.core.text import listed
from spend_watchdog.host.threads import in_parallel
from spend_watchdog.targets.kubernetes.cluster import AT_ONCE, KINDS, Cluster, Place
from spend_watchdog.targets.kubernetes.objects import Workload, link
from spend_watchdog.targets.kubernetes.pods import is_own_pod, runs_in_a_pod, wait_for_pods
from spend_watchdog.targets.workloads import WorkloadSettings


class KubernetesTarget(Target):
    nouns = ("workload", "workloads")

    def __init__(self, settings: WorkloadSettings, place: Place, state_dir: Path) -> None:
        self._settings = settings
        self._place = place
        self._state_dir = state_dir
        self._connected: Cluster | None = None

    def narrows(self, label: str) -> bool:
        return bool(self._settings.narrow_by)

    def find(self, sweep: Sweep) -> Found:
        found = Found()
        workloads = self._survey(found.problems)
        if not found.problems:
            self._report_missing(workloads, sweep, found)
        selected = [workload for workload in workloads if self._selects(workload, sweep.only)]
        if sweep.only is not None and not selected:
            found.notes.append(self._settings.none_has_value(sweep.only))
        jobs = [job for workload in selected if workload.kind == "cronjob" for job in workload.owned]
        for workload in dict.fromkeys([*selected, *jobs]):
            if not self._is_excepted(workload):
                self._admit(workload, sweep, found)
        return found

    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        cluster, outcome = self._cluster(), Outcome()
        owners = [resource for resource in resources if resource.detail.kind != "pod"]
        records = {resource.detail: self._record(resource, sweep) for resource in owners}
        sweep.hold([(resource, records[resource.detail]) for resource in owners])

        def halt(workload: Workload) -> None:
            if sweep.cancelled.is_set():
                raise Failure("resumed meanwhile")
            if workload.kind == "pod":
                cluster.delete_pod(workload.name)
            elif workload.makes_pods:
                patched = cluster.patch(workload.kind, workload.name, workload.stopping(records[workload]["size"]))
                if Workload(workload.kind, workload.name, patched).makes_pods:
                    raise Failure("the cluster took the change but did not keep it. An admission webhook may undo it")

        results = in_parallel([resource.detail for resource in resources], halt, at_once=AT_ONCE)
        halted = [workload for workload, failure in results.items() if not failure]
        why_not = {workload: str(failure) for workload, failure in results.items() if failure}
        why_not |= wait_for_pods(cluster, halted, sweep.cancelled)
        outcome.survivors = [f"{workload}: {why}" for workload, why in why_not.items()]
        outcome.stopped = [str(workload) for workload in halted if workload not in why_not]
        outcome.hints = [f"{pod} was deleted, and cannot be put back." for pod in halted if pod.kind == "pod"]
        if any(workload.kind != "pod" for workload in halted):
            outcome.notes.append("a resume restores sizes and schedules, which starts pods")
        return outcome

    def undo(self, hold: Hold) -> None:
        """The size comes from the object's own annotation, so one that was never changed is left alone."""
        place = Place(*(hold.undo[key] for key in Place._fields))  # The config may point somewhere else by now.
        # A kubeconfig can name a program to run for its credentials.
        is_foreign = place.kubeconfig not in (None, self._place.kubeconfig)
        if is_foreign and os.geteuid() == 0 and self._state_dir.stat().st_uid != 0:
            raise Failure("root does not use a kubeconfig that another user recorded. Start the service, which will")
        cluster = self._connected if self._connected and self._connected.place == place else Cluster(place)
        kind, _, name = hold.undo["workload"].partition("/")
        try:
            for workload in (Workload(kind, name, body) for body in cluster.list(kind, name)):
                if workload.stopped_from is not None:
                    cluster.patch(kind, name, workload.restoring())
        except Failure:
            self._connected = None
            raise

    def stranded(self) -> list[tuple[Resource, dict[str, Any]]]:
        found = self.find(Sweep())
        if found.problems and not found.resources:
            raise Failure(found.problems[0])
        return [(r, self._record(r, Sweep())) for r in found.resources if r.detail.stopped_from is not None]

    def probe(self) -> list[Finding]:
        workloads = [resource.detail for resource in self.find(Sweep()).resources]
        cluster, owners = self._cluster(), [workload for workload in workloads if workload.kind != "pod"]
        findings = []
        if cluster.follows_kubectl:
            text = f"it acts on whichever context is current, which is now {cluster.place.context}. Set context"
            findings.append(Finding("warning", text))
        if not workloads:
            return findings
        results = in_parallel(
            owners, lambda w: cluster.patch(w.kind, w.name, w.stopping(w.size), dry_run=True), at_once=AT_ONCE
        )
        failures = {str(workload): result for workload, result in results.items() if isinstance(result, Failure)}
        # Rights are checked before the pod is looked up, so no real pod has to be named.
        if failure := attempt(lambda: cluster.delete_pod(f"spend-watchdog-{secrets.token_hex(16)}", dry_run=True)):
            failures["deleting pods"] = failure
        findings += [Finding("fault", f"{what}: {failure}") for what, failure in failures.items()]
        if noted := [str(workload) for workload in owners if workload.stopped_from is not None]:
            text = f"stopped by a watchdog, until a resume (`resume --all` if its incident is lost): {listed(noted)}"
            findings.append(Finding("warning", text))
        return findings if failures else [*findings, Finding("proven", "the cluster accepted a dry run of the stop")]

    def _cluster(self) -> Cluster:
        cluster = self._connected = self._connected or Cluster(self._place)
        return cluster

    def _survey(self, problems: list[str]) -> list[Workload]:
        """A kind that cannot be listed is a problem, but as a rule does not keep the others from being stopped."""
        results = in_parallel(KINDS, self._cluster().list)
        if failures := {kind: str(result) for kind, result in results.items() if isinstance(result, Failure)}:
            self._connected = None  # The kubeconfig is read again, in case it has been mended.
            # Without pods and their ReplicaSets, there is no telling which workload holds a pod that must be spared.
            spares_a_pod = runs_in_a_pod() or any(name.startswith("pod/") for name in self._settings.except_names)
            if len(failures) == len(results) or (spares_a_pod and failures.keys() & {"pod", "replicaset"}):
                raise Failure(next(iter(failures.values())))
            problems += failures.values()
        return link({kind: bodies for kind, bodies in results.items() if not isinstance(bodies, Failure)})

    def _selects(self, workload: Workload, only: str | None) -> bool:
        settings = self._settings
        if settings.labels and workload.owner and workload.kind != "job":
            return False  # Its labels count for its owner.
        sets = workload.label_sets()
        is_selected = any(settings.selects(str(workload), labels) for labels in sets)
        return is_selected and any(settings.has_value(labels, only) for labels in sets)

    def _is_excepted(self, workload: Workload) -> bool:
        """A pod cannot be spared without sparing its owner, and a CronJob's Jobs are spared with it."""
        related = (workload, workload.owner, *workload.pods())
        return any(str(each) in self._settings.except_names for each in related)

    def _admit(self, workload: Workload, sweep: Sweep, found: Found) -> None:
        """Add it to the resources, or say why not."""
        is_up = bool(workload.pods()) or workload.makes_pods
        if any(map(is_own_pod, workload.pods())):
            found.notes.append(f"spared {workload}: the watchdog runs in it")
        elif workload.kind == "pod" and workload.owner:
            owner = workload.owner.owner or workload.owner
            found.problems.append(f"{workload}: {owner} would replace it. Name that instead")
        elif is_up and (why := workload.why_unstoppable()):
            found.problems.append(f"{workload}: {why}")
        elif workload.body is not None:
            id = self._id(str(workload))
            # One that bears the note but has no hold was stopped before the state was lost. An incident takes it over.
            is_stranded = bool(sweep.about) and workload.stopped_from is not None and id not in sweep.holds
            found.resources.append(Resource(id, str(workload), is_up or is_stranded, workload))

    def _report_missing(self, workloads: Sequence[Workload], sweep: Sweep, found: Found) -> None:
        """A typing mistake must not pass for a stop. But Jobs and pods come and go, and so may what was stopped."""
        namespace = self._place.namespace
        for name in sorted({*(self._settings.names or ())} - set(map(str, workloads))):
            may_be_gone = name.startswith(("job/", "pod/")) or sweep.succeeded or self._id(name) in sweep.holds
            (found.notes if may_be_gone else found.problems).append(f"there is no {name} in namespace {namespace}")
        if not workloads and not self._settings.names:
            found.notes.append(f"namespace {namespace} is empty, or does not exist")

    def _record(self, resource: Resource, sweep: Sweep) -> dict[str, Any]:
        """The size from before the first stop stands, whatever it is scaled to while the stop holds."""
        workload, hold = resource.detail, sweep.holds.get(resource.id)
        size = workload.size if workload.makes_pods else workload.stopped_from
        return {
            **self._cluster().place._asdict(),
            "workload": str(workload),
            "size": (hold and hold.undo["size"]) or size,
        }

    def _id(self, name: str) -> str:
        return f"{self._cluster().server} {self._place.namespace} {name}"
