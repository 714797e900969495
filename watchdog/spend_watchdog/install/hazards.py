"""Checks for what the system service could not read, or what an agent could tamper with."""

import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from spend_watchdog.config.document import Document
from spend_watchdog.config.settings import Config
from spend_watchdog.install.shipped import PACKAGE
from spend_watchdog.store import database

_OWN_COPY = "sudo python3 -m venv /opt/spend-watchdog && sudo /opt/spend-watchdog/bin/pip install ."


def of_program() -> Iterator[str]:
    for path in (Path(sys.executable), Path(sys.prefix), PACKAGE):
        if why := _unsafe(path):
            yield f"the service cannot safely run from {path}: {why}. From the checkout, make a copy: {_OWN_COPY}"
            return


def of_paths(config: Config) -> Iterator[str]:
    """The service has its own home folder and copy of the config, so only an absolute path keeps its meaning."""
    assert config.path
    typed = Document(config.path).data
    paths = {"state_dir": typed.get("state_dir", "/")}
    for section, name, part in config.parts():
        paths |= {f"{section}.{name}.{key}": typed[section][name].get(key, "~") for key in part.needs(name).paths}
    for place, value in paths.items():
        if not all(path.strip().startswith(("/", "${")) for path in ([value] if isinstance(value, str) else value)):
            yield f"{place} must be given, as a path that starts with /: the service has its own home and folder"


def of_state_dir(folder: Path) -> Iterator[str]:
    if os.access(folder, os.R_OK) and os.listdir(folder) and not (folder / database.FILE).exists():
        yield f"state_dir {folder} holds other files. Give the service a folder of its own"
    if why := _unsafe(next(filter(os.path.exists, folder.parents))):
        yield f"state_dir {folder} is no place for the service: {why}. Leave state_dir out"


def of_commands(config: Config) -> Iterator[str]:
    for name, target in config.targets.items():
        for word in dict.fromkeys(target.needs(name).commands):
            if word.startswith("/") and os.path.isfile(word) and (why := _writable(Path(word))):
                yield f"target {name} uses {word} with the service's rights, and {why}"


def _unsafe(path: Path) -> str | None:
    closed = next((each for each in _with_parents(path) if not each.stat().st_mode & stat.S_IXOTH), None)
    return _writable(path) or (f"{closed} is closed to its user" if closed else None)


def _writable(path: Path) -> str | None:
    for each in _with_parents(path):
        info = each.stat()
        shared = info.st_mode & stat.S_IWOTH or (info.st_mode & stat.S_IWGRP and info.st_gid)
        if info.st_uid or (shared and not info.st_mode & stat.S_ISVTX):
            return f"others than root can change {each}"
    return None


def _with_parents(path: Path) -> tuple[Path, ...]:
    return (*reversed(path.parents), *reversed(path.resolve().parents), path)
