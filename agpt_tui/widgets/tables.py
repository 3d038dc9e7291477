"""A results table. Its first column and its best row stay in view, however far it scrolls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.cells import cell_len
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message

from agpt_core.base.printable import format_cell, printable
from agpt_core.base.tables import Cell, Table, cell_value
from agpt_core.runs.reports.plots import Label
from agpt_tui.glossary import meaning_of
from agpt_tui.styles import BEST_MARK
from agpt_tui.text import cell_text, fit_labels, one_line
from agpt_tui.widgets.rows import Rows

_MIN_LABEL_WIDTH = 16
_MUST_SHOW = {"to settle": _MIN_LABEL_WIDTH, "verdict": 10}
"""To keep the columns up to each of these in view, labels shrink as far as this width."""
_EDGE = 1  # for the scrollbar, or the mark that more columns follow
_LAYOUTS = (False, 2), (True, 2), (True, 1)
"""Whether cells are brief, and the gap between columns. The first that fits is used."""


def sort_key(cell: Cell) -> tuple[float, str]:
    return cell_value(cell) or 0.0, format_cell(cell)


class ResultsTable(Rows):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "column(-1)", show=False),
        Binding("right", "column(1)", show=False),
        Binding("enter", "choose", show=False),
    ]

    @dataclass
    class Chosen(Message):
        row: int
        """The row's index in the unsorted table."""

    @dataclass
    class ColumnChanged(Message):
        heading: str

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self.lines_above = 1
        self.table = Table(title="", columns=[], rows=[], note="")
        self.labels: Sequence[Label] = ()
        self.best: int | None = None
        self.order: list[int] = []
        self.column = 0
        self.sorted_by: str | None = None
        self.descending = False
        self._first_cells: list[str] = []
        self._widths: list[int] = []
        self._cell_widths: dict[tuple[int, bool], int] = {}
        """Kept for each column, compact or not, as a sort must not measure thousands of rows."""
        self._is_numeric: list[bool] = []
        self._first_scrolled = 1
        self._is_compact = False
        self._gap = 2

    @property
    def row(self) -> int | None:
        """The index of the row under the cursor, in the unsorted table."""
        return self.order[self.cursor] if self.order else None

    @property
    def heading(self) -> str:
        return self.table["columns"][self.column] if self.table["columns"] else ""

    def show(self, table: Table, labels: Sequence[Label] = (), best: int | None = None) -> None:
        """`labels` replace its first column. The cursor and the order stay as they were."""
        heading = self.heading
        self.table = table
        self.labels = labels
        self.best = best
        self.column = table["columns"].index(heading) if heading in table["columns"] else 0
        self._cell_widths = {}
        self._is_numeric = [
            any(cell_value(row[column]) is not None for row in table["rows"])
            for column in range(len(table["columns"]))
        ]
        self._sort()
        self._lay_out()
        self.refresh(layout=True)

    def show_row(self, index: int) -> None:
        """Put the cursor on a row of the unsorted table, without posting `Moved`."""
        with self.prevent(Rows.Moved):
            self.move_to(self.order.index(index))

    def clear(self) -> None:
        self.show(Table(title="", columns=[], rows=[], note=""))

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return 1 + len(self.order)

    def on_resize(self) -> None:
        self._lay_out()

    def _sort(self) -> None:
        rows = self.table["rows"]
        self.order = list(range(len(rows)))
        if self.sorted_by in self.table["columns"]:
            column = self.table["columns"].index(self.sorted_by)
            self.order.sort(key=lambda row: sort_key(rows[row][column]), reverse=self.descending)

    def _lay_out(self) -> None:
        rows = self.table["rows"]
        columns = range(len(self.table["columns"]))
        for is_compact, gap in _LAYOUTS:
            self._is_compact, self._gap = is_compact, gap
            self._widths = list(map(self._width, columns))
            if self._indent + sum(self._widths) + self._gap * len(columns) <= self.size.width:
                break
        if self.labels:
            others = sum(width + self._gap for width in self._widths[1:])
            room = max(_MIN_LABEL_WIDTH, self.size.width // 3, self.size.width - others - 3)
            for heading in (one for one in _MUST_SHOW if one in self.table["columns"]):
                needed = self._widths[1 : self.table["columns"].index(heading) + 1]
                spare = self.size.width - self._indent - _EDGE - sum(w + self._gap for w in needed)
                room = max(_MUST_SHOW[heading], min(room, spare))
            self._first_cells = fit_labels(self.labels, room)
            self._widths[0] = max(map(cell_len, [*self._first_cells, self._heading(0)]))
        overflows = len(rows) >= self.size.height > 3
        self.lines_below = int(overflows and self.best is not None)
        self._scroll_to_column()
        self.set_count(len(rows))

    def _width(self, column: int) -> int:
        key = column, self._is_compact
        if key not in self._cell_widths:
            words = {format_cell(row[column], brief=self._is_compact) for row in self.table["rows"]}
            widths = (cell_len(printable(word, one_line=True)) for word in words)
            self._cell_widths[key] = max(widths, default=0)
        heading = printable(self._heading(column), one_line=True)
        return max(self._cell_widths[key], cell_len(heading))

    def _heading(self, column: int) -> str:
        heading = self.table["columns"][column]
        if heading != self.sorted_by:
            return heading
        return heading + ("↓" if self.descending else "↑")

    def _visible_columns(self) -> list[int]:
        """A truncated number would be misread, so a numeric column shows whole or not at all."""
        shown = [0] if self._widths else []
        for column in range(self._first_scrolled, len(self._widths)):
            is_cut = self._right_edge(column) - self._gap > self.size.width - _EDGE
            if is_cut and self._is_numeric[column] and column > self._first_scrolled:
                break
            shown.append(column)
        return shown

    def _right_edge(self, last: int) -> int:
        columns = [0, *range(self._first_scrolled, last + 1)]
        return self._indent + sum(self._widths[column] + self._gap for column in columns)

    @property
    def _indent(self) -> int:
        return 1 if self.best is None else 2

    def _scroll_to_column(self) -> None:
        self._first_scrolled = 1
        while self._first_scrolled < self.column:
            if self._right_edge(self.column) <= self.size.width:
                break
            self._first_scrolled += 1

    def _joined(self, start: str, cells: list[Text]) -> Text:
        line = Text(start.ljust(self._indent))
        for column, cell in zip(self._visible_columns(), cells, strict=True):
            cell.align("right" if self._is_numeric[column] else "left", self._widths[column])
            line.append(cell).append(" " * self._gap)
        return line

    def row_text(self, row: int, width: int) -> Text:
        return self._text_of(self.order[row])

    def _text_of(self, index: int) -> Text:
        row = self.table["rows"][index]
        cells = [
            cell_text(row[column], brief=self._is_compact) for column in self._visible_columns()
        ]
        if self.labels:
            cells[0] = Text(self._first_cells[index])
        line = self._joined(BEST_MARK if index == self.best else "", cells)
        if index == self.best:
            line.stylize("bold")
        return line

    def other_text(self, y: int, width: int) -> Text:
        if y == 0:
            return self._headings(width)
        if not (self.lines_below and y == self.size.height - 1 and self.best is not None):
            return Text()
        top = self.scroll_offset.y
        if self.best in self.order[top : top + self.page]:
            return Text(f"  rows {top + 1:,} to {top + self.page:,} of {self.count:,}", "dim")
        return self._text_of(self.best)

    def _headings(self, width: int) -> Text:
        headings = [one_line(self._heading(column)) for column in self._visible_columns()]
        for column, heading in zip(self._visible_columns(), headings, strict=True):
            heading.stylize("bold underline" if column == self.column else "bold dim")
        line = self._joined("‹" if self._first_scrolled > 1 else "", headings)
        line.rstrip()
        has_more = self._widths and self._visible_columns()[-1] < len(self._widths) - 1
        if has_more or line.cell_len > width:
            line.truncate(width - 1, pad=True)
            line.append("›", "bold")
        return line

    def go_to_column(self, column: int) -> None:
        self.column = max(0, min(column, len(self._widths) - 1))
        self._scroll_to_column()
        self.redraw()
        self.post_message(self.ColumnChanged(self.heading))

    def action_column(self, step: int) -> None:
        self.go_to_column(self.column + step)

    def sort_by_column(self) -> None:
        """Cycle through ascending, descending and unsorted."""
        if self.sorted_by != self.heading:
            self.sorted_by = self.heading
            self.descending = False
        elif self.descending:
            self.sorted_by = None
        else:
            self.descending = True
        self._sort()
        self._lay_out()
        self.move_to(0)

    def action_choose(self) -> None:
        if self.row is not None:
            self.post_message(self.Chosen(self.row))

    def _column_under(self, event: events.MouseEvent) -> int | None:
        """The column whose heading is under the mouse."""
        offset = event.get_content_offset(self)
        if offset is None or offset.y != 0:
            return None
        return next((c for c in self._visible_columns() if offset.x < self._right_edge(c)), None)

    def on_mouse_move(self, event: events.MouseMove) -> None:
        column = self._column_under(event)
        meaning = "" if column is None else meaning_of(self.table["columns"][column])
        self.tooltip = Text(meaning) if meaning else None

    def on_click(self, event: events.Click) -> None:
        if (column := self._column_under(event)) is not None:
            self.go_to_column(column)
            self.sort_by_column()
        elif (row := self.row_under(event)) is not None:
            self.move_to(row)
            if event.chain > 1:
                self.action_choose()
