"""Choosing among the kernels. Their results are the same, so only speed is at stake."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from earlyvote.forest.model import LEAF, Forest
from earlyvote.inputs.sparse import Entries, UsedColumns
from earlyvote.rules.outcome import Outcome
from earlyvote.rules.stop_rule import OPEN, StopRule
from earlyvote.threads import split_rows
from earlyvote.trees.kernels.bit_parallel import MAX_TREES, run_program
from earlyvote.trees.kernels.key_walk import Walk
from earlyvote.trees.kernels.program import TILE, Program, Tops, compile_program, compile_tops
from earlyvote.trees.kernels.sweep import Sweep
from earlyvote.trees.kernels.tallies import padded_values, tally_width
from earlyvote.trees.kernels.treetops import run_tops

# Rough costs in nanoseconds. Only their ratios matter.
_WALK_NODE, _WALK_MISS, _WALK_TREE, _WALK_COLUMN = 1.0, 2.0, 4.0, 0.6
_TILE_SPLIT, _TILE_TALLY, _TILE_SET = 3.0, 8.0, 1.5
_TOP_SPLIT, _TOP_ROW, _TALLY_CHECK, _TALLY_LANE = 2.5, 2.0, 10.0, 1.0
_BIN_COLUMN, _BIN_SEARCH = 0.6, 4.0
_SWEEP_SPLIT, _SWEEP_ENTRY, _SORT_ENTRY, _SORT_COLUMN, _DENSE_CELL = 3.0, 0.7, 15.0, 8.0, 0.2
_DENSE_CELLS = 1 << 21
_CACHED_SPLITS = 10_000  # A tree of this size no longer stays near the core while it is walked.
_THIN = 1 / 200  # A split that fewer rows reach is cheaper to walk than to run on a whole tile.


class Kernels:
    """One forest's layouts, each built when it is first needed."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self._n_splits = len(forest.feature) / forest.n_trees / 2
        self._node_cost = _WALK_NODE + _WALK_MISS * min(self._n_splits / _CACHED_SPLITS, 1.0)
        self.tile_cost = _TILE_SPLIT * self._n_splits + _TILE_TALLY * forest.n_classes

    @cached_property
    def walk_cost(self) -> float:
        """For one row and one tree."""
        return _WALK_TREE + self._node_cost * self.forest.mean_depth

    @cached_property
    def _top_plan(self) -> tuple[float, float, float]:
        """A tree's cost for a tile and for each row, and the least reach of a split in its top."""
        reach, n_trees = self.forest.reach[self.forest.feature != LEAF], self.forest.n_trees
        thin = reach[reach < _THIN]
        walking = _WALK_TREE + self._node_cost * (float(thin.sum()) / n_trees + 2)
        cut = _TOP_SPLIT * (len(reach) - len(thin)) / n_trees, _TOP_ROW + walking, _THIN
        whole = _TOP_SPLIT * self._n_splits, _TOP_ROW, 0.0
        return min(whole, cut, key=lambda plan: plan[0] + TILE * plan[1])

    @cached_property
    def _values(self) -> NDArray[np.float64]:
        return padded_values(self.forest)

    @cached_property
    def walk(self) -> Walk:
        return Walk(self.forest, self._values, missing=False)

    @cached_property
    def walk_with_missing(self) -> Walk:
        return Walk(self.forest, self._values, missing=True)

    @cached_property
    def program(self) -> Program | None:
        return compile_program(self.forest)

    @cached_property
    def tops(self) -> Tops | None:
        planned = compile_tops(self.forest, least_reach := self._top_plan[2])
        # Whole trees may have too many thresholds, where their tops do not.
        return planned or (None if least_reach else compile_tops(self.forest, _THIN))

    def run(
        self, X: NDArray[np.float32], boundary: StopRule, out: Outcome, missing: bool = False
    ) -> bool:
        """Fill ``out``. Give False at NaN or infinity, unless ``missing`` says to expect NaN."""
        X.flags.writeable = False  # Numba would compile writable arrays separately.
        walk = self.walk_with_missing if missing else self.walk
        layout, fewest_rows = self.choose(len(X), boundary)
        if layout is None:
            return walk.run(X, boundary, out)
        if isinstance(layout, Tops):
            run_tops(layout, self.walk, X, boundary, out, fewest_rows)
        else:
            run_program(layout, self.forest.n_classes, X, boundary, out, fewest_rows)
        if len(left := np.flatnonzero(out.winners == OPEN)):
            rest, part = X[left], Outcome.empty(len(left), walk.n_classes, len(out.votes) > 0)
            rest.flags.writeable = False
            if not walk.run(rest, boundary, part):
                return False
            out.put(left, part)
        return True

    def warm(self, boundary: StopRule) -> None:
        X, n_classes = np.zeros((1, self.forest.n_features), np.float32), self.forest.n_classes
        X.flags.writeable, out = False, Outcome.empty(1, n_classes, with_votes=False)
        if self.tops is not None:
            run_tops(self.tops, self.walk, X, boundary, out, np.inf)
        if self.program is not None:
            run_program(self.program, n_classes, X, boundary, out, np.inf)

    def choose(self, n_rows: int, boundary: StopRule) -> tuple[Program | Tops | None, float]:
        """Give the layout that should beat the walk, and the fewest rows that are worth a tile."""
        if n_rows < TILE:
            return None, 0.0
        forest, asked = self.forest, _typically_asked(boundary)
        n_checks = int(np.searchsorted(boundary.checks, asked)) + 1
        tallies = n_checks * (_TALLY_CHECK + _TALLY_LANE * tally_width(forest.n_classes))
        walking = asked * self.walk_cost + tallies + _WALK_COLUMN * forest.n_features
        # Costs are for one row. Late checks leave tiles half empty.
        tile_trees = asked / TILE + forest.n_trees / 4 / n_rows
        top_tile, top_row, least_reach = self._top_plan
        keys = _WALK_COLUMN * forest.n_features * n_checks * bool(least_reach)
        costs = {"tops": tile_trees * top_tile + asked * top_row + tallies + keys}
        if boundary.is_a_table(forest.n_classes) and forest.n_trees <= MAX_TREES:
            deferred = 1 - (1 - min(forest.fractional_share, 1.0)) ** asked
            costs["program"] = tile_trees * self.tile_cost + deferred * walking

        for name in sorted(costs, key=costs.__getitem__):
            cost = costs[name] + _BIN_COLUMN * forest.n_features
            if cost < walking and (layout := getattr(self, name)) is not None:
                program = getattr(layout, "program", layout)
                tile_checks = n_checks / TILE + len(boundary.checks) / 2 / n_rows
                cost += _BIN_SEARCH * program.n_searches + _TILE_SET * tile_checks * program.n_sets
                if cost < walking:
                    return layout, (top_tile if name == "tops" else self.tile_cost) / self.walk_cost
        return None, 0.0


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

    def run(self, X: Entries, boundary: StopRule, out: Outcome) -> None:
        if self.should_sweep(X, boundary):
            self.sweep.run(X, boundary, out)
            return
        for start, stop in split_rows(len(X), max(_DENSE_CELLS // X.width, 1), 1):
            self.dense.run(X.dense(start, stop), boundary, out.part(start, stop))

    def should_sweep(self, X: Entries, boundary: StopRule) -> bool:
        asked, sample = _typically_asked(boundary), X.columns[:4096]
        met = self._splits_by_column[sample].sum() * len(X.columns) / max(len(sample), 1)
        sweeping = asked * (_SWEEP_ENTRY * met + 2 * _SWEEP_SPLIT * self._splits_per_tree)
        sweeping += _SORT_ENTRY * len(X.columns) + _SORT_COLUMN * X.width
        walking = asked * self.dense.walk_cost + (_DENSE_CELL + _WALK_COLUMN) * X.width
        return bool(
            sweeping < len(X) * min(walking, 2 * asked * self.dense.tile_cost / TILE + X.width)
        )


def _typically_asked(boundary: StopRule) -> float:
    first = int(boundary.checks[0])
    return min(2.5 * first, 0.85 * first + 0.15 * len(boundary.order))
