"""Files for libraries that read nothing else, on a root file system that may be read-only."""

import ctypes
import os
import sys
import tempfile
from typing import IO

_CLOSE_ON_EXEC = 1


def unnamed_file(label: str) -> IO[bytes]:
    """A file with no name, in memory on Linux. It can be opened again as /dev/fd/N."""
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    # Pythons built for an old glibc, such as conda's, have no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "w+b")
