"""Gives alerts their buttons, and remembers what each stands for until it is pressed or out of date."""

import secrets
from collections.abc import Container, Iterator
from dataclasses import replace

from spend_watchdog.config.settings import Config
from spend_watchdog.core.alerts import Alert, Button, Subject
from spend_watchdog.core.runtime import Runtime
from spend_watchdog.core.state import Incident, Offer
from spend_watchdog.core.units import Measure
from spend_watchdog.engine import messages
from spend_watchdog.engine.incidents import Incidents
from spend_watchdog.store.store import Store

_MOST = 100  # Alerts whose buttons work. They are part of the state, which is written whole.
_TENTHS = (1, 2, 5)  # Of a rule's limit: the allowances on offer.


class Offers:
    def __init__(self, config: Config, store: Store, runtime: Runtime, incidents: Incidents) -> None:
        self._config = config
        self._store = store
        self._runtime = runtime
        self._incidents = incidents

    def with_buttons(self, alert: Alert) -> Alert:
        if self._store.dir is None:  # Under `exec`, where nothing listens for a press.
            return alert
        buttons = tuple(self._for_warning(alert) if alert.warns_of else self._for_incidents(alert))
        alert = replace(alert, buttons=buttons)
        if buttons:
            self._store.state.offers.append(Offer(alert))
            self.tidy()
        return alert

    def find(self, token: str) -> tuple[Offer, Button] | None:
        pairs = ((offer, button) for offer in self._store.state.offers for button in offer.alert.buttons)
        return next(((offer, button) for offer, button in pairs if button.token == token), None)

    def open_incidents(self, alert: Alert) -> Iterator[Incident]:
        return filter(None, map(self._incidents.by_id, alert.incidents))

    def liftable(self, alert: Alert) -> list[Incident]:
        """Those of its open incidents that hold a stop, or make a gateway refuse calls."""
        config, state = self._config, self._store.state
        refusing = {rule.name for rule in config.rules.values() if messages.refuses_calls(config, rule)}
        return [i for i in self.open_incidents(alert) if i.rule in refusing or state.needs_resume(i)]

    def use(self, offer: Offer, button: Button, line: str) -> None:
        """Call once it has been carried out. A warning's buttons are alternatives, so one press ends them all."""
        if any(self.open_incidents(offer.alert)):
            left = tuple(other for other in offer.alert.buttons if other != button)
            offer.alert = replace(offer.alert, buttons=left)
        else:
            offer.alert = replace(offer.alert, buttons=(), commands=())
        offer.pressed.append(line)
        self.tidy()

    def withdraw(self, outdated: Container[Subject]) -> None:
        """The warnings about these no longer stand, so their buttons must not act on what comes later."""
        for offer in self._store.state.offers:
            if (rest := offer.alert.without(outdated)) is not offer.alert:
                offer.alert = rest or replace(offer.alert, buttons=())
                self._store.touch()

    def tidy(self) -> None:
        state = self._store.state
        offers = (offer for offer in state.offers if offer.alert.buttons)
        state.offers = [o for o in offers if o.alert.warns_of or any(self.open_incidents(o.alert))][-_MOST:]
        self._store.touch()

    def _for_incidents(self, alert: Alert) -> Iterator[Button]:
        if alert.incidents:
            yield Button(_token(), "Acknowledge", "ack")
        if not (incidents := self.liftable(alert)):
            return
        resume = f"Resume all {len(incidents):,}" if len(incidents) > messages.MOST_LINES else "Resume"
        suggested = messages.suggested_allowance(self._config, incidents, self._runtime.now())
        if not suggested:
            yield Button(_token(), resume, "resume")
        for measure, tenth in suggested.items():
            for allowance, words in _allowances(measure, tenth):
                yield Button(_token(), f"{resume} with {words} more", "resume", allowance)

    def _for_warning(self, alert: Alert) -> Iterator[Button]:
        if len(alert.headlines) > len(alert.warns_of):
            return  # It does not name all that a press would act on.
        rule = self._config.rules[alert.warns_of[0][0]]
        if not alert.dry_run and (rule.stop or messages.refuses_calls(self._config, rule)):
            yield Button(_token(), "Stop now", "stop")
        for allowance, words in _allowances(rule.measure, max(1, rule.limit // 10)) if rule.per else ():
            yield Button(_token(), f"Allow {words} more", "allow", allowance)


def _allowances(measure: Measure, tenth: int) -> Iterator[tuple[tuple[Measure, int], str]]:
    return (((measure, count * tenth), messages.amount(measure, count * tenth)) for count in _TENTHS)


def _token() -> str:
    return secrets.token_urlsafe(12)
