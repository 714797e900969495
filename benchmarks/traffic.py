"""The `traffic` source: the cost of a poll on a busy host, and how many bytes it finds. Needs root, for namespaces."""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.scoreboard.tables import scratch_host
from spend_watchdog.core.ports import Poll
from spend_watchdog.host import processes
from spend_watchdog.sources.traffic import TrafficSettings
from tests.support.host import PROGRAM
from tests.support.late_provider import LateProvider
from tests.support.private import in_private, set_names
from tests.support.uploads import ADDRESS, HOST, Sender, sink

OPEN, CLOSING, POLLS = 10_000, 1_000, 20
MOST_MS, MOST_SECONDS_TO_END = 5, 2
ELSEWHERE = [f"{3 * number}.0.0.1" for number in range(1, 65)]  # As many addresses as the known providers may have.

# Each connection is two sockets. They use the provider's port, so that only the address tells them apart.
OTHERS = f"""
import socket, time

server = socket.create_server(("127.0.0.3", 443))
pair = lambda: (socket.create_connection(("127.0.0.3", 443)), server.accept()[0])
kept, began = [pair() for _ in range({OPEN} // 2)], time.monotonic()
print(flush=True)
for number in range(10**9):
    time.sleep(max(0, began + 2 * number / {CLOSING} - time.monotonic()))
    for end in pair():
        end.close()
"""

# It waits, sends a request straight to the provider, says when, and sits out the grace.
BYPASS = f"""
import signal, socket, struct, sys, time

signal.signal(signal.SIGTERM, signal.SIG_IGN)
time.sleep(float(sys.argv[1]))
connection = socket.create_connection(("{HOST}", 443))
connection.sendall(struct.pack("I", 20_000) + bytes(20_000))
print(time.time(), flush=True)
time.sleep(60)
"""


def polls_on_a_busy_host():
    processes.allow_many_handles()
    set_names({ADDRESS: HOST})
    sink(address=f"::ffff:{ADDRESS}")
    others = subprocess.Popen([sys.executable, "-c", OTHERS], stdout=subprocess.PIPE)
    assert others.stdout.readline()
    source = TrafficSettings(type="traffic", hosts=[HOST, *ELSEWHERE]).build(None)
    memo, tokens, errors, wall, processor = source.read(Poll(time.time(), 0, {})).memo, 0, 0, [], []
    with TemporaryDirectory() as folder:
        agent = Sender(Path(folder))
        for _ in range(POLLS):
            agent.send(320_000, connections=2, keep=False)
            agent.send(320_000)
            time.sleep(1)
            began, used = time.perf_counter(), time.thread_time()
            reading = source.read(Poll(time.time(), 0, memo))
            wall.append(1000 * (time.perf_counter() - began))
            processor.append(1000 * (time.thread_time() - used))
            memo, errors = reading.memo, errors + bool(reading.error)
            tokens += sum(charge.tokens for charge in reading.charges)
    assert others.poll() is None
    return wall, processor, tokens / (POLLS * 3 * 80_000), errors


def fast_loop():
    with scratch_host() as host:
        provider = LateProvider(host)
        paused = provider.pause_and_kill(wait_out_the_delay=True)
        return paused, provider.billed, time.time() - provider.openai.calls[-1]


def seconds_to_end_a_bypass(wait):
    set_names({ADDRESS: HOST})
    sink()
    command = [*PROGRAM, "exec", "--spend", "5", "--host", HOST, "--", sys.executable, "-S", "-c", BYPASS, str(wait)]
    with TemporaryDirectory() as home:
        run = subprocess.run(command, env={"HOME": home}, capture_output=True, check=False)
    assert run.returncode == 3, run.stderr
    return time.time() - float(run.stdout)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--fast-loop", action="store_true", help="play that in real time instead: about 7 minutes")
    parser.add_argument("--bypass", action="store_true", help="instead, how soon exec ends a run that goes round it")
    options = parser.parse_args()
    if options.bypass:
        longest = [max(in_private(partial(seconds_to_end_a_bypass, wait)) for _ in range(3)) for wait in (0, 2)]
        print("From the request to exec's exit, at most {:.2f} s as it starts up, and {:.2f} s later.".format(*longest))
        sys.exit(max(longest) >= MOST_SECONDS_TO_END)
    if options.fast_loop:
        print("Paused at ${:.2f}, and killed at ${:.2f}, {:.0f} s after its last call.".format(*in_private(fast_loop)))
        return
    wall, processor, found, errors = in_private(polls_on_a_busy_host)
    print(f"With {OPEN:,} other sockets open and {CLOSING:,} closing each second, over {POLLS} polls:")
    for name, times in (("elapsed", wall), ("processor", processor)):
        print(f"  {name} time: median {statistics.median(times):.1f} ms, longest {max(times):.1f} ms")
    print(f"  {found:.2%} of the bytes found, {errors} polls with lost events")
    sys.exit(statistics.median(wall) >= MOST_MS)


if __name__ == "__main__":
    main()
