"""The few calls of the Docker Engine API that a stop takes. Podman serves the same API."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx2
from pydantic import AliasPath, BaseModel, Field, RootModel

from spend_watchdog.clients.http import Answer, HttpFailure
from spend_watchdog.core.errors import Failure

_TIMEOUT = 10


class Listed(BaseModel):
    """A container, as a list shows it."""

    id: str = Field(alias="Id")
    names: list[str] | None = Field(alias="Names")
    labels: dict[str, str] | None = Field(alias="Labels")
    state: str = Field(alias="State")

    @property
    def name(self) -> str:
        # A container that another one links to also has a name of the form /other/alias.
        return next((name[1:] for name in self.names or () if name.count("/") == 1), self.id[:12])


class RestartPolicy(BaseModel):
    Name: str = ""
    MaximumRetryCount: int = 0

    @property
    def restarts(self) -> bool:
        return self.Name not in ("", "no")


class Container(BaseModel):
    """A container, as inspecting it shows it."""

    id: str = Field(alias="Id")
    state: str = Field(validation_alias=AliasPath("State", "Status"))
    policy: RestartPolicy = Field(validation_alias=AliasPath("HostConfig", "RestartPolicy"))
    auto_remove: bool = Field(default=False, validation_alias=AliasPath("HostConfig", "AutoRemove"))
    top_layer: str = Field(default="", validation_alias=AliasPath("GraphDriver", "Data", "UpperDir"))

    @property
    def is_between_runs(self) -> bool:
        """As in a crash loop. Podman calls it `stopped` until it has either restarted it or marked it `exited`."""
        return self.state == "restarting" or (self.state == "stopped" and self.policy.restarts)


class _Listing(RootModel[list[Listed]]):
    pass


class Api:
    def __init__(self, client: httpx2.Client, host: str) -> None:
        self._client, self._peer = client, f"the container engine at {host}"
        # Old engines refuse new versions of the API, and new engines old ones. So each is asked for its own.
        headers = self._send("GET", "/_ping").headers
        if "api-version" not in headers:
            raise Failure(f"what answers at {host} is neither Docker nor Podman")
        self._prefix = f"/v{headers['api-version']}/containers"
        self.program = "podman" if "libpod-api-version" in headers else "docker"

    def containers(self, label_keys: Iterable[str]) -> list[Listed]:
        """All that have these labels, running or not: a list of the running ones leaves out crash loops."""
        query = {"all": "1", "filters": json.dumps({"label": list(label_keys)} if label_keys else {})}
        return self._get("json", query).parsed(_Listing).root

    def inspect(self, id: str) -> Container | None:
        """None if it is gone. Podman answers 500 if it goes during the call, so an error is asked about again."""
        ask = partial(self._get, f"{id}/json", {})
        with suppress(HttpFailure):
            return ask().parsed(Container)
        try:
            return ask().parsed(Container)
        except HttpFailure as failure:
            if failure.status == 404:
                return None
            raise

    def post(self, id: str, action: str, body: object = None) -> None:
        """`id` must be a full id. The engine also takes a name or the start of an id, which may fit another."""
        self._send("POST", f"{self._prefix}/{id}/{action}", json=body)

    def set_policy(self, id: str, policy: RestartPolicy) -> None:
        self.post(id, "update", {"RestartPolicy": policy.model_dump()})

    def _get(self, path: str, query: Mapping[str, str]) -> Answer:
        return Answer(self._peer, self._send("GET", f"{self._prefix}/{path}", params=query).content, None)

    def _send(self, method: str, path: str, **options: Any) -> httpx2.Response:
        try:
            response = self._client.request(method, path, **options)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise Failure(f"cannot reach {self._peer}: {str(error) or type(error).__name__}") from None
        if response.is_error:
            said = response.reason_phrase
            with suppress(ValueError, LookupError, TypeError):
                said = response.json()["message"]
            raise HttpFailure(f"{self._peer} answered HTTP {response.status_code}: {said}", response.status_code)
        return response


@contextmanager
def connect(host: str) -> Iterator[Api]:
    scheme, _, address = host.partition("://")
    if scheme not in ("unix", "tcp"):
        raise Failure(f"cannot use {host}: set host to a unix:// or tcp:// address", permanent=True)
    # No TLS is spoken. `verify=False` only saves loading the system's certificates at every sweep.
    transport = httpx2.HTTPTransport(uds=address if scheme == "unix" else None, verify=False)
    url = "http://localhost" if scheme == "unix" else f"http://{address}"
    with httpx2.Client(transport=transport, base_url=url, timeout=_TIMEOUT, trust_env=False) as client:
        yield Api(client, host)
