"""`preflight`'s checks: what would change if kproxy took this node over. They only read."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from kproxy import kube_proxy
from kproxy.backends import modes
from kproxy.backends.modes import Choice
from kproxy.config.settings import IptablesFlavor, Settings
from kproxy.core.net import Family
from kproxy.core.plan import Forward, FrontendKind
from kproxy.diagnosis import fast_path, words
from kproxy.diagnosis import kube_proxy_comparison as comparison
from kproxy.diagnosis.findings import Disagreement, Finding, Status
from kproxy.diagnosis.kube_proxy_comparison import IPVS, NFTABLES, LiveRules
from kproxy.diagnosis.view import View
from kproxy.errors import KproxyError
from kproxy.netfilter import nf_tables
from kproxy.netfilter.iptables import host, kernel, saved
from kproxy.netfilter.iptables.programs import Programs

# How long kube-proxy gets to catch up with the cluster. It is twice its usual minSyncPeriod.
SETTLE_SECONDS = 2.0
_FEATURES = {"affinity": "ClientIP affinity", "sctp": "SCTP"}


def check_node(
    view: View,
    reread: Callable[[], View],
    choice: Choice,
    settings: Settings,
    warnings: list[str],
    *,
    running: bool,
) -> tuple[list[Finding], list[Disagreement]]:
    """Run every check. `running` says that kproxy has already taken over."""
    live: LiveRules = {}
    changes: list[Disagreement] = []
    try:
        live = comparison.read(view)
        if changes := comparison.compare(view, live):
            # kube-proxy may be about to apply a change, so a disagreement must show twice.
            time.sleep(SETTLE_SECONDS)
            view = reread()
            lasting = set(comparison.compare(view, comparison.read(view)))
            changes = [each for each in changes if each in lasting]
        rules = list(_rules(view, live, changes)) if live else [_no_rules(running=running)]
    except (KproxyError, OSError) as error:
        cause = f"cannot read kube-proxy's rules: {error}"
        rules = [Finding("rules", Status.FAIL, cause, "Run preflight in kproxy's image.")]
    findings = [
        _mode(live, choice, settings),
        *_kernel(view, choice, settings),
        *_settings(view, live, warnings),
        *(list(_neighbours(live, settings)) or [_ok("neighbours", "none needs attention")]),
        *(fast_path.findings(view.families_in_use()) if settings.proxy.fast_path else ()),
        *rules,
    ]
    return findings, changes


def _ok(check: str, cause: str) -> Finding:
    return Finding(check, Status.OK, cause)


def _mode(live: LiveRules, choice: Choice, settings: Settings) -> Finding:
    ours = f"{choice.mode}-{choice.flavor}" if choice.flavor else str(choice.mode)
    if set(live) <= {ours}:
        return _ok("mode", f"kproxy would use {ours}")
    cause = f"kproxy would use {ours} in place of {words.some(live)}"
    if settings.proxy.like_iptables or NFTABLES in live:
        return Finding(
            "mode", Status.NOTE, f"{cause} ({choice.reason})" if choice.reason else cause
        )
    return Finding(
        "mode",
        Status.WARN,
        f"{cause}. With `mode: nftables` it opens no host firewall, and by default node ports "
        "answer only on the node's primary addresses",
        "Leave the mode unset to keep both as they are.",
    )


def _kernel(view: View, choice: Choice, settings: Settings) -> Iterator[Finding]:
    families = view.families_in_use()
    try:
        backends = modes.open_backends(choice)
        found = {family: modes.probe(backends[family], family, settings) for family in families}
    except KproxyError as error:
        yield Finding("kernel", Status.FAIL, str(error), "Mend that, or try another mode.")
        return
    cause = f"{choice.mode} rules can load for {words.some(families)}"
    lacking = [
        f"{feature} in {family}"
        for (family, capabilities), (name, feature) in product(found.items(), _FEATURES.items())
        if not getattr(capabilities, name)
    ]
    if lacking:
        yield Finding("kernel", Status.NOTE, f"{cause}, but without {words.some(lacking)}")
    else:
        yield _ok("kernel", cause)
    warned = {
        f"{key}: {warning.message}"
        for key in view.services
        for plan in view.plans(key)
        for warning in plan.warnings
    }
    if warned:
        cause = f"not served as written: {words.some(sorted(warned), 3)}"
        yield Finding("services", Status.WARN, cause, "`kproxy services` lists them all.")


def _settings(view: View, live: LiveRules, warnings: Sequence[str]) -> Iterator[Finding]:
    findings = [Finding("settings", Status.WARN, warning) for warning in warnings]
    findings += (
        Finding(
            "settings",
            Status.WARN,
            f"kube-proxy's pods are {words.some(sorted(theirs))}, but kproxy's would be "
            f"{words.some(ours.cidrs)}",
            "Give kproxy kube-proxy's clusterCIDR and detectLocalMode.",
        )
        for theirs, ours in comparison.other_pod_ranges(view, live)
    )
    yield from findings or [_ok("settings", "all of them take effect")]


def _neighbours(live: LiveRules, settings: Settings) -> Iterator[Finding]:
    flavors = list(product(Family, IptablesFlavor))
    calico_table = any(nf_tables.has_table(family, "calico") for family in Family)
    if calico_table and NFTABLES in live:
        yield Finding(
            "neighbours",
            Status.WARN,
            "Calico uses nftables. With `nftablesMode: Auto` it restarts into iptables as soon as "
            "kube-proxy's table is removed",
            "Set `nftablesMode: Enabled` in its FelixConfiguration first. If it is, go on.",
        )
    if IPVS in live and (
        calico_table or any(kernel.has_chain(*each, "filter", "cali-INPUT") for each in flavors)
    ):
        cause = "Calico's Felix restarts once, when the interface kube-ipvs0 is removed"
        yield Finding("neighbours", Status.NOTE, cause)
    for family, flavor in flavors:
        rulesets = live.get(f"iptables-{flavor}")
        if not (rulesets and rulesets[family].frontends):
            continue
        if jumps := sorted(_foreign_jumps(family, flavor)):
            yield Finding(
                "neighbours",
                Status.WARN,
                f"other {family} rules lead to kube-proxy's chains, and would be removed with "
                f"them: {words.some(jumps, 3)}",
                "Find out which program writes them, and whether it needs them.",
            )
        for each in () if settings.proxy.like_iptables else host.refusing_chains(family, flavor):
            yield Finding(
                "neighbours",
                Status.WARN,
                f"the {family} {each.chain} chain {each.cause}; kube-proxy accepts Service "
                "traffic there, and kproxy would not",
                "Leave the mode unset, and kproxy opens the firewall.",
            )


def _foreign_jumps(family: Family, flavor: IptablesFlavor) -> set[str]:
    """Other programs' jumps to kube-proxy's chains.

    kube-proxy's own jumps are in its chains, or have a comment that starts with "kubernetes".
    """
    return {
        f"{table} {chain} to {target}"
        for table in ("nat", "filter")
        for chain, rules in Programs(family, flavor).read(table).items()
        if not kube_proxy.owns_chain(chain)
        for rule in rules
        if kube_proxy.owns_chain(target := saved.target(rule))
        if '--comment "kubernetes ' not in rule
    }


def _no_rules(*, running: bool) -> Finding:
    if running:
        return Finding("rules", Status.NOTE, "kproxy has taken this node over; see `kproxy doctor`")
    cause = "kube-proxy has no rules here, so nothing was compared"
    return Finding("rules", Status.WARN, cause, "Run preflight in the node's own network.")


def _rules(view: View, live: LiveRules, changes: Sequence[Disagreement]) -> Iterator[Finding]:
    for mode, rulesets in live.items():
        if differing := {(c.family, c.frontend) for c in changes if c.mode == mode}:
            yield Finding(
                "rules",
                Status.WARN,
                f"kproxy would differ from kube-proxy's {mode} rules at "
                f"{words.count(len(differing), 'frontend')}",
                "Check that these are kube-proxy's own flags, and that its syncs succeed.",
            )
        else:
            count = words.count(sum(len(each.frontends) for each in rulesets.values()), "frontend")
            yield _ok("rules", f"kproxy agrees with kube-proxy's {mode} rules at {count}")
    if IPVS in live and (local := _local_only_for_outsiders(view)):
        yield Finding(
            "rules",
            Status.NOTE,
            "IPVS treats all clients alike under externalTrafficPolicy: Local. kproxy keeps "
            f"outside clients on this node, and gives the rest every endpoint: {words.some(local)}",
        )


def _local_only_for_outsiders(view: View) -> list[str]:
    return [
        str(key)
        for key in sorted(view.services)
        if any(
            plan.kind is not FrontendKind.CLUSTER_IP
            and isinstance(plan.node, Forward)
            and plan.outside != plan.node
            for _, plan in view.frontends(key)
        )
    ]
