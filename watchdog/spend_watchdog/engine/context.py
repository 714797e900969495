"""What the parts of the engine share."""

import logging
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass

from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import KEY_IDS
from spend_watchdog.core.state import Incident, State
from spend_watchdog.engine.outbox import Outbox
from spend_watchdog.engine.rule_totals import RuleTotals
from spend_watchdog.engine.runtime import Runtime
from spend_watchdog.store.journal import JournalLine
from spend_watchdog.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    config: Config
    store: Store
    runtime: Runtime
    totals: RuleTotals
    outbox: Outbox

    @property
    def state(self) -> State:
        return self.store.state

    def journal(self, incident: int, event: str, detail: str, target: str | None = None) -> None:
        self.store.journal.note(JournalLine(self.runtime.now(), incident, target, event, detail))
        log.info("incident %d: %s%s: %s", incident, f"{target} " if target else "", event, detail)

    def names(self) -> Mapping[str, str]:
        """Label values, such as key ids, to what their owner calls them."""
        return ChainMap(*(health.names for health in self.store.health.values()))

    def key_ids(self) -> dict[str, Mapping[str, str]]:
        """By source: the key names that the config uses, each to the id that it is bound to."""
        return {source: self.store.ledger.memo(source).get(KEY_IDS, {}) for source in self.config.sources}

    def channels_of(self, incident: Incident) -> tuple[str, ...]:
        rule = self.config.rules.get(incident.rule)
        return rule.alert if rule else tuple(self.config.alerts)

    def close(self, incident: Incident, why: str) -> None:
        self.state.incidents.remove(incident)
        self.totals.forget_leak(incident)
        self.store.journal.close(incident, self.runtime.now())
        self.journal(incident.id, "closed", why)
