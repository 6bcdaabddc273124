"""Keeps the table `kproxy-health` in the kernel, and reads and writes its sets."""

import logging
import struct
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from kproxy.backends import side_table
from kproxy.config.settings import EndpointHealthMode
from kproxy.core.flows import Connection
from kproxy.core.net import Address, Family, Protocol
from kproxy.core.plan import Frontend
from kproxy.endpoint_health import rules
from kproxy.errors import KproxyError
from kproxy.netfilter import nf_tables
from kproxy.netfilter.nft.link import Lifetime, TableLink

log = logging.getLogger(__name__)

# One read takes no more waiting connections than this, however large a flood is.
MAX_WAITING = 2048
_GUESSES = 8
_KEEPALIVE_MILLISECONDS = 30_000


class Attempt(NamedTuple):
    """A connection, and the address of an endpoint that it was sent to."""

    connection: Connection
    endpoint_ip: bytes


class Table(side_table.SideTable):
    """One family's table. Methods that write to it run on the `Worker`."""

    def __init__(self, family: Family, level: EndpointHealthMode) -> None:
        super().__init__(family, side_table.HEALTH, "endpoint health")
        self._level, self._rules = level, rules.Rules(family, level)

    def reader(self) -> "Reader":
        return Reader(self._family, self._rules)

    def close(self) -> None:
        """Let refusals through at once, as nobody will pass them on."""
        if self.chains:
            with suppress(OSError):
                self._connection.commit([self._link.empty(self._rules.heartbeat.name)])

    def mark_retrying(self, connections: Iterable[Connection]) -> None:
        """Have these clients avoid the failing endpoints of the frontends that they asked for."""
        name, whole = self._rules.retrying.name, 1000 * rules.RETRYING_SECONDS
        keys = {each.client.ip + _packed(each.destination) for each in connections}
        # A commit restarts other programs' reads of the ruleset, so none is made without need.
        found = {key: self._link.lifetime(name, key) for key in keys}
        due = [key for key, lifetime in found.items() if not lifetime or lifetime.left < whole / 2]
        self._link.replace_expiring(name, {}, dict.fromkeys(due, Lifetime(whole, whole)))

    def add_keepalives(self, sequence_numbers: Iterable[int]) -> None:
        """Make a keepalive of each bare ACK with one of these, on a connection under check."""
        whole = _KEEPALIVE_MILLISECONDS
        elements = {
            number.to_bytes(4): Lifetime(whole, whole, ((number - 1) % 2**32).to_bytes(4))
            for number in sequence_numbers
        }
        self._link.replace_expiring(self._rules.keepalives.name, {}, elements)

    def _write(self) -> frozenset[str]:
        written = self._declare(*self._rules.chains()) - {rules.REFUSAL, rules.KEEPALIVE}
        for chain in self._rules.optional_chains() if self._level.retries else ():
            try:
                written |= self._declare(chain)
            except KproxyError as error:
                text = "%s endpoint health does without its chain %s: %s"
                log.warning(text, self._family, chain.name, error)
        return written


class Reader:
    """Reads the table's sets, for one thread at a time. No read waits for a commit."""

    def __init__(self, family: Family, table_rules: rules.Rules) -> None:
        self._family, self._rules = family, table_rules
        # By an endpoint's address, the frontends for which it refused at the last read of all.
        self._refusing: dict[bytes, set[Frontend]] = {}
        self._attempt = struct.Struct("!" + f"{family.size}sH2x" * 2 + f"{family.size}s")

    def waiting(self, protocol: Protocol) -> tuple[dict[Attempt, float], bool]:
        """Unanswered attempts with their ages in seconds, and whether those are all."""
        where = self._rules.waiting_tcp if protocol is Protocol.TCP else self._rules.waiting_dns
        found = self._link.lifetimes(where.name, most=MAX_WAITING)
        ages = {
            self._attempt_of(key, protocol): lifetime.age_seconds
            for key, lifetime in found.items()
            if lifetime.left > side_table.ENDED_MILLISECONDS
        }
        return ages, len(found) < MAX_WAITING

    def refused(
        self, pairs: Collection[tuple[Address, bytes]]
    ) -> dict[tuple[Address, bytes], Connection]:
        """The connection of each client that an endpoint at this address has just refused."""
        name, found = self._rules.refused.name, {}
        # Reading the whole set for each refusal would cost by the square of their rate.
        for client, ip in pairs:
            for frontend in islice(self._refusing.get(ip, ()), _GUESSES):
                if self._link.lifetime(name, _packed(client) + _packed(frontend) + ip):
                    found[client, ip] = Connection(client, frontend)
                    break
        if any(pair not in found for pair in pairs):
            self._refusing = {}
            for key in self._link.lifetimes(name):
                connection, ip = self._attempt_of(key, Protocol.TCP)
                found[connection.client, ip] = connection
                self._refusing.setdefault(ip, set()).add(connection.destination)
        return found

    def makes_keepalive_of(self, sequence_number: int) -> bool:
        name = self._rules.keepalives.name
        return self._link.lifetime(name, sequence_number.to_bytes(4)) is not None

    def last_answer(self, protocol: Protocol, endpoint: Address) -> float | None:
        """The seconds since the endpoint answered any client, if that was within a minute."""
        key = _packed(endpoint) + bytes((protocol, 0, 0, 0))
        lifetime = self._link.lifetime(self._rules.answering.name, key)
        return lifetime.age_seconds if lifetime else None

    def has_answered(self, protocol: Protocol, endpoint: Address, client: bytes) -> bool:
        """Whether it has answered this client lately. That is known only at the level `eject`."""
        key = client + _packed(endpoint) + bytes((protocol, 0, 0, 0))
        return self._link.lifetime(self._rules.answered.name, key) is not None

    @cached_property
    def _link(self) -> TableLink:
        return TableLink(nf_tables.Connection(), self._family, side_table.HEALTH)

    def _attempt_of(self, key: bytes, protocol: Protocol) -> Attempt:
        client, client_port, ip, port, endpoint = self._attempt.unpack(key)
        connection = Connection(Address(client, client_port), Frontend(ip, protocol, port))
        return Attempt(connection, endpoint)


def _packed(address: Address | Frontend) -> bytes:
    return address.ip + struct.pack("!H2x", address.port)
