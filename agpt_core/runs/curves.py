"""A run's curves as arrays: reading, caching, smoothing, downsampling and averaging them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Doubles
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Run

POINTS = np.dtype([("step", "<u4"), ("value", "<f4"), ("seconds", "<f4")])
Curve = NDArray[np.void]
Line = tuple[Doubles, Doubles]


class Curves:
    """Reads a run's curves from the store. Each `read` fetches only the new points.

    Args:
        store: The store that holds the run.
        run_id: The run's id.

    Example:
        train = Curves(Store(), "quickstart-1.1").read()["train"]
        print(train["step"], train["value"], train["seconds"])
    """

    def __init__(self, store: Store, run_id: str) -> None:
        self.store = store
        self.run_id = run_id
        self._reset()

    def _reset(self) -> None:
        self._packed: dict[str, bytes] = {}
        self._last_chunk = 0
        self._chunk_count = 0

    def read(self) -> dict[str, Curve]:
        if self.store.chunk_count(self.run_id, self._last_chunk) != self._chunk_count:
            self._reset()  # a resume has rewound a curve
        added: dict[str, list[bytes]] = {}
        for chunk in self.store.curve_chunks(self.run_id, self._last_chunk):
            added.setdefault(chunk.curve, []).append(chunk.points)
            self._last_chunk = chunk.number
            self._chunk_count += 1
        for name, parts in added.items():
            self._packed[name] = b"".join([self._packed.get(name, b""), *parts])
        return {name: np.frombuffer(packed, POINTS) for name, packed in self._packed.items()}


@dataclass
class _CachedRun:
    reader: Curves
    revision: int = -1
    curves: dict[str, Curve] = field(default_factory=dict)
    lines: dict[str, tuple[object, Line]] = field(default_factory=dict)

    def memoized(self, name: str, key: object, make: Callable[[], Line]) -> Line:
        lines = self.lines
        if name not in lines or lines[name][0] != key:
            lines[name] = key, make()
        return lines[name][1]


class CurveCache:
    """The curves of several runs, read and smoothed again only when a run changes. Thread-safe."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._runs: dict[str, _CachedRun] = {}
        self._lock = threading.Lock()

    def _cached(self, run: Run) -> _CachedRun:
        with self._lock:
            cached = self._runs.setdefault(run.id, _CachedRun(Curves(self.store, run.id)))
            if cached.revision < run.revision:
                cached.curves = cached.reader.read()
                cached.revision = run.revision
                cached.lines = {}
            return cached

    def curves(self, run: Run) -> dict[str, Curve]:
        return self._cached(run).curves

    def line(
        self,
        run: Run,
        name: str,
        x_axis: str,
        weight: float,
        x_range: tuple[float, float],
        buckets: int,
        log_x: bool,
    ) -> Line:
        """One curve, smoothed by `weight`, cut to `x_range` and thinned to `buckets`."""
        cached = self._cached(run)

        def smoothed() -> Line:
            curve = cached.curves[name]
            return x_values(run, curve, x_axis), smooth(curve["value"], weight)

        x, y = cached.memoized(f"smoothed {name}", (x_axis, weight), smoothed)
        first, last = int(x.searchsorted(x_range[0])), int(x.searchsorted(x_range[1], "right"))
        part = slice(max(0, first - 1), last + 1)
        key = x_axis, weight, log_x, part, buckets
        return cached.memoized(
            f"thinned {name}", key, lambda: thin(x[part], y[part], buckets, log_x=log_x)
        )

    def keep_only(self, ids: Iterable[str]) -> None:
        with self._lock:
            self._runs = {id_: self._runs[id_] for id_ in ids if id_ in self._runs}


def x_values(run: Run, curve: Curve, axis: str) -> Doubles:
    scale = (run.metrics.tokens_per_step or 1) if axis == "tokens" else 1
    return np.multiply(curve["seconds" if axis == "seconds" else "step"], scale, dtype=np.float64)


def mean_line(lines: Sequence[Line]) -> Line:
    """The mean at each x, over the lines that reach it."""
    if len(lines) == 1:
        return lines[0]
    x = max((x for x, _ in lines), key=lambda x: x[-1])
    return x, np.nanmean([np.interp(x, *line, right=np.nan) for line in lines], axis=0)


def difference(line: Line, baseline: Line) -> Line:
    """`line` minus `baseline`, over the span of x that both cover."""
    x = np.union1d(line[0], baseline[0])
    x = x[(x >= max(line[0][0], baseline[0][0])) & (x <= min(line[0][-1], baseline[0][-1]))]
    return x, np.interp(x, *line) - np.interp(x, *baseline)


def probe_label(run: Run) -> str:
    """The text that its `PROBE_CURVE` samples."""
    return "validation" if run.config.protocol == "validation" else "held-out"


def smoothing_weight(points: float) -> float:
    """The weight for `smooth` that averages over about 2% of this many points."""
    # In powers of two, so that a growing curve's shape seldom shifts.
    span = 1 << int(points / 50).bit_length()
    return 1 - 1 / span


def smooth(values: NDArray[np.floating], weight: float) -> Doubles:
    """A debiased exponential moving average, with decay `weight`."""
    if weight <= 0 or len(values) == 0:
        return values.astype(np.float64)
    # In blocks short enough that weight^-n stays finite, the recurrence is a cumulative sum.
    size = int(min(len(values), max(1, 200 / -np.log(weight))))
    blocks = np.zeros((-(-len(values) // size), size))
    blocks.reshape(-1)[: len(values)] = values
    powers = weight ** np.arange(size)
    blocks /= powers
    np.cumsum(blocks, axis=1, out=blocks)
    # Whatever lies before the previous block has faded by e^-200.
    blocks[1:] += (blocks[:-1, -1] * (powers[-1] * weight))[:, None]
    blocks *= powers * (1 - weight)
    blocks[0] /= 1 - powers * weight
    return blocks.reshape(-1)[: len(values)]


def thin(
    x: NDArray[np.number], y: Doubles, buckets: int, *, log_x: bool = False
) -> tuple[Doubles, Doubles]:
    """Min-max downsampling: keep both ends, and the extremes of each of `buckets` spans of x."""
    if len(x) <= 2 * buckets:
        return x.astype(np.float64), y
    space = np.geomspace if log_x and x[0] > 0 else np.linspace
    cuts = np.unique(x.searchsorted(space(x[0], x[-1], buckets + 1)[:-1].astype(x.dtype)))
    kept = [0, len(x) - 1]
    for start, stop in zip(cuts.tolist(), [*cuts[1:].tolist(), len(x)], strict=True):
        kept += [start + int(y[start:stop].argmin()), start + int(y[start:stop].argmax())]
    index = np.unique(kept)
    return x[index].astype(np.float64), y[index]
