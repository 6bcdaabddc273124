"""`kproxy/backends` and `kproxy/drain`, which become the weights that a pool already has.

A steered Service is planned from its own slices and from those of its backing Services, each
marked with the Service that it came from.
"""

from collections.abc import Callable, Iterator, Mapping
from math import gcd, lcm
from typing import Any

from msgspec.structs import asdict, replace

from kproxy.core.annotations import BACKENDS, DRAIN, Drain
from kproxy.core.endpoints import Endpoint, SliceInfo, Slices, WeightedEndpoint, pod_id
from kproxy.core.net import Address
from kproxy.core.objects import Key
from kproxy.core.plan import Basis, Pool, WarningEvent
from kproxy.core.services import ServiceInfo

DRAINED = f"drained by {DRAIN}"
_NO_SHARE = f"its Service has share 0 in {BACKENDS}"
_NOT_BACKING = f"it belongs to no Service in {BACKENDS}"
# Shares are exact while the sums of the backing Services' weights have a multiple below this.
_MAX_SCALE = 10**9


def backing_keys(key: Key, service: ServiceInfo | None) -> list[Key]:
    return [Key(key.namespace, name) for name, _ in service.backends] if service else []


def steered_slices(
    key: Key, service: ServiceInfo, slices_of: Callable[[Key], Slices | None]
) -> Slices:
    """The slices to plan the Service from. `slices_of` gives None for a Service that is missing."""
    # An address that several slices list is explained by the first of them.
    backends = sorted(service.backends, key=lambda each: not each[1])
    sources = [(name, name, "" if share else _NO_SHARE) for name, share in backends]
    sources.append((key.name, "", _NOT_BACKING if backends else ""))
    return tuple(
        replace(info, backend=backend, endpoints=tuple(_marked(info, service.drain, idle)))
        for name, backend, idle in sources
        for info in slices_of(Key(key.namespace, name)) or ()
        if not backend or _serves(info, service)
    )


def missing_backends(
    key: Key, service: ServiceInfo, slices_of: Callable[[Key], Slices | None]
) -> Iterator[WarningEvent]:
    for backing in backing_keys(key, service):
        slices = slices_of(backing)
        listed = [info for info in slices or () if info.ports]
        if slices is None:
            problem = f"there is no Service {backing.name} with a ClusterIP of this family"
        elif listed and not any(_serves(info, service) for info in listed):
            problem = f"no port of Service {backing.name} has the name and protocol of one here"
        else:
            continue
        message = f"annotation {BACKENDS}: {problem}; the others get its share"
        yield WarningEvent("BackendMissing", message)


def split(
    pools: Mapping[str, Pool],
    endpoints: Mapping[str, Mapping[Address, Endpoint]],
    shares: Mapping[str, int],
) -> Pool:
    """One pool from those of the backing Services, and the Service's own under the empty name."""

    def rank(name: str) -> tuple[bool, ...]:
        pool = pools[name]
        is_undrained = any(endpoints[name][each].weight for each in pool.endpoints)
        is_ready = pool.basis is not Basis.TERMINATING
        return bool(pool.endpoints), is_ready, is_undrained, bool(name), bool(shares.get(name))

    best = max(map(rank, pools))
    used = {name: pool for name, pool in pools.items() if pool.endpoints and rank(name) == best}
    own = {name: pool.weights or (1,) * len(pool.endpoints) for name, pool in used.items()}
    scale = min(lcm(*map(sum, own.values())), _MAX_SCALE)
    weights: dict[Address, int] = {}
    for name, pool in used.items():
        factor, total = (shares.get(name) or 1) * scale, sum(own[name])
        for address, weight in zip(pool.endpoints, own[name], strict=True):
            weights[address] = weights.get(address, 0) + max(factor * weight // total, 1)
    # The other Services' endpoints keep their flows, so a change of shares loses nothing.
    others = {each for pool in pools.values() for each in (*pool.endpoints, *pool.draining)}
    addresses, divisor = tuple(sorted(weights)), gcd(*weights.values())
    is_even = len(set(weights.values())) < 2
    return replace(
        next(iter(used.values()), pools[""]),
        endpoints=addresses,
        draining=tuple(sorted(others.difference(weights))),
        weights=() if is_even else tuple(weights[each] // divisor for each in addresses),
    )


def _serves(info: SliceInfo, service: ServiceInfo) -> bool:
    """Whether a backing Service's slice has a port of the steered one. Ranges need none."""
    wanted = {(port.name, port.protocol) for port in service.ports}
    return bool(service.port_ranges) or any(port[:2] in wanted for port in info.ports)


def _marked(info: SliceInfo, drain: Drain | None, idle: str) -> Iterator[WeightedEndpoint]:
    pods = set(map(pod_id, drain.pods)) if drain else set()
    for endpoint, pod in zip(info.endpoints, info.pod_ids(), strict=True):
        marks: dict[str, Any] = {"weight": endpoint.weight, "idle": idle}
        if drain and (
            pod in pods or endpoint.node_name in drain.nodes or endpoint.zone in drain.zones
        ):
            marks = {"weight": 0, "idle": DRAINED}
        yield WeightedEndpoint(**asdict(endpoint) | marks)
