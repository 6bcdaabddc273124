"""Runs kproxy with a fault that nothing outside it can stage.

Usage: saboteur.py FAULT ARGUMENT... -- kproxy FLAG...
A fault that takes a `switch` is on while that file exists.
"""

import errno
import itertools
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path

_RESTORE = "kproxy.netfilter.iptables.programs:Programs._restore"
_NFTABLES_BATCH = (16).to_bytes(2, sys.byteorder)
# After a batch's opening message, and the header of its first.
_FAMILY_OFFSET = 20 + 16


def killed_after(commits):
    """SIGKILL comes once the kernel has accepted this many IPv4 and IPv6 commits."""
    numbers = itertools.count(1)

    def committed():
        if next(numbers) == int(commits):
            os.kill(os.getpid(), signal.SIGKILL)

    @_around("kproxy.netfilter.nf_tables.count_commits")
    def _(count_commits, *count):
        count_commits(*count)
        if not count:  # iptables' commits are counted below, one by one
            committed()

    @_around(_RESTORE)
    def _(restore, programs, lines):
        if lines[1].startswith("-S "):
            return restore(programs, lines)
        while lines:
            end = lines.index("COMMIT") + 1
            restore(programs, lines[:end])
            committed()
            lines = lines[end:]
        return ""


def another_layout():
    ownership = pkgutil.resolve_name("kproxy.netfilter.iptables.ownership")
    ownership.HOOK_COMMENT = ownership.HOOK_COMMENT.replace(str(ownership.VERSION), "0")
    pkgutil.resolve_name("kproxy.backends.iptables.layout").NAMES_VERSION = 0
    pkgutil.resolve_name("kproxy.backends.nftables.skeleton").VERSION = 0


def short_health_lease():
    health = pkgutil.resolve_name("kproxy.core.endpoint_health")
    health.LEASE_SECONDS, health.RENEW_SECONDS = 2, 0.3


def unreported_syncs(switch):
    """A sync that changes a Service commits, and then does not end. Refusals wait without limit."""
    pkgutil.resolve_name("kproxy.endpoint_health.refusals")._SYNC_SECONDS = None

    @_around("kproxy.sync.reconciler:Reconciler.sync")
    def _(sync, reconciler, batch):
        synced = sync(reconciler, batch)
        while synced.changes and Path(switch).exists():
            time.sleep(0.005)
        return synced


def refuse_ipv6(switch):
    @_around("kproxy.host.netlink:Socket.submit")
    def _(submit, connection, messages):
        is_ours = messages[4:6] == _NFTABLES_BATCH and messages[_FAMILY_OFFSET] == socket.AF_INET6
        if is_ours and Path(switch).exists():
            return [(0, OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)))]
        return submit(connection, messages)

    @_around(_RESTORE)
    def _(restore, programs, lines):
        is_write = not lines[1].startswith("-S ")
        if is_write and programs._family == "IPv6" and Path(switch).exists():
            lines = [lines[0], "-A MISSING -j ACCEPT", *lines[1:]]
        return restore(programs, lines)


def garble(switch, text):
    """Spoil the rules that hold this text, so that nft or iptables refuses them."""

    def spoil(write, writer, lines, **options):
        if Path(switch).exists():
            lines = [line.replace(text, "nonsense!") for line in lines]
        return write(writer, lines, **options)

    _around("kproxy.netfilter.nft.library:Library.run")(spoil)
    _around(_RESTORE)(spoil)


def refuse_affinity_at_commit():
    """Affinity's rules get a hit count that iptables parses and only the kernel refuses."""

    @_around(_RESTORE)
    def _(restore, programs, lines):
        return restore(programs, [line.replace("--reap", "--hitcount 99999") for line in lines])


def lacking(mode, family):
    """The kernel cannot load this mode's rules for this family."""

    @_around(f"kproxy.backends.{mode}.backend:{mode.title()}Backend.probe")
    def _(probe, backend, node):
        if node.family == family:
            raise pkgutil.resolve_name("kproxy.netfilter.errors:UnsupportedError")("no such module")
        return probe(backend, node)


def crash_in(switch, function):
    _interrupt(switch, function, lambda: 1 / 0)


def hang_in(switch, function):
    _interrupt(switch, function, threading.Event().wait)


def _interrupt(switch, function, action):
    @_around(function)
    def _(original, *arguments, **options):
        if Path(switch).exists():
            action()
        return original(*arguments, **options)


def _around(name):
    """Replace a function with the decorated one, which is given the original first."""
    owner_name, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, attribute)

    def install(replacement):
        setattr(owner, attribute, lambda *a, **k: replacement(original, *a, **k))

    return install


if __name__ == "__main__":
    split = sys.argv.index("--")
    (fault, *arguments), sys.argv = sys.argv[1:split], sys.argv[split + 1 :]
    globals()[fault](*arguments)
    sys.exit(pkgutil.resolve_name("kproxy.cli.main:main")())
