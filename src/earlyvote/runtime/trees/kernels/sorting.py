"""Sorting a block's rows by where they end in one tree, the *guide*.

Similar rows then share a tile, which reaches few of a large tree's splits. The order changes no
result, so the guide reads only thresholds: missing values and categories all go left.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import LEAF, Splits, TreeEnsemble
from earlyvote.runtime.trees.kernels.pieces import leaf_runs
from earlyvote.runtime.trees.kernels.work import Request
from earlyvote.support.jit.decorators import helper
from earlyvote.support.jit.simd import pointer, prefetch
from earlyvote.support.jit.types import Pointer

SORT_COST = 30.0
SORTING_EXPONENT = 0.28
"""The number of splits that a sorted tile reaches falls as this power of the number of tiles."""

_BUCKETS, _MOST_LEVELS = 4096, 14
_NODE = np.dtype([("feature", "u4"), ("threshold", "f4"), ("left", "u4"), ("bucket", "u4")])


class Guide(NamedTuple):
    nodes: NDArray[np.void]
    """Records of dtype `_NODE`. A leaf links to itself."""
    n_levels: int
    """How many levels the rows go down."""


@np.errstate(over="ignore", under="ignore")
def make_guide(trees: TreeEnsemble) -> Guide:
    """Make the guide from the first tree. A node's bucket follows the share of rows to its left."""
    own = slice(trees.starts[1])
    tree = Splits(
        trees.n_features,
        trees.starts[:2],
        trees.feature[own],
        trees.threshold[own],
        trees.missing_right[own],
    )
    (splits, left), runs, is_leaf = tree.splits(), leaf_runs(tree), tree.feature == LEAF
    n_leaves = int(is_leaf.sum())
    reach = trees.reach[own][is_leaf] if trees.are_alike else np.full(n_leaves, 1 / n_leaves)
    shares = np.bincount(runs.first[is_leaf] + 1, reach).cumsum()
    nodes = np.zeros(len(is_leaf), _NODE)
    nodes["feature"] = tree.feature.clip(0)
    nodes["threshold"] = np.where(is_leaf, np.inf, tree.threshold)
    nodes["left"] = np.arange(len(nodes))
    nodes["left"][splits] = left
    nodes["bucket"] = (_BUCKETS * shares[runs.first]).clip(0, _BUCKETS - 1)
    return Guide(nodes, round(min(float(reach @ runs.depth[is_leaf]), _MOST_LEVELS)))


def sorting_request(n_rows: int) -> Request:
    """Return the sizes of the two working arrays of `sort_rows`."""
    return (n_rows, np.uint32), (_BUCKETS, np.uint32)


@helper
def sort_rows(
    X: NDArray[np.floating],
    guide: Guide,
    rows: Pointer[np.integer],
    all_buckets: NDArray[np.uint32],
    all_counts: NDArray[np.uint32],
) -> None:
    """Fill ``rows`` (n_rows,) with the row numbers of X, sorted by their bucket in the guide."""
    nodes, width, counts = guide.nodes, X.shape[1], pointer(all_counts, 0)
    for bucket in range(_BUCKETS):
        counts[bucket] = 0
    for first in range(0, len(X), 64):
        at, cells = pointer(all_buckets, first), pointer(X, first * width)
        n_rows = min(64, len(X) - first)
        for line in range(0, 64 * width, 16):
            prefetch(cells, 64 * width + line)
        for row in range(n_rows):
            at[row] = 0
        for _ in range(guide.n_levels):
            for row in range(n_rows):
                node = nodes[at[row]]
                at[row] = node.left + (cells[row * width + node.feature] > node.threshold)
        for row in range(n_rows):
            at[row] = nodes[at[row]].bucket
            counts[at[row]] += 1
    total, buckets = 0, pointer(all_buckets, 0)
    for bucket in range(_BUCKETS):
        counts[bucket], total = total, total + counts[bucket]
    for row in range(len(X)):
        rows[counts[buckets[row]]] = row
        counts[buckets[row]] += 1
