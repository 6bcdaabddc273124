"""Reads the ClientIP clients that kube-proxy has pinned, in each of its three modes."""

from base64 import b32encode
from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

from kproxy.core.net import Address, Family, Protocol, format_ip, parse_ip
from kproxy.core.pins import Pin, Reader, StickyPort
from kproxy.core.plan import Frontend
from kproxy.netfilter import recent
from kproxy.netfilter.nft.link import TableLink

_IPVS_CONNECTIONS = Path("/proc/thread-self/net/ip_vs_conn")
_SET_PREFIX, _SET_HASH_LENGTH = "affinity-", 8


def in_recent_lists(sticky: StickyPort) -> Iterator[Pin]:
    """iptables mode has a `recent` list for each endpoint, named like that endpoint's chain."""
    service, port = sticky
    owner = f"{service}:{port.name}" if port.name else str(service)
    for endpoint in sticky.endpoints():
        name = "KUBE-SEP-" + _hash(f"{owner}{port.protocol}{endpoint}")[:16]
        yield from (Pin(age, client, endpoint) for client, age in recent.ages(name).items())


def in_table(link: TableLink) -> Reader:
    """nftables mode has a set for each endpoint. Its name starts with a hash, and may be cut."""
    names = {name[: len(_SET_PREFIX) + _SET_HASH_LENGTH]: name for name in link.sets()}

    def read(sticky: StickyPort) -> Iterator[Pin]:
        service, port = sticky
        for endpoint in sticky.endpoints():
            ip = format_ip(endpoint.ip).replace(":", ".")
            hashed = _hash(f"{service}/{port.protocol}/{port.name}__{ip}/{endpoint.port}")
            if name := names.get(_SET_PREFIX + hashed[:_SET_HASH_LENGTH]):
                for client, lifetime in link.lifetimes(name).items():
                    yield Pin(_age(sticky, lifetime.left / 1000), client, endpoint)

    return read


def in_ipvs(family: Family) -> Reader:
    """IPVS has a persistence template for each client of each virtual server."""
    templates = defaultdict(list)
    for server, template in _ipvs_templates(family):
        templates[server].append(template)
        # A node port has a virtual server on each of the node's addresses.
        templates[Frontend(b"", server.protocol, server.port)].append(template)

    def read(sticky: StickyPort) -> Iterator[Pin]:
        found = [t for each in sticky.port.frontends for t in templates.get(each.frontend, ())]
        endpoints = sticky.endpoints() if found else ()
        return (Pin(_age(sticky, left), ip, real) for ip, real, left in found if real in endpoints)

    return read


def _ipvs_templates(family: Family) -> Iterator[tuple[Frontend, tuple[bytes, Address, int]]]:
    """Each template's virtual server, with its client, real server and the seconds it has left."""
    if not _IPVS_CONNECTIONS.exists():
        return
    with _IPVS_CONNECTIONS.open() as lines:
        for protocol, client, client_port, *fields in map(str.split, lines):
            # A template is a connection from port 0.
            if client_port == "0000" and protocol in Protocol.__members__:
                ip, port, real, real_port, _, left = fields[:6]
                server = Frontend(_ipvs_ip(ip), Protocol[protocol], int(port, 16))
                if len(server.ip) == family.size:
                    endpoint = Address(_ipvs_ip(real), int(real_port, 16))
                    yield server, (_ipvs_ip(client), endpoint, int(left))


def _ipvs_ip(text: str) -> bytes:
    return parse_ip(text) if ":" in text else bytes.fromhex(text)


def _age(sticky: StickyPort, seconds_left: float) -> float:
    return max(sticky.port.affinity_seconds - seconds_left, 0)


def _hash(text: str) -> str:
    return b32encode(sha256(text.encode()).digest()).decode()
