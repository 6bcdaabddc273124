"""From flags, and the file that they name, to `Settings`. It changes nothing and logs nothing."""

import difflib
import socket
from collections.abc import Iterator
from typing import NamedTuple

from kproxy.config import export, ipvs
from kproxy.config.file import read_config_file
from kproxy.config.options import (
    EXTERNAL_IPS_GATE,
    IPVS_MODE,
    LOCALHOST_GATE,
    WATCH_LIST_GATE,
    WITHOUT_EFFECT,
)
from kproxy.config.settings import (
    ClientConnection,
    Conntrack,
    EndpointHealthMode,
    Ipvs,
    Logging,
    Mode,
    Settings,
)
from kproxy.config.types import PRIMARY, quote
from kproxy.config.values import Given, Values
from kproxy.core.net import LOOPBACK, Address, Cidr, Family
from kproxy.core.proxy_config import DetectLocalMode, ProxyConfig
from kproxy.errors import KproxyError

_LOOPBACK = LOOPBACK[Family.IPV4]
_ALL_IPV4 = Cidr.parse("0.0.0.0/0")
_EXCLUDED = "ipvs.excludeCIDRs"
_INTERFACE_FIELDS = {
    DetectLocalMode.BRIDGE_INTERFACE: "detectLocal.bridgeInterface",
    DetectLocalMode.INTERFACE_NAME_PREFIX: "detectLocal.interfaceNamePrefix",
}


class Configuration(NamedTuple):
    """The settings, the option values behind them, and warnings about those."""

    settings: Settings
    values: Values
    # The caller logs these once.
    warnings: list[str]


def load(flags: Values) -> Configuration:
    """Resolve the flags and the config file to settings.

    Only the values in force must be valid, and not those that are overridden or have no effect.
    """
    values = Values(flags.options.values())
    warnings: list[str] = []
    if path := flags["--config"]:
        values.given, warnings = read_config_file(path)
        warnings += _add_flags_to_file(values, flags)
        _default_to_ipv6_listeners(values)
    else:
        values.given = dict(flags.given)
        _add_localhost_range(values)
    warnings += [*_without_effect(values), *_other_gates(values)]
    if values.is_ipvs:
        warnings += ipvs.apply(values)
    _complete_address(values, "healthzBindAddress", "--healthz-port")
    _complete_address(values, "metricsBindAddress", "--metrics-port")
    _check_sync_periods(values)
    return Configuration(_settings(values), values, warnings)


def _add_flags_to_file(values: Values, flags: Values) -> Iterator[str]:
    for key, given in flags.given.items():
        option = flags.options[key]
        if option.field and not option.beats_file:
            field = option.field.format(mode=values.section)
            yield f"{given.origin} is ignored beside --config; set {field} in the file"
        elif given.value != "":  # such as --hostname-override=$UNSET
            values.given[key] = given


def _default_to_ipv6_listeners(values: Values) -> None:
    if Family.of(values["bindAddress"]) is Family.IPV6:
        for key, ip in (("healthzBindAddress", "::"), ("metricsBindAddress", "::1")):
            values.given.setdefault(key, Given(ip, key))


def _add_localhost_range(values: Values) -> None:
    """In nftables mode, let --iptables-localhost-nodeports add 127.0.0.0/8 to nodePortAddresses.

    The field of the config file does not do this, because every generated file sets it to true.
    """
    asked = values.given.get("iptables.localhostNodePorts")
    if asked and asked.value and values.section is Mode.NFTABLES:
        addresses = values.written("nodePortAddresses") or [PRIMARY]
        if all(":" in address for address in addresses):
            # With no IPv4 range, node ports answered on every IPv4 address. Adding the loopback
            # range must not narrow that.
            addresses = [*addresses, str(_ALL_IPV4)]
        values.given["nodePortAddresses"] = Given([*addresses, str(_LOOPBACK)], asked.origin)


def _complete_address(values: Values, key: str, port_key: str) -> None:
    port = values.options[port_key].default if values["--config"] else values[port_key]
    if port == 0:
        values.given[key] = Given("", port_key)
    elif (address := values[key]) and not address.port:
        values.given[key] = values.given[key]._replace(value=str(Address(address.ip, port)))


def _check_sync_periods(values: Values) -> None:
    if values["{mode}.minSyncPeriod"] > values["{mode}.syncPeriod"]:
        given = values.given["{mode}.minSyncPeriod"]
        raise KproxyError(
            f"{given.origin}: invalid value {quote(given.value)}: "
            f"must be at most the sync period, {values.written('{mode}.syncPeriod')}"
        )


def _without_effect(values: Values) -> Iterator[str]:
    """Warn of the settings that are not in force, and drop those of them that are invalid."""
    reasons = {option.key: option.help for option in WITHOUT_EFFECT}
    for mode in Mode:
        if mode is not values.section:
            reasons[f"{mode}.masqueradeBit"] = f"{values.section}.masqueradeBit applies"
    if not values.is_ipvs:
        reasons |= {o.key: "the mode is not ipvs" for o in IPVS_MODE if o.key != _EXCLUDED}
        # Valid excludeCIDRs apply in any mode, as the kube-proxy that we replace may have used
        # IPVS.
        if problem := _drop_if_invalid(values, _EXCLUDED):
            yield f"{problem}; it is ignored, as the mode is not ipvs"
    for detector, key in _INTERFACE_FIELDS.items():
        if detector is not values["detectLocalMode"]:
            reasons[key] = f"the detect-local mode is not {detector}"
    for key, reason in reasons.items():
        given = values.given.get(key)
        if given and (_drop_if_invalid(values, key) or not values.is_default(key)):
            yield f"{given.origin} has no effect: {reason}"
    # An unused clusterCIDR gets no warning if it is valid: kubeadm always writes it, and doctor
    # uses it.
    detects_by_it = values["detectLocalMode"] in (None, DetectLocalMode.CLUSTER_CIDR)
    if not detects_by_it and (problem := _drop_if_invalid(values, "clusterCIDR")):
        yield f"{problem}; it is ignored, as the detect-local mode is not ClusterCIDR"


def _other_gates(values: Values) -> Iterator[str]:
    known = {EXTERNAL_IPS_GATE, LOCALHOST_GATE, WATCH_LIST_GATE}
    if others := sorted(values["featureGates"].keys() - known):
        origin = values.given["featureGates"].origin
        # A typo in this gate is an error, as ignoring it would leave externalIPs enabled.
        if typos := difflib.get_close_matches(EXTERNAL_IPS_GATE, others, n=1, cutoff=0.85):
            raise KproxyError(
                f"{origin}: unknown gate {quote(typos[0])}; write {EXTERNAL_IPS_GATE}"
            )
        yield f"{origin} has no effect for {quote(others)}: kproxy has no such gates"


def _drop_if_invalid(values: Values, key: str) -> str | None:
    """Forget the option's value if it is invalid, and return what was wrong with it."""
    given = values.given.get(key)
    if given and (problem := values.options[key].type.problem(given.origin, given.value)):
        del values.given[key]
        return problem
    return None


def _settings(values: Values) -> Settings:
    flavor = values["--iptables-flavor"]
    defaults = ClientConnection()
    return Settings(
        mode=values.mode,
        iptables_flavor=None if flavor == "auto" else flavor,
        proxy=_proxy_config(values),
        connection=ClientConnection(
            kubeconfig=values["clientConnection.kubeconfig"],
            master=values["--master"],
            qps=values["clientConnection.qps"] or defaults.qps,
            burst=values["clientConnection.burst"] or defaults.burst,
            content_type=values["clientConnection.contentType"] or defaults.content_type,
            accept_content_types=values["clientConnection.acceptContentTypes"],
            watch_list=values["featureGates"].get(WATCH_LIST_GATE, defaults.watch_list),
        ),
        manifests=values["--manifests"],
        config_file=values["--config"],
        sync_period=values["{mode}.syncPeriod"],
        min_sync_period=values["{mode}.minSyncPeriod"],
        healthz_address=values["healthzBindAddress"],
        metrics_address=values["metricsBindAddress"],
        bind_address_hard_fail=values["bindAddressHardFail"],
        conntrack=Conntrack(
            max_per_core=values["conntrack.maxPerCore"],
            min=values["conntrack.min"],
            tcp_established_timeout=values["conntrack.tcpEstablishedTimeout"],
            tcp_close_wait_timeout=values["conntrack.tcpCloseWaitTimeout"],
            tcp_be_liberal=values["conntrack.tcpBeLiberal"],
            udp_timeout=values["conntrack.udpTimeout"],
            udp_stream_timeout=values["conntrack.udpStreamTimeout"],
        ),
        ipvs=Ipvs(
            is_mode=values.is_ipvs,
            exclude_cidrs=values[_EXCLUDED],
            strict_arp=values.is_ipvs and values["ipvs.strictARP"],
        ),
        endpoint_health=values["--endpoint-health"] or EndpointHealthMode.RETRY,
        oom_score_adj=values["oomScoreAdj"],
        logging=Logging(
            verbosity=values["logging.verbosity"], json=values["logging.format"] == "json"
        ),
        configz=export.configz(values),
    )


def _proxy_config(values: Values) -> ProxyConfig:
    nftables = values.section is Mode.NFTABLES
    addresses = values["nodePortAddresses"] or ([PRIMARY] if nftables else [])
    ranges = tuple(address for address in addresses if isinstance(address, Cidr))
    # In nftables mode, and with "primary", node ports answer on localhost only if a range within
    # 127.0.0.0/8 is given.
    needs_naming = nftables or (PRIMARY in addresses and _ALL_IPV4 not in ranges)
    on_localhost = not needs_naming or any(cidr.ip in _LOOPBACK for cidr in ranges)
    gates, localhost_allowed = values["featureGates"], values["iptables.localhostNodePorts"]
    if nftables:
        localhost_allowed = gates.get(LOCALHOST_GATE, localhost_allowed)
    detect_local_mode = values["detectLocalMode"] or DetectLocalMode.CLUSTER_CIDR
    return ProxyConfig(
        node_name=values["hostnameOverride"] or socket.gethostname().strip().lower(),
        bind_address=values["bindAddress"] if any(values["bindAddress"]) else None,
        cluster_cidrs=values["clusterCIDR"],
        detect_local_mode=detect_local_mode,
        pod_interface=_pod_interface(values, detect_local_mode),
        masquerade_all=values["{mode}.masqueradeAll"],
        masquerade_bit=values[f"{values.section}.masqueradeBit"],
        node_ports_on_primary=PRIMARY in addresses,
        node_port_addresses=ranges,
        localhost_node_ports=localhost_allowed and on_localhost,
        relay_ipv6_localhost=localhost_allowed and LOOPBACK[Family.IPV6] in ranges,
        allow_external_ips=gates.get(EXTERNAL_IPS_GATE, True),
        service_metrics=values["--service-metrics"],
        fast_path=values["fastPath"],
        default_algorithm=ipvs.default_algorithm(values),
        like_iptables=not nftables,
        tcp_be_liberal=values["conntrack.tcpBeLiberal"],
    )


def _pod_interface(values: Values, mode: DetectLocalMode) -> str:
    if mode not in _INTERFACE_FIELDS:
        return ""
    option = values.options[_INTERFACE_FIELDS[mode]]
    name: str = values[option.key]
    if not name:
        missing = option.field if values["--config"] else f"--{option.flag}"
        raise KproxyError(f"{values.given['detectLocalMode'].origin}: {mode} needs {missing}")
    return name
