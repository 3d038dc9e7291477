"""Finding repeated text by hashing passages: within one text, and against a stored sketch.

Only **letters** count: the characters that are not white space, with a rule such as `-----` taken
as one. A **window** is a fixed number of them. A **unit** is a whole document, a whole item of a
list, or a whole line that is not short.

The hash of letters c₀…cₙ is Σ cⱼ·B^(j+1) mod 2⁶⁴. With running sums of a piece, that of any
stretch takes one subtraction and one product. Checkpoints store these hashes, so they are fixed.

Looking every window up would take a table many times the size of the held-out part. But a window
that repeats holds a whole block, of half its width, that repeats too. So one pass over the text
looks for the blocks, and a second for the few windows round those that were found.

The sample is the passages whose hashes lie under a ceiling. Another text's passages under the same
ceiling are a fair sample of that text, and each can be looked up.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import CodePoints, Longs, UInt64s
from agpt_core.base.parallel import parallel_stream
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.text import spans
from agpt_core.text.long_text import PIECE, LongText, piece_ranges
from agpt_core.text.spans import Spans
from agpt_core.text.split import SplitText
from agpt_core.text.symbols import END, code_points

PASSAGE = 100
"""The letters of a long passage. Independent texts on one subject often share half as many."""
LINE = 40
"""The fewest letters of a line that is a unit."""
MARGIN = 4096
"""How far past its piece a passage is followed, in characters."""
_BASE = 0x9E3779B97F4A7C15
_LAST_SPACE = 0x3000
_IS_LETTER = np.array([not (chr(n).isspace() or chr(n) == END) for n in range(_LAST_SPACE + 2)])
_RULES = code_points("-=_*~#.─━═")

Result = TypeVar("Result")


class Passages(NamedTuple):
    hashes: UInt64s
    starts: Longs
    stops: Longs
    """In characters of the text. White space after a passage belongs to it."""

    def where(self, chosen: np.ndarray | slice) -> "Passages":
        return Passages(self.hashes[chosen], self.starts[chosen], self.stops[chosen])


@functools.cache
def _powers(base: int) -> UInt64s:
    return np.full(PIECE + MARGIN + 2, base, np.uint64).cumprod(dtype=np.uint64)


def window_hashes(sums: UInt64s, width: int) -> UInt64s:
    count = max(0, len(sums) - width)
    hashes = sums[width:] - sums[:count]
    hashes *= _inverse_powers()[:count]
    return hashes


@functools.cache
def _inverse_powers() -> UInt64s:
    """B⁰, B⁻¹, B⁻² and so on."""
    return _powers(pow(_BASE, -1, 2**64)) * np.uint64(_BASE)


def running_sums(points: np.ndarray) -> UInt64s:
    sums = np.zeros(len(points) + 1, np.uint64)
    np.cumsum(points * _powers(_BASE)[: len(points)], out=sums[1:])
    return sums


@dataclass(frozen=True)
class Stretch:
    """A range of a text. No passage of it reaches outside."""

    text: LongText
    characters: range
    is_list: bool = False

    def map(
        self, work: Callable[["Piece"], Result], workspace: Workspace, note: str
    ) -> Iterator[Result]:
        """`work` of each piece in turn, a few at a time."""
        pieces = piece_ranges(self.characters)
        worked = parallel_stream(lambda own: work(Piece(self, own)), pieces, workspace.threads)
        for done, (_, result) in enumerate(worked):
            workspace.progress(done / len(pieces), note)
            yield result


class Piece:
    """The passages that start in a short range of a stretch."""

    def __init__(self, stretch: Stretch, own: range) -> None:
        self.own = own
        self._is_list = stretch.is_list
        stop = min(own.stop + MARGIN, stretch.characters.stop)
        # The character before shows whether a unit starts here. A text's own ends count as `END`.
        before = stretch.text.read(range(own.start - 1, own.start)) or END
        after = END if stop == len(stretch.text) else ""
        self._points = code_points(before + stretch.text.read(range(own.start, stop)) + after)
        places = _letter_places(self._points)
        self._letters = self._points.take(places)
        self._sums = running_sums(self._letters)
        self._places = np.append(places + (own.start - 1), stop)
        """Of each letter in the text, and then the end."""
        self.letters = int(np.searchsorted(self._places, own.stop))
        """How many lie in its own range."""

    def windows(self, width: int) -> Passages:
        hashes = window_hashes(self._sums, width)[: self.letters]
        count = len(hashes)
        return Passages(hashes, self._places[:count], self._places[width : width + count])

    def units(self) -> Passages:
        is_end = self._points == ord(END)
        firsts, lasts = self._between(is_end | (self._points == ord("\n")))
        if not self._is_list:
            is_long = lasts - firsts >= LINE
            long_lines = np.column_stack((firsts[is_long], lasts[is_long]))
            documents = np.column_stack(self._between(is_end))
            firsts, lasts = _distinct_pairs(np.concatenate((long_lines, documents)))
        hashes = (self._sums[lasts] - self._sums[firsts]) * _inverse_powers()[firsts]
        return Passages(hashes, self._places[firsts], self._places[lasts])

    def _between(self, is_break: np.ndarray) -> tuple[Longs, Longs]:
        """The letters from each break to the next, where there are any."""
        breaks = np.flatnonzero(is_break) + (self.own.start - 1)
        bounds = np.searchsorted(self._places, breaks)
        is_own = (breaks[:-1] + 1 < self.own.stop) & (bounds[:-1] < bounds[1:])
        return bounds[:-1][is_own], bounds[1:][is_own]


def _letter_places(points: CodePoints) -> Longs:
    """Among all the characters but the first."""
    is_letter = _IS_LETTER.take(points, mode="clip")
    is_letter[0] = False
    doubled = np.flatnonzero(points[1:] == points[:-1]) + 1
    is_letter[doubled[np.isin(points[doubled], _RULES)]] = False
    return np.flatnonzero(is_letter)


def _distinct_pairs(pairs: Longs) -> tuple[Longs, Longs]:
    """In order. A document of one line would otherwise count twice."""
    return np.divmod(np.unique((pairs[:, 0] << 32) + pairs[:, 1]), 1 << 32)


_BLOCK = PASSAGE // 2
_WINDOWS_AT_ONCE = 1 << 22
_NOTE = "looking for repeats"

Kind = Callable[[Piece], Passages]


def repeats_of(split: SplitText, workspace: Workspace) -> Spans:
    """Those after the training part. They follow from the text alone."""
    after_training = range(split.train.characters.stop, len(split.text))
    if not after_training:
        return spans.NO_SPANS

    def build() -> Arrays:
        # From a little earlier, so that a passage across the cut counts wherever the cut is.
        searched = range(max(0, after_training.start - MARGIN), after_training.stop)
        found = find_repeats(Stretch(split.text, searched, split.is_list), workspace)
        return {"spans": spans.clipped(found, after_training)}

    inputs = {"split": split.key, "is_list": split.is_list}
    return workspace.cached("repeats", inputs, build)["spans"]


def find_repeats(stretch: Stretch, workspace: Workspace) -> Spans:
    """Where the stretch repeats anything that starts earlier in its text."""
    found = list(stretch.map(lambda piece: (piece.units(), _blocks(piece)), workspace, _NOTE))
    units = _joined([units for units, _ in found])
    blocks = _joined([blocks for _, blocks in found])
    searches = [(units, Piece.units), (blocks, _half_windows)]
    units, blocks = _held_earlier(searches, stretch, workspace)
    repeated_units = spans.merged(units.starts, units.stops)
    repeats = [repeated_units]
    for suspects in _windows_round(blocks.starts, repeated_units, stretch, workspace):
        (windows,) = _held_earlier([(suspects, _windows)], stretch, workspace)
        repeats.append(spans.merged(windows.starts, windows.stops))
    return spans.union(repeats)


def _windows(piece: Piece) -> Passages:
    return piece.windows(PASSAGE)


def _half_windows(piece: Piece) -> Passages:
    return piece.windows(_BLOCK)


def _blocks(piece: Piece) -> Passages:
    windows = _half_windows(piece)
    return windows.where(np.arange(0, len(windows.hashes), _BLOCK))


def _joined(parts: Sequence[Passages]) -> Passages:
    return Passages(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _windows_round(
    blocks: Longs, known: Spans, stretch: Stretch, workspace: Workspace
) -> Iterator[Passages]:
    """In batches, the windows in whose first half a block starts, but for those inside `known`."""
    if not len(blocks):
        return

    def suspects(piece: Piece) -> Passages:
        windows = _windows(piece)
        middles = _half_windows(piece).stops[: len(windows.starts)]
        following = np.searchsorted(blocks, windows.starts)
        windows = windows.where(following < np.searchsorted(blocks, middles))
        return windows.where(~spans.covers(known, windows.starts, windows.stops))

    batch: list[Passages] = []
    for windows in stretch.map(suspects, workspace, _NOTE):
        if len(windows.hashes):
            batch.append(windows)
        if sum(len(part.hashes) for part in batch) >= _WINDOWS_AT_ONCE:
            yield _joined(batch)
            batch = []
    if batch:
        yield _joined(batch)


class _FirstPlaces:
    """Where each of some hashes first occurs."""

    def __init__(self, hashes: UInt64s) -> None:
        self.hashes = np.unique(hashes)
        self.places = np.full(len(self.hashes), np.iinfo(np.int64).max)
        bits = min(26, len(self.hashes).bit_length() + 5)
        self._shift = np.uint64(64 - bits)
        self._may_hold = np.zeros(1 << bits, np.bool_)
        self._may_hold[self._top_bits(self.hashes)] = True

    def _top_bits(self, hashes: UInt64s) -> Longs:
        return (hashes >> self._shift).view(np.int64)

    def look_up(self, passages: Passages) -> tuple[Longs, Longs]:
        """The rows of those that it holds, and their places. Threads may call this at once."""
        likely = np.flatnonzero(self._may_hold.take(self._top_bits(passages.hashes)))
        likely = likely[np.argsort(passages.hashes[likely])]  # a search in order stays in cache
        hashes = passages.hashes[likely]
        rows = np.searchsorted(self.hashes, hashes)
        held = self.hashes.take(rows, mode="clip") == hashes
        return rows[held], passages.starts[likely[held]]

    def note(self, rows: Longs, places: Longs) -> None:
        np.minimum.at(self.places, rows, places)

    def repeated(self, passages: Passages) -> Passages:
        first = self.places[np.searchsorted(self.hashes, passages.hashes)]
        return passages.where(first < passages.starts)


def _held_earlier(
    searches: Sequence[tuple[Passages, Kind]], stretch: Stretch, workspace: Workspace
) -> list[Passages]:
    """Of each set of passages, those that occur earlier. It takes one pass over the text."""
    tables = [_FirstPlaces(wanted.hashes) for wanted, _ in searches]

    def look_up(piece: Piece) -> list[tuple[Longs, Longs]]:
        pairs = zip(tables, searches, strict=True)
        return [table.look_up(kind(piece)) for table, (_, kind) in pairs]

    earlier = Stretch(stretch.text, range(stretch.characters.stop), stretch.is_list)
    for found in earlier.map(look_up, workspace, _NOTE):
        for table, (rows, places) in zip(tables, found, strict=True):
            table.note(rows, places)
    return [table.repeated(wanted) for table, (wanted, _) in zip(tables, searches, strict=True)]


UNITS = "units"
PASSAGES = str(PASSAGE)
FRAGMENTS = ("6", "10", "16")
"""Widths that text sampled from a trie shares with its source, though it shares no passage."""
KINDS = (UNITS, PASSAGES, *FRAGMENTS)

STORED_SIZE = 2048
"""The hashes of each kind in a checkpoint or a record."""
CLOSE_SIZE = 1 << 20
"""And in the cache, for a text that is at hand."""
_TOP = 2**64 - 1


@dataclass(frozen=True)
class Sample:
    ceiling: int
    hashes: NDArray[np.uint32]
    """Folded to 32 bits, and in order."""
    repeated: float
    """The share of the text's own passages that it holds elsewhere too."""


Sketch = dict[str, Sample]


@dataclass(frozen=True)
class Match:
    """How a text's passages of one kind fared in a sketch."""

    tried: int
    found: float
    """The share of them, by length."""
    cover: float
    """The share of the text that lies in passages of this kind."""


def sketch(stretch: Stretch, size: int, workspace: Workspace) -> Sketch:
    ceilings = {kind: _ceiling(stretch, kind, size) for kind in KINDS}

    def tally(piece: Piece) -> dict[str, tuple[UInt64s, np.ndarray]]:
        hashes = {kind: _passages(piece, kind).hashes for kind in KINDS}
        return {
            kind: np.unique(found[found <= np.uint64(ceilings[kind])], return_counts=True)
            for kind, found in hashes.items()
        }

    tallies = list(stretch.map(tally, workspace, "noting what the model sees"))
    return {
        kind: _sample([tally[kind] for tally in tallies], ceilings[kind], size) for kind in KINDS
    }


def cached_sketch(stretch: Stretch, checksum: str, size: int, workspace: Workspace) -> Sketch:
    """`checksum` is that of the stretch's whole text."""

    def build() -> Arrays:
        samples = sketch(stretch, size, workspace)
        return {
            "ceilings": np.array([samples[kind].ceiling for kind in KINDS], np.uint64),
            "repeated": np.array([samples[kind].repeated for kind in KINDS]),
            **{kind: samples[kind].hashes for kind in KINDS},
        }

    bounds = [stretch.characters.start, stretch.characters.stop]
    inputs = {"text": checksum, "range": bounds, "is_list": stretch.is_list, "size": size}
    arrays = workspace.cached("sketch", inputs, build)
    rows = zip(KINDS, arrays["ceilings"].tolist(), arrays["repeated"].tolist(), strict=True)
    return {kind: Sample(ceiling, arrays[kind], repeated) for kind, ceiling, repeated in rows}


def match(
    known: Sketch, stretch: Stretch, left_out: Spans, workspace: Workspace
) -> dict[str, Match]:
    """Look the stretch's passages up, but for those that start in `left_out`."""
    ceilings = {
        kind: min(known[kind].ceiling, _ceiling(stretch, kind, CLOSE_SIZE)) for kind in KINDS
    }

    def tally(piece: Piece) -> np.ndarray:
        kinds = [(_passages(piece, kind), known[kind], ceilings[kind]) for kind in KINDS]
        return np.array([_look_up(*kind, piece.own, left_out) for kind in kinds])

    totals = sum(stretch.map(tally, workspace, "comparing with what the model saw"))
    characters = len(stretch.characters) - spans.length(spans.clipped(left_out, stretch.characters))
    return {
        kind: Match(tried, found / max(1, weight), min(1, covered / max(1, characters)))
        for kind, (tried, weight, found, covered) in zip(
            KINDS, np.asarray(totals).tolist(), strict=True
        )
    }


def _look_up(
    passages: Passages, sample: Sample, ceiling: int, own: range, left_out: Spans
) -> tuple[int, int, int, int]:
    """How many were tried, their length, the length of those found, and the length of them all."""
    if len(left_out):
        passages = passages.where(~spans.holds(left_out, passages.starts))
    covered = spans.length(spans.clipped(spans.merged(passages.starts, passages.stops), own))
    tried = passages.where(passages.hashes <= np.uint64(ceiling))
    lengths = tried.stops - tried.starts
    folded = _folded(tried.hashes)
    found = np.searchsorted(sample.hashes, folded) < np.searchsorted(sample.hashes, folded, "right")
    return len(lengths), int(lengths.sum()), int(lengths[found].sum()), covered


def _passages(piece: Piece, kind: str) -> Passages:
    return piece.units() if kind == UNITS else piece.windows(int(kind))


def _ceiling(stretch: Stretch, kind: str, size: int) -> int:
    """One that lets about `size` passages through."""
    spacing = LINE if kind == UNITS else 1
    return min(_TOP, math.ceil(_TOP * size * spacing / len(stretch.characters)))


def _folded(hashes: UInt64s) -> NDArray[np.uint32]:
    return (hashes ^ (hashes >> np.uint64(32))).astype(np.uint32)


def _sample(tallies: list[tuple[UInt64s, np.ndarray]], ceiling: int, size: int) -> Sample:
    hashes, rows = np.unique(np.concatenate([found for found, _ in tallies]), return_inverse=True)
    counts = np.bincount(rows, np.concatenate([counts for _, counts in tallies]))[:size]
    if len(hashes) > size:
        hashes = hashes[:size]
        ceiling = int(hashes[-1])
    repeated = counts[counts > 1].sum() / max(1, counts.sum())
    return Sample(ceiling, np.unique(_folded(hashes)), float(repeated))
