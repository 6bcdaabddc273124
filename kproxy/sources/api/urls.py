"""The parts of an API server's address."""

import re
from typing import NamedTuple, Self
from urllib.parse import quote, urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}


class ServerUrl(NamedTuple):
    """An http or https URL in ASCII, without a user, a query or a final slash."""

    scheme: str
    host: str
    port: int
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse an http or https URL, or raise `ValueError`."""
        url = urlsplit(text)
        if url.scheme not in _DEFAULT_PORTS or url.port == 0:
            raise ValueError(text)
        port = url.port or _DEFAULT_PORTS[url.scheme]
        return cls(
            url.scheme, ascii_host(url.hostname or ""), port, quote_path(url.path).rstrip("/")
        )

    @property
    def host_and_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        return self.host_and_port.removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"


def ascii_host(host: str) -> str:
    """A host's name or address in ASCII. It raises `ValueError` for anything else."""
    host = host if host.isascii() else host.encode("idna").decode()
    if not re.fullmatch(r"[\w.:%-]+", host):
        raise ValueError(f"{host!r} is not a host")
    return host


def quote_path(path: str) -> str:
    """Escape what a path may not hold, and leave what is escaped already."""
    return quote(path, safe="/%:@!$&'()*+,;=", errors="replace")
