"""Repeated text, found with rolling hashes: within one text, and against a stored sketch.

Only **letters** count: the characters that are not white space, with a rule such as `-----` taken
as one. A **window** is a fixed number of them. A **unit** is a whole document, a whole item of a
list, or a whole line that is not short.

The hash of letters c₀…cₙ is Σ cⱼ·B^(j+1) mod 2⁶⁴. With running sums of a chunk, that of any
substring takes one subtraction and one product. Checkpoints store these hashes, so they are fixed.

Looking every window up would take a table many times the size of the held-out part. But a window
that repeats holds a whole block, of half its width, that repeats too. So one pass over the text
looks for the blocks, and a second for the few windows around those that were found.

A **sketch** is a consistent sample, as in bottom-k MinHash: the passages whose hashes lie under a
ceiling. Another text's passages under the same ceiling are a fair sample of that text, so the
share of them that the sketch holds estimates the containment of one text in the other.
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
"""How far past its chunk a passage is followed, in characters."""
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
class TextRange:
    """A range of a text. No passage of it reaches outside."""

    text: LongText
    characters: range

    def map(
        self, work: Callable[["Chunk"], Result], workspace: Workspace, note: str
    ) -> Iterator[Result]:
        """`work` of each chunk in turn, a few at a time."""
        chunks = piece_ranges(self.characters)
        results = parallel_stream(lambda core: work(Chunk(self, core)), chunks, workspace.threads)
        for done, (_, result) in enumerate(results):
            workspace.progress(done / len(chunks), note)
            yield result


class Chunk:
    """The passages that start in `core`, a short range of a region."""

    def __init__(self, region: TextRange, core: range) -> None:
        self.core = core
        stop = min(core.stop + MARGIN, region.characters.stop)
        # The character before shows whether a unit starts here. A text's own ends count as `END`.
        before = region.text.read(range(core.start - 1, core.start)) or END
        after = END if stop == len(region.text) else ""
        self._points = code_points(before + region.text.read(range(core.start, stop)) + after)
        self._is_end = np.zeros(len(self._points), np.bool_)
        self._is_end[[0, -1]] = core.start == 0, bool(after)
        self._is_end[region.text.ends_in(range(core.start - 1, stop)) - (core.start - 1)] = True
        positions = _letter_positions(self._points)
        self._letters = self._points.take(positions)
        self._sums = running_sums(self._letters)
        self._positions = np.append(positions + (core.start - 1), stop)
        """The position in the text of each letter, and then of the end."""
        self.letters = int(np.searchsorted(self._positions, core.stop))
        """The number of letters in `core`."""

    def windows(self, width: int) -> Passages:
        hashes = window_hashes(self._sums, width)[: self.letters]
        count = len(hashes)
        return Passages(hashes, self._positions[:count], self._positions[width : width + count])

    def units(self) -> Passages:
        firsts, lasts = self._between(self._is_end | (self._points == ord("\n")))
        is_long = lasts - firsts >= LINE
        long_lines = np.column_stack((firsts[is_long], lasts[is_long]))
        documents = np.column_stack(self._between(self._is_end))
        firsts, lasts = _distinct_pairs(np.concatenate((long_lines, documents)))
        hashes = (self._sums[lasts] - self._sums[firsts]) * _inverse_powers()[firsts]
        return Passages(hashes, self._positions[firsts], self._positions[lasts])

    def _between(self, is_break: np.ndarray) -> tuple[Longs, Longs]:
        """The letters from each break to the next, where there are any."""
        breaks = np.flatnonzero(is_break) + (self.core.start - 1)
        bounds = np.searchsorted(self._positions, breaks)
        is_in_core = (breaks[:-1] + 1 < self.core.stop) & (bounds[:-1] < bounds[1:])
        return bounds[:-1][is_in_core], bounds[1:][is_in_core]


def _letter_positions(points: CodePoints) -> Longs:
    """The indices of the letters in `points`, not counting its first character."""
    is_letter = _IS_LETTER.take(points, mode="clip")
    is_letter[0] = False
    doubled = np.flatnonzero(points[1:] == points[:-1]) + 1
    is_letter[doubled[np.isin(points[doubled], _RULES)]] = False
    return np.flatnonzero(is_letter)


def _distinct_pairs(pairs: Longs) -> tuple[Longs, Longs]:
    """Sorted, without duplicates. A document of one line would otherwise count twice."""
    return np.divmod(np.unique((pairs[:, 0] << 32) + pairs[:, 1]), 1 << 32)


_BLOCK = PASSAGE // 2
_WINDOWS_PER_BATCH = 1 << 22
_NOTE = "looking for repeats"

Extractor = Callable[[Chunk], Passages]


def repeated_spans(split: SplitText, workspace: Workspace) -> Spans:
    """The characters after the training part that repeat earlier text, whatever the tokenizer."""
    after_training = range(split.train.characters.stop, len(split.text))
    if not after_training:
        return spans.NO_SPANS

    def build() -> Arrays:
        # From a little earlier, so that a passage across the cut counts wherever the cut is.
        searched = range(max(0, after_training.start - MARGIN), after_training.stop)
        found = find_repeats(TextRange(split.text, searched), workspace)
        return {"spans": spans.clipped(found, after_training)}

    def build_apart() -> Arrays:
        """A ready-made validation part has no effect on which held-out text is scored."""
        valid, heldout = split.validation.characters, split.heldout.characters
        found = [
            spans.clipped(find_repeats(TextRange(split.text, part), workspace, ignored), part)
            for part, ignored in ((valid, range(0)), (heldout, valid))
            if part
        ]
        return {"spans": spans.union(found)}

    is_apart = split.is_ready_made("valid")
    inputs = {"split": split.key, "documents": len(split.text.document_ends), "apart": is_apart}
    return workspace.cached("repeats", inputs, build_apart if is_apart else build)["spans"]


def find_repeats(region: TextRange, workspace: Workspace, ignored: range = range(0)) -> Spans:
    """Where the region repeats anything that starts earlier in its text, outside `ignored`."""
    found = list(region.map(lambda chunk: (chunk.units(), _blocks(chunk)), workspace, _NOTE))
    units = _concatenate([units for units, _ in found])
    blocks = _concatenate([blocks for _, blocks in found])
    searches = [(units, Chunk.units), (blocks, _half_windows)]
    units, blocks = _occurring_earlier(searches, region, ignored, workspace)
    repeated_units = spans.merged(units.starts, units.stops)
    repeats = [repeated_units]
    for candidates in _candidate_windows(blocks.starts, repeated_units, region, workspace):
        (windows,) = _occurring_earlier([(candidates, _windows)], region, ignored, workspace)
        repeats.append(spans.merged(windows.starts, windows.stops))
    return spans.union(repeats)


def _windows(chunk: Chunk) -> Passages:
    return chunk.windows(PASSAGE)


def _half_windows(chunk: Chunk) -> Passages:
    return chunk.windows(_BLOCK)


def _blocks(chunk: Chunk) -> Passages:
    windows = _half_windows(chunk)
    return windows.where(np.arange(0, len(windows.hashes), _BLOCK))


def _concatenate(parts: Sequence[Passages]) -> Passages:
    return Passages(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _candidate_windows(
    blocks: Longs, known: Spans, region: TextRange, workspace: Workspace
) -> Iterator[Passages]:
    """In batches, the windows in whose first half a block starts, but for those inside `known`."""
    if not len(blocks):
        return

    def candidates(chunk: Chunk) -> Passages:
        windows = _windows(chunk)
        middles = _half_windows(chunk).stops[: len(windows.starts)]
        following = np.searchsorted(blocks, windows.starts)
        windows = windows.where(following < np.searchsorted(blocks, middles))
        return windows.where(~spans.covers(known, windows.starts, windows.stops))

    batch: list[Passages] = []
    for windows in region.map(candidates, workspace, _NOTE):
        if len(windows.hashes):
            batch.append(windows)
        if sum(len(part.hashes) for part in batch) >= _WINDOWS_PER_BATCH:
            yield _concatenate(batch)
            batch = []
    if batch:
        yield _concatenate(batch)


class _FirstOccurrences:
    """Where each of some hashes first occurs."""

    def __init__(self, hashes: UInt64s) -> None:
        self.hashes = np.unique(hashes)
        self.positions = np.full(len(self.hashes), np.iinfo(np.int64).max)
        bits = min(26, len(self.hashes).bit_length() + 5)
        self._shift = np.uint64(64 - bits)
        self._prefilter = np.zeros(1 << bits, np.bool_)
        self._prefilter[self._top_bits(self.hashes)] = True

    def _top_bits(self, hashes: UInt64s) -> Longs:
        return (hashes >> self._shift).view(np.int64)

    def look_up(self, passages: Passages) -> tuple[Longs, Longs]:
        """The rows of those that it holds, and their positions. Threads may call this at once."""
        likely = np.flatnonzero(self._prefilter.take(self._top_bits(passages.hashes)))
        likely = likely[np.argsort(passages.hashes[likely])]  # a search in order stays in cache
        hashes = passages.hashes[likely]
        rows = np.searchsorted(self.hashes, hashes)
        present = self.hashes.take(rows, mode="clip") == hashes
        return rows[present], passages.starts[likely[present]]

    def record(self, rows: Longs, positions: Longs) -> None:
        np.minimum.at(self.positions, rows, positions)

    def repeated(self, passages: Passages) -> Passages:
        first = self.positions[np.searchsorted(self.hashes, passages.hashes)]
        return passages.where(first < passages.starts)


def _occurring_earlier(
    searches: Sequence[tuple[Passages, Extractor]],
    region: TextRange,
    ignored: range,
    workspace: Workspace,
) -> list[Passages]:
    """Of each set of passages, those that occur earlier. It takes one pass over the text."""
    tables = [_FirstOccurrences(wanted.hashes) for wanted, _ in searches]

    def look_up(chunk: Chunk) -> list[tuple[Longs, Longs]]:
        pairs = zip(tables, searches, strict=True)
        return [table.look_up(kind(chunk)) for table, (_, kind) in pairs]

    earlier = TextRange(region.text, range(region.characters.stop))
    for found in earlier.map(look_up, workspace, _NOTE):
        for table, (rows, positions) in zip(tables, found, strict=True):
            counts = (positions < ignored.start) | (positions >= ignored.stop)
            table.record(rows[counts], positions[counts])
    return [table.repeated(wanted) for table, (wanted, _) in zip(tables, searches, strict=True)]


UNITS = "units"
PASSAGES = str(PASSAGE)
FRAGMENTS = ("6", "10", "16")
"""Widths that text sampled from a trie shares with its source, though it shares no passage."""
KINDS = (UNITS, PASSAGES, *FRAGMENTS)

STORED_SIZE = 2048
"""The number of hashes of each kind in the sketch that a checkpoint or a record stores."""
CACHED_SIZE = 1 << 20
"""The same for the finer sketch that is cached while the text itself is available."""
_MAX_HASH = 2**64 - 1


@dataclass(frozen=True)
class HashSample:
    """The hashes of one kind of passage that are at most `ceiling`."""

    ceiling: int
    hashes: NDArray[np.uint32]
    """Folded to 32 bits, and in order."""
    repeated: float
    """The share of the text's own passages that it holds elsewhere too."""


Sketch = dict[str, HashSample]


@dataclass(frozen=True)
class SketchMatch:
    """The result of looking one kind of a text's passages up in a sketch."""

    sampled: int
    hit_rate: float
    """The share of the sampled passages that the sketch holds, weighted by length."""
    coverage: float
    """The share of the text that lies in passages of this kind."""


def sketch(region: TextRange, size: int, workspace: Workspace) -> Sketch:
    ceilings = {kind: _ceiling(region, kind, size) for kind in KINDS}

    def count(chunk: Chunk) -> dict[str, tuple[UInt64s, np.ndarray]]:
        hashes = {kind: _passages(chunk, kind).hashes for kind in KINDS}
        return {
            kind: np.unique(found[found <= np.uint64(ceilings[kind])], return_counts=True)
            for kind, found in hashes.items()
        }

    histograms = list(region.map(count, workspace, "sketching the training text"))
    return {
        kind: _sample([counts[kind] for counts in histograms], ceilings[kind], size)
        for kind in KINDS
    }


def cached_sketch(region: TextRange, checksum: str, size: int, workspace: Workspace) -> Sketch:
    """`checksum` is that of the region's whole text."""

    def build() -> Arrays:
        samples = sketch(region, size, workspace)
        return {
            "ceilings": np.array([samples[kind].ceiling for kind in KINDS], np.uint64),
            "repeated": np.array([samples[kind].repeated for kind in KINDS]),
            **{kind: samples[kind].hashes for kind in KINDS},
        }

    bounds = [region.characters.start, region.characters.stop]
    documents = len(region.text.document_ends)
    inputs = {"text": checksum, "range": bounds, "documents": documents, "size": size}
    arrays = workspace.cached("sketch", inputs, build)
    rows = zip(KINDS, arrays["ceilings"].tolist(), arrays["repeated"].tolist(), strict=True)
    return {kind: HashSample(ceiling, arrays[kind], repeated) for kind, ceiling, repeated in rows}


def match(
    known: Sketch, region: TextRange, skipped: Spans, workspace: Workspace
) -> dict[str, SketchMatch]:
    """Look the region's passages up, but for those that start in `skipped`."""
    ceilings = {
        kind: min(known[kind].ceiling, _ceiling(region, kind, CACHED_SIZE)) for kind in KINDS
    }

    def count(chunk: Chunk) -> np.ndarray:
        kinds = [(_passages(chunk, kind), known[kind], ceilings[kind]) for kind in KINDS]
        return np.array([_look_up(*kind, chunk.core, skipped) for kind in kinds])

    totals = sum(region.map(count, workspace, "checking for contamination"))
    characters = len(region.characters) - spans.length(spans.clipped(skipped, region.characters))
    return {
        kind: SketchMatch(sampled, found / max(1, weight), min(1, covered / max(1, characters)))
        for kind, (sampled, weight, found, covered) in zip(
            KINDS, np.asarray(totals).tolist(), strict=True
        )
    }


def _look_up(
    passages: Passages, sample: HashSample, ceiling: int, core: range, skipped: Spans
) -> tuple[int, int, int, int]:
    """The number sampled, their length, the length of those found, and the length covered."""
    if len(skipped):
        passages = passages.where(~spans.holds(skipped, passages.starts))
    covered = spans.length(spans.clipped(spans.merged(passages.starts, passages.stops), core))
    sampled = passages.where(passages.hashes <= np.uint64(ceiling))
    lengths = sampled.stops - sampled.starts
    folded = _folded(sampled.hashes)
    found = np.searchsorted(sample.hashes, folded) < np.searchsorted(sample.hashes, folded, "right")
    return len(lengths), int(lengths.sum()), int(lengths[found].sum()), covered


def _passages(chunk: Chunk, kind: str) -> Passages:
    return chunk.units() if kind == UNITS else chunk.windows(int(kind))


def _ceiling(region: TextRange, kind: str, size: int) -> int:
    """The hash threshold under which about `size` passages fall."""
    spacing = LINE if kind == UNITS else 1
    return min(_MAX_HASH, math.ceil(_MAX_HASH * size * spacing / len(region.characters)))


def _folded(hashes: UInt64s) -> NDArray[np.uint32]:
    return (hashes ^ (hashes >> np.uint64(32))).astype(np.uint32)


def _sample(histograms: list[tuple[UInt64s, np.ndarray]], ceiling: int, size: int) -> HashSample:
    hashes, rows = np.unique(
        np.concatenate([found for found, _ in histograms]), return_inverse=True
    )
    counts = np.bincount(rows, np.concatenate([counts for _, counts in histograms]))[:size]
    if len(hashes) > size:
        hashes = hashes[:size]
        ceiling = int(hashes[-1])
    repeated = counts[counts > 1].sum() / max(1, counts.sum())
    return HashSample(ceiling, np.unique(_folded(hashes)), float(repeated))
