"""Chain names, and the trees of buckets that lead a packet to its frontend."""

import re
from base64 import b32encode
from collections.abc import Collection, Container
from functools import cache, lru_cache
from hashlib import blake2b
from typing import NamedTuple, TypeAlias

from kproxy.backends.iptables import shared_chains
from kproxy.backends.iptables.saved import BUILT_IN, Chains, Rules, target
from kproxy.core.net import Address, Cidr, Protocol, format_ip, parse_ip
from kproxy.core.objects import Key
from kproxy.core.plan import Frontend, ListLimits, Pool, PortPlan

VERSION = 3
# Every jump into our chains has it.
HOOK_COMMENT = f'-m comment --comment "kproxy layout {VERSION}"'
# The matches that such a jump can have.
NEW, TRANSLATED = "-m conntrack --ctstate NEW ", "-m conntrack --ctstate DNAT "
# Raise this when a Service's chain changes its meaning. Every Service then gets chains with new
# names, and new `recent` lists, which forgets the clients of ClientIP affinity.
NAMES_VERSION = 1
PREFIX = "KPROXY-"
# The chains of `companion`.
COMPANION_PREFIX = f"{PREFIX}NFT-"
# A `recent` list with one entry, which the daemon refreshes while it ejects endpoints.
EJECTION_LEASE = f"{PREFIX}EJECTION-LEASE"
# Starts the names of other such lists, whose one entry has a hit for each turn that is not due.
TURNS = f"{PREFIX}TURNS-"
# The most hits that every kernel can count.
MAX_HITS = 255
# The kernel walks all `recent` lists to find one, so their cost is quadratic.
LIST_LIMITS = ListLimits(per_service=10_000, per_node=1000)
# kube-proxy's chain that marks a packet for masquerade. Other programs jump to it.
MARK_MASQ = "KUBE-MARK-MASQ"
TABLES = ("mangle", "nat", "filter")
# The built-in chains that some rule of kproxy's may be in, by table.
HOOKS = {
    "mangle": ("PREROUTING", "INPUT", "OUTPUT", "POSTROUTING"),
    "nat": ("PREROUTING", "OUTPUT", "POSTROUTING"),
    "filter": ("INPUT", "FORWARD", "OUTPUT"),
}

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
    """Allocators spread addresses evenly over this byte, whatever the range."""
    zeros, low = bytes(size - 1), byte & 0xF
    return (
        (f"{low:X}", f"-d {masked(zeros + bytes([low]), zeros + bytes([0x0F]))}"),
        (f"{low:X}{byte >> 4:X}", f"-d {masked(zeros + bytes([byte]), zeros + bytes([0xFF]))}"),
    )


@lru_cache(maxsize=4096)
def _by_prefix(block: bytes) -> tuple[_Step, ...]:
    """The conntrack match takes no mask but a prefix."""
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
# Apart from the other addresses, because node ports come between.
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
    """Sixteen characters, which is what the longest prefix leaves of a chain's name."""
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
    """The Service is no part of it, so that counts carry on if the frontend changes hands."""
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


def is_ours(chain: str) -> bool:
    return chain.startswith(PREFIX) or chain == MARK_MASQ


def is_jump_to(rule: str, chains: Container[str]) -> bool:
    """Whether a rule is our jump to one of these chains. Others may jump to kube-proxy's too."""
    goal = target(rule)
    return goal in chains and (goal.startswith(PREFIX) or rule in shared_chains.KUBE_PROXY_JUMPS)


def possible_jumps(chain: str) -> list[str]:
    """How either proxy may have worded a jump to this chain from a built-in one."""
    if not chain.startswith(PREFIX):
        return [rule for rule in shared_chains.KUBE_PROXY_JUMPS if target(rule) == chain]
    matches = ("", NEW, TRANSLATED, f"! -i lo {TRANSLATED}")
    return [f"{match}{HOOK_COMMENT} -j {chain}" for match in matches]


def our_rules(chain: str, rules: Rules, shared: Container[str]) -> Rules:
    """Our part of a chain. `shared` has those of kube-proxy's chains that count as ours."""
    if chain not in BUILT_IN:
        return rules if is_ours(chain) or chain in shared else ()
    return tuple(r for r in rules if target(r).startswith(PREFIX) or is_jump_to(r, shared))


def ours(chains: Chains, shared: Collection[str] = ()) -> Chains:
    """Our part of a table: with the shared chains that lead to ours, and those in `shared`."""
    shared = {*shared, *shared_chains.held(chains)}
    hooks = {name: our_rules(name, chains.get(name, ()), shared) for name in BUILT_IN}
    own = {name: rules for name, rules in chains.items() if is_ours(name) or name in shared}
    return own | {name: rules for name, rules in hooks.items() if rules}
