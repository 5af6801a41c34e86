"""The bit-parallel kernel: every split of a tree is applied to a tile of 512 rows at once.

It counts whole votes. A row that it cannot settle (one with NaN or infinity, one that meets an
impure leaf, or one of a last few) keeps `OPEN` as its winner, and the walk takes it.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import (
    convert,
    from_bits,
    full,
    load,
    lowest_bit,
    maximum,
    minimum,
    pointer,
    select,
    store,
    to_bits,
    transpose,
)
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.outcome import Outcome
from earlyvote.trees.kernels.binning import binning_scratch
from earlyvote.trees.kernels.kernel import Job, Kernel
from earlyvote.trees.kernels.key_walk import path_cost, row_cost, splits_per_tree, takes_votes
from earlyvote.trees.kernels.program import TILE, WORDS, Program, compile_program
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

MAX_TREES = 2**15 - 2
_SPLIT_COST, _TALLY_COST = 3.0, 8.0
_NONE_NEEDED = np.zeros((1, 2**14), np.int32)  # Without a rule, any runner-up's votes will do.


class BitParallel(Kernel):
    @cached_property
    def program(self) -> Program | None:
        return compile_program(self.trees)

    @cached_property
    def _tile_cost(self) -> float:
        """For one tree."""
        return _SPLIT_COST * splits_per_tree(self.trees) + _TALLY_COST * self.trees.n_scores

    @cached_property
    def _impure_share(self) -> float:
        """The share of votes that come from impure leaves."""
        trees = self.trees
        return min(float(trees.reach[trees.value_row >= trees.width].sum()) / trees.n_trees, 1.0)

    @cached_property
    def fewest_rows(self) -> float:
        """A tile with so many rows costs as much per tree as walking them."""
        return self._tile_cost / path_cost(self.trees)

    def supports(self, job: Job) -> bool:
        is_a_table = job.rule is None or job.rule.is_a_table(self.trees.n_scores)
        return takes_votes(self.trees, job) and is_a_table and self.trees.n_trees <= MAX_TREES

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        if n_rows < TILE:
            return np.inf
        trees, walked = self.trees, 1 - (1 - self._impure_share) ** job.typical_members
        per_row = tile_trees(trees.n_trees, n_rows, job) * self._tile_cost
        per_row += walked * row_cost(trees, job) + BIN_COLUMN_COST * trees.n_features
        return float(n_rows * per_row)

    def binning_cost(self, n_rows: int, job: Job) -> float:
        return np.inf if self.program is None else coding_cost(self.program, n_rows, job)

    def run(self, X: NDArray[np.float32], job: Job, out: Outcome) -> bool:
        assert self.program is not None
        _run_program(self.program, self.trees.n_scores, X, job, out, self.fewest_rows)
        return True


def _run_program(
    program: Program,
    n_classes: int,
    X: NDArray[np.float32],
    job: Job,
    outcome: Outcome,
    fewest_rows: float,
) -> None:
    p, n_rows = program, len(X) + -len(X) % TILE
    work = scratch(
        (n_rows // 64 * p.n_planes, np.uint64),
        (p.n_sets * WORDS, np.uint64),
        (n_rows, np.int32),
        ((p.n_tallies + 3) * 64, np.int16),
        *binning_scratch(X.shape[1]),
    )
    sizes = n_classes, p.n_tallies, p.n_sinks, p.n_code_planes, p.n_planes
    needed = _NONE_NEEDED if job.rule is None else job.rule.whole_votes_needed
    rule = job.arrays.order, job.arrays.checks, needed, len(job.arrays.cuts) > 0
    _vote(X, p.tables, (p.recipes, p.steps, p.starts), sizes, rule, outcome[:], work, fewest_rows)


@kernel
def _vote(
    X: Any, tables: Any, code: Any, sizes: Any, rule: Any, outcome: Any, work: Any, fewest: float
) -> None:
    recipes, steps, starts = code
    n_classes, n_tallies, n_sinks, n_code_planes, stride = sizes
    order, checks, needed, are_cuts = rule
    state, sets, rows, lanes = work[0], pointer(work[1], 0), pointer(work[2], 0), work[3]
    planes = pointer(sets, (n_sinks + 2) * WORDS)
    counters = pointer(planes, n_code_planes * WORDS)
    for index in range((n_sinks + 2) * WORDS):
        sets[index] = ~np.uint64(0) if index >= (n_sinks + 1) * WORDS else np.uint64(0)

    n_open = bin_block(X, tables, state, stride, n_code_planes, rows, outcome[0], work[4:])
    asked, n_stored = 0, n_code_planes
    for check in range(len(checks)):
        # The walk would start these rows afresh, so it must save more than it repeats.
        if n_open * len(order) <= fewest * (len(order) - asked):
            return
        n_bits = _bit_length(checks[check])
        n_live, n_kept = n_code_planes + n_bits * n_tallies, 0
        for first in range(0, n_open, TILE):
            tile = pointer(state, (first >> 6) * stride)
            load_planes(tile, stride, n_stored, planes)
            for index in range(n_stored * WORDS, n_live * WORDS):
                planes[index] = 0
            make_digit_sets(sets, recipes)
            for place in range(asked, checks[check]):
                _run_tree(sets, steps, starts[order[place]], starts[order[place] + 1], n_sinks)
                _count_votes(sets, n_sinks, counters, n_tallies, _bit_length(place + 1))
            for plane in range(n_code_planes, n_live, WORDS):
                transpose(
                    pointer(planes, plane * WORDS), WORDS, pointer(tile, plane), stride, WORDS
                )

            for start in range(first, min(first + TILE, n_open), 64):
                counts, n_rows = pointer(counters, (start - first) >> 6), min(64, n_open - start)
                _rank_tallies(counts, n_classes, n_tallies, n_bits, lanes)
                keep = _settle(
                    lanes,
                    n_classes,
                    n_tallies,
                    _test(lanes, pointer(needed, check * needed.shape[1]), are_cuts, n_rows),
                    checks[check],
                    pointer(rows, start),
                    n_rows,
                    outcome,
                )
                n_kept = keep_rows(state, stride, n_live, rows, start >> 6, keep, n_kept)
        n_open, asked, n_stored = n_kept, checks[check], n_live


@helper
def _bit_length(number: int) -> int:
    n_bits = 1
    while number >> n_bits:
        n_bits += 1
    return n_bits


@helper
def _run_tree(sets: Any, steps: Any, first: int, end: int, n_sinks: int) -> None:
    empty = np.uint64(n_sinks * WORDS)
    if steps.shape[1] == 4:
        for index in range(first, end):
            step = pointer(steps, 4 * index)
            _split(sets, step, load(sets, step[3], WORDS), empty)
    else:
        for index in range(first, end):
            step = pointer(steps, 6 * index)
            _split(sets, step, at_least(sets, pointer(step, 3)), empty)


@helper
def _split(sets: Any, step: Any, above: Any, empty: Any) -> None:
    rows, left, right = load(sets, step[0], WORDS), np.uint64(step[1]), np.uint64(step[2])
    # A sink keeps what it holds. Any other target comes after the empty set, and starts from that.
    store(sets, left, load(sets, min(left, empty), WORDS) | (rows ^ (rows & above)))
    store(sets, right, load(sets, min(right, empty), WORDS) | (rows & above))


@helper
def _count_votes(sets: Any, n_sinks: int, counters: Any, n_tallies: int, n_bits: int) -> None:
    """Empty the sinks into the counters, with a ripple of carries."""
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


@helper
def _rank_tallies(counters: Any, n_classes: int, n_tallies: int, n_bits: int, lanes: Any) -> None:
    """Fill ``lanes`` for 64 rows: the leader, the top two counts, then every tally."""
    leader = top = second = full(64, 0, np.int16)
    for tally in range(n_tallies):
        votes = full(64, 0, np.int16)
        for bit in range(n_bits - 1, -1, -1):
            digit = from_bits(counters[(bit * n_tallies + tally) * WORDS])
            votes = votes + votes + select(digit, full(64, 1, np.int16), 0)
        store(lanes, (3 + tally) * 64, votes)
        if tally < n_classes:
            leader = select(votes > top, tally, leader)
            second, top = maximum(second, minimum(votes, top)), maximum(votes, top)
    store(lanes, 0, leader)
    store(lanes, 64, top)
    store(lanes, 128, second)


@helper
def _test(lanes: Any, needed: Any, are_cuts: bool, n_rows: int) -> Any:
    """Give the mask of the rows that the rule stops. Under cuts, set their leaders too."""
    if are_cuts:
        votes = load(lanes, 4 * 64, 64)
        store(lanes, 0, convert(votes > needed[1], np.int16))
        return to_bits((votes > needed[1]) | (votes < needed[0]))
    lane_of, stops = pointer(lanes, 0), np.uint64(0)
    for lane in range(n_rows - 1, -1, -1):
        stops = stops + stops + np.uint64(lane_of[64 + lane] >= needed[lane_of[128 + lane]])
    return stops


@helper
def _settle(
    lanes: Any,
    n_classes: int,
    n_tallies: int,
    stops: Any,
    asked: int,
    rows: Any,
    n_rows: int,
    outcome: Any,
) -> Any:
    """Record the rows that stop, and give the mask of those that go on."""
    winners, n_members, votes = pointer(outcome[0], 0), pointer(outcome[1], 0), outcome[2]
    present = ~np.uint64(0) >> np.uint64(64 - n_rows)
    if n_tallies > n_classes:
        present &= to_bits(load(lanes, (3 + n_classes) * 64, 64) == 0)
    lane_of, waiting = pointer(lanes, 0), stops & present
    while waiting:
        lane = lowest_bit(waiting)
        waiting &= waiting - np.uint64(1)
        winners[rows[lane]], n_members[rows[lane]] = lane_of[lane], asked
        if len(votes):
            for tally in range(n_classes):
                votes[rows[lane], tally] = lane_of[(3 + tally) * 64 + lane]
    return present & ~stops
