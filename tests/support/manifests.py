"""Kubernetes objects. The labels that are given go on the pods alone, as they do in most manifests."""


def _object(version, kind, name, spec):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _template(name, labels, **spec):
    containers = [{"name": "agent", "image": "agent"}]
    return {"metadata": {"labels": {"name": name, **labels}}, "spec": {"containers": containers, **spec}}


def _controller(kind, name, labels, pod_spec, **spec):
    template = _template(name, labels, **pod_spec)
    return _object("apps/v1", kind, name, {"selector": {"matchLabels": {"name": name}}, "template": template, **spec})


def deployment(name, labels, replicas=1, **pod_spec):
    return _controller("Deployment", name, labels, pod_spec, replicas=replicas)


def daemonset(name, labels):
    return _controller("DaemonSet", name, labels, {})


def statefulset(name, labels, replicas=1, when_scaled="Retain"):
    storage = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    spec = {
        "serviceName": name,
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": storage}],
        "persistentVolumeClaimRetentionPolicy": {"whenScaled": when_scaled},
    }
    return _controller("StatefulSet", name, labels, {}, replicas=replicas, **spec)


def job(name, labels, **pod_spec):
    template = _template(name, labels, restartPolicy="Never", **pod_spec)
    return _object("batch/v1", "Job", name, {"backoffLimit": 0, "template": template})


def cronjob(name, labels, **spec):
    """It is due only on 29 February."""
    template = {"spec": job(name, labels)["spec"]}
    return _object("batch/v1", "CronJob", name, {"schedule": "0 0 29 2 *", "jobTemplate": template, **spec})


def pod(name, labels):
    template = _template(name, labels)
    return {"apiVersion": "v1", "kind": "Pod", **template, "metadata": {"name": name, **template["metadata"]}}
