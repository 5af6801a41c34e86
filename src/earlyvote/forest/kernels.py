"""Choosing among the kernels. Their results are the same, so only speed is at stake."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from earlyvote.forest.bit_parallel import MAX_TREES, run_program
from earlyvote.forest.model import LEAF, Forest
from earlyvote.forest.program import MAX_SETS, TILE, Program, compile_program
from earlyvote.forest.sweep import Sweep
from earlyvote.forest.walk import Walk
from earlyvote.inputs.sparse import Entries, UsedColumns
from earlyvote.rules.boundary import OPEN, Boundary
from earlyvote.rules.outcome import Outcome
from earlyvote.threads import split_rows

# Rough costs in nanoseconds. Only their ratios matter.
_WALK_NODE, _WALK_MISS, _WALK_TREE, _WALK_COLUMN = 1.3, 2.5, 6.0, 0.3
_TILE_SPLIT, _TILE_TALLY, _TILE_SET = 3.0, 8.0, 1.5
_BIN_COLUMN, _BIN_SEARCH = 0.6, 5.0
_SWEEP_SPLIT, _SWEEP_ENTRY, _SORT_ENTRY, _SORT_COLUMN, _DENSE_CELL = 3.0, 0.7, 15.0, 8.0, 0.2
_DENSE_CELLS = 1 << 21
_CACHED_SPLITS = 10_000  # A tree of this size no longer stays near the core while it is walked.


class Kernels:
    """One forest's layouts, each built when it is first needed."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        splits_per_tree = len(forest.feature) / forest.n_trees / 2
        node_cost = _WALK_NODE + _WALK_MISS * min(splits_per_tree / _CACHED_SPLITS, 1.0)
        self.walk_cost = _WALK_TREE + node_cost * forest.mean_depth
        self.tile_cost = _TILE_SPLIT * splits_per_tree + _TILE_TALLY * forest.n_classes

    @cached_property
    def walk(self) -> Walk:
        return Walk(self.forest, missing=False)

    @cached_property
    def walk_with_missing(self) -> Walk:
        return Walk(self.forest, missing=True)

    @cached_property
    def program(self) -> Program | None:
        return compile_program(self.forest)

    def run(
        self, X: NDArray[np.float32], boundary: Boundary, out: Outcome, missing: bool = False
    ) -> bool:
        """Fill ``out``. Give False at NaN or infinity, unless ``missing`` says to expect NaN."""
        X.flags.writeable = False  # Numba would compile writable arrays separately.
        walk = self.walk_with_missing if missing else self.walk
        program = self.choose_program(len(X), boundary)
        if program is None:
            return walk.run(X, boundary, out)
        n_classes = self.forest.n_classes
        run_program(program, n_classes, X, boundary, out, self.tile_cost / self.walk_cost)
        left = np.flatnonzero(out.winners == OPEN)
        if len(left):
            rest, part = X[left], Outcome.empty(len(left), n_classes, len(out.votes) > 0)
            rest.flags.writeable = False
            if not walk.run(rest, boundary, part):
                return False
            out.put(left, part)
        return True

    def choose_program(self, n_rows: int, boundary: Boundary) -> Program | None:
        """Give the bit-parallel program if it can follow the rule, and should beat the walk."""
        forest = self.forest
        if n_rows < TILE or not boundary.is_a_table(forest.n_classes) or forest.n_trees > MAX_TREES:
            return None
        asked = _typically_asked(boundary)
        walking = n_rows * (asked * self.walk_cost + _WALK_COLUMN * forest.n_features)
        deferred = 1 - (1 - min(forest.fractional_share, 1.0)) ** asked
        # Late checks leave tiles half empty.
        cost = (n_rows / TILE * asked + forest.n_trees / 2) * self.tile_cost + deferred * walking
        cost += n_rows * _BIN_COLUMN * forest.n_features
        if cost > walking or forest.n_features > MAX_SETS or (program := self.program) is None:
            return None
        n_checks = np.searchsorted(boundary.checks, asked) + 1
        cost += n_rows * _BIN_SEARCH * program.n_searches
        cost += (n_rows / TILE * n_checks + len(boundary.checks) / 2) * _TILE_SET * program.n_sets
        return program if cost < walking else None


class SparseKernels:
    """Sparse rows are swept, or made dense over the columns in use."""

    def __init__(self, forest: Forest) -> None:
        self.forest, used = forest.on_used_columns()
        self.columns, self.dense = UsedColumns(used), Kernels(self.forest)
        splits = self.forest.feature[self.forest.feature != LEAF]
        self._splits_per_tree = len(splits) / forest.n_trees
        self._splits_by_column = np.bincount(splits, minlength=len(used)) / forest.n_trees

    @cached_property
    def sweep(self) -> Sweep:
        return Sweep(self.forest)

    def run(self, X: Entries, boundary: Boundary, out: Outcome) -> None:
        if self.should_sweep(X, boundary):
            self.sweep.run(X, boundary, out)
            return
        for start, stop in split_rows(len(X), max(_DENSE_CELLS // X.width, 1), 1):
            self.dense.run(X.dense(start, stop), boundary, out.part(start, stop))

    def should_sweep(self, X: Entries, boundary: Boundary) -> bool:
        asked, sample = _typically_asked(boundary), X.columns[:4096]
        met = self._splits_by_column[sample].sum() * len(X.columns) / max(len(sample), 1)
        sweeping = asked * (_SWEEP_ENTRY * met + 2 * _SWEEP_SPLIT * self._splits_per_tree)
        sweeping += _SORT_ENTRY * len(X.columns) + _SORT_COLUMN * X.width
        walking = asked * self.dense.walk_cost + (_DENSE_CELL + _WALK_COLUMN) * X.width
        return bool(
            sweeping < len(X) * min(walking, 2 * asked * self.dense.tile_cost / TILE + X.width)
        )


def _typically_asked(boundary: Boundary) -> float:
    first = int(boundary.checks[0])
    return min(2.5 * first, 0.85 * first + 0.15 * len(boundary.order))
