"""The walk for boosted trees. It takes small batches, and trees too large for bytes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.boosting.model import MAX_CATEGORY, Boosted
from earlyvote.compiled.jit import helper, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import pointer
from earlyvote.forest.model import LEAF
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import NEAR_TIE, OPEN, StopRule, verdict

_GROUP, _SLOTS = 512, 1024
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


class BoostedWalk:
    def __init__(self, model: Boosted) -> None:
        splits, left = model.splits()
        nodes = np.zeros(len(model.feature), _NODE)
        nodes["threshold"], nodes["left"] = np.inf, np.arange(len(nodes))  # A leaf links to itself.
        nodes["leaf"][model.feature == LEAF] = np.arange(len(model.values))
        nodes["left"][splits], nodes["is_categorical"] = left, model.is_categorical
        for name in ("threshold", "feature", "missing_right"):
            nodes[name][splits] = getattr(model, name)[splits]
        categories = model.category_starts, model.categories, model.category_floor
        self._trees = nodes, model.starts, model.values, model.sizes, categories

    def run(
        self,
        X: NDArray[Any],
        start: tuple[int, NDArray[np.float64]],
        boundary: StopRule,
        out: Outcome,
    ) -> None:
        work = scratch(*self._request(_GROUP, start))
        walk_boosted(X, *out, self._trees, start, boundary.arrays, work, False)

    def own_arguments(
        self, n_rows: int, start: Any, boundary: StopRule, refuses_nan: bool
    ) -> tuple[Any, ...]:
        """What follows ``winners`` in a call of the kernel, with working memory of its own."""
        work: Any = tuple(np.empty(*own) for own in self._request(n_rows, start))
        out = Outcome.empty(n_rows, 0, with_votes=False)
        return *out[1:], self._trees, start, boundary.arrays, work, refuses_nan

    def _request(self, n_rows: int, start: Any) -> tuple[tuple[int, type], ...]:
        return (n_rows * start[1].shape[1], self._trees[2].dtype.type), *((_SLOTS, np.uint32),) * 4


@kernel
def walk_boosted(
    X: Any,
    winners: Any,
    n_members: Any,
    votes: Any,
    trees: Any,
    start: Any,
    boundary: Any,
    work: Any,
    refuses_nan: bool,
) -> int:
    """Count the near ties and, if those are refused, the values that are not finite."""
    initial, checks, n_unsettled = start[1], boundary[0], 0
    for index in range(X.size * refuses_nan):
        n_unsettled += not np.isfinite(pointer(X, 0)[index])
    sums, live, n_classes = pointer(work[0], 0), pointer(work[1], 0), initial.shape[1]
    for first in range(0, len(X), _GROUP):
        n_rows = n_live = min(_GROUP, len(X) - first)
        for row in range(n_rows):
            live[row] = row
            for index in range(n_classes):
                sums[row * n_classes + index] = initial[min(first + row, len(initial) - 1), index]
        asked = start[0]
        for check in range(len(checks)):
            if n_live == 0:
                break
            _add_rounds(
                pointer(X, first * X.shape[1]),
                X.shape[1],
                trees,
                asked,
                checks[check],
                n_live,
                n_classes,
                work,
            )
            asked, still = checks[check], 0
            for index in range(n_live):
                live[still] = row = live[index]
                winner = verdict(pointer(sums, row * n_classes), n_classes, check, boundary, None)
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
    first: int,
    end: int,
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
    per_group = (end - first) * per_round
    for done in range(0, n_groups * per_group, _SLOTS // n_live):
        n_trees = min(_SLOTS // n_live, n_groups * per_group - done)
        group, place = divmod(done, per_group)
        for slot in range(0, n_trees * n_live, n_live):
            for index in range(n_live):
                at[slot + index] = starts[(group * n_rounds + first) * per_round + place]
                offsets[slot + index] = live[index] * n_features
            group, place = (group + 1, 0) if place + 1 == per_group else (group, place + 1)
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
