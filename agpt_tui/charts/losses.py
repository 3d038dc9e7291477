"""The Monitor's loss chart: its settings and keys, which curves it shows, and its y range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

import numpy as np

from agpt_core.experiment.metrics import Metrics, default_score
from agpt_core.experiment.outcome import (
    GRADIENT_CURVE,
    PROBE_CURVE,
    RATE_CURVE,
    STANDARD_CURVES,
    TRAINING_CURVE,
)
from agpt_core.runs.curves import CurveCache
from agpt_core.runs.reports.plots import (
    LOSS_CURVES,
    X_AXES,
    CurveView,
    Plot,
    Scene,
    Series,
    Shape,
    Span,
    curve_names,
    curve_plot,
)
from agpt_tui.charts.canvas import Axis, short_number

Choice = TypeVar("Choice")

SMOOTHINGS = (None, 0.0, 0.6, 0.9, 0.97, 0.99, 0.999)
_CURSOR_STEP = 1 / 40
_EARLY_FRACTION = 0.3
"""Losses in this first part of the x axis may run off the top, so as not to flatten the rest."""
_ROWS_FOR_CURVES = 12
"""The y axis stretches to include a level line, so long as the curves keep this many rows."""
_MIN_STRETCH = 1.3


class Losses(StrEnum):
    HELD_OUT = "held-out"
    TRAINING = "training"
    BOTH = "both"


@dataclass(frozen=True)
class View(CurveView):
    losses: Losses = Losses.HELD_OUT
    other_curve: int = 0
    """Cycles through the other curves, such as the learning rate. 0 shows the losses."""
    cursor: float | None = None
    """As a fraction of the window."""

    def zoomed(self, factor: float) -> "View":
        start, stop = self.window
        pivot = 1.0 if self.cursor is None else self.cursor
        size = min(1.0, max(1e-5, (stop - start) * factor))
        start = min(max(start + pivot * (stop - start - size), 0.0), 1 - size)
        return replace(self, window=(start, start + size))

    def cursor_moved(self, step: float) -> "View":
        """At an edge, the window pans instead."""
        start, stop = self.window
        wanted = 1.0 if self.cursor is None else self.cursor + step
        cursor = min(max(wanted, 0.0), 1.0)
        shift = min(max((wanted - cursor) * (stop - start), -start), 1 - stop)
        return replace(self, cursor=cursor, window=(start + shift, stop + shift))


def _after(current: Choice, choices: Sequence[Choice], step: int = 1) -> Choice:
    return choices[(choices.index(current) + step) % len(choices)]


def _next_losses(view: View) -> View:
    if view.other_curve:
        return replace(view, other_curve=0)
    return replace(view, losses=_after(view.losses, list(Losses)))


CHANGES: dict[str, Callable[[View], View]] = {
    "losses": _next_losses,
    "other_curve": lambda view: replace(view, other_curve=view.other_curve + 1),
    "difference": lambda view: replace(view, difference=not view.difference),
    "means": lambda view: replace(view, means=not view.means),
    "smoother": lambda view: replace(view, smoothing=_after(view.smoothing, SMOOTHINGS)),
    "rougher": lambda view: replace(view, smoothing=_after(view.smoothing, SMOOTHINGS, -1)),
    "x_axis": lambda view: replace(view, x_axis=_after(view.x_axis, X_AXES)),
    "log_x": lambda view: replace(view, log_x=not view.log_x),
    "log_y": lambda view: replace(view, log_y=not view.log_y),
    "zoom_in": lambda view: view.zoomed(0.5),
    "zoom_out": lambda view: view.zoomed(2),
    "left": lambda view: view.cursor_moved(-_CURSOR_STEP),
    "right": lambda view: view.cursor_moved(_CURSOR_STEP),
    "reset": lambda view: replace(view, window=(0.0, 1.0), cursor=None),
}


def loss_plot(cache: CurveCache, scene: Scene, view: View, width: int, height: int) -> Plot:
    names = _choose_curves(curve_names(cache, scene), view)
    running = [cache.curves(run) for run in scene.shown if run.state == "running"]
    probes = (curves.get(PROBE_CURVE, ()) for curves in running if TRAINING_CURVE in curves)
    lags = any(len(points) < 2 for points in probes)
    if lags and names == [PROBE_CURVE]:
        names = LOSS_CURVES  # or a long run would have no line until its second evaluation
    plot = curve_plot(cache, scene, names, view, 2 * width)
    if not (plot.series and plot.x_range):
        return plot
    title = plot.title
    scored = [run.metrics for run in scene.shown if run.metrics.protocol]
    if names[0] in LOSS_CURVES and len({metrics.scored_text for metrics in scored}) > 1:
        title += ": scored texts differ"
    elif names[0] in LOSS_CURVES and default_score(scored) is not Metrics.ppl:
        title += ": tokenizers differ"
    cursor = None if view.cursor is None else Axis(plot.x_range, view.log_x).value(view.cursor)
    if cursor is not None:
        title += f" · {view.x_axis} {short_number(cursor)}"
    if view.zoom > 1.01:
        title += f" · zoom {view.zoom:.0f}×"
    keys = dict.fromkeys(key.rpartition(".")[2] for run in scene.shown for key in run.point)
    keys.pop("further", None)  # its value says "steps"
    if keys and cursor is None:  # the legend may have room only for their values
        title += f" · by {', '.join(keys)}"
    start, stop = plot.x_range
    is_loss = names[0] not in (GRADIENT_CURVE, RATE_CURVE)
    if is_loss and view.window[0] == 0 and not (view.log_x or view.log_y):
        start += _EARLY_FRACTION * (stop - start)
    return replace(plot, title=title, cursor=cursor, y_range=_y_range(plot, (start, stop), height))


def _choose_curves(recorded: set[str], view: View) -> Sequence[str]:
    custom = sorted(recorded.difference(STANDARD_CURVES))
    others = [GRADIENT_CURVE, RATE_CURVE, *custom]
    if number := view.other_curve % (len(others) + 1):
        return [others[number - 1]]
    if custom and TRAINING_CURVE not in recorded:  # no model has begun to train
        return custom[:1]
    has_only_training = TRAINING_CURVE in recorded and PROBE_CURVE not in recorded
    if view.losses is Losses.TRAINING or has_only_training:
        return [TRAINING_CURVE]
    return LOSS_CURVES if view.losses is Losses.BOTH else [PROBE_CURVE]


def _y_range(plot: Plot, x_range: Span, height: int) -> Span:
    series = plot.series
    if plot.is_difference:  # a row far from its baseline would flatten the selected one
        selected = {entry.style for entry in plot.legend if entry.is_selected}
        series = [one for one in series if one.style in selected] or series
    curved = [one for one in series if one.shape is not Shape.LEVEL] or series
    values = np.concatenate([_values_in(one, x_range) for one in curved])
    if plot.is_difference:
        values = np.append(values, 0)
    low, high = float(values.min()), float(values.max())
    widest = max(_MIN_STRETCH, height / _ROWS_FOR_CURVES) * (high - low)
    for level in (float(one.y[-1]) for one in series if one.shape is Shape.LEVEL):
        if max(high, level) - min(low, level) <= widest:
            low, high = min(low, level), max(high, level)
    return low, high


def _values_in(series: Series, x_range: Span) -> np.ndarray:
    """A line that ends before the range gives its last value."""
    x, y = series.x, series.y
    return np.append(y[(x >= x_range[0]) & (x <= x_range[1])], np.interp(x_range, x, y))
