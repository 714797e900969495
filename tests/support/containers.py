"""Stand-ins for Docker's API and for a Kubernetes namespace. tests/real holds the targets to the real ones."""

import json
import secrets
from copy import deepcopy
from dataclasses import dataclass, field
from threading import Lock

from spend_watchdog.demo.loopback import Response


@dataclass
class Container:
    name: str
    labels: dict
    policy: str = "no"
    state: str = "running"
    auto_remove: bool = False
    id: str = field(default_factory=lambda: secrets.token_hex(32))


class DockerStandIn:
    def __init__(self):
        self.containers = []
        self.fault = lambda request: None  # May give a response in the place of the usual one.

    def run(self, name, labels=None, **more):
        self.containers.append(container := Container(name, labels or {}, **more))
        return container

    def __call__(self, request):
        if response := self.fault(request):
            return response
        if request.path == "/_ping":
            return Response(b"OK", headers={"Api-Version": "1.44"})
        id, _, action = request.path.removeprefix("/v1.44/containers/").partition("/")
        if id == "json":
            listed = [
                {"Id": c.id, "Names": [f"/{c.name}"], "Labels": c.labels, "State": c.state} for c in self.containers
            ]
            return Response(json.dumps(listed).encode())
        if not (container := next((c for c in self.containers if c.id == id), None)):
            return Response({"message": f"No such container: {id}"}, 404)
        if action == "json":
            settings = {"RestartPolicy": {"Name": container.policy}, "AutoRemove": container.auto_remove}
            return Response({"Id": id, "State": {"Status": container.state}, "HostConfig": settings})
        if action == "update":
            container.policy = json.loads(request.body)["RestartPolicy"]["Name"]
        elif action == "pause" and container.state != "running":
            return Response({"message": f"Container {id} is {container.state}"}, 409)
        else:
            container.state = {"kill": "exited", "stop": "exited", "pause": "paused", "unpause": "running"}[action]
        return Response(b"", 204)


class KubernetesStandIn:
    """The namespace `agents`. Its controllers act at once, and its pods end at once unless `lingers` is set."""

    def __init__(self):
        self.objects = {}  # By names such as deployment/web.
        self.lingers = False
        self.fault = lambda request: None
        self._lock = Lock()

    def write_kubeconfig(self, path, url, token="dummy", **other_urls):
        """Its current context is the first."""
        urls = {"here": url, **other_urls}
        config = {
            "current-context": "here",
            "clusters": [{"name": name, "cluster": {"server": url}} for name, url in urls.items()],
            "users": [{"name": "watchdog", "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": "watchdog"}} for name in urls],
        }
        path.write_text(json.dumps(config))

    def apply(self, manifest, owner=None):
        """As `kubectl apply`, it keeps what the manifest does not name."""
        name = _name(manifest)
        body = self.objects.setdefault(name, {"metadata": {"uid": secrets.token_hex(8)}})
        _merge(body, deepcopy(manifest))
        if owner:
            of = self.objects[owner]
            reference = {key: of[key] for key in ("apiVersion", "kind")} | {"controller": True}
            body["metadata"]["ownerReferences"] = [reference | {key: of["metadata"][key] for key in ("name", "uid")}]
        self._reconcile(name)

    def size(self, name):
        spec = self.objects[name]["spec"]
        return spec.get("replicas", "suspended" if spec.get("suspend") else "active")

    def pods(self):
        return sorted(name.removeprefix("pod/") for name in self.objects if name.startswith("pod/"))

    def __call__(self, request):
        if response := self.fault(request):
            return response
        namespace, plural, *name = request.path.partition("/namespaces/")[2].split("/")
        with self._lock:
            return deepcopy(self._answer(request, namespace, plural[:-1], "".join(name)))

    def _answer(self, request, namespace, kind, name):
        if request.method == "GET":
            only = request.query.get("fieldSelector", [""])[0].partition("=")[2]
            names = [n for n in self.objects if n.startswith(f"{kind}/") and (not only or n == f"{kind}/{only}")]
            return Response({"metadata": {}, "items": [self.objects[n] for n in names if namespace == "agents"]})
        if not (body := self.objects.get(key := f"{kind}/{name}")):
            return refusal(404, f"{key} not found")
        if "dryRun" in request.query:
            return Response(body)
        if request.method == "DELETE":
            return Response(body if self.lingers else self.objects.pop(key))
        _merge(body, json.loads(request.body))
        self._reconcile(key)
        return Response(body)

    def _reconcile(self, name):
        kind, _, short = name.partition("/")
        spec = self.objects[name]["spec"]
        if kind == "deployment":
            metadata = {"name": short}
            self.apply({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata, "spec": spec}, name)
        elif kind not in ("pod", "cronjob"):
            wanted = [f"{short}-{n}" for n in range(spec.get("replicas", 0 if spec.get("suspend") else 1))]
            for pod in self.pods():
                if pod.rpartition("-")[0] == short and pod not in wanted and not self.lingers:
                    del self.objects[f"pod/{pod}"]
            for pod in wanted:
                metadata = {"name": pod, **spec["template"]["metadata"]}
                self.apply({"apiVersion": "v1", "kind": "Pod", **spec["template"], "metadata": metadata}, name)


def refusal(status, message):
    return Response({"kind": "Status", "code": status, "message": message}, status)


def _name(body):
    return f"{body['kind'].lower()}/{body['metadata']['name']}"


def _merge(body, patch):
    for key, value in patch.items():
        if value is None:
            body.pop(key, None)
        elif isinstance(value, dict):
            _merge(body.setdefault(key, {}), value)
        else:
            body[key] = value
