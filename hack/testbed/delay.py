"""A slow path, for kernels without netem."""

import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from hack.testbed.background import Background
from hack.testbed.network import IPV4, Node

_ETHER_TYPE_IP = 0x0800
_STEPS_PER_SECOND = 100


@contextmanager
def slow_pods(node: Node, seconds: float) -> Iterator[None]:
    """Delay the IPv4 TCP packets that leave this node's pods."""
    held: deque[tuple[float, bytes]] = deque()
    rule = f'iifname "veth-*" ip saddr {node.pod_cidrs[IPV4]} meta l4proto tcp drop'
    chain = f"{{ type filter hook forward priority 0; {rule}; }}"
    with ExitStack() as stack:
        ether_type = socket.htons(_ETHER_TYPE_IP)
        tap = stack.enter_context(node.socket(socket.AF_PACKET, socket.SOCK_DGRAM, ether_type))
        raw = stack.enter_context(node.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW))
        tap.setblocking(False)
        with node.entered():
            pods = {name for _, name in socket.if_nameindex() if name.startswith("veth-")}

        def step() -> None:
            with suppress(BlockingIOError), node.entered():
                while True:
                    packet, (interface, *_) = tap.recvfrom(65536)
                    if interface in pods and packet[9] == socket.IPPROTO_TCP:
                        held.append((time.monotonic() + seconds, _with_checksum(packet)))
            while held and held[0][0] <= time.monotonic():
                packet = held.popleft()[1]
                raw.sendto(packet, (socket.inet_ntoa(packet[16:20]), 0))

        node.run("nft", f"add table ip slow; add chain ip slow forward {chain}")
        stack.callback(node.run, "nft", "delete table ip slow")
        with Background(step, _STEPS_PER_SECOND):
            yield


def _with_checksum(packet: bytes) -> bytes:
    """A veth leaves TCP's checksum unfinished."""
    segment = packet[20:36] + bytes(2) + packet[38:]
    pseudo_header = packet[12:20] + bytes((0, socket.IPPROTO_TCP)) + len(segment).to_bytes(2)
    checksum = -int.from_bytes(pseudo_header + segment + bytes(len(segment) % 2)) % 0xFFFF
    return packet[:36] + checksum.to_bytes(2) + packet[38:]
