"""What the gateway adds to a call, beside a direct connection and the LiteLLM proxy.

    python -m benchmarks.gateway [--litellm VENV]

The gateway is the real daemon, with its state on disk and three rules. The client, the stand-in provider and the
proxy under test share this machine's cores.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path
from statistics import median, quantiles

import aiohttp
import psutil

from benchmarks.litellm_proxy import KEY, free_port, litellm_proxy
from tests.support.host import Host

ROUNDS = 5  # The contenders take turns, so that a busy moment hits them all.
STREAMS = 200
CLIENTS = 32
_numbers = count()


@contextmanager
def provider(pause=0):
    command = [sys.executable, "-m", "tests.support.model_provider", "0", str(pause)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


@contextmanager
def daemon(upstream):
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, closing(Host(Path(folder))) as host:
        host.configure(f"""
            sources:
              gw: {{type: gateway, listen: {port}, upstream: "{upstream}/v1"}}
              log: {{type: usage-log, path: usage.jsonl}}
            targets:
              agent: {{type: process, name: {host.agent}}}
            rules:
              burst: {{sources: gw, spend: 100m, within: 10m, stop: agent}}
              daily: {{sources: gw, spend: 100m, per: day, stop: agent}}
              loop: {{sources: gw, repeats: 5, within: 10m, stop: agent}}
              other: {{sources: log, spend: 1, within: 10m, stop: agent}}
        """)
        host.start()
        yield f"http://127.0.0.1:{port}/v1", host


def client():
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    return aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0))


def body(size=10_000, **fields):
    text = f"{next(_numbers)} " + "The quick brown fox. " * (size // 21)
    return json.dumps({"model": "gpt-4-turbo", "messages": [{"role": "user", "content": text}], **fields})


async def call(session, url, size=10_000):
    data, began = body(size), time.perf_counter()
    async with session.post(f"{url}/chat/completions", data=data) as reply:
        content = await reply.read()
    assert reply.status == 200, content
    return time.perf_counter() - began


async def latencies(url, calls):
    async with client() as session:
        return [await call(session, url) for _ in range(calls + 10)][10:]


async def flood(url, over, size=10_000):
    """Calls a second, from many clients at once until `over()`."""

    async def work(session):
        done = 0
        while not over():
            await call(session, url, size)
            done += 1
        return done

    async with client() as session:
        began = time.monotonic()
        return sum(await asyncio.gather(*(work(session) for _ in range(CLIENTS)))) / (time.monotonic() - began)


def after(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


async def memory_with_open_streams(url, pid):
    async with client() as session:
        opening = (session.post(f"{url}/chat/completions", data=body(stream=True)) for _ in range(STREAMS))
        streams = await asyncio.gather(*opening)
        assert all([(await stream.content.readline()).startswith(b"data:") for stream in streams])
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True))) / 2**20


async def time_to_refuse_a_large_body(url):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2].removesuffix("/v1")))
    began = time.perf_counter()
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 65000000\r\n\r\n" + b" " * 10**6)
    assert b" 413 " in await reader.readline()
    writer.close()
    return time.perf_counter() - began


async def time_to_stop(url, host, size):
    """From the poll that reads a breach in a log to the agent's death, with calls of `size` flooding the gateway."""
    agent, died = host.launch(), None
    flooding = asyncio.create_task(flood(url, lambda: died, size) if size else asyncio.sleep(0))
    await asyncio.sleep(0.5)
    host.spend(2)
    written = time.time()
    await asyncio.to_thread(os.waitid, os.P_PID, agent.pid, os.WEXITED | os.WNOWAIT)
    died = time.time()
    await flooding
    opened = host.until(lambda seen: seen["incidents"])["incidents"][0]["opened"]
    assert host.cli("resume", "other").returncode == 0
    return died - opened, died - written


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--litellm", metavar="VENV", help="a virtual environment that has litellm[proxy]")
    litellm = parser.parse_args().litellm
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start")

    with ExitStack() as stack:
        upstream = stack.enter_context(provider())
        url, host = stack.enter_context(daemon(upstream))
        urls = {"direct": f"{upstream}/v1", "gateway": url}
        if litellm:
            urls["LiteLLM"] = stack.enter_context(litellm_proxy(litellm, upstream))[0]
        times, rates = {name: [] for name in urls}, {name: [] for name in urls}
        for _ in range(ROUNDS):
            for name, each in urls.items():
                times[name] += asyncio.run(latencies(each, 100))
                rates[name].append(asyncio.run(flood(each, after(1.5))))
        print(f"\n10 kB requests  median ms  added ms  p99 ms  calls/s ({CLIENTS} clients)")
        for name in urls:
            middle, added = median(times[name]) * 1000, (median(times[name]) - median(times["direct"])) * 1000
            p99 = quantiles(times[name], n=100)[-1] * 1000
            print(f"{name:14} {middle:10.2f} {added:9.2f} {p99:7.2f} {median(rates[name]):8.0f}")
        if litellm:
            print(
                f"The gateway passes {median(rates['gateway']) / median(rates['LiteLLM']):.1f} times LiteLLM's calls/s."
            )
        print(f"\nA 65 MB body is refused in {asyncio.run(time_to_refuse_a_large_body(url)) * 1000:.1f} ms.")
        print("\nStopping an agent, worst of 5  ms from the trip  ms from the log line (polled each second)")
        for name, size in (("idle", 0), ("flood of 10 kB calls", 10_000), ("flood of 1 MB calls", 10**6)):
            from_trip, from_line = zip(*(asyncio.run(time_to_stop(url, host, size)) for _ in range(5)), strict=True)
            print(f"{name:30} {max(from_trip) * 1000:16.0f} {max(from_line) * 1000:21.0f}")

    print(f"\nMemory with {STREAMS} open streams")
    with provider(pause=600) as upstream:
        with daemon(upstream) as (url, host):
            print(f"gateway {asyncio.run(memory_with_open_streams(url, host.daemon.pid)):6.0f} MiB")
        if litellm:
            with litellm_proxy(litellm, upstream) as (url, process):
                print(f"LiteLLM {asyncio.run(memory_with_open_streams(url, process.pid)):6.0f} MiB")


if __name__ == "__main__":
    main()
