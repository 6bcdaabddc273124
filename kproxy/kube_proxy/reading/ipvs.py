"""kube-proxy's IPVS mode. Its masquerading and source ranges are in ipsets, which are not read."""

from kproxy.core.net import Family
from kproxy.core.plan import Client, Frontend
from kproxy.host import addresses
from kproxy.kube_proxy.ipvs import INTERFACE
from kproxy.kube_proxy.reading.ruleset import REJECTED, Handling, Outcome, Ruleset
from kproxy.netfilter import ipvs


def read(family: Family, planned: set[Frontend]) -> Ruleset:
    """A node port is a virtual server on each of the node's addresses; `planned` tells which."""
    if not ipvs.is_loaded() or not (service_ips := addresses.interface_ips(INTERFACE)):
        return Ruleset({})
    local_ips, frontends = addresses.local_ips(family), {}
    for frontend, reals in ipvs.virtual_servers().items():
        endpoints = frozenset(real.address for real in reals if real.weight)
        node_port = Frontend(b"", frontend.protocol, frontend.port)
        key = frontend if frontend.ip in service_ips else node_port
        # A removed port stays, with no endpoint in use, until its connections have ended.
        if frontend.ip in local_ips and (key in planned or (key.ip and endpoints)):
            outcome = Outcome("forwarded", endpoints) if endpoints else REJECTED
            frontends[key] = Handling(dict.fromkeys(Client, outcome))
    return Ruleset(frontends)
