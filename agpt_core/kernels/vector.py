"""A float32 vector type for kernels, since numba vectorizes neither `exp` nor ordered sums.

Kernels walk raw pointers: `pointer(array) + offset`. Loads and stores take the number of values
left in the row and mask the rest, so no size has to be a multiple of the vector width.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from agpt_core.kernels import emit
from agpt_core.kernels.emit import FLOAT, FLOATS, INDEX, INT, INTS, LANES, Builder, Value

Vector = Any
Pointer = Any
LOG2_E = float(np.log2(np.e))
LOWEST = -1e30
"""A finite stand-in for −inf, since −inf − (−inf) is NaN."""


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = VectorType()
ADDRESS = types.CPointer(types.float32)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Turn `build(builder, *values)`, which emits LLVM, into a function that kernels call."""

    def declare(build: Callable[..., Value]) -> Any:
        def function(*_: Any) -> Any:
            raise NotImplementedError(f"{build.__name__} only runs inside a kernel")

        def generate(context: Any, builder: Builder, _: Any, args: Any) -> Value:
            return build(builder, *args) or context.get_dummy_value()

        function.__name__ = build.__name__
        template = make_concrete_template(build.__name__, function, [result(*parameters)])
        infer_global(function, types.Function(template))
        lower_builtin(function, *parameters)(generate)
        return function

    return declare


def _define_operator(symbol: Any, left: Any, right: Any, build: Callable[..., Value]) -> None:
    def resolve(a: Any, b: Any) -> Any:
        fits = b == right or (right == types.intp and isinstance(b, types.Integer))
        return left(left, right) if a == left and fits else None

    type_callable(symbol)(lambda _: resolve)
    lower_builtin(symbol, left, right)(lambda _, builder, __, args: build(builder, *args))


for _symbol in (operator.add, operator.iadd):
    _define_operator(_symbol, ADDRESS, types.intp, lambda builder, a, b: builder.gep(a, [b]))
    _define_operator(_symbol, VECTOR, VECTOR, lambda builder, a, b: builder.fadd(a, b))
_define_operator(operator.sub, VECTOR, VECTOR, lambda builder, a, b: builder.fsub(a, b))
_define_operator(operator.mul, VECTOR, VECTOR, lambda builder, a, b: builder.fmul(a, b))
_define_operator(operator.truediv, VECTOR, VECTOR, lambda builder, a, b: builder.fdiv(a, b))


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """The address of an argument's first value."""

    def generate(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        return context.make_array(array)(context, builder, args[0]).data

    return ADDRESS(array), generate


@primitive(VECTOR, types.float32)
def splat(builder: Builder, scalar: Value) -> Value:
    return emit.splat(builder, scalar)


@primitive(VECTOR, ADDRESS, types.intp)
def load(builder: Builder, at: Value, count: Value) -> Value:
    """The next `count` values, or a vector's worth if that is less. Other lanes are 0."""
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.icmp_signed(">=", count, INDEX(LANES)), True) as (whole, part):
        with whole:
            builder.store(emit.load(builder, at), result)
        with part:
            builder.store(emit.load(builder, at, emit.first_lanes(builder, count)), result)
    return builder.load(result)


@primitive(types.void, ADDRESS, types.intp, VECTOR)
def store(builder: Builder, at: Value, count: Value, value: Value) -> None:
    with builder.if_else(builder.icmp_signed(">=", count, INDEX(LANES)), True) as (whole, part):
        with whole:
            emit.store(builder, at, value)
        with part:
            emit.store(builder, at, value, emit.first_lanes(builder, count))


@primitive(VECTOR, VECTOR, types.intp, types.float32)
def keep_first(builder: Builder, value: Value, count: Value, fill: Value) -> Value:
    """`value` in the first `count` lanes, and `fill` in the others."""
    return builder.select(emit.first_lanes(builder, count), value, emit.splat(builder, fill))


@primitive(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def where_less(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


maximum = primitive(VECTOR, VECTOR, VECTOR)(emit.maximum)


@primitive(VECTOR, VECTOR)
def sqrt(builder: Builder, value: Value) -> Value:
    return emit.call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, value)


def _exchange(builder: Builder, value: Value, distance: int) -> Value:
    return builder.shuffle_vector(value, value, INTS([lane ^ distance for lane in range(LANES)]))


def _fold(builder: Builder, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for power in reversed(range(LANES.bit_length() - 1)):
        value = combine(value, _exchange(builder, value, 1 << power))
    return builder.extract_element(value, INT(0))


@primitive(VECTOR, VECTOR)
def swap_pairs(builder: Builder, value: Value) -> Value:
    return _exchange(builder, value, 1)


@primitive(types.float32, VECTOR)
def total(builder: Builder, value: Value) -> Value:
    return _fold(builder, value, builder.fadd)


@primitive(types.float32, VECTOR)
def highest(builder: Builder, value: Value) -> Value:
    return _fold(builder, value, lambda a, b: emit.maximum(builder, a, b))


@primitive(VECTOR, VECTOR)
def exp2(builder: Builder, x: Value) -> Value:
    """2^x to about 2e-7. It is exactly 0 below -60, which keeps later products from denormals."""
    rounder = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
    bits = builder.bitcast(builder.fadd(x, emit.constant(rounder)), INTS)
    whole = builder.sub(bits, builder.bitcast(emit.constant(rounder), INTS))
    fraction = builder.fsub(x, builder.sitofp(whole, FLOATS))
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, 5, domain=[-0.5, 0.5])
    *lower, top = fit.convert(kind=np.polynomial.Polynomial).coef.astype(float)
    power = emit.constant(top)
    for coefficient in reversed(lower):
        power = emit.fma(builder, power, fraction, emit.constant(coefficient))
    exponent = builder.shl(builder.add(whole, INTS([127] * LANES)), INTS([23] * LANES))
    power = builder.fmul(power, builder.bitcast(exponent, FLOATS))
    return builder.select(builder.fcmp_ordered("<", x, emit.constant(-60)), emit.constant(0), power)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start loading `array.flat[index]` into the cache. It is harmless past the array's end."""

    def generate(context: Any, builder: Builder, signature: Any, args: Any) -> Value:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), ir.IntType(8).as_pointer())
        for_reading, in_all_caches, as_data = INT(0), INT(3), INT(1)
        hints = for_reading, in_all_caches, as_data
        emit.call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


def stack_space(size: int) -> Any:
    """A primitive that gives the address of `size` floats on the calling kernel's stack."""

    @primitive(ADDRESS)
    def reserve(builder: Builder) -> Value:
        space = cgutils.alloca_once(builder, FLOAT, size=size)
        space.align = 64
        return space

    return reserve
