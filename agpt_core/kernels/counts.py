"""Kernels that add count features to a model's input and logits, forward and backward.

The n-gram cache is sparse: `counts.recent.Followers` has one entry for each (row, context, token).
Where only some rows get logits, `outputs[row]` is a row's index among those, or -1.
"""

import math

import numpy as np
from llvmlite import ir
from numba import types

from agpt_core.base.arrays import Floats, Ints, Matrix, MatrixOut
from agpt_core.kernels import emit
from agpt_core.kernels.emit import FLOATS, INTS, LANES, Builder, Value
from agpt_core.kernels.jit import kernel
from agpt_core.kernels.rows import add_scaled
from agpt_core.kernels.vector import (
    VECTOR,
    keep_first,
    load,
    pointer,
    primitive,
    splat,
    store,
    total,
)


@primitive(types.int64, types.int64)
def popcount(builder: Builder, bits: Value) -> Value:
    return builder.ctpop(bits)


@primitive(VECTOR, VECTOR)
def log_of_square(builder: Builder, x: Value) -> Value:
    """log x², to about 1e-7 of its size, for a positive and normal x."""

    def integers(value: int) -> ir.Constant:
        return INTS([value] * LANES)

    # x = m·2^e, with m between √½ and √2.
    bits = builder.bitcast(x, INTS)
    lowest = int(np.float32(math.sqrt(0.5)).view(np.int32))
    exponent = builder.ashr(builder.sub(bits, integers(lowest)), integers(23))
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, integers(23))), FLOATS)
    offset = builder.fsub(mantissa, emit.constant(1))
    domain = [math.sqrt(0.5) - 1, math.sqrt(2) - 1]
    fit = np.polynomial.Chebyshev.interpolate(lambda t: 2 * np.log1p(t) / t, 8, domain=domain)
    *lower, top = fit.convert(kind=np.polynomial.Polynomial).coef.astype(float)
    ratio = emit.constant(top)
    for coefficient in reversed(lower):
        ratio = emit.fma(builder, ratio, offset, emit.constant(coefficient))
    whole = builder.fmul(builder.sitofp(exponent, FLOATS), emit.constant(2 * math.log(2)))
    return emit.fma(builder, ratio, offset, whole)


@kernel
def add_prior(sqrt_probs: Matrix, output_rows: Ints, gates: Matrix, logits: MatrixOut) -> None:
    """logits[i] += gates[i, 0] · log p[output_rows[i]], where p = sqrt_probs²"""
    width = logits.shape[1]
    for i in range(len(logits)):
        source = pointer(sqrt_probs) + output_rows[i] * width
        target = pointer(logits) + i * width
        gate = splat(gates[i, 0])
        for j in range(0, width, LANES):
            left = width - j
            logs = log_of_square(load(source + j, left))
            store(target + j, left, load(target + j, left) + gate * logs)


@kernel
def add_prior_backward(sqrt_probs: Matrix, d_logits: Matrix, d_gates: MatrixOut) -> None:
    """d_gates[i, 0] = Σ d_logits[i] · log p[i], where p = sqrt_probs²"""
    width = sqrt_probs.shape[1]
    for i in range(len(sqrt_probs)):
        sums = splat(0.0)
        for j in range(0, width, LANES):
            at = i * width + j
            left = width - j
            logs = log_of_square(keep_first(load(pointer(sqrt_probs) + at, left), left, 1.0))
            sums += logs * load(pointer(d_logits) + at, left)
        d_gates[i, 0] = total(sums)


@kernel
def embed_followers(
    rows: Ints, contexts: Ints, symbols: Ints, shares: Floats, table: Matrix, x: MatrixOut
) -> None:
    """x[row] += share · table[symbol, context], for a table of [vocabulary, contexts × width]."""
    width = x.shape[1]
    for entry in range(len(rows)):
        cell = symbols[entry] * table.shape[1] + contexts[entry] * width
        add_scaled(pointer(x) + rows[entry] * width, pointer(table) + cell, shares[entry], width)


@kernel
def embed_followers_backward(
    rows: Ints, contexts: Ints, symbols: Ints, shares: Floats, d_x: Matrix, d_table: MatrixOut
) -> None:
    """d_table[symbol, context] += share · d_x[row]"""
    width = d_x.shape[1]
    for entry in range(len(rows)):
        cell = symbols[entry] * d_table.shape[1] + contexts[entry] * width
        source = pointer(d_x) + rows[entry] * width
        add_scaled(pointer(d_table) + cell, source, shares[entry], width)


@kernel
def add_followers(
    rows: Ints,
    contexts: Ints,
    symbols: Ints,
    strengths: Matrix,
    outputs: Ints,
    gates: Matrix,
    first_gate: int,
    logits: MatrixOut,
) -> None:
    """logits[row, symbol] += Σ strengths · the row's gates for that context"""
    count = strengths.shape[1]
    for entry in range(len(rows)):
        i = outputs[np.uintp(rows[entry])]
        if i >= 0:
            row_gates = pointer(gates) + (i * gates.shape[1] + first_gate + contexts[entry] * count)
            bonus = np.float32(0)
            for j in range(count):
                bonus += row_gates[j] * strengths[entry, j]
            logits[np.uintp(i), np.uintp(symbols[entry])] += bonus


@kernel
def add_followers_backward(
    rows: Ints,
    contexts: Ints,
    symbols: Ints,
    strengths: Matrix,
    d_logits: Matrix,
    first_gate: int,
    d_gates: MatrixOut,
) -> None:
    """The row's d_gates for that context += strengths · d_logits[row, symbol]"""
    count = strengths.shape[1]
    for entry in range(len(rows)):
        i = rows[entry]
        row_gates = pointer(d_gates) + (i * d_gates.shape[1] + first_gate + contexts[entry] * count)
        d_logit = d_logits[np.uintp(i), np.uintp(symbols[entry])]
        for j in range(count):
            row_gates[j] += d_logit * strengths[entry, j]
