"""The Monitor screen: watching and managing runs."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual import on
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widget import Widget
from textual.widgets import Input, Static

from agpt_core.base.machine import total_memory
from agpt_core.runs.comparison import preset_baseline, searched_metric
from agpt_core.runs.comparison.trials import Findings, trials_of
from agpt_core.runs.curves import CurveCache
from agpt_core.runs.store.records import Run
from agpt_tui.charts.canvas import Picture
from agpt_tui.charts.losses import CHANGES
from agpt_tui.charts.memory import draw_memory
from agpt_tui.charts.output import has_output, output_path
from agpt_tui.dialogs import LogView
from agpt_tui.screens import run_actions
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.text import literal
from agpt_tui.widgets.chart import Chart
from agpt_tui.widgets.fields import Field
from agpt_tui.widgets.hints import Hint
from agpt_tui.widgets.monitor import LossChart, RunDetail, SceneBuilder, Scores
from agpt_tui.widgets.rows import Rows
from agpt_tui.widgets.run_list import RunList

_STATE_PRIORITY = ("running", "failed", "interrupted", "done", "stopped", "pruned", "queued")
_CHART_KEYS = (
    ("v", "losses", "Show the held-out loss, the training loss or both"),
    ("a", "difference", "Show each row's difference from its baseline"),
    ("g", "other_curve", "Show the gradient norm or the learning rate"),
    ("m", "means", "Show each seed, or their mean"),
    ("w", "smoother", "Smooth more"),
    ("W", "rougher", "Smooth less"),
    ("x", "x_axis", "Put steps, tokens or seconds on x"),
    ("X", "log_x", "Make x logarithmic"),
    ("y", "log_y", "Make y logarithmic"),
    ("plus", "zoom_in", "Zoom in, at the cursor"),
    ("minus", "zoom_out", "Zoom out"),
    ("left", "left", "Move the chart's cursor left"),
    ("right", "right", "Move the chart's cursor right"),
)


def _runs_to_chart(runs: list[Run], selected: Run | None) -> list[Run]:
    """A search's trials or its confirmation runs, never both: they score different texts."""
    others = [run for run in runs if not run.trial]
    shows_trials = selected.trial if selected else not any(run.attempt for run in others)
    trials = [run for run in runs if run.trial]
    if trials:  # of one arm, if each is searched
        trials = trials_of((selected if selected and selected.trial else trials[-1]).arm, trials)
    return trials if trials and shows_trials else others


def _path_words(run: Run, path: Path | None, copied: Path | None) -> str:
    """A path has lines of its own, with no border, so that a terminal can select it."""
    is_sample = run.config.until == "sample"
    if path and path == copied:
        return f"Copied. If your terminal forbids that, select it with Shift held:\n{path}"
    if path:
        trie = "Press 4 to browse it or sample from it. Later runs reuse the trie in"
        return f"{'The text is in' if is_sample else trie}:\n{path}"
    if run.state != "done":
        return "The output's path appears here once the run has finished."
    return "Its text is not in this store." if is_sample else "The cache holds no trie of this run."


class MonitorScreen(LabScreen):
    TAB = "monitor"
    AUTO_FOCUS = "#runs"
    HELP = (
        "Runs are listed by experiment, newest first. Enter folds one, or opens a run's page. "
        "On an experiment, the "
        "keys act on all of its runs. On a run, its arm is drawn on top. The held-out curves come "
        "from a sample of the text, so they end near the score and not on it. An exact arm is a "
        "dotted level line, at its score. Click the chart to read values, and scroll to zoom. "
        "A build or sample run shows its stages and its trie's profile or its text instead, with "
        "the output's path below. Quitting stops nothing."
    )
    TERMS = (
        *("experiment", "run", "arm", "seed", "baseline", "step", "loss", "held-out", "ppl"),
        *("trial", "validation", "trie", "D*", "branching %", "forks", "density"),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("o", "copy_path", "copy path", tooltip="Copy the path of a sample or a trie"),
        Binding("s", "stop", "stop", tooltip="Stop, keeping a checkpoint"),
        Binding("r", "resume", "resume", tooltip="Resume what is unfinished"),
        Binding("c", "clone", "clone", tooltip="Launch again with changes"),
        Binding("e", "extend", "extend", tooltip="Add seeds, or train further"),
        Binding("u", "clone(True)", "tune", tooltip="Search for better settings from here"),
        Binding("n", "name", "name", tooltip="Name it, or write a note"),
        Binding("slash", "filter", "filter", tooltip="Filter by name, note, state or key=value"),
        Binding("l", "log", "log", tooltip="Read the run's log"),
        Binding("d", "delete", "delete", tooltip="Delete, after asking"),
        Binding("space", "pin", "mark", tooltip="Mark a run, to overlay it on any experiment"),
        Binding("f", "chart_only", "full chart", tooltip="Give the chart the whole screen"),
        Binding("p", "next_panel", show=False, tooltip="Show the scores or the memory"),
        *(Binding(k, f"view('{name}')", show=False, tooltip=tip) for k, name, tip in _CHART_KEYS),
        Binding("escape", "reset", show=False, tooltip="Clear the zoom, the cursor and the filter"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.curves = CurveCache(self.app.store)
        self.scenes = SceneBuilder()
        self.filter = Field(placeholder="words, or lr=0.01", id="filter")
        self.list = RunList()
        self.detail = RunDetail()
        self.loss = LossChart(self.curves)
        self.scores = Scores().add_class("-shown")
        self.memory = Chart("memory")
        self.path_line = Static(id="path")
        self.path: Path | None = None
        self.copied: Path | None = None
        self.followed: str | None = None

    def compose_body(self) -> Iterable[Widget]:
        with Horizontal():
            with Vertical(id="left"):
                yield self.filter
                yield titled(self.list, "Runs")
                yield titled(self.detail, "Run")
            with Vertical():
                yield titled(self.loss, "Loss")
                yield self.loss.bottom
                with Horizontal(id="below"):
                    yield titled(self.scores, "Scores")
                    yield titled(self.memory, "Memory")
        yield self.path_line

    def on_resize(self) -> None:
        self.call_after_refresh(self._hint_at_other_panel)

    def _hint_at_other_panel(self) -> None:
        for panel, other in ((self.scores, "memory"), (self.memory, "scores")):
            hint = Hint("p", other, "screen.next_panel").content
            panel.border_subtitle = "" if {"-wide", "-output"} & self.classes else hint

    def show_snapshot(self) -> None:
        app = self.app
        newest = next(reversed(app.snapshot.by_experiment), None)
        if newest and newest not in self.list.snapshot.experiments:
            # It was launched elsewhere, or the app has just opened.
            self.list.opened.add(newest)
            app.experiment = app.experiment or newest
        self.list.pinned, self.list.only_pinned = app.marked, app.only_marked
        self.list.show(app.snapshot, self.filter.value)
        if app.selection != self.followed and app.experiment in self.list.matching:
            self.list.go_to(app.selection or "")
            self.followed = app.selection
        self._show_selection()

    @on(Rows.Moved)
    def _moved(self) -> None:
        self.followed = self.list.current
        if self.is_active:  # a message may arrive after another screen has selected a run
            self.app.select(self.followed)
        self._show_selection()

    @on(RunList.Chosen)
    def _open_run(self, event: RunList.Chosen) -> None:
        self.app.open_run(event.run_id)

    @on(Input.Changed)
    def _filter_changed(self) -> None:
        self.show_snapshot()
        self.list.move_to(self.list.cursor)  # so that the other screens follow what is left

    @on(Input.Submitted)
    def _filter_entered(self) -> None:
        self.list.focus()

    @property
    def subject(self) -> Run | None:
        """The run under the cursor, or its experiment's first run by `_STATE_PRIORITY`."""
        candidates = _runs_to_chart(self.list.targets, self.list.run)
        return min(candidates, key=lambda run: _STATE_PRIORITY.index(run.state), default=None)

    def _show_selection(self) -> None:
        snapshot = self.list.snapshot
        name = self.list.experiment or ""
        own = snapshot.by_experiment.get(name, [])
        pinned = [snapshot.runs[id_] for id_ in sorted(self.list.pinned & snapshot.runs.keys())]
        pinned = [run for run in pinned if run.experiment != name]
        charted = _runs_to_chart(own, self.list.run)
        matching = {run.id for run in self.list.matching.get(name, [])}
        shown = [run for run in charted if run.id in matching] + pinned
        baseline = preset_baseline(snapshot.experiments.get, charted)
        metric = searched_metric([snapshot.experiments[name]] if own else [])
        scene = partial(self.scenes.build, charted + pinned, shown, self.list.run, baseline, metric)
        subject = self.subject
        output_of = subject if has_output(subject) else None
        self.loss.show(scene, output_of)
        self._show_path(output_of)
        label = self.app.label_of(subject) if subject else ""
        self.detail.show(subject, label, brief=not self.has_class("-tall"))
        if charted and charted[0].trial:
            searches = Findings.of(snapshot.experiments[name], own)
            self.scores.show_search(next(s for s in searches if s.arm in (None, charted[0].arm)))
        else:
            self.scores.show(charted, baseline, metric, scene)

        def paint_memory(dark: bool, width: int, height: int) -> Picture:
            budget_mb = total_memory() / 1e6
            return draw_memory(self.curves, scene(), subject, budget_mb, dark, width, height)

        self.memory.paint(paint_memory)

    def _show_path(self, run: Run | None) -> None:
        if self.has_class("-output") != bool(run):
            self.toggle_class("-output")
            self._hint_at_other_panel()
        path = output_path(run, self.app.store.home) if run else None
        if path != self.path:
            self.path = path
            self.refresh_bindings()
        words = literal(_path_words(run, path, self.copied) if run else "")
        if self.path_line.content != words:
            self.path_line.update(words)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "copy_path" or self.path is not None

    def action_copy_path(self) -> None:
        self.app.copy_to_clipboard(str(self.path))
        # A notification would cover the path.
        self.copied = self.path
        self._show_selection()

    def action_view(self, change: str) -> None:
        self.loss.change(CHANGES[change](self.loss.view))

    def action_next_panel(self) -> None:
        self.scores.toggle_class("-shown")
        self.memory.toggle_class("-shown")

    def action_chart_only(self) -> None:
        self.toggle_class("-chart-only")
        if not self.has_class("-chart-only"):
            self.call_after_refresh(self.list.focus)

    def action_reset(self) -> None:
        if self.app.only_marked and not self.has_class("-chart-only"):
            self.app.action_go_back()
        self.action_view("reset")
        self.remove_class("-chart-only")
        self.filter.value = ""
        self.filter.display = False
        self.call_after_refresh(self.list.focus)

    def action_filter(self) -> None:
        self.remove_class("-chart-only")
        self.filter.display = True
        self.filter.focus()

    def action_pin(self) -> None:
        self.app.marked ^= {run.id for run in self.list.targets}
        self.show_snapshot()

    def action_stop(self) -> None:
        run_actions.stop(self.app, self.list.targets)

    def action_resume(self) -> None:
        run_actions.resume(self.app, self.list.targets)

    def action_extend(self) -> None:
        from agpt_tui.screens import extending  # too slow for the first frame

        if self.list.current:
            runs = self.list.snapshot.by_experiment[self.list.experiment or ""]
            extending.extend(self.app, self.list.current, runs)

    def action_clone(self, tune: bool = False) -> None:
        if experiment := self.list.snapshot.experiments.get(self.list.experiment or ""):
            run_actions.clone(self.app, experiment, self.list.run, tune=tune)

    def action_name(self) -> None:
        if self.list.current:
            run_actions.name_and_note(self.app, self.list.current)

    def action_delete(self) -> None:
        if self.list.targets:
            run_actions.delete(self.app, self.list.targets)

    def action_log(self) -> None:
        if run := self.subject:
            self.app.push_screen(LogView(f"Log of {run.id}", run.log_tail))
