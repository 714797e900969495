"""Expands a glob. The standard library's `**` follows a loop of links for hours."""

import glob
import os
from collections.abc import Iterator
from pathlib import PurePath


def expand(pattern: str) -> list[str]:
    parts = PurePath(pattern).parts
    if "**" not in parts:
        return glob.glob(pattern)
    at = parts.index("**")
    return [
        path
        for root in glob.glob(os.path.join(*parts[:at], ""))
        for folder in _folders_under(root)
        for path in expand(os.path.join(glob.escape(folder), *(parts[at + 1 :] or ["*"])))
    ]


def _folders_under(root: str) -> Iterator[str]:
    """Each folder once, however many links lead to it. Hidden ones are left out, as in a shell."""
    seen = set()
    for folder, inside, _ in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            inside.clear()
        else:
            seen.add(real)
            inside[:] = sorted(name for name in inside if not name.startswith("."))
            yield folder
