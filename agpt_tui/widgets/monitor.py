"""The Monitor's panes: the loss chart, one run's state, and an experiment's scores."""

from collections.abc import Sequence
from dataclasses import replace

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from agpt_core.base.printable import format_duration
from agpt_core.runs.comparison import compare
from agpt_core.runs.comparison.groups import Comparison, Ranking
from agpt_core.runs.comparison.labels import run_label
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.reports.runs import run_activity, run_facts, run_note, seconds_left
from agpt_core.runs.store.records import Run
from agpt_tui.charts.arms import Scene
from agpt_tui.charts.canvas import MARGIN, Picture, draw, hint
from agpt_tui.charts.curve_cache import CurveCache
from agpt_tui.charts.intervals import interval_picture
from agpt_tui.charts.loss_view import View
from agpt_tui.charts.losses import loss_plot
from agpt_tui.charts.palette import group_key, looks
from agpt_tui.charts.plot import Plot
from agpt_tui.charts.searches import progress_plot
from agpt_tui.text import literal
from agpt_tui.widgets.chart import Chart, set_title
from agpt_tui.widgets.hints import Hint, HintBorder

_NO_RUNS = "No run to show. To start some, press 1, pick quickstart, and press l."


class LossChart(Chart):
    def __init__(self, cache: CurveCache) -> None:
        super().__init__("loss")
        self.cache = cache
        self.view = View()
        self.scene: Scene | None = None
        self.bottom = HintBorder()
        """For the screen to place below it."""
        self.bottom.hints = _hints(self.view)

    def show(self, scene: Scene) -> None:
        self.scene = scene
        view = self.view

        def paint(width: int, height: int) -> Picture:
            self.cache.keep_only(scene.everything if view.difference else scene.runs)
            return draw(loss_plot(self.cache, scene, view, width, height), width, height)

        if scene.everything:
            self.paint(paint)
        else:
            self.plot(Plot(title="Loss", empty=_NO_RUNS))

    def change(self, view: View) -> None:
        self.view = view
        self.bottom.hints = _hints(view)
        if self.scene:
            self.show(self.scene)

    def _pointed(self, event: events.MouseEvent) -> View:
        offset = event.get_content_offset(self)
        if offset is None:
            return self.view
        share = (offset.x - MARGIN) / max(1, self.plotted_columns - 1)
        return replace(self.view, cursor=min(max(share, 0.0), 1.0))

    def on_click(self, event: events.Click) -> None:
        if event.get_content_offset(self) is not None:
            self.change(self._pointed(event))

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.change(self._pointed(event).zoomed(0.8))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.change(self._pointed(event).zoomed(1.25))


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

    def show(self, run: Run | None, *, brief: bool) -> None:
        set_title(self, f"{run.id} · {run_label(run, seed=False)}" if run else "Run")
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
        lines.append(Text(f"perplexity {metrics.ppl:.2f} · {metrics.seen}"))
    if brief and (note := run_note(run)):
        lines.append(_fact("note", note))
    if run.sample:
        lines.append(_fact("it writes", " ".join(run.sample.split()), "italic"))
    if not (brief and lines):
        lines += [_fact(name, fact) for name, fact in run_facts(run).items()]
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


_TEXTS = {
    "heldout": "Held-out",
    "validation": "Validation",
    "whole": "Whole-text",
    "published": "Training-set",
}
_ROWS_FOR_LEGEND = 8
_MEASURES = {"ppl": "perplexity", "bpc": "bits per character"}


class Scores(Chart):
    def __init__(self) -> None:
        super().__init__("scores")
        self._compared: tuple[list[str], Comparison] | None = None

    def show(self, runs: Sequence[Run], scene: Scene) -> None:
        def paint(width: int, height: int) -> Picture:
            rankings = [one for one in self._compare(runs, scene.baseline).rankings if one.protocol]
            if len(rankings) != 1:
                words = "Press 3 for the results." if rankings else "Scores appear as runs end."
                return replace(hint(words, width, height), title="Scores")
            (ranking,) = rankings
            chosen = scene.chosen and group_key(scene.chosen)
            focus = next((g for g in ranking.groups if group_key(g.first) == chosen), None)
            picture = interval_picture(ranking, looks(runs, scene.dark), width, height, focus)
            return replace(picture, title=_title(ranking))

        self.paint(paint)

    def show_search(self, findings: Findings, dark: bool) -> None:
        def paint(width: int, height: int) -> Picture:
            plot = progress_plot(findings, dark)
            if height < _ROWS_FOR_LEGEND and plot.legend:
                plot = replace(plot, title=f"{plot.title}: {plot.legend[0].words}", legend=[])
            return draw(plot, width, height)

        self.paint(paint)

    def _compare(self, runs: Sequence[Run], baseline: str | None) -> Comparison:
        """Again only when another run has finished."""
        done = [run.id for run in runs if run.state == "done"]
        if not done:
            return Comparison([], [])
        if not self._compared or self._compared[0] != done:
            self._compared = done, compare(runs, baseline)
        return self._compared[1]


def _title(ranking: Ranking) -> str:
    text = _TEXTS.get(ranking.protocol or "", "Scored")
    return f"{text} {_MEASURES[ranking.metric.name]}, lower is better"
