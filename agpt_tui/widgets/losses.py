"""From stored curves to the loss plot: axes, smoothing, means over seeds, zoom and the cursor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from agpt_core.base.arrays import Doubles
from agpt_core.runs.curves import Curve, Curves, smooth, thin
from agpt_core.runs.records import Run
from agpt_core.runs.reports import run_label
from agpt_core.runs.store import Store
from agpt_tui.widgets.canvas import Axis, Plot, Series, short_number
from agpt_tui.widgets.palette import Look, faint, group_key

X_AXES = ("step", "tokens", "seconds")
SMOOTHINGS = (None, 0.0, 0.6, 0.9, 0.97, 0.99, 0.999)
MOST_RUNS = 48
Line = tuple[Doubles, Doubles]


@dataclass(frozen=True)
class View:
    smoothing: float | None = None
    """Unset, it follows the length of what shows."""
    x_axis: str = "step"
    log_x: bool = False
    log_y: bool = False
    means: bool = False
    window: tuple[float, float] = (0.0, 1.0)
    """The share of the x axis that shows."""
    cursor: float | None = None
    """As a share of the window."""

    def zoomed(self, factor: float) -> "View":
        start, stop = self.window
        pivot = 1.0 if self.cursor is None else self.cursor
        size = min(1.0, max(1e-5, (stop - start) * factor))
        start = min(max(start + pivot * (stop - start - size), 0.0), 1 - size)
        return replace(self, window=(start, start + size))

    def cursor_moved(self, step: float) -> "View":
        """At an edge, the window pans instead."""
        (start, stop), wanted = self.window, 1.0 if self.cursor is None else self.cursor + step
        cursor = min(max(wanted, 0.0), 1.0)
        shift = min(max((wanted - cursor) * (stop - start), -start), 1 - stop)
        return replace(self, cursor=cursor, window=(start + shift, stop + shift))


class CurveCache:
    """The curves of the runs on show. A run that has not changed costs nothing to draw again."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._read: dict[str, tuple[int, Curves, dict[str, Curve]]] = {}
        self._derived: dict[tuple[str, str], tuple[object, Line]] = {}

    def curves(self, run: Run) -> dict[str, Curve]:
        revision, reader, curves = self._read.get(run.id) or (-1, Curves(self.store, run.id), {})
        if revision != run.revision:
            curves = reader.read()
            self._read[run.id] = run.revision, reader, curves
        return curves

    def derived(self, run: Run, name: str, inputs: object, make: Callable[[], Line]) -> Line:
        known = self._derived.get((run.id, name))
        if not known or known[0] != (run.revision, inputs):
            known = self._derived[run.id, name] = (run.revision, inputs), make()
        return known[1]

    def keep_only(self, runs: Sequence[Run]) -> None:
        ids = {run.id for run in runs}
        self._read = {key: value for key, value in self._read.items() if key in ids}
        self._derived = {key: value for key, value in self._derived.items() if key[0] in ids}


def _x_values(run: Run, curve: Curve, axis: str) -> Doubles:
    scale = run.metrics.get("tokens_per_step", 1) if axis == "tokens" else 1
    return np.multiply(curve["seconds" if axis == "seconds" else "step"], scale, dtype=np.float64)


def _mean(lines: Sequence[Line]) -> Line:
    """At each x, over the runs that have come that far."""
    x = max((x for x, _ in lines), key=lambda x: x[-1])
    return x, np.nanmean([np.interp(x, *line, right=np.nan) for line in lines], axis=0)


def loss_plot(
    cache: CurveCache,
    runs: Sequence[Run],
    chosen: Run | None,
    looks: dict[tuple[str, str, str], Look],
    view: View,
    width: int,
    dark: bool,
) -> Plot:
    started = [run for run in runs if run.attempt]
    runs = sorted(started, key=lambda run: (run is chosen, run.is_active, run.number))[-MOST_RUNS:]
    cache.keep_only(runs)
    # A bridge has a curve of its own, which shows until its run's model begins to train.
    name = (
        "bridge"
        if chosen and {"bridge", "train"} & cache.curves(chosen).keys() == {"bridge"}
        else "train"
    )
    runs = [run for run in runs if name in cache.curves(run)]
    if not runs:
        return Plot(empty="Loss curves appear here once a run trains.")

    steps = max(len(cache.curves(run)[name]) for run in runs) * (view.window[1] - view.window[0])
    # In powers of two, so that a growing curve's shape seldom shifts.
    weight = (
        1 - 1 / (1 << int(steps / 50).bit_length()) if view.smoothing is None else view.smoothing
    )

    def smoothed(run: Run) -> Line:
        curve, inputs = cache.curves(run)[name], (name, view.x_axis, weight)
        return cache.derived(
            run,
            "smoothed",
            inputs,
            lambda: (_x_values(run, curve, view.x_axis), smooth(curve["value"], weight)),
        )

    whole = Axis(
        (min(smoothed(r)[0][0] for r in runs) * view.log_x, max(smoothed(r)[0][-1] for r in runs)),
        view.log_x,
    )
    low, high = map(whole.value, view.window)

    def visible(run: Run) -> Line:
        x, y = smoothed(run)
        part = slice(max(0, int(x.searchsorted(low)) - 1), int(x.searchsorted(high, "right")) + 1)
        inputs = name, view.x_axis, weight, view.log_x, part, width
        return cache.derived(
            run, "visible", inputs, lambda: thin(x[part], y[part], 2 * width, log_x=view.log_x)
        )

    def heldout(run: Run) -> list[Line]:
        curve = cache.curves(run).get("heldout") if name == "train" else None
        return (
            []
            if curve is None
            else [(_x_values(run, curve, view.x_axis), curve["value"].astype(float))]
        )

    groups: dict[tuple[str, str, str], list[Run]] = {key: [] for key in looks}
    for run in runs:
        groups[group_key(run)].append(run)
    cursor = None if view.cursor is None else Axis((low, high), view.log_x).value(view.cursor)
    series: list[tuple[bool, Series]] = []
    legend = [] if cursor is None else [("│", f"{view.x_axis} {short_number(cursor)}:", "")]
    several = len({run.experiment for run in runs}) > 1
    for key, members in ((key, members) for key, members in groups.items() if members):
        for bundle in [members] if view.means else [[run] for run in members]:
            lit = chosen not in runs or chosen in bundle or several
            colour = looks[key].colour if lit else faint(dark)
            line = (
                _mean([visible(run) for run in bundle]) if len(bundle) > 1 else visible(bundle[0])
            )
            series.append((lit, Series(*line, colour)))
        read = [chosen] if chosen in members and not view.means else members
        # Marks for every seed would bury the lines, so an arm has one set, thinned when cramped.
        held = [points for run in read for points in heldout(run)]
        x, y = _mean(held) if held else (line[0][-1:], line[1][-1:])
        kept = slice(None, None, -2 if width < 70 and view.window == View().window else 1)
        if chosen not in runs or chosen in members or several:
            series.append((True, Series(x[kept], y[kept], looks[key].colour, looks[key].mark)))
        words = (
            f"{key[0]} " * several
            + run_label(members[0], seed=False)
            + (" bridge" if name == "bridge" else "")
        )
        if cursor is not None:
            words += _readout(
                cursor, [smoothed(run) for run in read], [p for run in read for p in heldout(run)]
            )
        legend.append((looks[key].mark, words, looks[key].colour))
    drawn = [one for _, one in sorted(series, key=lambda pair: pair[0])]
    # The first steps' losses would squash the rest, unless they are what is asked for.
    settled = low + 0.04 * (high - low) * (
        view.window[0] == 0 and not view.log_x and not view.log_y
    )
    values = np.concatenate([one.y[(one.x >= settled) & (one.x <= high)] for one in drawn])
    values = values if len(values) else np.concatenate([one.y for one in drawn])
    y_range = float(values.min()), float(values.max())
    return Plot(drawn, legend, (low, high), y_range, view.log_x, view.log_y, cursor)


def _readout(at: float, training: list[Line], heldout: list[Line]) -> str:
    def value(lines: list[Line]) -> list[str]:
        reached = [
            float(np.interp(at, x, y))
            for x, y in lines
            if x[0] <= at * 1.000001 and at <= x[-1] * 1.000001
        ]
        return [f"{np.mean(reached):.3f}"] if reached else []

    return " " + " / ".join((value(training) or ["–"]) + value(heldout))
