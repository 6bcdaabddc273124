"""The parts of the Kubernetes API objects that kproxy reads.

msgspec decodes JSON straight into these and skips every other field. Values are as the API sent
them; the trackers decide what is usable. Go writes an empty list as null, hence `| None`.
"""

from typing import ClassVar, NamedTuple, TypeAlias

from msgspec import Struct, field

SERVICE_NAME_LABEL = "kubernetes.io/service-name"
HEADLESS_LABEL = "service.kubernetes.io/headless"
PROXY_NAME_LABEL = "service.kubernetes.io/service-proxy-name"


class Key(NamedTuple):
    """An object's name. The namespace is empty for Nodes and ServiceCIDRs."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class _Fields(Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    pass


class ObjectMeta(_Fields, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class NamedObject(_Fields, frozen=True):
    """What every API object has."""

    metadata: ObjectMeta

    @property
    def key(self) -> Key:
        return Key(self.metadata.namespace, self.metadata.name)


class ServicePort(_Fields, frozen=True):
    port: int
    name: str = ""
    protocol: str = "TCP"
    target_port: int | str = 0
    node_port: int = 0


class ClientIPConfig(_Fields, frozen=True):
    timeout_seconds: int = 10800


class SessionAffinityConfig(_Fields, frozen=True):
    client_ip: ClientIPConfig = field(default=ClientIPConfig(), name="clientIP")


class ServiceSpec(_Fields, frozen=True):
    type: str = "ClusterIP"
    ports: tuple[ServicePort, ...] = ()
    selector: dict[str, str] = {}
    cluster_ip: str = field(default="", name="clusterIP")
    cluster_ips: tuple[str, ...] = field(default=(), name="clusterIPs")
    external_ips: tuple[str, ...] = field(default=(), name="externalIPs")
    external_name: str = ""
    # Only `diff` reads these three, to foresee what the cluster would assign.
    ip_families: tuple[str, ...] = ()
    load_balancer_ip: str = field(default="", name="loadBalancerIP")
    allocate_load_balancer_node_ports: bool = True
    internal_traffic_policy: str = "Cluster"
    external_traffic_policy: str = "Cluster"
    health_check_node_port: int = 0
    load_balancer_source_ranges: tuple[str, ...] = ()
    session_affinity: str = "None"
    session_affinity_config: SessionAffinityConfig = SessionAffinityConfig()


class LoadBalancerIngress(_Fields, frozen=True):
    ip: str = ""
    hostname: str = ""
    ip_mode: str = "VIP"


class LoadBalancerStatus(_Fields, frozen=True):
    ingress: tuple[LoadBalancerIngress, ...] = ()


class ServiceStatus(_Fields, frozen=True):
    load_balancer: LoadBalancerStatus = LoadBalancerStatus()


class Service(NamedObject, frozen=True):
    kind: ClassVar[str] = "Service"
    spec: ServiceSpec = field(default_factory=ServiceSpec)
    status: ServiceStatus = ServiceStatus()


class EndpointConditions(_Fields, frozen=True):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class Hint(_Fields, frozen=True):
    name: str


class EndpointHints(_Fields, frozen=True):
    for_zones: tuple[Hint, ...] = ()
    for_nodes: tuple[Hint, ...] = ()


class TargetRef(_Fields, frozen=True):
    name: str = ""


class SliceEndpoint(_Fields, frozen=True):
    addresses: tuple[str, ...] | None = None
    conditions: EndpointConditions = EndpointConditions()
    node_name: str = ""
    zone: str = ""
    hints: EndpointHints | None = None
    target_ref: TargetRef = TargetRef()


class EndpointPort(_Fields, frozen=True):
    name: str | None = None
    protocol: str = "TCP"
    port: int | None = None


class EndpointSlice(NamedObject, frozen=True):
    kind: ClassVar[str] = "EndpointSlice"
    address_type: str = ""
    endpoints: tuple[SliceEndpoint, ...] | None = None
    ports: tuple[EndpointPort, ...] | None = None


class Taint(_Fields, frozen=True):
    key: str


class NodeSpec(_Fields, frozen=True):
    pod_cidr: str = field(default="", name="podCIDR")
    pod_cidrs: tuple[str, ...] = field(default=(), name="podCIDRs")
    taints: tuple[Taint, ...] = ()


class NodeAddress(_Fields, frozen=True):
    type: str
    address: str


class NodeStatus(_Fields, frozen=True):
    addresses: tuple[NodeAddress, ...] = ()


class Node(NamedObject, frozen=True):
    kind: ClassVar[str] = "Node"
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()


class ServiceCIDRSpec(_Fields, frozen=True):
    cidrs: tuple[str, ...] = ()


class ServiceCIDR(NamedObject, frozen=True):
    kind: ClassVar[str] = "ServiceCIDR"
    spec: ServiceCIDRSpec = ServiceCIDRSpec()


ApiObject: TypeAlias = Service | EndpointSlice | Node | ServiceCIDR
Kind: TypeAlias = type[ApiObject]
KINDS: tuple[Kind, ...] = (Service, EndpointSlice, Node, ServiceCIDR)
