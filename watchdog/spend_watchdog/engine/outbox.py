"""Alerts arrive at least once: a delivery is stored first, and leaves the outbox only after it was accepted."""

import logging
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import partial

from spend_watchdog.config.settings import Config
from spend_watchdog.core.alerts import LEVELS, Alert, Level, Subject
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.inbox import Listener
from spend_watchdog.core.ports import Finding, Undelivered
from spend_watchdog.core.runtime import Runtime
from spend_watchdog.core.state import Delivery
from spend_watchdog.core.units import DAY, HOUR, MINUTE, duration, iso
from spend_watchdog.engine.listeners import Listeners
from spend_watchdog.engine.offers import Offers
from spend_watchdog.store.store import Store

log = logging.getLogger(__name__)

_LONGEST_PAUSE = MINUTE
_GIVE_UP_AFTER = 3 * DAY
_REPORT_AFTER = 3  # Failed attempts in a row.
_RINGS = 6
_CHECK_FOR = 15 * MINUTE  # Some carriers never confirm a delivery.
_MOST_WAITING = 100  # For each channel.
_LATE = 5 * MINUTE
# Texts or calls to one phone: a watchdog must not run up a bill of its own. There are two caps, so that a flood of
# warnings cannot use up the critical alerts.
_DAILY_CAPS = {"critical": 30, "lesser": 10}

Route = tuple[str, str]  # A channel and one of its recipients.


class Outbox:
    def __init__(self, config: Config, store: Store, runtime: Runtime, listeners: Listeners, offers: Offers) -> None:
        self._config = config
        self._state = store.state
        self._touch = store.touch
        self._runtime = runtime
        self._offers = offers
        self.host = config.host
        self.channels = {name: listeners.build(name, settings, config) for name, settings in config.alerts.items()}
        self._busy: set[Route] = set()
        self._checking: set[int] = set()
        self._failures: Counter[Route] = Counter()
        self._not_before: dict[Route, float] = {}
        self._told: dict[Route, set[str]] = {}  # The channels that have been told that a route is failing.

    def alert(self, level: Level, headline: str, *details: str) -> Alert:
        return Alert(level, self.host, (headline,), details, details, dry_run=self._config.dry_run)

    def post(self, alert: Alert, channels: Iterable[str] | None = None, *, about_channel: bool = False) -> None:
        """Log an alert, and queue it for `channels` (default: all) that want its level."""
        level = (logging.INFO, logging.WARNING, logging.CRITICAL)[LEVELS.index(alert.level)]
        log.log(level, "%s", " | ".join((*alert.headlines, *alert.details, *alert.commands)))
        for name in self._config.alerts if channels is None else channels:
            self.queue(alert, name, about_channel=about_channel)

    def queue(self, alert: Alert, channel: str, *, about_channel: bool = False) -> None:
        settings, state = self._config.alerts[channel], self._state
        if not alert.reaches(settings.min_level):
            return
        if settings.has_buttons():
            alert = self._offers.with_buttons(alert)
        for recipient in settings.recipients():
            state.last_letter += 1
            delivery = Delivery(state.last_letter, channel, recipient, alert, self._runtime.now())
            delivery.about_channel = about_channel
            state.outbox.append(delivery)
        waiting = [delivery for delivery in state.outbox if delivery.channel == channel]
        for delivery in sorted(waiting, key=lambda delivery: LEVELS.index(delivery.alert.reach))[:-_MOST_WAITING]:
            state.outbox.remove(delivery)
        self._touch()

    def listening(self) -> dict[str, Finding]:
        """By channel, for those that take commands: whether any could arrive now."""
        found = {name: channel.health() for name, channel in self.channels.items() if isinstance(channel, Listener)}
        return {name: finding for name, finding in found.items() if finding}

    def withdraw_warnings(self, tripped: Container[Subject]) -> None:
        """A trip overtakes the warnings that wait, and one that came after it would read as good news."""
        for delivery in [delivery for delivery in self._state.outbox if delivery.alert.warns_of]:
            if rest := delivery.alert.without(tripped):
                delivery.alert = rest
            elif not delivery.receipt:
                self._remove(delivery)
        self._touch()

    def silence(self, is_heard: Callable[[Alert], bool]) -> int:
        """Drop those calls that are yet to be made, and forget failures that are over. Counts the phones."""
        state = self._state
        calls = (delivery for delivery in state.outbox if self._repeat_after(delivery) and not delivery.receipt)
        waiting = [delivery for delivery in calls if is_heard(delivery.alert)]
        for delivery in waiting:
            self._remove(delivery)
        for channel in state.channel_errors.keys() - {
            delivery.channel for delivery in state.outbox if not delivery.receipt
        }:
            del state.channel_errors[channel]
            self._touch()
        return len({delivery.recipient for delivery in waiting})

    def step(self) -> None:
        """Start the most urgent delivery of each route that is free. Call it after the state is saved."""
        if not self._state.outbox:
            return
        now, open_ids = self._runtime.monotonic(), {incident.id for incident in self._state.incidents}
        for delivery in sorted(
            self._state.outbox, key=lambda delivery: (delivery.alert.level != "critical", delivery.ring)
        ):
            route, settings = (delivery.channel, delivery.recipient), self._config.alerts.get(delivery.channel)
            if settings is None or delivery.recipient not in settings.recipients():
                self._readdress(delivery)
            elif delivery.receipt:
                self._check(delivery, delivery.receipt)
            elif delivery.ring > 1 and open_ids.isdisjoint(delivery.alert.incidents):
                self._remove(delivery)
            elif route not in self._busy and now >= self._not_before.get(route, now) and self._is_due(delivery):
                self._send(delivery)

    def _repeat_after(self, delivery: Delivery) -> float | None:
        settings = self._config.alerts.get(delivery.channel)
        return settings.repeat_after() if settings else None

    def _is_due(self, delivery: Delivery) -> bool:
        return delivery.ring == 1 or self._waited(delivery) >= (self._repeat_after(delivery) or 0)

    def _send(self, delivery: Delivery) -> None:
        settings, channel = self._config.alerts[delivery.channel], self.channels[delivery.channel]
        if settings.paid and (why := self._over_cap(settings.type, delivery)):
            self._remove(delivery)
            self._lost(delivery, why, tell=why not in self._state.channel_errors.get(delivery.channel, ""))
            return
        self._busy.add((delivery.channel, delivery.recipient))
        work = partial(channel.send, self._dated(delivery), delivery.recipient)
        self._runtime.start(f"alert {delivery.channel}", work, partial(self._sent, delivery), channel.deadline)

    def _over_cap(self, kind: str, delivery: Delivery) -> str | None:
        """Why this paid alert would pass the daily cap, or None."""
        state, now, rank = self._state, self._runtime.now(), _rank(delivery)
        recent = {key: [at for at in times if abs(now - at) < DAY] for key, times in state.bought.items()}
        state.bought = {key: times for key, times in recent.items() if times}
        self._touch()
        if len(state.bought.get(_cap_key(kind, delivery), ())) < _DAILY_CAPS[rank]:
            return None
        still = "; critical ones still go out" if rank == "lesser" else ""
        return f"the cap of {_DAILY_CAPS[rank]} {rank} alerts in 24 hours is reached{still}"

    def _dated(self, delivery: Delivery) -> Alert:
        if delivery.ring > 1 or self._runtime.now() - delivery.posted < _LATE:
            return delivery.alert
        late, alert = f"Delayed: this is from {iso(delivery.posted)}.", delivery.alert
        return replace(alert, details=(*alert.details, late), brief=(*alert.brief, late))

    def _readdress(self, delivery: Delivery) -> None:
        """Its channel or its recipient has left the config. A repeat beats a miss."""
        self._remove(delivery)
        if delivery.receipt is None and delivery.ring == 1 and delivery.alert.level == "critical":
            for name in [delivery.channel] if delivery.channel in self.channels else self.channels:
                others = (other for other in self._state.outbox if other.channel == name)
                wanted = self._config.alerts[name].recipients()
                if not any(
                    replace(other.alert, buttons=delivery.alert.buttons) == delivery.alert and other.recipient in wanted
                    for other in others
                ):
                    self.queue(delivery.alert, name)

    def _sent(self, delivery: Delivery, result: str | Failure | None) -> None:
        route, now = (delivery.channel, delivery.recipient), self._runtime.now()
        self._busy.discard(route)
        self._touch()
        if isinstance(result, Failure) and not result.permanent and now - delivery.posted < _GIVE_UP_AFTER:
            self._retry(delivery, result)
            return
        del self._failures[route]
        self._told.pop(route, None)
        if isinstance(result, Failure):
            self._remove(delivery)
            self._lost(delivery, str(result))
            return
        if (settings := self._config.alerts[delivery.channel]).paid:
            self._state.bought.setdefault(_cap_key(settings.type, delivery), []).append(now)
        self._ring_again(delivery)
        if result:
            delivery.receipt, delivery.accepted = result, now
        else:
            self._delivered(delivery)

    def _retry(self, delivery: Delivery, failure: Failure) -> None:
        route = delivery.channel, delivery.recipient
        self._failures[route] += 1
        pause = min(2 ** min(self._failures[route] - 1, 10), _LONGEST_PAUSE)
        self._not_before[route] = self._runtime.monotonic() + max(pause, min(failure.retry_after, HOUR))
        headline = (
            f"alert {delivery.channel} is failing and will be retried: {self._note_error(delivery, str(failure))}"
        )
        log.error("%s", headline)
        if self._failures[route] >= _REPORT_AFTER:
            # Not those that are down too: by the time that they are back, this may be stale.
            told = self._told.setdefault(route, set())
            working = self.channels.keys() - {channel for channel, _ in self._failures} - told
            self._tell_others(delivery, "warning", headline, working)
            told |= working

    def _ring_again(self, delivery: Delivery) -> None:
        """One series for each phone: news takes over from the repeats of what came before it."""
        state, alert = self._state, delivery.alert
        phone = delivery.channel, delivery.recipient
        repeats = [
            other
            for other in state.outbox
            if (other.channel, other.recipient) == phone and other.id != delivery.id and other.ring > 1
            if not other.receipt
        ]
        for other in repeats if alert.is_outcome else ():
            if set(alert.incidents) >= set(other.alert.incidents):
                other.alert = replace(other.alert, brief=alert.brief)
        silenced = delivery not in state.outbox
        if silenced or not (self._repeat_after(delivery) and alert.level == "critical" and alert.incidents):
            return
        for other in repeats:
            alert = replace(alert, incidents=tuple({*alert.incidents, *other.alert.incidents}))
            self._remove(other)
        if delivery.ring < _RINGS:
            state.last_letter += 1
            again = Delivery(state.last_letter, delivery.channel, delivery.recipient, alert, self._runtime.now())
            again.ring, again.about_channel = delivery.ring + 1, True
            state.outbox.append(again)

    def _check(self, delivery: Delivery, receipt: str) -> None:
        if delivery.id not in self._checking:
            self._checking.add(delivery.id)
            channel = self.channels[delivery.channel]
            delay = min(max(1, self._waited(delivery) / 2), MINUTE)
            work, done = partial(channel.arrived, receipt), partial(self._checked, delivery)
            self._runtime.start(f"receipt {delivery.channel}", work, done, channel.deadline, delay)

    def _checked(self, delivery: Delivery, result: bool | Failure) -> None:
        self._checking.discard(delivery.id)
        if result is True:
            self._delivered(delivery)
        elif isinstance(result, Undelivered):
            self._remove(delivery)
            if result.permanent:
                self._lost(delivery, str(result))
            else:  # The channel works, and nobody picked up.
                headline = f"alert {delivery.channel} to {delivery.recipient}: {result}"
                log.warning("%s", headline)
                self._tell_others(delivery, "warning", headline, self.channels)
        elif self._waited(delivery) > _CHECK_FOR:
            self._remove(delivery)
            why = f"sent, but not confirmed within {duration(_CHECK_FOR)}" + (f" ({result})" if result else "")
            log.warning("alert %s: %s", delivery.channel, why)
            if delivery.alert.level == "critical":
                self._tell_others(
                    delivery, "warning", f"alert {delivery.channel} may not have arrived: {why}", self.channels
                )

    def _waited(self, delivery: Delivery) -> float:
        return abs(self._runtime.now() - (delivery.accepted or delivery.posted))

    def _delivered(self, delivery: Delivery) -> None:
        self._remove(delivery)
        errors = self._state.channel_errors
        if errors.get(delivery.channel, "").startswith(
            _addressed(delivery, "")
        ):  # Another number may still be failing.
            errors.pop(delivery.channel, None)

    def _note_error(self, delivery: Delivery, why: str) -> str:
        why = self._state.channel_errors[delivery.channel] = _addressed(delivery, why)
        return why

    def _lost(self, delivery: Delivery, why: str, *, tell: bool = True) -> None:
        headline = f"alert {delivery.channel} did not arrive: {self._note_error(delivery, why)}"
        log.error("%s", headline)
        if tell:
            level: Level = "critical" if delivery.alert.level == "critical" else "warning"
            self._tell_others(delivery, level, headline, self.channels)

    def _tell_others(self, delivery: Delivery, level: Level, headline: str, channels: Iterable[str]) -> None:
        if not delivery.about_channel:
            alert = self.alert(level, headline, f"It said: {delivery.alert.headlines[0]}")
            for name in sorted({*channels} - {delivery.channel}):
                self.queue(alert, name, about_channel=True)

    def _remove(self, delivery: Delivery) -> None:
        self._state.outbox[:] = [other for other in self._state.outbox if other.id != delivery.id]
        self._touch()


def _addressed(delivery: Delivery, why: str) -> str:
    return f"to {delivery.recipient}: {why}" if delivery.recipient else why


def _rank(delivery: Delivery) -> str:
    return "critical" if delivery.alert.reach == "critical" else "lesser"


def _cap_key(kind: str, delivery: Delivery) -> str:
    return f"{kind} {delivery.recipient} {_rank(delivery)}"
