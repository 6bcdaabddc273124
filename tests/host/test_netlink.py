import errno
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kproxy.host import netlink

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
pairs = st.lists(st.tuples(st.integers(0, 0x3FFF), st.binary(max_size=20)), max_size=5)
GET_GENERATION, GET_TABLE = 0xA10, 0xA01


def packed(attributes):
    return b"".join(netlink.attribute(kind, value) for kind, value in attributes)


@st.composite
def damaged(draw, intact):
    data = bytearray(draw(intact))
    for place, byte in draw(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)))):
        if data:
            data[place % len(data)] = byte
    return bytes(data[: len(data) - draw(st.integers(0, len(data)))])


messages = st.lists(
    st.builds(
        netlink.message, st.sampled_from([2, 3, 0x100]), st.just(0), st.just(2), pairs.map(packed)
    ),
    max_size=3,
).map(b"".join)


def read_or_refused(parser, data):
    """What the parser makes of the data; nothing if it calls the data malformed."""
    try:
        return list(parser(data))
    except OSError as error:
        if error.errno != errno.EBADMSG:
            raise
        return []


@seeded
@given(pairs)
def test_attributes_read_back_as_written(attributes):
    outer = netlink.attributes(netlink.nested(7, packed(attributes)))
    assert list(netlink.each_attribute(outer[7])) == attributes


@seeded
@given(st.lists(pairs.map(packed), max_size=4))
def test_messages_read_back_as_written(bodies):
    data = b"".join(netlink.message(0x100, 0, 2, b, sequence=n) for n, b in enumerate(bodies))
    assert [(r.sequence, r.body) for r in netlink.each_reply(data)] == list(enumerate(bodies))


@seeded
@given(st.binary() | damaged(pairs.map(packed)))
def test_damaged_attributes_are_refused_or_stay_in_bounds(data):
    values = [value for _, value in read_or_refused(netlink.each_attribute, data)]
    assert sum(len(value) + 4 for value in values) <= len(data)
    assert all(isinstance(netlink.text(value), str) for value in values)


@seeded
@given(st.binary() | damaged(messages))
def test_damaged_replies_are_refused_or_stay_in_bounds(data):
    replies = read_or_refused(netlink.each_reply, data)
    assert sum(len(reply.payload) + 16 for reply in replies) <= len(data)
    assert all(reply.error is None or reply.error.errno > 0 for reply in replies)


@pytest.mark.parametrize("length", [0, 3, 100])
def test_impossible_lengths_are_malformed(length):
    with pytest.raises(OSError, match="malformed netlink attribute"):
        netlink.attributes(struct.pack("=HH", length, 1))
    with pytest.raises(OSError, match="malformed netlink message"):
        list(netlink.each_reply(struct.pack("=I12x", length)))


@pytest.mark.parametrize("code", [-errno.ENOENT, -(2**31), 2**31 - 1])
def test_any_error_number_becomes_an_os_error(code):
    assert netlink.Reply(2, 0, 0, struct.pack("=i", code)).error.errno == abs(code)


def test_query_yields_answers_and_raises_refusals(netns):
    with netns.entered(), netlink.Socket() as socket:
        assert len(list(socket.query(netlink.message(GET_GENERATION, netlink.ACK, 0)))) == 1
        with pytest.raises(FileNotFoundError):
            list(socket.query(netlink.message(GET_TABLE, netlink.ACK, 2, netlink.string(1, "no"))))


def test_submit_names_each_failure_or_says_that_they_overflowed(netns):
    def failing(count):
        name = netlink.string(1, "no")
        requests = (netlink.message(GET_TABLE, 0, 2, name, sequence=n + 1) for n in range(count))
        batch = b"".join(requests)
        assert socket.reserve(len(batch)) >= len(batch)
        return [(sequence, error.errno) for sequence, error in socket.submit(batch)]

    with netns.entered(), netlink.Socket() as socket:
        assert failing(2) == [(1, errno.ENOENT), (2, errno.ENOENT)]
        assert failing(20_000)[0] == (0, errno.ENOBUFS)
