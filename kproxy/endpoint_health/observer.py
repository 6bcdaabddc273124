"""A small nftables table that records which endpoints answer real traffic, and which do not.

It is the same in both modes, is separate from the Services' rules, and never drops or changes a
packet. It uses conntrack's addresses, which are the same at every stage of NAT and in both
directions.
"""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from kproxy.backends.base import SupportingRules
from kproxy.core import ejection
from kproxy.core.applied import Applied
from kproxy.core.ejection import EndpointHealth, Silence
from kproxy.core.net import Address, Family, format_ip
from kproxy.errors import KproxyError
from kproxy.netfilter import nf_tables
from kproxy.netfilter.nft.declare import Wanted, declare
from kproxy.netfilter.nft.library import Library
from kproxy.netfilter.nft.link import Lifetime, TableLink
from kproxy.netfilter.nft.objects import IP, NUMBER, Chain, Field, Set

log = logging.getLogger(__name__)

TABLE = "kproxy-health"
# A client's entry expires after this long, so one that is never answered causes a probe this often.
_WAITING_SECONDS = 30
_ANSWERED_SECONDS, _CLIENT_SECONDS = 10, 60
_SET_SIZE = 65535
# More unanswered clients than this is a flood, during which nothing new is ejected.
MAX_WAITING = 2048


class Waiting(NamedTuple):
    """A client that an endpoint has left unanswered."""

    client: bytes
    endpoint: bytes
    protocol: int


class Observer(SupportingRules):
    """One family's table. Its methods block, and any thread may call them."""

    def __init__(self, family: Family) -> None:
        self._family, self._ip = family, IP[family]
        self._connection = nf_tables.Connection()
        self._link, self._lock = TableLink(self._connection, family, TABLE), threading.Lock()
        address = Field(f"{self._ip} daddr", family.size, format_ip)
        protocol, port, number = (
            Field(name, 4, bytes.hex) for name in ("meta l4proto", "udp sport", "meta mark")
        )
        # This set is small, because every poll walks all of its buckets.
        self._waiting = Set(
            "waiting", (address, address, protocol), expires=True, dynamic_size=2 * MAX_WAITING
        )
        self._clients, self._answered, self._udp_ports, self._overflow = (
            Set(name, key, expires=True, dynamic_size=_SET_SIZE)
            for name, key in (
                ("answered-clients", (address, address, protocol)),
                ("answered", (address,)),
                ("udp-ports", (address, port)),
                ("overflow", (address,)),
            )
        )
        # This set hands the findings to the next daemon. An element is an address and the Unix time
        # since which it is silent, or 0 if it answers.
        self._findings = Set("findings", (address, number), expires=True)
        self._saved = EndpointHealth()
        # This stays None on a kernel where the table cannot be written.
        self._checked_at: float | None = None

    def update(self, applied: Applied, *, thoroughly: bool) -> bool:
        """Write the table again after a flush, and keep the findings in it from expiring."""
        if self._checked_at is None:
            return False
        if thoroughly or time.monotonic() > self._checked_at + ejection.RENEW_SECONDS:
            self._checked_at = time.monotonic()
            try:
                self.install()
                if self._saved.silent:
                    self.save(self._saved)
            except (KproxyError, OSError) as error:
                log.warning("cannot follow the health of %s endpoints: %s", self._family, error)
        return False

    def install(self) -> None:
        """Write the table, unless it is there. Raises `KproxyError` or `OSError`."""
        with self._lock:
            wanted = list(self._chains())
            stored = (self._link.chain(chain.name) for chain in wanted)
            if [each and len(each.rules) for each in stored] != [len(c.rules) for c in wanted]:
                declare(Library(), f"{self._ip} {TABLE}", [Wanted(chain) for chain in wanted])
        self._checked_at = time.monotonic()

    def waiting(self) -> dict[Waiting, float]:
        """Each unanswered client, with the seconds since its oldest unanswered packet."""
        size = self._family.size
        with self._lock:
            found = self._link.lifetimes(self._waiting.name)
        return {
            Waiting(key[:size], key[size:-4], key[-4]): lifetime.age_seconds
            for key, lifetime in found.items()
        }

    def last_answers(self, endpoints: Iterable[bytes]) -> dict[bytes, float]:
        """The seconds since each last answered any client, if that was lately."""
        with self._lock:
            found = {ip: self._link.lifetime(self._answered.name, ip) for ip in endpoints}
        return {ip: lifetime.age_seconds for ip, lifetime in found.items() if lifetime}

    def has_answered(self, waiting: Iterable[Waiting]) -> bool:
        """Whether any of these clients was answered by the same endpoint in the last minute."""
        with self._lock:
            keys = (
                each.client + each.endpoint + bytes((each.protocol, 0, 0, 0)) for each in waiting
            )
            return any(self._link.lifetime(self._clients.name, key) for key in keys)

    def answers_udp(self, endpoints: Iterable[Address]) -> bool:
        """Whether any of these UDP ports has answered in the last minute."""
        with self._lock:
            keys = (each.ip + each.port.to_bytes(2) + bytes(2) for each in endpoints)
            return any(self._link.lifetime(self._udp_ports.name, key) for key in keys)

    def overflowed(self) -> bool:
        """Whether an answer went unrecorded lately, so that `last_answers` may have gaps."""
        with self._lock:
            return bool(self._link.lifetimes(self._overflow.name))

    def forget_waiting(self) -> None:
        """Empty the set of waiting clients, so that old entries do not hide new waits."""
        with self._lock:
            self._connection.commit([self._link.empty(self._waiting.name)])

    def save(self, health: EndpointHealth) -> None:
        """Store the findings in the kernel for the next daemon. They expire with the ejections."""
        self._saved = health
        since = dict.fromkeys(health.answering, 0) | {i: s.since for i, s in health.silent.items()}
        lifetime = Lifetime(1000 * ejection.LEASE_SECONDS, 1000 * ejection.LEASE_SECONDS)
        elements = {ip + NUMBER.pack(when): lifetime for ip, when in since.items()}
        name = self._findings.name
        with self._lock:
            self._connection.commit(
                [self._link.empty(name), *self._link.put_expiring(name, elements)]
            )

    def load(self) -> EndpointHealth:
        with self._lock:
            keys = self._link.lifetimes(self._findings.name)
        since = {key[:-4]: NUMBER.unpack(key[-4:])[0] for key in keys}
        cause = "it was silent before kproxy restarted"
        self._saved = EndpointHealth(
            {ip: Silence(when, cause) for ip, when in since.items() if when},
            frozenset(ip for ip, when in since.items() if not when),
        )
        return self._saved

    def _chains(self) -> Iterator[Chain]:
        endpoint = f"ct reply {self._ip} saddr"
        pair = f"ct original {self._ip} saddr . {endpoint} . meta l4proto"
        nobody = f"{self._ip} daddr & {format_ip(bytes(self._family.size))}"
        # `add` leaves an element as it is, so its age is that of the oldest unanswered packet.
        wait = f"add @waiting {{ {pair} timeout {_WAITING_SECONDS}s }}"
        yield Chain(
            "answer",
            (
                f"delete @waiting {{ {pair} }}",
                f"update @answered-clients {{ {pair} timeout {_CLIENT_SECONDS}s }}",
                f"update @udp-ports {{ {endpoint} . udp sport timeout {_CLIENT_SECONDS}s }}",
                f"update @answered {{ {endpoint} timeout {_ANSWERED_SECONDS}s }} return",
                f"update @overflow {{ {nobody} timeout {_ANSWERED_SECONDS}s }}",
            ),
            sets=(
                self._waiting,
                self._clients,
                self._answered,
                self._udp_ports,
                self._overflow,
                self._findings,
            ),
        )
        rules = (
            # An ICMP error is no answer, as it may come from any router on the way.
            "ct state related return",
            "ct direction reply goto answer",
            f"ct state new {wait} return",
            f"meta l4proto udp {wait}",
        )
        yield Chain("observe", rules, sets=(self._waiting,))
        # A TCP connection is observed only until its handshake makes it assured. UDP has no
        # handshake, so a UDP flow is always observed.
        early = (
            "ct status & (assured | dnat) == dnat goto observe",
            "meta l4proto udp ct status dnat goto observe",
        )
        # The chains run after DNAT but before routing, so that they see packets that have no route.
        for hook in ("prerouting", "output"):
            yield Chain(hook, early, f"type filter hook {hook} priority -50; policy accept;")


def remove_tables() -> bool:
    """Delete the table of each family; return whether there was any."""
    with suppress(OSError), closing(nf_tables.Connection()) as connection:
        return sum(connection.delete_table(family, TABLE) for family in Family) > 0
    return False
