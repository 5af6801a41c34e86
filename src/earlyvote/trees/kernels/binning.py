"""Turning rows into bit planes, for the bit-parallel kernel.

A value becomes a small *code* that keeps its side of each of its column's thresholds. A *plane*
holds one bit of one column's code, for 64 rows to a word.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, inlined
from earlyvote.compiled.simd import (
    ceiling,
    convert,
    full,
    gather,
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

MAX_CUTS = 2**15
UNUSED, ONE_CUT, GRID, SEARCH = range(4)
COLUMN = np.dtype(
    [
        *((name, np.int32) for name in ("kind", "plane", "n_bits", "cells", "cuts", "stride")),
        *((name, np.float32) for name in ("scale", "top")),
        ("low", np.float64),
    ],
    align=True,
)


class Coding(NamedTuple):
    """How one column is coded."""

    kind: int
    needed: NDArray[np.int64]
    """For each threshold, the least code of a value above it."""
    low: float = 0.0
    scale: float = 0.0
    top: float = 0.0
    cells: NDArray[np.uint16] = np.empty(0, np.uint16)
    """For each cell of an even grid, the number of thresholds in earlier cells."""
    cuts: NDArray[np.floating] = np.empty(0, np.float32)
    stride: int = 0
    """The first step of the binary search within a cell."""

    @property
    def n_bits(self) -> int:
        return int(self.needed.max(initial=0)).bit_length()


@np.errstate(all="ignore")
def choose_coding(cuts: NDArray[np.floating], widest_grid: int = MAX_CUTS) -> Coding:
    """Pick the quickest exact coding for a column's sorted, distinct thresholds."""
    ranks = np.arange(1, len(cuts) + 1)
    if len(cuts) <= 1:
        return Coding(ONE_CUT, ranks, float(cuts[0])) if len(cuts) else Coding(UNUSED, ranks)
    for scale in (1.0, 2.0, 4.0, 8.0):
        # Counts and the like are split at halves, so scaling and rounding up give a code.
        steps = cuts.astype(np.float64) * scale
        span = steps[-1] - steps[0] + 1
        is_small = span < min(max(16 * len(cuts), 256), widest_grid) and abs(steps[0]) < 2**23
        if is_small and (steps == np.floor(steps)).all():
            return Coding(
                GRID, (steps - steps[0] + 1).astype(np.int64), steps[0], scale, steps[-1] + 1
            )

    # Any map that keeps the order will do, if thresholds and values go through the same one. A few
    # far thresholds are left to the end cells, so that they do not crowd the rest together.
    low, high = cuts[[len(cuts) // 1000, -1 - len(cuts) // 1000]].clip(-1e38, 1e38)
    top = 2 * len(cuts)
    scale = float(np.clip(top / (np.float64(high) - low), 1e-30, 1e30))
    cell = np.clip((cuts - low) * np.float32(scale), 0, top).astype(np.int32)
    crowd = int(np.bincount(cell).max())
    cells = np.searchsorted(cell, np.arange(top + 1)).astype(np.uint16)
    padded = np.append(cuts, np.full(2 * crowd, np.inf, cuts.dtype))
    return Coding(SEARCH, ranks, float(low), scale, top, cells, padded, 1 << crowd.bit_length() - 1)


def pack_codings(codings: list[Coding]) -> tuple[NDArray[Any], ...]:
    """Give what `bin_word` takes as ``tables``. Columns get their planes in order, from 0."""
    records, plane, cells, cuts = [], 0, 0, 0
    for c in codings:
        records.append((c.kind, plane, c.n_bits, cells, cuts, c.stride, c.scale, c.top, c.low))
        plane, cells, cuts = plane + c.n_bits, cells + len(c.cells), cuts + len(c.cuts)
    tables = np.concatenate([c.cells for c in codings]), np.concatenate([c.cuts for c in codings])
    return np.array(records, COLUMN), *tables


def binning_scratch(n_features: int, dtype: type = np.float32) -> tuple[tuple[int, type], ...]:
    return (64 * n_features + 8, dtype), (8 * 64, dtype), (64, np.int32)


@helper
def bin_word(X: Any, first: int, tables: Any, planes: Any, work: Any) -> Any:
    """Fill the planes of 64 rows from ``first`` on. Give the mask of those that are all finite."""
    columns, cells, cuts = tables
    padded, turned, codes = work
    rows, n_rows, width = whole_rows(X, first, padded), min(64, len(X) - first), X.shape[1]
    for group in range(0, width, 8):
        turn_columns(rows, width, group, turned)
        for index in range(group, min(group + 8, width)):
            for line in range(0, 64, 16):
                prefetch(X, (first + 64) * width + 64 * index + line)
            column, values = columns[index], pointer(turned, 64 * (index - group))
            if column.kind == ONE_CUT:
                planes[column.plane] = to_bits(load(values, 0, 64) > column.low)
            elif column.kind != UNUSED:
                code_column(values, column, cells, cuts, codes)
                _slice_bits(codes, column.n_bits, pointer(planes, column.plane))
    return finite_rows(rows, width) & (~np.uint64(0) >> np.uint64(64 - n_rows))


@helper
def whole_rows(X: Any, first: int, padded: Any) -> Any:
    """Point at 64 rows from ``first`` on. Squares are read whole, so the last rows are copied."""
    rows = pointer(X, first * X.shape[1])
    if (first + 64) * X.shape[1] + 8 <= X.size:
        return rows
    for index in range(len(padded)):
        padded[index] = rows[index] if index < X.size - first * X.shape[1] else 0.0
    return pointer(padded, 0)


@helper
def turn_columns(rows: Any, width: int, first: int, turned: Any) -> None:
    """Lay eight columns of 64 rows one after another."""
    for row in range(0, 64, 8):
        transpose(pointer(rows, row * width + first), width, pointer(turned, row), 64, 8)


@inlined
def code_column(values: Any, column: Any, cells: Any, cuts: Any, codes: Any) -> None:
    """Code 64 values. NaN gets 0."""
    if column.kind == SEARCH:
        _search(values, column, cells, cuts, pointer(codes, 0))
    elif column.kind == GRID:
        _round_up(values, column, codes)
    else:
        store(codes, 0, convert(load(values, 0, 64) > column.low, np.int32))


@helper
def _round_up(values: Any, column: Any, codes: Any) -> None:
    for row in range(0, 64, 16):
        scaled = minimum(maximum(load(values, row, 16) * column.scale, column.low), column.top)
        store(codes, row, convert(ceiling(scaled), np.int32) - np.int32(column.low))


@helper
def _search(values: Any, column: Any, cells: Any, cuts: Any, codes: Any) -> None:
    for row in range(0, 64, 16):
        scaled = (load(values, row, 16) - column.low) * column.scale
        store(codes, row, convert(minimum(maximum(scaled, 0), column.top), np.int32))
    for row in range(64):
        codes[row] = pointer(cells, column.cells)[codes[row]]
    stride = np.int64(column.stride)
    while stride > 0:
        ahead = pointer(cuts, column.cuts + stride - 1)
        for row in range(0, 64, 16):
            code = load(codes, row, 16)
            store(
                codes,
                row,
                code
                + select(
                    load(values, row, 16) > gather(ahead, code), full(16, stride, np.int32), 0
                ),
            )
        stride >>= 1


@helper
def _slice_bits(codes: Any, n_bits: int, planes: Any) -> None:
    for byte in range(0, n_bits, 8):
        top = min(n_bits, byte + 8)
        # Bring the highest bit to the sign, and the others after it by doubling.
        bits = convert((load(codes, 0, 64) << (32 - top)) >> 24, np.int8)
        for plane in range(top - 1, byte - 1, -1):
            planes[plane] = to_bits(bits < 0)
            bits = bits + bits


@helper
def finite_rows(rows: Any, width: int) -> Any:
    """Give a mask of 64 rows."""
    spoilt_lanes = (
        load(rows, 0, 64) * 0
    )  # Zero times NaN or infinity is NaN, and stays so in a sum.
    for index in range(64, 64 * width, 64):
        spoilt_lanes = multiply_add(load(rows, index, 64), 0, spoilt_lanes)
    finite = ~np.uint64(0)
    if ~to_bits(spoilt_lanes == 0):
        for row in range(64):
            spoilt = False
            for index in range(row * width, (row + 1) * width):
                spoilt |= not np.isfinite(rows[index])
            finite ^= np.uint64(spoilt) << np.uint64(row)
    return finite
