"""A `Source` that reads manifest files and follows edits to them."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from kproxy.core.objects import KINDS, ApiObject, Key, Kind
from kproxy.errors import KproxyError
from kproxy.sources.base import Sink
from kproxy.sources.manifests import files, mirroring
from kproxy.sources.manifests.decoding import Manifest, decode
from kproxy.sources.manifests.files import Version
from kproxy.sources.manifests.mirroring import Endpoints
from kproxy.sources.manifests.workloads import Workloads

log = logging.getLogger(__name__)

# Polling sees through symbolic links, bind mounts and network file systems; inotify does not.
POLL_SECONDS = 0.1
# A large folder is polled less often, so that it never takes more of a core than this.
_POLL_LOAD = 0.02
_EVENTS_PER_TURN = 200

_Objects: TypeAlias = dict[tuple[Kind, Key], ApiObject]


class Manifests(NamedTuple):
    """The objects in some files, and the workloads beside them."""

    objects: list[ApiObject]
    workloads: Workloads


class ManifestSource:
    """A `Source` that reads files, folders or `-`. Of two objects with one name, the later wins."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths

    async def follow(self, sink: Sink) -> None:
        watcher = await asyncio.to_thread(_Watcher, self._paths)
        listed = False
        while True:
            changes = await asyncio.to_thread(watcher.poll)
            for count, ((kind, key), obj) in enumerate((changes or {}).items(), 1):
                if obj is None:
                    sink.delete(kind, key)
                else:
                    sink.update(obj)
                if count % _EVENTS_PER_TURN == 0:
                    await asyncio.sleep(0)
            if changes is not None and not listed:
                listed = True
                for kind in KINDS:
                    sink.listed(kind)
            await asyncio.sleep(max(POLL_SECONDS, watcher.scan_seconds / _POLL_LOAD))


def read_manifests(paths: Sequence[Path]) -> list[ApiObject]:
    return read_with_workloads(paths, "default").objects


def read_with_workloads(paths: Sequence[Path], namespace: str) -> Manifests:
    """Read files and folders once. Objects that name no namespace are put in `namespace`."""
    found = [file for path in paths for file in files.scan(path)]
    if chart := next((file.parent for file in found if file.name == "Chart.yaml"), None):
        raise KproxyError(f"{chart} is a Helm chart; give the output of `helm template` instead")
    contents = [decode(files.read(file), files.origin(file), namespace) for file in found]
    objects = _combine(each.objects for each in contents)
    return Manifests(
        list(objects.values()), Workloads(w for each in contents for w in each.workloads)
    )


def _combine(contents: Iterable[list[Manifest]]) -> _Objects:
    latest = {(type(obj), obj.key): obj for content in contents for obj in content}
    objects = [obj for obj in latest.values() if not isinstance(obj, Endpoints)]
    # A cluster's dump has both Endpoints and EndpointSlices, and the slices say more.
    sliced = set(map(mirroring.owner, objects))
    for obj in latest.values():
        if isinstance(obj, Endpoints) and obj.key not in sliced:
            objects += mirroring.mirror(obj)
    return {(type(obj), obj.key): obj for obj in objects}


class _Watcher:
    """Polls files for changes, and remembers each one's last good objects. Its methods block."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._scans = {path: files.scan(path) for path in paths}
        self._scan_errors: dict[Path, str] = {}
        self._tried: dict[Path, Version] = {}
        self._good: dict[Path, list[Manifest]] = {}
        self._delivered: _Objects | None = None
        self.scan_seconds = 0.0

    def poll(self) -> dict[tuple[Kind, Key], ApiObject | None] | None:
        """The objects that changed, with None for a deleted one.

        The result is None until every file has been read, as a partial list would remove rules.
        """
        before, now = self._versions(), self._rescan()
        # A file that changed since the last poll may still be being written or replaced.
        settled = [f for f, version in now.items() if before.get(f) == version]
        changed = [f for f in settled if self._tried.get(f) != now[f] and self._read(f, now[f])]
        gone = self._tried.keys() - now.keys() - before.keys()
        for file in gone:
            del self._tried[file]
            self._good.pop(file, None)
        if self._delivered is None:
            if now.keys() - self._good.keys():
                return None
        elif not changed and not gone:
            return {}
        # Files that have only just vanished come first, so that they override nothing.
        order = [*(self._good.keys() - now.keys()), *now]
        old, new = self._delivered or {}, _combine(self._good.get(file, []) for file in order)
        self._delivered = new
        updated = {name: obj for name, obj in new.items() if old.get(name) != obj}
        return {**updated, **dict.fromkeys(old.keys() - new.keys())}

    def _versions(self) -> dict[Path, Version]:
        return {file: version for scan in self._scans.values() for file, version in scan.items()}

    def _rescan(self) -> dict[Path, Version]:
        started = time.thread_time()
        for path in self._scans:
            try:
                self._scans[path] = files.scan(path)
                self._scan_errors.pop(path, None)
            except KproxyError as error:
                if self._scan_errors.get(path) != str(error):
                    self._scan_errors[path] = str(error)
                    self._log_error(error)
        self.scan_seconds = time.thread_time() - started
        return self._versions()

    def _read(self, file: Path, version: Version) -> bool:
        self._tried[file] = version
        try:
            data = files.read(file)
            if files.scan(file) != {file: version}:
                return False
            # A shell's `>` leaves the file empty until its command has finished.
            if not data:
                raise KproxyError(
                    f"{files.origin(file)}: empty; write a comment to mean no objects"
                )
            self._good[file] = decode(data, files.origin(file)).objects
        except KproxyError as error:
            self._log_error(error)
            return False
        return True

    def _log_error(self, error: KproxyError) -> None:
        if self._delivered is None:
            log.error("%s (no rules are written until this is fixed)", error)
        else:
            log.error("%s (keeping its last good state)", error)
