"""What the fast path needs to know about the devices that a connection crosses."""

import socket
import time

from kproxy.host.links import Link, links

# The kinds of device by which a node reaches its pods.
_POD_KINDS = ("veth", "netkit", "bridge", "tun")
# A device can join a bridge, or get an address, while the list of devices stays the same.
_REREAD_SECONDS = 30


class Devices:
    """The node's devices, for one thread at a time. Methods take the index of a known one."""

    def __init__(self) -> None:
        self._links: dict[int, Link] = {}
        self._read_at = 0.0
        self._node_ip: bytes | None = None

    def refresh(self, node_ip: bytes | None) -> None:
        self._node_ip = node_ip
        names = {index: link.name for index, link in self._links.items()}
        is_old = time.monotonic() > self._read_at + _REREAD_SECONDS
        if is_old or names != dict(socket.if_nameindex()):
            self._links, self._read_at = links(), time.monotonic()

    def can_offload(self, indexes: set[int]) -> bool:
        """A connection within one bridge is not routed, though netfilter sees it as forwarded."""
        if not indexes <= self._links.keys():
            return False
        return [self._links[index].kind for index in indexes] != ["bridge"]

    def leads_to_pods(self, index: int) -> bool:
        """On a node that is a container, only its address tells the uplink from a pod's link."""
        link = self._links[index]
        return link.kind in _POD_KINDS and self._node_ip not in link.ips

    def to_hook(self, index: int) -> set[str]:
        """The device's name and, for the pods' bridge, its ports' names.

        br_netfilter translates a packet before the bridge itself sees it, so only a port's hook can
        recognise it. A flow through a port keeps its next hop's MAC address, so an uplink's ports
        are left out: a router's can change, and a pod's cannot.
        """
        ports = self._links.values() if self.leads_to_pods(index) else ()
        names = {port.name for port in ports if port.master == index and port.kind == "veth"}
        return {self._links[index].name, *names}
