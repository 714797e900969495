"""What the parts of the engine share."""

from collections import ChainMap
from collections.abc import Iterable, Mapping

from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import KEY_IDS
from spend_watchdog.core.runtime import Runtime
from spend_watchdog.core.state import Incident, State
from spend_watchdog.engine.incidents import Incidents
from spend_watchdog.engine.listeners import Listeners
from spend_watchdog.engine.notices import Notices
from spend_watchdog.engine.outbox import Outbox
from spend_watchdog.engine.resumes import Resumes
from spend_watchdog.engine.rule_totals import RuleTotals
from spend_watchdog.store.store import Store


class Context:
    def __init__(self, config: Config, store: Store, runtime: Runtime, listeners: Listeners) -> None:
        self.config = config
        self.store = store
        self.runtime = runtime
        self.listeners = listeners
        self.incidents = Incidents(store, runtime)
        self.notices = Notices(store, runtime)
        self.resumes = Resumes(store, runtime)
        self.totals = RuleTotals(config, store)
        self.outbox = Outbox(config, store, runtime, listeners)

    @property
    def state(self) -> State:
        """Any part may read it. Each field says which one part writes it."""
        return self.store.state

    def names(self) -> Mapping[str, str]:
        """Label values, such as key ids, to what their owner calls them."""
        return ChainMap(*(health.names for health in self.store.health.values()))

    def on_subscription(self, sources: Iterable[str]) -> bool:
        """Whether some of these sources' dollars are not what their owner pays."""
        return any(self.store.health[name].subscription for name in sources if name in self.store.health)

    def key_ids(self) -> dict[str, Mapping[str, str]]:
        """By source: the key names that the config uses, each to the id that it is bound to."""
        return {source: self.store.ledger.memo(source).get(KEY_IDS, {}) for source in self.config.sources}

    def channels_of(self, incident: Incident) -> tuple[str, ...]:
        rule = self.config.rules.get(incident.rule)
        return rule.alert if rule else tuple(self.config.alerts)
