"""The pods that manifests describe, as far as a Service can tell them apart."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from kproxy.core.objects import Key, Service, ServicePort

# Where each kind has its pod. Rollout is Argo's, and DeploymentConfig OpenShift's.
_TEMPLATES: dict[str, tuple[str, ...]] = {
    "Pod": (),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    **dict.fromkeys(
        (
            *("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController"),
            *("Job", "Rollout", "DeploymentConfig"),
        ),
        ("spec", "template"),
    ),
}
KINDS = _TEMPLATES.keys()
# Controllers add these labels, so no template has them. A selector for a pod's name is matched
# against the name of its StatefulSet.
_POD_NAME = "statefulset.kubernetes.io/pod-name"
_ADDED_LABELS = ("apps.kubernetes.io/pod-index", "pod-template-hash", "rollouts-pod-template-hash")


class Workload(NamedTuple):
    """A Pod, or an object with a pod template, reduced to what a Service selects and targets."""

    kind: str
    key: Key
    labels: Mapping[str, str]
    # The containers' named ports, by name and protocol.
    ports: Mapping[tuple[str, str], int]
    scaled_to_zero: bool

    def __str__(self) -> str:
        return f"{self.kind} {self.key.name}"

    def target(self, port: ServicePort) -> int | None:
        """The number that a Service's port leads to in these pods, if any."""
        if isinstance(port.target_port, int):
            return port.target_port
        return self.ports.get((port.target_port, port.protocol))


def decode(kind: str, manifest: Any, namespace: str) -> Workload | None:
    """Read a workload, or return None if it has no pod. Invalid fields are ignored."""
    pod = _at(manifest, dict, *_TEMPLATES[kind])
    # Helm's hooks and tests often have the application's labels, but do not stay to serve.
    if not pod or "helm.sh/hook" in _at(manifest, dict, "metadata", "annotations"):
        return None
    name, own_namespace = (_at(manifest, str, "metadata", field) for field in ("name", "namespace"))
    labels = {k: str(v) for k, v in _at(pod, dict, "metadata", "labels").items()}
    if kind == "StatefulSet":
        labels[_POD_NAME] = name
    sidecars = _at(pod, list, "spec", "initContainers")
    containers = [
        *(each for each in sidecars if _at(each, str, "restartPolicy") == "Always"),
        *_at(pod, list, "spec", "containers"),
    ]
    ports = {
        (_at(port, str, "name"), _at(port, str, "protocol") or "TCP"): number
        for container in containers
        for port in _at(container, list, "ports")
        if (number := _at(port, int, "containerPort"))
    }
    idle = _at(manifest, dict, "spec").get("replicas") == 0
    return Workload(kind, Key(own_namespace or namespace, name), labels, ports, idle)


class Workloads:
    """A set of workloads, indexed by label. Of two with one kind and name, the later wins."""

    def __init__(self, workloads: Iterable[Workload] = ()) -> None:
        self._all = {(each.kind, each.key): each for each in workloads}
        self._labelled: dict[tuple[str, str, str], list[Workload]] = {}
        for _, each in sorted(self._all.items()):
            for label in each.labels.items():
                self._labelled.setdefault((each.key.namespace, *label), []).append(each)

    def __bool__(self) -> bool:
        return bool(self._all)

    def selected_by(self, service: Service) -> list[Workload]:
        wanted = {k: v for k, v in service.spec.selector.items() if k not in _ADDED_LABELS}
        if pod_name := service.spec.selector.get(_POD_NAME):
            wanted[_POD_NAME] = pod_name.rpartition("-")[0]
        lists = (
            self._labelled.get((service.key.namespace, *label), []) for label in wanted.items()
        )
        return [w for w in min(lists, key=len, default=[]) if wanted.items() <= w.labels.items()]


def _at(value: Any, shape: type, *path: str) -> Any:
    """The field at this path, or an empty one if it is missing or has another type."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, shape) else shape()
