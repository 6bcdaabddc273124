"""`python3 -m hack.kind.scenarios [install] [migrate]`, on clusters that kind makes.

It needs kind, kubectl, and Docker or podman, and replaces a kind cluster named kproxy. After a
failure it prints what the cluster has to say, and leaves it running.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kproxy import __version__

ROOT = Path(__file__).parents[2]
ENGINE = os.environ.get("KIND_EXPERIMENTAL_PROVIDER", "docker")
NODES = CONTROL_PLANE, WORKER, OTHER_WORKER = [
    f"kproxy-{name}" for name in ("control-plane", "worker", "worker2")
]
OURS, THEIRS = {"kproxy"}, {"kube-proxy"}
DEADLINE = 300

_KUBECTL = ["kubectl", "--context=kind-kproxy", "--namespace=kube-system"]
_IN_CHECK = "--namespace=kproxy-check"


def install() -> None:
    """`make kind-up`, and a restart of a worker and of the control plane."""
    run("make", "kind-up")
    await_rules(OURS, OURS, OURS)
    await_service()
    logs = kubectl("logs", "-lapp.kubernetes.io/name=kproxy", "--all-containers", "--tail=-1")
    print(logs)
    assert logs.count("the size of the conntrack table is left to its host") == len(NODES)
    metrics = output(ENGINE, "exec", WORKER, "curl", "--silent", f"{OTHER_WORKER}:10249/metrics")
    assert "kproxy_build_info" in metrics

    for node in (WORKER, CONTROL_PLANE):
        # The node gets a new network namespace, and so starts with no rules.
        address = [ENGINE, "exec", node, "ip", "-4", "-brief", "address", "show", "eth0"]
        run(*address)
        run(ENGINE, "restart", "-t", "0", node)
        run(*address)  # It may have changed.
        await_rules(OURS, OURS, OURS)
        await_service()
        replace_web_pods()
        check()


def migrate() -> None:
    """The steps of docs/migrate.md, from kind's own kube-proxy and back."""
    image = [f"--image={name}" for name in os.environ.get("KIND_IMAGE", "").split()]
    config = (ROOT / "deploy/kind.yaml").read_text().replace("Mode: none", "Mode: iptables")
    run("deploy/build-image", ".cache/kproxy.tar")
    run("kind", "create", "cluster", "--name=kproxy", "--config=-", *image, input=config)
    run("kind", "load", "image-archive", "--name=kproxy", ".cache/kproxy.tar")
    check()
    await_rules(THEIRS, THEIRS, THEIRS)
    await_service()

    daemonset = "daemonset/kube-proxy"
    with without_failures():
        kubectl("patch", daemonset, "-p", '{"spec":{"updateStrategy":{"type":"OnDelete"}}}')
        kubectl("set", "image", daemonset, f"kube-proxy=localhost/kproxy:{__version__}")
        kubectl("delete", "pod", "-lk8s-app=kube-proxy", f"--field-selector=spec.nodeName={WORKER}")
        await_rules(THEIRS, OURS, THEIRS)
        kubectl("patch", daemonset, "-p", '{"spec":{"updateStrategy":{"type":"RollingUpdate"}}}')
        await_rollout(daemonset)
        await_rules(OURS, OURS, OURS)
        replace_web_pods()

        kubectl("rollout", "undo", daemonset)
        await_rollout(daemonset)
        await_rules(*[OURS | THEIRS] * len(NODES))
        kubectl("apply", "--filename=deploy/cleanup/")
        await_rollout("daemonset/kproxy-cleanup")
        kubectl("delete", "--filename=deploy/cleanup/")
        await_rules(THEIRS, THEIRS, THEIRS)
    replace_web_pods()
    check()


def check() -> None:
    run("tests/e2e/check", "--context=kind-kproxy")


def replace_web_pods() -> None:
    """Only a proxy that follows the API server finds the new ones."""
    old = kubectl("get", "pods", _IN_CHECK, "-lapp=web", "--output=name").split()
    kubectl("rollout", "restart", "deployment/web", _IN_CHECK)
    await_rollout("deployment/web", _IN_CHECK)
    kubectl("wait", "--for=delete", f"--timeout={DEADLINE}s", _IN_CHECK, *old)
    await_service()


def await_rollout(*workload: str) -> None:
    kubectl("rollout", "status", f"--timeout={DEADLINE}s", *workload)


def await_rules(*expected: set[str]) -> None:
    """Wait until each node has the rules of just these proxies."""

    def proxies(node: str) -> set[str]:
        listings = "nft list tables; iptables-nft-save; iptables-legacy-save"
        rules = output(ENGINE, "exec", node, "sh", "-ec", listings)
        telltales = {"kproxy": r"^table ip6? kproxy|^:KPROXY", "kube-proxy": r"^:KUBE-SVC-"}
        return {name for name, telltale in telltales.items() if re.search(telltale, rules, re.M)}

    until(lambda: tuple(map(proxies, NODES)) == expected, f"the rules of {expected}")


def await_service() -> None:
    """Wait until each node reaches the pods on both workers by their ClusterIP, every time."""

    def spreads(node: str) -> bool:
        command = ["curl", "--silent", "--fail-early", "--max-time", "2", "--write-out", "\\n"]
        answers = output(ENGINE, "exec", node, *command, *[web_url()] * 20).splitlines()
        return {answer.partition(" ")[0] for answer in answers} == {WORKER, OTHER_WORKER}

    until(lambda: all(map(spreads, NODES)), "every node to reach both pods")


def web_url() -> str:
    return "http://" + kubectl("get", "service/web", _IN_CHECK, "-ojsonpath={.spec.clusterIP}")


@contextmanager
def without_failures() -> Iterator[None]:
    """Meanwhile a pod keeps connecting to the ClusterIP."""
    load = ["python3", "/pods/client.py", "load", web_url()]
    command = [*_KUBECTL, "exec", "-i", _IN_CHECK, "client", "--", *load]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert client.stdout
        assert client.stdout.readline() == b"started\n"
        yield
        assert client.poll() is None, "the client ended early"
        report = json.loads(client.communicate(timeout=DEADLINE)[0])
    print(report)
    assert report["connections"] > 1
    assert report["failures"] == []


def until(condition: Callable[[], bool], what: str) -> None:
    """A command that fails counts as a false result."""
    start = time.monotonic()
    while time.monotonic() < start + DEADLINE:
        with suppress(subprocess.CalledProcessError):
            if condition():
                print(f"Waited {time.monotonic() - start:.0f} s for {what}", flush=True)
                return
        time.sleep(1)
    raise TimeoutError(f"gave up waiting for {what}")


def kubectl(*arguments: str) -> str:
    return output(*_KUBECTL, *arguments)


def output(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def run(*command: str, input: str | None = None) -> None:
    print("+", *command, flush=True)
    subprocess.run(command, cwd=ROOT, input=input, text=True, check=True)


def _report() -> None:
    for command in (
        "get pods --all-namespaces --output=wide",
        "get events --all-namespaces --field-selector=type=Warning",
        "logs --selector=pod-template-generation --all-containers --prefix --tail=100",
    ):
        subprocess.run([*_KUBECTL, *command.split()], check=False)


def main(names: list[str]) -> None:
    scenarios = {"install": install, "migrate": migrate}
    if not set(names) <= scenarios.keys():
        sys.exit(__doc__)
    for name in names or scenarios:
        run("make", "kind-down")
        try:
            scenarios[name]()
        except Exception:
            _report()
            raise
        print(f"Passed: {name}", flush=True)
    run("make", "kind-down")


if __name__ == "__main__":
    main(sys.argv[1:])
