"""200 hosts send the real daemon 2,000 calls a second in all, and it is killed half-way."""

import asyncio
import json
import statistics
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import aiohttp
import psutil

from spend_watchdog.otlp.wire import JSON, PROTOBUF
from tests.support import otlp
from tests.support.host import Host, free_port

HOSTS, CALLS_EACH_SECOND, SECONDS = 200, 10, 30
CONFIG = """
sources: {{team: {{type: otlp, listen: {port}}}}}
rules:
  calls: {{sources: team, calls: 1e9, within: 1h}}
  spend: {{sources: team, spend: 1e9, within: 1h}}
  each: {{sources: team, spend: 1e9, within: 10m, each: host}}
"""
# As many attributes as Claude Code's event has.
OTHERS = {f"attribute.{number}": "a value of the usual length" for number in range(20)}


def requests(number, began):
    """Made beforehand, so that the senders leave the processor to the daemon. Every other host sends JSON."""
    for second in range(SECONDS):
        times = (began + second + call / 100 for call in range(CALLS_EACH_SECOND))
        path, body = otlp.logs(*(otlp.claude(at, 0.01, **OTHERS) for at in times), **{"host.name": f"host-{number}"})
        yield (json.dumps(body), JSON) if number % 2 else (otlp.protobuf(path, body), PROTOBUF)


async def send(session, url, bodies, first, waits):
    """Each request is sent again until it is answered with 200, as an exporter does."""
    for second, (body, kind) in enumerate(bodies):
        await asyncio.sleep(first + second - time.monotonic())
        while True:
            with suppress(aiohttp.ClientError):
                sent = time.monotonic()
                async with session.post(url, data=body, headers={"Content-Type": kind}) as answer:
                    if answer.status == 200:
                        waits.append(time.monotonic() - sent)
                        break
            await asyncio.sleep(0.5)


def peak_mib(host):
    return int(Path(f"/proc/{host.daemon.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def processor_time(host):
    return sum(psutil.Process(host.daemon.pid).cpu_times()[:2])


async def load(host, url):
    bodies = [list(requests(number, time.time() - SECONDS)) for number in range(HOSTS)]
    waits, began, before = [], time.monotonic(), processor_time(host)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        sending = asyncio.gather(*(send(session, url, own, began + n / HOSTS, waits) for n, own in enumerate(bodies)))
        await asyncio.sleep(SECONDS / 2)
        peak, each = peak_mib(host), (processor_time(host) - before) / (len(waits) * CALLS_EACH_SECOND)
        host.crash()
        await asyncio.to_thread(host.start)
        await sending
    print(f"sent in {time.monotonic() - began:.1f} s; median answer {statistics.median(waits) * 1000:.0f} ms")
    print(f"{each * 10**6:.0f} µs of processor time a call, and at most {max(peak, peak_mib(host)):.0f} MiB")


def main():
    with tempfile.TemporaryDirectory() as folder, closing(Host(Path(folder))) as host:
        port = free_port()
        host.configure(CONFIG.format(port=port))
        host.start()
        asyncio.run(load(host, f"http://127.0.0.1:{port}/v1/logs"))
        host.crash()
        rules, sent = host.json()["rules"], HOSTS * CALLS_EACH_SECOND * SECONDS
        print(f"{sent:,} calls of $0.01 sent; {rules['calls']['value']:,} counted, for ${rules['spend']['value']:,.2f}")


if __name__ == "__main__":
    main()
