"""`kproxy --dry-run`: the daemon's feed, plan and pacing, with each batch printed.

It takes no lock and binds no port, so it can run beside kube-proxy or another kproxy.
"""

import asyncio
import logging
import time
from collections.abc import Sequence

from kproxy.backends import modes
from kproxy.backends.base import Backend, Listing, Renderer
from kproxy.cli import diff, terminal
from kproxy.cli.daemon_settings import choice_beside, config_beside, settings_beside
from kproxy.cli.terminal import Color
from kproxy.config.settings import Settings
from kproxy.config.values import Values
from kproxy.core.cluster import Batch
from kproxy.core.net import Family
from kproxy.core.objects import Kind
from kproxy.core.pacing import Pacer
from kproxy.core.planner import Planner
from kproxy.core.proxy_config import ProxyConfig
from kproxy.daemon.introspection import running_daemon
from kproxy.daemon.run import until_signalled
from kproxy.diagnosis.comparison import Difference, Planned, Side, compare, compare_plans
from kproxy.errors import KproxyError
from kproxy.sources.feed import Feed
from kproxy.sources.opening import open_source

log = logging.getLogger(__name__)


def run(flags: Values) -> None:
    daemon = running_daemon()
    settings, _ = settings_beside(daemon, flags)
    choice = choice_beside(daemon, settings)
    config = config_beside(daemon, settings, choice.mode, choice)
    log.info("dry run in mode %s: changes are printed, and none is made", choice)
    try:
        until_signalled(_follow(settings, choice, config))
    except* BrokenPipeError:
        raise BrokenPipeError from None


async def _follow(settings: Settings, choice: modes.Choice, config: ProxyConfig) -> None:
    wanted = asyncio.Event()

    def on_event(_kind: Kind, _count: int, changed: Sequence[Family]) -> None:
        if changed:
            wanted.set()

    renderer = modes.renderer(choice.mode)
    feed = Feed(config)
    previews = {f: _Preview(renderer, b) for f, b in modes.open_backends(choice).items()}
    pacer = Pacer(settings.min_sync_period, settings.sync_period)
    async with open_source(settings) as (source, _), asyncio.TaskGroup() as tasks:
        tasks.create_task(source.follow(feed))
        await feed.complete(on_event)
        while True:
            wanted.clear()
            started = time.monotonic()
            batches = {family: tracker.drain() for family, tracker in feed.trackers.items()}
            for family, batch in batches.items():
                _print(family, await asyncio.to_thread(previews[family].apply, batch))
            pacer.succeeded(started, time.monotonic())
            await wanted.wait()
            await asyncio.sleep(pacer.delay(time.monotonic()))


def _print(family: Family, differences: list[Difference]) -> None:
    if differences:
        heading = terminal.paint(f"# {time.strftime('%H:%M:%S')} {family} sync", Color.CYAN)
        terminal.print_lines([heading, *diff.show(differences), ""])


class _Preview:
    """Compares one family's first batch with the kernel, and each later one with the one before."""

    def __init__(self, renderer: Renderer, backend: Backend) -> None:
        self._planner, self._renderer, self._backend = Planner(), renderer, backend
        self._last: Planned | None = None

    def apply(self, batch: Batch) -> list[Difference]:
        self._planner.apply(batch)
        before, self._last = self._last, Planned(batch.node, dict(self._planner.plans))
        if before:
            return compare_plans(self._renderer, before, self._last)
        family = batch.node.family
        return compare(family, Side(self._kernel(family)), self._last.side(self._renderer))

    def _kernel(self, family: Family) -> Listing:
        try:
            return self._backend.read()
        except KproxyError as error:
            log.warning("comparing with no %s rules at all: %s", family, error)
            return Listing({}, {})
