"""The splits' conditions, tested on rows that are stored column by column.

A prediction tests only the splits on a row's path. An explanation needs every split's result.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import MAX_CATEGORY, TreeEnsemble
from earlyvote.model.trees.hashed_splits import hashes_right
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import convert, full, load, pointer, select, store
from earlyvote.support.jit.types import Pointer

LANES = 16
"""Rows are tested this many at a time, so each column is padded to a multiple of it."""
_FLAGGED = 256  # Categories below this have a flag each. Higher ones are searched for.


class Conditions(NamedTuple):
    """The first three arrays have one entry for each split, and the next three for each set."""

    column: NDArray[np.uint32]
    threshold: NDArray[np.float64]
    kind: NDArray[np.uint32]
    """Bit 0 says whether NaN goes right. The rest is 0, or 1 plus the index of a category set."""
    flags: NDArray[np.uint8] = np.empty(0, np.uint8)
    """`_FLAGGED` bits for each set, which say whether each of the low categories goes right."""
    spans: NDArray[np.int64] = np.empty(0, np.int64)
    """The start and the end of each set in ``categories``."""
    seeds: NDArray[np.uint32] = np.empty(0, np.uint32)
    categories: NDArray[np.int32] = np.empty(0, np.int32)
    category_floor: float = -1.0


def list_conditions(trees: TreeEnsemble) -> tuple[Conditions, NDArray[np.intp]]:
    """Return the conditions, on just the columns that they read, and those columns."""
    splits = trees.splits()[0]
    used, column = np.unique(trees.feature[splits].astype(np.intp), return_inverse=True)
    has_set = trees.is_categorical[splits]
    kind = 2 * np.cumsum(has_set) * has_set + trees.missing_right[splits]
    nodes = splits[has_set]
    spans = np.zeros((len(nodes), 2), np.int64)
    if len(trees.categories):
        spans[:] = trees.category_starts[nodes[:, None] + np.arange(2)]
    owner = np.arange(len(nodes)).repeat(spans[:, 1] - spans[:, 0])
    flags, is_low = np.zeros((len(nodes), _FLAGGED), bool), trees.categories < _FLAGGED
    flags[owner[is_low], trees.categories[is_low]] = True
    conditions = Conditions(
        column.astype(np.uint32),
        trees.threshold[splits].astype(np.float64),
        kind.astype(np.uint32),
        np.packbits(flags, bitorder="little"),
        spans.ravel(),
        trees.hash_seeds[nodes] if len(trees.hash_seeds) else np.zeros(len(nodes), np.uint32),
        trees.categories.copy(),  # A loaded array may be read-only, which is another type to Numba.
        float(trees.category_floor),
    )
    return conditions, used


def padded(n_rows: int) -> int:
    """Return a column's length for so many rows.

    It is an odd multiple of `LANES`, so that the columns do not compete for the same cache sets.
    """
    return (-(-n_rows // LANES) | 1) * LANES


class Runs(NamedTuple):
    """The conditions in runs of the same column and kind, which one row is tested on at once."""

    bounds: NDArray[np.int64]
    """(n_runs + 1, 3) Flat. Where each run starts, its column and its kind."""
    thresholds: NDArray[np.float64]
    """Padded with `LANES` spare entries."""


def sort_into_runs(conditions: Conditions) -> tuple[Runs, NDArray[np.intp]]:
    """Return the runs, and each split's place in them."""
    order = np.lexsort([conditions.column, conditions.kind])
    keys = np.column_stack([conditions.column, conditions.kind]).astype(np.int64)[order]
    starts = np.flatnonzero(np.diff(keys, axis=0, prepend=-1).any(axis=1))
    bounds = np.append(np.column_stack([starts, keys[starts]]), [len(order), 0, 0])
    thresholds = np.append(conditions.threshold[order], np.zeros(LANES))
    return Runs(bounds.astype(np.int64), thresholds), np.argsort(order)


@helper
def mark_one_row(
    conditions: Conditions,
    runs: Runs,
    columns: Pointer[np.float64],
    stride: int,
    mark: int,
    out: Pointer[np.uint8],
) -> None:
    """Write ``mark`` for each condition that sends the first row right, and 0 for the others.

    ``out`` is in the order of ``runs.thresholds``, and as long.
    """
    for index in range(len(runs.bounds) // 3 - 1):
        run = pointer(runs.bounds, 3 * index)
        value, kind = columns[run[1] * stride], run[2]
        if kind > 1:
            out[run[0]] = mark * _is_in_set(conditions, kind, value)
            continue
        if_missing = mark * kind * (value != value)
        for place in range(run[0], run[3], LANES):  # The next run overwrites any excess.
            is_right = load(runs.thresholds, place, LANES) < value
            store(out, place, select(is_right, full(LANES, mark, np.uint8), if_missing))


@inlined
def _is_in_set(conditions: Conditions, kind: int, value: float) -> bool:
    index = (np.int64(kind) >> 1) - 1
    seed = np.int64(pointer(conditions.seeds, 0)[index])
    if not conditions.category_floor < value < MAX_CATEGORY + 1:
        return bool((kind & 1 == 1) & ((value != value) | (seed != 0)))
    category = np.int64(value)
    if seed != 0:
        return bool(hashes_right(seed, category))
    if category < _FLAGGED:
        byte = pointer(conditions.flags, index * (_FLAGGED // 8))[category >> 3]
        return bool(byte >> (category & 7) & 1)
    span, listed = pointer(conditions.spans, 2 * index), pointer(conditions.categories, 0)
    low, high = span[0], span[1]
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if listed[middle] <= category else (low, middle)
    return bool(listed[low] == category)


@helper
def _test_set(
    conditions: Conditions, kind: int, values: Pointer[np.float64], n: int, out: Pointer[np.uint8]
) -> None:
    for row in range(n):
        out[row] = _is_in_set(conditions, kind, values[row])


@inlined
def mark_right(
    conditions: Conditions,
    split: int,
    columns: Pointer[np.float64],
    stride: int,
    n_rows: int,
    out: Pointer[np.uint8],
) -> None:
    """Write 1 for each row that goes right, and 0 for the others. `LANES` must divide n_rows."""
    values = pointer(columns, pointer(conditions.column, 0)[split] * stride)
    kind, threshold = pointer(conditions.kind, 0)[split], pointer(conditions.threshold, 0)[split]
    if kind == 0:
        for row in range(0, n_rows, LANES):
            store(out, row, convert(load(values, row, LANES) > threshold, np.uint8))
    elif kind == 1:
        for row in range(0, n_rows, LANES):
            store(out, row, convert(load(values, row, LANES) <= threshold, np.uint8) ^ 1)
    else:
        _test_set(conditions, kind, values, n_rows, out)
