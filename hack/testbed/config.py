"""A config file, for what no flag can set."""

import json

from hack.testbed.cluster import Cluster
from hack.testbed.network import CLUSTER_CIDRS


def masquerade_bit(cluster: Cluster, bit: int, **fields: str) -> str:
    """The flag that gives node-a's proxy this bit in any mode, and its usual settings.

    `fields` go into that mode's section too.
    """
    mode = cluster.proxy.configured_mode
    config = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(cluster.control_plane.kubeconfig)},
        "clusterCIDR": ",".join(CLUSTER_CIDRS.values()),
        "conntrack": {"maxPerCore": 0},
        "mode": mode,
        mode or "iptables": {"masqueradeBit": bit, **fields},
    }
    path = cluster.proxy.log.with_name(f"masquerade-bit-{bit}.json")
    path.write_text(json.dumps(config))
    return f"--config={path}"
