"""Makes an IP packet arrive on one of this node's interfaces, with NET_ADMIN and NET_RAW alone.

It is sent on a temporary link, whose `tc mirred` action redirects it to that interface's ingress.
"""

import errno
import os
import secrets
import socket
from typing import Any, NoReturn

from kproxy.host import iproute

_ETHER_TYPES = {4: 0x0800, 6: 0x86DD}
_EVERY_PROTOCOL = 0x0003
_EGRESS = 0xFFFFFFF3
_SOURCE_MAC = bytes.fromhex("020000000001")


def inject(packet: bytes, interface: int) -> None:
    """Send the packet from a child process, which removes the link even if we are killed."""
    [link] = iproute.dump(lambda routes: routes.get_links(interface))
    mac = (
        bytes.fromhex(link.get("IFLA_ADDRESS", "").replace(":", ""))
        if link["ifi_type"] == 1
        else bytes(6)
    )
    frame = mac + _SOURCE_MAC + _ETHER_TYPES[packet[0] >> 4].to_bytes(2) + packet
    child = os.fork() or _send_and_exit(frame, interface)
    if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise OSError(code, os.strerror(code))


def _send_and_exit(frame: bytes, interface: int) -> NoReturn:
    code = errno.EIO
    try:
        os.setsid()
        iproute.request(lambda routes: _send(routes, frame, interface))
        code = 0
    except OSError as error:
        code = error.errno or code
    finally:
        os._exit(code)


def _send(routes: Any, frame: bytes, interface: int) -> None:
    # The link is a veth, because loading the dummy module would leave a dummy0 on the node.
    # Its peer stays down, so it sends nothing of its own.
    name = f"kproxy{secrets.token_hex(4)}"
    routes.link("add", ifname=name, kind="veth", peer=f"{name}p")
    try:
        index = socket.if_nametoindex(name)
        redirect = {"kind": "mirred", "direction": "ingress", "action": "redirect"}
        routes.tc("add", "clsact", index)
        routes.tc(
            *("add-filter", "u32", index),
            parent=_EGRESS,
            protocol=_EVERY_PROTOCOL,
            target=1,
            keys=["0x0/0x0+0"],
            action=redirect | {"ifindex": interface},
        )
        routes.link("set", index=index, state="up")
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
            sender.sendto(frame, (name, int.from_bytes(frame[12:14])))
    finally:
        routes.link("del", ifname=name)
