"""Vectors of 16 lanes for kernels, with Python's operators. A scalar beside a vector fills every lane.

LLVM splits them into whatever registers the processor has. Written out like this, a sum has one order, which does not
depend on what an automatic vectoriser makes of the loop around it.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from heddle.core.backends.cpu.compiler import inline
from heddle.core.backends.cpu.primitives import F32, I16, I32, call, primitive, register

LANES = 16
LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # adding it to a small float leaves the nearest integer in the low bits


class Vector(types.Type):
    def __init__(self, lane: Any, element: Any) -> None:
        self.lane = lane
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(f"Vector({lane})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


FLOATS = Vector(types.float32, F32)
WORDS = Vector(types.uint32, I32)
MASK = Vector(types.boolean, ir.IntType(1))
_OF_LANE = {types.float32: FLOATS, types.uint32: WORDS}


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    empty = ir.VectorType(value.type, lanes)(None)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def _as_vectors(builder: Any, *values: Any) -> list[Any]:
    return [value if isinstance(value.type, ir.VectorType) else broadcast(builder, value) for value in values]


def _lanewise(*kinds: Any, result: Any = None) -> Any:
    """The signature of an operation on vectors of one kind, or scalars that stand for them."""
    vector = next((kind for kind in kinds if isinstance(kind, Vector)), None)
    if vector is None:
        return None
    return (result or vector)(*(kind if isinstance(kind, Vector) else vector.lane for kind in kinds))


def _operator(name: str, on_floats: str | None, on_words: str | None, comparison: str | None = None) -> None:
    def lower(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        left, right = _as_vectors(builder, *values)
        emit = getattr(builder, str(on_floats if left.type == FLOATS.llvm else on_words))
        return emit(comparison, left, right) if comparison else emit(left, right)

    def signature(*kinds: Any) -> Any:
        return _lanewise(*kinds, result=MASK if comparison else None)

    patterns = (Vector, Vector), (Vector, types.Number), (types.Number, Vector)
    for spelling in (name, f"i{name}") if name in ("add", "mul") else (name,):
        register(getattr(operator, spelling), signature, lower, *patterns)


_operator("add", "fadd", "add")
_operator("sub", "fsub", "sub")
_operator("mul", "fmul", "mul")
_operator("truediv", "fdiv", None)
_operator("xor", None, "xor")
_operator("lshift", None, "shl")
_operator("rshift", None, "lshr")
for _name, _sign in {"lt": "<", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _operator(_name, "fcmp_ordered", "icmp_unsigned", _sign)


@primitive(lambda value: FLOATS(types.float32) if isinstance(value, types.Float) else WORDS(types.uint32))
def splat(builder: Any, value: Any) -> Any:
    return broadcast(builder, value)


@primitive(lambda: WORDS())
def lane_numbers(builder: Any) -> Any:
    return WORDS.llvm(list(range(LANES)))


@primitive(lambda pointer: _OF_LANE[pointer.dtype](pointer))
def load(builder: Any, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, LANES).as_pointer()), align=4)


@primitive(lambda pointer, vector: types.void(pointer, vector))
def store(builder: Any, pointer: Any, vector: Any) -> None:
    """Through a pointer to shorts or bytes, it stores the low part of each word."""
    if pointer.type.pointee not in (I32, F32):
        vector = builder.trunc(vector, ir.VectorType(pointer.type.pointee, LANES))
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


@primitive(lambda vector, index: vector.lane(vector, types.int32))
def lane(builder: Any, vector: Any, index: Any) -> Any:
    return builder.extract_element(vector, index)


@primitive(lambda x: WORDS(x) if x == FLOATS else types.uint32(types.float32))
def bits_of(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, I32 if x.type == F32 else WORDS.llvm)


@primitive(lambda x: FLOATS(WORDS))
def from_bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, FLOATS.llvm)


@primitive(lambda x: FLOATS(WORDS))
def to_floats(builder: Any, x: Any) -> Any:
    """Convert words below 2**31."""
    return builder.sitofp(x, FLOATS.llvm)


@primitive(lambda x, y: WORDS(WORDS, WORDS))
def pair_products(builder: Any, x: Any, y: Any) -> Any:
    """Each word is two int16, and the result is their dot product."""
    shorts, wide = (ir.VectorType(kind, 2 * LANES) for kind in (I16, I32))
    both = builder.mul(*(builder.sext(builder.bitcast(words, shorts), wide) for words in (x, y)))
    return builder.add(*(builder.shuffle_vector(both, both, WORDS.llvm([*range(at, 2 * LANES, 2)])) for at in (0, 1)))


def _where_signature(mask: Any, yes: Any, no: Any) -> Any:
    branches = _lanewise(yes, no)
    return branches.return_type(mask, *branches.args)


@primitive(_where_signature)
def where(builder: Any, mask: Any, yes: Any, no: Any) -> Any:
    return builder.select(mask, *_as_vectors(builder, yes, no))


@primitive(lambda mask: types.boolean(MASK))
def any_of(builder: Any, mask: Any) -> Any:
    return call(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), mask)


@primitive(_lanewise)
def multiply_add(builder: Any, *terms: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS.llvm, *_as_vectors(builder, *terms))


def _partners(builder: Any, vector: Any, distance: int) -> Any:
    """Swap the lanes that are `distance` apart."""
    return builder.shuffle_vector(vector, vector, WORDS.llvm([index ^ distance for index in range(LANES)]))


@primitive(lambda vector: FLOATS(FLOATS))
def hadamard(builder: Any, vector: Any) -> Any:
    """The Hadamard transform of the lanes, unscaled."""
    for distance in (8, 4, 2, 1):
        signs = FLOATS.llvm([-1.0 if index & distance else 1.0 for index in range(LANES)])
        terms = vector, signs, _partners(builder, vector, distance)
        vector = call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS.llvm, *terms)
    return vector


def _fold(builder: Any, vector: Any, combine: Any) -> Any:
    for distance in (8, 4, 2, 1):
        vector = combine(vector, _partners(builder, vector, distance))
    return builder.extract_element(vector, I32(0))


def _larger(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@primitive(_lanewise)
def larger(builder: Any, x: Any, y: Any) -> Any:
    """The maximum in each lane. Where either is NaN, it is `y`."""
    return _larger(builder, *_as_vectors(builder, x, y))


@primitive(lambda vector: types.float32(FLOATS))
def largest(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, lambda x, y: _larger(builder, x, y))


@primitive(lambda vector: types.float32(FLOATS))
def total(builder: Any, vector: Any) -> Any:
    return _fold(builder, vector, builder.fadd)


@primitive(lambda vector: types.int32(WORDS))
def word_total(builder: Any, vector: Any) -> Any:
    """The sum, which wraps around."""
    return call(builder, f"llvm.vector.reduce.add.v{LANES}i32", I32, vector)


@primitive(lambda x, y: types.float32(FLOATS, FLOATS))
def peak_of(builder: Any, *vectors: Any) -> Any:
    """The largest magnitude in two vectors, or a NaN if they have one."""
    sizes = (builder.and_(builder.bitcast(each, WORDS.llvm), WORDS.llvm([2**31 - 1] * LANES)) for each in vectors)
    both = call(builder, f"llvm.umax.v{LANES}i32", WORDS.llvm, *sizes)
    return builder.bitcast(call(builder, f"llvm.vector.reduce.umax.v{LANES}i32", I32, both), F32)


@inline
def exp2(x: Any) -> Any:
    """2**x for x up to 127, to a relative error near 2e-7. Exactly 1 at 0, and exactly 0 from -127 down."""
    x = larger(-127.0, x)
    shifted = x + (ROUNDER + 127)
    rest = x - (shifted - (ROUNDER + 127))
    power = multiply_add(rest, 0.0013218672, 0.0096716979)
    power = multiply_add(power, rest, 0.05550893)
    power = multiply_add(power, rest, 0.24022238)
    power = multiply_add(power, rest, 0.69314686)
    return multiply_add(power, rest, 1.0) * from_bits(bits_of(shifted) << 23)


@inline
def magnitude(x: Any) -> Any:
    return larger(x, x * -1.0)


@inline
def joined(low: Any, high: Any) -> Any:
    """The low halves of two words, as one."""
    return (low << 16 >> 16) + (high << 16)
