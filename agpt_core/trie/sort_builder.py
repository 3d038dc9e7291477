"""The default builder: a stable radix sort of one subtree's starts by the symbols that follow.

Several symbols are packed into one key, so the text is read once for every few levels. Indices are
unsigned where that counts, as numba then skips its test for a negative one.
"""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from agpt_core.base.arrays import BytesOut, Ints, IntsOut, Tokens, UInt64s, UInt64sOut
from agpt_core.kernels.jit import kernel, routine
from agpt_core.trie.nodes import push
from agpt_core.trie.pieces import read_ahead, sort_symbol

_INSERTION_SORT_LIMIT = 32
_DIGIT_BITS = 12


def sort_subtree(
    tokens: Tokens, symbols: int, level: int, depth: int, starts: IntsOut, shared: BytesOut
) -> None:
    """Sort starts whose first `level` symbols agree, and fill in `shared` but for the first."""
    size = len(starts)
    keys = np.empty(size, np.uint64)
    scratch_keys = np.empty(size, np.uint64)
    scratch_starts = np.empty(size, np.int32)
    counts = np.empty(1 << _DIGIT_BITS, np.int32)
    pending = np.empty(3 * (size // 2 + 1), np.int32)
    scratch = keys, scratch_keys, scratch_starts, counts, pending
    _sort(tokens, symbols.bit_length(), level, depth + 1, starts, shared, *scratch)


@routine
def _leading_zeros(bits: np.uint64) -> int:
    return int(np.intp(leading_zeros(bits)))


@routine
def _differing_bits(keys: UInt64s, low: int, high: int) -> np.uint64:
    differing = np.uint64(0)
    for i in range(np.uintp(low), np.uintp(high)):
        differing |= keys[i] ^ keys[np.uintp(low)]
    return differing


@routine
def _read_keys(
    tokens: Tokens, starts: Ints, level: int, count: int, bits: int, keys: UInt64sOut, ranks: range
) -> np.uint64:
    """Pack `count` symbols from `level` on into each key's top. Returns the bits that differ."""
    width = np.uint64(bits)
    ones = np.uint64(0)  # one sum moves all of a key's symbols up, as `sort_symbol` does
    for _ in range(count):
        ones = (ones << width) | np.uint64(1)
    first = np.uintp(ranks.start)
    differing = np.uint64(0)
    for i in range(first, np.uintp(ranks.stop)):
        read_ahead(tokens, starts, i, level)
        at = starts[i] + level
        key = np.uint64(0)
        if at + count <= len(tokens):
            for j in range(np.uintp(at), np.uintp(at + count)):
                key = (key << width) | np.uint64(tokens[j])
            key += ones
        else:
            for place in range(at, at + count):
                key = (key << width) | np.uint64(sort_symbol(tokens, place))
        keys[i] = key << np.uint64(64 - count * bits)
        differing |= keys[i] ^ keys[first]
    return differing


@routine
def _insertion_sort(keys: UInt64sOut, starts: IntsOut, low: int, high: int) -> None:
    one = np.uintp(1)
    for i in range(np.uintp(low + 1), np.uintp(high)):
        key = keys[i]
        start = starts[i]
        to = np.uintp(i)
        while to > np.uintp(low) and keys[to - one] > key:
            keys[to] = keys[to - one]
            starts[to] = starts[to - one]
            to -= one
        keys[to] = key
        starts[to] = start


@routine
def _sort_by_digit(
    keys: UInt64sOut,
    starts: IntsOut,
    low: int,
    high: int,
    differing: np.uint64,
    scratch_keys: UInt64sOut,
    scratch_starts: IntsOut,
    counts: IntsOut,
) -> np.uint64:
    """A counting sort by the highest bits that differ. Returns how many low bits it ignored."""
    width = min(_DIGIT_BITS, 65 - _leading_zeros(np.uint64(high - low)))
    shift = np.uint64(max(0, 64 - _leading_zeros(differing) - width))
    mask = np.uint64((1 << width) - 1)
    for digit in range(1 << width):
        counts[digit] = 0
    for i in range(np.uintp(low), np.uintp(high)):
        scratch_keys[i] = keys[i]
        scratch_starts[i] = starts[i]
        counts[(keys[i] >> shift) & mask] += 1
    place = low
    for digit in range(1 << width):
        count = counts[digit]
        counts[digit] = place
        place += count
    for i in range(np.uintp(low), np.uintp(high)):
        bucket = (scratch_keys[i] >> shift) & mask
        to = np.uintp(counts[bucket])
        keys[to] = scratch_keys[i]
        starts[to] = scratch_starts[i]
        counts[bucket] += 1
    return shift


@kernel
def _sort(
    tokens: Tokens,
    bits: int,
    prefix_length: int,
    length: int,
    starts: IntsOut,
    shared: BytesOut,
    keys: UInt64sOut,
    scratch_keys: UInt64sOut,
    scratch_starts: IntsOut,
    counts: IntsOut,
    pending: IntsOut,
) -> None:
    """`pending` is a stack of ranges still to sort, each with the level that its keys start at."""
    per_key = 64 // bits
    per_bit = 65_536 // bits + 1  # dividing by `bits`, as a product and a shift
    for i in range(len(keys)):
        keys[i] = 0  # these stand for the symbols that are known to agree
    top = push(pending, 0, 0, len(starts), prefix_length - per_key)
    while top:
        top -= 3
        low = pending[top]
        high = pending[top + 1]
        level = pending[top + 2]

        # Read on until the paths differ.
        differing = _differing_bits(keys, low, high)
        while not differing and level + per_key < length:
            level += per_key
            count = min(per_key, length - level)
            differing = _read_keys(tokens, starts, level, count, bits, keys, range(low, high))
        if not differing:
            for i in range(low + 1, high):
                shared[i] = length
            continue

        shift = np.uint64(0)
        if high - low <= _INSERTION_SORT_LIMIT:
            _insertion_sort(keys, starts, low, high)
        else:
            shift = _sort_by_digit(
                keys, starts, low, high, differing, scratch_keys, scratch_starts, counts
            )

        # Note where the sorted bits change. The runs in between are still to sort.
        run = low
        for after in range(low + 1, high + 1):
            if after < high:
                change = keys[np.uintp(after)] ^ keys[np.uintp(after - 1)]
                if not change >> shift:
                    continue
                shared[np.uintp(after)] = level + (_leading_zeros(change) * per_bit >> 16)
            if after - run > 1:
                top = push(pending, top, run, after, level)
            run = after
