"""What stands on borders: titles and key hints.

A key stands in brackets, so that a row of them never reads as a sentence.
"""

from collections.abc import Sequence
from typing import NamedTuple

from textual.content import Content
from textual.reactive import reactive
from textual.style import Style
from textual.widget import Widget

from agpt_tui.text import one_line

_GAP = "  "
_CORNERS = 6


class Hint(NamedTuple):
    key: str
    words: str
    action: str
    """What a click on it runs."""

    @property
    def content(self) -> Content:
        words = Content(f" {self.words}".rstrip())
        clickable = words.stylize(Style.from_meta({"@click": self.action}))
        return Content.assemble((f"[{self.key}]", "bold $text-accent"), clickable)


def hint_line(hints: Sequence[Hint], width: int, always: Sequence[Hint] = ()) -> Content:
    """As many as fit, and then those that `always` show."""
    contents = [hint.content for hint in hints]
    last = [hint.content for hint in always]
    while contents and Content(_GAP).join(contents + last).cell_length > width:
        contents.pop()
    return Content(_GAP).join(contents + last)


def set_title(panel: Widget, title: str) -> None:
    """Setting a title repaints all of the panel, even if it is the same."""
    text = one_line(title)
    if panel.border_title != text.markup:
        panel.border_title = text


def set_hints(panel: Widget, hints: Sequence[Hint], width: int | None = None) -> None:
    """Along the bottom of its border. A panel that is hidden has no `width` of its own."""
    panel.border_subtitle = hint_line(hints, (width or panel.outer_size.width) - _CORNERS)


class HintBorder(Widget):
    """A separate bottom border, so that changing its hints does not repaint a large panel."""

    hints: reactive[Sequence[Hint]] = reactive(())

    def render(self) -> Content:
        line = hint_line(self.hints, self.size.width - _CORNERS)
        rule = "─" * (self.size.width - line.cell_length - _CORNERS + 1)
        edge = "$foreground 30%"
        if not line:
            return Content.styled(f"╰{rule}───╯", edge)
        return Content.assemble((f"╰{rule} ", edge), line, (" ─╯", edge))


class KeyBar(Widget):
    """The footer, with the screen's active keys. Help lists those that do not fit."""

    def on_mount(self) -> None:
        self._hints: list[Hint] = []
        self.screen.bindings_updated_signal.subscribe(self, self._bindings_changed)

    def _bindings_changed(self, _: object) -> None:
        hints: dict[str, Hint] = {}
        for node, binding, enabled, _ in self.screen.active_bindings.values():
            if binding.show and enabled and node in (self.screen, self.app):
                action = f"{'app' if node is self.app else 'screen'}.{binding.action}"
                key = self.app.get_key_display(binding)
                hints.setdefault(action, Hint(key, binding.description, action))
        if list(hints.values()) != self._hints:
            self._hints = list(hints.values())
            self.refresh()

    def render(self) -> Content:
        always = [hint for hint in self._hints if hint.action.startswith("app.")]
        own = [hint for hint in self._hints if hint not in always]
        return hint_line(own, self.size.width, always)
