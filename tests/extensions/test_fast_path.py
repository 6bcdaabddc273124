"""`--fast-path` on whatever kernel this is. `tests/kernels` has the offloaded connections."""

import pytest

from hack.testbed import rules
from kproxy.fast_path.table import why_unsupported


@pytest.mark.setups("unset", "iptables-legacy")
@pytest.mark.flags("--fast-path", "--service-metrics")
def test_a_kernel_has_either_the_table_or_one_message_and_serves(cluster):
    proxy, web = cluster.proxy, cluster.service("a1", "b1")
    cluster.expect("pod", web.cluster_ip, {"a1", "b1"})
    lacks_it = bool(why_unsupported())
    assert ("kproxy-fast-path" in proxy.run("nft", "list tables")) != lacks_it
    assert proxy.process.output().count("--fast-path has no effect, as this kernel") == lacks_it
    assert ("take the ordinary path" in rules.kproxy(proxy, "doctor").stdout) == lacks_it
    assert not rules.differences(proxy)
