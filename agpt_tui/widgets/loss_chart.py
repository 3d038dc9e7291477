"""The loss chart, with its view and its mouse."""

from dataclasses import replace

from textual import events
from textual.message import Message

from agpt_tui.widgets.canvas import MARGIN
from agpt_tui.widgets.chart import Chart
from agpt_tui.widgets.losses import View


class LossChart(Chart):
    class ViewChanged(Message):
        pass

    view = View()

    def on_mount(self) -> None:
        self.change(self.view)

    def change(self, view: View) -> None:
        self.view = view
        axis = f"{'log ' * view.log_x}{view.x_axis}"
        smoothing = "auto" if view.smoothing is None else f"{view.smoothing:g}"
        controls = {
            "smooth(1)": f"[b]w[/] smooth {smoothing}",
            "x_axis": f"[b]x[/] {axis}",
            "flip('log_y')": f"[b]y[/] {'log' if view.log_y else 'lin'}",
            "flip('means')": f"[b]m[/] {'means' if view.means else 'seeds'}",
        }
        self.border_subtitle = " ".join(
            f"[@click=screen.{a}]{words}[/]" for a, words in controls.items()
        )
        zoom = 1 / (view.window[1] - view.window[0])
        self.border_title = "Loss: training ⠤⠒ held-out ●" + f" · zoom {zoom:.0f}×" * (zoom > 1.01)
        self.post_message(self.ViewChanged())

    def _pointed(self, event: events.MouseEvent) -> View:
        offset = event.get_content_offset(self)
        if offset is None:
            return self.view
        share = (offset.x - MARGIN) / max(1, self.content_size.width - MARGIN - 1)
        return replace(self.view, cursor=min(max(share, 0.0), 1.0))

    def on_click(self, event: events.Click) -> None:
        if event.get_content_offset(self) is not None:
            self.change(self._pointed(event))

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.change(self._pointed(event).zoomed(0.8))

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.change(self._pointed(event).zoomed(1.25))
