"""`kproxy --cleanup`."""

import logging
import time

from kproxy import kube_proxy
from kproxy.backends import modes, side_table
from kproxy.config.settings import Settings
from kproxy.core.net import Family
from kproxy.daemon import lock as node_lock
from kproxy.daemon.introspection import running_daemon
from kproxy.errors import KproxyError
from kproxy.host import privileges, sysctls
from kproxy.kube_proxy import ipvs
from kproxy.netfilter.iptables import host

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
# kube-proxy syncs one family and then the other, and for a moment in between it looks done.
_STEADY_POLLS = 2


def run(settings: Settings, *, after_kube_proxy: bool = False) -> None:
    """Remove kproxy's rules of every mode, and those of a kube-proxy that no longer runs."""
    privileges.require_net_admin()
    if after_kube_proxy:
        _wait_for_kube_proxy()
    lock = node_lock.try_lock()
    if lock is None:
        raise KproxyError("a kproxy is running here and would restore its rules; stop it first")
    with lock:
        try:
            _remove(settings)
        except OSError as error:
            raise KproxyError(f"cannot remove the rules: {error}") from None


def _wait_for_kube_proxy() -> None:
    log.info("waiting until kproxy has stopped and kube-proxy has synced")
    steady = 0
    while steady < _STEADY_POLLS:
        time.sleep(_POLL_SECONDS)
        alone = not running_daemon() and kube_proxy.is_running()
        steady = steady + 1 if alone and kube_proxy.has_synced_all() else 0


def _remove(settings: Settings) -> None:
    ours = list(modes.remove_all_but(None))
    for name in filter(side_table.remove, side_table.NAMES):
        log.info("removed the table %s", name)
    if ours:
        log.info("removed kproxy's rules: %s", ", ".join(ours))
    leftovers, has_ipvs = kube_proxy.leftovers(), ipvs.has_interface() or ipvs.has_sets()
    running = bool(leftovers or has_ipvs) and kube_proxy.is_running()
    if running:
        log.info("kube-proxy is running, so its rules stay")
    else:
        _remove_kube_proxys(leftovers, has_ipvs, settings)
    ipvs.remove_routes()
    # Our guard has gone with the other rules. Behind kubelet's it stays: kind's DNS needs it.
    # So may a running kube-proxy, but not in IPVS mode.
    if ours and (has_ipvs or not running) and not host.guards_loopback():
        sysctls.disable_route_localnet()


def _remove_kube_proxys(leftovers: list[str], has_ipvs: bool, settings: Settings) -> None:
    if leftovers:
        list(ipvs.replace_interface())
        for family in Family:
            kube_proxy.disable(family)
        list(kube_proxy.remove_leftovers())
        log.info("removed kube-proxy's %s", ", ".join(leftovers))
    if has_ipvs:
        try:
            list(ipvs.Drain.read(settings.ipvs.exclude_cidrs).cut_short().remove_idle())
        except ipvs.SetsInUseError as error:
            log.warning("%s", error)
        else:
            log.info("removed kube-proxy's IPVS virtual servers, ipsets and rules")
    kube_proxy.remove_shared_chains()
