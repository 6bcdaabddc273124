"""Quick calls to the kernel's tables that start no program and create no table."""

import ctypes
import errno
import os
import re
import socket
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family
from kproxy.host import modules, netlink
from kproxy.netfilter import nf_tables

_PROXY_CHAIN = re.compile(rb"((?:KUBE|KPROXY)-[A-Z-]+)\0")
_NFT_COMPAT = 11 << 8
_COMPAT_NAME, _COMPAT_REVISION, _COMPAT_IS_TARGET = 1, 2, 3

_GET_INFO, _GET_ENTRIES = 64, 65
_INFO = struct.Struct("=32sI5I5III")
_ENTRIES_HEADER = struct.Struct("@32sI0Q")
_HOOKS = ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING")
_TARGET_HEADER_SIZE = 32
_LEGACY_DROP = struct.pack("=i", -1)


class _LegacyAbi(NamedTuple):
    domain: int
    level: int
    module: str
    # The option for targets is the next number.
    get_match_revision: int
    # The length of an entry before its matches.
    header_size: int
    # Where the header keeps the length of the whole entry.
    length_offset: int


_ABI = {
    Family.IPV4: _LegacyAbi(socket.AF_INET, socket.IPPROTO_IP, "ip_tables", 66, 112, 90),
    Family.IPV6: _LegacyAbi(socket.AF_INET6, socket.IPPROTO_IPV6, "ip6_tables", 68, 168, 142),
}


class _LegacyInfo(NamedTuple):
    hooks: int
    # Where each built-in chain starts, and where its rules end.
    start_offsets: tuple[int, ...]
    policy_offsets: tuple[int, ...]
    entries: int
    size: int


def has_chain(family: Family, flavor: IptablesFlavor, table: str, *chains: str) -> bool:
    """Whether the table has any of these user-defined chains."""
    return bool(existing_chains(family, flavor, table, chains))


def existing_chains(
    family: Family, flavor: IptablesFlavor, table: str, chains: Iterable[str]
) -> list[str]:
    """Those of these user-defined chains that the table has."""
    if flavor is IptablesFlavor.NFT:
        return [chain for chain in chains if _nft_chain(family, table, chain)]
    entries = _legacy_table(family, table)
    return [chain for chain in chains if _legacy_chain_start(f"{chain}\0") in entries]


def fingerprint(
    family: Family, flavor: IptablesFlavor, table: str, chains: Iterable[str]
) -> object:
    """Cheap to get, and changes when these chains gain or lose a rule. None with no such table."""
    if flavor is IptablesFlavor.LEGACY:
        return _legacy_info(family, table) if table in legacy_tables(family) else None
    request = nf_tables.message(nf_tables.GET_TABLE, netlink.ACK, family, table)
    for found in list(nf_tables.look_up(request)):
        handles = [
            netlink.attributes(rule)[nf_tables.RULE_HANDLE]
            for chain in chains
            for rule in nft_rules(family, table, chain)
        ]
        return found, handles
    return None


def has_chain_with_prefix(family: Family, flavor: IptablesFlavor, table: str, prefix: str) -> bool:
    if flavor is IptablesFlavor.LEGACY:
        return _legacy_chain_start(prefix) in _legacy_table(family, table)
    return any(name.startswith(prefix) for name in nft_chains(family, table, containing=prefix))


def nft_chains(family: Family, table: str, *, containing: str = "") -> Iterator[str]:
    """The names of a table's chains."""
    # The kernel sends the chains of every table, and kube-proxy's may be very many.
    wanted = containing.encode()
    likely = (chain for chain in _nft_dump(nf_tables.GET_CHAIN, family, table) if wanted in chain)
    for chain in map(netlink.attributes, likely):
        if netlink.text(chain[nf_tables.TABLE]) == table:
            yield netlink.text(chain[nf_tables.CHAIN_NAME])


def nft_jump_targets(family: Family, table: str, chain: str) -> Iterator[str]:
    """The proxies' chains that the rules of a chain name, in order."""
    for rule in nft_rules(family, table, chain):
        yield from proxy_chains_in(rule)


def proxy_chains_in(rule: bytes) -> Iterator[str]:
    """The proxies' chains that an encoded rule names."""
    return map(bytes.decode, _PROXY_CHAIN.findall(rule))


def policy_drops(family: Family, flavor: IptablesFlavor, chain: str) -> bool:
    """Whether this built-in chain of the filter table has the policy DROP."""
    if flavor is IptablesFlavor.NFT:
        return _nft_chain(family, "filter", chain).get(nf_tables.CHAIN_POLICY) == bytes(4)
    if "filter" not in legacy_tables(family):
        return False
    info, entries = _legacy_entries(family, "filter")
    target = info.policy_offsets[_HOOKS.index(chain)] + _ABI[family].header_size
    return entries.startswith(_LEGACY_DROP, target + _TARGET_HEADER_SIZE)


def has_built_in_rules(family: Family, flavor: IptablesFlavor, table: str) -> bool:
    """Whether a built-in chain of the table has a rule. If none has, no packet meets any rule."""
    if flavor is IptablesFlavor.NFT:
        return any(any(nft_rules(family, table, hook)) for hook in _HOOKS)
    if table not in legacy_tables(family):
        return False
    info = _legacy_info(family, table)
    return info.start_offsets != info.policy_offsets


def has_extension(family: Family, flavor: IptablesFlavor, name: str) -> bool:
    """Whether the kernel has, or can load, a match (lower case) or a target (upper case)."""
    try:
        if flavor is IptablesFlavor.NFT:
            body = (
                netlink.string(_COMPAT_NAME, name)
                + netlink.attribute(_COMPAT_REVISION, bytes(4))
                + netlink.attribute(_COMPAT_IS_TARGET, name.isupper().to_bytes(4))
            )
            request = netlink.message(_NFT_COMPAT, netlink.ACK, netlink.NFPROTO[family], body)
            with netlink.Socket() as connection:
                list(connection.query(request))
        else:
            option = _ABI[family].get_match_revision + name.isupper()
            _get_option(family, option, name.encode(), 30)
    except OSError as error:
        if error.errno in (errno.EPERM, errno.EMFILE, errno.ENFILE):
            raise
        # This means that it has other revisions than the one asked for.
        return error.errno == errno.EPROTONOSUPPORT
    return True


def nft_rules(family: Family, table: str, chain: str = "") -> Iterator[bytes]:
    """The encoded rules of a table, or of one of its chains."""
    only = netlink.string(nf_tables.RULE_CHAIN, chain) if chain else b""
    return _nft_dump(nf_tables.GET_RULE, family, table, only)


def load_legacy(family: Family) -> str | None:
    """Load the legacy flavour's module, which no use of it does. Returns its name on failure."""
    if not _legacy_table_list(family).exists():
        modules.request(_ABI[family].module)
    return None if _legacy_table_list(family).exists() else _ABI[family].module


def legacy_tables(family: Family) -> list[str]:
    """The tables that exist. Asking about any other would create it."""
    try:
        return _legacy_table_list(family).read_text().split()
    except FileNotFoundError:
        return []


def legacy_size(family: Family, table: str) -> int:
    """One for each rule, and two for each user-defined chain."""
    info = _legacy_info(family, table)
    return info.entries - info.hooks.bit_count() - 1


def legacy_checksum(family: Family, table: str) -> int:
    """Changes with the table's rules, and not with their counters."""
    _, entries = _legacy_entries(family, table)
    abi, offset = _ABI[family], 0
    halves, words = memoryview(entries).cast("H"), memoryview(entries).cast("Q")
    # An entry's header ends with its two counters. Entries are aligned for them.
    length_at, packets_at, size = abi.length_offset // 2, abi.header_size // 8 - 2, len(words)
    while offset < size:
        words[offset + packets_at] = words[offset + packets_at + 1] = 0
        offset += halves[4 * offset + length_at] >> 3
    return zlib.crc32(entries)


def _legacy_table_list(family: Family) -> Path:
    return Path(f"/proc/thread-self/net/{_ABI[family].module}_names")


def _nft_dump(kind: int, family: Family, table: str, *body: bytes) -> Iterator[bytes]:
    return nf_tables.look_up(nf_tables.message(kind, netlink.DUMP, family, table, *body))


def _nft_chain(family: Family, table: str, chain: str) -> dict[int, bytes]:
    name = netlink.string(nf_tables.CHAIN_NAME, chain)
    request = nf_tables.message(nf_tables.GET_CHAIN, netlink.ACK, family, table, name)
    return netlink.attributes(b"".join(nf_tables.look_up(request)))


def _legacy_table(family: Family, table: str) -> bytearray:
    return _legacy_entries(family, table)[1] if table in legacy_tables(family) else bytearray()


def _legacy_chain_start(name: str) -> bytes:
    """A chain starts with an ERROR target that carries its name."""
    return b"ERROR".ljust(30, b"\0") + name.encode()


def _legacy_info(family: Family, table: str) -> _LegacyInfo:
    reply = _get_option(family, _GET_INFO, table.encode(), _INFO.size)
    _, hooks, *offsets, entries, size = _INFO.unpack(reply)
    starts, policies = tuple(offsets[: len(_HOOKS)]), tuple(offsets[len(_HOOKS) :])
    return _LegacyInfo(hooks, starts, policies, entries, size)


def _legacy_entries(family: Family, table: str) -> tuple[_LegacyInfo, bytearray]:
    while True:
        info = _legacy_info(family, table)
        header = _ENTRIES_HEADER.pack(table.encode(), info.size)
        try:
            reply = _get_option(family, _GET_ENTRIES, header, len(header) + info.size)
        except BlockingIOError:
            continue  # The table changed size between the two calls.
        del reply[: len(header)]
        return info, reply


def _get_option(family: Family, option: int, request: bytes, size: int) -> bytearray:
    """Call getsockopt with a request in its buffer, which the socket module cannot."""
    abi, data = _ABI[family], bytearray(size)
    data[: len(request)] = request
    buffer, length = ctypes.c_char.from_buffer(data), ctypes.c_uint(size)
    getsockopt = ctypes.CDLL(None, use_errno=True).getsockopt
    with socket.socket(abi.domain, socket.SOCK_DGRAM) as handle:
        if getsockopt(
            handle.fileno(), abi.level, option, ctypes.byref(buffer), ctypes.byref(length)
        ):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return data
