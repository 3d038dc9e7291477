"""Mixed precision: products whose operands are rounded to bfloat16, and summed in float32.

AVX-512's `vdpbf16ps` multiplies pairs of bfloat16 and adds both products to a float32, which is
twice the work of a float32 multiply-add. So packing puts two values that are neighbours in depth
into one 32-bit word, and the micro-kernel moves those words as it does floats. With that packing,
the source of the float32 product and attention is compiled again.

On another CPU the two instructions are emulated. That is slower than float32, so only tests run it.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from agpt_core.kernels import attention, emit, matmul
from agpt_core.kernels.emit import FLOATS, HAS_BFLOAT16, INT, INTS, LANES, Builder, Value
from agpt_core.kernels.jit import routine, variant
from agpt_core.kernels.matmul import WIDTH, Left
from agpt_core.kernels.vector import VECTOR, Pointer, load, primitive, splat, stack_space, store

# The intrinsics are declared on integers, as numba 0.61's LLVM needs. Later ones convert that form.
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_SHIFT = INTS([16] * LANES)
_square_space = stack_space(WIDTH * LANES)


def _round(b: Builder, first: Value, second: Value) -> Value:
    """The bfloat16 bits of `first`'s lanes and then of `second`'s, rounded to nearest even."""
    if HAS_BFLOAT16:
        return emit.call(b, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _SHORTS, second, first)
    halves = []
    for value in (first, second):
        bits = b.bitcast(value, INTS)
        is_odd = b.and_(b.lshr(bits, _SHIFT), INTS([1] * LANES))
        rounded = b.lshr(b.add(bits, b.add(is_odd, INTS([0x7FFF] * LANES))), _SHIFT)
        halves.append(b.trunc(rounded, ir.VectorType(_SHORTS.element, LANES)))
    return b.shuffle_vector(*halves, ir.VectorType(INT, 2 * LANES)(list(range(2 * LANES))))


def _dot(b: Builder, left: Value, right: Value, sums: Value) -> Value:
    """sums + left.high·right.high + left.low·right.low, in that order."""
    words = b.bitcast(left, INTS), b.bitcast(right, INTS)
    if HAS_BFLOAT16:
        return emit.call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *words)
    highs = (b.bitcast(b.and_(word, INTS([-0x10000] * LANES)), FLOATS) for word in words)
    lows = (b.bitcast(b.shl(word, _SHIFT), FLOATS) for word in words)
    return emit.fma(b, next(lows), next(lows), emit.fma(b, next(highs), next(highs), sums))


@primitive(VECTOR, VECTOR, VECTOR)
def _neighbours(b: Builder, first: Value, second: Value) -> Value:
    """Word i holds the values 2i and 2i + 1 of two consecutive vectors."""
    return b.bitcast(_round(b, first, second), FLOATS)


@primitive(VECTOR, VECTOR, VECTOR)
def _interleave(b: Builder, even: Value, odd: Value) -> Value:
    """Word i holds lane i of both vectors."""
    halves = _round(b, even, odd)
    order = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
    return b.bitcast(b.shuffle_vector(halves, halves, ir.VectorType(INT, 2 * LANES)(order)), FLOATS)


@routine
def _pair_across(
    source: Pointer, stride: int, rows: int, columns: int, target: Pointer, step: int
) -> None:
    """target[i, j] = (source[i, 2j], source[i, 2j + 1]). An odd last column is paired with 0."""
    whole = columns & -WIDTH
    for i in range(rows if whole else 0):
        row, words = source + i * stride, target + i * step
        for j in range(0, whole, WIDTH):
            pairs = _neighbours(load(row + j, LANES), load(row + (j + LANES), LANES))
            store(words + (j >> 1), LANES, pairs)
    left = columns - whole
    for i in range(rows if left else 0):
        row = source + (i * stride + whole)
        pairs = _neighbours(load(row, left), load(row + LANES, left - LANES))
        store(target + (i * step + (whole >> 1)), (left + 1) >> 1, pairs)


@routine
def _pair_down(
    source: Pointer, stride: int, rows: int, columns: int, target: Pointer, step: int
) -> None:
    """target[i, j] = (source[2i, j], source[2i + 1, j]). An odd last row is paired with 0."""
    whole = columns & -LANES
    for i in range(rows >> 1):
        even, words = source + 2 * i * stride, target + i * step
        for j in range(0, whole, LANES):
            pairs = _interleave(load(even + j, LANES), load(even + (stride + j), LANES))
            store(words + j, LANES, pairs)
    left = columns - whole
    for i in range(rows >> 1 if left else 0):
        even = source + (2 * i * stride + whole)
        pairs = _interleave(load(even, left), load(even + stride, left))
        store(target + (i * step + whole), left, pairs)
    for j in range(0, columns if rows & 1 else 0, LANES):
        last = load(source + ((rows - 1) * stride + j), columns - j)
        store(target + ((rows >> 1) * step + j), columns - j, _interleave(last, splat(0.0)))


@routine
def pack_left(
    a: Pointer, row_stride: int, depth_stride: int, rows: int, depth: int, space: Pointer
) -> Left:
    """space = a[:rows, :depth], in pairs. One of its strides is 1."""
    words = (depth + 1) >> 1
    if depth_stride == 1:
        _pair_across(a, row_stride, rows, depth, space, words)
        return space, words, 1, rows, words
    _pair_down(a, depth_stride, depth, rows, space, rows)
    return space, 1, rows, rows, words


@routine
def pack_in_place(panel: Pointer, depth: int) -> None:
    _pair_down(panel, WIDTH, depth, WIDTH, panel, WIDTH)


@routine
def _clear(panel: Pointer, depth: int, columns: int) -> None:
    """Columns beyond the last are multiplied too, and stale words there could be slow."""
    if columns < WIDTH:
        for at in range(0, (depth + 1) // 2 * WIDTH, LANES):
            store(panel + at, LANES, splat(0.0))


@routine
def pack(source: Pointer, stride: int, depth: int, columns: int, panel: Pointer) -> None:
    """panel = source[:depth, :columns], in pairs and padded with zeros."""
    _clear(panel, depth, columns)
    _pair_down(source, stride, depth, columns, panel, WIDTH)


@routine
def pack_transposed(source: Pointer, stride: int, depth: int, columns: int, panel: Pointer) -> None:
    """panel = source[:columns, :depth].T, in pairs and padded with zeros."""
    _clear(panel, depth, columns)
    square = _square_space()
    for k in range(0, depth, WIDTH):
        values = min(WIDTH, depth - k)
        _pair_across(source + k, stride, columns, values, square, LANES)
        matmul.transpose(square, LANES, columns, (values + 1) >> 1, panel + k * LANES, WIDTH)


_PAIRED = {
    "VALUES_PER_WORD": 2,
    # The instruction's latency takes more accumulators to hide than a multiply-add's.
    "multiply": matmul.micro_kernel("bfloat16", _dot, height=8),
    "pack": pack,
    "pack_in_place": pack_in_place,
    "pack_left": pack_left,
    "pack_transposed": pack_transposed,
}


@functools.cache
def variants() -> dict[Any, Callable[..., None]]:
    """The mixed-precision kernel for each float32 one."""
    originals: Any = matmul.product, attention.attend, attention.attend_backward
    return {original: variant(original, __file__, **_PAIRED) for original in originals}


if HAS_BFLOAT16:  # they compile on import, as every kernel does, but only where runs call them
    variants()
