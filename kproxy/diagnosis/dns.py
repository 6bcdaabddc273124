"""Builds a DNS query that tests a server, and checks the answer."""

import ipaddress
import struct

PORT = 53

_ID, _RECURSE, _IS_ANSWER = 0x6B70, 0x0100, 0x8000
_PTR, _INTERNET = 12, 1
_HEADER = struct.Struct("!HHH6x")
# NXDOMAIN is not listed, as a server that answers it is working.
ERRORS = {1: "FORMERR", 2: "SERVFAIL", 4: "NOTIMP", 5: "REFUSED"}


def query(server: bytes) -> bytes:
    """A reverse query for the server's address, which works whatever the cluster domain is."""
    labels = ipaddress.ip_address(server).reverse_pointer.encode().split(b".")
    name = b"".join(bytes([len(label)]) + label for label in labels)
    return _HEADER.pack(_ID, _RECURSE, 1) + name + struct.pack("!xHH", _PTR, _INTERNET)


def problem(answer: bytes) -> str:
    """What is wrong with an answer to `query`; empty if nothing is."""
    identifier, flags, _ = _HEADER.unpack_from(answer.ljust(_HEADER.size, b"\0"))
    if identifier != _ID or not flags & _IS_ANSWER:
        return "something that is not DNS"
    return ERRORS.get(flags & 0xF, "")
