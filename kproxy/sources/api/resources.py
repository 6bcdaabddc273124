"""Where each kind is in the API, and which of its objects a proxy needs."""

from http import HTTPStatus
from typing import NamedTuple

from kproxy.core.objects import (
    HEADLESS_LABEL,
    PROXY_NAME_LABEL,
    EndpointSlice,
    Kind,
    Node,
    Service,
    ServiceCIDR,
)


class Resource(NamedTuple):
    """One kind's path in the API, and the selectors to ask with."""

    kind: Kind
    path: str
    selectors: dict[str, str]
    # Servers before 1.33 have no ServiceCIDRs, and their roles no right to them.
    optional: bool = False
    # What to ask for if the server refuses `selectors`.
    older_selectors: dict[str, str] | None = None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def namespaced(self) -> bool:
        return self.kind in (Service, EndpointSlice)

    def for_older_server(self, status: int) -> "Resource | None":
        """What to ask for instead, if the answer may mean that the server is an older one."""
        if status != HTTPStatus.BAD_REQUEST or not self.older_selectors:
            return None
        return self._replace(selectors=self.older_selectors, older_selectors=None)


def resources(node_name: str, *, everything: bool) -> list[Resource]:
    """The resources to follow, with the selectors of kube-proxy 1.36 unless `everything` is set."""
    services = {} if everything else {"labelSelector": f"!{PROXY_NAME_LABEL}"}
    # Servers before 1.31 cannot select by clusterIP. The trackers skip headless Services too.
    with_ip = {} if everything else services | {"fieldSelector": "spec.clusterIP!=None"}
    slices = {} if everything else {"labelSelector": f"!{HEADLESS_LABEL}"}
    return [
        Resource(Service, "/api/v1/services", with_ip, older_selectors=services),
        Resource(EndpointSlice, "/apis/discovery.k8s.io/v1/endpointslices", slices),
        Resource(Node, "/api/v1/nodes", {"fieldSelector": f"metadata.name={node_name}"}),
        Resource(ServiceCIDR, "/apis/networking.k8s.io/v1/servicecidrs", {}, optional=True),
    ]
