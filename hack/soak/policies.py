"""NetworkPolicy-like rules on every pod, and a client that they deny and that keeps trying."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from hack.soak.report import Report
from hack.testbed import wait
from hack.testbed.background import Background
from hack.testbed.cluster import Cluster
from hack.testbed.network import Family
from hack.testbed.probe import Flow
from hack.testbed.stream import Stream

_PODS = ("a1", "a2", "a3", "b1", "b2")
_STEPS_PER_SECOND = 5
# Each denied connection lives long enough to resend its SYN a few times.
_OPEN_CONNECTIONS = 20


@contextmanager
def denied_client(cluster: Cluster, stream: Stream, report: Report) -> Iterator[Background]:
    """Meanwhile an admitted ClientIP client must keep its endpoint, unless its rules are wiped."""
    network = cluster.network
    denied = network.add_pod("denied", network.node_a, 30)
    stream.other_clients.update(denied.addresses.values())
    sources = "; ".join(
        f"ip{'6' * (family is Family.IPV6)} saddr {address} drop"
        for family, address in denied.addresses.items()
    )
    for pod in _PODS:
        network[pod].drop_packets(sources, verdict="")
    sticky = cluster.service(*_PODS, sessionAffinity="ClientIP").cluster_ip
    targets = itertools.cycle(each for t in sorted(stream.targets) for each in (t, sticky))
    flows: deque[Flow] = deque()
    pins: dict[int, str] = {}

    def step() -> None:
        flows.append(Flow(network.echo, denied, next(targets)))
        if len(flows) > _OPEN_CONNECTIONS:
            flows.popleft().close()
        marks = stream.excuse_marks
        with Flow(network.echo, network["pod"], sticky) as flow:
            outcome = flow.ask(wait.DEADLINE / 10).outcome
        if marks == stream.excuse_marks and not marks % 2:
            report.moved += outcome != pins.get(marks, outcome)
            pins[marks] = outcome

    with Background(step, _STEPS_PER_SECOND) as background:
        yield background
    for flow in flows:
        flow.close()
