"""Gets chains into one table, and remembers how the kernel stored them.

libnftables takes a quarter of a millisecond and 30 kB for each chain, and a cluster needs
thousands. So it compiles each template once, as a sample with numbers that are easy to find again.
Chains are then made from what the kernel stored for that, with their own arguments in those places.

The library must declare the sets that a sample names. Where it cannot, the sample names a twin of
the set instead: see `sets.twin_of`.
"""

import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from kproxy.host.netlink import string
from kproxy.netfilter.errors import SyncError
from kproxy.netfilter.nf_tables import Connection
from kproxy.netfilter.nft import sets
from kproxy.netfilter.nft.declare import Wanted, declare
from kproxy.netfilter.nft.library import Library
from kproxy.netfilter.nft.link import StoredChain, TableLink
from kproxy.netfilter.nft.objects import Argument, Chain, Set

_MAX_TEMPLATES = 1024
# No rule has such a number otherwise, and two of them add up without overflow.
_FIRST_PLACEHOLDER = 0x2B70_5100
_SAMPLE_PREFIX = "template-"
_SET_REFERENCE = re.compile(r"(?<=@)[\w-]+")
# The attribute that holds a set's name, both in a lookup and in an update.
_SET_NAME = 1

# A template, and the lengths of the names in it, which the encoding depends on.
_Shape: TypeAlias = tuple[tuple[str, ...], tuple[int, ...]]


class ChainWriter:
    """Writes one table's chains, with the sets that they name."""

    def __init__(self, library: Library, kernel: Connection, link: TableLink, title: str) -> None:
        self._library, self._kernel, self._link, self._title = library, kernel, link, title
        # A hash of each chain written, so that an audit needs no second copy of the ruleset.
        self.fingerprints: dict[str, int] = {}
        self.created: set[Set] = set()
        # Each shape's encoded rules, as formats for `%`.
        self._compiled: dict[_Shape, tuple[bytes, ...]] = {}

    def changed(self, name: str) -> bool:
        return name in self.fingerprints and hash(self._link.chain(name)) != self.fingerprints[name]

    def forget(self, names: set[str]) -> None:
        """These chains and sets are about to be deleted."""
        for name in names:
            self.fingerprints.pop(name, None)
        self.created = {where for where in self.created if where.name not in names}

    def create_sets(self, chains: Sequence[Wanted]) -> None:
        """Create the table, and the sets that these chains name."""
        self._kernel.commit(self._link.create(new_sets := self._new_sets(chains)))
        self.created.update(new_sets)

    def begin(self, chains: Sequence[Wanted]) -> list[bytes]:
        """Compile the chains, and return the messages that write them, for the caller to commit.

        Those must precede any jump to the chains. In a hooked table, that means an earlier commit.
        """
        if len(self._compiled) > _MAX_TEMPLATES:
            self._compiled.clear()
        shapes = [_shape(chain) for chain, _ in chains]
        pairs = zip(shapes, chains, strict=True)
        unknown = {shape: each for shape, each in pairs if shape not in self._compiled}
        new_sets = self._new_sets(chains)
        messages = self._link.create(new_sets) if new_sets else []
        messages += [self._link.create_chain(chain) for chain, _ in chains if not chain.hook]
        if unknown:
            # The samples jump to these chains, and name these sets.
            self._compile(unknown, first=messages)
            messages = []
        self.created.update(new_sets)
        for (chain, _), shape in zip(chains, shapes, strict=True):
            arguments = _encoded(chain)
            rules = tuple([rule % arguments for rule in self._compiled[shape]])
            self.fingerprints[chain.name] = hash(StoredChain.of(chain, rules))
            messages.append(self._link.fill_chain(chain, rules))
        return messages

    def remove_samples(self, chains: Iterable[str], set_names: Iterable[str]) -> None:
        """Delete those of these chains and sets that are samples or twins."""
        samples = [name for name in chains if name.startswith(_SAMPLE_PREFIX)]
        self._kernel.commit(self._link.delete(samples, filter(str.isupper, set_names)))

    def _new_sets(self, chains: Sequence[Wanted]) -> list[Set]:
        named = {where for chain, _ in chains for where in chain.sets}
        return sorted(named - self.created, key=lambda where: where.name)

    def _compile(self, unknown: dict[_Shape, Wanted], first: list[bytes]) -> None:
        """Commit the `first` messages, and learn from a sample how each shape is encoded."""
        samples = [_sample(each.chain, number) for number, each in enumerate(unknown.values())]
        named = {where for sample in samples for where in sample.sets}
        twins = {where.name: twin for where in named if (twin := sets.twin_of(where))}
        self._kernel.commit([*first, *self._link.create(twins.values())])
        pairs = zip(samples, unknown.values(), strict=True)
        try:
            wanted = [Wanted(_over_twins(sample, twins), each.service) for sample, each in pairs]
            declare(self._library, self._title, wanted)
        except SyncError:
            self.remove_samples(self._link.chains(), self._link.sets())
            raise
        for shape, sample in zip(unknown, samples, strict=True):
            rules = self._read(sample).rules
            for name in (where.name for where in sample.sets if where.name in twins):
                twin_name, own_name = string(_SET_NAME, twins[name].name), string(_SET_NAME, name)
                rules = tuple(rule.replace(twin_name, own_name) for rule in rules)
            self._compiled[shape] = _formats(rules, sample)
        self.remove_samples((s.name for s in samples), (twin.name for twin in twins.values()))

    def _read(self, chain: Chain) -> StoredChain:
        stored = self._link.chain(chain.name)
        if stored is None or len(stored.rules) != len(chain.template):
            raise SyncError(
                f"chain {chain.name} lacks the rules just written; another program removed "
                "them, or libnftables is older than 1.0.7 (or Debian 12's 1.0.6)"
            )
        return stored


def _shape(chain: Chain) -> _Shape:
    return chain.template, tuple([len(a) for a in chain.arguments.values() if isinstance(a, str)])


def _sample(chain: Chain, number: int) -> Chain:
    arguments = {
        name: placeholder if isinstance(value, int) else value
        for placeholder, (name, value) in enumerate(chain.arguments.items(), _FIRST_PLACEHOLDER)
    }
    return chain._replace(name=f"{_SAMPLE_PREFIX}{number}", hook="", arguments=arguments)


def _over_twins(sample: Chain, twins: dict[str, Set]) -> Chain:
    def rename(found: re.Match[str]) -> str:
        return twins[found[0]].name if found[0] in twins else found[0]

    rules = tuple(_SET_REFERENCE.sub(rename, rule) for rule in sample.rules)
    return Chain(sample.name, rules, sets=tuple(twins.get(s.name, s) for s in sample.sets))


def _encoded(chain: Chain) -> dict[bytes, bytes]:
    """The arguments as netlink attributes hold them."""
    return {name.encode(): _bytes_of(value) for name, value in chain.arguments.items()}


def _bytes_of(value: Argument) -> bytes:
    return value.to_bytes(4) if isinstance(value, int) else value.encode()


def _formats(rules: Iterable[bytes], sample: Chain) -> tuple[bytes, ...]:
    places = {b"%": b"%%"} | {value: b"%%(%b)b" % name for name, value in _encoded(sample).items()}
    # The longest first, as one name can be part of another.
    pattern = re.compile(b"|".join(map(re.escape, sorted(places, key=len, reverse=True))))
    return tuple(pattern.sub(lambda found: places[found[0]], rule) for rule in rules)
