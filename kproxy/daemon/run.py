"""The life of the process: checks, start-up, signals and exit."""

import asyncio
import logging
import resource
import signal
import sys
from collections.abc import Coroutine
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from typing import Any

import uvloop
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from kproxy import __version__
from kproxy.backends import modes
from kproxy.backends.base import Backend
from kproxy.backends.unavailable import UnavailableBackend
from kproxy.config.settings import Settings
from kproxy.core.net import Family
from kproxy.core.plan import Capabilities
from kproxy.daemon import config_watch, introspection
from kproxy.daemon import lock as node_lock
from kproxy.daemon.node_proxy import NodeProxy
from kproxy.errors import KproxyError
from kproxy.host import privileges, sysctls
from kproxy.metrics.daemon import Metrics
from kproxy.netfilter.errors import UnsupportedError
from kproxy.sources.feed import Feed
from kproxy.sources.opening import open_source
from kproxy.worker import Worker

log = logging.getLogger(__name__)

# How long a busy thread may keep the others waiting for the interpreter. The default is 5 ms,
# which is longer than a whole sync.
_SWITCH_SECONDS = 0.001


def run(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT. The rules stay in place."""
    privileges.require_net_admin()
    sys.setswitchinterval(_SWITCH_SECONDS)
    # The usual soft limit of 1024 is less than health check ports and idle clients can take.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    until_signalled(_serve(settings))


def until_signalled(work: Coroutine[Any, Any, None]) -> None:
    async def main() -> None:
        task = asyncio.ensure_future(work)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    try:
        uvloop.run(main())
    except ExceptionGroup as group:
        cause: Exception = group
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        raise cause if isinstance(cause, KproxyError) else group from None


async def _serve(settings: Settings) -> None:
    async with AsyncExitStack() as stack:
        registry = CollectorRegistry()
        source, events = await stack.enter_async_context(open_source(settings, registry))
        stack.enter_context(await node_lock.lock())
        worker = Worker()
        # These run before the lock is released, so the last write ends before another can begin.
        after_worker = stack.enter_context(ExitStack())
        stack.callback(worker.close)

        # The lists arrive while the kernel is probed.
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        feed = Feed(settings.proxy)
        tasks.create_task(source.follow(feed))
        choice = await worker.run(modes.choose, settings)
        backends, capabilities = await worker.run(_probe_backends, choice, settings, registry)
        settings = replace(settings, proxy=replace(settings.proxy, capabilities=capabilities))
        name = settings.proxy.node_name
        log.info("kproxy %s on node %s, in mode %s: %s", __version__, name, choice, choice.reason)
        sysctls.set_oom_score(settings.oom_score_adj)
        sysctls.tune_conntrack(settings.conntrack)
        if settings.ipvs.strict_arp:
            sysctls.enable_strict_arp()
        if settings.ipvs.is_mode:
            text = "mode ipvs is served by %s rules, not by IPVS; the default algorithm is %s"
            log.info(text, choice.mode, settings.proxy.default_algorithm)
        metrics = Metrics(registry, choice.mode)
        proxy = NodeProxy(settings, choice, backends, feed, worker, metrics, events)
        after_worker.callback(proxy.close)

        info = introspection.DaemonInfo(
            tuple(sys.argv[1:]), str(Path.cwd()), choice.mode, choice.flavor, capabilities
        )

        def describe() -> introspection.DaemonInfo:
            return replace(
                info,
                health=proxy.endpoint_health(),
                has_snapshot=proxy.has_synced(),
                has_yielded=proxy.has_yielded(),
            )

        tasks.create_task(introspection.serve(describe, proxy.snapshot, proxy.recent_traffic))
        if settings.config_file:
            tasks.create_task(config_watch.fail_on_change(settings.config_file))
        if events:
            events.node_event("Starting", f"kproxy {__version__} in mode {choice}")
            tasks.create_task(events.run())
        await proxy.run()


def _probe_backends(
    choice: modes.Choice, settings: Settings, registry: CollectorRegistry
) -> tuple[dict[Family, Backend], dict[Family, Capabilities]]:
    backends = modes.open_backends(choice, registry)
    capabilities = modes.usual_capabilities(choice.mode)
    failures: dict[Family, UnsupportedError] = {}
    for family, backend in backends.items():
        try:
            capabilities[family] = modes.probe(backend, family, settings)
            backend.prepare()
        except UnsupportedError as error:
            failures[family] = error
    if len(failures) == len(backends):
        raise failures[Family.IPV4]
    for family, failure in failures.items():
        log.info("not serving %s: %s", family, failure)
        backends[family] = unavailable = UnavailableBackend(str(failure))
        capabilities[family] = unavailable.capabilities
    return backends, capabilities
