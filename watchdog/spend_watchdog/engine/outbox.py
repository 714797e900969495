"""Alerts arrive at least once: a letter is stored first, and leaves the outbox only after it was accepted."""

import logging
import socket
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from spend_watchdog.config.settings import Config
from spend_watchdog.core.alerts import LEVELS, Alert, Level
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Channel, Undelivered
from spend_watchdog.core.state import Letter, State
from spend_watchdog.core.text import safe
from spend_watchdog.core.units import DAY, HOUR, MINUTE, duration, iso
from spend_watchdog.engine import caps
from spend_watchdog.engine.runtime import Runtime

log = logging.getLogger(__name__)

_LONGEST_PAUSE = MINUTE
_GIVE_UP_AFTER = 3 * DAY
_REPORT_AFTER = 3  # Failed attempts in a row.
_RINGS = 6
_CHECK_FOR = 15 * MINUTE  # Some carriers never confirm a delivery.
_MOST_WAITING = 100  # For each channel.
_LATE = 5 * MINUTE

Line = tuple[str, str]  # A channel and one of its recipients.


class Outbox:
    def __init__(self, config: Config, state: State, runtime: Runtime) -> None:
        self._config = config
        self._state = state
        self._runtime = runtime
        self.host = safe(socket.gethostname(), 60)
        self.channels: dict[str, Channel] = {name: alert.build(config) for name, alert in config.alerts.items()}
        self._busy: set[Line] = set()
        self._checking: set[int] = set()
        self._failures: Counter[Line] = Counter()
        self._not_before: dict[Line, float] = {}
        self._told: dict[Line, set[str]] = {}  # The channels that have been told that a line is failing.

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
        for recipient in settings.recipients():
            state.last_letter += 1
            letter = Letter(state.last_letter, channel, recipient, alert, self._runtime.now())
            letter.about_channel = about_channel
            state.outbox.append(letter)
        waiting = [letter for letter in state.outbox if letter.channel == channel]
        for letter in sorted(waiting, key=lambda letter: LEVELS.index(letter.alert.level))[:-_MOST_WAITING]:
            state.outbox.remove(letter)

    def silence(self) -> int:
        """Drop the calls that are yet to be made, and forget failures that are over. Counts the phones."""
        state = self._state
        waiting = [letter for letter in state.outbox if self._repeat_after(letter) and not letter.receipt]
        for letter in waiting:
            self._remove(letter)
        for channel in state.channel_errors.keys() - {letter.channel for letter in state.outbox if not letter.receipt}:
            del state.channel_errors[channel]
        return len({letter.recipient for letter in waiting})

    def step(self) -> None:
        """Start the most urgent letter of each line that is free. Call it after the state is saved."""
        now, open_ids = self._runtime.monotonic(), {incident.id for incident in self._state.incidents}
        for letter in sorted(self._state.outbox, key=lambda letter: (letter.alert.level != "critical", letter.ring)):
            line, settings = (letter.channel, letter.recipient), self._config.alerts.get(letter.channel)
            if settings is None or letter.recipient not in settings.recipients():
                self._readdress(letter)
            elif letter.receipt:
                self._check(letter, letter.receipt)
            elif letter.ring > 1 and open_ids.isdisjoint(letter.alert.incidents):
                self._remove(letter)
            elif line not in self._busy and now >= self._not_before.get(line, now) and self._is_due(letter):
                self._send(letter)

    def _repeat_after(self, letter: Letter) -> float | None:
        settings = self._config.alerts.get(letter.channel)
        return settings.repeat_after() if settings else None

    def _is_due(self, letter: Letter) -> bool:
        return letter.ring == 1 or self._waited(letter) >= (self._repeat_after(letter) or 0)

    def _send(self, letter: Letter) -> None:
        settings, channel = self._config.alerts[letter.channel], self.channels[letter.channel]
        if settings.paid and (why := caps.refusal(self._state, settings.type, letter, self._runtime.now())):
            self._remove(letter)
            self._lost(letter, why, tell=why not in self._state.channel_errors.get(letter.channel, ""))
            return
        self._busy.add((letter.channel, letter.recipient))
        work = partial(channel.send, self._dated(letter), letter.recipient)
        self._runtime.start(f"alert {letter.channel}", work, partial(self._sent, letter), channel.deadline)

    def _dated(self, letter: Letter) -> Alert:
        if letter.ring > 1 or self._runtime.now() - letter.posted < _LATE:
            return letter.alert
        late, alert = f"Delayed: this is from {iso(letter.posted)}.", letter.alert
        return replace(alert, details=(*alert.details, late), brief=(*alert.brief, late))

    def _readdress(self, letter: Letter) -> None:
        """Its channel or its recipient has left the config. A repeat beats a miss."""
        self._remove(letter)
        if letter.receipt is None and letter.ring == 1 and letter.alert.level == "critical":
            for name in [letter.channel] if letter.channel in self.channels else self.channels:
                others = (other for other in self._state.outbox if other.channel == name)
                wanted = self._config.alerts[name].recipients()
                if not any(other.alert == letter.alert and other.recipient in wanted for other in others):
                    self.queue(letter.alert, name)

    def _sent(self, letter: Letter, result: str | Failure | None) -> None:
        line, now = (letter.channel, letter.recipient), self._runtime.now()
        self._busy.discard(line)
        if isinstance(result, Failure) and not result.permanent and now - letter.posted < _GIVE_UP_AFTER:
            self._retry(letter, result)
            return
        del self._failures[line]
        self._told.pop(line, None)
        if isinstance(result, Failure):
            self._remove(letter)
            self._lost(letter, str(result))
            return
        if (settings := self._config.alerts[letter.channel]).paid:
            caps.note(self._state, settings.type, letter, now)
        self._ring_again(letter)
        if result:
            letter.receipt, letter.accepted = result, now
        else:
            self._delivered(letter)

    def _retry(self, letter: Letter, failure: Failure) -> None:
        line = letter.channel, letter.recipient
        self._failures[line] += 1
        pause = min(2 ** min(self._failures[line] - 1, 10), _LONGEST_PAUSE)
        self._not_before[line] = self._runtime.monotonic() + max(pause, min(failure.retry_after, HOUR))
        headline = f"alert {letter.channel} is failing and will be retried: {self._note_error(letter, str(failure))}"
        log.error("%s", headline)
        if self._failures[line] >= _REPORT_AFTER:
            # Not those that are down too: by the time that they are back, this may be stale.
            told = self._told.setdefault(line, set())
            working = self.channels.keys() - {channel for channel, _ in self._failures} - told
            self._tell_others(letter, "warning", headline, working)
            told |= working

    def _ring_again(self, letter: Letter) -> None:
        """One series for each phone: news takes over from the repeats of what came before it."""
        state, alert = self._state, letter.alert
        silenced = letter not in state.outbox
        if silenced or not (self._repeat_after(letter) and alert.level == "critical" and alert.incidents):
            return
        for other in list(state.outbox):
            same_phone = (other.channel, other.recipient) == (letter.channel, letter.recipient)
            if same_phone and other.id != letter.id and other.ring > 1 and not other.receipt:
                alert = replace(alert, incidents=tuple({*alert.incidents, *other.alert.incidents}))
                self._remove(other)
        if letter.ring < _RINGS:
            state.last_letter += 1
            again = Letter(state.last_letter, letter.channel, letter.recipient, alert, self._runtime.now())
            again.ring, again.about_channel = letter.ring + 1, True
            state.outbox.append(again)

    def _check(self, letter: Letter, receipt: str) -> None:
        if letter.id not in self._checking:
            self._checking.add(letter.id)
            channel = self.channels[letter.channel]
            delay = min(max(1, self._waited(letter) / 2), MINUTE)
            work, done = partial(channel.arrived, receipt), partial(self._checked, letter)
            self._runtime.start(f"receipt {letter.channel}", work, done, channel.deadline, delay)

    def _checked(self, letter: Letter, result: bool | Failure) -> None:
        self._checking.discard(letter.id)
        if result is True:
            self._delivered(letter)
        elif isinstance(result, Undelivered):
            self._remove(letter)
            if result.permanent:
                self._lost(letter, str(result))
            else:  # The channel works, and nobody picked up.
                headline = f"alert {letter.channel} to {letter.recipient}: {result}"
                log.warning("%s", headline)
                self._tell_others(letter, "warning", headline, self.channels)
        elif self._waited(letter) > _CHECK_FOR:
            self._remove(letter)
            why = f"sent, but not confirmed within {duration(_CHECK_FOR)}" + (f" ({result})" if result else "")
            log.warning("alert %s: %s", letter.channel, why)
            if letter.alert.level == "critical":
                self._tell_others(
                    letter, "warning", f"alert {letter.channel} may not have arrived: {why}", self.channels
                )

    def _waited(self, letter: Letter) -> float:
        return abs(self._runtime.now() - (letter.accepted or letter.posted))

    def _delivered(self, letter: Letter) -> None:
        self._remove(letter)
        errors = self._state.channel_errors
        if errors.get(letter.channel, "").startswith(_addressed(letter, "")):  # Another number may still be failing.
            errors.pop(letter.channel, None)

    def _note_error(self, letter: Letter, why: str) -> str:
        why = self._state.channel_errors[letter.channel] = _addressed(letter, why)
        return why

    def _lost(self, letter: Letter, why: str, *, tell: bool = True) -> None:
        headline = f"alert {letter.channel} did not arrive: {self._note_error(letter, why)}"
        log.error("%s", headline)
        if tell:
            level: Level = "critical" if letter.alert.level == "critical" else "warning"
            self._tell_others(letter, level, headline, self.channels)

    def _tell_others(self, letter: Letter, level: Level, headline: str, channels: Iterable[str]) -> None:
        if not letter.about_channel:
            alert = self.alert(level, headline, f"It said: {letter.alert.headlines[0]}")
            for name in sorted({*channels} - {letter.channel}):
                self.queue(alert, name, about_channel=True)

    def _remove(self, letter: Letter) -> None:
        self._state.outbox[:] = [other for other in self._state.outbox if other.id != letter.id]


def _addressed(letter: Letter, why: str) -> str:
    return f"to {letter.recipient}: {why}" if letter.recipient else why
