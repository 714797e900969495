import os
import sys

import pytest

from tests.support.entries import Entry

NOTIFY_SEND = """#!/bin/sh
test -e "$0.down" && { echo "Cannot autolaunch D-Bus" >&2; exit 1; }
printf '%s\\0' "$*" >>"$0.shown"
"""


def entry(bench):
    if sys.platform == "darwin":
        pytest.skip("stands in for notify-send")
    program, down, shown = (bench.tmp_path / f"notify-send{ending}" for ending in ("", ".down", ".shown"))
    program.write_text(NOTIFY_SEND)
    program.chmod(0o755)
    shown.touch()
    bench.monkeypatch.setenv("PATH", str(bench.tmp_path), prepend=os.pathsep)

    def fail():
        down.touch()
        return down.unlink

    return Entry("min_level: info", fail, delivered=lambda: shown.read_bytes().split(b"\0")[:-1])
