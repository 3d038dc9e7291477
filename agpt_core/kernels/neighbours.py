"""Attention over a token's neighbours, sharing one softmax with attention over its context.

`table` holds q, k and v for vocabulary entries. Row i of `index` names the entries that position i
attends to: its own first, then its neighbours. A position that also looks back along its window has
a `slot` in the results of `attention.attend`, which then cover its own entry. A neighbour stands at
its token's position, where RoPE cancels, so these kernels need none.
"""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Ints, Layout, Matrix, MatrixOut
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.rows import add_scaled
from agpt_core.kernels.vector import (
    LOG2_E,
    LOWEST,
    Pointer,
    exp2,
    load,
    pointer,
    prefetch,
    splat,
    stack_space,
    store,
    total,
)

Index = Annotated[NDArray[np.int32], Layout("int32", 2)]
_scores_space = stack_space(256 + 2 * LANES)


@routine
def _dot(a: Pointer, b: Pointer, size: int) -> np.float32:
    sums = splat(0.0)
    for j in range(0, size, LANES):
        sums += load(a + j, size - j) * load(b + j, size - j)
    return total(sums)


@kernel
def attend_neighbours(
    table: Matrix,
    index: Index,
    slot: Ints,
    context: MatrixOut,
    logsumexp: MatrixOut,
    weights: MatrixOut,
    out: MatrixOut,
) -> None:
    """`weights`, [rows, entries], comes in as each entry's bias and leaves as its softmax weight.

    `context` and `logsumexp` are rewritten to cover the whole softmax, for the backward pass.
    """
    entries = index.shape[1]
    width = out.shape[1]
    scale = np.float32(1 / np.sqrt(width))
    scores = _scores_space()
    for i in range(len(index)):
        query = pointer(table) + index[i, 0] * 3 * width
        has_context = slot[i] >= 0
        max_score = scores[entries] = logsumexp[0, slot[i]] if has_context else np.float32(LOWEST)
        scores[0] = np.float32(LOWEST)
        for e in range(np.intp(has_context), entries):
            # The table does not fit in L2, so prefetch the next position's rows.
            next_row = index[min(i + 1, len(index) - 1), e] * 3 * width
            for j in range(width if e else 0, 3 * width, 16):
                prefetch(table, next_row + j)
            key = pointer(table) + (index[i, e] * 3 + 1) * width
            scores[e] = (_dot(query, key, width) * scale + weights[i, e]) * np.float32(LOG2_E)
            max_score = max(max_score, scores[e])
        sums = splat(0.0)
        for e in range(entries + 1, entries + LANES):
            scores[e] = np.float32(LOWEST)
        for e in range(0, entries + 1, LANES):
            store(scores + e, LANES, exp2(load(scores + e, LANES) - splat(max_score)))
            sums += load(scores + e, LANES)
        inv_sum = np.float32(1) / total(sums)
        for e in range(entries):
            weights[i, e] = scores[e] * inv_sum
        for j in range(0, width, LANES):
            left = width - j
            mixed = splat(0.0)
            for e in range(entries):
                mixed += splat(scores[e]) * load(
                    pointer(table) + ((index[i, e] * 3 + 2) * width + j), left
                )
            if has_context:
                earlier = pointer(context) + (slot[i] * width + j)
                mixed += splat(scores[entries]) * load(earlier, left)
                store(earlier, left, mixed * splat(inv_sum))
            store(pointer(out) + (i * width + j), left, mixed * splat(inv_sum))
        if has_context:
            logsumexp[0, slot[i]] = max_score - np.log2(inv_sum)


@kernel
def attend_neighbours_backward(
    table: Matrix, index: Index, weights: MatrixOut, out: Matrix, d_out: Matrix, d_table: MatrixOut
) -> None:
    """Adds to `d_table`, and turns `weights` into the gradient of each entry's bias."""
    width = out.shape[1]
    scale = np.float32(1 / np.sqrt(width))
    for i in range(len(index)):
        d_mixed = pointer(d_out) + i * width
        q_at = index[i, 0] * 3 * width
        mean = _dot(d_mixed, pointer(out) + i * width, width)
        for e in range(index.shape[1]):
            k_at = (index[i, e] * 3 + 1) * width
            weight = weights[i, e]
            d_score = weights[i, e] = weight * (
                _dot(d_mixed, pointer(table) + (k_at + width), width) - mean
            )
            add_scaled(pointer(d_table) + q_at, pointer(table) + k_at, d_score * scale, width)
            add_scaled(pointer(d_table) + k_at, pointer(table) + q_at, d_score * scale, width)
            add_scaled(pointer(d_table) + (k_at + width), d_mixed, weight, width)
