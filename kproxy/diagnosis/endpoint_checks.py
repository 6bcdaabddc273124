"""`doctor TARGET`: tries each endpoint directly, and says what is wrong with those that fail.

A cause is named only when the other endpoints, or another port of the same pod, rule the rest out.
"""

import asyncio
import errno
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from statistics import median

from kproxy.core.endpoints import Endpoint
from kproxy.core.net import Address, format_ip
from kproxy.diagnosis import probes, words
from kproxy.diagnosis.findings import Finding, Status
from kproxy.diagnosis.probes import CONNECTED
from kproxy.diagnosis.view import PortView

MAX_ENDPOINTS = 64
# An endpoint is slow if it takes this long twice, and this many times as long as the quicker half.
_SLOW_SECONDS, _SLOW_FACTOR = 0.1, 10


class Trial:
    """The direct connections to one port's endpoints. `shares` are of its new connections."""

    def __init__(
        self,
        port: PortView,
        endpoints: Mapping[Address, Endpoint],
        shares: Mapping[Address, float],
    ) -> None:
        self._port, self._endpoints, self._shares = port, endpoints, shares
        self.outcomes: dict[Address, int] = {}
        # The silent endpoints whose pod answers on another port.
        self._alive: list[Address] = []
        self._slow: dict[Address, float] = {}

    async def run(self) -> None:
        sample = _sample(self._endpoints)
        self.outcomes = dict(zip(sample, await probes.connect_all(sample), strict=True))
        silent = self._with(errno.ETIMEDOUT)
        others, self._slow = await asyncio.gather(
            probes.connect_all([Address(each.ip, probes.DISCARD_PORT) for each in silent]),
            _slow(self._with(CONNECTED)),
        )
        answers = zip(silent, others, strict=True)
        self._alive = [each for each, other in answers if other in (CONNECTED, errno.ECONNREFUSED)]

    def findings(self) -> Iterator[Finding]:
        if not any(self.outcomes.values()):
            tried = f"tried {len(self.outcomes)} of {len(self._endpoints)} directly"
            yield Finding("endpoints", Status.OK, f"{self._port}: {tried}, and each accepts")
        yield from self._refusing()
        if self._slow:
            times = words.some(f"{each} ({seconds:.1f} s)" for each, seconds in self._slow.items())
            cause = f"much slower than the others to take up a connection: {times}"
            next_step = "Check that pod's CPU limit and load, and the network on the way to it."
            yield Finding("slow pod", Status.WARN, f"{cause}. {self._share(self._slow)}", next_step)
        if self._alive:
            yield Finding(
                "accept queue",
                Status.FAIL,
                f"{words.some(self._alive)} ignores connections, though the pod answers on other "
                "ports: its accept queue is full, unless a rule drops only that port. "
                + self._share(self._alive),
                "Find why the program has stopped accepting. `ss -lnt` in the pod shows the queue.",
            )
        yield from self._unreachable()

    def _refusing(self) -> Iterator[Finding]:
        refused, good_ports = (
            self._with(errno.ECONNREFUSED),
            {a.port for a in self._with(CONNECTED)},
        )
        if closed := [each for each in refused if each.port in good_ports]:
            yield Finding(
                "closed port",
                Status.FAIL,
                f"connections are refused at {words.some(closed)}, though others accept on that "
                "port: its program has crashed or is starting, unless a rule rejects this node. "
                + self._share(closed),
                "Read that pod's log, and give it a readiness probe on that port.",
            )
        if wrong := [each for each in refused if each.port not in good_ports]:
            yield Finding(
                "target port",
                Status.FAIL,
                f"nothing listens at {words.some(wrong)} (Connection refused). "
                + self._share(wrong),
                words.check_listener(words.some(sorted({each.port for each in wrong}))),
            )

    def _unreachable(self) -> Iterator[Finding]:
        answering = {*self._with(CONNECTED), *self._with(errno.ECONNREFUSED), *self._alive}
        reached = {self._port.node.name, "", *(self._endpoints[a].node_name for a in answering)}
        by_node: dict[str, list[Address]] = {}
        for address in (each for each in self.outcomes if each not in answering):
            by_node.setdefault(self._endpoints[address].node_name, []).append(address)
        for node, addresses in sorted(by_node.items()):
            errors = words.some(sorted({probes.describe(self.outcomes[a]) for a in addresses}))
            what = f"unreachable even directly: {words.some(addresses)} ({errors})"
            # One silent pod says nothing of its node.
            if node in reached or len({each.ip for each in addresses}) < 2:
                yield Finding(
                    "endpoints",
                    Status.FAIL,
                    f"{what}. {self._share(addresses)}",
                    "Check that these pods still exist and accept, that no NetworkPolicy keeps "
                    "this node out, and the network on the way.",
                )
            else:
                yield Finding(
                    "pod network",
                    Status.FAIL,
                    f"the endpoints on {node} are {what}. The fault is on the way there or at that "
                    f"node, and not in the Service's rules. {self._share(addresses)}",
                    f"Check routes, firewalls and any NetworkPolicy between {self._port.node.name} "
                    f"and {node}, starting with: ip route get {format_ip(addresses[0].ip)}",
                )

    def _with(self, outcome: int) -> list[Address]:
        return [address for address, each in self.outcomes.items() if each == outcome]

    def _share(self, addresses: Sequence[Address] | Mapping[Address, float]) -> str:
        bound = "at least " if len(self.outcomes) < len(self._endpoints) else ""
        share = words.percent(sum(self._shares.get(address, 0) for address in addresses))
        unit = "clients" if self._port.plan.sticks else "connections"
        return f"That is where {bound}{share} of {unit} go first."


async def _slow(addresses: Sequence[Address]) -> dict[Address, float]:
    """The endpoints that are much slower than the others, with their seconds."""
    if len(addresses) < 2:
        return {}
    times = await asyncio.gather(*map(probes.seconds_to_react, addresses))
    limit = max(_SLOW_SECONDS, _SLOW_FACTOR * median(sorted(times)[: len(times) // 2]))
    suspects = [each for each, seconds in zip(addresses, times, strict=True) if seconds >= limit]
    again = await asyncio.gather(*map(probes.seconds_to_react, suspects))
    return {
        each: seconds for each, seconds in zip(suspects, again, strict=True) if seconds >= limit
    }


def _sample(endpoints: Mapping[Address, Endpoint]) -> list[Address]:
    """A limited sample of the endpoints, spread over as many nodes as possible."""
    by_node: dict[str, list[Address]] = {}
    for address, endpoint in endpoints.items():
        by_node.setdefault(endpoint.node_name, []).append(address)
    in_turn = (address for turn in zip_longest(*by_node.values()) for address in turn if address)
    return sorted(list(in_turn)[:MAX_ENDPOINTS])
