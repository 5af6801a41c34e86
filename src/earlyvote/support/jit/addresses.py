"""Raw addresses in compiled code: typed views of them, and calls through them.

An address is a plain 64-bit integer. Nothing here checks it.
"""

from llvmlite import ir
from numba import types
from numba.core.typing import Context
from numba.extending import intrinsic

from earlyvote.support.jit.simd import I64, Definition, Emitter, emit


@intrinsic
def memory_at(_: Context, address: types.Integer, dtype: types.DTypeSpec) -> Definition:
    """Return a pointer to the elements of ``dtype`` at an aligned address."""
    result = types.CPointer(dtype.dtype)
    return result(address, dtype), emit(
        lambda e: e.builder.inttoptr(e.scalar(0), e.context.get_value_type(result))
    )


@intrinsic
def record_at(
    _: Context, address: types.Integer, index: types.Integer, dtype: types.DTypeSpec
) -> Definition:
    """Return a view of one record in the array at an address. Its fields can be assigned."""

    def body(e: Emitter) -> ir.Value:
        start = e.builder.add(e.scalar(0), e.builder.mul(e.scalar(1), I64(dtype.dtype.size)))
        return e.builder.inttoptr(start, e.context.get_value_type(dtype.dtype))

    return dtype.dtype(address, index, dtype), emit(body)


@intrinsic
def call_at(
    _: Context, address: types.Integer, first: types.Number, second: types.Number
) -> Definition:
    """Call the C function at an address. Both arguments and the result have ``first``'s type."""
    kind = types.unliteral(first)

    def body(e: Emitter) -> ir.Value:
        value = e.context.get_value_type(kind)
        shape = ir.FunctionType(value, [value, value])
        function = e.builder.inttoptr(e.scalar(0), shape.as_pointer())
        return e.builder.call(function, [e.scalar(1, kind), e.scalar(2, kind)])

    return kind(address, kind, second), emit(body)
