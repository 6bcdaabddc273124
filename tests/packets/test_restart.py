"""Stopping and starting the proxy."""

import pytest

from hack.testbed import wait
from hack.testbed.network import Family
from hack.testbed.probe import UNROUTED
from hack.testbed.proxy import SETUPS


@pytest.mark.setups(*SETUPS)
def test_rules_serve_while_the_proxy_is_down_and_it_catches_up(cluster):
    both = {"families": list(Family), "protocol": "UDP"}
    kept, changed, deleted = (cluster.load_balancer("a1", **both) for _ in range(3))

    def targets(service):
        return [service.frontend("external_ip", family) for family in Family]

    staying = [cluster.flow("pod", target) for target in targets(kept)]
    moving = [cluster.flow("pod", target) for target in targets(changed)]
    assert {flow.outcome() for flow in staying + moving} == {"a1"}

    cluster.proxy.process.stop()
    with cluster.batch():
        kept.set_endpoints("a1", "a2", "a3", "b1", "b2")
        changed.set_endpoints("b1")
        deleted.delete()
    cluster.expect("pod", [*targets(kept), *targets(changed), *targets(deleted)], {"a1"})

    cluster.proxy.restart()
    cluster.expect("pod", targets(changed), {"b1"})
    cluster.expect("pod", targets(deleted), {UNROUTED})
    wait.eventually(lambda: {flow.outcome() for flow in moving}, {"b1"})
    assert {flow.outcome() for flow in staying} == {"a1"}


@pytest.mark.differs("it does not handle the signal")
def test_sigterm_is_a_clean_exit(cluster):
    assert cluster.proxy.process.stop() == 0
