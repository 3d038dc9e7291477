"""Partitioning the text's starts into pieces that a builder sorts independently.

A builder's scratch memory is many times its input. So a subtree that is too large is split by its
next symbol, repeatedly, and the scratch does not grow with the text.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import BytesOut, Ints, IntsOut, Tokens
from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Workspace
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import prefetch
from agpt_core.trie.options import LARGEST_PIECE

_JOINED_PIECE = 1 << 14  # small neighbours are joined up to this size, to save calls
_PREFETCH_DISTANCE = 24


class Piece(NamedTuple):
    """Ranks whose paths agree on their first `level` symbols. Ties are in order of position."""

    low: int
    high: int
    level: int

    @property
    def size(self) -> int:
        return self.high - self.low

    @property
    def ranks(self) -> slice:
        return slice(self.low, self.high)


@routine
def sort_symbol(tokens: Tokens, at: int) -> int:
    """The symbol at a position plus one, so that the end of the text, 0, sorts first."""
    return tokens[np.uintp(at)] + 1 if at < len(tokens) else 0


@routine
def read_ahead(tokens: Tokens, starts: Ints, rank: int, level: int) -> None:
    """Prefetch the symbol at `level` of a later rank: sorted starts point all over the text."""
    later = min(int(np.intp(rank)) + _PREFETCH_DISTANCE, len(starts) - 1)
    prefetch(tokens, starts[np.uintp(later)] + level)


def group_by_symbol(tokens: Tokens) -> tuple[Ints, Ints]:
    """The starts in order of their first symbol, and the rank at which each symbol's begin."""
    starts = np.empty(len(tokens), np.int32)
    roots = np.zeros(int(tokens.max()) + 3, np.int32)
    _group(tokens, roots, starts)
    return starts, roots[:-1]


def cut_into_pieces(
    tokens: Tokens, depth: int, roots: Ints, starts: IntsOut, shared: BytesOut, workspace: Workspace
) -> list[Piece]:
    """The pieces that are left to sort, the largest first. All other ranks are now final."""
    split = partial(_split, tokens, len(roots) - 1, starts, shared)
    found = [Piece(int(roots[s]), int(roots[s + 1]), 1) for s in np.flatnonzero(np.diff(roots))]
    ready = []
    while found:
        too_large = []
        for piece in found:
            if piece.level > depth:
                shared[piece.low + 1 : piece.high] = piece.level
            elif piece.size > LARGEST_PIECE:
                too_large.append(piece)
            else:
                ready.append(piece)
        parts = parallel_map(split, too_large, workspace.threads, workspace.progress)
        found = [piece for part in parts for piece in part]
    return sorted(ready, key=lambda piece: piece.size, reverse=True)


def _split(
    tokens: Tokens, symbols: int, starts: IntsOut, shared: BytesOut, piece: Piece
) -> list[Piece]:
    """Order a piece by its next symbol, and return its parts."""
    counts = np.zeros(symbols + 1, np.int32)
    _count_next(tokens, starts[piece.ranks], piece.level, counts)
    bounds = piece.low + np.concatenate(([0], np.cumsum(counts[counts > 0])))
    shared[bounds[1:-1]] = piece.level

    # The commonest symbol's starts need no scratch space, which matters where one fills the text.
    most_common = int(counts.argmax())
    counts[most_common] = 0
    offsets = np.cumsum(counts, dtype=np.int32) - counts
    scratch = np.empty(counts.sum(), np.int32)
    _partition(tokens, starts[piece.ranks], piece.level, most_common, offsets, scratch)
    return list(_join_small(bounds, piece.level))


def _join_small(bounds: np.ndarray, level: int) -> Iterator[Piece]:
    """Pieces from the runs between `bounds`, which part after `level` symbols."""
    most = min(_JOINED_PIECE, LARGEST_PIECE)
    run = 0
    while run + 1 < len(bounds):
        after = int(bounds.searchsorted(bounds[run] + most, "right")) - 1
        if after > run + 1:
            yield Piece(int(bounds[run]), int(bounds[after]), level)
            run = after
        else:
            yield Piece(int(bounds[run]), int(bounds[run + 1]), level + 1)
            run += 1


@kernel
def _group(tokens: Tokens, roots: IntsOut, starts: IntsOut) -> None:
    """A counting sort. `roots[s + 1]` is the next rank for symbol s, so it ends as its last."""
    for at in range(len(tokens)):
        roots[tokens[at] + 2] += 1
    for symbol in range(2, len(roots)):
        roots[symbol] += roots[symbol - 1]
    for at in range(len(tokens)):
        starts[roots[tokens[at] + 1]] = at
        roots[tokens[at] + 1] += 1


@kernel
def _count_next(tokens: Tokens, starts: Ints, level: int, counts: IntsOut) -> None:
    for i in range(len(starts)):
        read_ahead(tokens, starts, i, level)
        counts[sort_symbol(tokens, starts[i] + level)] += 1


@kernel
def _partition(
    tokens: Tokens,
    starts: IntsOut,
    level: int,
    most_common: int,
    offsets: IntsOut,
    scratch: IntsOut,
) -> None:
    """A stable partition by next symbol. All but the most common go through `scratch`."""
    kept = 0
    for i in range(len(starts)):
        read_ahead(tokens, starts, i, level)
        start = starts[i]
        symbol = sort_symbol(tokens, start + level)
        if symbol == most_common:
            starts[kept] = start
            kept += 1
        else:
            scratch[offsets[symbol]] = start
            offsets[symbol] += 1
    before = offsets[most_common]
    for i in range(kept - 1, -1, -1):
        starts[before + i] = starts[i]
    for i in range(before):
        starts[i] = scratch[i]
    for i in range(before, len(scratch)):
        starts[kept + i] = scratch[i]
