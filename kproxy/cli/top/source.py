"""Where `top` gets its figures: the latest answer of each node."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kproxy.core.objects import Key
from kproxy.daemon import introspection
from kproxy.diagnosis import top
from kproxy.diagnosis.top import Top
from kproxy.errors import KproxyError
from kproxy.host.privileges import require_net_admin


class Source(ABC):
    """Answers come in while `ask` runs, so a screen need not wait for the slowest node."""

    def __init__(self) -> None:
        self.answers: dict[str, Top] = {}
        self.node_count = 1

    @abstractmethod
    async def ask(self, service: Key | None) -> None:
        """Ask every node once, about one Service or about all."""

    async def total(self, order: str) -> Top:
        total = top.merged(answer for _, answer in sorted(self.answers.items()))
        total.services = top.in_order(total.services, order)
        for each in total.services:
            each.endpoints = top.in_order(each.endpoints, order)
        return total


class _ThisNode(Source):
    async def ask(self, service: Key | None) -> None:
        self.answers = {"": await asyncio.to_thread(_read, service)}


@asynccontextmanager
async def this_node() -> AsyncIterator[Source]:
    require_net_admin()
    yield _ThisNode()


def _read(service: Key | None) -> Top:
    # Imported here because it needs Linux.
    from kproxy.diagnosis import top_node

    daemon = introspection.running_daemon()
    if not (daemon and daemon.has_snapshot):
        raise KproxyError("kproxy has not synced on this node")
    families = introspection.applied_snapshot().families
    if service and not any(service in each.plans for each in families):
        raise KproxyError(f"there is no Service {service} with a ClusterIP")
    try:
        return top_node.read(families, introspection.recent_traffic(), daemon.health, service)
    except OSError as error:
        raise KproxyError(f"cannot read conntrack: {error.strerror or error}") from None
