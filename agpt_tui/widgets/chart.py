"""A widget whose lines are drawn in a thread, and only shown on the event loop."""

import textwrap
import threading
from collections.abc import Callable

from rich.text import Text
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
        self._repaint()

    def plot(self, plot: Plot) -> None:
        self.paint(lambda width, height: plot_lines(plot, width, height))

    def on_resize(self) -> None:
        self._repaint()

    def _repaint(self) -> None:
        painter, (width, height), console = self._painter, self.content_size, self.app.console
        if not (painter and width and height):
            return
        self._requests = request = self._requests + 1

        def work() -> None:
            with self._painting:  # one at a time, and only the latest
                if request == self._requests:
                    self.post_message(
                        self.Painted(
                            [Strip(list(line.render(console))) for line in painter(width, height)]
                        )
                    )

        self.run_worker(work, thread=True, exit_on_error=False)  # no picture is worth the app

    def on_chart_painted(self, message: Painted) -> None:
        if message.strips != self.strips:
            self.strips = message.strips
            self.refresh()

    def render_line(self, y: int) -> Strip:
        strip = self.strips[y] if y < len(self.strips) else Strip([])
        return strip.adjust_cell_length(self.content_size.width).apply_style(self.rich_style)

    @property
    def text(self) -> str:
        return "\n".join(strip.text for strip in self.strips)
