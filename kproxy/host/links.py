"""This node's network devices."""

from typing import NamedTuple

from kproxy.core.net import parse_ip
from kproxy.host import iproute


class Link(NamedTuple):
    """A network device."""

    name: str
    # Such as "veth" or "bridge". It is empty for hardware.
    kind: str
    # The index of the bridge or bond that it is a port of, if any.
    master: int | None
    ips: frozenset[bytes]


def links() -> dict[int, Link]:
    """Each device, by its index. It blocks, and raises `OSError` if it fails."""
    addresses = [
        (each["index"], parse_ip(each.get("IFA_LOCAL") or each.get("IFA_ADDRESS")))
        for each in iproute.dump(lambda routes: routes.get_addr())
    ]
    return {
        each["index"]: Link(
            each.get("IFLA_IFNAME"),
            each.get(("IFLA_LINKINFO", "IFLA_INFO_KIND")) or "",
            each.get("IFLA_MASTER"),
            frozenset(ip for index, ip in addresses if index == each["index"]),
        )
        for each in iproute.dump(lambda routes: routes.get_links())
    }
