"""Which connections may take the fast path."""

from collections.abc import Container

from kproxy.core.applied import Applied
from kproxy.core.flows import Flow
from kproxy.core.net import DNS_PORT, Protocol


class FastPathPolicy:
    """Judges connections by one snapshot. It costs by the node's pods and the exempt Services."""

    def __init__(self, applied: Applied) -> None:
        self._applied = applied
        plans = applied.fast_path.values()
        exempt = [plan for plan in plans if not plan.fast_path]
        # When this changes, an offloaded connection may have to come back.
        self.exempt = frozenset(
            destination
            for plan in exempt
            for destination in (*plan.local_endpoints, *(f.frontend for _, f in plan.frontends()))
        )
        self._endpoints = {each for plan in plans for each in plan.local_endpoints} - self.exempt

    def allows(self, flow: Flow, local_ips: Container[bytes], *, between_local_pods: bool) -> bool:
        destination = flow.destination
        if not flow.translated:
            # Another node may have translated it. A pod here would have used a frontend here.
            return destination in self._endpoints and not between_local_pods
        served = self._applied.frontend_at(destination, local_ips)
        # Endpoint health has to see each DNS query and its answer.
        is_dns = destination.protocol is Protocol.UDP and destination.port == DNS_PORT
        return served is not None and served.service.fast_path and not is_dns
