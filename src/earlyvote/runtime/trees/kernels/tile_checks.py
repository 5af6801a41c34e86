"""Tiles of bytes and scores: filling them, testing them at a check, and recording rows that exit.

Tiles have shape (n_tiles, n_columns, TILE). A *place* is a row's position among all the tiles. A
row that exits leaves a *gap*, until `regrouping` moves the open rows together.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.rules.contenders import EVERY_CLASS
from earlyvote.model.rules.stop_rule import NEAR_TIE, OPEN, SCORED, RuleArrays
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.binning import BinningWork, picked_rows, whole_rows
from earlyvote.runtime.trees.kernels.byte_columns import bin_rows
from earlyvote.runtime.trees.kernels.byte_tests import ByteBinning
from earlyvote.runtime.trees.kernels.split_sets import PAIR
from earlyvote.runtime.trees.kernels.steps import TILE
from earlyvote.runtime.trees.kernels.work import Request
from earlyvote.support.jit.decorators import helper, inlined
from earlyvote.support.jit.simd import (
    convert,
    count_bits,
    full,
    load,
    lowest_bit,
    magnitude,
    maximum,
    minimum,
    pointer,
    select,
    spread,
    store,
    to_bits,
)
from earlyvote.support.jit.types import Lanes, Pointer

SQUARE = 16
"""Bytes are transposed in squares of this side. A list of places has as many spare entries."""
N_BUCKETS = 1021
"""For sorting rows by their contenders. It is a prime, so that every class affects the bucket."""
# A limit on the rows that go through the checks together, so that their bytes stay in the cache.
_BIN_BYTES = 1 << 21


class Tiles(NamedTuple):
    bins: NDArray[np.int8]
    """(n_tiles * n_byte_columns * TILE,)"""
    sums: NDArray[np.floating]
    """(n_tiles * n_scores * TILE,) The scores so far, in the trees' precision."""
    rows: NDArray[np.int32]
    """(n_places,) The row in each place."""
    contenders: NDArray[np.int32]
    """(n_places,) A bit for each class that the row has not dropped. A gap has none."""
    found: NDArray[np.int32]
    """(n_places,) The verdict of the row in each place, if it exits at this check."""
    stops: NDArray[np.uint64]
    """(n_places // 64,) One bit per place, set if its row exits at this check."""
    gaps: NDArray[np.uint64]
    """(n_places // 64,) One bit per place, set if its row has exited and has not been replaced."""
    listed: NDArray[np.uint32]
    """(2 * n_places + SQUARE,) Room for two lists of places."""
    picked: NDArray[np.uint64]
    """(64,) For `bin_rows`."""
    turned: NDArray[np.int8]
    """((n_places + SQUARE) * SQUARE,) This and the next two are for `regrouping`."""
    spare_sums: NDArray[np.floating]
    counts: NDArray[np.uint32]


def tile_request(n_rows: int, n_columns: int, trees: TreeEnsemble, fewest_tiles: int) -> Request:
    """Return the sizes of the arrays in `Tiles`, for as many of ``n_rows`` as fit in the cache."""
    n_rows = min(n_rows, max(_BIN_BYTES // (n_columns or 1) & -PAIR, PAIR))
    n_rows += -n_rows % (PAIR if n_rows > TILE else fewest_tiles * TILE)
    dtype, by_place, bits = trees.values.dtype.type, (n_rows, np.int32), (n_rows // 64, np.uint64)
    bins = n_rows * n_columns + SQUARE * TILE, np.int8  # The last square may run past the columns.
    lists = by_place, by_place, by_place, bits, bits, (2 * n_rows + SQUARE, np.uint32)
    moving = ((n_rows + SQUARE) * SQUARE, np.int8), (n_rows, dtype), (N_BUCKETS, np.uint32)
    return bins, (n_rows * trees.n_scores, dtype), *lists, (64, np.uint64), *moving


@inlined
def offset(place: int, n_columns: int) -> int:
    """Return the index of a place's first column."""
    return (place & -TILE) * n_columns + (place & TILE - 1)


@inlined
def bin_tiles(
    X: NDArray[np.floating],
    binning: ByteBinning,
    tiles: Tiles,
    n_rows: int,
    are_adjacent: bool,
    work: BinningWork,
) -> bool:
    """Call `bin_rows` on the rows of X that are listed in the first ``n_rows`` places."""
    listed = pointer(tiles.rows, 0)
    for first in range(0, n_rows, 64):
        if are_adjacent:
            rows = whole_rows(X, int(np.int64(listed[first])), work.padded)
        else:
            rows = picked_rows(X, listed, n_rows, first, work.padded)
        bins = pointer(tiles.bins, offset(first, len(binning.byte_columns)))
        if not bin_rows(rows, binning, bins, work, pointer(tiles.picked, 0)):
            return False
    return True


@helper
def start_tiles(tiles: Tiles, n_rows: int, start: NDArray[np.float64]) -> None:
    """Set the scores of the rows in the first ``n_rows`` places."""
    n_scores, listed = start.shape[1], pointer(tiles.rows, 0)
    for first in range(0, n_rows, TILE):
        for score in range(n_scores):
            sums = pointer(tiles.sums, first * n_scores + score * TILE)
            given, intercept = pointer(start, score), start[0, score]
            for lane in range(TILE):
                sums[lane] = intercept
            for lane in range(min(TILE, n_rows - first) if len(start) > 1 else 0):
                sums[lane] = given[np.int64(listed[first + lane]) * n_scores]
    for word in range(n_rows + 63 >> 6):
        pointer(tiles.gaps, 0)[word] = 0
    for place in range(n_rows + -n_rows % TILE):
        pointer(tiles.contenders, 0)[place] = EVERY_CLASS


@helper
def record_scores(
    tiles: Tiles, first: int, n_rows: int, unit: float, asked: int, out: Outcome
) -> None:
    """Fill ``out`` for ``n_rows`` of the tile that begins at ``first``, when there is no rule."""
    rows, n_scores = pointer(tiles.rows, first), out.scores.shape[1] if len(out.scores) else 0
    verdicts, n_members = pointer(out.verdicts, 0), pointer(out.n_members, 0)
    for lane in range(n_rows):
        row = np.int64(rows[lane])
        verdicts[row], n_members[row] = SCORED, asked
    for index in range(n_scores):
        scores = pointer(out.scores, index)
        sums = pointer(tiles.sums, first * n_scores + index * TILE)
        for lane in range(n_rows):
            scores[np.int64(rows[lane]) * n_scores] = sums[lane] * unit


@inlined
def count_ties(verdicts: NDArray[np.intp], n_rows: int) -> int:
    n_ties = 0
    for row in range(n_rows):
        n_ties += pointer(verdicts, 0)[row] == NEAR_TIE
    return n_ties


@helper
def judge_tile(
    tiles: Tiles, first: int, n_scores: int, rule: RuleArrays, check: int, unit: float, slack: float
) -> None:
    """A SIMD `verdict` for the tile that begins at ``first``. It fills ``found`` and ``stops``.

    The sums are in multiples of ``unit``, and may be off by ``slack``. If that could change a row's
    verdict, the row leaves the tile as `OPEN`.
    """
    cuts, n_cuts = pointer(rule.cuts, check * rule.cuts.shape[1]), rule.cuts.shape[1]
    stops, classes = np.uint64(0), EVERY_CLASS
    if len(rule.max_deficits):
        classes = contenders_of(tiles, first, TILE) & (1 << n_scores) - 1
    # If the tile has just two contenders, every open row has both, and must keep them.
    may_drop = len(rule.max_deficits) > 0 and count_bits(classes) > 2
    for place in range(first, first + TILE, 16):
        sums, leader = pointer(tiles.sums, offset(place, n_scores)), full(16, 0, np.int32)
        if len(rule.cuts):
            score = convert(load(sums, (n_scores - 1) * TILE, 16), np.float64) * unit
            sure, distance = ~np.uint64(0), full(16, np.inf, np.float64)
            for low in range(0, n_cuts, 2):
                is_above = score > cuts[low + 1]
                leader = select(is_above, leader + 1, leader)
                sure &= to_bits(is_above | (score < cuts[low]))
                nearer = minimum(magnitude(score - cuts[low]), magnitude(score - cuts[low + 1]))
                distance = minimum(distance, nearer)
        else:
            contenders = load(tiles.contenders, place, 16)
            leader, top, second = _best_two(
                sums, n_scores, classes, contenders, may_drop & (check > 0)
            )
            lead = (convert(top, np.float64) - convert(second, np.float64)) * unit
            sure = to_bits(lead > rule.margins[check])
            # Both scores may be off. A row that stops must also be sure of its leader.
            distance = magnitude(lead - rule.margins[check])
            distance = (
                minimum(distance, select(lead > rule.margins[check], magnitude(lead), np.inf)) / 2
            )
            if may_drop:
                deficits = pointer(rule.max_deficits, check * n_scores)
                dropped, nearest = _too_far_behind(sums, classes, top, deficits, unit)
                store(tiles.contenders, place, contenders ^ contenders & dropped)
                nearest = select(lead > rule.margins[check], np.inf, nearest / 2)
                distance = minimum(distance, nearest)
        is_unsure = distance < slack
        store(tiles.found, place, select(is_unsure, OPEN, leader))
        stops = stops >> np.uint64(16) | (sure | to_bits(is_unsure)) << np.uint64(48)
        pointer(tiles.stops, place >> 6)[0] = stops


@helper
def contenders_of(tiles: Tiles, first: int, n_places: int) -> int:
    """Return the classes that any of ``n_places`` rows from ``first`` on has not dropped."""
    union, contenders = np.int32(0), pointer(tiles.contenders, first)
    for place in range(n_places):
        union = np.int32(union | contenders[place])
    return int(union)


@inlined
def has_any(classes: int, first: int, count: int) -> bool:
    """Whether a set of ``classes`` has any of the ``count`` from ``first`` on."""
    return classes == EVERY_CLASS or classes >> first & (1 << count) - 1 != 0


@inlined
def _best_two(
    sums: Pointer[np.floating], n_scores: int, classes: int, contenders: Lanes, rows_differ: bool
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the leader among ``classes`` for each of 16 rows, its sum, and the runner-up's.

    If ``rows_differ``, a row counts only its own ``contenders``.
    """
    leader, top = full(16, 0, np.int32), spread(-np.inf, load(sums, 0, 16))
    second = top if n_scores > 1 else spread(0.0, top)
    for index in range(n_scores):
        if has_any(classes, index, 1):
            other = load(sums, index * TILE, 16)
            if rows_differ:
                other = select(contenders << 31 - index < 0, other, -np.inf)
            leader = select(other > top, index, leader)
            second, top = maximum(second, minimum(other, top)), maximum(other, top)
    return leader, top, second


@inlined
def _too_far_behind(
    sums: Pointer[np.floating],
    classes: int,
    top: Lanes,
    max_deficits: Pointer[np.float64],
    unit: float,
) -> tuple[Lanes, Lanes]:
    """Return which ``classes`` each of 16 rows drops, and how near any is to its limit."""
    dropped, nearest = full(16, 0, np.int64), full(16, np.inf, np.float64)
    while classes:
        index, classes = lowest_bit(classes), classes & classes - 1
        other = convert(load(sums, index * TILE, 16), np.float64)
        excess = (convert(top, np.float64) - other) * unit - max_deficits[index]
        dropped = dropped | select(excess > 0, full(16, 1 << index, np.int64), 0)
        nearest = minimum(magnitude(excess), nearest)
    return convert(dropped, np.int32), nearest


@helper
def record_stopped(
    tiles: Tiles, n_places: int, n_scores: int, rule: RuleArrays, check: int, out: Outcome
) -> int:
    """Fill ``out`` for the rows that exit at this check, mark them as gaps, and return their count.

    Each step is one loop over all tiles, because the processor mispredicts the end of a short loop.
    """
    rows, found, stopped = pointer(tiles.rows, 0), pointer(tiles.found, 0), pointer(tiles.listed, 0)
    verdicts, n_members = pointer(out.verdicts, 0), pointer(out.n_members, 0)
    stops, gaps = pointer(tiles.stops, 0), pointer(tiles.gaps, 0)
    is_last = check == len(rule.checks) - 1
    for index in range(list_places(tiles.stops, False, n_places * is_last, stopped)):
        found[stopped[index]] = NEAR_TIE
    for word in range(n_places + 63 >> 6):
        stops[word] = ~gaps[word] if is_last else stops[word] & ~gaps[word]
        gaps[word] |= stops[word]
    n_stopped = list_places(tiles.stops, True, n_places, stopped)
    asked = rule.checks[check]
    for index in range(n_stopped):
        verdicts[rows[stopped[index]]], n_members[rows[stopped[index]]] = (
            found[stopped[index]],
            asked,
        )
    for index in range(n_stopped if len(rule.max_deficits) else 0):
        pointer(tiles.contenders, 0)[stopped[index]] = 0
    for index in range(n_stopped if len(out.scores) else 0):
        scores = pointer(out.scores, np.int64(rows[stopped[index]]) * n_scores)
        sums = pointer(tiles.sums, offset(stopped[index], n_scores))
        for score in range(n_scores):
            scores[score] = sums[score * TILE]
    return n_stopped


@helper
def list_places(
    words: NDArray[np.uint64], is_set: bool, end: int, places: Pointer[np.uint32]
) -> int:
    """List the places before ``end`` whose bit equals ``is_set``. Return their count."""
    count, every = 0, ~np.uint64(0)
    for start in range(0, end, 64):
        bits = pointer(words, 0)[start >> 6] ^ (np.uint64(0) if is_set else every)
        bits &= every >> np.uint64(max(start + 64 - end, 0))
        target, count = pointer(places, count), count + count_bits(bits)
        while True:  # Write a fixed number, even if too many, so that most words take one round.
            for index in range(SQUARE):
                target[index], bits = start + lowest_bit(bits), bits & bits - np.uint64(1)
            if not bits:
                break
            target = pointer(target, SQUARE)
    return count
