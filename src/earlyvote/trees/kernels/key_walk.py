"""The key walk: each open row follows its own path down each tree. It serves any votes and rule."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import pointer, prefetch
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import NEAR_TIE, OPEN
from earlyvote.trees.ensemble import TreeEnsemble
from earlyvote.trees.kernels.descend import FIRST_LEAF_KEY, SPARE_SLOTS, descend
from earlyvote.trees.kernels.kernel import Job, Values, Walk
from earlyvote.trees.kernels.tallies import add_votes, judge, padded_values, tally_width

_MAX_ROWS, _MAX_SLOTS = 2048, 2048
_CACHE_BYTES = 1 << 19  # For one group of rows' keys and tallies.
_ZERO_KEY, _MAGNITUDE, _INFINITY = 0x80000000, 0x7FFFFFFF, 0x7F800000
_CACHED_SPLITS = 10_000  # A tree of this size no longer stays near the core while it is walked.
TREE_COST, COLUMN_COST = 4.0, 0.6
_NODE_COST, _MISS_COST, _CHECK_COST, _LANE_COST = 1.0, 2.0, 10.0, 1.0


def splits_per_tree(trees: TreeEnsemble) -> float:
    return len(trees.feature) / trees.n_trees / 2


def node_cost(trees: TreeEnsemble) -> float:
    return _NODE_COST + _MISS_COST * min(splits_per_tree(trees) / _CACHED_SPLITS, 1.0)


def path_cost(trees: TreeEnsemble) -> float:
    """For one row to walk one tree."""
    return TREE_COST + node_cost(trees) * trees.mean_depth


def checks_cost(trees: TreeEnsemble, job: Job) -> float:
    """For one row's tally to be tested as often as is typical."""
    return job.typical_checks * (_CHECK_COST + _LANE_COST * tally_width(trees.n_scores))


def row_cost(trees: TreeEnsemble, job: Job) -> float:
    walking = job.typical_members * path_cost(trees)
    return walking + checks_cost(trees, job) + COLUMN_COST * trees.n_features


class KeyWalk(Walk):
    def supports(self, job: Job) -> bool:
        return takes_votes(self.trees, job)

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        return n_rows * row_cost(self.trees, job)

    def run(self, X: NDArray[np.float32], job: Job, out: Outcome) -> bool:
        layout = key_layout(self.trees, job.values is Values.NAN)
        rule, work = (job.arrays, job.refinement(layout.n_classes)), layout.request(len(X))
        return walk_forest(X, *out, layout.trees, *rule, scratch(*work)) >= 0

    def prepare_call(self, n_rows: int, job: Job) -> tuple[Any, tuple[Any, ...]]:
        layout = key_layout(self.trees, job.values is Values.NAN)
        work: Any = tuple(np.empty(*shape) for shape in layout.request(n_rows))
        return walk_forest, (layout.trees, job.arrays, job.refinement(layout.n_classes), work)


def takes_votes(trees: TreeEnsemble, job: Job) -> bool:
    """What the kernels for votes share: float32 rows without infinity, and tallies from zero."""
    is_plain = job.precision is np.float32 and job.values is not Values.ANY and job.start is None
    return trees.are_votes and is_plain


def key_layout(trees: TreeEnsemble, missing: bool) -> "KeyLayout":
    """Layouts are large, so the kernels that walk by keys share them."""
    layouts = _LAYOUTS.setdefault(trees, {})
    if missing not in layouts:
        other = layouts.get(not missing)
        values = padded_values(trees) if other is None else other.values
        layouts[missing] = KeyLayout(trees, values, missing)
    return layouts[missing]


_LAYOUTS: "WeakKeyDictionary[TreeEnsemble, dict[bool, KeyLayout]]" = WeakKeyDictionary()


class KeyLayout:
    """A forest laid out for walking.

    Values are compared as unsigned *keys* with the same order. With ``missing``, a row has two keys
    per column, one that sends NaN left and one that sends it right, and each split reads its own.
    """

    def __init__(self, forest: TreeEnsemble, values: NDArray[np.float64], missing: bool) -> None:
        self.values = values
        self._n_keys = forest.n_features * (1 + missing)
        self.n_classes, self._tally_width = forest.n_scores, tally_width(forest.n_scores)
        fitting = _CACHE_BYTES // (4 * self._n_keys + 8 * self._tally_width)
        self._group = min(max(fitting, 4), _MAX_ROWS)

        splits, left = forest.splits()
        column = forest.feature[splits] + missing * forest.n_features * forest.missing_right[splits]
        distance = left - splits
        narrow = max(self._n_keys, distance.max(initial=0)) < 2**16 and len(forest.values) <= 2**23
        nodes = np.zeros((len(forest.feature), 2), np.uint32 if narrow else np.uint64)
        nodes[:, 0] = forest.value_row.astype(np.int64) + FIRST_LEAF_KEY
        bits = forest.threshold[splits].view(np.int32).astype(np.int64)
        nodes[splits, 0] = _ZERO_KEY + np.sign(bits) * (bits & _MAGNITUDE)
        nodes[splits, 1] = column + (distance << 4 * nodes.itemsize)
        steps = min(max(round(forest.mean_depth), 1), 32)
        self.trees = (
            nodes.ravel(),
            forest.starts,
            values,
            forest.n_scores,
            self._tally_width,
            self._n_keys,
            steps,
        )

    def request(self, n_rows: int) -> tuple[tuple[int, type], ...]:
        group, slots = min(n_rows, self._group), (_MAX_SLOTS + SPARE_SLOTS, np.uint32)
        keys, tallies = (
            (group * self._n_keys, np.uint32),
            (n_rows * self._tally_width + 2, np.float64),
        )
        return keys, tallies, (n_rows, np.uint32), (group, np.uint32), slots, slots, slots


@kernel
def walk_forest(
    X: Any,
    winners: Any,
    n_members: Any,
    votes: Any,
    trees: Any,
    rule: Any,
    refinement: Any,
    work: Any,
) -> int:
    """Count the near ties, or give -1 at a value that has no key."""
    nodes, starts, values, n_classes, width, n_keys, steps = trees
    order, boundary, keys, tallies, checks = rule.order, rule, work[0], work[1], rule.checks
    live, at, row_keys = pointer(work[3], 0), pointer(work[4], 0), pointer(work[5], 0)
    group, pair, n_ties = len(work[3]), pointer(tallies, len(tallies) - 2), 0
    for row in range(len(X)):
        work[2][row] = row

    # Rows go in groups that fit the cache. Once a group is half empty, the open rows of all groups
    # are gathered anew, so that a tree that is fetched from memory serves many rows.
    n_open, first_check = len(X), 0
    while n_open > 0:
        n_kept, end_check = 0, len(checks)
        for first in range(0, n_open, group):
            rows, n_live = pointer(work[2], first), min(group, n_open - first)
            if not fill_keys(X, rows, n_live, keys, n_keys):
                return -1
            for index in range(n_live):
                live[index] = index
            check, asked = first_check, np.int64(checks[first_check - 1] if first_check else 0)
            for index in range(n_live * width if check == 0 else 0):
                pointer(tallies, first * width)[index] = 0.0

            while n_live > 0 and check < end_check:
                # With few rows open, several trees go at once, so that the lanes stay full.
                n_trees = min(checks[check] - asked, _MAX_SLOTS // n_live)
                for tree in range(n_trees):
                    root, end = starts[order[asked + tree]], starts[order[asked + tree] + 1]
                    # Fetching the upper levels in one sweep is quicker than missing them in turn.
                    for node in range(root, min(end, root + 32 * n_live), 8):
                        prefetch(nodes, 2 * node)
                    for index in range(n_live):
                        at[tree * n_live + index] = root
                        row_keys[tree * n_live + index] = live[index] * n_keys
                n_slots = n_trees * n_live
                descend(nodes, keys, at, row_keys, pointer(work[6], 0), n_slots, steps)
                for index in range(n_live):
                    tally = pointer(tallies, rows[live[index]] * width)
                    add_votes(pointer(at, index), n_live, n_slots, values, width, tally)
                asked += n_trees
                if asked == checks[check]:
                    still = 0
                    for index in range(n_live):
                        live[still] = place = live[index]
                        tally = pointer(tallies, rows[place] * width)
                        winner = judge(tally, n_classes, check, boundary, refinement, pair)
                        winners[rows[place]], n_members[rows[place]] = winner, asked
                        still += winner == OPEN
                        n_ties += winner == NEAR_TIE
                    n_live, check = still, check + 1
                    if first == 0 and n_open > group and 2 * n_live < group:
                        end_check = check
            for index in range(n_live):
                work[2][n_kept + index] = rows[live[index]]
            n_kept += n_live
        n_open, first_check = n_kept, end_check

    for row in range(len(votes)):
        for index in range(n_classes):
            votes[row, index] = tallies[row * width + index]
    return n_ties


@helper
def fill_keys(X: Any, rows: Any, n_rows: int, keys: Any, n_keys: int) -> bool:
    """Give False if a value has no key."""
    n_features, largest = X.shape[1], np.int32(0)
    if n_keys > n_features:
        for index in range(n_rows):
            values, pair = pointer(X, rows[index] * n_features), pointer(keys, index * n_keys)
            for column in range(n_features):
                key, magnitude = _key(values[column])
                pair[column] = key if magnitude < _INFINITY else 0
                pair[n_features + column] = key if magnitude < _INFINITY else FIRST_LEAF_KEY
        return True
    run = n_rows if rows[n_rows - 1] - rows[0] == n_rows - 1 else 1  # Adjacent rows go as one.
    for index in range(0, n_rows, run):
        values, target = pointer(X, rows[index] * n_features), pointer(keys, index * n_keys)
        for column in range(run * n_features):
            target[column], magnitude = _key(values[column])
            largest = max(largest, magnitude)
    return bool(largest < _INFINITY)


@helper
def _key(value: Any) -> tuple[Any, Any]:
    """Give a float's key, and its bits without the sign. Both zeros get the same key."""
    bits = np.float32(value).view(np.int32)
    magnitude = np.int32(bits & _MAGNITUDE)
    return np.uint32(_ZERO_KEY + (-magnitude if bits < 0 else magnitude)), magnitude
