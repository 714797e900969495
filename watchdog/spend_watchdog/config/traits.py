"""The terms in which a type of source, target or alert describes itself to `init`, `install` and `simulate`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

Provider = Literal["openai", "anthropic", "google", "openrouter", "litellm", "bedrock", "ec2"]
PROVIDERS: tuple[Provider, ...] = get_args(Provider)
MODEL_PROVIDERS: tuple[Provider, ...] = tuple(provider for provider in PROVIDERS if provider != "ec2")
Activity = Literal["calls", "instances", "launches"]
USUAL_LIMITS = {
    "burst": "spend: $50, within: 10m",
    "daily": "spend: $200, per: day",
    "monthly": "spend: $2000, per: month",
}
# Each session has lower limits than all together, so that a runaway meets its own first and is stopped alone.
AGENT_LIMITS = {
    "burst": "spend: $50, within: 10m, each: session",
    "session": "spend: $100, per: day, each: session",
    "total-burst": "spend: $100, within: 10m",
    "daily": USUAL_LIMITS["daily"],
    "monthly": USUAL_LIMITS["monthly"],
}
NTFY_VARIABLE = "NTFY_APPRISE_URL"


class Effect(NamedTuple):
    """What stopping a target does to a simulated agent."""

    ends: tuple[Activity, ...] = ()
    provided: Sequence[str] = ()  # Conditions that the config cannot show, such as "they have its tags".
    grace: float = 0  # Seconds until it does.


class Needs(NamedTuple):
    """What the system service must be given, or be careful of, for one source, target or alert."""

    capabilities: Mapping[str, str] = {}  # Each with its reason, which goes in the unit as a comment.
    groups: Sequence[str] = ()  # Unix groups to join.
    units: Sequence[str] = ()  # systemd units that it stops.
    address_families: Sequence[str] = ()  # Kinds of socket that it opens, besides Unix and internet ones.
    aws: bool = False  # It reads AWS profiles and keys.
    paths: Sequence[str] = ()  # Settings that must be absolute paths, since the service has a home of its own.
    commands: Sequence[str] = ()  # Words of the commands that it runs. Only root should be able to change such files.
    notes: Sequence[str] = ()  # What it lacks on this host that `install` cannot give it.


class Machine(NamedTuple):
    """What `init` sees of this host. It has the names of variables, and never their values."""

    user: str
    home: Path
    variables: frozenset[str]
    agents: tuple[str, ...]  # The programs of this user's agents that are running.

    def first_set(self, *names: str) -> str | None:
        return next((name for name in names if name in self.variables), None)

    def has_aws(self) -> bool:
        variable = self.first_set("AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")
        return bool(variable) or any(os.path.exists(self.home / ".aws" / name) for name in ("config", "credentials"))


class Suggestion(NamedTuple):
    """An entry that `init` writes in a first config."""

    name: str  # Here and in `found`, {type} stands for the type's name.
    settings: Mapping[str, str | Path | list[Path]]  # Text is YAML, and is written as it is. Paths are quoted.
    remark: str = ""  # A comment beside the name.
    found: str = ""  # A line for the list that `init` prints.
    commented_out: bool = False
    # The rest is for sources. Those of one group never see the same call, so one rule may add them up.
    group: str = "api"
    programs: Sequence[str] = ()  # The group's rules pause these.
    beside: str = ""  # Another group. The rules of this one stop what the rules of that one do.
    limits: Mapping[str, str] = USUAL_LIMITS  # The group's rules, by name.


def suggest_provider(machine: Machine, setting: str, *variables: str, ordinary: str = "") -> Suggestion | None:
    """A source whose key is in one of `variables`. With only the `ordinary` one set, it is written commented out."""
    if variable := machine.first_set(*variables):
        remark = "What the provider itself reports."
        return Suggestion("{type}", {setting: f"${{{variable}}}"}, remark, f"{variable} is set")
    if not machine.first_set(ordinary):
        return None
    found = f"{ordinary} is set, but it takes an admin key to read usage. See the file."
    remark = "Make an admin key, and list this source in rules."
    return Suggestion("{type}", {setting: f"${{{variables[0]}}}"}, remark, found, commented_out=True)
