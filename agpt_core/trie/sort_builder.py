"""The default builder: a stable radix sort of one subtree's starts by the symbols that follow.

Several symbols are packed into one key, so the text is read once for every few levels.
"""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from agpt_core.base.arrays import BytesOut, IntsOut, Tokens, WordsOut
from agpt_core.kernels.jit import kernel, routine

_SMALL = 32
_DIGIT_BITS = 12


def sort_subtree(
    padded: Tokens, symbols: int, depth: int, starts: IntsOut, shared: BytesOut
) -> None:
    size = len(starts)
    keys, spare_keys = np.empty(size, np.uint64), np.empty(size, np.uint64)
    counts, spare_starts = np.empty(1 << _DIGIT_BITS, np.int32), np.empty(size, np.int32)
    pending = np.empty(3 * (size // 2 + 1), np.int32)
    bits = symbols.bit_length()
    _sort(padded, bits, depth + 1, starts, shared, keys, spare_keys, spare_starts, counts, pending)


@routine
def _zeros(bits: np.uint64) -> int:
    return int(np.intp(leading_zeros(bits)))


@routine
def _insertion_sort(keys: WordsOut, starts: IntsOut, low: int, high: int) -> None:
    for i in range(np.uintp(low + 1), np.uintp(high)):
        key, start, j = keys[i], starts[i], np.uintp(i)
        while j > np.uintp(low) and keys[j - np.uintp(1)] > key:
            keys[j], starts[j] = keys[j - np.uintp(1)], starts[j - np.uintp(1)]
            j -= np.uintp(1)
        keys[j], starts[j] = key, start


@kernel
def _sort(
    padded: Tokens,
    bits: int,
    length: int,
    starts: IntsOut,
    shared: BytesOut,
    keys: WordsOut,
    spare_keys: WordsOut,
    spare_starts: IntsOut,
    counts: IntsOut,
    pending: IntsOut,
) -> None:
    """`pending` is a stack of ranges still to sort, each with the depth that its keys start at."""
    per_key = 64 // bits
    per_bit = 65_536 // bits + 1  # dividing by `bits`, as a product and a shift
    for i in range(len(keys)):
        keys[i] = 0
    pending[0], pending[1], pending[2] = 0, len(starts), 1 - per_key
    top = 3 if len(starts) > 1 else 0
    while top:
        top -= 3
        low, high, level = pending[top], pending[top + 1], pending[top + 2]
        first, stop = (
            np.uintp(low),
            np.uintp(high),
        )  # unsigned indices skip numba's wrap-around test
        differing = np.uint64(0)
        for i in range(first, stop):
            differing |= keys[i] ^ keys[first]
        while not differing and level + per_key < length:
            level += per_key
            count = min(per_key, length - level)
            for i in range(first, stop):
                key, at = np.uint64(0), np.uintp(starts[i] + level)
                for j in range(at, at + np.uintp(count)):
                    key = (key << np.uint64(bits)) | np.uint64(padded[j])
                keys[i] = key << np.uint64(64 - count * bits)
                differing |= keys[i] ^ keys[first]
        if not differing:
            for i in range(low + 1, high):
                shared[i] = length
            continue
        shift = np.uint64(0)
        if high - low <= _SMALL:
            _insertion_sort(keys, starts, low, high)
        else:
            width = min(_DIGIT_BITS, 65 - _zeros(np.uint64(high - low)))
            shift = np.uint64(max(0, 64 - _zeros(differing) - width))
            mask = np.uint64((1 << width) - 1)
            for digit in range(1 << width):
                counts[digit] = 0
            for i in range(first, stop):
                spare_keys[i], spare_starts[i] = keys[i], starts[i]
                counts[(keys[i] >> shift) & mask] += 1
            place = low
            for digit in range(1 << width):
                counts[digit], place = place, place + counts[digit]
            for i in range(first, stop):
                bucket = (spare_keys[i] >> shift) & mask
                to = np.uintp(counts[bucket])
                keys[to], starts[to] = spare_keys[i], spare_starts[i]
                counts[bucket] += 1
        run = low
        for after in range(low + 1, high + 1):
            if after < high:
                change = keys[np.uintp(after)] ^ keys[np.uintp(after - 1)]
                if not change >> shift:
                    continue
                shared[np.uintp(after)] = level + (_zeros(change) * per_bit >> 16)
            if after - run > 1:
                pending[top], pending[top + 1], pending[top + 2] = run, after, level
                top += 3
            run = after
