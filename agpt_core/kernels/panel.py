"""The register-tiled product that dense layers and attention are built on.

A panel is a contiguous [depth, WIDTH] block, two vectors wide. `multiply` takes a matrix with any
strides times a panel, six rows at a time, with the sums held in twelve registers. It is written as
LLVM because numba takes seconds to type the unrolled form.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from agpt_core.kernels import emit
from agpt_core.kernels.emit import FLOATS, INDEX, INTS, LANES, POINTER, Builder, Value
from agpt_core.kernels.jit import routine
from agpt_core.kernels.vector import ADDRESS, Pointer, load, primitive, splat, store

WIDTH = 2 * LANES

# What `multiply` does beside the product. `extra` is the bias row, or the gate, laid out as c is.
ADD, BIAS, RELU, GATE = 1, 2, 4, 8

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


@primitive(types.void, *(ADDRESS if t is POINTER else types.intp for t in _PARAMETERS.values()))
def multiply(builder: Builder, *args: Value) -> None:
    """c[:rows, :columns] = a[:rows, :depth] @ panel[:depth, :columns], with rows, depth ≥ 1."""
    kind = ir.FunctionType(ir.VoidType(), list(_PARAMETERS.values()))
    function = cgutils.get_or_insert_function(builder.module, kind, "agpt_multiply_panel")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        _Product(function).emit()
    builder.call(function, args)


class _Product:
    def __init__(self, function: ir.Function) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.args = dict(zip(_PARAMETERS, function.args, strict=True))
        self.sums = [[self.builder.alloca(FLOATS) for _ in range(2)] for _ in range(6)]

    def emit(self) -> None:
        b, rows = self.builder, self.args["rows"]
        # Tiles of four rows take what tiles of six leave, as 8 = 4 + 4 is quicker than 6 + 1 + 1.
        tall, left = b.udiv(rows, INDEX(6)), b.urem(rows, INDEX(6))
        spare = b.and_(b.icmp_signed(">", tall, INDEX(0)), _between(b, left, 2, 3))
        sixes = b.mul(b.sub(tall, b.zext(spare, INDEX)), INDEX(6))
        fours = b.add(sixes, b.and_(b.sub(rows, sixes), INDEX(-4)))
        for height, start, stop in ((6, INDEX(0), sixes), (4, sixes, fours), (1, fours, rows)):
            with cgutils.for_range_slice(b, start, stop, INDEX(height)) as (first, _):
                self.tile(first, height)
        b.ret_void()

    def tile(self, first: Value, height: int) -> None:
        b, args = self.builder, self.args
        sums = self.sums[:height]
        for pair in sums:
            for half in pair:
                b.store(emit.constant(0), half)
        top = b.gep(args["a"], [b.mul(first, args["row_stride"])])
        offsets = [b.mul(INDEX(row), args["row_stride"]) for row in range(height)]
        with cgutils.for_range(b, args["depth"]) as loop:
            line = b.gep(args["panel"], [b.mul(loop.index, INDEX(WIDTH))])
            halves = [emit.load(b, b.gep(line, [INDEX(at)])) for at in (0, LANES)]
            column = b.gep(top, [b.mul(loop.index, args["depth_stride"])])
            for offset, pair in zip(offsets, sums, strict=True):
                factor = emit.splat(b, b.load(b.gep(column, [offset])))
                for half, value in zip(pair, halves, strict=True):
                    b.store(emit.fma(b, factor, value, b.load(half)), half)
        with b.if_else(b.icmp_signed(">=", args["columns"], INDEX(WIDTH)), True) as (whole, part):
            with whole:
                self.finish(first, height, [None, None])
            with part:
                counts = (b.sub(args["columns"], INDEX(at)) for at in (0, LANES))
                self.finish(first, height, [emit.first_lanes(b, count) for count in counts])

    def finish(self, first: Value, height: int, masks: list[Value]) -> None:
        b, c, extra, zero = self.builder, self.args["c"], self.args["extra"], emit.constant(0)
        stride = self.args["c_stride"]
        c, gates = (b.gep(start, [b.mul(first, stride)]) for start in (c, extra))
        cells = [
            (half, b.add(b.mul(INDEX(row), stride), INDEX(column)), INDEX(column), mask)
            for row, pair in enumerate(self.sums[:height])
            for half, column, mask in zip(pair, (0, LANES), masks, strict=True)
        ]
        for flag in (ADD, BIAS, RELU, GATE):
            with b.if_then(b.icmp_signed("!=", b.and_(self.args["flags"], INDEX(flag)), INDEX(0))):
                for half, offset, column, mask in cells:
                    value = b.load(half)
                    if flag == ADD:
                        value = b.fadd(value, emit.load(b, b.gep(c, [offset]), mask))
                    elif flag == BIAS:
                        value = b.fadd(value, emit.load(b, b.gep(extra, [column]), mask))
                    elif flag == RELU:
                        value = emit.maximum(b, zero, value)
                    else:
                        gate = emit.load(b, b.gep(gates, [offset]), mask)
                        value = b.select(b.fcmp_ordered(">", gate, zero), value, zero)
                    b.store(value, half)
        for half, offset, _, mask in cells:
            emit.store(b, b.gep(c, [offset]), b.load(half), mask)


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
    whole_rows, whole_columns = rows & -LANES, columns & -LANES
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
