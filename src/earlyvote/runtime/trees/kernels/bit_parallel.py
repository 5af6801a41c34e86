"""The bit-parallel and sorted-bits kernels, which apply each split to 512 rows at once.

A *set* has one bit for each row of a tile. A split divides its parent's set between its children
with a few bitwise operations, so the cost is the number of splits, shared among 512 rows. Each leaf
adds its set to the vote counter of its class, which is also stored as bit planes. After a check,
the rows that exited are removed from all planes, so tiles stay full.

These kernels count whole votes only. They leave a row `OPEN`, for the key walk to finish, if it has
NaN or infinity, reaches an impure leaf, or is among the last few open rows.

Codes are stored as bit planes, as in BitWeaving/V (Li and Patel, "BitWeaving: Fast Scans for Main
Memory Data Processing", 2013). A threshold is tested as in a range-encoded bitmap index with two
components (Chan and Ioannidis, "Bitmap Index Design and Evaluation", 1998). Both methods filter a
stored table. Here the bitmaps are built for each tile, and shared by all the splits of a segment.
QuickScorer (see `byte_parallel`) also uses bit vectors, but its bits are leaves, not rows.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.sparse import Entries
from earlyvote.model.trees.ensemble import LEAF
from earlyvote.runtime.outcome import Outcome
from earlyvote.runtime.trees.kernels.binning import BinningWork, binning_request
from earlyvote.runtime.trees.kernels.bit_tallies import (
    BEST_WORDS,
    N_NUMBERS,
    Counts,
    WholeVoteRule,
    bit_length,
    find_best_two,
    settle_word,
)
from earlyvote.runtime.trees.kernels.branches import (
    Branches,
    BranchWork,
    branch_request,
    count_branch_votes,
    link_branches,
)
from earlyvote.runtime.trees.kernels.costs import (
    BIN_COLUMN_COST,
    coding_cost,
    path_cost,
    row_cost,
    splits_per_tree,
    takes_votes,
    tile_trees,
)
from earlyvote.runtime.trees.kernels.kernel import BoundCall, Job, Kernel, Reserve
from earlyvote.runtime.trees.kernels.program import (
    LEFT,
    RIGHT,
    SOURCE,
    TEST,
    TILE,
    WORDS,
    Program,
    compile_program,
    compile_tests,
)
from earlyvote.runtime.trees.kernels.sorting import SORT_COST, SORTING_EXPONENT, sort_rows
from earlyvote.runtime.trees.kernels.tiles import (
    at_least,
    bin_block,
    keep_rows,
    load_planes,
    make_digit_sets,
)
from earlyvote.runtime.trees.kernels.work import Request, WorkArrays
from earlyvote.support.jit.decorators import deferrable, helper, kernel
from earlyvote.support.jit.scratch import scratch
from earlyvote.support.jit.simd import (
    full,
    load,
    pointer,
    store,
    transpose,
)
from earlyvote.support.jit.types import Lanes, Pointer

MAX_TREES = 2**15 - 2
_SPLIT_COST, _TALLY_COST = 3.0, 8.0
_BRANCH_COST = 6.0
# Without a rule, there is one check and every row exits. The table needs a column for each count
# that the runner-up can have, which is at most half the votes.
_NONE_NEEDED = np.zeros((1, MAX_TREES // 2 + 1), np.int32)


class BitParallel(Kernel):
    @cached_property
    def program(self) -> Program | None:
        return compile_program(self.trees)

    @property
    def branches(self) -> Branches | None:
        return None

    def _tile_cost(self, n_rows: int) -> float:
        """Return the cost of running one tree on one tile, in a block of ``n_rows``."""
        return _SPLIT_COST * splits_per_tree(self.trees) + _TALLY_COST * self.trees.n_scores

    @cached_property
    def _impure_share(self) -> float:
        """The share of votes that come from impure leaves."""
        trees = self.trees
        return min(float(trees.reach[trees.value_row >= trees.width].sum()) / trees.n_trees, 1.0)

    @cached_property
    def fewest_rows(self) -> float:
        """The number of rows at which running a tile costs the same as walking each row."""
        return self._tile_cost(TILE) / path_cost(self.trees)

    def supports(self, job: Job) -> bool:
        is_a_table = job.rule is None or job.rule.is_a_table(self.trees.n_scores)
        return takes_votes(self.trees, job) and is_a_table and self.trees.n_trees <= MAX_TREES

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        if n_rows < TILE:
            return np.inf
        trees, walked = self.trees, 1 - (1 - self._impure_share) ** job.typical_members
        per_row = tile_trees(trees.n_trees, n_rows, job) * self._tile_cost(n_rows)
        per_row += walked * row_cost(trees, job) + BIN_COLUMN_COST * trees.n_features
        return float(n_rows * per_row)

    def binning_cost(self, n_rows: int, job: Job) -> float:
        return np.inf if self.program is None else coding_cost(self.program, n_rows, job)

    def run(self, X: NDArray[np.float32], job: Job, out: Outcome) -> bool:
        function, arguments = self.bind(X, job, out, scratch)
        function(*arguments)
        return True

    def bind(self, X: Any, job: Job, out: Outcome, reserve: Reserve) -> BoundCall:
        assert self.program is not None
        program, n_scores, arrays = self.program, self.trees.n_scores, job.arrays
        needed = _NONE_NEEDED if job.rule is None else job.rule.whole_votes_needed
        rule = WholeVoteRule(arrays.order, arrays.checks, needed, len(arrays.cuts) > 0)
        sorting = branch_request(len(X), program.n_tallies)
        memory = reserve(*_request(program, len(X)), *sorting, *binning_request(X.shape[1]))
        arguments = X, program, self.branches, n_scores, rule, self.fewest_rows, out, memory
        return _count_tiles, arguments


class SortedBits(BitParallel):
    """The bit-parallel kernel on sorted rows, skipping splits that a tile does not reach."""

    block_rows = range(1, 1 << 17)

    @cached_property
    def _layout(self) -> tuple[Program, Branches] | None:
        trees, n_tallies = self.trees, self.trees.n_scores + (not self.trees.whole_votes)
        if (compiled := compile_tests(trees, n_tallies, 0, 0)) is None:
            return None
        (program, tests), tallies = compiled, np.minimum(trees.value_row, trees.n_scores)
        branches = link_branches(trees, tallies, np.arange(len(tests)), tests)
        return branches and (program, branches)

    @cached_property
    def program(self) -> Program | None:
        return self._layout and self._layout[0]

    @property
    def branches(self) -> Branches | None:
        return self._layout and self._layout[1]

    @cached_property
    def fewest_rows(self) -> float:
        return 4.0  # A tile with few rows reaches few splits, so it stays cheap.

    @cached_property
    def _splits_reached(self) -> float:
        """The splits per tree that a tile of unsorted rows reaches, estimated from a few trees."""
        trees, n_trees = self.trees, min(self.trees.n_trees, 4)
        own = slice(trees.starts[n_trees])
        reach = trees.reach[own][trees.feature[own] != LEAF]
        return float(-np.expm1(-TILE * reach).sum()) / n_trees

    def _tile_cost(self, n_rows: int) -> float:
        return float(_BRANCH_COST * self._splits_reached / (n_rows / TILE) ** SORTING_EXPONENT)

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        sorting = SORT_COST + BIN_COLUMN_COST * self.trees.n_features
        return super().cost(n_rows, job) + n_rows * sorting


class _Work(NamedTuple):
    state: NDArray[np.uint64]
    """(n_words * n_planes,) The open rows' codes and counters: see `tiles`."""
    sets: NDArray[np.uint64]
    """(n_sets * WORDS,)"""
    open_rows: NDArray[np.int32]
    """(n_rows,)"""
    best: NDArray[np.uint64]
    """This and the next are for `bit_tallies`."""
    numbers: NDArray[np.int16]


_N_WORK, _N_BOTH = len(_Work._fields), len(_Work._fields) + len(BranchWork._fields)


def _request(program: Program, n_rows: int) -> Request:
    """Return the sizes of the arrays in a `_Work`, rounded up to whole tiles."""
    n_rows += -n_rows % TILE
    return (
        (n_rows // 64 * program.n_planes, np.uint64),
        (program.n_sets * WORDS, np.uint64),
        (n_rows, np.int32),
        (BEST_WORDS, np.uint64),
        (N_NUMBERS, np.int16),
    )


@deferrable()
@kernel
def _count_tiles(
    X: NDArray[np.float32],
    program: Program,
    branches: Branches | None,
    n_scores: int,
    rule: WholeVoteRule,
    fewest_rows: float,
    out: Outcome,
    memory: WorkArrays,
) -> None:
    """Run the rule on X (n_rows, n_features), and fill ``out``. Some rows may stay `OPEN`.

    If ``branches`` is given, the rows are sorted first, and ``program.steps`` is not used.
    ``memory`` holds a `_Work`, a `BranchWork` and a `BinningWork`.
    """
    work, branch_work = _Work(*memory[:_N_WORK]), BranchWork(*memory[_N_WORK:_N_BOTH])
    binning_work = BinningWork(*memory[_N_BOTH:])
    steps, starts, stride = program.steps, program.starts, program.n_planes
    n_tallies, n_sinks, n_code_planes = program.n_tallies, program.n_sinks, program.n_code_planes
    order, checks, state = rule.order, rule.checks, work.state
    best, numbers = pointer(work.best, 0), pointer(work.numbers, 0)
    sets, rows = pointer(work.sets, 0), pointer(work.open_rows, 0)
    planes = pointer(sets, (n_sinks + 2) * WORDS)
    counters = pointer(planes, n_code_planes * WORDS)
    for index in range((n_sinks + 2) * WORDS):  # The sinks, the empty set and the full one.
        sets[index] = ~np.uint64(0) if index >= (n_sinks + 1) * WORDS else np.uint64(0)

    codings, verdicts = program.codings, out.verdicts
    if branches is not None:
        sort_rows(X, branches.guide, rows, branch_work.buckets, branch_work.counts)
    n_open = bin_block(
        X, codings, state, stride, n_code_planes, rows, verdicts, binning_work, branches is not None
    )
    asked, n_stored = 0, n_code_planes
    for check in range(len(checks)):
        # Leave the last few rows to the walk, if that is cheaper even though it starts over.
        if n_open * len(order) <= fewest_rows * (len(order) - asked):
            return
        n_bits = bit_length(checks[check])
        n_live, n_kept = n_code_planes + n_bits * n_tallies, 0
        for first in range(0, n_open, TILE):
            tile = pointer(state, (first >> 6) * stride)
            load_planes(tile, stride, n_stored, planes)
            for index in range(n_stored * WORDS, n_live * WORDS):
                planes[index] = 0
            make_digit_sets(sets, program.recipes)
            if branches is None:
                for place in range(asked, checks[check]):
                    _run_tree(sets, steps, starts[order[place]], starts[order[place] + 1], n_sinks)
                    _count_votes(sets, n_sinks, counters, n_tallies, bit_length(place + 1))
            else:
                members, n_rows = order[asked : checks[check]], min(TILE, n_open - first)
                counting = counters, n_tallies, n_bits
                count_branch_votes(branches, members, n_rows, sets, *counting, branch_work)
            for plane in range(n_code_planes, n_live, WORDS):
                square = pointer(planes, plane * WORDS)
                transpose(square, WORDS, pointer(tile, plane), stride, WORDS)

            counts = Counts(n_bits, n_tallies, n_scores)
            find_best_two(counters, counts, best)
            for start in range(first, min(first + TILE, n_open), 64):
                word, listed = (start - first) >> 6, (pointer(rows, start), min(64, n_open - start))
                tallies = pointer(counters, word), counts, pointer(best, word)
                keep = settle_word(*tallies, rule, check, *listed, numbers, out)
                n_kept = keep_rows(state, stride, n_live, rows, start >> 6, keep, n_kept)
        n_open, asked, n_stored = n_kept, checks[check], n_live


@helper
def _run_tree(
    sets: Pointer[np.uint64], steps: NDArray[np.uint16], first: int, end: int, n_sinks: int
) -> None:
    """Run one tree's ``steps[first:end]``. Each row of the tile ends in one sink."""
    empty = np.uint64(n_sinks * WORDS)
    if steps.shape[1] == 4:
        for index in range(first, end):
            step = pointer(steps, 4 * index)
            _split(sets, step, load(sets, step[TEST], WORDS), empty)
    else:
        for index in range(first, end):
            step = pointer(steps, 6 * index)
            _split(sets, step, at_least(sets, pointer(step, TEST)), empty)


@helper
def _split(
    sets: Pointer[np.uint64], step: Pointer[np.uint16], above: Lanes, empty: np.uint64
) -> None:
    """Split a step's source set. The rows in ``above`` go right, and the others go left."""
    rows = load(sets, step[SOURCE], WORDS)
    left, right = np.uint64(step[LEFT]), np.uint64(step[RIGHT])
    # A sink accumulates rows, and any other target is overwritten. Sinks are numbered below the
    # empty set and other targets above it, so `min` picks what to start from without a branch.
    store(sets, left, load(sets, min(left, empty), WORDS) | (rows ^ (rows & above)))
    store(sets, right, load(sets, min(right, empty), WORDS) | (rows & above))


@helper
def _count_votes(
    sets: Pointer[np.uint64],
    n_sinks: int,
    counters: Pointer[np.uint64],
    n_tallies: int,
    n_bits: int,
) -> None:
    """Add the sinks to ``counters`` (n_bits, n_tallies, WORDS) by ripple carry, and clear them."""
    nothing = full(WORDS, 0, np.uint64)
    for tally in range(n_tallies):
        carry, sink = nothing, tally
        while sink < n_sinks:
            carry = carry | load(sets, sink * WORDS, WORDS)
            store(sets, sink * WORDS, nothing)
            sink += n_tallies
        for bit in range(n_bits):
            place = (bit * n_tallies + tally) * WORDS
            digit = load(counters, place, WORDS)
            store(counters, place, digit ^ carry)
            carry = carry & digit
