"""The settings that AWS sources and targets share."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from typing import Annotated, Literal

from pydantic import Field

from spend_watchdog.clients.aws.account import AwsAccount, shared_account
from spend_watchdog.clients.aws.iam import caller
from spend_watchdog.config.settings import Config, Settings, SourceSettings
from spend_watchdog.config.traits import Needs
from spend_watchdog.config.values import Many, Text, Words, typed
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding

ANY_VALUE = "*"


def _region(text: str) -> str:
    match = re.fullmatch(r"([a-z]{2,4}(?:-[a-z]+){1,2}-\d{1,2})([a-z]?)", text.lower(), re.ASCII)
    if text.lower() == "all":
        raise ValueError("is not a region. Leave regions out for all that are enabled")
    if not match:
        raise ValueError("is not a region such as us-east-1")
    if match[2]:
        raise ValueError(f'is an availability zone. Its region is "{match[1]}"')
    return match[1]


def _role_arn(text: str) -> str:
    if not re.fullmatch(r"arn:aws[a-z-]*:iam::\d{12}:role/[!-~]+", text, re.ASCII):
        raise ValueError("is not a role's ARN, such as arn:aws:iam::123456789012:role/spend-watchdog")
    return text


Regions = Annotated[Words[Annotated[str, typed(_region, str)]], Field(min_length=1)]
Tags = Annotated[dict[str, Annotated[Many[Text], Field(min_length=1)]], Field(min_length=1)]


def fitting(wanted: Tags | None, tags: Mapping[str, str]) -> list[str]:
    """The keys of `wanted` that `tags` fits."""
    return [
        key for key, values in (wanted or {}).items() if key in tags and (tags[key] in values or ANY_VALUE in values)
    ]


def has_all(wanted: Tags | None, tags: Mapping[str, str]) -> bool:
    return len(fitting(wanted, tags)) == len(wanted or ())


def wildcard_cautions(whose: str, *maps: Tags | None) -> Iterator[str]:
    for tags in maps:
        for key, values in (tags or {}).items():
            for value in values:
                if ANY_VALUE in value and value != ANY_VALUE:
                    yield f'{whose}: tag {key} must be exactly "{value}". Only "*" alone stands for any value'


class AccountSettings(Settings):
    profile: Text | None = None
    role_arn: Annotated[str, typed(_role_arn, str)] | None = None

    def account(self) -> AwsAccount:
        return shared_account(self.profile, self.role_arn)

    def same_credentials(self, other: "AccountSettings") -> bool:
        return (self.profile, self.role_arn) == (other.profile, other.role_arn)

    def needs(self, name: str) -> Needs:
        return Needs(aws=True)


class AwsSourceSettings(AccountSettings, SourceSettings):
    """Two AWS sources are compared by account and region below, and not by `vendors` as other types are."""

    def overlap(self, other: SourceSettings) -> Literal["sure", "maybe"] | None:
        return None if isinstance(other, AwsSourceSettings) else super().overlap(other)


class RegionalSourceSettings(AwsSourceSettings):
    regions: Regions | None = None

    def overlap(self, other: SourceSettings) -> Literal["sure", "maybe"] | None:
        if not isinstance(other, RegionalSourceSettings) or other.type != self.type:
            return super().overlap(other)
        if self.regions and other.regions and not set(self.regions) & set(other.regions):
            return None
        if self.same_credentials(other):
            return "sure"
        accounts = {arn.split(":")[4] for arn in (self.role_arn, other.role_arn) if arn and arn.startswith("arn:")}
        return "maybe" if self.role_arn and other.role_arn and len(accounts) == 1 else None

    def only_regions(self) -> tuple[str, ...]:
        return self.regions or ()


def counted_twice(source: RegionalSourceSettings, config: Config) -> list[Finding]:
    """A warning for each rule that adds `source` to one whose other credentials lead to the same account."""
    findings = []
    for rule in config.rules.values():
        for first, second in combinations(rule.sources, 2):
            other = config.sources[second]
            if config.sources[first] is not source or not isinstance(other, RegionalSourceSettings):
                continue
            same_credentials = other.model_copy(update={"profile": source.profile, "role_arn": source.role_arn})
            if source.overlap(other) or not source.overlap(same_credentials):
                continue  # The config alone shows whether they overlap.
            with suppress(Failure):  # A source that cannot be read says so itself.
                if (account := caller(source.account()).account) == caller(other.account()).account:
                    text = f"{second} also reads account {account}, so in rule {rule.name} what both see counts twice"
                    findings.append(Finding("warning", text))
    return findings
