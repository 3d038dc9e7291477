"""Compare's widgets: what to compare, and the plots and tables below the results."""

from dataclasses import replace
from functools import partial

from textual.app import ComposeResult
from textual.containers import Container, Horizontal, VerticalScroll
from textual.widget import Widget
from textual.widgets import Label, Static

from agpt_core.base.errors import InputError
from agpt_core.experiment.settings import format_value
from agpt_core.runs.comparison import preset_baseline
from agpt_core.runs.comparison.axes import Axis, axes_of, default_axes
from agpt_core.runs.comparison.frontier import budget_key, frontier
from agpt_core.runs.comparison.groups import Ranking
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.reports.plots import (
    Plot,
    SweepView,
    effect_plot,
    frontier_plot,
    interval_plot,
    progress_plot,
    sweep_plot,
)
from agpt_core.runs.store.records import Run
from agpt_tui.charts.canvas import Picture, draw, draw_side_by_side
from agpt_tui.charts.intervals import draw_intervals
from agpt_tui.feed import Snapshot
from agpt_tui.reports import Report, SearchReport, StudyReport
from agpt_tui.text import error_words, literal, one_line
from agpt_tui.widgets.chart import Chart
from agpt_tui.widgets.fields import Choice
from agpt_tui.widgets.hints import Hint, set_hints
from agpt_tui.widgets.tables import ResultsTable

_MAX_BASELINES = 200
_MAX_SWEEP_LINES = 20
_MIN_EFFECT_WIDTH = 36
_PANELS_AT_ONCE = 4


class ComparisonPicker(Horizontal):
    def __init__(self) -> None:
        super().__init__(classes="controls")
        self.experiment = Choice(prompt="experiment", id="experiment")
        self.other = Choice(prompt="no other", id="other")
        self.against = Choice(prompt="its baseline", id="baseline")
        self.runs: list[Run] = []
        self.baseline: str | None = None
        self._listed: dict[str, str] = {}

    def compose(self) -> ComposeResult:
        yield self.experiment
        yield Label("with")
        yield self.other
        yield Label("against")
        yield self.against

    @property
    def experiments(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.experiment.picked, self.other.picked])))

    def show(self, snapshot: Snapshot, wanted: str | None) -> None:
        """Offer the snapshot's experiments. Unless `wanted` is one, pick the newest."""
        listed = {
            id_: f"{runs[0].experiment_name} · {id_}" if runs[0].experiment_name else id_
            for id_, runs in reversed(snapshot.by_experiment.items())
        }
        picked = wanted if wanted in listed else next(iter(listed), None)
        if listed != self._listed or picked != self.experiment.picked:
            self._listed = listed
            options = {id_: one_line(words) for id_, words in listed.items()}
            self.other.offer(options, self.other.picked)
            self.experiment.offer(options, picked)
        runs = [run for name in self.experiments for run in snapshot.by_experiment[name]]
        if [run.id for run in runs] != [run.id for run in self.runs]:
            options = {
                name: one_line(name)
                for name in self._baselines([run for run in runs if not run.trial])
            }
            self.against.offer(options, self.against.picked)
        self.runs = runs
        self.baseline = self.against.picked or preset_baseline(snapshot.experiments.get, runs)

    def _baselines(self, runs: list[Run]) -> list[str]:
        names = self.experiments if len(self.experiments) > 1 else []
        names += [run.arm for run in runs]
        names += [f"{k}={format_value(value)}" for run in runs for k, value in run.point.items()]
        return list(dict.fromkeys(names))[:_MAX_BASELINES]


class SweepChart(Chart):
    def __init__(self) -> None:
        super().__init__("plot")
        self.ranking: Ranking | None = None
        self.axes: dict[str, Axis] = {}
        self.view: SweepView | None = None
        self._axis_names: dict[str, str] = {}
        """Axes' names, under "x" and "y"."""
        self._logarithmic: dict[str, bool] = {}
        """By an axis's name. Otherwise, its values decide."""

    def choose(self, side: str, name: str) -> None:
        self._axis_names[side] = name
        self.show(self.ranking)

    def flip_scale(self, side: str) -> None:
        if view := self.view:
            axis, is_log = (view.x, view.log_x) if side == "x" else (view.y, view.log_y)
            self._logarithmic[axis.name] = not is_log
            self.show(self.ranking)

    def show(self, ranking: Ranking | None) -> None:
        self.ranking = ranking
        self.axes = {axis.name: axis for axis in axes_of(ranking)} if ranking else {}
        if not (ranking and self.axes):
            self.view = None
            self.plot(Plot(title="Plot", empty="Nothing to plot yet."))
            return
        default_x, default_y = default_axes(ranking)
        x = self.axes.get(self._axis_names.get("x", ""), default_x)
        y = self.axes.get(self._axis_names.get("y", ""), default_y)
        self.view = SweepView(x, y, self._is_log(x, ranking), self._is_log(y, ranking))
        self.paint(partial(_draw_sweep, ranking, self.view))

    def _is_log(self, axis: Axis, ranking: Ranking) -> bool:
        wanted = self._logarithmic.get(axis.name, axis.suits_log_scale(ranking.groups))
        return wanted and axis.can_be_logarithmic(ranking.groups)

    def export_options(self) -> list[str]:
        """The options with which `agpt export` draws the same plot."""
        if not (view := self.view):
            return []
        logarithmic = [side for side, is_log in (("x", view.log_x), ("y", view.log_y)) if is_log]
        return [
            f"--x={view.x.name}",
            f"--y={view.y.name}",
            f"--log={''.join(logarithmic) or 'none'}",
        ]


def _draw_sweep(ranking: Ranking, view: SweepView, dark: bool, width: int, height: int) -> Picture:
    plot = sweep_plot(ranking, view, _MAX_SWEEP_LINES)
    empty = f"{plot.empty} Press x or y for another axis."
    return draw(replace(plot, x_label="", empty=empty), dark, width, height)


def _draw_frontier(ranking: Ranking, dark: bool, width: int, height: int) -> Picture:
    try:
        plot = replace(frontier_plot(frontier(ranking)), x_label="")
    except InputError as error:
        plot = Plot(title="Frontier", empty=error_words(error))
    return draw(plot, dark, width, height)


def _draw_effects(findings: Findings, first: int, dark: bool, width: int, height: int) -> Picture:
    """As many of the search's settings as fit, from the `first` one on."""
    keys = list(findings.search.space)
    count = max(1, min(len(keys), width // _MIN_EFFECT_WIDTH))
    shown = [keys[(first + offset) % len(keys)] for offset in range(count)]
    plots = [effect_plot(findings, key, drop_outliers=True) for key in shown]
    picture = draw_side_by_side(plots, dark, width, height)
    if count == len(keys):
        return picture
    return replace(picture, title=f"{picture.title}, {count} of {len(keys)}")


_TITLES = {
    "intervals": "Change from the baseline, with its 95% interval",
    "frontier": "Frontier",
    "plot": "Plot",
    "cost": "Text and cost",
    "settings": "Settings that differ",
    "progress": "Trials",
    "effects": "Settings",
    "notes": "Notes",
}
_OWN_HINTS = {
    "plot": [
        Hint("x", "axis", "screen.axis('x')"),
        Hint("y", "axis", "screen.axis('y')"),
        Hint("X", "log x", "screen.scale('x')"),
        Hint("Y", "log y", "screen.scale('y')"),
    ],
    "effects": [Hint("x", "next setting", "screen.axis('x')")],
}


class ComparisonViews(Container):
    def __init__(self) -> None:
        super().__init__(id="views")
        self.intervals = Chart("intervals")
        self.frontier = Chart("frontier")
        self.has_frontier = False
        self.sweep = SweepChart()
        self.cost = ResultsTable("cost")
        self.settings = ResultsTable("settings")
        self.progress = Chart("progress")
        self.effects = Chart("effects")
        self.notes = Static()
        self.notes_panel = VerticalScroll(self.notes, id="notes")
        self.report: Report | None = None
        self.current = 0
        self.first_effect = 0

    def compose(self) -> ComposeResult:
        for panel in (*self._study_panels, self.progress, self.effects, self.notes_panel):
            panel.border_title = _TITLES[panel.id or ""]
            yield panel.add_class("panel")

    def on_resize(self) -> None:
        self.show_view(self.current)

    @property
    def _study_panels(self) -> list[Widget]:
        return [self.intervals, self.frontier, self.sweep, self.cost, self.settings]

    @property
    def panels(self) -> list[Widget]:
        if isinstance(self.report, SearchReport):
            return [self.progress, self.effects, self.notes_panel]
        panels = [*self._study_panels, self.notes_panel]
        return [panel for panel in panels if panel is not self.frontier or self.has_frontier]

    def show_view(self, index: int) -> None:
        panels = self.panels
        self.current = index % len(panels)
        is_large = self.screen.has_class("-wide") and self.screen.has_class("-tall")
        shown = panels[:-1][:_PANELS_AT_ONCE] if is_large else [panels[self.current]]
        following = panels[(index + 1) % len(panels)].id or ""
        turning = [] if is_large else [Hint("v", following, "screen.next_view")]
        for panel in self.children:
            panel.display = panel in shown
        for panel in shown:
            set_hints(panel, [*_OWN_HINTS.get(panel.id or "", []), *turning], self.size.width)

    def show_panel(self, panel: Widget) -> None:
        self.show_view(self.panels.index(panel))

    def show(self, report: Report | None) -> None:
        is_same_kind = type(report) is type(self.report)
        self.report = report
        self.has_frontier = isinstance(report, StudyReport) and bool(budget_key(report.ranking))
        self.show_view(self.current if is_same_kind else 0)
        self.notes.update(literal("\n".join(report.notes)) if report else "")
        if isinstance(report, StudyReport):
            self.cost.show(report.cost, report.labels, report.best)
            self.settings.show(report.settings, report.labels, report.best)
            self.notes.update(literal("\n".join([*report.notes, report.cost["note"]])))
            self.sweep.show(report.ranking)
            if self.has_frontier:
                self.frontier.paint(partial(_draw_frontier, report.ranking))
        elif isinstance(report, SearchReport):
            self.progress.plot(progress_plot(report.findings, drop_outliers=True))
            self.scroll_effects(0)
        else:
            self.cost.clear()
            self.settings.clear()
            self.intervals.plot(Plot(empty="Nothing to plot yet."))
            self.sweep.show(None)

    def scroll_effects(self, step: int) -> None:
        if isinstance(self.report, SearchReport):
            self.first_effect += step
            self.effects.paint(partial(_draw_effects, self.report.findings, self.first_effect))

    def show_intervals(self, ranking: Ranking, selected: Run) -> None:
        def paint(dark: bool, width: int, height: int) -> Picture:
            return draw_intervals(interval_plot(ranking, selected), dark, width, height)

        if ranking.protocol:
            self.intervals.paint(paint)
        else:
            self.intervals.plot(Plot(empty="These runs stop before scoring."))
