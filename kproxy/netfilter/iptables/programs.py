"""Runs the iptables programs of one family and flavour."""

import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kproxy.config.settings import IptablesFlavor
from kproxy.core.net import Family
from kproxy.netfilter import nf_tables
from kproxy.netfilter.errors import SyncError, UnsupportedError
from kproxy.netfilter.iptables import kernel, ownership, saved, shared_chains
from kproxy.netfilter.iptables.saved import BUILT_IN, Chains
from kproxy.netfilter.iptables.transaction import Transaction, removal

_LOCK_WAIT_SECONDS = 5
_TIME_LIMIT_SECONDS = 600
# The nft flavour takes time quadratic in the number of chains that one commit names.
_COMMIT_LINES = 4000
# What fits the netlink socket in a user namespace, where its buffer cannot grow.
_ROOTLESS_COMMIT_LINES = 200
_EVERY_USER = ["0", "0", "4294967295"]
# What iptables says of a table or a chain that has a rule which only nft can read.
_UNREADABLE = re.compile("is incompatible|Parsing nftables rule failed")
# nft allows any text in a chain's name, and iptables-restore would take some for commands.
_PLAIN_NAME = re.compile(r"\w[\w.-]{0,27}", re.ASCII)
_LINE_NUMBER = re.compile(r"\bline:? (\d{1,9})\b")
# Shared by both families. An nft program starts again whenever anyone commits, and a legacy one
# gives up on the xtables lock, so one family's churn could starve the other.
_ONE_AT_A_TIME = threading.Lock()


class RestoreError(SyncError):
    """iptables-restore stopped at `line`, if it names one, after this many commits."""

    def __init__(self, message: str, line: str, commits: int) -> None:
        super().__init__(f"{message} (at `{line}`)" if line else message)
        self.line, self.commits = line, commits


class LockedError(SyncError):
    """Another program has held the xtables lock for too long."""


class Programs:
    """iptables, iptables-save and iptables-restore, of one family and flavour.

    They wait `lock_wait` seconds for the xtables lock, if that is given.
    """

    def __init__(
        self, family: Family, flavor: IptablesFlavor, *, lock_wait: int | None = None
    ) -> None:
        self._family, self._flavor = family, flavor
        self._lock_wait = lock_wait
        self._legacy = flavor is IptablesFlavor.LEGACY
        self._name = f"{'iptables' if family is Family.IPV4 else 'ip6tables'}-{flavor}"
        # Every legacy commit copies the whole table, so one is cheapest.
        self._commit_size = None if self._legacy else _nft_commit_size()

    def require(self) -> None:
        for suffix in ("", "-save", "-restore"):
            if not shutil.which(self._name + suffix):
                raise UnsupportedError(f"{self._name}{suffix} is missing; install iptables 1.8")

    def require_table(self, table: str) -> None:
        """A legacy table is a module of its own, which only its first use loads."""
        try:
            self._run("", "-t", table, "-S", "OUTPUT")
        except SyncError as error:
            # Any other failure may pass, and is for the syncs to report and retry.
            if "initialize" in str(error):
                raise UnsupportedError(f"this kernel has no {table} table: {error}") from None

    def restore(self, transactions: Sequence[Transaction]) -> None:
        """Apply the transactions in order."""
        self._write([line for each in transactions for line in each.lines(self._commit_size)])

    def remove(
        self, table: str, is_unwanted: Callable[[str], bool], *, unless_chain: str = ""
    ) -> Iterator[None]:
        """Unhook and delete some chains, pausing after each commit.

        With `unless_chain`, a commit fails as a whole if the table has a chain of that name.
        """
        check = [f"-N {unless_chain}", f"-X {unless_chain}"] if unless_chain else []
        commit: list[str] = []
        for line in removal(table, self.read(table), is_unwanted).lines(self._commit_size):
            if line == "COMMIT":
                self._write([*commit, *check, line])
                commit = []
                yield
            else:
                commit.append(line)

    def read(self, table: str, *, counters: bool = False) -> Chains:
        """With `counters`, each rule has `-c PACKETS BYTES` in it."""
        if self._legacy and table not in kernel.legacy_tables(self._family):
            return {}
        # Not iptables-save. The nft one fetches every table, whichever it is asked for. The legacy
        # one takes no lock, and so can see the counters while a commit has them zeroed.
        try:
            return saved.parse(self._run("", "-t", table, "-S", *["-v"] * counters).split("\n"))
        except SyncError as error:
            if not _UNREADABLE.search(str(error)):
                raise
        names = filter(_PLAIN_NAME.fullmatch, kernel.nft_chains(self._family, table))
        return self.read_chains(table, names)

    def read_existing(self, table: str, names: Sequence[str]) -> Chains:
        """Read those of these chains that exist."""
        own = kernel.existing_chains(self._family, self._flavor, table, set(names) - {*BUILT_IN})
        return self.read_chains(table, (name for name in names if name in BUILT_IN or name in own))

    def read_chains(self, table: str, names: Iterable[str]) -> Chains:
        """Read only these chains. Raises `RestoreError` if one is missing.

        Another program may have given a chain a rule that only nft can read. Such a chain is left
        out. If it is a built-in one, or a shared one that leads to ours, it is given with just the
        proxies' jumps that it has, and if it is ours, as empty.
        """
        if not (names := list(names)):
            return {}
        try:
            listed = self._restore([f"*{table}", *(f"-S {name}" for name in names), "COMMIT"])
        except RestoreError as error:
            if not _UNREADABLE.search(str(error)):
                raise
        else:
            return saved.parse(listed.split("\n"))
        if middle := len(names) // 2:
            return self.read_chains(table, names[:middle]) | self.read_chains(table, names[middle:])
        [name] = names
        if name in BUILT_IN:
            return {name: tuple(self._jumps_in(table, name))}
        if ownership.is_ours(name):
            return {name: ()}
        goals = kernel.nft_jump_targets(self._family, table, name)
        jumps = tuple(f"-j {goal}" for goal in goals if goal.startswith(ownership.PREFIX))
        return {name: jumps} if shared_chains.leads_to(name, jumps) != name else {}

    @contextmanager
    def save(self, table: str) -> Iterator[Iterable[str]]:
        """Stream a table, holding no lock. It shows a moment from before the first line came."""
        program = f"{self._name}-save"
        try:
            process = subprocess.Popen(
                [program, "-t", table],
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                errors="surrogateescape",
            )
        except OSError as error:
            raise SyncError(f"cannot run {program}: {error.strerror}") from None
        with process:
            yield process.stdout or ()
        if process.returncode:
            raise SyncError(f"{program} exited {process.returncode}")

    def _jumps_in(self, table: str, chain: str) -> Iterator[str]:
        """iptables can look for a rule in a chain that it cannot list, if it is given the text."""
        for goal in dict.fromkeys(kernel.nft_jump_targets(self._family, table, chain)):
            for rule in ownership.possible_jumps(goal):
                with suppress(RestoreError):
                    self._restore([f"*{table}", f"-C {chain} {rule}", "COMMIT"])
                    yield rule

    def _write(self, lines: list[str]) -> None:
        if lines:
            self._restore(lines)
            if not self._legacy:
                nf_tables.count_commits(lines.count("COMMIT"))

    def _restore(self, lines: list[str]) -> str:
        text = "\n".join(lines) + "\n"
        try:
            return self._run("-restore", "--noflush", text=text)
        except SyncError as error:
            if "xtables lock" in str(error):
                raise LockedError(str(error)) from None
            found = _LINE_NUMBER.search(str(error))
            index = int(found[1]) - 1 if found else -1
            if not 0 <= index < len(lines):
                raise RestoreError(str(error), "", 0) from None
            raise RestoreError(str(error), lines[index], lines[:index].count("COMMIT")) from None

    def _run(self, suffix: str, *arguments: str, text: str = "") -> str:
        program, wait = self._name + suffix, self._lock_wait or _LOCK_WAIT_SECONDS
        try:
            with _ONE_AT_A_TIME:
                done = subprocess.run(
                    [program, "-w", str(wait), *arguments],
                    input=text,
                    capture_output=True,
                    errors="surrogateescape",
                    timeout=_TIME_LIMIT_SECONDS,
                    check=False,
                )
        except OSError as error:
            raise SyncError(f"cannot run {program}: {error.strerror}") from None
        except subprocess.TimeoutExpired:
            raise SyncError(f"{program} did not finish in {_TIME_LIMIT_SECONDS} s") from None
        if done.returncode:
            complaint = " ".join(done.stderr.split())
            raise SyncError(f"{program} exited {done.returncode}: {complaint:.500}")
        return done.stdout


def _nft_commit_size() -> int:
    with suppress(FileNotFoundError):
        if Path("/proc/self/uid_map").read_text().split() != _EVERY_USER:
            return _ROOTLESS_COMMIT_LINES
    return _COMMIT_LINES
