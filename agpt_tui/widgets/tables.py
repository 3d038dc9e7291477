"""Results tables as widgets show them."""

from collections.abc import Sequence

from rich.text import Text
from textual.widgets import DataTable

from agpt_core.base.printable import format_cell
from agpt_core.base.tables import Table
from agpt_tui.screens.base import one_line
from agpt_tui.styles import WORD_STYLES


class ResultsTable(DataTable[Text]):
    def __init__(self, id: str) -> None:
        super().__init__(
            id=id, cursor_type="row", fixed_columns=1, cursor_foreground_priority="css"
        )

    def show(self, table: Table, headings: Sequence[str] = (), *, tight: bool = False) -> None:
        row, (x, y) = self.cursor_row, self.scroll_offset
        self.clear(columns=True)
        self.cell_padding, gap = (0, " ") if tight else (1, "")
        self.add_columns(*(one_line(name + gap) for name in headings or table["columns"]))
        for cells in table["rows"]:
            texts = map(format_cell, cells)
            self.add_row(*(one_line(text + gap, WORD_STYLES.get(text, "")) for text in texts))
        self.move_cursor(row=row, scroll=False)
        self.scroll_to(x, y, animate=False)
