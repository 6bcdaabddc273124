"""`doctor`'s checks of this node's kernel. They only read."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from kproxy import kube_proxy
from kproxy.backends import modes
from kproxy.backends.modes import Choice
from kproxy.config.settings import IptablesFlavor, Mode, Settings
from kproxy.core.net import Family
from kproxy.core.plan import PodInterface
from kproxy.diagnosis import conntrack_check, fast_path, forward_chains, words
from kproxy.diagnosis.drift import readings
from kproxy.diagnosis.findings import Finding, Status
from kproxy.diagnosis.view import View
from kproxy.errors import KproxyError
from kproxy.host.addresses import bridge_ips
from kproxy.host.sysctls import read_sysctl
from kproxy.kube_proxy import ipvs
from kproxy.netfilter import conntrack
from kproxy.netfilter.iptables import host

_FORWARDING = {Family.IPV4: "net/ipv4/ip_forward", Family.IPV6: "net/ipv6/conf/all/forwarding"}
_BRIDGE_FILTER = {
    Family.IPV4: "net/bridge/bridge-nf-call-iptables",
    Family.IPV6: "net/bridge/bridge-nf-call-ip6tables",
}


class _Node(NamedTuple):
    view: View
    choice: Choice
    settings: Settings
    families: list[Family]


def check_node(view: View, choice: Choice, settings: Settings, *, running: bool) -> list[Finding]:
    node = _Node(view, choice, settings, view.families_in_use())
    own = {"kernel": _kernel, "firewall": _firewall, "kube-proxy": _kube_proxy}
    bypassed = fast_path.findings(node.families) if settings.proxy.fast_path else ()
    return [_daemon(choice, running=running), *_run(node, own | _OF_THE_HOST), *bypassed]


def _run(node: _Node, checks: Mapping[str, Callable[[_Node], "_Results"]]) -> list[Finding]:
    findings = []
    for name, check in checks.items():
        try:
            findings += [Finding(name, *result) for result in check(node)]
        except (KproxyError, OSError) as error:
            findings.append(_unchecked(name, error))
    return findings


def check_drift(
    view: View, reread: Callable[[], View], choice: Choice, settings: Settings
) -> Finding:
    try:
        seen = [{each.service for each in one} for one in readings(view, reread, choice, settings)]
    except (KproxyError, OSError) as error:
        return _unchecked("drift", error)
    lasting = set.intersection(*seen)
    if not lasting:
        return Finding("drift", Status.OK, "the kernel's rules match the plan")
    names = [*sorted(filter(None, lasting)), *(["shared rules"] if None in lasting else [])]
    return Finding(
        "drift",
        Status.FAIL,
        f"the kernel's rules differ from the plan: {words.some(names)}",
        "`kproxy diff` shows how. Look in kproxy's log for failed syncs.",
    )


def check_conntrack() -> Callable[[], list[Finding]]:
    """Start to watch conntrack. The result gives the findings, once the other checks have run."""
    before = conntrack.Statistics(0, 0, 0)
    with suppress(OSError):
        before = conntrack.statistics()

    def finish() -> list[Finding]:
        try:
            return conntrack_check.findings(before)
        except OSError as error:
            return [_unchecked("conntrack", error)]

    return finish


def only_kube_proxy() -> Finding | None:
    """The finding for a node on which no kproxy runs, if kube-proxy serves it."""
    with suppress(KproxyError, OSError):
        if kube_proxy.is_running() and kube_proxy.leftovers():
            cause = "kube-proxy serves this node, so kproxy's own rules are not checked"
            return Finding("kproxy", Status.NOTE, cause, "`kproxy preflight` compares the two.")
    return None


def check_host(view: View, choice: Choice, settings: Settings) -> list[Finding]:
    """The checks that hold for any proxy."""
    return _run(_Node(view, choice, settings, view.families_in_use()), _OF_THE_HOST)


def _unchecked(name: str, error: Exception) -> Finding:
    next_step = "Run doctor in kproxy's pod, or as root on the node."
    return Finding(name, Status.FAIL, f"cannot be checked: {error}", next_step)


def _daemon(choice: Choice, *, running: bool) -> Finding:
    if running:
        return Finding("kproxy", Status.OK, f"running in mode {choice}")
    cause = "not running on this node, so the rules do not follow the cluster"
    return Finding("kproxy", Status.FAIL, cause, "Start it, or read its last log.")


_Results = Iterator[tuple[Status, str, str]]


def _kernel(node: _Node) -> _Results:
    try:
        backends = modes.open_backends(node.choice)
        for family in node.families:
            modes.probe(backends[family], family, node.settings)
    except KproxyError as error:
        other = next(mode for mode in Mode if mode is not node.choice.mode)
        yield Status.FAIL, str(error), f"Mend that, or try --proxy-mode={other}."
    else:
        yield Status.OK, f"{node.choice.mode} rules can load for {words.some(node.families)}", ""


def _forwarding(node: _Node) -> _Results:
    off = [_FORWARDING[f] for f in node.families if read_sysctl(_FORWARDING[f]) != 1]
    for name in off:
        cause = f"{_dotted(name)} is off, so no packet from a pod or from outside is passed on"
        yield Status.FAIL, cause, f"sysctl -w {_dotted(name)}=1"
    if not off:
        yield Status.OK, f"on for {words.some(node.families)}", ""


def _bridge_netfilter(node: _Node) -> _Results:
    view = node.view
    ranges = (*view.config.cluster_cidrs, *view.node.pod_cidrs)
    pods = view.families[Family.IPV4].node.pods
    carrying_pods = [
        name
        for name, ips in bridge_ips().items()
        if any(ip in cidr for ip in ips for cidr in ranges)
        or (isinstance(pods, PodInterface) and name.startswith(pods.name))
    ]
    off = [_BRIDGE_FILTER[f] for f in node.families if read_sysctl(_BRIDGE_FILTER[f]) != 1]
    if not carrying_pods:
        yield Status.OK, "no bridge has an address in the pods' range", ""
    elif not off:
        yield Status.OK, f"netfilter sees traffic on {words.some(carrying_pods)}", ""
    else:
        yield (
            Status.FAIL,
            f"netfilter does not see traffic on {words.some(carrying_pods)}, so a pod cannot "
            "reach a Service's endpoints on the same bridge",
            f"modprobe br_netfilter; sysctl -w {' '.join(f'{_dotted(name)}=1' for name in off)}",
        )


def _firewall(node: _Node) -> _Results:
    refusing = [
        (f"the {family} iptables-{flavor} {each.chain} {each.cause}", each)
        for family in node.families
        for flavor in IptablesFlavor
        for each in host.refusing_chains(family, flavor)
    ]
    if not refusing:
        yield Status.OK, "the iptables FORWARD and INPUT chains accept", ""
    for cause, (chain, _, opened) in refusing:
        traffic = "Service traffic" if chain == "FORWARD" else "health check node ports"
        if opened:
            yield Status.OK, f"{cause}, and kproxy's rules accept {traffic} first", ""
            continue
        if not node.settings.proxy.like_iptables:
            advice = "Leave the mode unset, and kproxy opens the firewall"
        elif node.choice.flavor:
            advice = "Give --iptables-flavor that flavour, and keep kproxy's jump in front"
        else:
            advice = "Move that rule behind kproxy's jump, and look in kproxy's log"
        yield (
            Status.FAIL if chain == "FORWARD" else Status.WARN,
            f"{cause}, which kproxy's {node.choice} rules cannot override",
            f"{advice}; or make sure that {chain} accepts {traffic}.",
        )


def _other_tables(node: _Node) -> _Results:
    refusing = list(forward_chains.refusing(node.families))
    if not refusing:
        yield Status.OK, "no nftables forward chain refuses Service traffic by default", ""
    for chain in refusing:
        cause = f"nftables table {chain.table}, chain {chain.name} {chain.cause}"
        advice = f"nft insert rule {chain.table} {chain.name} ct status dnat accept"
        if chain.has_exceptions:
            cause += ", so only the Service traffic that its other rules accept is forwarded"
            yield Status.NOTE, cause, f"To forward it all: {advice}"
        else:
            yield Status.FAIL, f"{cause}, so no pod or outside client reaches a Service", advice


def _kube_proxy(node: _Node) -> _Results:
    leftovers = words.some(kube_proxy.leftovers())
    if not leftovers and ipvs.has_sets():
        yield _ipvs_drain(ipvs.Drain.read(node.settings.ipvs.exclude_cidrs))
    elif not leftovers:
        yield Status.OK, "none of its rules are here", ""
    elif kube_proxy.is_running():
        cause = f"it runs here too, and its rules serve in place of kproxy's: {leftovers}"
        yield Status.WARN, cause, "Stop it; kproxy then removes them."
    else:
        cause = f"it has left stale rules, which may serve in place of kproxy's: {leftovers}"
        yield (
            Status.FAIL,
            cause,
            "A running kproxy removes them within a minute; else run --cleanup.",
        )


def _ipvs_drain(drain: ipvs.Drain) -> tuple[Status, str, str]:
    if drain.servers or drain.routes:
        return (
            Status.WARN,
            f"its IPVS mode is draining; virtual servers: {len(drain.servers)}, "
            f"connections: {drain.connections}",
            "A running kproxy removes each server when it has none. `ipvsadm -Lnc` lists them.",
        )
    next_step = "Delete any rule of yours that uses them, then restart kproxy or run --cleanup."
    return Status.WARN, "its IPVS mode has left ipsets", next_step


def _dotted(sysctl: str) -> str:
    return sysctl.replace("/", ".")


_OF_THE_HOST = {
    "forwarding": _forwarding,
    "bridge": _bridge_netfilter,
    "other tables": _other_tables,
}
