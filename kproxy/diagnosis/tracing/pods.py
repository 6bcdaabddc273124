"""Which addresses are pods on this node, with only the rights that the daemon has."""

from collections.abc import Iterator
from http import HTTPStatus
from typing import NamedTuple

from kproxy.config.settings import ClientConnection
from kproxy.core.net import Family, parse_ip
from kproxy.core.objects import Key
from kproxy.diagnosis.view import View
from kproxy.errors import KproxyError
from kproxy.host import addresses, routes

_POD_LINKS = ("veth", "netkit", "bridge", "openvswitch")


class Pod(NamedTuple):
    """A pod's addresses and its node."""

    ips: list[bytes]
    node_name: str


def is_local_pod(view: View, ip: bytes) -> bool:
    """Whether the address is in this node's pod range, or directly behind a veth or a bridge."""
    try:
        route = routes.route_to(ip)
    except OSError:
        return False
    if route.is_local or any(ip in cidr for cidr in view.node.pod_cidrs):
        return not route.is_local
    return (
        not route.gateway
        and routes.link_kind(route.interface) in _POD_LINKS
        and addresses.link_ips(route.interface).isdisjoint(view.node.ips)
    )


def local_pods(view: View, family: Family) -> Iterator[bytes]:
    """Endpoints on this node, and then the pods among its neighbours.

    Those of kube-system come first, as they are the least likely to have a NetworkPolicy.
    """
    slices = view.families[family].slices
    endpoints = (
        endpoint.ip
        for key in sorted(slices, key=lambda key: (key.namespace != "kube-system", key))
        for info in slices[key]
        for endpoint in info.endpoints
        if endpoint.node_name == view.config.node_name and endpoint.ready
    )
    ranges = [c for c in (*view.node.pod_cidrs, *view.config.cluster_cidrs) if c.family is family]
    known = sorted(ip for ip, answered in routes.neighbours().items() if answered)
    near = (ip for ip in known if any(ip in cidr for cidr in ranges))
    return (ip for ip in dict.fromkeys((*endpoints, *near)) if is_local_pod(view, ip))


async def look_up(connection: ClientConnection, key: Key) -> Pod:
    """Read the Pod or, without the right to, find it among its namespace's endpoints."""
    from kproxy.sources.api.client import connect
    from kproxy.sources.api.errors import ApiError

    async with connect(connection) as client:
        try:
            pod = await client.get(f"/api/v1/namespaces/{key.namespace}/pods/{key.name}")
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise KproxyError(f"there is no pod {key}") from None
            if error.status != HTTPStatus.FORBIDDEN:
                raise
        else:
            ips = [parse_ip(each["ip"]) for each in pod["status"].get("podIPs", ())]
            if not ips:
                raise KproxyError(f"pod {key} has no address yet")
            return Pod(ips, pod["spec"].get("nodeName", ""))
        path = f"/apis/discovery.k8s.io/v1/namespaces/{key.namespace}/endpointslices"
        slices = (await client.get(path))["items"]
    found = [
        endpoint
        for each in slices
        if each["addressType"] in list(Family)
        for endpoint in each.get("endpoints") or ()
        if endpoint.get("targetRef", {}).items() >= {("kind", "Pod"), ("name", key.name)}
    ]
    if not found:
        raise KproxyError(
            f"kproxy may not read pods, and {key} is no Service's endpoint; give --from its "
            f"address, from `kubectl -n {key.namespace} get pod {key.name} -o wide`"
        )
    return Pod([parse_ip(each["addresses"][0]) for each in found], found[0].get("nodeName", ""))
