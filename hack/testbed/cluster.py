"""A network whose nodes run a proxy that follows a real API server."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from hack.testbed import objects, wait
from hack.testbed.api import ApiError, Object
from hack.testbed.control_plane import ControlPlane
from hack.testbed.network import IPV4, Family, Network
from hack.testbed.probe import Answer, Flow, Target, ask_all
from hack.testbed.proxy import AnySetup, Implementation, Proxy, rules_of
from hack.testbed.services import Endpoint, Service, external_address

# Enough connections to miss one of three equally likely endpoints less than once in 10^8 times.
TRIES = 50

_numbers = itertools.count(1)


class Cluster:
    """Several can share one control plane: their hosts have the same names and addresses.

    `proxy` is node-a's, the one under test, and gets `flags`. `proxy_b` runs only on request.
    `family` is the default for new Services. The attribute `setup` is as for a `Proxy`.
    """

    def __init__(
        self,
        control_plane: ControlPlane,
        implementation: Implementation,
        setup: AnySetup,
        folder: Path,
        flags: Sequence[str] = (),
        network: Network | None = None,
    ) -> None:
        self.control_plane = control_plane
        self.api = control_plane.api
        self.implementation = implementation
        self.setup = rules_of(implementation, setup)
        self.family = IPV4
        self.network = network or Network()
        self._services: list[Service] = []
        self._undo = ExitStack()
        self._batching = False

        source = f"--kubeconfig={control_plane.kubeconfig}"
        for node in self.network.nodes:
            with suppress(ApiError):  # another cluster has made it
                self.api.create(objects.node(node))
            control_plane.connect(node)
        self.proxy, self.proxy_b = (
            Proxy(node, implementation, setup, folder, source) for node in self.network.nodes
        )
        # Those that have been started.
        self.proxies = [self.proxy]
        self.proxy.start(*flags)
        name = f"sentinel-{next(_numbers)}"
        manifest = objects.service(name, list(Family), [objects.port(1)])
        self._sentinel = Service(self.api, self.network, manifest, synced=lambda: None)
        self.proxy.wait_ready()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()
        self._sentinel.delete()
        self.proxy.process.kill()
        self.network.__exit__()

    def service(
        self,
        *endpoints: str | Endpoint,
        protocol: str = "TCP",
        ports: Sequence[Object] = (),
        families: Sequence[Family] = (),
        name: str = "",
        **spec: Any,
    ) -> Service:
        """Create a Service, by default on port 80, and wait for its rules."""
        manifest = objects.service(
            name or f"service-{next(_numbers)}",
            families or [self.family],
            ports or [objects.port(80, protocol)],
            **spec,
        )
        with self.batch():
            service = Service(self.api, self.network, manifest, self.sync)
            self._services.append(service)
            if endpoints:
                service.set_endpoints(*endpoints)
        return service

    def load_balancer(self, *endpoints: str | Endpoint, **options: Any) -> Service:
        """Create a Service that has all four kinds of frontend."""
        families = options.get("families", [self.family])
        options.setdefault("externalIPs", [external_address(family) for family in families])
        with self.batch():
            service = self.service(*endpoints, type="LoadBalancer", **options)
            service.set_ingress(*({"ip": external_address(family)} for family in families))
        return service

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Make several changes and wait for the proxies once."""
        with self.unsynced():
            yield
        self.sync()

    @contextmanager
    def unsynced(self) -> Iterator[None]:
        """Make changes without waiting for the proxies."""
        outer, self._batching = self._batching, True
        try:
            yield
        finally:
            self._batching = outer

    def sync(self) -> None:
        """Wait until every running proxy has applied all Service and slice changes so far.

        Each watch delivers in order. The sentinel's port gets a new name, so it answers only
        once a sync has seen both the latest Service and the latest slice. That shows only the
        sync's first commit. So the port then gets a new number, which takes a later sync.
        """
        if self._batching:
            return
        name = f"p{next(_numbers)}"
        self._move_sentinel(name)
        self._sentinel.set_endpoints("gateway")
        self._wait_for_sentinel()
        self._move_sentinel(name)
        self._wait_for_sentinel()
        for proxy in self.proxies:
            if proxy.process.running:
                proxy.wait_for_restore()

    def use_flags(self, *flags: str) -> None:
        """Have node-a's proxy running with just these extra flags, restarting only if needed."""
        if flags != self.proxy.flags or not self.proxy.process.running:
            self.proxy.restart(*flags)

    def use_node_b(self, *flags: str) -> None:
        """Run node-b's proxy too, until `reset`."""
        self.proxy_b.start(*flags)
        self.proxies.append(self.proxy_b)
        self.defer(self.proxies.pop)
        self.defer(self.proxy_b.process.kill)
        self.proxy_b.wait_ready()

    def patch_node(self, changes: Object, subresource: str = "") -> None:
        """Change node-a's Node until `reset`. `sync` does not cover Nodes: wait on the effect."""
        node = objects.node(self.network.node_a)
        self._undo.callback(self._restore_node)
        self.api.patch(node, changes, subresource)

    def defer(self, action: Callable[..., object], *arguments: Any) -> None:
        """Have `reset` call this."""
        self._undo.callback(action, *arguments)

    def reset(self) -> None:
        """Remove the Services and close the flows made so far, and undo what was deferred."""
        with self.unsynced():
            self._undo.close()
            while self._services:
                if not (service := self._services.pop()).deleted:
                    service.delete()

    def address(self, host: str) -> str:
        return self.network[host].addresses[self.family]

    def flow(self, client: str, target: Target, **options: Any) -> Flow:
        """Open a socket that stays open until `reset`."""
        return self._undo.enter_context(self._open(client, target, **options))

    def probe(self, client: str, target: Target, **options: Any) -> Answer:
        """Make one new connection."""
        return self.answers(client, target, 1, **options)[0]

    def outcomes(self, client: str, target: Target, **options: Any) -> set[str]:
        """All that becomes of many new connections: hosts' names, REFUSED, DROPPED and so on."""
        return {answer.outcome for answer in self.answers(client, target, **options)}

    def expect(
        self,
        clients: str | Sequence[str],
        targets: Target | Sequence[Target],
        outcomes: set[str],
        *,
        masqueraded: bool | None = None,
        **options: Any,
    ) -> None:
        """Assert that each client sees just these outcomes at each target. Drops cost one wait."""
        __tracebackhide__ = True
        clients = [clients] if isinstance(clients, str) else clients
        targets = [targets] if isinstance(targets, Target) else targets
        pairs = list(itertools.product(clients, targets))
        # With one outcome there is none to miss, and a stray one shows up soon enough.
        tries = TRIES if len(outcomes) > 1 else TRIES // 4
        with ExitStack() as stack:
            flows = [
                stack.enter_context(self._open(*pair, **options))
                for pair in pairs
                for _ in range(tries)
            ]
            answers = iter(ask_all(flows))
        for client, target in pairs:
            own = list(itertools.islice(answers, tries))
            seen = {answer.outcome for answer in own}
            assert seen == outcomes, f"{client} to {target}: saw {seen}, expected {outcomes}"
            for answer in own if masqueraded is not None else ():
                assert answer.masqueraded == masqueraded, f"{client} to {target}: {answer}"

    def answers(
        self, client: str, target: Target, tries: int = TRIES, **options: Any
    ) -> list[Answer]:
        with ExitStack() as stack:
            flows = [
                stack.enter_context(self._open(client, target, **options)) for _ in range(tries)
            ]
            return ask_all(flows)

    def _open(self, client: str, target: Target, **options: Any) -> Flow:
        return Flow(self.network.echo, self.network[client], target, **options)

    def _move_sentinel(self, port_name: str) -> None:
        self._sentinel.update(ports=[objects.port(next(_numbers) % 65535 + 1, name=port_name)])

    def _wait_for_sentinel(self) -> None:
        for proxy in self.proxies:
            for family in Family if proxy.process.running else ():
                target = self._sentinel.frontend("cluster_ip", family)
                answers = partial(self._sentinel_answers, proxy.node.name, target)
                proxy.process.until(answers, f"{proxy.node.name} to sync {family}", wait.DEADLINE)

    def _sentinel_answers(self, node: str, target: Target) -> bool:
        with self._open(node, target) as flow:
            return flow.ask(patience=0.002).outcome == "gateway"

    def _restore_node(self) -> None:
        node = objects.node(self.network.node_a)
        self.api.patch(node, {"metadata": node["metadata"], "spec": {"taints": None}})
        self.api.patch(node, {"status": node["status"]}, "status")
