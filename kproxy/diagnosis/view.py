"""The commands' view of a cluster: its Services at one moment, and one node's plans for them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kproxy.core.cluster import first_batch
from kproxy.core.endpoints import Endpoint, Slices
from kproxy.core.frontends import FrontendIndex
from kproxy.core.merging import MergedSlices
from kproxy.core.net import Address, Family
from kproxy.core.node import NodeInfo, node_info
from kproxy.core.objects import ApiObject, Key, Node, ObjectMeta, Service
from kproxy.core.plan import FrontendPlan, NodePlan, PortPlan, ServicePlan
from kproxy.core.planner import Planner
from kproxy.core.proxy_config import ProxyConfig
from kproxy.core.snapshot import Snapshot, decode_service


class FamilyView(NamedTuple):
    """One family's plans, and the slices behind them."""

    node: NodePlan
    plans: dict[Key, ServicePlan]
    slices: Mapping[Key, Slices]


class PortView(NamedTuple):
    """One port of a Service, in one family."""

    service: Service
    node: NodePlan
    slices: Slices
    plan: PortPlan

    def __str__(self) -> str:
        return f"{self.service.key}:{self.plan.port_text}"

    def endpoints(self) -> dict[Address, Endpoint]:
        """All the port's endpoints, whether or not they are in use."""
        name = None if self.plan.is_range else (self.plan.name, self.plan.protocol)
        return dict(sorted(MergedSlices(self.slices, self.node).endpoints(name).items()))


class View:
    """Some Services, and one node's plans for them in both families."""

    def __init__(
        self,
        config: ProxyConfig,
        services: Iterable[Service],
        nodes: dict[str, NodeInfo],
        families: dict[Family, FamilyView],
    ) -> None:
        self.config, self.nodes, self.families = config, nodes, families
        self.services = {service.key: service for service in services}
        self.node = nodes.get(config.node_name, NodeInfo())

    @classmethod
    def planned(cls, config: ProxyConfig, objects: Sequence[ApiObject]) -> "View":
        """The view that a newly started daemon would have of these objects."""
        families = {}
        for family in Family:
            batch, planner = first_batch(family, config, objects), Planner()
            planner.apply(batch)
            slices = {key: planner.slices(key) for key in planner.resliced(batch)}
            slices = {key: each for key, each in slices.items() if each}
            families[family] = FamilyView(batch.node, planner.plans, slices)
        nodes = {obj.key.name: node_info(obj) for obj in objects if isinstance(obj, Node)}
        return cls(config, (obj for obj in objects if isinstance(obj, Service)), nodes, families)

    @classmethod
    def applied(cls, config: ProxyConfig, taken: Snapshot) -> "View":
        """The view of what the running daemon has applied to the kernel."""
        families = {
            each.node.family: FamilyView(each.node, dict(sorted(each.plans.items())), each.slices)
            for each in taken.families
        }
        # A deleted Service keeps its rules until a sync succeeds, so it gets an empty object.
        keys = (key for each in families.values() for key in each.plans)
        bare = (Service(ObjectMeta(key.name, key.namespace)) for key in keys)
        nodes = {config.node_name: taken.node} if taken.node else {}
        return cls(config, (*bare, *map(decode_service, taken.services)), nodes, families)

    def index(self, family: Family) -> FrontendIndex[tuple[PortView, FrontendPlan]]:
        """The frontends of one family, for looking a packet up."""
        every = (each for key in self.families[family].plans for each in self.frontends(key))
        own = {plan.frontend: (port, plan) for port, plan in every if port.node.family is family}
        return FrontendIndex[tuple[PortView, FrontendPlan]]().changed(own)

    def plans(self, key: Key) -> list[ServicePlan]:
        """The Service's plan in each family that it has."""
        return [family.plans[key] for family in self.families.values() if key in family.plans]

    def families_in_use(self) -> list[Family]:
        """The IP families that some Service has, or IPv4 if there is no Service."""
        return [family for family, each in self.families.items() if each.plans] or [Family.IPV4]

    def endpoint_nodes(self) -> set[str]:
        """The nodes that some endpoint names."""
        every = (
            info for each in self.families.values() for s in each.slices.values() for info in s
        )
        return {endpoint.node_name for info in every for endpoint in info.endpoints} - {""}

    def ports(self, key: Key) -> Iterator[PortView]:
        for node, plans, slices in self.families.values():
            for port in plans[key].ports if key in plans else ():
                yield PortView(self.services[key], node, slices.get(key, ()), port)

    def frontends(self, key: Key) -> Iterator[tuple[PortView, FrontendPlan]]:
        return ((port, frontend) for port in self.ports(key) for frontend in port.plan.frontends)
