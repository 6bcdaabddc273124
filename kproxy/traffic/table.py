"""Keeps the table `kproxy-traffic` in the kernel, and reads its sets."""

import struct
from functools import cached_property

from kproxy.backends import side_table
from kproxy.core.flows import Connection
from kproxy.core.net import Address, Family, Protocol
from kproxy.core.plan import Frontend
from kproxy.core.traffic import BYTES, Counts, Subject
from kproxy.netfilter import nf_tables
from kproxy.netfilter.nft.link import TableLink
from kproxy.traffic import rules


class Table(side_table.SideTable):
    """One family's table. One thread at a time may read it, beside the `Worker`."""

    def __init__(self, family: Family, *, fast_path: bool) -> None:
        super().__init__(family, side_table.TRAFFIC, "count of each endpoint's traffic")
        self._rules = rules.Rules(family, fast_path=fast_path)
        self._subject = struct.Struct(f"!{family.size}sB3xH2x{family.size}s")
        self._ends = struct.Struct("!" + f"{family.size}sH2x" * 2)

    def counts(self) -> Counts:
        counts = {}
        for measure, where in self._rules.counters.items() if self.chains else ():
            for key, packets, size in self._reader.counters(where.name):
                ip, protocol, port, endpoint = self._subject.unpack(key)
                endpoint = endpoint if any(endpoint) else b""
                subject = Subject(Frontend(ip, Protocol(protocol), port), endpoint, measure)
                counts[subject] = size if measure in BYTES else packets
        return counts

    def pending(self) -> dict[Connection, float]:
        """The TCP connections that have had no answer, with the seconds that each has waited."""
        ages = {}
        lifetimes = self._reader.lifetimes(self._rules.pending.name) if self.chains else {}
        for key, lifetime in lifetimes.items():
            if lifetime.left > side_table.ENDED_MILLISECONDS:
                client, client_port, ip, port = self._ends.unpack(key)
                ends = Address(client, client_port), Frontend(ip, Protocol.TCP, port)
                ages[Connection(*ends)] = rules.PENDING_SECONDS - lifetime.left / 1000
        return ages

    def _write(self) -> frozenset[str]:
        return self._declare(*self._rules.chains())

    @cached_property
    def _reader(self) -> TableLink:
        return TableLink(nf_tables.Connection(), self._family, self._name)
