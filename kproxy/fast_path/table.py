"""The table `kproxy-fast-path`, which is the same in both modes."""

import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from kproxy.backends import labels, side_table
from kproxy.core.flows import Connection
from kproxy.core.net import Address, Family, Protocol, format_ip
from kproxy.core.plan import OFFLOAD_LABEL, Frontend
from kproxy.host.sysctls import read_sysctl
from kproxy.netfilter import nf_tables
from kproxy.netfilter.nft.link import TableLink
from kproxy.netfilter.nft.objects import IP, NUMBER, Chain, Field, hook

# A connection is long once it has had this many packets, and is still open this much later.
LONG_PACKETS, LONG_SECONDS = 100, 1
# These bound the daemon's work. A connection that finds no room is noted by a later packet.
_CANDIDATES, _CANDIDATE_SECONDS = 4096, 3
_FLOWTABLE = "flows"
# The chain comes after the firewalls, so that only a packet which they accept can offload.
_PRIORITY = 1000


def why_unsupported() -> str:
    """Why this kernel can have no fast path. It is empty if it can. Conntrack must be loaded."""
    # The setting came with Linux 5.14. Before that, a connection that left a flowtable had only two
    # minutes left in conntrack, so an idle one was lost.
    if read_sysctl("net/netfilter/nf_flowtable_tcp_timeout") is None:
        return "this kernel has no flowtables (CONFIG_NF_FLOW_TABLE), or is older than Linux 5.14"
    return ""


class Table(side_table.SideTable):
    """One family's table. One thread at a time may read it, beside the `Worker`."""

    def __init__(self, family: Family) -> None:
        super().__init__(family, side_table.FAST_PATH, "fast path")
        ip = Field(f"{IP[family]} daddr", family.size, format_ip)
        port, device = (Field(name, 4, bytes.hex) for name in ("tcp dport", "iif"))
        # nft can name five fields of a key, so each protocol has a set for each side of the node.
        self._noted = {
            protocol: [
                side_table.filled_by_packets(
                    f"{protocol}-{side}", ip, port, ip, port, device, size=_CANDIDATES
                )
                for side in ("in", "out")
            ]
            for protocol in (Protocol.TCP, Protocol.UDP)
        }
        self._key = struct.Struct("!" + f"{family.size}sH2x" * 2 + "4s")
        # The index and name of each hooked device. A pod's name can come back with a new device.
        self._hooked: set[tuple[int, str]] = set()

    def candidates(self) -> dict[Connection, set[int]]:
        """The long connections, each with the indexes of its devices.

        A flowtable sends replies back by the device on which the client's packets arrive. So a
        connection counts only if its packets have left by the same devices that they came by.
        """
        found: dict[Connection, set[int]] = {}
        for protocol, sets in self._noted.items():
            inward, outward = (self._devices(where.name, protocol) for where in sets)
            found |= {each: used for each, used in inward.items() if used == outward.get(each)}
        return found

    def hook(self, names: Iterable[str]) -> None:
        """Add devices to the flowtable. The kernel takes out one that goes."""
        present = {name: index for index, name in socket.if_nameindex()}
        self._hooked &= {(index, name) for name, index in present.items()}
        for name in names:
            if name in present and (present[name], name) not in self._hooked:
                # Each has its own commit, as one that has just gone would fail the others.
                with suppress(FileNotFoundError):
                    self._connection.commit([self._link.add_to_flowtable(_FLOWTABLE, [name])])
                    self._hooked.add((present[name], name))

    def close(self) -> None:
        """Without the daemon, nothing could bring a connection back from the flowtable."""
        if self.chains:
            with suppress(OSError):
                self._link.delete_table()

    def _devices(self, name: str, protocol: Protocol) -> dict[Connection, set[int]]:
        devices: dict[Connection, set[int]] = {}
        for key, lifetime in self._reader.lifetimes(name).items():
            if lifetime.age_seconds >= LONG_SECONDS:
                client, client_port, ip, port, index = self._key.unpack(key)
                connection = Connection(Address(client, client_port), Frontend(ip, protocol, port))
                devices.setdefault(connection, set()).update(NUMBER.unpack(index))
        return devices

    def _write(self) -> frozenset[str]:
        self._connection.commit(
            [*self._link.create(()), self._link.add_to_flowtable(_FLOWTABLE, ())]
        )
        written = self._declare(self._chain())
        hooked, self._hooked = self._hooked, set()
        self.hook(name for _, name in hooked)
        return written

    def _chain(self) -> Chain:
        ends = " . ".join(
            f"ct original {IP[self._family]} {end}addr . ct original proto-{side}"
            for end, side in (("s", "src"), ("d", "dst"))
        )
        timeout = f"timeout {_CANDIDATE_SECONDS}s"
        notes = (
            f"ct protocol {protocol} ct status assured "
            f"add @{inward.name} {{ {ends} . iif {timeout} }} "
            f"add @{outward.name} {{ {ends} . oif {timeout} }}"
            for protocol, (inward, outward) in self._noted.items()
        )
        rules = (
            f"ct packets < {LONG_PACKETS} accept",
            f"ct label {labels.CHECKED} accept",
            # An ICMP error has its connection's entry too, but may have come by another device.
            "ct state related accept",
            f"ct label {OFFLOAD_LABEL} flow add @{_FLOWTABLE}",
            f"ct label {labels.JUDGED} accept",
            *notes,
        )
        used = tuple(where for sets in self._noted.values() for where in sets)
        return Chain("forward", rules, hook("filter", "forward", _PRIORITY), used)

    @cached_property
    def _reader(self) -> TableLink:
        return TableLink(nf_tables.Connection(), self._family, self._name)
