"""A Numba type for a short vector of floats, so that loops are vectorised by construction.

LLVM's own vectoriser gives up on ``exp``, and Numba promotes float32 to float64 at every literal. Arithmetic
on ``Lanes`` has neither fault: a number beside a vector takes the vector's precision.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core.cgutils import get_or_insert_function
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Four registers' worth: enough independent work to hide the latency of a long polynomial.
_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512 = "+avx512f" in _FEATURES
VECTOR_BYTES = 256 if HAS_AVX512 else 128

_INDEX = ir.IntType(32)
_MAY_FUSE = ("contract",)


def lane_count(dtype: Any) -> int:
    return VECTOR_BYTES // np.dtype(dtype).itemsize


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.count = lane_count(dtype.name)
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager[lanes.dtype].get_value_type(), lanes.count))


def _vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """The arguments as vectors: numbers are converted and repeated."""
    lanes = signature.return_type
    blank = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    first_lane = ir.Constant(ir.VectorType(_INDEX, lanes.count), None)

    def repeat(value: Any, kind: Any) -> Any:
        number = context.cast(builder, value, kind, lanes.dtype)
        return builder.shuffle_vector(builder.insert_element(blank, number, _INDEX(0)), blank, first_lane)

    return [v if kind == lanes else repeat(v, kind) for v, kind in zip(values, signature.args, strict=True)]


def _define(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    @type_callable(operation)
    def infer(context: Any) -> Any:
        return lambda left, right: next((kind for kind in (left, right) if isinstance(kind, Lanes)), None)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*_vectors(context, builder, signature, values), flags=_MAY_FUSE)

    for kinds in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(operation, *kinds)(generate)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vectors = builder.bitcast(data, context.get_value_type(Lanes(array_type.dtype)).as_pointer())
    return builder.gep(vectors, [index])


def _call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    vector = values[-1].type
    suffix = f"v{vector.count}f{64 if isinstance(vector.element, ir.DoubleType) else 32}"
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}"), values, **options)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Vector number ``index`` of a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values), align=1)

    return Lanes(array.dtype)(array, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, *values[:2]), align=1)

    return types.none(array, types.intp, vector), generate


@intrinsic
def full(typing: Any, like: Any, number: Any) -> Any:
    """``number`` in every lane, in the precision of the array or vector ``like``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _vectors(context, builder, signature.replace(args=signature.args[1:]), values[1:])[0]

    return Lanes(like.dtype)(like, number), generate


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = values[0].type.element
        return _call(builder, "vector.reduce.fadd", number, number(0), *values, fastmath=("reassoc",))

    return vector.dtype(vector), generate


@intrinsic
def multiply_add(typing: Any, vector: Any, factor: Any, term: Any) -> Any:
    """One instruction, where LLVM would rather compute a product once and use it twice."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, "fmuladd", values[0].type, *_vectors(context, builder, signature, values))

    return vector(vector, factor, term), generate


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, "sqrt", values[0].type, *values)

    return vector(vector), generate


def _by_register(builder: Any, instruction: str, vector: Any, arguments: Callable[[Any], list[Any]]) -> Any:
    """An AVX-512 instruction on each of a vector's four registers. ``arguments`` makes its operands from one."""

    def lanes(first: Any, second: Any, start: int, count: int) -> Any:
        numbers = ir.Constant(ir.VectorType(_INDEX, count), list(range(start, start + count)))
        return builder.shuffle_vector(first, second, numbers)

    def call(register: Any) -> Any:
        operands = arguments(register)
        kind = ir.FunctionType(register.type, [operand.type for operand in operands])
        name = f"llvm.x86.avx512.{instruction}.512"
        return builder.call(get_or_insert_function(builder.module, kind, name), operands)

    size = vector.type.count // 4
    a, b, c, d = (call(lanes(vector, vector, number * size, size)) for number in range(4))
    return lanes(lanes(a, b, 0, 2 * size), lanes(c, d, 0, 2 * size), 0, 4 * size)


@intrinsic
def rough_inverse_root(typing: Any, vector: Any) -> Any:
    """``1 / sqrt`` to 14 bits, on AVX-512."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, every_lane = "rsqrt14.pd" if vector.dtype.bitwidth == 64 else "rsqrt14.ps", ir.IntType(vector.count // 4)
        return _by_register(builder, name, values[0], lambda register: [register, register, every_lane(-1)])

    return vector(vector), generate


@intrinsic
def if_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, ``then if left < right else otherwise``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, second, *choices = _vectors(context, builder, signature, values)
        return builder.select(builder.fcmp_ordered("<", first, second), *choices)

    return (left if isinstance(left, Lanes) else right)(left, right, then, otherwise), generate


@intrinsic
def any_less(typing: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        mask = builder.bitcast(builder.fcmp_ordered("<", *values), ir.IntType(left.count))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(left, right), generate


def _as_integers(builder: Any, vector: Any, lanes: Lanes) -> Any:
    return builder.bitcast(vector, ir.VectorType(ir.IntType(lanes.dtype.bitwidth), lanes.count))


def power_steps(lanes: Lanes) -> int:
    """Into how many steps ``power_of_two`` divides a doubling: as many as one instruction can look up."""
    return lanes.count // 2 if HAS_AVX512 else 1


@intrinsic
def power_of_two(typing: Any, vector: Any) -> Any:
    """``2 ** (n / power_steps - bias)``, for the whole number ``n`` that stands in the lowest bits of ``vector``."""
    steps, name, whole = power_steps(vector), vector.dtype.name, f"int{vector.dtype.bitwidth}"
    shift = int(np.finfo(name).nmant) - steps.bit_length() + 1
    # Shifted into the exponent, n gives the right value at whole powers and straight lines between them.
    shares = np.arange(steps) / steps
    sags = ((2**shares).astype(name).view(whole) - (1 + shares).astype(name).view(whole)).tolist()

    def tables_around(register: Any) -> list[Any]:
        return [
            ir.Constant(register.type, sags[: steps // 2]),
            register,
            ir.Constant(register.type, sags[steps // 2 :]),
        ]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = _as_integers(builder, values[0], vector)
        bits = builder.shl(numbers, ir.Constant(numbers.type, shift))
        if steps > 1:
            look_up = "vpermi2var.q" if vector.dtype.bitwidth == 64 else "vpermi2var.d"
            bits = builder.add(bits, _by_register(builder, look_up, numbers, tables_around))
        return builder.bitcast(bits, values[0].type)

    return vector(vector), generate


@intrinsic
def biased_exponent(typing: Any, vector: Any) -> Any:
    """The exponent field of positive numbers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = _as_integers(builder, values[0], vector)
        field = builder.lshr(bits, ir.Constant(bits.type, int(np.finfo(vector.dtype.name).nmant)))
        narrow = field if vector.dtype.bitwidth == 32 else builder.trunc(field, ir.VectorType(_INDEX, vector.count))
        return builder.sitofp(narrow, values[0].type)

    return vector(vector), generate
