"""Chains and sets into the kernel, through libnftables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kproxy.core.objects import Key
from kproxy.netfilter import nf_tables
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.nft.library import Library, ScriptError
from kproxy.netfilter.nft.objects import Chain


class Wanted(NamedTuple):
    """A chain to declare."""

    chain: Chain
    # A Service that needs it, to blame if it is refused.
    service: Key | None = None


def commands(table: str, chains: Sequence[Wanted]) -> Iterator[tuple[str, Key | None]]:
    """Lines that create or rewrite the chains, each with the Service that it is for.

    Rules go inside `add chain`, and their sets are declared again, because then nft reads nothing
    but the list of tables. `add rule` reads every set on the node, which is slow, and which
    crashes nft 1.0.6 if a later version made one of them.
    """
    yield f"add table {table}", None
    sets = {where: service for chain, service in chains for where in chain.sets}
    for where, service in sets.items():
        yield f"add {where.keyword} {table} {where.name} {{ {where.declaration} }}", service
    for chain, service in chains:
        name = f"{table} {chain.name}"
        yield f"add chain {name} {{ {chain.hook} }}", service
        yield f"flush chain {name}", service
        yield f"add chain {name} {{", service
        yield from ((rule, service) for rule in chain.rules)
        yield "}", service


def declare(library: Library, table: str, chains: Sequence[Wanted]) -> None:
    """Write the chains in one transaction or, if the socket buffer is too small, in several."""
    lines, services = zip(*commands(table, chains), strict=True)
    try:
        library.run(lines)
    except ScriptError as error:
        if not error.too_long:
            if error.line is None or error.line >= len(lines):
                raise SyncError(f"nftables refused a change: {error}") from None
            message = f"nftables refused `{lines[error.line]:.200}`: {error}"
            raise SyncError(message, services[error.line]) from None
        if len(chains) == 1:
            message = (
                f"a chain of {len(chains[0].chain.rules)} rules does not fit the netlink buffer; "
                "on a rootless node, raise the host's net.core.wmem_default"
            )
            raise SyncError(message, chains[0].service) from None
        middle = len(chains) // 2
        declare(library, table, chains[:middle])
        declare(library, table, chains[middle:])
    else:
        nf_tables.count_commits()
