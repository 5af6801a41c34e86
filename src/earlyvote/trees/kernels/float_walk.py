"""The float walk runs any trees under any rule. It takes what no quicker kernel does."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import pointer
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import NEAR_TIE, OPEN, verdict
from earlyvote.trees.ensemble import MAX_CATEGORY
from earlyvote.trees.kernels.kernel import Job, Values, Walk

_GROUP, _SLOTS = 512, 1024
_LEVEL_COST = 4.0
_NODE = np.dtype(
    [
        ("threshold", "f8"),
        ("left", "u4"),
        ("feature", "u4"),
        ("leaf", "u4"),
        ("missing_right", "?"),
        ("is_categorical", "?"),
    ],
    align=True,
)


class FloatWalk(Walk):
    block_rows = range(1, 1 << 14)

    @cached_property
    def _layout(self) -> tuple[Any, ...]:
        model = self.trees
        splits, left = model.splits()
        nodes = np.zeros(len(model.feature), _NODE)
        nodes["threshold"], nodes["left"] = np.inf, np.arange(len(nodes))  # A leaf links to itself.
        nodes["leaf"] = model.value_row
        nodes["left"][splits], nodes["is_categorical"] = left, model.is_categorical
        for name in ("threshold", "feature", "missing_right"):
            nodes[name][splits] = getattr(model, name)[splits]
        categories = model.category_starts, model.categories, model.category_floor
        return nodes, model.starts, model.values, model.grouping, categories

    def supports(self, job: Job) -> bool:
        return True

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        trees = self.trees
        if trees.are_votes:  # It is then only the last resort.
            return np.inf
        n_paths = n_rows * job.middle_check * trees.n_trees / trees.n_members
        return n_paths * _LEVEL_COST * (trees.mean_depth + 1)

    def run(self, X: NDArray[Any], job: Job, out: Outcome) -> bool:
        arguments: Any = (*self._arguments(job), scratch(*self._request(_GROUP)))
        return walk_boosted(X, *out, *arguments) >= 0

    def prepare_call(self, n_rows: int, job: Job) -> tuple[Any, tuple[Any, ...]]:
        work: Any = tuple(np.empty(*shape) for shape in self._request(n_rows))
        return walk_boosted, (*self._arguments(job), work)

    def _arguments(self, job: Job) -> tuple[Any, ...]:
        start, refinement = job.starting_scores(self.trees), job.refinement(self.trees.n_scores)
        return self._layout, start, job.arrays, refinement, job.values is Values.FINITE

    def _request(self, n_rows: int) -> tuple[tuple[int, type], ...]:
        sums = n_rows * self.trees.n_scores, self.trees.values.dtype.type
        return sums, *((_SLOTS, np.uint32),) * 4


@kernel
def walk_boosted(
    X: Any,
    winners: Any,
    n_members: Any,
    votes: Any,
    trees: Any,
    start: Any,
    boundary: Any,
    refinement: Any,
    expects_finite: bool,
    work: Any,
) -> int:
    """Count the near ties, or give -1 at a value that is not finite, if none was expected."""
    initial, checks, n_unsettled = start, boundary.checks, 0
    for index in range(X.size * expects_finite):
        n_unsettled += not np.isfinite(pointer(X, 0)[index])
    if n_unsettled:
        return -1
    sums, live, n_classes = pointer(work[0], 0), pointer(work[1], 0), initial.shape[1]
    for first in range(0, len(X), _GROUP):
        n_rows = n_live = min(_GROUP, len(X) - first)
        for row in range(n_rows):
            live[row] = row
            for index in range(n_classes):
                sums[row * n_classes + index] = initial[min(first + row, len(initial) - 1), index]
        asked = 0
        for check in range(len(checks)):
            if n_live == 0:
                break
            _add_rounds(
                pointer(X, first * X.shape[1]),
                X.shape[1],
                trees,
                pointer(boundary.order, asked),
                checks[check] - asked,
                n_live,
                n_classes,
                work,
            )
            asked, still = checks[check], 0
            for index in range(n_live):
                live[still] = row = live[index]
                winner = verdict(
                    pointer(sums, row * n_classes), n_classes, check, boundary, refinement
                )
                winners[first + row], n_members[first + row] = winner, asked
                still += winner == OPEN
                n_unsettled += winner == NEAR_TIE
            n_live = still
        for index in range(n_rows * n_classes if len(votes) else 0):
            pointer(votes, first * n_classes)[index] = sums[index]
    return n_unsettled


@helper
def _add_rounds(
    rows: Any,
    n_features: int,
    trees: Any,
    members: Any,
    n_asked: int,
    n_live: int,
    n_classes: int,
    work: Any,
) -> None:
    nodes, starts, values, (n_groups, n_rounds, per_round, width), categories = trees
    sums, live, at, offsets = (
        pointer(work[0], 0),
        pointer(work[1], 0),
        pointer(work[2], 0),
        pointer(work[3], 0),
    )
    # Trees are counted group by group. With few rows open, many go at once, so that loads overlap.
    per_group = n_asked * per_round
    for done in range(0, n_groups * per_group, _SLOTS // n_live):
        n_trees = min(_SLOTS // n_live, n_groups * per_group - done)
        group, (member, within) = done // per_group, divmod(done % per_group, per_round)
        for slot in range(0, n_trees * n_live, n_live):
            root = starts[(group * n_rounds + members[member]) * per_round + within]
            for index in range(n_live):
                at[slot + index], offsets[slot + index] = root, live[index] * n_features
            member, within = (member + 1, 0) if within + 1 == per_round else (member, within + 1)
            group, member = (group + 1, 0) if member == n_asked else (group, member)
        _descend(rows, nodes, categories, at, offsets, pointer(work[4], 0), n_trees * n_live)
        group, place = divmod(done, per_group)
        for slot in range(0, n_trees * n_live, n_live):
            for index in range(n_live):
                own = pointer(sums, (live[index] + 1) * n_classes - (n_groups - group) * width)
                leaf = pointer(values, nodes[at[slot + index]].leaf * width)
                for margin in range(width):
                    own[margin] += leaf[margin]
            group, place = (group + 1, 0) if place + 1 == per_group else (group, place + 1)


@helper
def _descend(
    rows: Any, nodes: Any, categories: Any, at: Any, offsets: Any, moving: Any, n_moving: int
) -> None:
    for slot in range(n_moving):
        moving[slot] = slot
    while n_moving:
        kept = 0
        for index in range(n_moving):
            moving[kept] = slot = moving[index]
            here = at[slot]
            node = nodes[here]
            value = rows[offsets[slot] + node.feature]
            right = (value > node.threshold) | ((value != value) & node.missing_right)
            if node.is_categorical:
                right |= _is_listed(value, here, categories)
            at[slot] = node.left + right
            kept += node.left != here
        n_moving = kept


@helper
def _is_listed(value: float, node: int, categories: Any) -> bool:
    starts, listed, floor = categories
    if not floor < value < MAX_CATEGORY + 1:
        return False
    category, place, count = int(value), starts[node], starts[node + 1] - starts[node]
    while count > 1:
        half = count >> 1
        place, count = place + half * (listed[place + half] <= category), count - half
    return bool(listed[place] == category)
