"""Arrays that may be larger than a run's memory: written in chunks, and read through mmap."""

import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

LARGE_BYTES = 1 << 25
"""An array up to this size stays in memory."""


def release(array: NDArray[Any]) -> None:
    """Drop a large read-only map's pages from resident memory. They reload when next read."""
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if not isinstance(owner, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED"):
        return
    if len(owner) > LARGE_BYTES and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)


def in_pieces(array: NDArray[Any]) -> Iterator[memoryview]:
    """An array's bytes in chunks. Of a memory map, only one chunk is resident at a time."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    for start in range(0, len(content), LARGE_BYTES):
        yield content[start : start + LARGE_BYTES].data
        release(content)


class Spool:
    """An append-only array, which spills to a temporary file in `folder` once it is large."""

    def __init__(self, dtype: DTypeLike, folder: Path | None = None) -> None:
        self.dtype = np.dtype(dtype)
        self.folder = folder
        self._size = 0
        self._buffer = bytearray()
        self._file: Any = None

    def __len__(self) -> int:
        return self._size // self.dtype.itemsize

    def append(self, content: NDArray[Any] | bytes) -> None:
        if isinstance(content, np.ndarray):
            content = content.astype(self.dtype, copy=False).tobytes()
        self._size += len(content)
        self._buffer += content
        if len(self._buffer) > LARGE_BYTES:
            self._spill()

    def _spill(self) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115 (`finish` closes it)
        self._file.write(self._buffer)
        self._buffer = bytearray()

    def finish(self) -> NDArray[Any]:
        if self._file is None:
            return np.frombuffer(self._buffer, self.dtype)
        self._spill()
        with self._file as file:
            file.flush()
            return np.asarray(np.memmap(file, self.dtype, "r"))
