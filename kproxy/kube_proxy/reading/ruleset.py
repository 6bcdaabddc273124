"""kube-proxy's rules reduced to their effect, and the walk through its chains that finds it."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from kproxy.core.net import Address, Cidr
from kproxy.core.plan import Client, Frontend

EVERYONE = frozenset(Client)
PODS, NODE = frozenset({Client.POD}), frozenset({Client.NODE})


class Outcome(NamedTuple):
    """What becomes of one kind of client's connection."""

    # "forwarded", "rejected", "dropped" or "not served".
    action: str
    endpoints: frozenset[Address] = frozenset()
    # None where the rules do not say.
    masquerade: bool | None = None


UNSERVED, REJECTED, DROPPED = Outcome("not served"), Outcome("rejected"), Outcome("dropped")


class Handling(NamedTuple):
    """What happens at one frontend."""

    outcomes: Mapping[Client, Outcome]
    # Empty for any source; None where the rules do not say.
    source_ranges: tuple[Cidr, ...] | None = None


class Ruleset(NamedTuple):
    """One family's rules in one mode."""

    frontends: dict[Frontend, Handling]
    # The sources that count as pods, if some rule asks.
    pod_ranges: frozenset[Cidr] = frozenset()


class Rule(NamedTuple):
    """A NAT rule of either iptables or nftables."""

    clients: frozenset[Client] = EVERYONE
    # None for any.
    destinations: Container[bytes] | None = None
    # It matches by chance or by affinity, so the rules behind it count too.
    sometimes: bool = False
    marks: bool = False
    chains: tuple[str, ...] = ()
    endpoints: tuple[Address, ...] = ()


Chains = Mapping[str, Sequence[Rule]]


def follow(
    chains: Chains, first: Sequence[Rule], frontend: Frontend, otherwise: Outcome
) -> dict[Client, Outcome]:
    """Each client's outcome. `otherwise` is the filter's, for a packet that is not translated."""
    outcomes = {}
    for client in Client:
        endpoints, marked = _walk(chains, first, frontend.ip, client)
        outcomes[client] = (
            Outcome("forwarded", frozenset(endpoints), marked) if endpoints else otherwise
        )
    return outcomes


def _walk(
    chains: Chains, rules: Iterable[Rule], ip: bytes, client: Client
) -> tuple[list[Address], bool]:
    endpoints: list[Address] = []
    marked = False
    for rule in rules:
        if client not in rule.clients or not (rule.destinations is None or ip in rule.destinations):
            continue
        marked |= rule.marks
        endpoints += rule.endpoints
        for name in rule.chains:
            reached, marked_there = _walk(chains, chains.get(name, ()), ip, client)
            endpoints += reached
            marked |= marked_there
        if endpoints and not rule.sometimes and (rule.endpoints or rule.chains):
            break
    return endpoints, marked
