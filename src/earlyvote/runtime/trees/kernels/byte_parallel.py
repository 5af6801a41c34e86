"""The byte-parallel kernel, which applies each split of a boosted tree to hundreds of rows at once.

A tile stores one array of bytes for each column, and one array of sums for each score. A batch of
trees takes two phases:

1. Find each row's leaves, as bytes. `split_sets` is quicker where many rows go through many splits,
   and `byte_splits` takes the rest.
2. Add their values. `lookup` keeps the original model's order and precision, so the scores are
   identical to the original's. Where only verdicts are wanted, `rounded_leaves` goes first.

It builds on QuickScorer (Lucchese et al., "QuickScorer: A Fast Algorithm to Rank Documents with
Additive Ensembles of Regression Trees", 2015), which finds the leftmost leaf that no split rules
out. It puts rows in SIMD lanes, as do V-QuickScorer (Lucchese et al., "Exploiting CPU SIMD
Extensions to Speed-up Document Scoring with Tree Ensembles", 2016) and RapidScorer (Ye et al.,
"RapidScorer: Fast Tree Ensemble Evaluation by Maximizing Compactness in Data Level
Parallelization", 2018). Those keep a bit for every leaf, and visit the splits feature by feature.
This kernel keeps one byte per row for up to 256 leaves, and goes tree by tree, which lets rows exit
between trees.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.sparse import Entries
from earlyvote.model.rules.stop_rule import OPEN, RuleArrays
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.binning import (
    BinningWork,
    binning_request,
)
from earlyvote.runtime.trees.kernels.byte_columns import OnBytes
from earlyvote.runtime.trees.kernels.byte_splits import (
    BATCH,
    find_leaves_by_bytes,
    find_leaves_by_levels,
)
from earlyvote.runtime.trees.kernels.byte_tests import ByteBinning
from earlyvote.runtime.trees.kernels.costs import ByProcessor
from earlyvote.runtime.trees.kernels.kernel import Job
from earlyvote.runtime.trees.kernels.lookup import (
    add_leaves,
    add_singly,
    add_wide_leaves,
    fits_registers,
)
from earlyvote.runtime.trees.kernels.pieces import MAX_LEAVES
from earlyvote.runtime.trees.kernels.regrouping import finish_check, wanted_scores
from earlyvote.runtime.trees.kernels.rounded_leaves import (
    MOST_AVX2_LEAVES,
    MOST_TREES,
    NOT_ROUNDED,
    RoundedLeaves,
    add_rounded,
    move_totals,
)
from earlyvote.runtime.trees.kernels.split_sets import (
    NO_SETS,
    PAIR,
    SetTrees,
    find_leaves_by_sets,
    make_sets,
)
from earlyvote.runtime.trees.kernels.steps import (
    TILE,
    ByteTrees,
)
from earlyvote.runtime.trees.kernels.tile_checks import (
    Tiles,
    bin_tiles,
    count_ties,
    has_any,
    judge_tile,
    record_scores,
    start_tiles,
    tile_request,
)
from earlyvote.runtime.trees.kernels.work import Request, WorkArrays
from earlyvote.support.jit.decorators import compiles_for, deferrable, helper, inlined, kernel
from earlyvote.support.jit.simd import (
    convert,
    full,
    load,
    pointer,
    store,
)
from earlyvote.support.jit.tables import has_extension
from earlyvote.support.jit.types import Pointer

# For one tile: a split on bytes, a split on sets, and the lookup of one tree's values for a score.
_BYTE_SPLIT_COST, _SET_SPLIT_COST = ByProcessor(2.8, 3.8, 15.0), ByProcessor(1.5, 1.7, 3.0)
_LOOKUP_COST = ByProcessor(40.0, 50.0, 70.0)
_NARROW_SHARE = 0.35  # What a narrow tile costs, as a share of a whole one.
_SPLIT_COST, _TREE_COST = 2.8, 40.0  # The kernel's own, rougher costs, for when to move rows.
_ROUNDED_SHARE = 0.6  # What a member costs with rounded leaves, as a share of its full cost.
_NARROW = 64  # A tile with at most this many rows runs on this many lanes.
_STRETCH_BYTES = 1 << 18


class ByteParallel(OnBytes):
    block_rows = range(PAIR, 1 << 14, PAIR)

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        return self._trees_cost(n_rows, job, has_sets=self._levels is None)

    def _trees_cost(self, n_rows: int, job: Job, has_sets: bool) -> float:
        n_tiles, n_left = divmod(n_rows, TILE)
        last_tile = 1.0 if n_left > _NARROW else _NARROW_SHARE * (n_left > 0)
        n_pieces, n_steps = self.member_size
        splitting = (_SET_SPLIT_COST if has_sets and n_rows > TILE else _BYTE_SPLIT_COST).here
        adding = _LOOKUP_COST.here * n_pieces * self.trees.width
        return (n_tiles + last_tile) * job.middle_check * (splitting * n_steps + adding)

    def binning_cost(self, n_rows: int, job: Job) -> float:
        if (steps := self.steps(job)) is None:
            return np.inf
        # Only the layout shows whether the trees have too many thresholds for sets.
        left_out = self._trees_cost(n_rows, job, steps.sets is not NO_SETS) - self.cost(n_rows, job)
        return steps.binning.cost(n_rows) + left_out

    def slack(self, job: Job) -> float:
        if (steps := self.steps(job)) is None:
            return 0.0
        is_small = steps.rounded.tables.shape[3] <= MOST_AVX2_LEAVES
        may_round = compiles_for("avx2" if is_small else "avx512vbmi")
        return float(steps.rounded.slack.max(initial=0)) if may_round else 0.0

    @property
    def function(self) -> Callable[..., int]:
        return _score_tiles

    def arguments(self, job: Job) -> tuple[object, ...]:
        steps = self.steps(job)
        assert steps is not None
        may_round = job.is_rough or (job.rule is not None and job.start is None)
        rounded = steps.rounded if may_round else NOT_ROUNDED
        start = job.starting_scores(self.trees)
        return steps.binning, steps.trees, steps.sets, rounded, start, job.arrays

    def request(self, n_rows: int, job: Job) -> Request:
        steps = self.steps(job)
        assert steps is not None
        tiles = tile_request(n_rows, steps.n_byte_columns, self.trees, fewest_tiles=1)
        leaves = (2 * BATCH * PAIR, np.uint8), (TILE, np.uint16)
        own = (
            *tiles,
            *leaves,
            (2 * PAIR * self.trees.width, np.uint16),
            (steps.sets.n_words, np.uint64),
        )
        return *own, *binning_request(self.trees.n_features, job.precision)


class _Work(NamedTuple):
    leaves: NDArray[np.uint8]
    """(2 * BATCH * PAIR,) The leaves that a pair of tiles reaches in a batch of trees."""
    wide_leaves: NDArray[np.uint16]
    """(TILE,) One tile's leaves in an oblivious tree with more than 256 of them."""
    totals: NDArray[np.uint16]
    """(width * 2 * PAIR,) For `add_rounded`. They are zero between its runs."""
    sets: NDArray[np.uint64]


class _Layout(NamedTuple):
    trees: ByteTrees
    sets: SetTrees
    rounded: RoundedLeaves
    n_columns: int


_N_TILES, _N_WORK = len(Tiles._fields), len(Tiles._fields) + len(_Work._fields)


@deferrable()
@kernel
def _score_tiles(
    X: NDArray[np.floating],
    verdicts: NDArray[np.intp],
    n_members: NDArray[np.intp],
    scores: NDArray[np.float64],
    binning: ByteBinning,
    trees: ByteTrees,
    sets: SetTrees,
    rounded: RoundedLeaves,
    start: NDArray[np.float64],
    rule: RuleArrays,
    memory: WorkArrays,
) -> int:
    """Run the rule on X (n_rows, n_features), and fill the three arrays of an `Outcome`.

    Scores begin at ``start``, of shape (n_rows, n_scores) or (1, n_scores). ``memory`` holds
    `Tiles`, a `_Work` and a `BinningWork`. Return the number of near ties, or -1 if ``binning``
    expects finite values and X has NaN or infinity.
    """
    tiles, work = Tiles(*memory[:_N_TILES]), _Work(*memory[_N_TILES:_N_WORK])
    binning_work, out = BinningWork(*memory[_N_WORK:]), Outcome(verdicts, n_members, scores)
    layout, listed = (
        _Layout(trees, sets, rounded, len(binning.byte_columns)),
        pointer(tiles.rows, 0),
    )
    # Without a byte shuffle, a rounded value is no quicker to look up than a whole one.
    may_round = rounded.unit > 0 and has_extension("avx2")
    may_round &= rounded.tables.shape[3] <= MOST_AVX2_LEAVES or has_extension("avx512vbmi")
    may_round &= len(scores) == 0 or len(rule.margins) == 0  # A row's votes must be exact.
    # One tile of float32 sums saves too little to pay for a second pass over its unsure rows.
    may_round &= len(X) > TILE or trees.values.itemsize == 8
    for index in range(len(work.totals) * may_round):
        pointer(work.totals, 0)[index] = 0
    for earliest in range(0, len(X), len(tiles.rows)):
        n_rows = min(len(tiles.rows), len(X) - earliest)
        for place in range(n_rows):
            listed[place] = earliest + place
        n_open, is_rounded = n_rows, may_round
        while n_open:
            if not bin_tiles(X, binning, tiles, n_open, n_open == n_rows, binning_work):
                return -1
            start_tiles(tiles, n_open, rounded.start if is_rounded else start)
            _run_rule(layout, tiles, work, n_open, start.shape[1], rule, is_rounded, out)
            # The rows that rounded leaves could not settle go round again, in full precision.
            n_open = 0
            for row in range(earliest, earliest + n_rows if is_rounded else 0):
                if pointer(verdicts, 0)[row] == OPEN:
                    listed[n_open] = row
                    n_open += 1
            is_rounded = False
    return count_ties(verdicts, len(X))


@inlined
def _run_rule(
    layout: _Layout,
    tiles: Tiles,
    work: _Work,
    n_rows: int,
    n_scores: int,
    rule: RuleArrays,
    is_rounded: bool,
    out: Outcome,
) -> None:
    """Take the rows in the first ``n_rows`` places through every check, and fill ``out``."""
    (trees, _, rounded, n_columns), checks = layout, rule.checks
    # Run ``stretch`` members over all the tiles at a time, so that their trees stay in the cache.
    n_bytes = trees.steps.size * 4 + trees.values.size * (
        2 if is_rounded else trees.values.itemsize
    )
    room = max(_STRETCH_BYTES, 8 * TILE * (n_columns + 8 * n_scores))
    stretch = room * trees.grouping.n_members // n_bytes + 1
    n_lookups = (len(trees.leaf_starts) - 1) * trees.grouping.width
    all_cost = _SPLIT_COST * len(trees.steps) + _TREE_COST * n_lookups
    member_cost = all_cost / trees.grouping.n_members / TILE
    member_cost *= _ROUNDED_SHARE if is_rounded else 1.0
    n_open = n_places = n_rows
    begin = rule.order[0]
    for check in range(len(checks)):
        end = rule.order[0] + checks[check]
        unit, slack = (rounded.unit, rounded.slack[end]) if is_rounded else (1.0, 0.0)
        for member in range(begin, max(end, begin + 1), stretch):
            stop = min(member + stretch, end)
            for pair in range(0, n_places, PAIR):
                n_used = min(PAIR, n_places - pair)
                bins, sums = pointer(tiles.bins, pair * n_columns), tiles.sums[pair * n_scores :]
                wanted = wanted_scores(tiles, pair, n_places, rule, out)
                _add_members(layout, member, stop, bins, sums, n_used, wanted, work, is_rounded)
                for first in range(pair, pair + n_used if stop == end else 0, TILE):
                    if len(rule.margins):
                        judge_tile(tiles, first, n_scores, rule, check, unit, slack)
                    else:
                        record_scores(
                            tiles, first, min(TILE, n_places - first), unit, checks[check], out
                        )
        if len(rule.margins):
            sizes = n_places, n_open, n_columns, n_scores
            n_places, n_open = finish_check(tiles, *sizes, rule, check, member_cost, out)
            if n_open == 0:
                break
            begin = end


@inlined
def _add_members(
    layout: _Layout,
    first: int,
    end: int,
    bins: Pointer[np.int8],
    sums: NDArray[np.floating],
    n_rows: int,
    wanted: int,
    work: _Work,
    is_rounded: bool,
) -> None:
    """Add members ``first`` to ``end`` to the ``sums`` (2, n_scores, TILE) of a pair of tiles.

    ``bins`` (2, n_byte_columns, TILE) holds their rows, of which the first ``n_rows`` are in use.
    Only the ``wanted`` scores are added to.
    """
    trees, sets, rounded, n_columns = layout
    n_groups, n_members, per_member, width = trees.grouping
    leaves, words, stride = pointer(work.leaves, 0), pointer(work.sets, 0), n_groups * width * TILE
    by_sets = n_rows > TILE and len(sets.steps) * (end - first) // n_members > sets.fewest_steps
    if by_sets:
        make_sets(sets.columns, bins, words)
    for group in range(n_groups):
        if not has_any(wanted, group * width, width):
            continue
        pieces = pointer(trees.first_pieces, group * n_members * per_member)
        earliest, last = pieces[first * per_member], pieces[end * per_member]
        for tree in range(earliest, last, BATCH):
            n_trees = min(BATCH, last - tree)
            leaf_starts, n_leaves = pointer(trees.leaf_starts, tree), 0
            for index in range(n_trees):
                n_leaves = max(n_leaves, leaf_starts[index + 1] - leaf_starts[index])
            if by_sets:
                steps, starts = pointer(sets.steps, 0), pointer(sets.starts, tree)
                find_leaves_by_sets(steps, starts, leaf_starts, n_trees, words, leaves)
            for row in range(0, 0 if by_sets else n_rows, TILE):
                batch, n_left = (trees, tree, tree + n_trees), min(TILE, n_rows - row)
                tile = pointer(bins, row * n_columns), pointer(leaves, row)
                if trees.are_oblivious:
                    find_leaves_by_levels(*batch, 1 + (n_leaves > MAX_LEAVES), *tile, n_left)
                elif n_left > _NARROW:
                    find_leaves_by_bytes(*batch, *tile, full(64, 0, np.uint32))
                else:
                    find_leaves_by_bytes(*batch, *tile, full(16, 0, np.uint32))
            for score in range(width):
                if not has_any(wanted, group * width + score, 1):
                    continue
                target = sums[(group * width + score) * TILE :]
                if is_rounded:
                    n_places, floors = rounded.tables.shape[3], rounded.floors[score]
                    table = pointer(rounded.tables[score], 4 * tree * n_places)
                    totals, done = pointer(work.totals, score * 2 * PAIR), tree + n_trees
                    add_rounded(table, n_places, n_leaves, leaves, n_trees, totals, n_rows)
                    if done == last or (done - earliest) % MOST_TREES == 0:
                        since = tree - (tree - earliest) % MOST_TREES
                        move_totals(totals, floors[done] - floors[since], target, stride, n_rows)
                else:
                    _add_whole(
                        trees,
                        tree,
                        n_trees,
                        n_leaves,
                        score,
                        work,
                        pointer(target, 0),
                        stride,
                        n_rows,
                    )


@helper
def _add_whole(
    trees: ByteTrees,
    first: int,
    n_trees: int,
    most_leaves: int,
    score: int,
    work: _Work,
    sums: Pointer[np.floating],
    tile_stride: int,
    n_rows: int,
) -> None:
    """Add a batch's leaf values to one score, in the original's order and precision."""
    values, leaf_starts = trees.values[score], pointer(trees.leaf_starts, 0)
    for row in range(0, n_rows, TILE):
        target, n_lanes = (
            pointer(sums, row // TILE * tile_stride),
            min(TILE, n_rows - row + 15 & -16),
        )
        if most_leaves <= MAX_LEAVES and not fits_registers(most_leaves, values.itemsize):
            batch = pointer(values, 0), pointer(leaf_starts, first), pointer(work.leaves, row)
            add_singly(target, *batch, PAIR, n_trees, n_lanes)
            continue
        for tree in range(first, first + n_trees):
            leaves = pointer(work.leaves, (tree - first) * PAIR + row)
            table, n_leaves = (
                pointer(values, leaf_starts[tree]),
                leaf_starts[tree + 1] - leaf_starts[tree],
            )
            if most_leaves <= MAX_LEAVES:
                slices = pointer(trees.slices[score], trees.slice_starts[tree])
                add_leaves(
                    target, table, slices, leaves, n_lanes, n_leaves, n_leaves * values.itemsize
                )
                continue
            for lane in range(0, n_lanes, 64):
                low, high = load(leaves, lane, 64), load(leaves, BATCH * PAIR + lane, 64)
                store(
                    work.wide_leaves, lane, convert(high, np.uint16) << 8 | convert(low, np.uint16)
                )
            add_wide_leaves(target, table, work.wide_leaves, n_lanes, n_leaves)
