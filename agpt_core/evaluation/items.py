"""A score's values by item, for data that a model may be unable to read in part."""

import base64
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from agpt_core.base.arrays import Doubles

_MAX_BYTES = 40_000_000  # a bundle's items could unpack to any size


@dataclass(frozen=True, eq=False)
class Items:
    """Values in strata, such as pairs in paradigms. Their score is the mean of the strata's means.

    Args:
        source: What the data is called, for titles.
        strata: By name, how many items in a row each has.
        values: One for each item, and NaN for one that is left out.

    Example:
        >>> Items("mine", {"tense": 3, "number": 1}, np.array([1, 0, np.nan, 1])).means()
        {'tense': 0.5, 'number': 1.0}
    """

    source: str
    strata: Mapping[str, int]
    values: Doubles

    @property
    def is_scored(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @property
    def left_out(self) -> int:
        return int(np.isnan(self.values).sum())

    def by_stratum(self) -> dict[str, Doubles]:
        """Each one's values, less those left out."""
        parts = np.split(self.values, np.cumsum(list(self.strata.values()))[:-1])
        return {name: part[~np.isnan(part)] for name, part in zip(self.strata, parts, strict=True)}

    def means(self) -> dict[str, float]:
        """Of the strata that have an item left."""
        return {name: float(part.mean()) for name, part in self.by_stratum().items() if len(part)}

    @property
    def mean(self) -> float:
        return float(np.mean(list(self.means().values())))

    def weights(self) -> Doubles:
        """For each scored item, such that every stratum weighs the same."""
        counts = [len(part) for part in self.by_stratum().values() if len(part)]
        return np.repeat(1 / np.array(counts), counts)

    def to_json(self) -> dict[str, Any]:
        """The values are packed, as there may be tens of thousands in a run's row."""
        packed = zlib.compress(self.values.astype("<f4").tobytes())
        return {
            "source": self.source,
            "strata": [list(stratum) for stratum in self.strata.items()],
            "means": self.means(),
            "left_out": self.left_out,
            "items": base64.b64encode(packed).decode(),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Raises ValueError unless there is one value for each item."""
        strata = dict(stored["strata"])
        packed = base64.b64decode(stored["items"])
        values = np.frombuffer(zlib.decompressobj().decompress(packed, _MAX_BYTES), "<f4")
        if len(values) != sum(strata.values()):
            raise ValueError("its items and its strata differ in number")
        return cls(stored["source"], strata, values.astype(np.float64))
