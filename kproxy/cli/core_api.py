"""The commands' calls for Nodes, Pods and ConfigMaps, made with the caller's own rights.

Import this only where it is needed: kubernetes_asyncio loads every API type, which takes 0.5 s.
"""

import asyncio
import json
import shutil
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from subprocess import DEVNULL, PIPE
from typing import Any

from aiohttp import WSMsgType
from kubernetes_asyncio.client import CoreV1Api
from kubernetes_asyncio.stream.ws_client import ERROR_CHANNEL, STDERR_CHANNEL, STDOUT_CHANNEL

from kproxy.cli.api_session import TIMEOUT, ApiSession
from kproxy.config.settings import ClientConnection
from kproxy.errors import KproxyError
from kproxy.sources.api.errors import ApiError, malformed_response
from kproxy.sources.api.flow_control import retry_when_busy

_POLL_SECONDS = 1
_STARTING = (None, "ContainerCreating")


class CoreApi:
    """Calls for one cluster and namespace. They raise `KproxyError`.

    Objects stay JSON: the library's models would drop the fields that are newer than it is.
    """

    def __init__(
        self,
        connection: ClientConnection,
        namespace: str,
        session: ApiSession,
        clients: tuple[CoreV1Api, CoreV1Api],
    ) -> None:
        self._connection, self._namespace, self._session = connection, namespace, session
        self._api, self._websockets = clients

    async def node_names(self, labels: str) -> list[str]:
        nodes = await self._json(self._api.list_node, label_selector=labels)
        return [node["metadata"]["name"] for node in nodes["items"]]

    async def pods(self, labels: str, fields: str) -> list[Any]:
        selectors = {"label_selector": labels, "field_selector": fields}
        pods = await self._json(self._api.list_namespaced_pod, self._namespace, **selectors)
        return list(pods["items"])

    async def pods_on(self, node: str) -> list[Any]:
        """Those of every namespace. The server's cache has them indexed by node."""
        selectors = {"field_selector": f"spec.nodeName={node}", "resource_version": "0"}
        return list((await self._json(self._api.list_pod_for_all_namespaces, **selectors))["items"])

    async def config_map_entry(self, name: str, key: str) -> str:
        """Empty if it does not exist, or if this user may not read it."""
        try:
            found = await self._json(self._api.read_namespaced_config_map, name, self._namespace)
        except ApiError as error:
            if error.status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                return ""
            raise
        return str(found.get("data", {}).get(key, ""))

    async def run_pod(self, manifest: dict[str, Any]) -> str:
        """Create a pod, wait until it ends, delete it, and return its log."""
        pod = manifest["metadata"]["name"], self._namespace
        try:
            await self._call(self._api.create_namespaced_pod, self._namespace, manifest)
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                if _has_ended(await self._json(self._api.read_namespaced_pod, *pod)):
                    return await self._call(self._api.read_namespaced_pod_log, *pod)
        finally:
            with suppress(KproxyError):
                await self._call(self._api.delete_namespaced_pod, *pod)

    async def exec(self, pod: str, container: str, command: Sequence[str]) -> str:
        """Return a command's standard output, its standard error, and why it failed if it did."""
        try:
            return await self._exec_over_websocket(pod, container, command)
        except ApiError as error:
            # A WebSocket takes the right to `get` pods/exec. Many roles grant only `create`, and
            # some gateways pass only SPDY. kubectl then falls back to that older protocol.
            if not (error.status and shutil.which("kubectl")):
                raise
        return await self._kubectl("exec", pod, f"--container={container}", "--", *command)

    async def _exec_over_websocket(self, pod: str, container: str, command: Sequence[str]) -> str:
        # The library's type stubs know neither a list as the command nor the WebSocket result.
        connect: Callable[..., Any] = self._websockets.connect_get_namespaced_pod_exec
        options = {"container": container, "command": list(command), "stdout": True, "stderr": True}
        channels = {each: bytearray() for each in (STDOUT_CHANNEL, STDERR_CHANNEL, ERROR_CHANNEL)}
        with self._session.explaining_errors():
            async with await connect(pod, self._namespace, **options, _preload_content=False) as ws:
                async for message in ws:
                    # The first byte of each message is the number of its channel.
                    if message.type is WSMsgType.BINARY and message.data[1:]:
                        channels.get(message.data[0], bytearray()).extend(message.data[1:])
        output, errors, status = (each.decode(errors="replace") for each in channels.values())
        failure = json.loads(status).get("message", "") if status else "the connection was lost"
        return f"{output}\n{errors}\n{failure}"

    async def _kubectl(self, *arguments: str) -> str:
        given = self._connection
        flags = {"kubeconfig": given.kubeconfig, "context": given.context, "server": given.master}
        command = ["kubectl", *(f"--{name}={value}" for name, value in flags.items() if value)]
        command += [f"--namespace={self._namespace}", *arguments]
        process = await asyncio.create_subprocess_exec(
            *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
        )
        try:
            return b"".join(await process.communicate()).decode(errors="replace")
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()

    async def _json(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return json.loads(await self._call(method, *arguments, **options))
        except (ValueError, RecursionError):
            raise malformed_response(self._session.server, "an answer that is not JSON") from None

    async def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> str:
        """Call one of the library's methods, and return the body of the answer."""

        async def attempt() -> str:
            with self._session.explaining_errors():
                response = await method(
                    *arguments, **options, _preload_content=False, _request_timeout=TIMEOUT
                )
                return str(await response.text("utf-8", errors="replace"))

        return await retry_when_busy(attempt)


@asynccontextmanager
async def connect(connection: ClientConnection, namespace: str) -> AsyncIterator[CoreApi]:
    session = ApiSession(connection)
    async with session.clients() as clients:
        yield CoreApi(connection, namespace, session, clients)


def _has_ended(pod: dict[str, Any]) -> bool:
    """Raises if the pod will never run."""
    status = pod["status"]
    state = status.get("containerStatuses", [{}])[0].get("state", {})
    # kubelet refuses a whole pod in its status, and an image in the container's state.
    problem = status if status.get("reason") else state.get("waiting", {})
    if (reason := problem.get("reason")) not in _STARTING:
        advice = "; name kproxy's image with --image" if "Image" in reason else ""
        cause = problem.get("message") or reason
        raise KproxyError(f"pod/{pod['metadata']['name']} cannot run: {cause}{advice}")
    return "terminated" in state
