"""Finds a command's cluster and namespace as kubectl does, and the proxy's settings there."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from kproxy.config.load import load
from kproxy.config.settings import ClientConnection, Settings
from kproxy.config.values import Given, Values
from kproxy.core.proxy_config import DetectLocalMode
from kproxy.errors import KproxyError

KUBECONFIG = "clientConnection.kubeconfig"
# The ConfigMaps in kube-system that may hold the config file, and its key: ours, kubeadm's, EKS's.
_CONFIG_MAPS = {"kproxy": "config.conf", "kube-proxy": "config.conf", "kube-proxy-config": "config"}


class ClusterConfig(NamedTuple):
    """The proxy's config file, as a ConfigMap holds it."""

    name: str
    text: str
    # kubeadm's pod network, which kproxy's DaemonSet uses if the file has no clusterCIDR.
    pod_network: str


def connection(flags: Values, base: ClientConnection | None = None) -> ClientConnection:
    """Choose a kubeconfig: the flags', `base`'s, $KUBECONFIG, ~/.kube/config, or else none."""
    found = base or ClientConnection(master=flags["--master"])
    if flags[KUBECONFIG] or flags["--context"]:
        found = replace(found, kubeconfig=flags[KUBECONFIG], master=flags["--master"])
    home = Path(os.path.expanduser("~/.kube/config"))  # noqa: PTH111 (Path's fails with no home)
    if not (found.kubeconfig or found.master or os.environ.get("KUBECONFIG")):
        found = replace(found, kubeconfig=home if os.access(home, os.F_OK) else None)
    return replace(found, context=flags["--context"])


def namespace(flags: Values, connection: ClientConnection | None) -> str:
    """The namespace of -n, or else that of the kubeconfig's context if a cluster is in use."""
    name: str = flags["--namespace"]
    if connection and not name:
        from kproxy.sources.api import kubeconfig

        with suppress(KproxyError):  # Connecting fails in the same way, and that is reported.
            name = kubeconfig.namespace(connection)
    return name or "default"


async def read_cluster_config(connection: ClientConnection) -> ClusterConfig | None:
    """The first of the proxy's ConfigMaps that this user may read, if there is one."""
    # A command that reads only files must not pay for these imports.
    from kproxy.cli import core_api
    from kproxy.cli.discovery import pod_subnet

    async with core_api.connect(connection, "kube-system") as api:
        read = api.config_map_entry
        for name, key in _CONFIG_MAPS.items():
            if text := await read(name, key):
                kubeadm = name == "kproxy" and await read("kubeadm-config", "ClusterConfiguration")
                return ClusterConfig(name, text, pod_subnet(kubeadm.encode()) if kubeadm else "")
    return None


def settings_from(config: ClusterConfig, flags: Values) -> tuple[Settings, list[str]]:
    """The settings, and warnings about the file. The user's flags win, unlike with --config."""
    name = f"ConfigMap kube-system/{config.name}"
    merged = Values(option._replace(beats_file=True) for option in flags.options.values())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config")
        path.write_text(config.text, encoding="utf-8")
        merged.given = flags.given | {"--config": Given(str(path), name)}
        try:
            settings, _, warnings = load(merged)
            proxy = settings.proxy
            if proxy.detect_local_mode is DetectLocalMode.CLUSTER_CIDR and not proxy.cluster_cidrs:
                merged.given["clusterCIDR"] = Given(config.pod_network, "kubeadm-config")
                settings = load(merged).settings
        except KproxyError as error:
            raise KproxyError(str(error).replace(str(path), name)) from None
    return settings, [each.replace(str(path), name) for each in warnings if str(path) in each]
