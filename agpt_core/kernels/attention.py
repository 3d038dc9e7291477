"""Causal attention in memory linear in the context, as in FlashAttention (Dao et al., 2022).

Queries go a panel's width at a time. Their scores are held as [keys, queries], so a softmax runs
down the columns and needs no horizontal sums. The forward pass keeps only each query's logsumexp,
from which the backward pass recomputes the weights.

Both kernels read the queries from the first `width` columns of `q`, and the keys and values from
the last 2 × `width` columns of `kv`, so one [rows, 3 × width] matrix serves as both. `kv` holds
windows of `length` rows. Query i is at row `at[i]` (ascending), and attends to that row and the
`reach` rows before it in its window.

`kernels.bfloat16` compiles both again, with its own packing and `multiply`.
"""

import numpy as np

from agpt_core.base.arrays import FloatsOut, Ints, Matrix, MatrixOut
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.matmul import (
    ADD,
    WIDTH,
    multiply,
    pack,
    pack_in_place,
    pack_left,
    pack_transposed,
    transpose,
)
from agpt_core.kernels.vector import (
    LOG2_E,
    LOWEST,
    Pointer,
    exp2,
    load,
    maximum,
    pointer,
    splat,
    stack_space,
    store,
    total,
    where_less,
)

_one_per_query = stack_space(WIDTH)


def scratch_size(length: int, head_size: int) -> int:
    """For two blocks of scores, a panel and a packed left operand."""
    return 2 * length * WIDTH + (WIDTH + length) * max(head_size, WIDTH)


@routine
def _next_block(
    at: Ints, first: int, length: int, reach: int, positions: Pointer
) -> tuple[int, int, int]:
    """The size of the block of queries from `first`, its first key's row, and its number of keys.

    `positions` gets each query's position among those keys.
    """
    window = at[first] - at[first] % length
    count = 1
    while count < WIDTH and first + count < len(at) and at[first + count] < window + length:
        count += 1
    low = max(window, at[first] - reach)
    for lane in range(WIDTH):
        positions[lane] = np.float32(at[first + min(lane, count - 1)] - low)
    return count, low, at[first + count - 1] + 1 - low


@routine
def _mask(scores: Pointer, keys: int, positions: Pointer, reach: int) -> None:
    """Mask the keys after each query, and those more than `reach` before it."""
    for half in range(0, WIDTH, LANES):
        position = load(positions + half, LANES)
        for key in range(int(positions[half]) + 1, keys):
            cell = scores + (key * WIDTH + half)
            store(cell, LANES, where_less(position, splat(key), splat(LOWEST), load(cell, LANES)))
        for key in range(keys - 1 - reach):
            cell = scores + (key * WIDTH + half)
            masked = where_less(splat(key + reach), position, splat(LOWEST), load(cell, LANES))
            store(cell, LANES, masked)


@routine
def exponentiate(
    scores: Pointer, keys: int, scale: np.float32, maxima: Pointer, sums: Pointer
) -> None:
    """scores = 2^((scores − maxima)·scale), for one vector of queries. Sets `maxima` and `sums`."""
    max_score = splat(LOWEST)
    for cell in range(0, keys * WIDTH, WIDTH):
        max_score = maximum(max_score, load(scores + cell, LANES))
    exp_sum = splat(0.0)
    for cell in range(0, keys * WIDTH, WIDTH):
        weight = exp2((load(scores + cell, LANES) - max_score) * splat(scale))
        store(scores + cell, LANES, weight)
        exp_sum += weight
    store(maxima, LANES, max_score)
    store(sums, LANES, exp_sum)


@kernel
def attend(
    q: Matrix,
    kv: Matrix,
    at: Ints,
    length: int,
    reach: int,
    out: MatrixOut,
    logsumexp: MatrixOut,
    scratch: FloatsOut,
) -> None:
    """out = softmax(q·k / √head) @ v. `logsumexp` is [heads, queries], in base 2."""
    heads = len(logsumexp)
    width = out.shape[1]
    q_stride = q.shape[1]
    stride = kv.shape[1]
    head_size = width // heads
    scale = np.float32(LOG2_E / np.sqrt(head_size))
    positions = _one_per_query()
    maxima = _one_per_query()
    sums = _one_per_query()
    panel = pointer(scratch)
    scores = panel + head_size * WIDTH
    space = scores + length * WIDTH
    first = 0
    while first < len(at):
        count, low, keys = _next_block(at, first, length, reach, positions)
        lanes = WIDTH if count > LANES else LANES
        for head in range(heads):
            k = pointer(kv) + ((low + 1) * stride - 2 * width + head * head_size)
            query = pointer(q) + (first * q_stride + head * head_size)
            pack_transposed(query, q_stride, head_size, count, panel)
            left = pack_left(k, stride, 1, keys, head_size, space)
            multiply(left, panel, scores, WIDTH, lanes, 0, panel)
            _mask(scores, keys, positions, reach)
            for half in range(0, lanes, LANES):
                exponentiate(scores + half, keys, scale, maxima + half, sums + half)
            pack_in_place(scores, keys)
            left = pack_left(k + width, 1, stride, head_size, keys, space)
            multiply(left, scores, panel, WIDTH, lanes, 0, panel)
            for half in range(0, lanes, LANES):
                inv_sum = splat(1.0) / load(sums + half, LANES)
                for cell in range(half, head_size * WIDTH, WIDTH):
                    store(panel + cell, LANES, load(panel + cell, LANES) * inv_sum)
            mixed = pointer(out) + (first * width + head * head_size)
            transpose(panel, WIDTH, head_size, count, mixed, width)
            for lane in range(count):
                logsumexp[head, first + lane] = maxima[lane] * scale + np.log2(sums[lane])
        first += count


@kernel
def attend_backward(
    q: Matrix,
    kv: Matrix,
    at: Ints,
    length: int,
    reach: int,
    out: Matrix,
    logsumexp: Matrix,
    d_out: Matrix,
    d_q: MatrixOut,
    d_kv: MatrixOut,
    scratch: FloatsOut,
) -> None:
    """With weights p: d_score = p·(d_out·v − d_out·out). Sets `d_q` and adds to `d_kv`.

    `out` and `logsumexp` may cover further entries that shared the softmax.
    """
    heads = len(logsumexp)
    width = out.shape[1]
    q_stride = q.shape[1]
    stride = kv.shape[1]
    head_size = width // heads
    scale = splat(LOG2_E / np.sqrt(head_size))
    d_scale = splat(1 / np.sqrt(head_size))
    positions = _one_per_query()
    means = _one_per_query()
    weights = pointer(scratch)
    d_scores = weights + length * WIDTH
    panel = d_scores + length * WIDTH
    space = panel + max(head_size, WIDTH) * WIDTH
    first = 0
    while first < len(at):
        count, low, keys = _next_block(at, first, length, reach, positions)
        for head in range(heads):
            k_at = (low + 1) * stride - 2 * width + head * head_size
            q_at = first * q_stride + head * head_size
            out_at = first * width + head * head_size
            k = pointer(kv) + k_at
            query = pointer(q) + q_at
            d_mixed = pointer(d_out) + out_at
            pack_transposed(query, q_stride, head_size, count, panel)
            left = pack_left(k, stride, 1, keys, head_size, space)
            multiply(left, panel, weights, WIDTH, WIDTH, 0, panel)
            _mask(weights, keys, positions, reach)
            pack_transposed(d_mixed, width, head_size, count, panel)
            left = pack_left(k + width, stride, 1, keys, head_size, space)
            multiply(left, panel, d_scores, WIDTH, WIDTH, 0, panel)
            for lane in range(count):
                dot = splat(0.0)
                for j in range(0, head_size, LANES):
                    mixed = load(pointer(out) + (out_at + lane * width + j), head_size - j)
                    dot += mixed * load(d_mixed + (lane * width + j), head_size - j)
                means[lane] = total(dot)
            for half in range(0, count, LANES):
                lse = load(pointer(logsumexp) + (head * len(at) + first + half), count - half)
                mean = load(means + half, count - half)
                for cell in range(half, keys * WIDTH, WIDTH):
                    weight = exp2(load(weights + cell, LANES) * scale - lse)
                    store(weights + cell, LANES, weight)
                    d_score = weight * ((load(d_scores + cell, LANES) - mean) * d_scale)
                    store(d_scores + cell, LANES, d_score)
            d_k = pointer(d_kv) + k_at
            for factors, source, step, target in (
                (d_scores, query, q_stride, d_k),
                (weights, d_mixed, width, d_k + width),
            ):
                left = pack_left(factors, WIDTH, 1, keys, count, space)
                for j in range(0, head_size, WIDTH):
                    wide = min(WIDTH, head_size - j)
                    pack(source + j, step, count, wide, panel)
                    multiply(left, panel, target + j, stride, wide, ADD, panel)
            pack_in_place(d_scores, keys)
            left = pack_left(k, 1, stride, head_size, keys, space)
            multiply(left, d_scores, panel, WIDTH, WIDTH, 0, panel)
            transpose(panel, WIDTH, head_size, count, pointer(d_q) + q_at, q_stride)
        first += count
