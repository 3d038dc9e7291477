"""Shading a text by its tokens' losses, in colour or else in weight and underlining."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from rich.cells import cell_len
from rich.text import Text

from agpt_core.base.arrays import Floats, Longs
from agpt_core.base.printable import printable
from agpt_core.lens.findings import TokenizedText
from agpt_core.text.symbols import END, SEPARATOR, code_points
from agpt_tui.charts.palette import colour, faded

_LOSS_BOUNDS = (0.5, 1.5, 3, 5)
_GAP_BOUNDS = (-3, -1.5, -0.5, 0.5, 1.5, 3)
_PLAIN_LOSS_STYLES = ("dim", "", "bold", "underline", "bold underline")
_PLAIN_GAP_STYLES = (
    *("bold underline", "bold underline", "bold"),
    "dim",
    *("italic", "italic strike", "italic strike"),
)
_UNSCORED = "dim italic"


@cache
def display_character(character: str) -> str:
    """A printable stand-in for the character, on one line."""
    return SEPARATOR if character == END else printable(character, one_line=True)


@dataclass(frozen=True)
class Scale:
    is_gap: bool
    dark: bool
    in_colour: bool

    @property
    def bounds(self) -> tuple[float, ...]:
        return _GAP_BOUNDS if self.is_gap else _LOSS_BOUNDS

    @cached_property
    def styles(self) -> tuple[str, ...]:
        """One for each band between the bounds, and last that of a token with no loss."""
        if not self.in_colour:
            plain = _PLAIN_GAP_STYLES if self.is_gap else _PLAIN_LOSS_STYLES
            return (*plain, "dim strike")
        if self.is_gap:
            return (*self._ramp(0, (0.6, 0.4, 0.2)), "", *self._ramp(1, (0.2, 0.4, 0.6)), _UNSCORED)
        return ("", *self._ramp(6, (0.15, 0.3, 0.48, 0.68)), _UNSCORED)

    def _ramp(self, style: int, opacities: tuple[float, ...]) -> list[str]:
        rgb = colour(style, self.dark)
        return [f"on {faded(rgb, opacity, self.dark)}" for opacity in opacities]

    def bands(self, values: Floats) -> np.ndarray:
        bands = np.searchsorted(self.bounds, values, side="right")
        return np.where(np.isnan(values), len(self.bounds) + 1, bands).astype(np.uint8)

    def key(self, name: str, other: str) -> Text:
        styles = self.styles
        if self.is_gap:
            gains = [
                (f" {-bound:g} ", s) for bound, s in zip(self.bounds[:3], styles, strict=False)
            ]
            losses = [(f" {b:g} ", s) for b, s in zip(self.bounds[3:], styles[4:], strict=False)]
            return Text.assemble(f"{name} better ", *gains, " nats ", *losses, f" {other} better")
        steps = [(f" {b:g} ", s) for b, s in zip((0, *self.bounds), styles, strict=False)]
        return Text.assemble(f"loss of {name} ", *steps, " nats")


def character_bands(text: TokenizedText, values: Floats, scale: Scale) -> np.ndarray:
    """A character that takes several tokens is shaded by their sum."""
    lengths = np.diff(text.starts, append=len(text.text))
    leads = np.flatnonzero(lengths)
    bands = np.repeat(scale.bands(np.add.reduceat(values, leads)), lengths[leads])
    unscored = np.full(int(text.starts[0]), len(scale.styles) - 1, np.uint8)
    return np.concatenate((unscored, bands))


def shaded(text: str, bands: np.ndarray, scale: Scale, marked: range = range(0)) -> Text:
    """The characters in `marked` are shown in reverse."""
    styles = [scale.styles[band] for band in bands.tolist()]
    for place in marked:
        styles[place] = "bold reverse"
    line = Text(no_wrap=True)
    start = 0
    for stop in range(1, len(text) + 1):
        if stop == len(text) or (
            styles[stop] != styles[start] and cell_len(display_character(text[stop]))
        ):
            line.append("".join(map(display_character, text[start:stop])), styles[start])
            start = stop
    return line


_LONGEST_WORD = 20


def line_starts(text: str, width: int) -> Longs:
    """Where each line begins, and then the text's length. Lines end after a space if they can."""
    points = code_points(text)
    widths = np.zeros(int(points.max(initial=0)) + 1, np.uint8)
    for point in np.flatnonzero(np.bincount(points)).tolist():
        widths[point] = cell_len(display_character(chr(point)))
    cells_before = np.append(0, np.cumsum(widths[points], dtype=np.int64))
    forced = np.flatnonzero((points == ord("\n")) | (points == ord(END))) + 1
    paragraph_starts = np.append(0, forced[forced < len(text)])
    paragraph_stops = np.append(paragraph_starts[1:], len(text))
    is_long = cells_before[paragraph_stops] - cells_before[paragraph_starts] > width
    breaks = []
    for start, stop in zip(paragraph_starts[is_long], paragraph_stops[is_long], strict=True):
        while cells_before[stop] - cells_before[start] > width:
            fitting = int(cells_before.searchsorted(cells_before[start] + width, "right")) - 1
            space = text.rfind(" ", max(start, fitting - _LONGEST_WORD), fitting)
            start = space + 1 if space >= 0 else max(fitting, start + 1)
            breaks.append(start)
    return np.unique(np.concatenate((paragraph_starts, breaks, [len(text)])).astype(np.int64))
