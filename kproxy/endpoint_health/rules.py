"""The rules of the table `kproxy-health`, which is the same in both modes.

They use conntrack's addresses, which are the same at every stage of NAT and in both directions.
Every set that packets fill has a size, and a packet that finds one full passes unchanged.
"""

from collections.abc import Iterator

from kproxy.backends import labels
from kproxy.backends.side_table import ENDED_MILLISECONDS, filled_by_packets, unreachable
from kproxy.config.settings import EndpointHealthMode
from kproxy.core.net import DNS_PORT, Family, format_ip
from kproxy.core.plan import TRANSLATED_LABEL
from kproxy.netfilter.nft.objects import IP, Chain, Field, Set, hook

LOG_GROUP = {Family.IPV4: 27505, Family.IPV6: 27506}
# The chains that only some levels and kernels have.
REFUSAL, KEEPALIVE = "refusal", "keepalive"
WAITING_SECONDS, RETRYING_SECONDS = 5, 60
# The daemon shows that it runs with a packet of this protocol, which is reserved for experiments.
# A commit would restart other programs' reads of the ruleset.
HEARTBEAT_PROTOCOL, _HEARTBEAT_SECONDS = 253, 2
# Further refusals reach their clients, so a port scan cannot keep the daemon busy.
_REFUSALS_PER_SECOND, _REFUSALS_PER_CONNECTION = 500, 4


class Rules:
    """One family's sets and chains."""

    def __init__(self, family: Family, level: EndpointHealthMode) -> None:
        self._family, self._level, self._ip = family, level, IP[family]
        ip = Field(f"{self._ip} daddr", family.size, format_ip)
        port, protocol, sequence = (
            Field(name, 4, bytes.hex) for name in ("tcp dport", "meta l4proto", "tcp sequence")
        )
        # A client, the frontend that it asked for, and the address of the endpoint that it got.
        attempt = (ip, port, ip, port, ip)
        self.waiting_tcp, self.waiting_dns, self.refused = (
            filled_by_packets(name, *attempt) for name in ("waiting-tcp", "waiting-dns", "refused")
        )
        self._refusal_counts = filled_by_packets("refusal-counts", *attempt[:4])
        self.answering = filled_by_packets("answering", ip, port, protocol)
        self.answered = filled_by_packets("answered", ip, ip, port, protocol)
        self.retrying = filled_by_packets("retrying", ip, ip, port)
        self.heartbeat = filled_by_packets("heartbeat", ip)
        self.keepalives = Set("keepalives", (sequence,), (sequence,), expires=True)

        self._client, self._frontend, self._endpoint = (
            f"ct {way} {self._ip} {end}addr . ct {way} proto-{side}"
            for way, end, side in (
                ("original", "s", "src"),
                ("original", "d", "dst"),
                ("reply", "s", "src"),
            )
        )
        self._attempt = f"{self._client} . {self._frontend} . ct reply {self._ip} saddr"
        self._log = f"log group {LOG_GROUP[family]}"
        # This key is the same for every packet. nft allows no literal in its place.
        self._any_packet = f"{self._ip} daddr & {format_ip(bytes(family.size))}"

    def chains(self) -> Iterator[Chain]:
        """The chains that every level needs. Each comes after those that it jumps to."""
        yield from (chain._replace(template=(), sets=()) for chain in self.optional_chains())
        yield self._without_data()
        yield from self._observing()
        for name in ("prerouting", "output"):
            # A packet on the loopback device has passed the output hook already.
            once = "meta iiftype != loopback " * (name == "prerouting")
            heartbeat = (
                f"meta l4proto {HEARTBEAT_PROTOCOL} fib daddr type local "
                f"update @heartbeat {{ {self._any_packet} timeout {_HEARTBEAT_SECONDS}s }} drop"
            )
            rules = (
                f"ct label {labels.CHECKED} {once}goto {KEEPALIVE}",
                "tcp flags & (syn | rst) == 0x0 accept",
                f"ct status dnat ct label {TRANSLATED_LABEL} {once}goto observe",
                *[heartbeat] * (name == "output"),
            )
            # They run after DNAT but before routing, and so see packets that have no route.
            yield Chain(name, rules, hook("filter", name, -50), (self.heartbeat,))
            client = f"{self._ip} saddr . {self._ip} daddr . th dport"
            label = (f"{client} @retrying ct label set {labels.RETRYING}",)
            yield Chain(f"{name}-before-nat", label, hook("nat", name, -150), (self.retrying,))

    def optional_chains(self) -> tuple[Chain, Chain]:
        """The chains that change packets. `chains` has them empty, as a kernel may refuse them."""
        return self._refusal(), self._keepalive()

    def _without_data(self) -> Chain:
        """Returns for a TCP segment without data. nft 0.9.8 cannot list these sizes as a set."""
        ip_header = 20 if self._family is Family.IPV4 else 0
        # The header of Linux's SYN has ten words.
        words = sorted(range(5, 16), key=lambda each: each != 10)
        rules = (f"tcp doff {n} {self._ip} length {ip_header + 4 * n} return" for n in words)
        return Chain("without-data", (*rules, f"ct label set {labels.SENT_DATA} accept"))

    def _observing(self) -> Iterator[Chain]:
        waiting = f"{{ {self._attempt} timeout {WAITING_SECONDS}s }}"
        endpoint = f"{self._endpoint} . ct protocol"
        answer = f"update @answering {{ {endpoint} timeout 1m }}"
        if self._level is EndpointHealthMode.EJECT:
            answer += (
                f" update @answered {{ ct original {self._ip} saddr . {endpoint} timeout 5m }}"
            )
        sets = (self.answering, self.answered)
        dns = (
            # `add` keeps the age of the oldest query, as a socket can send many.
            f"ct protocol udp ct direction original add @waiting-dns {waiting}",
            f"ct protocol udp ct direction reply {self._end('waiting-dns')} {answer}",
        )
        yield Chain("dns", dns, sets=(self.waiting_dns, *sets))
        # A Fast Open SYN has data, but is resent without.
        unless_data = f"ct label {labels.SENT_DATA} accept"
        syn = (unless_data, "jump without-data", f"ct protocol tcp update @waiting-tcp {waiting}")
        yield Chain("syn", syn, sets=(self.waiting_tcp,))
        # After `ct protocol tcp`, nft would read these flags from an ICMP error too.
        handshake = "tcp flags & (syn | ack) =="
        rules = (
            f"{handshake} syn goto syn",
            f"{handshake} syn | ack {self._end('waiting-tcp')} {answer} accept",
            f"meta l4proto udp ct protocol udp ct original proto-dst {DNS_PORT} goto dns",
            "ct direction original accept",
            unless_data,
            # Conntrack deletes an entry whose first reply is a reset.
            f"tcp flags == rst | ack ct status & (assured | dying) == dying goto {REFUSAL}",
            f"{unreachable(self._family)} ct status & seen-reply == 0x0 goto {REFUSAL}",
        )
        yield Chain("observe", rules, sets=(self.waiting_tcp, *sets))

    def _refusal(self) -> Chain:
        """Hands a refusal to the daemon, which has the client try again or else passes it on."""
        limit = f"limit rate 1/minute burst {_REFUSALS_PER_CONNECTION} packets"
        client = f"ct original {self._ip} saddr . {self._frontend}"
        steps = (
            f"ct protocol tcp {self._any_packet} @heartbeat",
            f"limit rate {_REFUSALS_PER_SECOND}/second burst {_REFUSALS_PER_SECOND} packets",
            f"update @refusal-counts {{ {self._client} . {self._frontend} timeout 20s {limit} }}",
            f"update @retrying {{ {client} timeout {RETRYING_SECONDS}s }}",
            # The logged packet does not show the frontend, so the daemon looks that up here.
            f"update @refused {{ {self._attempt} timeout 1s }}",
            f"{self._end('waiting-tcp')} {self._log} drop",
        )
        sets = (self.heartbeat, self._refusal_counts, self.retrying, self.refused, self.waiting_tcp)
        return Chain(REFUSAL, (" ".join(steps),), sets=sets)

    def _keepalive(self) -> Chain:
        """Turns a client's bare ACK into a keepalive, which has the sequence number before."""
        answered = labels.ANSWERED_CHECK
        rules = (
            f"meta l4proto tcp ct direction reply ct label set {answered}",
            f"ct label {answered} accept",
            "jump without-data",
            f"tcp flags == ack {self._log} tcp sequence set tcp sequence map @keepalives",
        )
        return Chain(KEEPALIVE, rules, sets=(self.keepalives,))

    def _end(self, waiting: str) -> str:
        return f"update @{waiting} {{ {self._attempt} timeout {ENDED_MILLISECONDS}ms }}"
