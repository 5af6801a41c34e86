"""A cascade in precision: 16-bit leaf values, which settle nearly every label exactly.

A label or a band does not need a sum's last bits. So every leaf is rounded to a whole number of one
*unit*, and the kernel adds those. The *slack* is a proven bound on how far such a sum can be from
the original's: each tree's largest rounding error, plus the original's own error in adding. If a
row's sum is further than the slack from the rule's boundary, the rule treats it as it would the
true sum. Any other row runs again in full precision. Verdicts and member counts are thus unchanged.

The bytes are added as in Faiss's fast scan (Douze et al., "The Faiss Library", 2024), which builds
on Quicker ADC (André, Kermarrec and Le Scouarnec, 2019). Those accept the rounding error.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import Grouping
from earlyvote.runtime.trees.kernels.pieces import MAX_LEAVES
from earlyvote.runtime.trees.kernels.split_sets import PAIR
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.scratch import aligned_zeros
from earlyvote.support.jit.simd import (
    convert,
    full,
    interleave,
    load,
    load_like,
    pointer,
    store,
    view,
)
from earlyvote.support.jit.tables import has_extension, pick_byte_pairs, pick_in_part
from earlyvote.support.jit.types import Lanes, Pointer

_LINE, _PART = 64, 16  # AVX2 looks up in a part of 16 bytes.
MOST_AVX2_LEAVES = 128
"""In a larger tree, shuffling through all the parts is slower than loading whole values."""
MOST_TREES = 256
"""The bytes of this many trees can be added up in 16 bits."""
_LEAST_SPAN, _LARGEST_SPAN = 64, 2**16 - 2  # From a tree's least leaf to its greatest, in units.


class RoundedLeaves(NamedTuple):
    """Leaf values in units. As in `ByteTrees`, a "tree" is a piece."""

    tables: NDArray[np.uint8]
    """(width, n_trees, 4, n_places) The low and high byte of each leaf, less its tree's least.

    Then come the same two tables as `_differences`.
    """
    floors: NDArray[np.int64]
    """(width, n_trees + 1) The running total of the trees' least leaves."""
    start: NDArray[np.float64]
    """(1, n_scores) The intercept."""
    slack: NDArray[np.float64]
    """(n_members + 1,) The most that a score can be off after each number of members."""
    unit: float
    """The score that one unit stands for, or 0 if the leaves have not been rounded."""


NOT_ROUNDED = RoundedLeaves(
    np.empty((0, 0, 0, 0), np.uint8), np.empty((0, 0), np.int64), np.empty((0, 0)), np.empty(0), 0.0
)


@np.errstate(under="ignore")
def round_leaves(
    values: NDArray[np.floating],
    leaf_starts: NDArray[np.int64],
    first_pieces: NDArray[np.intp],
    grouping: Grouping,
    intercept: NDArray[np.floating],
) -> RoundedLeaves:
    """Round ``values`` (width, n_leaves). The other arguments are as in `ByteTrees`."""
    n_leaves, firsts = np.diff(leaf_starts), leaf_starts[:-1]
    if n_leaves.max() > MAX_LEAVES:
        return NOT_ROUNDED
    n_groups, n_members, per_member, width = grouping
    true, start = values[:, : leaf_starts[-1]].astype(np.float64), intercept.astype(np.float64)

    def worst_so_far(
        at_start: NDArray[np.float64], by_leaf: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Add up each tree's largest magnitude. Return (n_members + 1,) the worst score's total."""
        by_tree = np.maximum.reduceat(abs(by_leaf), leaf_starts[first_pieces[:-1]], axis=1)
        by_member = by_tree.reshape(width, n_groups, n_members, per_member).sum(axis=3)
        by_score = by_member.transpose(1, 0, 2).reshape(-1, n_members)
        return np.asarray(np.column_stack([abs(at_start), by_score]).cumsum(axis=1).max(axis=0))

    largest = worst_so_far(start, true)
    spans = np.maximum.reduceat(true, firsts, axis=1) - np.minimum.reduceat(true, firsts, axis=1)
    # Sums of units must be whole numbers that both the scores' dtype and an int32 hold exactly.
    most_units = 2.0 ** min(np.finfo(values.dtype).nmant, 30)
    unit = float(max(spans.max() / _LARGEST_SPAN, largest[-1] / most_units, 1e-290))
    # A few huge leaves, as in a fit that diverged, leave too few bits for the other trees.
    if np.quantile(spans, 0.9) < _LEAST_SPAN * unit or n_members * per_member > most_units / 8:
        return NOT_ROUNDED
    units, start_units = np.rint(true / unit), np.rint(start / unit)

    # Each of the original's additions may be off by half a last place of the largest possible sum.
    half_place = float(np.finfo(values.dtype).eps) / 2
    adding = (
        half_place * per_member * largest.cumsum() * np.exp(half_place * per_member * n_members)
    )
    rounding = worst_so_far(start - start_units * unit, true - units * unit)
    # The last term covers the float64 arithmetic here, and in the kernel's test.
    slack = rounding + adding + 2.0**-40 * (largest + rounding)

    least = np.minimum.reduceat(units, firsts, axis=1)
    tree = np.arange(len(n_leaves)).repeat(n_leaves)
    above, leaf = (units - least[:, tree]).astype(np.uint16), np.arange(len(tree)) - firsts[tree]
    n_places = int(n_leaves.max() + -n_leaves.max() % _LINE)
    tables = aligned_zeros((width, len(n_leaves), 4, n_places), np.uint8)
    tables[:, tree, 0, leaf], tables[:, tree, 1, leaf] = above & 255, above >> 8
    tables[:, :, 2:] = _differences(tables[:, :, :2])
    floors = np.zeros((width, len(n_leaves) + 1), np.int64)
    floors[:, 1:] = least.astype(np.int64).cumsum(axis=1)
    return RoundedLeaves(tables, floors, start_units[None], slack, unit)


def _differences(tables: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return each byte XOR the one a part earlier.

    A leaf's byte is then the XOR of its place in all the parts up to its own. That takes fewer
    instructions than picking the one right part.
    """
    differences = tables.copy()
    differences[..., _PART:] ^= tables[..., :-_PART]
    return differences


@helper
def add_rounded(
    table: Pointer[np.uint8],
    n_places: int,
    n_leaves: int,
    leaves: Pointer[np.uint8],
    n_trees: int,
    totals: Pointer[np.uint16],
    n_rows: int,
) -> None:
    """Add the bytes of ``leaves`` (n_trees, PAIR) to the ``totals`` (2 * PAIR,) of one score.

    ``table`` (n_trees, 4, n_places) belongs to these trees, which have up to ``n_leaves`` each.
    """
    batch = leaves, n_trees, totals, n_rows
    if has_extension("avx512vbmi"):
        _add_bytes(table, n_places, n_leaves, *batch, full(64, 0, np.uint8))
    elif n_leaves <= 2 * _PART:  # The usual sizes are constants, so that their loops unroll.
        _add_bytes(table, n_places, 2 * _PART, *batch, full(32, 0, np.uint8))
    elif n_leaves <= 4 * _PART:
        _add_bytes(table, n_places, 4 * _PART, *batch, full(32, 0, np.uint8))
    else:
        _add_bytes(table, n_places, n_leaves, *batch, full(32, 0, np.uint8))


@inlined
def _add_bytes(
    table: Pointer[np.uint8],
    n_places: int,
    n_leaves: int,
    leaves: Pointer[np.uint8],
    n_trees: int,
    totals: Pointer[np.uint16],
    n_rows: int,
    zeros: Lanes,
) -> None:
    """`add_rounded`, for as many rows at a time as ``zeros`` has bytes."""
    # A 16-bit lane holds the bytes of an even and an odd row. Adding whole lanes, and the odd rows'
    # bytes again on their own, is enough to recover both totals. So nothing is widened in the loop.
    like, quarter = view(zeros, np.uint16), PAIR // 2
    for row in range(0, n_rows, 64 if has_extension("avx512vbmi") else 32):
        own = pointer(totals, row // 2)
        low_both, low_odd = load_like(own, 0, like), load_like(own, quarter, like)
        high_both, high_odd = load_like(own, 2 * quarter, like), load_like(own, 3 * quarter, like)
        for tree in range(n_trees):
            reached = load_like(leaves, tree * PAIR + row, zeros)
            picked = _pick(pointer(table, 4 * tree * n_places), reached, n_leaves, n_places)
            low, high = view(picked[0], np.uint16), view(picked[1], np.uint16)
            low_both, low_odd = low_both + low, low_odd + (low >> 8)
            high_both, high_odd = high_both + high, high_odd + (high >> 8)
        store(own, 0, low_both)
        store(own, quarter, low_odd)
        store(own, 2 * quarter, high_both)
        store(own, 3 * quarter, high_odd)


@inlined
def _pick(
    table: Pointer[np.uint8], reached: Lanes, n_leaves: int, n_places: int
) -> tuple[Lanes, Lanes]:
    """Return the low and high bytes of the leaves that are ``reached`` in one tree."""
    if has_extension("avx512vbmi"):
        low, high = pick_byte_pairs(table, reached, n_leaves, n_places)
        return low, high
    lows, highs = pointer(table, 2 * n_places), pointer(table, 3 * n_places)
    low, high, index = pick_in_part(lows, 0, reached), pick_in_part(highs, 0, reached), reached
    for first in range(_PART, n_leaves, _PART):
        index = index - _PART  # It turns negative once the parts have passed its leaf.
        low, high = low ^ pick_in_part(lows, first, index), high ^ pick_in_part(highs, first, index)
    return low, high


@helper
def move_totals(
    totals: Pointer[np.uint16],
    floor: int,
    sums: NDArray[np.floating],
    tile_stride: int,
    n_rows: int,
) -> None:
    """Add the ``totals`` of up to `MOST_TREES` and their ``floor`` to one score, and clear them.

    The second tile's scores start at ``sums[tile_stride]``.
    """
    quarter = PAIR // 2
    for row in range(0, n_rows + -n_rows % 64, 32):
        own = pointer(totals, row // 2)
        units = _by_row(own, quarter) + (_by_row(pointer(own, 2 * quarter), quarter) << 8) + floor
        added, target = convert(units, sums.dtype), row // quarter * tile_stride + row % quarter
        store(sums, target, load_like(sums, target, added) + added)


@inlined
def _by_row(totals: Pointer[np.uint16], odd_offset: int) -> Lanes:
    """Return the totals of one byte for 32 rows, and clear them."""
    both, odd = load(totals, 0, 16), load(totals, odd_offset, 16)
    store(totals, 0, full(16, 0, np.uint16))
    store(totals, odd_offset, full(16, 0, np.uint16))
    by_row: Lanes = convert(interleave(both - (odd << 8), odd), np.int32)
    return by_row
