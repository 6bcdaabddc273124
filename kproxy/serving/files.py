"""Shares the process's limit on open files, so that no port or client can take those of a sync."""

import errno
import os
import resource
from functools import cache

# These files are kept for everything but serving: the event loop, the API server, netlink, and
# the pipes to iptables.
RESERVED = 96


class Allowance:
    """A number of files that may still be opened. Only the event loop uses it."""

    def __init__(self, files: int) -> None:
        self._size = self._left = files

    def take(self, files: int = 1) -> None:
        """Raises `OSError` as the kernel would, if there are not that many."""
        if files > self._left:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self._left -= files

    def give_back(self, files: int = 1) -> None:
        self._left += files

    def reserve(self, share: float, *, most: int | None = None) -> int:
        """Take a fraction of the original allowance permanently, and return that many files."""
        files = int(share * self._size)
        files = files if most is None else min(files, most)
        self._left -= files
        return files


@cache
def spare() -> Allowance:
    """The files beyond the reserve. Clients have shares, and Services' ports get what is left."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return Allowance(max(limit - RESERVED, 0))
