"""Finds the ClientIP clients that other rules on the node remember, for a back end to take over.

Those rules are kube-proxy's in any mode, and kproxy's own of another mode or layout. Where they
disagree about a client, the ones that saw it last are the ones that were deciding.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing

from kproxy import kube_proxy
from kproxy.backends.base import TABLE
from kproxy.backends.iptables import affinity as iptables
from kproxy.backends.nftables import affinity as nftables
from kproxy.backends.nftables.layout import STAND_IN, layout_of
from kproxy.core.net import Family
from kproxy.core.pins import Pin, Pins, Reader, StickyPort, sticky_ports
from kproxy.core.plan import ServicePlan
from kproxy.kube_proxy import pins as kube_proxy_pins
from kproxy.netfilter import nf_tables, recent
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.nft.link import TableLink

log = logging.getLogger(__name__)


def adopt(
    family: Family,
    plans: Iterable[ServicePlan],
    write: Callable[[Pins], None],
    *,
    own_table: str | None,
) -> None:
    """Write the pins that this nftables table of ours lacks, or with None, iptables mode.

    A failure is only logged, as serving matters more than which endpoint a client gets.
    """
    try:
        write(_newer_pins(family, plans, own_table))
    except (OSError, SyncError) as error:
        log.warning("cannot take over the %s clients of ClientIP Services: %s", family, error)


def _newer_pins(family: Family, plans: Iterable[ServicePlan], own_table: str | None) -> Pins:
    if not (ports := list(sticky_ports(plans))):
        return []
    with ExitStack() as stack:
        ours: dict[str | None, Reader] = {}
        others: list[Reader] = [kube_proxy_pins.in_ipvs(family)]
        if recent.has_lists():
            ours[None] = iptables.read_pins
            others.append(kube_proxy_pins.in_recent_lists)
        names = (TABLE, STAND_IN, kube_proxy.NFT_TABLE)
        if tables := [name for name in names if nf_tables.has_table(family, name)]:
            kernel = stack.enter_context(closing(nf_tables.Connection()))
            for name in tables:
                link = TableLink(kernel, family, name)
                if name == kube_proxy.NFT_TABLE:
                    others.append(kube_proxy_pins.in_table(link))
                else:
                    ours[name] = nftables.PinReader(layout_of(family), link)
        own = ours.pop(own_table, lambda _: ())
        found = ((port, _newer(port, own, [*others, *ours.values()])) for port in ports)
        return [(port, pins) for port, pins in found if pins]


def _newer(port: StickyPort, own: Reader, others: Iterable[Reader]) -> list[Pin]:
    found = (pin for read in others for pin in read(port))
    live = sorted((pin for pin in found if pin.age < port.port.affinity_seconds), reverse=True)
    newest = {pin.client: pin for pin in live}
    for known in own(port) if newest else ():
        if known.client in newest and known.age <= newest[known.client].age:
            del newest[known.client]
    return sorted(newest.values(), reverse=True)
