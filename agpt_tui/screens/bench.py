"""The attention benchmark, as a dialog."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Static

from agpt_core.evaluation.attention_timing import Timings
from agpt_core.interactive.messages import AttentionTimes, Failure, Progress, TimingRequest
from agpt_core.runs.reports.plots import Plot, timing_plot
from agpt_tui.dialogs import Dialog
from agpt_tui.numerics import Numerics, Reply
from agpt_tui.styles import bar
from agpt_tui.text import literal
from agpt_tui.widgets.chart import Chart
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
        self.numerics.ask(TimingRequest())

    def on_unmount(self) -> None:
        self.numerics.close()

    def on_reply(self, reply: Reply) -> None:
        chart = self.query_one(Chart)
        match reply.answer:
            case Progress(fraction):
                chart.plot(Plot(empty=f"Timing {bar(fraction, 20)}"))
            case Failure(message):
                chart.plot(Plot(empty=message))
            case AttentionTimes() as times:
                chart.plot(timing_plot(times.lengths, times.seconds))
                table = Timings(times.lengths, times.seconds).table()
                self.query_one(ResultsTable).show(table)
                self.query_one("#timed", Static).update(literal(table["note"], "dim"))
