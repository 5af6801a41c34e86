"""Vectors and raw pointers for Numba, as portable LLVM IR.

A vector has any number of lanes: LLVM splits it into whatever registers the processor has.
Operators work lane by lane, and a scalar on the right stands for a vector full of it. Wherever a
function takes ``memory``, a C-contiguous array or a pointer will do, indexed by element.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)

with_literals = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class Emitter:
    """An intrinsic's arguments and the builder, with the steps that most intrinsics share."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.values = context, builder, values
        self.types, self.result = signature.args, signature.return_type

    def scalar(self, argument: int, dtype: Any = types.int64) -> Any:
        return self.context.cast(self.builder, self.values[argument], self.types[argument], dtype)

    def vector(self, argument: int, wanted: Vector) -> Any:
        if isinstance(self.types[argument], Vector):
            return self.values[argument]
        blank = ir.Constant(self.context.get_value_type(wanted), ir.Undefined)
        first = self.builder.insert_element(blank, self.scalar(argument, wanted.dtype), I32(0))
        return self.shuffle(first, first, [0] * wanted.lanes)

    def base(self, memory: int) -> Any:
        kind, value = self.types[memory], self.values[memory]
        if isinstance(kind, types.Array):
            return self.context.make_array(kind)(self.context, self.builder, value).data
        return value

    def address(self, memory: int, index: Any) -> Any:
        return self.builder.gep(self.base(memory), [index])

    def load(self, memory: int, index: Any, lanes: int) -> Any:
        element = self.context.get_data_type(self.types[memory].dtype)
        wide = ir.VectorType(element, lanes).as_pointer()
        return self.builder.load(self.builder.bitcast(self.address(memory, index), wide), align=1)

    def store(self, memory: int, index: Any, vector: Any) -> None:
        target = self.builder.bitcast(self.address(memory, index), vector.type.as_pointer())
        self.builder.store(vector, target, align=1)

    def shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        picks = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return self.builder.shuffle_vector(first, second, picks)

    def call(self, name: str, result: Any, arguments: list[Any]) -> Any:
        shape = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, shape, name)
        return self.builder.call(function, arguments)

    def compare(self, symbol: str, dtype: Any, left: Any, right: Any) -> Any:
        if isinstance(dtype, types.Float):
            return self.builder.fcmp_ordered(symbol, left, right)
        compare = self.builder.icmp_signed if dtype.signed else self.builder.icmp_unsigned
        return compare(symbol, left, right)


def emit(body: Callable[[Emitter], Any]) -> Callable[..., Any]:
    """Turn a function of an `Emitter` into Numba's code generator."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = body(Emitter(context, builder, signature, values))
        return context.get_dummy_value() if result is None else result

    return generate


def has_feature(e: Emitter, name: str) -> bool:
    """Whether the processor that is being compiled for has an extension."""
    return f"+{name}" in e.context.codegen().magic_tuple()[2].split(",")


# Memory


@intrinsic
def pointer(_: Any, memory: Any, index: Any) -> Any:
    """Point at an element. Unlike an array, a pointer spends nothing on negative indices."""
    return types.CPointer(memory.dtype)(memory, index), emit(lambda e: e.address(0, e.scalar(1)))


@with_literals
def load(_: Any, memory: Any, index: Any, lanes: Any) -> Any:
    vector = Vector(memory.dtype, lanes.literal_value)
    return vector(memory, index, lanes), emit(lambda e: e.load(0, e.scalar(1), vector.lanes))


@intrinsic
def load_line(_: Any, memory: Any, index: Any) -> Any:
    """Load as many lanes as fill a cache line."""
    vector = Vector(memory.dtype, 512 // memory.dtype.bitwidth)
    return vector(memory, index), emit(lambda e: e.load(0, e.scalar(1), vector.lanes))


@intrinsic
def load_like(_: Any, memory: Any, index: Any, like: Any) -> Any:
    return like(memory, index, like), emit(lambda e: e.load(0, e.scalar(1), like.lanes))


@intrinsic
def store(_: Any, memory: Any, index: Any, vector: Any) -> Any:
    if vector.dtype != memory.dtype:
        return None
    return types.void(memory, index, vector), emit(lambda e: e.store(0, e.scalar(1), e.values[2]))


@intrinsic
def gather(_: Any, memory: Any, indices: Any) -> Any:
    """Load ``memory[i]`` for each lane's index ``i``, which must be below 2**31."""
    vector = Vector(memory.dtype, indices.lanes)

    def body(e: Emitter) -> Any:
        n, wide = vector.lanes, e.context.get_value_type(vector)
        addresses = e.address(0, I32(0))  # LLVM takes a vector of indices, but llvmlite does not.
        addresses.indices, addresses.type = [e.values[1]], ir.VectorType(addresses.type, n)
        every_lane = ir.Constant(ir.VectorType(I1, n), [1] * n)
        arguments = [addresses, I32(wide.element.get_abi_size(e.context.target_data)), every_lane]
        name = f"llvm.masked.gather.v{n}{wide.element.intrinsic_name}.v{n}p0"
        return e.call(name, wide, [*arguments, ir.Constant(wide, None)])

    return vector(memory, indices), emit(body)


@intrinsic
def prefetch(_: Any, memory: Any, index: Any) -> Any:
    """Ask for a cache line ahead of its use. An address out of bounds is harmless."""

    def body(e: Emitter) -> None:
        address = e.builder.bitcast(e.address(0, e.scalar(1)), cgutils.voidptr_t)
        e.call("llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(2), I32(1)])

    return types.void(memory, index), emit(body)


@with_literals
def transpose(
    _: Any, source: Any, source_stride: Any, target: Any, target_stride: Any, size: Any
) -> Any:
    """Copy a square of ``size`` rows (a power of two), turning rows into columns."""
    n = size.literal_value

    def body(e: Emitter) -> None:
        rows = [e.load(0, e.builder.mul(e.scalar(1), I64(row)), n) for row in range(n)]
        step = 1
        while step < n:  # Swap the off-diagonal blocks of side `step`.
            upper = [n + lane - step if lane & step else lane for lane in range(n)]
            lower = [n + lane if lane & step else lane + step for lane in range(n)]
            for row in (row for row in range(n) if not row & step):
                pair = rows[row], rows[row + step]
                rows[row], rows[row + step] = e.shuffle(*pair, upper), e.shuffle(*pair, lower)
            step *= 2
        for row in range(n):
            e.store(2, e.builder.mul(e.scalar(3), I64(row)), rows[row])

    return types.void(source, source_stride, target, target_stride, size), emit(body)


# Making and converting vectors


@with_literals
def full(_: Any, lanes: Any, value: Any, dtype: Any) -> Any:
    vector = Vector(dtype.dtype, lanes.literal_value)
    return vector(lanes, value, dtype), emit(lambda e: e.vector(1, vector))


@intrinsic
def spread(_: Any, value: Any, like: Any) -> Any:
    """Fill a vector of the same type as ``like``."""
    return like(value, like), emit(lambda e: e.vector(0, like))


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert each lane as C would. A float must fit the integer that it becomes."""
    old, new = vector.dtype, dtype.dtype

    def body(e: Emitter) -> Any:
        if isinstance(old, types.Float) and isinstance(new, types.Float):
            step = "fpext" if new.bitwidth > old.bitwidth else "fptrunc"
        elif isinstance(old, types.Float):
            step = "fptosi"
        elif isinstance(new, types.Float):
            step = "sitofp" if getattr(old, "signed", False) else "uitofp"
        elif new.bitwidth < getattr(old, "bitwidth", 1):
            step = "trunc"
        else:
            step = "sext" if getattr(old, "signed", False) else "zext"
        return getattr(e.builder, step)(e.values[0], e.context.get_value_type(e.result))

    return Vector(new, vector.lanes)(vector, dtype), emit(body)


@intrinsic
def view(_: Any, vector: Any, dtype: Any) -> Any:
    """Read a vector's bits as another type."""
    result = Vector(dtype.dtype, vector.lanes * vector.dtype.bitwidth // dtype.dtype.bitwidth)
    return result(vector, dtype), emit(
        lambda e: e.builder.bitcast(e.values[0], e.context.get_value_type(result))
    )


@intrinsic
def to_bits(_: Any, mask: Any) -> Any:
    """Pack a mask of up to 64 lanes into a word, lane 0 lowest."""
    return types.uint64(mask), emit(
        lambda e: e.builder.zext(e.builder.bitcast(e.values[0], ir.IntType(mask.lanes)), I64)
    )


@intrinsic
def from_bits(_: Any, word: Any) -> Any:
    """Spread a word over a mask of 64 lanes."""
    return Vector(types.boolean, 64)(types.uint64), emit(
        lambda e: e.builder.bitcast(e.values[0], ir.VectorType(I1, 64))
    )


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    return types.int64(types.uint64), emit(lambda e: e.builder.ctpop(e.values[0]))


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The position of the lowest set bit, or 64."""
    return types.int64(types.uint64), emit(lambda e: e.builder.cttz(e.values[0], I1(0)))


# Lane by lane


@intrinsic
def select(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else otherwise
    return vector(mask, chosen, otherwise), emit(
        lambda e: e.builder.select(e.values[0], e.vector(1, vector), e.vector(2, vector))
    )


def _float_call(e: Emitter, name: str, n_arguments: int) -> Any:
    vector = e.types[0]
    arguments = [e.vector(index, vector) for index in range(n_arguments)]
    suffix = f"v{vector.lanes}f{vector.dtype.bitwidth}"
    return e.call(f"llvm.{name}.{suffix}", arguments[0].type, arguments)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Rounded once on processors that can, and twice on others."""
    return left(left, right, addend), emit(lambda e: _float_call(e, "fmuladd", 3))


@intrinsic
def nearest_whole(_: Any, vector: Any) -> Any:
    return vector(vector), emit(lambda e: _float_call(e, "rint", 1))


@intrinsic
def ceiling(_: Any, vector: Any) -> Any:
    return vector(vector), emit(lambda e: _float_call(e, "ceil", 1))


@intrinsic
def power_of_two(_: Any, exponents: Any) -> Any:
    """The exponents are whole floats, within the range of normal numbers."""
    width = exponents.dtype.bitwidth
    fraction_bits, bias = (23, 127) if width == 32 else (52, 1023)

    def body(e: Emitter) -> Any:
        floats, words = e.values[0].type, ir.VectorType(ir.IntType(width), exponents.lanes)
        # Adding a large power of two leaves the biased exponent in the lowest bits.
        lifted = e.builder.fadd(e.values[0], floats([2.0**fraction_bits + bias] * floats.count))
        bits = e.builder.shl(e.builder.bitcast(lifted, words), words([fraction_bits] * words.count))
        return e.builder.bitcast(bits, floats)

    return exponents(exponents), emit(body)


@intrinsic
def magnitude(_: Any, vector: Any) -> Any:
    return vector(vector), emit(lambda e: _float_call(e, "fabs", 1))


@intrinsic
def count_lane_bits(_: Any, vector: Any) -> Any:
    name = f"llvm.ctpop.v{vector.lanes}i{vector.dtype.bitwidth}"
    return vector(vector), emit(lambda e: e.call(name, e.values[0].type, [e.values[0]]))


@intrinsic
def least_lane(_: Any, vector: Any) -> Any:
    """The smallest of a vector's signed integers."""
    name = f"llvm.vector.reduce.smin.v{vector.lanes}i{vector.dtype.bitwidth}"
    return vector.dtype(vector), emit(lambda e: e.call(name, e.values[0].type.element, e.values))


@intrinsic
def greatest_lane(_: Any, vector: Any) -> Any:
    """The largest of a vector's floats, none of which is NaN."""

    def body(e: Emitter) -> Any:
        lanes, n = e.values[0], vector.lanes
        while n := n // 2:
            low, high = (e.shuffle(lanes, lanes, [*range(i, i + n)]) for i in (0, n))
            lanes = e.builder.select(e.compare(">", vector.dtype, low, high), low, high)
        return e.builder.extract_element(lanes, I32(0))

    return vector.dtype(vector), emit(body)


def _extreme(symbol: str) -> Any:
    @intrinsic
    def extreme(_: Any, left: Any, right: Any) -> Any:
        def body(e: Emitter) -> Any:
            pair = e.values[0], e.vector(1, left)
            return e.builder.select(e.compare(symbol, left.dtype, *pair), *pair)

        return left(left, right), emit(body)

    return extreme


# Where the left lane is NaN, both give the right one.
minimum, maximum = _extreme("<"), _extreme(">")


def _define_operator(function: Any, on_integers: str, on_floats: str | None = None) -> None:
    """Teach Numba an operator, given the builder's method for it or the comparison's symbol."""
    compares = not on_integers.isidentifier()

    @type_callable(function)
    def _typing(_: Any) -> Any:
        def typer(left: Any, right: Any) -> Any:
            if isinstance(left, Vector) and (left == right or isinstance(right, types.Number)):
                return Vector(types.boolean, left.lanes) if compares else left
            return None

        return typer

    def body(e: Emitter) -> Any:
        dtype, pair = e.types[0].dtype, (e.values[0], e.vector(1, e.types[0]))
        if compares:
            return e.compare(on_integers, dtype, *pair)
        step = on_floats if isinstance(dtype, types.Float) else on_integers
        return getattr(e.builder, "ashr" if step == "lshr" and dtype.signed else str(step))(*pair)

    for right in (Vector, types.Number):
        lower_builtin(function, Vector, right)(emit(body))


_define_operator(operator.add, "add", "fadd")
_define_operator(operator.sub, "sub", "fsub")
_define_operator(operator.mul, "mul", "fmul")
_define_operator(operator.truediv, "sdiv", "fdiv")
_define_operator(operator.and_, "and_")
_define_operator(operator.or_, "or_")
_define_operator(operator.xor, "xor")
_define_operator(operator.lshift, "shl")
_define_operator(operator.rshift, "lshr")
_define_operator(operator.lt, "<")
_define_operator(operator.le, "<=")
_define_operator(operator.gt, ">")
_define_operator(operator.ge, ">=")
_define_operator(operator.eq, "==")
