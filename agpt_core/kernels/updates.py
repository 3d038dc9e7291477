"""Optimizer steps, over spans of the flat parameter buffer."""

import numpy as np

from agpt_core.base.arrays import Floats, FloatsOut, MatrixOut
from agpt_core.base.optimizer_constants import ADAM_EPSILON
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import Vector, load, pointer, splat, sqrt, store, total, where_less


@routine
def flush_denormals(value: Vector) -> Vector:
    """An idle weight's moments decay into denormals, which are slow. Zero them before that."""
    return where_less(value * value, splat(1e-36), splat(0.0), value)


@kernel
def sum_shards(gradients: MatrixOut, start: int, stop: int) -> float:
    """Add every row into the first, over [start, stop). Returns the sum of the squares."""
    squares = splat(0.0)
    for j in range(start, stop, LANES):
        first = pointer(gradients) + j
        value = load(first, stop - j)
        for shard in range(1, len(gradients)):
            value += load(first + shard * gradients.shape[1], stop - j)
        store(first, stop - j, value)
        squares += value * value
    return total(squares)


@kernel
def adam(
    weights: FloatsOut,
    gradient: Floats,
    first: FloatsOut,
    second: FloatsOut,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    clip_factor: float,
) -> float:
    """AdamW (Loshchilov and Hutter, 2019): w = w·(1 − lr·weight_decay) − lr·m̂ / (√v̂ + ε).

    The gradient is multiplied by `clip_factor` first. Returns the sum of its squares.
    """
    squares = splat(0.0)
    sqrt_correction = np.sqrt(1 - beta2 ** float(step))
    step_size = splat(lr * sqrt_correction / (1 - beta1 ** float(step)))
    eps = splat(ADAM_EPSILON * sqrt_correction)
    decay_factor = splat(1 - lr * weight_decay)
    size = len(weights)
    for j in range(0, size, LANES):
        left = size - j
        g = load(pointer(gradient) + j, left) * splat(clip_factor)
        m = flush_denormals(splat(beta1) * load(pointer(first) + j, left) + splat(1 - beta1) * g)
        v = splat(beta2) * load(pointer(second) + j, left) + splat(1 - beta2) * g * g
        v = where_less(v, splat(1e-30), splat(0.0), v)
        store(pointer(first) + j, left, m)
        store(pointer(second) + j, left, v)
        w = load(pointer(weights) + j, left)
        store(pointer(weights) + j, left, w * decay_factor - step_size * m / (sqrt(v) + eps))
        squares += g * g
    return total(squares)
