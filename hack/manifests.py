"""`make manifests` writes the plain manifests and the Kustomize base from the chart's defaults.

It also copies the monitoring files into the chart, because helm warns of every symbolic link.
"""

import re
import subprocess
from pathlib import Path

import yaml

from hack import tools

DEPLOY = Path(__file__).parents[1] / "deploy"
CHART = DEPLOY / "chart"

_GENERATED = "# Written by `make manifests` from deploy/chart.\n"
_DAEMONSET = """\
# kproxy for a cluster that has no kube-proxy. It works unedited once the nodes have the image.
# See docs/install.md. After a change to the ConfigMap:
#
#   kubectl --namespace kube-system rollout restart daemonset/kproxy
#
"""
_CLEANUP = """\
# Removes kproxy's rules from every node. The rules of a running kube-proxy stay. Stop kproxy
# first: a pod here keeps trying while kproxy runs on its node, and would succeed during a restart.
# That is why this file has a folder of its own, where `kubectl apply -f deploy/` does not look.
#
#   kubectl apply -f deploy/cleanup/
#   kubectl --namespace kube-system rollout status daemonset/kproxy-cleanup
#   kubectl delete -f deploy/cleanup/
#
"""
_MONITORING = ("prometheus/podmonitor.yaml", "prometheus/rules.yaml", "grafana/dashboard.json")
# Only Helm keeps the checksum up to date.
_HELMS_OWN = re.compile(r"^(# Source: | +checksum/config: ).*\n", re.MULTILINE)


def generate() -> dict[Path, str]:
    """The text of each file."""
    proxy = _documents(template())
    cleanup = _documents(template("--set=cleanup=true", release="kproxy-cleanup"))
    [config_map] = [each for each in proxy if yaml.safe_load(each)["kind"] == "ConfigMap"]
    config = yaml.safe_load(config_map)["data"]["config.conf"]
    return {
        DEPLOY / "daemonset.yaml": _DAEMONSET + _file(proxy),
        DEPLOY / "cleanup/daemonset.yaml": _CLEANUP + _file(cleanup),
        DEPLOY / "kustomize/resources.yaml": _file([each for each in proxy if each != config_map]),
        DEPLOY / "kustomize/config.conf": _file([config]),
        **{CHART / "files" / Path(name).name: (DEPLOY / name).read_text() for name in _MONITORING},
    }


def template(*flags: str, values: str = "", release: str = "kproxy") -> str:
    """What `helm template` prints for a release in kube-system, or raise with its complaint."""
    command = [tools.require("helm"), "template", release, CHART, "--namespace=kube-system"]
    command += ["--kube-version=1.30.0", "--values=-", *flags]
    helm = subprocess.run(command, input=values, capture_output=True, text=True, check=False)
    if helm.returncode:
        raise RuntimeError(helm.stderr)
    return helm.stdout


def _documents(rendered: str) -> list[str]:
    """Split helm's output as text, which keeps the comments."""
    documents = re.split(r"^---\n", _HELMS_OWN.sub("", rendered), flags=re.MULTILINE)
    return [document.strip() + "\n" for document in documents if document.strip()]


def _file(documents: list[str]) -> str:
    return _GENERATED + "---\n".join(documents)


if __name__ == "__main__":
    for path, text in generate().items():
        path.write_text(text)
