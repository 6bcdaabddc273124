"""The nf_tables netlink protocol: its numbers, transactions, and the ruleset's generation.

nftables and the nft flavour of iptables both live in this subsystem.
"""

import errno
from collections.abc import Iterable, Iterator, Sequence

from kproxy.core.net import Family
from kproxy.host import netlink

# Messages and attributes, from linux/netfilter/nf_tables.h.
_SUBSYSTEM = 10
NEW_TABLE, GET_TABLE, DELETE_TABLE, GET_CHAIN, DELETE_CHAIN, GET_RULE, DELETE_RULE = (
    _SUBSYSTEM << 8 | number for number in (0, 1, 2, 4, 5, 7, 8)
)
NEW_SET, GET_SET, DELETE_SET, NEW_ELEMENTS, GET_ELEMENTS, DELETE_ELEMENTS, _GET_GENERATION = (
    _SUBSYSTEM << 8 | number for number in (9, 10, 11, 12, 13, 14, 16)
)
NEW_CHAIN, NEW_RULE, NEW_FLOWTABLE = (_SUBSYSTEM << 8 | number for number in (3, 6, 22))
TABLE, TABLE_FLAGS, TABLE_OWNER = 1, 2, 7
CHAIN_NAME, CHAIN_HOOK, CHAIN_POLICY, CHAIN_TYPE = 3, 4, 5, 7
HOOK_NUMBER, HOOK_PRIORITY = 1, 2
RULE_CHAIN, RULE_HANDLE, RULE_EXPRESSIONS = 2, 3, 4
_GENERATION_ID = 1

# No such object, or a kernel without nf_tables.
ABSENT = (errno.ENOENT, errno.EINVAL, errno.EOPNOTSUPP, errno.EPROTONOSUPPORT, errno.EAFNOSUPPORT)

_BEGIN, _END = (netlink.message(kind, 0, 0, resource=_SUBSYSTEM) for kind in (0x10, 0x11))
_DUMP_ATTEMPTS = 5

# The generation covers every table, so one count serves all of this process's writers.
_own_commits = 0


def count_commits(count: int = 1) -> None:
    """Record commits of ours, whether sent from here, by libnftables or by iptables."""
    global _own_commits
    _own_commits += count


def message(kind: int, flags: int, family: Family, table: str, *body: bytes) -> bytes:
    attributes = b"".join((netlink.string(TABLE, table), *body))
    return netlink.message(kind, flags, netlink.NFPROTO[family], attributes)


def look_up(request: bytes) -> Iterator[bytes]:
    """The answers to one request, on a socket of its own; none if there is no such thing."""
    try:
        with netlink.Socket() as socket:
            yield from socket.query(request)
    except OSError as error:
        if error.errno not in ABSENT:
            raise


def has_table(family: Family, name: str) -> bool:
    return any(look_up(message(GET_TABLE, netlink.ACK, family, name)))


class Connection:
    """One socket, which stays open: closing one waits for the last commit's RCU grace period."""

    def __init__(self) -> None:
        self._socket = netlink.Socket()

    def close(self) -> None:
        self._socket.close()

    def ask(self, request: bytes, containing: bytes = b"") -> list[dict[int, bytes]]:
        """The answers to a request that hold these bytes; none if what it names does not exist."""
        try:
            bodies = self._socket.query(request)
            return [netlink.attributes(body) for body in bodies if containing in body]
        except FileNotFoundError:
            return []
        except OSError:
            self._reopen()
            raise

    def stream(self, request: bytes) -> Iterator[dict[int, bytes]]:
        """Like `ask`, for a dump that may be abandoned before its end."""
        try:
            yield from map(netlink.attributes, self._socket.query(request))
        except FileNotFoundError:
            return
        except (OSError, GeneratorExit):
            self._reopen()
            raise

    def ask_whole(self, request: bytes, containing: bytes = b"") -> list[dict[int, bytes]]:
        """Like `ask`, for a dump that spans tables and so has gaps if others commit meanwhile."""
        for _ in range(_DUMP_ATTEMPTS):
            answers = self.ask(request, containing)
            if not self._socket.interrupted:
                break
        return answers

    def commit(self, groups: Sequence[bytes]) -> None:
        """Send groups of messages as one transaction.

        A rootless node's socket buffer may be too small for that. They then go in order, in
        several transactions, and only each group is atomic.
        """
        frame = len(_BEGIN) + len(_END)
        room = self._socket.reserve(sum(map(len, groups)) + frame) - frame
        for batch in _batches(groups, room):
            generation = self._generation()
            failures = self._socket.submit(b"".join((_BEGIN, *batch, _END)))
            if failures:
                raise next((e for _, e in failures if e.errno != errno.ENOBUFS), failures[0][1])
            # A commit that changes nothing starts no generation, and counting it would hide another
            # program's. What counts as a change differs between kernels.
            if self._generation() != generation:
                count_commits()

    def foreign_commits(self) -> int:
        """A number that changes when another program commits, to any table."""
        return self._generation() - _own_commits

    def delete_table(self, family: Family, name: str) -> bool:
        """Delete a table; return whether it existed."""
        for table in self.ask(message(GET_TABLE, netlink.ACK, family, name)):
            if owner := int.from_bytes(table.get(TABLE_OWNER, b"")):
                # The kernel would answer EPERM, as it does for a missing capability.
                cause = f"table {name} has `flags owner`, so only the program with netlink port "
                raise OSError(errno.EBUSY, f"{cause}{owner} (often its PID) can change it")
            self.commit([message(DELETE_TABLE, 0, family, name)])
            return True
        return False

    def _reopen(self) -> None:
        self._socket.close()
        self._socket = netlink.Socket()

    def _generation(self) -> int:
        (answer,) = self.ask(netlink.message(_GET_GENERATION, netlink.ACK, 0))
        return int.from_bytes(answer[_GENERATION_ID])


def _batches(groups: Iterable[bytes], room: int) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for group in groups:
        if batch and size + len(group) > room:
            yield batch
            batch, size = [], 0
        batch.append(group)
        size += len(group)
    if batch:
        yield batch
