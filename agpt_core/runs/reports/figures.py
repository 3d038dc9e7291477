"""Rendering plots with matplotlib, as PNG, SVG or PDF."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.base.files import atomic_path
from agpt_core.base.printable import printable
from agpt_core.runs.reports.plots import IntervalPlot, Plot, Series, Shape

IMAGE_FORMATS = ("png", "svg", "pdf")

_COLOURS = 10  # matplotlib's cycle
_MARKERS = "os^Dv<>PXp*"  # one more than the colours, so that pairs repeat only after 110
_FILLS = ("full", "none", "left", "bottom")
MAX_STYLES = _COLOURS * len(_MARKERS) * len(_FILLS)
_MARKERS_PER_LINE = 8
_LEGEND_ROWS = 24
_MAX_INTERVALS = 200
_RC = {
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # TrueType, as publishers refuse Type 3
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "legend.fontsize": "small",
}


def save_plots(plots: Sequence[Plot], path: Path, format_: str) -> None:
    """Write `plots` to one image, in two columns if there are several.

    Args:
        plots: The first one gives the image its title and its legend.
        path: The file to write.
        format_: One of `IMAGE_FORMATS`.

    Example:
        save_plots([memory_plot(cache, scene)], Path("memory.pdf"), "pdf")
    """
    first = plots[0]
    if not first.series:
        raise InputError(first.empty, "Name other runs, or choose another --x or --y.")
    if len(first.legend) > MAX_STYLES:
        raise InputError(f"A plot can show at most {MAX_STYLES} lines.", "Name fewer runs.")
    columns = min(2, len(plots))
    rows = math.ceil(len(plots) / columns)
    size = (6.5, 4.5) if columns == 1 else (8, 3 * rows)
    with _figure(path, format_, size) as figure:
        for index, plot in enumerate(plots, 1):
            _draw_plot(figure.add_subplot(rows, columns, index), plot)
        figure.suptitle(_text(first.subtitle), fontsize="medium")
        if first.legend:
            _draw_legend(figure, first)


def save_intervals(plots: Sequence[IntervalPlot], path: Path, format_: str) -> None:
    """Write `plots` to one image, each below the last. The arguments are those of `save_plots`."""
    if sum(len(plot.rows) for plot in plots) > _MAX_INTERVALS:
        hint = "Name fewer runs, or draw --what sweep."
        raise InputError(f"A picture of intervals has room for {_MAX_INTERVALS} rows.", hint)
    heights = [1.4 + 0.32 * len(plot.rows) for plot in plots]
    with _figure(path, format_, (8, sum(heights))) as figure:
        panels = figure.subplots(len(plots), squeeze=False, height_ratios=heights)[:, 0]
        for axes, plot in zip(panels, plots, strict=True):
            _draw_intervals(axes, plot)


@contextmanager
def _figure(path: Path, format_: str, size: tuple[float, float]) -> Iterator[Any]:
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_RC), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "constrained_layout not applied")
        figure = Figure(size, dpi=150, layout="constrained")
        yield figure
        with atomic_path(path) as partial:
            figure.savefig(partial, format=format_, bbox_inches="tight")


def _text(text: object) -> str:
    return printable(str(text), one_line=True)


def _properties(style: int | None, shape: Shape) -> dict[str, Any]:
    """The keyword arguments of `Line2D`."""
    if shape is Shape.BEST:
        return {"color": "black", "marker": "o", "fillstyle": "none", "markersize": 11, "ls": ""}
    if style is None:
        return {"color": "grey", **({"marker": "x", "ls": ""} if shape is Shape.POOR else {})}
    colour = f"C{style % _COLOURS}"
    if shape is Shape.DOTTED:
        return {"color": colour, "ls": ":", "linewidth": 1}
    return {
        "color": colour,
        "marker": _MARKERS[style % len(_MARKERS)],
        "fillstyle": _FILLS[style // (_COLOURS * len(_MARKERS)) % len(_FILLS)],
        "markersize": 4.5,
        "ls": {Shape.LEVEL: "--", Shape.MARKERS: ""}.get(shape, "-"),
    }


def _draw_series(axes: Any, series: Series, has_legend: bool) -> None:
    properties = _properties(series.style, series.shape)
    if series.shape is Shape.LINE:  # its markers only tie it to the legend
        every = math.ceil(len(series.x) / _MARKERS_PER_LINE)
        stagger = (series.style or 0) % every
        properties["markevery"] = slice(stagger, None, every) if has_legend else []
    axes.plot(series.x, series.y, alpha=series.opacity, zorder=2 + series.layer, **properties)


def _draw_plot(axes: Any, plot: Plot) -> None:
    has_legend = any(entry.style is not None for entry in plot.legend)
    for series in plot.series:
        _draw_series(axes, series, has_legend)
    if plot.is_difference:
        axes.axhline(0, color="grey", linewidth=0.8)
    for axis, is_log, span in (
        (axes.xaxis, plot.log_x, plot.x_range),
        (axes.yaxis, plot.log_y, plot.y_range),
    ):
        if is_log:
            _set_log_scale(axis)
        elif span:
            axis.set_data_interval(*span)
    axes.autoscale_view()
    if plot.x_ticks:
        names = [_text(name) or f"{x:,.10g}" for x, name in plot.x_ticks.items()]
        axes.set_xticks(list(plot.x_ticks), names)
        axes.set_xticks([], minor=True)
    axes.set(xlabel=_text(plot.x_label), ylabel=_text(plot.y_label))


def _draw_legend(figure: Any, plot: Plot) -> None:
    """To the right of the axes. The image grows to hold every entry."""
    from matplotlib.lines import Line2D

    figure.legend(
        [Line2D([], [], **_properties(entry.style, entry.shape)) for entry in plot.legend],
        [_text(entry.label) for entry in plot.legend],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=math.ceil(len(plot.legend) / _LEGEND_ROWS),
        labelspacing=0.3,
    )


def _set_log_scale(axis: Any) -> None:
    """With plain numbers at the ticks, since mathtext is off."""
    from matplotlib.ticker import LogFormatter, StrMethodFormatter

    class Sparse(LogFormatter):
        def __call__(self, x: float, pos: int | None = None) -> str:
            return f"{x:,.10g}" if super().__call__(x, pos) else ""

    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(Sparse(labelOnlyBase=False, minor_thresholds=(1.2, 0.4)))


def _draw_intervals(axes: Any, plot: IntervalPlot) -> None:
    for y, row in enumerate(plot.rows):
        if row.bounds:
            axes.plot(row.bounds, (y, y), color="C0", marker="|")
        if row.delta is not None:
            axes.plot(row.delta, y, "o", color="black" if row.is_baseline else "C0")
        if row.published is not None:
            axes.plot(row.published, y, "D", color="C1", fillstyle="none")
    labels = [_text(f"{row.label} ({row.verdict or 'no baseline'})") for row in plot.rows]
    axes.set_yticks(range(len(labels)), labels)
    axes.axvline(0, color="grey", linewidth=0.8)
    has_published = any(row.published is not None for row in plot.rows)
    axes.set(
        title=_text(plot.subtitle),
        xlabel=plot.x_label + ("\n◇ published" if has_published else ""),
        ylim=(len(labels) - 0.5, -0.5),
    )
