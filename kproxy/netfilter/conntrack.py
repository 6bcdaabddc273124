"""Reads, labels and deletes conntrack entries, in the network namespace of the calling thread.

Dumps are streams, so memory does not grow with the table. The kernel filters them by protocol,
address and port (since Linux 5.8) and by status (5.15). An older one gives every entry. Many
kernels invert the test of an IPv6 address, so no such filter is used until it has been tried.
"""

import errno
import os
import re
import struct
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from kproxy.core.flows import Connection, End, Flow, Selector
from kproxy.core.net import Address, Family, Protocol
from kproxy.core.plan import TRANSLATED_LABEL, Frontend
from kproxy.host import netlink
from kproxy.host.netlink import attribute, nested

# Names and numbers from linux/netfilter/nfnetlink_conntrack.h and nf_conntrack_common.h.
_CHANGE, _GET, _DELETE, _GET_STATISTICS, _GET_TOTALS = 0x100, 0x101, 0x102, 0x104, 0x105
_ENTRIES, _INSERT_FAILED, _DROP, _EARLY_DROP = 1, 9, 10, 11
_TUPLE_ORIG, _TUPLE_REPLY, _STATUS, _PROTOINFO, _FILTER, _STATUS_MASK = 1, 2, 3, 4, 25, 26
_COUNTERS_ORIG, _COUNTERS_REPLY, _COUNTERS_BYTES = 9, 10, 2
_ZONE, _LABELS, _LABELS_MASK = 18, 22, 23
_TUPLE_IP, _TUPLE_PROTO, _PROTO_NUM, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 1, 2, 3
# The attribute of the source address. That of the destination is the next.
_SOURCE_IP = {Family.IPV4: 1, Family.IPV6: 3}
# The flags that filter by the source's address and port. Those for the destination are the next.
_BY_SOURCE_IP, _BY_PROTO_NUM, _BY_SOURCE_PORT = 1 << 0, 1 << 3, 1 << 4
# Each end's tuple, and whether it is that tuple's destination.
_PLACES = {
    End.SOURCE: (_TUPLE_ORIG, 0),
    End.DESTINATION: (_TUPLE_ORIG, 1),
    End.TARGET: (_TUPLE_REPLY, 0),
}
_SEEN_REPLY, _SRC_NAT, _DST_NAT, _OFFLOAD = 1 << 1, 1 << 4, 1 << 5, 1 << 14
# The state is the first of the protocol's attributes, behind three attribute headers.
_STATE_OFFSET = 12
_ESTABLISHED = {Protocol.TCP: 3, Protocol.SCTP: 4}
# TIME_WAIT and CLOSE for TCP; CLOSED and SHUTDOWN_ACK_SENT for SCTP.
_CLOSED = {Protocol.TCP: (7, 8), Protocol.SCTP: (1, 7)}

# A batch of requests is small, so that an error for each fits the receive buffer and packing holds
# the interpreter for well under a millisecond.
_REQUESTS_PER_SEND = 128
_LABEL_BYTES = 16

_PROTOCOLS = {protocol.value: protocol for protocol in Protocol}
_ATTRIBUTE = struct.Struct("=HH")
_U32 = struct.Struct("!I")
# A tuple always starts with source, destination, protocol and ports, each behind its header.
_ORIGINAL = {f: struct.Struct(f"!12x{f.size}s4x{f.size}s8xB7xH6xH") for f in Family}
_REPLY = {f: struct.Struct(f"!12x{f.size}s{f.size + 20}xH") for f in Family}


class Statistics(NamedTuple):
    """What conntrack has lost in this network namespace, over all processors."""

    # New connections whose addresses and ports, after NAT, were those of another entry.
    insert_failed: int
    # Packets dropped, as for that reason or for a full table.
    drop: int
    # Entries evicted from a full table.
    early_drop: int


def statistics() -> Statistics:
    with netlink.Socket() as socket:
        request = netlink.message(_GET_STATISTICS, netlink.DUMP, 0, b"")
        processors = list(map(netlink.attributes, socket.query(request)))
    kinds = _INSERT_FAILED, _DROP, _EARLY_DROP
    return Statistics(*(sum(int.from_bytes(each[kind]) for each in processors) for kind in kinds))


def flows(family: Family, wanted: Selector, *, unanswered: bool = False) -> Iterator[Flow]:
    """The selected entries in every zone, and perhaps others of their protocol."""
    if wanted.end is End.TARGET and _misreads_targets():
        wanted = Selector(wanted.protocol)
    if family is Family.IPV6 and wanted.ip and _inverts_addresses(wanted.protocol):
        wanted = wanted._replace(ip=b"")
    filters = _matching(family, wanted) + _with_status(0, mask=_SEEN_REPLY) * unanswered
    for flow in _dump(family, filters):
        if flow.destination.protocol is wanted.protocol and not (unanswered and flow.answered):
            yield flow


def active_flows(family: Family) -> Iterator[Flow]:
    """Translated entries: established TCP and SCTP connections, and all UDP flows."""
    return filter(is_active, translated_flows(family))


def translated_flows(family: Family, every: int = 1) -> Iterator[Flow]:
    """The entries with a translated destination, or a sample of one in `every`."""
    return (f for f in _dump(family, _with_status(_DST_NAT, mask=_DST_NAT), every) if f.translated)


def is_masqueraded(flow: Flow) -> bool:
    return bool(_status(flow) & _SRC_NAT)


def is_offloaded(flow: Flow) -> bool:
    """Whether it is in a flowtable, so that no rule sees its packets."""
    return bool(_status(flow) & _OFFLOAD)


def is_active(flow: Flow) -> bool:
    established = _ESTABLISHED.get(flow.destination.protocol)
    # Some kernels give no state for an offloaded connection.
    return established is None or _state(flow) in (established, None)


def sizes(flow: Flow) -> tuple[int, int]:
    """The bytes from the client and to it, or zeros if conntrack does not count them."""
    found = netlink.attributes(flow.handle)
    sent, received = (
        int.from_bytes(netlink.attributes(found.get(way, b"")).get(_COUNTERS_BYTES, b""))
        for way in (_COUNTERS_ORIG, _COUNTERS_REPLY)
    )
    return sent, received


def is_labelled(flow: Flow) -> bool:
    """Whether the entry has the label that kproxy's rules set when they translate."""
    return has_label(flow, TRANSLATED_LABEL)


def has_label(flow: Flow, label: int) -> bool:
    # Open vSwitch fills every label with its own data, but only in zones of its own.
    found = netlink.attributes(flow.handle)
    if _LABELS not in found or _ZONE in found:
        return False
    words = memoryview(found[_LABELS]).cast("L")
    index, bit = divmod(label, 8 * words.itemsize)
    return bool(words[index] >> bit & 1)


def identity(flow: Flow) -> int:
    """A hash of a flow's addresses and ports, by which it is recognised in the next dump."""
    return hash(flow.handle[: _ATTRIBUTE.unpack_from(flow.handle)[0]])


def all_flows(family: Family) -> Iterator[Flow]:
    return _dump(family, b"")


def is_closed(flow: Flow) -> bool:
    """Whether the connection is over, and its entry only waits to expire."""
    closed = _CLOSED.get(flow.destination.protocol)
    return closed is not None and _state(flow) in closed


def reread(family: Family, flow: Flow) -> Flow | None:
    """The entry that now has this flow's addresses, if any."""
    request = netlink.message(_GET, netlink.ACK, netlink.NFPROTO[family], _handle(flow))
    with netlink.Socket() as socket:
        try:
            return next(parse(family, socket.query(request)), None)
        except FileNotFoundError:
            return None


def find(family: Family, connections: Iterable[Connection]) -> dict[Connection, Flow]:
    """The entries that these connections have in the default zone."""
    found: dict[Connection, Flow] = {}
    with netlink.Socket() as socket:
        for each in connections:
            request = netlink.message(_GET, netlink.ACK, netlink.NFPROTO[family], _tuple(each))
            with suppress(FileNotFoundError):
                # The kernel also finds an entry whose replies have these addresses.
                for flow in parse(family, socket.query(request)):
                    if flow.connection == each:
                        found[each] = flow
    return found


def delete_unanswered(family: Family, endpoint_ips: Mapping[Connection, bytes]) -> None:
    """Delete each connection's entry, if it still leads to that address and is not accepted."""
    for connection, ip in endpoint_ips.items():
        # One at a time, so that no answer is likely to arrive between the read and the delete.
        for flow in find(family, [connection]).values():
            is_open = flow.answered and connection.destination.protocol is not Protocol.UDP
            if flow.target.ip == ip and not is_open:
                delete(family, [flow])


def change_labels(family: Family, changed: Iterable[Flow], labels: Mapping[int, bool]) -> None:
    """Set or clear labels. An entry that has gone, or has no room for labels, is skipped."""
    values = _bits(label for label, is_set in labels.items() if is_set)
    body = attribute(_LABELS, values) + attribute(_LABELS_MASK, _bits(labels))
    nfproto = netlink.NFPROTO[family]
    requests = (netlink.message(_CHANGE, 0, nfproto, _tuple(f.connection) + body) for f in changed)
    _submit(requests, (errno.ENOENT, errno.ENOSPC))


def delete(family: Family, stale: Iterable[Flow]) -> int:
    """Delete entries; return how many were still there.

    A handle holds the entry's zone and ID, so a newer flow with the same addresses is spared.
    """
    nfproto = netlink.NFPROTO[family]
    requests = (netlink.message(_DELETE, 0, nfproto, _handle(flow)) for flow in stale)
    # Some kernels answer EBUSY for as long as an entry is offloaded.
    return _submit(requests, (errno.ENOENT, errno.EBUSY))


def delete_alike(family: Family, flow: Flow) -> int | None:
    """Have the kernel delete every entry with this one's destination and target.

    Returns by how many the table has shrunk, or None if the kernel cannot do so (before 6.12).
    """
    front = flow.destination
    filters = _matching(
        family,
        Selector(front.protocol, End.DESTINATION, front.ip, front.port),
        Selector(front.protocol, End.TARGET, flow.target.ip, flow.target.port),
    )
    # A kernel that misreads the filter would delete other entries, so a dump tries it first.
    found = next(_dump(family, filters), None)
    if not found or (found.destination, found.target) != (front, flow.target):
        return None
    # To a kernel that does not know this filter, it is one entry's tuple with parts missing.
    request = netlink.message(_DELETE, 0, netlink.NFPROTO[family], filters)
    before = _size()
    succeeded = _submit(iter([request]), (errno.EINVAL, errno.EOPNOTSUPP))
    return max(before - _size(), 0) if succeeded else None


def parse(family: Family, entries: Iterable[bytes]) -> Iterator[Flow]:
    """Read the entries of TCP, UDP and SCTP flows, taking only the few fields that matter."""
    header, original, reply = _ATTRIBUTE.unpack_from, _ORIGINAL[family], _REPLY[family]
    try:
        for entry in entries:
            offset, kind = header(entry)
            if kind != _TUPLE_ORIG | netlink.NESTED:
                raise _malformed()
            source, ip, number, source_port, port = original.unpack_from(entry)
            protocol = _PROTOCOLS.get(number)
            if protocol is None:
                continue
            length, kind = header(entry, offset)
            if kind != _TUPLE_REPLY | netlink.NESTED:
                raise _malformed()
            target = Address(*reply.unpack_from(entry, offset))
            while kind != _STATUS:
                if length < _ATTRIBUTE.size:
                    raise _malformed()
                offset += (length + 3) & ~3
                length, kind = header(entry, offset)
            answered = bool(_U32.unpack_from(entry, offset + 4)[0] & _SEEN_REPLY)
            yield Flow(source, source_port, Frontend(ip, protocol, port), target, answered, entry)
    except struct.error:
        raise _malformed() from None


def _submit(requests: Iterator[bytes], harmless: Container[int]) -> int:
    """Send requests in batches; return how many succeeded."""
    succeeded = 0
    with netlink.Socket() as socket:
        while batch := list(islice(requests, _REQUESTS_PER_SEND)):
            failures = socket.submit(b"".join(batch))
            for _, error in failures:
                if error.errno not in harmless:
                    raise error
            succeeded += len(batch) - len(failures)
    return succeeded


def _tuple(connection: Connection) -> bytes:
    client, destination = connection
    source = _SOURCE_IP[Family.of(client.ip)]
    addresses = attribute(source, client.ip), attribute(source + 1, destination.ip)
    ports = (
        attribute(_PROTO_NUM, bytes([destination.protocol])),
        attribute(_SOURCE_PORT, client.port.to_bytes(2)),
        attribute(_DESTINATION_PORT, destination.port.to_bytes(2)),
    )
    return nested(_TUPLE_ORIG, nested(_TUPLE_IP, *addresses), nested(_TUPLE_PROTO, *ports))


def _matching(family: Family, *selectors: Selector) -> bytes:
    """The filter for what all these select. No two are about the same tuple."""
    tuples, all_flags = [], []
    for protocol, end, ip, port in selectors:
        kind, side = _PLACES[end or End.DESTINATION]
        address = nested(_TUPLE_IP, attribute(_SOURCE_IP[family] + side, ip)) * bool(ip)
        number = attribute(_SOURCE_PORT + side, port.to_bytes(2)) * bool(port)
        ports = nested(_TUPLE_PROTO, attribute(_PROTO_NUM, bytes([protocol])), number)
        flags = (_BY_SOURCE_IP * bool(ip) | _BY_SOURCE_PORT * bool(port)) << side | _BY_PROTO_NUM
        tuples.append(nested(kind, address, ports))
        # A tuple's flags have the same attribute number as the tuple.
        all_flags.append(attribute(kind, struct.pack("=I", flags)))
    return b"".join((*tuples, nested(_FILTER, *all_flags)))


def _misreads_targets() -> bool:
    """Before Linux 5.16, a filter on the reply's tuple can match nothing. No dump can show that."""
    return [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] < [5, 16]


def _inverts_addresses(protocol: Protocol) -> bool:
    """Whether the kernel finds flows from ff00::, an address that can have none."""
    impossible = Selector(protocol, End.SOURCE, b"\xff" + bytes(15))
    return any(_dump(Family.IPV6, _matching(Family.IPV6, impossible)))


def _size() -> int:
    with netlink.Socket() as socket:
        [totals] = socket.query(netlink.message(_GET_TOTALS, netlink.ACK, 0))
    return int.from_bytes(netlink.attributes(totals)[_ENTRIES])


def _bits(labels: Iterable[int]) -> bytes:
    data = bytearray(_LABEL_BYTES)
    words = memoryview(data).cast("L")
    for label in labels:
        index, bit = divmod(label, 8 * words.itemsize)
        words[index] |= 1 << bit
    return bytes(data)


def _dump(family: Family, filters: bytes, every: int = 1) -> Iterator[Flow]:
    request = netlink.message(_GET, netlink.DUMP, netlink.NFPROTO[family], filters)
    with netlink.Socket() as socket:
        yield from parse(family, islice(socket.query(request), None, None, every))


def _with_status(status: int, mask: int) -> bytes:
    return attribute(_STATUS, _U32.pack(status)) + attribute(_STATUS_MASK, _U32.pack(mask))


def _status(flow: Flow) -> int:
    return int.from_bytes(netlink.attributes(flow.handle)[_STATUS])


def _state(flow: Flow) -> int | None:
    entry, offset, last = flow.handle, 0, len(flow.handle) - _STATE_OFFSET
    while offset < last:
        length, kind = _ATTRIBUTE.unpack_from(entry, offset)
        if kind == _PROTOINFO | netlink.NESTED:
            return entry[offset + _STATE_OFFSET]
        if length < _ATTRIBUTE.size:
            raise _malformed()
        offset += (length + 3) & ~3
    return None


def _handle(flow: Flow) -> bytes:
    if not flow.handle:
        # A delete that names no entry would flush the whole table.
        raise ValueError(f"the flow to {flow.destination} was not read from the kernel")
    return flow.handle


def _malformed() -> OSError:
    return OSError(errno.EBADMSG, "malformed conntrack entry")
