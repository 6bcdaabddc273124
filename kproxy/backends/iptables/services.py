"""One Service's plan, as chains of its own and entries in the shared trees."""

from typing import NamedTuple

from kproxy.backends import labels
from kproxy.backends.base import CounterKind, owner_label
from kproxy.backends.iptables import layout, skeleton
from kproxy.backends.iptables.layout import Tree, identifier, within
from kproxy.backends.iptables.picking import Picker, unless_leased
from kproxy.core.net import Address, Cidr, Protocol
from kproxy.core.objects import Key
from kproxy.core.plan import (
    TRANSLATED_LABEL,
    Client,
    Forward,
    Frontend,
    FrontendPlan,
    NodePlan,
    Pool,
    PortPlan,
    Refusal,
    ServicePlan,
)
from kproxy.netfilter.iptables.saved import Rules

# The rules of a frontend's chain of counters. It never changes, so they never start again.
COUNTER_RULES = {
    CounterKind.CONNECTIONS: "-m conntrack ! --ctstatus CONFIRMED",
    CounterKind.BYTES_TO_ENDPOINTS: "-m conntrack --ctdir ORIGINAL",
    CounterKind.BYTES_FROM_ENDPOINTS: "-m conntrack --ctdir REPLY",
}

# nat cannot drop or reject. It lets the packet go untranslated, and filter refuses it.
_LEAVE_TO_FILTER = "-j ACCEPT"


class Entry(NamedTuple):
    """Rules in the bucket that a tree has for this frontend."""

    tree: Tree
    frontend: Frontend
    service: Key
    rules: Rules


class ServiceRules:
    """One Service's rules. `tables` has each chain after those that it jumps to."""

    def __init__(self, node: NodePlan, plan: ServicePlan) -> None:
        self._node, self._key = node, plan.key
        self.tables = layout.no_chains()
        self.entries: set[Entry] = set()
        for port in plan.ports:
            self._add_port(port)
        if any(plan.cluster_ip in cidr for cidr in node.service_cidrs):
            reject = f"-d {Cidr.host(plan.cluster_ip)} {skeleton.REJECT[node.family]}"
            self._enter(layout.CLUSTER_IPS, Frontend(plan.cluster_ip, Protocol.TCP, 0), reject)
        if plan.health_check:
            tree, health = layout.HEALTH_PORTS, Frontend(b"", Protocol.TCP, plan.health_check.port)
            self._enter(tree, health, f"{tree.match(health)} -j ACCEPT")

    def _add_port(self, port: PortPlan) -> None:
        owner = owner_label(self._key, port.port)
        port_id = layout.port_id(self._key, port)
        picker = Picker(self._node, self._key, port)
        for plan in port.frontends:
            frontend_id = layout.frontend_id(plan.frontend)
            rules = self._frontend_rules(port, plan, picker, port_id, frontend_id)
            self.tables["nat"][layout.FRONTEND + frontend_id] = rules

            tree = layout.FORWARD_IP if plan.frontend.ip else layout.FORWARD_PORT
            tree = layout.FORWARD_RANGE if plan.frontend.last_port else tree
            jump = f'-m comment --comment "{owner}" -j {layout.FRONTEND}{frontend_id}'
            if self._node.capabilities.labels:
                jump = f"{labels.set_in_iptables(TRANSLATED_LABEL)} {jump}"
            self._enter(tree, plan.frontend, f"{tree.match(plan.frontend)} {jump}")
            if self._node.service_metrics:
                self._count(plan.frontend, frontend_id)
            self._refuse(plan, frontend_id)

    def _frontend_rules(
        self, port: PortPlan, plan: FrontendPlan, picker: Picker, port_id: str, frontend_id: str
    ) -> Rules:
        nat, rules = self.tables["nat"], []
        if plan.source_ranges:
            admitted = (f"{within('-s', cidr)}-j RETURN" for cidr in plan.source_ranges)
            nat[layout.SOURCES + frontend_id] = (*admitted, _LEAVE_TO_FILTER)
            rules.append(f"-j {layout.SOURCES}{frontend_id}")

        forwards = {c: verdict for c in Client if isinstance(verdict := plan.verdict(c), Forward)}
        if masqueraded := [client for client, verdict in forwards.items() if verdict.masquerade]:
            rules.append(f"-j {skeleton.marking_chain(masqueraded)}")

        if len(port.frontends) == len(plan.pools) == 1 and len(forwards) == len(Client):
            # Most Services are this simple, and a legacy commit costs by the size of the table.
            return *rules, *self._pick(picker, plan.frontend, plan.pools[0], frontend_id)
        # Frontends share a pool's chain, but a round robin turns for each by itself.
        scope = frontend_id if port.algorithm.rotates else port_id
        actions = dict.fromkeys(Client, _LEAVE_TO_FILTER)
        for client, verdict in forwards.items():
            pool_id = identifier(scope, str(verdict.pool.policy))
            chain = layout.POOL + pool_id
            if chain not in nat:
                nat[chain] = self._pick(picker, plan.frontend, verdict.pool, pool_id)
            actions[client] = f"-g {chain}"
        return *rules, *skeleton.by_client(self._node, actions)

    def _pick(self, picker: Picker, frontend: Frontend, pool: Pool, chain_id: str) -> Rules:
        def variant(name: str, endpoints: Pool) -> str:
            own_id = identifier(chain_id, name)
            self.tables["nat"][layout.POOL + own_id] = picker.rules(frontend, endpoints, own_id)
            return f"-g {layout.POOL}{own_id}"

        rules = picker.rules(frontend, pool, chain_id)
        if pool.avoided:
            is_retry = labels.match_in_iptables(labels.RETRYING)
            rules = (f"{is_retry} {variant('retries', pool.for_retries())}", *rules)
        if pool.avoided or pool.ejected:
            rules = (f"{unless_leased(self._node.family)} {variant('whole', pool.whole())}", *rules)
        return rules

    def _refuse(self, plan: FrontendPlan, frontend_id: str) -> None:
        """Add the filter rules of a frontend. They see only what nat has left untranslated."""
        tree = layout.REFUSE_IP if plan.frontend.ip else layout.REFUSE_PORT
        match, action = tree.match(plan.frontend), self._admitted(plan, frontend_id)
        if plan.source_ranges:
            admitted = [f"{within('-s', cidr)}{match} {action}" for cidr in plan.source_ranges]
            others = f"{match} {self._refusal(Refusal.SOURCE_RANGE, frontend_id)}"
            self._enter(tree, plan.frontend, *(admitted if action else ()), others)
        elif action:
            self._enter(tree, plan.frontend, f"{match} {action}")

    def _admitted(self, plan: FrontendPlan, frontend_id: str) -> str | None:
        """What filter does with a source that is in range, if any such packet can come there."""
        refused = {
            client: self._refusal(verdict, frontend_id)
            for client in Client
            if isinstance(verdict := plan.verdict(client), Refusal)
        }
        own = plan.frontend.endpoint_for(Address(plan.frontend.ip, plan.frontend.port))
        if (refused or plan.source_ranges) and any(
            own in pool.whole().endpoints for pool in plan.pools
        ):
            # A packet sent to this endpoint looks untranslated, so clients have to be told apart.
            actions, chain = dict.fromkeys(Client, "-j RETURN") | refused, layout.OWN + frontend_id
            rules = skeleton.by_client(self._node, actions)
            self.tables["filter"][chain] = rules
            return f"-g {chain}"
        return next(iter(refused.values()), None)

    def _refusal(self, refusal: Refusal, frontend_id: str) -> str:
        if self._node.service_metrics:
            return f"-j {refusal_counter(refusal, frontend_id)}"
        return self._verdict(refusal)

    def _verdict(self, refusal: Refusal) -> str:
        return skeleton.REJECT[self._node.family] if refusal.rejects else "-j DROP"

    def _count(self, frontend: Frontend, frontend_id: str) -> None:
        self.tables["mangle"][layout.COUNTERS + frontend_id] = tuple(COUNTER_RULES.values())
        tree = layout.COUNT_IP if frontend.ip else layout.COUNT_PORT
        self._enter(tree, frontend, f"{tree.match(frontend)} -g {layout.COUNTERS}{frontend_id}")
        # The chains of refusals exist even while nothing jumps to them, and so keep their counts.
        for refusal in Refusal:
            self.tables["filter"][refusal_counter(refusal, frontend_id)] = (self._verdict(refusal),)

    def _enter(self, tree: Tree, frontend: Frontend, *rules: str) -> None:
        self.entries.add(Entry(tree, frontend, self._key, rules))


def refusal_counter(refusal: Refusal, frontend_id: str) -> str:
    return f"{layout.REFUSAL_COUNTER}{CounterKind[refusal.name]:d}-{frontend_id}"
