"""The attention benchmark, as a dialog."""

import numpy as np
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from agpt_tui.numerics import Answer, Numerics
from agpt_tui.screens.base import literal
from agpt_tui.screens.dialogs import Dialog
from agpt_tui.styles import bar
from agpt_tui.widgets.canvas import Plot, Series
from agpt_tui.widgets.chart import Chart
from agpt_tui.widgets.palette import look
from agpt_tui.widgets.tables import ResultsTable


class Bench(Dialog):
    def __init__(self) -> None:
        super().__init__("Attention: forward time in µs against context length")
        self.numerics = Numerics(self)

    def compose_content(self) -> ComposeResult:
        yield VerticalScroll(Chart("timings"), ResultsTable("times"), Static(id="timed"))

    def on_mount(self) -> None:
        self.query_one(Chart).plot(
            Plot(empty="Timing… Runs that are training will slow this down.")
        )
        self.numerics.ask("bench")

    def on_unmount(self) -> None:
        self.numerics.close()

    def on_answer(self, answer: Answer) -> None:
        reply, chart = answer.reply, self.query_one(Chart)
        if "table" not in reply:
            return chart.plot(
                Plot(empty=reply.get("error") or f"Timing {bar(reply['progress'], 20)}")
            )
        lengths, series, legend = np.array(reply["lengths"], float), [], []
        for slot, (mode, seconds) in enumerate(reply["seconds"].items()):
            (colour, mark), times = look(slot, self.app.current_theme.dark), 1e6 * np.array(seconds)
            series += [Series(lengths, times, colour), Series(lengths, times, colour, mark)]
            legend.append((mark, mode, colour))
        y_range = min(one.y.min() for one in series), max(one.y.max() for one in series)
        chart.plot(
            Plot(
                series,
                legend,
                (lengths[0], lengths[-1]),
                y_range,
                True,
                True,
                x_ticks=tuple(lengths),
            )
        )
        self.query_one(ResultsTable).show(reply["table"], tight=self.size.width < 100)
        self.query_one("#timed", Static).update(literal(reply["table"]["note"], "dim"))
