"""SIMD lookups in tables that are small enough to be held in registers."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numba.extending import intrinsic

from earlyvote.support.jit.simd import (
    I32,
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
    """Whether the target has a CPU extension. The result is a constant, so dead code is removed."""
    return types.boolean(name), emit(
        lambda e: ir.IntType(1)(int(has_feature(e, name.literal_value)))
    )


def permute(e: Emitter, lines: list[ir.Value], indices: ir.Value) -> ir.Value:
    """Emit a lookup of floats in 2, 4, 8... AVX-512 registers. ``indices`` fills one register."""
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
    """Return ``table[indices]`` for a table of 32, 64 or 128 floats. It needs AVX-512."""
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


def shuffle_bytes(e: Emitter, part: ir.Value, indices: ir.Value) -> ir.Value:
    """Emit a lookup in the 16 bytes of ``part``, with AVX2. An index of 128 or more yields 0."""
    lanes = 64 if has_feature(e, "avx512bw") and indices.type.count == 64 else 32
    name = "llvm.x86.avx512.pshuf.b.512" if lanes == 64 else "llvm.x86.avx2.pshuf.b"
    table, picked = e.shuffle(part, part, [*range(16)] * (lanes // 16)), []
    for first in range(0, indices.type.count, lanes):
        own = e.shuffle(indices, indices, [*range(first, first + lanes)])
        picked.append(e.call(name, table.type, [table, own]))
    return picked[0] if len(picked) == 1 else e.shuffle(picked[0], picked[1], [*range(64)])


def within_part(e: Emitter, indices: ir.Value, first: ir.Value) -> ir.Value:
    """Emit the indices for `shuffle_bytes` on the 16-byte part of a table that begins at ``first``.

    ``first`` is a vector of bytes. Indices outside the part become 128 or more, and so yield 0.
    """
    shifted, lift = e.builder.sub(indices, first), indices.type([128 - 16] * indices.type.count)
    return e.call(f"llvm.uadd.sat.v{indices.type.count}i8", indices.type, [shifted, lift])


def _pick_in_tables(e: Emitter, offsets: list[ir.Value]) -> list[ir.Value]:
    """Emit `pick_bytes` for several tables of one size, which begin at ``offsets``."""
    b, wanted = e.builder, e.values[1]
    lanes = wanted.type.count
    if not has_feature(e, "avx2"):
        picked = [wanted.type(ir.Undefined) for _ in offsets]
        for lane in map(I32, range(lanes)):
            index = b.zext(b.extract_element(wanted, lane), I64)
            for table, offset in enumerate(offsets):
                byte = b.load(e.address(0, b.add(offset, index)))
                picked[table] = b.insert_element(picked[table], byte, lane)
        return picked
    step = 64 if has_feature(e, "avx512vbmi") and lanes == 64 else 16

    def from_part(first: ir.Value, firsts: ir.Value, others: list[ir.Value]) -> list[ir.Value]:
        parts = zip([e.load(0, b.add(at, first), step) for at in offsets], others, strict=True)
        if step == 16:
            own = within_part(e, wanted, firsts)
            return [b.or_(other, shuffle_bytes(e, part, own)) for part, other in parts]
        is_own, name = b.icmp_unsigned(">=", wanted, firsts), "llvm.x86.avx512.permvar.qi.512"
        return [
            b.select(is_own, e.call(name, wanted.type, [part, wanted]), other)
            for part, other in parts
        ]

    zeros, steps = wanted.type(None), wanted.type([step] * lanes)
    earliest = from_part(I64(0), zeros, [zeros] * len(offsets))
    found, firsts = (
        [cgutils.alloca_once_value(b, each) for each in earliest],
        cgutils.alloca_once_value(b, steps),
    )
    with cgutils.for_range_slice(b, I64(step), e.scalar(2), I64(step)) as (first, _):
        picked = from_part(first, b.load(firsts), [b.load(each) for each in found])
        for value, each in zip(picked, found, strict=True):
            b.store(value, each)
        b.store(b.add(b.load(firsts), steps), firsts)
    return [b.load(each) for each in found]


@intrinsic
def pick_bytes(_: Context, table: Memory, indices: Vector, size: types.Integer) -> Definition:
    """Return ``table[indices]`` for 32 or 64 indices below ``size``. It reads whole cache lines."""
    result = Vector(table.dtype, indices.lanes)
    return result(table, indices, size), emit(lambda e: _pick_in_tables(e, [I64(0)])[0])


@intrinsic
def pick_byte_pairs(
    _: Context, table: Memory, indices: Vector, size: types.Integer, stride: types.Integer
) -> Definition:
    """Return `pick_bytes` for two tables, of which the second begins at ``table[stride]``."""
    result = types.UniTuple(Vector(table.dtype, indices.lanes), 2)

    def body(e: Emitter) -> ir.Value:
        return e.context.make_tuple(e.builder, result, _pick_in_tables(e, [I64(0), e.scalar(3)]))

    return result(table, indices, size, stride), emit(body)


@intrinsic
def pick_in_part(_: Context, table: Memory, first: types.Integer, indices: Vector) -> Definition:
    """Return ``table[first + indices % 16]``, or 0 where an index is negative. It needs AVX2."""
    result = Vector(table.dtype, indices.lanes)

    def body(e: Emitter) -> ir.Value:
        if not has_feature(e, "avx2"):
            return e.context.get_value_type(result)(None)
        return shuffle_bytes(e, e.load(0, e.scalar(1), 16), e.values[2])

    return result(table, first, indices), emit(body)
