"""Clients that report what became of a connection."""

import errno
import itertools
import select
import socket
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from hack.testbed import sctp
from hack.testbed.echo import EchoServer, make_roomy
from hack.testbed.namespace import Namespace
from hack.testbed.network import Family

REFUSED = "refused"
DROPPED = "dropped"
UNROUTED = "unrouted"  # no rule took it, so it went to the gateway
RESET = "reset"

# A packet crosses all the namespaces within the call that sends it, so this is ample even on a
# loaded machine. The echo server can be slow, but it is waited for separately.
PATIENCE = 0.2

_ERRORS = {
    errno.ECONNREFUSED: REFUSED,
    errno.EHOSTUNREACH: UNROUTED,
    errno.EACCES: UNROUTED,
    errno.ECONNRESET: RESET,
    errno.EPIPE: RESET,
}
# Closing with a reset leaves no TIME_WAIT behind.
_ABORT = struct.pack("ii", 1, 0)
# A UDP port that came round again would find the conntrack entry of an earlier probe.
_source_ports = itertools.cycle(range(10300, 30000))


class Target(NamedTuple):
    address: str
    port: int
    protocol: str = "TCP"


@dataclass(frozen=True)
class Answer:
    outcome: str  # the name of the host that answered, or one of the failures above
    client: str = ""  # the client's address, as that host saw it
    masqueraded: bool = False
    server: Target | None = None


class Flow:
    """One client socket. It stays open, so asking again follows the same conntrack entry."""

    def __init__(
        self,
        echo: EchoServer,
        host: Namespace,
        target: Target,
        *,
        source: str = "",
        source_port: int = 0,
    ) -> None:
        self.target = target
        self._echo = echo
        self._raw = target.protocol == "SCTP" and not sctp.has_sockets()
        self._connecting = target.protocol != "UDP" and not self._raw
        self._answer: Answer | None = None
        self._port = source_port or (0 if target.protocol == "TCP" else next(_source_ports))
        self.socket = _open(host, target, source, self._port)
        self._record(self.socket.connect_ex((target.address, target.port)))
        address, port = self.socket.getsockname()[:2]
        self.source = Target(address, self._port or port, target.protocol)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def ask(self, patience: float = PATIENCE) -> Answer:
        return ask_all([self], patience)[0]

    def outcome(self) -> str:
        return self.ask().outcome

    def _begin(self) -> None:
        if not self._connecting:
            self._answer = None
            self._send()

    def _send(self) -> None:
        try:
            self.socket.send(sctp.init(self._port, self.target.port) if self._raw else b"?")
        except OSError as error:
            self._record(error.errno)

    def _advance(self) -> None:
        # An ICMP error that arrives during connect() wakes no poll: only SO_ERROR shows it.
        self._record(self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        if self._answer:
            return
        if self._connecting:
            with suppress(OSError):
                self.socket.getpeername()
                self._connecting = False
                self._send()
            return
        try:
            while not self._answer:
                self._read(self.socket.recv(4096))
        except OSError as error:
            self._record(error.errno)

    def _read(self, data: bytes) -> None:
        if self._raw:
            packet = sctp.parse(data, self.socket.family)
            if (packet.chunk_type, packet.destination_port) != (sctp.INIT_ACK, self._port):
                return
            data = packet.cookie
        name, client, address, port = data.decode().split()[-4:]
        server = Target(address, int(port), self.target.protocol)
        self._answer = Answer(name, client, client != self.source.address, server)

    def _record(self, error: int | None) -> None:
        # EPERM: the sender's own rules stopped the packet. If by rejecting it, ICMP follows.
        if error not in (0, errno.EINPROGRESS, errno.EAGAIN, errno.EPERM):
            assert error is not None
            self._answer = Answer(_ERRORS.get(error) or errno.errorcode[error])


def ask_all(flows: Sequence[Flow], patience: float = PATIENCE) -> list[Answer]:
    """Ask on all flows at once, so that any number of drops cost one wait."""
    for flow in flows:
        flow._begin()
    silent = _collect(flows, patience)
    for _ in range(2):  # a late TCP connection needs a turn to be accepted and one to be answered
        for echo in {flow._echo for flow in silent}:
            echo.settle()
        silent = _collect(silent, 0)
    return [flow._answer or Answer(DROPPED) for flow in flows]


def _collect(flows: Sequence[Flow], patience: float) -> Sequence[Flow]:
    """Return the flows that are still without an answer when patience ends."""
    deadline = time.monotonic() + patience
    while True:
        for flow in flows:
            flow._advance()
        flows = [flow for flow in flows if not flow._answer]
        if not flows or time.monotonic() >= deadline:
            return flows
        poll = select.poll()
        for flow in flows:
            poll.register(flow.socket, select.POLLOUT if flow._connecting else select.POLLIN)
        poll.poll(min(20, patience * 1000))


def _open(host: Namespace, target: Target, source: str, port: int) -> socket.socket:
    family = Family.of(target.address).socket_family
    if target.protocol == "SCTP" and sctp.has_sockets():
        sock = host.socket(family, socket.SOCK_STREAM, socket.IPPROTO_SCTP)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ABORT)
        # Unbound, it would offer the server its other addresses, which nothing translates.
        source = source or _source_for(host, target)
    elif target.protocol == "SCTP":
        sock = host.socket(family, socket.SOCK_RAW, socket.IPPROTO_SCTP)
        make_roomy(sock)  # it also gets the replies to all other probes
    elif target.protocol == "UDP":
        sock = host.socket(family, socket.SOCK_DGRAM)
    else:
        sock = host.socket(family, socket.SOCK_STREAM)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(port))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ABORT)
    sock.setblocking(False)
    if source or port:
        sock.bind((source, port))
    return sock


def _source_for(host: Namespace, target: Target) -> str:
    with host.socket(Family.of(target.address).socket_family, socket.SOCK_DGRAM) as sock:
        sock.connect((target.address, target.port))
        return str(sock.getsockname()[0])
