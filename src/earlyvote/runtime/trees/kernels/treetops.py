"""The treetop kernel: sets of rows go through the upper levels of each tree, and then rows walk.

Splits are applied to sets as in `bit_parallel`, but each leaf has a set of its own. Those sets are
combined into each row's leaf number, and the leaf's values are added as vectors. So the kernel
takes impure leaves, regression forests and any rule. Like `bit_parallel`, it leaves some rows
`OPEN`.

A small tree is run whole. In a large tree, the *top* is the splits that at least 1 row in 200
reaches, and each row continues from there by the key walk.

The top builds on bitmap indexes (Li and Patel, "BitWeaving: Fast Scans for Main Memory Data
Processing"; Chan and Ioannidis, "Bitmap Index Design and Evaluation"). The rest builds on VPred
(Asadi, Lin and de Vries, "Runtime Optimizations for Tree-Based Machine Learning Models").
`bit_parallel` and `key_walk` say how each part differs.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.sparse import Entries
from earlyvote.model.rules.stop_rule import OPEN, Refinement, RuleArrays
from earlyvote.model.trees.ensemble import LEAF
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.binning import BinningWork, binning_request
from earlyvote.runtime.trees.kernels.costs import (
    BIN_COLUMN_COST,
    COLUMN_COST,
    TREE_COST,
    checks_cost,
    coding_cost,
    node_cost,
    path_cost,
    splits_per_tree,
    takes_forest,
    tile_trees,
)
from earlyvote.runtime.trees.kernels.descend import SPARE_SLOTS, descend
from earlyvote.runtime.trees.kernels.kernel import BoundCall, Job, Kernel, Reserve
from earlyvote.runtime.trees.kernels.keys import KeyTrees, fill_keys, key_layout
from earlyvote.runtime.trees.kernels.program import (
    LEFT,
    MAX_ENDS,
    RIGHT,
    SOURCE,
    TEST,
    TILE,
    WORDS,
    Tops,
    compile_tops,
)
from earlyvote.runtime.trees.kernels.tallies import (
    add_rounded_votes,
    add_votes,
    could_differ,
    judge,
    rounded_votes,
    start_tally,
    tests_only_leads,
)
from earlyvote.runtime.trees.kernels.tiles import (
    at_least,
    bin_block,
    keep_rows,
    load_planes,
    make_digit_sets,
    number_ends,
)
from earlyvote.runtime.trees.kernels.work import Request, WorkArrays
from earlyvote.support.jit.decorators import deferrable, helper, inlined, kernel
from earlyvote.support.jit.scratch import scratch
from earlyvote.support.jit.simd import from_bits, full, load, pointer, prefetch, select, store
from earlyvote.support.jit.types import Lanes, Pointer

_END_BITS = (MAX_ENDS - 1).bit_length()
_TREES_AT_ONCE = 12  # `add_rounded_votes` takes up to 15.
_NOT_ROUNDED = np.empty(0, np.uint16)
_MOST_WALKING_ROWS, _KEY_BYTES = 64 * TILE, 1 << 22
_SPLIT_COST, _ROW_COST = 2.5, 2.0
_CACHED_ENDS = 700  # With more ends than this, their sets do not fit the L1 cache.
_LEAST_REACH = 1 / 200  # A split that fewer rows reach is cheaper to walk than to run on a tile.


class _TopSize(NamedTuple):
    """Which splits the tops include, and what one tree then costs per tile and per row."""

    least_reach: float
    tile_cost: float
    row_cost: float


class Treetops(Kernel):
    @cached_property
    def _top_size(self) -> _TopSize:
        trees = self.trees
        reach, n_trees = trees.reach[trees.feature != LEAF], trees.n_trees
        rare = reach[reach < _LEAST_REACH]
        walking = TREE_COST + node_cost(trees) * (float(rare.sum()) / n_trees + 2)
        top = _TopSize(
            _LEAST_REACH, _SPLIT_COST * (len(reach) - len(rare)) / n_trees, _ROW_COST + walking
        )
        n_splits = splits_per_tree(trees)
        whole = _TopSize(0.0, _SPLIT_COST * n_splits * max(n_splits / _CACHED_ENDS, 1), _ROW_COST)
        return min(whole, top, key=lambda size: size.tile_cost + TILE * size.row_cost)

    @cached_property
    def tops(self) -> Tops | None:
        compiled = compile_tops(self.trees, least_reach := self._top_size.least_reach)
        # If whole trees have too many thresholds, their tops may still fit.
        return compiled or (None if least_reach else compile_tops(self.trees, _LEAST_REACH))

    @cached_property
    def fewest_rows(self) -> float:
        """The number of rows at which running a tile costs the same as walking each row."""
        return self._top_size.tile_cost / path_cost(self.trees)

    @cached_property
    def _units(self) -> NDArray[np.uint16]:
        return rounded_votes(self.trees)

    def supports(self, job: Job) -> bool:
        return takes_forest(self.trees, job)

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        if n_rows < TILE:
            return np.inf
        trees, top = self.trees, self._top_size
        per_row = tile_trees(trees.n_trees, n_rows, job) * top.tile_cost
        per_row += job.typical_members * top.row_cost + checks_cost(trees, job)
        keys = COLUMN_COST * job.typical_checks * bool(top.least_reach)
        return n_rows * (per_row + (keys + BIN_COLUMN_COST) * trees.n_features)

    def binning_cost(self, n_rows: int, job: Job) -> float:
        return np.inf if self.tops is None else coding_cost(self.tops.program, n_rows, job)

    def run(self, X: NDArray[np.float32], job: Job, out: Outcome) -> bool:
        function, arguments = self.bind(X, job, out, scratch)
        function(*arguments)
        return True

    def bind(self, X: Any, job: Job, out: Outcome, reserve: Reserve) -> BoundCall:
        assert self.tops is not None
        tops, trees = self.tops, key_layout(self.trees, missing=False)
        n_rows, n_features = X.shape
        # Walking fetches a tree from memory, so it should serve as many rows as the cache holds.
        group = min(max(_KEY_BYTES // (4 * n_features * TILE), 1) * TILE, _MOST_WALKING_ROWS)
        group = min(group, n_rows + -n_rows % TILE) if tops.levels_left else TILE
        memory = reserve(*_request(tops, trees, n_rows, group), *binning_request(n_features))
        start, refinement = job.starting_tallies, job.refinement(trees.n_scores)
        may_round = job.start is None and len(out.scores) == 0
        may_round = (
            may_round and job.rule is not None and tests_only_leads(job.rule, trees.n_scores)
        )
        layout = tops, trees, self._units if may_round else _NOT_ROUNDED
        rule = job.arrays, refinement
        return _run_tops, (X, *layout, start, *rule, group, self.fewest_rows, out, memory)


class _Work(NamedTuple):
    state: NDArray[np.uint64]
    """(n_words * n_planes,) The open rows' codes: see `tiles`."""
    sets: NDArray[np.uint64]
    """(n_sets * WORDS,)"""
    open_rows: NDArray[np.uint32]
    """(n_rows,)"""
    tallies: NDArray[np.float64]
    """(n_rows * tally_width + 2,) Each row's tally, then two spare entries for `judge`."""
    leaves: NDArray[np.uint32]
    """(_TREES_AT_ONCE * group,) Each (tree, row)'s current node, and finally its value row."""
    keys: NDArray[np.uint32]
    """(group * n_features,) For `descend`, like the next two. Empty if the tops are whole trees."""
    first_keys: NDArray[np.uint32]
    moving: NDArray[np.uint32]
    end_planes: NDArray[np.uint64]
    """(_END_BITS * WORDS,) For one tile and tree, the bit planes of each row's end number."""
    end_numbers: NDArray[np.uint16]
    """(64,) The end numbers of 64 rows, as integers."""


_N_WORK = len(_Work._fields)


def _request(tops: Tops, trees: KeyTrees, n_rows: int, group: int) -> Request:
    """Return the sizes of the arrays in a `_Work`."""
    n_padded, per_slot = n_rows + -n_rows % TILE, (group + SPARE_SLOTS, np.uint32)
    return (
        (n_padded // 64 * tops.program.n_planes, np.uint64),
        (tops.program.n_sets * WORDS, np.uint64),
        (n_padded, np.uint32),
        (n_rows * trees.tally_width + 2, np.float64),
        (group * _TREES_AT_ONCE + SPARE_SLOTS, np.uint32),
        (group * trees.n_keys if tops.levels_left else 0, np.uint32),
        per_slot,
        per_slot,
        (_END_BITS * WORDS, np.uint64),
        (64, np.uint16),
    )


@deferrable()
@kernel
def _run_tops(
    X: NDArray[np.float32],
    tops: Tops,
    trees: KeyTrees,
    units: NDArray[np.uint16],
    start_scores: NDArray[np.float64],
    rule: RuleArrays,
    refinement: Refinement | None,
    group: int,
    fewest_rows: float,
    out: Outcome,
    memory: WorkArrays,
) -> None:
    """Run the rule on X (n_rows, n_features), and fill ``out``. Some rows may stay `OPEN`.

    ``start_scores`` is as `start_tally` takes it. Rows are processed ``group`` at a time, which is
    a whole number of tiles. ``memory`` holds a `_Work`, then a `BinningWork`. Given ``units``, from
    `rounded_votes`, a row stays open if its verdict could depend on their rounding.
    """
    work, binning_work = _Work(*memory[:_N_WORK]), BinningWork(*memory[_N_WORK:])
    verdicts, n_members, scores = out
    order, checks, n_scores, width = rule.order, rule.checks, trees.n_scores, trees.tally_width
    codings, n_planes = tops.program.codings, tops.program.n_planes
    state, rows, tallies = work.state, pointer(work.open_rows, 0), work.tallies
    store(work.sets, 0, full(WORDS, 0, np.uint64))  # The empty set, and the full one.
    store(work.sets, WORDS, full(WORDS, -1, np.uint64))

    n_open = bin_block(X, codings, state, n_planes, n_planes, rows, verdicts, binning_work, False)
    asked = 0
    for check in range(len(checks)):
        # Leave the last few rows to the walk, if that is cheaper even though it starts over.
        if n_open * len(order) <= fewest_rows * (len(order) - asked):
            return
        n_kept = 0
        for first in range(0, n_open, group):
            listed, n_rows = pointer(rows, first), min(group, n_open - first)
            for index in range(n_rows if check == 0 else 0):
                row = listed[index]
                start_tally(start_scores, row, width, pointer(tallies, row * width))
            if tops.levels_left:
                fill_keys(X, listed, n_rows, work.keys, X.shape[1])
                for index in range(n_rows):
                    work.first_keys[index] = index * X.shape[1]
            for start in range(asked, checks[check], _TREES_AT_ONCE):
                members, n_trees = pointer(order, start), min(_TREES_AT_ONCE, checks[check] - start)
                _find_leaves(tops, trees, members, n_trees, first, n_rows, group, work)
                for index in range(n_rows):
                    leaves = pointer(work.leaves, index)
                    tally = pointer(tallies, listed[index] * width)
                    if len(units):
                        add_rounded_votes(leaves, group, n_trees * group, units, width, tally)
                    else:
                        add_votes(leaves, group, n_trees * group, trees.values, width, tally)

            for start in range(first, first + n_rows, 64):
                keep, pair = np.uint64(0), pointer(tallies, len(tallies) - 2)
                for lane in range(min(64, n_open - start)):
                    row = rows[start + lane]
                    tally = pointer(tallies, row * width)
                    verdicts[row] = judge(tally, n_scores, check, rule, refinement, pair)
                    n_members[row] = checks[check]
                    if len(units) and could_differ(pair, check, rule):
                        verdicts[row] = OPEN
                        continue
                    keep |= np.uint64(verdicts[row] == OPEN) << np.uint64(lane)
                    for index in range(n_scores if len(scores) else 0):
                        scores[row, index] = tally[index]
                n_kept = keep_rows(state, n_planes, n_planes, rows, start >> 6, keep, n_kept)
        n_open, asked = n_kept, checks[check]


@helper
def _find_leaves(
    tops: Tops,
    trees: KeyTrees,
    members: Pointer[np.int32],
    n_trees: int,
    first: int,
    n_rows: int,
    group: int,
    work: _Work,
) -> None:
    """Fill ``work.leaves`` (n_trees, group) with the value rows that a group of open rows reach.

    The trees are ``members`` (n_trees,). The group is ``n_rows`` open rows, starting at ``first``.
    If the tops are not whole trees, ``work.keys`` must hold the group's keys.
    """
    program, end_starts = tops.program, tops.end_starts
    starts, n_planes = program.starts, program.n_planes
    sets, end_planes = pointer(work.sets, 0), pointer(work.end_planes, 0)
    for tile in range(0, n_rows, TILE):
        planes = pointer(work.state, (first + tile >> 6) * n_planes)
        load_planes(planes, n_planes, n_planes, pointer(sets, 2 * WORDS))
        make_digit_sets(sets, program.recipes)
        for place in range(n_trees):
            tree = members[place]
            _run_top(sets, program.steps, starts[tree], starts[tree + 1])
            n_ends = end_starts[tree + 1] - end_starts[tree]
            table = pointer(tops.ends, end_starts[tree])
            n_bits = number_ends(pointer(sets, tops.first_end * WORDS), n_ends, end_planes)
            target = pointer(work.leaves, place * group + tile)
            _look_up(end_planes, n_bits, min(TILE, n_rows - tile), table, target, work.end_numbers)
    if tops.levels_left:
        first_keys, moving = pointer(work.first_keys, 0), pointer(work.moving, 0)
        for place in range(n_trees):
            root, end = trees.starts[members[place]], trees.starts[members[place] + 1]
            for node in range(root, end if end - root < 24 * n_rows else root, 8):
                prefetch(trees.nodes, 2 * node)
            at = pointer(work.leaves, place * group)
            descend(trees.nodes, work.keys, at, first_keys, moving, n_rows, tops.levels_left)


@helper
def _run_top(sets: Pointer[np.uint64], steps: NDArray[np.uint16], first: int, end: int) -> None:
    """Run one top's ``steps[first:end]``. Each row of the tile ends up in one end's set."""
    if steps.shape[1] == 4:
        for index in range(first, end):
            step = pointer(steps, 4 * index)
            _split(sets, step, load(sets, step[TEST], WORDS))
    else:
        for index in range(first, end):
            step = pointer(steps, 6 * index)
            _split(sets, step, at_least(sets, pointer(step, TEST)))


@inlined
def _split(sets: Pointer[np.uint64], step: Pointer[np.uint16], above: Lanes) -> None:
    """Split a step's source set. The rows in ``above`` go right, and the others go left."""
    rows, left, right = load(sets, step[SOURCE], WORDS), step[LEFT], step[RIGHT]
    store(sets, left, rows ^ (rows & above))
    store(sets, right, rows & above)


@helper
def _look_up(
    planes: Pointer[np.uint64],
    n_bits: int,
    n_rows: int,
    table: Pointer[np.uint32],
    target: Pointer[np.uint32],
    numbers: NDArray[np.uint16],
) -> None:
    """Set ``target[row] = table[number]``, reading the numbers from ``planes`` (n_bits, WORDS).

    ``target`` (n_rows,) is filled 64 rows at a time. ``numbers`` (64,) is working memory.
    """
    for row in range(0, n_rows, 64):
        number = full(64, 0, np.uint16)
        for bit in range(n_bits):
            is_set = from_bits(planes[bit * WORDS + (row >> 6)])
            number = select(is_set, number + (1 << bit), number)
        store(numbers, 0, number)
        for lane in range(64):
            target[row + lane] = table[pointer(numbers, 0)[lane]]
