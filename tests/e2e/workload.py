"""The Deployment, its Services and their clients."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hack.testbed import web
from hack.testbed.namespace import Namespace
from tests.e2e.cluster import DEADLINE, ROOT, Cluster

NAMESPACE = "kproxy-check"
PODS = ROOT / "tests/e2e/pods"
MANIFESTS = ROOT / "tests/e2e/manifests"
# As in services.yaml.
NODE_PORT = 30080
HEALTH_CHECK_PORT = 30081
STICKY_IP = "10.96.0.20"
# The outside client routes this to node-a.
LOAD_BALANCER_IP = "198.19.0.1"


class Workload:
    """`deploy` needs a proxy on the nodes. It can be called again under another."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # What a kind cluster comes with.
        cluster.kubectl("create", "configmap", "pods", f"--from-file={PODS}")
        cluster.kubectl("apply", "--filename", MANIFESTS / "dns.yaml")

    def deploy(self) -> None:
        self.check()
        self.kubectl("apply", "--filename", MANIFESTS / "services.yaml")
        status = {"status": {"loadBalancer": {"ingress": [{"ip": LOAD_BALANCER_IP}]}}}
        self.kubectl("patch", "service/local", "--subresource=status", "-p", json.dumps(status))
        self.cluster_ip = self._cluster.get("-n", NAMESPACE, "service/web")["spec"]["clusterIP"]
        self._cluster.worker.node.run(
            sys.executable, PODS / "client.py", "get", f"http://{STICKY_IP}"
        )
        for url in [*self._node_port_urls(), f"http://{LOAD_BALANCER_IP}"]:
            self._cluster.outside.run(sys.executable, PODS / "client.py", "get", url)

    def check(self) -> str:
        """The check that `make kind-up` ends with."""
        return self._cluster.run(ROOT / "tests/e2e/check")

    def kubectl(self, *arguments: str | Path) -> str:
        return self._cluster.kubectl(f"--namespace={NAMESPACE}", *arguments)

    def get_from_pod(self, url: str) -> str:
        return self.kubectl("exec", "client", "--", "python3", "/pods/client.py", "get", url)

    def replace_pods(self, *environment: str) -> None:
        """Roll the Deployment, by any change to its environment, until the old pods are gone."""
        old = [pod["metadata"]["name"] for pod in self._cluster.pods(NAMESPACE, "app=web")]
        action = ("set", "env") if environment else ("rollout", "restart")
        self.kubectl(*action, "deployment/web", *environment)
        self._cluster.await_rollout(NAMESPACE, "deployment/web")
        self.kubectl("wait", "--for=delete", f"--timeout={DEADLINE}s", "pod", *old)

    @contextmanager
    def without_failures(self, *more_urls: str, allowed: str = "") -> Iterator[None]:
        """Meanwhile a pod keeps connecting to the ClusterIP, and an outsider to the NodePorts.

        `allowed` is a pattern for failures that do not count.
        """
        cluster = self._cluster
        in_pod = ["env", *cluster.environment, "kubectl", "exec", "-i", "-n", NAMESPACE, "client"]
        in_pod += ["--", "python3", "/pods/client.py", "load", *[f"http://{self.cluster_ip}"] * 4]
        outside = [sys.executable, str(PODS / "client.py"), "load", *self._node_port_urls()]
        with ExitStack() as stack:
            stack.enter_context(_load(cluster.control_plane.node, in_pod, allowed))
            stack.enter_context(_load(cluster.outside, [*outside, *more_urls], allowed))
            yield

    def _node_port_urls(self) -> list[str]:
        return [f"http://{machine.address}:{NODE_PORT}" for machine in self._cluster.machines]


def answers(client: Namespace, address: str, port: int = 80) -> set[str]:
    """The answers to enough connections that neither pod is missed by chance."""
    return {web.get(client, address, port).text for _ in range(40)}


@contextmanager
def _load(host: Namespace, command: list[str], allowed: str) -> Iterator[None]:
    with host.entered():
        client = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with client:
        assert client.stdout.readline() == "started\n"
        yield
        assert client.poll() is None, "the client ended early"
        report = json.loads(client.communicate(timeout=DEADLINE)[0])
    print(f"{report['connections']} connections from {host.name}; failed: {report['failures']}")
    assert [each for each in report["failures"] if not (allowed and re.search(allowed, each))] == []
    assert report["connections"] > 1
