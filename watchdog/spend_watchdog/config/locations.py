"""Where the config and the state are when nobody says."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path

NAME = "spend-watchdog"
SYSTEM_CONFIG = Path("/etc", NAME, "config.yaml")
SYSTEM_STATE = Path("/var/lib", NAME)


def usual_config() -> Path:
    """Never the working folder, which the agent may own."""
    return SYSTEM_CONFIG if os.geteuid() == 0 else _xdg("XDG_CONFIG_HOME", ".config") / NAME / "config.yaml"


def find_config(given: Path | None) -> Path:
    return (given or Path(os.environ.get("SPEND_WATCHDOG_CONFIG") or usual_config())).expanduser()


def existing_config(given: Path | None) -> Path:
    """As `find_config`, but a user who has no config gets the one in /etc, if that can be read."""
    path = find_config(given)
    if given or os.environ.get("SPEND_WATCHDOG_CONFIG") or os.path.lexists(path):
        return path
    return SYSTEM_CONFIG if os.access(SYSTEM_CONFIG, os.R_OK) else path


def usual_state_dir(config: Path) -> Path:
    if Path(os.path.abspath(config)).is_relative_to("/etc"):
        return SYSTEM_STATE
    return _xdg("XDG_STATE_HOME", ".local/state") / NAME


def exposure(config: Path) -> Iterator[str]:
    """Whoever can write the config can switch the watchdog off, or choose what it kills."""
    shared = stat.S_IWGRP | stat.S_IWOTH
    if config.stat().st_mode & shared:
        yield f"other users can write {config}. Run: chmod go-w {config}"
    folder = config.absolute().parent
    mode = folder.stat().st_mode
    # Kubernetes gives a ConfigMap's folder mode 0777, and mounts it read-only.
    if mode & stat.S_IWOTH and not mode & stat.S_ISVTX and not os.statvfs(folder).f_flag & os.ST_RDONLY:
        yield f"other users can replace {config}, since they can write its folder. Run: chmod o-w {folder}"


def _xdg(variable: str, default: str) -> Path:
    folder = Path(os.environ.get(variable, ""))
    return folder if folder.is_absolute() else Path.home() / default
