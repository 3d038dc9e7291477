"""The Monitor's memory chart: the memory plot with the budget, and one run's stages below it."""

from dataclasses import replace
from itertools import groupby

import numpy as np
from rich.text import Text

from agpt_core.experiment.outcome import MEMORY_CURVE, STAGE_NAMES
from agpt_core.runs.curves import Curve, CurveCache
from agpt_core.runs.reports.plots import Layer, Scene, Series, memory_line, memory_plot, memory_runs
from agpt_core.runs.store.records import Run
from agpt_tui.charts.canvas import MARGIN, Picture, draw
from agpt_tui.charts.palette import colour, marker

_BUDGET_FACTOR = 2.0
"""The budget is drawn once the peak is within this factor of it, so it never flattens the lines."""


def draw_memory(
    cache: CurveCache,
    scene: Scene,
    subject: Run | None,
    budget_mb: float,
    dark: bool,
    width: int,
    height: int,
) -> Picture:
    """`subject` is the run whose stages are shown."""
    plot = memory_plot(cache, scene, subject)
    if not (plot.x_range and plot.y_range):
        return draw(plot, dark, width, height)
    peak = max(run.metrics.peak_rss_mb or 0 for run in scene.shown)
    title = f"Memory: peak {_size(peak)} of {_size(budget_mb)}"
    if on_device := max(run.metrics.peak_device_mb or 0 for run in scene.shown):
        title += f", GPU ⠂⠂ {_size(on_device)}"
    if budget_mb <= _BUDGET_FACTOR * peak:
        budget = Series(np.array(plot.x_range), np.full(2, budget_mb), None, layer=Layer.BEHIND)
        top = max(plot.y_range[1], budget_mb)
        plot = replace(plot, series=[*plot.series, budget], y_range=(0, top))
    picture = draw(replace(plot, legend=(), x_label="MB, s"), dark, width, height - 1)
    row, run = max(memory_runs(cache, scene, subject).items(), key=lambda item: item[1] is subject)
    longest = max(float(series.x[-1]) for series in plot.series) or 1.0
    stages = _stage_line(cache.curves(run)[MEMORY_CURVE], row.style, dark, longest, picture.columns)
    return Picture([*picture.lines, stages], picture.columns, title)


def _size(megabytes: float) -> str:
    return f"{megabytes:.0f} MB" if megabytes < 1000 else f"{megabytes / 1000:.3g} GB"


def _stage_line(curve: Curve, style: int, dark: bool, longest: float, columns: int) -> Text:
    """A sample covers the time since the previous one. A stage too short to name is a tick."""
    seconds, _ = memory_line(curve)
    times = (np.arange(columns) + 0.5) / max(1, columns) * longest
    samples = seconds.searchsorted(times[times <= seconds[-1]])
    rgb = colour(style, dark)
    line = Text.assemble((f"{marker(style)} ".rjust(MARGIN), rgb))
    spans = [(stage, len(list(cells))) for stage, cells in groupby(curve["step"][samples].tolist())]
    for number, (stage, size) in enumerate(spans, 1):
        name = STAGE_NAMES[stage]
        if len(name) >= size and number < len(spans):  # the last has free room after it
            name = ""
        line.append("├", rgb).append(name).append("─" * (size - 1 - len(name)), rgb)
    return line
