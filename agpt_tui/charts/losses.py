"""The loss chart: which curves show, how each arm is drawn, and what the axes take in."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agpt_core.experiment.outcome import MEMORY_CURVE, PROBE_CURVE, TRAINING_CURVE
from agpt_core.runs.curves import Line, mean_line, smoothing_weight
from agpt_core.runs.store.records import Run
from agpt_tui.charts.arms import Arm, Scene
from agpt_tui.charts.canvas import Axis, room_in_legend, short_number
from agpt_tui.charts.curve_cache import CurveCache
from agpt_tui.charts.curve_choice import CurveChoice, choose_curves
from agpt_tui.charts.lines import (
    Lines,
    difference,
    value_at,
    visible_range,
)
from agpt_tui.charts.loss_view import View
from agpt_tui.charts.palette import faded
from agpt_tui.charts.plot import Entry, Layer, Plot, Series
from agpt_tui.text import fit_labels

_PLUNGE = 0.3
"""The share of the x axis whose losses may run off the top, lest they squash the rest."""
_ROWS_FOR_CURVES = 12
"""The y axis stretches to take in a level line, so long as the curves keep this many rows."""
_LEAST_STRETCH = 1.3
_SHORTEST_LABEL = 8


@dataclass(frozen=True)
class _Trace:
    """One curve of one arm."""

    arm: Arm
    curve: str
    lines: list[Line]
    """One for each seed, or else their mean alone."""
    read: Line
    """What the legend reads: the chosen seed, or else the mean."""
    is_level: bool


def loss_plot(cache: CurveCache, scene: Scene, view: View, width: int, height: int) -> Plot:
    choice = choose_curves(cache, scene, view)
    curves = [
        (run, curve)
        for run in scene.runs
        for name, curve in cache.curves(run).items()
        if name in choice.extent
    ]
    x_range = visible_range(curves, view) if curves else (1.0, 2.0)
    points = max((len(curve) for _, curve in curves), default=0)
    weight = smoothing_weight(points / view.zoom) if view.smoothing is None else view.smoothing
    tracer = _Tracer(Lines(cache, view, x_range, width), scene, choice, weight)
    traces = [trace for arm in scene.arms for trace in tracer.traces(arm)]
    if not traces:
        return Plot(title=choice.title, empty=choice.empty)
    cursor = None if view.cursor is None else Axis(x_range, view.log_x).value(view.cursor)
    y_range = _y_range(traces, view, choice, x_range, height)
    legend = _legend(traces, view, cursor, y_range, (width, height))
    title = _title(choice, view, cursor)
    keys = dict.fromkeys(key.rpartition(".")[2] for run in scene.runs for key in run.point)
    if keys and cursor is None:  # the legend may have room only for their values
        title += f" · by {', '.join(keys)}"
    return Plot(
        series=[series for trace in traces for series in _series(trace, scene, choice)],
        legend=legend,
        x_range=x_range,
        y_range=y_range,
        log_x=view.log_x,
        log_y=view.log_y and not view.difference,
        rule=cursor,
        x_ticks=() if curves else x_range,
        x_names=() if curves else ("", ""),
        x_unit=view.x_axis.replace("seconds", "s") if curves else "",
        title=title,
    )


def _title(choice: CurveChoice, view: View, cursor: float | None) -> str:
    title = f"{choice.title}, minus the baseline's" if view.difference else choice.title
    if cursor is not None:
        title += f" · {view.x_axis} {short_number(cursor)}"
    if view.zoom > 1.01:
        title += f" · zoom {view.zoom:.0f}×"
    return title


@dataclass(frozen=True)
class _Tracer:
    lines: Lines
    scene: Scene
    choice: CurveChoice
    weight: float

    def traces(self, arm: Arm) -> list[_Trace]:
        found = (self._trace(arm, curve) for curve in self.choice.curves)
        return [trace for trace in found if trace]

    def _trace(self, arm: Arm, curve: str) -> _Trace | None:
        by_run = self._lines_of(arm.runs, curve)
        view = self.lines.view
        baseline = self._lines_of(self.scene.baseline_of(arm), curve) if view.difference else {}
        if not by_run or (view.difference and not baseline):
            return None

        def shown(line: Line) -> Line:
            return difference(line, mean_line(list(baseline.values()))) if baseline else line

        mean = shown(mean_line(list(by_run.values())))
        if not len(mean[0]):
            return None
        is_level = self._is_exact(arm.first)
        if view.means:
            return _Trace(arm, curve, [mean], mean, is_level)
        seeds = {run: shown(line) for run, line in by_run.items()}
        chosen = self.scene.chosen.id if self.scene.chosen else ""
        return _Trace(arm, curve, list(seeds.values()), seeds.get(chosen, mean), is_level)

    def _lines_of(self, runs: Sequence[Run], curve: str) -> dict[str, Line]:
        weight = self.weight if curve in self.choice.noisy else 0.0
        found = {}
        for run in runs:
            if curve in self.lines.cache.curves(run):
                found[run.id] = self.lines.of(run, curve, weight)
            elif curve == PROBE_CURVE and self._is_exact(run):
                found[run.id] = np.array(self.lines.x_range), np.full(2, run.metrics.nll)
        return found

    def _is_exact(self, run: Run) -> bool:
        """It has a score, and took no steps to reach it."""
        curves = self.lines.cache.curves(run).keys() - {MEMORY_CURVE}
        return run.metrics.nll is not None and not curves & {TRAINING_CURVE, PROBE_CURVE}


def _series(trace: _Trace, scene: Scene, choice: CurveChoice) -> list[Series]:
    is_backdrop = trace.curve != choice.curves[0]
    stands_back = any(arm.is_chosen for arm in scene.arms) and not trace.arm.is_chosen
    strength = 0.45 if is_backdrop else 0.7 if stands_back else 1
    series = []
    for line in trace.lines:
        is_other_seed = trace.arm.is_chosen and line is not trace.read
        layer = Layer.TOP if trace.arm.is_chosen and not is_other_seed else Layer.MIDDLE
        colour = faded(trace.arm.look.colour, strength * (0.7 if is_other_seed else 1), scene.dark)
        series.append(
            Series(
                *line,
                colour,
                layer=Layer.BEHIND if is_backdrop else layer,
                dotted=trace.is_level or is_backdrop,
            )
        )
    return series


def _y_range(
    traces: list[_Trace], view: View, choice: CurveChoice, x_range: tuple[float, float], height: int
) -> tuple[float, float]:
    if view.difference:  # one arm far from the baseline would flatten the chosen one
        traces = [trace for trace in traces if trace.arm.is_chosen] or traces
    start, stop = x_range
    if choice.plunges and view.window[0] == 0 and not (view.log_x or view.log_y):
        start += _PLUNGE * (stop - start)
    curved = [trace for trace in traces if not trace.is_level] or traces
    values = [_between(line, start, stop) for trace in curved for line in trace.lines]
    values += [np.zeros(1)] if view.difference else []
    low = min(float(some.min(initial=np.inf)) for some in values)
    high = max(float(some.max(initial=-np.inf)) for some in values)
    most = max(_LEAST_STRETCH, height / _ROWS_FOR_CURVES) * (high - low)
    for level in (float(trace.read[1][-1]) for trace in traces if trace.is_level):
        if max(high, level) - min(low, level) <= most:
            low = min(low, level)
            high = max(high, level)
    return low, high


def _between(line: Line, start: float, stop: float) -> np.ndarray:
    """Its values in a span. A line that ends before the span gives its last."""
    x, y = line
    if not len(x):
        return y
    return np.append(y[(x >= start) & (x <= stop)], np.interp([start, stop], x, y))


def _legend(
    traces: list[_Trace],
    view: View,
    cursor: float | None,
    y_range: tuple[float, float],
    size: tuple[int, int],
) -> list[Entry]:
    by_arm: dict[Arm, list[_Trace]] = {}
    for trace in traces:
        by_arm.setdefault(trace.arm, []).append(trace)
    readings = [_reading(own, view, cursor, y_range) for own in by_arm.values()]
    room = room_in_legend(len(by_arm), *size)
    if cursor is None and room - max(map(len, readings)) < _SHORTEST_LABEL:
        readings = [""] * len(readings)
    room = max(_SHORTEST_LABEL, room - max(map(len, readings)))
    labels = fit_labels([arm.label for arm in by_arm], room)
    return [
        Entry(arm.look.mark, label + reading, arm.look.colour, own[0].read[1][-1], arm.is_chosen)
        for (arm, own), label, reading in zip(by_arm.items(), labels, readings, strict=True)
    ]


def _reading(
    traces: list[_Trace], view: View, cursor: float | None, y_range: tuple[float, float]
) -> str:
    """Each curve's value at the cursor, or else the first one's last value."""
    last = float(traces[0].read[1][-1])
    values = [last] if cursor is None else [value_at(trace.read, cursor) for trace in traces]
    words = " / ".join("–" if value is None else _figure(value, view) for value in values)
    if traces[0].is_level and not y_range[0] <= last <= y_range[1]:
        words += "↓" if last < y_range[0] else "↑"
    return f" {words}"


def _figure(value: float, view: View) -> str:
    if view.difference:
        return f"{value:+.3f}"
    return f"{value:.3f}" if 0.1 <= value < 100 else short_number(value)
