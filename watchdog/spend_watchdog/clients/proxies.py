"""Which proxy an aiohttp client should use."""

from urllib.request import getproxies, proxy_bypass

from yarl import URL

from spend_watchdog.core.errors import Failure


def proxy_for(url: URL) -> URL | None:
    """The user's own HTTP proxy for this URL, going by the environment. Raises Failure."""
    if url.host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = getproxies()
    if not (named := proxies.get(url.scheme) or proxies.get("all")):
        return None
    try:
        proxy = URL(named if "://" in named else f"http://{named}")
    except ValueError:  # Its text may quote the password.
        raise Failure(f"the proxy for {url.scheme} is not a URL. In a password, write # / ? as %23 %2F %3F") from None
    # An ALL_PROXY is often for SOCKS, which aiohttp does not speak.
    return proxy if url.scheme in proxies or proxy.scheme in ("http", "https") else None
