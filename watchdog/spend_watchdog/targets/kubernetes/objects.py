"""What runs in a namespace: each object with the pods below it, and the change that stops it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# On an object that the watchdog has stopped: the number of replicas that it had, or "active" if it was suspended.
ANNOTATION = "spend-watchdog/stopped-from"
SCALED = ("deployment", "statefulset")
SUSPENDED = ("cronjob", "job")


@dataclass(eq=False)
class Workload:
    kind: str
    name: str
    body: Any = None  # As lightkube gives it. None for an owner of a kind that is not listed, such as a DaemonSet.
    owner: "Workload | None" = None
    owned: list["Workload"] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"

    def pods(self) -> list["Workload"]:
        """A CronJob has none of its own: each of its Jobs is stopped, or spared, by itself."""
        if self.kind == "pod":
            return [self]
        return [] if self.kind == "cronjob" else [pod for child in self.owned for pod in child.pods()]

    def label_sets(self) -> list[Mapping[str, str]]:
        """Its own labels, and those of its pods, present and future. Labels on a template are not on its owner."""
        job_template = self.body.spec.jobTemplate if self.body and self.kind == "cronjob" else None
        labelled = (self.body, job_template, self._template(), *(pod.body for pod in self.pods()))
        return [(body and body.metadata and body.metadata.labels) or {} for body in labelled]

    @property
    def makes_pods(self) -> bool:
        if self.body is None:
            return False
        if self.kind in SCALED:
            return bool(self.body.spec.replicas != 0)
        return self.kind in SUSPENDED and not self.body.spec.suspend

    @property
    def size(self) -> str:
        """As the annotation would record it."""
        return str(self.body.spec.replicas) if self.kind in SCALED else "active"

    @property
    def stopped_from(self) -> str | None:
        noted: str | None = (self.body.metadata.annotations or {}).get(ANNOTATION)
        return noted

    def why_unstoppable(self) -> str | None:
        if self.body is None and self.kind in (*SCALED, *SUSPENDED, "replicaset"):
            return "it has ended or cannot be listed, but its pods are left"
        if self.body is None or self.kind == "replicaset":
            return f"a {self.kind} would replace its pods, and this target cannot stop one. Use a command target"
        if self.kind == "statefulset" and self.body.spec.volumeClaimTemplates:
            retention = self.body.spec.persistentVolumeClaimRetentionPolicy
            if retention and retention.whenScaled == "Delete":
                return "scaling it down would delete its volume claims. Set its whenScaled to Retain"
        pods = [self._template(), *(pod.body for pod in self.pods())]
        if any(volume.ephemeral for pod in pods if pod and pod.spec for volume in pod.spec.volumes or ()):
            return "ending its pods would delete the claims of their ephemeral volumes"
        return None

    def stopping(self, size: str) -> dict[str, Any]:
        """One patch both stops it and notes how it was. With the uid, it fails on a new object of the same name."""
        spec = {"replicas": 0} if self.kind in SCALED else {"suspend": True}
        return {"metadata": {"uid": self.body.metadata.uid, "annotations": {ANNOTATION: size}}, "spec": spec}

    def restoring(self) -> dict[str, Any]:
        """If someone has started it meanwhile, their size stands, and only the note goes."""
        patch: dict[str, Any] = {"metadata": {"uid": self.body.metadata.uid, "annotations": {ANNOTATION: None}}}
        if not self.makes_pods:
            patch["spec"] = {"replicas": int(self.stopped_from or 0)} if self.kind in SCALED else {"suspend": False}
        return patch

    def _template(self) -> Any:
        if self.body is None or self.kind == "pod":
            return None
        return (self.body.spec.jobTemplate if self.kind == "cronjob" else self.body).spec.template


def link(listed: Mapping[str, Sequence[Any]]) -> list[Workload]:
    """Every object that has not finished, from lists by kind, each joined to its owner."""
    by_uid = {
        body.metadata.uid: Workload(kind, body.metadata.name, body)
        for kind, bodies in listed.items()
        for body in bodies
        if not _has_finished(kind, body)
    }
    for workload in list(by_uid.values()):
        reference = next((ref for ref in workload.body.metadata.ownerReferences or () if ref.controller), None)
        if reference and _is_run_by(workload.kind, owner_kind := reference.kind.lower()):
            # An owner that is not listed still counts: it would replace its pods, and `except` may name it.
            workload.owner = by_uid.setdefault(reference.uid, Workload(owner_kind, reference.name))
            workload.owner.owned.append(workload)
    return list(by_uid.values())


def _is_run_by(kind: str, owner_kind: str) -> bool:
    """Anything can be named as an owner, so that what it has made is deleted with it. That alone joins nothing."""
    if kind == "job":
        return owner_kind == "cronjob"
    return kind in ("pod", "replicaset") and owner_kind != "pod"


def _has_finished(kind: str, body: Any) -> bool:
    if kind == "job" and body.status:
        return any(c.type in ("Complete", "Failed") and c.status == "True" for c in body.status.conditions or ())
    return bool(kind == "pod" and body.status and body.status.phase in ("Succeeded", "Failed"))
