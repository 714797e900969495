import socket
import time
from contextlib import closing

import httpx2

from tests.support import otlp
from tests.support.entries import SECRET, Entry
from tests.support.host import free_port
from tests.test_contract import Daemon


def entry(bench):
    port, daemon = free_port(), Daemon(bench.host)

    def spend():
        for ago in range(3):
            path, body = otlp.logs(otlp.claude(time.time() - ago, 2, prompt=SECRET))
            headers = {"Authorization": f"Bearer {SECRET}"}
            httpx2.post(f"http://127.0.0.1:{port}{path}", json=body, headers=headers, timeout=60).raise_for_status()

    def fail():
        bench.host.crash()
        taken = bench.enter(closing(socket.create_server(("127.0.0.1", port))))
        daemon.restart()
        return taken.close

    return Entry(f"listen: {port}, token: {SECRET}, every: 1s", fail, spend, driver=daemon)
