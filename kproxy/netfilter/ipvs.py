"""Reads and edits the kernel's IP virtual servers, in the namespace of the calling thread."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kproxy.core.net import Address, Protocol, format_ip, parse_ip
from kproxy.core.plan import Frontend
from kproxy.host import iproute

_TABLE = Path("/proc/thread-self/net/ip_vs")
_MASQUERADE = 0


class RealServer(NamedTuple):
    address: Address
    # With 0 it only keeps the connections that it has.
    weight: int
    # Those that IPVS remembers: open ones, and ended or silent ones until they time out.
    connections: int


def is_loaded() -> bool:
    return _TABLE.exists()


def virtual_servers() -> dict[Frontend, list[RealServer]]:
    """Those of TCP, UDP and SCTP, so none that matches on a firewall mark. This loads no module."""

    # Not /proc/net/ip_vs, which skips servers when another network namespace has some too.
    def run(pyroute2: Any) -> dict[Frontend, list[RealServer]]:
        with pyroute2.IPVS() as ipvs:
            listed = [message.get("IPVS_CMD_ATTR_SERVICE") for message in ipvs.service("dump")]
            return {
                server: list(map(_real, ipvs.dest("dump", _service(pyroute2, server))))
                for server in filter(None, map(_virtual, listed))
            }

    return iproute.call(run) if is_loaded() else {}


def delete(servers: Iterable[Frontend]) -> None:
    def run(pyroute2: Any) -> None:
        with pyroute2.IPVS() as ipvs:
            for server in servers:
                ipvs.service("del", _service(pyroute2, server))

    iproute.call(run)


def quiesce(reals: Iterable[tuple[Frontend, Address]]) -> None:
    """Give these real servers, of the NAT kind, the weight 0."""

    def run(pyroute2: Any) -> None:
        with pyroute2.IPVS() as ipvs:
            for server, real in reals:
                dest = pyroute2.IPVSDest(
                    addr=format_ip(real.ip), port=real.port, weight=0, fwd_method=_MASQUERADE
                )
                ipvs.dest("set", _service(pyroute2, server), dest)

    iproute.call(run)


def _service(pyroute2: Any, server: Frontend) -> Any:
    return pyroute2.IPVSService(
        addr=format_ip(server.ip), port=server.port, protocol=server.protocol.value
    )


def _virtual(service: Any) -> Frontend | None:
    protocol, ip, port = (service.get(f"IPVS_SVC_ATTR_{n}") for n in ("PROTOCOL", "ADDR", "PORT"))
    return Frontend(parse_ip(ip), Protocol(protocol), port) if protocol in set(Protocol) else None


def _real(message: Any) -> RealServer:
    dest = message.get("IPVS_CMD_ATTR_DEST")
    names = ("ADDR", "PORT", "WEIGHT", "ACTIVE_CONNS", "INACT_CONNS")
    ip, port, weight, active, inactive = (dest.get(f"IPVS_DEST_ATTR_{name}") for name in names)
    return RealServer(Address(parse_ip(ip), port), weight, active + inactive)
