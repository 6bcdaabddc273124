"""A Service with its slices, written to the API server the way controllers would."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from hack.testbed import objects
from hack.testbed.api import Api, Object
from hack.testbed.network import ECHO_PORTS, EXTERNAL_CIDRS, Family, Network, nth
from hack.testbed.probe import Target

_external_numbers = itertools.count(1)


class Endpoint:
    """A host's name or a bare address, with conditions and hints as for `objects.endpoint`."""

    def __init__(self, host: str, **state: Any) -> None:
        self.host = host
        self.state = state

    def __repr__(self) -> str:
        return f"Endpoint({self.host!r}, **{self.state})"


def unready(host: str, **state: Any) -> Endpoint:
    return Endpoint(host, ready=False, serving=False, terminating=False, **state)


def draining(host: str, **state: Any) -> Endpoint:
    """Terminating, but still serving."""
    return Endpoint(host, ready=False, serving=True, terminating=True, **state)


def external_address(family: Family) -> str:
    """An address, routed to node-a, that nothing has used before."""
    return nth(EXTERNAL_CIDRS, next(_external_numbers))[family]


class Service:
    """Every change calls `synced` before it returns.

    The frontend properties describe the first port in the first family; `frontend` gives any.
    """

    def __init__(
        self, api: Api, network: Network, manifest: Object, synced: Callable[[], None]
    ) -> None:
        self._api = api
        self._network = network
        self._synced = synced
        self._slices: dict[str, Object] = {}
        self.name: str = manifest["metadata"]["name"]
        self.families = [Family(family) for family in manifest["spec"]["ipFamilies"]]
        self.object = api.create(manifest)
        self.deleted = False

    @property
    def spec(self) -> Any:
        return self.object["spec"]

    @property
    def cluster_ip(self) -> Target:
        return self.frontend("cluster_ip")

    @property
    def node_port(self) -> Target:
        return self.frontend("node_port")

    @property
    def external_ip(self) -> Target:
        return self.frontend("external_ip")

    @property
    def load_balancer_ip(self) -> Target:
        return self.frontend("load_balancer_ip")

    @property
    def external_frontends(self) -> list[Target]:
        return [self.node_port, self.external_ip, self.load_balancer_ip]

    @property
    def frontends(self) -> list[Target]:
        return [self.cluster_ip, *self.external_frontends]

    @property
    def endpoints(self) -> list[Object]:
        return [each for item in self._slices.values() for each in item.get("endpoints") or ()]

    def frontend(self, kind: str, family: Family | None = None, port: int = 0) -> Target:
        """`kind` names one of the four properties above, and `port` is an index into the ports."""
        targets = self._targets(kind, self.spec["ports"][port])
        return next(t for t in targets if Family.of(t.address) is (family or self.families[0]))

    def all_frontends(self) -> list[Target]:
        """Of every port, kind and family."""
        kinds = ["cluster_ip", "node_port", "external_ip", "load_balancer_ip"]
        return [t for port in self.spec["ports"] for k in kinds for t in self._targets(k, port)]

    def warnings(self) -> list[str]:
        """The notes of the proxy's warning Events about this Service."""
        events = self._api.request("GET", "/apis/events.k8s.io/v1/namespaces/default/events")
        return [
            event["note"]
            for event in events["items"]
            if event["type"] == "Warning" and event["regarding"]["name"] == self.name
            # The API server has warnings of its own, when its repair loop races with a creation.
            if event["reportingController"] == "kube-proxy"
        ]

    def update(self, **spec: Any) -> None:
        self.patch({"spec": spec})

    def patch(self, changes: Object) -> None:
        self.object = self._api.patch(self.object, changes)
        self._synced()

    def annotate(self, name: str, value: str | None) -> None:
        self.patch({"metadata": {"annotations": {name: value}}})

    def set_ingress(self, *ingress: Object) -> None:
        status = {"status": {"loadBalancer": {"ingress": ingress}}}
        self.object = self._api.patch(self.object, status, "status")
        self._synced()

    def set_endpoints(
        self,
        *endpoints: str | Endpoint,
        slice: str = "main",
        ports: Sequence[Object] = (),
        weight: str | None = None,
    ) -> None:
        """Write one slice per family. Unless told, every port leads to the first echo port."""
        ports = ports or [
            objects.port(ECHO_PORTS[0], port["protocol"], port.get("name", ""))
            for port in self.spec["ports"]
        ]
        for family in self.families:
            name = f"{self.name}-{slice}-{family.lower()}"
            members = [self._endpoint(endpoint, family) for endpoint in endpoints]
            manifest = objects.endpoint_slice(name, self.name, family, ports, members)
            if weight is not None:
                manifest["metadata"]["annotations"] = {"kproxy/weight": weight}
            write = self._api.replace if name in self._slices else self._api.create
            self._slices[name] = write(manifest)
        self._synced()

    def delete_slice(self, slice: str = "main") -> None:
        for family in self.families:
            self._api.delete(self._slices.pop(f"{self.name}-{slice}-{family.lower()}"))
        self._synced()

    def delete(self) -> None:
        self.deleted = True
        for item in (self.object, *self._slices.values()):
            self._api.delete(item)
        self._synced()

    def _targets(self, kind: str, port: Object) -> list[Target]:
        ingress = self.object["status"]["loadBalancer"].get("ingress", [])
        addresses = {
            "cluster_ip": self.spec["clusterIPs"],
            "node_port": self._network.node_a.addresses.values(),
            "external_ip": self.spec.get("externalIPs", []),
            "load_balancer_ip": [entry["ip"] for entry in ingress if "ip" in entry],
        }[kind]
        number = port.get("nodePort" if kind == "node_port" else "port")
        return [Target(address, number, port["protocol"]) for address in addresses if number]

    def _endpoint(self, endpoint: str | Endpoint, family: Family) -> Object:
        if isinstance(endpoint, str):
            endpoint = Endpoint(endpoint)
        if not (host := self._network.hosts.get(endpoint.host)):
            return objects.endpoint(endpoint.host, **endpoint.state)
        return objects.endpoint(host.addresses[family], host.node, pod=host.name, **endpoint.state)
