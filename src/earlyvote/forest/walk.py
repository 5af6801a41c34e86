"""The walk: each open row follows its own path down each tree. It serves any forest and rule."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import load, pointer, store
from earlyvote.forest.descend import FIRST_LEAF_KEY, SPARE_SLOTS, descend
from earlyvote.forest.model import Forest
from earlyvote.rules.boundary import OPEN, Boundary, verdict
from earlyvote.rules.outcome import Outcome

_MAX_SLOTS = 2048
_CACHE_BYTES = 1 << 19  # For one group of rows' keys and tallies.
_RACE_ROWS = 512
_ZERO_KEY, _MAGNITUDE, _INFINITY = 0x80000000, 0x7FFFFFFF, 0x7F800000


class Walk:
    """A forest laid out for walking.

    Values are compared as unsigned *keys* with the same order. With ``missing``, a row has two keys
    per column, one that sends NaN left and one that sends it right, and each split reads its own.
    """

    def __init__(self, forest: Forest, missing: bool) -> None:
        self._n_keys = forest.n_features * (1 + missing)
        self._tally_width = forest.n_classes + -forest.n_classes % 4
        self._group = max(1, _CACHE_BYTES // (4 * self._n_keys + 8 * self._tally_width))
        self._group = min(max(self._group, 4), _MAX_SLOTS)
        self.gathers: bool | None = None
        """Whether vector gathers beat interleaved scalar loads here. None until they have raced."""

        splits, left = forest.splits()
        column = forest.feature[splits] + missing * forest.n_features * forest.missing_right[splits]
        distance = left - splits
        narrow = max(self._n_keys, distance.max(initial=0)) < 2**16 and len(forest.values) <= 2**23
        nodes = np.zeros((len(forest.feature), 2), np.uint32 if narrow else np.uint64)
        nodes[:, 0] = forest.value.astype(np.int64) + FIRST_LEAF_KEY
        bits = forest.threshold[splits].view(np.int32).astype(np.int64)
        nodes[splits, 0] = _ZERO_KEY + np.sign(bits) * (bits & _MAGNITUDE)
        nodes[splits, 1] = column + (distance << 4 * nodes.itemsize)
        # Values are added four at a time. What spills over lands in a tally's padding.
        values = np.empty(0) if forest.whole_votes else np.append(forest.values, np.zeros(3))
        steps = min(max(round(forest.mean_depth), 1), 32)
        self._trees = nodes.ravel(), forest.starts, values, forest.n_classes, steps, missing

    def run(self, X: NDArray[np.float32], boundary: Boundary, outcome: Outcome) -> bool:
        """Fill ``outcome``. Give False, and leave it unfinished, at a value that has no key."""
        finished = self._run(X, boundary, outcome, bool(self.gathers))
        if self.gathers is None and finished and len(X) >= 8 * _RACE_ROWS:
            self.gathers = self._race(X[:_RACE_ROWS], boundary)
        return finished

    def _run(self, X: Any, boundary: Boundary, outcome: Outcome, gathers: bool) -> bool:
        group, slots = min(len(X), self._group), (_MAX_SLOTS + SPARE_SLOTS, np.uint32)
        work = scratch(
            (group * self._n_keys, np.uint32),
            (group * self._tally_width, np.float64),
            (group, np.uint32),
            *(slots, slots, slots, slots),
        )
        rule = boundary.order, boundary.arrays, boundary.refinement(self._trees[3])
        return _walk(X, self._trees, *rule, *outcome, work, gathers)

    def _race(self, X: Any, boundary: Boundary) -> bool:
        """Time both inner loops: the cost of a gather differs severalfold between processors."""
        best, outcome = [np.inf, np.inf], Outcome.empty(len(X), 0, False)
        for gathers in (False, True) * 3:
            began = time.perf_counter()
            self._run(X, boundary, outcome, gathers)
            best[gathers] = min(best[gathers], time.perf_counter() - began)
        return best[True] < 0.9 * best[False]


@kernel
def _walk(
    X: Any,
    trees: Any,
    order: Any,
    boundary: Any,
    refinement: Any,
    winners: Any,
    n_members: Any,
    votes: Any,
    work: Any,
    gathers: bool,
) -> bool:
    nodes, starts, values, n_classes, steps, missing = trees
    keys, tallies, open_rows, slots = work[0], work[1], pointer(work[2], 0), work[3:]
    at, row_keys, group, checks = pointer(slots[0], 0), pointer(slots[1], 0), len(work[2]), boundary[0]
    n_features, n_keys, width = X.shape[1], len(keys) // group, len(tallies) // group
    for first in range(0, len(X), group):
        n_open = min(group, len(X) - first)
        if missing:
            _paired_keys(pointer(X, first * n_features), n_open, n_features, pointer(keys, 0))
        elif not _keys(pointer(X, first * n_features), n_open * n_features, pointer(keys, 0)):
            return False
        for index in range(n_open):
            open_rows[index] = index
        for index in range(n_open * width):
            tallies[index] = 0.0

        asked = check = 0
        while n_open > 0:
            # With few rows open, several trees go at once, so that the lanes stay full.
            n_trees = min(checks[check] - asked, _MAX_SLOTS // n_open)
            for tree in range(n_trees):
                root = starts[order[asked + tree]]
                for index in range(n_open):
                    at[tree * n_open + index] = root
                    row_keys[tree * n_open + index] = open_rows[index] * n_keys
            descend(nodes, keys, slots, n_trees * n_open, steps, gathers)
            for tree in range(n_trees):
                leaves = pointer(at, tree * n_open)
                _add_votes(nodes, leaves, values, n_classes, open_rows, n_open, tallies, width)
            asked += n_trees
            if asked == checks[check]:
                kept = 0
                for index in range(n_open):
                    open_rows[kept] = row = open_rows[index]
                    tally = pointer(tallies, row * width)
                    winner = verdict(tally, n_classes, check, boundary, refinement)
                    pointer(winners, first)[row], pointer(n_members, first)[row] = winner, asked
                    kept += winner == OPEN
                n_open, check = kept, check + 1

        for row in range(min(group, len(votes) - first)):
            for index in range(n_classes):
                votes[first + row, index] = tallies[row * width + index]
    return True


@helper
def _key(value: Any) -> tuple[Any, Any]:
    """Give a float's key, and its bits without the sign. Both zeros get the same key."""
    bits = np.float32(value).view(np.int32)
    magnitude = np.int32(bits & _MAGNITUDE)
    return np.uint32(_ZERO_KEY + (-magnitude if bits < 0 else magnitude)), magnitude


@helper
def _keys(values: Any, n_values: int, keys: Any) -> bool:
    largest = np.int32(0)
    for index in range(n_values):
        keys[index], magnitude = _key(values[index])
        largest = max(largest, magnitude)
    return bool(largest < _INFINITY)


@helper
def _paired_keys(values: Any, n_rows: int, n_features: int, keys: Any) -> None:
    for row in range(n_rows):
        source, pair = pointer(values, row * n_features), pointer(keys, 2 * row * n_features)
        for index in range(n_features):
            key, magnitude = _key(source[index])
            pair[index] = key if magnitude < _INFINITY else 0
            pair[n_features + index] = key if magnitude < _INFINITY else FIRST_LEAF_KEY


@helper
def _add_votes(
    nodes: Any,
    leaves: Any,
    values: Any,
    n_classes: int,
    rows: Any,
    n_rows: int,
    tallies: Any,
    width: int,
) -> None:
    for index in range(n_rows):
        value = np.int64(pointer(nodes, 2 * np.int64(leaves[index]))[0]) - FIRST_LEAF_KEY
        tally = pointer(tallies, rows[index] * width)
        if len(values) == 0:
            tally[value] += 1.0
        else:
            for lane in range(0, width, 4):
                store(tally, lane, load(tally, lane, 4) + load(values, value * n_classes + lane, 4))
