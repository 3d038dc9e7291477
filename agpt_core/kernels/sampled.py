"""Kernels on a few rows of a table of [vocabulary, width], for the sampled softmax.

A table's gradient is sparse, and is kept compact: token w's is in row `slots[w]`, and
`used[slot]` is the token of a row. `slots` is -1 for a token that has none.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import (
    Doubles,
    Floats,
    FloatsOut,
    Ints,
    IntsOut,
    Layout,
    Longs,
    Matrix,
    MatrixOut,
)
from agpt_core.base.optimizer_constants import ADAM_EPSILON
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.rows import add_scaled
from agpt_core.kernels.vector import LOWEST, Pointer, load, pointer, prefetch, splat, store, total

TokenRows = Annotated[NDArray[np.int32], Layout("int32", 2)]
"""[rows, n]: some tokens for each row."""
TokenRowsOut = Annotated[NDArray[np.int32], Layout("int32", 2, writable=True)]

_CACHE_LINE = 16  # floats
_PREFETCH_ROWS = 4


@routine
def _dot(a: Pointer, b: Pointer, size: int) -> float:
    sums = splat(0.0)
    for j in range(0, size, LANES):
        sums += load(a + j, size - j) * load(b + j, size - j)
    return total(sums)


@routine
def _prefetch_row(table: Matrix, token: int) -> None:
    for j in range(0, table.shape[1], _CACHE_LINE):
        prefetch(table, token * table.shape[1] + j)


@routine
def _prefetch_rows(table: Matrix, tokens: TokenRows, row: int) -> None:
    for k in range(tokens.shape[1]):
        _prefetch_row(table, tokens[row, k])


@routine
def _uniform(seed: int, k: int) -> float:
    """The k-th number of SplitMix64 (Steele et al., 2014), in [0, 1)."""
    bits = (np.uint64(seed) << np.uint64(32)) + np.uint64(k + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@kernel
def draw_intervals(edges: Doubles, firsts: Longs, seed: int, drawn: IntsOut) -> None:
    """Draw distinct intervals [edges[i], edges[i + 1]), each with its length as the probability.

    This is Deville's systematic sampling (Tillé, 2006): one draw for each unit of length. An
    interval that straddles two units is not drawn again in the second, and is otherwise likelier.
    `firsts[k]` is the interval that holds k, and its last entry the last interval.
    """
    for k in range(len(drawn)):
        low = firsts[k]
        inside = edges[low + 1] - k
        chance = 0.0 if k and drawn[k - 1] == low else inside / (1 - (k - edges[low]))
        uniform = _uniform(seed, k)
        if uniform >= chance:
            point = edges[low + 1] + (1 - inside) * (uniform - chance) / (1 - chance)
            left = firsts[k + 1] + 1 - low
            while left > 1:
                half = left >> 1
                low += half if edges[low + half] <= point else 0
                left -= half
        drawn[k] = low


@kernel
def assign_slots(tokens: Ints, slots: IntsOut, used: IntsOut, count: int) -> int:
    """Give each token that has no slot the next one, after the first `count`. Returns the total."""
    for token in tokens:
        if slots[token] < 0:
            slots[token] = count
            used[count] = token
            count += 1
    return count


@kernel
def gather_shared(
    table: Matrix,
    bias: Matrix,
    shared: Ints,
    log_probs: Floats,
    rows: MatrixOut,
    offsets: MatrixOut,
) -> None:
    """rows = table[shared], and then zeros. offsets = bias[shared] − log_probs."""
    width = table.shape[1]
    for k in range(len(shared)):
        _prefetch_row(table, shared[min(k + _PREFETCH_ROWS, len(shared) - 1)])
        offsets[0, k] = bias[0, shared[k]] - log_probs[k]
        for j in range(0, width, LANES):
            values = load(pointer(table) + (shared[k] * width + j), width - j)
            store(pointer(rows) + (k * width + j), width - j, values)
    rows[len(shared) :] = 0


@kernel
def own_logits(
    h: Matrix, table: Matrix, bias: Matrix, own: TokenRows, slots: Ints, logits: MatrixOut
) -> None:
    """Set the last columns of `logits` to h·table[own] + bias[own], and mask each repeated token.

    The columns before them are the shared tokens', whose slots are their columns. A row's last own
    token is its target, and its others are distinct.
    """
    rows, count = own.shape
    width = h.shape[1]
    shared = logits.shape[1] - count
    for i in range(rows):
        _prefetch_rows(table, own, min(i + 1, rows - 1))
        for k in range(count):
            token = own[i, k]
            logit = _dot(pointer(h) + i * width, pointer(table) + token * width, width)
            is_target_again = k < count - 1 and token == own[i, count - 1]
            # A token that is not shared masks the target's column, which is set last.
            slot = slots[token]
            logits[i, slot if slot < shared else shared + count - 1] = LOWEST
            logits[i, shared + k] = LOWEST if is_target_again else logit + bias[0, token]


@kernel
def add_weighted_rows(
    weights: Matrix, first: int, tokens: TokenRows, count: int, table: Matrix, out: MatrixOut
) -> None:
    """out[i] += Σ_k weights[i, first + k]·table[tokens[i, k]], for k < count."""
    width = table.shape[1]
    for i in range(len(out)):
        _prefetch_rows(table, tokens, min(i + 1, len(out) - 1))
        target = pointer(out) + i * width
        for j in range(0, width, 2 * LANES):  # two sums at once hide each other's latency
            left = width - j
            low = load(target + j, left)
            high = load(target + (j + LANES), left - LANES)
            for k in range(count):
                source = pointer(table) + (tokens[i, k] * width + j)
                factor = splat(weights[i, first + k])
                low += factor * load(source, left)
                high += factor * load(source + LANES, left - LANES)
            store(target + j, left, low)
            store(target + (j + LANES), left - LANES, high)


@kernel
def add_weighted_rows_backward(
    weights: Matrix,
    first: int,
    tokens: TokenRows,
    count: int,
    slots: Ints,
    d_out: Matrix,
    d_table: MatrixOut,
) -> None:
    """d_table[slots[tokens[i, k]]] += weights[i, first + k]·d_out[i]"""
    width = d_table.shape[1]
    for i in range(len(d_out)):
        for k in range(count):
            target = pointer(d_table) + slots[tokens[i, k]] * width
            add_scaled(target, pointer(d_out) + i * width, weights[i, first + k], width)


@kernel
def bias_backward(
    shared_sums: Matrix, d_logits: Matrix, own: TokenRows, slots: Ints, d_bias: MatrixOut
) -> None:
    """d_bias[0, slot] += the sum of `d_logits` over that token's cells, given the columns' sums."""
    shared = d_logits.shape[1] - own.shape[1]
    for k in range(shared):
        d_bias[0, k] += shared_sums[0, k]
    for i in range(len(own)):
        for k in range(own.shape[1]):
            d_bias[0, slots[own[i, k]]] += d_logits[i, shared + k]


@kernel
def sum_squares(x: Matrix) -> float:
    result = 0.0
    for start in range(0, x.size, 4096):
        result += _dot(pointer(x) + start, pointer(x) + start, min(4096, x.size - start))
    return result


@kernel
def rmsprop_rows(
    table: MatrixOut,
    used: Ints,
    gradient: Matrix,
    squares: FloatsOut,
    steps_summed: float,
    lr: float,
    clip_factor: float,
) -> None:
    """With g = clip_factor·gradient[slot] and w = used[slot]:

    squares[w] += mean(g²), and then table[w] −= lr·g / (√(squares[w] / steps_summed) + ε).
    """
    width = table.shape[1]
    for slot in range(len(used)):
        _prefetch_row(table, used[min(slot + _PREFETCH_ROWS, len(used) - 1)])
        token = used[slot]
        row = pointer(gradient) + slot * width
        squares[token] += clip_factor**2 * _dot(row, row, width) / width
        factor = -lr * clip_factor / (np.sqrt(squares[token] / steps_summed) + ADAM_EPSILON)
        add_scaled(pointer(table) + token * width, row, factor, width)
