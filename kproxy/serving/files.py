"""Divides up the process's limit on open files, so that servers cannot use those a sync needs."""

import errno
import os
import resource
from functools import cache

# These files are kept for everything but serving: the event loop, the API server, netlink, and
# the pipes to iptables.
RESERVED = 96


class FileBudget:
    """A number of files that may still be opened. Only the event loop uses it."""

    def __init__(self, files: int) -> None:
        self._size = self._left = files

    def take(self, files: int = 1) -> None:
        """Take files from the budget, or raise EMFILE, as the kernel would, if too few are left."""
        if files > self._left:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self._left -= files

    def release(self, files: int = 1) -> None:
        self._left += files

    def reserve(self, share: float, *, most: int | None = None) -> int:
        """Take a fraction of the original budget for good, and return that number of files."""
        files = int(share * self._size)
        files = files if most is None else min(files, most)
        self._left -= files
        return files


@cache
def spare() -> FileBudget:
    """The budget for serving. Servers reserve shares for clients, and listeners use the rest."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return FileBudget(max(limit - RESERVED, 0))
