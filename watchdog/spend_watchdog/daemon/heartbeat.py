"""Who watches the watchdog: a heartbeat while it sees, and a word when it has been away."""

import logging
from functools import partial

from spend_watchdog.config.values import Secret
from spend_watchdog.core.alerts import Level
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.units import HOUR, MINUTE, duration, iso
from spend_watchdog.engine.context import Context
from spend_watchdog.store.folder import Absence

log = logging.getLogger(__name__)

_PING_EVERY = 20  # Healthchecks.io drops more than five a minute.
_DEADLINE = 10
_REPORT_AFTER = 3
_GAP = 5 * MINUTE
_CRASH_LOOP = 3  # Crashes in an hour.


class Heartbeat:
    """The loop itself pings. A timer of its own would go on beating over a hung loop."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._due = 0.0
        self._failures = 0
        self.error: str | None = None

    def step(self) -> None:
        url, runtime = self._context.config.heartbeat, self._context.runtime
        if url and runtime.monotonic() >= self._due and self._sees():
            self._due = runtime.monotonic() + _PING_EVERY
            runtime.start("heartbeat", partial(_ping, url), self._pinged, _DEADLINE + 5)

    def _sees(self) -> bool:
        """Every source's latest poll gave a reading. One with a gap in it, which has its own alert, will do."""
        return all(
            (health := self._context.store.health.get(name))
            and health.state == "ok"
            and not (health.error and health.unseen > 2 * source.every)
            for name, source in self._context.config.sources.items()
        )

    def _pinged(self, failure: Failure | None) -> None:
        self._failures = self._failures + 1 if failure else 0
        self.error = f"the heartbeat is failing: {failure}" if failure else None
        if self.error and self._failures == _REPORT_AFTER:
            outbox = self._context.outbox
            outbox.post(outbox.alert("warning", self.error, "The watch goes on."))


def _ping(url: Secret) -> None:
    from spend_watchdog.clients import http

    answer = http.request("its service", "GET", url.reveal(), deadline=_DEADLINE)
    if answer.body.startswith(b"OK (not found)"):  # With a 200, and a check that is never pinged never alerts.
        raise Failure("its service does not know this URL")


def announce_return(context: Context, absence: Absence) -> None:
    """A moment's absence is no reason to text anyone, and a crash loop is reported once."""
    state, now = context.state, context.runtime.now()
    away = max(0, now - absence.since)
    state.crashes = [at for at in state.crashes[-_CRASH_LOOP:] if abs(now - at) < HOUR]
    if absence.crashed:
        state.crashes.append(now)
    context.store.touch()
    crashes = len(state.crashes) if absence.crashed else 0
    level: Level = "warning" if away >= _GAP or crashes == _CRASH_LOOP else "info"
    if level == "info" and crashes != 1:
        log.log(
            logging.WARNING if crashes else logging.DEBUG, "back after %s", "another crash" if crashes else "a stop"
        )
        return
    headline = f"back after {'a crash' if crashes else 'a gap'}: nothing was watched for {duration(round(away))}"
    details = [f"It was last alive at {iso(absence.since)}, and is now reading what was spent since."]
    if crashes >= _CRASH_LOOP:
        details.append("It keeps crashing: see its log.")
    context.outbox.post(context.outbox.alert(level, headline, *details))
