"""A 95 : 5 split over 2 and 8 pods, whose slices the real EndpointSlice controller writes.

Run `python -m hack.benchmarks.steering`. It fails if the split is over half a point out, or if a
connection is lost while the split moves to 0 : 100.
"""

import tempfile
from collections import Counter
from pathlib import Path

from hack.testbed import binaries, isolation, objects, wait
from hack.testbed.cluster import Cluster
from hack.testbed.control_plane import ControlPlane
from hack.testbed.network import ECHO_PORTS, IPV4
from hack.testbed.process import Process
from hack.testbed.proxy import UNSET, Implementation
from hack.testbed.stream import Route, Stream

CONNECTIONS, AT_ONCE, TOLERANCE = 30_000, 100, 0.5
PODS = {"stable": 2, "canary": 8}
_NAMESPACE = "/api/v1/namespaces/default"


def deploy(cluster: Cluster, track: str, first_index: int) -> set[str]:
    """Pods with a Service that selects them. There is no kubelet, so their status is written."""
    names = {f"{track}-{number}" for number in range(PODS[track])}
    for index, name in enumerate(sorted(names), first_index):
        host = cluster.network.add_pod(name, cluster.network.nodes[index % 2], index)
        spec = {"nodeName": host.node, "containers": [{"name": "web", "image": "web"}]}
        pod = {"metadata": {"name": name, "labels": {"track": track}}, "spec": spec}
        created = cluster.api.request("POST", f"{_NAMESPACE}/pods", pod)
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "podIP": host.addresses[IPV4], "conditions": ready}
        cluster.api.request("PUT", f"{_NAMESPACE}/pods/{name}/status", created | {"status": status})
    port = objects.port(80) | {"targetPort": ECHO_PORTS[0]}
    service = cluster.service(name=track, ports=[port], selector={"track": track})
    wait.eventually(lambda: cluster.outcomes("pod", service.cluster_ip, tries=AT_ONCE), names)
    return names


def measure(cluster: Cluster) -> bool:
    cluster.api.request("POST", f"{_NAMESPACE}/serviceaccounts", {"metadata": {"name": "default"}})
    stable, canary = deploy(cluster, "stable", 100), deploy(cluster, "canary", 110)
    web = cluster.service(name="web")
    web.annotate("kproxy/backends", "stable=95,canary=5")
    seen = Counter[str]()
    for _ in range(CONNECTIONS // AT_ONCE):
        seen.update(each.outcome for each in cluster.answers("pod", web.cluster_ip, AT_ONCE))
    shares = [100 * sum(seen[pod] for pod in pods) / CONNECTIONS for pods in (stable, canary)]
    print(f"95 : 5 gave {shares[0]:.2f} : {shares[1]:.2f} of {CONNECTIONS:,} connections")

    routes = [Route("pod", web.cluster_ip, stable | canary)] * 20
    with Stream(cluster.network, routes, held=routes, rate=500) as stream:
        for share in range(90, -1, -10):
            web.annotate("kproxy/backends", f"stable={share},canary={100 - share}")
            for _ in range(5):
                stream.lap()
    print(f"on the way to 0 : 100, {len(stream.lost)} of {stream.made:,} connections were lost")
    cluster.expect("pod", web.cluster_ip, canary)
    return not stream.lost and abs(shares[0] - 95) <= TOLERANCE >= abs(shares[1] - 5)


def main() -> None:
    binaries.require("etcd", "kube-apiserver", "kube-controller-manager")
    isolation.isolate()
    with tempfile.TemporaryDirectory(prefix="kproxy-bench-") as name:
        folder = Path(name)
        with (
            ControlPlane(folder / "control-plane") as control_plane,
            Cluster(control_plane, Implementation.KPROXY, UNSET, folder / "proxy") as cluster,
        ):
            command = [
                binaries.find("kube-controller-manager"),
                f"--kubeconfig={control_plane.admin_kubeconfig}",
                "--controllers=endpointslice-controller",
                "--leader-elect=false",
                "--secure-port=0",
            ]
            controller = Process(control_plane.namespace, command, folder / "controller.log")
            try:
                raise SystemExit(0 if measure(cluster) else 1)
            finally:
                controller.kill()


if __name__ == "__main__":
    main()
