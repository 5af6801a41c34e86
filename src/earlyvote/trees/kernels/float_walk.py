"""The float walk runs any trees under any rule. It takes what no quicker kernel does."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import pointer
from earlyvote.compiled.types import Pointer
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import NEAR_TIE, OPEN, Refinement, RuleArrays, verdict
from earlyvote.trees.ensemble import MAX_CATEGORY, Grouping, Slopes
from earlyvote.trees.kernels.kernel import Job, Values, Walk
from earlyvote.trees.kernels.work import Request, WorkArrays, allocate

_BATCH = 512  # The rows that go through the checks together.
_SLOTS = 1024  # The (row, tree) pairs that go down together.
_PER_SLOT = _SLOTS, np.uint32
_LEVEL_COST = 4.0
_NODE = np.dtype(
    [
        ("threshold", "f8"),
        ("left", "u4"),
        ("feature", "u4"),
        ("value_row", "u4"),
        ("missing_right", "?"),
        ("is_categorical", "?"),
    ],
    align=True,
)


class _Categories(NamedTuple):
    """A `TreeEnsemble`'s ``category_starts``, ``categories`` and ``category_floor``."""

    starts: NDArray[np.int64]
    listed: NDArray[np.int32]
    floor: float


class _FloatTrees(NamedTuple):
    nodes: NDArray[np.void]
    """(n_nodes,) Of `_NODE`. A leaf is its own left child, and no value exceeds its threshold."""
    starts: NDArray[np.int64]
    """(n_trees + 1,) Each tree's root."""
    values: NDArray[np.floating]
    """(n_values, width) What leaves add."""
    grouping: Grouping
    categories: _Categories
    slopes: Slopes


class _Work(NamedTuple):
    sums: NDArray[np.floating]
    """(batch * n_scores,) The scores of a batch of rows, in the trees' precision."""
    live: NDArray[np.uint32]
    """(n_slots,) The places in the batch of its rows that are still open."""
    at: NDArray[np.uint32]
    """(n_slots,) This and the next two are as `_descend` takes them."""
    first_cells: NDArray[np.uint32]
    moving: NDArray[np.uint32]


class FloatWalk(Walk):
    block_rows = range(1, 1 << 14)

    @cached_property
    def _layout(self) -> _FloatTrees:
        trees = self.trees
        splits, left = trees.splits()
        nodes = np.zeros(len(trees.feature), _NODE)
        nodes["threshold"], nodes["left"] = np.inf, np.arange(len(nodes), dtype=np.uint32)
        nodes["value_row"], nodes["is_categorical"] = trees.value_row, trees.is_categorical
        nodes["left"][splits] = left
        for name in ("threshold", "feature", "missing_right"):
            nodes[name][splits] = getattr(trees, name)[splits]
        categories = _Categories(trees.category_starts, trees.categories, trees.category_floor)
        grouping, slopes = trees.grouping, trees.slopes
        return _FloatTrees(nodes, trees.starts, trees.values, grouping, categories, slopes)

    def supports(self, job: Job) -> bool:
        return True

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        trees = self.trees
        if trees.are_votes:  # It is then only the last resort.
            return np.inf
        n_paths = n_rows * job.middle_check * trees.n_trees / trees.n_members
        return n_paths * _LEVEL_COST * (trees.mean_depth + 1)

    def run(self, X: NDArray[np.floating], job: Job, out: Outcome) -> bool:
        arguments = self._arguments(job, scratch(*self._request(_BATCH)))
        return self._typed(job, _walk_floats, X, *out, *arguments) >= 0

    def prepare_call(self, n_rows: int, job: Job) -> tuple[Callable[..., int], tuple[object, ...]]:
        return _walk_floats, self._arguments(job, allocate(self._request(n_rows)))

    def _arguments(
        self, job: Job, memory: WorkArrays
    ) -> tuple[_FloatTrees, NDArray[np.float64], RuleArrays, Refinement | None, bool, WorkArrays]:
        """Give what `_walk_floats` takes after the outcome."""
        start, refinement = job.starting_scores(self.trees), job.refinement(self.trees.n_scores)
        expects_finite = job.values is Values.FINITE
        return self._layout, start, job.arrays, refinement, expects_finite, memory

    def _request(self, n_rows: int) -> Request:
        """Size a `_Work`."""
        sums = n_rows * self.trees.n_scores, self.trees.values.dtype.type
        return sums, _PER_SLOT, _PER_SLOT, _PER_SLOT, _PER_SLOT


@kernel
def _walk_floats(
    X: NDArray[np.floating],
    verdicts: NDArray[np.intp],
    n_members: NDArray[np.intp],
    scores: NDArray[np.float64],
    trees: _FloatTrees,
    start: NDArray[np.float64],
    rule: RuleArrays,
    refinement: Refinement | None,
    expects_finite: bool,
    memory: WorkArrays,
) -> int:
    """Follow the rule for X (n_rows, n_features), filling the three arrays of an `Outcome`.

    Scores begin at ``start``, of shape (n_rows, n_scores) or (1, n_scores). Return the number of
    near ties or, with ``expects_finite``, -1 at a value that is not.
    """
    work, checks, n_features, n_scores = _Work(*memory), rule.checks, X.shape[1], start.shape[1]
    n_unexpected = 0
    for index in range(X.size * expects_finite):
        n_unexpected += not np.isfinite(pointer(X, 0)[index])
    if n_unexpected:
        return -1

    sums, live, n_ties = pointer(work.sums, 0), pointer(work.live, 0), 0
    for first in range(0, len(X), _BATCH):
        n_rows = n_live = min(_BATCH, len(X) - first)
        for row in range(n_rows):
            live[row] = row
            for index in range(n_scores):
                sums[row * n_scores + index] = start[min(first + row, len(start) - 1), index]
        asked = 0
        for check in range(len(checks)):
            if n_live == 0:
                break
            cells, members = pointer(X, first * n_features), pointer(rule.order, asked)
            n_asked = checks[check] - asked
            _add_members(cells, n_features, trees, members, n_asked, n_live, n_scores, work)
            asked, still = checks[check], 0
            for index in range(n_live):
                live[still] = row = live[index]
                found = verdict(pointer(sums, row * n_scores), n_scores, check, rule, refinement)
                verdicts[first + row], n_members[first + row] = found, asked
                still += found == OPEN
                n_ties += found == NEAR_TIE
            n_live = still
        for index in range(n_rows * n_scores if len(scores) else 0):
            pointer(scores, first * n_scores)[index] = sums[index]
    return n_ties


@helper
def _add_members(
    cells: Pointer[np.floating],
    n_features: int,
    trees: _FloatTrees,
    members: Pointer[np.int32],
    n_asked: int,
    n_live: int,
    n_scores: int,
    work: _Work,
) -> None:
    """Add the trees of ``members`` (n_asked,) to the sums of a batch's live rows.

    ``cells`` (batch * n_features,) holds the batch.
    """
    nodes, starts, values = trees.nodes, trees.starts, trees.values
    n_groups, n_members, per_member, width = trees.grouping
    sums, live = pointer(work.sums, 0), pointer(work.live, 0)
    at, first_cells = pointer(work.at, 0), pointer(work.first_cells, 0)
    # Trees are counted group by group. With few rows open, many go at once, so that loads overlap.
    per_group = n_asked * per_member
    for done in range(0, n_groups * per_group, _SLOTS // n_live):
        n_trees = min(_SLOTS // n_live, n_groups * per_group - done)
        group, (member, within) = done // per_group, divmod(done % per_group, per_member)
        for slot in range(0, n_trees * n_live, n_live):
            root = starts[(group * n_members + members[member]) * per_member + within]
            for index in range(n_live):
                at[slot + index], first_cells[slot + index] = root, live[index] * n_features
            member, within = (member + 1, 0) if within + 1 == per_member else (member, within + 1)
            group, member = (group + 1, 0) if member == n_asked else (group, member)
        moving = pointer(work.moving, 0)
        _descend(cells, nodes, trees.categories, at, first_cells, moving, n_trees * n_live)
        group, place = divmod(done, per_group)
        for slot in range(0, n_trees * n_live, n_live):
            for index in range(n_live):
                target = pointer(sums, (live[index] + 1) * n_scores - (n_groups - group) * width)
                value_row = nodes[at[slot + index]].value_row
                leaf = pointer(values, value_row * width)
                if len(trees.slopes.constants):
                    row = pointer(cells, first_cells[slot + index])
                    target[0] += _linear_value(row, value_row, trees.slopes, leaf[0])
                    continue
                for score in range(width):
                    target[score] += leaf[score]
            group, place = (group + 1, 0) if place + 1 == per_group else (group, place + 1)


@helper
def _linear_value(row: Pointer[np.floating], leaf: int, slopes: Slopes, plain: float) -> float:
    """Give what a linear leaf adds for ``row`` (n_features,)."""
    total = float(slopes.constants[leaf])
    for index in range(slopes.starts[leaf], slopes.starts[leaf + 1]):
        value = row[slopes.columns[index]]
        if value != value:
            return plain
        total += slopes.factors[index] * value
    return total


@helper
def _descend(
    cells: Pointer[np.floating],
    nodes: NDArray[np.void],
    categories: _Categories,
    at: Pointer[np.uint32],
    first_cells: Pointer[np.uint32],
    moving: Pointer[np.uint32],
    n_moving: int,
) -> None:
    """Move each slot's node in ``at`` (n_moving,) down to a leaf, all slots a level at a time.

    ``first_cells`` (n_moving,) is where each slot's row begins in ``cells``. ``moving``
    (n_moving,) is working memory, for the slots that have not yet arrived.
    """
    for slot in range(n_moving):
        moving[slot] = slot
    while n_moving:
        kept = 0
        for index in range(n_moving):
            moving[kept] = slot = moving[index]
            here = at[slot]
            node = nodes[here]
            value = cells[first_cells[slot] + node.feature]
            right = (value > node.threshold) | ((value != value) & node.missing_right)
            if node.is_categorical:
                right |= _is_listed(value, here, categories)
            at[slot] = node.left + right
            kept += node.left != here
        n_moving = kept


@helper
def _is_listed(value: float, node: int, categories: _Categories) -> bool:
    """Whether a value's category is one of those that a node sends right."""
    starts, listed, floor = categories
    if not floor < value < MAX_CATEGORY + 1:
        return False
    category, place, count = int(value), starts[node], starts[node + 1] - starts[node]
    while count > 1:
        half = count >> 1
        place, count = place + half * (listed[place + half] <= category), count - half
    return bool(listed[place] == category)
