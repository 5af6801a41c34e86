"""The treetop kernel: sets of rows go down the tops of the trees, and give each row its node.

Small trees are all top. In large ones, rows walk on from where the sets become too thin. It adds
any votes and follows any rule. Like the bit-parallel kernel, it leaves some rows `OPEN`.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, inlined, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import from_bits, full, load, pointer, prefetch, select, store
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import OPEN
from earlyvote.trees.ensemble import LEAF
from earlyvote.trees.kernels.binning import binning_scratch
from earlyvote.trees.kernels.descend import SPARE_SLOTS, descend
from earlyvote.trees.kernels.kernel import Job, Kernel
from earlyvote.trees.kernels.key_walk import (
    COLUMN_COST,
    TREE_COST,
    KeyLayout,
    checks_cost,
    fill_keys,
    key_layout,
    node_cost,
    path_cost,
    splits_per_tree,
    takes_votes,
)
from earlyvote.trees.kernels.program import TILE, WORDS, Tops, compile_tops
from earlyvote.trees.kernels.tallies import add_votes, judge, tally_width
from earlyvote.trees.kernels.tiles import (
    BIN_COLUMN_COST,
    at_least,
    bin_block,
    coding_cost,
    keep_rows,
    load_planes,
    make_digit_sets,
    tile_trees,
)

_TREES_AT_ONCE = 12
_MOST_WALKING_ROWS, _KEY_BYTES = 4 * TILE, 1 << 19
_SPLIT_COST, _ROW_COST = 2.5, 2.0
_THIN = 1 / 200  # A split that fewer rows reach is cheaper to walk than to run on a whole tile.


class _Cut(NamedTuple):
    """Where the tops end, and what one tree then costs."""

    least_reach: float
    tile_cost: float
    row_cost: float


class Treetops(Kernel):
    @cached_property
    def _cut(self) -> _Cut:
        trees = self.trees
        reach, n_trees = trees.reach[trees.feature != LEAF], trees.n_trees
        thin = reach[reach < _THIN]
        walking = TREE_COST + node_cost(trees) * (float(thin.sum()) / n_trees + 2)
        cut = _Cut(_THIN, _SPLIT_COST * (len(reach) - len(thin)) / n_trees, _ROW_COST + walking)
        whole = _Cut(0.0, _SPLIT_COST * splits_per_tree(trees), _ROW_COST)
        return min(whole, cut, key=lambda plan: plan.tile_cost + TILE * plan.row_cost)

    @cached_property
    def tops(self) -> Tops | None:
        planned = compile_tops(self.trees, least_reach := self._cut.least_reach)
        # Whole trees may have too many thresholds, where their tops do not.
        return planned or (None if least_reach else compile_tops(self.trees, _THIN))

    @cached_property
    def fewest_rows(self) -> float:
        """A tile with so many rows costs as much per tree as walking them."""
        return self._cut.tile_cost / path_cost(self.trees)

    def supports(self, job: Job) -> bool:
        return takes_votes(self.trees, job)

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        if n_rows < TILE:
            return np.inf
        trees, cut = self.trees, self._cut
        per_row = tile_trees(trees.n_trees, n_rows, job) * cut.tile_cost
        per_row += job.typical_members * cut.row_cost + checks_cost(trees, job)
        keys = COLUMN_COST * job.typical_checks * bool(cut.least_reach)
        return n_rows * (per_row + (keys + BIN_COLUMN_COST) * trees.n_features)

    def binning_cost(self, n_rows: int, job: Job) -> float:
        return np.inf if self.tops is None else coding_cost(self.tops.program, n_rows, job)

    def run(self, X: NDArray[np.float32], job: Job, out: Outcome) -> bool:
        assert self.tops is not None
        _run_tops(self.tops, key_layout(self.trees, missing=False), X, job, out, self.fewest_rows)
        return True


def _run_tops(
    tops: Tops, walk: KeyLayout, X: NDArray[np.float32], job: Job, out: Outcome, fewest: float
) -> None:
    p, n_rows, width = tops.program, len(X) + -len(X) % TILE, X.shape[1]
    # A walked tree is fetched from memory, so it should serve as many rows as the cache holds.
    group = min(max(_KEY_BYTES // (4 * width * TILE), 1) * TILE, _MOST_WALKING_ROWS)
    group = group if tops.steps_left else TILE
    work = scratch(
        (n_rows // 64 * p.n_planes, np.uint64),
        (p.n_sets * WORDS, np.uint64),
        (n_rows, np.uint32),
        (len(X) * tally_width(walk.n_classes) + 2, np.float64),
        (group * _TREES_AT_ONCE + SPARE_SLOTS, np.uint32),
        (group * width * bool(tops.steps_left), np.uint32),
        *((group + SPARE_SLOTS, np.uint32),) * 2,
        (12 * WORDS, np.uint64),
        (64, np.uint16),
        *binning_scratch(width),
    )
    code = p.recipes, p.steps, p.starts, tops.ends, tops.end_starts, tops.first_end
    sizes, rule = (p.n_planes, group, tops.steps_left), job.arrays
    refinement = job.refinement(walk.n_classes)
    _vote(X, p.tables, code, sizes, walk.trees, rule, refinement, out[:], work, fewest)


@kernel
def _vote(
    X: Any,
    tables: Any,
    code: Any,
    sizes: Any,
    trees: Any,
    rule: Any,
    refinement: Any,
    outcome: Any,
    work: Any,
    fewest: float,
) -> None:
    (n_planes, group, _), order, boundary, (winners, n_members, votes) = (
        sizes,
        rule.order,
        rule,
        outcome,
    )
    state, sets, rows, tallies = work[0], pointer(work[1], 0), pointer(work[2], 0), work[3]
    n_classes, width, checks = trees[3], trees[4], rule.checks
    store(sets, 0, full(WORDS, 0, np.uint64))
    store(sets, WORDS, full(WORDS, -1, np.uint64))
    n_open, asked = bin_block(X, tables, state, n_planes, n_planes, rows, winners, work[10:]), 0
    for check in range(len(checks)):
        if n_open * len(order) <= fewest * (len(order) - asked):
            return
        n_kept = 0
        for first in range(0, n_open, group):
            own, n_rows = pointer(rows, first), min(group, n_open - first)
            for index in range(n_rows if check == 0 else 0):
                for lane in range(0, width, 4):
                    store(tallies, own[index] * width + lane, full(4, 0, np.float64))
            for start in range(asked, checks[check], _TREES_AT_ONCE):
                n_trees = min(_TREES_AT_ONCE, checks[check] - start)
                _find_leaves(
                    X, code, sizes, trees, pointer(order, start), n_trees, first, n_rows, work
                )
                for index in range(n_rows):
                    leaves, tally = pointer(work[4], index), pointer(tallies, own[index] * width)
                    add_votes(leaves, group, n_trees * group, trees[2], width, tally)

            for start in range(first, first + n_rows, 64):
                keep, pair = np.uint64(0), pointer(tallies, len(tallies) - 2)
                for lane in range(min(64, n_open - start)):
                    row = rows[start + lane]
                    tally = pointer(tallies, row * width)
                    winners[row] = judge(tally, n_classes, check, boundary, refinement, pair)
                    n_members[row] = checks[check]
                    keep |= np.uint64(winners[row] == OPEN) << np.uint64(lane)
                    for index in range(n_classes if len(votes) else 0):
                        votes[row, index] = tally[index]
                n_kept = keep_rows(state, n_planes, n_planes, rows, start >> 6, keep, n_kept)
        n_open, asked = n_kept, checks[check]


@helper
def _find_leaves(
    X: Any,
    code: Any,
    sizes: Any,
    trees: Any,
    members: Any,
    n_trees: int,
    first: int,
    n_rows: int,
    work: Any,
) -> None:
    """For each of some trees, give the open rows from ``first`` on their leaves' rows of values."""
    (recipes, steps, starts, ends, end_starts, first_end), (n_planes, group, steps_left) = (
        code,
        sizes,
    )
    sets, at, keys = pointer(work[1], 0), work[4], work[5]
    for tile in range(0, n_rows, TILE):
        planes = pointer(work[0], (first + tile >> 6) * n_planes)
        load_planes(planes, n_planes, n_planes, pointer(sets, 2 * WORDS))
        make_digit_sets(sets, recipes)
        for place in range(n_trees):
            tree = members[place]
            _run_top(sets, steps, starts[tree], starts[tree + 1])
            n_ends, own_ends = (
                end_starts[tree + 1] - end_starts[tree],
                pointer(ends, end_starts[tree]),
            )
            n_bits = _number_ends(pointer(sets, first_end * WORDS), n_ends, pointer(work[8], 0))
            target = pointer(at, place * group + tile)
            _look_up(
                pointer(work[8], 0), n_bits, min(TILE, n_rows - tile), own_ends, target, work[9]
            )
    if steps_left:
        nodes, node_starts = trees[0], trees[1]
        fill_keys(X, pointer(work[2], first), n_rows, keys, X.shape[1])
        for index in range(n_rows):
            work[6][index] = index * X.shape[1]
        for place in range(n_trees):
            root, end = node_starts[members[place]], node_starts[members[place] + 1]
            for node in range(root, end if end - root < 24 * n_rows else root, 8):
                prefetch(nodes, 2 * node)
            descend(
                nodes,
                keys,
                pointer(at, place * group),
                pointer(work[6], 0),
                pointer(work[7], 0),
                n_rows,
                steps_left,
            )


@helper
def _run_top(sets: Any, steps: Any, first: int, end: int) -> None:
    if steps.shape[1] == 4:
        for index in range(first, end):
            step = pointer(steps, 4 * index)
            _split(sets, step, load(sets, step[3], WORDS))
    else:
        for index in range(first, end):
            step = pointer(steps, 6 * index)
            _split(sets, step, at_least(sets, pointer(step, 3)))


@inlined
def _split(sets: Any, step: Any, above: Any) -> None:
    rows, left, right = load(sets, step[0], WORDS), step[1], step[2]
    store(sets, left, rows ^ (rows & above))
    store(sets, right, rows & above)


@helper
def _number_ends(ends: Any, n_ends: int, planes: Any) -> int:
    """Make planes of the number of the set that holds each row, three at a time. Count them."""
    n_bits, nothing = 0, full(WORDS, 0, np.uint64)
    while n_ends > 1:
        for spare in range(n_ends, n_ends + 7):
            store(ends, spare * WORDS, nothing)
        ones = twos = fours = nothing
        n_ends = n_ends + 7 >> 3
        for eight in range(n_ends):
            own = pointer(ends, 8 * eight * WORDS)
            second, fourth = load(own, WORDS, WORDS), load(own, 3 * WORDS, WORDS)
            sixth, eighth = load(own, 5 * WORDS, WORDS), load(own, 7 * WORDS, WORDS)
            early, late = load(own, 2 * WORDS, WORDS) | fourth, load(own, 6 * WORDS, WORDS) | eighth
            upper = load(own, 4 * WORDS, WORDS) | sixth | late
            ones, twos = ones | (second | fourth | sixth | eighth), twos | (early | late)
            fours = fours | upper
            store(ends, eight * WORDS, load(own, 0, WORDS) | second | early | upper)
        store(planes, n_bits * WORDS, ones)
        store(planes, (n_bits + 1) * WORDS, twos)
        store(planes, (n_bits + 2) * WORDS, fours)
        n_bits += 3
    return n_bits


@helper
def _look_up(planes: Any, n_bits: int, n_rows: int, table: Any, target: Any, numbers: Any) -> None:
    for row in range(0, n_rows, 64):
        number = full(64, 0, np.uint16)
        for bit in range(n_bits):
            is_set = from_bits(planes[bit * WORDS + (row >> 6)])
            number = select(is_set, number + (1 << bit), number)
        store(numbers, 0, number)
        for lane in range(64):
            target[row + lane] = table[pointer(numbers, 0)[lane]]
