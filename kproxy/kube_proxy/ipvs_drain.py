"""Lets the connections that kube-proxy's IPVS mode carries finish, and removes it behind them."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from kproxy.core.net import Cidr
from kproxy.kube_proxy import ipvs
from kproxy.worker import Worker

log = logging.getLogger(__name__)


class IpvsDrain:
    """The kernel holds all of a drain's progress, so the next kproxy goes on where this stopped."""

    def __init__(
        self, worker: Worker, excluded: Sequence[Cidr], node_ips: Callable[[], Sequence[bytes]]
    ) -> None:
        self._worker, self._excluded, self._node_ips = worker, excluded, node_ips
        # None until the kernel has been asked.
        self._draining: bool | None = None
        self._announced = False

    async def begin(self) -> None:
        """Call it when kube-proxy has stopped, before its nat chains are removed."""
        if ipvs.has_interface():
            self._draining = True
            async for _ in self._worker.each(ipvs.replace_interface(self._node_ips())):
                pass

    async def advance(self) -> None:
        """Call it now and then, once those chains have gone."""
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
