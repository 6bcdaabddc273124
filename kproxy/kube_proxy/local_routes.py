"""kproxy's local routes. One makes the node accept an address that no interface has."""

from collections.abc import Iterable, Mapping
from typing import Any

from kproxy.core.net import Family, format_ip, parse_ip
from kproxy.host import iproute

# A number that no routing daemon uses: `ip route show table local proto 107` lists ours.
_PROTOCOL = 107
_LOCAL_TABLE, _HOST_SCOPE, _LOOPBACK_INDEX = 255, 254, 1
# This metric puts our route behind the kernel's own, while an interface still has the address.
_METRIC = 1


def listed() -> set[bytes]:
    routes = iproute.dump(lambda routes: routes.get_routes(table=_LOCAL_TABLE, proto=_PROTOCOL))
    return {parse_ip(route.get("RTA_DST")) for route in routes}


def add(ips: Iterable[bytes], sources: Mapping[Family, bytes]) -> None:
    """Make the addresses local. The node's connections to them then come from `sources`."""

    def run(routes: Any) -> None:
        for ip in ips:
            source = sources.get(Family.of(ip))
            preferred = {"prefsrc": format_ip(source)} if source else {}
            routes.route("replace", **_route(ip), **preferred)

    iproute.request(run)


def delete(ips: Iterable[bytes]) -> None:
    iproute.request(lambda routes: [routes.route("del", **_route(ip)) for ip in ips])


def _route(ip: bytes) -> dict[str, object]:
    return {
        "family": Family.of(ip).socket_family,
        "type": "local",
        "dst": f"{format_ip(ip)}/{8 * len(ip)}",
        "oif": _LOOPBACK_INDEX,
        "table": _LOCAL_TABLE,
        "proto": _PROTOCOL,
        "scope": _HOST_SCOPE,
        "priority": _METRIC,
    }
