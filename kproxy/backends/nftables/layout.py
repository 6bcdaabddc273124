"""The table's sets and maps, and the bytes of their elements.

No rule uses an anonymous set or map, as rules are copied from chain to chain. `sets` stores the
named ones so that other versions of nft can read them.
"""

import re
import struct
import sys
from functools import cache, lru_cache
from weakref import WeakValueDictionary
from zlib import crc32

from kproxy.backends.base import TABLE
from kproxy.backends.side_table import filled_by_packets
from kproxy.core.net import Address, Family, Protocol, format_ip
from kproxy.core.plan import Frontend, PortPlan, Refusal, TrafficPolicy
from kproxy.netfilter.nft.objects import IP, NUMBER, TOKEN, VERDICT, Elements, Field, Set

# Serves while a table that cannot be edited into shape is replaced. Tables cannot be renamed.
STAND_IN = f"{TABLE}-stand-in"
# Raise this when an existing name or element would change its meaning.
VERSION = 3

# The kernel walks a map whenever a rule binds it, and the time to dump one grows with the square
# of its size, so the large ones are split.
SHARDS = 32
# A frontend can use both pools at once. Each has its own range of slots in the same map.
FIRST_SLOT = {TrafficPolicy.CLUSTER: 0, TrafficPolicy.LOCAL: 1_000_000}
# The slots of a pool with its ejected endpoints, and those for retries, come this much later.
WHOLE_POOL_OFFSET, RETRY_POOL_OFFSET = 2_000_000, 4_000_000
# The elements of the set `lease`: each keeps one thing in force until it times out.
FRONT_LEASE, HEALTH_LEASE = 0, 1
# A map that packets fill must have a size. The kernel allocates nothing ahead for this one.
CLIENTS_PER_SHARD = 1 << 24
# A token stands for an endpoint where only 32 bits fit. Its first four are always these.
TOKEN_MASK, TOKEN_TAG = 0xF000_0000, 0xE000_0000
POOL_ID_SIZE = 8

# Each field of a concatenation is padded to four bytes. Numbers are in host order.
_PORT = struct.Struct("!H2x")
_PROTOCOL_PORT = struct.Struct("!B3xH2x")


def _show_protocol(data: bytes) -> str:
    return str(Protocol(data[0]) if data[0] in Protocol.__members__.values() else data[0])


def _port(header: str) -> Field:
    return Field(f"{header} dport", 4, lambda data: str(int.from_bytes(data[:2])))


def _byte(bit: int) -> Field:
    return Field(f"@nh,{bit},8", 4, lambda data: hex(data[0]))


_PROTOCOL = Field("meta l4proto", 4, _show_protocol)
_NUMBER = Field("numgen random mod 1", 4, lambda data: str(int.from_bytes(data, sys.byteorder)))
_CONNECTION = Field("ct id", 4, bytes.hex)
_SHARD_NAME = re.compile(
    r"(?P<kind>(?:pool-|sticky-)?(?:range-)?|node-port-)endpoints-(?P<protocol>tcp|udp|sctp)-\d\d"
    r"|sticky-slots-\d\d|sticky-clients-[0-9a-f]+"
)
_TURNS_PREFIX = "turns-for-"


def constant(number: int | str) -> str:
    """A number as part of a lookup key, where nft allows no literal."""
    return f"numgen random mod 1{offset(number)}"


def leased(layout: "Layout", lease: int) -> str:
    """Matches every packet for as long as the daemon keeps renewing that lease."""
    return f"{constant(lease)} @{layout.lease.name}"


def offset(number: int | str) -> str:
    return f" offset {number}" if number else ""


class Layout:
    """The sets of one IP family's table. Get it from `layout_of`."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.ip = IP[family]
        self._source = Field(f"{self.ip} saddr", family.size, format_ip)
        self._destination = Field(f"{self.ip} daddr", family.size, format_ip)
        self._shards = WeakValueDictionary[str, Set]()
        self._endpoints = cache(self._endpoints_shard)
        frontend = (self._destination, _PROTOCOL, _port("th"))
        self.services = Set("services", frontend, VERDICT)
        self.node_ports = Set("node-ports", frontend[1:], VERDICT)
        # The maps' keys again, because a map cannot be looked in without following its verdict.
        self.service_keys = Set("service-keys", frontend)
        self.node_port_keys = Set("node-port-keys", frontend[1:])
        self.lease = Set("lease", (_NUMBER,), expires=True)
        # A Service port's ID, and the timeout that its remembered clients have.
        self.timeouts = Set("sticky-timeouts", (_NUMBER,) * 3, by_pool=True)
        # A first packet's own priority, while a token is in its place.
        self.priorities = Set(
            "priorities", (_CONNECTION,), (TOKEN,), expires=True, dynamic_size=CLIENTS_PER_SHARD
        )
        self.cluster_ips = Set("cluster-ips", frontend[:1])
        self.same_byte = Set("same-byte", (_byte(96), _byte(128)))
        # Each has a counter for every address and port at which a packet was refused lately.
        self.refusals = {
            each: filled_by_packets(f"refused-{each.name.lower().replace('_', '-')}", *frontend)
            for each in Refusal
        }
        self.ranges = self._range_sets("ranges", VERDICT)
        self.range_keys = self._range_sets("range-keys")

    def _range_sets(self, name: str, value: tuple[Field, ...] = ()) -> dict[Protocol, Set]:
        """A set for each protocol, as newer kernels refuse nft 1.0.6's l4proto in an interval."""
        keys = {protocol: (self._destination, _port(str(protocol))) for protocol in Protocol}
        return {p: Set(f"{name}-{p}", key, value, ranges_of=p) for p, key in keys.items()}

    def verdicts(self, frontend: Frontend) -> Set:
        if frontend.last_port:
            return self.ranges[frontend.protocol]
        return self.services if frontend.ip else self.node_ports

    def keys(self, frontend: Frontend) -> Set:
        if frontend.last_port:
            return self.range_keys[frontend.protocol]
        return self.service_keys if frontend.ip else self.node_port_keys

    def endpoints_of(self, frontend: Frontend, key: bytes) -> Set:
        """Maps a frontend, whose `frontend_key` that is, and a slot to an endpoint."""
        kind = "range-" if frontend.last_port else "" if frontend.ip else "node-port-"
        return self._endpoints(kind, frontend.protocol, shard_of(key))

    def pool_endpoints(self, port: PortPlan, pool_id: bytes) -> Set:
        """Maps a pool's ID and a slot to an endpoint. With affinity, a token replaces the slot."""
        kind = ("sticky-" if port.affinity_seconds else "pool-") + "range-" * bool(port.last_port)
        return self._endpoints(kind, port.protocol, shard_of(pool_id))

    def sticky_slots(self, pool_id: bytes) -> Set:
        """Maps a pool's ID and a slot to a token."""
        return self._shard(f"sticky-slots-{shard_of(pool_id):02}")

    def sticky_clients(self, port_id: bytes) -> Set:
        """Maps a client's address, followed by `client_suffix`, to the token of its endpoint.

        nft 1.0.6 cannot `update` a map by a key of over 16 bytes. So IPv6 has no room for a suffix,
        and each Service port has a map of its own.
        """
        if self.family is Family.IPV4:
            return self._shard(f"sticky-clients-{shard_of(port_id):02}")
        return self._shard(f"sticky-clients-{port_id[:POOL_ID_SIZE].hex()}")

    def client_suffix(self, port_id: bytes) -> bytes:
        return port_id[:POOL_ID_SIZE] if self.family is Family.IPV4 else b""

    def turns(self, slots: Set) -> Set:
        """Like that map of slots, with the number of a turn in place of a slot."""
        name = _TURNS_PREFIX + slots.name
        if not (found := self._shards.get(name)):
            found = self._shards[name] = Set(name, slots.key, slots.value, holds_turns=True)
        return found

    def _endpoints_shard(self, kind: str, protocol: Protocol, shard: int) -> Set:
        """A map of endpoints for one protocol. nft 1.0.6 binds one over `th dport` wrongly."""
        return self._shard(f"{kind}endpoints-{protocol}-{shard:02}")

    def _shard(self, name: str) -> Set:
        if not (found := self._shards.get(name)):
            found = self._shards[name] = self._new_shard(name)
        return found

    def _new_shard(self, name: str) -> Set:
        identifier = (_NUMBER, _NUMBER)
        if name.startswith("sticky-clients-"):
            key = (self._source, *(identifier if self.family is Family.IPV4 else ()))
            return Set(name, key, (TOKEN,), expires=True, dynamic_size=CLIENTS_PER_SHARD)
        if name.startswith("sticky-slots-"):
            return Set(name, (*identifier, _NUMBER), (TOKEN,), by_pool=True)
        kind, _, rest = name.partition("endpoints-")
        address = (self._destination, _port(rest[:-3]))
        value = address[:1] if kind.endswith("range-") else address
        if kind.startswith(("pool-", "sticky-")):
            last = _NUMBER if kind.startswith("pool-") else TOKEN
            return Set(name, (*identifier, last), value, by_pool=True)
        owner = {"": address, "node-port-": address[1:], "range-": (address[0], _NUMBER)}[kind]
        return Set(name, (*owner, _NUMBER), value)

    def named(self, name: str) -> Set | None:
        """The set that this layout would give the name to, if any."""
        if match := _SHARD_NAME.fullmatch(name.removeprefix(_TURNS_PREFIX)):
            return self._shard(name) if match[0] == name else self.turns(self._shard(match[0]))
        groups = (self.ranges, self.range_keys, self.refusals)
        fixed = (*vars(self).values(), *(s for sets in groups for s in sets.values()))
        return next((each for each in fixed if isinstance(each, Set) and each.name == name), None)

    def frontend_in(self, where: Set, key: bytes) -> Frontend | None:
        """The frontend that an element belongs to, if it is one frontend's and well-formed."""
        if where.by_pool or not where.fits(key):
            return None
        try:
            if where.ranges_of:
                return range_of(where.ranges_of, key)
            if where.holds_verdicts or where in (self.service_keys, self.node_port_keys):
                return frontend_of(key)
        except ValueError:
            return None
        return _slot_owner(where.name, key[:-4])


@lru_cache(maxsize=1)
def _slot_owner(set_name: str, prefix: bytes) -> Frontend | None:
    match = _SHARD_NAME.fullmatch(set_name)
    if not (match and match["protocol"]):
        return None
    ip, protocol = prefix[:-4], Protocol[match["protocol"].upper()]
    if match["kind"] == "range-":
        return Frontend(ip, protocol, *divmod(NUMBER.unpack(prefix[-4:])[0], 1 << 16))
    return Frontend(ip, protocol, int.from_bytes(prefix[-4:-2]))


@cache
def layout_of(family: Family) -> Layout:
    return Layout(family)


def shard_of(key: bytes) -> int:
    return crc32(key) % SHARDS


def frontend_key(frontend: Frontend) -> bytes:
    if frontend.last_port:
        return b"".join(
            frontend.ip + _PORT.pack(end) for end in (frontend.port, frontend.last_port)
        )
    return frontend.ip + _PROTOCOL_PORT.pack(frontend.protocol, frontend.port)


def frontend_of(key: bytes) -> Frontend:
    protocol, port = _PROTOCOL_PORT.unpack(key[-8:])
    return Frontend(key[:-8], Protocol(protocol), port)


def range_of(protocol: Protocol, key: bytes) -> Frontend:
    first = key[: len(key) // 2]
    return Frontend(first[:-4], protocol, *_PORT.unpack(first[-4:]), *_PORT.unpack(key[-4:]))


def range_number(frontend: Frontend) -> int:
    """Stands for a range in the keys of its slots, where other frontends have their port."""
    return frontend.port << 16 | frontend.last_port


def slot_elements(frontend: Frontend, first: int, slots: tuple[Address, ...]) -> Elements:
    port, number = _PORT.pack, NUMBER.pack
    if frontend.last_port:
        prefix = frontend.ip + number(range_number(frontend))
        return {prefix + number(n): slot.ip for n, slot in enumerate(slots, first)}
    prefix = frontend.ip + port(frontend.port)
    return {prefix + number(n): slot.ip + port(slot.port) for n, slot in enumerate(slots, first)}


def endpoint_value(endpoint: Address) -> bytes:
    return endpoint.ip + _PORT.pack(endpoint.port) if endpoint.port else endpoint.ip


def endpoint_of(value: bytes) -> Address:
    if len(value) in (4, 16):
        return Address(value, 0)
    return Address(value[:-4], _PORT.unpack(value[-4:])[0])
