"""Reads and edits the ClientIP clients in a table of ours, which otherwise only packets touch."""

import errno
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from hashlib import blake2b
from typing import TypeAlias

from kproxy.backends.nftables import pools
from kproxy.backends.nftables.layout import Layout, shard_of
from kproxy.core.net import Address, Family
from kproxy.core.pins import Pin, Pins, StickyPort
from kproxy.netfilter.nft.link import Lifetime, TableLink

# Layout 1 has sets of this name, whose keys are a client's address and an endpoint's ID.
_LAYOUT_1_SET, _LAYOUT_1_ID_SIZE = "affinity-", 8
_ATTEMPTS = 5

_Clients: TypeAlias = Mapping[bytes, Lifetime]


class PinReader:
    """Gives the pins in a table of this layout or an earlier one. It reads each map once."""

    def __init__(self, layout: Layout, link: TableLink) -> None:
        self._layout, self._link = layout, link
        self._maps: dict[str, dict[bytes, dict[bytes, Lifetime]]] = {}

    def __call__(self, sticky: StickyPort) -> Iterator[Pin]:
        is_current = self._layout.timeouts.name in self._sets
        for client, lifetime, endpoint in (*self._by_token(sticky), *self._in_layout_1(sticky)):
            # Earlier layouts left an element its first timeout when the Service's changed.
            longest = lifetime.timeout if is_current else 1000 * sticky.port.affinity_seconds
            age = max(min(lifetime.timeout, longest) - lifetime.left, 0) / 1000
            yield Pin(age, client, endpoint)

    @cached_property
    def _sets(self) -> set[str]:
        return set(self._link.sets())

    @cached_property
    def _layout_1_sets(self) -> list[str]:
        return [name for name in self._sets if name.startswith(_LAYOUT_1_SET)]

    def _by_token(self, sticky: StickyPort) -> Iterator[tuple[bytes, Lifetime, Address]]:
        layout, port_id = self._layout, pools.port_id(*sticky)
        found = self._clients(layout.sticky_clients(port_id).name, layout.client_suffix(port_id))
        if layout.family is Family.IPV6:
            # Layout 2 keeps IPv6 clients in shared maps, by their address XOR the port's ID.
            mixed = self._clients(f"sticky-clients-{shard_of(port_id):02}", b"")
            found = {**found, **{_xor(key, port_id): each for key, each in mixed.items()}}
        holders = pools.deal_tokens(sticky.port, sticky.endpoints()) if found else {}
        return (
            (c, each, holders[each.value]) for c, each in found.items() if each.value in holders
        )

    def _in_layout_1(self, sticky: StickyPort) -> Iterator[tuple[bytes, Lifetime, Address]]:
        owner = repr((*sticky.service, sticky.port.name, int(sticky.port.protocol)))
        for endpoint in sticky.endpoints() if self._layout_1_sets else ():
            suffix = blake2b(f"{owner}{endpoint}".encode(), digest_size=_LAYOUT_1_ID_SIZE).digest()
            for name in self._layout_1_sets:
                yield from ((*each, endpoint) for each in self._clients(name, suffix).items())

    def _clients(self, name: str, suffix: bytes) -> _Clients:
        """The elements whose key is a client's address and this suffix, by the address."""
        if name not in self._maps:
            size, self._maps[name] = self._layout.family.size, defaultdict(dict)
            for key, lifetime in self._link.lifetimes(name).items() if name in self._sets else ():
                self._maps[name][key[size:]][key[:size]] = lifetime
        return self._maps[name].get(suffix, {})


def write_pins(layout: Layout, link: TableLink, pins: Pins) -> None:
    """Pin each client for the rest of its timeout, in place of any pin that it has."""
    maps: dict[str, dict[bytes, Lifetime]] = defaultdict(dict)
    for sticky, some in pins:
        port_id, timeout = pools.port_id(*sticky), 1000 * sticky.port.affinity_seconds
        tokens = {e: t for t, e in pools.deal_tokens(sticky.port, sticky.endpoints()).items()}
        clients, suffix = maps[layout.sticky_clients(port_id).name], layout.client_suffix(port_id)
        for age, client, endpoint in some:
            clients[client + suffix] = Lifetime(
                timeout, timeout - int(1000 * age), tokens[endpoint]
            )
    for name, clients in maps.items():
        _edit(link, name, partial(lambda new, _: new, clients))


@contextmanager
def changing_timeouts(
    layout: Layout, link: TableLink, ports: Iterable[StickyPort]
) -> Iterator[None]:
    """Give these ports' clients their port's timeout. The block commits the rules that have it.

    An element tells how long ago it was renewed only if the rule had the element's own timeout. So
    the clients are edited before the new rules can renew any.
    """
    maps: dict[str, dict[bytes, int]] = defaultdict(dict)
    for sticky in ports:
        port_id = pools.port_id(*sticky)
        timeouts = maps[layout.sticky_clients(port_id).name]
        timeouts[layout.client_suffix(port_id)] = 1000 * sticky.port.affinity_seconds

    def retimed(timeouts: dict[bytes, int], just_seen: bool, found: _Clients) -> _Clients:
        changed = {}
        for key, old in found.items():
            timeout = timeouts.get(key[layout.family.size :])
            if timeout and (old.timeout != timeout or old.left > timeout):
                age = 0 if just_seen else max(old.timeout - old.left, 0)
                changed[key] = Lifetime(timeout, timeout - age, old.value)
        return changed

    for name, timeouts in maps.items():
        _edit(link, name, partial(retimed, timeouts, False))
    yield
    # Until the commit, the old rules went on adding and renewing clients with the old timeout.
    for name, timeouts in maps.items():
        _edit(link, name, partial(retimed, timeouts, True))


def _edit(link: TableLink, name: str, changes: Callable[[_Clients], _Clients]) -> None:
    """Read a map and write changes to it; again, if a packet gave a client a token in between."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        found = link.lifetimes(name)
        try:
            link.replace_expiring(name, found, changes(found))
        except OSError as error:
            if not attempts_left or error.errno not in (errno.EBUSY, errno.EEXIST):
                raise
        else:
            return


def _xor(one: bytes, other: bytes) -> bytes:
    return (int.from_bytes(one) ^ int.from_bytes(other)).to_bytes(len(one))
