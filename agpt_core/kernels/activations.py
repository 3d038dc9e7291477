"""MLP activations, forward and backward. ReLU is fused into the matrix product instead.

Squared ReLU is from So et al. (2021), GELU from Hendrycks and Gimpel (2016), and SwiGLU from
Shazeer (2020). Each backward kernel takes the activation's input again, and sets `d_x`.
"""

import math

from agpt_core.base.arrays import Matrix, MatrixOut
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import (
    LOG2_E,
    Vector,
    exp2,
    load,
    maximum,
    pointer,
    splat,
    store,
)

# GELU in its tanh form is x·σ(x·(LINEAR + CUBIC·x²)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@routine
def _sigmoid(x: Vector) -> Vector:
    """Clamped at −30, which avoids overflow here and denormals in later products."""
    return splat(1.0) / (splat(1.0) + exp2(maximum(splat(-30.0), x) * splat(-LOG2_E)))


@kernel
def relu2(x: Matrix, out: MatrixOut) -> None:
    """out = max(x, 0)²"""
    for j in range(0, x.size, LANES):
        left = x.size - j
        positive = maximum(splat(0.0), load(pointer(x) + j, left))
        store(pointer(out) + j, left, positive * positive)


@kernel
def relu2_backward(x: Matrix, d_out: Matrix, d_x: MatrixOut) -> None:
    """d_x = d_out·2·max(x, 0)"""
    for j in range(0, x.size, LANES):
        left = x.size - j
        positive = maximum(splat(0.0), load(pointer(x) + j, left))
        store(pointer(d_x) + j, left, load(pointer(d_out) + j, left) * (positive + positive))


@kernel
def gelu(x: Matrix, out: MatrixOut) -> None:
    """out = x·σ(u), with u = 2·√(2/π)·(x + 0.044715·x³)"""
    for j in range(0, x.size, LANES):
        left = x.size - j
        value = load(pointer(x) + j, left)
        gate = _sigmoid(value * (splat(_LINEAR) + splat(_CUBIC) * value * value))
        store(pointer(out) + j, left, value * gate)


@kernel
def gelu_backward(x: Matrix, d_out: Matrix, d_x: MatrixOut) -> None:
    """d_x = d_out·σ(u)·(1 + x·(1 − σ(u))·du/dx)"""
    for j in range(0, x.size, LANES):
        left = x.size - j
        value = load(pointer(x) + j, left)
        square = value * value
        gate = _sigmoid(value * (splat(_LINEAR) + splat(_CUBIC) * square))
        du_dx = splat(_LINEAR) + splat(3 * _CUBIC) * square
        derivative = gate * (splat(1.0) + value * (splat(1.0) - gate) * du_dx)
        store(pointer(d_x) + j, left, load(pointer(d_out) + j, left) * derivative)


@kernel
def swiglu(x: Matrix, out: MatrixOut) -> None:
    """out = a·σ(a)·b, where a row of `x` is a, then b."""
    width = out.shape[1]
    for i in range(len(x)):
        row = pointer(x) + 2 * i * width
        for j in range(0, width, LANES):
            left = width - j
            a = load(row + j, left)
            b = load(row + (width + j), left)
            store(pointer(out) + (i * width + j), left, a * _sigmoid(a) * b)


@kernel
def swiglu_backward(x: Matrix, d_out: Matrix, d_x: MatrixOut) -> None:
    """d_a = d_out·b·σ(a)·(1 + a·(1 − σ(a))), and d_b = d_out·a·σ(a)"""
    width = d_out.shape[1]
    for i in range(len(x)):
        row = pointer(x) + 2 * i * width
        d_row = pointer(d_x) + 2 * i * width
        for j in range(0, width, LANES):
            left = width - j
            a = load(row + j, left)
            b = load(row + (width + j), left)
            gate = _sigmoid(a)
            gated = load(pointer(d_out) + (i * width + j), left) * gate
            store(d_row + j, left, gated * b * (splat(1.0) + a * (splat(1.0) - gate)))
            store(d_row + (width + j), left, gated * a)
