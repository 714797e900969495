"""The fast loop for real, 30 times as fast: the daemon, an agent, and a provider that reports late."""

import subprocess
import time
from contextlib import closing
from threading import Event

from spend_watchdog.demo.loopback import Loopback
from spend_watchdog.demo.standins import OpenAIStandIn

SPEED = 30
CALL = 0.845

CONFIG = """
    sources: {{openai: {{type: openai, admin_key: dummy, base_url: "{url}/v1", every: {every}s}}}}
    targets: {{workers: {{type: process, name: {agent}}}}}
    rules: {{burst: {{sources: openai, spend: $50, within: 10m, stop: workers}}}}
"""

# Each worker keeps to the clock, so that a busy machine does not make the loop any cheaper.
_AGENT = f"""
    import itertools, os, sys, time
    from urllib.request import ProxyHandler, build_opener

    opener, began = build_opener(ProxyHandler({{}})), float(input())
    worker = 2 * bool(os.fork()) + bool(os.fork())
    for turn in itertools.count():
        time.sleep(max(0, began + (2 * turn + worker / 2) / {SPEED} - time.time()))
        opener.open(sys.argv[1], b"{{}}").close()
"""


def fast_loop(host):
    """The times of the calls that were billed. The agent starts at a poll, as it does in `simulate`."""
    openai, polled = OpenAIStandIn(delay=300 / SPEED), Event()

    def answer(request):
        if request.path.endswith("usage/completions"):
            polled.set()
        return openai(request)

    with closing(Loopback(answer)) as api:
        host.configure(CONFIG.format(url=api.url, every=60 / SPEED, agent=host.agent))
        agent = host.launch(_AGENT, f"{api.url}/v1/chat/completions", stdin=subprocess.PIPE, text=True)
        host.start()
        host.until(lambda seen: seen["sources"]["openai"]["state"] == "ok")
        polled.clear()
        assert polled.wait(30)
        agent.communicate(f"{time.time()}\n", timeout=60)
        host.until(lambda seen: seen["incidents"])
        return openai.calls
