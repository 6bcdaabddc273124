"""Tracks object events for one IP family, and hands them to a sync as a batch of changes."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from kproxy.core.endpoint_health import Health
from kproxy.core.endpoints import EndpointsChangeTracker, Slices
from kproxy.core.net import Cidr, Family
from kproxy.core.node import NodeInfo, node_info, plan_node, service_ranges
from kproxy.core.objects import ApiObject, EndpointSlice, Key, Kind, Node, Service, ServiceCIDR
from kproxy.core.plan import Capabilities, NodePlan
from kproxy.core.proxy_config import ProxyConfig
from kproxy.core.services import ServiceChangeTracker, ServiceInfo


class Batch(Struct, frozen=True):
    """What changed in one family since the last `drain`. Another thread can safely read it."""

    node: NodePlan
    services: dict[Key, ServiceInfo | None]
    slices: dict[Key, Slices]
    trigger_times: list[float]
    health: Health = {}


class ClusterTracker:
    """Follows every kind of object for one IP family."""

    def __init__(self, family: Family, config: ProxyConfig, started: float = 0.0) -> None:
        self._family, self._config = family, config
        self.services = ServiceChangeTracker(family, config.default_algorithm)
        self.endpoints = EndpointsChangeTracker(family, started)
        self.node = NodeInfo()
        self.health: Health = {each.key: each for each in config.health if each.family is family}
        self._service_cidrs: dict[Key, tuple[Cidr, ...]] = {}
        self._node_plan = plan_node(family, config, self.node, ())

    def update(self, obj: ApiObject) -> bool:
        """Record an added or modified object; return whether it calls for a sync."""
        match obj:
            case EndpointSlice():
                return self.endpoints.update(obj)
            case Service():
                if not self._config.allow_external_ips:
                    obj = replace(obj, spec=replace(obj.spec, external_ips=()))
                return self.services.update(obj)
            case ServiceCIDR():
                self._service_cidrs[obj.key] = service_ranges(obj)
            case Node() if obj.metadata.name == self._config.node_name:
                self.node = node_info(obj)
        return self._replan_node()

    def delete(self, kind: Kind, key: Key) -> bool:
        if kind is EndpointSlice:
            return self.endpoints.delete(key)
        if kind is Service:
            return self.services.delete(key)
        if kind is ServiceCIDR:
            self._service_cidrs.pop(key, None)
        elif key.name == self._config.node_name:
            # A deleted Node's pods and addresses still exist, so the rules stay as they are.
            self.node = replace(self.node, eligible=False)
        return self._replan_node()

    def limit_to(self, capabilities: Mapping[Family, Capabilities]) -> None:
        """Set the kernel's capabilities, which may become known after the first objects."""
        self._config = replace(self._config, capabilities=capabilities)
        self._replan_node()

    def drain(self) -> Batch:
        return Batch(self._node_plan, self.services.drain(), *self.endpoints.drain(), self.health)

    def _replan_node(self) -> bool:
        cidrs = (cidr for cidrs in self._service_cidrs.values() for cidr in cidrs)
        before = self._node_plan
        self._node_plan = plan_node(self._family, self._config, self.node, cidrs)
        return self._node_plan != before


def first_batch(family: Family, config: ProxyConfig, objects: Iterable[ApiObject]) -> Batch:
    """The batch that a fresh start would see."""
    tracker = ClusterTracker(family, config)
    for obj in objects:
        tracker.update(obj)
    return tracker.drain()
