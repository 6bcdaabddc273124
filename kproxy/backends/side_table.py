"""A table whose rules depend on no Service, and which stands beside those of either mode."""

import logging
import time
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from functools import cached_property

from kproxy.backends.base import SupportingRules
from kproxy.core.applied import Applied
from kproxy.core.net import Family
from kproxy.errors import KproxyError
from kproxy.netfilter import nf_tables
from kproxy.netfilter.nft.declare import Wanted, declare
from kproxy.netfilter.nft.library import Library
from kproxy.netfilter.nft.link import TableLink
from kproxy.netfilter.nft.objects import IP, Chain, Field, Set

log = logging.getLogger(__name__)

NAMES = HEALTH, TRAFFIC, FAST_PATH = "kproxy-health", "kproxy-traffic", "kproxy-fast-path"
# An element is given this long to live in place of being deleted. Before Linux 6.5, and the stable
# releases of that time, `delete` never frees one.
ENDED_MILLISECONDS = 20
# An idle counter lasts this long, in nft's syntax. One that expires and is made again between two
# reads loses its count, so this is no period that a cron job has.
COUNTER_TIMEOUT = "7m17s"
_CHECK_SECONDS = 10


class SideTable(SupportingRules, ABC):
    """One family's table. Methods that write to it run on the `Worker`."""

    def __init__(self, family: Family, name: str, purpose: str) -> None:
        self._family, self._name, self._purpose = family, name, purpose
        self._checked_at, self._last_error = 0.0, ""
        # The names of the chains whose rules are in the kernel.
        self.chains: frozenset[str] = frozenset()

    def update(self, applied: Applied, *, thoroughly: bool) -> bool:
        """Write the table after the first sync, and again after a flush."""
        if thoroughly or (self.chains and time.monotonic() > self._checked_at + _CHECK_SECONDS):
            self._checked_at = time.monotonic()
            try:
                if not (self.chains and self._is_whole()):
                    self.install()
            except (KproxyError, OSError) as error:
                if str(error) != self._last_error:
                    text = "no %s %s, which needs nftables: %s"
                    log.warning(text, self._family, self._purpose, error)
                self._last_error = str(error)
        return False

    def install(self) -> None:
        """Replace whatever an earlier daemon has left. Raises `KproxyError` or `OSError`."""
        self._link.delete_table()
        self.chains = self._write()

    @abstractmethod
    def _write(self) -> frozenset[str]:
        """Declare the chains; return the names of those that have rules."""

    @cached_property
    def _connection(self) -> nf_tables.Connection:
        return nf_tables.Connection()

    @cached_property
    def _link(self) -> TableLink:
        return TableLink(self._connection, self._family, self._name)

    @cached_property
    def _library(self) -> Library:
        return Library()

    def _is_whole(self) -> bool:
        return all((found := self._link.chain(name)) and found.rules for name in self.chains)

    def _declare(self, *chains: Chain) -> frozenset[str]:
        table = f"{IP[self._family]} {self._name}"
        declare(self._library, table, [Wanted(each) for each in chains])
        return frozenset(chain.name for chain in chains)


def remove(name: str) -> bool:
    """Delete the table of each family; return whether there was any."""
    with suppress(OSError), closing(nf_tables.Connection()) as connection:
        return sum(connection.delete_table(family, name) for family in Family) > 0
    return False


def filled_by_packets(name: str, *key: Field, size: int = 1 << 16) -> Set:
    """The kernel allocates nothing ahead for a set whose size is a multiple of the default."""
    return Set(name, key, expires=True, dynamic_size=size)


def unreachable(family: Family) -> str:
    """Matches an ICMP error that says that the destination cannot be reached."""
    if family is Family.IPV4:
        return "icmp type destination-unreachable icmp code != frag-needed"
    return "icmpv6 type destination-unreachable"
