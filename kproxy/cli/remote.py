"""Runs a command in the proxy's pod on other nodes, through the API server."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from kproxy.cli import cluster_settings, core_api, proxy_pods, terminal
from kproxy.config.settings import ClientConnection
from kproxy.config.values import Values
from kproxy.diagnosis import targets, words
from kproxy.errors import KproxyError

AT_ONCE = 8
# The flags that are for the caller's side, and those that commands pass on themselves.
_OWN_FLAGS = {
    *("--node", "--all-nodes", "--proxy-namespace", "--image", "--output"),
    *("clientConnection.kubeconfig", "--master", "--context", "--namespace"),
    *("--from", "--wait", "--timeout", "--watch", "--once", "--sort-by"),
}

_T = TypeVar("_T")


class Nodes:
    """The nodes that the flags name, and the proxy's pod on each."""

    def __init__(self, api: core_api.CoreApi, flags: Values, only: str) -> None:
        self.api, self._flags, self._only = api, flags, only
        self.names: list[str] = []
        self._pods: dict[str, proxy_pods.Pod] = {}

    async def find(self, selectors: tuple[str, ...] = proxy_pods.KPROXY) -> None:
        only = self._only
        names = [only] if only else await self.api.node_names("kubernetes.io/os!=windows")
        if not names:
            raise KproxyError("the cluster has no nodes")
        self._pods = await proxy_pods.by_node(self.api, selectors + proxy_pods.KUBE_PROXY, only)
        self.names = sorted(names)

    async def answer(
        self, node: str, command: str, arguments: Sequence[str], kind: type[_T], seconds: float
    ) -> _T | str:
        """The command's JSON as a `kind`, or else why the node could not be asked."""
        try:
            async with asyncio.timeout(seconds):
                output = await self._run(node, command, arguments)
            # A pod's log has the notes from standard error around the report.
            if start := re.search(r"^\{$", output, re.MULTILINE):
                found, _ = json.JSONDecoder().raw_decode(output, start.start())
                return msgspec.convert(found, kind)
            lines = output.strip().splitlines() or ["the command printed nothing"]
            cause = next((line for line in lines if line.startswith("kproxy: ")), lines[-1])
            if "executable file not found" in cause:
                cause = "its proxy's image has no kproxy; for a node on kube-proxy, use preflight"
        except TimeoutError:
            cause = f"the command did not finish in {seconds:g} s; is the node ready?"
        except (KproxyError, ValueError) as error:
            cause = str(error)
        return cause.removeprefix("kproxy: ")

    async def _run(self, node: str, command: str, arguments: Sequence[str]) -> str:
        if not (pod := self._pods.get(node)):
            program = "kube-proxy" if command == "preflight" else "kproxy"
            namespace = self._flags["--proxy-namespace"]
            raise KproxyError(f"no {program} pod of the namespace {namespace} runs there")
        if command == "preflight":
            return await self.api.run_pod(proxy_pods.preflight_pod(pod, self._flags["--image"]))
        line = ["kproxy", command, "--output=json", *arguments]
        return await self.api.exec(pod["metadata"]["name"], proxy_pods.container(pod)["name"], line)


def connection(flags: Values) -> ClientConnection:
    """The way to the cluster. It refuses the flags that other nodes could not follow."""
    if others := [given.origin for key, given in flags.given.items() if key not in _OWN_FLAGS]:
        raise KproxyError(f"{others[0]} cannot be given for other nodes, which use their own flags")
    if flags["--node"] and flags["--all-nodes"]:
        raise KproxyError("give either --node or --all-nodes")
    # As with kubectl's --server, --master replaces only the address in ~/.kube/config.
    return replace(cluster_settings.connection(flags, ClientConnection()), master=flags["--master"])


@asynccontextmanager
async def connect(way: ClientConnection, flags: Values, only: str = "") -> AsyncIterator[Nodes]:
    async with core_api.connect(way, flags["--proxy-namespace"]) as api:
        yield Nodes(api, flags, only or flags["--node"])


def targets_of(flags: Values, arguments: Sequence[str]) -> list[str]:
    """The TARGET, if any, with the caller's namespace."""
    namespace = cluster_settings.namespace(flags, connection(flags)) if arguments else ""
    return [str(targets.parse_target(each, namespace)) for each in arguments]


def ask_all(
    command: str,
    flags: Values,
    arguments: Sequence[str],
    kind: type[_T],
    *,
    only: str = "",
    at_once: int = AT_ONCE,
) -> tuple[dict[str, _T], dict[str, str]]:
    """The nodes' answers, and why each of the others gave none. It raises if none answered."""
    answers: dict[str, _T | str] = {}

    async def ask() -> None:
        async with connect(connection(flags), flags, only) as nodes:
            with terminal.progress("Finding the nodes"):
                await nodes.find(() if command == "preflight" else proxy_pods.KPROXY)

            async def ask_one(node: str) -> None:
                count = words.count(len(nodes.names), "node")
                with terminal.progress(f"{len(answers)} of {count} done"):
                    seconds = proxy_pods.TIME_LIMIT_SECONDS
                    answers[node] = await nodes.answer(node, command, arguments, kind, seconds)

            await for_each(nodes.names, ask_one, at_once)

    asyncio.run(ask())
    unasked = {node: why for node, why in sorted(answers.items()) if isinstance(why, str)}
    if len(unasked) == len(answers):
        raise KproxyError("{}: {}".format(*min(unasked.items())))
    return {n: each for n, each in sorted(answers.items()) if not isinstance(each, str)}, unasked


async def for_each(
    nodes: Collection[str], step: Callable[[str], Awaitable[None]], at_once: int
) -> None:
    waiting = iter(nodes)

    async def work() -> None:
        for node in waiting:
            await step(node)

    # On Ctrl-C the group waits for its tasks, so each can still delete its pod.
    async with asyncio.TaskGroup() as tasks:
        for _ in range(min(at_once, len(nodes))):
            tasks.create_task(work())
