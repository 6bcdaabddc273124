"""When kube-proxy's rules count as abandoned. tests/faults has the real kube-proxy."""

import asyncio
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import AsyncMock, Mock

import pytest

from kproxy import kube_proxy
from kproxy.backends import modes
from kproxy.config.settings import Mode
from kproxy.core.net import Family
from kproxy.kube_proxy import takeover
from kproxy.netfilter.errors import SyncError
from kproxy.worker import Worker

NONE, UNSEEN, SEEN, TAKES_PORT = range(4)
NFTABLES = modes.Choice(Mode.NFTABLES, None)


class NoMoreLooksError(Exception):
    pass


def taking_over(release_port, on_removed, ipvs=None):
    proxy = Mock(take_over=AsyncMock(), others_removed=on_removed)
    proxies = {Family.IPV4: proxy}
    return takeover.Takeover(
        partial(modes.remove_all_but, NFTABLES),
        Worker(),
        proxies,
        release_port,
        ipvs or AsyncMock(),
    )


@pytest.mark.parametrize(
    ("looks", "removed_at", "offered_at"),
    [
        ([UNSEEN], [0], []),
        ([SEEN, SEEN, UNSEEN], [2], []),
        ([NONE, SEEN, UNSEEN], [2], []),
        # Started after us, so it has no ports, and in another pod, so it has no process.
        ([NONE, TAKES_PORT, SEEN, UNSEEN], [3], [1]),
        ([NONE, UNSEEN], [1], [1]),
    ],
)
def test_rules_go_once_their_writer_neither_has_nor_takes_a_port(
    monkeypatch, looks, removed_at, offered_at
):
    seen, removed, offered = [], [], []

    def leftovers(_):
        if removed and removed[-1] == len(seen) - 1 and seen[-1] != NONE:
            seen[-1] = NONE
            return []
        if len(seen) == len(looks):
            raise NoMoreLooksError
        seen.append(looks[len(seen)])
        return [] if seen[-1] == NONE else ["table"]

    @contextmanager
    def release_port():
        offered.append(len(seen) - 1)
        if seen[-1] == TAKES_PORT:
            seen[-1] = SEEN
        yield

    monkeypatch.setattr(takeover, "_WAITING_POLL_SECONDS", 0)
    monkeypatch.setattr(takeover, "PORT_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(modes, "remove_all_but", lambda *_: iter(()))
    monkeypatch.setattr(kube_proxy, "leftovers", leftovers)
    monkeypatch.setattr(kube_proxy, "is_running", lambda: seen[-1] == SEEN)
    monkeypatch.setattr(
        kube_proxy, "remove_leftovers", lambda _: iter([removed.append(len(seen) - 1)])
    )
    with pytest.raises(NoMoreLooksError):
        asyncio.run(taking_over(release_port, AsyncMock()).run(0))
    assert (removed, offered) == (removed_at, offered_at)


def refuse(*_):
    raise SyncError("refused")


@pytest.mark.parametrize(("removal", "emptied"), [(refuse, 0), (lambda _: iter([None]), 1)])
def test_rules_that_will_not_go_are_not_taken_for_a_new_kube_proxys(monkeypatch, removal, emptied):
    """A chain stays while another program's rule jumps to it."""
    monkeypatch.setattr(takeover, "PORT_RETRY_SECONDS", 0)
    monkeypatch.setattr(modes, "remove_all_but", lambda *_: iter(()))
    looks = Mock(side_effect=[[], *[["table"]] * 6, NoMoreLooksError])
    monkeypatch.setattr(kube_proxy, "leftovers", looks)
    monkeypatch.setattr(kube_proxy, "is_running", lambda: False)
    monkeypatch.setattr(kube_proxy, "remove_leftovers", removal)
    release_port, on_removed = Mock(side_effect=nullcontext), AsyncMock()
    with pytest.raises(NoMoreLooksError):
        asyncio.run(taking_over(release_port, on_removed).run(0))
    assert (release_port.call_count, on_removed.call_count) == (1, emptied)


def test_a_failed_removal_holds_up_no_other_and_is_soon_tried_again(monkeypatch):
    monkeypatch.setattr(takeover, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(modes, "remove_all_but", refuse)
    monkeypatch.setattr(kube_proxy, "leftovers", lambda _: ["table"])
    monkeypatch.setattr(kube_proxy, "is_running", lambda: False)
    removal = Mock(side_effect=[SyncError("the xtables lock is held"), iter([None])])
    monkeypatch.setattr(kube_proxy, "remove_leftovers", removal)
    on_removed = AsyncMock(side_effect=NoMoreLooksError)
    hourly = taking_over(nullcontext, on_removed).run(3600)
    with pytest.raises(NoMoreLooksError):
        asyncio.run(asyncio.wait_for(hourly, 10))


def test_rules_that_give_way_just_after_a_look_do_not_wait_for_the_sync_period(monkeypatch):
    monkeypatch.setattr(takeover, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(takeover.Takeover, "_has_yielded", lambda _: True)
    monkeypatch.setattr(modes, "remove_all_but", lambda *_: iter(()))
    monkeypatch.setattr(kube_proxy, "leftovers", Mock(side_effect=[[], NoMoreLooksError]))
    hourly = taking_over(nullcontext, AsyncMock()).run(3600)
    with pytest.raises(NoMoreLooksError):
        asyncio.run(asyncio.wait_for(hourly, 10))


def test_a_running_kube_proxy_is_watched_closely_and_other_modes_are_removed_once(monkeypatch):
    monkeypatch.setattr(takeover, "_WAITING_POLL_SECONDS", 0)
    monkeypatch.setattr(modes, "remove_all_but", removal := Mock(return_value=iter(())))
    monkeypatch.setattr(kube_proxy, "leftovers", Mock(side_effect=[["table"], NoMoreLooksError]))
    monkeypatch.setattr(kube_proxy, "is_running", lambda: True)
    hourly = taking_over(nullcontext, AsyncMock()).run(3600)
    with pytest.raises(NoMoreLooksError):
        asyncio.run(asyncio.wait_for(hourly, 10))
    assert removal.call_count == 1


@pytest.mark.parametrize(
    ("running", "removal", "calls"),
    [
        (True, lambda _: iter(()), []),
        # In iptables mode its nat chains still send new connections to IPVS.
        (False, refuse, ["begin"]),
        (False, lambda _: iter(()), ["begin", "advance"]),
    ],
)
def test_ipvs_drains_only_once_kube_proxy_and_its_chains_have_gone(
    monkeypatch, running, removal, calls
):
    monkeypatch.setattr(takeover, "_WAITING_POLL_SECONDS", 0)
    monkeypatch.setattr(modes, "remove_all_but", lambda *_: iter(()))
    looks = [["chains"], *[[]] * ("advance" in calls), NoMoreLooksError]
    monkeypatch.setattr(kube_proxy, "leftovers", Mock(side_effect=looks))
    monkeypatch.setattr(kube_proxy, "is_running", lambda: running)
    monkeypatch.setattr(kube_proxy, "remove_leftovers", removal)
    ipvs = AsyncMock()
    with pytest.raises(NoMoreLooksError):
        asyncio.run(taking_over(nullcontext, AsyncMock(), ipvs).run(0))
    assert [name for name, *_ in ipvs.method_calls] == calls


def test_a_family_that_cannot_sync_holds_up_no_other_and_keeps_the_old_rules(monkeypatch):
    monkeypatch.setattr(takeover, "_WAITING_POLL_SECONDS", 0)
    monkeypatch.setattr(modes, "remove_all_but", other_modes := Mock(return_value=iter(())))
    monkeypatch.setattr(
        kube_proxy, "leftovers", Mock(side_effect=[["table"], [], NoMoreLooksError])
    )
    monkeypatch.setattr(kube_proxy, "is_running", lambda: False)
    monkeypatch.setattr(kube_proxy, "remove_leftovers", removal := Mock(return_value=iter(())))
    synced, failing = (
        AsyncMock(has_yielded=Mock(), has_synced=Mock(return_value=done)) for done in (True, False)
    )
    proxies, ipvs = {Family.IPV4: synced, Family.IPV6: failing}, AsyncMock()
    with pytest.raises(NoMoreLooksError):
        asyncio.run(
            takeover.Takeover(
                partial(modes.remove_all_but, NFTABLES), Worker(), proxies, nullcontext, ipvs
            ).run(3600)
        )
    synced.take_over.assert_awaited_once_with(has_leftovers=True)
    removal.assert_called_once_with([Family.IPV4])
    other_modes.assert_called_once_with(NFTABLES, [Family.IPV4])
    assert failing.take_over.call_count == len(ipvs.method_calls) == 0
