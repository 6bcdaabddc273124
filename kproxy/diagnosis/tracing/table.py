"""The temporary nftables table that marks one packet, and its answer, for tracing.

Its other chains are empty. They only report that the packet got that far, which shows where it
vanished if no nftables rule dropped it. The table has `flags owner`, so the kernel deletes it when
this process ends, however that happens.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from kproxy.core.net import Family, Protocol, format_ip
from kproxy.core.plan import Frontend
from kproxy.errors import KproxyError
from kproxy.netfilter.nft.library import Library, ScriptError
from kproxy.netfilter.nft.objects import IP

PREFIX = "kproxy-trace-"
# The chains that turn tracing on, each for one packet.
REQUEST, ANSWER = "request", "answer"
# A base chain's name is its hook and one of these.
START, TRACKED, END = "start", "tracked", "end"

_ENTRY_HOOKS = ("prerouting", "output")
_HOOKS = (*_ENTRY_HOOKS, "input", "forward", "postrouting")
# Before any usual chain, just after conntrack, and after any usual chain.
_PRIORITIES = {START: -100_000, TRACKED: -199, END: 100_000}
# A node sends an ICMP redirect when a packet leaves by the link it came in by. That is no answer.
_REDIRECT = {Family.IPV4: "icmp type redirect", Family.IPV6: "icmpv6 type nd-redirect"}
_ONCE = "limit rate 1/day burst 1 packets"


class Selector(NamedTuple):
    """Which packets of one family may be the one to follow."""

    family: Family
    frontends: Sequence[Frontend]
    source: bytes | None = None
    source_port: int = 0
    # For a made-up source address: drop the packet, and any answer, after every other chain.
    contained: bool = False


@contextmanager
def installed(library: Library, selectors: Sequence[Selector]) -> Iterator[str]:
    """Yield the table's name."""
    name = PREFIX + secrets.token_hex(4)
    try:
        library.run([line for selector in selectors for line in script(name, selector)])
    except ScriptError as error:
        needs = "tracing needs NET_ADMIN, Linux 5.12 and nftables 0.9.9"
        raise KproxyError(f"cannot add a table ({error}); {needs}") from None
    try:
        yield name
    finally:
        library.run([f"delete table {IP[each.family]} {name}" for each in selectors])


def script(name: str, selector: Selector) -> Iterator[str]:
    ip = IP[selector.family]
    yield f"table {ip} {name} {{ flags owner;"
    # With `type` in place of `typeof`, a set made by nft 1.1 crashes nft 1.0.6.
    yield f"set client {{ typeof {ip} saddr . tcp sport; size 1; flags dynamic; }}"
    remember = f"add @client {{ {ip} saddr . th sport }}"
    yield f"chain {REQUEST} {{ {_ONCE} {remember} meta nftrace set 1; }}"
    yield f"chain {ANSWER} {{ {_REDIRECT[selector.family]} return; {_ONCE} meta nftrace set 1; }}"
    rules = {(hook, point): list[str]() for hook in _HOOKS for point in (START, END)}
    for hook in _ENTRY_HOOKS:
        rules[hook, START] = list(_untracked_rules(selector))
        rules[hook, TRACKED] = [f"ct direction reply {f} jump {ANSWER}" for f in _flows(selector)]
    for hook in ("input", "postrouting") if selector.contained else ():
        rules[hook, END] = [f"{flow} drop" for flow in _flows(selector)]
    for (hook, point), own in rules.items():
        yield f"chain {hook}-{point} {{ type filter hook {hook} priority {_PRIORITIES[point]};"
        yield from own
        yield "}"
    yield "}"


def _untracked_rules(selector: Selector) -> Iterator[str]:
    ip = IP[selector.family]
    client = f"{ip} saddr {format_ip(selector.source)} " if selector.source else ""
    for frontend in selector.frontends:
        protocol, port = frontend.protocol, _ports(frontend)
        address = format_ip(frontend.ip) if frontend.ip else ""
        rule = client + (f"{ip} daddr {address}" if address else "fib daddr type local")
        rule += f" {protocol} dport {port}"
        if selector.source_port:
            rule += f" {protocol} sport {selector.source_port}"
        if protocol is Protocol.TCP:
            rule += " tcp flags & (syn | ack) == syn"
        yield f"{rule} jump {REQUEST}"
        if address:
            # This rule finds an answer that bypasses conntrack, as a node-local DNS cache's does.
            server = f"{ip} saddr {address} {protocol} sport {port}"
            yield f"{server} {ip} daddr . {protocol} dport @client jump {ANSWER}"


def _flows(selector: Selector) -> Iterator[str]:
    """Matches for the chosen packet's flow, and for ICMP errors about it."""
    client = f"ct original {IP[selector.family]} saddr . ct original proto-src @client"
    for protocol, port in sorted({(each.protocol, _ports(each)) for each in selector.frontends}):
        yield f"ct protocol {protocol} ct original proto-dst {port} {client}"


def _ports(frontend: Frontend) -> str:
    return f"{frontend.port}-{frontend.last_port}" if frontend.last_port else str(frontend.port)
