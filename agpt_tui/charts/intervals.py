"""Rendering an `IntervalPlot` as text: each row's score, and its change from the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from agpt_core.runs.reports.plots import Interval, IntervalPlot
from agpt_tui.charts.canvas import Picture
from agpt_tui.charts.palette import colour, marker
from agpt_tui.styles import BEST_MARK, STATUS_STYLES
from agpt_tui.text import fit_labels

_SCORE_WIDTH = 8  # with the best one's mark
_VERDICT_WIDTH = 26
_NARROWEST_WITH_VERDICTS = 90
_NARROWEST_SCALE = 9


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    columns: int

    def column_of(self, delta: float) -> int:
        return round((delta - self.low) / (self.high - self.low) * (self.columns - 1))


def draw_intervals(plot: IntervalPlot, dark: bool, width: int, height: int) -> Picture:
    """If the rows do not all fit, the best one and the selected one are among those shown."""
    rows = plot.rows
    verdicts = _VERDICT_WIDTH if width >= _NARROWEST_WITH_VERDICTS else 0
    room = width - 2 - _SCORE_WIDTH - verdicts
    fitted = fit_labels([row.label for row in rows], max(room // 2, min(24, room)))
    labels = dict(zip(rows, fitted, strict=True))
    label_width = max(map(cell_len, fitted))
    scale = _scale(rows, room - label_width - 1)
    shown = rows if len(rows) == height and not scale else _rows_that_fit(rows, height - 1)
    lines = []
    for row in shown:
        rgb = colour(row.style, dark)
        line = Text.assemble(
            (f"{marker(row.style)} ", rgb),
            set_cell_size(labels[row], label_width),
            row.score.rjust(_SCORE_WIDTH - 1),
            BEST_MARK if row.rank == 0 and len(rows) > 1 else " ",
        )
        if row.rank == 0:
            line.stylize("bold", 2)
        if scale:
            line.append(" ").append(_error_bar(row, scale, rgb))
        if verdicts and row.verdict:
            line.append(f"  {row.verdict}", STATUS_STYLES.get(row.verdict, ""))
        lines.append(line)
    hidden = len(rows) - len(shown)
    start = label_width + 3 + _SCORE_WIDTH
    footer = (f"+{hidden:,} more" if hidden else "").ljust(start) + _scale_ends(scale, plot.unit)
    if verdicts and any(row.published is not None for row in shown):
        footer += "  P: published"
    return Picture([*lines, Text(footer, "dim")])


def _rows_that_fit(rows: Sequence[Interval], count: int) -> list[Interval]:
    """Keep the best, the selected row and a lone baseline, then go by rank. The order stays."""
    has_one_baseline = sum(row.is_baseline for row in rows) == 1

    def priority(row: Interval) -> tuple[bool, bool, bool, int]:
        return row.rank == 0, row.is_selected, row.is_baseline and has_one_baseline, -row.rank

    kept = set(sorted(rows, key=priority, reverse=True)[: max(1, count)])
    return [row for row in rows if row in kept]


def _scale(rows: Sequence[Interval], columns: int) -> _Scale | None:
    """None if it would be too narrow to read, or if nothing differs."""
    deltas = [0.0]
    for row in rows:
        deltas += [p for p in (*(row.bounds or ()), row.delta, row.published) if p is not None]
    if columns < _NARROWEST_SCALE or min(deltas) == max(deltas):
        return None
    return _Scale(min(deltas), max(deltas), columns)


def _error_bar(row: Interval, scale: _Scale, rgb: str) -> Text:
    cells = [(" ", "")] * scale.columns
    cells[scale.column_of(0)] = "┊", "dim"
    if row.bounds:
        start, stop = map(scale.column_of, row.bounds)
        cells[start : stop + 1] = [("─", rgb)] * (stop + 1 - start)
        cells[start] = "├", rgb
        cells[stop] = "┤", rgb
    if row.delta is not None:
        cells[scale.column_of(row.delta)] = marker(row.style), rgb
    if row.published is not None:
        cells[scale.column_of(row.published)] = "P", "bold"
    return Text.assemble(*cells)


def _scale_ends(scale: _Scale | None, unit: str) -> str:
    if not scale:
        return ""
    low = _signed(scale.low, unit)
    high = _signed(scale.high, unit)
    if len(low) + len(high) >= scale.columns:
        return ""
    zero = scale.column_of(0)
    if len(low) < zero < scale.columns - len(high) - 1:
        low = low.ljust(zero) + "0"
    elif zero <= len(low):  # an end's label would stand under the line at zero
        low = "0".rjust(zero + 1)
    else:
        high = "0".ljust(scale.columns - zero)
    return low + high.rjust(scale.columns - len(low))


def _signed(value: float, unit: str) -> str:
    if not value:
        return "0"
    return f"{value:+.1f}{unit}" if abs(value) < 10 else f"{value:+.0f}{unit}"
