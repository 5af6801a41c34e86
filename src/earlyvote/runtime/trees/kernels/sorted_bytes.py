"""The sorted-bytes kernel, for boosted trees so large that most splits get none of a tile's rows.

The byte-parallel kernel runs every split, so its cost follows a tree's leaves. This kernel has the
same tiles and tests, but sorts the rows, and runs only the `branches` that a pair of tiles reaches.
Its 512 rows reach at most 512 leaves of a tree, their *ends*. Those are numbered as they are found,
so a tree of any size needs only a short table of values.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.sparse import Entries
from earlyvote.model.rules.stop_rule import RuleArrays
from earlyvote.model.trees.ensemble import Grouping, TreeEnsemble
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.binning import BinningWork, binning_request
from earlyvote.runtime.trees.kernels.branches import (
    FIRST_END,
    TREES_AT_ONCE,
    Branches,
    BranchWork,
    branch_request,
    follow_branches,
    link_branches,
    start_tree,
)
from earlyvote.runtime.trees.kernels.byte_columns import runs_on_bytes
from earlyvote.runtime.trees.kernels.byte_tests import ByteBinning, compile_byte_tests
from earlyvote.runtime.trees.kernels.costs import ByProcessor, splits_per_tree
from earlyvote.runtime.trees.kernels.kernel import Job, OneCall
from earlyvote.runtime.trees.kernels.lookup import add_wide_leaves
from earlyvote.runtime.trees.kernels.program import WORDS
from earlyvote.runtime.trees.kernels.regrouping import finish_check, wanted_scores
from earlyvote.runtime.trees.kernels.sorting import (
    SORT_COST,
    SORTING_EXPONENT,
    sort_rows,
)
from earlyvote.runtime.trees.kernels.split_sets import (
    PAIR,
    compile_set_tests,
    load_set,
    make_sets,
    transpose_bits,
)
from earlyvote.runtime.trees.kernels.steps import TILE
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
from earlyvote.runtime.trees.kernels.tiles import number_ends
from earlyvote.runtime.trees.kernels.work import Request, WorkArrays
from earlyvote.support.jit.decorators import deferrable, helper, inlined, kernel
from earlyvote.support.jit.simd import (
    convert,
    full,
    pointer,
    store,
    view,
)
from earlyvote.support.jit.types import Pointer
from earlyvote.support.memo import Memo

_ENDS = PAIR + 13  # The slots for a tree's ends, with room for `number_ends` to round up.
_STRETCH_TESTS = 1 << 13  # This many tests go over all the tiles while they are in the cache.
# For a pair of tiles: one split, and one score of a tree.
_VISIT_COST, _TABLE_COST = ByProcessor(6.0, 6.8, 10.0), 400.0
_MOST_REACHED = 1500  # The splits of a huge tree that a pair of unsorted tiles reaches.


class _Trees(NamedTuple):
    branches: Branches
    """A leaf's number is its value row."""
    values: NDArray[np.floating]
    """(n_values, width)"""
    columns: NDArray[np.uint16]
    """This and the next are as in `SetTrees`."""
    n_words: int
    grouping: Grouping


def _link(trees: TreeEnsemble, dtype: type, missing: bool) -> tuple[ByteBinning, _Trees] | None:
    """Return None if there are too many thresholds, categories or sets."""
    splits = trees.splits()[0]
    tests = compile_byte_tests(trees, splits, dtype, missing)
    if tests is None or (on_sets := compile_set_tests(tests, len(splits))) is None:
        return None
    owner, high, low, columns, n_words = on_sets
    sets = np.column_stack([high + 1, high, low]) * WORDS
    if (branches := link_branches(trees, trees.value_row, owner, sets)) is None:
        return None
    values = np.array(trees.values, order="C")  # A read-only array would be compiled separately.
    return tests.binning, _Trees(branches, values, columns, n_words, trees.grouping)


class SortedBytes(OneCall):
    block_rows = range(PAIR, 1 << 16, PAIR)
    fewest_splits = 128  # In smaller trees, a tile reaches too many of the splits.

    def __init__(self, trees: TreeEnsemble) -> None:
        super().__init__(trees)
        self._layouts = Memo[tuple[type, bool], tuple[ByteBinning, _Trees] | None](
            lambda key: _link(trees, *key)
        )

    def _layout(self, job: Job) -> tuple[ByteBinning, _Trees] | None:
        return self._layouts[job.binning_key]

    def supports(self, job: Job) -> bool:
        return runs_on_bytes(self.trees) and splits_per_tree(self.trees) >= self.fewest_splits

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        trees, n_pairs = self.trees, -(-n_rows // PAIR)
        reached = 1 / (1 / splits_per_tree(trees) + 1 / _MOST_REACHED) / n_pairs**SORTING_EXPONENT
        n_trees = job.middle_check * trees.n_trees / trees.n_members
        per_tree = _VISIT_COST.here * reached + _TABLE_COST * trees.width
        return float(n_pairs * n_trees * per_tree + n_rows * SORT_COST)

    def binning_cost(self, n_rows: int, job: Job) -> float:
        return np.inf if (layout := self._layout(job)) is None else layout[0].cost(n_rows)

    @property
    def function(self) -> Callable[..., int]:
        return _score_sorted

    def arguments(self, job: Job) -> tuple[object, ...]:
        layout = self._layout(job)
        assert layout is not None
        return *layout, job.starting_scores(self.trees), job.arrays

    def request(self, n_rows: int, job: Job) -> Request:
        layout = self._layout(job)
        assert layout is not None
        (binning, trees), dtype = layout, self.trees.values.dtype.type
        tiles = tile_request(n_rows, len(binning.byte_columns), self.trees, fewest_tiles=2)
        own = (trees.n_words, np.uint64), (9 * WORDS, np.uint64), (PAIR, np.uint16), (PAIR, dtype)
        binning_work = binning_request(self.trees.n_features, job.precision)
        return *tiles, *own, *branch_request(n_rows, _ENDS), *binning_work


class _Work(NamedTuple):
    sets: NDArray[np.uint64]
    """The sets that tests read, from `make_sets`."""
    planes: NDArray[np.uint64]
    """(9 * WORDS,) The bits of each row's end number."""
    numbers: NDArray[np.uint16]
    """(PAIR,) The same numbers, as integers."""
    table: NDArray[np.floating]
    """(PAIR,) The ends' values, for one score."""


_N_TILES, _N_WORK = len(Tiles._fields), len(Tiles._fields) + len(_Work._fields)
_N_OWN = _N_WORK + len(BranchWork._fields)


@deferrable()
@kernel
def _score_sorted(
    X: NDArray[np.floating],
    verdicts: NDArray[np.intp],
    n_members: NDArray[np.intp],
    scores: NDArray[np.float64],
    binning: ByteBinning,
    trees: _Trees,
    start: NDArray[np.float64],
    rule: RuleArrays,
    memory: WorkArrays,
) -> int:
    """Run the rule on X. The arguments are as in `byte_parallel._score_tiles`."""
    tiles, work = Tiles(*memory[:_N_TILES]), _Work(*memory[_N_TILES:_N_WORK])
    paths, binning_work = BranchWork(*memory[_N_WORK:_N_OWN]), BinningWork(*memory[_N_OWN:])
    listed, out = pointer(tiles.rows, 0), Outcome(verdicts, n_members, scores)
    for earliest in range(0, len(X), len(tiles.rows)):
        n_rows = min(len(tiles.rows), len(X) - earliest)
        part = X[earliest : earliest + n_rows]
        sort_rows(part, trees.branches.guide, listed, paths.buckets, paths.counts)
        for place in range(n_rows):
            listed[place] += earliest
        if not bin_tiles(X, binning, tiles, n_rows, False, binning_work):
            return -1
        start_tiles(tiles, n_rows, start)
        _run_rule(trees, tiles, work, paths, n_rows, start.shape[1], rule, out)
    return count_ties(verdicts, len(X))


@inlined
def _run_rule(
    trees: _Trees,
    tiles: Tiles,
    work: _Work,
    paths: BranchWork,
    n_rows: int,
    n_scores: int,
    rule: RuleArrays,
    out: Outcome,
) -> None:
    """Take the rows in the first ``n_rows`` places through every check, and fill ``out``."""
    checks, n_columns, begin = rule.checks, len(trees.columns), rule.order[0]
    member_tests = len(trees.branches.splits) // trees.grouping.n_members + 1
    stretch = (_STRETCH_TESTS // member_tests // TREES_AT_ONCE + 1) * TREES_AT_ONCE
    n_open = n_places = n_rows
    for check in range(len(checks)):
        end = rule.order[0] + checks[check]
        for member in range(begin, end, stretch):
            for pair in range(0, n_places, PAIR):
                make_sets(
                    trees.columns, pointer(tiles.bins, pair * n_columns), pointer(work.sets, 0)
                )
                sums = pointer(tiles.sums, pair * n_scores)
                wanted = wanted_scores(tiles, pair, n_places, rule, out)
                _add_members(trees, member, min(member + stretch, end), sums, wanted, work, paths)
        for first in range(0, n_places, TILE):
            if len(rule.margins):
                judge_tile(tiles, first, n_scores, rule, check, 1.0, 0.0)
            else:
                record_scores(tiles, first, min(TILE, n_places - first), 1.0, checks[check], out)
        if len(rule.margins):
            sizes = n_places, n_open, n_columns, n_scores
            n_places, n_open = finish_check(tiles, *sizes, rule, check, member_tests / TILE, out)
            if n_open == 0:
                break
            begin = end


@helper
def _add_members(
    trees: _Trees,
    first: int,
    end: int,
    sums: Pointer[np.floating],
    wanted: int,
    work: _Work,
    paths: BranchWork,
) -> None:
    """Add members ``first`` to ``end`` to the ``sums`` (2, n_scores, TILE) of a pair of tiles."""
    n_groups, n_members, per_member, width = trees.grouping
    values, table = pointer(trees.values, 0), pointer(work.table, 0)
    for group in range(n_groups):
        if not has_any(wanted, group * width, width):
            continue
        last = (group * n_members + end) * per_member
        for earliest in range((group * n_members + first) * per_member, last, TREES_AT_ONCE):
            n_trees = min(TREES_AT_ONCE, last - earliest)
            for tree in range(n_trees):  # Every lane takes part, even if it is not in use.
                root = trees.branches.roots[earliest + tree]
                start_tree(tree, root, full(WORDS, -1, np.uint64), FIRST_END + tree * _ENDS, paths)
            follow_branches(trees.branches.splits, pointer(work.sets, 0), n_trees, False, paths)
            for tree in range(n_trees):
                slot = FIRST_END + tree * _ENDS
                n_ends, leaves = paths.next_ends[tree] - slot, pointer(paths.links, slot)
                _number_rows(pointer(paths.held, slot * WORDS), n_ends, work)
                for score in range(width):
                    for index in range(n_ends):
                        table[index] = values[np.int64(leaves[index]) * width + score]
                    for tile in range(2):
                        target = pointer(sums, ((tile * n_groups + group) * width + score) * TILE)
                        add_wide_leaves(target, table, work.numbers[tile * TILE :], TILE, 0)


@helper
def _number_rows(ends: Pointer[np.uint64], n_ends: int, work: _Work) -> None:
    """Fill ``work.numbers`` with the position in ``ends`` of the set that holds each row."""
    planes = pointer(work.planes, 0)
    for bit in range(number_ends(ends, n_ends, planes), 9):
        store(planes, bit * WORDS, full(WORDS, 0, np.uint64))
    lines = transpose_bits(
        (
            *(load_set(planes, 0), load_set(planes, 1), load_set(planes, 2), load_set(planes, 3)),
            *(load_set(planes, 4), load_set(planes, 5), load_set(planes, 6), load_set(planes, 7)),
        )
    )
    for line in range(8):
        low, high = view(lines[line], np.uint8), view(load_set(planes, 8) >> line, np.uint8) & 1
        store(work.numbers, 64 * line, convert(high, np.uint16) << 8 | convert(low, np.uint16))
