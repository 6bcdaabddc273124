import pytest

from kproxy.core.endpoints import TRIGGER_TIME_ANNOTATION, EndpointsChangeTracker
from kproxy.core.merging import MergedSlices
from kproxy.core.net import Family, Protocol
from kproxy.core.objects import EndpointSlice, Key, Service
from kproxy.core.services import ServiceChangeTracker
from tests.histories import make

WEB = Key("ns", "web")


def service(port=80, labels=(), **spec):
    spec = {"clusterIP": "10.96.0.1", "ports": [{"port": port}], **spec}
    return make(Service, "web", metadata={"labels": dict(labels)}, spec=spec)


def endpoint_slice(name, *endpoints, owner="web", port=8080, triggered=None):
    metadata = {
        "labels": {"kubernetes.io/service-name": owner},
        "annotations": {TRIGGER_TIME_ANNOTATION: triggered} if triggered else {},
    }
    entries = [{"addresses": [e]} if isinstance(e, str) else e for e in endpoints]
    ports = [{"name": "", "port": port}]
    return make(
        EndpointSlice, name, metadata=metadata, addressType="IPv4", ports=ports, endpoints=entries
    )


@pytest.fixture
def services():
    return ServiceChangeTracker(Family.IPV4)


@pytest.fixture
def slices():
    return EndpointsChangeTracker(Family.IPV4, started=100)


def merged(slices):
    endpoints = MergedSlices(slices.drain()[0][WEB], None).endpoints(("", Protocol.TCP))
    return {str(address): endpoint for address, endpoint in sorted(endpoints.items())}


def test_service_events_collapse_to_the_last(services):
    assert services.update(service(80))
    assert services.update(service(81))
    assert [port.port for port in services.drain()[WEB].ports] == [81]
    assert services.drain() == {}


def test_service_changes_that_cancel_out_vanish(services):
    services.update(service())
    assert not services.delete(WEB)
    services.update(service())
    services.drain()
    assert not services.update(service(labels={"team": "x"}))
    assert services.update(service(81))
    assert not services.update(service(80))
    assert services.drain() == {}


@pytest.mark.parametrize(
    "unproxied",
    [
        service(clusterIP="None"),
        service(clusterIP=""),
        service(clusterIP="fd00::1"),
        service(type="ExternalName"),
        service(labels={"service.kubernetes.io/service-proxy-name": ""}),
    ],
)
def test_a_service_that_is_no_longer_ours_counts_as_deleted(services, unproxied):
    services.update(service())
    services.drain()
    services.update(unproxied)
    assert services.drain() == {WEB: None}


def test_only_its_service_can_hand_a_slice_to_another_proxy(slices):
    labelled = endpoint_slice("web-1", "10.0.0.1")
    labelled.metadata.labels["service.kubernetes.io/service-proxy-name"] = "other"
    slices.update(labelled)
    assert len(merged(slices)) == 1


def test_slices_merge_and_keep_their_own_ports(slices):
    slices.update(endpoint_slice("one", "10.0.0.2", "10.0.0.1"))
    slices.drain()
    slices.update(endpoint_slice("two", "10.0.0.1", port=8081))
    assert list(merged(slices)) == ["10.0.0.1:8080", "10.0.0.1:8081", "10.0.0.2:8080"]


@pytest.mark.parametrize(("old", "new"), [("one", "two"), ("two", "one")])
def test_a_terminating_pod_does_not_hide_one_that_reuses_its_ip(slices, old, new):
    dying = {"addresses": ["10.0.0.1"], "conditions": {"ready": False, "terminating": True}}
    slices.update(endpoint_slice(old, dying))
    slices.update(endpoint_slice(new, "10.0.0.1"))
    assert merged(slices)["10.0.0.1:8080"].ready


def test_slice_events_that_change_nothing_vanish(slices):
    assert not slices.delete(Key("ns", "unknown"))
    assert slices.update(endpoint_slice("one", "10.0.0.1"))
    slices.drain()
    assert not slices.update(endpoint_slice("one", "10.0.0.1"))
    slices.update(endpoint_slice("one", "10.0.0.2"))
    slices.update(endpoint_slice("one", "10.0.0.1"))
    assert slices.drain() == ({}, [])


def test_a_relabelled_slice_leaves_its_old_service(slices):
    slices.update(endpoint_slice("one", "10.0.0.1"))
    slices.drain()
    slices.update(endpoint_slice("one", "10.0.0.1", owner="other"))
    changes, _ = slices.drain()
    assert {key.name: len(found) for key, found in changes.items()} == {"web": 0, "other": 1}


def test_only_trigger_times_since_the_start_are_kept(slices):
    slices.update(endpoint_slice("one", "10.0.0.1", triggered="1970-01-01T00:01:00Z"))
    slices.update(endpoint_slice("one", "10.0.0.2", triggered="1970-01-01T00:02:00.5Z"))
    slices.update(endpoint_slice("one", "10.0.0.3", triggered="yesterday"))
    assert slices.drain()[1] == [120.5]
