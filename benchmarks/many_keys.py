"""500 keys under `each: key`, all of them spending: how long judging takes, and which are stopped."""

import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from spend_watchdog.demo.loopback import Loopback
from tests.support.providers import LiteLLM, watch
from tests.support.world import World

RULES = """
burst: {sources: api, spend: 50, within: 10m, each: key, stop: keys}
daily: {sources: api, spend: 200, per: day, each: key, stop: keys}
"""


def main():
    with tempfile.TemporaryDirectory() as folder, closing(World(Path(folder))) as world:
        api = LiteLLM(lambda: world.now)
        api.page_size = 100
        keys = [api.add(f"k{number}") for number in range(500)]
        with closing(Loopback(api.server)) as server:
            watch(world, api.source(server.url), RULES, "keys: all")
            judge, passes = world.engine.judge.step, []

            def timed():
                began = time.thread_time()
                judge()
                passes.append((time.thread_time() - began) * 1000)

            world.engine.judge.step = timed
            fresh = []
            for poll in range(100):
                for number, key in enumerate(keys):
                    key.usage += 0.001 * (1 + (number * poll) % 97)
                world.run(15, tick=15)
                fresh.append(max(passes))
                passes.clear()
            keys[321].usage += 50
            world.run(15)
    steady = fresh[50:]  # The rolling window is full by then.
    print(
        f"judging after a reading: {statistics.median(steady):.1f} ms of CPU at the median, {max(steady):.1f} at worst"
    )
    print(f"stopped: {', '.join(api.stopped())} (the offender is k321)")


if __name__ == "__main__":
    main()
