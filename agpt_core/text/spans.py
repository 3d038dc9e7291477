"""Sets of positions in a text, as sorted, disjoint intervals [start, stop)."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Spans = NDArray[np.int64]

NO_SPANS: Spans = np.empty((0, 2), np.int64)


def merged(starts: np.ndarray, stops: np.ndarray) -> Spans:
    if not len(starts):
        return NO_SPANS
    order = np.argsort(starts, kind="stable")
    starts = starts[order]
    furthest = np.maximum.accumulate(stops[order])
    gaps = np.flatnonzero(starts[1:] > furthest[:-1])
    return np.column_stack((starts[np.r_[0, gaps + 1]], furthest[np.r_[gaps, -1]]))


def union(sets: Iterable[Spans]) -> Spans:
    rows = np.concatenate([NO_SPANS, *sets])
    return merged(rows[:, 0], rows[:, 1])


def holds(spans: Spans, positions: np.ndarray) -> NDArray[np.bool_]:
    return np.searchsorted(spans.reshape(-1), positions, side="right") % 2 == 1


def covers(spans: Spans, starts: np.ndarray, stops: np.ndarray) -> NDArray[np.bool_]:
    """For each range, whether all of it is in the set."""
    edges = spans.reshape(-1)
    passed = np.searchsorted(edges, starts, side="right")
    return (passed % 2 == 1) & (passed == np.searchsorted(edges, stops))


def overlaps(spans: Spans, starts: np.ndarray, stops: np.ndarray) -> NDArray[np.bool_]:
    """For each range, whether any of it is in the set."""
    return np.searchsorted(spans[:, 1], starts, side="right") < np.searchsorted(spans[:, 0], stops)


def clipped(spans: Spans, bounds: range) -> Spans:
    first = np.searchsorted(spans[:, 1], bounds.start, side="right")
    last = np.searchsorted(spans[:, 0], bounds.stop)
    return spans[first:last].clip(bounds.start, bounds.stop) if bounds else NO_SPANS


def length(spans: Spans) -> int:
    return int((spans[:, 1] - spans[:, 0]).sum())


def as_mask(spans: Spans, bounds: range) -> NDArray[np.bool_]:
    """For each position in `bounds`, whether it is in the set."""
    edges = np.r_[bounds.start, clipped(spans, bounds).reshape(-1), bounds.stop]
    return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))


def from_mask(mask: NDArray[np.bool_], start: int) -> Spans:
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2) + start
