"""Apart from the target, since `init` and `install` look at every type's settings and have no use for lightkube."""

import re
from typing import Annotated, Literal

from pydantic import Field

from spend_watchdog.config.settings import Config
from spend_watchdog.config.traits import Needs
from spend_watchdog.config.values import FilePath, Interval, Text, Words, choice, typed
from spend_watchdog.core.ports import Target
from spend_watchdog.core.state import Hold
from spend_watchdog.targets.workloads import WorkloadSettings

_SHORT = {"deployment": "deploy", "statefulset": "sts", "cronjob": "cj", "job": "job", "pod": "po"}
# The ways in which kubectl lets each kind be written.
_SPELLINGS = {spelling: kind for kind, short in _SHORT.items() for spelling in (kind, f"{kind}s", short)}


def _name(text: str) -> str:
    match = re.fullmatch(r"([a-z]+)(?:\.apps|\.batch)?/([a-z0-9][a-z0-9.-]{0,252})", text.lower())
    if not match or match[1] not in _SPELLINGS:
        raise ValueError("is not of the form deployment/NAME, statefulset/NAME, cronjob/NAME, job/NAME or pod/NAME")
    return f"{_SPELLINGS[match[1]]}/{match[2]}"


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", text):
        raise ValueError("is not the name of one namespace. For several, add a target for each")
    return text


Names = Words[Annotated[str, typed(_name)]]


class KubernetesSettings(WorkloadSettings):
    environment = ("KUBECONFIG",)

    namespace: Annotated[str, typed(_namespace, str)]
    names: Names | None = None
    except_names: Names = Field(default=(), alias="except")
    kubeconfig: FilePath | None = None
    context: Text | None = None
    action: Annotated[Literal["stop"], choice("stop")] = "stop"
    every: Interval = 5

    def build(self, config: Config) -> Target:
        from spend_watchdog.targets.kubernetes.cluster import Place
        from spend_watchdog.targets.kubernetes.target import KubernetesTarget

        kubeconfig = str(self.kubeconfig) if self.kubeconfig else None
        return KubernetesTarget(self, Place(kubeconfig, self.context, self.namespace), config.state_dir)

    @classmethod
    def undoer(cls, config: Config, hold: Hold) -> Target:
        return cls(type="kubernetes", namespace=hold.undo["namespace"]).build(config)

    def needs(self, name: str) -> Needs:
        return Needs(paths=["kubeconfig"] if self.kubeconfig else [])
