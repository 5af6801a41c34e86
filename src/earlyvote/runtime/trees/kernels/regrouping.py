"""Regrouping the open rows after a check, so that the members to come run on fewer tiles.

A row that exits leaves a *gap*, which costs as much to run as a row. A class runs on a pair of
tiles if any of their rows still has it among its `contenders`. So the open rows are packed into the
first places, and those with the same contenders are put together. Otherwise they keep their order.
"""

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.contenders import EVERY_CLASS
from earlyvote.model.rules.stop_rule import RuleArrays
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.split_sets import PAIR
from earlyvote.runtime.trees.kernels.steps import TILE
from earlyvote.runtime.trees.kernels.tile_checks import (
    N_BUCKETS,
    SQUARE,
    Tiles,
    contenders_of,
    list_places,
    offset,
    record_stopped,
)
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import count_bits, load, pointer, prefetch, store, transpose
from earlyvote.support.jit.types import Pointer

# In nanoseconds for one row: listing it, sorting it, and moving one byte column or one score.
_LIST_COST, _SORT_COST, _COLUMN_COST, _SCORE_COST = 1.5, 4.0, 0.18, 0.8
_MIXING = 1.15  # However the rows are sorted, their tiles run this much more than they need.


@inlined
def finish_check(
    tiles: Tiles,
    n_places: int,
    n_open: int,
    n_columns: int,
    n_scores: int,
    rule: RuleArrays,
    check: int,
    member_cost: float,
    out: Outcome,
) -> tuple[int, int]:
    """Record the rows that exit, after `judge_tile`. Return the new ``n_places`` and ``n_open``.

    ``member_cost`` is the time in nanoseconds for which one member runs on one place.
    """
    n_open -= record_stopped(tiles, n_places, n_scores, rule, check, out)
    checks, sorts = rule.checks, skips_classes(rule, out)
    wasted = _wasted_places(tiles, n_places, n_scores) if sorts else n_places - n_open
    # Rows exit ever more slowly, so a late regrouping serves for longer before the next one is due.
    n_ahead = min(checks[-1] - checks[check], max(checks[check], checks[-1] // 5))
    cost = (_LIST_COST + _COLUMN_COST * n_columns) * (n_places + n_open) / 2
    cost += (_SORT_COST * sorts + _SCORE_COST * n_scores) * n_open
    if n_open == 0 or wasted * member_cost * n_ahead <= cost:
        return n_places, n_open
    _regroup(tiles, n_places, n_columns, n_scores, sorts)
    return n_open, n_open


@inlined
def skips_classes(rule: RuleArrays, out: Outcome) -> bool:
    """Whether dropped classes may be skipped. If the scores are wanted, all must be complete."""
    return len(rule.max_deficits) > 0 and len(out.scores) == 0


@inlined
def wanted_scores(tiles: Tiles, pair: int, n_places: int, rule: RuleArrays, out: Outcome) -> int:
    """Return the classes whose scores the pair of tiles at place ``pair`` needs."""
    if not skips_classes(rule, out):
        return EVERY_CLASS
    return contenders_of(tiles, pair, min(PAIR, n_places - pair))


@helper
def _wasted_places(tiles: Tiles, n_places: int, n_scores: int) -> float:
    """Return the work that no open row needs, in places that run every class."""
    running = needed = 0
    every_class = (1 << n_scores) - 1
    for pair in range(0, n_places, PAIR):
        n_used = min(PAIR, n_places - pair)
        running += n_used * count_bits(contenders_of(tiles, pair, n_used) & every_class)
    for place in range(n_places):
        needed += count_bits(pointer(tiles.contenders, 0)[place] & every_class)
    return (running - _MIXING * needed) / n_scores - PAIR / 2


@helper
def _regroup(tiles: Tiles, n_places: int, n_columns: int, n_scores: int, sorts: bool) -> None:
    """Move the open rows into the first places."""
    order = pointer(tiles.listed, 0)
    n_open = list_places(tiles.gaps, False, n_places, order)
    if sorts:
        order = pointer(order, n_places)
        _sort_by_contenders(tiles, pointer(tiles.listed, 0), n_open, order)
    for place in range(n_open, n_open + SQUARE):
        order[place] = 0
    for column in range(0, n_columns, SQUARE):
        _reorder_bytes(tiles, n_places, n_columns, column, order, n_open)
    _reorder(pointer(tiles.rows, 0), order, n_open, pointer(tiles.found, 0), TILE)
    _reorder(pointer(tiles.contenders, 0), order, n_open, pointer(tiles.found, 0), TILE)
    for place in range(n_open, n_open + -n_open % TILE):
        pointer(tiles.contenders, 0)[place] = 0
    for place in range(n_open):
        order[place] = offset(order[place], n_scores)
    for score in range(n_scores):
        sums, spare = pointer(tiles.sums, score * TILE), pointer(tiles.spare_sums, 0)
        _reorder(sums, order, n_open, spare, n_scores * TILE)
    for word in range(n_places + 63 >> 6):
        pointer(tiles.gaps, 0)[word] = 0


@inlined
def _sort_by_contenders(
    tiles: Tiles, places: Pointer[np.uint32], n_open: int, ordered: Pointer[np.uint32]
) -> None:
    """A counting sort. With many classes, some different sets of contenders share a bucket."""
    counts, buckets = pointer(tiles.counts, 0), pointer(tiles.found, 0)
    for bucket in range(N_BUCKETS):
        counts[bucket] = 0
    for index in range(n_open):
        contenders = np.uint32(pointer(tiles.contenders, 0)[places[index]])
        buckets[index] = contenders % np.uint32(N_BUCKETS)
        counts[buckets[index]] += 1
    total = 0
    for bucket in range(N_BUCKETS):
        counts[bucket], total = total, total + counts[bucket]
    for index in range(n_open):
        ordered[counts[buckets[index]]] = places[index]
        counts[buckets[index]] += 1


@inlined
def _reorder(
    values: Pointer[np.number],
    order: Pointer[np.uint32],
    n_open: int,
    spare: Pointer[np.number],
    tile_stride: int,
) -> None:
    """Put ``values[order]`` into the first places of one column."""
    for place in range(n_open):
        spare[place] = values[order[place]]
    for first in range(0, n_open, TILE):
        source, target = pointer(spare, first), pointer(values, first // TILE * tile_stride)
        for lane in range(min(TILE, n_open - first)):
            target[lane] = source[lane]


@inlined
def _reorder_bytes(
    tiles: Tiles, n_places: int, n_columns: int, column: int, order: Pointer[np.uint32], n_open: int
) -> None:
    """`_reorder` for up to 16 byte columns. Once transposed, a row's bytes move as one vector."""
    bins: NDArray[np.int8] = tiles.bins[column * TILE :]
    square, by_row = pointer(tiles.turned, 0), pointer(tiles.turned, SQUARE * SQUARE)
    for first in range(0, n_places, SQUARE):
        source = pointer(bins, offset(first, n_columns))
        for line in range(0, SQUARE * SQUARE, 64):  # A sixteenth of the next tile's part.
            prefetch(bins, offset(first + TILE & -TILE, n_columns) + first % TILE * SQUARE + line)
        transpose(source, TILE, pointer(by_row, first * SQUARE), SQUARE, SQUARE)
    for first in range(0, n_open, SQUARE):
        for lane in range(SQUARE):
            store(square, lane * SQUARE, load(by_row, order[first + lane] * SQUARE, SQUARE))
        transpose(square, SQUARE, square, SQUARE, SQUARE)
        target = pointer(bins, offset(first, n_columns))
        for line in range(min(SQUARE, n_columns - column)):
            store(target, line * TILE, load(square, line * SQUARE, SQUARE))
