"""The config that `exec` makes from its flags and its environment."""

import tempfile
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
from spend_watchdog.exec.agent_settings import hosts_in_settings
from spend_watchdog.exec.descendants import DescendantsSettings
from spend_watchdog.exec.environment import users_proxy
from spend_watchdog.exec.hosts import Host
from spend_watchdog.exec.intercept import InterceptSettings
from spend_watchdog.gateway.dialects import DIALECTS
from spend_watchdog.sources.base.port import LOOPBACK, Address
from spend_watchdog.sources.gateway import GatewaySettings

TARGET = "agent"
TARGET_IN_HASTE = "agent, in haste"  # For one that is spending unmetered, and so gets little grace.
PROXY = "HTTPS_PROXY"

_REPEATS_WITHIN = HOUR
_HASTY_GRACE = 0.25


@dataclass(frozen=True)
class Flags:
    limits: Mapping[Measure, int]
    time: float | None = None
    grace: float = 5
    allow_unmetered: bool = False
    intercept: bool = True
    hosts: tuple[Host, ...] = ()
    max_input_tokens: int | None = None
    max_tool_output: int | None = None

    @property
    def strict(self) -> bool:
        """Whether work that goes round the meter is refused. Otherwise it only gets a warning."""
        return bool(self.limits) and self.intercept and not self.allow_unmetered


def config_for(flags: Flags, environment: Mapping[str, str], file: Path | None) -> Config:
    """Each source is named after the variable that will point at it."""
    config = load_for_exec(file) if file else Config(None, Path(), {}, {})
    shared = {
        "listen": Address(LOOPBACK, 0),
        # A call of unknown cost can still be counted, so only these two limits have to refuse it.
        "allow_unmetered": flags.allow_unmetered or not flags.limits.keys() & {"spend", "tokens"},
        "max_input_tokens": flags.max_input_tokens,
        "max_tool_output": flags.max_tool_output,
    }
    sources: dict[str, GatewaySettings] = {}
    for api, dialect in DIALECTS.items():
        given = {name: url for name in dialect.variables if (url := environment.get(name, "").strip())}
        if dialect.variables_are_safe:
            given.setdefault(dialect.variables[0], next(iter(given.values()), dialect.upstream))
        sources |= {name: _gateway(name, api, url, shared) for name, url in given.items()}
    cautions = []
    if flags.intercept and (obstacle := _why_no_proxy(environment)):
        cautions.append(f"only calls to the base URLs are metered, since {obstacle}")
    elif flags.intercept:
        secure, plain = hosts_in_settings(environment)
        proxy = InterceptSettings(type="gateway", more_hosts=flags.hosts + secure, plain_hosts=plain)
        sources[PROXY] = proxy.model_copy(update=shared)
    if not flags.limits and not flags.time:
        cautions.append("no limit was given, so calls are only counted")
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
        for measure, limit in flags.limits.items()
    }
    graces = {TARGET: flags.grace, TARGET_IN_HASTE: min(flags.grace, _HASTY_GRACE)}
    targets = {name: DescendantsSettings.model_construct(type="process", grace=grace) for name, grace in graces.items()}
    return replace(config, sources=sources, rules=rules, targets=targets, cautions=tuple(cautions))


def metered_hosts(config: Config) -> list[Host]:
    """Those that the proxy meters, or would if it were on."""
    proxy = config.sources.get(PROXY)
    return list((proxy if isinstance(proxy, InterceptSettings) else InterceptSettings(type="gateway")).hosts())


def base_url_hosts(config: Config) -> list[Host]:
    urls = (urlsplit(each.base_url) for each in config.sources.values() if type(each) is GatewaySettings)
    return [Host(url.hostname or "", url.port or (80 if url.scheme == "http" else 443)) for url in urls]


def _why_no_proxy(environment: Mapping[str, str]) -> str | None:
    if any(users_proxy(scheme, environment).lower().startswith("socks") for scheme in ("https", "http")):
        return "exec cannot pass others on to a SOCKS proxy"
    try:
        tempfile.gettempdir()
    except OSError:
        return "no temporary folder can take the certificates for others. Set TMPDIR"
    return None


def _gateway(variable: str, api: str, url: str, shared: Mapping[str, object]) -> GatewaySettings:
    try:
        settings = GatewaySettings.model_validate({"type": "gateway", "api": api, "upstream": url})
    except ValidationError:
        raise Refusal(f"{variable} is not a URL that starts with https:// or http://") from None
    settings = settings.model_copy(update=shared)
    for _, mistake in settings.mistakes(variable, Config(None, Path(), {}, {})):
        raise Refusal(f"{variable} {mistake}")
    return settings
