"""Joining symbols into byte-pair pieces, as SentencePiece does, but with no string in sight.

Of all neighbours that together spell a piece, those of the best piece are joined first, and the
leftmost among equals. Pieces are numbered best first.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import TOKEN, Ints, LongsOut, Tokens, TokensOut
from agpt_core.kernels.jit import kernel, routine

_NONE = 1 << 16  # worse than any piece
_PLACE_BITS = 32
_SLOT_BITS = 15
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class Joins(NamedTuple):
    """Each way to make a piece of two others, in order of the left one and then the right."""

    starts: Ints
    """Of each left piece's rows."""
    rights: Tokens
    joined: Tokens

    @classmethod
    def among(cls, pieces: Mapping[str, int], size: int) -> "Joins":
        rows = sorted(
            (pieces[piece[:cut]], pieces[piece[cut:]], token)
            for piece, token in pieces.items()
            for cut in range(1, len(piece))
            if piece[:cut] in pieces and piece[cut:] in pieces
        )
        lefts, rights, joined = np.array(rows, TOKEN).reshape(-1, 3).T.copy()
        return cls(np.searchsorted(lefts, np.arange(size + 1)).astype(np.int32), rights, joined)

    def apply(self, symbols: Tokens, space: int) -> Tokens:
        """`symbols` has a token for each character or byte. `space` is that of a space."""
        out = np.empty_like(symbols)
        return out[: _join_words(symbols, space, self.starts, self.rights, self.joined, out)]


@routine
def _piece_of(left: int, right: int, starts: Ints, rights: Tokens, joined: Tokens) -> int:
    low = starts[left]
    high = starts[left + 1]
    while low < high:
        middle = (low + high) // 2
        if rights[middle] == right:
            return int(joined[middle])
        if rights[middle] < right:
            low = middle + 1
        else:
            high = middle
    return _NONE


@routine
def _offer(tree: LongsOut, size: int, place: int, piece: int) -> None:
    """Note the piece that could begin at `place`. Each node holds the least of its two below."""
    node = size + place
    tree[node] = piece << _PLACE_BITS | place
    while node > 1:
        node //= 2
        tree[node] = min(tree[2 * node], tree[2 * node + 1])


@routine
def _join_word(
    word: Tokens, starts: Ints, rights: Tokens, joined: Tokens, scratch: LongsOut, out: TokensOut
) -> int:
    """Returns how many pieces it wrote. The tree keeps this quick for a script without spaces."""
    size = len(word)
    pieces = scratch[:size]
    before = scratch[size : 2 * size]
    after = scratch[2 * size : 3 * size]
    tree = scratch[3 * size : 5 * size]
    for node in range(2 * size):
        tree[node] = _NONE << _PLACE_BITS
    for place in range(size):
        pieces[place] = word[place]
        before[place] = place - 1
        after[place] = place + 1
    for place in range(size - 1):
        _offer(tree, size, place, _piece_of(word[place], word[place + 1], starts, rights, joined))
    while tree[1] < _NONE << _PLACE_BITS:
        piece = tree[1] >> _PLACE_BITS
        place = tree[1] - (piece << _PLACE_BITS)
        pieces[place] = piece
        _offer(tree, size, after[place], _NONE)
        left = before[place]
        right = after[after[place]]
        after[place] = right
        if left >= 0:
            _offer(tree, size, left, _piece_of(pieces[left], piece, starts, rights, joined))
        if right < size:
            before[right] = place
            _offer(tree, size, place, _piece_of(piece, pieces[right], starts, rights, joined))
        else:
            _offer(tree, size, place, _NONE)
    count = 0
    place = 0
    while place < size:
        out[count] = pieces[place]
        count += 1
        place = after[place]
    return count


@routine
def _word_at(symbols: Tokens, start: int, space: int) -> tuple[int, int]:
    """Its length, and a slot by its hash. It ends where a space follows anything else."""
    hashed = np.uint64(symbols[start]) * _SPREAD
    stop = start + 1
    while stop < len(symbols) and (symbols[stop] != space or symbols[stop - 1] == space):
        hashed = (hashed + np.uint64(symbols[stop])) * _SPREAD
        stop += 1
    return stop - start, int(np.int64(hashed >> np.uint64(64 - _SLOT_BITS)))


@routine
def _repeats(symbols: Tokens, earlier: int, start: int, length: int) -> bool:
    same = 0
    while same < length and symbols[earlier + same] == symbols[start + same]:
        same += 1
    return same == length


@kernel
def _join_words(
    symbols: Tokens, space: int, starts: Ints, rights: Tokens, joined: Tokens, out: TokensOut
) -> int:
    """No piece reaches across a word's end, so a word that came before is copied from there."""
    scratch = np.empty(5 * len(symbols), np.int64)
    # For each slot, its latest word's start and length, in `symbols` and then in `out`.
    latest = np.zeros((1 << _SLOT_BITS, 4), np.int32)
    start = 0
    written = 0
    while start < len(symbols):
        length, slot = _word_at(symbols, start, space)
        if latest[slot, 1] == length and _repeats(symbols, latest[slot, 0], start, length):
            count = latest[slot, 3]
            for offset in range(count):
                out[written + offset] = out[latest[slot, 2] + offset]
        else:
            word = symbols[start : start + length]
            count = _join_word(word, starts, rights, joined, scratch, out[written:])
            latest[slot] = start, length, written, count
        start += length
        written += count
    return written
