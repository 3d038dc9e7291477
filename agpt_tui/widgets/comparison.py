"""Compare's widgets: what to compare, and the plots and tables below the results."""

from dataclasses import replace
from functools import partial

from textual.app import ComposeResult
from textual.containers import Container, Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import Label, Static

from agpt_core.experiment.settings import format_value
from agpt_core.runs.comparison import preset_baseline
from agpt_core.runs.comparison.axes import Axis, axes_of, default_axes
from agpt_core.runs.comparison.groups import Group, Ranking
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.curves import CurveCache
from agpt_core.runs.reports.plots import (
    Plot,
    Scene,
    SweepView,
    effect_plot,
    interval_plot,
    label_of_group,
    plot_rows,
    progress_plot,
    sweep_plot,
)
from agpt_core.runs.store.records import Run
from agpt_tui.charts.canvas import Picture, draw, draw_side_by_side
from agpt_tui.charts.intervals import draw_intervals
from agpt_tui.charts.losses import View, loss_plot
from agpt_tui.feed import Snapshot
from agpt_tui.reports import Report, SearchReport, StudyReport
from agpt_tui.text import literal, one_line
from agpt_tui.widgets.chart import Chart
from agpt_tui.widgets.fields import Choice
from agpt_tui.widgets.hints import Hint, set_hints, set_title
from agpt_tui.widgets.tables import ResultsTable

_MAX_BASELINES = 200
_MAX_SWEEP_LINES = 20
_MIN_EFFECT_WIDTH = 36
_MAX_CURVES = 48
_MIN_PLOT_HEIGHT = 8
_MAX_LEGEND = 5


class ComparisonPicker(Horizontal):
    def __init__(self) -> None:
        super().__init__(classes="controls")
        self.experiment = Choice(prompt="experiment", id="experiment")
        self.other = Choice(prompt="no other experiment", id="other")
        self.against = Choice(prompt="its baseline", id="baseline")
        self.runs: list[Run] = []
        self.baseline: str | None = None
        self.metric: str | None = None
        """The score that the user chose to rank by."""
        self._first_metric: str | None = None
        self._listed: dict[str, str] = {}
        self._shown: str | None = None
        self.is_of_marked = False

    def compose(self) -> ComposeResult:
        yield self.experiment
        yield Label("with", id="with")
        yield self.other
        yield Label("against")
        yield self.against

    @property
    def experiments(self) -> list[str]:
        if self.is_of_marked:
            return list(dict.fromkeys(run.experiment for run in self.runs))
        return list(dict.fromkeys(filter(None, [self.experiment.picked, self.other.picked])))

    def _set_marked(self, is_of_marked: bool) -> None:
        if is_of_marked != self.is_of_marked:
            self.is_of_marked = is_of_marked
            self.runs = []
            self.experiment.display = self.other.display = not is_of_marked
            words = "The marked runs (Esc goes back)" if is_of_marked else "with"
            self.query_one("#with", Label).update(words)

    def show_marked(self, runs: list[Run], metric: str | None) -> None:
        """In place of an experiment's. The baseline is the earliest, unless another is picked."""
        if not self.is_of_marked or metric != self._first_metric:
            self.metric = self._first_metric = metric
        self._set_marked(True)
        firsts = {(run.experiment, run.row): run.id for run in reversed(runs) if not run.trial}
        ids = set(firsts.values())
        options = {run.id: one_line(f"{run.id} {run.arm}") for run in runs if run.id in ids}
        if [run.id for run in runs] != [run.id for run in self.runs]:
            self.against.offer(options, next(iter(options), None))
        self.runs = runs
        self.baseline = self.against.picked

    def show(self, snapshot: Snapshot, wanted: str | None) -> None:
        """Offer the snapshot's experiments. Unless `wanted` is one, pick the newest.

        With another experiment, the second one and the score are cleared.
        """
        self._set_marked(False)
        listed = {
            id_: f"{runs[0].experiment_name} · {id_}" if runs[0].experiment_name else id_
            for id_, runs in reversed(snapshot.by_experiment.items())
        }
        picked = wanted if wanted in listed else next(iter(listed), None)
        if picked == self.other.picked and self._shown == self.experiment.picked in listed:
            picked = self._shown  # a row of the second experiment was selected
        if picked != self._shown:
            self._shown = picked
            self.metric = None
            self.other.offer({}, None)
            self._listed = {}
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
    "paradigms": "By paradigm",
    "cost": "Cost and text",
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
    """One plot or table at a time. The first stays above the others where both have room."""

    def __init__(self) -> None:
        super().__init__(id="views")
        self.intervals = Chart("intervals")
        self.paradigms = ResultsTable("paradigms")
        self.frontier = Chart("frontier")
        self.sweep = SweepChart()
        self.cost = ResultsTable("cost")
        self.settings = ResultsTable("settings")
        self.progress = Chart("progress")
        self.effects = Chart("effects")
        self.notes = Static()
        self.notes_panel = VerticalScroll(self.notes, id="notes")
        self.report: Report | None = None
        self.current: Widget = self.intervals
        self.shown: Widget = self.intervals
        """The lower of the panels in view."""
        self.first_effect = 0

    def compose(self) -> ComposeResult:
        for panel in (
            *(self.intervals, self.paradigms, self.frontier, self.sweep, self.cost, self.settings),
            *(self.progress, self.effects, self.notes_panel),
        ):
            panel.border_title = _TITLES[panel.id or ""]
            yield panel.add_class("panel")

    def on_resize(self) -> None:
        self.show_panel(self.current)

    @property
    def panels(self) -> list[Widget]:
        report = self.report
        if isinstance(report, SearchReport):
            return [self.progress, self.effects, self.notes_panel]
        if not isinstance(report, StudyReport):
            return [self.intervals]
        wanted: dict[Widget, object] = {
            self.intervals: report.ranking.protocol,
            self.paradigms: report.paradigms,
            self.frontier: report.frontier,
            self.sweep: True,
            self.cost: report.ranking.protocol,
            self.settings: len(report.settings["columns"]) > 1,
            self.notes_panel: True,
        }
        return [panel for panel, is_wanted in wanted.items() if is_wanted]

    @property
    def _first_height(self) -> int | None:
        """The height of the first panel, if another fits below it."""
        height = self.size.height // 2
        if self.report and self.panels[0] is self.intervals:
            height = len(self.report.rows) + 3
        is_shared = len(self.panels) > 1 and not self.screen.has_class("-view-only")
        return height if is_shared and self.size.height - height >= _MIN_PLOT_HEIGHT else None

    def _after(self, panel: Widget) -> Widget:
        turning = self.panels[1:] if self._first_height else self.panels
        shown = turning.index(panel) if panel in turning else 0
        return turning[(shown + 1) % len(turning)]

    def show_next(self) -> None:
        self.show_panel(self._after(self.current))

    def show_panel(self, wanted: Widget) -> None:
        first, *others = self.panels
        self.current = wanted if wanted in others else first
        height = self._first_height
        last = self.shown = others[0] if height and self.current is first else self.current
        self.screen.set_class(self.current is not first, "-other-view")
        for panel in self.children:
            is_above = bool(height) and panel is first
            panel.display = is_above or panel is last
            panel.styles.height = height if is_above else "1fr"
        hints = [
            Hint("v", self._after(last).id or "", "screen.next_view"),
            Hint("f", "back" if self.screen.has_class("-view-only") else "full", "screen.full"),
        ]
        hints = hints if others else []
        set_hints(first, [])
        set_hints(last, [*_OWN_HINTS.get(last.id or "", []), *hints], self.size.width)

    def show(self, report: Report | None) -> None:
        before, self.report = self.report, report
        is_same_table = before and report and before.name == report.name
        opening = self.paradigms if self.paradigms in self.panels else self.panels[0]
        self.show_panel(self.current if is_same_table else opening)
        self.notes.update(literal("\n".join(report.notes)) if report else "")
        if isinstance(report, StudyReport):
            labels = [label_of_group(group) for group in report.ranking.groups]
            self.cost.show(report.cost, labels, report.best)
            self.settings.show(report.settings, labels, report.best)
            notes = dict.fromkeys([*report.notes, report.cost["note"]])
            self.notes.update(literal("\n".join(notes)))
            self.sweep.show(report.ranking)
            if report.paradigms:
                self.paradigms.show(report.paradigms)
                set_title(self.paradigms, report.paradigms["title"])
            if report.frontier:
                self.frontier.plot(report.frontier)
        elif isinstance(report, SearchReport):
            self.progress.plot(progress_plot(report.findings, drop_outliers=True))
            self.scroll_effects(0)
        else:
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


class CurvesAndCost(Vertical):
    """What a large terminal shows beside the results."""

    def __init__(self, cache: CurveCache) -> None:
        super().__init__(id="beside")
        self.cache = cache
        self.curves = Chart("curves")
        self.cost = ResultsTable("cost-beside")

    def compose(self) -> ComposeResult:
        self.cost.border_title = "Cost of a run"
        yield self.curves.add_class("panel")
        yield self.cost.add_class("panel")

    def show(self, report: Report | None) -> None:
        is_scored = isinstance(report, StudyReport) and bool(report.ranking.protocol)
        self.screen.set_class(is_scored, "-scored")
        if isinstance(report, StudyReport):
            labels = [label_of_group(group) for group in report.ranking.groups]
            self.cost.show(report.cost, labels, report.best)

    def follow(self, ranking: Ranking, selected: Group) -> None:
        self.curves.paint(partial(self._draw_curves, ranking, selected))

    def _draw_curves(
        self, ranking: Ranking, selected: Group, dark: bool, width: int, height: int
    ) -> Picture:
        """Of many rows: the selected one, its baseline, and then the best."""
        by_score = sorted(ranking.groups, key=ranking.sort_key)
        shown: list[Run] = []
        for group in dict.fromkeys([selected, selected.against or selected, *by_score]):
            if len(shown) < _MAX_CURVES:
                shown += group.runs
        runs = [run for group in ranking.groups for run in group.runs]
        scene = Scene(runs, plot_rows(ranking.groups), shown, selected.first)
        self.cache.keep_only(run.id for run in shown)
        plot = loss_plot(self.cache, scene, View(), width, height)
        if len(plot.legend) > _MAX_LEGEND:  # the plot of intervals names every marker
            plot = replace(plot, legend=[entry for entry in plot.legend if entry.is_selected])
        return draw(replace(plot, empty="These runs have no loss curves."), dark, width, height)
