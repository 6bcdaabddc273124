"""The pods of kproxy and kube-proxy, and the pod that runs `preflight` in place of the latter."""

import re
import secrets
import shlex
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, TypeAlias

from kproxy.cli.core_api import CoreApi

Pod: TypeAlias = dict[str, Any]

# The longest that a command on a node may take, with the pull of its image.
TIME_LIMIT_SECONDS = 300

# The second label finds the pods of a Helm release that has another name.
KPROXY = ("app.kubernetes.io/name=kproxy", "k8s-app=kproxy")
# Static pods and AKS have the second label. Either kind of pod may run kproxy's image.
KUBE_PROXY = ("k8s-app=kube-proxy", "component=kube-proxy")

_PROGRAMS = ("kube-proxy", "kproxy")
_SHELL_OPERATOR = re.compile(r"\d*[<>|&;]")
# These fields decide what kube-proxy can see and do. Ports and probes are left out.
_POD_FIELDS = (
    "nodeName",
    "hostNetwork",
    "dnsPolicy",
    "hostAliases",
    "serviceAccountName",
    "automountServiceAccountToken",
    "imagePullSecrets",
    "securityContext",
    "tolerations",
    "volumes",
)
_CONTAINER_FIELDS = ("env", "envFrom", "securityContext", "volumeMounts", "workingDir")


async def by_node(api: CoreApi, selectors: tuple[str, ...], node: str) -> dict[str, Pod]:
    """Each node's running proxy, or only `node`'s. An earlier selector wins."""
    fields = "status.phase=Running" + (f",spec.nodeName={node}" if node else "")
    return {
        pod["spec"]["nodeName"]: pod
        for selector in reversed(selectors)
        for pod in await api.pods(selector, fields)
    }


def container(pod: Pod) -> dict[str, Any]:
    containers: list[dict[str, Any]] = pod["spec"]["containers"]
    return next((each for each in containers if each["name"] in _PROGRAMS), containers[0])


def preflight_pod(pod: Pod, image: str) -> Pod:
    """A copy of kube-proxy's pod with kproxy's image. With no labels, no DaemonSet adopts it."""
    metadata, theirs = pod["metadata"], container(pod)
    ours = {name: theirs[name] for name in _CONTAINER_FIELDS if name in theirs}
    command = ["kproxy", "preflight", "--output=json", *_flags(theirs)]
    # If the caller is killed before it deletes the pod, the pod goes with kube-proxy's.
    owner = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"kproxy-preflight-{secrets.token_hex(4)}",
            "ownerReferences": [owner],
        },
        "spec": {
            **{name: pod["spec"][name] for name in _POD_FIELDS if name in pod["spec"]},
            "containers": [{**ours, "name": "preflight", "image": image, "command": command}],
            "restartPolicy": "Never",
            "activeDeadlineSeconds": TIME_LIMIT_SECONDS,
            "terminationGracePeriodSeconds": 1,
        },
    }


def _flags(container: dict[str, Any]) -> list[str]:
    """kube-proxy's flags, without any shell or log runner that starts it."""
    words = [*container.get("command", ()), *container.get("args", ())]
    if "-c" in words[:-1]:
        words = shlex.split(words[words.index("-c") + 1].replace("\\\n", ""))
    starts = (n for n, word in enumerate(words, 1) if PurePosixPath(word).name in _PROGRAMS)
    start = next((n for n in starts if not words[n - 1].startswith("-")), 0)
    return list(takewhile(lambda word: not _SHELL_OPERATOR.match(word), words[start:]))
