"""systemd, through `systemctl`."""

import os
import subprocess
from typing import NamedTuple

from spend_watchdog.core.errors import Failure
from spend_watchdog.host import children

_DEADLINE = 10
_PROPERTIES = "Id,LoadState,ActiveState,SubState,ControlGroup,DropInPaths"


class Denied(Failure):
    """This user may not manage that unit."""


class Unit(NamedTuple):
    manager: "Manager"
    name: str
    exists: bool
    active: bool  # Also while it starts, stops or waits to be restarted.
    cleaning_up: bool  # Its own ExecStop or ExecStopPost is running.
    cgroup: str
    drop_ins: str


class Manager(NamedTuple):
    """The system's manager, or this user's."""

    user: bool

    @property
    def command(self) -> tuple[str, ...]:
        return ("systemctl", "--user") if self.user else ("systemctl",)

    def run(self, *words: str) -> str:
        line, pipe = [*self.command, "--no-ask-password", *words], subprocess.PIPE
        with children.running("systemctl", line, stdout=pipe, stderr=pipe, errors="replace") as child:
            try:
                output, complaint = child.communicate(timeout=_DEADLINE)
            except subprocess.TimeoutExpired:
                raise Failure(f"systemd did not answer within {_DEADLINE}s") from None
        if child.returncode == 0:
            return str(output)
        if "Access denied" in complaint or "authentication required" in complaint:
            raise Denied("not permitted. `spend-watchdog install` gives the service that right")
        raise Failure(complaint.partition("\n")[0].rstrip(".") or f"systemctl ended with status {child.returncode}")

    def units(self, *names: str) -> list[Unit]:
        """A name always gives one unit, which may not exist. A pattern gives those that are loaded."""
        blocks = self.run("show", "--all", f"--property={_PROPERTIES}", "--", *names).strip().split("\n\n")
        return [_unit(self, block) for block in blocks if block]


def managers() -> list[Manager]:
    """Where a unit is looked for, in order. Root and the system service have no manager of their own."""
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    has_own = os.geteuid() != 0 and runtime and os.path.exists(f"{runtime}/systemd/private")
    return [Manager(user=True), Manager(user=False)] if has_own else [Manager(user=False)]


def _unit(manager: Manager, block: str) -> Unit:
    shown = dict(line.partition("=")[::2] for line in block.splitlines())
    active = shown["ActiveState"] not in ("inactive", "failed")
    return Unit(
        manager=manager,
        name=shown["Id"],
        exists=active or shown["LoadState"] != "not-found",  # A unit runs on after its file is deleted.
        active=active,
        cleaning_up=shown.get("SubState") in ("stop", "stop-post"),
        cgroup=shown.get("ControlGroup", ""),
        drop_ins=shown.get("DropInPaths", ""),
    )
