"""The packets that kproxy reads and makes. tests/faults shows that a kernel takes them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kproxy.core.net import Address, Family
from kproxy.host.packets import ACK, RST, SYN, Segment, Unreachable, parse


@pytest.mark.parametrize("family", Family)
def test_what_is_made_is_read_back(family):
    one, other = (Address(bytes([n] * family.size), n) for n in (1, 2))
    for packet in (
        Segment(one, other, RST | ACK, 0, 2**32 - 1),
        Unreachable(1, Segment(one, other, SYN, 7)),
    ):
        assert parse(family, packet.packed()) == packet
        assert parse(family, packet.packed()[:-13]) is None


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(Family), st.binary(max_size=128))
def test_any_bytes_give_a_packet_or_nothing(family, data):
    assert isinstance(parse(family, data), Segment | Unreachable | None)
