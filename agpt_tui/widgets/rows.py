"""A virtualized list with a cursor: only the visible lines are rendered."""

from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from agpt_tui.widgets.chart import refresh_changed, to_strip

_FAR = 10**9


class Rows(ScrollView, can_focus=True):
    COMPONENT_CLASSES: ClassVar[set[str]] = {"rows--cursor"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "turn_page(-1)", show=False),
        Binding("pagedown", "turn_page(1)", show=False),
        Binding("home", f"move({-_FAR})", show=False),
        Binding("end", f"move({_FAR})", show=False),
    ]

    @dataclass
    class Moved(Message):
        rows: "Rows"

        @property
        def control(self) -> "Rows":
            return self.rows

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.count = 0
        self.cursor = 0
        self.lines_above = 0
        """Fixed lines, such as headings."""
        self.lines_below = 0
        self._height = 0
        self._drawn: list[tuple[Text, bool]] = []

    def row_text(self, row: int, width: int) -> Text:
        raise NotImplementedError

    def other_text(self, y: int, width: int) -> Text:
        """The text of a line that holds no row, such as a heading."""
        return Text()

    @property
    def page(self) -> int:
        return max(1, self.size.height - self.lines_above - self.lines_below)

    def set_count(self, count: int) -> None:
        self.count = count
        self.cursor = max(0, min(self.cursor, count - 1))
        self.virtual_size = Size(0, self.lines_above + count + self.lines_below)
        self.redraw()

    def move_to(self, row: int) -> None:
        if not self.count:
            return
        left = self.cursor
        self.cursor = min(max(row, 0), self.count - 1)
        self._scroll_to_cursor()
        for changed in (left, self.cursor):
            self.refresh_line(self.lines_above + changed)
        self._drawn = []
        self.post_message(self.Moved(self))

    def _scroll_to_cursor(self) -> None:
        top = min(max(self.scroll_offset.y, self.cursor + 1 - self.page), self.cursor)
        # Forced, since a list that has just been filled has no scrollbar yet.
        self.scroll_to(y=top, animate=False, force=True, immediate=True)

    def on_resize(self) -> None:
        if self.size.height != self._height:  # not when rows are added, as one may have scrolled
            self._height = self.size.height
            self.call_after_refresh(self._scroll_to_cursor)

    def action_move(self, rows: int) -> None:
        self.move_to(self.cursor + rows)

    def action_turn_page(self, pages: int) -> None:
        self.move_to(self.cursor + pages * self.page)

    def row_at(self, y: int) -> int | None:
        row = y - self.lines_above + self.scroll_offset.y
        is_in_page = 0 <= y - self.lines_above < self.page
        return row if is_in_page and row < self.count else None

    def row_under(self, event: events.MouseEvent) -> int | None:
        offset = event.get_content_offset(self)
        return None if offset is None else self.row_at(offset.y)

    def redraw(self) -> None:
        drawn = [self._line(y) for y in range(self.size.height)]
        refresh_changed(self, self._drawn, drawn)
        self._drawn = drawn

    def _line(self, y: int) -> tuple[Text, bool]:
        """Its text, and whether the cursor is on it."""
        width = self.scrollable_content_region.width
        if (row := self.row_at(y)) is None:
            return self.other_text(y, width), False
        text = self.row_text(row, width)
        return (Text(text.plain), True) if row == self.cursor else (text, False)

    def render_line(self, y: int) -> Strip:
        text, has_cursor = self._line(y)
        style = self.get_component_rich_style("rows--cursor") if has_cursor else self.rich_style
        return to_strip(text, self.app.console, self.scrollable_content_region.width, style)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._drawn = []
