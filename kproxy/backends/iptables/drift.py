"""Notices when someone else has changed our rules."""

from collections.abc import Generator, Iterable, Iterator
from functools import cached_property

from kproxy.backends.iptables import layout
from kproxy.backends.iptables.ruleset import Delta
from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family
from kproxy.netfilter import nf_tables
from kproxy.netfilter.iptables import kernel, ownership, saved, shared_chains
from kproxy.netfilter.iptables.programs import LockedError, Programs, RestoreError
from kproxy.netfilter.iptables.saved import BUILT_IN, Chains

_CHAINS_PER_STEP = 64
# The kernel gives out a legacy table only whole, for about a microsecond a rule. A larger table
# than this sits out audits in proportion, unless others have changed the number of its rules.
_LEGACY_RULES_PER_AUDIT = 40_000
# A flush empties these: the hooks, and the first chains on the way to every Service.
_VITAL = (
    *BUILT_IN,
    *(name for names in shared_chains.BY_TABLE.values() for name in names),
    *("KPROXY-SERVICES", "KPROXY-POSTROUTING", layout.FORWARD_IP.root),
)


class Drift:
    """Fingerprints of our chains. Make one before reading the kernel, then `record` every write."""

    def __init__(self, family: Family, flavor: IptablesFlavor, programs: Programs) -> None:
        self._family, self._programs = family, programs
        self._legacy = flavor is IptablesFlavor.LEGACY
        # The hash of each chain's rules, by table.
        self._written: dict[str, dict[str, int]] = {table: {} for table in layout.TABLES}
        self._own_growth = dict.fromkeys(layout.TABLES, 0)
        self._unflushed_at = self._foreign_changes()
        # What `_version` was when each table was last known to be right.
        self._right_at = {} if self._legacy else dict.fromkeys(layout.TABLES, self._unflushed_at)
        # For each legacy table, its `_foreign_sizes` when it was last right, and the audits since.
        self._right_size = self._foreign_sizes() if self._legacy else {}
        self._audits_sat_out = dict.fromkeys(layout.TABLES, 0)

    @cached_property
    def _nf_tables(self) -> nf_tables.Connection:
        return nf_tables.Connection()

    def record(self, delta: Delta) -> None:
        for table, written in self._written.items():
            before, after = delta.before[table], delta.after[table]
            for name in before:
                written.pop(name, None)
            written.update((name, hash(rules)) for name, rules in after.items())
            if self._legacy:
                self._own_growth[table] += _legacy_size(after) - _legacy_size(before)

    def flushed(self) -> bool:
        now = self._foreign_changes()
        if now == self._unflushed_at:
            return False
        try:
            if any(self._compare(table, _VITAL) for table in layout.TABLES):
                return True
        except LockedError:
            return False  # The next call looks again.
        self._unflushed_at = now
        return False

    def audit(self) -> Iterator[str | None]:
        for table, written in self._written.items():
            if written:
                yield from self._audit_in_turn(table) if self._legacy else self._audit(table)

    def _audit(self, table: str) -> Generator[str | None, None, bool]:
        """Compare a table with what was written, if need be; return whether they agree."""
        version, is_right = self._version(table), True
        if version != self._right_at.get(table):
            for difference in self._audit_legacy(table) if self._legacy else self._audit_nft(table):
                is_right &= difference is None
                yield difference
        if is_right:
            self._right_at[table] = version
        return is_right

    def _audit_in_turn(self, table: str) -> Iterator[str | None]:
        foreign = self._foreign_sizes()[table]
        turns = (foreign + self._own_growth[table]) // _LEGACY_RULES_PER_AUDIT
        if foreign == self._right_size[table] and self._audits_sat_out[table] < turns:
            self._audits_sat_out[table] += 1
        elif (yield from self._audit(table)):
            self._right_size[table], self._audits_sat_out[table] = foreign, 0

    def _foreign_changes(self) -> int:
        """A number that our own writes leave as it is, and that a flush does not."""
        if self._legacy:
            return sum(self._foreign_sizes().values())
        return self._nf_tables.foreign_commits()

    def _foreign_sizes(self) -> dict[str, int]:
        """The size of each legacy table, less what our own writes have added to it."""
        existing = kernel.legacy_tables(self._family)
        return {
            table: (kernel.legacy_size(self._family, table) if table in existing else 0) - growth
            for table, growth in self._own_growth.items()
        }

    def _version(self, table: str) -> int:
        """A number that any edit by others changes."""
        if self._legacy:
            return kernel.legacy_checksum(self._family, table)
        return self._foreign_changes()

    def _audit_nft(self, table: str) -> Iterator[str | None]:
        """Read a few chains at a time: a long read starts again whenever anyone commits."""
        names = list(self._written[table])
        for start in range(0, len(names), _CHAINS_PER_STEP):
            yield self._compare(table, names[start : start + _CHAINS_PER_STEP])

    def _audit_legacy(self, table: str) -> Iterator[str | None]:
        """Read once, as any read copies the whole table, and compare with that moment's hashes."""
        written = dict(self._written[table])
        found: dict[str, int] = {}
        with self._programs.save(table) as lines:
            # All chains are declared first, so a chain's last run has its rules.
            for count, (name, rules) in enumerate(saved.each_chain(lines), 1):
                found[name] = hash(ownership.our_rules(name, rules, written))
                if count % _CHAINS_PER_STEP == 0:
                    yield None
        yield _difference(table, written, found)

    def _compare(self, table: str, names: Iterable[str]) -> str | None:
        written = {n: self._written[table][n] for n in names if n in self._written[table]}
        if not written:
            return None
        try:
            found = self._programs.read_chains(table, written)
        except RestoreError as error:
            return f"cannot list our chains in table {table}: {error}"
        ours = self._written[table]
        hashes = {
            name: hash(ownership.our_rules(name, rules, ours)) for name, rules in found.items()
        }
        return _difference(table, written, hashes)


def _difference(table: str, written: dict[str, int], found: dict[str, int]) -> str | None:
    for name, expected in written.items():
        if found.get(name) != expected:
            return f"chain {name} in table {table} {'was changed' if name in found else 'is gone'}"
    return None


def _legacy_size(chains: Chains) -> int:
    return sum(len(rules) + 2 * (name not in BUILT_IN) for name, rules in chains.items())
