"""Every figure that has a target: a million charges, the gateway, a first read of logs, and the daemon at rest."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.scoreboard.peers import Peers


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where peers are installed (default .peers)")
    peers = Peers(parser.parse_args().peers)
    for name, *options in (
        ["scale"],
        ["gateway", "--portkey", peers.portkey()],
        ["agent_logs", "--ccusage", peers.ccusage(), "--only", "first-read"],
        ["footprint", "rest"],
    ):
        print(f"\n## {name}", flush=True)
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options], check=True)


if __name__ == "__main__":
    main()
