"""The size of the conntrack table is the whole machine's, so those tests use ordinary files."""

import os
import subprocess
import sys

import pytest

from kproxy.config.settings import Conntrack
from kproxy.host import sysctls


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """The files for the most entries and for the number of buckets."""
    entries, buckets = tmp_path / "net/netfilter/nf_conntrack_max", tmp_path / "hashsize"
    entries.parent.mkdir(parents=True)
    entries.write_text("1000\n")
    buckets.write_text("250\n")
    monkeypatch.setattr(sysctls, "_SYSCTLS", tmp_path)
    monkeypatch.setattr(sysctls, "_HASHSIZE", buckets)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    return entries, buckets


@pytest.mark.parametrize(
    ("per_core", "least", "expected"),
    [
        pytest.param(100, 0, 6400, id="scaled"),
        pytest.param(100, 8000, 8000, id="at least the minimum"),
        pytest.param(32768, 0, 1 << 20, id="capped"),
        pytest.param(32768, 1 << 22, 1 << 22, id="the minimum beats the cap"),
        pytest.param(1, 0, 1000, id="never lowered"),
        pytest.param(0, 8000, 1000, id="left alone"),
    ],
)
def test_the_table_is_sized_by_the_cpus(limits, per_core, least, expected):
    sysctls.tune_conntrack(Conntrack(max_per_core=per_core, min=least))
    assert [int(path.read_text()) for path in limits] == [expected, expected // 4]


def test_a_limit_that_cannot_be_set_warns_and_the_rest_carries_on(limits, caplog):
    entries, buckets = limits
    entries.unlink()
    entries.mkdir()  # not even root can write to this
    timeout = entries.with_name("nf_conntrack_tcp_timeout_close_wait")
    timeout.write_text("60\n")
    sysctls.tune_conntrack(Conntrack(tcp_established_timeout=0))
    [warning] = caplog.messages
    assert "nf_conntrack_max to 1048576" in warning
    assert (int(buckets.read_text()), int(timeout.read_text())) == (250, 3600)


def test_timeouts_reach_the_kernel_and_zero_leaves_one_alone(netns, caplog):
    netns.sysctl({"netfilter/nf_conntrack_udp_timeout": 33})
    expected = {
        "tcp_timeout_established": 86400,
        "tcp_timeout_close_wait": 3600,
        "tcp_be_liberal": 1,
        "udp_timeout": 33,
        "udp_timeout_stream": 1,
    }
    with netns.entered():
        settings = Conntrack(max_per_core=0, tcp_be_liberal=True, udp_stream_timeout=0.5)
        sysctls.tune_conntrack(settings)
        seen = {key: sysctls.read_sysctl(f"net/netfilter/nf_conntrack_{key}") for key in expected}
    assert (seen, caplog.messages) == (expected, [])


def test_a_missing_sysctl_reads_as_none():
    assert sysctls.read_sysctl("net/no/such/thing") is None


def test_the_oom_score_is_set():
    # Raising the score needs no privilege.
    program = """
from kproxy.host import sysctls
sysctls.set_oom_score(1000)
print(open("/proc/self/oom_score_adj").read())"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 1000
