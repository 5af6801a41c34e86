"""Tiles of bytes and scores: filling them, testing them at a check, and removing rows that exit.

Tiles have shape (n_tiles, n_columns, TILE). A *place* is a row's position among all the tiles. The
open rows fill the first places, in any order. A row that exits leaves a *gap*, which is filled only
if moving another row there costs less than running the remaining trees on the gap.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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
from earlyvote.support.jit.types import Pointer

_SPARE_PLACES = 16  # The number of spare entries that a list of places needs at its end.
# A limit on the rows that go through the checks together, so that their bytes stay in the cache.
_BIN_BYTES = 1 << 21
_MOVE_COST = 128.0  # For moving one value of every row in a tile, a byte at a time.


class Tiles(NamedTuple):
    bins: NDArray[np.int8]
    """(n_tiles * n_byte_columns * TILE,)"""
    sums: NDArray[np.floating]
    """(n_tiles * n_scores * TILE,) The scores so far, in the trees' precision."""
    rows: NDArray[np.uint32]
    """(n_places,) The row in each place."""
    found: NDArray[np.int32]
    """(n_places,) The verdict of the row in each place, if it exits at this check."""
    stops: NDArray[np.uint64]
    """(n_places // 64,) One bit per place, set if its row exits at this check."""
    gaps: NDArray[np.uint64]
    """(n_places // 64,) One bit per place, set if its row has exited and has not been replaced."""
    listed: NDArray[np.uint32]
    """(2 * n_places + _SPARE_PLACES,) The places of exiting rows, then of rows to move there."""
    picked: NDArray[np.uint64]
    """(64,) For `bin_rows`."""


def tile_request(n_rows: int, n_columns: int, trees: TreeEnsemble, fewest_tiles: int) -> Request:
    """Return the sizes of the arrays in `Tiles`, for as many of ``n_rows`` as fit in the cache."""
    n_rows = min(n_rows, max(_BIN_BYTES // (n_columns or 1) & -PAIR, PAIR))
    n_rows += -n_rows % (PAIR if n_rows > TILE else fewest_tiles * TILE)
    bins, sums = (n_rows * n_columns, np.int8), (n_rows * trees.n_scores, trees.values.dtype.type)
    bits = n_rows // 64, np.uint64
    lists = bits, bits, (2 * n_rows + _SPARE_PLACES, np.uint32)
    return bins, sums, (n_rows, np.uint32), (n_rows, np.int32), *lists, (64, np.uint64)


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
    stops = np.uint64(0)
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
            top = load(sums, 0, 16)
            second = spread(-np.inf if n_scores > 1 else 0.0, top)
            for index in range(1, n_scores):
                other = load(sums, index * TILE, 16)
                leader = select(other > top, index, leader)
                second, top = maximum(second, minimum(other, top)), maximum(other, top)
            lead = (convert(top, np.float64) - convert(second, np.float64)) * unit
            sure = to_bits(lead > rule.margins[check])
            # Both scores may be off. A row that stops must also be sure of its leader.
            distance = magnitude(lead - rule.margins[check])
            distance = (
                minimum(distance, select(lead > rule.margins[check], magnitude(lead), np.inf)) / 2
            )
        is_unsure = distance < slack
        store(tiles.found, place, select(is_unsure, OPEN, leader))
        stops = stops >> np.uint64(16) | (sure | to_bits(is_unsure)) << np.uint64(48)
        pointer(tiles.stops, place >> 6)[0] = stops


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
    for index in range(_list_places(tiles.stops, False, 0, n_places * is_last, stopped)):
        found[stopped[index]] = NEAR_TIE
    for word in range(n_places + 63 >> 6):
        stops[word] = ~gaps[word] if is_last else stops[word] & ~gaps[word]
        gaps[word] |= stops[word]
    n_stopped = _list_places(tiles.stops, True, 0, n_places, stopped)
    asked = rule.checks[check]
    for index in range(n_stopped):
        verdicts[rows[stopped[index]]], n_members[rows[stopped[index]]] = (
            found[stopped[index]],
            asked,
        )
    for index in range(n_stopped if len(out.scores) else 0):
        scores = pointer(out.scores, np.int64(rows[stopped[index]]) * n_scores)
        sums = pointer(tiles.sums, offset(stopped[index], n_scores))
        for score in range(n_scores):
            scores[score] = sums[score * TILE]
    return n_stopped


@helper
def close_gaps(
    tiles: Tiles, n_places: int, n_open: int, n_columns: int, n_scores: int, to_come: float
) -> int:
    """Move the last open rows into the first gaps, and return the number of places still in use.

    Move nothing if that would cost more than the remaining members: ``to_come`` for each tile.
    """
    if n_open == n_places or _MOVE_COST * (n_columns + n_scores) * n_open / n_places >= to_come:
        return n_places
    rows, stopped = pointer(tiles.rows, 0), pointer(tiles.listed, 0)
    n_gaps = _list_places(tiles.gaps, True, 0, n_places, stopped)
    movers = pointer(stopped, n_gaps)
    for move in range(_list_places(tiles.gaps, False, n_places - n_gaps, n_places, movers)):
        gap, mover = stopped[move], movers[move]
        rows[gap] = rows[mover]
        _move_row(tiles.bins, n_columns, mover, gap)
        _move_row(tiles.sums, n_scores, mover, gap)
    for word in range(n_places + 63 >> 6):
        pointer(tiles.gaps, 0)[word] = 0
    return n_open


@helper
def _list_places(
    words: NDArray[np.uint64], is_set: bool, first: int, end: int, places: Pointer[np.uint32]
) -> int:
    """List the places from ``first`` to ``end`` whose bit equals ``is_set``. Return their count."""
    count, every = 0, ~np.uint64(0)
    for start in range(first & -64, end, 64):
        bits = pointer(words, 0)[start >> 6] ^ (np.uint64(0) if is_set else every)
        bits &= every << np.uint64(max(first - start, 0)) & every >> np.uint64(
            max(start + 64 - end, 0)
        )
        target, count = pointer(places, count), count + count_bits(bits)
        while True:  # Write a fixed number, even if too many, so that most words take one round.
            for index in range(_SPARE_PLACES):
                target[index], bits = start + lowest_bit(bits), bits & bits - np.uint64(1)
            if not bits:
                break
            target = pointer(target, _SPARE_PLACES)
    return count


@inlined
def _move_row(tiles: NDArray[np.int8 | np.floating], n_columns: int, mover: int, gap: int) -> None:
    source, target = (
        pointer(tiles, offset(mover, n_columns)),
        pointer(tiles, offset(gap, n_columns)),
    )
    for column in range(0, n_columns * TILE, TILE):
        target[column] = source[column]
