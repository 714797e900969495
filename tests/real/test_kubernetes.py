"""`type: kubernetes` under the real daemon, against a real control plane, with no rights but the chart's own."""

import json
import sys
import time
from contextlib import closing

import pytest

from tests.real.servers.cluster import CHART, NODE, ChartPod, Cluster, Namespace
from tests.real.servers.private import PATIENCE, SLACK_URL, Watchdog, end
from tests.support import otlp
from tests.support.host import eventually
from tests.support.manifests import cronjob, daemonset, deployment, job, pod, statefulset

AI = {"team": "ai"}
NOTE = "spend-watchdog/stopped-from"
# GETs the URL that is its argument, or POSTs its input there.
FETCH = """
import sys, urllib.request as web
headers = {"Authorization": "Bearer dummy-token", "Content-Type": "application/json"}
web.urlopen(web.Request(sys.argv[1], sys.stdin.buffer.read() or None, headers))
"""


@pytest.fixture(scope="module")
def cluster(cache, tmp_path_factory):
    with closing(Cluster(cache, tmp_path_factory.mktemp("kubernetes"))) as made:
        yield made


@pytest.fixture
def space(cluster, tmp_path):
    return Namespace(cluster, tmp_path)


@pytest.fixture
def watchdog(cluster, tmp_path):
    with closing(Watchdog(cluster.private, tmp_path)) as made:
        yield made


def trip(watchdog, space, state="stopped", rule="", **settings):
    watchdog.configure(space.target(every="1s", **settings), rule)
    watchdog.start()
    watchdog.spend(model="one")
    return watchdog.until_target(state)


def until_pods(space, count, selector="team=ai"):
    eventually(lambda: len(space.pods(selector)) == count, PATIENCE)


def sizes(space):
    """Of everything but the watchdog: the replicas, or whether it is suspended."""
    items = space.get("deployments,statefulsets,cronjobs,jobs")["items"]
    found = {item["metadata"]["name"]: item["spec"].get("replicas", item["spec"].get("suspend")) for item in items}
    del found["guard-spend-watchdog"]
    return {name: {"True": "suspended", "False": "active"}.get(str(size), size) for name, size in found.items()}


def test_every_kind_is_stopped_by_its_pods_labels_and_a_resume_puts_each_back(space, watchdog):
    bystanders = [deployment("web-2", {"team": "ai2"}), deployment("kept", AI), pod("other", {"team2": "ai"})]
    already_down = [deployment("idle", AI, replicas=0), cronjob("off", AI, suspend=True)]
    selected = [deployment("web", AI, 3), statefulset("db", AI), job("batch", AI), cronjob("nightly", AI), pod("p", AI)]
    space.apply(*bystanders, *already_down, *selected)
    space.kubectl("create", "job", "tonight", "--from=cronjob/nightly")
    until_pods(space, 8)
    before = sizes(space)

    watchdog.configure(space.target(labels=AI, **{"except": "deploy/kept"}))
    drill = watchdog.cli("drill").stdout
    assert "the cluster accepted a dry run of the stop" in drill
    assert (sizes(space), len(space.pods("team=ai")), NOTE in json.dumps(space.get("all"))) == (before, 8, False)

    trip(watchdog, space, labels=AI, **{"except": "deploy/kept"})
    suspended = dict.fromkeys(["batch", "nightly", "tonight"], "suspended")
    assert sizes(space) == before | {"web": 0, "db": 0} | suspended
    assert [each["metadata"]["labels"]["name"] for each in space.pods("team=ai")] == ["kept"]
    assert len(space.pods("name in (web-2, other)")) == 2
    assert space.get("pvc/data-db-0")["metadata"].get("deletionTimestamp") is None

    assert "pod/p was deleted, and cannot be put back" in watchdog.resume()
    assert sizes(space) == before
    until_pods(space, 7)  # So neither Job took the end of its pod for a failure.
    assert NOTE not in json.dumps(space.get("deployments,statefulsets,cronjobs,jobs"))


def test_a_stop_holds_against_apply_and_helm_upgrade_and_a_resume_gives_the_first_size(space, watchdog, tmp_path):
    (chart := tmp_path / "chart/templates").mkdir(parents=True)
    (chart.parent / "Chart.yaml").write_text("{apiVersion: v2, name: agent, version: 1.0.0}")
    (chart / "agent.yaml").write_text(json.dumps(deployment("charted", AI, 2)))
    space.helm("install", "agent", chart.parent)
    space.apply(deployment("web", AI, 3), deployment("web-2", AI))
    trip(watchdog, space, names=["deployment/web", "deployment/charted"])

    space.apply(deployment("web", AI, 1))
    space.helm("upgrade", "agent", chart.parent, "--force-conflicts")  # Or Helm 4 would refuse to undo the stop.
    for name in ("web", "charted"):  # Made, stopped, deployed again and stopped again.
        eventually(lambda name=name: space.get(f"deployment/{name}")["metadata"]["generation"] >= 4, PATIENCE)
    assert sizes(space) == {"web": 0, "charted": 0, "web-2": 1}

    watchdog.resume()
    assert sizes(space) == {"web": 3, "charted": 2, "web-2": 1}
    space.helm("upgrade", "agent", chart.parent)


def test_it_is_not_stopped_while_a_pod_is_left_and_that_pods_grace_is_cut_short(space, watchdog):
    space.apply(deployment("web", AI, nodeName=NODE, terminationGracePeriodSeconds=3600))
    until_pods(space, 1)

    stop = trip(watchdog, space, "failed", labels=AI)
    [left] = [each["metadata"] for each in space.pods("team=ai")]
    assert stop["problems"] == [f"deployment/web: 1 pod left: {left['name']}"]
    eventually(lambda: space.pods("team=ai")[0]["metadata"].get("deletionGracePeriodSeconds") == 1, PATIENCE)

    space.kubectl("delete", "pod", left["name"], "--grace-period=0", "--force")  # As its kubelet would.
    watchdog.until_target("stopped")


def test_what_it_cannot_stop_without_harm_is_named_and_the_rest_is_stopped(space, watchdog):
    claim = statefulset("any", AI)["spec"]["volumeClaimTemplates"][0]["spec"]
    scratch = deployment("scratch", AI, volumes=[{"name": "v", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}])
    everywhere = daemonset("everywhere", AI)
    everywhere["spec"]["template"]["spec"]["tolerations"] = [{"operator": "Exists"}]
    space.apply(statefulset("db", AI, when_scaled="Delete"), scratch, everywhere, deployment("web", AI))
    until_pods(space, 4)

    problems = dict(problem.split(": ", 1) for problem in trip(watchdog, space, "failed", labels=AI)["problems"])
    assert problems.keys() - {"deployment/web"} == {"statefulset/db", "deployment/scratch", "daemonset/everywhere"}
    assert "would delete its volume claims" in problems["statefulset/db"]
    assert sizes(space) == {"db": 1, "scratch": 1, "web": 0}


def test_a_lost_state_dir_strands_nothing_and_one_value_stops_one_workload(space, watchdog):
    space.apply(deployment("one", AI | {"service": "one"}, 3), deployment("two", AI | {"service": "one-more"}, 2))
    settings = {"rule": "each: model", "labels": AI, "narrow_by": "service"}
    trip(watchdog, space, **settings)
    assert sizes(space) == {"one": 0, "two": 2}

    watchdog.lose_state()
    trip(watchdog, space, **settings)
    assert "Restored: deployment/one." in watchdog.resume()
    assert sizes(space) == {"one": 3, "two": 2}

    watchdog.spend(model="one")
    watchdog.until_target("stopped")
    watchdog.lose_state()
    assert "Restored, by the notes on them: deployment/one." in watchdog.resume("--all")
    assert sizes(space) == {"one": 3, "two": 2}


def test_a_missing_right_or_name_is_a_fault_before_any_trip(space, watchdog):
    space.apply(deployment("web", AI))
    read_only = json.dumps([{"op": "replace", "path": "/rules/0/verbs", "value": ["list"]}])
    space.kubectl("patch", f"role/guard-spend-watchdog.{space.name}", "--type=json", f"--patch={read_only}")
    watchdog.configure(space.target(names=["deployment/web", "deployment/wbe"]))

    missing, refused = eventually(lambda: len(faults := watchdog.check()["faults"]) == 2 and faults, PATIENCE)
    assert missing == f"there is no deployment/wbe in namespace {space.name}"
    assert refused.startswith("deployment/web: Kubernetes answered HTTP 403")


def test_the_charts_example_guards_another_namespace_and_takes_an_upgrade_without_a_restart(cluster, space, tmp_path):
    private, own, guarded = cluster.private, "spend-watchdog", {"spend-watchdog": "guarded"}
    space.apply(deployment("one", guarded | {"app": "one"}, 3), deployment("two", guarded | {"app": "one-more"}, 2))
    cluster.admin("kubectl", "create", "namespace", own)
    cluster.admin("kubectl", "label", "namespace", own, "pod-security.kubernetes.io/enforce=restricted")
    secrets = ["--from-literal=OTLP_TOKEN=dummy-token", f"--from-literal=SLACK_WEBHOOK_URL={SLACK_URL}"]
    cluster.admin("kubectl", "-n", own, "create", "secret", "generic", own, *secrets)
    values = ["--values", CHART.parent / "example-values.yaml", f"--set=config.targets.agents.namespace={space.name}"]
    cluster.admin("helm", "install", own, CHART, "-n", own, *values)
    can_i = ["auth", "can-i", "--list", "--no-headers", f"--as=system:serviceaccount:{own}:{own}"]
    everywhere = set(cluster.admin("kubectl", "-n", own, *can_i).split())
    granted = eventually(lambda: set(space.kubectl(*can_i).split()) - everywhere)
    kinds = {"deployments.apps", "statefulsets.apps", "replicasets.apps", "cronjobs.batch", "jobs.batch", "pods"}
    assert granted == kinds | {"[list", "[list]", "patch]", "delete]"}

    said, pod = private.slack(), ChartPod(cluster, own, tmp_path)
    daemon = private.start(log := tmp_path / "daemon.log", *pod.program, "run", "--watch-config")
    try:
        health = [sys.executable, "-c", FETCH, "http://127.0.0.1:9464/healthz"]
        eventually(lambda: daemon.poll() is not None or private.attempt(*health).returncode == 0, PATIENCE)
        cluster.admin("helm", "upgrade", own, CHART, "-n", own, *values, "--set=config.mode=enforce")
        assert cluster.admin("kubectl", "-n", own, "get", "deploy", own, "-o=jsonpath={.metadata.generation}") == "1"
        pod.sync()
        eventually(lambda: daemon.poll() is not None or "reloaded" in log.read_text().lower(), PATIENCE)
        path, report = otlp.logs(otlp.claude(time.time(), 60), service="one")
        private.run(sys.executable, "-c", FETCH, f"http://127.0.0.1:4318{path}", input=json.dumps(report))

        resume = f"kubectl -n {own} exec deploy/{own} -- spend-watchdog resume burst"
        eventually(lambda: resume in said() and sizes(space) == {"one": 0, "two": 2}, PATIENCE)
        assert "Restored: deployment/one" in private.run(*pod.program, "resume", "burst")
        assert sizes(space) == {"one": 3, "two": 2}
        assert "other users can" not in log.read_text()
    finally:
        end(daemon, 9)
        print(log.read_text(), said())
