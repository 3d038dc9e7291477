"""Drawing a plot in text: its axes, its legend and its lines in Braille."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from agpt_core.base.arrays import Doubles, Longs
from agpt_tui.charts.plot import Entry, Layer, Plot, Series
from agpt_tui.text import one_line

_HALF_ROW = 1.5 / 4
"""From the middle of a row of four dots to its outermost one."""
_WIDEST_LOG_SPAN = 1e3
"""How far down a logarithmic axis goes, if its values reach 0."""


def short_number(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.1e}".split("e")
        return f"{mantissa.removesuffix('.0')}e{int(exponent)}"
    return f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"


class Axis:
    def __init__(self, span: tuple[float, float], log: bool = False) -> None:
        low, high = span
        self.log = log and high > 0
        if self.log and low <= 0:
            low = high / _WIDEST_LOG_SPAN
        if high <= low:  # one value, which goes in the middle
            room = abs(low) * 0.01 or 0.01
            low, high = low - room, low + room
        self.low = low
        self.high = high

    def share(self, values: Doubles | float) -> Doubles:
        """0 at the low end, and 1 at the high one."""
        if not self.log:
            return (np.asarray(values, float) - self.low) / (self.high - self.low)
        positive = np.maximum(values, self.low / _WIDEST_LOG_SPAN)
        return np.log(positive / self.low) / math.log(self.high / self.low)

    def value(self, share: float) -> float:
        if self.log:
            return self.low * (self.high / self.low) ** share
        return self.low + share * (self.high - self.low)

    def ticks(self, most: int) -> list[float]:
        """Round numbers."""
        is_wide = self.log and self.high / self.low > 8
        ticks = self._decades(most) if is_wide else self._multiples(most)
        return [tick for tick in ticks if self.low <= tick <= self.high]

    def _decades(self, most: int) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        leads = (1, 2, 5) if 3 * len(powers) <= most + 6 else (1,)
        return [lead * 10.0**power for power in powers for lead in leads]

    def _multiples(self, most: int) -> list[float]:
        rough = (self.high - self.low) / (most + 1)
        unit = 10 ** math.floor(math.log10(rough))
        step = next(lead * unit for lead in (1, 2, 5, 10) if lead * unit >= rough * 0.999)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [multiple * step for multiple in multiples]


def axis_for_rows(span: tuple[float, float], log: bool, rows: int) -> tuple[Axis, list[float]]:
    """An upright axis and its ticks. A label stands mid-row, so the ticks are made to as well."""
    axis = Axis(span, log)
    if axis.log:
        return axis, axis.ticks(min(8, max(3, rows // 2)))
    decade = 10 ** math.floor(math.log10((axis.high - axis.low) / rows))
    steps = [lead * decade * scale for scale in (1, 10, 100) for lead in (1, 2, 2.5, 5)]
    gaps = [gap for gap in range(1, 9) if rows / 10 <= gap <= rows / 2 and (gap > 1 or rows < 5)]
    for per_row, step in sorted((step / gap, step) for step in steps for gap in gaps or [1]):
        half_row = _HALF_ROW * per_row
        bottom = math.floor((axis.low + half_row) / per_row) * per_row
        top = bottom + (rows - 1) * per_row
        if top + half_row >= axis.high:
            multiples = range(math.ceil(bottom / step - 1e-6), math.floor(top / step + 1e-6) + 1)
            return Axis((bottom - half_row, top + half_row)), [n * step for n in multiples]
    return axis, axis.ticks(3)


_BLANK_BRAILLE = 0x2800
_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]], np.uint8)
_TURN_CELLS = 2


class Area:
    """The plotted cells, each with a character and a style."""

    def __init__(self, columns: int, rows: int, x_axis: Axis, y_axis: Axis) -> None:
        self.columns = columns
        self.rows = rows
        self.x_axis = x_axis
        self.y_axis = y_axis
        self.characters = np.full((rows, columns), ord(" "))
        self.styles = np.full((rows, columns), "dim", object)

    def across(self, x: Doubles | float) -> Doubles:
        """In dots."""
        return self.x_axis.share(x) * (2 * self.columns - 1)

    def down(self, y: Doubles | float) -> Doubles:
        return (1 - self.y_axis.share(y)) * (4 * self.rows - 1)

    def column_of(self, x: float) -> int:
        return round(float(self.across(x))) // 2

    def row_of(self, y: float) -> int:
        return round(float(self.down(y))) // 4

    def draw_rule(self, x: float) -> None:
        if 0 <= (column := self.column_of(x)) < self.columns:
            self.characters[:, column] = ord("│")

    def draw_marks(self, series: Series) -> None:
        across, down = self._inside(self.across(series.x), self.down(series.y))
        self.characters[down // 4, across // 2] = ord(series.mark)
        self.styles[down // 4, across // 2] = series.colour

    def draw_lines(self, lines: Sequence[Series]) -> None:
        """A cell has one colour. Lines that share cells take turns, so that none hides another."""
        planes: dict[tuple[Layer, str], NDArray[np.uint8]] = {}
        for line in lines:
            plane = planes.setdefault(
                (line.layer, line.colour), np.zeros((self.rows, self.columns), np.uint8)
            )
            across, down = self._trace(line)
            np.bitwise_or.at(plane, (down // 4, across // 2), _BITS[down % 4, across % 2])
        for layer in Layer:
            colours = [colour for its_layer, colour in planes if its_layer is layer]
            if colours:
                self._take_turns(np.stack([planes[layer, colour] for colour in colours]), colours)

    def _take_turns(self, dots: NDArray[np.uint8], colours: list[str]) -> None:
        """`dots` is [colour, row, column]."""
        wanting = (dots > 0).cumsum(axis=0)
        rivals = wanting[-1]
        turn = np.arange(self.columns) // _TURN_CELLS % np.maximum(rivals, 1)
        winner = (wanting > turn).argmax(axis=0)
        drawn = rivals > 0
        shown = np.take_along_axis(dots, winner[None], axis=0)[0]
        self.characters[drawn] = _BLANK_BRAILLE + shown[drawn].astype(int)
        self.styles[drawn] = np.array(colours, object)[winner[drawn]]

    def _trace(self, line: Series) -> tuple[Longs, Longs]:
        """The dots on the way through its points."""
        x = self.across(line.x).clip(-8 * self.columns, 10 * self.columns)
        y = self.down(line.y).clip(-16 * self.rows, 20 * self.rows)
        steps = np.maximum(abs(np.diff(x)), abs(np.diff(y)))
        along = np.concatenate(([0], steps.cumsum()))
        places = np.linspace(0, along[-1], int(along[-1]) + 2)
        across, down = self._inside(np.interp(places, along, x), np.interp(places, along, y))
        kept = across % 2 == 0 if line.dotted else slice(None)
        return across[kept], down[kept]

    def _inside(self, x: Doubles, y: Doubles) -> tuple[Longs, Longs]:
        across = np.rint(x).astype(np.int64)
        down = np.rint(y).astype(np.int64)
        inside = (across >= 0) & (across < 2 * self.columns) & (down >= 0) & (down < 4 * self.rows)
        return across[inside], down[inside]


_GAP = "  "
_ROOM_FOR_COUNT = 4


def entry_text(entry: Entry) -> Text:
    words = one_line(entry.words, "bold underline" if entry.is_chosen else "")
    return Text.assemble((entry.mark, entry.colour), " ", words)


def legend_lines(entries: Sequence[Entry], width: int, most_lines: int) -> list[Text]:
    """Entries that do not fit are counted. The chosen one is never among them."""
    lines, shown = _fill(entries, width, most_lines)
    if any(entry.is_chosen for entry in entries[shown:]):
        chosen_first = sorted(entries, key=lambda entry: not entry.is_chosen)
        lines, shown = _fill(chosen_first, width, most_lines)
    if shown < len(entries):
        lines[-1].append(f"+{len(entries) - shown}", "dim")
    return lines


def _fill(entries: Sequence[Entry], width: int, most_lines: int) -> tuple[list[Text], int]:
    lines: list[Text] = []
    for shown, entry in enumerate(entries):
        text = entry_text(entry)
        is_on_last_line = len(lines) == most_lines
        room = width - _ROOM_FOR_COUNT if is_on_last_line and entry is not entries[-1] else width
        if not lines or lines[-1].cell_len + text.cell_len > room:
            if is_on_last_line:
                return lines, shown
            lines.append(Text())
        lines[-1].append(text).append(_GAP)
    return lines, len(entries)


def spread(wanted: Sequence[float], rows: int) -> list[int]:
    """A row of its own for each, in the same order and near the one that it wants."""
    order = sorted(range(len(wanted)), key=wanted.__getitem__)
    placed = [0] * len(wanted)
    above = -1
    for index in order:
        above = placed[index] = max(above + 1, int(wanted[index]))
    below = rows
    for index in reversed(order):
        below = placed[index] = min(below - 1, placed[index])
    return placed


MARGIN = 7
"""Columns to the left of the plotted area."""
_NARROWEST_WITH_WORDS_BESIDE = 76
_AROUND_WORDS = 4  # a mark and the gaps


@dataclass(frozen=True)
class Picture:
    lines: list[Text]
    columns: int = 0
    """Of its plotted area."""
    title: str = ""
    """For its panel, if that depends on what was drawn."""


def hint(text: str, width: int, height: int, style: str = "dim") -> Picture:
    """An empty state, in the middle of the area."""
    lines = textwrap.wrap(text, max(10, width - 4))[:height]
    above = [Text()] * ((height - len(lines)) // 2)
    return Picture(above + [Text(line.center(width), style) for line in lines])


def draw(plot: Plot, width: int, height: int) -> Picture:
    legend, beside = _place_legend(plot.legend, width, height)
    columns = width - MARGIN - max((text.cell_len + 1 for _, text in beside), default=0)
    rows = height - len(legend) - 1
    if not plot.series or columns < 4 or rows < 2:
        return Picture(hint(plot.empty, width, height).lines, title=plot.title)
    y_axis, y_ticks = axis_for_rows(plot.y_range, plot.log_y, rows)
    area = Area(columns, rows, Axis(plot.x_range, plot.log_x), y_axis)
    _draw_series(plot, area)
    lines = _labelled_rows(area, y_ticks)
    wanted = [float(area.down(entry.ends_at or 0) + 0.5) / 4 for entry, _ in beside]
    for row, (_, text) in zip(spread(wanted, rows), beside, strict=True):
        lines[row].append(" ").append(text)
    return Picture([*legend, *lines, Text(_tick_line(plot, area), "dim")], columns, plot.title)


def room_in_legend(entries: int, width: int, height: int) -> int:
    """The widest that each entry's words may be, for all of them to show."""
    if width >= _NARROWEST_WITH_WORDS_BESIDE and entries < height:
        return width // 3 - _AROUND_WORDS
    on_a_line = math.ceil(entries / _most_legend_lines(height))
    return width // on_a_line - _AROUND_WORDS


def _most_legend_lines(height: int) -> int:
    return max(1, (height + 1) // 4)


def _place_legend(
    entries: Sequence[Entry], width: int, height: int
) -> tuple[list[Text], list[tuple[Entry, Text]]]:
    """The lines above the area, and what stands to its right."""
    above = legend_lines(entries, width, _most_legend_lines(height))
    if not entries or any(entry.ends_at is None for entry in entries):
        return above, []
    texts = [entry_text(entry) for entry in entries]
    words_fit = max(text.cell_len for text in texts) <= width // 3
    if width >= _NARROWEST_WITH_WORDS_BESIDE and words_fit and len(entries) < height:
        return [], list(zip(entries, texts, strict=True))
    if len(entries) < height - len(above):
        return above, [(entry, Text(entry.mark, entry.colour)) for entry in entries]
    return above, []


def _draw_series(plot: Plot, area: Area) -> None:
    if plot.rule is not None:
        area.draw_rule(plot.rule)
    area.draw_lines([series for series in plot.series if len(series.x) and not series.mark])
    for series in sorted(plot.series, key=lambda series: series.layer):
        if series.mark:
            area.draw_marks(series)


def _labelled_rows(area: Area, y_ticks: list[float]) -> list[Text]:
    ticks = {area.row_of(tick): tick for tick in y_ticks}
    lines = []
    for row in range(area.rows):
        label = f"{short_number(ticks[row])[: MARGIN - 1]}┤" if row in ticks else "│"
        line = Text.assemble((label.rjust(MARGIN), "dim"))
        characters = "".join(map(chr, area.characters[row].tolist()))
        start = 0
        for style, alike in groupby(area.styles[row].tolist()):
            stop = start + len(list(alike))
            line.append(characters[start:stop], style)
            start = stop
        lines.append(line)
    return lines


def _tick_line(plot: Plot, area: Area) -> str:
    ticks = plot.x_ticks or area.x_axis.ticks(max(3, area.columns // 9))
    names = plot.x_names or map(short_number, ticks)
    line = plot.x_unit[: MARGIN - 1]
    for tick, name in zip(ticks, names, strict=True):
        centre = MARGIN + area.column_of(tick)
        start = min(centre - len(name) // 2, MARGIN + area.columns - len(name))
        if start > len(line):
            line = line.ljust(start) + name
    return line
