"""The variables that lead the command's calls to `exec`."""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from spend_watchdog.exec.hosts import Host
from spend_watchdog.sources.base.port import LOOPBACK
from spend_watchdog.sources.gateway import GatewaySettings


def base_url(settings: GatewaySettings, port: int) -> str:
    versioned = settings.dialect == "openai" and urlsplit(settings.base_url).path
    return f"http://{LOOPBACK}:{port}/v1" if versioned else f"http://{LOOPBACK}:{port}"


def users_proxy(scheme: str, environment: Mapping[str, str]) -> str:
    return _either_case(f"{scheme}_proxy", environment) or _either_case("all_proxy", environment)


def round_users_proxy(environment: Mapping[str, str]) -> dict[str, str]:
    """A proxy elsewhere cannot reach the gateways on this host's loopback. They go through it instead."""
    direct = _either_case("no_proxy", environment)
    if not users_proxy("http", environment) or direct == "*":
        return {}
    return _both_cases("no_proxy", f"{direct},{LOOPBACK}" if direct else LOOPBACK)


def through_proxy(url: str, hosts: Sequence[Host], environment: Mapping[str, str]) -> dict[str, str]:
    """The user's own proxy and NO_PROXY still apply, since the proxy at `url` obeys them on the way out."""
    direct = dict.fromkeys([*re.findall(r"[^,\s]+", _either_case("no_proxy", environment)), "localhost", LOOPBACK])
    variables = _both_cases("https_proxy", url)
    variables |= _both_cases("no_proxy", ",".join(entry for entry in direct if not _exempts(entry, hosts)))
    if users_proxy("http", environment):  # Or it would get the requests that the dropped entries kept from it.
        variables |= _both_cases("http_proxy", url)
    return variables | {"NODE_USE_ENV_PROXY": "1"}  # Without it, Node's own fetch ignores all of these.


def exempt_names(environment: Mapping[str, str]) -> list[str]:
    """The whole names and IPv4 addresses in NO_PROXY, less those that `exec` itself puts there."""
    entries = re.findall(r"[^,\s]+", _either_case("no_proxy", environment).lower())
    names = (match[1] for entry in entries if (match := re.fullmatch(r"(\w[\w.-]*)(:\d+)?", entry)))
    return [name for name in names if name not in ("localhost", LOOPBACK)]


def _exempts(entry: str, hosts: Sequence[Host]) -> bool:
    """Whether a NO_PROXY entry could take a metered host round the proxy. Some clients match any end of a name."""
    end = re.sub(r":\d+$", "", entry.lower().rpartition("://")[2]).strip("*.")
    return any(host.domain.endswith(end) or host.covers(Host(end, host.port)) for host in hosts)


def _either_case(name: str, environment: Mapping[str, str]) -> str:
    return environment.get(name) or environment.get(name.upper(), "")


def _both_cases(name: str, value: str) -> dict[str, str]:
    return {name: value, name.upper(): value}
