"""Changes to the host that can be shown before they are made. Each is safe to repeat."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spend_watchdog.core.errors import Failure

Owner = tuple[str, str] | None  # A user and a group. None leaves it to whoever runs the step.


class Step(NamedTuple):
    title: str
    do: Callable[[], object]
    text: str = ""  # What it writes, unless that may hold a secret.


@dataclass
class Plan:
    steps: list[Step] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # With any of these, no step is taken.
    notes: list[str] = field(default_factory=list)


def run(*line: str, advice: str = "") -> Step:
    def do() -> None:
        done = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            raise Failure(f"{shlex.join(line)} failed: {done.stderr.strip()} {advice}")

    return Step(f"run {shlex.join(line)}", do)


def make_folder(path: Path, mode: int, owner: Owner = None) -> Step:
    def do() -> None:
        path.mkdir(mode, parents=True, exist_ok=True)
        _restrict(path, mode, owner)

    return Step(f"make {path}/ {_rights(mode, owner)}", do)


def restrict(path: Path, mode: int, owner: Owner = None) -> Step:
    return Step(f"restrict {path} {_rights(mode, owner)}", lambda: _restrict(path, mode, owner))


def write(path: Path, content: str | bytes, mode: int = 0o644, owner: Owner = None) -> Step:
    """Bytes are never shown. The file appears whole, and with its mode."""

    def do() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(os.fsencode(content))
            _restrict(Path(draft), mode, owner)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)

    return Step(f"write {path} {_rights(mode, owner)}", do, content if isinstance(content, str) else "")


def remove(path: Path) -> Step:
    def do() -> None:
        path.unlink(missing_ok=True)
        if path.parent.suffix == ".d" and path.suffix == ".conf":
            with suppress(OSError):  # The unit may have other drop-ins.
                path.parent.rmdir()

    return Step(f"remove {path}", do)


def _restrict(path: Path, mode: int, owner: Owner) -> None:
    if owner:
        shutil.chown(path, *owner)
    path.chmod(mode)


def _rights(mode: int, owner: Owner) -> str:
    return f"({':'.join(owner)}, {mode:04o})" if owner else f"({mode:04o})"
