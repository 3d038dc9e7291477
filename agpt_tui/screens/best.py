"""The Best screen: the rows of all experiments, ranked within each scored text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from rich.text import Text
from textual import events, on
from textual.binding import Binding, BindingType
from textual.timer import Timer
from textual.widget import Widget
from textual.widgets import Input, Static

from agpt_core.base.printable import counted
from agpt_core.base.tables import Table
from agpt_core.runs.notes import RunFilter
from agpt_core.runs.reports.leaderboard import Leaderboard, leaderboards
from agpt_core.runs.reports.runs import run_table
from agpt_core.runs.store.records import Run
from agpt_tui.background import Background
from agpt_tui.glossary import meaning_of
from agpt_tui.screens import run_actions
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.shell import Shell
from agpt_tui.text import error_words, literal, one_line
from agpt_tui.widgets.fields import Field
from agpt_tui.widgets.hints import Hint, set_hints, set_title
from agpt_tui.widgets.rows import Rows
from agpt_tui.widgets.tables import ResultsTable

_EMPTY = "Every run of every experiment is ranked here. Press 1 to launch a preset."
_TYPING_SECONDS = 0.2
_MAX_TEXTS_SHOWN = 4
_MEANINGS = {
    "run": "the row's first seed, which Enter opens",
    "#": "the row's rank on this text",
    "name": "the run's name, or its experiment's",
    "code": "the version of agpt and of the plugins; these rows differ in nothing else",
}


@dataclass(frozen=True)
class _Section:
    """A leaderboard, or the runs that are in none."""

    table: Table
    rows: list[list[Run]]
    summary: str
    keys: dict[str, str] = field(default_factory=dict)
    is_ranked: bool = False

    def row_of(self, target: str | None) -> int | None:
        """The first row that has this run, or a run of this experiment."""
        rows = enumerate(self.rows)
        return next((n for n, runs in rows for r in runs if target in (r.id, r.experiment)), None)


def _ranked_section(board: Leaderboard) -> _Section:
    ranking = board.ranking
    metric = ranking.metric
    best = f"{metric.label} {metric.text(ranking.score(ranking.groups[0]))}"
    rows = [[*group.runs, *group.twins, *group.repeats] for group in ranking.groups]
    return _Section(
        board.table, rows, f"{counted(len(rows), 'row')}, best {best}", board.keys, True
    )


def _sections(runs: Iterable[Run], words: str, metric: str | None) -> list[_Section]:
    found = list(filter(RunFilter(words).matches, runs))
    scored = [run for run in found if run.state == "done" and (metric or "ppl") in run.metrics]
    sections = list(map(_ranked_section, leaderboards(scored, metric)))
    ranked = {run.id for run in scored}
    if rest := [run for run in reversed(found) if run.id not in ranked]:
        table = run_table(rest, with_progress=False)
        table["title"] = f"Not ranked: unfinished, or without {metric or 'a score'}"
        sections.append(_Section(table, [[run] for run in rest], counted(len(rest), "run")))
    return sections


class _Texts(Rows):
    """The sections, one to a line."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "app.focus_next", show=False)]

    def __init__(self) -> None:
        super().__init__("texts")
        self.sections: Sequence[_Section] = ()

    def show(self, sections: Sequence[_Section], current: int) -> None:
        self.sections = sections
        self.display = bool(sections)
        self.styles.height = min(len(sections), _MAX_TEXTS_SHOWN) + 2
        self.set_count(len(sections))
        with self.prevent(Rows.Moved):
            self.move_to(current)

    def row_text(self, row: int, width: int) -> Text:
        section = self.sections[row]
        line = one_line(f" {section.table['title']}")
        line.truncate(max(1, width - len(section.summary) - 2), overflow="ellipsis", pad=True)
        return Text.assemble(line, " ", one_line(section.summary, "dim"))

    def on_click(self, event: events.Click) -> None:
        if (row := self.row_under(event)) is not None:
            self.move_to(row)


class _MarkedTable(ResultsTable):
    app: Shell
    runs: Sequence[Sequence[Run]] = ()

    def row_text(self, row: int, width: int) -> Text:
        line = super().row_text(row, width)
        if self.runs[self.order[row]][0].id not in self.app.marked:
            return line
        return Text.assemble(("+", "bold"), line[1:])


class BestScreen(LabScreen):
    TAB = "best"
    AUTO_FOCUS = "#ranked"
    HELP = (
        "Runs that differ only by seed form a row, whichever experiment launched them. Scores "
        "compare only on one text, so each has its own ranking: the validation slice stands apart "
        "from the held-out text, and so does text that a model saw in training. The columns after "
        "the score are the settings that differ among the rows.\n\n"
        "A rank is no verdict, and the best of many is partly luck. Mark rows with Space, and "
        "press c to test them against each other. `agpt runs --best` prints these tables."
    )
    TERMS = ("run", "arm", "n", "ppl", "range", "held-out", "validation")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", show=False, tooltip="Open the run's page"),
        Binding("g", "generate", "generate", tooltip="Generate from the run"),
        Binding("space", "mark", "mark", tooltip="Mark the row, to compare or overlay it"),
        Binding("slash", "filter", "filter", tooltip="Filter by name, note, state or key=value"),
        Binding("m", "score", "metric", tooltip="Rank by another score"),
        Binding("o", "sort", "sort", tooltip="Sort by the column, reverse it, or stop sorting"),
        Binding("c", "show_marked('compare')", show=False, tooltip="Compare the marked rows"),
        Binding("v", "show_marked('monitor')", show=False, tooltip="Overlay their curves"),
        Binding("u", "unmark", show=False, tooltip="Unmark all rows"),
        Binding("n", "next_text(1)", show=False, tooltip="Show the next text's ranking"),
        Binding("N", "next_text(-1)", show=False, tooltip="Show the one before"),
        Binding("escape", "reset", show=False, tooltip="Clear the filter"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.filter = Field(placeholder="words, or lr=0.01", id="filter")
        self.texts = _Texts()
        self.table = _MarkedTable("ranked")
        self.meaning = Static(id="meaning")
        self.notes = Static(id="ranking-notes")
        self.background = Background(self, self._show_error)
        self.inputs: tuple[object, ...] = ()
        """Those of the latest ranking, so that it is not repeated."""
        self.followed: str | None = None
        self.hints: list[Hint] = []
        self.typing: Timer | None = None

    def compose_body(self) -> Iterable[Widget]:
        yield self.filter
        yield titled(self.texts, "Scored texts")
        yield titled(self.table, "All runs")
        yield self.meaning
        yield self.notes

    def on_mount(self) -> None:
        self.texts.display = False
        self.notes.update("Ranking…")

    @property
    def section(self) -> _Section | None:
        return self.texts.sections[self.texts.cursor] if self.texts.sections else None

    @property
    def runs(self) -> Sequence[Run]:
        """Those of the row under the cursor."""
        return () if self.table.row is None else self.table.runs[self.table.row]

    def show_snapshot(self) -> None:
        snapshot = self.app.snapshot
        inputs = snapshot.outline, self.filter.value, self.app.ranked_by
        if snapshot.revision >= 0 and inputs != self.inputs:
            if inputs[1:] != self.inputs[1:]:
                self.notes.update("Ranking…")
            self.inputs = inputs
            task = partial(_sections, snapshot.runs.values(), self.filter.value, self.app.ranked_by)
            self.background.run(task, self._show)
        self._follow_selection()
        self._show_hints()

    def _show_error(self, error: Exception) -> None:
        self._show([])
        self.notes.update(literal(f"These runs cannot be ranked. {error_words(error)}", "red"))

    def _show(self, sections: list[_Section]) -> None:
        """The text stays. So does the cursor's run, once the user has selected it."""
        titles = [section.table["title"] for section in sections]
        title = self.table.table["title"]
        self.texts.show(sections, titles.index(title) if title in titles else 0)
        self._show_section()
        self._follow_selection()

    def _show_section(self) -> None:
        section = self.section
        self.table.runs = section.rows if section else ()
        if not section:
            self.table.clear()
            set_title(self.table, "All runs")
            self.meaning.update("")
            self.notes.update("No run matches. Esc clears." if self.filter.value else _EMPTY)
            return
        self.table.show(section.table, best=0 if section.is_ranked else None)
        set_title(self.table, section.table["title"])
        self.notes.update(literal(section.table["note"]))
        row = section.row_of(self.app.selection) if self.app.selected_run else None
        self.table.show_row(self.table.order[0] if row is None else row)
        self.table.go_to_column(self.table.column)
        self._show_hints()

    def _follow_selection(self) -> None:
        """Go to the selected run's row, or else to the top of its experiment's ranking."""
        sections = self.texts.sections
        if self.app.selection == self.followed or not sections:
            return
        self.followed = self.app.selection
        for target in (self.followed, self.app.experiment):
            for number, section in enumerate(sections):
                if section.is_ranked and section.row_of(target) is not None:
                    self.texts.show(sections, number)
                    return self._show_section()

    def _show_hints(self) -> None:
        hints = [Hint("enter", "open", "screen.open"), Hint("←→", "column", "focused.column(1)")]
        if self.app.marked_runs:
            hints = [
                Hint("c", "compare marked", "screen.show_marked('compare')"),
                Hint("v", "overlay", "screen.show_marked('monitor')"),
                Hint("u", "unmark", "screen.unmark"),
                *hints,
            ]
        if hints != self.hints:
            self.hints = hints
            set_hints(self.table, hints, self.size.width)
            set_hints(self.texts, [Hint("n", "next text", "screen.next_text(1)")], self.size.width)

    @on(Rows.Moved, "#texts")
    def _text_picked(self) -> None:
        self._show_section()
        self._select()

    @on(Rows.Moved, "#ranked")
    def _select(self) -> None:
        if self.runs and self.app.selection not in {run.id for run in self.runs}:
            self.app.select(self.runs[0].id)
        self.followed = self.app.selection

    @on(ResultsTable.ColumnChanged)
    def _explain(self, event: ResultsTable.ColumnChanged) -> None:
        term = self.section.keys.get(event.heading, event.heading) if self.section else ""
        words = _MEANINGS.get(term) or meaning_of(term)
        self.meaning.update(one_line(f"{term}: {words}" if words else ""), layout=False)

    @on(Input.Changed)
    def _filter_changed(self) -> None:
        if self.typing:
            self.typing.stop()
        self.typing = self.set_timer(_TYPING_SECONDS, self.show_snapshot)

    @on(Input.Submitted)
    def _filter_entered(self) -> None:
        self.table.focus()

    @on(ResultsTable.Chosen)
    def action_open(self) -> None:
        if self.runs:
            self._select()
            self.app.open_run(self.app.selection or "")

    def action_generate(self) -> None:
        if self.runs:
            self._select()
            run_actions.try_model(self.app, "generate")

    def action_mark(self) -> None:
        if ids := {run.id for run in self.runs}:
            marked = self.app.marked
            self.app.marked = marked - ids if self.runs[0].id in marked else marked | ids
            self.table.move_to(self.table.cursor + 1)
            self._show_hints()

    def action_unmark(self) -> None:
        self.app.marked = set()
        self.table.redraw()
        self._show_hints()

    def action_show_marked(self, screen: str) -> None:
        app = self.app
        if not (marked := [run.id for run in app.marked_runs]):
            return app.tell("Mark some rows first, with Space.")
        if app.selection not in marked:
            app.select(marked[0])
        app.visit(screen, only_marked=True)

    def action_next_text(self, step: int) -> None:
        self.texts.move_to((self.texts.cursor + step) % max(1, self.texts.count))

    def action_sort(self) -> None:
        self.table.sort_by_column()

    def action_filter(self) -> None:
        self.filter.display = True
        self.filter.focus()

    def action_reset(self) -> None:
        self.filter.value = ""
        self.filter.display = False
        self.call_after_refresh(self.table.focus)

    def action_score(self) -> None:
        run_actions.pick_metric(
            self.app, self.app.snapshot.runs.values(), self.app.ranked_by, self._rank_by
        )

    def _rank_by(self, metric: str | None) -> None:
        self.app.ranked_by = metric
        self.show_snapshot()
