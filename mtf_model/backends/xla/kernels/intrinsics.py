"""Gives Numba pointers and SIMD vectors, as single LLVM instructions.

A pointer has `p[n]` and `p + n`. A vector has arithmetic and `<`, with a vector or a number on the
right. `add_products` and `pause` are the only functions that differ between instruction sets.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

from mtf_model.backends.xla.kernels.processor import (
    HAS_VNNI,
    IS_X86,
    LANES,
    SUMS_PAIRS_IN_INT16,
    has,
)

Pointer: TypeAlias = Any
Vector: TypeAlias = Any
_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}

# Unlike `numba.njit`, these compile a function once, and not for each constant that it is given.
compiled = register_jitable(**_OPTIONS)
# LLVM copies such a function into each caller. There its constant arguments unroll its loops, and
# its `local` arrays become registers.
inlined = register_jitable(forceinline=True, **_OPTIONS)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        lane = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, LANES))


def instruction(result: Any = types.void) -> Callable[[Callable[..., Any]], Any]:
    """Makes a function for kernels out of `emit(builder, *values)`, which writes its LLVM code.

    `result` is the Numba type that it returns, or a function from the arguments' types to that.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            value = emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))
            return context.get_dummy_value() if result is types.void else value

        def typed(_: Any, *given: Any) -> Any:
            kind = result if isinstance(result, types.Type) else result(*given)
            return kind(types.StarArgTuple.from_types(given)), generate

        return intrinsic(typed)

    return decorate


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


# Pointers


def _pointer_to(dtype: Any, element: Any) -> Any:
    def emit(builder: Any, place: Any) -> Any:
        convert = builder.inttoptr if place.type == _I64 else builder.bitcast
        return convert(place, element.as_pointer())

    return instruction(types.CPointer(dtype))(emit)


# Each takes an address or another pointer.
floats_at = _pointer_to(types.float32, ir.FloatType())
bytes_at = _pointer_to(types.uint8, _I8)
ints_at = _pointer_to(types.int32, _I32)
longs_at = _pointer_to(types.int64, _I64)


@instruction(types.int64)
def address_of(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, _I64)


@intrinsic(prefer_literal=True)
def local(_: Any, value: Any, count: Any) -> Any:
    """Returns an array on the stack with `count` copies of a value. `count` must be a constant."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        array = cgutils.alloca_once(builder, arguments[0].type, count.literal_value)
        for n in range(count.literal_value):
            builder.store(arguments[0], builder.gep(array, [_I64(n)]))
        return array

    return types.CPointer(types.unliteral(value))(types.unliteral(value), count), generate


@instruction()
def copy(builder: Any, to: Any, source: Any, count: Any) -> None:
    """Copies `count` bytes."""
    cgutils.raw_memcpy(builder, to, source, count, 1)


@instruction()
def clear(builder: Any, pointer: Any, count: Any) -> None:
    """Sets `count` bytes to 0."""
    cgutils.memset(builder, pointer, count, 0)


@instruction()
def prefetch(builder: Any, pointer: Any) -> None:
    """Starts to fetch a line of memory into the L2 cache. Any address is harmless."""
    place = builder.bitcast(pointer, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(2), _I32(1))


# Threads and other code


@instruction(types.int64)
def atomic_add(builder: Any, pointer: Any, amount: Any) -> Any:
    """Returns the value from before."""
    return builder.atomic_rmw("add", pointer, amount, "seq_cst")


@instruction(types.int64)
def atomic_read(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "seq_cst", 8)


@instruction()
def pause(builder: Any) -> None:
    """Tells the processor that this thread is only waiting."""
    if IS_X86:
        _call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.int64)
def call(builder: Any, address: Any, *values: Any) -> Any:
    """Calls a function in the platform's convention, whose arguments and result have 64 bits."""
    kind = ir.FunctionType(_I64, [value.type for value in values])
    return builder.call(builder.inttoptr(address, kind.as_pointer()), values)


# Vectors


def _like(first: Any, *_: Any) -> Any:
    return first


def _shuffled(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _spread(builder: Any, number: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, _I32(0))
    return _shuffled(builder, vector, vector, [0] * LANES)


def _recast(dtype: Any, lane: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        is_vector = isinstance(value.type, ir.VectorType)
        return builder.bitcast(value, ir.VectorType(lane, LANES) if is_vector else lane)

    return instruction(lambda x: _VectorType(dtype) if isinstance(x, _VectorType) else dtype)(emit)


# A vector with a number in every lane.
spread = instruction(_VectorType)(_spread)
# These two keep the bits of a vector or of a 32-bit number.
as_floats, as_ints = _recast(types.float32, ir.FloatType()), _recast(types.int32, _I32)


@instruction(_VectorType(types.float32))
def to_floats(builder: Any, ints: Any) -> Any:
    return builder.sitofp(ints, ir.VectorType(ir.FloatType(), LANES))


@instruction(lambda pointer: _VectorType(pointer.dtype))
def load(builder: Any, pointer: Any) -> Any:
    kind = ir.VectorType(pointer.type.pointee, LANES)
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4)


@instruction(_VectorType(types.float32))
def load_bfloat16(builder: Any, pointer: Any) -> Any:
    """A bfloat16 is the upper half of a float32."""
    shorts, ints = (ir.VectorType(lane, LANES) for lane in (_I16, _I32))
    halves = builder.load(builder.bitcast(pointer, shorts.as_pointer()), align=2)
    words = builder.shl(builder.zext(halves, ints), ints(16))
    return builder.bitcast(words, ir.VectorType(ir.FloatType(), LANES))


@instruction()
def store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)


@instruction(lambda _, a, b: a)
def where(builder: Any, condition: Any, a: Any, b: Any) -> Any:
    return builder.select(condition, a, b)


@instruction(types.boolean)
def is_any(builder: Any, condition: Any) -> Any:
    bits = ir.IntType(LANES)
    return builder.icmp_signed("!=", builder.bitcast(condition, bits), bits(0))


@instruction(types.boolean)
def is_all(builder: Any, condition: Any) -> Any:
    bits = ir.IntType(LANES)
    return builder.icmp_signed("==", builder.bitcast(condition, bits), bits(-1))


@instruction(_like)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", a.type, a, b, c)


@instruction(_like)
def pair_sums(builder: Any, a: Any, b: Any) -> Any:
    """Returns the sums of neighbouring lanes: first a's, then b's."""
    return builder.fadd(*(_shuffled(builder, a, b, range(n, 2 * LANES, 2)) for n in (0, 1)))


@instruction(types.float32)
def lane_sum(builder: Any, vector: Any) -> Any:
    """Adds one half to the other, over and over, so rotating the lanes would change no bit."""
    while half := vector.type.count // 2:
        parts = (_shuffled(builder, vector, vector, range(n, n + half)) for n in (0, half))
        vector = builder.fadd(*parts)
    return builder.extract_element(vector, _I32(0))


@instruction(types.float32)
def lane_max(builder: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return _call(builder, name, ir.FloatType(), vector)


@instruction(_like)
def add_products(builder: Any, sums: Any, row: Any, weights: Any) -> Any:
    """Adds four products of int8s to each lane. Those of `row` have ROW_OFFSET added."""
    octets, bits = ir.VectorType(_I8, 4 * LANES), 32 * LANES
    x, w = builder.bitcast(row, octets), builder.bitcast(weights, octets)
    if HAS_VNNI:
        return _call(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", sums.type, sums, x, w)
    if has("dotprod"):
        return _call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, x, w)
    if not SUMS_PAIRS_IN_INT16:
        wide = builder.mul(*(builder.sext(each, ir.VectorType(_I32, 4 * LANES)) for each in (x, w)))
        for n in range(4):
            sums = builder.add(sums, _shuffled(builder, wide, wide, range(n, 4 * LANES, 4)))
        return sums
    shorts = ir.VectorType(_I16, 2 * LANES)
    if LANES == 16:
        to_pairs, to_fours = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"
    else:
        to_pairs, to_fours = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"
    pairs = _call(builder, to_pairs, shorts, x, w)
    return builder.add(sums, _call(builder, to_fours, sums.type, pairs, shorts(1)))


def _define(operation: Any, on_floats: str, on_ints: str) -> None:
    """Gives vectors an operator, by the names of the builder's methods."""
    comparison = ["<"] if operation is operator.lt else []

    @type_callable(operation)
    def result(_: Any) -> Any:
        def of(a: Any, b: Any) -> Any:
            if isinstance(a, _VectorType):
                return _VectorType(types.boolean) if comparison else a
            return a if isinstance(a, types.CPointer) and on_ints == "add" else None

        return of

    @lower_builtin(operation, _VectorType, types.Any)
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (left, right), (a, b) = signature.args, arguments
        if not isinstance(right, _VectorType):
            b = _spread(builder, context.cast(builder, b, right, left.dtype))
        method = on_floats if left.dtype == types.float32 else on_ints
        return getattr(builder, method)(*comparison, a, b)


for _operation, *_methods in [
    (operator.add, "fadd", "add"),
    (operator.iadd, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", ""),
    (operator.and_, "", "and_"),
    (operator.lshift, "", "shl"),
    (operator.lt, "fcmp_ordered", "icmp_signed"),
]:
    _define(_operation, *_methods)


@lower_builtin(operator.add, types.CPointer, types.Integer)
@lower_builtin(operator.iadd, types.CPointer, types.Integer)
def _advanced(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
    return builder.gep(arguments[0], [arguments[1]])
