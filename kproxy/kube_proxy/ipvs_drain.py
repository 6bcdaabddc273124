"""Lets the connections that kube-proxy's IPVS mode carries finish, and removes it behind them."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from kproxy.core.net import Cidr
from kproxy.kube_proxy import ipvs
from kproxy.worker import Worker

log = logging.getLogger(__name__)


class IpvsDrain:
    """Runs a drain. Its progress is all in the kernel, so the next kproxy can go on with it."""

    def __init__(
        self, worker: Worker, excluded: Sequence[Cidr], node_ips: Callable[[], Sequence[bytes]]
    ) -> None:
        self._worker, self._excluded, self._node_ips = worker, excluded, node_ips
        # None until the kernel has been asked.
        self._draining: bool | None = None
        self._announced = False

    async def begin(self) -> None:
        """Start the drain. Call it when kube-proxy has stopped, before its nat chains go."""
        if ipvs.has_interface():
            self._draining = True
            async for _ in self._worker.each(ipvs.replace_interface(self._node_ips())):
                pass

    async def advance(self) -> None:
        """Remove what has become idle. Call it now and then, once the nat chains have gone."""
        if self._draining is None:
            self._draining = await asyncio.to_thread(ipvs.has_sets)
        if not self._draining:
            return
        drain = await asyncio.to_thread(ipvs.Drain.read, self._excluded)
        try:
            async for _ in self._worker.each(drain.remove_idle()):
                pass
        except ipvs.SetsInUseError as error:
            log.warning("%s", error)
        if drain.is_over:
            log.info("IPVS has drained; removed kube-proxy's virtual servers and rules")
        elif not self._announced:
            text = "IPVS still tracks %d connections; each virtual server goes when it has none"
            log.info(text, drain.connections)
        self._draining = self._announced = not drain.is_over
