"""What the gateway adds to a call, beside a direct connection, a bare relay and other gateways.

    python -m benchmarks.gateway [--portkey FOLDER] [--litellm VENV]

The gateway is the real daemon, with its state on disk and three rules. The client, the stand-in provider and the
proxy under test share this machine's cores.
"""

import argparse
import asyncio
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import psutil

from benchmarks.litellm_proxy import KEY, litellm_proxy
from benchmarks.portkey import portkey
from tests.support.host import Host, free_port

# The contenders take many short turns, since a virtual machine's speed changes from one second to the next.
ROUNDS = 20  # In each, every contender has one flood and `TURNS` turns.
TURNS = 5
CALLS = 40  # Of each turn, one after another.
FLOOD_SECONDS = 0.5
CLIENTS = 32
STREAMS = 200
QUIET_KEYS = 20_000
_numbers = count()


@dataclass
class Route:
    """One way to the provider, and what has been measured of it."""

    url: str
    pid: int | None = None
    headers: dict = field(default_factory=dict)
    times: list = field(default_factory=list)
    rates: list = field(default_factory=list)
    processor: list = field(default_factory=list)  # Seconds for a call in a flood.

    def client(self):
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json", **self.headers}
        return aiohttp.ClientSession(f"{self.url}/", headers=headers, connector=aiohttp.TCPConnector(limit=0))

    def processes(self):
        return [process := psutil.Process(self.pid), *process.children(recursive=True)] if self.pid else []

    def processor_time(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes())


@contextmanager
def served(module, *arguments):
    """Runs a server that prints its URL, and ends with its standard input."""
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip(), process.pid


@contextmanager
def daemon(upstream, each=""):
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, closing(Host(Path(folder))) as host:
        host.configure(f"""
            sources:
              gw: {{type: gateway, listen: {port}, upstream: "{upstream}/v1"}}
              log: {{type: usage-log, path: usage.jsonl}}
            targets:
              agent: {{type: process, name: {host.agent}}}
            rules:
              burst: {{sources: gw, spend: 100m, within: 10m, stop: agent, {each}}}
              daily: {{sources: gw, spend: 100m, per: day, stop: agent, {each}}}
              loop: {{sources: gw, repeats: 5, within: 10m, stop: agent}}
              other: {{sources: log, spend: 1, within: 10m, stop: agent}}
        """)
        host.start()
        yield Route(f"http://127.0.0.1:{port}/v1", host.daemon.pid), host


def body(size=10_000, **fields):
    text = f"{next(_numbers)} " + "The quick brown fox. " * (size // 21)
    return json.dumps({"model": "gpt-4-turbo", "messages": [{"role": "user", "content": text}], **fields}).encode()


async def call(session, size=10_000, **options):
    """Its time, and the reply's headers."""
    data, began = body(size), time.perf_counter()
    async with session.post("chat/completions", data=data, **options) as reply:
        content = await reply.read()
    assert reply.status == 200, content
    return time.perf_counter() - began, reply.headers


async def in_turn(route, calls):
    async with route.client() as session:
        return [await call(session) for _ in range(calls)]


async def flood(route, over, size=10_000):
    """How many calls many clients make at once, until `over()`."""

    async def work(session):
        done = 0
        while not over():
            await call(session, size)
            done += 1
        return done

    async with route.client() as session:
        return sum(await asyncio.gather(*(work(session) for _ in range(CLIENTS))))


def measure_flood(route):
    began, used = time.monotonic(), route.processor_time()
    calls = asyncio.run(flood(route, lambda: time.monotonic() > began + FLOOD_SECONDS))
    route.rates.append(calls / (time.monotonic() - began))
    route.processor.append((route.processor_time() - used) / calls)


def compare(title, routes):
    for _ in range(ROUNDS):
        for route in [*routes.values()] * TURNS:
            route.times += [seconds for seconds, _ in asyncio.run(in_turn(route, CALLS + 5))[5:]]
        for route in routes.values():
            measure_flood(route)
    print(f"\n{title:22} median ms  added ms  p99 ms  calls/s ({CLIENTS} clients)  processor ms a call")
    for name, route in routes.items():
        middle, p99 = median(route.times) * 1000, quantiles(route.times, n=100)[-1] * 1000
        figures = f"{middle:9.2f} {added(routes, name) * 1000:9.2f} {p99:7.2f} {median(route.rates):21.0f}"
        print(f"{name:22} {figures} {median(route.processor) * 1000:20.2f}")


def added(routes, name):
    return median(routes[name].times) - median(routes["direct"].times)


def beside(routes, name, other):
    time_added = added(routes, name) / added(routes, other)
    rate = median(routes[name].rates) / median(routes[other].rates)
    print(f"Beside {other}: {time_added:.2f} times the added time, {rate:.0%} of the calls a second.")


async def call_once_with_each_key(route):
    async def work(session):
        for key in keys:
            await call(session, 100, headers={"Authorization": f"Bearer quiet-{key}"})

    keys = iter(range(QUIET_KEYS))
    async with route.client() as session:
        await asyncio.gather(*(work(session) for _ in range(CLIENTS)))


def memory(route, kind="VmRSS"):
    """In MiB. `VmHWM` is the peak."""
    texts = (Path(f"/proc/{process.pid}/status").read_text() for process in route.processes())
    return sum(int(re.search(rf"{kind}:\s*(\d+)", text)[1]) for text in texts) / 1024


async def memory_with_open_streams(route):
    async with route.client() as session:
        opening = (session.post("chat/completions", data=body(stream=True)) for _ in range(STREAMS))
        streams = await asyncio.gather(*opening)
        assert all([(await stream.content.readline()).startswith(b"data:") for stream in streams])
        return memory(route)


async def send_large_requests(route, **fields):
    async def send(session):
        data = io.BytesIO(body(30_000_000, **fields))
        async with session.post("chat/completions", data=data) as reply:
            content = await reply.read()
        assert reply.status == 200, content

    async with route.client() as session:
        await asyncio.gather(*(send(session) for _ in range(10)))


async def time_to_refuse_a_large_body(route):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(route.url.rpartition(":")[2].removesuffix("/v1")))
    began = time.perf_counter()
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 65000000\r\n\r\n" + b" " * 10**6)
    assert b" 413 " in await reader.readline()
    writer.close()
    return time.perf_counter() - began


async def time_to_stop(route, host, size):
    """From the poll that reads a breach in a log to the agent's death, with calls of `size` flooding the gateway."""
    agent, died = host.launch(), None
    flooding = asyncio.create_task(flood(route, lambda: died, size) if size else asyncio.sleep(0))
    await asyncio.sleep(0.5)
    host.spend(2)
    written = time.time()
    await asyncio.to_thread(os.waitid, os.P_PID, agent.pid, os.WEXITED | os.WNOWAIT)
    died = time.time()
    await flooding
    opened = host.until(lambda seen: seen["incidents"])["incidents"][0]["opened"]
    assert host.cli("resume", "other").returncode == 0
    return died - opened, died - written


def speed(upstream, options):
    with ExitStack() as stack:
        relay, pid = stack.enter_context(served("benchmarks.bare_relay", upstream))
        routes = {"direct": Route(f"{upstream}/v1"), "the bare relay": Route(f"{relay}/v1", pid)}
        routes["the gateway"] = stack.enter_context(daemon(upstream))[0]
        if options.portkey:
            url, process, headers = stack.enter_context(portkey(options.portkey, upstream))
            routes["Portkey"] = Route(url, process.pid, headers)
            asyncio.run(in_turn(routes["Portkey"], 1000))  # Node compiles what it has run often.
        if options.litellm:
            url, process = stack.enter_context(litellm_proxy(options.litellm, upstream))
            ((_, headers),) = asyncio.run(in_turn(route := Route(url, process.pid), 1))
            in_rust = "rust" in headers.get("x-litellm-gateway", "").lower() or "x-litellm-rust" in headers
            routes["LiteLLM in Rust" if in_rust else "LiteLLM in Python"] = route
        compare("10 kB requests", routes)
    for other in routes:
        if other not in ("direct", "the gateway"):
            beside(routes, "the gateway", other)


def keys(upstream, options):
    many = f"{QUIET_KEYS:,} quiet keys"
    with daemon(upstream, "each: key") as (one, _), daemon(upstream, "each: key") as (crowded, _):
        asyncio.run(call_once_with_each_key(crowded))
        compare("Two each: key rules", routes := {"direct": Route(f"{upstream}/v1"), "one key": one, many: crowded})
    beside(routes, many, "one key")


def sizes(upstream, options):
    print("\nThe daemon's memory")
    for name, fields in (("requests", {}), ("streamed requests", {"stream": True})):
        with daemon(upstream) as (route, _):
            before = memory(route)
            asyncio.run(send_large_requests(route, **fields))
            print(f"Ten {name} of 30 MB at once: {memory(route, 'VmHWM'):.0f} MiB at the peak, from {before:.0f}.")
    with served("tests.support.model_provider", "0", "600") as (slow, _), daemon(slow) as (route, _):
        print(f"{STREAMS} open streams: {asyncio.run(memory_with_open_streams(route)):.0f} MiB.")
        print(f"A 65 MB body is refused in {asyncio.run(time_to_refuse_a_large_body(route)) * 1000:.1f} ms.")


def stops(upstream, options):
    print("\nStopping an agent, worst of 5  ms from the trip  ms from the log line (polled each second)")
    with daemon(upstream) as (route, host):
        for name, size in (("idle", 0), ("flood of 10 kB calls", 10_000), ("flood of 1 MB calls", 10**6)):
            from_trip, from_line = zip(*(asyncio.run(time_to_stop(route, host, size)) for _ in range(5)), strict=True)
            print(f"{name:30} {max(from_trip) * 1000:16.0f} {max(from_line) * 1000:21.0f}")


def main():
    parts = {part.__name__: part for part in (speed, keys, sizes, stops)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--portkey", metavar="FOLDER", help="where npm has installed @portkey-ai/gateway")
    parser.add_argument("--litellm", metavar="VENV", help="a virtual environment that has litellm[proxy]")
    parser.add_argument("--only", choices=parts, action="append", help="run this part, and not all")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start")
    with served("tests.support.model_provider") as (upstream, _):
        for name in options.only or parts:
            parts[name](upstream, options)


if __name__ == "__main__":
    main()
