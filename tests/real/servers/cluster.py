"""A Kubernetes control plane. It has no kubelet: a pod that is bound to its one Node ends when a test says so."""

import base64
import json
import secrets
from pathlib import Path

from tests.real.servers import downloads
from tests.real.servers.private import PATIENCE, Private
from tests.support.host import PROGRAM, eventually

CHART = downloads.ROOT / "deploy/helm/spend-watchdog"
NODE = "node-1"
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
# Its arguments: a host name; for each mount, ro or rw, a source and a target; --; and the command that it becomes.
ENTER_POD = """hostname "$1"; shift
while [ "$1" != -- ]; do mkdir -p "$3"; mount --bind -o "$1" "$2" "$3"; shift 3; done; shift; exec "$@"
"""


class Cluster:
    def __init__(self, cache: Path, folder: Path) -> None:
        self.private = Private(folder, [downloads.kubernetes(cache) / "bin"])
        self.as_admin = ["env", f"KUBECONFIG={folder / 'admin.kubeconfig'}"]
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
        return self.private.run(*self.as_admin, *words, **options)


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


class ChartPod:
    """Does for the chart's pod what a kubelet would, but with this checkout's program in the place of the image."""

    def __init__(self, cluster: Cluster, namespace: str, folder: Path) -> None:
        self._kubectl = lambda *words: cluster.admin("kubectl", "--namespace", namespace, *words)
        [self.body] = eventually(lambda: self._get("pods")["items"], PATIENCE)
        self._folder, spec = folder, self.body["spec"]
        [container] = spec["containers"]
        mounts = {mount["mountPath"]: folder / mount["name"] for mount in container["volumeMounts"]}
        for source in mounts.values():
            source.mkdir()
            source.chmod(0o777)
        self.sync()
        (mounts[ACCOUNT] / "token").write_text(self._kubectl("create", "token", spec["serviceAccountName"]))
        (mounts[ACCOUNT] / "ca.crt").write_text((cluster.private.folder / "server.crt").read_text())
        (mounts[ACCOUNT] / "namespace").write_text(namespace)
        del mounts["/tmp"]  # The test's own files are there.
        env = [f"{variable['name']}={variable['value']}" for variable in container["env"]]
        env += ["KUBERNETES_SERVICE_HOST=127.0.0.1", "KUBERNETES_SERVICE_PORT=6443"]
        enter = ["unshare", "--mount", "--uts", "sh", "-ec", ENTER_POD, "sh", self.body["metadata"]["name"]]
        modes = {mount["mountPath"]: "ro" if mount.get("readOnly") else "rw" for mount in container["volumeMounts"]}
        binds = [word for target, source in mounts.items() for word in (modes[target], source, target)]
        self.program = [*enter, *binds, "--", "env", *env, *PROGRAM]

    def sync(self) -> None:
        """Brings the files of its ConfigMap and its Secret up to date."""
        for volume in self.body["spec"]["volumes"]:
            files = {}
            if "configMap" in volume:
                files = self._get(f"configmap/{volume['configMap']['name']}")["data"]
            elif "secret" in volume:
                encoded = self._get(f"secret/{volume['secret']['secretName']}")["data"]
                files = {name: base64.b64decode(value).decode() for name, value in encoded.items()}
            for name, text in files.items():
                (new := self._folder / "new").write_text(text)
                new.replace(self._folder / volume["name"] / name)

    def _get(self, name: str) -> dict:
        return json.loads(self._kubectl("get", name, "--output=json"))
