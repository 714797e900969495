"""The latest snapshot, for Prometheus, and `/healthz`. A scrape never touches the loop or the database."""

import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from threading import Event, Thread
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from spend_watchdog.core.units import as_number
from spend_watchdog.daemon.snapshot import Snapshot

_MOST_CONNECTIONS = 16
_RETRY_AFTER = 1
_HUNG_AFTER = 30  # Seconds without a finished pass.


class _Handler(MetricsHandler):
    server: "_Server"

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/healthz":
            super().do_GET()
            return
        alive = self.server.pass_age() <= _HUNG_AFTER
        self.send_response(HTTPStatus.OK if alive else HTTPStatus.SERVICE_UNAVAILABLE)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(b"ok\n" if alive else b"the loop has stalled\n")


class _Server(ThreadingTCPServer):
    """The library's own keeps every idle connection, and so lets any client take the descriptors that a stop needs."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    timeout = 0.5

    def __init__(self, host: str, port: int, registry: CollectorRegistry, pass_age: Callable[[], float]) -> None:
        self.pass_age = pass_age
        self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self._connections: list[socket.socket] = []
        super().__init__((str(address[0]), port), _Handler.factory(registry))

    def process_request(self, request: Any, client_address: Any) -> None:
        """The oldest makes room, so that idle clients cannot keep Prometheus out either."""
        self._connections = [*(each for each in self._connections if each.fileno() >= 0), request]
        if len(self._connections) > _MOST_CONNECTIONS:
            with suppress(OSError):
                self._connections.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is no news."""


class Metrics(Collector):
    def __init__(self, address: tuple[str, int]) -> None:
        self.address = address
        self.error: str | None = None
        self._closed = Event()
        self._latest: tuple[Snapshot, float] | None = None

    def show(self, snapshot: Snapshot) -> None:
        first, self._latest = self._latest is None, (snapshot, time.monotonic())
        if first:
            Thread(target=self._serve, name="metrics", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _pass_age(self) -> float:
        assert self._latest
        return time.monotonic() - self._latest[1]

    def _serve(self) -> None:
        """Off the loop, as a name may be slow to resolve. A port that is taken is no reason to stop watching."""
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        host, port = self.address
        while not self._closed.is_set():
            try:
                with _Server(host, port, registry, self._pass_age) as server:
                    self.error = None
                    while not self._closed.is_set():
                        server.handle_request()
            except OSError as error:
                self.error = f"cannot serve metrics on {host}:{port}: {error.strerror}"
                self._closed.wait(_RETRY_AFTER)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        assert self._latest
        seen = self._latest[0]
        sources, rules, alerts = seen.sources.items(), seen.rules.items(), seen.alerts.items()
        # Label values are names from the config. Keys and models are the agent's to choose, without bound.
        failed = Counter(name for i in seen.incidents for name, state in i.targets.items() if state == "failed")
        values = {(name, r.measure): as_number(r.measure, r.value) for name, r in rules}
        limits = {(name, r.measure): as_number(r.measure, r.limit) for name, r in rules}
        reads = {(name,): s.last_read for name, s in sources if s.last_read}
        yield _gauge("last_pass_age_seconds", "Time since the loop finished a pass", {(): self._pass_age()})
        yield _gauge("dry_run", "1 if nothing will be stopped", {(): seen.dry_run})
        yield _gauge("faults", "Other things that status shows as failing", {(): len(seen.faults)})
        yield _gauge("incidents", "Open incidents", {(): len(seen.incidents)})
        yield _gauge("source_blind", "1 if blind", {(n,): s.state == "blind" for n, s in sources}, "source")
        yield _gauge("source_last_read_timestamp_seconds", "Time of the last good reading", reads, "source")
        yield _gauge("rule_value", "Dollars, dollars an hour or a count", values, "rule", "measure")
        yield _gauge("rule_limit", "In the unit of the value", limits, "rule", "measure")
        yield _gauge("rule_tripped", "1 if tripped", {(n,): r.state == "tripped" for n, r in rules}, "rule")
        yield _gauge("target_failed", "Incidents whose stop fails", {(n,): c for n, c in failed.items()}, "target")
        yield _gauge("alert_failing", "1 if the last alert failed", {(n,): bool(a.error) for n, a in alerts}, "alert")
        yield _gauge("alert_waiting", "Alerts not yet handed over", {(n,): a.waiting for n, a in alerts}, "alert")


def _gauge(name: str, meaning: str, values: Mapping[Any, float], *labels: str) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"spend_watchdog_{name}", meaning, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, float(value))
    return gauge
