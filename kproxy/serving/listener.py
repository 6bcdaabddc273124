"""Listening TCP sockets on the event loop.

asyncio's own servers accept clients before anyone can count them against the limit on files, and
take several turns of the loop to reach a client's first byte.
"""

import asyncio
import errno
import os
import socket
from collections.abc import Callable
from typing import TypeAlias

from kproxy.core.net import Address, Family, format_ip
from kproxy.serving.files import FileBudget

# Binding is retried this often. In a takeover kube-proxy holds the ports until it stops, and load
# balancers keep probing them.
BIND_RETRY_SECONDS = 1
# This limit leaves the loop time for other work during a flood of clients.
_ACCEPTS_PER_TURN = 16
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_EXHAUSTED_PAUSE_SECONDS = 0.1

# An acceptor is given a client's socket, which it has to close, and the port that it came to.
Acceptor: TypeAlias = Callable[[socket.socket, int], None]


class Listener:
    """A socket that listens until it is closed.

    Making one raises `OSError` if the address cannot be bound, or if `files` has none left.
    With `both_families`, a wildcard address stands for both wildcards.
    """

    def __init__(
        self,
        address: Address,
        acceptor: Acceptor,
        files: FileBudget | None = None,
        *,
        both_families: bool = False,
    ) -> None:
        self._port, self._acceptor, self._files = address.port, acceptor, files or FileBudget(1)
        self._files.take()
        try:
            self._socket = _bind(address, both_families=both_families)
        except OSError:
            self._files.release()
            raise
        self._socket.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._watch()

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        self._files.release()

    def _watch(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                client, _ = self._socket.accept()
            except OSError as error:
                if error.errno in _EXHAUSTED:
                    # The client stays in the queue, and would wake the loop without end.
                    self._loop.remove_reader(self._socket.fileno())
                    self._pause = self._loop.call_later(_EXHAUSTED_PAUSE_SECONDS, self._watch)
                return
            self._acceptor(client, self._port)


def cause(error: OSError) -> str:
    """Why a bind failed, without the address that Python appends."""
    return os.strerror(error.errno) if error.errno else str(error)


def _bind(address: Address, *, both_families: bool) -> socket.socket:
    if both_families and not any(address.ip) and socket.has_dualstack_ipv6():
        wildcard = ("::", address.port)
        return socket.create_server(wildcard, family=socket.AF_INET6, dualstack_ipv6=True)
    family = Family.of(address.ip).socket_family
    return socket.create_server((format_ip(address.ip), address.port), family=family)
