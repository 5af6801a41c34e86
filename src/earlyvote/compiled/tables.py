"""Looking lanes up in a small table that registers can hold, which only AVX-512 can do."""

from llvmlite import ir
from numba import types
from numba.core.typing import Context

from earlyvote.compiled.simd import (
    I64,
    Definition,
    Emitter,
    Memory,
    Vector,
    emit,
    has_feature,
    with_literals,
)


@with_literals
def has_extension(_: Context, name: types.StringLiteral) -> Definition:
    """Whether the processor has it. This is a constant, so the other branch is compiled out."""
    return types.boolean(name), emit(
        lambda e: ir.IntType(1)(int(has_feature(e, name.literal_value)))
    )


def permute(e: Emitter, lines: list[ir.Value], indices: ir.Value) -> ir.Value:
    """Pick floats from 2, 4, 8... full ``lines``. ``indices`` fill one line too."""
    lanes = indices.type.count
    if len(lines) == 2:
        name = f"llvm.x86.avx512.vpermi2var.p{'s' if lanes == 16 else 'd'}.512"
        return e.call(name, lines[0].type, [lines[0], indices, lines[1]])
    half = len(lines) // 2
    bit = e.builder.and_(indices, indices.type([half * lanes] * lanes))
    is_upper = e.builder.icmp_unsigned("!=", bit, indices.type(None))
    halves = permute(e, lines[half:], indices), permute(e, lines[:half], indices)
    return e.builder.select(is_upper, *halves)


@with_literals
def pick(_: Context, table: Memory, indices: Vector, size: types.IntegerLiteral) -> Definition:
    """Give ``table[indices]``, of ``size`` floats: 32, 64 or 128. Call it only with AVX-512."""
    result, width = Vector(table.dtype, indices.lanes), table.dtype.bitwidth
    lanes = 512 // width

    def body(e: Emitter) -> ir.Value:
        if not has_feature(e, "avx512f"):
            return e.context.get_value_type(result)(None)
        lines = [e.load(0, I64(first), lanes) for first in range(0, size.literal_value, lanes)]
        wide, parts = ir.VectorType(ir.IntType(width), lanes), []
        for first in range(0, indices.lanes, lanes):
            own = e.shuffle(e.values[1], e.values[1], list(range(first, first + lanes)))
            parts.append(permute(e, lines, own if own.type == wide else e.builder.zext(own, wide)))
        while len(parts) > 1:
            both = list(range(2 * parts[0].type.count))
            parts = [e.shuffle(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    return result(table, indices, size), emit(body)
