"""Corpora, tries, tables, tokenizers and graphs, built once and memory-mapped.

An entry is a folder of .npy files and a manifest of their checksums. The manifest is written last,
so an entry that was cut short or damaged reads as absent, and is built again. A large file is
read through to check it only if it was written to since, so opening a gigabyte takes no time.

A process holds a lease, which is a file lock, on each entry that it maps. When one is added, the
least recently used of those without a lease are evicted until the cache fits its limit.
"""

import hashlib
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from filelock import FileLock, Timeout

from agpt_core.base.files import write_atomically
from agpt_core.base.machine import cache_limit
from agpt_core.base.mapped import LARGE_BYTES, in_pieces
from agpt_core.base.workspace import Arrays

FORMAT = 2
_MANIFEST = "manifest.json"
_ENTRY_NAME = re.compile(r"[\w-]+-[0-9a-f]{24}")
_leases: WeakValueDictionary[Path, FileLock] = WeakValueDictionary()
_file_leases: set[FileLock] = set()


@dataclass(frozen=True)
class Entry:
    name: str
    size: int
    used: float

    @property
    def kind(self) -> str:
        return self.name.rpartition("-")[0]


def _checksum(array: np.ndarray) -> str:
    running = 0
    for piece in in_pieces(array):
        running = zlib.crc32(piece, running)
    return f"{array.dtype.str} {array.shape} {running}"


def _write_array(path: Path, array: np.ndarray) -> dict[str, Any]:
    """Returns the array's line of the manifest."""
    array = np.ascontiguousarray(array)
    with path.open("wb") as file:
        # Not np.save, whose error on a full disk does not say so.
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        for piece in in_pieces(array):
            file.write(piece)
        if array.nbytes > LARGE_BYTES:  # it will be trusted unread, even after a power cut
            file.flush()
            os.fsync(file.fileno())
    return {"checksum": _checksum(array), "written": path.stat().st_mtime_ns}


def _read_array(path: Path, listed: dict[str, Any], lease: FileLock) -> np.ndarray:
    mapped = np.lib.format.open_memmap(path, "r")
    vars(mapped)["lease"] = lease  # it is released with the last view of the entry's arrays
    array = np.asarray(mapped)
    trusted = array.nbytes > LARGE_BYTES and path.stat().st_mtime_ns == listed["written"]
    if not trusted and _checksum(array) != listed["checksum"]:
        raise ValueError(f"{path} is damaged")
    return array


class Cache:
    def __init__(self, home: Path) -> None:
        self.folder = home / "cache"
        self.scratch = self.folder / "scratch"

    @staticmethod
    def name(kind: str, inputs: Mapping[str, Any]) -> str:
        key = hashlib.sha256(json.dumps([FORMAT, kind, inputs], sort_keys=True).encode())
        return f"{re.sub(r'[^a-zA-Z0-9]+', '-', kind) or 'entry'}-{key.hexdigest()[:24]}"

    def get(self, name: str, build: Callable[[], Arrays]) -> tuple[Arrays, bool]:
        """The arrays, and whether they were there already."""
        with self._lock(name):
            if (arrays := self._read(name)) is not None:
                with suppress(OSError):
                    os.utime(self.folder / name)
                return arrays, True
            self._write(name, build())
            arrays = self._read(name)
            assert arrays is not None
        self._evict(cache_limit())
        return arrays, False

    def file(self, name: str, file_name: str, write: Callable[[Path], None]) -> Path:
        """An entry of one file, which `write` makes atomically. This process keeps its lease."""
        path = self.folder / name / file_name
        with self._lock(name):
            if not path.is_file():
                path.parent.mkdir(exist_ok=True)
                try:
                    write(path)
                except BaseException:
                    shutil.rmtree(path.parent, ignore_errors=True)
                    raise
            with suppress(OSError):
                os.utime(path.parent)
            _file_leases.add(self._lease(name))
        self._evict(cache_limit())
        return path

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.folder / "locks" / name)

    def _lease(self, name: str) -> FileLock:
        """This process's lease: the first free one of NAME.0, NAME.1 and so on."""
        lease = _leases.get(self.folder / name)
        slots = itertools.count()
        while lease is None:
            slot = FileLock(self.folder / "locks" / f"{name}.{next(slots)}", thread_local=False)
            with suppress(Timeout):
                slot.acquire(blocking=False)
                lease = _leases[self.folder / name] = slot
        return lease

    def _read(self, name: str) -> Arrays | None:
        folder = self.folder / name
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            return {
                key: _read_array(folder / f"{number}.npy", manifest[key], self._lease(name))
                for number, key in enumerate(manifest)
            }
        except (OSError, ValueError, EOFError, TypeError, KeyError, SyntaxError):
            return None

    def _write(self, name: str, arrays: Arrays) -> None:
        folder = self.folder / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            manifest = {
                key: _write_array(folder / f"{number}.npy", array)
                for number, (key, array) in enumerate(arrays.items())
            }
            write_atomically(folder / _MANIFEST, json.dumps(manifest).encode())
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def entries(self) -> list[Entry]:
        found = []
        for path in sorted(self.folder.glob("*")):
            if _ENTRY_NAME.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
                try:
                    size = sum(file.stat().st_size for file in path.iterdir())
                    found.append(Entry(path.name, size, path.stat().st_mtime))
                except FileNotFoundError:  # it is being built
                    continue
        return found

    def clear(self) -> list[Entry]:
        """Remove the entries that no process maps or is building, and return them."""
        return [entry for entry in self.entries() if self._remove(entry.name)]

    def _evict(self, limit: int) -> None:
        entries = sorted(self.entries(), key=lambda entry: entry.used)
        excess = sum(entry.size for entry in entries) - limit
        for entry in entries:
            if excess > 0 and self._remove(entry.name):
                excess -= entry.size

    def _remove(self, name: str) -> bool:
        """Leases are taken under the entry's lock, so none can appear meanwhile."""
        try:
            with self._lock(name).acquire(blocking=False):
                for lease in self.folder.glob(f"locks/{name}.*"):
                    FileLock(lease).acquire(blocking=False).lock.release()
                    lease.unlink(missing_ok=True)
                shutil.rmtree(self.folder / name)
        except FileNotFoundError:  # another process was first
            return True
        except (Timeout, PermissionError):  # Windows keeps a file that is mapped
            return False
        return True
