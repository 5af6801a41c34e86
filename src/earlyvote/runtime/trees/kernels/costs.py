"""Shared parts of the kernels' `supports` and `cost`. Costs are in nanoseconds."""

from typing import NamedTuple

import numpy as np

from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.trees.kernels.kernel import Job, Values
from earlyvote.runtime.trees.kernels.program import TILE, Program
from earlyvote.runtime.trees.kernels.tallies import tally_width
from earlyvote.support.jit.decorators import compiles_for

_CACHED_SPLITS = 10_000  # A tree with this many splits no longer fits in the core's own caches.
TREE_COST, COLUMN_COST = 4.0, 0.6
_NODE_COST, _MISS_COST, _CHECK_COST, _LANE_COST = 1.0, 2.0, 10.0, 1.0
BIN_COLUMN_COST = 0.6
_SEARCH_COST, _SET_COST = 4.0, 1.5


class ByProcessor(NamedTuple):
    """A cost that depends on the width of the processor's vectors, more than its rivals' do."""

    avx512: float
    avx2: float
    other: float
    """For vectors of 128 bits. It was measured with SSE2."""

    @property
    def here(self) -> float:
        if compiles_for("avx512bw"):
            return self.avx512
        return self.avx2 if compiles_for("avx2") else self.other


def takes_forest(trees: TreeEnsemble, job: Job) -> bool:
    """Whether the trees are a forest, on float32 rows without infinity."""
    return trees.is_forest and job.precision is np.float32 and job.values is not Values.ANY


def takes_votes(trees: TreeEnsemble, job: Job) -> bool:
    """Whether `takes_forest` holds, the leaves are votes, and the tallies start from zero."""
    return takes_forest(trees, job) and trees.are_votes and job.start is None


def splits_per_tree(trees: TreeEnsemble) -> float:
    return len(trees.feature) / trees.n_trees / 2


def node_cost(trees: TreeEnsemble) -> float:
    """Return the cost of moving one row down one level."""
    return _NODE_COST + _MISS_COST * min(splits_per_tree(trees) / _CACHED_SPLITS, 1.0)


def path_cost(trees: TreeEnsemble) -> float:
    """Return the cost of walking one row through one tree."""
    return TREE_COST + node_cost(trees) * trees.mean_depth


def checks_cost(trees: TreeEnsemble, job: Job) -> float:
    """Return the cost of testing one row's tally at a typical number of checks."""
    return job.typical_checks * (_CHECK_COST + _LANE_COST * tally_width(trees.n_scores))


def row_cost(trees: TreeEnsemble, job: Job) -> float:
    """Return the key walk's whole cost for one row."""
    walking = job.typical_members * path_cost(trees)
    return walking + checks_cost(trees, job) + COLUMN_COST * trees.n_features


def tile_trees(n_trees: int, n_rows: int, job: Job) -> float:
    """Return the (tile, tree) runs per row, allowing for half-empty tiles at late checks."""
    return job.typical_members / TILE + n_trees / 4 / n_rows


def coding_cost(program: Program, n_rows: int, job: Job) -> float:
    """Return the cost of binning ``n_rows``, and of rebuilding their digit sets at each check."""
    tile_checks = n_rows * job.typical_checks / TILE + len(job.arrays.checks) / 2
    return n_rows * _SEARCH_COST * program.n_searches + _SET_COST * tile_checks * program.n_sets
