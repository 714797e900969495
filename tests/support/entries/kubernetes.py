from tests.support.containers import KubernetesStandIn, refusal
from tests.support.entries import SECRET, Entry
from tests.support.manifests import cronjob, deployment, job, statefulset


def entry(bench):
    cluster, ai = KubernetesStandIn(), {"team": "ai"}
    selected = [deployment("web", ai, 3), statefulset("db", ai), job("batch", ai), cronjob("nightly", ai)]
    for manifest in (*selected, deployment("other", {"team": "ai2"})):
        cluster.apply(manifest)
    cluster.write_kubeconfig(bench.world.folder / "kubeconfig", bench.serve(cluster), SECRET)
    outages = []
    cluster.fault = lambda request: outages and refusal(401, f"bad token {SECRET}")

    def fail():
        outages.append(True)
        return outages.clear

    def down():
        names = ("deployment/web", "statefulset/db", "job/batch", "cronjob/nightly", "deployment/other")
        return [cluster.size(name) in (0, "suspended") for name in names]

    return Entry("namespace: agents, kubeconfig: kubeconfig, labels: {team: ai}, every: 1m", fail, down=down)
