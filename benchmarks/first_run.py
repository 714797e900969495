"""`init` and `simulate --history` on a month of coding agents' logs.

    python -m benchmarks.first_run [--megabytes 1000] [--json]

Each runs in a scratch HOME, from the start of Python, three times. The best time is given.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.agent_logs import claude_logs, codex_logs
from spend_watchdog.core.units import DAY
from tests.support.host import PROGRAM

WRITERS = {".claude": claude_logs, ".codex": codex_logs}
MEGABYTES_A_SESSION = 0.62


def write_month(home, folder, megabytes):
    """Gives the megabytes written. The writers number their sessions from zero, so each day's are renamed."""
    dice, sessions = random.Random(1), max(1, round(megabytes / 29 / MEGABYTES_A_SESSION))
    for day in range(29):
        with tempfile.TemporaryDirectory() as scratch:
            WRITERS[folder](Path(scratch), dice, time.time() - day * DAY, sessions)
            for log in Path(scratch).rglob("*.jsonl"):
                text = log.read_bytes()
                for id in (b"msg_", b'"sessionId":"s', b'"id":"s'):
                    text = text.replace(id, b"%b%dx" % (id, day))
                kept = home / folder / log.relative_to(scratch).with_name(f"{day}-{log.name}")
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.write_bytes(text)
    return round(sum(log.stat().st_size for log in home.rglob("*.jsonl")) / 1e6)


def timed(home, *words):
    command, env = [*PROGRAM, *words, "-c", str(home / "config.yaml")], {"HOME": str(home), "PATH": os.defpath}
    began = time.monotonic()
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        shown = [began, *(time.monotonic() for line in process.stderr if b"%" in line)]
        _, status, used = os.wait4(process.pid, 0)
    assert status == 0
    figures = {
        "seconds": time.monotonic() - began,
        "cpu": used.ru_utime + used.ru_stime,
        "mib": used.ru_maxrss / 1024,
        "first progress after": shown[1] - began,
        "progress lines": len(shown) - 1,
    }
    return {name: round(figure, 2) for name, figure in figures.items()}


def init(home):
    (home / "config.yaml").unlink(missing_ok=True)
    return timed(home, "init")


def history(home):
    return timed(home, "simulate", "--history", "30d")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--json", action="store_true")
    options, rows = parser.parse_args(), {}
    for folder in WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            size = write_month(Path(scratch), folder, options.megabytes)
            for name, run in {"init": init, "simulate --history 30d": history}.items():
                runs = [run(Path(scratch)) for _ in range(3)]
                rows[f"{name}, {size} MB in ~/{folder}"] = min(runs, key=lambda figures: figures["seconds"])
    if options.json:
        print(json.dumps(rows))
        return
    for label, figures in rows.items():
        print(f"{label:<50}", "  ".join(f"{key} {value}" for key, value in figures.items()))


if __name__ == "__main__":
    main()
