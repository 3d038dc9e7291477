"""The Monitor's panes: the loss chart, one run's state, and an experiment's scores."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from agpt_core.base.printable import format_duration
from agpt_core.runs.comparison import compare, group_runs
from agpt_core.runs.comparison.groups import Comparison
from agpt_core.runs.comparison.labels import short_value
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.curves import CurveCache
from agpt_core.runs.reports.plots import Plot, Row, Scene, interval_plot, plot_rows, progress_plot
from agpt_core.runs.reports.runs import run_activity, run_facts, run_note, seconds_left
from agpt_core.runs.store.records import Run
from agpt_tui.charts.canvas import MARGIN, Picture, draw, hint
from agpt_tui.charts.intervals import draw_intervals
from agpt_tui.charts.losses import View, loss_plot
from agpt_tui.charts.output import draw_output, has_output
from agpt_tui.text import literal
from agpt_tui.widgets.chart import Chart
from agpt_tui.widgets.hints import Hint, HintBorder, set_title

_NO_RUNS = "No run to show. To start some, press 1, pick quickstart, and press l."


MAX_SHOWN_RUNS = 48


class SceneBuilder:
    """Builds the charts' scene in their threads. It regroups only when a run starts or ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._key: object = None
        self._rows: list[Row] = []

    def build(
        self,
        runs: list[Run],
        matching: list[Run],
        selected: Run | None,
        baseline: str | None,
        metric: str | None,
    ) -> Scene:
        """`runs` are an experiment's and then the pinned ones. `matching` pass the filter."""
        started = [run for run in matching if run.attempt]
        started.sort(key=lambda run: (run is selected, run.is_active, run.number))
        shown = sorted(started[-MAX_SHOWN_RUNS:], key=lambda run: run.number)
        key = baseline, [(run.id, run.state, run.code) for run in runs]
        with self._lock:
            if key != self._key:
                self._rows = _name_pinned(
                    plot_rows(group_runs(runs, baseline, metric=metric)), runs
                )
                self._key = key
            return Scene(runs, self._rows, shown, selected)


def _name_pinned(rows: list[Row], runs: list[Run]) -> list[Row]:
    """A row from another experiment starts with that experiment's id."""
    pinned = {run.id: run.experiment for run in runs if run.experiment != runs[0].experiment}
    return [
        replace(row, label=row.label._replace(arm=f"{name} {row.label.arm}"))
        if (name := pinned.get(row.seeds[0])) and name not in row.label.settings
        else row
        for row in rows
    ]


class LossChart(Chart):
    def __init__(self, cache: CurveCache) -> None:
        super().__init__("loss")
        self.cache = cache
        self.view = View()
        self.build_scene: Callable[[], Scene] | None = None
        self.bottom = HintBorder()
        """For the screen to place below it."""
        self.bottom.hints = _hints(self.view)
        self.output_of: Run | None = None

    def show(self, build_scene: Callable[[], Scene], output_of: Run | None = None) -> None:
        """`output_of` is a build or sample run, whose output takes the curves' place."""
        self.build_scene = build_scene
        self.output_of = output_of
        view = self.view
        self.bottom.hints = [] if output_of else _hints(view)

        def paint(dark: bool, width: int, height: int) -> Picture:
            scene = build_scene()
            self.cache.keep_only(run.id for run in (scene.runs if view.difference else scene.shown))
            if not scene.runs:
                return draw(Plot(title="Loss", empty=_NO_RUNS), dark, width, height)
            if output_of:
                return draw_output(self.cache, scene, output_of, dark, width, height)
            return draw(loss_plot(self.cache, scene, view, width, height), dark, width, height)

        self.paint(paint)

    def change(self, view: View) -> None:
        self.view = view
        if self.build_scene:
            self.show(self.build_scene, self.output_of)

    def _view_at_mouse(self, event: events.MouseEvent) -> View:
        offset = event.get_content_offset(self)
        if offset is None:
            return self.view
        fraction = (offset.x - MARGIN) / max(1, self.plotted_columns - 1)
        return replace(self.view, cursor=min(max(fraction, 0.0), 1.0))

    def on_click(self, event: events.Click) -> None:
        if event.get_content_offset(self) is not None:
            self.change(self._view_at_mouse(event))

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.change(self._view_at_mouse(event).zoomed(0.8))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.change(self._view_at_mouse(event).zoomed(1.25))


def _hints(view: View) -> list[Hint]:
    smoothing = "auto" if view.smoothing is None else f"{view.smoothing:g}"
    x_axis = f"log {view.x_axis}" if view.log_x else view.x_axis
    hints = [
        ("v", "curves", "losses"),
        ("a", "absolute" if view.difference else "vs baseline", "difference"),
        ("g", "lr, grad", "other_curve"),
        ("m", "means" if view.means else "seeds", "means"),
        ("x", x_axis, "x_axis"),
        ("y", "log" if view.log_y else "linear", "log_y"),
        ("w", f"smooth {smoothing}", "smoother"),
    ]
    return [Hint(key, words, f"screen.view('{change}')") for key, words, change in hints]


class RunDetail(VerticalScroll):
    def __init__(self) -> None:
        super().__init__(id="detail")
        self.facts = Static(id="facts")

    def compose(self) -> ComposeResult:
        yield self.facts

    def show(self, run: Run | None, label: str, *, brief: bool) -> None:
        set_title(self, f"{run.id} · {label}" if run else "Run")
        if run:
            text = Text("\n").join(_lines(run, brief))
        else:
            text = Text("A run's details and its latest sample show here.", "dim")
        if self.facts.content != text:
            self.facts.update(text)


def _lines(run: Run, brief: bool) -> list[Text]:
    lines = []
    metrics = run.metrics
    if run.error:
        lines.append(literal(f"{run.state}: {run.error}", "bold red"))
    if run.is_active:
        lines.append(literal(_activity(run), "cyan"))
    elif brief and metrics.ppl is not None:
        score = "validation ppl" if metrics.protocol == "validation" else "ppl"
        lines.append(Text(f"{score} {metrics.ppl:.2f} · text {metrics.seen}"))
    if brief and (note := run_note(run)):
        lines.append(_fact("note", note))
    if run.sample and not has_output(run):
        lines.append(_fact("model's sample", " ".join(run.sample.split()), "italic"))
    if not (brief and lines) or has_output(run):
        facts = run_facts(run) | {"corpus": short_value(run.config.corpus)}
        lines += [_fact(name, fact) for name, fact in facts.items() if name != "note" or not brief]
    return lines


def _fact(name: str, words: str, style: str = "") -> Text:
    return Text.assemble((f"{name}: ", "dim"), literal(words, style))


def _activity(run: Run) -> str:
    parts = [run_activity(run) or run.stage or run.state]
    if run.metrics.ms_per_step:
        parts.append(f"{run.metrics.ms_per_step:.1f} ms/step")
    if left := seconds_left(run):
        parts.append(f"{format_duration(left)} left")
    return " · ".join(parts)


_ROWS_FOR_LEGEND = 8


class Scores(Chart):
    def __init__(self) -> None:
        super().__init__("scores")
        self._compared: tuple[list[str], Comparison] | None = None

    def show(
        self,
        runs: Sequence[Run],
        baseline: str | None,
        metric: str | None,
        build_scene: Callable[[], Scene],
    ) -> None:
        def paint(dark: bool, width: int, height: int) -> Picture:
            comparison = self._compare(runs, baseline, metric)
            rankings = [one for one in comparison.rankings if one.protocol]
            if len(rankings) != 1:
                words = "Press 3 for the results." if rankings else "Scores appear as runs end."
                return replace(hint(words, width, height), title="Scores")
            scene = build_scene()
            plot = interval_plot(rankings[0], scene.selected, scene.rows)
            return replace(draw_intervals(plot, dark, width, height), title=plot.title)

        self.paint(paint)

    def show_search(self, findings: Findings) -> None:
        def paint(dark: bool, width: int, height: int) -> Picture:
            plot = progress_plot(findings, drop_outliers=True)
            if height < _ROWS_FOR_LEGEND and plot.legend:
                plot = replace(plot, title=f"{plot.title}: {plot.legend[0].label}", legend=[])
            return draw(plot, dark, width, height)

        self.paint(paint)

    def _compare(self, runs: Sequence[Run], baseline: str | None, metric: str | None) -> Comparison:
        """Cached until another run finishes."""
        done = [run.id for run in runs if run.state == "done"]
        if not done:
            return Comparison([], [])
        if not self._compared or self._compared[0] != done:
            self._compared = done, compare(runs, baseline, metric=metric)
        return self._compared[1]
