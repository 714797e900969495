"""How the `docker` and `kubernetes` targets select: by exact names or by labels, less exceptions."""

from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import Field

from spend_watchdog.config.settings import Config, Runaway, TargetSettings
from spend_watchdog.config.traits import Effect
from spend_watchdog.config.values import Many, Text, Words

Labels = Annotated[dict[str, Annotated[Many[Text], Field(min_length=1)]], Field(min_length=1)]


class WorkloadSettings(TargetSettings):
    names: Words[Text] | None = None
    labels: Labels | None = None
    except_names: Words[Text] = Field(default=(), alias="except")
    narrow_by: Text | None = None  # A label of the workloads. It goes with whichever label a rule's `each` names.

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        if self.labels:
            return all(labels.get(key) in values for key, values in self.labels.items())
        return name in (self.names or ())

    def has_value(self, labels: Mapping[str, str], only: str | None) -> bool:
        """Whether these labels bear the value that tripped, if the sweep is for one value."""
        return only is None or labels.get(self.narrow_by or "") == only

    def none_has_value(self, only: str) -> str:
        return f'nothing that it selects has the label {self.narrow_by} with the value "{only}"'

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        if not self.names and not self.labels:
            yield "", "needs a selector: names or labels"
        elif self.names and self.labels:
            yield "labels", "does not go with names. Keep one selector, or add another target"
        for key, values in (self.labels or {}).items():
            if any("*" in value for value in values):
                yield "labels", f"{key}: values are matched exactly, so * is no pattern. List the values"

    def cautions(self, name: str, config: Config) -> Iterator[str]:
        narrowable = [rule for rule in config.rules.values() if name in rule.stop and rule.each]
        if self.narrow_by and not narrowable:
            yield f"target {name} has narrow_by, but no rule with each stops it, so it stops all that it selects"
        if not self.narrow_by:
            for rule in narrowable:
                yield f"rule {rule.name} stops all that {name} selects, not only one {rule.each}'s. See narrow_by"

    def effect(self, agent: Runaway, config: Config) -> Effect:
        return super().effect(agent, config)._replace(provided=["it runs in what that target selects"])
