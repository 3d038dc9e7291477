"""The screens' base class: the tab bar, the queue's status and the key hints."""

from collections.abc import Iterable
from typing import TypeVar

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Static

from agpt_tui.shell import ROOMY, Shell
from agpt_tui.widgets.hints import KeyBar

SCREEN_NAMES = ("presets", "monitor", "compare", "trie", "generate", "lens", "best")

Panel = TypeVar("Panel", bound=Widget)


def titled(widget: Panel, title: str) -> Panel:
    widget.border_title = title
    return widget.add_class("panel")


class TabLabel(Static):
    def __init__(self, number: int, target: str, current: bool) -> None:
        super().__init__(f"{number} {target.title()}", id=f"tab-{target}")
        self.set_class(current, "-current")
        self.target = target

    async def on_click(self) -> None:
        await self.run_action(f"app.open('{self.target}')")


class LabScreen(Screen[None]):
    app: Shell
    TAB = ""
    TERMS: tuple[str, ...] = ()
    """The glossary terms that its help explains."""

    def compose(self) -> ComposeResult:
        with Horizontal(id="top"):
            yield Static("agpt", id="brand")
            for number, name in enumerate(SCREEN_NAMES, 1):
                yield TabLabel(number, name, name == self.TAB)
            yield Static(id="queue")
        yield from self.compose_body()
        yield KeyBar()

    def compose_body(self) -> Iterable[Widget]:
        raise NotImplementedError

    def on_resize(self) -> None:
        self.query_one("#brand").display = self.size.width >= ROOMY

    def on_screen_resume(self) -> None:
        self.call_after_refresh(self.sync)

    def sync(self) -> None:
        """Redraw, after the store or the theme changes or the screen comes to the front."""
        if not self.is_mounted:
            return
        running = self.app.snapshot.count("running")
        queued = self.app.snapshot.count("queued")
        is_wide = self.size.width >= ROOMY
        words = (
            f"{running} running · {queued} queued"
            if is_wide
            else f"▶ {running} of {running + queued}"
        )
        self.query_one("#queue", Static).update(
            words if running or queued else "idle", layout=False
        )
        self.show_snapshot()

    def show_snapshot(self) -> None:
        pass
