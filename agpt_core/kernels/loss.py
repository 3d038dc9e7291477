"""Cross-entropy, and its gradient in the same pass."""

import numpy as np

from agpt_core.base.arrays import DoublesOut, Ints, MatrixOut
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import (
    LOG2_E,
    LOWEST,
    Pointer,
    exp2,
    highest,
    keep_first,
    load,
    maximum,
    pointer,
    splat,
    store,
    total,
)


@routine
def softmax_terms(row: Pointer, symbols: int, overwrite: bool) -> tuple[np.float32, np.float32]:
    """The highest logit m, and Σ exp(logit − m). With `overwrite`, `row` gets that sum's terms."""
    maxima = splat(LOWEST)
    sums = splat(0.0)
    for j in range(0, symbols, LANES):
        maxima = maximum(maxima, keep_first(load(row + j, symbols - j), symbols - j, LOWEST))
    max_logit = highest(maxima)
    for j in range(0, symbols, LANES):
        exps = exp2((load(row + j, symbols - j) - splat(max_logit)) * splat(LOG2_E))
        exps = keep_first(exps, symbols - j, 0.0)
        if overwrite:
            store(row + j, symbols - j, exps)
        sums += exps
    return max_logit, total(sums)


@kernel
def cross_entropy(
    logits: MatrixOut, targets: Ints, symbols: int, weight: float, losses: DoublesOut
) -> float:
    """losses[i] = −log softmax(logits[i, :symbols])[targets[i]]. Returns their sum.

    Unless `weight` is 0, `logits`, [rows, vocabulary], become the gradient
    weight·(softmax − one-hot).
    """
    result = 0.0
    for i in range(len(logits)):
        row = pointer(logits) + i * logits.shape[1]
        target_logit = row[targets[i]]
        max_logit, partition = softmax_terms(row, symbols, weight != 0)
        losses[i] = np.float64(np.log(partition)) + np.float64(max_logit - target_logit)
        result += losses[i]
        if weight:
            row[targets[i]] -= partition
            scale = splat(weight / partition)
            for j in range(0, symbols, LANES):
                store(row + j, symbols - j, load(row + j, symbols - j) * scale)
    return result
