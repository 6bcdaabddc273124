"""Times the clean-up of 10,000 and of 100,000 UDP flows in a throwaway namespace.

Run `python -m hack.benchmarks.conntrack`. The entries count against the host's conntrack limit for
the few seconds that they exist.
"""

import asyncio
import resource
import socket
import time

from hack.testbed import isolation
from hack.testbed.namespace import Namespace
from kproxy.core.applied import Applied, Synced
from kproxy.core.net import Address, Family, Protocol, parse_ip
from kproxy.core.objects import Key
from kproxy.core.plan import (
    Basis,
    Change,
    Forward,
    Frontend,
    FrontendKind,
    FrontendPlan,
    NodePlan,
    Pool,
    PortPlan,
    ServicePlan,
    TrafficPolicy,
)
from kproxy.sync.conntrack_cleaner import ConntrackCleaner

SERVICES, ENDPOINTS = 1000, 10
CLUSTER_IPS = [f"127.96.{n // 250}.{n % 250}" for n in range(SERVICES)]
# Each Service's first endpoint has its address, and this port.
TARGET_PORT = 5353
RULES = f"""table ip benchmark {{
    chain output {{ type nat hook output priority -100; udp dport 53 dnat to :{TARGET_PORT}; }}
}}"""
NODE = NodePlan(
    family=Family.IPV4,
    name="node",
    zone="",
    primary_ip=None,
    pods=None,
    masquerade_all=False,
    masquerade_mark=0,
    node_port_ranges=(),
    localhost_node_ports=False,
    service_cidrs=(),
    service_metrics=False,
)


def plan(cluster_ip: str, first_port: int) -> ServicePlan:
    ip = parse_ip(cluster_ip)
    endpoints = tuple(Address(ip, first_port + n) for n in range(ENDPOINTS))
    route = Forward(Pool(TrafficPolicy.CLUSTER, Basis.READY, endpoints), masquerade=False)
    frontend = Frontend(ip, Protocol.UDP, 53)
    frontends = (FrontendPlan(frontend, FrontendKind.CLUSTER_IP, route, route, route),)
    return ServicePlan(Key("", cluster_ip), "", ip, (PortPlan("", Protocol.UDP, 53, frontends),))


def open_flows(clients: int) -> None:
    for client in range(clients):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.bind(("127.0.0.1", 10_000 + client))
            for ip in CLUSTER_IPS:
                sender.sendto(b"", (ip, 53))


async def measure(title: str, first_port: int, expected: int) -> None:
    passes: list[tuple[float, int]] = []
    cleaner = ConntrackCleaner(
        Family.IPV4, lambda seconds, deleted: passes.append((seconds, deleted))
    )
    changes = [Change(None, plan(ip, first_port)) for ip in CLUSTER_IPS]
    cleaner.synced(Synced(Applied(NODE).after(NODE, changes), changes, set(), full=False))
    memory, cpu = peak_mib(), time.process_time()
    task = asyncio.create_task(cleaner.run())
    delays = []
    while not passes and not task.done():
        due = time.perf_counter() + 0.005
        await asyncio.sleep(0.005)
        delays.append(time.perf_counter() - due)
    task.cancel()
    seconds, deleted = passes[0]
    if deleted != expected:
        raise SystemExit(f"{title}: deleted {deleted} entries, not {expected}")
    print(
        f"{title}: {seconds:.3f} s ({time.process_time() - cpu:.3f} s of CPU),"
        f" peak memory +{peak_mib() - memory:.1f} MiB,"
        f" median event loop delay {1000 * sorted(delays)[len(delays) // 2]:.1f} ms"
    )


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    isolation.isolate()
    with Namespace() as namespace, namespace.entered():
        namespace.run("nft", "-f-", input=RULES)
        try:
            for clients in (10, 100):
                open_flows(clients)
                print(namespace.run("conntrack", "--count").strip(), "entries")
                asyncio.run(measure("none stale", TARGET_PORT, 0))
                asyncio.run(measure("all stale", TARGET_PORT + 1, SERVICES * clients))
        finally:
            namespace.run("conntrack", "--flush")


if __name__ == "__main__":
    main()
