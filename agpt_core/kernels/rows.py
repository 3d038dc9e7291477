"""Kernels that work on one position's row at a time: norms, RoPE, embeddings and dropout."""

import numpy as np

from agpt_core.base.arrays import Floats, FloatsOut, Ints, Matrix, MatrixOut
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel
from agpt_core.kernels.vector import keep_first, load, pointer, splat, store, swap_pairs, total

NORM_EPSILON = 1e-5


@kernel
def normalize(
    x: Matrix, gain: Matrix, bias: Matrix, unit: MatrixOut, scales: FloatsOut, out: MatrixOut
) -> None:
    """unit = (x − mean) / √(variance + ε), and out = unit·gain + bias."""
    rows, width = x.shape
    share = np.float32(1 / width)
    # The statistics go first, so that the next row's sums overlap this row's square root.
    for i in range(rows):
        row, centred = pointer(x) + i * width, pointer(unit) + i * width
        sums = squares = splat(0.0)
        for j in range(0, width, LANES):
            sums += load(row + j, width - j)
        mean = splat(total(sums) * share)
        for j in range(0, width, LANES):
            offset = keep_first(load(row + j, width - j) - mean, width - j, 0.0)
            store(centred + j, width - j, offset)
            squares += offset * offset
        scales[i] = np.float32(1) / np.sqrt(total(squares) * share + np.float32(NORM_EPSILON))
    for i in range(rows):
        scale = splat(scales[i])
        for j in range(0, width, LANES):
            at, left = i * width + j, width - j
            value = load(pointer(unit) + at, left) * scale
            store(pointer(unit) + at, left, value)
            value = value * load(pointer(gain) + j, left) + load(pointer(bias) + j, left)
            store(pointer(out) + at, left, value)


@kernel
def normalize_backward(
    d_out: Matrix,
    gain: Matrix,
    unit: Matrix,
    scales: Floats,
    d_gain: MatrixOut,
    d_bias: MatrixOut,
    d_x: MatrixOut,
) -> None:
    """With g = d_out·gain: d_x += scale·(g − mean(g) − unit·mean(g·unit))."""
    rows, width = d_out.shape
    share = np.float32(1 / width)
    gains, d_gains, d_biases = pointer(gain), pointer(d_gain), pointer(d_bias)
    for j in range(width):
        d_gains[j] = d_biases[j] = np.float32(0)
    for i in range(rows):
        d_row, units = pointer(d_out) + i * width, pointer(unit) + i * width
        plain = along = splat(0.0)
        for j in range(0, width, LANES):
            left = width - j
            d, u, g = load(d_row + j, left), load(units + j, left), load(gains + j, left)
            plain, along = plain + d * g, along + d * u * g
            store(d_gains + j, left, load(d_gains + j, left) + d * u)
            store(d_biases + j, left, load(d_biases + j, left) + d)
        plain, along = splat(total(plain) * share), splat(total(along) * share)
        scale, target = splat(scales[i]), pointer(d_x) + i * width
        for j in range(0, width, LANES):
            left = width - j
            d, u, g = load(d_row + j, left), load(units + j, left), load(gains + j, left)
            store(target + j, left, load(target + j, left) + scale * (d * g - plain - u * along))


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


@kernel
def add_rows_at(rows: Matrix, index: Ints, table: MatrixOut) -> None:
    """table[index[i]] += rows[i]"""
    width = rows.shape[1]
    for i in range(len(index)):
        source, target = pointer(rows) + i * width, pointer(table) + index[i] * width
        for j in range(0, width, LANES):
            store(target + j, width - j, load(target + j, width - j) + load(source + j, width - j))


@kernel
def add_dropped(x: Matrix, rate: float, key: np.uint32, out: MatrixOut) -> None:
    """out += x / (1 − rate), but for a share `rate` of the cells, picked by a hash with `key`."""
    source, target = pointer(x), pointer(out)
    threshold, boost = np.uint32(rate * 2.0**32), np.float32(1 / (1 - rate))
    for i in range(x.size):
        bits = np.uint32(np.uint32(i) * np.uint32(0x9E3779B1) + key)
        bits = np.uint32((bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B))
        bits = np.uint32((bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35))
        target[i] += source[i] * (boost if bits >= threshold else np.float32(0))
