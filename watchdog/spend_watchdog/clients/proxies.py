"""Which proxy an aiohttp client should use."""

from urllib.request import getproxies, proxy_bypass

from yarl import URL


def proxy_for(url: URL) -> URL | None:
    """The user's own HTTP proxy for this URL, going by the environment."""
    if url.host in ("localhost", "127.0.0.1", "::1") or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = getproxies()
    if not (named := proxies.get(url.scheme) or proxies.get("all")):
        return None
    proxy = URL(named if "://" in named else f"http://{named}")
    # An ALL_PROXY is often for SOCKS, which aiohttp does not speak.
    return proxy if url.scheme in proxies or proxy.scheme in ("http", "https") else None
