"""What the parts of the engine share."""

from collections.abc import Iterable, Mapping, Sequence

from spend_watchdog.config.settings import Config
from spend_watchdog.core.names import Names
from spend_watchdog.core.ports import KEY_IDS
from spend_watchdog.core.runtime import Runtime
from spend_watchdog.core.state import Incident, State
from spend_watchdog.engine import messages
from spend_watchdog.engine.incidents import Incidents
from spend_watchdog.engine.listeners import Listeners
from spend_watchdog.engine.notices import Notices
from spend_watchdog.engine.offers import Offers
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
        self._names = Names(lambda: store.health, lambda: self.key_ids().values())
        self.incidents = Incidents(store, runtime)
        self.notices = Notices(store, runtime)
        self.resumes = Resumes(store, runtime)
        self.totals = RuleTotals(config, store)
        self.offers = Offers(config, store, runtime, self.incidents)
        self.outbox = Outbox(config, store, runtime, listeners, self.offers)

    @property
    def state(self) -> State:
        """Any part may read it. Each field says which one part writes it."""
        return self.store.state

    def names(self) -> Names:
        """Label values, such as key ids, to what their owner calls them."""
        return self._names

    def title(self, rule: str, each: str | None, group: str) -> str:
        """`per-key for key research`."""
        return rule + messages.for_group(each, group, self._names)

    def resume_commands(self, incidents: Sequence[Incident], program: str | None = None) -> list[str]:
        """As few commands as lift these stops. For `program`, see `messages.command`."""
        return [messages.command(self.config, *words, program=program) for words in self.resume_words(incidents)]

    def resume_words(self, incidents: Sequence[Incident]) -> list[list[str]]:
        def typed(incident: Incident) -> str:
            return self._names.typed(incident.group, self.incidents.groups(incident.rule))

        return list(messages.resume_words(self.config, incidents, self.runtime.now(), typed))

    def on_subscription(self, sources: Iterable[str]) -> bool:
        """Whether some of these sources' dollars are not what their owner pays."""
        return any(self.store.health[name].subscription for name in sources if name in self.store.health)

    def key_ids(self) -> dict[str, Mapping[str, str]]:
        """By source: the key names that the config uses, each to the id that it is bound to."""
        return {source: self.store.ledger.memo(source).get(KEY_IDS, {}) for source in self.config.sources}

    def channels_of(self, incident: Incident) -> tuple[str, ...]:
        rule = self.config.rules.get(incident.rule)
        return rule.alert if rule else tuple(self.config.alerts)
