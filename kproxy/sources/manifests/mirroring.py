"""Mirrors legacy Endpoints objects to EndpointSlices, as a cluster's controller does."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct

from kproxy.core.net import Family
from kproxy.core.objects import (
    SERVICE_NAME_LABEL,
    ApiObject,
    EndpointConditions,
    EndpointPort,
    EndpointSlice,
    Key,
    NamedObject,
    ObjectMeta,
    SliceEndpoint,
)

# This marks the name of a mirrored slice. No real slice can have it in its name.
_MIRROR_MARK = "%"


class EndpointAddress(Struct, frozen=True, rename="camel"):
    ip: str
    node_name: str = ""


class EndpointSubset(Struct, frozen=True, rename="camel"):
    addresses: tuple[EndpointAddress, ...] = ()
    not_ready_addresses: tuple[EndpointAddress, ...] = ()
    ports: tuple[EndpointPort, ...] = ()


class Endpoints(NamedObject, frozen=True):
    """The older API object that EndpointSlices replace."""

    kind: ClassVar[str] = "Endpoints"
    subsets: tuple[EndpointSubset, ...] = ()


def mirror(endpoints: Endpoints) -> Iterator[EndpointSlice]:
    """The slices that a cluster would make: one for each subset and family."""
    meta = endpoints.metadata
    labels = {**meta.labels, SERVICE_NAME_LABEL: meta.name}
    for index, subset in enumerate(endpoints.subsets or [EndpointSubset()]):
        members: dict[Family, list[SliceEndpoint]] = {}
        for ready, addresses in ((True, subset.addresses), (False, subset.not_ready_addresses)):
            for address in addresses:
                family = Family.IPV6 if ":" in address.ip else Family.IPV4
                entry = SliceEndpoint((address.ip,), EndpointConditions(ready), address.node_name)
                members.setdefault(family, []).append(entry)
        # An empty slice still says that the Service has no endpoints.
        for family, entries in members.items() or [(Family.IPV4, [])]:
            name = f"{meta.name}{_MIRROR_MARK}{index}-{family}"
            slice_meta = ObjectMeta(name, meta.namespace, labels=labels)
            yield EndpointSlice(slice_meta, family.value, tuple(entries), subset.ports)


def is_mirrored(obj: ApiObject) -> bool:
    return isinstance(obj, EndpointSlice) and _MIRROR_MARK in obj.metadata.name


def original_name(key: Key) -> str:
    return str(key).partition(_MIRROR_MARK)[0]


def owner(obj: ApiObject) -> Key | None:
    """The Service that an object gives endpoints to."""
    name = obj.metadata.labels.get(SERVICE_NAME_LABEL)
    return Key(obj.metadata.namespace, name) if name and isinstance(obj, EndpointSlice) else None
