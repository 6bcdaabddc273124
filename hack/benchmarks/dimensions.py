"""Grows each dimension of one Service tenfold, and compares what that costs.

Run `python -m hack.benchmarks.dimensions`. Each case goes from objects to a real kernel: the
Service is created, one endpoint is replaced, and it is deleted. It fails if a cost grows too fast.
"""

import argparse
import resource
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from ipaddress import ip_address

import msgspec

from hack.benchmarks import workload
from hack.benchmarks.workload import Addresses, Shape
from hack.testbed import isolation
from hack.testbed.api import Object
from hack.testbed.namespace import Namespace
from hack.testbed.proxy import Setup
from kproxy.backends import modes
from kproxy.config.settings import IptablesFlavor, Mode
from kproxy.core.cluster import ClusterTracker
from kproxy.core.net import Family
from kproxy.core.objects import EndpointSlice, Service
from kproxy.core.plan import Synced
from kproxy.core.proxy_config import ProxyConfig
from kproxy.sync.reconciler import Reconciler

MOST_GROWTH = 15
_RUNS = 3


def _ips(count: int) -> list[str]:
    return [str(ip_address("100.64.0.0") + 2 * number) for number in range(count)]


def _service(number: int, shape: Shape, slices: int = 1, **spec: object) -> Iterator[Object]:
    made, addresses = workload.service(number, shape), Addresses()
    made["spec"] |= spec
    yield made
    for part in range(slices):
        yield workload.endpoint_slice(number, addresses.take(shape.endpoints), part, shape)


def _rotating(count: int) -> Iterator[Object]:
    service, endpoints = _service(0, Shape(2, ports=count))
    service["metadata"]["annotations"]["kproxy/algorithm"] = "round-robin"
    yield from (service, endpoints)


def _claimants(count: int) -> Iterator[Object]:
    # Each new one wins, which is the worst order.
    for number in range(count):
        service, endpoints = _service(number, Shape(), externalIPs=_ips(1))
        service["metadata"]["creationTimestamp"] = f"{9999 - number}-01-01T00:00:00Z"
        yield from (service, endpoints)


# The smaller count, and the objects for a count.
DIMENSIONS: dict[str, tuple[int, Callable[[int], Iterator[Object]]]] = {
    "ports": (1000, lambda count: _service(0, Shape(2, ports=count))),
    "ports with affinity": (500, lambda count: _service(0, Shape(2, ports=count, sticky=True))),
    "ports in rotation": (1000, _rotating),
    "slices of 20": (100, lambda count: _service(0, Shape(20), slices=count)),
    "addresses": (100, lambda count: _service(0, Shape(20), externalIPs=_ips(count))),
    "source ranges": (
        1000,
        lambda count: _service(
            0,
            Shape(type="LoadBalancer"),
            loadBalancerSourceRanges=[f"{ip}/32" for ip in _ips(count)],
        ),
    ),
    "claimants of one frontend": (500, _claimants),
}


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _life(choice: modes.Choice, items: list[Object]) -> tuple[float, int]:
    """The CPU time of the three syncs, and their peak of Python's memory if that is traced."""
    kinds = {"Service": Service, "EndpointSlice": EndpointSlice}
    objects = [msgspec.convert(item, kinds[item["kind"]]) for item in items]
    changed = msgspec.convert(items[-1], EndpointSlice)
    first = msgspec.structs.replace(changed.endpoints[0], addresses=("10.191.0.1",))
    changed = msgspec.structs.replace(changed, endpoints=(first, *changed.endpoints[1:]))
    capabilities = modes.usual_capabilities(choice.mode)
    tracker = ClusterTracker(Family.IPV4, ProxyConfig(node_name="n", capabilities=capabilities))
    with Namespace() as namespace, namespace.entered():
        reconciler = Reconciler(modes.open_backends(choice)[Family.IPV4])

        def sync() -> None:
            if not isinstance(result := reconciler.sync(tracker.drain()), Synced):
                sys.exit(f"a sync failed: {result.error}")

        sync()
        tracemalloc.reset_peak()
        cpu, (memory, _) = _cpu_seconds(), tracemalloc.get_traced_memory()
        for step in (objects, [changed]):
            for each in step:
                tracker.update(each)
            sync()
        for each in objects:
            tracker.delete(type(each), each.key)
        sync()
        return _cpu_seconds() - cpu, tracemalloc.get_traced_memory()[1] - memory


def _cost(choice: modes.Choice, items: list[Object]) -> tuple[float, int]:
    seconds = min(_life(choice, items)[0] for _ in range(_RUNS))
    tracemalloc.start()
    try:
        return seconds, _life(choice, items)[1]
    finally:
        tracemalloc.stop()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hack.benchmarks.dimensions")
    parser.add_argument("--setup", choices=list(Setup), default=Setup.NFTABLES)
    mode, _, flavor = parser.parse_args().setup.partition("-")
    choice = modes.Choice(Mode(mode), IptablesFlavor(flavor) if flavor else None)
    isolation.isolate()
    too_fast = []
    for name, (count, make) in DIMENSIONS.items():
        few, many = (_cost(choice, list(make(each))) for each in (count, 10 * count))
        cpu, memory = many[0] / few[0], many[1] / few[1]
        print(
            f"{name}, {count:,} to {10 * count:,}: {cpu:.1f}× the CPU ({many[0]:.2f} s),"
            f" {memory:.1f}× the memory ({many[1] / 2**20:.0f} MiB)",
            flush=True,
        )
        too_fast += [name] * (max(cpu, memory) > MOST_GROWTH)
    sys.exit(f"over {MOST_GROWTH}×: {', '.join(too_fast)}" if too_fast else 0)


if __name__ == "__main__":
    main()
