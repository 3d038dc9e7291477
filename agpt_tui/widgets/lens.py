"""The lens's widgets: a shaded text with a cursor, and the token under it up close."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import ClassVar

import numpy as np
from rich.cells import cell_len, set_cell_size
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from agpt_core.base.arrays import Floats, Longs
from agpt_core.base.printable import counted
from agpt_core.lens.findings import CloseUp, ContextMatch, Excerpt, Prediction, TokenizedText
from agpt_tui.background import Background
from agpt_tui.charts.shading import Scale, character_bands, display_character, line_starts, shaded
from agpt_tui.text import error_words
from agpt_tui.widgets.chart import to_strip

_FAR = 10**9
_GUTTER = 1
_MAX_CACHED_LINES = 500


class LensText(ScrollView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "step(-1)", show=False),
        Binding("right", "step(1)", show=False),
        Binding("up,k", "lines(-1)", show=False),
        Binding("down,j", "lines(1)", show=False),
        Binding("pageup", "pages(-1)", show=False),
        Binding("pagedown", "pages(1)", show=False),
        Binding("home", f"step({-_FAR})", show=False),
        Binding("end", f"step({_FAR})", show=False),
    ]

    class Moved(Message):
        pass

    def __init__(self) -> None:
        super().__init__(id="lens-text")
        self.text: TokenizedText | None = None
        self.position = 0
        """The index of the token under the cursor."""
        self.passage = range(0)
        """The range of characters that the gutter marks."""
        self._lines: Longs = np.zeros(1, np.int64)
        self._bands: np.ndarray | None = None
        self._scale = Scale(is_gap=False, dark=True, in_colour=True)
        self._strips: dict[int, Strip] = {}
        self._wrapping = Background(self, lambda error: self.notify(error_words(error)))

    def show(self, text: TokenizedText | None) -> None:
        """If it is the same text, the cursor stays on its place."""
        is_same = text and self.text and text.text == self.text.text
        character = self._characters.start if is_same else 0
        self.text = text
        self.position = self._token_at(character) if text else 0
        self.passage = range(0)
        self._bands = None
        if not is_same:
            self._set_lines(text, np.zeros(1, np.int64))
            self._wrap()
        self._redraw()

    def shade(self, values: Floats, scale: Scale) -> None:
        if self.text:
            self._bands = character_bands(self.text, values, scale)
            self._scale = scale
            self._redraw()

    def on_resize(self) -> None:
        self._wrap()

    def _wrap(self) -> None:
        width = self.size.width - _GUTTER - 1  # the scrollbar's column is kept free
        if self.text and width > 0:
            wrap = partial(line_starts, self.text.text, width)
            self._wrapping.run(wrap, partial(self._set_lines, self.text))

    def _set_lines(self, text: TokenizedText | None, lines: Longs) -> None:
        if text and self.text and text.text != self.text.text:
            return
        self._lines = lines
        self.virtual_size = Size(0, len(lines) - 1)
        self._redraw()
        self.call_after_refresh(self._keep_cursor_in_view)

    def _redraw(self) -> None:
        self._strips = {}
        self.refresh()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strips = {}

    @property
    def _characters(self) -> range:
        """The characters under the cursor. A zero-width token includes the previous one."""
        if not self.text:
            return range(0)
        own = self.text.characters(range(self.position, self.position + 1))
        start = own.start
        while start > 0 and not (
            start < own.stop and cell_len(display_character(self.text.text[start]))
        ):
            start -= 1
        return range(start, own.stop)

    def _token_at(self, character: int) -> int:
        assert self.text
        return max(0, int(self.text.starts.searchsorted(character, side="right")) - 1)

    def _line_of(self, character: int) -> int:
        line = int(self._lines.searchsorted(character, side="right")) - 1
        return max(0, min(line, len(self._lines) - 2))

    def go_to(self, position: int, passage: range | None = None) -> None:
        """A `passage`, in tokens, is marked and brought to the middle."""
        if not self.text:
            return
        self.position = min(max(position, 0), len(self.text) - 1)
        if passage:
            self.passage = self.text.characters(passage)
            top = self._line_of(self._characters.start) - self.size.height // 2
            self.scroll_to(y=top, animate=False, force=True, immediate=True)
        self._keep_cursor_in_view()
        self.refresh()
        self.post_message(self.Moved())

    def _keep_cursor_in_view(self) -> None:
        line = self._line_of(self._characters.start)
        top = min(max(self.scroll_offset.y, line + 1 - self.size.height), line)
        self.scroll_to(y=top, animate=False, force=True, immediate=True)

    def _columns(self, line: int) -> list[int]:
        """Where each of its characters begins."""
        assert self.text
        characters = self.text.text[self._lines[line] : self._lines[line + 1] - 1]
        return [0, *accumulate(cell_len(display_character(character)) for character in characters)]

    def _go_to_cell(self, line: int, column: int) -> None:
        line = min(max(line, 0), len(self._lines) - 2)
        offset = max(0, int(np.searchsorted(self._columns(line), column, side="right")) - 1)
        position = self._token_at(self._lines[line] + offset)
        assert self.text
        begins_above = self.text.starts[position] < self._lines[line]
        self.go_to(position + 1 if begins_above else position)

    def action_step(self, tokens: int) -> None:
        self.go_to(self.position + tokens)

    def action_lines(self, lines: int) -> None:
        if len(self._lines) > 1:
            character = self._characters.start
            line = self._line_of(character)
            self._go_to_cell(line + lines, self._columns(line)[character - self._lines[line]])

    def action_pages(self, pages: int) -> None:
        lines = pages * self.size.height
        self.scroll_relative(y=lines, animate=False, immediate=True)
        self.action_lines(lines)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is not None and len(self._lines) > 1:
            self._go_to_cell(offset.y + self.scroll_offset.y, offset.x - _GUTTER)

    def render_line(self, y: int) -> Strip:
        line = y + self.scroll_offset.y
        if not self.text or line >= len(self._lines) - 1:
            return Strip.blank(self.size.width, self.rich_style)
        characters = range(self._lines[line], self._lines[line + 1])
        marked = _overlap(self._characters, characters)
        is_in_passage = bool(_overlap(self.passage, characters))
        if marked or is_in_passage:
            return self._strip(characters, marked, "▌" if is_in_passage else " ")
        if line not in self._strips:
            if len(self._strips) > _MAX_CACHED_LINES:
                self._strips = {}
            self._strips[line] = self._strip(characters, marked, " ")
        return self._strips[line]

    def _strip(self, characters: range, marked: range, gutter: str) -> Strip:
        assert self.text
        part = slice(characters.start, characters.stop)
        unshaded = np.full(len(characters), len(self._scale.styles) - 1)
        bands = unshaded if self._bands is None else self._bands[part]
        line = Text.assemble(gutter, shaded(self.text.text[part], bands, self._scale, marked))
        return to_strip(line, self.app.console, self.size.width, self.rich_style)


def _overlap(span: range, line: range) -> range:
    """The part of `span` within `line`, relative to the line's start."""
    return range(max(span.start, line.start) - line.start, min(span.stop, line.stop) - line.start)


_TRAINING = "training text"
_LOSS_WIDTH = 11


def visible_token(token: str) -> str:
    return "".join(map(display_character, token)).replace(" ", "␣")


def close_up_lines(
    names: Sequence[str], losses: Sequence[float], close_up: CloseUp | None, width: int
) -> list[Text]:
    """The losses are known at once. The rest comes later, from the numerics process."""
    margin = max(map(cell_len, [*names, _TRAINING])) + 1
    room = width - margin - _LOSS_WIDTH
    lines = []
    for place, (name, loss) in enumerate(zip(names, losses, strict=True)):
        figure = "no loss" if math.isnan(loss) else f"loss {loss:.2f}"
        line = Text.assemble((set_cell_size(name, margin), "bold"), figure.ljust(_LOSS_WIDTH))
        lines.append(
            line.append(_predictions(close_up.predictions[place], room)) if close_up else line
        )
    if close_up and (context_match := close_up.context_match):
        times = f"{context_match.count:,}×".ljust(_LOSS_WIDTH)
        next_tokens = _predictions(context_match.next_tokens, room)
        lines.append(Text.assemble((_TRAINING.ljust(margin), "bold"), times, next_tokens))
        lines.append(_context_line(context_match, width))
    return lines


def _predictions(predictions: Sequence[Prediction], width: int) -> Text:
    """The top predictions that fit. The true token is underlined, and always shown."""
    shown = list(predictions)
    while (line := Text("  ").join(map(_prediction, shown))).cell_len > width and len(shown) > 1:
        shown.remove(next(prediction for prediction in reversed(shown) if not prediction.is_target))
    return line


def _prediction(prediction: Prediction) -> Text:
    share = f"{prediction.probability:.0%}" if prediction.probability >= 0.01 else "<1%"
    share = share if prediction.probability else "never"
    if prediction.is_target:
        return Text.assemble((f"{visible_token(prediction.token)} {share}", "bold underline"))
    return Text.assemble(visible_token(prediction.token), (f" {share}", "dim"))


def _context_line(context_match: ContextMatch, width: int) -> Text:
    lead = f"after a match of {counted(context_match.length, 'token')}, as in "
    return Text.assemble((lead, "dim"), excerpt_line(context_match.example, width - len(lead)))


def excerpt_line(excerpt: Excerpt, width: int) -> Text:
    """What was found is underlined. If it is too long, its end shows, with what follows."""
    before, found, after = (
        "".join(map(display_character, p)) for p in (excerpt.before, excerpt.found, excerpt.after)
    )
    after = set_cell_size(after, max(width // 4, (width - cell_len(found)) // 2)).rstrip()
    found = _end_of(found, width - cell_len(after))
    before = _end_of(before, width - cell_len(after) - cell_len(found))
    return Text.assemble((before, "dim"), (found, "underline"), after)


def _end_of(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text[::-1], max(0, width))[::-1]
