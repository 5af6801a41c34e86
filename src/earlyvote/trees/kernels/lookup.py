"""Adding to each row's score the value of the leaf that it reached."""

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numpy.typing import NDArray

from earlyvote.compiled.jit import inlined
from earlyvote.compiled.simd import (
    I32,
    I64,
    Definition,
    Emitter,
    Memory,
    emit,
    has_feature,
    with_literals,
)
from earlyvote.compiled.types import Pointer

# The places of `_add`'s arguments, by which an `Emitter` knows them.
_SCORES, _TABLE, _LEAVES, _N_ROWS = range(4)


@inlined
def add_leaves(
    scores: Pointer[np.floating],
    table: Pointer[np.floating],
    leaves: NDArray[np.uint8],
    n_rows: int,
    n_bytes: int,
) -> None:
    """Add ``table[leaves]`` to ``scores`` (n_rows,).

    ``n_bytes`` is the size of the table. It is read in whole pairs of cache lines.
    """
    if n_bytes <= 128:
        _add(scores, table, leaves, n_rows, 1)
    elif n_bytes <= 256:
        _add(scores, table, leaves, n_rows, 2)
    elif n_bytes <= 512:
        _add(scores, table, leaves, n_rows, 4)
    else:
        _add(scores, table, leaves, n_rows, 0)


@with_literals
def _add(
    _: Context,
    scores: Memory,
    table: Memory,
    leaves: Memory,
    n_rows: types.Integer,
    n_pairs: types.IntegerLiteral,
) -> Definition:
    """Do `add_leaves` with the table in ``n_pairs`` pairs of registers, or with 0 in memory.

    Only AVX-512 can pick lanes from a pair of registers. Elsewhere each value is loaded by itself.
    """
    width = scores.dtype.bitwidth
    lanes = 512 // width

    def permute(e: Emitter, lines: list[ir.Value], indices: ir.Value) -> ir.Value:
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
        lines = [e.load(_TABLE, I64(line * lanes), lanes) for line in range(n_lines)]
        with cgutils.for_range_slice(b, I64(0), e.scalar(_N_ROWS), I64(lanes)) as (row, _):
            sums = e.load(_SCORES, row, lanes)
            if lines:
                wide = ir.VectorType(ir.IntType(width), lanes)
                values = permute(e, lines, b.zext(e.load(_LEAVES, row, lanes), wide))
            else:
                values = sums.type(ir.Undefined)
                for lane in range(lanes):
                    leaf = b.zext(b.load(e.address(_LEAVES, b.add(row, I64(lane)))), I64)
                    values = b.insert_element(values, b.load(e.address(_TABLE, leaf)), I32(lane))
            e.store(_SCORES, row, b.fadd(sums, values))

    return types.void(scores, table, leaves, n_rows, n_pairs), emit(body)
