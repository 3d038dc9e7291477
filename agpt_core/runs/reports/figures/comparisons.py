"""Pictures of a comparison: its intervals, and any one quantity against another."""

from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.base.printable import printable
from agpt_core.runs.comparison.axes import Axis, best_trade_offs, default_axes, find_axis, lines
from agpt_core.runs.comparison.groups import Comparison, Ranking
from agpt_core.runs.reports.figures.page import Picture, figure, legend, set_log
from agpt_core.runs.reports.runs import scored_on

_MOST_ROWS = 200
_MARKERS = "os^Dv<>PX"


def draw_intervals(comparison: Comparison, picture: Picture) -> None:
    rankings = [ranking for ranking in comparison.studies if ranking.protocol]
    if not rankings:
        raise InputError("None of these runs has a score.", "Name runs that have finished.")
    if sum(len(ranking.groups) for ranking in rankings) > _MOST_ROWS:
        hint = "Name fewer runs, or draw --what sweep."
        raise InputError(f"A picture of intervals has room for {_MOST_ROWS} rows.", hint)
    heights = [1.4 + 0.32 * len(ranking.groups) for ranking in rankings]
    with figure(picture, sum(heights)) as drawn:
        panels = drawn.subplots(len(rankings), squeeze=False, height_ratios=heights)[:, 0]
        for axes, ranking in zip(panels, rankings, strict=True):
            _draw_rows(axes, ranking)


def _draw_rows(axes: Any, ranking: Ranking) -> None:
    groups = ranking.groups
    for row, group in enumerate(groups):
        if group.interval:
            axes.plot(group.interval, (row, row), color="C0", marker="|")
        if group.is_baseline:
            axes.plot(0, row, "o", color="black")
        elif group.delta is not None:
            axes.plot(group.delta, row, "o", color="C0")
        if group.published_delta is not None:
            axes.plot(group.published_delta, row, "D", color="C1", fillstyle="none")
    labels = [f"{group.label} ({group.verdict or 'no baseline'})" for group in groups]
    axes.set_yticks(range(len(groups)), [printable(label, one_line=True) for label in labels])
    axes.axvline(0, color="grey", linewidth=0.8)
    covers_text = all(group.covers_text for group in groups if group.interval)
    key = "95% interval, over seeds and text" if covers_text else "95% interval, over seeds only"
    if any(group.published_delta is not None for group in groups):
        key += "; ◇ published"
    axes.set(
        title=printable(scored_on(ranking.first), one_line=True),
        xlabel=f"% change in {ranking.metric.label} ({key})",
        ylim=(len(groups) - 0.5, -0.5),
    )


def draw_sweep(comparison: Comparison, picture: Picture) -> None:
    """Of the largest ranking, since scores of different texts share no axis."""
    ranking = max(comparison.rankings, key=lambda ranking: len(ranking.groups))
    usual_x, usual_y = default_axes(ranking)
    x = find_axis(ranking, picture.x) if picture.x else usual_x
    y = find_axis(ranking, picture.y) if picture.y else usual_y
    with figure(picture) as drawn:
        axes = drawn.subplots()
        handles = _draw_lines(axes, ranking, x, y) | _mark_best(axes, ranking, x, y)
        for axis, shown in ((axes.xaxis, x), (axes.yaxis, y)):
            if picture.is_log(axis.axis_name, usually=shown.suits_log_scale(ranking.groups)):
                _check_positive(shown, ranking)
                set_log(axis)
        title = scored_on(ranking.first) if ranking.protocol else ""
        axes.set(xlabel=x.label, ylabel=y.label, title=printable(title, one_line=True))
        legend(axes, list(handles.values()), list(handles))


def _check_positive(axis: Axis, ranking: Ranking) -> None:
    if not axis.can_be_logarithmic(ranking.groups):
        raise InputError(f"{axis.name} reaches 0, so it has no log scale.", "Leave it linear.")


def _draw_lines(axes: Any, ranking: Ranking, x: Axis, y: Axis) -> dict[str, Any]:
    """An arm that has no place along x is a level line."""
    handles = {}
    for place, (label, groups) in enumerate(lines(ranking.groups, x).items()):
        groups = [group for group in groups if y.value(group) is not None]
        placed = [group for group in groups if x.value(group) is not None]
        colour = f"C{place}"
        if placed:
            marker = _MARKERS[place % len(_MARKERS)]
            points = x.values(placed), y.values(placed)
            (handles[label],) = axes.plot(*points, color=colour, marker=marker, markersize=4)
        elif groups:
            handles[label] = axes.axhline(y.value(groups[0]), color=colour, linestyle="--")
    return handles


def _mark_best(axes: Any, ranking: Ranking, x: Axis, y: Axis) -> dict[str, Any]:
    placed = [group for group in ranking.groups if None not in (x.value(group), y.value(group))]
    best = best_trade_offs(placed, x, y)
    if not best:
        return {}
    style = {"color": "black", "fillstyle": "none", "markersize": 11}
    (handle,) = axes.plot(x.values(best), y.values(best), "o", **style)
    return {"best trade-offs" if x.lower_is_better and y.lower_is_better else "best": handle}
