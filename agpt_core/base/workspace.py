"""What numerical code may ask of its caller: threads, a cache, and somewhere to report."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]


class Workspace:
    """This one keeps nothing and reports nowhere, which suits a notebook. A run brings its own."""

    def __init__(self, threads: int = 1) -> None:
        self.threads = threads

    def cached(self, kind: str, inputs: Mapping[str, Any], build: Callable[[], Arrays]) -> Arrays:
        """The arrays that `build` makes, perhaps read-only and from an earlier call.

        `inputs` is plain JSON and holds all that they depend on: `digest` of each array, every
        setting, and a version of their layout.
        """
        return build()

    def progress(self, fraction: float, note: str = "") -> None:
        """Report on the current task, about every 100 ms. It raises when the user stops the run."""

    def curve(self, name: str, step: int, value: float) -> None:
        """Add a point to a live curve."""


def digest(array: NDArray[Any]) -> str:
    """A checksum of an array's content, for cache keys."""
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
