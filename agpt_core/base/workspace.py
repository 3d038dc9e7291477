"""What numerical code gets from its caller: threads, a cache, and progress reporting."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agpt_core.base.mapped import Spool, in_pieces

Arrays = Mapping[str, NDArray[Any]]


class Workspace:
    """Threads, a cache and progress reporting, for any function that takes a `workspace`.

    This base class caches nothing and reports nowhere, which suits a notebook. A run passes a
    subclass that uses the store's cache and feeds the TUI.

    Args:
        threads: How many threads the function may use.

    Example:
        corpus = load_corpus(CorpusOptions(source="book.txt"), Workspace(threads=4))
    """

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads
        self.scratch: Path | None = None
        """The folder for large arrays under construction. None means the system's temp folder."""

    def cached(self, kind: str, inputs: Mapping[str, Any], build: Callable[[], Arrays]) -> Arrays:
        """Return the result of `build`, from the cache if possible. It may be read-only.

        Args:
            kind: A name for this type of entry, as `agpt cache` lists it.
            inputs: The cache key, as plain JSON: every setting that the result depends on, and
                the `digest` of every array. The code's fingerprint is added for you.
            build: Computes the arrays, by name.

        Example:
            key = {"tokens": digest(tokens)}
            arrays = workspace.cached("unigram", key, lambda: {"counts": np.bincount(tokens)})
        """
        return build()

    def spool(self, dtype: DTypeLike) -> Spool:
        """An append-only array, which need not fit in memory."""
        if self.scratch:
            self.scratch.mkdir(parents=True, exist_ok=True)
        return Spool(dtype, self.scratch)

    def progress(self, fraction: float, note: str = "") -> None:
        """Report progress from 0 to 1, about every 100 ms. Raises if the user stops the run."""

    def curve(self, name: str, step: int, value: float) -> None:
        """Add the point `(step, value)` to the run's live curve `name`."""


def digest(array: NDArray[Any]) -> str:
    """A checksum of an array's content, for cache keys."""
    hasher = hashlib.sha256()
    for piece in in_pieces(array):
        hasher.update(piece)
    return hasher.hexdigest()


def json_array(value: Any) -> NDArray[np.uint8]:
    """JSON encoded as a byte array, so that it can be cached with other arrays."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def json_value(array: NDArray[np.uint8]) -> Any:
    return json.loads(array.tobytes())
