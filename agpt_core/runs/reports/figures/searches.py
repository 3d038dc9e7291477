"""A picture of a search: its best so far, and the score against each setting."""

import math
from collections.abc import Sequence
from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.base.printable import printable
from agpt_core.experiment.metrics import ScoreMetric
from agpt_core.experiment.search import Dimension, Range
from agpt_core.runs.comparison.labels import short_value
from agpt_core.runs.comparison.trials import Findings, ranked
from agpt_core.runs.reports.figures.page import Picture, figure, set_log
from agpt_core.runs.store.records import Run


def draw_search(findings: Findings, picture: Picture) -> None:
    if not findings.best:
        raise InputError("No trial has a score.", "Wait for one.")
    space = findings.search.space
    metric = findings.metric
    rows = math.ceil((1 + len(space)) / 2)
    with figure(picture, 3.2 * rows) as drawn:
        first, *others = drawn.subplots(rows, 2, sharey=True, squeeze=False).flat
        _draw_progress(first, findings, metric)
        for axes, (key, dimension) in zip(others, space.items(), strict=False):
            _draw_effect(axes, findings, metric, key, dimension)
        for unused in others[len(space) :]:
            unused.remove()
        scores = [run.metrics[metric.name] for run in findings.ranked()]
        if picture.is_log("y", usually=max(scores) > 3 * min(scores)):
            set_log(first.yaxis)
        first.legend()


def _draw_trials(
    axes: Any, trials: Sequence[Run], places: dict[str, Any], metric: ScoreMetric
) -> None:
    """`places` has each run's place along x."""
    scored = ranked(trials, metric)
    scores = [run.metrics[metric.name] for run in scored]
    axes.plot([places[run.id] for run in scored], scores, "o", markersize=4, label="trial")
    if poor := [places[run.id] for run in trials if run.state in ("pruned", "failed")]:
        at_the_top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(poor, [1] * len(poor), "x", color="grey", label="pruned or failed", **at_the_top)


def _draw_progress(axes: Any, findings: Findings, metric: ScoreMetric) -> None:
    _draw_trials(axes, findings.trials, {run.id: run.trial for run in findings.trials}, metric)
    numbers, best = zip(*findings.best_so_far(), strict=True)
    scores = [run.metrics[metric.name] for run in best]
    axes.step(numbers, scores, where="post", color="C1", label="best so far")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="trial", ylabel=f"{metric.label} on the validation slice")


def _draw_effect(
    axes: Any, findings: Findings, metric: ScoreMetric, key: str, dimension: Dimension
) -> None:
    trials = [run for run in findings.trials if key in run.point]
    if isinstance(dimension, Range):
        places = {run.id: run.point[key] for run in trials}
    else:
        labels = [printable(short_value(value), one_line=True) for value in dimension]
        trials = [run for run in trials if run.point[key] in dimension]
        places = {run.id: dimension.index(run.point[key]) for run in trials}
        axes.set_xticks(range(len(labels)), labels)
    _draw_trials(axes, trials, places, metric)
    if isinstance(dimension, Range) and dimension.log:
        set_log(axes.xaxis)
    axes.set(xlabel=key)
