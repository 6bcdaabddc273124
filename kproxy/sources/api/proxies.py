"""Chooses the proxy as Go's Kubernetes client does. libcurl's NO_PROXY knows no ports or `*.`."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from kproxy.errors import KproxyError
from kproxy.sources.api.kubeconfig import Cluster
from kproxy.sources.api.urls import ServerUrl, ascii_host

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


def choose(cluster: Cluster, environ: Mapping[str, str]) -> str | None:
    server = ServerUrl.parse(cluster.server)
    proxy, origin = cluster.proxy_url, "the kubeconfig's proxy-url"
    if not proxy:
        origin = f"{server.scheme.upper()}_PROXY"
        proxy = environ.get(origin) or environ.get(origin.lower(), "")
        exceptions = environ.get("NO_PROXY") or environ.get("no_proxy", "")
        entries = ["localhost", "127.0.0.0/8", "::1", *exceptions.lower().split(",")]
        if not proxy or any(_matches(entry.strip(), server) for entry in entries):
            return None
    try:
        return _proxy_url(proxy)
    except (KeyError, ValueError):
        raise KproxyError(
            f"{origin} is not a proxy's address; give http, https or socks5://HOST:PORT"
        ) from None


def _proxy_url(proxy: str) -> str:
    url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    default_port = _DEFAULT_PORTS[url.scheme]
    # In Go a SOCKS proxy always resolves the server's name, which libcurl calls socks5h.
    scheme = "socks5h" if url.scheme == "socks5" else url.scheme
    address = ServerUrl(scheme, ascii_host(url.hostname or ""), url.port or default_port, "")
    user, at, _ = url.netloc.rpartition("@")
    return f"{scheme}://{user}{at}{address.host_and_port}"


def _matches(entry: str, server: ServerUrl) -> bool:
    if entry == "*":
        return True
    if entry.startswith("[") or entry.count(":") == 1:
        entry = entry.removesuffix(f":{server.port}")  # with another port, it matches nothing
    host = server.host
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.removeprefix("*")
        return bool(domain) and (host == domain or host.endswith(f".{domain.removeprefix('.')}"))
