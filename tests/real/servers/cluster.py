"""A Kubernetes control plane. It has no kubelet: a pod that is bound to its one Node ends when a test says so."""

import json
import secrets
from pathlib import Path

from tests.real.servers import downloads
from tests.real.servers.private import Private
from tests.support.host import eventually

CHART = downloads.ROOT / "deploy/helm/spend-watchdog"
NODE = "node-1"


class Cluster:
    def __init__(self, cache: Path, folder: Path) -> None:
        self.private = Private(folder, [downloads.kubernetes(cache) / "bin"])
        self._admin = ["env", f"KUBECONFIG={folder / 'admin.kubeconfig'}"]
        self.private.env["KUBECONFIG"] = str(folder / "admin.kubeconfig")
        try:
            self.private.serve("kubernetes", ready=["kubectl", "get", "serviceaccount", "default"])
            # Nothing that is started from here on is the administrator, unless it goes through `admin`.
            del self.private.env["KUBECONFIG"]
            node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}}
            self.admin("kubectl", "create", "--filename=-", input=json.dumps(node))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.private.close()

    def admin(self, *words, **options) -> str:
        return self.private.run(*self._admin, *words, **options)


class Namespace:
    """A new namespace with the chart installed in it, and a kubeconfig for the chart's own service account."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self.cluster, self.name, self.kubeconfig = cluster, f"agents-{secrets.token_hex(3)}", folder / "kubeconfig"
        values = {"image": "unused", "config": {"targets": {"it": {"type": "kubernetes", "namespace": self.name}}}}
        self.helm("install", "guard", CHART, "--create-namespace", "--values=-", input=json.dumps(values))
        self.token = self.kubectl("create", "token", "guard-spend-watchdog")
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{cluster.private.folder}/server.crt"}
        config = {
            "current-context": "chart",
            "clusters": [{"name": "chart", "cluster": server}],
            "users": [{"name": "chart", "user": {"token": self.token}}],
            "contexts": [{"name": "chart", "context": {"cluster": "chart", "user": "chart"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        eventually(lambda: "serviceaccount/default" in self.kubectl("get", "serviceaccounts", "--output=name"))

    def target(self, **settings) -> dict:
        return {"type": "kubernetes", "namespace": self.name, "kubeconfig": str(self.kubeconfig), **settings}

    def kubectl(self, *words, **options) -> str:
        return self.cluster.admin("kubectl", "--namespace", self.name, *words, **options)

    def helm(self, *words, **options) -> str:
        return self.cluster.admin("helm", "--namespace", self.name, *words, **options)

    def apply(self, *objects: dict) -> None:
        self.kubectl("apply", "--filename=-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def get(self, name: str) -> dict:
        return json.loads(self.kubectl("get", name, "--output=json"))

    def pods(self, selector: str) -> list[dict]:
        return json.loads(self.kubectl("get", "pods", "--selector", selector, "--output=json"))["items"]
