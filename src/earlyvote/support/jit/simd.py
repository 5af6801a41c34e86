"""SIMD vectors and raw pointers for Numba, as portable LLVM IR.

A vector can have any number of lanes, and LLVM splits it over the registers that the processor has.
Operators work lane by lane, and a scalar right operand is broadcast. A ``memory`` argument is a
C-contiguous array or a pointer, and is indexed by element.

An intrinsic runs while its caller is being compiled. So its parameters are the Numba *types* of the
arguments, and it returns a signature and a function that emits the code.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from earlyvote.support.jit.internals import target_has_feature

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)

Memory: TypeAlias = types.Array | types.CPointer
CodeGenerator: TypeAlias = Callable[
    [BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value
]
Definition: TypeAlias = tuple[Signature, CodeGenerator]

with_literals = intrinsic(prefer_literal=True)


class Vector(types.Type):
    """Numba's type for ``lanes`` values of one ``dtype``. Its values are annotated `Lanes`."""

    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class Emitter:
    """An intrinsic's arguments and IR builder, with methods for the operations that most need."""

    def __init__(
        self,
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> None:
        self.context, self.builder, self.values = context, builder, values
        self.types, self.result = signature.args, signature.return_type

    def scalar(self, argument: int, dtype: types.Type = types.int64) -> ir.Value:
        return self.context.cast(self.builder, self.values[argument], self.types[argument], dtype)

    def vector(self, argument: int, wanted: Vector) -> ir.Value:
        if isinstance(self.types[argument], Vector):
            return self.values[argument]
        blank = ir.Constant(self.context.get_value_type(wanted), ir.Undefined)
        first = self.builder.insert_element(blank, self.scalar(argument, wanted.dtype), I32(0))
        return self.shuffle(first, first, [0] * wanted.lanes)

    def base(self, memory: int) -> ir.Value:
        kind, value = self.types[memory], self.values[memory]
        if isinstance(kind, types.Array):
            return self.context.make_array(kind)(self.context, self.builder, value).data
        return value

    def address(self, memory: int, index: ir.Value) -> ir.Value:
        return self.builder.gep(self.base(memory), [index])

    def load(self, memory: int, index: ir.Value, lanes: int) -> ir.Value:
        element = self.context.get_data_type(self.types[memory].dtype)
        wide = ir.VectorType(element, lanes).as_pointer()
        return self.builder.load(self.builder.bitcast(self.address(memory, index), wide), align=1)

    def store(self, memory: int, index: ir.Value, vector: ir.Value) -> None:
        target = self.builder.bitcast(self.address(memory, index), vector.type.as_pointer())
        self.builder.store(vector, target, align=1)

    def shuffle(self, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
        picks = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        return self.builder.shuffle_vector(first, second, picks)

    def call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        shape = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, shape, name)
        return self.builder.call(function, arguments)

    def compare(self, symbol: str, dtype: types.Type, left: ir.Value, right: ir.Value) -> ir.Value:
        if isinstance(dtype, types.Float):
            return self.builder.fcmp_ordered(symbol, left, right)
        compare = self.builder.icmp_signed if dtype.signed else self.builder.icmp_unsigned
        return compare(symbol, left, right)


def emit(body: Callable[[Emitter], ir.Value | None]) -> CodeGenerator:
    """Turn a function of an `Emitter` into Numba's code generator."""

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        result = body(Emitter(context, builder, signature, values))
        return context.get_dummy_value() if result is None else result

    return generate


def has_feature(e: Emitter, name: str) -> bool:
    """Whether the target processor has a CPU extension."""
    return target_has_feature(e.context, name)


# Memory


@intrinsic
def pointer(_: Context, memory: Memory, index: types.Integer) -> Definition:
    """Return a pointer to an element. Unlike an array, it has no check for negative indices."""
    return types.CPointer(memory.dtype)(memory, index), emit(lambda e: e.address(0, e.scalar(1)))


@intrinsic
def read_at(
    _: Context, address: types.Integer, index: types.Integer, dtype: types.DTypeSpec
) -> Definition:
    """Read an element of another library's memory, whose address need not be aligned."""

    def body(e: Emitter) -> ir.Value:
        memory = e.builder.inttoptr(e.scalar(0), e.context.get_data_type(dtype.dtype).as_pointer())
        return e.builder.load(e.builder.gep(memory, [e.scalar(1)]), align=1)

    return dtype.dtype(address, index, dtype), emit(body)


@with_literals
def load(
    _: Context, memory: Memory, index: types.Integer, lanes: types.IntegerLiteral
) -> Definition:
    """Load ``memory[index : index + lanes]``. ``lanes`` must be a constant."""
    vector = Vector(memory.dtype, lanes.literal_value)
    return vector(memory, index, lanes), emit(lambda e: e.load(0, e.scalar(1), vector.lanes))


@intrinsic
def load_line(_: Context, memory: Memory, index: types.Integer) -> Definition:
    """Load as many lanes as fill a cache line."""
    vector = Vector(memory.dtype, 512 // memory.dtype.bitwidth)
    return vector(memory, index), emit(lambda e: e.load(0, e.scalar(1), vector.lanes))


@intrinsic
def load_like(_: Context, memory: Memory, index: types.Integer, like: Vector) -> Definition:
    """Load a vector of the same type as ``like``."""
    return like(memory, index, like), emit(lambda e: e.load(0, e.scalar(1), like.lanes))


@intrinsic
def store(_: Context, memory: Memory, index: types.Integer, vector: Vector) -> Definition | None:
    """Write a vector starting at ``memory[index]``. The two must have the same dtype."""
    if vector.dtype != memory.dtype:
        return None
    return types.void(memory, index, vector), emit(lambda e: e.store(0, e.scalar(1), e.values[2]))


@intrinsic
def gather(_: Context, memory: Memory, indices: Vector) -> Definition:
    """Load ``memory[i]`` for each lane's index ``i``, which must be below 2**31."""
    vector = Vector(memory.dtype, indices.lanes)

    def body(e: Emitter) -> ir.Value:
        n, wide = vector.lanes, e.context.get_value_type(vector)
        addresses = e.address(0, I32(0))  # LLVM takes a vector of indices, but llvmlite does not.
        addresses.indices, addresses.type = [e.values[1]], ir.VectorType(addresses.type, n)
        every_lane = ir.Constant(ir.VectorType(I1, n), [1] * n)
        arguments = [addresses, I32(wide.element.get_abi_size(e.context.target_data)), every_lane]
        name = f"llvm.masked.gather.v{n}{wide.element.intrinsic_name}.v{n}p0"
        return e.call(name, wide, [*arguments, ir.Constant(wide, None)])

    return vector(memory, indices), emit(body)


@intrinsic
def prefetch(_: Context, memory: Memory, index: types.Integer) -> Definition:
    """Prefetch a cache line. An address out of bounds is harmless."""

    def body(e: Emitter) -> None:
        address = e.builder.bitcast(e.address(0, e.scalar(1)), cgutils.voidptr_t)
        e.call("llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(2), I32(1)])

    return types.void(memory, index), emit(body)


@with_literals
def transpose(
    _: Context,
    source: Memory,
    source_stride: types.Integer,
    target: Memory,
    target_stride: types.Integer,
    size: types.IntegerLiteral,
) -> Definition:
    """Copy and transpose a square of ``size`` rows. ``size`` must be a constant power of two."""
    n = size.literal_value

    def body(e: Emitter) -> None:
        rows = [e.load(0, e.builder.mul(e.scalar(1), I64(row)), n) for row in range(n)]
        step = 1
        # Within 128 bits, one instruction interleaves two halves. log n such rounds transpose.
        while step < n and n * source.dtype.bitwidth == 128:
            halves = [[at + lane // 2 + lane % 2 * n for lane in range(n)] for at in (0, n // 2)]
            pairs = zip(rows[: n // 2], rows[n // 2 :], strict=True)
            rows, step = [e.shuffle(*pair, half) for pair in pairs for half in halves], 2 * step
        while step < n:  # Otherwise, swap the off-diagonal blocks of side `step`.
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
def full(
    _: Context, lanes: types.IntegerLiteral, value: types.Number, dtype: types.DTypeSpec
) -> Definition:
    """Make a vector with ``value`` in each of a constant number of ``lanes``."""
    vector = Vector(dtype.dtype, lanes.literal_value)
    return vector(lanes, value, dtype), emit(lambda e: e.vector(1, vector))


@intrinsic
def spread(_: Context, value: types.Number, like: Vector) -> Definition:
    """Broadcast ``value`` to a vector of the same type as ``like``."""
    return like(value, like), emit(lambda e: e.vector(0, like))


@intrinsic
def convert(_: Context, vector: Vector, dtype: types.DTypeSpec) -> Definition:
    """Convert each lane as C would. A float must be within the range of the new integer type."""
    old, new = vector.dtype, dtype.dtype

    def body(e: Emitter) -> ir.Value:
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
def view(_: Context, vector: Vector, dtype: types.DTypeSpec) -> Definition:
    """Reinterpret a vector's bits as another dtype."""
    result = Vector(dtype.dtype, vector.lanes * vector.dtype.bitwidth // dtype.dtype.bitwidth)
    return result(vector, dtype), emit(
        lambda e: e.builder.bitcast(e.values[0], e.context.get_value_type(result))
    )


@intrinsic
def interleave(_: Context, even: Vector, odd: Vector) -> Definition:
    """Return a vector of twice the length, whose lanes come from the two in turn."""
    n = even.lanes
    picks = [lane // 2 + lane % 2 * n for lane in range(2 * n)]
    result = Vector(even.dtype, 2 * n)
    return result(even, even), emit(lambda e: e.shuffle(e.values[0], e.values[1], picks))


@intrinsic
def to_bits(_: Context, mask: Vector) -> Definition:
    """Pack a mask of up to 64 lanes into a word, lane 0 lowest."""
    return types.uint64(mask), emit(
        lambda e: e.builder.zext(e.builder.bitcast(e.values[0], ir.IntType(mask.lanes)), I64)
    )


@intrinsic
def from_bits(_: Context, word: types.Integer) -> Definition:
    """Unpack a word into a mask of 64 lanes."""
    return Vector(types.boolean, 64)(types.uint64), emit(
        lambda e: e.builder.bitcast(e.values[0], ir.VectorType(I1, 64))
    )


@intrinsic
def count_bits(_: Context, word: types.Integer) -> Definition:
    """The number of set bits in a word."""
    return types.int64(types.uint64), emit(lambda e: e.builder.ctpop(e.values[0]))


@intrinsic
def lowest_bit(_: Context, word: types.Integer) -> Definition:
    """The position of the lowest set bit, or 64 if there is none."""
    return types.int64(types.uint64), emit(lambda e: e.builder.cttz(e.values[0], I1(0)))


# Lane by lane


@intrinsic
def select(
    _: Context, mask: Vector, chosen: Vector | types.Number, otherwise: Vector | types.Number
) -> Definition:
    """As ``np.where``. At least one of the two choices must be a vector."""
    vector = chosen if isinstance(chosen, Vector) else otherwise
    return vector(mask, chosen, otherwise), emit(
        lambda e: e.builder.select(e.values[0], e.vector(1, vector), e.vector(2, vector))
    )


def _float_call(e: Emitter, name: str, n_arguments: int) -> ir.Value:
    vector = e.types[0]
    arguments = [e.vector(index, vector) for index in range(n_arguments)]
    suffix = f"v{vector.lanes}f{vector.dtype.bitwidth}"
    return e.call(f"llvm.{name}.{suffix}", arguments[0].type, arguments)


@intrinsic
def multiply_add(
    _: Context, left: Vector, right: Vector | types.Number, addend: Vector | types.Number
) -> Definition:
    """``left * right + addend``, rounded once if the processor has FMA, and twice otherwise."""
    return left(left, right, addend), emit(lambda e: _float_call(e, "fmuladd", 3))


@intrinsic
def nearest_whole(_: Context, vector: Vector) -> Definition:
    """As ``np.rint``: halves go to the even number."""
    return vector(vector), emit(lambda e: _float_call(e, "rint", 1))


@intrinsic
def ceiling(_: Context, vector: Vector) -> Definition:
    return vector(vector), emit(lambda e: _float_call(e, "ceil", 1))


@intrinsic
def power_of_two(_: Context, exponents: Vector) -> Definition:
    """``2 ** exponents``, for whole-number floats. The results must be normal numbers."""
    width = exponents.dtype.bitwidth
    fraction_bits, bias = (23, 127) if width == 32 else (52, 1023)

    def body(e: Emitter) -> ir.Value:
        floats, words = e.values[0].type, ir.VectorType(ir.IntType(width), exponents.lanes)
        # Adding a large power of two leaves the biased exponent in the lowest bits.
        lifted = e.builder.fadd(e.values[0], floats([2.0**fraction_bits + bias] * floats.count))
        bits = e.builder.shl(e.builder.bitcast(lifted, words), words([fraction_bits] * words.count))
        return e.builder.bitcast(bits, floats)

    return exponents(exponents), emit(body)


@intrinsic
def magnitude(_: Context, vector: Vector) -> Definition:
    return vector(vector), emit(lambda e: _float_call(e, "fabs", 1))


@intrinsic
def count_lane_bits(_: Context, vector: Vector) -> Definition:
    """The number of set bits in each lane."""
    name = f"llvm.ctpop.v{vector.lanes}i{vector.dtype.bitwidth}"
    return vector(vector), emit(lambda e: e.call(name, e.values[0].type, [e.values[0]]))


@intrinsic
def any_bit(_: Context, vector: Vector) -> Definition:
    """Whether any of a vector's integers is not 0."""
    name = f"llvm.vector.reduce.or.v{vector.lanes}i{vector.dtype.bitwidth}"

    def body(e: Emitter) -> ir.Value:
        union = e.call(name, e.values[0].type.element, e.values)
        return e.builder.icmp_unsigned("!=", union, union.type(0))

    return types.boolean(vector), emit(body)


@intrinsic
def least_lane(_: Context, vector: Vector) -> Definition:
    """The smallest of a vector's signed integers."""
    name = f"llvm.vector.reduce.smin.v{vector.lanes}i{vector.dtype.bitwidth}"
    return vector.dtype(vector), emit(lambda e: e.call(name, e.values[0].type.element, e.values))


@intrinsic
def greatest_lane(_: Context, vector: Vector) -> Definition:
    """The largest of a vector's floats. None of them may be NaN."""

    def body(e: Emitter) -> ir.Value:
        lanes, n = e.values[0], vector.lanes
        while n := n // 2:
            low, high = (e.shuffle(lanes, lanes, [*range(i, i + n)]) for i in (0, n))
            lanes = e.builder.select(e.compare(">", vector.dtype, low, high), low, high)
        return e.builder.extract_element(lanes, I32(0))

    return vector.dtype(vector), emit(body)


def _extreme(symbol: str) -> Any:
    @intrinsic
    def extreme(_: Context, left: Vector, right: Vector | types.Number) -> Definition:
        def body(e: Emitter) -> ir.Value:
            pair = e.values[0], e.vector(1, left)
            return e.builder.select(e.compare(symbol, left.dtype, *pair), *pair)

        return left(left, right), emit(body)

    return extreme


# Where the left lane is NaN, both return the right lane.
minimum, maximum = _extreme("<"), _extreme(">")


def _define_operator(
    function: Callable[..., object], on_integers: str, on_floats: str | None = None
) -> None:
    """Define an operator on vectors, by the name of its IR builder method or comparison symbol."""
    compares = not on_integers.isidentifier()

    @type_callable(function)
    def _typing(_: Context) -> Callable[[types.Type, types.Type], Vector | None]:
        def typer(left: types.Type, right: types.Type) -> Vector | None:
            if isinstance(left, Vector) and (left == right or isinstance(right, types.Number)):
                return Vector(types.boolean, left.lanes) if compares else left
            return None

        return typer

    def body(e: Emitter) -> ir.Value:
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
