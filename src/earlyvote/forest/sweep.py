"""The sweep, for sparse rows: its cost follows their entries, not the depth of the trees.

From any node, a row of zeros ends at one leaf. Each row holds the leaf at which it would end if
the rest of its values were zero. The splits are taken from the top down, and each looks only at the
rows with an entry in its column: one that holds the split's own leaf and turns off gets another.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import pointer
from earlyvote.forest.model import LEAF, Forest
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.boundary import Boundary
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.voting import run_vote

_SPLIT = np.dtype([("column", "u4"), ("threshold", "f4"), ("leaf", "u4"), ("other_leaf", "u4")])


class Sweep:
    def __init__(self, forest: Forest) -> None:
        nodes, left = forest.splits()
        zero_right = forest.threshold[nodes] < 0
        leaf = np.arange(len(forest.feature))
        leaf[nodes] = left + zero_right
        while (forest.feature[leaf] != LEAF).any():  # Each round doubles the levels gone down.
            leaf = leaf[leaf]
        splits = np.empty(len(nodes), _SPLIT)
        splits["column"], splits["threshold"] = forest.feature[nodes], forest.threshold[nodes]
        splits["leaf"], splits["other_leaf"] = leaf[nodes], leaf[left + ~zero_right]
        starts, values = np.searchsorted(nodes, forest.starts), forest.values
        self._trees = splits, starts, leaf[forest.starts[:-1]], forest.value, values
        self._n_columns, self._n_classes = forest.n_features, forest.n_classes

    def run(self, X: Entries, boundary: Boundary, outcome: Outcome) -> None:
        n_entries, n_columns = (len(X.values), np.uint32), (self._n_columns, np.uint32)
        request = n_columns, n_columns, n_entries, (len(X.values), np.float32), (len(X), np.uint32)

        def add_votes(members: Any, rows: NDArray[np.intp], tallies: Any) -> None:
            _add_votes(X.arrays, self._trees, members, rows, tallies, scratch(*request))

        run_vote(add_votes, self._n_classes, boundary, outcome)


@kernel
def _add_votes(X: Any, trees: Any, members: Any, rows: Any, tallies: Any, work: Any) -> None:
    splits, starts, first_leaves, value, values = trees
    _sort_by_column(X, rows, work)
    firsts, ends, owners = pointer(work[0], 0), pointer(work[1], 0), pointer(work[2], 0)
    entries, held, n_classes = pointer(work[3], 0), pointer(work[4], 0), values.shape[1]
    for tree in members:
        for place in range(len(rows)):
            held[place] = first_leaves[tree]
        for index in range(starts[tree], starts[tree + 1]):
            split = splits[index]
            threshold, own, change = split.threshold, split.leaf, split.leaf ^ split.other_leaf
            for entry in range(firsts[split.column], ends[split.column]):
                leaf = held[owners[entry]]
                turns = (leaf == own) & ((entries[entry] > threshold) != (threshold < 0))
                held[owners[entry]] = leaf ^ (change * turns)
        for place in range(len(rows)):
            tally, row = pointer(tallies, rows[place] * n_classes), value[held[place]]
            if row < n_classes:
                tally[row] += 1.0
            else:
                for index in range(n_classes):
                    tally[index] += values[row, index]


@helper
def _sort_by_column(X: Any, rows: Any, work: Any) -> None:
    """List the entries of ``rows`` column by column, each with its row's place among them."""
    starts, columns, values = X[0], pointer(X[1], 0), pointer(X[2], 0)
    firsts, ends, owners = pointer(work[0], 0), pointer(work[1], 0), pointer(work[2], 0)
    for column in range(len(work[0])):
        ends[column] = 0
    for row in rows:
        for entry in range(starts[row], starts[row + 1]):
            ends[columns[entry]] += 1
    total = 0
    for column in range(len(work[0])):
        firsts[column], total = total, total + ends[column]
        ends[column] = firsts[column]
    for place in range(len(rows)):
        for entry in range(starts[rows[place]], starts[rows[place] + 1]):
            end = np.int64(ends[columns[entry]])
            # Of two entries for one cell, scikit-learn takes the last.
            end -= end > firsts[columns[entry]] and owners[end - 1] == place
            owners[end], pointer(work[3], 0)[end] = place, values[entry]
            ends[columns[entry]] = end + 1
