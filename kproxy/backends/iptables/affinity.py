"""Reads and writes the ClientIP clients of iptables mode: a `recent` list for each endpoint."""

from collections import defaultdict
from collections.abc import Iterator

from kproxy.backends.iptables import layout
from kproxy.backends.iptables.picking import by_source
from kproxy.core.net import Address, Family
from kproxy.core.pins import Pin, Pins, StickyPort
from kproxy.netfilter import recent
from kproxy.netfilter.iptables import ownership
from kproxy.netfilter.iptables.programs import Programs
from kproxy.netfilter.iptables.transaction import Transaction

# No rule jumps to this chain. It makes lists exist before their Services' rules do, and the next
# full sync deletes it.
_HOLDER = f"{ownership.PREFIX}ADOPTED-CLIENTS"


def read_pins(sticky: StickyPort) -> Iterator[Pin]:
    for endpoint in sticky.endpoints():
        ages = recent.ages(layout.affinity_list(*sticky, endpoint))
        yield from (Pin(age, client, endpoint) for client, age in ages.items())


def write_pins(programs: Programs, family: Family, pins: Pins) -> None:
    """Move each client to its endpoint's list. A list takes no time, so the timeout starts anew.

    Lists that no rule names yet are created, so that this can precede the first full sync.
    """
    used = ((sticky, {pin.endpoint for pin in some}) for sticky, some in pins)
    names = {layout.affinity_list(*sticky, each) for sticky, some in used for each in some}
    if not all(map(recent.exists, names)):
        rules = tuple(f"-m recent --rcheck {by_source(name, family)}" for name in sorted(names))
        programs.restore([Transaction("nat", {_HOLDER: rules})])
    for sticky, some in pins:
        clients: dict[Address, list[bytes]] = defaultdict(list)
        for pin in some:
            clients[pin.endpoint].append(pin.client)
        moved = {pin.client for pin in some}
        for endpoint in sticky.endpoints():
            name = layout.affinity_list(*sticky, endpoint)
            recent.edit(name, add=clients[endpoint], remove=moved & recent.ages(name).keys())
