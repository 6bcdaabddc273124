"""This node's Linux bridges."""

import os

import pyroute2

from kproxy.core.net import parse_ip


def bridges() -> dict[str, list[bytes]]:
    """The addresses of each, by name. Must not be called on an event loop."""
    try:
        with pyroute2.IPRoute(groups=0) as routes:
            names = {
                link["index"]: link.get("IFLA_IFNAME")
                for link in routes.get_links()
                if link.get(("IFLA_LINKINFO", "IFLA_INFO_KIND")) == "bridge"
            }
            found: dict[str, list[bytes]] = {name: [] for name in names.values()}
            for entry in routes.get_addr():
                if entry["index"] in names:
                    found[names[entry["index"]]].append(parse_ip(entry.get("IFA_ADDRESS")))
    except pyroute2.NetlinkError as error:
        raise OSError(error.code, os.strerror(error.code)) from error
    return found
