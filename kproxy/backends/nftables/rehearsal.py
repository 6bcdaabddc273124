"""Finds out whether the kernel accepts some Services' chains, in a table that has no hooks."""

from collections.abc import Sequence

from kproxy.backends.base import TABLE
from kproxy.backends.nftables.layout import layout_of
from kproxy.backends.nftables.translate import Fragment, Translator, sample_chain
from kproxy.core.plan import Algorithm, NodePlan, ServicePlan
from kproxy.netfilter.nf_tables import Connection
from kproxy.netfilter.nft.chains import ChainWriter
from kproxy.netfilter.nft.declare import Wanted
from kproxy.netfilter.nft.library import Library
from kproxy.netfilter.nft.link import TableLink

REHEARSAL = f"{TABLE}-rehearsal"


def rehearse(
    library: Library, kernel: Connection, node: NodePlan, plans: Sequence[ServicePlan]
) -> None:
    """Write the chains and delete their table again. Raises `SyncError` or `OSError`."""
    translator = Translator(node)
    wanted: dict[str, Wanted] = {}
    for plan in plans:
        # A fragment each, so that the elements of all Services are never in memory together.
        translator.add(plan, fragment := Fragment())
        wanted |= {name: Wanted(*each) for name, each in fragment.chains.items()}
    link = TableLink(kernel, node.family, REHEARSAL)
    writer = ChainWriter(library, kernel, link, f"{layout_of(node.family).ip} {REHEARSAL}")
    try:
        kernel.commit(link.create(()))
        chains = [*wanted.values()] or [Wanted(sample_chain(node, Algorithm.RANDOM))]
        kernel.commit(writer.begin(chains))
    finally:
        link.delete_table()
