"""Adding to each row's margin the value of the leaf that it reached."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from earlyvote.compiled.jit import inlined
from earlyvote.compiled.simd import I32, I64, Emitter, emit, has_feature, with_literals


@inlined
def add_leaves(margins: Any, table: Any, leaves: Any, n_rows: int, n_bytes: int) -> None:
    """``n_bytes`` is the size of the table. It is read in whole pairs of cache lines."""
    if n_bytes <= 128:
        _add(margins, table, leaves, n_rows, 1)
    elif n_bytes <= 256:
        _add(margins, table, leaves, n_rows, 2)
    elif n_bytes <= 512:
        _add(margins, table, leaves, n_rows, 4)
    else:
        _add(margins, table, leaves, n_rows, 0)


@with_literals
def _add(_: Any, margins: Any, table: Any, leaves: Any, n_rows: Any, n_pairs: Any) -> Any:
    """AVX-512 can pick lanes from a pair of registers. Elsewhere each value is loaded by itself."""
    width = margins.dtype.bitwidth
    lanes = 512 // width

    def permute(e: Emitter, lines: list[Any], indices: Any) -> Any:
        if len(lines) == 2:
            name = f"llvm.x86.avx512.vpermi2var.p{'s' if width == 32 else 'd'}.512"
            return e.call(name, lines[0].type, [lines[0], indices, lines[1]])
        half = len(lines) // 2
        bit = e.builder.and_(indices, indices.type([half * lanes] * lanes))
        is_upper = e.builder.icmp_unsigned("!=", bit, indices.type(None))
        halves = permute(e, lines[half:], indices), permute(e, lines[:half], indices)
        return e.builder.select(is_upper, *halves)

    def body(e: Emitter) -> None:
        b, n_lines = e.builder, 2 * n_pairs.literal_value * has_feature(e, "avx512f")
        lines = [e.load(1, I64(line * lanes), lanes) for line in range(n_lines)]
        with cgutils.for_range_slice(b, I64(0), e.scalar(3), I64(lanes)) as (row, _):
            sums = e.load(0, row, lanes)
            if lines:
                indices = b.zext(e.load(2, row, lanes), ir.VectorType(ir.IntType(width), lanes))
                values = permute(e, lines, indices)
            else:
                values = sums.type(ir.Undefined)
                for lane in range(lanes):
                    leaf = b.zext(b.load(e.address(2, b.add(row, I64(lane)))), I64)
                    values = b.insert_element(values, b.load(e.address(1, leaf)), I32(lane))
            e.store(0, row, b.fadd(sums, values))

    return types.void(margins, table, leaves, n_rows, n_pairs), emit(body)
