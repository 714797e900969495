"""The demo's agent, run as a script: workers that call a model in a loop, under a parent that replaces them."""

import json
import os
import sys
import time
from urllib.request import ProxyHandler, build_opener

_LIFETIME = 30  # Whatever becomes of the demo.


def _work(url: str, pause: float, until: float) -> None:
    body = json.dumps({"model": "gpt-4-turbo", "messages": [{"role": "user", "content": "Verify it again."}]})
    while time.monotonic() < until:
        time.sleep(pause)
        build_opener(ProxyHandler({})).open(url, body.encode(), timeout=5).close()


def _supervise(url: str, workers: int, pause: float) -> None:
    until, running = time.monotonic() + _LIFETIME, 0
    while time.monotonic() < until:
        if running == workers:
            os.wait()
            running -= 1
        if os.fork() == 0:
            try:
                _work(url, pause, until)
            finally:
                os._exit(0)
        running += 1
        time.sleep(pause / workers)


if __name__ == "__main__":
    _supervise(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
