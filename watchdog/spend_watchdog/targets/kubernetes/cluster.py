"""One namespace of a cluster, through lightkube, with errors in words fit for an alert."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx2
import msgspec
import yaml
from lightkube import ApiError, Client, ConfigError, KubeConfig
from lightkube.resources.apps_v1 import Deployment, ReplicaSet, StatefulSet
from lightkube.resources.batch_v1 import CronJob, Job
from lightkube.resources.core_v1 import Pod
from lightkube.types import PatchType

from spend_watchdog.clients.http import HttpFailure
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.text import conceal

KINDS: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (Deployment, ReplicaSet, StatefulSet, CronJob, Job, Pod)
}
AT_ONCE = 16  # Requests.
_PAGE = 500
# With no grace at all, the API forgets a pod at once, without waiting for its node to say that it has ended.
SHORTEST_GRACE = 1


class Place(NamedTuple):
    kubeconfig: str | None
    context: str | None
    namespace: str


class Cluster:
    def __init__(self, place: Place) -> None:
        kubeconfig, context, namespace = place
        whose = f"kubeconfig {kubeconfig}" if kubeconfig else "the pod's service account, or else a kubeconfig"
        try:
            whole = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_env()
            config = whole.get(context)
            if not config or not config.user:
                raise ConfigError("its context has no user")
            conceal(config.user.token or "")
            self._client = Client(config, namespace=namespace, field_manager="spend-watchdog")
        except (ConfigError, OSError, ssl.SSLError) as error:
            raise Failure(f"cannot use {whose}: {error}") from None
        except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError):
            # The parser's own words would quote the file, and so perhaps a token.
            raise Failure(f"cannot use {whose}: it is malformed. Try it with kubectl") from None
        self.server: str = config.cluster.server
        self.place = place._replace(context=config.context_name)
        self.follows_kubectl = not context and len(whole.contexts) > 1  # `kubectl config use-context` would move it.

    def list(self, kind: str, name: str | None = None) -> list[Any]:
        """With `name`, just that one. Reading it by a list means that the role needs no `get`."""
        with self._errors():
            fields = {"metadata.name": name} if name else None
            return list(self._client.list(KINDS[kind], fields=fields, chunk_size=_PAGE))  # type: ignore[arg-type]

    def patch(self, kind: str, name: str, changes: Mapping[str, Any], dry_run: bool = False) -> Any:
        with self._errors():
            return self._client.patch(KINDS[kind], name, dict(changes), patch_type=PatchType.MERGE, dry_run=dry_run)

    def delete_pod(self, name: str, dry_run: bool = False) -> None:
        """Also shortens the grace of a pod that is being deleted already. One that is gone is no error."""
        try:
            with self._errors():
                self._client.delete(Pod, name, grace_period=SHORTEST_GRACE, dry_run=dry_run)
        except HttpFailure as failure:
            if failure.status != 404:
                raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            status = error.response.status_code
            raise HttpFailure(f"Kubernetes answered HTTP {status}: {error.status.message}", status) from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ConfigError) as error:
            raise Failure(f"cannot reach Kubernetes at {self.server}: {str(error) or type(error).__name__}") from None
        except msgspec.DecodeError as error:
            raise Failure(f"{self.server} does not answer as Kubernetes does: {error}") from None
