"""Muon's update of one matrix (Jordan et al., 2024).

It is one kernel, since threads that made its fifty small calls from Python would queue for the GIL.
"""

import numpy as np

from agpt_core.base.arrays import MatrixOut
from agpt_core.base.optimizer_constants import (
    MUON_MOMENTUM,
    MUON_RMS_SCALE,
    NEWTON_SCHULZ_COEFFICIENTS,
    NEWTON_SCHULZ_STEPS,
)
from agpt_core.kernels import emit
from agpt_core.kernels.emit import FLOATS, LANES, Builder, Value
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.matmul import TRANSPOSE_A, TRANSPOSE_B, product
from agpt_core.kernels.updates import flush_denormals
from agpt_core.kernels.vector import VECTOR, load, pointer, primitive, splat, store, total


@primitive(VECTOR, VECTOR)
def _unfused(builder: Builder, value: Value) -> Value:
    """The value, rounded: LLVM fuses no multiply-add across it."""
    return emit.call(builder, f"llvm.arithmetic.fence.v{LANES}f32", FLOATS, value)


@routine
def _nesterov(gradient: MatrixOut, momentum: MatrixOut, clip_factor: float) -> float:
    """m = β·m + g, then g = g + β·m, after clipping g by `clip_factor`. Returns g's norm."""
    squares = splat(0.0)
    size = gradient.size
    for j in range(0, size, LANES):
        g = load(pointer(gradient) + j, size - j) * splat(clip_factor)
        m = flush_denormals(splat(MUON_MOMENTUM) * load(pointer(momentum) + j, size - j) + g)
        g += splat(MUON_MOMENTUM) * m
        store(pointer(momentum) + j, size - j, m)
        store(pointer(gradient) + j, size - j, g)
        squares += g * g
    return np.sqrt(total(squares))


@routine
def _scale(x: MatrixOut, factor: float) -> None:
    for j in range(0, x.size, LANES):
        store(pointer(x) + j, x.size - j, load(pointer(x) + j, x.size - j) * splat(factor))


@routine
def _combine(x: MatrixOut, x_factor: float, y: MatrixOut, y_factor: float) -> None:
    """x = x_factor·x + y_factor·y"""
    for j in range(0, x.size, LANES):
        left = x.size - j
        first = _unfused(load(pointer(x) + j, left) * splat(x_factor))
        store(pointer(x) + j, left, first + _unfused(load(pointer(y) + j, left) * splat(y_factor)))


@kernel
def muon_step(
    weight: MatrixOut,
    x: MatrixOut,
    momentum: MatrixOut,
    lr: float,
    weight_decay: float,
    clip_factor: float,
) -> None:
    """Take Nesterov momentum of the gradient `x`, orthogonalize it, and subtract it from `weight`.

    A round of Newton-Schulz is x = (a + b·G + c·G²)·x with G = x·xᵀ. Updating G and the product of
    the factors instead of x keeps every product at the size of x's short side.
    """
    _scale(x, 1 / (_nesterov(x, momentum, clip_factor) + 1e-12))
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_wide = x.shape[0] <= x.shape[1]
    side = min(x.shape)
    memory = np.empty(4 * side * side + x.size + LANES, np.float32)
    memory = memory[-np.int64(memory.ctypes.data) // 4 % LANES :]  # from a whole vector on
    squares = memory[: 4 * side * side].reshape(4, side, side)
    update = memory[squares.size : squares.size + x.size].reshape(x.shape)
    gram, factor, factors, spare = squares[0], squares[1], squares[2], squares[3]
    product(x, x, gram, TRANSPOSE_B if is_wide else TRANSPOSE_A, x)
    for step in range(NEWTON_SCHULZ_STEPS):
        new = factor if step else factors
        product(gram, gram, new, 0, x)
        _combine(new, c, gram, b)
        for i in range(len(new)):
            new[i, i] += np.float32(a)
        if step:
            product(factor, factors, spare, 0, x)
            factors, spare = spare, factors
        if step < NEWTON_SCHULZ_STEPS - 1:
            product(new, gram, spare, 0, x)
            product(spare, new, gram, TRANSPOSE_B, x)
    _scale(factors, lr * MUON_RMS_SCALE * np.sqrt(max(x.shape)))
    if is_wide:
        product(factors, x, update, 0, x)
    else:
        product(x, factors, update, TRANSPOSE_B, x)
    _combine(weight, 1 - lr * weight_decay, update, -1.0)
