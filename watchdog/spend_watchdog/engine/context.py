"""What the parts of the engine share."""

import logging
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass

from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import KEY_IDS
from spend_watchdog.core.state import Incident, State
from spend_watchdog.engine.outbox import Outbox
from spend_watchdog.engine.rule_totals import Books
from spend_watchdog.engine.runtime import Runtime
from spend_watchdog.store.journal import Line
from spend_watchdog.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    config: Config
    store: Store
    runtime: Runtime
    books: Books
    outbox: Outbox

    @property
    def state(self) -> State:
        return self.store.state

    def journal(self, incident: int, event: str, detail: str, target: str | None = None) -> None:
        self.store.history.note(Line(self.runtime.now(), incident, target, event, detail))
        log.info("incident %d: %s%s: %s", incident, f"{target} " if target else "", event, detail)

    def names(self) -> Mapping[str, str]:
        """Label values, such as key ids, to what their owner calls them."""
        return ChainMap(*(sight.names for sight in self.store.sights.values()))

    def key_ids(self) -> dict[str, Mapping[str, str]]:
        """By source: the key names that the config uses, each to the id that it is bound to."""
        return {source: self.store.ledger.memo(source).get(KEY_IDS, {}) for source in self.config.sources}

    def channels_of(self, incident: Incident) -> tuple[str, ...]:
        rule = self.config.rules.get(incident.rule)
        return rule.alert if rule else tuple(self.config.alerts)

    def close(self, incident: Incident, why: str) -> None:
        self.state.incidents.remove(incident)
        self.books.forget_leak(incident)
        self.store.history.close(incident, self.runtime.now())
        self.journal(incident.id, "closed", why)
