"""A client pod, a node, and one pod that has every endpoint's address.

    client ── node-a ── server

The kernel completes a handshake within the client's `connect`, and the calling thread then
accepts it. So a probe involves no other thread, and the accepted socket names the endpoint.
"""

import itertools
import select
import socket
import struct
import time
from contextlib import ExitStack
from typing import Self

from hack.benchmarks.workload import ENDPOINT_CIDR, IPV6_ENDPOINT_CIDR, NODE, PORT, TARGET_PORT
from hack.testbed import wait
from hack.testbed.network import IPV4, IPV6, Family, Host, Node, PerFamily

CLUSTER_CIDRS = "10.128.0.0/9,fd00:10:244::/56"
_CLIENT, _SERVER, _ROUTER = (
    {IPV4: f"10.244.1.{n}", IPV6: f"fd00:10:244:1::{n}"} for n in (10, 11, 1)
)
# The client has this address too, which is no pod's.
_OUTSIDER = "192.0.2.10"
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # leaves no TIME_WAIT behind


class Rig:
    def __init__(self) -> None:
        self._resources = ExitStack()
        # The port that clients ask for.
        self.port = PORT
        self.node = self._resources.enter_context(Node(NODE, 1, "zone-a"))
        self.node.ip(*(f"address add {ip} dev lo" for ip in self.node.addresses.values()))
        self._client = self._add_pod("client", _CLIENT)
        server = self._add_pod("server", _SERVER)
        self._client.ip(f"address add {_OUTSIDER} dev eth0")
        self.node.ip(f"route add {_OUTSIDER} dev client")
        for family, cidr in ((IPV4, ENDPOINT_CIDR), (IPV6, IPV6_ENDPOINT_CIDR)):
            server.ip(f"route add local {cidr} dev lo")
            self.node.ip(f"route add {cidr} via {_SERVER[family]} dev server onlink")
        with server.entered():
            listener = socket.create_server(
                ("", TARGET_PORT), family=socket.AF_INET6, dualstack_ipv6=True
            )
        self._listener = self._resources.enter_context(listener)
        # A port that came round soon would follow the conntrack entry of an earlier probe.
        self._ports = itertools.cycle(range(1024, 65536))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def probe(self, ip: str, patience: float, *, from_outside: bool = False) -> int:
        """The address, as a number, of the endpoint that a new connection reaches; 0 for none."""
        with self._socket(_OUTSIDER if from_outside else _CLIENT[Family.of(ip)]) as client:
            client.setblocking(False)
            client.connect_ex((ip, self.port))
            if server := self._accept(client, patience):
                with server:
                    return _endpoint_of(server)
        return 0

    def hold(self, cluster_ip: str, sockets: ExitStack) -> int:
        """Like `probe`, but the connection stays open until `sockets` is closed."""
        client = sockets.enter_context(self._socket())
        client.settimeout(wait.DEADLINE)
        client.connect((cluster_ip, self.port))
        server = sockets.enter_context(self._accept_surely(client))
        return _endpoint_of(server)

    def time_connect(self, cluster_ip: str) -> float:
        with self._socket() as client:
            client.settimeout(wait.DEADLINE)
            started = time.perf_counter()
            client.connect((cluster_ip, self.port))
            seconds = time.perf_counter() - started
            self._accept_surely(client).close()
        return seconds

    def time_packet(self, cluster_ip: str, round_trips: int = 100) -> float:
        """The mean time of a one-byte packet on an established connection."""
        with self._socket() as client:
            client.settimeout(wait.DEADLINE)
            client.connect((cluster_ip, self.port))
            with self._accept_surely(client) as server:
                server.settimeout(wait.DEADLINE)
                started = time.perf_counter()
                for _ in range(round_trips):
                    client.send(b"?")
                    server.send(server.recv(1))
                    client.recv(1)
                return (time.perf_counter() - started) / (2 * round_trips)

    def _socket(self, source: str = _CLIENT[IPV4]) -> socket.socket:
        client = self._client.socket(Family.of(source).socket_family, socket.SOCK_STREAM)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        client.bind((source, next(self._ports)))
        return client

    def _accept(self, client: socket.socket, patience: float) -> socket.socket | None:
        while select.select([self._listener], [], [], patience)[0]:
            server, (_, port, *_) = self._listener.accept()
            server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            if port == client.getsockname()[1]:
                return server
            server.close()  # an earlier probe's, which came too late
        return None

    def _accept_surely(self, client: socket.socket) -> socket.socket:
        if server := self._accept(client, wait.DEADLINE):
            return server
        raise RuntimeError("a connection was made but did not reach the server")

    def _add_pod(self, name: str, addresses: PerFamily) -> Host:
        pod = self._resources.enter_context(Host(name, addresses, self.node.name))
        self.node.ip(
            f"link add {name} up type veth peer name eth0 netns {pod.path}",
            *(f"address add {router} dev {name}" for router in _ROUTER.values()),
        )
        pod.ip(
            "link set eth0 up",
            *(f"address add {address} dev eth0" for address in addresses.values()),
            *(f"route add default via {router} dev eth0 onlink" for router in _ROUTER.values()),
        )
        self.node.ip(*(f"route add {address} dev {name}" for address in addresses.values()))
        self.node.wait_for_ipv6(name)
        pod.wait_for_ipv6("eth0")
        return pod


def _endpoint_of(server: socket.socket) -> int:
    return int.from_bytes(socket.inet_pton(socket.AF_INET6, server.getsockname()[0])[-4:])
