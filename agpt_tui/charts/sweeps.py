"""Any metric or setting against another, with a line for each arm and the best ones marked."""

from dataclasses import dataclass

import numpy as np

from agpt_core.runs.comparison.axes import Axis, best_trade_offs, lines
from agpt_core.runs.comparison.groups import Group, Ranking
from agpt_tui.charts.canvas import room_in_legend
from agpt_tui.charts.palette import look
from agpt_tui.charts.plot import Entry, Layer, Plot, Series
from agpt_tui.styles import BEST_MARK
from agpt_tui.text import Label, fit_labels

_MOST_LINES = 20
"""Past this, the groups are one cloud of marks."""
_MOST_TICKED_VALUES = 8


@dataclass(frozen=True)
class SweepView:
    x: Axis
    y: Axis
    log_x: bool
    log_y: bool

    def points(self, groups: list[Group]) -> tuple[np.ndarray, np.ndarray]:
        """Of those that have both values."""
        both = [(self.x.value(group), self.y.value(group)) for group in groups]
        x, y = np.array([point for point in both if None not in point]).reshape(-1, 2).T
        return x, y


def sweep_plot(ranking: Ranking, view: SweepView, dark: bool, width: int, height: int) -> Plot:
    title = f"{_named(view.y, view.log_y)} against {_named(view.x, view.log_x)}"
    x, _ = view.points(ranking.groups)
    if not len(x):
        return Plot(title=title, empty="No row has both of these. Press x or y for another axis.")
    x_range = float(x.min()), float(x.max())
    by_label = lines(ranking.groups, view.x)
    is_cloud = len(by_label) > _MOST_LINES
    series = []
    drawn: dict[str, Entry] = {}
    colours: dict[Group, str] = {}
    for slot, (label, groups) in enumerate(
        ({"rows": ranking.groups} if is_cloud else by_label).items()
    ):
        colour, mark = look(slot, dark)
        colours |= dict.fromkeys(groups, colour)
        own = _line_series(groups, view, x_range, colour, mark)
        if own:
            series += own[-1:] if is_cloud else own
            drawn[label] = Entry(mark, label, colour)
    legend = _fitted(by_label, drawn, room_in_legend(len(drawn) + 1, min(width, 70), height))
    if len(ranking.groups) > 1 and (best := best_trade_offs(ranking.groups, view.x, view.y)):
        series += [Series(*view.points([g]), colours[g], BEST_MARK, Layer.TOP) for g in best]
        has_two_aims = view.x.lower_is_better and view.y.lower_is_better
        legend.insert(0, Entry(BEST_MARK, "unbeaten on both" if has_two_aims else "best", "bold"))
    y = np.concatenate([one.y for one in series])
    values = sorted(set(x.tolist()))
    is_ticked = (view.x.is_setting and len(values) <= _MOST_TICKED_VALUES) or len(values) == 1
    return Plot(
        series=series,
        legend=legend,
        x_range=x_range,
        y_range=(float(y.min()), float(y.max())),
        log_x=view.log_x,
        log_y=view.log_y,
        x_ticks=tuple(values) if is_ticked else (),
        title=title,
    )


def _named(axis: Axis, log: bool) -> str:
    return f"{axis.label} (log)" if log else axis.label


def _line_series(
    groups: list[Group], view: SweepView, x_range: tuple[float, float], colour: str, mark: str
) -> list[Series]:
    """An arm that does not use the setting on x is a level line."""
    x, y = view.points(groups)
    if len(x):
        return [Series(x, y, colour), Series(x, y, colour, mark)]
    levels = view.y.values(groups) if view.x.is_setting else []
    return [Series(np.array(x_range), np.full(2, level), colour, dotted=True) for level in levels]


def _fitted(by_label: dict[str, list[Group]], drawn: dict[str, Entry], room: int) -> list[Entry]:
    labels = []
    for words in drawn:
        arm = by_label[words][0].arm if words in by_label else words
        settings = words[len(arm) + 1 :]
        labels.append(Label(arm, settings, settings))
    fitted = fit_labels(labels, max(room, 12))
    return [Entry(e.mark, words, e.colour) for e, words in zip(drawn.values(), fitted, strict=True)]
