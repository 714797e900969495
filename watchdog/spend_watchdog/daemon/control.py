"""How commands and the daemon talk: small files in the state folder, whose mode keeps the agent out."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_json

from spend_watchdog.core.inbox import (
    AckRequest,
    AllowRequest,
    Command,
    Inbox,
    Reply,
    Request,
    ResumeRequest,
    StopRequest,
)
from spend_watchdog.daemon.snapshot import Snapshot
from spend_watchdog.store import folder

STATUS = "status.json"

# A daemon of the first release may still be running after an upgrade, and it takes any object that it does not know
# for `resume --all`. So the requests that came later travel inside a list, which it refuses.
_Sent = tuple[StopRequest] | tuple[AllowRequest] | AckRequest | ResumeRequest
_REQUEST: TypeAdapter[_Sent] = TypeAdapter(Annotated[_Sent, Field(union_mode="left_to_right")])
_REPLY = TypeAdapter(Reply)
_SNAPSHOT = TypeAdapter(Snapshot)


def send(state_dir: Path, request: Request) -> Path:
    path = state_dir / f"{time.time_ns()}-{os.getpid()}.request"
    folder.replace(path, to_json(request if isinstance(request, AckRequest | ResumeRequest) else [request]))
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


class Control:
    """The daemon's side. It only carries requests to the engine's inbox, and the replies back."""

    def __init__(self, state_dir: Path, inbox: Inbox) -> None:
        self._dir = state_dir
        self._inbox = inbox
        self.replies: list[tuple[Path, Reply]] = []  # They go out after the next snapshot, which then agrees with them.

    def take_requests(self) -> None:
        with suppress(OSError):
            for name in sorted(name for name in os.listdir(self._dir) if name.endswith(".request")):
                self._take(self._dir / name)

    def publish(self, snapshot: Snapshot) -> None:
        try:
            folder.replace(self._dir / STATUS, _SNAPSHOT.dump_json(snapshot), durable=False)
        except OSError:
            # No snapshot is better than an old one: `status` then reads the state itself.
            with suppress(OSError):
                folder.discard(self._dir / STATUS)
            with suppress(OSError):  # In a read-only folder it cannot be deleted, but it can be emptied.
                os.truncate(self._dir / STATUS, 0)
        while self.replies:
            request, reply = self.replies.pop()
            with suppress(OSError):
                folder.replace(request.with_suffix(".reply"), _REPLY.dump_json(reply), durable=False)

    def _take(self, path: Path) -> None:
        body = path.read_bytes()
        folder.discard(path)  # First, so that after a crash it cannot resume some later incident.
        try:
            sent = _REQUEST.validate_json(body)
        except ValidationError as error:
            self.replies.append((path, Reply([str(error)], 2)))
        else:
            request = sent[0] if isinstance(sent, tuple) else sent
            self._inbox.send(Command(request, lambda reply: self.replies.append((path, reply))), wake=False)
