"""A search's trials: the best so far, and the score against each setting."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
from rich.text import Text

from agpt_core.experiment.search import Range
from agpt_core.runs.comparison.labels import short_value
from agpt_core.runs.comparison.trials import Findings
from agpt_tui.charts.canvas import Picture, draw
from agpt_tui.charts.palette import grey, look
from agpt_tui.charts.plot import Entry, Layer, Plot, Series
from agpt_tui.styles import BEST_MARK
from agpt_tui.text import one_line

_NO_SCORE = "No trial has a score yet."
_POOR_MARK = "×"
_NARROWEST_EFFECT = 36
_FAR_BEHIND = 4
"""A score this many times the median's distance from the best is drawn at the top, as poor."""


def _scores(findings: Findings) -> dict[str, float]:
    """By run, the best first, without those that would flatten the rest."""
    metric = findings.metric.name
    scores = {run.id: run.metrics[metric] for run in findings.ranked()}
    values = list(scores.values())
    if len(values) < 4:
        return scores
    ceiling = values[0] + _FAR_BEHIND * max(float(np.median(values)) - values[0], 0.05 * values[0])
    return {run: score for run, score in scores.items() if score <= ceiling}


def _trials_plot(findings: Findings, places: dict[str, float], dark: bool) -> Plot:
    """`places` has each trial's place along x, by run."""
    scores = {run: score for run, score in _scores(findings).items() if run in places}
    if not scores:
        return Plot(empty=_NO_SCORE)
    x = np.array([places[run] for run in scores], float)
    y = np.array(list(scores.values()))
    ended = (run.id for run in findings.trials if run.state in ("done", "pruned", "failed"))
    poor = np.array([places[run] for run in ended if run in places and run not in scores], float)
    top = y.max() + 0.2 * (np.ptp(y) or 0.05 * y.max()) if len(poor) else y.max()
    colour, mark = look(0, dark)
    series = [
        Series(poor, np.full(len(poor), top), grey(dark), _POOR_MARK),
        Series(x, y, colour, mark),
        Series(x[:1], y[:1], "bold", BEST_MARK, Layer.TOP),
    ]
    return Plot(series, y_range=(float(y.min()), float(top)))


def progress_plot(findings: Findings, dark: bool) -> Plot:
    metric = findings.metric
    title = f"Validation {metric.label} by trial"
    plot = _trials_plot(findings, {run.id: run.trial or 0 for run in findings.trials}, dark)
    if not (plot.series and findings.best):
        return replace(plot, title=title)
    numbers, leaders = zip(*findings.best_so_far(), strict=True)
    so_far = np.array([run.metrics[metric.name] for run in leaders])
    colour = look(1, dark).colour
    steps = Series(np.repeat(np.array(numbers, float), 2)[1:], np.repeat(so_far, 2)[:-1], colour)
    last = max(2, findings.search.trials)
    every = -(-last // 10)
    return replace(
        plot,
        series=[steps, *plot.series],
        legend=[
            Entry("⠒", f"best {metric.text(so_far[-1])}", colour),
            Entry(_POOR_MARK, "pruned or poor", grey(dark)),
        ],
        x_range=(1, last),
        x_ticks=tuple(range(every, last + 1, every)),
        x_unit="trial",
        title=title,
    )


def _effect_plot(findings: Findings, key: str, dark: bool) -> Plot:
    dimension = findings.search.space[key]
    values = {run.id: run.point[key] for run in findings.trials if key in run.point}
    if isinstance(dimension, Range):
        plot = _trials_plot(findings, values, dark)
        return replace(plot, x_range=(dimension.low, dimension.high), log_x=dimension.log)
    places = {run: dimension.index(value) for run, value in values.items() if value in dimension}
    return replace(
        _trials_plot(findings, {run: float(place) for run, place in places.items()}, dark),
        x_range=(-0.5, len(dimension) - 0.5),
        x_ticks=tuple(range(len(dimension))),
        x_names=tuple(one_line(short_value(value)).plain for value in dimension),
    )


def effects_picture(findings: Findings, first: int, dark: bool, width: int, height: int) -> Picture:
    """Side by side, as many settings as fit, from the `first` one on."""
    keys = list(findings.search.space)
    count = max(1, min(len(keys), width // _NARROWEST_EFFECT))
    shown = [keys[(first + place) % len(keys)] for place in range(count)]
    each = width // count
    columns = []
    for key in shown:
        lines = draw(_effect_plot(findings, key, dark), each - 1, height - 1).lines
        lines += [Text()] * (height - 1 - len(lines))
        columns.append([*lines, Text(key.center(each - 1), "bold")])
    title = f"Validation {findings.metric.label} by setting"
    if count < len(keys):
        title += f", {count} of {len(keys)}"
    return Picture(_side_by_side(columns, each), title=title)


def _side_by_side(columns: Sequence[list[Text]], width: int) -> list[Text]:
    rows = []
    for parts in zip_longest(*columns, fillvalue=Text()):
        copies = [part.copy() for part in parts]
        for part in copies:
            part.truncate(width, pad=True)
        rows.append(Text.assemble(*copies))
    return rows
