"""A widget whose lines are drawn in a thread, and only shown on the event loop."""

import textwrap
import threading
from collections.abc import Callable, Sequence
from itertools import zip_longest

from rich.console import Console
from rich.style import Style
from rich.text import Text
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from agpt_tui.widgets.canvas import Plot, draw

Painter = Callable[[int, int], list[Text]]
"""Gives the lines for a width and a height."""


def hint(text: str, width: int, height: int) -> list[Text]:
    """An empty state, in the middle of the area."""
    lines = textwrap.wrap(text, max(10, width - 4))
    return [Text()] * ((height - len(lines)) // 2) + [
        Text(line.center(width), "dim") for line in lines
    ]


def plot_lines(plot: Plot, width: int, height: int) -> list[Text]:
    return draw(plot, width, height) or hint(plot.empty, width, height)


def to_strip(line: Text, console: Console, width: int, style: Style) -> Strip:
    return Strip(list(line.render(console))).adjust_cell_length(width).apply_style(style)


def refresh_changed(widget: Widget, before: Sequence[object], after: Sequence[object]) -> None:
    """Compositing costs more than drawing, so only the lines that differ are sent through it."""
    changed = [y for y, (old, new) in enumerate(zip_longest(before, after)) if old != new]
    if changed:
        widget.refresh(*(Region(0, y, widget.size.width, 1) for y in changed))


class Chart(Widget):
    class Painted(Message, bubble=False):
        def __init__(self, strips: list[Strip]) -> None:
            super().__init__()
            self.strips = strips

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.strips: list[Strip] = []
        self._painter: Painter | None = None
        self._painting = threading.Lock()
        self._requests = 0

    def paint(self, painter: Painter) -> None:
        self._painter = painter
        self.repaint()

    def plot(self, plot: Plot) -> None:
        self.paint(lambda width, height: plot_lines(plot, width, height))

    def on_resize(self) -> None:
        self.repaint()

    def repaint(self) -> None:
        painter, (width, height) = self._painter, self.content_size
        if not (painter and width and height):
            return
        console, style = self.app.console, self.rich_style
        self._requests = request = self._requests + 1

        def work() -> None:
            with self._painting:  # one at a time, and only the latest
                if request == self._requests:
                    lines = [*painter(width, height), *[Text()] * height][:height]
                    strips = [to_strip(line, console, width, style) for line in lines]
                    self.post_message(self.Painted(strips))

        self.run_worker(work, thread=True, exit_on_error=False)  # no picture is worth the app

    def on_chart_painted(self, message: Painted) -> None:
        before, self.strips = self.strips, message.strips
        refresh_changed(self, before, self.strips)

    def render_line(self, y: int) -> Strip:
        width = self.content_size.width
        if y < len(self.strips) and self.strips[y].cell_length == width:
            return self.strips[y]
        return Strip.blank(width, self.rich_style)  # until it is painted at this size
