"""The config that `exec` makes from its flags and its environment."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ValidationError

from spend_watchdog.config.load import load_for_exec
from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.rules import WHOLE_RUN, Rule
from spend_watchdog.core.units import HOUR, Measure
from spend_watchdog.exec.descendants import DescendantsSettings
from spend_watchdog.gateway.dialects import DIALECTS
from spend_watchdog.sources.gateway import LOOPBACK, Address, GatewaySettings

TARGET = "agent"

_REPEATS_WITHIN = HOUR


@dataclass(frozen=True)
class Limits:
    amounts: Mapping[Measure, int]
    time: float | None
    grace: float
    allow_unmetered: bool


def config_for(limits: Limits, environment: Mapping[str, str], file: Path | None) -> Config:
    """Each gateway is named after the variable that will point at it."""
    config = load_for_exec(file) if file else Config(None, Path(), {}, {})
    # A call of unknown cost can still be counted, so only these two limits have to refuse it.
    unmetered = limits.allow_unmetered or not limits.amounts.keys() & {"spend", "tokens"}
    sources = {}
    for api, dialect in DIALECTS.items():
        names = dialect.variables
        given = {name: url for name in names if (url := environment.get(name, "").strip())}
        for name, url in given.items():
            sources[name] = _gateway(name, api, url, unmetered)
        if names[0] not in given:
            sources[names[0]] = _gateway(names[0], api, next(iter(given.values()), dialect.upstream), unmetered)
    rules: dict[str, Rule] = {
        measure: Rule(
            name=measure,
            sources=tuple(sources),
            measure=measure,
            limit=limit,
            within=_REPEATS_WITHIN if measure == "repeats" else WHOLE_RUN,
            stop=(TARGET,),
            alert=tuple(config.alerts),
        )
        for measure, limit in limits.amounts.items()
    }
    targets = {TARGET: DescendantsSettings.model_construct(type="process", grace=limits.grace)}
    return replace(config, sources=sources, rules=rules, targets=targets)


def pointed_at(ports: Mapping[str, int], config: Config, environment: Mapping[str, str]) -> dict[str, str]:
    """The command's environment."""
    changed = dict(environment)
    for name, settings in config.sources.items():
        assert isinstance(settings, GatewaySettings)
        versioned = settings.dialect == "openai" and urlsplit(settings.base_url).path
        changed[name] = f"http://{LOOPBACK}:{ports[name]}" + ("/v1" if versioned else "")
    if any(environment.get(name) for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")):
        # A proxy elsewhere cannot reach this host's loopback. The gateway goes through it instead.
        direct = environment.get("no_proxy") or environment.get("NO_PROXY")
        if direct != "*":
            changed["no_proxy"] = changed["NO_PROXY"] = f"{direct},{LOOPBACK}" if direct else LOOPBACK
    return changed


def _gateway(variable: str, api: str, url: str, unmetered: bool) -> GatewaySettings:
    try:
        settings = GatewaySettings.model_validate({"type": "gateway", "api": api, "upstream": url})
    except ValidationError:
        raise Refusal(f"{variable} is not a URL that starts with https:// or http://") from None
    settings = settings.model_copy(update={"listen": Address(LOOPBACK, 0), "allow_unmetered": unmetered})
    for _, mistake in settings.mistakes(variable, Config(None, Path(), {}, {})):
        raise Refusal(f"{variable} {mistake}")
    return settings
