"""The sweep, for sparse rows: its cost follows their entries, not the depth of the trees.

From any node, a row of zeros ends at one leaf. Each row holds the leaf at which it would end if
the rest of its values were zero. The splits are taken from the top down, and each looks only at the
rows with an entry in its column: one that holds the split's own leaf and turns off gets another.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.compiled.jit import helper, kernel
from earlyvote.compiled.scratch import scratch
from earlyvote.compiled.simd import pointer
from earlyvote.inputs.sparse import Entries
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.voting import run_vote
from earlyvote.trees.ensemble import LEAF, TreeEnsemble
from earlyvote.trees.kernels.kernel import Job, Kernel, Values
from earlyvote.trees.kernels.key_walk import splits_per_tree, takes_votes

_ENTRY = np.dtype([("row", "u4"), ("value", "f4")], align=True)
_SPLIT = np.dtype([("column", "u4"), ("threshold", "f4"), ("leaf", "u4"), ("other_leaf", "u4")])

_SPLIT_COST, _ENTRY_COST, _SORT_ENTRY_COST, _SORT_COLUMN_COST = 6.0, 0.7, 15.0, 8.0


class Sweep(Kernel):
    takes_entries = True

    @cached_property
    def _layout(self) -> "_Layout":
        return _Layout(self.trees)

    @cached_property
    def _splits_by_column(self) -> NDArray[np.float64]:
        """In a typical tree."""
        trees = self.trees
        counts = np.bincount(trees.feature[trees.feature != LEAF], minlength=trees.n_features)
        return counts / trees.n_trees

    def supports(self, job: Job) -> bool:
        return takes_votes(self.trees, job) and job.values is Values.FINITE

    def cost(self, n_rows: int, job: Job, entries: Entries | None = None) -> float:
        if entries is None or entries.absent.any():
            return np.inf
        columns = entries.arrays.columns
        sample = columns[:4096]
        met = self._splits_by_column[sample].sum() * len(columns) / max(len(sample), 1)
        per_tree = _ENTRY_COST * met + _SPLIT_COST * splits_per_tree(self.trees)
        sorting = _SORT_ENTRY_COST * len(columns) + _SORT_COLUMN_COST * entries.width
        return float(job.typical_members * per_tree + sorting)

    def run(self, X: Entries, job: Job, out: Outcome) -> bool:
        if not np.isfinite(X.arrays.values).all():
            return False
        self._layout.run(X, job, out)
        return True


class _Layout:
    def __init__(self, forest: TreeEnsemble) -> None:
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
        self._trees = splits, starts, leaf[forest.starts[:-1]], forest.value_row, values
        self._n_columns, self._n_classes = forest.n_features, forest.n_scores

    def run(self, X: Entries, job: Job, outcome: Outcome) -> None:
        by_column, n_entries = ((self._n_columns, np.uint32),) * 2, 2 * len(X.arrays.values)
        firsts, ends, entries, held = scratch(
            *by_column, (n_entries, np.uint32), (len(X), np.uint32)
        )
        work = firsts, ends, entries.view(_ENTRY), held
        _sort_by_column(X.arrays, work)

        def add_votes(members: Any, rows: NDArray[np.intp], tallies: Any) -> None:
            _add_votes(self._trees, members, rows, tallies, work)

        run_vote(add_votes, self._n_classes, job.arrays, job.refinement(self._n_classes), outcome)


@kernel
def _sort_by_column(X: Any, work: Any) -> None:
    starts, columns, values = X[0], pointer(X[1], 0), pointer(X[2], 0)
    firsts, ends, entries = pointer(work[0], 0), pointer(work[1], 0), work[2]
    for column in range(len(work[0])):
        ends[column] = 0
    for index in range(len(entries)):
        ends[columns[index]] += 1
    total = 0
    for column in range(len(work[0])):
        firsts[column], total = total, total + ends[column]
        ends[column] = firsts[column]
    for row in range(len(starts) - 1):
        for index in range(starts[row], starts[row + 1]):
            entry = entries[ends[columns[index]]]
            entry.row, entry.value = row, values[index]
            ends[columns[index]] += 1
    for column in range(len(work[0])):  # Of two entries for one cell, scikit-learn takes the last.
        end, row = np.uint64(firsts[column]), -1
        for index in range(firsts[column], ends[column]):
            end -= np.uint64(entries[np.uint64(index)].row == row)
            entries[end], row = entries[np.uint64(index)], entries[np.uint64(index)].row
            end += np.uint64(1)
        ends[column] = end


@kernel
def _add_votes(trees: Any, members: Any, rows: Any, tallies: Any, work: Any) -> None:
    splits, starts, first_leaves, value, values = trees
    firsts, ends, entries = pointer(work[0], 0), pointer(work[1], 0), work[2]
    held, n_classes = pointer(work[3], 0), values.shape[1]
    if len(rows) < len(work[3]):
        _drop_settled(rows, work)
    for tree in members:
        for row in rows:
            held[row] = first_leaves[tree]
        for index in range(starts[tree], starts[tree + 1]):
            split = splits[index]
            threshold, own, other = split.threshold, split.leaf, split.other_leaf
            for place in range(firsts[split.column], ends[split.column]):
                entry = entries[np.uint64(place)]
                if (held[entry.row] == own) & ((entry.value > threshold) != (threshold < 0)):
                    held[entry.row] = other
        for row in rows:
            tally, votes = pointer(tallies, row * n_classes), value[held[row]]
            if votes < n_classes:
                tally[votes] += 1.0
            else:
                for index in range(n_classes):
                    tally[index] += values[votes, index]


@helper
def _drop_settled(rows: Any, work: Any) -> None:
    firsts, ends, entries, is_open = work
    for row in range(len(is_open)):
        is_open[row] = 0
    for row in rows:
        is_open[row] = 1
    end = np.uint64(0)
    for column in range(len(firsts)):
        first, firsts[column] = firsts[column], end
        for index in range(first, ends[column]):
            entries[end] = entries[np.uint64(index)]
            end += is_open[entries[end].row]
        ends[column] = end
