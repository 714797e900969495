"""`type: ec2`: instances, in every region."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from spend_watchdog.clients.aws.fanout import LONG_WAIT, SHORT_WAIT
from spend_watchdog.clients.aws.hourly import instance_prices
from spend_watchdog.clients.aws.instances import Instance, instances
from spend_watchdog.clients.aws.metadata import own_instance
from spend_watchdog.clients.aws.regions import RegionScan
from spend_watchdog.clients.aws.settings import AccountSettings, Regions, Tags, fitting, has_all, wildcard_cautions
from spend_watchdog.config.settings import Config, Runaway, TargetSettings
from spend_watchdog.config.traits import Effect, Machine, Suggestion
from spend_watchdog.config.values import Flag, Words, choice, typed
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Finding, Found, Outcome, Resource, Sweep, Target
from spend_watchdog.core.text import listed
from spend_watchdog.host.threads import result_of, spawn
from spend_watchdog.sources.aws_ec2 import Ec2SourceSettings
from spend_watchdog.targets.ec2.leftovers import still_billing
from spend_watchdog.targets.ec2.preflight import Preflight, unreachable_limits
from spend_watchdog.targets.ec2.region_stop import RegionStop, by_region

_NOT_GONE = {"instance-state-name": ("pending", "running", "stopping", "stopped")}


def _instance_id(text: str) -> str:
    if not re.fullmatch(r"i-[0-9a-z]+", text.lower()):
        raise ValueError("is not an instance id such as i-0123456789abcdef0. To select by name, use tags: {Name: ...}")
    return text.lower()


InstanceIds = Words[Annotated[str, typed(_instance_id, str)]]


class Ec2TargetSettings(AccountSettings, TargetSettings):
    tags: Tags | None = None
    ids: Annotated[InstanceIds, Field(min_length=1)] | None = None
    all: Flag = False
    except_ids: InstanceIds = Field(default=(), alias="except")
    except_tags: Tags | None = None
    regions: Regions | None = None
    action: Annotated[Literal["stop", "stop-or-terminate"], choice("stop", "stop-or-terminate")] = "stop"

    def build(self, config: Config) -> "Ec2Target":
        return Ec2Target(self, config)

    def selects(self, instance: Instance) -> bool:
        return self.all or instance.id in (self.ids or ()) or bool(self.tags and has_all(self.tags, instance.tags))

    def exception(self, instance: Instance) -> str | None:
        if instance.id in self.except_ids:
            return "listed in except"
        keys = fitting(self.except_tags, instance.tags)
        return f"tag {keys[0]} is in except_tags" if keys else None

    def mistakes(self, name: str, config: Config) -> Iterator[tuple[str, str]]:
        given = [key for key in ("tags", "ids", "all") if getattr(self, key)]
        if not given:
            yield "", "needs a selector: tags, ids or all: true"
        elif len(given) > 1:
            yield given[1], f"does not go with {given[0]}. Keep one selector, or add another target"

    def cautions(self, name: str, config: Config) -> Iterator[str]:
        yield from wildcard_cautions(f"target {name}", self.tags, self.except_tags)
        for rule in config.rules.values():
            if name in rule.stop and rule.each in Ec2SourceSettings.labels:
                yield f"rule {rule.name} stops all that {name} selects, not only the {rule.each} that crossed its limit"

    @classmethod
    def detect(cls, machine: Machine) -> Suggestion | None:
        remark = "Choose them by tag, and add this to the stop list of each rule on ec2."
        example = Suggestion("instances", {"tags": "{owner: agent}"}, remark, commented_out=True)
        return example if machine.has_aws() else None

    def effect(self, agent: Runaway, config: Config) -> Effect:
        region = agent.labels.get("region")
        possible = {region} if region else {each for source in agent.sources for each in source.only_regions()}
        is_elsewhere = self.regions and possible and possible.isdisjoint(self.regions)
        # A list of ids holds no instance that the agent has yet to launch.
        if agent.provider != "ec2" or self.ids or is_elsewhere:
            return Effect()
        provided = ["they have its tags"] if self.tags else []
        if self.regions and not region:
            provided.append(f"they are in {listed(self.regions)}")
        return Effect(("instances",), provided)


class Ec2Target(Target):
    nouns = ("instance", "instances")
    deadline = 300  # Every wait in a sweep has its own, shorter one.

    def __init__(self, settings: Ec2TargetSettings, config: Config) -> None:
        self._settings = settings
        self._config = config
        self._scan: RegionScan[list[Instance]] = RegionScan(settings.regions, settings.every)
        self._own_prices = {
            kind: usd
            for source in config.sources.values()
            if isinstance(source, Ec2SourceSettings)
            for kind, usd in source.own_prices().items()
        }
        self._host: str | None = None
        self._selected: list[Instance] = []  # By the latest `find`.
        self._leftovers: list[str] = []

    def find(self, sweep: Sweep) -> Found:
        """In an incident it returns as soon as there is work, and `stop` takes on the regions yet to answer."""
        hurry = bool(sweep.about) and not sweep.dry_run
        host = spawn(lambda: self._host or own_instance())
        listing = self._visit(hurry)
        wait([host], SHORT_WAIT)
        self._host = None if isinstance(own := result_of(host), Failure) else own
        while self._scan.pending and not self._has_work(listing):
            listing += self._visit(hurry, continued=True)
        self._selected, notes = self._sort_out(listing)
        missing = sorted(set(self._settings.ids or ()) - {instance.id for instance in listing})
        if missing and not self._scan.failures and not self._scan.pending:
            notes.append(f"listed in ids, but not found: {listed(missing)}")
        resources = [
            Resource(f"ec2:{instance.id}", instance.label, instance.up, instance) for instance in self._selected
        ]
        return Found(resources, notes, self._scan.unread())

    def stop(self, resources: Sequence[Resource], sweep: Sweep) -> Outcome:
        outcome, reported = Outcome(), set(self._scan.failures)
        stops = self._begin([resource.detail for resource in resources], sweep)
        while self._scan.pending and not sweep.cancelled.is_set():
            selected, notes = self._sort_out(self._visit(hurry=True, continued=True))
            stops |= self._begin([instance for instance in selected if instance.up], sweep)
            self._selected += selected
            outcome.notes += notes
        wait(stops.values(), LONG_WAIT)
        for stop, future in stops.items():
            stop.report(outcome, result_of(future))
        outcome.survivors += self._scan.unread(besides=reported)
        if outcome.stopped or sweep.first:
            self._leftovers = still_billing(self._settings.account(), self._selected)
        outcome.notes += self._leftovers
        return outcome

    def probe(self) -> list[Finding]:
        findings = self._preflight().findings()
        for rule in self._config.rules.values():
            targets = [self._config.targets[name] for name in rule.stop]
            ec2_targets = [target for target in targets if isinstance(target, Ec2TargetSettings)]
            if rule.measure == "rate" and ec2_targets and ec2_targets[0] is self._settings:
                findings += unreachable_limits(rule, self._config, partial(self._within_reach, ec2_targets))
        return findings

    def _visit(self, hurry: bool, continued: bool = False) -> list[Instance]:
        answers = self._scan.visit(
            self._settings.account(), self._list, lambda _, found: hurry and self._has_work(found), continued=continued
        )
        return [instance for region in sorted(answers) for instance in answers[region]]

    def _list(self, region: str) -> list[Instance]:
        # Tags are compared here: EC2's own filters would read a * or ? in a value as a wildcard.
        found = instances(self._settings.account(), region, _NOT_GONE)
        return [instance for instance in found if self._settings.selects(instance)]

    def _spares(self, instance: Instance) -> str | None:
        return "the watchdog runs on it" if instance.id == self._host else self._settings.exception(instance)

    def _has_work(self, listing: Sequence[Instance]) -> bool:
        return any(instance.up and not self._spares(instance) for instance in listing)

    def _sort_out(self, listing: Sequence[Instance]) -> tuple[list[Instance], list[str]]:
        """Those that may be stopped, costliest first, and notes on the others."""
        prices = instance_prices(self._settings.account())
        selected = []
        spared: dict[str, list[str]] = {}
        for instance in sorted(listing, key=lambda instance: -prices.price(instance, self._own_prices).usd):
            if not (why := self._spares(instance)):
                selected.append(instance)
            elif instance.up:
                spared.setdefault(why, []).append(instance.label)
        return selected, [f"spared, still running ({why}): {listed(names, 10)}" for why, names in spared.items()]

    def _begin(self, running: Sequence[Instance], sweep: Sweep) -> dict[RegionStop, Future[None]]:
        account, terminate = self._settings.account(), self._settings.action == "stop-or-terminate"
        stops = [RegionStop(account, region, fleet, terminate, sweep) for region, fleet in by_region(running).items()]
        return {stop: spawn(stop.run) for stop in stops}

    def _preflight(self) -> Preflight:
        running = [instance for instance in self._selected if instance.up]
        return Preflight(self._settings.account(), running, self._settings.action == "stop-or-terminate")

    def _within_reach(self, ec2_targets: Sequence[Ec2TargetSettings]) -> set[str]:
        """The instances that one of these targets could stop."""
        ids: set[str] = set()
        for settings in ec2_targets:
            target = settings.build(self._config)
            target.find(Sweep())
            ids |= target._preflight().stoppable()
        return ids
