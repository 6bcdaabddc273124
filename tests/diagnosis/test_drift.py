"""Rules that change while they are read are no drift. The real daemon cannot be timed for it."""

import pytest

from kproxy.core.net import Family
from kproxy.diagnosis import drift, node_checks
from kproxy.diagnosis.comparison import Difference
from kproxy.diagnosis.findings import Status


@pytest.mark.parametrize(
    ("rules", "status"),
    [
        ([""], Status.OK),
        (["a", ""], Status.OK),
        (["a", "b", ""], Status.OK),
        (["a", "a"], Status.FAIL),
        (["a", "b", "b"], Status.FAIL),
        (["a", "b", "c", "d"], Status.FAIL),
    ],
)
def test_doctor_reads_again_while_a_difference_changes(monkeypatch, rules, status):
    web = {"service": "default/web", "family": Family.IPV4, "summary": [], "added": []}
    left = [[Difference(**web, removed=[rule])] if rule else [] for rule in rules]
    monkeypatch.setattr(drift, "drift", lambda *_: left.pop(0))
    assert node_checks.check_drift(None, lambda: None, None, None).status is status
    assert left == []
