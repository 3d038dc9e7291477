"""Plots as data: curves, memory, intervals, sweeps, frontiers and searches.

Groups, baselines and labels come from the comparison, so a plot always agrees with the table.
`figures` renders a `Plot` with matplotlib, and `agpt_tui.charts` renders it in Braille.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from agpt_core.base.arrays import Doubles
from agpt_core.base.tables import Table, cell_value
from agpt_core.experiment.outcome import (
    DEVICE_MEMORY_CURVE,
    GRADIENT_CURVE,
    MEMORY_CURVE,
    MEMORY_CURVES,
    PROBE_CURVE,
    RATE_CURVE,
    TRAINING_CURVE,
)
from agpt_core.runs.comparison.axes import Axis, pareto_front, sweep_lines
from agpt_core.runs.comparison.frontier import Frontier, FrontierPoint
from agpt_core.runs.comparison.groups import Group, Ranking
from agpt_core.runs.comparison.labels import differing_keys, setting_words, short_value
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.curves import (
    Curve,
    CurveCache,
    Line,
    difference,
    mean_line,
    probe_label,
    smoothing_weight,
    x_values,
)
from agpt_core.runs.reports.comparisons import ranked_on
from agpt_core.runs.store.records import Run

Span = tuple[float, float]
Column = Doubles | Sequence[object]


class Label(NamedTuple):
    """A row's label in parts, so that a narrow display can drop what all rows share."""

    arm: str
    settings: str = ""
    """Such as "lr=0.01 depth=8"."""
    values: str = ""
    """The same without the keys: "0.01 8"."""

    def __str__(self) -> str:
        return f"{self.arm} {self.settings}".rstrip()


def label_of_run(run: Run) -> Label:
    settings, values = setting_words(run.named_point)
    arm = run.arm
    if run.trial:  # in a search of each arm, trials have their arm's name
        arm = f"{run.trial})" if run.arm == "trial" else f"{run.trial}) {run.arm}"
    return Label(arm, " ".join(settings), " ".join(values))


def label_of_group(group: Group) -> Label:
    after_arm = len(group.arm) + 1
    return Label(group.arm, group.label[after_arm:], group.brief_label[after_arm:])


class Shape(Enum):
    LINE = auto()
    DOTTED = auto()
    """A secondary curve, such as the training loss behind the held-out loss."""
    LEVEL = auto()
    """A constant, drawn across the plot."""
    MARKERS = auto()
    LINE_WITH_MARKERS = auto()
    BEST = auto()
    """Highlights points that another series draws."""
    POOR = auto()
    """Trials with no score on the axis, drawn at its worse end."""


class Layer(IntEnum):
    """The z-order: where lines cross, the higher layer shows."""

    BEHIND = 0
    MIDDLE = 1
    TOP = 2


@dataclass(frozen=True)
class Series:
    x: Doubles
    y: Doubles
    style: int | None
    """An index into the renderer's colours and markers. None is grey."""
    shape: Shape = Shape.LINE
    layer: Layer = Layer.MIDDLE
    opacity: float = 1.0


@dataclass(frozen=True)
class LegendEntry:
    label: Label
    style: int | None
    shape: Shape = Shape.LINE
    lines: Sequence[Line] = ()
    """Those whose values the legend may print, one for each curve of the row."""
    is_selected: bool = False


@dataclass(frozen=True)
class Plot:
    """One pair of axes, with no size, colour or font.

    Example:
        Plot([Series(x, y, style=0)], [LegendEntry(Label("real"), style=0)], x_label="step")
    """

    series: Sequence[Series] = ()
    legend: Sequence[LegendEntry] = ()
    title: str = ""
    """Names both axes, for a display with no room for their labels."""
    subtitle: str = ""
    """What the data is of, such as the scored text."""
    x_label: str = ""
    y_label: str = ""
    x_range: Span | None = None
    y_range: Span | None = None
    """An unset range fits the data."""
    log_x: bool = False
    log_y: bool = False
    x_ticks: Mapping[float, str] = field(default_factory=dict)
    """By position. An empty name prints the number. With no ticks, the renderer picks them."""
    cursor: float | None = None
    """The x of a vertical line."""
    is_difference: bool = False
    empty: str = ""
    """Why there is no series."""


def _floats(values: ArrayLike | Sequence[object]) -> Doubles:
    return np.array(values, float)


def _level(y: float, x_range: Span) -> Line:
    return _floats(x_range), np.full(2, y)


def line_plot(x: ArrayLike, lines: Mapping[str, ArrayLike], shape: Shape) -> Plot:
    """One labelled series for each of `lines`, over a shared `x`."""
    return Plot(
        [Series(_floats(x), _floats(y), style, shape) for style, y in enumerate(lines.values())],
        [LegendEntry(Label(name), style, shape) for style, name in enumerate(lines)],
    )


# Rows: the groups of a comparison, for runs that may not have finished


@dataclass(frozen=True, eq=False)
class Row:
    """A group of seeds. It holds run ids, so it stays valid while the runs train."""

    label: Label
    style: int
    seeds: tuple[str, ...]
    """The runs that its mean is over."""
    members: frozenset[str]
    """Its seeds, and the runs that repeat one."""
    baseline: tuple[str, ...]
    """The seeds of its baseline: its own if it is one, and none if it has none."""


def plot_rows(groups: Sequence[Group]) -> list[Row]:
    """The rows of what `comparison.group_runs` returns."""
    rows = []
    for style, group in enumerate(groups):
        against = group if group.is_baseline else group.against
        rows.append(
            Row(
                label_of_run(group.first) if group.first.trial else label_of_group(group),
                style,
                seeds=tuple(run.id for run in group.runs),
                members=frozenset(run.id for run in (*group.runs, *group.repeats, *group.twins)),
                baseline=tuple(run.id for run in against.runs) if against else (),
            )
        )
    return rows


@dataclass(frozen=True)
class Scene:
    """What a plot of curves or of memory shows."""

    runs: Sequence[Run]
    rows: Sequence[Row]
    shown: Sequence[Run]
    """The runs to draw. A baseline need not be among them."""
    selected: Run | None = None
    """Its row is drawn on top."""

    @cached_property
    def _by_id(self) -> dict[str, Run]:
        return {run.id: run for run in self.runs}

    @cached_property
    def shown_rows(self) -> dict[Row, list[Run]]:
        """Each row that is drawn, with those of its seeds that are."""
        shown = {run.id for run in self.shown}
        return {
            row: [self._by_id[id_] for id_ in ids]
            for row in self.rows
            if (ids := [id_ for id_ in row.seeds if id_ in shown] or sorted(row.members & shown))
        }

    def baseline_runs(self, row: Row) -> list[Run]:
        return [self._by_id[id_] for id_ in row.baseline]

    def is_selected(self, row: Row) -> bool:
        return self.selected is not None and self.selected.id in row.members


# Curves

X_AXES = ("step", "tokens", "seconds")
LOSS_CURVES = (PROBE_CURVE, TRAINING_CURVE)
_UNSMOOTHED = (PROBE_CURVE, RATE_CURVE)


@dataclass(frozen=True)
class CurveView:
    difference: bool = False
    """Subtract each row's own baseline."""
    means: bool = True
    """Draw the mean over seeds, and not each seed."""
    smoothing: float | None = None
    """The weight of a moving average. Unset, it follows the number of points in view."""
    x_axis: str = "step"
    log_x: bool = False
    log_y: bool = False
    window: Span = (0.0, 1.0)
    """The part of the x axis in view, as fractions of it."""

    @property
    def zoom(self) -> float:
        return 1 / (self.window[1] - self.window[0])


def curve_names(cache: CurveCache, scene: Scene) -> set[str]:
    return {name for run in scene.shown for name in cache.curves(run)}.difference(MEMORY_CURVES)


def curve_plot(
    cache: CurveCache, scene: Scene, names: Sequence[str], view: CurveView, resolution: int
) -> Plot:
    """Plot the curves in `names` for each row. The first is in front, and the rest are dotted.

    A line keeps at most two points for each of `resolution` spans of x.
    """
    extent = LOSS_CURVES if names[0] in LOSS_CURVES else names
    curves = [
        (run, curve)
        for run in scene.shown
        for name, curve in cache.curves(run).items()
        if name in extent
    ]
    x_range = _visible_range(curves, view) if curves else (1.0, 2.0)
    if view.smoothing is None:
        longest = max((len(curve) for _, curve in curves), default=0)
        view = replace(view, smoothing=smoothing_weight(longest / view.zoom))
    tracer = _Tracer(cache, scene, view, x_range, resolution)
    series: list[Series] = []
    legend = []
    for row in scene.shown_rows:
        traces = [trace for name in names if (trace := tracer.trace(row, name, name != names[0]))]
        if traces:
            series += [one for drawn, _ in traces for one in drawn]
            shape = Shape.LEVEL if series[-1].shape is Shape.LEVEL else Shape.LINE
            lines = [line for _, line in traces]
            legend.append(LegendEntry(row.label, row.style, shape, lines, scene.is_selected(row)))
    title, y_label = _curve_labels(names, scene, view)
    return Plot(
        series,
        legend,
        title=title,
        x_label=view.x_axis if curves else "",
        y_label=y_label,
        x_range=x_range,
        log_x=view.log_x,
        log_y=view.log_y and not view.difference,
        x_ticks={} if curves else dict.fromkeys(x_range, " "),
        is_difference=view.difference,
        empty=_why_no_curve(names, view, bool(curves)),
    )


def _why_no_curve(names: Sequence[str], view: CurveView, has_curves: bool) -> str:
    if view.difference and has_curves:
        return "No row has a comparable baseline with this curve and the same tokenizer."
    if names[0] in LOSS_CURVES:
        return "Loss curves appear here once a run trains."
    return "No run here has recorded this curve."


def _curve_labels(names: Sequence[str], scene: Scene, view: CurveView) -> tuple[str, str]:
    """The title, and the label of y."""
    probe = " or ".join(dict.fromkeys(map(probe_label, scene.shown))) or "held-out"
    known = {
        PROBE_CURVE: f"{probe} loss",
        TRAINING_CURVE: "training loss",
        RATE_CURVE: "learning rate",
        GRADIENT_CURVE: "gradient norm, before clipping",
        "bridge": "the bridge's loss",
    }
    front, *behind = (known.get(name, name) for name in names)
    title = front + "".join(f", {name} dotted" for name in behind)
    title += ", minus the baseline's" if view.difference else ""
    notes = ["nats"] if names[0] in LOSS_CURVES else []
    notes += ["smoothed"] if view.smoothing and names[0] not in _UNSMOOTHED else []
    return title[0].upper() + title[1:] if names[
        0
    ] in known else title, f"{title} ({', '.join(notes)})" if notes else title


def _visible_range(curves: Sequence[tuple[Run, Curve]], view: CurveView) -> Span:
    ends = np.array([x_values(run, curve[[0, -1]], view.x_axis) for run, curve in curves])
    last = float(ends.max())
    start, stop = view.window
    if not (view.log_x and last > 0):
        return start * last, stop * last
    first = float(ends.min()) or last / 1000
    return first * (last / first) ** start, first * (last / first) ** stop


@dataclass(frozen=True)
class _Tracer:
    cache: CurveCache
    scene: Scene
    view: CurveView
    x_range: Span
    resolution: int

    def trace(self, row: Row, name: str, is_behind: bool) -> tuple[list[Series], Line] | None:
        """One curve of one row: what to draw, and the line that the legend reports."""
        runs = self.scene.shown_rows[row]
        seeds = self._lines(runs, name)
        if not seeds:
            return None
        mean = _mean_over_seeds(runs, seeds)
        if self.view.difference:
            alike = [run for run in self.scene.baseline_runs(row) if _comparable(run, runs[0])]
            if not (of_baseline := self._lines(alike, name)):
                return None
            baseline = _mean_over_seeds(alike, of_baseline)
            mean = difference(mean, baseline)
            if not self.view.means:
                seeds = {id_: difference(line, baseline) for id_, line in seeds.items()}
        if not len(mean[0]):
            return None
        selected = self.scene.selected
        lines = [mean] if self.view.means else [line for line in seeds.values() if len(line[0])]
        own = seeds.get(selected.id) if selected else None
        reported = next((line for line in lines if line is own), mean)
        shape = Shape.LEVEL if self._is_exact(runs[0]) else Shape.LINE
        if is_behind:
            shape, layer, opacity = Shape.DOTTED, Layer.BEHIND, 0.45
            return [Series(*line, row.style, shape, layer, opacity) for line in lines], reported
        series = []
        for line in lines:
            is_on_top = self.scene.is_selected(row) and line is reported
            layer = Layer.TOP if is_on_top else Layer.MIDDLE
            opacity = 1.0 if is_on_top or selected is None else 0.7
            series.append(Series(*line, row.style, shape, layer, opacity))
        return series, reported

    def _lines(self, runs: Sequence[Run], name: str) -> dict[str, Line]:
        view = self.view
        weight = 0.0 if name in _UNSMOOTHED else view.smoothing or 0.0
        found = {}
        for run in runs:
            if name in self.cache.curves(run):
                found[run.id] = self.cache.line(
                    run, name, view.x_axis, weight, self.x_range, self.resolution, view.log_x
                )
            elif name == PROBE_CURVE and self._is_exact(run):
                found[run.id] = _level(run.metrics.nll or 0, self.x_range)
        return found

    def _is_exact(self, run: Run) -> bool:
        """Whether it has a final loss but took no training steps, as a counted model does."""
        return run.metrics.nll is not None and not self.cache.curves(run).keys() & set(LOSS_CURVES)


def _mean_over_seeds(runs: Sequence[Run], lines: Mapping[str, Line]) -> Line:
    """A failed seed is left out, as it is in the table, unless there is no other."""
    sound = [lines[run.id] for run in runs if run.id in lines and run.state != "failed"]
    return mean_line(sound or list(lines.values()))


def _comparable(one: Run, other: Run) -> bool:
    """Losses are subtracted only under one tokenizer, and if both saw the text or neither did."""
    a, b = one.metrics, other.metrics
    if a.seen and b.seen and not a.is_as_seen_as(b):
        return False
    if a.tokenizer and b.tokenizer:
        return (a.tokenizer, a.positions) == (b.tokenizer, b.positions)
    differing = differing_keys([one.config.settings, other.config.settings])
    return not {"corpus.tokenizer", "corpus.vocab_size"}.intersection(differing)


# Memory


def memory_runs(cache: CurveCache, scene: Scene, subject: Run | None = None) -> dict[Row, Run]:
    """The run that stands for each row: `subject`, or the seed with the highest peak memory."""
    found = {}
    for row, runs in scene.shown_rows.items():
        if sampled := [run for run in runs if MEMORY_CURVE in cache.curves(run)]:
            found[row] = max(sampled, key=lambda r: (r is subject, r.metrics.peak_rss_mb or 0))
    return found


def memory_line(curve: Curve) -> Line:
    return np.maximum.accumulate(_floats(curve["seconds"])), _floats(curve["value"])


def memory_plot(cache: CurveCache, scene: Scene, subject: Run | None = None) -> Plot:
    """Resident memory over time for each of `memory_runs`, with a GPU's memory dotted."""
    series = []
    legend = []
    for row, run in memory_runs(cache, scene, subject).items():
        layer = Layer.TOP if scene.is_selected(row) else Layer.MIDDLE
        legend.append(LegendEntry(row.label, row.style))
        for name, shape in ((MEMORY_CURVE, Shape.LINE), (DEVICE_MEMORY_CURVE, Shape.DOTTED)):
            if (curve := cache.curves(run).get(name)) is not None:
                series.append(Series(*memory_line(curve), row.style, shape, layer))
    if not series:
        return Plot(title="Memory", empty="No memory samples yet.")
    peak = max(run.metrics.peak_rss_mb or 0 for run in scene.shown)
    return Plot(
        series,
        legend,
        title="Memory",
        x_label="seconds",
        y_label="resident memory (MB)" + (", GPU dotted" if len(series) > len(legend) else ""),
        x_range=(0, max(float(one.x[-1]) for one in series) or 1.0),
        y_range=(0, max(peak, *(float(one.y.max()) for one in series))),
    )


# Intervals


@dataclass(frozen=True, eq=False)
class Interval:
    """One row of a comparison, as a change from its baseline."""

    label: Label
    style: int
    score: str
    rank: int
    """By score, from 0 for the best."""
    delta: float | None
    bounds: Span | None
    published: float | None
    verdict: str
    is_baseline: bool
    is_selected: bool


@dataclass(frozen=True)
class IntervalPlot:
    rows: list[Interval]
    title: str
    subtitle: str
    x_label: str
    unit: str


def interval_plot(
    ranking: Ranking, selected: Run | None = None, rows: Sequence[Row] = ()
) -> IntervalPlot:
    """Each group's change from its baseline. Groups take their styles from `rows`, if given."""
    groups, score = ranking.groups, ranking.metric
    styles = {id_: row.style for row in rows for id_ in row.members}
    best = ranking.best
    by_score = sorted(groups, key=lambda g: (g is not best, ranking.sort_key(g)))
    ranks = {group: rank for rank, group in enumerate(by_score)}
    selected_id = selected and selected.id
    intervals = [
        Interval(
            label_of_group(group),
            styles.get(group.first.id, index),
            score.text(ranking.score(group)),
            ranks[group],
            0 if group.is_baseline else group.delta,
            group.interval,
            group.published_delta,
            group.verdict_text,
            group.is_baseline,
            any(run.id == selected_id for run in (*group.runs, *group.repeats, *group.twins)),
        )
        for index, group in enumerate(groups)
    ]
    covers_text = all(group.covers_text for group in groups if group.interval)
    noise = "seeds and text" if covers_text else "seeds only"
    text = "Mean" if ranking.items else _SCORED_TEXTS.get(ranking.protocol or "", "Scored")
    return IntervalPlot(
        intervals,
        title=f"{text} {score.long_label}, {score.direction}",
        subtitle=ranked_on(ranking),
        x_label=f"change in {score.label} ({score.delta_unit}), {score.direction}\n"
        f"95% interval, over {noise}",
        unit="" if score.is_fraction else "%",
    )


_SCORED_TEXTS = {
    "heldout": "Held-out",
    "validation": "Validation",
    "whole": "Whole-text",
    "published": "Training-set",
}


# Sweeps

_MAX_TICKS = 8


@dataclass(frozen=True)
class SweepView:
    x: Axis
    y: Axis
    log_x: bool
    log_y: bool

    def points(self, groups: Sequence[Group]) -> Line:
        """Of the groups that have both values."""
        pairs = [(self.x.value(group), self.y.value(group)) for group in groups]
        x, y = _floats([pair for pair in pairs if None not in pair]).reshape(-1, 2).T
        return x, y


def sweep_plot(ranking: Ranking, view: SweepView, max_lines: int) -> Plot:
    """One quantity against another, with a line for each arm and the Pareto front marked.

    With more than `max_lines` lines, the groups become one scatter.
    """
    y_name, x_name = (
        f"{axis.label} (log)" if is_log else axis.label
        for axis, is_log in ((view.y, view.log_y), (view.x, view.log_x))
    )
    title = f"{y_name} against {x_name}"
    values = sorted(set(view.points(ranking.groups)[0].tolist()))
    if not values:
        return Plot(title=title, empty=f"No row has both {view.x.label} and {view.y.label}.")
    lines = sweep_lines(ranking.groups, view.x)
    shape = Shape.LINE_WITH_MARKERS
    if len(lines) > max_lines:
        lines, shape = {("rows", ""): ranking.groups}, Shape.MARKERS
    series = []
    legend = []
    styles: dict[Group, int] = {}
    for style, ((arm, settings), groups) in enumerate(lines.items()):
        styles |= dict.fromkeys(groups, style)
        x, y = view.points(groups)
        own = [Series(x, y, style, shape)] if len(x) else []
        if not own and view.x.is_setting:  # the arm does not use the setting on x
            levels = [_level(level, (values[0], values[-1])) for level in view.y.values(groups)]
            own = [Series(*level, style, Shape.LEVEL) for level in levels]
        if own:
            series += own
            legend.append(LegendEntry(Label(arm, settings, settings), style, own[0].shape))
    # A level line may be the best, and has no point to mark.
    best = [g for g in pareto_front(ranking.groups, view.x, view.y) if len(view.points([g])[0])]
    if best and len(ranking.groups) > 1:
        series += [Series(*view.points([g]), styles[g], Shape.BEST, Layer.TOP) for g in best]
        name = "Pareto front" if view.x.sign and view.y.sign else "best"
        legend.insert(0, LegendEntry(Label(name), None, Shape.BEST))
    is_ticked = (view.x.is_setting and len(values) <= _MAX_TICKS) or len(values) == 1
    return Plot(
        series,
        legend,
        title=title,
        subtitle=ranked_on(ranking) if ranking.protocol else "",
        x_label=view.x.label,
        y_label=view.y.label,
        log_x=view.log_x,
        log_y=view.log_y,
        x_ticks=dict.fromkeys(values if is_ticked else (), ""),
    )


def frontier_plot(frontier: Frontier) -> Plot:
    """Each arm's score at its best size, against the budget. A size at an edge is marked."""
    ranking = frontier.ranking
    budgets = sorted({point.budget for point in frontier.points if point.budget})

    def line(points: Sequence[FrontierPoint]) -> Line:
        scores = [ranking.score(point.group) for point in points]
        return _floats([point.budget for point in points]), _floats(scores)

    series = []
    legend = []
    for style, arm in enumerate(dict.fromkeys(group.arm for group in ranking.groups)):
        points = [point for point in frontier.points if point.group.arm == arm]
        if budgeted := [point for point in points if point.budget]:
            series.append(Series(*line(budgeted), style, Shape.LINE_WITH_MARKERS))
        else:
            level = _level(ranking.score(points[0].group), (budgets[0], budgets[-1]))
            series.append(Series(*level, style, Shape.LEVEL))
        legend.append(LegendEntry(Label(arm), style, series[-1].shape))
        if at_edge := [point for point in budgeted if point.edges]:
            series.append(Series(*line(at_edge), style, Shape.BEST, Layer.TOP))
    if any(one.shape is Shape.BEST for one in series):
        legend.append(LegendEntry(Label("size at the edge of those tried"), None, Shape.BEST))
    return Plot(
        series,
        legend,
        title=f"Frontier: {ranking.metric.label} at the best size, against {frontier.unit} (log)",
        subtitle=ranked_on(ranking),
        x_label=frontier.unit,
        y_label=f"{ranking.metric.label} at the best size",
        log_x=True,
        x_ticks={x: short_value(x) for x in budgets} if len(budgets) <= _MAX_TICKS else {},
    )


# Searches

_OUTLIER_FACTOR = 4
"""An outlier is this many times further from the best score than the median is."""


def _trial_scores(findings: Findings, drop_outliers: bool) -> dict[str, float]:
    """By run id, the best first."""
    name = findings.metric.name
    scores = {run.id: run.metrics[name] for run in findings.ranked()}
    if not drop_outliers or len(scores) < 4:
        return scores
    best = next(iter(scores.values()))
    median = float(np.median(list(scores.values())))
    limit = _OUTLIER_FACTOR * max(abs(median - best), 0.05 * abs(best))
    return {id_: score for id_, score in scores.items() if abs(score - best) <= limit}


def _trials_plot(findings: Findings, positions: Mapping[str, float], drop_outliers: bool) -> Plot:
    """`positions` has each trial's x, by run id."""
    metric = findings.metric
    scores = {k: v for k, v in _trial_scores(findings, drop_outliers).items() if k in positions}
    plot = Plot(y_label=f"validation {metric.label}", empty="No trial has a score yet.")
    if not scores:
        return plot
    x, y = _floats([positions[id_] for id_ in scores]), _floats(list(scores.values()))
    series = [Series(x, y, 0, Shape.MARKERS), Series(x[:1], y[:1], None, Shape.BEST, Layer.TOP)]
    ended = (run.id for run in findings.trials if run.state in ("done", "pruned", "failed"))
    if poor := [positions[id_] for id_ in ended if id_ in positions and id_ not in scores]:
        margin = 0.2 * (np.ptp(y) or 0.05 * abs(y[0]))
        edge = y.max() + margin if metric.lower_is_better else y.min() - margin
        series.insert(0, Series(_floats(poor), np.full(len(poor), edge), None, Shape.POOR))
    all_y = np.concatenate([one.y for one in series])
    return replace(plot, series=series, y_range=(float(all_y.min()), float(all_y.max())))


def progress_plot(findings: Findings, *, drop_outliers: bool) -> Plot:
    """Each trial's score and the best so far. `drop_outliers` draws outliers as pruned trials."""
    metric = findings.metric
    plot = _trials_plot(findings, {r.id: r.trial or 0 for r in findings.trials}, drop_outliers)
    plot = replace(plot, title=f"Validation {metric.label} by trial", x_label="trial")
    if not plot.series:
        return plot
    numbers, leaders = zip(*findings.best_so_far(), strict=True)
    so_far = _floats([run.metrics[metric.name] for run in leaders])
    steps = Series(np.repeat(_floats(numbers), 2)[1:], np.repeat(so_far, 2)[:-1], None)
    poor = "pruned or poor" if drop_outliers else "pruned or failed"
    last = max(2, findings.search.trials)
    every = -(-last // 10)
    return replace(
        plot,
        series=[steps, *plot.series],
        legend=[
            LegendEntry(Label(f"best {metric.text(so_far[-1])}"), None, Shape.BEST),
            LegendEntry(Label(poor), None, Shape.POOR),
            LegendEntry(Label("best so far"), steps.style),
        ],
        x_range=(1, last),
        x_ticks=dict.fromkeys(range(every, last + 1, every), ""),
    )


def effect_plot(findings: Findings, key: str, *, drop_outliers: bool) -> Plot:
    """Each trial's score against its value of the setting `key`."""
    from agpt_core.experiment.search import Range  # the schema is slow to import

    dimension = findings.search.space[key]
    values = {run.id: run.point[key] for run in findings.trials if key in run.point}
    if isinstance(dimension, Range):
        plot = _trials_plot(findings, values, drop_outliers)
        plot = replace(plot, x_range=(dimension.low, dimension.high), log_x=dimension.log)
    else:
        positions = {id_: dimension.index(v) for id_, v in values.items() if v in dimension}
        plot = replace(
            _trials_plot(findings, positions, drop_outliers),
            x_range=(-0.5, len(dimension) - 0.5),
            x_ticks=dict(enumerate(map(short_value, dimension))),
        )
    return replace(plot, title=f"Validation {findings.metric.label} by setting", x_label=key)


# Tries, tables and timings


def profile_plot(nodes: Column, entropy: Column, branching: Column, d_star: int | None) -> Plot:
    """A trie by depth. `branching` is in percent, and the others are scaled to a peak of 100."""
    depths = np.arange(1.0, len(nodes) + 1)
    forks = np.append(_floats(nodes)[:-1], 0)  # the leaves would dwarf the rest
    curves = {
        "branching %": _floats(branching),
        "entropy": 100 * _floats(entropy) / (_floats(entropy).max() or 1),
        "forks": 100 * forks / (forks.max() or 1),
    }
    plot = line_plot(depths, curves, Shape.LINE)
    markers = [
        Series(depths[2 * style + 2 :: 8], line.y[2 * style + 2 :: 8], style, Shape.MARKERS)
        for style, line in enumerate(plot.series)
    ]
    return replace(
        plot,
        series=[*plot.series, *markers][::-1],
        title=f"Branching ends (D*) {f'at {d_star}' if d_star else f'beyond {len(nodes)}'}",
        x_label="depth",
        y_range=(0, 100),
        cursor=d_star,
    )


def table_plots(table: Table) -> list[Plot]:
    """Each column against the first. There are none unless every cell is a number."""
    rows = [list(map(cell_value, row)) for row in table["rows"]]
    if not rows or any(None in row for row in rows):
        return []
    x, *columns = _floats(rows).T
    x_label, *names = table["columns"]
    return [
        Plot([Series(x, y, 0)], subtitle=table["title"], x_label=x_label, y_label=name)
        for name, y in zip(names, columns, strict=True)
    ]


def timing_plot(lengths: Sequence[int], seconds: Mapping[str, Sequence[float]]) -> Plot:
    """Each attention mode's forward time against the context length."""
    microseconds = {mode: 1e6 * _floats(times) for mode, times in seconds.items()}
    return replace(
        line_plot(lengths, microseconds, Shape.LINE_WITH_MARKERS),
        subtitle="Attention modes",
        x_label="context length",
        y_label="forward time (µs)",
        log_x=True,
        log_y=True,
        x_ticks=dict.fromkeys(lengths, ""),
    )
