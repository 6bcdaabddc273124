"""What the fault tests have in common."""

import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from hack.testbed import wait
from hack.testbed.process import Process

FLAGS = ("--iptables-sync-period=1s",)
RATE = 300

# For tests in which the mode plays no part. They run with the mode unset.
in_one_setup = pytest.mark.only_in_mode("nftables")


@contextmanager
def nothing_lost(stream):
    """Run the stream from before the block until after it."""
    with stream:
        yield stream
        stream.lap()
    assert stream.lost == [], stream.lost


def logged(process, text, since=0):
    process.until(lambda: text in process.output()[since:], f"{text!r} in the log", wait.DEADLINE)


@contextmanager
def running_under(proxy, wrapper, *flags):
    """Have the proxy started by another program. It is left stopped."""
    if hasattr(proxy, "process"):
        proxy.process.stop()
    command = [*wrapper, *proxy.command(*flags)]
    process = proxy.process = Process(proxy.node, command, proxy.log, proxy.env)
    try:
        yield process
    finally:
        process.kill()


def sabotaged(proxy, fault, *arguments, flags=FLAGS):
    """Run the proxy with one of the faults in saboteur.py."""
    saboteur = Path(__file__).with_name("saboteur.py")
    wrapper = [sys.executable, saboteur, fault.__name__, *map(str, arguments), "--"]
    return running_under(proxy, wrapper, *flags)


def failed_syncs(proxy, family):
    kind = "nftables_sync" if proxy.setup.mode == "nftables" else "iptables_restore"
    return proxy.metric(f"kubeproxy_sync_proxy_rules_{kind}_failures_total", ip_family=family)
