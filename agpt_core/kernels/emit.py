"""LLVM building blocks for vectors of the host's width."""

from typing import Any

from llvmlite import ir
from numba import config
from numba.core import cgutils, codegen

_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
HAS_BFLOAT16 = LANES == 16 and "+avx512bf16" in _FEATURES

FLOAT = ir.FloatType()
INT = ir.IntType(32)
INDEX = ir.IntType(64)
FLOATS = ir.VectorType(FLOAT, LANES)
INTS = ir.VectorType(INT, LANES)
POINTER = FLOAT.as_pointer()

Value = Any
Builder = Any


def constant(value: float) -> Value:
    return FLOATS([float(value)] * LANES)


def call(builder: Builder, name: str, result: Any, *args: Value) -> Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def splat(builder: Builder, scalar: Value) -> Value:
    kind = ir.VectorType(scalar.type, LANES)
    first = builder.insert_element(kind(ir.Undefined), scalar, INT(0))
    return builder.shuffle_vector(first, first, INTS([0] * LANES))


def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def maximum(builder: Builder, a: Value, b: Value) -> Value:
    """The larger of the two, or `b` where either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def first_lanes(builder: Builder, count: Value) -> Value:
    lanes = INTS(list(range(LANES)))
    return builder.icmp_signed("<", lanes, splat(builder, builder.trunc(count, INT)))


def load(builder: Builder, at: Value, mask: Value = None, fill: Value = None) -> Value:
    at = builder.bitcast(at, FLOATS.as_pointer())
    if mask is None:
        return builder.load(at, align=4)
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return call(builder, name, FLOATS, at, INT(4), mask, fill or constant(0))


def store(builder: Builder, at: Value, value: Value, mask: Value = None) -> None:
    at = builder.bitcast(at, FLOATS.as_pointer())
    if mask is None:
        builder.store(value, at, align=4)
    else:
        call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, at, INT(4), mask)
