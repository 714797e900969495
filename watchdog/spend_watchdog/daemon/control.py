"""How commands and the daemon talk: small files in the state folder, whose mode keeps the agent out."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.text import counted, safe
from spend_watchdog.engine.commands import Resumed, ResumeRequest, account
from spend_watchdog.engine.context import Context
from spend_watchdog.engine.engine import Engine
from spend_watchdog.engine.snapshot import Snapshot
from spend_watchdog.store import folder

STATUS = "status.json"
_UNDO_WAIT = 60


@dataclass(frozen=True)
class Reply:
    lines: list[str]
    status: int


@dataclass(frozen=True)
class AckRequest:
    acknowledged_by: str


Request = AckRequest | ResumeRequest

_REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(union_mode="left_to_right")])
_REPLY = TypeAdapter(Reply)
_SNAPSHOT = TypeAdapter(Snapshot)


def send(state_dir: Path, request: Request) -> Path:
    path = state_dir / f"{time.time_ns()}-{os.getpid()}.request"
    folder.replace(path, _REQUEST.dump_json(request))
    return path


def collect(request: Path) -> Reply | None:
    path = request.with_suffix(".reply")
    try:
        reply = _REPLY.validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    folder.discard(path)
    return reply


def read_status(state_dir: Path) -> tuple[Snapshot, float] | None:
    """The daemon's latest snapshot, and its age."""
    try:
        with open(state_dir / STATUS, "rb") as file:
            return _SNAPSHOT.validate_json(file.read()), time.time() - os.fstat(file.fileno()).st_mtime
    except (FileNotFoundError, ValidationError):
        return None


def acknowledge(context: Context, request: AckRequest) -> Reply:
    """Someone is awake. Stops stay as they are."""
    calls, incidents = context.outbox.silence(), context.state.incidents
    for incident in incidents:
        if not incident.acknowledged:
            incident.acknowledged = True
            context.journal(incident.id, "acknowledged", f"by {safe(request.acknowledged_by, 40) or 'someone'}")
    context.store.save()
    lines = [f"Acknowledged: {incident.headline}." for incident in incidents]
    lines.append(f"Stopped calling {counted(calls, 'number')}." if calls else "No call was waiting to ring.")
    if any(map(context.state.needs_resume, incidents)):
        lines.append("The stops still hold, until you resume them.")
    return Reply(lines, 0)


class Control:
    """The daemon's side."""

    def __init__(self, state_dir: Path, engine: Engine) -> None:
        self._dir = state_dir
        self.engine = engine
        self._pending: list[tuple[Path, Resumed, float]] = []

    def publish(self, snapshot: Snapshot) -> None:
        try:
            folder.replace(self._dir / STATUS, _SNAPSHOT.dump_json(snapshot), durable=False)
        except OSError:
            # No snapshot is better than an old one: `status` then reads the state itself.
            with suppress(OSError):
                folder.discard(self._dir / STATUS)
            with suppress(OSError):  # In a read-only folder it cannot be deleted, but it can be emptied.
                os.truncate(self._dir / STATUS, 0)

    def open_requests(self) -> None:
        with suppress(OSError):
            for name in sorted(name for name in os.listdir(self._dir) if name.endswith(".request")):
                self._open(self._dir / name)

    @property
    def has_replies(self) -> bool:
        now = self.engine.context.runtime.monotonic()
        return bool(self._pending) and (self.engine.enforcer.settled or now > self._pending[0][2] + _UNDO_WAIT)

    def reply(self) -> None:
        for path, resumed, _ in self._pending:
            lines, complete = account(self.engine.context, resumed)
            self._answer(path, Reply(lines, 0 if complete else 1))
        self._pending.clear()

    def _open(self, path: Path) -> None:
        body = path.read_bytes()
        folder.discard(path)  # First, so that after a crash it cannot resume some later incident.
        try:
            request = _REQUEST.validate_json(body)
            if isinstance(request, AckRequest):
                self._answer(path, acknowledge(self.engine.context, request))
            else:
                self._pending.append((path, self.engine.resume(request), self.engine.context.runtime.monotonic()))
        except (Refusal, ValidationError) as refusal:
            self._answer(path, Reply([str(refusal)], 2))

    def _answer(self, request: Path, reply: Reply) -> None:
        with suppress(OSError):
            folder.replace(request.with_suffix(".reply"), _REPLY.dump_json(reply), durable=False)
