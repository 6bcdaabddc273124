"""Judges the long connections, and brings offloaded ones back when they may no longer stay."""

import asyncio
import logging
import time
from collections.abc import Collection

from kproxy.backends import labels
from kproxy.core.applied import Applied, Synced
from kproxy.core.fast_path import FastPathPolicy
from kproxy.core.flows import Flow
from kproxy.core.frontends import FrontendIndex
from kproxy.core.net import Family
from kproxy.core.pacing import CpuBudget
from kproxy.core.plan import OFFLOAD_LABEL, Frontend
from kproxy.errors import KproxyError
from kproxy.fast_path.devices import Devices
from kproxy.fast_path.table import Table
from kproxy.host.addresses import LazyLocalIps
from kproxy.netfilter import conntrack
from kproxy.traffic.offloaded import OffloadedBytes
from kproxy.worker import Worker

log = logging.getLogger(__name__)

_PERIOD_SECONDS, _RETRY_SECONDS = 0.5, 10
# The largest share of the time that steps take.
_SHARE = 0.2


class FastPath:
    """All that `--fast-path` does for one IP family. It runs on the event loop."""

    def __init__(self, family: Family, worker: Worker, sizes: OffloadedBytes | None) -> None:
        self._family, self._worker, self._sizes = family, worker, sizes
        self.table, self._devices = Table(family), Devices()
        self._applied: Applied | None = None
        # What was exempt when the labels were set. An earlier daemon's labels are not trusted.
        self._exempt: frozenset[Frontend] | None = None

    def synced(self, synced: Synced) -> None:
        self._applied = synced.applied

    async def empty(self) -> None:
        """Empty the flowtable, as the kernel cannot be told to take one connection out of it.

        Each connection that is still allowed goes back in with its next packet.
        """
        await self._worker.run(self.table.install)

    async def run(self) -> None:
        judged_by, policy, budget, rest = None, None, CpuBudget(_SHARE, _RETRY_SECONDS), 0.0
        while True:
            await asyncio.sleep(max(rest, _PERIOD_SECONDS))
            if not (self._applied and self._applied.plans and self.table.chains):
                continue
            if policy is None or judged_by is not self._applied:
                judged_by, policy = self._applied, FastPathPolicy(self._applied)
            started = time.monotonic()
            try:
                await self._step(policy)
                rest = budget.rest(now := time.monotonic(), now - started)
            except (KproxyError, OSError) as error:
                log.warning("cannot offload %s connections: %s", self._family, error)
                rest = _RETRY_SECONDS

    async def _step(self, policy: FastPathPolicy) -> None:
        if policy.exempt != self._exempt:
            # After a failure here, every connection is judged again.
            earlier, self._exempt = self._exempt, None
            changed = None if earlier is None else earlier ^ policy.exempt
            if await asyncio.to_thread(self._clear_labels, changed) or changed is None:
                await self.empty()
            self._exempt = policy.exempt
        allowed, devices = await asyncio.to_thread(self._judge, policy)
        if allowed:
            # The devices come first, because the kernel chooses a flow's hooks as it adds the flow.
            await self._worker.run(self.table.hook, devices)
            await asyncio.to_thread(self._offload, allowed)

    def _judge(self, policy: FastPathPolicy) -> tuple[list[Flow], set[str]]:
        """Label the candidates that stay out; return the others, and the devices that they need."""
        assert self._applied
        candidates = self.table.candidates()
        found = conntrack.find(self._family, candidates).values() if candidates else ()
        flows = [
            f for f in found if conntrack.is_active(f) and not conntrack.has_label(f, labels.JUDGED)
        ]
        if not flows:
            return [], set()
        devices, local_ips = self._devices, LazyLocalIps(self._family)
        devices.refresh(self._applied.node.primary_ip)
        allowed, declined, indexes = [], [], set()
        for flow in flows:
            used = candidates[flow.connection]
            if devices.can_offload(used) and policy.allows(
                flow, local_ips, between_local_pods=all(map(devices.leads_to_pods, used))
            ):
                allowed.append(flow)
                indexes |= used
            else:
                declined.append(flow)
        conntrack.change_labels(self._family, declined, {labels.JUDGED: True})
        return allowed, set().union(*map(devices.to_hook, indexes))

    def _offload(self, flows: list[Flow]) -> None:
        conntrack.change_labels(self._family, flows, {labels.JUDGED: True, OFFLOAD_LABEL: True})
        if self._sizes:
            self._sizes.follow(flow.connection for flow in flows if flow.translated)

    def _clear_labels(self, changed: Collection[Frontend] | None) -> bool:
        """Have the connections to these places, or all, judged again; say if any was offloaded."""
        assert self._applied
        node, local_ips = self._applied.node, LazyLocalIps(self._family)
        places = FrontendIndex[bool]().changed(dict.fromkeys(changed or (), True))
        judged = [
            flow
            for flow in conntrack.all_flows(self._family)
            if changed is None or places.find(flow.destination, node, local_ips)
            if conntrack.has_label(flow, labels.JUDGED)
        ]
        if self._sizes and judged:
            self._sizes.settle()
        conntrack.change_labels(self._family, judged, {labels.JUDGED: False, OFFLOAD_LABEL: False})
        return any(conntrack.has_label(flow, OFFLOAD_LABEL) for flow in judged)
