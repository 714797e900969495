"""Two sets of credentials that lead to one account, which only AWS can tell."""

from contextlib import suppress
from itertools import combinations

from spend_watchdog.clients.aws.iam import caller
from spend_watchdog.clients.aws.settings import RegionalSourceSettings
from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding


def counted_twice(source: RegionalSourceSettings, config: Config) -> list[Finding]:
    """A warning for each rule that adds `source` to another view of the same spend."""
    findings = []
    for rule in config.rules.values():
        for first, second in combinations(rule.sources, 2):
            other = config.sources[second]
            if config.sources[first] is not source or not isinstance(other, RegionalSourceSettings):
                continue
            as_twin = other.model_copy(update={"profile": source.profile, "role_arn": source.role_arn})
            if source.overlap(other) or not source.overlap(as_twin):
                continue  # The config alone has told, one way or the other.
            with suppress(Failure):  # A source that cannot be read says so itself.
                if (account := caller(source.account()).account) == caller(other.account()).account:
                    text = f"{second} also reads account {account}, so in rule {rule.name} what both see counts twice"
                    findings.append(Finding("warning", text))
    return findings
