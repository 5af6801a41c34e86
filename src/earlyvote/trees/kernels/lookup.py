"""Adding to each row's score the value of the leaf that it reached."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numpy.typing import NDArray

from earlyvote.compiled.jit import inlined
from earlyvote.compiled.scratch import aligned_zeros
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
from earlyvote.compiled.tables import has_extension, permute
from earlyvote.compiled.types import Pointer

# The places of `_add`'s arguments, by which an `Emitter` knows them.
_SCORES, _TABLE, _LEAVES, _N_ROWS = range(4)
_LINE = 64
Line = TypeVar("Line")


def slice_values(
    values: NDArray[np.floating], leaf_starts: NDArray[np.int64]
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Give each tree's ``values`` (width, n_leaves) as *slices*: their first bytes, and so on.

    A slice fills 1, 2 or 4 cache lines. Give (width, n_bytes), and where each tree's begin.
    """
    n_leaves = np.diff(leaf_starts)
    lengths = _LINE * np.select([n_leaves <= _LINE * n for n in (1, 2, 4)], [1, 2, 4], 0)
    starts = np.append(0, np.cumsum(lengths * values.itemsize, dtype=np.int64))
    slices = aligned_zeros((len(values), starts[-1]), np.uint8)
    tree = np.arange(len(n_leaves)).repeat(n_leaves)
    leaves = np.flatnonzero(lengths[tree])
    places, steps = (starts[:-1] - leaf_starts[:-1])[tree[leaves]] + leaves, lengths[tree[leaves]]
    in_bytes = values.take(leaves, axis=1).view(np.uint8)
    for byte in range(values.itemsize):
        slices[:, places + byte * steps] = in_bytes[:, byte :: values.itemsize]
    return slices, starts


@inlined
def add_leaves(
    scores: Pointer[np.floating],
    table: Pointer[np.floating],
    slices: Pointer[np.uint8],
    leaves: NDArray[np.uint8],
    n_rows: int,
    n_leaves: int,
    n_bytes: int,
) -> None:
    """Add ``table[leaves]`` to ``scores`` (n_rows,), in whole cache lines of ``leaves``.

    ``n_bytes`` is the size of the table, which is read in whole pairs of cache lines. ``slices`` is
    the same table, from `slice_values`.
    """
    if n_bytes <= 128:
        _add(scores, table, leaves, n_rows, 1)
    elif has_extension("avx512vbmi") and n_leaves <= _LINE:
        _add_slices(scores, slices, leaves, n_rows, 1)
    elif has_extension("avx512vbmi") and n_leaves <= 2 * _LINE:
        _add_slices(scores, slices, leaves, n_rows, 2)
    elif has_extension("avx512vbmi"):
        _add_slices(scores, slices, leaves, n_rows, 4)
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


def _interleaving(size: int, half: int) -> list[int]:
    """Pair the units of ``size`` bytes of two lines, from one half of each of their 16 bytes."""
    return [
        line + part + 8 * half + unit + byte
        for part in range(0, _LINE, 16)
        for unit in range(0, 8, size)
        for line in (0, _LINE)
        for byte in range(size)
    ]


def _join(slices: list[Line], shuffle: Callable[[Line, Line, list[int]], Line]) -> list[Line]:
    """Turn a line for each byte of 64 values into lines of whole values, in a mixed order."""
    groups, size = [[line] for line in slices], 1
    while len(groups) > 1:
        groups = [
            [
                shuffle(*pair, _interleaving(size, half))
                for pair in zip(*two, strict=True)
                for half in (0, 1)
            ]
            for two in zip(groups[::2], groups[1::2], strict=True)
        ]
        size *= 2
    return groups[0]


@with_literals
def _add_slices(
    _: Context,
    scores: Memory,
    slices: Memory,
    leaves: Memory,
    n_rows: types.Integer,
    n_lines: types.IntegerLiteral,
) -> Definition:
    """Do `add_leaves` a byte at a time, from slices of ``n_lines``. 64 rows share each pick."""
    n_slices, lines = scores.dtype.bitwidth // 8, n_lines.literal_value
    lanes = _LINE // n_slices
    # The leaves are first mixed so that joining puts them back in order.
    mixed = _join([np.arange(_LINE)] * n_slices, lambda a, b, picks: np.append(a, b)[picks])
    order = np.argsort(np.concatenate(mixed)[::n_slices]).tolist()

    def pick(e: Emitter, first: int, count: int, indices: ir.Value) -> ir.Value:
        if count == 4:
            is_upper = e.builder.icmp_signed("<", indices, indices.type(None))
            halves = pick(e, first + 2, 2, indices), pick(e, first, 2, indices)
            return e.builder.select(is_upper, *halves)
        low, *high = (e.load(_TABLE, I64((first + line) * _LINE), _LINE) for line in range(count))
        name = f"llvm.x86.avx512.{'vpermi2var' if high else 'permvar'}.qi.512"
        return e.call(name, indices.type, [low, indices, *high])

    def body(e: Emitter) -> None:
        if not has_feature(e, "avx512vbmi"):  # Then it is never reached.
            return
        b = e.builder
        with cgutils.for_range_slice(b, I64(0), e.scalar(_N_ROWS), I64(_LINE)) as (row, _):
            indices = e.load(_LEAVES, row, _LINE)
            indices = e.shuffle(indices, indices, order)
            picked = [pick(e, byte * lines, lines, indices) for byte in range(n_slices)]
            for part, values in enumerate(_join(picked, e.shuffle)):
                sums = e.load(_SCORES, place := b.add(row, I64(part * lanes)), lanes)
                e.store(_SCORES, place, b.fadd(sums, b.bitcast(values, sums.type)))

    return types.void(scores, slices, leaves, n_rows, n_lines), emit(body)
