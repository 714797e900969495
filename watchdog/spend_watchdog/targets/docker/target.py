"""Kills or pauses containers, and keeps their restart policy from bringing them back."""

import grp
import os
import re
import secrets
import shlex
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import Annotated, Literal

from pydantic import Field

from spend_watchdog.clients.http import HttpFailure
from spend_watchdog.config.settings import Config
from spend_watchdog.config.traits import Needs
from spend_watchdog.config.values import Interval, Words, choice, typed
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.state import Hold
from spend_watchdog.host.threads import in_parallel
from spend_watchdog.targets.docker.api import Api, Container, RestartPolicy, connect
from spend_watchdog.targets.workloads import WorkloadSettings

_USUAL_HOST = "unix:///var/run/docker.sock"
_GROUP = "docker"
_NOT_STARTED = ("created", "configured", "initialized", "exited", "dead", "removing")
_DOWN_WITHIN = 10
_AT_ONCE = 32
_MOUNTS = Path("/proc/self/mountinfo")


def _name(text: str) -> str:
    if not re.fullmatch(r"/?[A-Za-z0-9][\w.-]*", text, re.ASCII):
        raise ValueError("is not a container's exact name. To select several containers, use labels")
    return text.removeprefix("/")


def _host(text: str) -> str:
    host = f"unix://{text}" if text.startswith("/") else text
    if not re.fullmatch(r"unix:///.+|tcp://[\w.\[\]:-]+:\d{1,5}/?", host):
        raise ValueError(f"is not an address such as {_USUAL_HOST} or tcp://127.0.0.1:2375")
    return host


Names = Words[Annotated[str, typed(_name)]]


class DockerSettings(WorkloadSettings):
    environment = ("DOCKER_HOST",)

    names: Names | None = None
    except_names: Names = Field(default=(), alias="except")
    host: Annotated[str, typed(_host, str)] | None = None
    action: Annotated[Literal["kill", "pause"], choice("kill", "pause")] = "kill"
    every: Interval = 1

    def build(self, config: Config) -> Target:
        return DockerTarget(self)

    @classmethod
    def undoer(cls, config: Config, hold: Hold) -> Target:
        return DockerTarget(cls(type="docker"))

    def needs(self, name: str) -> Needs:
        # No other group is joined, even one that owns the socket: it might be root's, and open much else.
        if self.host not in (None, _USUAL_HOST, "unix:///run/docker.sock"):
            return Needs()
        socket = _USUAL_HOST.removeprefix("unix://")
        if why := _why_group_is_useless(socket):
            advice = f"Give the service's user access to {socket}, or set host"
            return Needs(notes=[f"target {name} may be unable to stop anything: {why}. {advice}"])
        return Needs(groups=[_GROUP])


def _why_group_is_useless(socket: str) -> str | None:
    try:
        gid = grp.getgrnam(_GROUP).gr_gid
    except KeyError:
        return f"there is no group {_GROUP}"  # A unit that named it could not start.
    try:
        info = os.stat(socket)
    except OSError:
        return None  # The engine is down, and will give its socket to that group.
    return (
        None if info.st_gid == gid and info.st_mode & stat.S_IWGRP else f"the group {_GROUP} does not open its socket"
    )


class DockerTarget(Target):
    nouns = ("container", "containers")

    def __init__(self, settings: DockerSettings) -> None:
        self._settings = settings
        self._host = settings.host or os.environ.get("DOCKER_HOST") or _USUAL_HOST
        self._pauses = settings.action == "pause"
        self.verbs = ("pause", "paused") if self._pauses else ("kill", "killed")

    def narrows(self, label: str) -> bool:
        return bool(self._settings.narrow_by)

    def find(self, sweep: Sweep) -> Found:
        settings, found = self._settings, Found()
        with connect(self._host) as api:
            selected = [c for c in api.containers(settings.labels or ()) if settings.selects(c.name, c.labels or {})]
            missing = sorted({*(settings.names or ())} - {listed.name for listed in selected})
            # Not a fault, since a container that was run with --rm exists only while it runs.
            found.notes += [f"there is no container named {name}" for name in missing]
            selected = [listed for listed in selected if settings.has_value(listed.labels or {}, sweep.only)]
            if sweep.only is not None and not selected:
                found.notes.append(settings.none_has_value(sweep.only))
            selected = [listed for listed in selected if listed.name not in settings.except_names]
            started = [listed.id for listed in selected if listed.state not in _NOT_STARTED]
            inspected = in_parallel(started, api.inspect, at_once=_AT_ONCE)
        for listed in selected:
            container = inspected.get(listed.id)
            if isinstance(container, Failure):
                found.problems.append(f"{listed.name}: {container}")
            elif container and _holds_this_process(container):
                found.notes.append(f"spared {listed.name}: the watchdog runs in it")
            else:
                found.resources.append(
                    Resource(f"container {listed.id}", listed.name, self._is_up(container), container)
                )
        return found

    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        outcome, containers = Outcome(), {resource.label: resource.detail for resource in resources}
        with connect(self._host) as api:
            if changes := [self._change(r) for r in resources if self._pauses or r.detail.policy.restarts]:
                sweep.hold(changes)
            results = in_parallel(
                containers,
                lambda name: self._bring_down(api, name, containers[name], sweep.cancelled),
                at_once=_AT_ONCE,
            )
        ended = []
        for name, result in results.items():
            if isinstance(result, Failure):
                outcome.survivors.append(f"{name}: {result}")
                continue
            is_paused, notes = result
            outcome.stopped.append(name)
            outcome.notes += notes
            if not is_paused and containers[name].auto_remove:
                outcome.notes.append(f"{name} was run with --rm, so the kill deleted it")
            elif not is_paused:  # Also under `pause`, which can only end a crash loop.
                ended.append(name)
        if ended:
            outcome.hints.append(f"To start again: {shlex.join((api.program, 'start', *ended))}")
        return outcome

    def undo(self, hold: Hold) -> None:
        id, policy = hold.undo["id"], RestartPolicy(**hold.undo["policy"])
        with connect(hold.undo["host"]) as api:
            if not (container := api.inspect(id)):
                return
            if container.state == "paused":
                api.post(id, "unpause")
            # A policy that someone has set since the stop is newer than the recorded one.
            if policy.restarts and not container.policy.restarts:
                api.set_policy(id, policy)

    def probe(self) -> list[Finding]:
        running = [resource for resource in self.find(Sweep()).resources if resource.running]
        deleted = [resource.label for resource in running if resource.detail.auto_remove and not self._pauses]
        warning = "was run with --rm, so a kill deletes it and its anonymous volumes. `action: pause` does not"
        return [*(Finding("warning", f"{name} {warning}") for name in deleted), self._permission()]

    def _permission(self) -> Finding:
        """The API has no dry run. But a proxy that guards the socket refuses even for a container that is not there."""
        action = self._settings.action
        try:
            with connect(self._host) as api:
                api.post(f"spend-watchdog-probe-{secrets.token_hex(16)}", action)
        except Failure as failure:
            if not isinstance(failure, HttpFailure) or failure.status != 404:
                return Finding("fault", str(failure))
        return Finding("proven", f"{self._host} takes the watchdog's requests to {action}")

    def _change(self, resource: Resource) -> tuple[Resource, dict[str, object]]:
        """What `undo` needs. A resume does not start a killed container, so it must not be said to restore it."""
        label = resource.label if self._pauses else f"the restart policy of {resource.label}"
        undo = {"host": self._host, "id": resource.detail.id, "policy": resource.detail.policy.model_dump()}
        return replace(resource, label=label), undo

    def _is_up(self, container: Container | None) -> bool:
        if container is None or container.state in _NOT_STARTED:
            return False
        if container.state == "stopped":
            return container.is_between_runs
        return container.state != "paused" or not self._pauses

    def _bring_down(self, api: Api, name: str, container: Container, cancelled: Event) -> tuple[bool, list[str]]:
        """Whether it is left paused, and notes for the alert.

        Only a fresh look decides that it is down, as each engine has its own codes for "already down".
        """
        latest, notes, refusal = container, [], ""
        give_up = time.monotonic() + _DOWN_WITHIN
        if container.policy.restarts and not cancelled.is_set():
            try:
                api.set_policy(container.id, RestartPolicy(Name="no"))
            except Failure as failure:  # Podman 4 has no such call.
                notes.append(f"{name} keeps its restart policy, so a reboot may start it ({failure})")
        while not cancelled.is_set() and time.monotonic() < give_up:
            try:
                # Between two runs there is no process to kill or pause, and `stop` calls off the next run.
                api.post(container.id, "stop?t=0" if latest.is_between_runs else self._settings.action)
            except Failure as failure:
                if failure.permanent:
                    raise
                refusal = f": {failure}"
            seen = api.inspect(container.id)
            if seen is None or not self._is_up(seen):
                return bool(seen and seen.state == "paused"), notes
            latest = seen
            cancelled.wait(0.02)
        raise Failure(f"still {'restarting' if latest.is_between_runs else latest.state}{refusal}")


def _holds_this_process(container: Container) -> bool:
    """A container's root is an overlay whose top layer is its own, and its /etc/hostname comes from its own folder.

    The layer is the surer sign: one that joins another's network gets that other's /etc/hostname.
    """
    mounts = {}
    with suppress(OSError):
        mounts = {line.split()[4]: line for line in _MOUNTS.read_text(errors="replace").splitlines()}
    if container.top_layer and "upperdir=" in mounts.get("/", ""):
        return f"{Path(container.top_layer).parent.name}/" in mounts["/"]
    return container.id in mounts.get("/etc/hostname", "")
