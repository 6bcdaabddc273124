"""Protobuf lists and watches, fuzzed. The fields are checked in test_api_server.py."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kproxy.core.objects import KINDS, EndpointSlice, Service
from kproxy.sources.api.formats import protobuf
from kproxy.sources.api.formats.base import Event, MalformedResponse, Undecodable
from kproxy.sources.api.formats.protobuf import PROTOBUF
from tests.sources.test_api_decoding import cuts, damage, seeded, split


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, *values):
    """One occurrence for each value, and none for None."""

    def one(value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        data = value.encode() if isinstance(value, str) else value
        return varint(number << 3 | 2) + varint(len(data)) + data

    return b"".join(one(value) for value in values if value is not None)


def metadata(name, annotations=()):
    entries = (field(1, key) + field(2, value) for key, value in dict(annotations).items())
    return field(1, field(1, name) + field(6, "1") + field(12, *entries))


def service(name, annotations=(), external_ips=(), allocate=None, policy=None):
    spec = field(5, *external_ips) + field(20, allocate) + field(22, policy)
    return metadata(name, annotations) + field(2, spec)


def endpoint(addresses, ready=None, node=None, zone=None):
    return field(1, *addresses) + field(2, field(1, ready)) + field(6, node) + field(7, zone)


def endpoint_slice(name, endpoints):
    return metadata(name) + field(2, *endpoints)


def wrapped(message):
    return b"k8s\0" + field(1, field(1, "v1")) + field(2, message) + field(3, "") + field(4, "")


def as_list(items):
    return wrapped(field(1, field(2, "9")) + field(2, *items))


def event(event_type, message):
    frame = field(1, event_type) + field(2, field(1, wrapped(message)))
    return len(frame).to_bytes(4) + frame


def read_list(kind, chunks):
    decoder = PROTOBUF.list_decoder(kind)
    objects = [obj for chunk in chunks for obj in decoder.feed(chunk)]
    return [*objects, *decoder.finish()], decoder.resource_version


def read_watch(kind, chunks):
    decoder = PROTOBUF.watch_decoder(kind)
    return [e.object for chunk in chunks for e in decoder.feed(chunk) if isinstance(e, Event)]


# With bytes that are not UTF-8.
texts = st.sampled_from(["", "a", "é" * 70, "\0", b"\xff"])
flags, few = st.none() | st.booleans(), st.lists(texts, max_size=2)
services = st.builds(
    service, st.none() | texts, st.dictionaries(texts, texts), few, flags, st.none() | texts
)
addresses = st.lists(texts, min_size=1, max_size=2)
endpoints = st.builds(endpoint, addresses, flags, st.none() | texts, st.none() | texts)
slices = st.builds(endpoint_slice, texts, st.lists(endpoints, max_size=3))
lists = st.tuples(st.just(Service), st.lists(services, max_size=5)) | st.tuples(
    st.just(EndpointSlice), st.lists(slices, max_size=5)
)


@seeded
@given(lists, cuts)
def test_a_list_and_a_watch_give_the_same_objects_however_they_are_split(listed, positions):
    kind, items = listed
    events = [event("ADDED", item) for item in items]
    one_by_one = read_watch(kind, events)
    assert [type(obj) for obj in one_by_one] == [kind] * len(items)
    assert read_watch(kind, split(b"".join(events), positions)) == one_by_one
    assert read_list(kind, [as_list(items)]) == (one_by_one, "9")
    assert read_list(kind, split(as_list(items), positions)) == (one_by_one, "9")


@seeded
@given(lists, st.integers(0, 2000))
def test_a_list_cut_short_is_never_taken_for_whole(listed, length):
    kind, items = listed
    body = as_list(items).removesuffix(field(3, "") + field(4, ""))
    with pytest.raises(MalformedResponse):
        read_list(kind, [body[: length % len(body)]])


@seeded
@given(st.sampled_from(KINDS), lists, damage)
def test_damage_is_garbled_or_unusable_and_never_another_error(kind, listed, edits):
    _, items = listed
    watch = b"".join(event("ADDED", item) for item in items)
    for read, body in ((lambda *a: read_list(*a)[0], as_list(items)), (read_watch, watch)):
        for position, replacement in edits:
            at = position % (len(body) + 1)
            body = body[:at] + replacement + body[at + 1 :]
        with suppress(MalformedResponse):
            assert all(isinstance(obj, kind | Undecodable) for obj in read(kind, [body]))


def test_an_absent_field_has_its_default():
    items = [service("a"), service("b", {"k": "v"}, ["1", "2"], False, "Local"), service("c")]
    (_, b, c), _ = read_list(Service, [as_list(items)])
    assert (b.metadata.annotations, b.spec.external_ips) == ({"k": "v"}, ("1", "2"))
    assert (b.spec.internal_traffic_policy, c.spec.internal_traffic_policy) == ("Local", "Cluster")
    assert [s.spec.allocate_load_balancer_node_ports for s in (b, c)] == [False, True]


def test_text_that_is_not_utf8_is_replaced_as_in_json():
    [one], _ = read_list(Service, [as_list([service("a", {"k": b"v\xff"})])])
    assert one.metadata.annotations == {"k": "v\ufffd"}


def test_an_undecodable_object_is_named_and_spares_its_neighbours():
    broken = metadata("b") + field(2, field(1, b"\x0a\x7f"))
    (a, b, c), _ = read_list(Service, [as_list([service("a"), broken, service("c")])])
    assert [type(obj) for obj in (a, b, c)] == [Service, Undecodable, Service]
    assert b.metadata.name == "b"


def test_an_error_event_is_a_status():
    details = field(4, field(1, "ResourceVersionTooLarge")) + field(5, 3)
    body = event("ERROR", field(3, "too new") + field(5, details) + field(6, 504))
    [status] = PROTOBUF.watch_decoder(Service).feed(body)
    assert (status.code, status.message, status.details.retry_after_seconds) == (504, "too new", 3)
    assert [cause.reason for cause in status.details.causes] == ["ResourceVersionTooLarge"]


def test_an_item_or_an_event_past_the_limit_is_refused_before_it_arrives(monkeypatch):
    monkeypatch.setattr(protobuf, "MAX_EVENT", 1000)
    large = service("a" * 2000)
    with pytest.raises(MalformedResponse, match="an item over"):
        read_list(Service, [as_list([large])[:100]])
    with pytest.raises(MalformedResponse, match="a watch event over"):
        read_watch(Service, [event("ADDED", large)[:100]])
