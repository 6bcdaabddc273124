"""The rules of the table `kproxy-traffic`, which only counts and is the same in both modes.

Packets make the counters that they need, and idle ones expire, so reading them costs by the
Services in use on this node and not by those in the cluster.
"""

from collections.abc import Iterator

from kproxy.backends.side_table import (
    COUNTER_TIMEOUT,
    ENDED_MILLISECONDS,
    filled_by_packets,
    unreachable,
)
from kproxy.core.net import Family, Protocol, format_ip
from kproxy.core.plan import OFFLOAD_LABEL
from kproxy.core.traffic import BYTES, HANDSHAKE_MILLISECONDS, HANDSHAKES, Measure
from kproxy.netfilter.nft.objects import IP, Chain, Field, hook

PENDING_SECONDS = 20
_COUNTED = (Measure.CONNECTIONS, *BYTES, Measure.REFUSED, Measure.UNREACHABLE, *HANDSHAKES)
_COUNTERS_PER_SET = 1 << 18
# Timing a handshake takes four more elements, so only this many are timed in a second. The first
# limit keeps one busy frontend from using up the second.
_TIMED_FOR_FRONTEND, _TIMED_FOR_NODE = 10, 50


class Rules:
    """One family's sets and chains."""

    def __init__(self, family: Family, *, fast_path: bool) -> None:
        self._family, self._ip, self._fast_path = family, IP[family], fast_path
        ip = Field(f"{self._ip} daddr", family.size, format_ip)
        port, protocol = (Field(name, 4, bytes.hex) for name in ("tcp dport", "meta l4proto"))
        # A frontend, and an endpoint's address.
        subject = (ip, protocol, port, ip)
        self.counters = {
            each: filled_by_packets(each.replace("_", "-"), *subject, size=_COUNTERS_PER_SET)
            for each in _COUNTED
        }
        # A client and a frontend.
        connection = (ip, port, ip, port)
        self.pending, self._failed, self._timed = (
            filled_by_packets(name, *connection) for name in ("pending", "failed", "timed")
        )
        # A timed connection, and the address of the endpoint that got its first SYN.
        self._first_tried = filled_by_packets("first-tried", *connection, ip)
        self._younger = {
            each: filled_by_packets(f"younger-than-{limit}ms", *connection)
            for each, limit in HANDSHAKE_MILLISECONDS.items()
        }
        self._bucket_sets = (*self._younger.values(), *self.counters.values())
        self._timing_limits = filled_by_packets("timing-limits", ip, port)

        address, number = f"ct original {self._ip} daddr", "ct original proto-dst"
        self._frontend = f"{address} . {number}"
        endpoint = f"ct reply {self._ip} saddr"
        self._subject = f"{address} . ct protocol . {number} . {endpoint}"
        client = f"ct original {self._ip} saddr . ct original proto-src"
        self._connection = f"{client} . {self._frontend}"
        self._attempt = f"{self._connection} . {endpoint}"
        self._settled = self._note("pending", f"{ENDED_MILLISECONDS}ms")

    def chains(self) -> Iterator[Chain]:
        """Each chain comes after those that it jumps to.

        nft knows the type of a port only once its rule has named a protocol, so rules repeat one.
        """
        yield from (self._failure(each) for each in (Measure.REFUSED, Measure.UNREACHABLE))
        yield from (self._syn(), self._retried(), self._syn_ack(), self._every_packet())
        for name in ("prerouting", "output"):
            # A packet on the loopback device has passed the output hook already.
            once = "meta iiftype != loopback " * (name == "prerouting")
            # `kproxy-health` comes just before, and takes out the refusals that the daemon handles.
            yield Chain(name, (f"ct status dnat {once}goto count",), hook("filter", name, -49))

    def _every_packet(self) -> Chain:
        def sizes(protocol: Protocol) -> Iterator[str]:
            for way, measure in zip(("original", "reply"), BYTES, strict=True):
                yield f"ct protocol {protocol} ct direction {way} {self._count(measure)}"

        first, others = "ct status & confirmed == 0x0", (Protocol.UDP, Protocol.SCTP)
        error = f"ct direction reply ct status & seen-reply == 0x0 {unreachable(self._family)}"
        icmp = "icmp" if self._family is Family.IPV4 else "icmpv6"
        rules = (
            # The daemon counts a connection on the fast path, even its packets that miss it.
            *[f"ct label {OFFLOAD_LABEL} accept"] * self._fast_path,
            *sizes(Protocol.TCP),
            "tcp flags & (syn | rst) == 0x0 accept",
            f"tcp flags & (syn | ack) == syn {first} goto syn",
            "tcp flags & (syn | ack) == syn | ack ct status & assured == 0x0 goto syn-ack",
            # Conntrack deletes an entry whose first reply is a reset.
            "tcp flags == rst | ack ct status & (assured | dying) == dying goto refused",
            *(rule for protocol in others for rule in sizes(protocol)),
            *(f"ct protocol {p} {first} {self._count(Measure.CONNECTIONS)}" for p in others),
            f"{error} {icmp} code port-unreachable goto refused",
            f"{error} goto unreachable",
        )
        return Chain("count", rules, sets=(*self.counters.values(),))

    def _syn(self) -> Chain:
        """A connection is timed by entering sets with several timeouts. Retries are in its time."""
        own, shared = (
            f"limit rate {count}/second burst {count} packets"
            for count in (_TIMED_FOR_FRONTEND, _TIMED_FOR_NODE)
        )
        timing = (
            f"update @timing-limits {{ {self._frontend} timeout 1m {own} }} {shared}",
            f"{self._connection} != @pending",
            self._note("timed", f"{PENDING_SECONDS}s"),
            f"update @first-tried {{ {self._attempt} timeout {PENDING_SECONDS}s }}",
            *(
                self._note(where.name, f"{HANDSHAKE_MILLISECONDS[each]}ms")
                for each, where in self._younger.items()
            ),
        )
        steps = (
            self._count(Measure.CONNECTIONS),
            " ".join(timing),
            self._note("pending", f"{PENDING_SECONDS}s"),
        )
        sets = (self.pending, self._timing_limits, self._timed, self._first_tried)
        return Chain("syn", _for_tcp(*steps), sets=(*sets, *self._bucket_sets))

    def _syn_ack(self) -> Chain:
        steps = (
            self._settled,
            f"{self._connection} != @timed accept",
            self._note("timed", f"{ENDED_MILLISECONDS}ms"),
            f"{self._attempt} != @first-tried goto retried",
            *self._buckets(self._subject),
        )
        sets = (self.pending, self._timed, self._first_tried, *self._bucket_sets)
        return Chain("syn-ack", _for_tcp(*steps), sets=sets)

    def _retried(self) -> Chain:
        """Another endpoint caused this wait, so it counts for the Service and for no endpoint."""
        no_endpoint = f"{self._subject} & {format_ip(bytes(self._family.size))}"
        return Chain("retried", _for_tcp(*self._buckets(no_endpoint)), sets=self._bucket_sets)

    def _buckets(self, subject: str) -> Iterator[str]:
        for each, where in self._younger.items():
            yield f"{self._connection} @{where.name} {self._count(each, subject)} accept"
        yield self._count(Measure.SLOWER, subject)

    def _failure(self, measure: Measure) -> Chain:
        """A UDP flow gets an error for each datagram, and counts once."""
        rules = (
            f"ct protocol tcp {self._count(measure)} {self._settled}",
            f"ct protocol sctp {self._count(measure)}",
            f"ct protocol udp {self._connection} != @failed {self._count(measure)}",
            f"ct protocol udp {self._note('failed', '30s')}",
        )
        return Chain(measure, rules, sets=(self.pending, self._failed, self.counters[measure]))

    def _count(self, measure: Measure, subject: str = "") -> str:
        element = f"{subject or self._subject} timeout {COUNTER_TIMEOUT} counter"
        return f"update @{self.counters[measure].name} {{ {element} }}"

    def _note(self, set_name: str, timeout: str) -> str:
        return f"update @{set_name} {{ {self._connection} timeout {timeout} }}"


def _for_tcp(*steps: str) -> tuple[str, ...]:
    return tuple(f"ct protocol tcp {step}" for step in steps)
