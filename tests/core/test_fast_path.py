import pytest
from msgspec.structs import replace

from kproxy.core.fast_path import FastPathPolicy
from kproxy.core.flows import Flow
from kproxy.core.net import Protocol, parse_ip
from tests.flow_plans import NODE, Syncs, endpoint, frontend, port, routed, service, to

WEB, OTHER, DNS = frontend("10.96.0.1", 80), frontend("10.96.0.2", 80), frontend("10.96.0.10", 53)
NODE_PORT, AT_NODE = frontend("", 30080), frontend("192.0.2.1", 30080)
POD, AT_POD = endpoint("10.244.1.5", 8080), frontend("10.244.1.5", 8080)


def plan(*fronts, **fields):
    made = service(port(*(routed(each, to(POD)) for each in fronts)), name=str(fronts[0]))
    return replace(made, **{"local_endpoints": (AT_POD,)} | fields)


def policy(*plans):
    syncs = Syncs(replace(NODE, fast_path=True))
    return FastPathPolicy(syncs(*((None, each) for each in plans)).applied)


def allows(judge, destination, *, between_local_pods=False, target=POD):
    flow = Flow(parse_ip("10.244.2.9"), 40000, destination, target, True)
    return judge.allows(flow, {AT_NODE.ip}, between_local_pods=between_local_pods)


@pytest.mark.parametrize(
    ("destination", "allowed"),
    [(WEB, True), (AT_NODE, True), (DNS, False), (OTHER, False), (frontend("10.96.0.3"), False)],
)
def test_a_translated_flow_needs_a_frontend_that_is_not_exempt(destination, allowed):
    judge = policy(plan(WEB, NODE_PORT), plan(DNS), plan(OTHER, fast_path=False))
    assert allows(judge, destination, between_local_pods=True) == allowed


def test_an_untranslated_flow_must_come_from_elsewhere_to_an_endpoints_port():
    judge = policy(plan(WEB))
    assert allows(judge, AT_POD)
    assert not allows(judge, AT_POD, between_local_pods=True)
    assert not allows(judge, replace(AT_POD, protocol=Protocol.TCP))
    assert not allows(judge, WEB, target=endpoint("10.96.0.1", 80))
    assert not allows(policy(plan(WEB), plan(OTHER, fast_path=False)), AT_POD)


def test_only_a_change_of_what_is_exempt_calls_connections_back():
    exempt = plan(OTHER, fast_path=False)
    assert policy(exempt).exempt == policy(exempt, plan(WEB)).exempt == {OTHER, AT_POD}
    assert not policy(plan(OTHER)).exempt
