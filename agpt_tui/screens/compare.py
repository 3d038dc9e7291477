"""The Compare screen: an experiment's results, verdicts and plots."""

import time
from collections.abc import Iterable
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual import on
from textual.binding import Binding, BindingType
from textual.widget import Widget
from textual.widgets import Select, Static

from agpt_core.base.printable import counted
from agpt_core.interactive.messages import WarmUpRequest
from agpt_core.runs.comparison.axes import Axis
from agpt_tui.background import Background
from agpt_tui.dialogs import Pick
from agpt_tui.glossary import meaning_of
from agpt_tui.reports import Report, Row, SearchReport, StudyReport, reports_of
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.screens.extending import confirm
from agpt_tui.text import error_words, literal, one_line
from agpt_tui.widgets.chart import set_title
from agpt_tui.widgets.comparison import ComparisonPicker, ComparisonViews
from agpt_tui.widgets.hints import Hint, set_hints
from agpt_tui.widgets.rows import Rows
from agpt_tui.widgets.tables import ResultsTable

_EMPTY = "Results fill in as runs end. Press 1 to launch a preset, or 2 to watch."
_PROGRESS_SECONDS = 0.5


class CompareScreen(LabScreen):
    TAB = "compare"
    AUTO_FOCUS = "#results"
    HELP = (
        "Runs that differ only by seed form a row, and ★ marks the best. The left and right keys "
        "pick a column, which the line below the table explains. An interval allows for the seeds "
        "and for the scored text being a sample. A verdict also allows for the number of "
        "comparisons, so it can be more cautious than its interval. In the plot of intervals, P "
        "marks the published figures' own difference."
    )
    TERMS = ("arm", "baseline", "n", "ppl", "Δ %", "95% interval", "verdict", "to settle", "trial")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("l", "lens", "lens", key_display="enter", tooltip="See where in the text it gains"),
        Binding("c", "confirm", "confirm", tooltip="Run more seeds of this row and its baseline"),
        Binding("v", "next_view", "view", tooltip="Show the next plot or table"),
        Binding("e", "export", "export", tooltip="Export a table, picture, model or bundle"),
        Binding("o", "sort", "sort", tooltip="Sort by the column, reverse it, or stop sorting"),
        Binding("x", "axis('x')", show=False, tooltip="Choose the plot's x axis"),
        Binding("y", "axis('y')", show=False, tooltip="Choose the plot's y axis"),
        Binding("X", "scale('x')", show=False, tooltip="Make x logarithmic, or linear"),
        Binding("Y", "scale('y')", show=False, tooltip="Make y logarithmic, or linear"),
        Binding("n", "next_table", show=False, tooltip="Show the trials, or another text's runs"),
        Binding("p", "pool", show=False, tooltip="Pool seeds that ran on different code"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.picker = ComparisonPicker()
        self.finding = Static(id="finding")
        self.results = ResultsTable("results")
        self.meaning = Static(id="meaning")
        self.views = ComparisonViews()
        self.footnotes = Static(id="footnotes")
        self.background = Background(self, self._show_error)
        self.pool_code = False
        self.reports: list[Report] = []
        self.table_number = 0
        self.has_moved = False
        """Until the user moves it, the cursor follows the best row."""
        self.inputs: object = None
        """The inputs of the latest comparison, so that it is not repeated."""
        self.started_at: float | None = None
        """When the comparison began. None once it has finished."""

    def compose_body(self) -> Iterable[Widget]:
        yield self.picker
        yield self.finding
        yield titled(self.results, "Results")
        yield self.meaning
        yield self.views
        yield self.footnotes

    def on_mount(self) -> None:
        self.set_interval(_PROGRESS_SECONDS, self._show_progress)

    @property
    def report(self) -> Report | None:
        return self.reports[self.table_number % len(self.reports)] if self.reports else None

    @property
    def row(self) -> Row | None:
        """The one under the cursor."""
        place = self.results.row
        return self.report.rows[place] if self.report and place is not None else None

    @on(Select.Changed)
    def _choice_changed(self) -> None:
        self.app.experiment = self.picker.experiment.picked
        self.show_snapshot()

    def show_snapshot(self) -> None:
        self.picker.show(self.app.snapshot, self.app.experiment)
        runs = self.picker.runs
        experiments = [self.app.snapshot.experiments[name] for name in self.picker.experiments]
        states = [(run.id, run.is_active or run.state) for run in runs]
        searches = [experiment.search_state for experiment in experiments]
        inputs = states, searches, self.picker.baseline, self.pool_code, self.app.theme
        if inputs == self.inputs:
            return
        self.inputs = inputs
        self.started_at = time.monotonic()
        if self.report and self.report.rows[0].run.experiment not in self.picker.experiments:
            self.reports = []
            self.table_number = 0
        if not self.reports:
            self._show()
        task = partial(reports_of, experiments, runs, self.picker.baseline, self.pool_code)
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
        if not report:
            self.finding.update(self._comparing() if self.started_at else _EMPTY)
            self.results.clear()
            self.meaning.update("")
            self.footnotes.update("")
            return
        self.finding.update(Text.assemble(literal(report.finding, "bold"), self._unfinished_note()))
        self.footnotes.update(literal(" ".join(report.notes)))
        self._show_results(report)
        self._follow_cursor()
        if not self.app.lens_numerics.child:
            self.app.lens_numerics.ask(WarmUpRequest())

    def _show_results(self, report: Report) -> None:
        is_new_table = self.results.table["title"] != report.results["title"]
        self.results.show(report.results, report.labels, report.best)
        if is_new_table:
            scores = [n for n, name in enumerate(report.results["columns"]) if name == report.score]
            self.results.go_to_column(scores[0] if scores else 0)
        if is_new_table or not self.has_moved:
            self.has_moved = False
            with self.results.prevent(Rows.Moved):
                self.results.move_to(self.results.order.index(report.best or 0))
        set_title(self.results, report.results["title"])
        hints = [Hint("←→", "column", "focused.column(1)")]
        if len(self.reports) > 1:
            following = self.reports[(self.table_number + 1) % len(self.reports)]
            words = "trials" if isinstance(following, SearchReport) else "next table"
            hints.append(Hint("n", words, "screen.next_table"))
        set_hints(self.results, hints, self.size.width)

    def _unfinished_note(self) -> Text:
        runs = [run for run in self.picker.runs if not run.trial]
        words = Text()
        if active := sum(run.is_active for run in runs):
            words.append(f" {counted(active, 'run')} to come.", "cyan")
        if ended := sum(run.state in ("failed", "stopped", "interrupted") for run in runs):
            words.append(f" {counted(ended, 'run')} did not finish.", "yellow")
        return words

    @on(Rows.Moved, "#results")
    def _cursor_moved(self) -> None:
        self.has_moved = True
        self._follow_cursor()

    def _follow_cursor(self) -> None:
        if isinstance(self.report, StudyReport) and self.row:
            self.views.show_intervals(self.report.ranking, self.row.run)

    @on(ResultsTable.ColumnChanged)
    def _explain(self, event: ResultsTable.ColumnChanged) -> None:
        words = meaning_of(event.heading)
        self.meaning.update(one_line(f"{event.heading}: {words}" if words else ""), layout=False)

    @on(ResultsTable.Chosen)
    def _row_chosen(self, event: ResultsTable.Chosen) -> None:
        if self.report:
            self._open_in_lens(self.report.rows[event.row])

    def action_lens(self) -> None:
        if self.row:
            self._open_in_lens(self.row)

    def _open_in_lens(self, row: Row) -> None:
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
        self.views.show_view(self.views.current + 1)

    def action_axis(self, side: str) -> None:
        sweep = self.views.sweep
        if isinstance(self.report, SearchReport):
            self.views.scroll_effects(int(self.views.effects.display))
            self.views.show_panel(self.views.effects)
        elif sweep.view:
            self.views.show_panel(sweep)
            current = sweep.view.x if side == "x" else sweep.view.y
            options = {name: _axis_option(axis) for name, axis in sweep.axes.items()}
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
        table = self.focused if isinstance(self.focused, ResultsTable) else self.results
        table.sort_by_column()

    def action_pool(self) -> None:
        self.pool_code = not self.pool_code
        self.show_snapshot()

    def action_export(self) -> None:
        from agpt_tui.screens.exporting import Exportable, export

        options = ["--pool-code"] if self.pool_code else []
        if self.picker.baseline:
            options.append(f"--baseline={self.picker.baseline}")
        if names := self.picker.experiments:
            exportable = Exportable(
                experiments=[self.app.snapshot.experiments[name] for name in names],
                run=self.row.run if self.row else None,
                options=options,
                plot_options=self.views.sweep.export_options(),
                has_budgets=self.views.has_frontier,
            )
            export(self.app, exportable)


def _axis_option(axis: Axis) -> Text:
    words = Text.assemble(axis.label.ljust(20), " ", (meaning_of(axis.label), "dim"))
    words.no_wrap = True
    return words
