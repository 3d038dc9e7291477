"""From stored curves to lines on a view's axes: smoothed, thinned, averaged and subtracted."""

from collections.abc import Sequence

import numpy as np

from agpt_core.runs.curves import Curve, Line, smooth, thin, x_values
from agpt_core.runs.store.records import Run
from agpt_tui.charts.canvas import Axis
from agpt_tui.charts.curve_cache import CurveCache
from agpt_tui.charts.loss_view import View


def visible_range(curves: Sequence[tuple[Run, Curve]], view: View) -> tuple[float, float]:
    ends = [x_values(run, curve[[0, -1]], view.x_axis) for run, curve in curves]
    start = min(first for first, _ in ends) if view.log_x else 0
    whole = Axis((start, max(last for _, last in ends)), view.log_x)
    return whole.value(view.window[0]), whole.value(view.window[1])


class Lines:
    """One curve of each run, as far as it shows."""

    def __init__(
        self, cache: CurveCache, view: View, x_range: tuple[float, float], width: int
    ) -> None:
        self.cache = cache
        self.view = view
        self.x_range = x_range
        self.width = width

    def of(self, run: Run, name: str, weight: float) -> Line:
        def smoothed() -> Line:
            curve = self.cache.curves(run)[name]
            return x_values(run, curve, self.view.x_axis), smooth(curve["value"], weight)

        def thinned() -> Line:
            return thin(x[part], y[part], 2 * self.width, log_x=self.view.log_x)

        inputs = self.view.x_axis, weight
        x, y = self.cache.derived(run, f"smoothed {name}", inputs, smoothed)
        first = int(x.searchsorted(self.x_range[0]))
        last = int(x.searchsorted(self.x_range[1], "right"))
        part = slice(max(0, first - 1), last + 1)
        return self.cache.derived(
            run, f"thinned {name}", (inputs, self.view.log_x, part, self.width), thinned
        )


def difference(line: Line, baseline: Line) -> Line:
    """Over the span that both cover."""
    start = max(line[0][0], baseline[0][0])
    stop = min(line[0][-1], baseline[0][-1])
    x = np.union1d(line[0], baseline[0])
    x = x[(x >= start) & (x <= stop)]
    return x, np.interp(x, *line) - np.interp(x, *baseline)


def value_at(line: Line, x: float) -> float | None:
    xs, ys = line
    slack = 1e-6 * abs(x)
    if len(xs) and xs[0] - slack <= x <= xs[-1] + slack:
        return float(np.interp(x, xs, ys))
    return None
