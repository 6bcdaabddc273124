"""Finding manifest files, and telling when they have changed."""

import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from kproxy.documents import MAX_BYTES
from kproxy.errors import KproxyError

STDIN = Path("-")
_SUFFIXES = (".yaml", ".yml", ".json")
# A kustomization lies among manifests but may have no `kind`, so it is skipped by name.
_KUSTOMIZATION = "kustomization."

# A file's version differs after any write, rename or swap of a symbolic link.
Version: TypeAlias = tuple[int, ...]


def scan(path: Path) -> dict[Path, Version]:
    """The file itself, or the manifests under a folder in order of name."""
    try:
        if path != STDIN and path.is_dir():
            return dict(_walk(path, set()))
        return {path: version(path)}
    except OSError as error:
        raise _unreadable(error.filename or path, error) from None


def kustomizations(path: Path) -> list[Path]:
    """The folders at or under this path whose kustomization `scan` passes over."""
    found = path.rglob(f"{_KUSTOMIZATION}*") if path != STDIN and path.is_dir() else ()
    return sorted({file.parent for file in found})


def version(path: Path) -> Version:
    status = None if path == STDIN else path.stat()
    if status is None or not stat.S_ISREG(status.st_mode):
        # A pipe can be read only once, so its version never changes.
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read(path: Path) -> bytes:
    """The file's content, or just enough of it to show that it is too large."""
    try:
        if path == STDIN:
            return sys.stdin.buffer.read(MAX_BYTES + 1)
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _unreadable(path, error) from None


def origin(path: Path) -> str:
    return "<stdin>" if path == STDIN else str(path)


def _walk(folder: Path, visited: set[Path]) -> Iterator[tuple[Path, Version]]:
    # Links may lead back to a folder above.
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    with os.scandir(folder) as listing:
        # Hidden entries are editors' scratch files, and a ConfigMap volume's `..data`.
        entries = sorted((e for e in listing if not e.name.startswith(".")), key=lambda e: e.name)
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(_KUSTOMIZATION):
            continue
        if entry.is_dir():
            yield from _walk(path, visited)
        elif entry.name.lower().endswith(_SUFFIXES) and entry.is_file():
            yield path, version(path)


def _unreadable(path: Path | str, error: OSError) -> KproxyError:
    return KproxyError(f"cannot read {path}: {error.strerror}")
