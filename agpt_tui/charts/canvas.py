"""Rendering a `Plot` as text: axes, a legend, and lines in Braille."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from rich.text import Text

from agpt_core.base.arrays import Doubles, Longs
from agpt_core.runs.curves import Line
from agpt_core.runs.reports.plots import Layer, LegendEntry, Plot, Series, Shape, Span
from agpt_tui.charts.palette import colour, faded, marker
from agpt_tui.styles import BEST_MARK
from agpt_tui.text import fit_labels, one_line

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
    def __init__(self, span: Span, log: bool = False) -> None:
        low, high = span
        self.log = log and high > 0
        if self.log and low <= 0:
            low = high / _WIDEST_LOG_SPAN
        if high <= low:  # one value, which goes in the middle
            room = abs(low) * 0.01 or 0.01
            low, high = low - room, low + room
        self.low = low
        self.high = high

    def fraction(self, values: Doubles | float) -> Doubles:
        """0 at the low end, and 1 at the high one."""
        if not self.log:
            return (np.asarray(values, float) - self.low) / (self.high - self.low)
        positive = np.maximum(values, self.low / _WIDEST_LOG_SPAN)
        return np.log(positive / self.low) / math.log(self.high / self.low)

    def value(self, fraction: float) -> float:
        if self.log:
            return self.low * (self.high / self.low) ** fraction
        return self.low + fraction * (self.high - self.low)

    def ticks(self, max_ticks: int) -> list[float]:
        """Round numbers."""
        is_wide = self.log and self.high / self.low > 8
        ticks = self._decades(max_ticks) if is_wide else self._multiples(max_ticks)
        return [tick for tick in ticks if self.low <= tick <= self.high]

    def _decades(self, max_ticks: int) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        leads = (1, 2, 5) if 3 * len(powers) <= max_ticks + 6 else (1,)
        return [lead * 10.0**power for power in powers for lead in leads]

    def _multiples(self, max_ticks: int) -> list[float]:
        rough = (self.high - self.low) / (max_ticks + 1)
        unit = 10 ** math.floor(math.log10(rough))
        step = next(lead * unit for lead in (1, 2, 5, 10) if lead * unit >= rough * 0.999)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [multiple * step for multiple in multiples]


def axis_for_rows(span: Span, log: bool, rows: int) -> tuple[Axis, list[float]]:
    """A y axis and its ticks, chosen so that each tick falls mid-row, where its label is."""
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
_SPECIAL_MARKERS = {Shape.BEST: BEST_MARK, Shape.POOR: "×"}
_WITH_MARKERS = (Shape.MARKERS, Shape.LINE_WITH_MARKERS, *_SPECIAL_MARKERS)
_WITH_LINE = (Shape.LINE, Shape.LINE_WITH_MARKERS, Shape.DOTTED, Shape.LEVEL)


def _marker(item: Series | LegendEntry) -> str:
    return _SPECIAL_MARKERS.get(item.shape) or marker(item.style or 0)


def _colour(item: Series | LegendEntry, dark: bool) -> str:
    return "bold" if item.shape is Shape.BEST and item.style is None else colour(item.style, dark)


class Area:
    """The plotted cells, each with a character and a style."""

    def __init__(self, columns: int, rows: int, x_axis: Axis, y_axis: Axis, dark: bool) -> None:
        self.dark = dark
        self.columns = columns
        self.rows = rows
        self.x_axis = x_axis
        self.y_axis = y_axis
        self.characters = np.full((rows, columns), ord(" "))
        self.styles = np.full((rows, columns), "dim", object)
        self._marked: set[tuple[int, int]] = set()

    def across(self, x: Doubles | float) -> Doubles:
        """In dots."""
        return self.x_axis.fraction(x) * (2 * self.columns - 1)

    def down(self, y: Doubles | float) -> Doubles:
        return (1 - self.y_axis.fraction(y)) * (4 * self.rows - 1)

    def column_of(self, x: float) -> int:
        return round(float(self.across(x))) // 2

    def row_of(self, y: float) -> int:
        return round(float(self.down(y))) // 4

    def draw_cursor(self, x: float) -> None:
        if 0 <= (column := self.column_of(x)) < self.columns:
            self.characters[:, column] = ord("│")

    def draw_markers(self, series: Series) -> None:
        across, down = self._inside(self.across(series.x), self.down(series.y))
        for row, column in zip((down // 4).tolist(), (across // 2).tolist(), strict=True):
            cell = row, column
            if series.shape is Shape.BEST:
                cell = self._free_cell_near(row, column)
            else:
                self._marked.add(cell)
            self.characters[cell] = ord(_marker(series))
            self.styles[cell] = _colour(series, self.dark)

    def _free_cell_near(self, row: int, column: int) -> tuple[int, int]:
        """A star stands beside its point's marker, which says whose point it is."""
        near = [(row, column + 1), (row, column - 1), (row - 1, column), (row + 1, column)]
        inside = ((r, c) for r, c in near if 0 <= r < self.rows and 0 <= c < self.columns)
        return next((cell for cell in inside if cell not in self._marked), (row, column))

    def draw_lines(self, lines: Sequence[Series]) -> None:
        """A cell has one colour. Lines that share cells alternate, so that none hides another."""
        planes: dict[tuple[Layer, str], NDArray[np.uint8]] = {}
        for line in lines:
            rgb = faded(colour(line.style, self.dark), line.opacity, self.dark)
            plane = planes.setdefault(
                (line.layer, rgb), np.zeros((self.rows, self.columns), np.uint8)
            )
            across, down = self._trace(line)
            np.bitwise_or.at(plane, (down // 4, across // 2), _BITS[down % 4, across % 2])
        for layer in Layer:
            colours = [rgb for its_layer, rgb in planes if its_layer is layer]
            if colours:
                self._interleave(np.stack([planes[layer, rgb] for rgb in colours]), colours)

    def _interleave(self, dots: NDArray[np.uint8], colours: list[str]) -> None:
        """`dots` is [colour, row, column]."""
        claims = (dots > 0).cumsum(axis=0)
        contenders = claims[-1]
        turn = np.arange(self.columns) // _TURN_CELLS % np.maximum(contenders, 1)
        winner = (claims > turn).argmax(axis=0)
        drawn = contenders > 0
        shown = np.take_along_axis(dots, winner[None], axis=0)[0]
        self.characters[drawn] = _BLANK_BRAILLE + shown[drawn].astype(int)
        self.styles[drawn] = np.array(colours, object)[winner[drawn]]

    def _trace(self, line: Series) -> tuple[Longs, Longs]:
        """Rasterize a line into the coordinates of its dots."""
        x = self.across(line.x).clip(-8 * self.columns, 10 * self.columns)
        y = self.down(line.y).clip(-16 * self.rows, 20 * self.rows)
        steps = np.maximum(abs(np.diff(x)), abs(np.diff(y)))
        along = np.concatenate(([0], steps.cumsum()))
        places = np.linspace(0, along[-1], int(along[-1]) + 2)
        across, down = self._inside(np.interp(places, along, x), np.interp(places, along, y))
        kept = across % 2 == 0 if line.shape in (Shape.DOTTED, Shape.LEVEL) else slice(None)
        return across[kept], down[kept]

    def _inside(self, x: Doubles, y: Doubles) -> tuple[Longs, Longs]:
        across = np.rint(x).astype(np.int64)
        down = np.rint(y).astype(np.int64)
        inside = (across >= 0) & (across < 2 * self.columns) & (down >= 0) & (down < 4 * self.rows)
        return across[inside], down[inside]


_GAP = "  "
_ROOM_FOR_COUNT = 4
_SHORTEST_LABEL = 8
_SHORTEST_PLAIN_LABEL = 12
_WIDEST_PLAIN_LEGEND = 70


@dataclass(frozen=True)
class _Entry:
    """A legend entry, fitted to a width."""

    mark: str
    words: str
    colour: str
    ends_at: float | None
    """The y at which its line ends. If all entries have one, each stands beside its line."""
    is_selected: bool


def _fit_legend(plot: Plot, dark: bool, y_range: Span, width: int, height: int) -> list[_Entry]:
    rows = [entry for entry in plot.legend if entry.shape not in _SPECIAL_MARKERS]
    values = [_legend_values(entry, plot, y_range) for entry in rows]
    if any(values):
        room = _max_label_width(len(rows), width, height)
        if plot.cursor is None and room - max(map(len, values)) < _SHORTEST_LABEL:
            values = [""] * len(values)
        room = max(_SHORTEST_LABEL, room - max(map(len, values)))
    else:
        room = _max_label_width(len(rows) + 1, min(width, _WIDEST_PLAIN_LEGEND), height)
        room = max(_SHORTEST_PLAIN_LABEL, room)
    fitted = map(str.__add__, fit_labels([entry.label for entry in rows], room), values)
    return [
        _Entry(
            _marker(entry),
            str(entry.label) if entry.shape in _SPECIAL_MARKERS else next(fitted),
            _colour(entry, dark),
            entry.lines[0][1][-1] if entry.lines else None,
            entry.is_selected,
        )
        for entry in plot.legend
    ]


def _legend_values(entry: LegendEntry, plot: Plot, y_range: Span) -> str:
    """Each line's value at the cursor, or else the first line's last value."""
    if not entry.lines:
        return ""
    last = float(entry.lines[0][1][-1])
    cursor = plot.cursor
    values = [last] if cursor is None else [_value_at(line, cursor) for line in entry.lines]
    words = " / ".join(_format_value(value, plot.is_difference) for value in values)
    if entry.shape is Shape.LEVEL and not y_range[0] <= last <= y_range[1]:
        words += "↓" if last < y_range[0] else "↑"
    return f" {words}"


def _value_at(line: Line, x: float) -> float | None:
    xs, ys = line
    slack = 1e-6 * abs(x)
    return float(np.interp(x, xs, ys)) if xs[0] - slack <= x <= xs[-1] + slack else None


def _format_value(value: float | None, signed: bool) -> str:
    if value is None:
        return "–"
    if signed:
        return f"{value:+.3f}"
    return f"{value:.3f}" if 0.1 <= value < 100 else short_number(value)


def _entry_text(entry: _Entry) -> Text:
    words = one_line(entry.words, "bold underline" if entry.is_selected else "")
    return Text.assemble((entry.mark, entry.colour), " ", words)


def _legend_lines(entries: Sequence[_Entry], width: int, max_lines: int) -> list[Text]:
    """Entries that do not fit are counted. The selected one is never among them."""
    lines, shown = _fill(entries, width, max_lines)
    if any(entry.is_selected for entry in entries[shown:]):
        selected_first = sorted(entries, key=lambda entry: not entry.is_selected)
        lines, shown = _fill(selected_first, width, max_lines)
    if shown < len(entries):
        lines[-1].append(f"+{len(entries) - shown}", "dim")
    return lines


def _fill(entries: Sequence[_Entry], width: int, max_lines: int) -> tuple[list[Text], int]:
    lines: list[Text] = []
    for shown, entry in enumerate(entries):
        text = _entry_text(entry)
        is_on_last_line = len(lines) == max_lines
        room = width - _ROOM_FOR_COUNT if is_on_last_line and entry is not entries[-1] else width
        if not lines or lines[-1].cell_len + text.cell_len > room:
            if is_on_last_line:
                return lines, shown
            lines.append(Text())
        lines[-1].append(text).append(_GAP)
    return lines, len(entries)


def _assign_rows(wanted: Sequence[float], rows: int) -> list[int]:
    """Give each label a distinct row near its `wanted` one, keeping their order."""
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
_MIN_WIDTH_FOR_SIDE_LEGEND = 76
_ENTRY_PADDING = 4  # a mark and the gaps


@dataclass(frozen=True)
class Picture:
    """A rendered chart."""

    lines: list[Text]
    columns: int = 0
    """The width of the plotted area."""
    title: str = ""
    """Replaces the panel's title, if set."""


def hint(text: str, width: int, height: int, style: str = "dim") -> Picture:
    """An empty state, in the middle of the area."""
    lines = textwrap.wrap(text, max(10, width - 4))[:height]
    above = [Text()] * ((height - len(lines)) // 2)
    return Picture(above + [Text(line.center(width), style) for line in lines])


def draw(plot: Plot, dark: bool, width: int, height: int) -> Picture:
    empty = replace(hint(plot.empty, width, height), title=plot.title)
    if not plot.series:
        return empty
    x_range = plot.x_range or _extent([series.x for series in plot.series])
    y_range = plot.y_range or _extent([series.y for series in plot.series])
    legend, beside = _place_legend(_fit_legend(plot, dark, y_range, width, height), width, height)
    columns = width - MARGIN - max((text.cell_len + 1 for _, text in beside), default=0)
    rows = height - len(legend) - 1
    if columns < 4 or rows < 2:
        return replace(empty, lines=[])
    y_axis, y_ticks = axis_for_rows(y_range, plot.log_y, rows)
    area = Area(columns, rows, Axis(x_range, plot.log_x), y_axis, dark)
    _draw_series(plot, area)
    lines = _labelled_rows(area, y_ticks)
    wanted = [float(area.down(entry.ends_at or 0) + 0.5) / 4 for entry, _ in beside]
    for row, (_, text) in zip(_assign_rows(wanted, rows), beside, strict=True):
        lines[row].append(" ").append(text)
    return Picture([*legend, *lines, Text(_tick_line(plot, area), "dim")], columns, plot.title)


def draw_side_by_side(plots: Sequence[Plot], dark: bool, width: int, height: int) -> Picture:
    """Each plot has its x label below it. The title is the first one's."""
    each = width // len(plots)
    rows = [Text() for _ in range(height)]
    for plot in plots:
        lines = draw(replace(plot, x_label=""), dark, each - 1, height - 1).lines
        lines += [Text()] * (height - 1 - len(lines))
        for row, line in zip(
            rows, [*lines, Text(plot.x_label.center(each - 1), "bold")], strict=True
        ):
            line.truncate(each, pad=True)
            row.append(line)
    return Picture(rows, title=plots[0].title)


def _extent(values: Sequence[Doubles]) -> Span:
    joined = np.concatenate(values)
    return float(joined.min()), float(joined.max())


def _max_label_width(entries: int, width: int, height: int) -> int:
    """The widest that a label may be, for all entries to fit."""
    if width >= _MIN_WIDTH_FOR_SIDE_LEGEND and entries < height:
        return width // 3 - _ENTRY_PADDING
    on_a_line = math.ceil(entries / _max_legend_lines(height))
    return width // on_a_line - _ENTRY_PADDING


def _max_legend_lines(height: int) -> int:
    return max(1, (height + 1) // 4)


def _place_legend(
    entries: Sequence[_Entry], width: int, height: int
) -> tuple[list[Text], list[tuple[_Entry, Text]]]:
    """The lines above the area, and what stands to its right."""
    above = _legend_lines(entries, width, _max_legend_lines(height))
    if not entries or any(entry.ends_at is None for entry in entries):
        return above, []
    texts = [_entry_text(entry) for entry in entries]
    words_fit = max(text.cell_len for text in texts) <= width // 3
    if width >= _MIN_WIDTH_FOR_SIDE_LEGEND and words_fit and len(entries) < height:
        return [], list(zip(entries, texts, strict=True))
    if len(entries) < height - len(above):
        return above, [(entry, Text(entry.mark, entry.colour)) for entry in entries]
    return above, []


def _draw_series(plot: Plot, area: Area) -> None:
    if plot.cursor is not None:
        area.draw_cursor(plot.cursor)
    area.draw_lines([series for series in plot.series if series.shape in _WITH_LINE])
    for series in sorted(plot.series, key=lambda one: (one.shape is Shape.BEST, one.layer)):
        if series.shape in _WITH_MARKERS:
            area.draw_markers(series)


def _labelled_rows(area: Area, y_ticks: list[float]) -> list[Text]:
    ticks = {area.row_of(tick): tick for tick in y_ticks}
    lines = []
    for row in range(area.rows):
        label = f"{short_number(ticks[row])[: MARGIN - 1]}┤" if row in ticks else "│"
        line = Text.assemble((label.rjust(MARGIN), "dim"))
        characters = "".join(map(chr, area.characters[row].tolist()))
        start = 0
        for style, cells in groupby(area.styles[row].tolist()):
            stop = start + len(list(cells))
            line.append(characters[start:stop], style)
            start = stop
        lines.append(line)
    return lines


def _tick_line(plot: Plot, area: Area) -> str:
    ticks = plot.x_ticks or dict.fromkeys(area.x_axis.ticks(max(3, area.columns // 9)), "")
    unit = plot.x_label.replace("seconds", "s")
    line = unit if len(unit) < MARGIN else ""
    for tick, given in ticks.items():
        name = one_line(given).plain or short_number(tick)
        centre = MARGIN + area.column_of(tick)
        start = min(centre - len(name) // 2, MARGIN + area.columns - len(name))
        if start > len(line):
            line = line.ljust(start) + name
    return line
