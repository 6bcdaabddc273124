"""`top`'s figures for a whole cluster, with the names of the pods behind the addresses."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from kproxy.cli import remote
from kproxy.cli.top.source import Source
from kproxy.config.settings import ClientConnection
from kproxy.config.values import Values
from kproxy.core.objects import Key
from kproxy.diagnosis.top import Peer, Top
from kproxy.errors import KproxyError

_ASK_SECONDS = 20
_AT_ONCE = 32
# A node's pods are listed again after this long, or after the shorter time for an unknown address.
_NAMES_SECONDS, _UNKNOWN_SECONDS = 300, 30


class _Name(NamedTuple):
    pod: str
    workload: str


class _Cluster(Source):
    def __init__(self, nodes: remote.Nodes) -> None:
        super().__init__()
        self._nodes, self._notes = nodes, list[str]()
        # For each node: when its pods were listed, and their names by address.
        self._names: dict[str, tuple[float, dict[str, _Name]]] = {}

    async def ask(self, service: Key | None) -> None:
        await self._nodes.find()
        self.node_count = len(self._nodes.names)
        self.answers = {n: self.answers[n] for n in self._nodes.names if n in self.answers}

        async def ask_one(node: str) -> None:
            arguments = [str(service)] if service else []
            answer = await self._nodes.answer(node, "top", arguments, Top, _ASK_SECONDS)
            self.answers[node] = Top(unasked={node: answer}) if isinstance(answer, str) else answer

        await remote.for_each(self._nodes.names, ask_one, _AT_ONCE)
        peers = (peer for answer in self.answers.values() for peer in _peers(answer))
        stale = {peer.node for peer in peers if peer.node and self._is_stale(peer)}
        self._notes = []
        await remote.for_each(sorted(stale), self._list_pods, _AT_ONCE)

    async def total(self, order: str) -> Top:
        total = await super().total(order)
        total.notes += self._notes
        for peer in _peers(total):
            names = self._names[peer.node][1] if peer.node in self._names else {}
            peer.pod, peer.workload = names.get(peer.address, ("", ""))
        return total

    def _is_stale(self, peer: Peer) -> bool:
        if peer.node not in self._names:
            return True
        at, names = self._names[peer.node]
        return time.monotonic() - at > (
            _NAMES_SECONDS if peer.address in names else _UNKNOWN_SECONDS
        )

    async def _list_pods(self, node: str) -> None:
        if self._notes:
            return
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                pods = await self._nodes.api.pods_on(node)
        except (KproxyError, TimeoutError) as error:
            why = str(error) or "no answer"
            self._notes = [f"pods are shown by address, as they cannot be listed: {why}"]
        else:
            self._names[node] = time.monotonic(), dict(n for pod in pods for n in _names(node, pod))


@asynccontextmanager
async def whole_cluster(connection: ClientConnection, flags: Values) -> AsyncIterator[Source]:
    async with remote.connect(connection, flags) as nodes:
        yield _Cluster(nodes)


def _peers(top: Top) -> Iterator[Peer]:
    return (peer for each in top.services for peer in (*each.endpoints, *each.clients))


def _names(node: str, pod: dict[str, Any]) -> Iterator[tuple[str, _Name]]:
    metadata, status = pod["metadata"], pod.get("status", {})
    # A pod that has ended keeps its address in its status, though another may have it now.
    if status.get("phase") in ("Succeeded", "Failed"):
        return
    name = _Name(f"{metadata['namespace']}/{metadata['name']}", _workload(metadata))
    if pod["spec"].get("hostNetwork"):
        name = _Name("", f"Node/{node}")
    yield from ((each["ip"], name) for each in status.get("podIPs", ()))


def _workload(metadata: dict[str, Any]) -> str:
    owner = next((o for o in metadata.get("ownerReferences", ()) if o.get("controller")), None)
    if not owner:
        return ""
    suffix = metadata.get("labels", {}).get("pod-template-hash")
    if owner["kind"] == "ReplicaSet" and suffix:
        return f"Deployment/{owner['name'].removesuffix(f'-{suffix}')}"
    return f"{owner['kind']}/{owner['name']}"
