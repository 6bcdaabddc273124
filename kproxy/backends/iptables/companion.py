"""The few iptables rules that stand beside the nftables table, in kube-proxy's places.

An nftables table cannot override another table's reject, nor take a place between two rules of
iptables' nat table. These rules do both for it. Only the health check ports grow with the cluster.
"""

from collections.abc import Collection

from kproxy import kube_proxy
from kproxy.backends import labels
from kproxy.backends.iptables import layout, skeleton
from kproxy.backends.iptables.commits import transaction
from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family
from kproxy.core.plan import NodePlan
from kproxy.netfilter.iptables import host, kernel, ownership, restored, shared_chains
from kproxy.netfilter.iptables.ownership import HOOK_COMMENT
from kproxy.netfilter.iptables.programs import Programs
from kproxy.netfilter.iptables.saved import BUILT_IN, Chains, target
from kproxy.netfilter.iptables.shared_chains import Role

_LOADED, _GATE, _SKIP, _POSTROUTING, _INPUT, _FORWARD, _LAYOUT_2_SERVICES = (
    layout.COMPANION_PREFIX + name
    for name in ("LOADED", "GATE", "SKIP", "POSTROUTING", "INPUT", "FORWARD", "SERVICES")
)
_CHAINS = {
    "nat": (_GATE, _SKIP, _POSTROUTING, _LAYOUT_2_SERVICES),
    "mangle": (_LOADED,),
    "filter": (_INPUT, _FORWARD),
}


class Companion:
    """Keeps one family's companion rules in place, in one flavour of iptables.

    The flavour that the node uses has them in kube-proxy's chains. In the other flavour, nat gets
    a rule only while other programs have rules there, and a chain of filter only while it refuses
    everything.
    """

    def __init__(self, family: Family, flavor: IptablesFlavor, *, is_nodes: bool) -> None:
        self._family, self._flavor, self._is_nodes = family, flavor, is_nodes
        # These writes share the worker with the syncs of Services, which must not wait long.
        self._programs = Programs(family, flavor, lock_wait=1)
        self._written: dict[str, Chains] = {}
        self._fingerprints: dict[str, object] = {}
        self._yielded: set[str] = set()
        self._has_others_nat = False

    @property
    def has_gate(self) -> bool:
        """Whether the last `ensure` left the rule that lets the nftables table translate."""
        return shared_chains.SERVICES in self._written.get("nat", ())

    @property
    def exposes_services(self) -> bool:
        """Whether other programs have nat rules that no rule of ours keeps off Services."""
        return self._has_others_nat and not self._written.get("nat")

    @property
    def has_yielded(self) -> bool:
        """Whether the last `ensure` left some table to kube-proxy."""
        return bool(self._yielded)

    def changed(self) -> bool:
        """Whether anyone may have changed our chains since `ensure`. It starts no program."""
        return any(self._fingerprint(table) != self._fingerprints.get(table) for table in _CHAINS)

    def add_gate(self) -> bool:
        """Write only the gate, unless our iptables mode serves. Return whether one can be had."""
        if not kernel.has_extension(self._family, self._flavor, "connlabel"):
            return False
        found, gate = self._read("nat"), _gate()
        goal = shared_chains.leads_to(shared_chains.SERVICES, found.get(shared_chains.SERVICES, ()))
        if _is_ours(goal) or not ownership.is_ours(goal):
            # An earlier release's rules are left out, so that they stay until its table has gone.
            others = {*_CHAINS["nat"], shared_chains.POSTROUTING} - {_GATE}
            before = _ours({n: rules for n, rules in found.items() if n not in others}, gate)
            self._programs.restore([transaction("nat", before, gate, found)])
        return True

    def ensure(self, node: NodePlan, health_ports: Collection[int], role: Role) -> bool:
        """Write what is missing; return whether another program had removed it."""
        try:
            repaired = self._ensure("nat", node, health_ports, role)
            repaired |= self._ensure("mangle", node, health_ports, role)
        finally:
            # Trouble with nat is no reason to leave the firewall shut.
            reopened = self._ensure("filter", node, health_ports, role)
        return repaired or reopened

    def remove(self) -> bool:
        """Delete the rules; return whether there were any."""
        for table in _CHAINS:
            self._reword(table)
        commits = [
            commit
            for table in _CHAINS
            if kernel.has_chain(self._family, self._flavor, table, *_CHAINS[table])
            for commit in self._programs.remove(table, _is_ours)
        ]
        return bool(commits)

    def _ensure(
        self, table: str, node: NodePlan, health_ports: Collection[int], role: Role
    ) -> bool:
        written, fingerprint = self._written.pop(table, None), self._fingerprint(table)
        found = self._read(table) if fingerprint else {}
        if table == "nat":
            self._has_others_nat = _has_others_nat(found)
            if written and shared_chains.were_deleted(found):
                kube_proxy.note_cleanup()
        self._yielded.discard(table)
        if not role.may_write(table, found):
            self._yielded.add(table)
            wanted = {}
        elif self._is_nodes:
            wanted = self._in_shared_chains(table, node, health_ports)
        else:
            wanted = self._in_other_flavor(table, node, health_ports)
        before = _ours(found, wanted)
        if before != wanted:
            self._programs.restore([transaction(table, before, wanted, found)])
            # Our write changes the fingerprint. The next poll reads again, and so misses nothing.
            fingerprint = object()
        self._written[table], self._fingerprints[table] = wanted, fingerprint
        return before != wanted == written

    def _in_shared_chains(
        self, table: str, node: NodePlan, health_ports: Collection[int]
    ) -> Chains:
        if table == "nat":
            if not self._can_label(node):
                return {}
            if node.like_iptables:
                return _gate() | _masquerading(node)
            # On a host without iptables, nft could not load a saved ruleset that had this rule.
            return _gate() if self._has_others_nat or host.has_kubelets_chains(self._flavor) else {}
        if not node.like_iptables:
            return {}
        if table == "mangle":
            jump = (ownership.NEW + _jump(_LOADED),)
            loaded = {_LOADED: (labels.set_in_iptables(labels.IPTABLES_LOADED),)}
            return loaded | {"PREROUTING": jump, "OUTPUT": jump} if self.has_gate else {}
        shared = {
            shared_chains.HEALTH_CHECKS: _jump(_INPUT),
            shared_chains.FORWARD: _jump(_FORWARD),
        }
        return shared_chains.with_jumps(_accepting(node, health_ports), shared)

    def _in_other_flavor(self, table: str, node: NodePlan, health_ports: Collection[int]) -> Chains:
        if table == "nat" and self._has_others_nat and self._can_label(node):
            jump = (_jump(_SKIP),)
            return {_SKIP: (_skip_services(),), "PREROUTING": jump, "OUTPUT": jump}
        chains: Chains = {}
        if table == "filter" and node.like_iptables:
            # kube-proxy has no rules in this flavour, so ours must not get round a policy's here.
            for hook, *_ in host.refusing_chains(self._family, self._flavor):
                name = layout.COMPANION_PREFIX + hook
                chains |= {name: _accepting(node, health_ports)[name], hook: (_jump(name),)}
        return chains

    def _can_label(self, node: NodePlan) -> bool:
        """Whether this flavour and nftables can signal to each other."""
        in_iptables = kernel.has_extension(self._family, self._flavor, "connlabel")
        return node.capabilities.labels and in_iptables

    def _fingerprint(self, table: str) -> object:
        chains = (*ownership.HOOKS[table], *_CHAINS[table], *_kube_proxys_chains(table))
        return kernel.fingerprint(self._family, self._flavor, table, chains)

    def _reword(self, table: str) -> None:
        if self._flavor is IptablesFlavor.NFT:
            rewording = restored.rewording(self._family, table)
            if rewording.edits:
                self._programs.restore([rewording])

    def _read(self, table: str) -> Chains:
        """Only these chains: the table may hold thousands of kube-proxy's, or of a policy's."""
        self._reword(table)
        names = (*_CHAINS[table], *_kube_proxys_chains(table))
        return self._programs.read_existing(table, (*ownership.HOOKS[table], *names))


def _kube_proxys_chains(table: str) -> tuple[str, ...]:
    return (*shared_chains.BY_TABLE[table], *[ownership.MARK_MASQ] * (table == "nat"))


def _has_others_nat(found: Chains) -> bool:
    rules = (rule for hook in ownership.HOOKS["nat"] for rule in found.get(hook, ()))
    ours = (ownership.PREFIX, *shared_chains.BY_TABLE["nat"])
    return any(not target(rule).startswith(ours) for rule in rules)


def _skip_services() -> str:
    """ACCEPT leaves the nat table untranslated, for the nftables chain just behind it."""
    return f"{labels.match_in_iptables(labels.SERVICE)} -j ACCEPT"


def _gate() -> Chains:
    rules = (labels.set_in_iptables(labels.PASSED_GATE), _skip_services())
    return shared_chains.with_jumps({_GATE: rules}, {shared_chains.SERVICES: _jump(_GATE)})


def _masquerading(node: NodePlan) -> Chains:
    mark = f"{node.masquerade_mark:#x}"
    # nftables does the masquerading, because nft 1.1.3 cannot load its own listing of ip6tables'
    # MASQUERADE, and a saved firewall would then be lost.
    chains = {ownership.MARK_MASQ: skeleton.marking(node), _POSTROUTING: ("-j ACCEPT",)}
    # The label is set whatever the mark, as the table changes to a new mark before these rules do.
    # The jump must test the mark: after a rollback, layout 2 masquerades all that it lets in.
    label = labels.set_in_iptables(labels.MASQUERADE)
    if_marked = f"{label} -m mark --mark {mark}/{mark} {_jump(_POSTROUTING)}"
    return shared_chains.with_jumps(chains, {shared_chains.POSTROUTING: if_marked})


def _accepting(node: NodePlan, health_ports: Collection[int]) -> Chains:
    accepts = (f"-p tcp -m tcp --dport {port} -j ACCEPT" for port in sorted(health_ports))
    return {_INPUT: tuple(accepts), _FORWARD: skeleton.accepting(node)}


def _jump(chain: str) -> str:
    return f"{HOOK_COMMENT} -j {chain}"


def _is_ours(chain: str) -> bool:
    return chain.startswith(layout.COMPANION_PREFIX)


def _ours(found: Chains, wanted: Chains) -> Chains:
    """The part of a table that `wanted` replaces."""
    own = {
        name: rules
        for name, rules in found.items()
        if name not in BUILT_IN
        and (name in wanted or _is_ours(shared_chains.leads_to(name, rules)))
    }
    for name in BUILT_IN:
        if jumps := tuple(
            r for r in found.get(name, ()) if ownership.is_jump_to(r, {*own, *wanted})
        ):
            own[name] = jumps
    return own
