"""Finds out whether the kernel accepts some Services' chains, in a table that has no hooks."""

from collections.abc import Sequence

from kproxy.backends.nftables.chains import ChainWriter
from kproxy.backends.nftables.declare import Wanted
from kproxy.backends.nftables.kernel import TableLink
from kproxy.backends.nftables.layout import TABLE, layout_of
from kproxy.backends.nftables.library import Library
from kproxy.backends.nftables.translate import Fragment, Translator, sample_chain
from kproxy.core.plan import Algorithm, NodePlan, ServicePlan
from kproxy.host.nf_tables import Connection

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
