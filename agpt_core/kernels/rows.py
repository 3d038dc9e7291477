"""Kernels that work on one position's row at a time: norms, RoPE, embeddings and dropout."""

import numpy as np

from agpt_core.base.arrays import Floats, FloatsOut, Ints, Matrix, MatrixOut
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import (
    Pointer,
    keep_first,
    load,
    pointer,
    splat,
    store,
    swap_pairs,
    total,
)

NORM_EPS = 1e-5


@kernel
def normalize(
    x: Matrix,
    centred: bool,
    gain: Matrix,
    bias: Matrix,
    x_hat: MatrixOut,
    rstd: FloatsOut,
    out: MatrixOut,
) -> None:
    """x_hat = (x − m)·rstd with rstd = 1 / √(mean((x − m)²) + ε), and out = x_hat·gain + bias.

    If `centred`, m is the row's mean: LayerNorm (Ba et al., 2016). Otherwise it is 0: RMSNorm
    (Zhang and Sennrich, 2019). `x`, `x_hat` and `out` are [rows, width], and `rstd` is [rows].
    """
    rows, width = x.shape
    inv_width = np.float32(1 / width)
    # The statistics go first, so that the next row's sums overlap this row's square root.
    for i in range(rows):
        row = pointer(x) + i * width
        offsets = pointer(x_hat) + i * width
        mean = splat(0.0)
        if centred:
            sums = splat(0.0)
            for j in range(0, width, LANES):
                sums += load(row + j, width - j)
            mean = splat(total(sums) * inv_width)
        squares = splat(0.0)
        for j in range(0, width, LANES):
            offset = keep_first(load(row + j, width - j) - mean, width - j, 0.0)
            store(offsets + j, width - j, offset)
            squares += offset * offset
        rstd[i] = np.float32(1) / np.sqrt(total(squares) * inv_width + np.float32(NORM_EPS))
    for i in range(rows):
        scale = splat(rstd[i])
        for j in range(0, width, LANES):
            at = i * width + j
            left = width - j
            value = load(pointer(x_hat) + at, left) * scale
            store(pointer(x_hat) + at, left, value)
            value = value * load(pointer(gain) + j, left) + load(pointer(bias) + j, left)
            store(pointer(out) + at, left, value)


@kernel
def normalize_backward(
    d_out: Matrix,
    centred: bool,
    gain: Matrix,
    x_hat: Matrix,
    rstd: Floats,
    d_gain: MatrixOut,
    d_bias: MatrixOut,
    d_x: MatrixOut,
) -> None:
    """With g = d_out·gain: d_x += rstd·(g − mean(g) − x_hat·mean(g·x_hat)).

    RMSNorm has no term mean(g).
    """
    rows, width = d_out.shape
    inv_width = np.float32(1 / width)
    gains = pointer(gain)
    d_gains = pointer(d_gain)
    d_biases = pointer(d_bias)
    for j in range(width):
        d_gains[j] = np.float32(0)
        d_biases[j] = np.float32(0)
    for i in range(rows):
        d_row = pointer(d_out) + i * width
        x_hats = pointer(x_hat) + i * width
        mean_g = splat(0.0)
        mean_gx = splat(0.0)
        for j in range(0, width, LANES):
            left = width - j
            d = load(d_row + j, left)
            u = load(x_hats + j, left)
            g = load(gains + j, left)
            mean_g += d * g
            mean_gx += d * u * g
            store(d_gains + j, left, load(d_gains + j, left) + d * u)
            store(d_biases + j, left, load(d_biases + j, left) + d)
        mean_g = splat(total(mean_g) * inv_width) if centred else splat(0.0)
        mean_gx = splat(total(mean_gx) * inv_width)
        scale = splat(rstd[i])
        target = pointer(d_x) + i * width
        for j in range(0, width, LANES):
            left = width - j
            d = load(d_row + j, left)
            u = load(x_hats + j, left)
            g = load(gains + j, left)
            store(target + j, left, load(target + j, left) + scale * (d * g - mean_g - u * mean_gx))


@kernel
def rotate(x: MatrixOut, heads: int, cos: Matrix, sin: Matrix) -> None:
    """RoPE on the first `heads` heads of each row, in windows of `len(cos)` rows.

    The tables are [length, head size], and `sin` is negated at the first of each pair.
    """
    length, size = cos.shape
    position = 0
    for i in range(len(x)):
        for j in range(0, size, LANES):
            left = size - j
            c = load(pointer(cos) + (position * size + j), left)
            s = load(pointer(sin) + (position * size + j), left)
            at = pointer(x) + (i * x.shape[1] + j)
            for _ in range(heads):
                value = load(at, left)
                store(at, left, value * c + swap_pairs(value) * s)
                at += size
        position = position + 1 if position + 1 < length else 0


@routine
def add_scaled(target: Pointer, source: Pointer, factor: float, size: int) -> None:
    """target[:size] += factor·source[:size]"""
    for j in range(0, size, LANES):
        value = load(target + j, size - j) + splat(factor) * load(source + j, size - j)
        store(target + j, size - j, value)


@kernel
def add_rows_at(rows: Matrix, index: Ints, table: MatrixOut) -> None:
    """table[index[i]] += rows[i]"""
    width = rows.shape[1]
    for i in range(len(index)):
        source = pointer(rows) + i * width
        target = pointer(table) + index[i] * width
        for j in range(0, width, LANES):
            store(target + j, width - j, load(target + j, width - j) + load(source + j, width - j))


@kernel
def add_with_dropout(x: Matrix, rate: float, key: np.uint32, out: MatrixOut) -> None:
    """out += dropout(x). The mask is a hash of `key` and each cell's index."""
    source = pointer(x)
    target = pointer(out)
    threshold = np.uint32(rate * 2.0**32)
    keep_scale = np.float32(1 / (1 - rate))
    for i in range(x.size):
        bits = np.uint32(np.uint32(i) * np.uint32(0x9E3779B1) + key)
        bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
        bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
        target[i] += source[i] * (keep_scale if bits >= threshold else np.float32(0))
