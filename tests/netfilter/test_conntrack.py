import errno
import os
import re
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kproxy.core.flows import Connection, End, Selector
from kproxy.core.net import Family, Protocol, parse_ip
from kproxy.core.plan import TRANSLATED_LABEL
from kproxy.netfilter import conntrack
from tests.flow_plans import endpoint, frontend, open_socket, send, translate

V4, UDP, TCP = Family.IPV4, Protocol.UDP, Protocol.TCP
RULES = """
    ip daddr 10.96.0.10 meta l4proto { tcp, udp } th dport 53 dnat ip to 192.0.2.1:5353
    ip6 daddr fd00:96::10 meta l4proto { tcp, udp } th dport 53 dnat ip6 to [fd00::1]:5353
"""
ZONES = """
    udp dport 7 ct zone set 7
    udp dport 8 ct original zone set 8
    udp dport 9 ct reply zone set 9
"""
both_families = pytest.mark.parametrize(
    ("ip_family", "vip", "here"),
    [(V4, "10.96.0.10", "192.0.2.1"), (Family.IPV6, "fd00:96::10", "fd00::1")],
)


@pytest.fixture
def node(netns):
    translate(netns, RULES, ZONES)
    with netns.entered():
        yield netns


def ports(flows):
    return sorted(flow.destination.port for flow in flows)


@both_families
def test_a_selector_misses_no_flow_on_any_kernel(node, ip_family, vip, here):
    send(node, vip, 53, 54)
    send(node, here, 55)
    expected = {
        Selector(UDP, End.DESTINATION, parse_ip(vip)): {53, 54},
        Selector(UDP, End.DESTINATION, parse_ip(vip), 54): {54},
        Selector(UDP, End.TARGET, parse_ip(here), 5353): {53},
        Selector(UDP, End.DESTINATION, port=55): {55},
    }
    for wanted, numbers in expected.items():
        found = set(ports(conntrack.flows(ip_family, wanted)))
        # A kernel that misreads a part of the filter is not given that part.
        is_exact = wanted.end is End.DESTINATION and (ip_family is V4 or wanted.port)
        assert found == numbers if is_exact else found >= numbers


def test_an_entry_is_not_found_by_its_replies(node):
    send(node, "192.0.2.1", 55)
    [flow] = conntrack.all_flows(V4)
    back = Connection(flow.target, frontend("192.0.2.1", flow.source_port))
    assert list(conntrack.find(V4, [flow.connection, back])) == [flow.connection]


@both_families
def test_a_delete_by_filter_takes_all_alike_or_nothing(node, ip_family, vip, here):
    for _ in range(3):
        send(node, vip, 53)
    send(node, vip, 54)
    send(node, here, 53, 5353)
    flow = next(each for each in conntrack.all_flows(ip_family) if each.translated)
    deleted = conntrack.delete_alike(ip_family, flow)
    left = ports(conntrack.all_flows(ip_family))
    assert (deleted, left) in [(3, [53, 54, 5353]), (None, [53] * 4 + [54, 5353])]


@both_families
def test_dump_reads_one_familys_flows(node, ip_family, vip, here):
    send(node, "10.96.0.10", 53)
    send(node, "fd00:96::10", 53)
    (flow,) = conntrack.flows(ip_family, Selector(UDP))
    assert (flow.destination, flow.target) == (frontend(vip), endpoint(here))
    assert (flow.source, flow.answered, flow.translated) == (parse_ip(here), False, True)


def test_only_our_bit_in_the_default_zone_is_our_label(node):
    for port, bit in ((5, TRANSLATED_LABEL), (6, TRANSLATED_LABEL - 1), (7, TRANSLATED_LABEL)):
        node.run("nft", f"insert rule inet test nat udp dport {port} ct label set {bit}")
    send(node, "10.96.0.10", 4, 5, 6, 7)
    assert ports(filter(conntrack.is_labelled, conntrack.flows(V4, Selector(UDP)))) == [5]


@pytest.mark.parametrize("kernel_filters", [True, False])
def test_dump_is_filtered_by_protocol_and_reply(node, monkeypatch, kernel_filters):
    dump, sent = conntrack._dump, []

    def spy(family, filters):
        sent[:] = dump(family, filters if kernel_filters else b"")
        return sent

    monkeypatch.setattr(conntrack, "_dump", spy)
    send(node, "10.96.0.10", 54)
    with open_socket(node, "192.0.2.1") as server:
        server.bind(("192.0.2.1", 5353))
        send(node, "10.96.0.10", 53)
        server.sendto(b"!", server.recvfrom(1)[1])
    with (
        socket.create_server(("192.0.2.1", 80)),
        socket.create_connection(("192.0.2.1", 80)),
    ):
        assert ports(conntrack.flows(V4, Selector(TCP))) == [80]
        assert ports(conntrack.flows(V4, Selector(UDP))) == [53, 54]
        assert ports(conntrack.flows(V4, Selector(UDP), unanswered=True)) == [54]
        release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
        # Older kernels filter by protocol alone, unless their distribution has added the rest.
        filtered = {1} if release >= (5, 15) else {1, 2}
        assert len(sent) in (filtered if kernel_filters else {3})


@both_families
def test_delete_takes_only_the_named_flows_in_any_zone(node, ip_family, vip, here):
    send(node, vip, 6, 7, 8, 9, 53)
    assert "zone=7" in node.run("conntrack", "-L", "-f", ip_family.lower())
    doomed = [
        flow for flow in conntrack.flows(ip_family, Selector(UDP)) if flow.destination.port != 6
    ]
    assert conntrack.delete(ip_family, doomed) == 4
    assert ports(conntrack.flows(ip_family, Selector(UDP))) == [6]


def test_deleting_during_a_dump_misses_nothing_and_repeating_it_is_harmless(node):
    send(node, "10.96.0.10", *range(1000, 3000))
    flows = list(conntrack.flows(V4, Selector(UDP)))
    assert conntrack.delete(V4, conntrack.flows(V4, Selector(UDP))) == 2000
    assert conntrack.delete(V4, flows) == 0


def test_delete_spares_an_entry_with_another_id(node):
    send(node, "10.96.0.10", 53)
    (flow,) = conntrack.flows(V4, Selector(UDP))
    entry_id = conntrack.netlink.attributes(flow.handle)[12]
    older = replace(flow, handle=flow.handle.replace(entry_id, bytes(b ^ 1 for b in entry_id)))
    assert conntrack.delete(V4, [older]) == 0
    assert conntrack.reread(V4, older).target == flow.target
    assert conntrack.delete(V4, [flow]) == 1
    assert conntrack.reread(V4, flow) is None


def test_flow_without_a_handle_cannot_flush_the_table(node):
    send(node, "10.96.0.10", 53)
    (flow,) = conntrack.flows(V4, Selector(UDP))
    with pytest.raises(ValueError, match="not read from the kernel"):
        conntrack.delete(V4, [replace(flow, handle=b"")])
    assert ports(conntrack.flows(V4, Selector(UDP))) == [53]


def test_active_flows_are_translated_and_not_closed(node):
    send(node, "10.96.0.10", 53, 54)
    with socket.create_server(("192.0.2.1", 5353)) as server:
        with socket.create_connection(("10.96.0.10", 53)):
            server.accept()[0].close()
        with socket.create_connection(("10.96.0.10", 53)):
            assert sorted(f.destination.protocol for f in conntrack.active_flows(V4)) == [TCP, UDP]


def test_damaged_entries_are_read_or_refused_as_malformed(node):
    send(node, "10.96.0.10", 53)
    (flow,) = conntrack.flows(V4, Selector(UDP))
    places, outcomes = st.integers(0, len(flow.handle) - 1), set()

    @settings(derandomize=True, database=None, deadline=None, max_examples=300)
    @given(st.dictionaries(places, st.integers(0, 255)), places, st.sampled_from(Family))
    def read(damage, cut, ip_family):
        entry = bytes(damage.get(i, byte) for i, byte in enumerate(flow.handle))
        try:
            outcomes.update("read" for _ in conntrack.parse(ip_family, [entry[: len(entry) - cut]]))
        except OSError as error:
            outcomes.add(error.errno)

    read()
    assert outcomes == {"read", errno.EBADMSG}
