"""Removes the rules that ours replace, once ours serve."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from kproxy import kube_proxy
from kproxy.core.net import Family
from kproxy.errors import KproxyError
from kproxy.kube_proxy.ipvs_drain import IpvsDrain
from kproxy.kube_proxy.process import PORT_RETRY_SECONDS
from kproxy.worker import Worker

log = logging.getLogger(__name__)

# Once kube-proxy stops, its rules go stale while they still serve.
_WAITING_POLL_SECONDS = 0.5
_RETRY_SECONDS = 5


class FamilyProxy(Protocol):
    """What a takeover needs of kproxy in one IP family."""

    def has_synced(self) -> bool: ...

    def has_yielded(self) -> bool: ...

    async def take_over(self, *, has_leftovers: bool) -> None:
        """Put its rules in force, and stop any that kube-proxy has left from serving."""

    async def others_removed(self) -> None: ...


class Takeover:
    """Removes kube-proxy's rules when it has stopped, and kproxy's own of other modes.

    An IP family is left alone until kproxy has synced it.
    """

    def __init__(
        self,
        remove_other_modes: Callable[[list[Family]], Iterator[str]],
        worker: Worker,
        proxies: Mapping[Family, FamilyProxy],
        release_port: Callable[[], AbstractContextManager[None]],
        ipvs: IpvsDrain,
    ) -> None:
        self._other_modes, self._worker, self._ipvs = remove_other_modes, worker, ipvs
        self._proxies, self._release_port = proxies, release_port
        self._families: list[Family] = []
        self._has_other_modes = set(Family)
        self._running = False
        # What the last removal of kube-proxy's rules left; None until one ends, and while it runs.
        self._remaining: list[str] | None = None

    async def run(self, sync_period: float) -> None:
        """Look again in each sync period, because kube-proxy can be started and stopped again."""
        while True:
            synced = [family for family, proxy in self._proxies.items() if proxy.has_synced()]
            if synced != self._families:
                self._families, self._remaining = synced, None
            delay = sync_period
            for remove in (self._remove_other_modes, self._remove_kube_proxys, self._drain_ipvs):
                try:
                    await remove()
                except kube_proxy.RestartedError as error:
                    log.info("%s", error)
                    self._remaining, delay = [], 0
                except (KproxyError, OSError) as error:
                    log.warning("cannot remove the rules that ours replace: %s", error)
                    delay = min(sync_period, _RETRY_SECONDS)
            is_waiting = self._running or not self._has_every_family()
            await self._sleep(_WAITING_POLL_SECONDS if is_waiting else delay)

    async def _sleep(self, seconds: float) -> None:
        """Wake early if our rules give way to kube-proxy's, as that one may stop at any time."""
        had_yielded = self._has_yielded()
        # They may have given way just after the last look.
        end = time.monotonic() + (min(seconds, _RETRY_SECONDS) if had_yielded else seconds)
        while True:
            await asyncio.sleep(min(end - time.monotonic(), _WAITING_POLL_SECONDS))
            if time.monotonic() >= end or (self._has_yielded() and not had_yielded):
                return

    def _has_yielded(self) -> bool:
        return any(proxy.has_yielded() for proxy in self._proxies.values())

    def _has_every_family(self) -> bool:
        return len(self._families) == len(self._proxies)

    async def _remove_other_modes(self) -> None:
        if families := [family for family in self._families if family in self._has_other_modes]:
            removal = self._worker.each(self._other_modes(families))
            names = [name async for name in removal]
            self._has_other_modes.difference_update(families)
            await self._report([f"kproxy's {name} rules" for name in names])

    async def _remove_kube_proxys(self) -> None:
        was_running, self._running = self._running, False
        leftovers = await asyncio.to_thread(kube_proxy.leftovers, self._families)
        if not leftovers:
            # Our rules may have given way to some that have gone since.
            await self._take_over(has_leftovers=False)
            if was_running:
                await self._others_removed()
            self._remaining = []
        elif await self._is_running(rules_are_new=self._remaining not in (None, leftovers)):
            if not was_running:
                log.warning("kube-proxy is running; its rules serve until it stops")
            self._running, self._remaining = True, None
        else:
            before, self._remaining = self._remaining, None
            if self._has_every_family():
                await self._ipvs.begin()
            await self._take_over(has_leftovers=True)
            async for _ in self._worker.each(kube_proxy.remove_leftovers(self._families)):
                pass
            self._remaining = await asyncio.to_thread(kube_proxy.leftovers, self._families)
            gone = [f"kube-proxy's {name}" for name in leftovers if name not in self._remaining]
            await self._report(gone)
            if self._remaining and self._remaining != before:
                log.warning(
                    "some of kube-proxy's %s stay, but serve nothing: another program's rule "
                    "jumps to them",
                    ", ".join(self._remaining),
                )
                await self._others_removed()

    async def _drain_ipvs(self) -> None:
        if self._remaining is not None and self._has_every_family():
            await self._ipvs.advance()

    async def _take_over(self, *, has_leftovers: bool) -> None:
        for family in self._families:
            await self._proxies[family].take_over(has_leftovers=has_leftovers)

    async def _others_removed(self) -> None:
        for family in self._families:
            await self._proxies[family].others_removed()

    async def _report(self, removed: list[str]) -> None:
        if removed:
            await self._others_removed()
            log.info("removed %s", ", ".join(removed))

    async def _is_running(self, *, rules_are_new: bool) -> bool:
        """Whether kube-proxy runs. From a pod, only the ports that it listens on show that.

        One that started after us has no ports, as we hold them. So it is offered the metrics port,
        which it then keeps for as long as it runs.
        """
        running = await asyncio.to_thread(kube_proxy.is_running)
        if not running and rules_are_new:
            log.info("kube-proxy has written rules; leaving it the metrics port, to see if it runs")
            deadline = time.monotonic() + PORT_RETRY_SECONDS
            with self._release_port():
                while not running and time.monotonic() < deadline:
                    await asyncio.sleep(_WAITING_POLL_SECONDS)
                    running = await asyncio.to_thread(kube_proxy.is_running)
        return running
