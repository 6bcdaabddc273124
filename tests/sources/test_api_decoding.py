"""The framing of lists and watches, fuzzed."""

import json
from contextlib import suppress
from itertools import pairwise

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kproxy.core.objects import Service
from kproxy.sources.api.formats import json as json_format
from kproxy.sources.api.formats.base import Event, MalformedResponse, Undecodable
from kproxy.sources.api.formats.json import ListDecoder, WatchDecoder
from kproxy.sources.api.formats.json import decode as decode_object
from tests.sources.mock_api import encode, event, service

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

texts = st.lists(st.sampled_from(['},{"metadata":', "]}", "},{", "\\", '"', "\n", "é"])).map(
    "".join
)
# Nested objects that begin as items do, to draw the list decoder into wrong guesses.
decoys = st.lists(st.fixed_dictionaries({"metadata": texts}), max_size=3)
ports = st.sampled_from([[], [{"port": 80}], "unusable"])
items = st.lists(st.builds(service, texts, st.just("1"), items=decoys, ports=ports), max_size=8)
cuts = st.lists(st.integers(0, 2000), max_size=40)
damage = st.lists(st.tuples(st.integers(0, 2000), st.binary(max_size=3)), min_size=1, max_size=3)


def split(body, positions):
    edges = sorted({0, len(body), *(position % (len(body) + 1) for position in positions)})
    return [body[start:end] for start, end in pairwise(edges)]


def read_list(chunks):
    decoder = ListDecoder(Service)
    objects = [obj for chunk in chunks for obj in decoder.feed(chunk)]
    return [*objects, *decoder.finish()], decoder.resource_version


def read_watch(chunks):
    decoder = WatchDecoder(Service)
    return [e.object for chunk in chunks for e in decoder.feed(chunk) if isinstance(e, Event)]


def one_by_one(objects):
    return [decode_object(Service, msgspec.Raw(encode(obj))) for obj in objects]


def as_list(objects):
    return {"metadata": {"resourceVersion": "9"}, "items": objects}


@seeded
@given(items, cuts, st.booleans(), st.sampled_from([None, 2]))
def test_a_list_reads_the_same_however_it_is_split_or_laid_out(objects, positions, sort, indent):
    text = json.dumps(
        as_list(objects), separators=(",", ":"), sort_keys=sort, indent=indent, ensure_ascii=False
    )
    assert read_list(split(text.encode(), positions)) == (one_by_one(objects), "9")


@seeded
@given(items, cuts, st.integers(0, 2000))
def test_a_list_cut_short_is_never_taken_for_whole(objects, positions, length):
    body = encode(as_list(objects))
    with pytest.raises(MalformedResponse):
        read_list(split(body[: length % len(body)], positions))


@seeded
@given(items, cuts)
def test_a_watch_reads_the_same_however_it_is_split(objects, positions):
    body = b"".join(event("ADDED", obj) for obj in objects)
    assert read_watch(split(body, positions)) == one_by_one(objects)


@seeded
@given(items, cuts, damage)
def test_damage_is_garbled_or_unusable_and_never_another_error(objects, positions, edits):
    watch = b"\n" + b"".join(event("ADDED", obj) for obj in objects)
    for read, body in ((lambda c: read_list(c)[0], encode(as_list(objects))), (read_watch, watch)):
        for position, replacement in edits:
            at = position % (len(body) + 1)
            body = body[:at] + replacement + body[at + 1 :]
        with suppress(MalformedResponse):
            assert all(
                isinstance(obj, Service | Undecodable) for obj in read(split(body, positions))
            )


def test_null_items_are_an_empty_list():
    assert read_list([encode(as_list(None))]) == ([], "9")


def test_bottomless_nesting_is_refused():
    with pytest.raises(MalformedResponse):
        read_watch([b'{"type":"ADDED","object":' + b"[" * 1_000_000 + b"\n"])
    with pytest.raises(MalformedResponse):
        read_list([b'{"items":[{"x":' + b"[" * 1_000_000])


def test_a_list_item_without_end_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(json_format, "MAX_UNDECODED", 1000)
    with pytest.raises(MalformedResponse, match="no end"):
        read_list([b'{"items":[{"x":"', *[b"x" * 100] * 10])
