"""The float walk: the general kernel, which runs any trees under any rule.

It is the key walk with 64-bit keys, so it also takes float64 and infinity. It handles categorical
splits, one level at a time, and linear leaves. Leaf values are added in the original model's order
and precision.

Like `key_walk`, it builds on the interleaved, branch-free walk of VPred (Asadi, Lin and de Vries,
"Runtime Optimizations for Tree-Based Machine Learning Models", 2014), and interleaves (row, tree)
pairs where VPred interleaves rows.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.sparse import Entries
from earlyvote.model.rules.contenders import EVERY_CLASS, verdict_among
from earlyvote.model.rules.stop_rule import NEAR_TIE, OPEN, Refinement, RuleArrays, verdict
from earlyvote.model.trees.ensemble import Slopes
from earlyvote.runtime.trees.kernels.costs import node_cost, takes_forest
from earlyvote.runtime.trees.kernels.descend import SPARE_SLOTS, descend
from earlyvote.runtime.trees.kernels.kernel import Job, OneCall, Values
from earlyvote.runtime.trees.kernels.wide_keys import (
    WideTrees,
    descend_categories,
    fill_wide_keys,
    wide_layout,
)
from earlyvote.runtime.trees.kernels.work import Request, WorkArrays
from earlyvote.support.jit.decorators import deferrable, helper, inlined, kernel
from earlyvote.support.jit.simd import pointer
from earlyvote.support.jit.types import Pointer

# Limits on a batch: the rows that go through the checks together.
_MOST_ROWS, _KEY_BYTES = 512, 1 << 18
_SLOTS = 1024  # The (row, tree) pairs that go down together.
_PER_SLOT = _SLOTS + SPARE_SLOTS, np.uint32
_LEVEL_FACTOR, _CATEGORY_LEVEL_FACTOR = 2.4, 8.0  # A level's cost, relative to the key walk.


class _Work(NamedTuple):
    sums: NDArray[np.floating]
    """(batch * n_scores,) The scores of a batch of rows, in the trees' precision."""
    keys: NDArray[np.uint64]
    """(batch * n_keys,)"""
    live: NDArray[np.uint32]
    """(batch,) The positions within the batch of the rows that are still open."""
    contenders: NDArray[np.int32]
    """(batch,)"""
    at: NDArray[np.uint32]
    """(n_slots,) This and the next two are the arguments of `descend`."""
    first_keys: NDArray[np.uint32]
    moving: NDArray[np.uint32]


class FloatWalk(OneCall):
    always_works = True
    block_rows = range(1, 1 << 14)

    @cached_property
    def _layout(self) -> WideTrees:
        return wide_layout(self.trees)

    def supports(self, job: Job) -> bool:
        return True

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        trees = self.trees
        if takes_forest(trees, job):
            return np.inf  # The key walk does the same with nodes of half the size.
        n_paths = n_rows * job.middle_check * trees.n_trees / trees.n_members
        has_categories = len(trees.categories) or len(trees.hash_seeds)
        factor = _CATEGORY_LEVEL_FACTOR if has_categories else _LEVEL_FACTOR
        return n_paths * factor * node_cost(trees) * (trees.mean_depth + 1)

    @property
    def function(self) -> Callable[..., int]:
        return _walk_floats

    def arguments(self, job: Job) -> tuple[object, ...]:
        start, refinement = job.starting_scores(self.trees), job.refinement(self.trees.n_scores)
        return self._layout, start, job.arrays, refinement, job.values is Values.FINITE

    def request(self, n_rows: int, job: Job) -> Request:
        n_keys = len(self._layout.sources)
        batch = min(n_rows, _MOST_ROWS, max(_KEY_BYTES // (8 * n_keys), 8))
        sums = batch * self.trees.n_scores, self.trees.values.dtype.type
        keys, live = (batch * n_keys, np.uint64), (batch, np.uint32)
        return sums, keys, live, (batch, np.int32), _PER_SLOT, _PER_SLOT, _PER_SLOT


@deferrable()
@kernel
def _walk_floats(
    X: NDArray[np.floating],
    verdicts: NDArray[np.intp],
    n_members: NDArray[np.intp],
    scores: NDArray[np.float64],
    trees: WideTrees,
    start: NDArray[np.float64],
    rule: RuleArrays,
    refinement: Refinement | None,
    expects_finite: bool,
    memory: WorkArrays,
) -> int:
    """Run the rule on X (n_rows, n_features), and fill the three arrays of an `Outcome`.

    Scores begin at ``start``, of shape (n_rows, n_scores) or (1, n_scores). Return the number of
    near ties, or -1 if ``expects_finite`` is set and X has NaN or infinity.
    """
    work, checks, n_features, n_scores = _Work(*memory), rule.checks, X.shape[1], start.shape[1]
    n_unexpected = 0
    for index in range(X.size * expects_finite):
        n_unexpected += not np.isfinite(pointer(X, 0)[index])
    if n_unexpected:
        return -1

    sums, live, n_ties = pointer(work.sums, 0), pointer(work.live, 0), 0
    for first in range(0, len(X), len(work.live)):
        n_rows = n_live = min(len(work.live), len(X) - first)
        cells = pointer(X, first * n_features)
        for row in range(n_rows):
            live[row], work.contenders[row] = row, EVERY_CLASS
            keys = pointer(work.keys, row * len(trees.sources))
            fill_wide_keys(pointer(cells, row * n_features), trees, keys)
            for index in range(n_scores):
                sums[row * n_scores + index] = start[min(first + row, len(start) - 1), index]
        asked = 0
        for check in range(len(checks)):
            if n_live == 0:
                break
            members, n_asked = pointer(rule.order, asked), checks[check] - asked
            _add_members(cells, n_features, trees, members, n_asked, n_live, n_scores, work)
            asked, still = checks[check], 0
            for index in range(n_live):
                live[still] = row = live[index]
                own = pointer(sums, row * n_scores), n_scores, check, rule
                if len(rule.max_deficits):
                    found, work.contenders[row] = verdict_among(*own, work.contenders[row])
                else:
                    found = verdict(*own, refinement)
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
    trees: WideTrees,
    members: Pointer[np.int32],
    n_asked: int,
    n_live: int,
    n_scores: int,
    work: _Work,
) -> None:
    """Add the trees of ``members`` (n_asked,) to the sums of a batch's open rows.

    ``cells`` (batch * n_features,) holds the batch.
    """
    roots, per_member, n_keys = pointer(trees.roots, 0), len(trees.first_scores), len(trees.sources)
    live, at = pointer(work.live, 0), pointer(work.at, 0)
    first_keys, moving = pointer(work.first_keys, 0), pointer(work.moving, 0)
    # When few rows are open, walk many trees at once, so that their loads overlap.
    for done in range(0, n_asked * per_member, _SLOTS // n_live):
        n_trees = min(_SLOTS // n_live, n_asked * per_member - done)
        for index in range(n_live):
            member, within = divmod(done, per_member)
            for tree in range(n_trees):
                slot = tree * n_live + index
                at[slot] = roots[members[member] * per_member + within]
                first_keys[slot] = live[index] * n_keys
                is_last = within + 1 == per_member
                member, within = member + is_last, 0 if is_last else within + 1
        if len(trees.categories) or len(trees.hash_seeds):
            descend_categories(trees, work.keys, at, first_keys, moving, n_trees * n_live)
        else:
            descend(
                trees.nodes, work.keys, at, first_keys, moving, n_trees * n_live, trees.n_levels
            )
        for index in range(n_live):
            row, leaves = pointer(cells, live[index] * n_features), pointer(at, index)
            sums = pointer(work.sums, live[index] * n_scores)
            _add_leaves(row, trees, leaves, n_live, n_trees, done % per_member, n_scores, sums)


@inlined
def _add_leaves(
    row: Pointer[np.floating],
    trees: WideTrees,
    leaves: Pointer[np.uint32],
    stride: int,
    n_trees: int,
    within: int,
    n_scores: int,
    sums: Pointer[np.floating],
) -> None:
    """Add the value rows ``leaves[::stride]`` (n_trees,) to one row's ``sums`` (n_scores,).

    ``within`` is the position of the first of those trees within its member.
    """
    values, width, slopes = pointer(trees.values, 0), trees.values.shape[1], trees.slopes
    if n_scores == 1 and len(slopes.constants) == 0:
        total = sums[0]
        for tree in range(n_trees):
            total += values[leaves[tree * stride]]
        sums[0] = total
        return
    for tree in range(n_trees):
        target, leaf = pointer(sums, pointer(trees.first_scores, 0)[within]), leaves[tree * stride]
        if len(slopes.constants):
            target[0] += _linear_value(row, leaf, slopes, values[leaf])
        elif width == 1:
            target[0] += values[leaf]
        else:
            for score in range(width):
                target[score] += values[leaf * width + score]
        within = 0 if within + 1 == len(trees.first_scores) else within + 1


@helper
def _linear_value(row: Pointer[np.floating], leaf: int, slopes: Slopes, plain: float) -> float:
    """Return a linear leaf's value for ``row`` (n_features,), or ``plain`` if it reads a NaN."""
    total = float(slopes.constants[leaf])
    for index in range(slopes.starts[leaf], slopes.starts[leaf + 1]):
        value = row[slopes.columns[index]]
        if value != value:
            return plain
        total += slopes.factors[index] * value
    return total
