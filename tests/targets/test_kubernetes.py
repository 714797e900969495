"""`type: kubernetes`, under the real engine, against a stand-in. tests/real has it against a control plane."""

import json
import socket

import pytest

from spend_watchdog.config.document import ConfigError
from spend_watchdog.core.inbox import Reply
from spend_watchdog.daemon import stranded
from spend_watchdog.demo.loopback import Response
from spend_watchdog.targets.kubernetes import pods
from tests.support.containers import KubernetesStandIn, refusal
from tests.support.manifests import cronjob, daemonset, deployment, job, pod, statefulset
from tests.support.world import PARTS

AI = {"team": "ai"}


@pytest.fixture
def cluster(world, serve, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    made = KubernetesStandIn()
    made.url = serve(made)
    made.write_kubeconfig(world.folder / "kubeconfig", made.url)
    return made


def configure(world, rule="", **settings):
    it = json.dumps({"type": "kubernetes", "namespace": "agents", "kubeconfig": "kubeconfig", **settings})
    parts = PARTS.replace("{type: process, name: scripted}", it)
    world.configure(f"burst: {{sources: api, spend: 5, within: 10m, stop: workers, {rule}}}", parts, real=["workers"])


def trip(world, **settings):
    configure(world, **settings)
    world.spend(6, key="one")
    world.run()
    return world.incidents()[0]["targets"]["workers"], world.team.texts("critical")[0]


def refusing(plural):
    return lambda request: request.path.endswith(plural) and refusal(429, "too many requests")


def test_a_stop_holds_against_a_new_deploy_and_a_resume_gives_the_first_size(world, cluster):
    cluster.apply(deployment("web", AI, 3))
    cluster.apply(deployment("web-2", AI))
    state, alert = trip(world, names="deploy/web")
    assert (state, "a resume restores sizes and schedules, which starts pods" in alert) == ("stopped", True)

    cluster.apply(deployment("web", AI, 1))
    world.run(5)
    assert cluster.pods() == ["web-2-0"]
    world.resume("burst")
    assert (cluster.size("deployment/web"), cluster.objects["deployment/web"]["metadata"]["annotations"]) == (3, {})


def test_a_cronjob_takes_its_jobs_along_and_one_value_stops_only_its_own(world, cluster):
    cluster.apply(cronjob("nightly", AI | {"service": "one"}))
    cluster.apply(job("tonight", {}), owner="cronjob/nightly")
    cluster.apply(pod("bare", AI | {"service": "one"}))
    cluster.apply(deployment("other", AI | {"service": "one-more"}))
    assert trip(world, rule="each: key", labels=AI, narrow_by="service")[0] == "stopped"
    assert (cluster.size("cronjob/nightly"), cluster.pods()) == ("suspended", ["other-0"])


def test_what_an_agent_or_an_operator_has_made_is_stopped_by_itself_and_its_maker_is_not(world, cluster):
    for maker in (pod("driver", {}), deployment("operator", {}), job("planner", {})):
        cluster.apply(maker)
    cluster.apply(pod("executor", AI), owner="pod/driver")
    cluster.apply(deployment("worker", AI), owner="deployment/operator")
    cluster.apply(job("step", AI), owner="job/planner")
    assert trip(world, labels=AI)[0] == "stopped"
    assert cluster.pods() == ["driver", "operator-0", "planner-0"]


def test_zero_replicas_with_a_pod_left_is_no_stop(world, cluster, monkeypatch):
    monkeypatch.setattr(pods, "_STALLED_AFTER", 0)
    cluster.apply(deployment("web", AI))
    cluster.lingers = True
    state, alert = trip(world, labels=AI)
    assert (state, cluster.size("deployment/web"), "1 pod left: web-0" in alert) == ("failed", 0, True)

    del cluster.objects["pod/web-0"]
    world.run(5)
    assert world.incidents()[0]["targets"] == {"workers": "stopped"}


def test_what_it_cannot_stop_is_named_and_the_rest_is_stopped(world, cluster):
    for manifest in (statefulset("db", AI, when_scaled="Delete"), daemonset("all", AI), deployment("web", AI)):
        cluster.apply(manifest)
    state, alert = trip(world, labels=AI)
    assert (state, cluster.pods()) == ("failed", ["all-0", "db-0"])
    assert "statefulset/db: scaling it down would delete its volume claims" in alert
    assert "daemonset/all: a daemonset would replace its pods" in alert


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"names": "deployment/wbe"}, "there is no deployment/wbe in namespace agents"),
        ({"names": "pod/web-0"}, "deployment/web would replace it"),
        ({"labels": AI, "kubeconfig": "absent"}, "cannot use kubeconfig"),
        ({"labels": AI, "kubeconfig": "config.yaml"}, "cannot use kubeconfig"),
        ({"labels": AI, "context": "down"}, "cannot reach Kubernetes"),
        ({"labels": AI, "context": "portal"}, "does not answer as Kubernetes does"),
    ],
)
def test_a_mistake_or_an_outage_is_a_failure_that_names_its_cause(world, cluster, serve, settings, said):
    others = {"down": "http://127.0.0.1:1", "portal": serve(lambda request: Response(b"<html>"))}
    cluster.write_kubeconfig(world.folder / "kubeconfig", cluster.url, **others)
    cluster.apply(deployment("web", AI))
    state, alert = trip(world, **settings)
    assert (state, cluster.pods()) == ("failed", ["web-0"])
    assert said in alert


@pytest.mark.parametrize("unlisted", ["nothing", "pods", "replicasets", "cronjobs"])
def test_its_own_pod_and_the_exceptions_are_spared_even_when_a_list_fails(world, cluster, monkeypatch, unlisted):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr(socket, "gethostname", lambda: "watchdog-0")
    cluster.apply(deployment("watchdog", AI))
    cluster.apply(cronjob("kept", AI))
    cluster.apply(job("tonight", AI), owner="cronjob/kept")
    cluster.fault = refusing(unlisted)
    state, _ = trip(world, labels=AI, **{"except": "cronjob/kept"})
    assert (state == "stopped", cluster.pods()) == (unlisted == "nothing", ["tonight-0", "watchdog-0"])


def test_a_resume_goes_to_the_cluster_that_was_stopped_after_kubectl_has_switched(world, cluster, serve):
    kubeconfig = world.folder / "kubeconfig"
    cluster.write_kubeconfig(kubeconfig, cluster.url, other=serve(KubernetesStandIn()))
    cluster.apply(deployment("web", AI, 3))
    trip(world, labels=AI)
    assert any("Set context" in finding.text for finding in world.engine.enforcer.targets["workers"].probe())

    kubeconfig.write_text(json.dumps(json.loads(kubeconfig.read_text()) | {"current-context": "other"}))
    world.restart()
    world.resume("burst")
    assert cluster.size("deployment/web") == 3


def test_the_notes_restore_what_a_lost_state_has_stranded_but_not_what_an_incident_holds(world, cluster):
    cluster.apply(deployment("web", AI, 3))
    trip(world, labels=AI)
    assert stranded.restore(world.config, Reply([], 0)).lines == []

    world.close()
    world.config.state_dir.rename(world.folder / "lost")
    assert stranded.restore(world.config, Reply([], 0)).lines == ["Restored, by the notes on them: deployment/web."]
    assert cluster.size("deployment/web") == 3


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"names": "web"}, "deployment/NAME"),
        ({"names": "daemonset/web"}, "deployment/NAME"),
        ({"labels": AI, "namespace": "*"}, "one namespace"),
    ],
)
def test_a_name_that_it_cannot_use_is_refused(world, settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        configure(world, **settings)
