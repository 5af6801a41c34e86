"""The tree-parallel kernel, which takes one row through 64 boosted trees at once.

A few rows cannot fill a tile, so this kernel runs the byte-parallel kernel's `steps` with trees in
the SIMD lanes in place of rows. A *bundle* is 64 trees or pieces, and its k-th step is the k-th
step of each. Lanes with fewer steps sit idle. Each step first picks its 64 bytes from the row.

The closest published method is QuickScorer (Lucchese et al., "QuickScorer: A Fast Algorithm to Rank
Documents with Additive Ensembles of Regression Trees", 2015), which also advances many trees for
one row. QuickScorer updates a bit vector for one split at a time. This kernel updates 64 leaf
numbers at a time, without branching.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.sparse import Entries
from earlyvote.model.rules.contenders import EVERY_CLASS, verdict_among
from earlyvote.model.rules.stop_rule import NEAR_TIE, OPEN, RuleArrays, verdict
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.trees.kernels.byte_columns import OnBytes, bin_row
from earlyvote.runtime.trees.kernels.byte_tests import ByteBinning
from earlyvote.runtime.trees.kernels.kernel import Job
from earlyvote.runtime.trees.kernels.pieces import MAX_LEAVES
from earlyvote.runtime.trees.kernels.steps import (
    COLUMN,
    CUT,
    JUMP,
    MASK,
    SHIFT,
    TILE,
    Steps,
)
from earlyvote.runtime.trees.kernels.work import Request, WorkArrays
from earlyvote.support.jit.decorators import compiles_for, deferrable, helper, inlined, kernel
from earlyvote.support.jit.scratch import aligned_zeros
from earlyvote.support.jit.simd import convert, full, load, maximum, pointer, select, store, view
from earlyvote.support.jit.tables import pick_bytes
from earlyvote.support.jit.types import Lanes, Pointer

_LANES, _MOST_COLUMNS = 64, 256
_GROUP = 4  # The rows that take their steps together.
_TREE_COST, _STEP_COST, _PART_COST, _SCALAR_PICK_COST = 1.2, 1.8, 1.2, 60.0
_VALUE_COST = 6.0  # For binning one of a row's values.


class _Bundles(NamedTuple):
    steps: NDArray[np.uint8]
    """(n_steps, 4 or 5, 64) As in `ByteTrees`, but ``column`` is an index and not an offset."""
    starts: NDArray[np.uint32]
    """(n_bundles + 1,) Each bundle's first step."""
    lanes: NDArray[np.uint32]
    """(2, n_bundles * 64) Each lane's first leaf in ``values``, and its first score."""
    first_lanes: NDArray[np.uint32]
    """(n_members + 1,) Each member's first lane."""
    values: NDArray[np.floating]
    """This and the next are as in `ByteTrees`."""
    are_oblivious: bool


def _bundle(steps: Steps) -> _Bundles | None:
    """Return None if there are over 256 byte columns, or an oblivious tree has over 256 leaves."""
    trees, (_, n_members, per_member, width) = steps.trees, steps.trees.grouping
    if steps.n_byte_columns > _MOST_COLUMNS or np.diff(trees.leaf_starts).max() > MAX_LEAVES:
        return None
    tree = np.arange(len(trees.first_pieces) - 1).repeat(np.diff(trees.first_pieces))
    group, member = np.divmod(tree // per_member, n_members)
    pieces = np.argsort(member, kind="stable")
    piece_starts = trees.starts[:: 1 + trees.are_oblivious]
    counts = np.diff(piece_starts)[pieces]
    starts = np.append(0, np.maximum.reduceat(counts, np.arange(0, len(pieces), _LANES)).cumsum())

    lane = np.arange(len(pieces)).repeat(counts)
    within = np.arange(len(lane)) - (counts.cumsum() - counts)[lane]
    fields = trees.steps[piece_starts[pieces][lane] + within]
    fields[:, COLUMN] //= TILE
    bundled = aligned_zeros((starts[-1], fields.shape[1], _LANES), np.uint8)
    bundled[starts[lane // _LANES] + within, :, lane % _LANES] = fields & 255
    lanes = np.zeros((2, len(pieces) + -len(pieces) % _LANES), np.uint32)
    lanes[:, : len(pieces)] = trees.leaf_starts[pieces], group[pieces] * width
    first_lanes = np.searchsorted(member[pieces], np.arange(n_members + 1)).astype(np.uint32)
    return _Bundles(
        bundled, starts.astype(np.uint32), lanes, first_lanes, trees.values, trees.are_oblivious
    )


class TreeParallel(OnBytes):
    def __init__(self, trees: TreeEnsemble) -> None:
        super().__init__(trees)
        self._bundles: dict[int, _Bundles | None] = {}

    def _layout(self, job: Job) -> tuple[Steps, _Bundles] | None:
        if (steps := self.steps(job)) is None:
            return None
        if id(steps) not in self._bundles:
            self._bundles[id(steps)] = _bundle(steps)
        return None if (bundles := self._bundles[id(steps)]) is None else (steps, bundles)

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        (n_pieces, n_steps), n_members = self.member_size, job.middle_check
        # With NaN, most features have two byte columns.
        picking = _picking_cost(min(2 * self.trees.n_features, _MOST_COLUMNS))
        steps = max(n_members * n_steps / _LANES, n_steps / n_pieces)
        adding = _TREE_COST * n_members * n_pieces * self.trees.width
        binning = _VALUE_COST * self.trees.n_features
        return n_rows * (steps * (_STEP_COST + picking) + adding + binning)

    def binning_cost(self, n_rows: int, job: Job) -> float:
        return np.inf if self._layout(job) is None else 0.0

    @property
    def function(self) -> Callable[..., int]:
        return _score_bundles

    def arguments(self, job: Job) -> tuple[object, ...]:
        layout = self._layout(job)
        assert layout is not None
        return layout[0].binning, layout[1], job.starting_scores(self.trees), job.arrays

    def request(self, n_rows: int, job: Job) -> Request:
        layout = self._layout(job)
        assert layout is not None
        bins = _GROUP * _MOST_COLUMNS, np.int8
        leaves = _GROUP * layout[1].lanes.shape[1], np.uint32
        return bins, leaves, (self.trees.n_scores, self.trees.values.dtype.type)


def _picking_cost(n_columns: int) -> float:
    """Return the cost for one step to pick its 64 codes from a row's ``n_columns``."""
    if compiles_for("avx512vbmi"):
        return _PART_COST * ((n_columns - 1) // 64)
    return _PART_COST * -(-n_columns // 16) if compiles_for("avx2") else _SCALAR_PICK_COST


class _Work(NamedTuple):
    bins: NDArray[np.int8]
    """(_GROUP * 256,) A group's bytes, row after row."""
    leaves: NDArray[np.uint32]
    """(_GROUP * n_bundles * 64,) Each row's leaf in each lane, as an index into ``values``."""
    sums: NDArray[np.floating]
    """(n_scores,)"""


@deferrable()
@kernel
def _score_bundles(
    X: NDArray[np.floating],
    verdicts: NDArray[np.intp],
    n_members: NDArray[np.intp],
    scores: NDArray[np.float64],
    binning: ByteBinning,
    bundles: _Bundles,
    start: NDArray[np.float64],
    rule: RuleArrays,
    memory: WorkArrays,
) -> int:
    """Run the rule on X, a few rows at a time. The arguments are as in `_score_tiles`."""
    work = _Work(*memory)
    sums, checks = pointer(work.sums, 0), rule.checks
    first_lanes, n_lanes = pointer(bundles.first_lanes, rule.order[0]), bundles.lanes.shape[1]
    n_columns, n_scores, n_ties = len(binning.byte_columns), start.shape[1], 0
    for first in range(0, len(X), _GROUP):
        n_rows, bundle = min(_GROUP, len(X) - first), int(np.int64(first_lanes[0]) // _LANES)
        for place in range(n_rows):
            codes = pointer(work.bins, place * _MOST_COLUMNS)
            if not bin_row(pointer(X, (first + place) * X.shape[1]), binning, codes):
                return -1
        for row in range(first, first + n_rows):
            for index in range(n_scores):
                sums[index] = pointer(start, min(row, len(start) - 1) * n_scores)[index]
            lane, leaves = first_lanes[0], pointer(work.leaves, (row - first) * n_lanes)
            contenders = EVERY_CLASS
            for check in range(len(checks)):
                end = first_lanes[pointer(checks, 0)[check]]
                while bundle * _LANES < end:  # The first row to need it runs it for the group.
                    if n_rows == 1:
                        _run_for_one(bundles, bundle, n_columns, work)
                    else:
                        _run_for_group(bundles, bundle, n_columns, work)
                    bundle += 1
                _add_lanes(bundles, leaves, lane, end, n_scores, sums)
                if len(rule.max_deficits):
                    found, contenders = verdict_among(sums, n_scores, check, rule, contenders)
                else:
                    found = verdict(sums, n_scores, check, rule, None)
                lane = end
                if found != OPEN:
                    verdicts[row], n_members[row] = found, checks[check]
                    n_ties += found == NEAR_TIE
                    break
            for index in range(n_scores if len(scores) else 0):
                pointer(scores, row * n_scores)[index] = sums[index]
    return n_ties


# These two must not be `inlined`: Numba would then clear each one's vectors in the other's loop.
@helper
def _run_for_one(bundles: _Bundles, bundle: int, n_columns: int, work: _Work) -> None:
    """Fill one bundle's lanes of ``work.leaves``, for the first row."""
    starts, size = pointer(bundles.starts, bundle), bundles.steps.shape[1] * _LANES
    steps, codes, leaf = pointer(bundles.steps, 0), pointer(work.bins, 0), full(64, 0, np.uint8)
    for index in range(np.int64(starts[0]) * size, np.int64(starts[1]) * size, size):
        leaf = _step(leaf, codes, n_columns, pointer(steps, index), bundles)
    first_leaves = load(bundles.lanes, bundle * _LANES, 64)
    store(work.leaves, bundle * _LANES, convert(leaf, np.uint32) + first_leaves)


@helper
def _run_for_group(bundles: _Bundles, bundle: int, n_columns: int, work: _Work) -> None:
    """The same for four rows, which share each step's loads, and whose instructions overlap."""
    starts, size = pointer(bundles.starts, bundle), bundles.steps.shape[1] * _LANES
    steps, codes = pointer(bundles.steps, 0), pointer(work.bins, 0)
    a = b = c = d = full(64, 0, np.uint8)
    for index in range(np.int64(starts[0]) * size, np.int64(starts[1]) * size, size):
        step = pointer(steps, index)
        a = _step(a, codes, n_columns, step, bundles)
        b = _step(b, pointer(codes, _MOST_COLUMNS), n_columns, step, bundles)
        c = _step(c, pointer(codes, 2 * _MOST_COLUMNS), n_columns, step, bundles)
        d = _step(d, pointer(codes, 3 * _MOST_COLUMNS), n_columns, step, bundles)
    leaves, n_lanes = pointer(work.leaves, bundle * _LANES), bundles.lanes.shape[1]
    first_leaves = load(bundles.lanes, bundle * _LANES, 64)
    store(leaves, 0, convert(a, np.uint32) + first_leaves)
    store(leaves, n_lanes, convert(b, np.uint32) + first_leaves)
    store(leaves, 2 * n_lanes, convert(c, np.uint32) + first_leaves)
    store(leaves, 3 * n_lanes, convert(d, np.uint32) + first_leaves)


@inlined
def _step(
    leaf: Lanes, codes: Pointer[np.int8], n_columns: int, step: Pointer[np.uint8], bundles: _Bundles
) -> Lanes:
    """Return each lane's ``leaf`` after a step, for a row with ``codes`` (n_columns,)."""
    tested = pick_bytes(codes, load(step, COLUMN * _LANES, 64), n_columns)
    if bundles.steps.shape[1] > MASK:
        tested = tested & view(load(step, MASK * _LANES, 64), np.int8)
    goes_right = tested > view(load(step, CUT * _LANES, 64), np.int8)
    jumps: Lanes = select(goes_right, load(step, JUMP * _LANES, 64), 0)
    if bundles.are_oblivious:
        return leaf | jumps
    moved: Lanes = maximum(leaf, jumps) - load(step, SHIFT * _LANES, 64)
    return moved


@inlined
def _add_lanes(
    bundles: _Bundles,
    leaves: Pointer[np.uint32],
    first: int,
    end: int,
    n_scores: int,
    sums: Pointer[np.floating],
) -> None:
    """Add the values of ``leaves[first:end]`` to ``sums`` (n_scores,), strictly in order."""
    values, (width, stride) = pointer(bundles.values, 0), bundles.values.shape
    if n_scores == 1:
        total = sums[0]
        for lane in range(first, end):
            total += values[leaves[lane]]
        sums[0] = total
        return
    first_scores = pointer(bundles.lanes, bundles.lanes.shape[1])
    for score in range(width):
        own, target = pointer(values, score * stride), pointer(sums, score)
        for lane in range(first, end):
            target[first_scores[lane]] += own[leaves[lane]]
