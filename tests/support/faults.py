"""The ways in which a peer misbehaves."""

import time

from spend_watchdog.demo.loopback import Response

HTML = Response(b"<html><body>Sign in to this network</body></html>", headers={"Content-Type": "text/html"})


def error(status, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Response({"error": {"message": f"scripted {status}"}}, status, headers)


def drip():
    """A body that never ends, a byte at a time."""

    def bytes_():
        for _ in range(600):
            yield b" "
            time.sleep(0.2)

    return Response(bytes_(), headers={"Content-Length": "100000"})


class Flaky:
    """Wraps a stand-in. `fault` takes the request, and gives a response or None to let it through."""

    def __init__(self, stand_in):
        self.stand_in = stand_in
        self.fault = lambda request: None
        self.requests = []
        self.times = []

    def __call__(self, request):
        self.requests.append(request)
        self.times.append(time.monotonic())
        return self.fault(request) or self.stand_in(request)

    def fail_first(self, *responses):
        queue = list(responses)
        self.fault = lambda request: queue.pop(0) if queue else None
