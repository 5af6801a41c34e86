"""The byte-parallel kernel: every split of a tree is applied to a tile of 256 rows at once.

A tile keeps a row of bytes for each column, and a row of sums for each margin.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, inlined, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import (
    convert,
    full,
    load,
    lowest_bit,
    maximum,
    minimum,
    pointer,
    prefetch,
    select,
    store,
    to_bits,
    view,
)
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import NEAR_TIE
from earlyvote.trees.ensemble import MAX_CATEGORY, TreeEnsemble
from earlyvote.trees.kernels.binning import (
    binning_scratch,
    code_column,
    finite_rows,
    turn_columns,
    whole_rows,
)
from earlyvote.trees.kernels.kernel import Job, Kernel, Values
from earlyvote.trees.kernels.lookup import add_leaves
from earlyvote.trees.kernels.steps import (
    CATEGORIES,
    CODES,
    FLAGS,
    MAX_LEAVES,
    NAN_RIGHT,
    TILE,
    Steps,
    compile_steps,
)

_SPLIT_COST, _TREE_COST, _COLUMN_COST, _SEARCH_COST = 2.5, 60.0, 100.0, 500.0  # For a tile.


class ByteParallel(Kernel):
    block_rows = range(TILE, 1 << 14, TILE)

    def __init__(self, trees: TreeEnsemble) -> None:
        super().__init__(trees)
        self._steps: dict[tuple[type, bool], Steps | None] = {}

    @cached_property
    def _member_cost(self) -> float:
        n_leaves = np.diff(self.trees.leaf_starts)
        if n_leaves.max() > MAX_LEAVES:
            return np.inf
        return float((_TREE_COST + _SPLIT_COST * n_leaves).sum()) / self.trees.n_members

    def steps(self, job: Job) -> Steps | None:
        key = job.precision, job.values is not Values.FINITE
        if key not in self._steps:
            self._steps[key] = compile_steps(self.trees, *key)
        return self._steps[key]

    def supports(self, job: Job) -> bool:
        # It asks members in their own order, and knows no tests but margins and cuts.
        return not self.trees.are_votes and self._member_cost < np.inf

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        return -(-n_rows // TILE) * job.middle_check * self._member_cost

    def binning_cost(self, n_rows: int, job: Job) -> float:
        if (steps := self.steps(job)) is None:
            return np.inf
        per_tile = _COLUMN_COST * steps.n_byte_columns + _SEARCH_COST * steps.n_searches
        return per_tile * -(-n_rows // 64) * 64 / TILE

    def run(self, X: NDArray[Any], job: Job, out: Outcome) -> bool:
        steps = self.steps(job)
        assert steps is not None
        return _run_steps(self.trees, steps, X, job, out)


def _run_steps(
    model: TreeEnsemble, steps: Steps, X: NDArray[Any], job: Job, outcome: Outcome
) -> bool:
    missing, start = job.values is not Values.FINITE, job.starting_scores(model)
    n_rows = len(X) + -len(X) % TILE
    work = scratch(
        (n_rows * steps.n_byte_columns, np.int8),
        (n_rows * len(model.intercept), model.values.dtype.type),
        *((n_rows, np.int32),) * 3,
        (TILE, np.uint8),
        *binning_scratch(X.shape[1], X.dtype.type),
    )
    trees = steps.steps, steps.starts, steps.values, model.leaf_starts, model.grouping
    binning = steps.tables, model.category_floor, missing
    return _score(X, binning, trees, start, job.arrays, outcome[:], work)


@kernel
def _score(
    X: Any, binning: Any, trees: Any, start: Any, boundary: Any, outcome: Any, work: Any
) -> bool:
    bins, margins, rows, stopped, staying, leaves = work[:6]
    n_columns, n_margins = len(binning[0][4]), trees[4][0] * trees[4][3]
    asked, initial, offset = 0, start, boundary.order[0]
    for first in range(0, len(X), 64):
        if not _bin_rows(X, first, binning, pointer(bins, _place(first, n_columns)), work[6:]):
            return False
    for first in range(0, len(X), TILE):
        for margin in range(n_margins):
            sums = pointer(margins, first * n_margins + margin * TILE)
            given = pointer(initial, margin)
            for lane in range(TILE):
                sums[lane] = given[0]
            for lane in range(min(TILE, len(initial) - first) if len(initial) > 1 else 0):
                sums[lane] = given[(first + lane) * initial.shape[1]]
    for row in range(len(X)):
        rows[row] = row

    n_open, checks = len(X), boundary.checks
    for check in range(len(checks)):
        n_stopped = n_staying = 0
        for first in range(0, n_open, TILE):
            tile = pointer(margins, first * n_margins)
            _add_rounds(
                trees,
                offset + asked,
                offset + checks[check],
                pointer(bins, first * n_columns),
                tile,
                leaves,
            )
            for row in range(first, min(first + TILE, n_open), 32):
                sums, present = pointer(tile, row - first), (1 << min(32, n_open - row)) - 1
                stops = _settle(
                    sums, n_margins, boundary, check, present, pointer(rows, row), outcome, work[8]
                )
                n_stopped = _list_lanes(stops, row, stopped, n_stopped)
                n_staying = _list_lanes(present & ~stops, row, staying, n_staying)
        # The last open rows fill the first gaps, so each stopped row costs one move at most.
        for move in range(min(n_stopped, n_staying)):
            gap, mover = stopped[move], staying[n_staying - 1 - move]
            if gap > mover:
                break
            rows[gap] = rows[mover]
            _move_row(bins, n_columns, mover, gap)
            _move_row(margins, n_margins, mover, gap)
        n_open, asked = n_staying, checks[check]
    return True


@inlined
def _place(row: int, n_columns: int) -> int:
    return (row & -TILE) * n_columns + (row & TILE - 1)


@inlined
def _move_row(tiles: Any, n_columns: int, mover: int, gap: int) -> None:
    source, target = (
        pointer(tiles, _place(mover, n_columns)),
        pointer(tiles, _place(gap, n_columns)),
    )
    for column in range(0, n_columns * TILE, TILE):
        target[column] = source[column]


@inlined
def _list_lanes(lanes: int, first: int, places: Any, count: int) -> int:
    while lanes:
        pointer(places, count)[0] = first + lowest_bit(np.uint64(lanes))
        lanes, count = lanes & lanes - 1, count + 1
    return count


@helper
def _bin_rows(X: Any, first: int, binning: Any, bins: Any, work: Any) -> bool:
    """Fill every byte column for 64 rows from ``first`` on."""
    (columns, cells, cuts, first_columns, byte_columns), category_floor, missing = binning
    padded, turned, codes = work
    rows, width = whole_rows(X, first, padded), X.shape[1]
    for group in range(0, width, 8):
        end = min(group + 8, width)
        for line in range(64 * group, 64 * end, 64 // X.itemsize):
            prefetch(X, (first + 64) * width + line)
        if first_columns[group] == first_columns[end]:
            continue
        turn_columns(rows, width, group, turned)
        for feature in range(group, end):
            values = pointer(turned, 64 * (feature - group))
            if first_columns[feature] < first_columns[feature + 1]:
                code_column(values, columns[feature], cells, cuts, codes)
            for column in range(first_columns[feature], first_columns[feature + 1]):
                kind, base = byte_columns[column, 0], byte_columns[column, 1]
                if kind == CATEGORIES:
                    _flag_categories(values, base, category_floor, pointer(bins, column * TILE))
                    continue
                code = minimum(maximum(load(codes, 0, 64) - base, 0), CODES)
                if kind == NAN_RIGHT:
                    code = select(load(values, 0, 64) == load(values, 0, 64), code, CODES + 1)
                store(bins, column * TILE, convert(code - 128, np.int8))
    return bool(missing or not ~finite_rows(rows, width))


@helper
def _flag_categories(values: Any, base: int, floor: float, flags: Any) -> None:
    for row in range(0, 64, 16):
        value = convert(load(values, row, 16), np.float64)
        is_category = (value > floor) & (value < MAX_CATEGORY + 1)
        bit = convert(select(is_category, value, -1), np.int32) - base
        flag = full(16, 1, np.int32) << (bit & 7)
        store(flags, row, convert(select((bit >= 0) & (bit < FLAGS), flag, 0), np.int8))


@helper
def _add_rounds(trees: Any, first: int, end: int, bins: Any, margins: Any, leaves: Any) -> None:
    steps, starts, values, leaf_starts, (n_groups, n_rounds, per_round, width) = trees
    for group in range(n_groups):
        for tree in range(
            (group * n_rounds + first) * per_round, (group * n_rounds + end) * per_round
        ):
            leaf = full(TILE, 0, np.uint8)
            if steps.shape[1] == 4:
                for index in range(starts[tree], starts[tree + 1]):
                    step = pointer(steps, 4 * index)
                    leaf = _split(leaf, load(bins, step[0], TILE), step)
            else:
                for index in range(starts[tree], starts[tree + 1]):
                    step = pointer(steps, 5 * index)
                    leaf = _split(
                        leaf, load(bins, step[0], TILE) & view(_spread(step[4]), np.int8), step
                    )
            store(leaves, 0, leaf)
            n_bytes = (leaf_starts[tree + 1] - leaf_starts[tree]) * values.itemsize
            for margin in range(width):
                sums = pointer(margins, (group * width + margin) * TILE)
                table = pointer(values, margin * values.shape[1] + leaf_starts[tree])
                add_leaves(sums, table, leaves, TILE, n_bytes)


@inlined
def _spread(word: Any) -> Any:
    return view(full(64, word, np.uint32), np.uint8)


@inlined
def _split(leaf: Any, codes: Any, step: Any) -> Any:
    goes_right = codes > view(_spread(step[1]), np.int8)
    return maximum(leaf, select(goes_right, _spread(step[2]), 0)) - _spread(step[3])


@helper
def _settle(
    sums: Any,
    n_margins: int,
    boundary: Any,
    check: int,
    present: int,
    rows: Any,
    outcome: Any,
    leaders: Any,
) -> int:
    """Do what `verdict` does for 32 rows, record those that stop, and give their mask."""
    checks, margins, cuts = boundary.checks, boundary.margins, boundary.cuts
    winners, n_members, votes = pointer(outcome[0], 0), pointer(outcome[1], 0), outcome[2]
    top = convert(load(sums, 0, 32), np.float64)
    leader, second = full(32, 0, np.int32), full(32, -np.inf if n_margins > 1 else 0.0, np.float64)
    for margin in range(1, n_margins):
        own = convert(load(sums, margin * TILE, 32), np.float64)
        leader = select(own > top, margin, leader)
        second, top = maximum(second, minimum(own, top)), maximum(own, top)
    sure = top - second > (margins[check] if len(margins) else -np.inf)
    if len(cuts):
        own = convert(load(sums, (n_margins - 1) * TILE, 32), np.float64)
        leader = convert(own > cuts[check, 1], np.int32)
        sure = (own > cuts[check, 1]) | (own < cuts[check, 0])
    store(leaders, 0, select(sure, leader, NEAR_TIE))
    stops = waiting = present if check == len(checks) - 1 else present & np.int64(to_bits(sure))
    while waiting:
        lane = lowest_bit(np.uint64(waiting))
        waiting &= waiting - 1
        winners[rows[lane]], n_members[rows[lane]] = leaders[lane], checks[check]
        if len(votes):
            for margin in range(n_margins):
                votes[rows[lane], margin] = sums[margin * TILE + lane]
    return int(stops)
