"""A preset's tries as a table and a picture, with keys for `agpt try` and `agpt confirm`."""

import json
import shlex
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Static

from agpt_core.base.tables import Table
from agpt_core.experiment.presets import load_preset
from agpt_core.runs.comparison.history import History, Try, preset_of
from agpt_core.runs.loop import history_key
from agpt_core.runs.reports import history as reports
from agpt_core.runs.reports.plots import Plot
from agpt_core.runs.store.records import Run
from agpt_tui.background import Background
from agpt_tui.dialogs import Ask, AskSeveral, Confirm, Dialog, Notice, Pick, TextView
from agpt_tui.feed import Snapshot
from agpt_tui.launcher import run_command, split_parts
from agpt_tui.screens.diffs import show_diff
from agpt_tui.screens.editing import Question, ask_path
from agpt_tui.shell import Shell
from agpt_tui.text import error_words, literal, one_line
from agpt_tui.widgets.chart import Chart
from agpt_tui.widgets.hints import Hint, set_hints, set_title
from agpt_tui.widgets.rows import Rows
from agpt_tui.widgets.tables import ResultsTable

_ABOUT = """\
A try runs the preset and its plugins as their files are now, on the validation slice, against the \
best version so far. Edit them in your editor, press t, and read the decision:

keep: better beyond the noise, and the new best (★).
discard: worse, or it crashed or diverged. Undo the edit yourself: d shows it.
undecided: no difference showed, even on more seeds. The best stays.

The best of many tries is partly luck. At the end, c confirms it against the first version, on \
held-out text and fresh seeds."""
_COLUMNS = """\
Δ is the change from the best at the time, with its 95% interval, on n seeds of each. Time is one \
seed's. v switches a small screen between table and picture, e exports, p picks another \
preset, and Enter opens the try's first run."""
_ANOTHER_FILE = "another file"


class _View(NamedTuple):
    history: History
    table: Table
    plot: Plot
    notes: list[str]


def _view_of(preset: str, snapshot: Snapshot) -> _View:
    history = History(preset, snapshot.experiments.values(), snapshot.runs.values())
    table, plot = reports.history_table(history), reports.history_plot(history)
    return _View(history, table, plot, reports.history_notes(history) if history.tries else [])


def open_history(app: Shell, preset: str | None = None) -> None:
    """By default that of the current experiment, or else the latest."""
    experiments = app.snapshot.experiments
    current = experiments.get(app.experiment or "")
    tried = filter(None, map(preset_of, filter(None, [current, *reversed(experiments.values())])))
    if preset:
        app.attempt("No history", partial(history_key, preset), partial(_push, app))
    elif latest := next(tried, None):
        _push(app, latest)
    else:
        _ask_for_file(app)


def _push(app: Shell, preset: str) -> None:
    app.push_screen(HistoryDialog(preset))


def _ask_for_file(app: Shell) -> None:
    question = Question("The preset to try", "Tries test each edit of a preset. Give its path.")
    ask_path(app, question, partial(open_history, app), ".toml")


class HistoryDialog(Dialog):
    app: Shell
    AUTO_FOCUS = "#tries"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("t", "try", "try"),
        Binding("c", "confirm", "confirm"),
        Binding("d", "diff", "diff"),
        Binding("v", "view", "picture"),
        Binding("e", "export", "export"),
        Binding("p", "preset", "preset"),
        Binding("question_mark", "help", "help", show=False),
    ]

    def __init__(self, preset: str) -> None:
        super().__init__(f"Tries of {Path(preset).name}")
        self.preset = preset
        self.table = ResultsTable("tries")
        self.chart = Chart("best-so-far")
        self.details = Static(id="try")
        self.background = Background(self, lambda e: self.details.update(literal(error_words(e))))
        self.view: _View | None = None
        self.revision: int | None = None

    def compose_content(self) -> ComposeResult:
        yield Horizontal(self.table, self.chart, id="history")
        yield VerticalScroll(self.details, can_focus=True)
        yield Static(id="history-notes")

    def on_mount(self) -> None:
        self._reload()
        self.set_interval(0.5, self._reload)

    def on_resize(self) -> None:
        keys = (b for b in Binding.make_bindings(self.BINDINGS) if b.show)
        hints = [Hint(b.key, b.description, f"screen.{b.action}") for b in keys]
        always = [Hint("?", "help", "screen.help"), Hint("esc", "close", "screen.dismiss")]
        set_hints(self.query_one(".dialog"), [*hints[:2], *always, *hints[2:]], self.size.width)

    def _reload(self) -> None:
        snapshot = self.app.snapshot
        if snapshot.revision != self.revision:
            self.revision = snapshot.revision
            self.background.run(partial(_view_of, self.preset, snapshot), self._show)

    def _show(self, view: _View) -> None:
        tries = view.history.tries
        has_new = not self.view or len(tries) > len(self.view.history.tries)
        self.view = view
        self.set_class(not tries, "-untried")
        self.table.show(view.table)
        if has_new and tries:
            self.table.focus()
            self.call_after_refresh(self.table.move_to, len(tries) - 1)
        self.chart.plot(view.plot)
        self.query_one("#history-notes", Static).update(literal("\n".join(view.notes[-2:]), "dim"))
        if tries:
            set_title(self.query_one(".dialog"), f"{self.heading}, on the validation slice")
        self._describe()

    @property
    def tried(self) -> Try | None:
        row = self.table.row
        return self.view.history.tries[row] if self.view and row is not None else None

    @on(Rows.Moved)
    def _describe(self) -> None:
        if not (self.view and (tried := self.tried)):
            return self.details.update(literal(_ABOUT))
        history = self.view.history
        facts = reports.try_facts(history, tried)
        runs = history.runs_of(history.experiments.values())
        if active := [run for run in runs if run.is_active]:
            facts = {"running": _progress(active)} | facts
            if not tried.decision:
                del facts["decision"]
        order = sorted(facts, key=lambda name: name not in ("running", "decision"))
        lines = (Text.assemble((f"{name:8} ", "dim"), literal(facts[name])) for name in order)
        self.details.update(Text("\n").join(lines))

    @on(ResultsTable.Chosen)
    def _open_run(self) -> None:
        tried = self.tried
        if tried and (runs := self.app.snapshot.by_experiment.get(tried.experiment)):
            own = next((run for run in runs if run.id in tried.runs), runs[0])
            self.app.call_later(self.app.open_run, own.id)

    def action_view(self) -> None:
        self.toggle_class("-picture")
        self.call_after_refresh(self.table.focus)

    def action_help(self) -> None:
        notes = self.view.notes if self.view else []
        self.app.push_screen(TextView("Tries", "\n\n".join([_ABOUT, _COLUMNS, *notes])))

    def action_try(self) -> None:
        self.app.attempt("Nothing was tried", partial(_try_form, self.preset), self._ask_and_try)

    def _ask_and_try(self, form: tuple[str, dict[str, str]]) -> None:
        def go(typed: dict[str, str] | None) -> None:
            if typed is not None:
                options = [f"--set={part}" for part in split_parts(typed["set"])]
                options += [f"--message={typed['note']}", f"--arm={typed.get('arm', '')}"]
                _run(self.app, ["try", self.preset, *options])

        self.app.push_screen(AskSeveral("Try today's version", *form), go)

    def action_confirm(self) -> None:
        if not (self.view and (kept := self.view.history.kept())):
            return self.app.tell("There is nothing to confirm yet. Press t to try a version.")
        first, best = kept[0].experiment, kept[-1].experiment
        question = (
            f"This runs {best} and {first}, with the code that they kept, on the held-out text. "
            f"Do it at the end: that text is worth less each time it guides you. "
            f"{reports.heldout_note(self.view.history)}"
        )
        self.app.push_screen(
            Confirm("Confirm the best?", question),
            lambda yes: _run(self.app, ["confirm", self.preset]) if yes else None,
        )

    def action_diff(self) -> None:
        tried, runs = self.tried, self.app.snapshot.by_experiment
        if not (tried and tried.against in runs and tried.experiment in runs):
            return self.app.tell("This version has none before it to differ from.")
        title = f"From {tried.against} to {tried.experiment}"
        show_diff(self.app, title, runs[tried.against][0], runs[tried.experiment][0])

    def action_export(self) -> None:
        if not (self.view and self.view.history.tries):
            return self.app.tell("There is nothing to export yet.")
        history, app = self.view.history, self.app

        def write(name: str | None) -> None:
            if name:
                task = partial(reports.export_history, history, Path(name).expanduser())
                app.attempt("Nothing was exported", task, lambda _: app.tell(f"Wrote {name}"))

        prompt = "A table (.md, .tex, .csv, .json) or the picture (.png, .svg, .pdf):"
        app.push_screen(Ask("Export", prompt, f"{history.name}-history.png"), write)

    def action_preset(self) -> None:
        app = self.app
        tried = filter(None, map(preset_of, reversed(app.snapshot.experiments.values())))
        options = {key: one_line(key) for key in (self.preset, *tried, _ANOTHER_FILE)}

        def picked(preset: str | None) -> None:
            if preset:
                self.dismiss()
            if preset == _ANOTHER_FILE:
                _ask_for_file(app)
            elif preset:
                _push(app, preset)

        app.push_screen(Pick("The tries of", options, self.preset), picked)


def _progress(active: list[Run]) -> str:
    return ", ".join(
        f"{run.id} {run.progress:.0%}" if run.state == "running" else run.id for run in active
    )


def _try_form(name: str) -> tuple[str, dict[str, str]]:
    preset = load_preset(name)
    message = "Under set, change keys for this version alone, as in train.lr=0.01; model.bias=false"
    if preset.plugins:
        message += "\nThis runs the code in:\n" + "\n".join(preset.plugins)
    fields = {"note": "", "set": ""}
    if len(preset.arms) > 1:
        fields["arm"] = preset.baseline or next(iter(preset.arms))
    return message, fields


def _run(app: Shell, arguments: list[str]) -> None:
    """The command outlives the dialog, and the app."""

    def outcome() -> str:
        printed = run_command([*arguments, "--json"], answers=(0, 1, 3, 4))
        if isinstance(found := json.loads(printed), list):
            return "The confirmation has ended. Press h on any screen for its verdict."
        return f"{found['experiment']}: {found['decision']}. {found['reason']}"

    def fail(error: Exception) -> None:
        app.push_screen(Notice(shlex.join(["agpt", *arguments[:2]]), error_words(error)))

    app.tell("Starting…")
    Background(app, fail).run(outcome, app.tell)
