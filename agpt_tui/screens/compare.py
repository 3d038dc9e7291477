"""The Compare screen: an experiment's results, verdicts and plots."""

import time
from collections.abc import Iterable
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual import on
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widget import Widget
from textual.widgets import Select, Static

from agpt_core.base.printable import counted
from agpt_core.evaluation.options import PAIRS_ACCURACY
from agpt_core.interactive.messages import WarmUpRequest
from agpt_core.runs.comparison.groups import Group
from agpt_core.runs.comparison.labels import setting_words
from agpt_core.runs.curves import CurveCache
from agpt_tui.background import Background
from agpt_tui.dialogs import Notice, Pick
from agpt_tui.glossary import meaning_of, score_meaning
from agpt_tui.launcher import run_command
from agpt_tui.reports import Report, Row, SearchReport, StudyReport, reports_of
from agpt_tui.screens import run_actions
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.screens.diffs import show_diff
from agpt_tui.screens.editing import Question, ask_path
from agpt_tui.screens.extending import confirm
from agpt_tui.text import error_words, literal, one_line, option_text
from agpt_tui.widgets.comparison import ComparisonPicker, ComparisonViews, CurvesAndCost
from agpt_tui.widgets.hints import Hint, set_hints, set_title
from agpt_tui.widgets.rows import Rows
from agpt_tui.widgets.tables import ResultsTable

_EMPTY = "Results fill in as runs end. Press 1 to launch a preset."
_WATCH = " Monitor (2) has details."
_PROGRESS_SECONDS = 0.5
_LARGE_WIDTH, _LARGE_HEIGHT = 120, 30
_NEW_PAIRS = "(pairs)"  # no score can have this name
_ABOUT_PAIRS = """\
A minimal pair is a grammatical sentence and an ungrammatical twin. pairs_accuracy is the share of \
pairs in which a model finds the grammatical one more likely, so 0.5 is chance. Nothing is trained.

The path of a file or folder: JSONL with sentence_good and sentence_bad (BLiMP), or a bad line \
followed by its good one (Zorro)."""


class CompareScreen(LabScreen):
    TAB = "compare"
    AUTO_FOCUS = "#results"
    HELP = (
        "Runs that differ only by seed form a row, and ★ marks the best. The left and right keys "
        "pick a column, which the line below the table explains. An interval allows for the seeds "
        "and for the scored text being a sample. A verdict also allows for the number of "
        "comparisons, so it can be more cautious than its interval. In the plot of intervals, P "
        "marks the published figures' own difference. Runs with a budget have a frontier, and a "
        "search has its trials: n turns to those tables."
    )
    TERMS = (
        *("arm", "baseline", "n", "ppl", "bpb", "Δ %", "95% interval", "verdict", "to settle"),
        *("minimal pairs", "paradigm", "code version", "outside model", "frontier"),
        *("trial", "each-arm search"),
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", show=False, tooltip="Open the page of the row's first run"),
        Binding("l", "lens", "lens", tooltip="See where in the text it gains"),
        Binding("c", "confirm", "confirm", tooltip="Run more seeds of this row and its baseline"),
        Binding("v", "next_view", show=False, tooltip="Show the next plot or table"),
        Binding("m", "metric", "metric", tooltip="Rank and test by another score"),
        Binding("d", "diff", "diff", tooltip="Show the code and settings that differ from a row"),
        Binding("e", "export", "export", tooltip="Export a table, picture, model or bundle"),
        Binding("o", "sort", "sort", tooltip="Sort by the column, reverse it, or stop sorting"),
        Binding("s", "score_pairs", "pairs", tooltip="Score these runs on minimal pairs"),
        Binding("f", "full", show=False, tooltip="Give the plot or table below the whole screen"),
        Binding("escape", "full(False)", show=False),
        Binding("x", "axis('x')", show=False, tooltip="Choose the plot's x axis"),
        Binding("y", "axis('y')", show=False, tooltip="Choose the plot's y axis"),
        Binding("X", "scale('x')", show=False, tooltip="Make x logarithmic, or linear"),
        Binding("Y", "scale('y')", show=False, tooltip="Make y logarithmic, or linear"),
        Binding("n", "next_table", show=False, tooltip="Next table: frontier, trials, other text"),
        Binding("p", "pool", show=False, tooltip="Pool seeds that ran on different code"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.picker = ComparisonPicker()
        self.finding = Static(id="finding")
        self.results = ResultsTable("results")
        self.meaning = Static(id="meaning")
        self.views = ComparisonViews()
        self.beside = CurvesAndCost(CurveCache(self.app.store))
        self.footnotes = Static(id="footnotes")
        self.background = Background(self, self._show_error)
        self.pool_code = False
        self.reports: list[Report] = []
        self.table_number = 0
        self.score = ""
        """The heading of the score in the table that is shown."""
        self.followed: str | None = None
        self.scoring = ""
        """What is being scored on minimal pairs."""
        self.pairs_path = ""
        self.has_moved = False
        """Until the user moves it, the cursor follows the best row."""
        self.inputs: object = None
        """The inputs of the latest comparison, so that it is not repeated."""
        self.started_at: float | None = None
        """When the comparison began. None once it has finished."""

    def compose_body(self) -> Iterable[Widget]:
        yield self.picker
        yield self.finding
        with Horizontal():
            with Vertical(id="main"):
                yield titled(self.results, "Results")
                yield self.meaning
                yield self.views
            yield self.beside
        yield self.footnotes

    def on_mount(self) -> None:
        self.set_interval(_PROGRESS_SECONDS, self._show_progress)

    def on_resize(self) -> None:
        self.set_class(
            self.size.width >= _LARGE_WIDTH and self.size.height >= _LARGE_HEIGHT, "-large"
        )

    @property
    def report(self) -> Report | None:
        return self.reports[self.table_number % len(self.reports)] if self.reports else None

    @property
    def row(self) -> Row | None:
        """The one under the cursor."""
        place = self.results.row
        return self.report.rows[place] if self.report and place is not None else None

    @on(Select.Changed)
    def _choice_changed(self, event: Select.Changed) -> None:
        # The selection may be a row of the second experiment, until that is changed.
        is_shown = self.app.experiment in self.picker.experiments
        if event.select is self.picker.experiment or not is_shown:
            self.app.select(self.picker.experiment.picked)
        self.show_snapshot()

    def show_snapshot(self) -> None:
        if self.app.only_marked:
            self.picker.show_marked(self.app.marked_runs, self.app.ranked_by)
        else:
            self.picker.show(self.app.snapshot, self.app.experiment)
        runs = self.picker.runs
        experiments = [self.app.snapshot.experiments[name] for name in self.picker.experiments]
        if self.app.only_marked:  # a search's finding needs its trials
            with_trials = {run.experiment for run in runs if run.trial}
            experiments = [one for one in experiments if one.id in with_trials]
        states = [(run.id, run.is_active or run.revision) for run in runs]
        searches = [experiment.search_state for experiment in experiments]
        # A score that has just been added reaches the snapshot a moment later.
        metric = self.picker.metric
        metric = metric if metric and any(metric in run.metrics for run in runs) else None
        choices = self.picker.baseline, self.pool_code, metric
        inputs = states, searches, choices, self.app.theme
        if inputs == self.inputs:
            return self._go_to_selection()
        self.inputs = inputs
        self.started_at = time.monotonic()
        if self.report and self.report.rows[0].run.experiment not in self.picker.experiments:
            self.reports = []
            self.table_number = 0
        if not self.reports:
            self._show()
        task = partial(reports_of, experiments, runs, *choices)
        self.background.run(task, partial(self._compared, inputs))

    def _compared(self, inputs: object, reports: list[Report]) -> None:
        if inputs == self.inputs:
            self.started_at = None
            self.reports = reports
            self._show()

    def _show_error(self, error: Exception) -> None:
        self.started_at = None
        self.reports = []
        self._show()
        self.finding.update(literal(f"These runs cannot be compared. {error_words(error)}", "red"))

    def _show_progress(self) -> None:
        if self.started_at and (seconds := time.monotonic() - self.started_at) >= 1:
            self.finding.update(f"{self._comparing()} {seconds:.0f} s")

    def _comparing(self) -> str:
        return f"Comparing {counted(len(self.picker.runs), 'run')}…"

    def _show(self) -> None:
        report = self.report
        self.views.show(report)
        self.beside.show(report)
        if not report:
            waiting = Text.assemble("No run has finished.", self._unfinished_note(), _WATCH)
            empty = waiting if self.picker.runs else _EMPTY
            self.finding.update(self._comparing() if self.started_at else empty)
            self.results.clear()
            self.meaning.update("")
            self.footnotes.update("")
            return
        self.finding.update(Text.assemble(literal(report.finding, "bold"), self._unfinished_note()))
        self.footnotes.update(literal(" ".join(report.notes)))
        self._show_results(report)
        self._go_to_selection()
        self._follow_cursor()
        if not self.app.lens_numerics.child:
            self.app.lens_numerics.ask(WarmUpRequest())

    def _show_results(self, report: Report) -> None:
        shown = self.results.table
        is_new_table = shown["title"] != report.results["title"] or self.score != report.score
        self.score = report.score
        self.results.show(report.results, report.labels, report.best)
        if self.has_moved and not is_new_table:
            self.followed = None  # its row may have moved, as others ended or were deleted
        if is_new_table:
            scores = [n for n, name in enumerate(report.results["columns"]) if name == report.score]
            with self.results.prevent(ResultsTable.ColumnChanged):
                self.results.go_to_column(scores[0] if scores else 0)
        if is_new_table or not self.has_moved:
            self.has_moved = False
            self.results.show_row(report.best or 0)
        set_title(self.results, report.results["title"])
        hints = [Hint("enter", "open", "screen.open"), Hint("←→", "column", "focused.column(1)")]
        if len(self.reports) > 1:
            following = self.reports[(self.table_number + 1) % len(self.reports)]
            hints.append(Hint("n", one_line(following.name).plain, "screen.next_table"))
        set_hints(self.results, hints, self.size.width)

    def _unfinished_note(self) -> Text:
        runs = [run for run in self.picker.runs if not run.trial]
        words = Text()
        if active := sum(run.is_active for run in runs):
            words.append(f" {counted(active, 'run')} to come.", "cyan")
        if ended := sum(run.state in ("failed", "stopped", "interrupted") for run in runs):
            words.append(f" {counted(ended, 'run')} did not finish.", "yellow")
        if metric := self.picker.metric:
            lacking = sum(run.state == "done" and metric not in run.metrics for run in runs)
            if 0 < lacking < len(runs):
                words.append(f" Left out: {counted(lacking, 'run')} with no {metric}.", "yellow")
        return words.append(self.scoring, "cyan")

    def _go_to_selection(self) -> None:
        run = self.app.selected_run
        if not (run and run.id != self.followed and self.report):
            return
        for place, row in enumerate(self.report.rows):
            if run.id in (each.id for each in row.runs):
                self.followed, self.has_moved = run.id, True
                self.results.show_row(place)
                self._follow_cursor()

    @on(Rows.Moved, "#results")
    def _cursor_moved(self) -> None:
        self.has_moved = True
        if self.row:
            self.followed = self.row.run.id
            self.app.select(self.followed)
        self._follow_cursor()

    @on(Rows.Moved)
    def _moved_beside(self, event: Rows.Moved) -> None:
        for table in self._other_tables:
            if table is event.rows and table.row is not None:
                self.results.move_to(self.results.order.index(table.row))

    @property
    def _focused_table(self) -> ResultsTable:
        return self.focused if isinstance(self.focused, ResultsTable) else self.results

    @property
    def _other_tables(self) -> list[ResultsTable]:
        """They have the same rows as the results, and one cursor with them."""
        is_study = isinstance(self.report, StudyReport)
        return [self.views.cost, self.views.settings, self.beside.cost] if is_study else []

    def _follow_cursor(self) -> None:
        for table in self._other_tables:
            table.show_row(self.results.row or 0)
        if isinstance(self.report, StudyReport) and self.row and self.row.group:
            self.views.show_intervals(self.report.ranking, self.row.run)
            self.beside.follow(self.report.ranking, self.row.group)
        is_new_score = self.picker.metric and not self.has_moved
        about_row = "" if is_new_score else self._about_row()
        self._say(about_row or self._about_column(self._focused_table.heading))

    @on(ResultsTable.ColumnChanged)
    def _explain(self, event: ResultsTable.ColumnChanged) -> None:
        self._say(self._about_column(event.heading))

    def _about_column(self, heading: str) -> str:
        scores = self.row.run.metrics.score_metrics() if self.row else {}
        words = score_meaning(scores[heading]) if heading in scores else meaning_of(heading)
        return f"{heading}: {words}" if words else ""

    def _about_row(self) -> str:
        """What sets the row apart, where no column says it."""
        if not (row := self.row):
            return ""
        if row.group and row.group.has_other_code:
            return "code=: the same settings on other code. d shows the diff, p pools seeds"
        if row.group and len(row.group.codes) > 1:
            return "This row pools seeds from different code. p sets them apart"
        if "plugins=" in row.label:
            return "plugins=: the version of your files that it ran. d shows the diff"
        if row.run.metrics.tokenizer == "hf" and row.run.config.init:
            return self._about_column("outside model")
        if row.group and row.group.is_withheld_by_holm:
            return "after Holm: among this many rows, such a gap could be chance. c adds seeds"
        if row.group and row.group.arm == "default" and (differing := self._differing(row.group)):
            return f"default: the arm with {differing}"
        experiment = self.app.snapshot.experiments.get(row.run.experiment)
        is_each_arm = experiment and (experiment.search or {}).get("keys_by_arm")
        return self._about_column("each-arm search") if is_each_arm else ""

    def _differing(self, group: Group) -> str:
        """Its values of the settings that the other arms change."""
        has_others = any(run.arm != group.arm for run in self.picker.runs)
        return " ".join(setting_words(group.settings)[0]) if has_others else ""

    def _say(self, words: str) -> None:
        self.meaning.update(one_line(words), layout=False)

    @on(ResultsTable.Chosen)
    def action_open(self) -> None:
        if self.row and self.focused is not self.views.paradigms:  # its rows are no arms
            self.app.open_run(self.row.run.id)

    def action_lens(self) -> None:
        if not (row := self.row):
            return
        if row.run.metrics.ppl is None:
            self.app.tell("This row has no score, so there is no loss to look at.")
        else:
            self.app.open_lens(row.run.id, row.against.id if row.against else None)

    def action_confirm(self) -> None:
        if self.row and self.row.group:
            confirm(self.app, self.row.group)
        elif self.row:
            self.app.tell("A search confirms its best trial by itself, once all have ended.")

    def action_next_view(self) -> None:
        self.views.show_next()
        if self.has_class("-view-only"):
            self.views.shown.focus()

    def action_full(self, can_enter: bool = True) -> None:
        if not (can_enter or self.has_class("-view-only")):
            self.app.action_go_back()
        is_full = can_enter and not self.has_class("-view-only")
        self.set_class(is_full, "-view-only")
        self.views.show_panel(self.views.shown)
        self.call_after_refresh((self.views.shown if is_full else self.results).focus)

    def action_metric(self) -> None:
        done = [run for run in self.picker.runs if run.state == "done" and not run.trial]
        if not any(run.metrics.protocol for run in done):
            return self.app.tell("No run here has a score yet.")

        def picked(name: str | None) -> None:
            return self.action_score_pairs() if name == _NEW_PAIRS else self._rank_by(name)

        more = {_NEW_PAIRS: option_text("minimal pairs…", "score these runs on a file of them")}
        run_actions.pick_metric(self.app, done, self.picker.metric, picked, more)

    def _rank_by(self, metric: str | None) -> None:
        self.picker.metric = metric
        self.table_number = 0
        self.show_snapshot()

    def action_score_pairs(self) -> None:
        names = self.picker.experiments
        if self.scoring or not any(run.metrics.protocol for run in self.picker.runs):
            return self.app.tell(self.scoring.strip() or "No run here has a model to score yet.")

        def score(path: str) -> None:
            for name in names:
                run_command(["eval", name, f"--pairs={path}", "--json"])

        def ended(error: Exception | None) -> None:
            self.scoring = ""
            self.app.poll_now.set()
            self._show()
            if error:
                self.app.push_screen(Notice("Scoring on pairs failed", error_words(error)))
            elif names == self.picker.experiments:
                self._rank_by(PAIRS_ACCURACY)

        def start(path: str) -> None:
            self.pairs_path = path
            self.scoring = " Scoring on minimal pairs…"
            self._show()
            Background(self.app, ended).run(partial(score, path), ended)

        question = Question("Score on minimal pairs", _ABOUT_PAIRS, self.pairs_path)
        ask_path(self.app, question, start, takes_folder=True)

    def action_diff(self) -> None:
        if not (self.report and (row := self.row) and len(self.report.rows) > 1):
            return self.app.tell("It takes two rows to differ.")
        others = {other.run.id: other for other in self.report.rows if other is not row}

        def show(run_id: str | None) -> None:
            if run_id:
                old = others[run_id]
                show_diff(self.app, f"From {old.label} to {row.label}", old.run, row.run)

        base = (id_ for id_, one in others.items() if row.against in one.runs)
        options = {id_: one_line(other.label) for id_, other in others.items()}
        if len(others) == 1:
            return show(next(iter(others)))
        dialog = Pick(f"Diff {row.label} against", options, next(base, next(iter(others))))
        self.app.push_screen(dialog, show)

    def action_axis(self, side: str) -> None:
        sweep = self.views.sweep
        if isinstance(self.report, SearchReport):
            self.views.scroll_effects(int(self.views.effects.display))
            self.views.show_panel(self.views.effects)
        elif sweep.view:
            self.views.show_panel(sweep)
            current = sweep.view.x if side == "x" else sweep.view.y
            options = {
                name: option_text(a.label, meaning_of(a.label)) for name, a in sweep.axes.items()
            }
            dialog = Pick(f"The {side} axis", options, current.name)
            self.app.push_screen(dialog, lambda name: sweep.choose(side, name) if name else None)

    def action_scale(self, side: str) -> None:
        if isinstance(self.report, StudyReport):
            self.views.show_panel(self.views.sweep)
            self.views.sweep.flip_scale(side)

    def action_next_table(self) -> None:
        self.table_number += 1
        self._show()

    def action_sort(self) -> None:
        self._focused_table.sort_by_column()

    def action_pool(self) -> None:
        self.pool_code = not self.pool_code
        self.show_snapshot()

    def action_export(self) -> None:
        from agpt_tui.screens.exporting import Exportable, export

        options = ["--pool-code"] if self.pool_code else []
        if self.picker.metric:
            options.append(f"--metric={self.picker.metric}")
        if self.picker.baseline:
            options.append(f"--baseline={self.picker.baseline}")
        if names := self.picker.experiments:
            exportable = Exportable(
                experiments=[self.app.snapshot.experiments[name] for name in names],
                run=self.row.run if self.row else None,
                options=options,
                plot_options=self.views.sweep.export_options(),
                has_budgets=self.views.frontier in self.views.panels,
                only=[run.id for run in self.picker.runs] if self.app.only_marked else (),
            )
            export(self.app, exportable)
