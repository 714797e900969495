"""The files in `systemd/` and `deploy/`."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]


def shipped(name: str) -> Path:
    # A wheel carries these folders in the package; a checkout has them at the top.
    return (PACKAGE if (PACKAGE / "systemd").is_dir() else PACKAGE.parents[1]) / name
