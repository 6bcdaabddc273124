"""The daemon's applied state as the commands get it: lines of JSON, one for each Service.

Lines keep each step short, so that the daemon's other threads go on while it is written.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct, json, msgpack
from msgspec.structs import replace

from kproxy.core.applied import Applied
from kproxy.core.endpoints import SliceInfo, Slices, WeightedEndpoint
from kproxy.core.net import Family
from kproxy.core.node import NodeInfo
from kproxy.core.objects import Key, ObjectMeta, Service
from kproxy.core.plan import Change, NodePlan, Pool, PortPlan, ServicePlan, TrafficPolicy


class Snapshot(NamedTuple):
    """What is applied in each family, and the objects that the commands explain it by."""

    families: Sequence[Applied]
    # This node's Node, if the cluster has it.
    node: NodeInfo | None
    # Each Service that the daemon follows, as `encode_service` gives it.
    services: Sequence[bytes]


class _Header(Struct):
    families: list[NodePlan]
    refused: list[list[Key]]
    node: NodeInfo | None
    services: Sequence[bytes]
    plan_count: int


class _WeightedSlice(SliceInfo, frozen=True, gc=False):
    endpoints: tuple[WeightedEndpoint, ...]


class _Line(Struct):
    # The plan's pools have no endpoints, because a port's frontends would each repeat them.
    plan: ServicePlan
    # The pools of each port.
    pools: list[dict[TrafficPolicy, Pool]]
    slices: tuple[_WeightedSlice, ...]


def encode_service(service: Service) -> bytes:
    """What the commands read of a Service, in a form that takes little memory."""
    metadata = service.metadata
    brief = ObjectMeta(metadata.name, metadata.namespace, labels=metadata.labels)
    # The encoder's own result keeps the spare room that it grew into, so it is copied.
    return bytes(memoryview(msgpack.encode(Service(brief, service.spec, service.status))))


def decode_service(encoded: bytes) -> Service:
    return msgpack.decode(encoded, type=Service)


def encode(snapshot: Snapshot) -> Iterator[bytes]:
    families = snapshot.families
    nodes, refused = [each.node for each in families], [list(each.refused) for each in families]
    count = sum(len(each.plans) for each in families)
    yield json.encode(_Header(nodes, refused, snapshot.node, snapshot.services, count)) + b"\n"
    for applied in families:
        for key, plan in applied.plans.items():
            pools = [port.pools() for port in plan.ports]
            ports = tuple(port.with_pools(_emptied) for port in plan.ports)
            line = {"plan": replace(plan, ports=ports), "pools": pools}
            yield json.encode(line | {"slices": applied.slices.get(key, ())}) + b"\n"


def decode(lines: Iterable[bytes]) -> Snapshot:
    """Raises `ValueError` if the lines are cut short, or are not a snapshot."""
    lines, decoder = iter(lines), json.Decoder(_Line)
    header = json.decode(next(lines, b""), type=_Header)
    changes: dict[Family, list[Change]] = {family: [] for family in Family}
    slices: dict[Family, dict[Key, Slices]] = {family: {} for family in Family}
    for _ in range(header.plan_count):
        line = decoder.decode(next(lines, b""))
        plan = replace(line.plan, ports=tuple(map(_refilled, line.plan.ports, line.pools)))
        changes[family := Family.of(plan.cluster_ip)].append(Change(None, plan))
        slices[family][plan.key] = line.slices
    families = [
        Applied(node).after(node, changes[node.family], slices[node.family], refused)
        for node, refused in zip(header.families, header.refused, strict=True)
    ]
    return Snapshot(families, header.node, header.services)


def _emptied(pool: Pool) -> Pool:
    return Pool(pool.policy, pool.basis, ())


def _refilled(port: PortPlan, pools: dict[TrafficPolicy, Pool]) -> PortPlan:
    return port.with_pools(lambda pool: pools[pool.policy])
