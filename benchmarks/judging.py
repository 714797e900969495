"""How long judging ten rules takes with a million charges stored, and with ten times the history."""

import argparse
import random
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from spend_watchdog.core.charges import Charge, labels
from spend_watchdog.core.ports import Reading
from tests.support.world import PARTS, World

RULES = """
r1: {sources: api, spend: 1e9, within: 1m}
r2: {sources: api, spend: 1e9, within: 10m}
r3: {sources: api, spend: 1e9, within: 10m, each: key}
r4: {sources: api, calls: 1e9, within: 1h}
r5: {sources: api, tokens: 1e12, within: 24h}
r6: {sources: api, spend: 1e9, within: 7d, where: {model: m0}}
r7: {sources: api, spend: 1e9, per: day}
r8: {sources: api, spend: 1e9, per: day, each: model}
r9: {sources: api, spend: 1e9, per: week}
r10: {sources: api, spend: 1e9, per: month}
"""
GAP = 30 * 86400 / 1e6  # A million charges a month.


def measure(count):
    dice = random.Random(1)
    tags = [labels(key=f"k{key}", model=f"m{model}") for key in range(10) for model in range(3)]

    with tempfile.TemporaryDirectory() as folder, closing(World(Path(folder))) as world:
        world.configure(RULES, PARTS.replace("every: 10s", "every: 1h"), at="2026-03-31T12:00Z")

        def record(first, last):
            times = ((n, world.now - max(0, count - n) * GAP) for n in range(first, last))
            charges = [Charge(f"{n:09}", t, t, dice.randrange(10**6), 1000, 1, dice.choice(tags)) for n, t in times]
            world.engine.context.totals.record("api", Reading(charges), world.now)

        for first in range(0, count, 50_000):
            record(first, first + 50_000)
            world.engine.step()
        passes = []
        for extra in range(200):
            world.runtime.step_clock(1)
            record(count + extra * 30, count + extra * 30 + 30)  # So that no cached answer is used.
            began = time.perf_counter()
            world.engine.judge.step()
            passes.append((time.perf_counter() - began) * 1000)
        began = time.perf_counter()
        world.restart()
        print(
            f"{count:>10,} charges, none rolled up: judging takes {statistics.median(passes):.1f} ms at the median and "
            f"{max(passes):.1f} ms at worst; starting takes {time.perf_counter() - began:.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[1_000_000, 10_000_000])
    for count in parser.parse_args().counts:
        measure(count)
