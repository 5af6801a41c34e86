"""Binning: turning rows into codes and bit planes, for the kernels that work on tiles.

Each value becomes a small integer *code*, which tells on which side of each of its column's
thresholds the value lies. In this module, the *cuts* of a column are its distinct thresholds. A
*plane* holds one bit of one column's code for many rows, with 64 rows in each word.

A column with one threshold needs one comparison. Counts and similar columns need only scaling and
rounding. Other columns need a binary search. It runs in registers for up to 255 thresholds on
AVX-512, and otherwise within one cell of an evenly spaced grid.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.trees.kernels.work import Request
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import (
    ceiling,
    convert,
    count_bits,
    full,
    gather,
    least_lane,
    load,
    maximum,
    minimum,
    multiply_add,
    pointer,
    prefetch,
    select,
    store,
    to_bits,
    transpose,
)
from earlyvote.support.jit.tables import has_extension, pick
from earlyvote.support.jit.types import Lanes, Pointer

MAX_CUTS = 2**15
_MOST_LEVELS, _CELLS_PER_CUT = 8, 4
_FEW_CUTS = 24  # Up to this many, comparing a value with every cut is quicker than a search.
_COUNTED = 16  # One value is compared with this many cuts at once, as a search would mispredict.
UNUSED, ONE_CUT, GRID, SEARCH = range(4)
COLUMN = np.dtype(
    [
        *(
            (name, np.int32)
            for name in ("kind", "plane", "n_bits", "cells", "cuts", "stride", "levels")
        ),
        *((name, np.float32) for name in ("scale", "top")),
        ("low", np.float64),
    ],
    align=True,
)
"""A `Coding` as a record. ``plane``, ``cells`` and ``cuts`` are offsets into the shared arrays."""


class Coding(NamedTuple):
    """How one column is coded."""

    kind: int
    """`ONE_CUT` compares with ``low``, `GRID` scales and rounds up, `SEARCH` bisects the cuts."""
    needed: NDArray[np.int64]
    """For each threshold, the smallest code that a value above the threshold can have."""
    low: float = 0.0
    scale: float = 0.0
    top: float = 0.0
    """``low``, ``scale`` and ``top`` define an evenly spaced grid over the thresholds."""
    cells: NDArray[np.uint16] = np.empty(0, np.uint16)
    """For each cell of the grid, the number of thresholds in earlier cells."""
    cuts: NDArray[np.floating] = np.empty(0, np.float32)
    """The thresholds, padded with infinities so that a search cannot run past the end."""
    stride: int = 0
    """The first step of the binary search within a cell."""
    levels: int = 0
    """The offset in ``cuts`` of a second copy in `_by_level` order, or 0 if there are too many."""

    @property
    def n_bits(self) -> int:
        return int(self.needed.max(initial=0)).bit_length()


class Codings(NamedTuple):
    """The codings of all columns, as kernels take them."""

    columns: NDArray[np.void]
    """(n_features,) Records of dtype `COLUMN`."""
    cells: NDArray[np.uint16]
    """Every column's `Coding.cells`, concatenated. ``cuts`` is concatenated in the same way."""
    cuts: NDArray[np.floating]


class BinningWork(NamedTuple):
    """Working memory for coding 64 rows."""

    padded: NDArray[np.floating]
    """(64 * n_features + 8,) A copy of a block's last rows."""
    turned: NDArray[np.floating]
    """(8 * 64,) The values of eight columns, transposed so that each column is contiguous."""
    codes: NDArray[np.int32]
    """(64,) The codes of one column."""


@np.errstate(all="ignore")
def choose_coding(cuts: NDArray[np.floating], widest_grid: int = MAX_CUTS) -> Coding:
    """Choose the fastest exact coding for a column's sorted, distinct thresholds."""
    ranks = np.arange(1, len(cuts) + 1, dtype=np.int64)
    if len(cuts) <= 1:
        return Coding(ONE_CUT, ranks, float(cuts[0])) if len(cuts) else Coding(UNUSED, ranks)
    for scale in (1.0, 2.0, 4.0, 8.0):
        # Thresholds on counts lie at halves, so scaling and rounding up is enough for a code.
        steps = cuts.astype(np.float64) * scale
        span = steps[-1] - steps[0] + 1
        is_small = span < min(max(16 * len(cuts), 256), widest_grid) and abs(steps[0]) < 2**23
        if is_small and (steps == np.floor(steps)).all():
            return Coding(
                GRID, (steps - steps[0] + 1).astype(np.int64), steps[0], scale, steps[-1] + 1
            )

    # Any monotonic map to cells is exact, as long as thresholds and values use the same one. The
    # grid leaves out a few extreme thresholds, which would squeeze the rest into a few cells.
    low, high = cuts[[len(cuts) // 1000, -1 - len(cuts) // 1000]].clip(-1e38, 1e38)
    top = _CELLS_PER_CUT * len(cuts)
    scale = float(np.clip(top / (np.float64(high) - low), 1e-30, 1e30))
    cell = np.clip((cuts - low) * np.float32(scale), 0, top).astype(np.int32)
    crowd = int(np.bincount(cell).max())
    cells = np.searchsorted(cell, np.arange(top + 1, dtype=np.int32)).astype(np.uint16)
    padded = np.append(cuts, np.full(2 * crowd + _COUNTED, np.inf, cuts.dtype))
    stride = 1 << crowd.bit_length() - 1
    coding = Coding(SEARCH, ranks, float(low), scale, top, cells, padded, stride)
    if coding.n_bits > _MOST_LEVELS:
        return coding
    return coding._replace(cuts=np.append(padded, _by_level(cuts)), levels=len(padded))


def _by_level(cuts: NDArray[np.floating]) -> NDArray[np.floating]:
    """Reorder thresholds for a binary search. Those that step ``d`` may read begin at ``2**d``."""
    size = 1 << len(cuts).bit_length()
    whole = np.append(cuts, np.full(size - 1 - len(cuts), np.inf, cuts.dtype))
    levels = [whole[(size >> d + 1) - 1 :: size >> d] for d in range(size.bit_length() - 1)]
    return np.concatenate([cuts[:1], *levels, cuts[:1].repeat(32)])  # A load reads 32 or more.


def pack_codings(codings: list[Coding]) -> Codings:
    """Concatenate the columns' codings, and number their planes in column order from 0."""
    records, plane, cells, cuts = [], 0, 0, 0
    for c in codings:
        records.append(
            (c.kind, plane, c.n_bits, cells, cuts, c.stride, c.levels, c.scale, c.top, c.low)
        )
        plane, cells, cuts = plane + c.n_bits, cells + len(c.cells), cuts + len(c.cuts)
    return Codings(
        columns=np.array(records, COLUMN),
        cells=np.concatenate([coding.cells for coding in codings]),
        cuts=np.concatenate([coding.cuts for coding in codings]),
    )


def binning_request(n_features: int, dtype: type = np.float32) -> Request:
    """Return the sizes of the arrays in a `BinningWork`."""
    return (64 * n_features + 8, dtype), (8 * 64, dtype), (64, np.int32)


@helper
def bin_word(
    rows: Pointer[np.floating],
    width: int,
    codings: Codings,
    planes: Pointer[np.uint64],
    work: BinningWork,
) -> np.uint64:
    """Fill ``planes`` (n_code_planes,) for ``rows`` (64, width), and return `finite_rows`."""
    columns, cells, cuts = codings
    _, turned, codes = work
    for group in range(0, width, 8):
        turn_columns(rows, width, group, turned)
        for index in range(group, min(group + 8, width)):
            for line in range(0, 64, 16):
                prefetch(rows, 64 * width + 64 * index + line)
            column, values = columns[index], pointer(turned, 64 * (index - group))
            if column.kind == ONE_CUT:
                planes[column.plane] = to_bits(load(values, 0, 64) > column.low)
            elif column.kind != UNUSED:
                code_column(values, column, cells, cuts, codes)
                _slice_bits(codes, column.n_bits, pointer(planes, column.plane))
    return finite_rows(rows, width)


@helper
def whole_rows(
    X: NDArray[np.floating], first: int, padded: NDArray[np.floating]
) -> Pointer[np.floating]:
    """Return a pointer to 64 rows of X (n_rows, n_features), starting at row ``first``.

    The transpose reads whole 8 by 8 squares, which could run past the end of X. So the last rows
    are copied to ``padded``, and followed by zeros.
    """
    rows: Pointer[np.floating] = pointer(X, first * X.shape[1])
    if (first + 64) * X.shape[1] + 8 <= X.size:
        return rows
    copy: Pointer[np.floating] = pointer(padded, 0)
    for index in range(len(padded)):
        copy[index] = 0.0
    for index in range(min(X.size - first * X.shape[1], len(padded))):
        copy[index] = rows[index]
    return copy


@helper
def picked_rows(
    X: NDArray[np.floating],
    listed: Pointer[np.integer],
    n_listed: int,
    first: int,
    padded: NDArray[np.floating],
) -> Pointer[np.floating]:
    """Like `whole_rows`, but for the rows in ``listed`` (n_listed,), and padded with the last."""
    copy: Pointer[np.floating] = pointer(padded, 0)
    width, last = X.shape[1], n_listed - 1
    for lane in range(64):
        source = pointer(X, listed[min(first + lane, last)] * width)
        ahead, target = listed[min(first + lane + 32, last)] * width, pointer(copy, lane * width)
        if listed[min(first + lane, last)] * width + width + 8 > X.size:
            for column in range(width):
                target[column] = source[column]
            continue
        for column in range(0, width, 8):  # The next row overwrites any excess.
            prefetch(X, ahead + column)
            store(target, column, load(source, column, 8))
    return copy


@helper
def turn_columns(
    rows: Pointer[np.floating], width: int, first: int, turned: NDArray[np.floating]
) -> None:
    """Transpose 8 columns of ``rows`` (64, width), from ``first`` on, into ``turned`` (8, 64)."""
    for row in range(0, 64, 8):
        transpose(pointer(rows, row * width + first), width, pointer(turned, row), 64, 8)


@inlined
def code_column(
    values: Pointer[np.floating],
    column: np.record,
    cells: NDArray[np.uint16],
    cuts: NDArray[np.floating],
    codes: NDArray[np.int32],
) -> None:
    """Fill ``codes`` (64,) for a column's ``values`` (64,). NaN gets 0."""
    if has_extension("avx512f") and column.levels:
        _search_levels(values, pointer(cuts, column.cuts + column.levels), column.n_bits, codes)
    elif column.kind == SEARCH and column.top <= _CELLS_PER_CUT * _FEW_CUTS:
        _count_cuts(values, pointer(cuts, column.cuts), int(column.top) // _CELLS_PER_CUT, codes)
    elif column.kind == SEARCH:
        _search(values, column, cells, cuts, pointer(codes, 0))
    elif column.kind == GRID:
        _round_up(values, column, codes)
    else:
        store(codes, 0, convert(load(values, 0, 64) > column.low, np.int32))


@helper
def _round_up(values: Pointer[np.floating], column: np.record, codes: NDArray[np.int32]) -> None:
    """`code_column` for a column whose thresholds all lie on the grid."""
    for row in range(0, 64, 16):
        store(codes, row, _grid_codes(load(values, row, 16), column))


@inlined
def _grid_codes(values: Lanes, column: np.record) -> Lanes:
    scaled = minimum(maximum(values * column.scale, column.low), column.top)
    codes: Lanes = convert(ceiling(scaled), np.int32) - np.int32(column.low)
    return codes


@inlined
def _grid_cells(values: Lanes, column: np.record) -> Lanes:
    scaled = (values - column.low) * column.scale
    cells: Lanes = convert(minimum(maximum(scaled, 0), column.top), np.int32)
    return cells


@inlined
def code_value(
    value: Pointer[np.floating],
    column: np.record,
    cells: NDArray[np.uint16],
    cuts: NDArray[np.floating],
) -> int:
    """`code_column` for one value."""
    alone = load(value, 0, 1)  # A vector of one lane rounds as the wider ones do.
    if column.kind == GRID:
        return int(least_lane(_grid_codes(alone, column)))
    if column.kind != SEARCH:
        return int(np.int64(to_bits(alone > column.low)))
    code = np.int64(pointer(cells, column.cells)[least_lane(_grid_cells(alone, column))])
    stride, below = np.int64(column.stride), pointer(cuts, column.cuts - 1)
    while stride >= _COUNTED:
        code += stride & -np.int64(value[0] > below[code + stride])
        stride >>= 1
    return int(code + count_bits(to_bits(load(below, code + 1, _COUNTED) < value[0])))


@helper
def _search_levels(
    values: Pointer[np.floating],
    levels: Pointer[np.floating],
    n_bits: int,
    codes: NDArray[np.int32],
) -> None:
    """`code_column` by binary search in registers, which is faster than gather instructions."""
    given, code = load(values, 0, 64), full(64, 0, np.int32)
    for bit in range(min(n_bits, 6)):
        code = code + code + convert(given > pick(pointer(levels, 1 << bit), code, 32), np.int32)
    if n_bits > 6:
        code = code + code + convert(given > pick(pointer(levels, 64), code, 64), np.int32)
    if n_bits > 7:
        code = code + code + convert(given > pick(pointer(levels, 128), code, 128), np.int32)
    store(codes, 0, code)


@helper
def _search(
    values: Pointer[np.floating],
    column: np.record,
    cells: NDArray[np.uint16],
    cuts: NDArray[np.floating],
    codes: Pointer[np.int32],
) -> None:
    """`code_column` by finding each value's grid cell, then searching that cell's thresholds."""
    for row in range(0, 64, 16):
        store(codes, row, _grid_cells(load(values, row, 16), column))
    stride, own = np.int64(column.stride), pointer(cuts, column.cuts)
    firsts = pointer(cells, column.cells)
    if stride < 8:  # Comparing with all of a cell's cuts at once is quicker than any gather.
        for row in range(64):
            first = np.int64(firsts[codes[row]])
            codes[row] = first + count_bits(to_bits(load(own, first, 8) < values[row]))
        return
    for row in range(64):
        codes[row] = firsts[codes[row]]
    while stride >= 8:
        for row in range(0, 64, 16):
            code = load(codes, row, 16)
            is_above = load(values, row, 16) > gather(pointer(own, stride - 1), code)
            store(codes, row, code + select(is_above, full(16, stride, np.int32), 0))
        stride >>= 1
    for row in range(64):
        codes[row] += count_bits(to_bits(load(own, codes[row], 8) < values[row]))


@helper
def _count_cuts(
    values: Pointer[np.floating], cuts: Pointer[np.floating], n_cuts: int, codes: NDArray[np.int32]
) -> None:
    """`code_column` by comparing the values with every threshold."""
    for row in range(0, 64, 32):
        given, code = load(values, row, 32), full(32, 0, np.int32)
        for index in range(n_cuts):
            code = code - select(given > cuts[index], full(32, -1, np.int32), 0)
        store(codes, row, code)


@helper
def _slice_bits(codes: NDArray[np.int32], n_bits: int, planes: Pointer[np.uint64]) -> None:
    """Fill ``planes`` (n_bits,) with the bits of ``codes`` (64,), lowest first."""
    for byte in range(0, n_bits, 8):
        top = min(n_bits, byte + 8)
        # Shift the highest bit into the sign position. Each doubling brings up the next bit.
        bits = convert((load(codes, 0, 64) << (32 - top)) >> 24, np.int8)
        for plane in range(top - 1, byte - 1, -1):
            planes[plane] = to_bits(bits < 0)
            bits = bits + bits


@helper
def finite_rows(rows: Pointer[np.floating], width: int) -> np.uint64:
    """Return a mask of the ``rows`` (64, width) that contain neither NaN nor infinity."""
    # Zero times NaN or infinity is NaN, and one NaN makes the whole sum NaN.
    zero_or_nan = load(rows, 0, 64) * 0
    for index in range(64, 64 * width, 64):
        zero_or_nan = multiply_add(load(rows, index, 64), 0, zero_or_nan)
    finite = ~np.uint64(0)
    if ~to_bits(zero_or_nan == 0):
        for row in range(64):
            is_non_finite = False
            for index in range(row * width, (row + 1) * width):
                is_non_finite |= not np.isfinite(rows[index])
            finite ^= np.uint64(is_non_finite) << np.uint64(row)
    return finite
