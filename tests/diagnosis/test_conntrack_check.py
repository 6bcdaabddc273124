"""The table's limit is the whole machine's, so a full table cannot be staged in a namespace."""

import pytest

from kproxy.diagnosis import conntrack_check
from kproxy.netfilter import conntrack


@pytest.mark.parametrize(
    ("used", "status"), [(10, "ok"), (800, "warn"), (990, "fail"), (None, "fail")]
)
def test_a_filling_table_is_a_warning_and_then_a_failure(monkeypatch, netns, used, status):
    monkeypatch.setattr(conntrack_check, "conntrack_usage", lambda: used and (used, 1000))
    with netns.entered():
        assert [each.status for each in conntrack_check.findings(conntrack.statistics())] == [
            status
        ]


def test_drops_while_doctor_runs_are_a_warning(monkeypatch):
    monkeypatch.setattr(conntrack_check, "conntrack_usage", lambda: (10, 1000))
    monkeypatch.setattr(conntrack, "statistics", lambda: conntrack.Statistics(7, 7, 0))
    [finding] = conntrack_check.findings(conntrack.Statistics(5, 5, 0))
    assert (finding.status, "dropped 2 packets" in finding.cause) == ("warn", True)
