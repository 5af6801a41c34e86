"""Adding leaf values to a tile's scores, from SIMD registers where the processor allows it.

- AVX-512 with VBMI looks up one byte of the values of 64 rows at a time, for up to 256 leaves.
- Other AVX-512 looks up whole values, in tables of up to 512 bytes.
- AVX2 looks up one byte of the values of 32 rows at a time, in small tables.
- Other processors, and larger tables, load the values one by one.

PQ Fast Scan also keeps its lookup tables in registers (André, Kermarrec and Le Scouarnec, "Cache
Locality Is Not Enough", 2015). It shrinks the tables to fit. Here they are split by byte, so every
value stays exact.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numba.extending import intrinsic
from numpy.typing import NDArray

from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.scratch import aligned_zeros
from earlyvote.support.jit.simd import (
    I32,
    I64,
    Definition,
    Emitter,
    Memory,
    emit,
    has_feature,
    least_lane,
    load,
    pointer,
    prefetch,
    view,
    with_literals,
)
from earlyvote.support.jit.tables import has_extension, permute, shuffle_bytes, within_part
from earlyvote.support.jit.types import Pointer

# The positions of `_add`'s arguments, by which an `Emitter` refers to them.
_SCORES, _TABLE, _LEAVES, _N_ROWS, _N_LEAVES = range(5)
_LINE, _PART = 64, 16
Line = TypeVar("Line")


def slice_values(
    values: NDArray[np.floating], leaf_starts: NDArray[np.int64]
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Split each tree's ``values`` (width, n_leaves) into *slices*, one for each byte of a value.

    A slice fills 1, 2 or 4 cache lines. Return the slices (width, n_bytes) and each tree's offset.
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
    leaves: Pointer[np.uint8],
    n_rows: int,
    n_leaves: int,
    n_bytes: int,
) -> None:
    """Add ``table[leaves]`` to ``scores`` (n_rows,). ``leaves`` is read in whole cache lines.

    ``n_bytes`` is the size of the table, which is read in whole pairs of cache lines. ``slices`` is
    the same table, from `slice_values`.
    """
    if not has_extension("avx512f"):
        _add_parts(scores, slices, leaves, n_rows, n_leaves)
    elif n_bytes <= 128:
        _add(scores, table, leaves, n_rows, 1)
    elif has_extension("avx512vbmi") and n_leaves <= _LINE:
        _add_slices(scores, slices, leaves, n_rows, 1)
    elif has_extension("avx512vbmi") and n_leaves <= 2 * _LINE:
        _add_slices(scores, slices, leaves, n_rows, 2)
    elif has_extension("avx512vbmi"):
        _add_slices(scores, slices, leaves, n_rows, 4)
    elif n_bytes <= 256:
        _add(scores, table, leaves, n_rows, 2)
    else:
        _add(scores, table, leaves, n_rows, 4)


@inlined
def fits_registers(n_leaves: int, itemsize: int) -> bool:
    """Whether `add_leaves` takes such a table. For any other, `add_singly` is quicker."""
    if has_extension("avx512f"):
        return bool(has_extension("avx512vbmi") or n_leaves * itemsize <= 512)
    # The number of shuffles grows with both the table and the width of its values.
    return bool(has_extension("avx2") and n_leaves * itemsize <= (256 if itemsize == 4 else 128))


@helper
def add_singly(
    scores: Pointer[np.floating],
    values: Pointer[np.floating],
    leaf_starts: Pointer[np.int64],
    leaves: Pointer[np.uint8],
    stride: int,
    n_trees: int,
    n_rows: int,
) -> None:
    """Add the ``values`` of ``leaves`` (n_trees, stride) to ``scores`` (n_rows,), tree by tree.

    The sums of eight rows stay in registers, so a leaf costs just two loads.
    """
    for row in range(0, n_rows, 8):
        low, high = pointer(scores, row), pointer(scores, row + 4)
        a, b, c, d, e, f, g, h = low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]
        for tree in range(n_trees):
            table = pointer(values, leaf_starts[tree])
            word = least_lane(view(load(leaves, tree * stride + row, 8), np.int64))
            a, b = a + table[word & 255], b + table[word >> 8 & 255]
            c, d = c + table[word >> 16 & 255], d + table[word >> 24 & 255]
            e, f = e + table[word >> 32 & 255], f + table[word >> 40 & 255]
            g, h = g + table[word >> 48 & 255], h + table[word >> 56 & 255]
        low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3] = a, b, c, d, e, f, g, h


@inlined
def add_wide_leaves(
    scores: Pointer[np.floating],
    table: Pointer[np.floating],
    leaves: NDArray[np.uint16],
    n_rows: int,
    n_leaves: int,
) -> None:
    """`add_leaves` for a table too large for registers. It prefetches the next tree's table."""
    for leaf in range(n_leaves, 2 * n_leaves if n_leaves <= 4 * n_rows else 0, 8):
        prefetch(table, leaf)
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
    """`add_leaves` with the table in ``n_pairs`` pairs of registers, or in memory if that is 0.

    Only AVX-512 can pick lanes from a pair of registers. Other processors load each value singly.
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


def _interleaving(size: int, half: int, width: int) -> list[int]:
    """Return the shuffle indices that interleave two registers in units of ``size`` bytes.

    The units come from the lower (0) or upper (1) ``half`` of each 16-byte part of the registers.
    """
    return [
        register + part + 8 * half + unit + byte
        for part in range(0, width, _PART)
        for unit in range(0, 8, size)
        for register in (0, width)
        for byte in range(size)
    ]


def _join(
    slices: list[Line], width: int, shuffle: Callable[[Line, Line, list[int]], Line]
) -> list[Line]:
    """Join ``slices``, one register per byte, into ``width`` whole values in permuted order."""
    groups, size = [[line] for line in slices], 1
    while len(groups) > 1:
        groups = [
            [
                shuffle(*pair, _interleaving(size, half, width))
                for pair in zip(*two, strict=True)
                for half in (0, 1)
            ]
            for two in zip(groups[::2], groups[1::2], strict=True)
        ]
        size *= 2
    return groups[0]


def _add_by_bytes(e: Emitter, width: int, pick: Callable[[ir.Value], list[ir.Value]]) -> None:
    """Emit the loop that looks up and adds leaf values, ``width`` rows at a time.

    ``pick`` takes a register of leaf numbers, and returns a register for each byte of their values.
    """
    b, n_slices = e.builder, e.types[_SCORES].dtype.bitwidth // 8
    # `_join` permutes the rows, so apply the inverse permutation to the leaves first.
    mixed = _join([np.arange(width)] * n_slices, width, lambda a, b, picks: np.append(a, b)[picks])
    order, lanes = np.argsort(np.concatenate(mixed)[::n_slices]).tolist(), width // n_slices
    with cgutils.for_range_slice(b, I64(0), e.scalar(_N_ROWS), I64(width)) as (row, _):
        indices = e.load(_LEAVES, row, width)
        picked = pick(e.shuffle(indices, indices, order))
        for part, values in enumerate(_join(picked, width, e.shuffle)):
            sums = e.load(_SCORES, place := b.add(row, I64(part * lanes)), lanes)
            e.store(_SCORES, place, b.fadd(sums, b.bitcast(values, sums.type)))


@with_literals
def _add_slices(
    _: Context,
    scores: Memory,
    slices: Memory,
    leaves: Memory,
    n_rows: types.Integer,
    n_lines: types.IntegerLiteral,
) -> Definition:
    """`add_leaves` for AVX-512 VBMI: one byte of 64 rows at a time, from slices of ``n_lines``."""
    n_slices, lines = scores.dtype.bitwidth // 8, n_lines.literal_value

    def pick(e: Emitter, first: int, count: int, indices: ir.Value) -> ir.Value:
        if count == 4:
            is_upper = e.builder.icmp_signed("<", indices, indices.type(None))
            halves = pick(e, first + 2, 2, indices), pick(e, first, 2, indices)
            return e.builder.select(is_upper, *halves)
        low, *high = (e.load(_TABLE, I64((first + line) * _LINE), _LINE) for line in range(count))
        name = f"llvm.x86.avx512.{'vpermi2var' if high else 'permvar'}.qi.512"
        return e.call(name, indices.type, [low, indices, *high])

    def body(e: Emitter) -> None:
        if has_feature(e, "avx512vbmi"):  # Without VBMI, this intrinsic is never called.
            firsts = range(0, n_slices * lines, lines)
            _add_by_bytes(e, _LINE, lambda own: [pick(e, first, lines, own) for first in firsts])

    return types.void(scores, slices, leaves, n_rows, n_lines), emit(body)


@intrinsic
def _add_parts(
    _: Context,
    scores: Memory,
    slices: Memory,
    leaves: Memory,
    n_rows: types.Integer,
    n_leaves: types.Integer,
) -> Definition:
    """`_add_slices` for AVX2, which looks up in 16 bytes at a time. A slice is one cache line."""
    n_slices = scores.dtype.bitwidth // 8

    def pick(e: Emitter, indices: ir.Value) -> list[ir.Value]:
        b, size = e.builder, e.scalar(_N_LEAVES)
        found = [cgutils.alloca_once_value(b, indices.type(None)) for _ in range(n_slices)]
        firsts = cgutils.alloca_once_value(b, indices.type(None))
        with cgutils.for_range_slice(b, I64(0), size, I64(_PART)) as (first, _):
            own = within_part(e, indices, b.load(firsts))
            for byte, earlier in enumerate(found):
                part = e.load(_TABLE, b.add(first, I64(byte * _LINE)), _PART)
                b.store(b.or_(b.load(earlier), shuffle_bytes(e, part, own)), earlier)
            b.store(b.add(b.load(firsts), indices.type([_PART] * indices.type.count)), firsts)
        return [b.load(each) for each in found]

    def body(e: Emitter) -> None:
        if has_feature(e, "avx2"):
            _add_by_bytes(e, 2 * _PART, lambda indices: pick(e, indices))

    return types.void(scores, slices, leaves, n_rows, n_leaves), emit(body)
