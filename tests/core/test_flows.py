from functools import partial

import pytest
from msgspec.structs import replace

from kproxy.core.flows import End, Flow, Selector, StaleFlowFilter, maybe_stale
from kproxy.core.frontends import FrontendIndex
from kproxy.core.net import Address, Cidr, Protocol, parse_ip
from kproxy.core.plan import PodInterface, Refusal
from tests.flow_plans import NODE, Syncs, endpoint, frontend, port, routed, service, to

A, B, C = (endpoint(f"10.244.1.{n}") for n in (1, 2, 3))
POD, HERE, OUTSIDE = "10.244.0.9", "192.0.2.1", "198.51.100.7"
DNS = frontend("10.96.0.10")
WEB = frontend("10.96.0.11", 80, Protocol.TCP)
NODE_PORT = frontend("", 30053)
AT_NODE = frontend(HERE, 30053)
ELSEWHERE = frontend("192.0.2.2", 30053)


def judge(*plans, labelled=False, bound=(), node=NODE, gone=(), **fields):
    services = [service(port(plan), name=str(plan.frontend)) for plan in plans]
    usual = {"changed": {plan.frontend for plan in plans}, "local_ips": {parse_ip(HERE)}}
    return StaleFlowFilter(
        applied=Syncs(node)(*((None, each) for each in services)).applied,
        gone=FrontendIndex().changed(dict.fromkeys(gone, True)),
        labelled=lambda _: labelled,
        bound_ports=lambda: bound,
        **usual | fields,
    )


def stale(destination, target, *plans, source=POD, source_port=4000, answered=True, **fields):
    """A target of None stands for a flow that was never translated."""
    target = target or Address(destination.ip, destination.port)
    flow = Flow(parse_ip(source), source_port, destination, target, answered)
    return judge(*plans, **fields).is_stale(flow)


@pytest.mark.parametrize("answered", [True, False])
def test_udp_flow_is_stale_once_its_endpoint_is_neither_used_nor_draining(answered):
    plan = routed(DNS, to(A, draining=(C,)))
    assert [stale(DNS, e, plan, answered=answered) for e in (A, B, C)] == [False, True, False]


def test_same_address_on_another_port_is_another_endpoint():
    assert stale(DNS, Address(A.ip, 54), routed(DNS, to(A)))


def test_udp_flow_is_stale_when_no_endpoint_is_left():
    assert stale(DNS, A, routed(DNS, Refusal.NO_ENDPOINTS))


@pytest.mark.parametrize("front", [WEB, frontend("10.96.0.12", 9, Protocol.SCTP)], ids=str)
def test_a_connection_can_be_stale_only_while_unanswered(front):
    plan = routed(front, to(A))
    assert [e for e in (A, B, None) if stale(front, e, plan, answered=False)] == [B, None]
    assert not any(stale(front, e, plan) for e in (A, B, None))
    assert not stale(front, B, gone={front}, labelled=True)


def test_udp_flow_that_another_server_answered_moves_when_the_service_can_take_it():
    assert stale(DNS, None, routed(DNS, to(A)))
    assert stale(AT_NODE, None, routed(NODE_PORT, to(A)))
    assert not stale(DNS, None, routed(DNS, Refusal.NO_ENDPOINTS))


def test_untranslated_udp_flow_under_unchanged_rules_stays_if_it_is_answered():
    assert not stale(DNS, None, routed(DNS, to(A)), changed=())
    assert stale(DNS, None, routed(DNS, to(A)), changed=(), answered=False)


@pytest.mark.parametrize("front", [AT_NODE, NODE_PORT], ids=str)
def test_udp_flow_from_a_frontend_is_stale_once_its_socket_has_closed(front):
    from_there = partial(stale, frontend(OUTSIDE), None, source=HERE, source_port=front.port)
    plan = routed(front, to(A))
    assert from_there(plan)
    assert not from_there(plan, bound={front.port})
    assert not from_there(plan, local_ips=())
    assert not from_there(plan, source_port=front.port + 1)
    assert not from_there(routed(front, Refusal.NO_ENDPOINTS))


@pytest.mark.parametrize("destination", [DNS, AT_NODE, ELSEWHERE], ids=str)
def test_translated_flow_of_no_frontend_is_stale_only_with_our_label(destination):
    assert stale(destination, A, labelled=True)
    assert not stale(destination, A)
    assert not stale(destination, None, labelled=True)


def test_labelled_flow_to_a_node_ports_endpoint_stays_wherever_node_ports_are_served():
    plan = routed(NODE_PORT, to(A))
    assert [e for e in (A, B) if stale(ELSEWHERE, e, plan, labelled=True)] == [B]
    node = replace(NODE, node_port_ranges=(Cidr.parse("203.0.113.0/24"),))
    assert stale(ELSEWHERE, A, plan, labelled=True, node=node)


def test_flow_to_a_frontend_that_is_its_own_endpoint_stays():
    assert not stale(DNS, None, routed(DNS, to(Address(DNS.ip, DNS.port))), answered=False)


def test_flow_to_no_frontend_stays():
    assert not stale(frontend("10.96.0.10", 54), B, routed(DNS, to(A)), answered=False)


def test_each_client_is_judged_by_its_own_route():
    plan = routed(DNS, to(A), node=to(B), outside=to(C))
    for source, own in ((POD, A), (HERE, B), (OUTSIDE, C)):
        assert [e for e in (A, B, C) if not stale(DNS, e, plan, source=source)] == [own]


def test_client_that_could_be_a_pod_or_outside_gets_the_benefit_of_the_doubt():
    node = replace(NODE, pods=PodInterface("veth", is_prefix=True))
    plan = routed(DNS, to(A), node=to(B), outside=to(C))
    assert [e for e in (A, B, C) if stale(DNS, e, plan, node=node)] == [B]


def test_flow_from_outside_the_source_ranges_is_stale():
    plan = routed(DNS, to(A), source_ranges=(Cidr.parse("198.51.100.0/24"),))
    assert stale(DNS, A, plan)
    assert not stale(DNS, A, plan, source=OUTSIDE)


def test_translated_flows_go_with_their_frontend():
    assert stale(DNS, A, gone={DNS})
    assert stale(AT_NODE, A, gone={NODE_PORT})
    assert not stale(DNS, None, gone={DNS}, answered=False)


def test_frontend_that_came_back_keeps_its_valid_flows():
    assert not stale(DNS, A, routed(DNS, to(A)), gone={DNS})
    assert not stale(AT_NODE, A, routed(NODE_PORT, to(A)), gone={AT_NODE})


def test_node_port_counts_only_on_this_nodes_addresses():
    plan = routed(NODE_PORT, to(A))
    assert stale(AT_NODE, B, plan)
    assert not stale(AT_NODE, A, plan)
    for target in (A, B, None):
        assert not stale(ELSEWHERE, target, plan, answered=False)
        assert not stale(ELSEWHERE, target, gone={NODE_PORT}, answered=False)


def test_node_port_counts_on_localhost_only_where_it_is_served_there():
    plan, localhost = routed(NODE_PORT, to(A)), frontend("127.0.0.2", 30053)
    assert not stale(localhost, B, plan)
    assert stale(localhost, B, plan, node=replace(NODE, localhost_node_ports=True))


def test_address_that_stops_serving_node_ports_loses_our_flows_but_not_others():
    node = replace(NODE, node_port_ranges=(Cidr.parse("203.0.113.0/24"),))
    plan = routed(NODE_PORT, to(A))
    assert stale(AT_NODE, A, plan, node=node)
    assert not stale(AT_NODE, B, plan, node=node)


def test_address_frontend_wins_over_a_node_port():
    plans = routed(NODE_PORT, to(A)), routed(AT_NODE, to(B))
    assert stale(AT_NODE, A, *plans)
    assert not stale(AT_NODE, B, *plans)


def test_local_addresses_are_not_needed_where_clients_agree():
    class Unreadable:
        def __contains__(self, ip):
            pytest.fail("looked at the local addresses")

    plan = routed(DNS, to(A))
    assert stale(DNS, B, plan, source=OUTSIDE, local_ips=Unreadable())
    assert not stale(AT_NODE, B, plan, source=OUTSIDE, local_ips=Unreadable())


TO_DNS, FROM_DNS = (
    Selector(DNS.protocol, end, DNS.ip, 53) for end in (End.DESTINATION, End.SOURCE)
)
TO_B = Selector(DNS.protocol, End.TARGET, B.ip, B.port)


@pytest.mark.parametrize(
    ("after", "selectors"),
    [
        (routed(DNS, to(A, B)), set()),
        (routed(DNS, to(A, B, C)), set()),
        (routed(DNS, to(A, draining=(B,))), set()),
        (routed(DNS, to(A, C)), {TO_B}),
        (routed(DNS, to(A, B), outside=Refusal.NO_LOCAL_ENDPOINT), {TO_DNS}),
        (routed(DNS, to(A, B), source_ranges=(Cidr.parse("10.0.0.0/8"),)), {TO_DNS, FROM_DNS}),
        (None, {TO_DNS}),
    ],
)
def test_only_a_narrowing_change_leaves_stale_flows(after, selectors):
    assert set(maybe_stale(routed(DNS, to(A, B)), after)) == selectors


def test_a_draining_endpoint_that_goes_leaves_stale_flows():
    assert set(maybe_stale(routed(DNS, to(A, draining=(B,))), routed(DNS, to(A)))) == {TO_B}


def test_many_endpoints_that_go_are_found_by_their_frontend():
    many = to(*(endpoint(f"10.244.2.{n}") for n in range(5)))
    assert set(maybe_stale(routed(DNS, many), routed(DNS, to(A)))) == {TO_DNS}


@pytest.mark.parametrize("before", [None, routed(DNS, Refusal.NO_ENDPOINTS)])
def test_a_frontend_that_begins_to_serve_may_find_untranslated_flows(before):
    assert set(maybe_stale(before, routed(DNS, to(A)))) == {TO_DNS, FROM_DNS}
