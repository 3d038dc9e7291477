"""BPE encoding on token ids, with the same result as SentencePiece.

Of all adjacent pairs that form a piece, the one of the highest rank is merged first, and the
leftmost among equals. A piece's id is its rank.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import TOKEN, Ints, LongsOut, Tokens, TokensOut
from agpt_core.kernels.jit import kernel, routine

_NO_MERGE = 1 << 16  # worse than any piece
_POSITION_BITS = 32
_SLOT_BITS = 15
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Merges(NamedTuple):
    """The merge table: each pair that forms a piece, sorted by its left and then its right id."""

    starts: Ints
    """The first row of each left piece."""
    rights: Tokens
    merged: Tokens

    @classmethod
    def from_vocabulary(cls, pieces: Mapping[str, int], size: int) -> "Merges":
        rows = sorted(
            (pieces[piece[:cut]], pieces[piece[cut:]], token)
            for piece, token in pieces.items()
            for cut in range(1, len(piece))
            if piece[:cut] in pieces and piece[cut:] in pieces
        )
        lefts, rights, merged = np.array(rows, TOKEN).reshape(-1, 3).T.copy()
        return cls(np.searchsorted(lefts, np.arange(size + 1)).astype(np.int32), rights, merged)

    def apply(self, symbols: Tokens, space: int) -> Tokens:
        """`symbols` has a token for each character or byte. `space` is that of a space."""
        out = np.empty_like(symbols)
        return out[: _encode_words(symbols, space, self.starts, self.rights, self.merged, out)]


@routine
def _find_merge(left: int, right: int, starts: Ints, rights: Tokens, merged: Tokens) -> int:
    low = starts[left]
    high = starts[left + 1]
    while low < high:
        middle = (low + high) // 2
        if rights[middle] == right:
            return int(merged[middle])
        if rights[middle] < right:
            low = middle + 1
        else:
            high = middle
    return _NO_MERGE


@routine
def _set_candidate(tree: LongsOut, size: int, position: int, piece: int) -> None:
    """Set the merge that could begin at `position`, in a tournament tree of minima."""
    node = size + position
    tree[node] = piece << _POSITION_BITS | position
    while node > 1:
        node //= 2
        tree[node] = min(tree[2 * node], tree[2 * node + 1])


@routine
def _encode_word(
    word: Tokens, starts: Ints, rights: Tokens, merged: Tokens, scratch: LongsOut, out: TokensOut
) -> int:
    """Returns how many pieces it wrote. The tree keeps this quick for a script without spaces."""
    size = len(word)
    pieces = scratch[:size]
    before = scratch[size : 2 * size]
    after = scratch[2 * size : 3 * size]
    tree = scratch[3 * size : 5 * size]
    for node in range(2 * size):
        tree[node] = _NO_MERGE << _POSITION_BITS
    for position in range(size):
        pieces[position] = word[position]
        before[position] = position - 1
        after[position] = position + 1
    for position in range(size - 1):
        _set_candidate(
            tree,
            size,
            position,
            _find_merge(word[position], word[position + 1], starts, rights, merged),
        )
    while tree[1] < _NO_MERGE << _POSITION_BITS:
        piece = tree[1] >> _POSITION_BITS
        position = tree[1] - (piece << _POSITION_BITS)
        pieces[position] = piece
        _set_candidate(tree, size, after[position], _NO_MERGE)
        left = before[position]
        right = after[after[position]]
        after[position] = right
        if left >= 0:
            _set_candidate(
                tree, size, left, _find_merge(pieces[left], piece, starts, rights, merged)
            )
        if right < size:
            before[right] = position
            _set_candidate(
                tree, size, position, _find_merge(piece, pieces[right], starts, rights, merged)
            )
        else:
            _set_candidate(tree, size, position, _NO_MERGE)
    count = 0
    position = 0
    while position < size:
        out[count] = pieces[position]
        count += 1
        position = after[position]
    return count


@routine
def _word_at(symbols: Tokens, start: int, space: int) -> tuple[int, int]:
    """Its length, and a slot by its hash. It ends where a space follows anything else."""
    hashed = np.uint64(symbols[start]) * _HASH_MULTIPLIER
    stop = start + 1
    while stop < len(symbols) and (symbols[stop] != space or symbols[stop - 1] == space):
        hashed = (hashed + np.uint64(symbols[stop])) * _HASH_MULTIPLIER
        stop += 1
    return stop - start, int(np.int64(hashed >> np.uint64(64 - _SLOT_BITS)))


@routine
def _is_same_word(symbols: Tokens, earlier: int, start: int, length: int) -> bool:
    same = 0
    while same < length and symbols[earlier + same] == symbols[start + same]:
        same += 1
    return same == length


@kernel
def _encode_words(
    symbols: Tokens, space: int, starts: Ints, rights: Tokens, merged: Tokens, out: TokensOut
) -> int:
    """No piece reaches across a word's end, so a word that came before is copied from there."""
    scratch = np.empty(5 * len(symbols), np.int64)
    # For each slot, its latest word's start and length, in `symbols` and then in `out`.
    cache = np.zeros((1 << _SLOT_BITS, 4), np.int32)
    start = 0
    written = 0
    while start < len(symbols):
        length, slot = _word_at(symbols, start, space)
        if cache[slot, 1] == length and _is_same_word(symbols, cache[slot, 0], start, length):
            count = cache[slot, 3]
            for offset in range(count):
                out[written + offset] = out[cache[slot, 2] + offset]
        else:
            word = symbols[start : start + length]
            count = _encode_word(word, starts, rights, merged, scratch, out[written:])
            cache[slot] = start, length, written, count
        start += length
        written += count
    return written
