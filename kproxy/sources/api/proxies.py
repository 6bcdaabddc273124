"""Chooses the HTTP proxy as Go's Kubernetes client does. Python's rules know no CIDRs."""

import ipaddress
from collections.abc import Mapping

from yarl import URL

from kproxy.errors import KproxyError
from kproxy.sources.api.kubeconfig import Cluster


def choose(cluster: Cluster, environ: Mapping[str, str]) -> str | None:
    server = URL(cluster.server)
    proxy, origin = cluster.proxy_url, "the kubeconfig's proxy-url"
    if not proxy:
        origin = f"{server.scheme.upper()}_PROXY"
        proxy = environ.get(origin) or environ.get(origin.lower(), "")
        exceptions = environ.get("NO_PROXY") or environ.get("no_proxy", "")
        entries = ["localhost", "127.0.0.0/8", "::1", *exceptions.lower().split(",")]
        if not proxy or any(_matches(entry.strip(), server) for entry in entries):
            return None
    try:
        url = URL(proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme in ("http", "https") and url.host and url.port:
            return str(url)
    except ValueError:
        pass
    raise KproxyError(f"{origin} is not an HTTP proxy; give http://HOST:PORT or https://HOST:PORT")


def _matches(entry: str, server: URL) -> bool:
    if entry == "*":
        return True
    if entry.startswith("[") or entry.count(":") == 1:
        entry = entry.removesuffix(f":{server.port}")  # with another port, it matches nothing
    host = server.host or ""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.removeprefix("*")
        return bool(domain) and (host == domain or host.endswith(f".{domain.removeprefix('.')}"))
