"""Runs the daemon on two nodes from web.yaml, edits that file, and shows where connections go."""

import json
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import yaml

from hack.testbed import SetupError, isolation, objects, wait
from hack.testbed.network import IPV4, Network
from hack.testbed.probe import PATIENCE, Answer, Flow, Target, ask_all
from hack.testbed.proxy import UNSET, Implementation, Proxy

CONNECTIONS = 200
INTRODUCTION = """\
Two nodes and their pods, as throwaway network namespaces. Each node runs kproxy --manifests.

            outside
        ┌──────┴──────┐
      node-a        node-b
    pod  a1  a2     b1  b2
"""


class Demo:
    def __init__(self, network: Network, manifests: Path) -> None:
        self._network, self._manifests = network, manifests
        self._service, self._slice = yaml.safe_load_all(
            Path(__file__).with_name("web.yaml").read_text()
        )
        self._save()

    def run(self) -> None:
        spec = self._service["spec"]
        [port] = spec["ports"]
        cluster_ip = Target(spec["clusterIP"], port["port"])
        node_port = Target(self._network.node_a.addresses[IPV4], port["nodePort"])

        print("1. The Service has four endpoints, and connections spread over them.")
        self._show("pod", cluster_ip, {"a1", "a2", "b1", "b2"})

        print("2. Scale down: a2 and b2 leave the manifest, and kproxy follows the edit.")
        del self._slice["endpoints"][2:]
        self._save()
        self._show("pod", cluster_ip, {"a1", "b1"})

        print("3. From outside, the NodePort reaches either node's pod but hides the client.")
        self._show("outside", node_port, {"a1", "b1"})

        print("4. externalTrafficPolicy: Local stays on the node and keeps the client's address.")
        spec["externalTrafficPolicy"] = "Local"
        self._save()
        self._show("outside", node_port, {"a1"})

        print("5. b1 crashes, and stays ready. It refuses connections, and no client notices.")
        self._network["b1"].refuse_connections()
        self._print("pod", cluster_ip, self._connect("pod", cluster_ip, patience=wait.DEADLINE))

    def _save(self) -> None:
        nodes = map(objects.node, self._network.nodes)
        items = [*nodes, self._service, self._slice]
        self._manifests.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))

    def _show(self, client: str, target: Target, pods: set[str]) -> None:
        """Wait until the last edit has taken effect, then show a fresh round of connections."""
        wait.eventually(lambda: {each.outcome for each in self._connect(client, target)}, pods)
        self._print(client, target, self._connect(client, target))

    def _print(self, client: str, target: Target, outcomes: list[Answer]) -> None:
        answers = Counter((each.outcome, each.client) for each in outcomes)
        source = self._network[client].addresses[IPV4]
        print(f"   {CONNECTIONS} from {client} ({source}) to {target.address}:{target.port}\n")
        for (pod, seen), count in sorted(answers.items()):
            bar = "█" * round(30 * count / CONNECTIONS)
            print(f"     {pod}  {bar:30} {count:3}   saw {seen}")
        print(flush=True)

    def _connect(self, client: str, target: Target, patience: float = PATIENCE) -> list[Answer]:
        echo, host = self._network.echo, self._network[client]
        with ExitStack() as stack:
            flows = [stack.enter_context(Flow(echo, host, target)) for _ in range(CONNECTIONS)]
            return ask_all(flows, patience)


def main() -> None:
    isolation.isolate()
    print(INTRODUCTION, flush=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kproxy-demo-")))
        network = stack.enter_context(Network())
        manifests = folder / "web.json"
        demo = Demo(network, manifests)
        proxies = [
            Proxy(node, Implementation.KPROXY, UNSET, folder, f"--manifests={manifests}")
            for node in network.nodes
        ]
        for proxy in proxies:
            proxy.start()
            stack.callback(proxy.process.stop)
        for proxy in proxies:
            proxy.wait_ready()
        demo.run()
    print("The namespaces are gone. This machine's own rules were never touched.")


if __name__ == "__main__":
    try:
        main()
    except (SetupError, RuntimeError) as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
