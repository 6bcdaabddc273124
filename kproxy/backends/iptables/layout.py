"""Chain names, and the trees of buckets that lead a packet to its frontend."""

import re
from base64 import b32encode
from functools import cache, lru_cache
from hashlib import blake2b
from typing import NamedTuple, TypeAlias

from kproxy.core.net import Address, Cidr, Protocol, format_ip, parse_ip
from kproxy.core.objects import Key
from kproxy.core.plan import Frontend, ListLimits, Pool, PortPlan
from kproxy.netfilter.iptables.ownership import PREFIX
from kproxy.netfilter.iptables.saved import Chains

# Raise this when a Service's chain changes its meaning. Every Service then gets chains with new
# names, and new `recent` lists, which forgets the clients of ClientIP affinity.
NAMES_VERSION = 1
# The chains of `companion`.
COMPANION_PREFIX = f"{PREFIX}NFT-"
# A `recent` list with one entry, which the daemon refreshes while endpoints fail.
HEALTH_LEASE = f"{PREFIX}HEALTH-LEASE"
# Starts the names of other such lists, whose one entry has a hit for each turn that is not due.
TURNS = f"{PREFIX}TURNS-"
# The most hits that every kernel can count.
MAX_HITS = 255
# The kernel walks all `recent` lists to find one, so their cost is quadratic.
LIST_LIMITS = ListLimits(per_service=10_000, per_node=1000)
TABLES = ("mangle", "nat", "filter")

# Chains by table. A built-in chain stands for our own rules in it.
Tables: TypeAlias = dict[str, Chains]
# The end of a bucket's name, and the match that leads there.
_Step: TypeAlias = tuple[str, str]

_ON_PACKET = re.compile(
    r"(?:-s \S+ )?(?:-d ([^/ ]+)/\d+ )?-p (tcp|udp|sctp) -m \2 --dport (\d{1,5})(?::(\d{1,5}))? "
)
_ON_CONNECTION = re.compile(
    r"-m conntrack --ctproto (\d{1,3}) (?:--ctorigdst ([^/ ]+) )?"
    r"--ctorigdstport (\d{1,5})(?::(\d{1,5}))? "
)


class Host(NamedTuple):
    """What the rules depend on besides the plan."""

    # A rendered script must load by itself, and cannot create nfacct objects.
    has_nfacct: bool = False


class Tree(NamedTuple):
    """Levels of buckets, so that neither a packet nor a sync walks every Service."""

    table: str
    root: str
    # Whether to go by the connection's original destination, in place of the packet's.
    by_connection: bool = False
    # Where a miss continues. With this set, a packet that hits does not come back.
    otherwise: str = ""

    def match(self, frontend: Frontend) -> str:
        ip, protocol, port = frontend.ip, frontend.protocol, str(frontend.port)
        if frontend.last_port > frontend.port:
            port += f":{frontend.last_port}"
        if self.by_connection:
            address = f"--ctorigdst {format_ip(ip)} " if ip else ""
            return f"-m conntrack --ctproto {protocol:d} {address}--ctorigdstport {port}"
        address = f"-d {Cidr.host(ip)} " if ip else ""
        return f"{address}-p {protocol} -m {protocol} --dport {port}"

    def path(self, frontend: Frontend) -> list[str]:
        """The chains from the root to the frontend's bucket. Each name sorts after the last."""
        return [self.root, *(f"{self.root}-{suffix}" for suffix, _ in self._steps(frontend))]

    def links(self, frontend: Frontend) -> list[str]:
        """The rules that lead from each chain of the path to the next."""
        jump = f"{'-g' if self.otherwise else '-j'} {self.root}"
        return [f"{match} {jump}-{suffix}" for suffix, match in self._steps(frontend)]

    def _steps(self, frontend: Frontend) -> tuple[_Step, ...]:
        if not frontend.ip:
            return _by_port(frontend.protocol, frontend.port, self.by_connection)
        if self.by_connection:
            return _by_prefix(frontend.ip[:-1])
        return _by_last_byte(len(frontend.ip), frontend.ip[-1])


@cache
def _by_last_byte(size: int, byte: int) -> tuple[_Step, ...]:
    """Buckets by the last byte, over which allocators spread addresses evenly."""
    zeros, low = bytes(size - 1), byte & 0xF
    return (
        (f"{low:X}", f"-d {masked(zeros + bytes([low]), zeros + bytes([0x0F]))}"),
        (f"{low:X}{byte >> 4:X}", f"-d {masked(zeros + bytes([byte]), zeros + bytes([0xFF]))}"),
    )


@lru_cache(maxsize=4096)
def _by_prefix(block: bytes) -> tuple[_Step, ...]:
    """Buckets by prefix, because the conntrack match takes no other kind of mask."""
    length = 8 * len(block)
    ranges = (Cidr.parse(f"{format_ip(block + bytes(1))}/{length - less}") for less in (8, 4, 0))
    return tuple(
        (f"{depth}{identifier(str(cidr))[:10]}", f"-m conntrack --ctorigdst {cidr}")
        for depth, cidr in enumerate(ranges, 1)
    )


def _by_port(protocol: Protocol, port: int, by_connection: bool) -> tuple[_Step, ...]:
    if by_connection:
        match = f"-m conntrack --ctproto {protocol:d} --ctorigdstport"
    else:
        match = f"-p {protocol} -m {protocol} --dport"
    return (
        (f"{protocol.name[0]}{port >> 8:02X}", f"{match} {port & ~0xFF}:{port | 0xFF}"),
        (f"{protocol.name[0]}{port >> 4:03X}", f"{match} {port & ~0xF}:{port | 0xF}"),
    )


FORWARD_IP = Tree("nat", "KPROXY-IP")
FORWARD_PORT = Tree("nat", "KPROXY-PORT")
# Port ranges have a tree of their own, because they are tried after the node ports.
FORWARD_RANGE = Tree("nat", "KPROXY-RANGE")
REFUSE_IP = Tree("filter", "KPROXY-REFUSE-IP")
REFUSE_PORT = Tree("filter", "KPROXY-REFUSE-PORT")
CLUSTER_IPS = Tree("filter", "KPROXY-CLUSTER-IP")
HEALTH_PORTS = Tree("filter", "KPROXY-HEALTH")
COUNT_PORT = Tree("mangle", "KPROXY-COUNT-PORT", by_connection=True)
COUNT_IP = Tree("mangle", "KPROXY-COUNT-IP", by_connection=True, otherwise=COUNT_PORT.root)

# Prefixes of the chains that belong to one Service. Each is followed by an `identifier`.
FRONTEND, POOL, SOURCES, COUNTERS = "KPROXY-FE-", "KPROXY-POOL-", "KPROXY-SRC-", "KPROXY-N-"
# For a frontend that is one of its own endpoints.
OWN = "KPROXY-OWN-"
# This one has the number of a `CounterKind` and a dash first.
REFUSAL_COUNTER = "KPROXY-NO-"
SERVICE_CHAINS = (FRONTEND, POOL, SOURCES, COUNTERS, OWN, REFUSAL_COUNTER)


def no_chains() -> Tables:
    return {table: {} for table in TABLES}


def identifier(*parts: object) -> str:
    """A hash of 16 characters, which is what the longest prefix leaves of a chain's name."""
    return b32encode(
        blake2b(repr((NAMES_VERSION, *parts)).encode(), digest_size=10).digest()
    ).decode()


def port_id(service: Key, port: PortPlan) -> str:
    return identifier(*service, port.name, int(port.protocol), port.port)


def recent_list(owner_id: str, endpoint: Address, *, by_source: bool = True) -> str:
    """The name of the `recent` list of an endpoint's clients, or of its turn in a round robin."""
    return PREFIX + identifier(owner_id, str(endpoint), by_source)


def affinity_list(service: Key, port: PortPlan, endpoint: Address) -> str:
    owner_id = identifier(*service) if port.shares_affinity else port_id(service, port)
    return recent_list(owner_id, port.remembered_as(endpoint))


def turns_list(frontend: Frontend, pool: Pool, endpoint: Address) -> str:
    """The name of the `recent` list that counts an endpoint's turns under least connections."""
    return TURNS + identifier(str(frontend), str(pool.policy), str(endpoint))


def frontend_id(frontend: Frontend) -> str:
    """A frontend's identifier. It omits the Service, so counts survive a change of owner."""
    return identifier(str(frontend))


def masked(ip: bytes, mask: bytes) -> str:
    """An address under any mask, as iptables prints it."""
    ones = int.from_bytes(mask).bit_count()
    is_prefix = int.from_bytes(mask) >> (8 * len(mask) - ones) == (1 << ones) - 1
    return f"{format_ip(ip)}/{ones if is_prefix else format_ip(mask)}"


def within(flag: str, cidr: Cidr) -> str:
    """The start of a rule for a range. iptables prints nothing for the range of everything."""
    return f"{flag} {cidr} " if cidr.length else ""


def frontend_of(rule: str, *, is_range: bool = False) -> Frontend | None:
    """The reverse of `Tree.match`. A range of one port reads like that port."""
    try:
        if found := _ON_PACKET.match(rule):
            ip, protocol, port = found[1], Protocol[found[2].upper()], found[3]
        elif found := _ON_CONNECTION.match(rule):
            ip, protocol, port = found[2], Protocol(int(found[1])), found[3]
        else:
            return None
        last = found[4] or (port if is_range else 0)
        if last and not ip:
            return None  # It leads to a bucket of node ports.
        return Frontend(parse_ip(ip) if ip else b"", protocol, int(port), int(last))
    except ValueError:
        return None
