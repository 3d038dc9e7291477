"""A widget whose lines are drawn in a thread, and only shown on the event loop."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from rich.console import Console
from rich.style import Style
from rich.text import Text
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from agpt_core.base.printable import printable
from agpt_core.runs.reports.plots import Plot
from agpt_tui.background import Background
from agpt_tui.charts.canvas import Picture, draw, hint
from agpt_tui.text import error_words
from agpt_tui.widgets.hints import set_title

Painter = Callable[[bool, int, int], Picture]
"""Renders a chart, given whether the theme is dark, a width and a height."""


def to_strip(line: Text, console: Console, width: int, style: Style) -> Strip:
    return Strip(list(line.render(console))).adjust_cell_length(width).apply_style(style)


def refresh_changed(widget: Widget, before: Sequence[object], after: Sequence[object]) -> None:
    """Compositing costs more than drawing, so only the lines that differ are sent through it."""
    changed = [y for y, (old, new) in enumerate(zip_longest(before, after)) if old != new]
    if changed:
        widget.refresh(*(Region(0, y, widget.size.width, 1) for y in changed))


class Chart(Widget):
    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.strips: list[Strip] = []
        self.plotted_columns = 0
        self._painter: Painter | None = None
        self._drawn_in = ""
        """The theme."""
        self._background = Background(self, self._show_error)

    def paint(self, painter: Painter) -> None:
        self._painter = painter
        self.repaint()

    def plot(self, plot: Plot) -> None:
        self.paint(partial(draw, plot))

    def on_resize(self) -> None:
        self.repaint()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        if self._drawn_in and self._drawn_in != self.app.theme:
            self.repaint()

    def repaint(self) -> None:
        # Otherwise the drawing thread would hold the GIL while a key press waits for its frame.
        self.call_after_refresh(self._start)

    def _start(self) -> None:
        painter = self._painter
        width, height = self.content_size
        if not (painter and width and height):
            return
        console = self.app.console
        style = self.rich_style
        dark = self.app.current_theme.dark
        self._drawn_in = self.app.theme

        def work() -> tuple[Picture, list[Strip]]:
            picture = painter(dark, width, height)
            lines = [*picture.lines, *[Text()] * height][:height]
            return picture, [to_strip(line, console, width, style) for line in lines]

        self._background.run(work, lambda painted: self._show(*painted))

    def _show(self, picture: Picture, strips: list[Strip]) -> None:
        refresh_changed(self, self.strips, strips)
        self.strips = strips
        self.plotted_columns = picture.columns
        if picture.title:
            set_title(self, picture.title)

    def _show_error(self, error: Exception) -> None:
        words = printable(f"This chart could not be drawn. {error_words(error)}")
        width, height = self.content_size
        picture = hint(words, width, height, "red")
        console = self.app.console
        self._show(picture, [to_strip(t, console, width, self.rich_style) for t in picture.lines])

    def render_line(self, y: int) -> Strip:
        width = self.content_size.width
        if y < len(self.strips) and self.strips[y].cell_length == width:
            return self.strips[y]
        return Strip.blank(width, self.rich_style)  # until it is painted at this size
