"""Compares and edits sorted tuples of addresses, in time that depends mostly on what differs.

Unchanged runs are copied or compared in blocks, which takes nanoseconds for each address.
"""

from bisect import bisect_left
from typing import TypeAlias

from kproxy.core.net import Address

# The addresses are sorted, and have no duplicates.
Addresses: TypeAlias = tuple[Address, ...]

_BLOCK = 32


def contains(addresses: Addresses, address: Address) -> bool:
    index = bisect_left(addresses, address)
    return index < len(addresses) and addresses[index] == address


def with_ip(addresses: Addresses, ip: bytes) -> Address | None:
    """The first address that has this IP."""
    index = bisect_left(addresses, Address(ip, 0))
    return addresses[index] if index < len(addresses) and addresses[index].ip == ip else None


def difference(old: Addresses, new: Addresses) -> tuple[list[Address], list[Address]]:
    """The addresses that were removed, and those that were added."""
    removed: list[Address] = []
    added: list[Address] = []
    i = j = 0
    while i < len(old) and j < len(new):
        if old[i] == new[j]:
            step = _BLOCK if old[i : i + _BLOCK] == new[j : j + _BLOCK] else 1
            i, j = i + step, j + step
        elif old[i] < new[j]:
            removed.append(old[i])
            i += 1
        else:
            added.append(new[j])
            j += 1
    return [*removed, *old[i:]], [*added, *new[j:]]


def replaced(addresses: Addresses, old: Addresses, new: Addresses) -> Addresses:
    """The addresses with their part `old` exchanged for `new`."""
    if old == new:
        return addresses
    removed, added = difference(old, new)
    edited: list[Address] = []
    start = 0
    for address, is_new in sorted([(a, False) for a in removed] + [(a, True) for a in added]):
        end = bisect_left(addresses, address, start)
        edited += addresses[start:end]
        edited += [address] * is_new
        start = end + (not is_new)
    return (*edited, *addresses[start:])
