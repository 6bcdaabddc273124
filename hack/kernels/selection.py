"""Which tests a guest runs: a pytest plug-in that adds `--select`.

Each entry is a regular expression, searched for in the IDs of the tests.

Under emulation a scenario takes about 2 s, a start of kproxy 15 s and a new cluster 30 s. So the
shorter selections take each thing that the kernel does for us once, and leave policy to
`make test`.
"""

import re
import subprocess
import sys
from collections.abc import Sequence

import pytest

from hack.testbed import SetupError

FOLDERS = (
    "tests/kernels",
    "tests/packets",
    "tests/faults",
    "tests/host",
    "tests/netfilter",
    "tests/kube_proxy",
    "tests/backends",
)

_FIRST_START = "test_the_first_start_after_a_boot_"
# Each back end once. The legacy flavour has the same matches and targets as the nft-backed one.
_BOTH_MODES = r".*\b(unset|iptables-nft)\b"

SHORT = (
    "test_init_only_",
    rf"{_FIRST_START}.*\[(unset-iptables-nft|configured-iptables-legacy)\]",
)

_SCENARIOS = (
    "test_every_client_is_served_at_every_frontend",
    "test_an_association_outlives_",
    "test_a_wrong_port_on_a_live_cluster_ip_is_refused",
    "test_a_pod_that_reaches_itself_is_masqueraded",
    "test_the_mark_is_set_and_cleared_",
    "test_external_local_drops_only_outsiders_",
    "test_a_node_port_without_endpoints_is_refused_",
    "test_a_client_keeps_its_endpoint_at_every_frontend",
    "test_a_client_leaves_an_unready_endpoint_and_keeps_the_next",
    "test_the_timeout_runs_from_the_last_connection",
    "test_udp_flows_leave_a_removed_endpoint",
    "test_an_unanswered_tcp_connection_leaves_a_removed_endpoint",
    "test_unrelated_udp_flows_are_left_alone",
    "test_rules_serve_while_the_proxy_is_down_",
    "test_edits_are_repaired_",
)

USUAL = (
    *SHORT,
    rf"{_FIRST_START}.*\[configured-iptables-nft\]",
    "^tests/kernels/(?!test_fresh_boot|test_sctp)",
    "^tests/netfilter/test_conntrack(?!.*damaged_entries)",
    *(scenario + _BOTH_MODES for scenario in _SCENARIOS),
    # Retries lean on the client's TCP, and on when conntrack forgets a connection.
    r"test_(a_client_pays_once|if_all_refuse|an_error_that_no_retry|a_resolvers_retry).*\[unset",
    r"test_only_those_that_both_the_api_.*\[unset",
    # The order of NAT, and what conntrack calls invalid, have changed between kernels.
    r"test_neighbours.*\[unset-.*iptables-nft",
    "test_a_service_comes_before_another_tables_nat_",
    r"test_handing_back_to_kube_proxy_.*\[(configured|unset)-iptables-nft-iptables\]",
)

ALL = (
    "^tests/(kernels|packets|host|netfilter|kube_proxy|backends)/"
    "(?!test_real_neighbours|test_other_nft_versions)",
    "^tests/faults/test_(coexistence|restarts|takeover|tampering|retries|ejection|dead_connections)",
)

SELECTIONS = {"short": SHORT, "usual": USUAL, "all": ALL}

PYTEST = (sys.executable, "-m", "pytest", "-p", __name__, "-p", "no:hypothesispytest")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--select", choices=SELECTIONS)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if name := config.option.select:
        items[:] = [item for item in items if matches(SELECTIONS[name], item.nodeid)]


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    # The summary may be many minutes away.
    if report.failed:
        lines = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
        print("", *lines[:20], sep="\n")


def collect(arguments: Sequence[str]) -> list[str]:
    """The IDs of the tests that pytest would run with these arguments."""
    command = [*PYTEST, *arguments, "--collect-only", "--verbosity=-1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SetupError(f"pytest found no tests to run:\n{done.stdout}{done.stderr}")
    return [line for line in done.stdout.splitlines() if re.match(r"\S+\.py::", line)]


def matches(patterns: Sequence[str], test: str) -> bool:
    return any(re.search(pattern, test) for pattern in patterns)
