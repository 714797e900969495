"""Docker and Podman, both driven by Docker's own client."""

import json
from pathlib import Path

from tests.real.servers import downloads
from tests.real.servers.private import Private, end

SOCKETS = {"docker": "unix:///run/docker.sock", "podman": "unix:///run/podman/podman.sock"}
# As process 1 it ignores SIGTERM.
AGENT = ("sleep", "600")


class Engine:
    """It has one image, busybox."""

    def __init__(self, name: str, cache: Path, folder: Path, *programs: Path) -> None:
        self.name, self.host, self._tools = name, SOCKETS[name], downloads.engines(cache)
        programs = (*programs, self._tools / "usr/sbin", self._tools / "usr/bin")
        self.private = Private(folder, programs, ("devices", "freezer", "pids"))
        self.private.env["DOCKER_HOST"] = self.host
        try:
            self.start()
            self.private.run(name, "import", self._tools / "busybox.tar", "busybox")
        except BaseException:
            self.close()
            raise

    def start(self) -> None:
        self._server = self.private.serve(self.name, self._tools, ready=["docker", "version"])

    def stop(self) -> None:
        end(self._server, 15)

    def close(self) -> None:
        # Version 1 of the freezer keeps even SIGKILL from a paused process, so its namespace could not end.
        thaw = "for state in $(find /sys/fs/cgroup/freezer -name freezer.state); do echo THAWED > $state; done"
        self.private.attempt("sh", "-c", thaw)
        self.private.close()

    def __call__(self, *words, **options) -> str:
        return self.private.run("docker", *words, **options)

    def launch(self, name: str, *options: str, command=AGENT) -> None:
        self.private.run(self.name, "run", "--detach", "--network=none", "--name", name, *options, "busybox", *command)

    def inspect(self, name: str) -> dict:
        return json.loads(self("container", "inspect", name))[0]

    def state(self, name: str) -> str:
        return self.inspect(name)["State"]["Status"]

    def policy(self, name: str) -> tuple[str, int]:
        policy = self.inspect(name)["HostConfig"]["RestartPolicy"]
        return policy["Name"], policy["MaximumRetryCount"]

    def clear(self) -> None:
        if ids := self("ps", "--all", "--quiet").split():
            self.private.attempt("docker", "kill", *ids)
            self.private.attempt(self.name, "rm", "--force", *ids)
