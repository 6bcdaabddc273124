"""Probes endpoints directly, to find whether anything answers at their addresses."""

import errno
import selectors
import socket
import struct
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack

from kproxy.core.net import Address, Family, format_ip

# The most that one call probes, and the most SYNs that it sends.
MAX_ADDRESSES = 1024
_MAX_SYNS = 2048

# Some probes go to this port, where nothing is likely to listen. A reset from it shows that the pod
# is alive, even if its own port is overloaded or is UDP.
_DISCARD_PORT = 9
# This many attempts get through on a path that loses one packet in twenty. An address that has
# answered gets no more.
_ATTEMPTS, _ATTEMPT_GAP_SECONDS = 6, 0.04
_ANSWERS = (0, errno.ECONNREFUSED, errno.ECONNRESET)
# These errors are this node's own, and say nothing about the endpoint.
_LOCAL_ERRORS = (errno.EADDRNOTAVAIL, errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def probe(
    targets: Collection[Address], seconds: float, stop: threading.Event
) -> dict[bytes, float]:
    """Open TCP connections and send nothing; return how long each address took to answer.

    A refusal is an answer. This blocks, and raises `OSError` if this node cannot send the probes.
    """
    attempts = min(_ATTEMPTS, _MAX_SYNS // max(len(targets), 1))
    answered: dict[bytes, float] = {}
    start = time.monotonic()
    with ExitStack() as sockets, selectors.DefaultSelector() as selector:
        for attempt in range(attempts):
            for target in targets:
                if target.ip not in answered:
                    port = _DISCARD_PORT if attempt % 3 == 1 else target.port
                    connecting = sockets.enter_context(_socket(target.ip))
                    result = connecting.connect_ex((format_ip(target.ip), port))
                    if result in _LOCAL_ERRORS:
                        raise OSError(result, errno.errorcode[result])
                    if result == errno.EINPROGRESS or result in _ANSWERS:
                        sent = target.ip, time.monotonic()
                        selector.register(connecting, selectors.EVENT_WRITE, sent)
            is_last = attempt == attempts - 1
            until = start + seconds if is_last else time.monotonic() + _ATTEMPT_GAP_SECONDS
            while len(answered) < len(targets) and not stop.is_set():
                left = until - time.monotonic()
                for key, _ in selector.select(min(left, _ATTEMPT_GAP_SECONDS)):
                    selector.unregister(key.fileobj)
                    _note(key, answered)
                if left <= 0:
                    break
        # An ICMP error that arrives during connect() does not wake the selector, so read each
        # socket.
        for key in selector.get_map().values():
            _note(key, answered, pending=True)
    return answered


def _socket(ip: bytes) -> socket.socket:
    made = socket.socket(Family.of(ip).socket_family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    return made


def _note(key: selectors.SelectorKey, answered: dict[bytes, float], pending: bool = False) -> None:
    assert isinstance(key.fileobj, socket.socket)
    (ip, sent), result = key.data, key.fileobj.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if result in _ANSWERS and (result or not pending):
        answered.setdefault(ip, 0 if pending else time.monotonic() - sent)
