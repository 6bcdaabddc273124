"""healthCheckNodePort: tells load balancers whether this node has a ready endpoint."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable

from kproxy.core.applied import Applied
from kproxy.core.net import Address
from kproxy.core.objects import Key
from kproxy.core.plan import ServicePlan, WarningEvent
from kproxy.host.addresses import local_ips
from kproxy.serving import files
from kproxy.serving.http import HttpServer
from kproxy.serving.listener import BIND_RETRY_SECONDS, Listener, cause
from kproxy.serving.messages import NOT_FOUND, Request, Response, respond
from kproxy.waiting import is_set_within

log = logging.getLogger(__name__)


class HealthCheckPorts:
    """One family's health check servers. A sync changes their answers, and then their sockets."""

    def __init__(
        self, proxy_healthy: Callable[[], bool], warn: Callable[[ServicePlan, WarningEvent], None]
    ) -> None:
        self._proxy_healthy, self._warn = proxy_healthy, warn
        self._server = HttpServer(self._handle)
        self._applied: Applied | None = None
        self._listeners: dict[Address, Listener] = {}
        # The ports that cannot be bound, each with the Service that was warned about it.
        self._failed: dict[int, Key] = {}
        self._outdated = asyncio.Event()

    def synced(self, applied: Applied) -> None:
        before, self._applied = self._applied, applied
        same_ports = before and before.health_check_ports is applied.health_check_ports
        if not (before and same_ports and before.node == applied.node):
            self._outdated.set()

    def addresses_changed(self) -> None:
        self._outdated.set()

    async def run(self) -> None:
        settled = True
        try:
            while True:
                await is_set_within(self._outdated, None if settled else BIND_RETRY_SECONDS)
                self._outdated.clear()
                try:
                    await self._listen_on(await self._ips())
                    settled = not self._failed
                except OSError as error:
                    log.warning("cannot read the node's addresses for health checks: %s", error)
                    settled = False
        finally:
            for listener in self._listeners.values():
                listener.close()

    async def _ips(self) -> Iterable[bytes]:
        if not (self._applied and self._applied.health_check_ports):
            return ()
        node = self._applied.node
        if not node.node_port_ranges:
            return [bytes(node.family.size)]
        return filter(node.in_node_port_ranges, await asyncio.to_thread(local_ips, node.family))

    async def _listen_on(self, ips: Iterable[bytes]) -> None:
        ports = self._applied.health_check_ports if self._applied else ()
        wanted = {Address(ip, port) for ip in ips for port in ports}
        for address in self._listeners.keys() - wanted:
            self._listeners.pop(address).close()
        failed_before, self._failed = self._failed, {}
        for address in sorted(wanted - self._listeners.keys()):
            try:
                self._listeners[address] = Listener(address, self._server.accept, files.spare())
            except OSError as error:
                service = self._service_at(address.port)
                if service is None or address.port in self._failed:
                    continue
                self._failed[address.port] = service.key
                if failed_before.get(address.port) != service.key:
                    message = f"cannot serve the health check on {address}: {cause(error)}"
                    self._warn(service, WarningEvent("FailedToStartServiceHealthcheck", message))
            else:
                # Yield to the event loop, so that probes are answered while thousands of ports
                # open.
                await asyncio.sleep(0)

    def _service_at(self, port: int) -> ServicePlan | None:
        key = self._applied and self._applied.health_check_ports.get(port)
        return self._applied.plans[key] if self._applied and key else None

    def _handle(self, request: Request) -> Response:
        service = self._service_at(request.port)
        if not (service and service.health_check):
            return NOT_FOUND
        count, healthy = service.health_check.local_endpoints, self._proxy_healthy()
        body = {
            "service": service.key._asdict(),
            "localEndpoints": count,
            "serviceProxyHealthy": healthy,
        }
        return respond(
            json.dumps(body, indent="\t").encode(),
            "application/json",
            200 if count and healthy else 503,
            {"X-Load-Balancing-Endpoint-Weight": str(count)},
        )
