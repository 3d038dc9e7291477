"""Drawing a line chart in braille. It is plain numpy, so a thread can do it off the event loop."""

import math
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
from rich.text import Text

from agpt_core.base.arrays import Doubles
from agpt_core.base.printable import printable

_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_AXIS = "dim"
MARGIN = 6
"""Columns to the left of the plotted area."""


@dataclass(frozen=True)
class Series:
    x: Doubles
    y: Doubles
    colour: str
    mark: str = ""
    """If given, each point is this character, and no line joins them."""


@dataclass(frozen=True)
class Plot:
    series: list[Series] = field(default_factory=list)
    legend: list[tuple[str, str, str]] = field(default_factory=list)
    """Mark, words and colour."""
    x_range: tuple[float, float] = (0, 1)
    y_range: tuple[float, float] = (0, 1)
    log_x: bool = False
    log_y: bool = False
    rule: float | None = None
    """Where a vertical line stands."""
    x_ticks: tuple[float, ...] = ()
    empty: str = ""
    """Shown when there is nothing to plot."""


def short_number(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"


class Axis:
    def __init__(self, span: tuple[float, float], log: bool) -> None:
        low, high = span
        self.log = log and high > 0
        self.low = low if low > 0 or not self.log else high / 1e3
        self.high = high if high > self.low else self.low + max(abs(self.low) * 0.01, 1e-6)

    def share(self, values: Doubles | float) -> Doubles:
        if not self.log:
            return (np.asarray(values, float) - self.low) / (self.high - self.low)
        return np.log(np.maximum(values, self.low / 1e3) / self.low) / math.log(
            self.high / self.low
        )

    def value(self, share: float) -> float:
        return (
            self.low * (self.high / self.low) ** share
            if self.log
            else self.low + share * (self.high - self.low)
        )

    def ticks(self, most: int) -> list[float]:
        if self.log and self.high / self.low > 8:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            leads = (1, 2, 5) if 3 * len(powers) <= most + 3 else (1,)
            ticks = [lead * 10.0**power for power in powers for lead in leads]
        else:
            rough = (self.high - self.low) / (most + 1)
            unit = 10 ** math.floor(math.log10(rough))
            step = next(lead * unit for lead in (1, 2, 5, 10) if lead * unit >= rough * 0.999)
            ticks = [
                n * step
                for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
            ]
        return [tick for tick in ticks if self.low <= tick <= self.high]


def _legend(plot: Plot, width: int, most_lines: int) -> list[Text]:
    lines = [Text()]
    for shown, (mark, words, colour) in enumerate(plot.legend):
        entry = Text.assemble((f"{mark} ", colour), printable(words, one_line=True), "  ")
        is_last_line = len(lines) == most_lines
        room = width + 2 - 4 * (is_last_line and shown < len(plot.legend) - 1)
        if lines[-1].cell_len and lines[-1].cell_len + entry.cell_len > room:
            if is_last_line:
                lines[-1].append(f"+{len(plot.legend) - shown}", _AXIS)
                break
            lines.append(Text())
        lines[-1].append(entry)
    return lines if plot.legend else []


def _trace(x: Doubles, y: Doubles, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """The dots of the line through points, given in dots, that fall inside the area."""
    x, y = x.clip(-4 * width, 5 * width), y.clip(-4 * height, 5 * height)
    along = np.concatenate(([0], np.cumsum(np.maximum(abs(np.diff(x)), abs(np.diff(y))))))
    places = np.linspace(0, along[-1], int(along[-1]) + 2)
    across, down = (np.rint(np.interp(places, along, values)).astype(int) for values in (x, y))
    inside = (across >= 0) & (across < width) & (down >= 0) & (down < height)
    return across[inside], down[inside]


def draw(plot: Plot, width: int, height: int) -> list[Text]:
    legend = _legend(plot, width, max(1, height // 4))
    columns, rows = width - MARGIN, height - len(legend) - 1
    if not plot.series or columns < 4 or rows < 2:
        return []
    x_axis, y_axis = Axis(plot.x_range, plot.log_x), Axis(plot.y_range, plot.log_y)
    cells, colours = np.full((rows, columns), ord(" ")), np.full((rows, columns), _AXIS, object)
    if plot.rule is not None and 0 <= (share := float(x_axis.share(plot.rule))) <= 1:
        cells[:, round(share * (2 * columns - 1)) // 2] = ord("│")
    for series in sorted((s for s in plot.series if len(s.x)), key=lambda s: bool(s.mark)):
        x, y = (
            x_axis.share(series.x) * (2 * columns - 1),
            (1 - y_axis.share(series.y)) * (4 * rows - 1),
        )
        if series.mark:
            inside = (x > -0.5) & (x < 2 * columns - 0.5) & (y > -0.5) & (y < 4 * rows - 0.5)
            at = np.rint(y[inside]).astype(int) // 4, np.rint(x[inside]).astype(int) // 2
            cells[at] = ord(series.mark)
        else:
            across, down = _trace(x, y, 2 * columns, 4 * rows)
            at = down // 4, across // 2
            # A cell has one colour, so another colour's dots give way.
            cells[at] = np.where(
                (colours[at] == series.colour) & (cells[at] >= 0x2800), cells[at], 0x2800
            )
            np.bitwise_or.at(cells, at, _DOTS[down % 4, across % 2])
        colours[at] = series.colour
    labels = {
        round(float(1 - y_axis.share(t)) * (4 * rows - 1)) // 4: t
        for t in y_axis.ticks(min(8, max(3, rows // 2)))
    }
    lines = []
    for row, (points, styles) in enumerate(zip(cells.tolist(), colours.tolist(), strict=True)):
        label = f"{short_number(labels[row])[: MARGIN - 1]}┤" if row in labels else "│"
        line, characters, start = (
            Text.assemble((label.rjust(MARGIN), _AXIS)),
            "".join(map(chr, points)),
            0,
        )
        for style, run in groupby(styles):
            stop = start + len(list(run))
            line.append(characters[start:stop], style)
            start = stop
        lines.append(line)
    return [*legend, *lines, Text(_tick_line(plot, x_axis, columns), _AXIS)]


def _tick_line(plot: Plot, axis: Axis, columns: int) -> str:
    line = ""
    for tick in plot.x_ticks or axis.ticks(max(3, columns // 9)):
        label = short_number(tick)
        centre = MARGIN + round(float(axis.share(tick)) * (2 * columns - 1)) // 2
        start = min(centre - len(label) // 2, MARGIN + columns - len(label))
        if start > len(line):
            line = line.ljust(start) + label
    return line
