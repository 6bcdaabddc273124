"""Who counts as the holder of the node's lock."""

import pytest

from kproxy.daemon import lock


@pytest.fixture(autouse=True)
def inside(netns):
    with netns.entered():
        yield


def test_the_lock_has_one_holder_at_a_time():
    first = lock.try_lock()
    assert lock.try_lock() is None
    first.close()
    lock.try_lock().close()


def test_without_nflog_a_running_daemon_holds_it(monkeypatch):
    monkeypatch.setattr(lock.nflog, "_CONFIG", 0xFF << 8)  # a subsystem that no kernel has
    lock.try_lock().close()
    monkeypatch.setattr(lock.introspection, "running_daemon", lambda: object())
    assert lock.try_lock() is None
