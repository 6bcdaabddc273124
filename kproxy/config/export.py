"""Shows the settings in kube-proxy's two layouts: the config file's, and that of /configz."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from kproxy.config import ipvs
from kproxy.config.options import API_VERSION, KIND, Option
from kproxy.config.settings import Mode
from kproxy.config.values import Values

_LEFT_OUT_WHEN_UNSET = {
    "fastPath",
    "logging.vmodule",
    "logging.options.json.splitStream",
    "logging.options.text.splitStream",
}

# /configz uses the field names of kube-proxy's Go structs. Most are the file's names with a capital
# letter, and these are the exceptions.
_GO_NAMES = {
    "{mode}.masqueradeAll": "Linux.MasqueradeAll",
    "{mode}.minSyncPeriod": "MinSyncPeriod",
    "{mode}.syncPeriod": "SyncPeriod",
    "clusterCIDR": "DetectLocal.ClusterCIDRs",
    "conntrack": "Linux.Conntrack",
    "iptables": "IPTables",
    "ipvs": "IPVS",
    "nftables": "NFTables",
    "oomScoreAdj": "Linux.OOMScoreAdj",
    "qps": "QPS",
    "windowsRunAsService": "Windows.RunAsService",
}
_NOT_IN_CONFIGZ = {"ipvs.minSyncPeriod", "ipvs.syncPeriod", "portRange"}


def config_file(values: Values) -> dict[str, Any]:
    fields: dict[str, Any] = {"apiVersion": API_VERSION, "kind": KIND}
    for option, value in _fields(values):
        if option.field in ("featureGates", "windowsRunAsService") and not value:
            continue
        if option.per_mode:  # the other mode's section gets zeros
            zero = False if isinstance(value, bool) else "0s"
            fields |= {option.field.format(mode=mode): zero for mode in Mode}
        fields[option.field.format(mode=values.section)] = value
    for name in ipvs.PERIODS if values.is_ipvs else ():
        fields[f"ipvs.{name}"], fields[f"iptables.{name}"] = fields[f"iptables.{name}"], "0s"
    return _nested(fields)


def configz(values: Values) -> bytes:
    """The body of /configz. It has kube-proxy's Go names (until 1.35) and the file's (since)."""
    fields = {
        _go_path(option.field): value
        for option, value in _fields(values)
        if option.field not in _NOT_IN_CONFIGZ
    }
    fields[_go_path("clusterCIDR")] = [str(cidr) for cidr in values["clusterCIDR"]] or None
    body = {API_VERSION.partition("/")[0]: _nested(fields) | config_file(values)}
    return json.dumps(body, separators=(",", ":")).encode()


def _fields(values: Values) -> Iterator[tuple[Option, Any]]:
    for option in values.options.values():
        if not option.field:
            continue
        if (value := values.written(option.key)) or option.field not in _LEFT_OUT_WHEN_UNSET:
            yield option, None if value == [] else value


def _go_path(field: str) -> str:
    if field.startswith("logging."):
        return "L" + field[1:]
    return _GO_NAMES.get(field) or ".".join(map(_go_name, field.split(".")))


def _go_name(name: str) -> str:
    capitals = 3 if name.startswith(("tcp", "udp")) else 1
    return _GO_NAMES.get(name) or name[:capitals].upper() + name[capitals:]


def _nested(fields: Mapping[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for path, value in fields.items():
        *parents, name = path.split(".")
        section = root
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return root
