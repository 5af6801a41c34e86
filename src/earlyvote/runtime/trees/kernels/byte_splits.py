"""Finding the leaves of boosted trees by running their `steps` on a tile's bytes."""

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.trees.kernels.split_sets import PAIR
from earlyvote.runtime.trees.kernels.steps import COLUMN, CUT, JUMP, MASK, SHIFT, ByteTrees
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import (
    full,
    load_like,
    maximum,
    pointer,
    select,
    spread,
    store,
    view,
)
from earlyvote.support.jit.types import Lanes, Pointer

BATCH = 16
"""The number of trees whose leaves are found before their values are added."""


@helper
def find_leaves_by_bytes(
    trees: ByteTrees,
    first: int,
    end: int,
    bins: Pointer[np.int8],
    leaves: Pointer[np.uint8],
    words: Lanes,
) -> None:
    """Find the leaves of trees ``first`` to ``end``, for a tile's ``bins`` (n_byte_columns, TILE).

    They go to ``leaves`` (BATCH, PAIR). ``words`` is a vector of 32-bit words that sets the SIMD
    width: one byte of it for each row.
    """
    steps, starts, zeros = trees.steps, pointer(trees.starts, 0), spread(0, words)
    for tree in range(first, end):
        found = _run_splits(steps, starts[tree], starts[tree + 1], bins, zeros)
        store(leaves, (tree - first) * PAIR, found)


@helper
def find_leaves_by_levels(
    trees: ByteTrees,
    first: int,
    end: int,
    n_bytes: int,
    bins: Pointer[np.int8],
    leaves: Pointer[np.uint8],
    n_rows: int,
) -> None:
    """`find_leaves_by_bytes` for oblivious trees, and a tile's first ``n_rows``.

    ``leaves`` (n_bytes, BATCH, PAIR) gets each leaf number's low byte, and its high byte if wanted.
    """
    zeros = full(32, 0, np.uint32)  # More rows at a time would not fit in AVX2's registers.
    for byte in range(n_bytes):
        starts = pointer(trees.starts, 1 - byte)
        for row in range(0, n_rows, 128):
            codes, own = pointer(bins, row), pointer(leaves, byte * BATCH * PAIR + row)
            for tree in range(first, end):
                found = _run_levels(
                    trees.steps, starts[2 * tree], starts[2 * tree + 1], codes, zeros
                )
                store(own, (tree - first) * PAIR, found)


@inlined
def _run_splits(
    steps: NDArray[np.uint32], first: int, end: int, bins: Pointer[np.int8], words: Lanes
) -> Lanes:
    """Run one tree's ``steps[first:end]``, and return the leaf that each row of a tile reaches."""
    leaf: Lanes = view(words, np.uint8)
    if steps.shape[1] == 4:
        for index in range(first, end):
            step = pointer(steps, 4 * index)
            leaf = _split(leaf, _codes(bins, step, words), step, words)
    else:
        for index in range(first, end):
            step = pointer(steps, 5 * index)
            flags = _codes(bins, step, words) & view(spread(step[MASK], words), np.int8)
            leaf = _split(leaf, flags, step, words)
    return leaf


@inlined
def _run_levels(
    steps: NDArray[np.uint32], first: int, end: int, bins: Pointer[np.int8], words: Lanes
) -> Lanes:
    """Run an oblivious tree's ``steps[first:end]``. Return one byte of each row's leaf number."""
    leaf: Lanes = view(words, np.uint8)
    if steps.shape[1] == 4:
        for index in range(first, end):
            step = pointer(steps, 4 * index)
            leaf = leaf | _jumps(_codes(bins, step, words), step, words)
    else:
        for index in range(first, end):
            step = pointer(steps, 5 * index)
            flags = _codes(bins, step, words) & view(spread(step[MASK], words), np.int8)
            leaf = leaf | _jumps(flags, step, words)
    return leaf


@inlined
def _codes(bins: Pointer[np.int8], step: Pointer[np.uint32], words: Lanes) -> Lanes:
    """Load the column of bytes that a step tests."""
    codes: Lanes = load_like(bins, step[COLUMN], view(words, np.int8))
    return codes


@inlined
def _jumps(codes: Lanes, step: Pointer[np.uint32], words: Lanes) -> Lanes:
    """Return a step's jump for the rows that go right, and 0 for the others."""
    goes_right = codes > view(spread(step[CUT], words), np.int8)
    jumps: Lanes = select(goes_right, view(spread(step[JUMP], words), np.uint8), 0)
    return jumps


@inlined
def _split(leaf: Lanes, codes: Lanes, step: Pointer[np.uint32], words: Lanes) -> Lanes:
    """Return each row's leftmost reachable ``leaf`` after one step. `steps` explains the method."""
    moved: Lanes = maximum(leaf, _jumps(codes, step, words))
    shift: Lanes = view(spread(step[SHIFT], words), np.uint8)
    return moved - shift
