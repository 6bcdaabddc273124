"""Changes to a table, as input for `iptables-restore --noflush`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from kproxy.netfilter.iptables import shared_chains
from kproxy.netfilter.iptables.saved import BUILT_IN, Chains, Rules, target


class Transaction(NamedTuple):
    """A change to one table."""

    table: str
    # Chains to create or replace, each after those that it jumps to.
    write: Mapping[str, Rules]
    # Commands on built-in chains, which we share with other programs.
    edits: tuple[str, ...] = ()
    delete: tuple[str, ...] = ()

    def lines(self, commit_size: int | None = None) -> Iterator[str]:
        """One commit, or several of about `commit_size` lines that each leave working rules."""
        # Declaring a chain empties it. Those that go may jump to each other, so all are emptied
        # before the first is deleted.
        steps = (
            *((name, rules, ()) for name, rules in self.write.items()),
            *([("", (), self.edits)] if self.edits else ()),
            *((name, (), ()) for name in self.delete),
            *(("", (), (f"-X {name}",)) for name in self.delete),
        )
        declarations: list[str] = []
        commands: list[str] = []
        for name, rules, others in steps:
            size = len(declarations) + len(commands)
            if commit_size and size and size + len(rules) >= commit_size:
                yield from self._commit(declarations, commands)
                declarations, commands = [], []
            if name:
                declarations.append(f":{name} - [0:0]")
            commands += [f"-A {name} {rule}" for rule in rules]
            commands += others
        if steps:
            yield from self._commit(declarations, commands)

    def _commit(self, declarations: list[str], commands: list[str]) -> Iterable[str]:
        return (f"*{self.table}", *declarations, *commands, "COMMIT")


def removal(table: str, found: Chains, is_unwanted: Callable[[str], bool]) -> Transaction:
    """Unhook and delete some chains. A shared chain goes with the chain that it leads to.

    One that another program's chain jumps to has to stay, and only loses its own jumps.
    """
    unwanted = {n for n, rules in found.items() if is_unwanted(shared_chains.leads_to(n, rules))}
    staying = {
        target(rule)
        for name, rules in found.items()
        if name not in unwanted and name not in BUILT_IN
        for rule in rules
    }
    if shared_chains.CANARY in found.keys() - unwanted:
        # A kube-proxy that is starting has found its jumps here, and will not look again.
        staying.update(shared_chains.BY_TABLE[table])
    deleted = unwanted - staying
    write = {
        name: kept
        for name in sorted(unwanted & staying)
        if (kept := tuple(r for r in found[name] if target(r) not in unwanted)) != found[name]
    }
    edits = (f"-D {n} {r}" for n in BUILT_IN for r in found.get(n, ()) if target(r) in deleted)
    return Transaction(table, write, tuple(edits), tuple(n for n in found if n in deleted))
