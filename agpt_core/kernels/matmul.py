"""Matrix multiplication (GEMM) for dense layers and attention, with a fused epilogue.

The layout follows Goto and van de Geijn (2008). `pack` copies a panel of b: a contiguous [depth,
WIDTH] block, two vectors wide. The micro-kernel `multiply` takes a matrix with any strides times a
panel, six rows at a time, with twelve accumulators in registers. Where one vector holds all the
columns, as for a small head, it takes eight rows. It is written as LLVM because numba takes seconds
to type the unrolled form. `product` blocks a whole product for the caches.

On a small model's layers this beats BLAS, which packs both operands and needs another pass for the
bias, the ReLU and the residual sum. Its result does not depend on the thread count.

`kernels.bfloat16` compiles `product` again, with its own packing and multiply-add.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from agpt_core.base.arrays import Matrix, MatrixOut
from agpt_core.kernels import emit
from agpt_core.kernels.emit import FLOATS, INDEX, INTS, LANES, POINTER, Builder, Value
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import (
    ADDRESS,
    Pointer,
    load,
    pointer,
    primitive,
    splat,
    stack_space,
    store,
)

WIDTH = 2 * LANES
VALUES_PER_WORD = 1
"""In the 32-bit words that the micro-kernel reads."""

# Flags of the fused epilogue, applied in this order.
ADD = 1  # c += a @ b
BIAS = 2  # add the row `extra`, [1, columns]
RELU = 4
GATE = 8  # ReLU's backward pass: zero where `extra`, [rows, columns], is not positive
# Flags of `product` alone.
TRANSPOSE_A = 16
TRANSPOSE_B = 32

_DEPTH = 256  # a panel this many words deep stays in L1
_BLOCK = 65_536  # and this many words of `a` in L2
_panel_space = stack_space(_DEPTH * WIDTH)
_block_space = stack_space(_BLOCK)

Left = tuple[Pointer, int, int, int, int]
"""The micro-kernel's left operand: address, row stride, depth stride, rows and depth, in words."""

_PARAMETERS = {
    "a": POINTER,
    "row_stride": INDEX,
    "depth_stride": INDEX,
    "rows": INDEX,
    "depth": INDEX,
    "panel": POINTER,
    "c": POINTER,
    "c_stride": INDEX,
    "columns": INDEX,
    "flags": INDEX,
    "extra": POINTER,
}


def micro_kernel(name: str, fma: Callable[..., Value], height: int) -> Any:
    """The primitive `multiply(left, panel, c, c_stride, columns, flags, extra)`.

    It sets c[:rows, :columns] = left @ panel[:depth, :columns], with rows, depth ≥ 1. Only `fma`
    interprets the operands' words. A tile is `height` rows tall: 6 or 8.
    """
    parameters = [ADDRESS if t is POINTER else types.intp for t in _PARAMETERS.values()]

    @primitive(types.void, types.Tuple(parameters[:5]), *parameters[5:])
    def multiply(builder: Builder, left: Value, *args: Value) -> None:
        kind = ir.FunctionType(ir.VoidType(), list(_PARAMETERS.values()))
        function = cgutils.get_or_insert_function(builder.module, kind, f"agpt_multiply_{name}")
        if function.is_declaration:
            function.linkage = "linkonce_odr"
            function.attributes.add("noinline")
            _MicroKernel(function, fma, height).emit()
        builder.call(function, [*cgutils.unpack_tuple(builder, left), *args])

    return multiply


multiply = micro_kernel("float32", emit.fma, height=6)


class _Cell(NamedTuple):
    """One vector of a tile."""

    sum: Value
    """Its accumulator."""
    offset: Value
    """Its offset in c."""
    column: Value
    mask: Value


class _MicroKernel:
    """Emits the LLVM function that `multiply` calls."""

    def __init__(self, function: ir.Function, fma: Callable[..., Value], height: int) -> None:
        self.fma = fma
        self.height = height
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.args = dict(zip(_PARAMETERS, function.args, strict=True))
        self.sums = [self.builder.alloca(FLOATS) for _ in range(2 * height)]

    def emit(self) -> None:
        b = self.builder
        eights = b.and_(self.args["rows"], INDEX(-8))
        with b.if_else(b.icmp_signed(">", self.args["columns"], INDEX(LANES))) as (wide, narrow):
            with wide:
                covered = self.rows_in_sixes() if self.height == 6 else eights
                self.tiles(self.height, covered, vectors=2)
            with narrow:
                self.tiles(8, eights, vectors=1)
        b.ret_void()

    def rows_in_sixes(self) -> Value:
        """Tiles of four rows take what these leave, as 8 = 4 + 4 is quicker than 6 + 1 + 1."""
        b = self.builder
        count = b.udiv(self.args["rows"], INDEX(6))
        left = b.urem(self.args["rows"], INDEX(6))
        spare = b.and_(b.icmp_signed(">", count, INDEX(0)), _between(b, left, 2, 3))
        return b.mul(b.sub(count, b.zext(spare, INDEX)), INDEX(6))

    def tiles(self, max_height: int, covered: Value, vectors: int) -> None:
        """The tallest tiles take the first `covered` rows, and tiles of four and one the rest."""
        b = self.builder
        rows = self.args["rows"]
        fours = b.add(covered, b.and_(b.sub(rows, covered), INDEX(-4)))
        spans = (max_height, INDEX(0), covered), (4, covered, fours), (1, fours, rows)
        for height, start, stop in spans:
            with cgutils.for_range_slice(b, start, stop, INDEX(height)) as (first, _):
                sums = [self.sums[row * vectors :][:vectors] for row in range(height)]
                self.accumulate(first, sums)
                self.write(first, sums)

    def accumulate(self, first: Value, sums: list[list[Value]]) -> None:
        b = self.builder
        args = self.args
        for row in sums:
            for total in row:
                b.store(emit.constant(0), total)
        top = b.gep(args["a"], [b.mul(first, args["row_stride"])])
        offsets = [b.mul(INDEX(row), args["row_stride"]) for row in range(len(sums))]
        with cgutils.for_range(b, args["depth"]) as loop:
            line = b.gep(args["panel"], [b.mul(loop.index, INDEX(WIDTH))])
            values = [emit.load(b, b.gep(line, [INDEX(at)])) for at in _columns(sums)]
            column = b.gep(top, [b.mul(loop.index, args["depth_stride"])])
            for offset, row in zip(offsets, sums, strict=True):
                factor = emit.splat(b, b.load(b.gep(column, [offset])))
                for total, value in zip(row, values, strict=True):
                    b.store(self.fma(b, factor, value, b.load(total)), total)

    def write(self, first: Value, sums: list[list[Value]]) -> None:
        b = self.builder
        columns = self.args["columns"]
        is_whole = b.icmp_signed(">=", columns, INDEX(len(sums[0]) * LANES))
        with b.if_else(is_whole, True) as (whole, part):
            with whole:
                self.epilogue(first, sums, [None] * len(sums[0]))
            with part:
                counts = (b.sub(columns, INDEX(at)) for at in _columns(sums))
                self.epilogue(first, sums, [emit.first_lanes(b, count) for count in counts])

    def epilogue(self, first: Value, sums: list[list[Value]], masks: list[Value]) -> None:
        b = self.builder
        stride = self.args["c_stride"]
        c = b.gep(self.args["c"], [b.mul(first, stride)])
        gates = b.gep(self.args["extra"], [b.mul(first, stride)])
        cells = [
            _Cell(total, b.add(b.mul(INDEX(number), stride), INDEX(column)), INDEX(column), mask)
            for number, row in enumerate(sums)
            for total, column, mask in zip(row, _columns(sums), masks, strict=True)
        ]
        for flag in (ADD, BIAS, RELU, GATE):
            with b.if_then(b.icmp_signed("!=", b.and_(self.args["flags"], INDEX(flag)), INDEX(0))):
                for cell in cells:
                    b.store(self.apply_epilogue(cell, flag, c, gates), cell.sum)
        for cell in cells:
            emit.store(b, b.gep(c, [cell.offset]), b.load(cell.sum), cell.mask)

    def apply_epilogue(self, cell: _Cell, flag: int, c: Value, gates: Value) -> Value:
        b = self.builder
        value = b.load(cell.sum)
        zero = emit.constant(0)
        if flag == ADD:
            return b.fadd(value, emit.load(b, b.gep(c, [cell.offset]), cell.mask))
        if flag == BIAS:
            return b.fadd(value, emit.load(b, b.gep(self.args["extra"], [cell.column]), cell.mask))
        if flag == RELU:
            return emit.maximum(b, zero, value)
        gate = emit.load(b, b.gep(gates, [cell.offset]), cell.mask)
        return b.select(b.fcmp_ordered(">", gate, zero), value, zero)


def _columns(sums: list[list[Value]]) -> range:
    """Where each of a tile's vectors starts in a row."""
    return range(0, len(sums[0]) * LANES, LANES)


def _between(builder: Builder, value: Value, low: int, high: int) -> Value:
    return builder.icmp_unsigned("<=", builder.sub(value, INDEX(low)), INDEX(high - low))


@primitive(types.void, ADDRESS, types.intp, ADDRESS, types.intp)
def _transpose_square(b: Builder, source: Value, stride: Value, target: Value, step: Value) -> None:
    """Transpose LANES × LANES values, by swapping ever smaller off-diagonal blocks."""
    lanes = range(LANES)
    rows = [emit.load(b, b.gep(source, [b.mul(stride, INDEX(row))])) for row in lanes]
    for size in (1 << power for power in range(LANES.bit_length() - 1)):
        upper = INTS([LANES + lane - size if lane & size else lane for lane in lanes])
        lower = INTS([LANES + lane if lane & size else lane + size for lane in lanes])
        for row in (row for row in lanes if not row & size):
            pair = rows[row], rows[row + size]
            rows[row], rows[row + size] = (b.shuffle_vector(*pair, m) for m in (upper, lower))
    for row in lanes:
        emit.store(b, b.gep(target, [b.mul(step, INDEX(row))]), rows[row])


@routine
def transpose(
    source: Pointer, stride: int, rows: int, columns: int, target: Pointer, step: int
) -> None:
    """target[:columns, :rows] = source[:rows, :columns].T"""
    whole_rows = rows & -LANES
    whole_columns = columns & -LANES
    for i in range(0, whole_rows, LANES):
        for j in range(0, whole_columns, LANES):
            _transpose_square(source + (i * stride + j), stride, target + (j * step + i), step)
    if whole_rows < rows or whole_columns < columns:
        for i in range(rows):
            j = whole_columns if i < whole_rows else 0
            while j < columns:
                target[j * step + i] = source[i * stride + j]
                j += 1


@routine
def pack_left(
    a: Pointer, row_stride: int, depth_stride: int, rows: int, depth: int, space: Pointer
) -> Left:
    """a[:rows, :depth] as a left operand. Floats are read in place, and need no `space`."""
    return a, row_stride, depth_stride, rows, depth


@routine
def pack_in_place(panel: Pointer, depth: int) -> None:
    """Make a panel of [depth, WIDTH] floats, which they already are."""


@routine
def pack(source: Pointer, stride: int, depth: int, columns: int, panel: Pointer) -> None:
    """panel = source[:depth, :columns], padded with zeros."""
    for _ in range(depth):
        store(panel, LANES, load(source, columns))
        store(panel + LANES, LANES, load(source + LANES, columns - LANES))
        source += stride
        panel += WIDTH


@routine
def pack_transposed(source: Pointer, stride: int, depth: int, columns: int, panel: Pointer) -> None:
    """panel = source[:columns, :depth].T, padded with zeros."""
    if columns < WIDTH:
        for at in range(0, depth * WIDTH, LANES):
            store(panel + at, LANES, splat(0.0))
    transpose(source, stride, columns, depth, panel, WIDTH)


@routine
def _matvec(a: Pointer, b: Pointer, depth: int, stride: int, columns: int, sums: Pointer) -> None:
    """sums = a @ b for one row. Packing would cost more than the product, so b is read in place."""
    for j in range(0, columns, LANES):
        store(sums + j, LANES, splat(0.0))
    for k in range(depth):
        if a[k] != 0:  # half of a ReLU's outputs are 0
            for j in range(0, columns, LANES):
                term = splat(a[k]) * load(b + (k * stride + j), columns - j)
                store(sums + j, LANES, load(sums + j, LANES) + term)


@kernel
def product(a: Matrix, b: Matrix, c: MatrixOut, flags: int, extra: Matrix) -> None:
    """c = a @ b, with the transposes and the epilogue that `flags` select.

    a is [rows, depth], b is [depth, columns] and c is [rows, columns]. Only BIAS and GATE read
    `extra`.
    """
    rows, columns = c.shape
    depth = a.shape[0] if flags & TRANSPOSE_A else a.shape[1]
    row_stride, depth_stride = (1, rows) if flags & TRANSPOSE_A else (depth, 1)
    panel = _panel_space()
    if rows == 1 and flags == BIAS:  # an output layer, at one position
        for j in range(0, columns, _DEPTH * WIDTH):
            tile_columns = min(_DEPTH * WIDTH, columns - j)
            _matvec(pointer(a), pointer(b) + j, depth, columns, tile_columns, panel)
            for at in range(tile_columns):
                c[0, j + at] = panel[at] + extra[0, j + at]
        return
    space = _block_space()
    max_depth = _DEPTH * VALUES_PER_WORD
    height = _BLOCK // min((depth + VALUES_PER_WORD - 1) // VALUES_PER_WORD, _DEPTH)
    for i in range(0, rows, height):
        tile_rows = min(height, rows - i)
        for k in range(0, depth, max_depth):
            tile_depth = min(max_depth, depth - k)
            tile_flags = (flags if k + tile_depth == depth else flags & ADD) | (ADD if k else 0)
            block = pointer(a) + (i * row_stride + k * depth_stride)
            left = pack_left(block, row_stride, depth_stride, tile_rows, tile_depth, space)
            for j in range(0, columns, WIDTH):
                tile_columns = min(WIDTH, columns - j)
                if flags & TRANSPOSE_B:
                    pack_transposed(
                        pointer(b) + (j * depth + k), depth, tile_depth, tile_columns, panel
                    )
                else:
                    pack(pointer(b) + (k * columns + j), columns, tile_depth, tile_columns, panel)
                out = pointer(c) + (i * columns + j)
                extra_at = pointer(extra) + (i * columns + j if flags & GATE else j)
                multiply(left, panel, out, columns, tile_columns, tile_flags, extra_at)


@kernel
def sum_rows(x: Matrix, out: MatrixOut) -> None:
    """out[0] = Σ_i x[i]"""
    rows, width = x.shape
    sums = pointer(out)
    for j in range(0, width, LANES):
        store(sums + j, width - j, splat(0.0))
    for i in range(0, rows, 8):
        for j in range(0, width, LANES):
            left = width - j
            partial = load(sums + j, left)
            for row in range(i, min(i + 8, rows)):
                partial += load(pointer(x) + (row * width + j), left)
            store(sums + j, left, partial)
