"""`kproxy --discover-to`: the two files that kubeadm would have written for kube-proxy.

A pod cannot use the `kubernetes` Service before the proxy serves it, so the API server's address
has to come from the node. Only the address is passed on, never kubelet's credentials.
"""

import logging
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml

from kproxy.config import export, types
from kproxy.config.settings import ClientConnection
from kproxy.config.values import Given, Values
from kproxy.core.proxy_config import DetectLocalMode
from kproxy.documents import read_documents
from kproxy.errors import KproxyError
from kproxy.sources.api import kubeconfig

log = logging.getLogger(__name__)

# The pod mounts the node's /etc/kubernetes in the same place, and its /var/lib below /host.
KUBELET_KUBECONFIGS = (
    Path("/etc/kubernetes/kubelet.conf"),  # kubeadm, and so kind and kubespray
    Path("/etc/kubernetes/kubeconfig-kubelet"),  # Talos
    Path("/etc/kubernetes/kubelet/kubeconfig"),  # Bottlerocket
    Path("/host/var/lib/kubelet/kubeconfig"),  # kOps, EKS and AKS
    Path("/host/var/lib/rancher/k3s/agent/kubelet.kubeconfig"),
    Path("/host/var/lib/rancher/rke2/agent/kubelet.kubeconfig"),
    Path("/host/var/lib/k0s/kubelet.conf"),
)
# Where the pod mounts the ConfigMap kubeadm-config.
CLUSTER_CONFIGURATION = Path("/etc/kubeadm/ClusterConfiguration")
CONNTRACK_MAX = Path("/proc/sys/net/netfilter/nf_conntrack_max")

_KUBECONFIG = "clientConnection.kubeconfig"
_MAX_PER_CORE = "conntrack.maxPerCore"


class _Networking(msgspec.Struct, rename="camel"):
    pod_subnet: str | None = None


class _ClusterConfiguration(msgspec.Struct):
    networking: _Networking | None = None


def run(values: Values, folder: Path) -> None:
    """Write the settings to config.conf, with what they leave open filled in."""
    if not values[_KUBECONFIG]:
        path = folder.absolute() / "kubeconfig.conf"
        _write(path, _pod_kubeconfig(_api_server(values["--master"])))
        values.given[_KUBECONFIG] = Given(str(path), "--discover-to")
    detector = values["detectLocalMode"] or DetectLocalMode.CLUSTER_CIDR
    if detector is DetectLocalMode.CLUSTER_CIDR and not values["clusterCIDR"]:
        values.given["clusterCIDR"] = Given(_pod_network(), str(CLUSTER_CONFIGURATION))
    if _MAX_PER_CORE not in values.given and _shares_conntrack_limit():
        log.info("this node is a container, so the size of the conntrack table is left to its host")
        values.given[_MAX_PER_CORE] = Given(0, "--discover-to")
    _write(folder / "config.conf", export.config_file(values))


def _api_server(master: str) -> kubeconfig.Cluster:
    if master:
        return kubeconfig.find(ClientConnection(master=master))[0]
    try:
        path = _kubelet_kubeconfig()
        cluster, _ = kubeconfig.find(ClientConnection(kubeconfig=path))
    except KproxyError as error:
        cause = str(error).partition("; ")[0]  # without its advice, which is about --kubeconfig
        raise KproxyError(
            f"cannot find the API server's address: {cause}; give https://HOST:PORT as apiServer "
            "in the chart's values or the ConfigMap kproxy, or as --master"
        ) from None
    log.info("the API server is at %s, according to %s", cluster.server, path)
    return cluster


def _kubelet_kubeconfig() -> Path:
    """Find kubelet's kubeconfig. The newest wins, as an earlier distribution may have left one."""
    written: dict[Path, float] = {}
    for path in KUBELET_KUBECONFIGS:
        with suppress(OSError):
            written[path] = path.stat().st_mtime
    if not written:
        places = ", ".join(map(str, KUBELET_KUBECONFIGS))
        raise KproxyError(f"kubelet's kubeconfig is not to be seen at any of {places}")
    return max(written, key=written.__getitem__)


def _shares_conntrack_limit() -> bool:
    """Whether this node is a container, whose host owns nf_conntrack_max.

    The kernel makes that file read-only in every network namespace but the machine's own. Its
    mode shows this even in a pod, where all of /proc/sys is mounted read-only.
    """
    try:
        return not CONNTRACK_MAX.stat().st_mode & stat.S_IWUSR
    except OSError:  # The module is not loaded yet.
        return False


def _pod_network() -> str:
    try:
        exists = CLUSTER_CONFIGURATION.exists()
        subnet = pod_subnet(CLUSTER_CONFIGURATION.read_bytes()) if exists else ""
    except (OSError, KproxyError) as error:
        raise KproxyError(
            f"cannot find the pod network in {CLUSTER_CONFIGURATION}: {error}; set clusterCIDR"
        ) from None
    if subnet:
        log.info("the pod network is %s, according to kubeadm-config", subnet)
    else:
        log.warning(
            "the pod network is in no kubeadm-config, so traffic from pods cannot be told from "
            "the rest; set clusterCIDR or detectLocalMode"
        )
    return subnet


def pod_subnet(data: bytes) -> str:
    """The pod network in kubeadm's ClusterConfiguration, if it has one."""
    document = next(read_documents(data, CLUSTER_CONFIGURATION.name), None)
    try:
        networking = document and msgspec.convert(document.value, _ClusterConfiguration).networking
    except msgspec.ValidationError as error:
        raise KproxyError(str(error)) from None
    subnet = (networking and networking.pod_subnet) or ""
    try:
        types.CIDR_PAIR.parse(subnet)
    except ValueError:
        raise KproxyError(types.CIDR_PAIR.refusal("networking.podSubnet", subnet)) from None
    return subnet


def _pod_kubeconfig(api_server: kubeconfig.Cluster) -> dict[str, Any]:
    account = kubeconfig.SERVICE_ACCOUNT
    cluster = {"server": api_server.server, "certificate-authority": str(account / "ca.crt")}
    if api_server.tls_server_name:
        cluster["tls-server-name"] = api_server.tls_server_name
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "kproxy", "cluster": cluster}],
        "users": [{"name": "kproxy", "user": {"tokenFile": str(account / "token")}}],
        "contexts": [{"name": "kproxy", "context": {"cluster": "kproxy", "user": "kproxy"}}],
        "current-context": "kproxy",
    }


def _write(path: Path, document: dict[str, Any]) -> None:
    try:
        path.write_text(yaml.safe_dump(document))
    except OSError as error:
        raise KproxyError(f"cannot write {path}: {error.strerror}") from None
