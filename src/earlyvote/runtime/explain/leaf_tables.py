"""SHAP values of oblivious trees, such as CatBoost's, by look-up.

Every split of a level has the same condition, so a row's leaf tells its result at every split, and
with that its values. Another method computes them once for each leaf, on rows made for the purpose.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.explain.conditions import LANES, Conditions, mark_right, padded
from earlyvote.runtime.explain.paths import Ledger, Method, Paths
from earlyvote.runtime.trees.kernels.oblivious import find_levels
from earlyvote.support.jit.decorators import kernel
from earlyvote.support.jit.scratch import scratch
from earlyvote.support.jit.simd import full, load, pointer, store

_MOST_LEVELS = 8  # A leaf's number is a byte.
_MOST_TABLE_BYTES = 1 << 27
_TILE = 256


def has_leaf_tables(trees: TreeEnsemble, paths: Paths) -> bool:
    depth = int(paths.depth.max()) + 1
    is_small = depth <= _MOST_LEVELS
    is_small = is_small and 8 * trees.n_trees * trees.width * depth << depth <= _MOST_TABLE_BYTES
    return is_small and not len(trees.hash_seeds) and find_levels(trees) is not None


class LeafTables(Method):
    block_rows = 16 * _TILE

    def __init__(
        self,
        conditions: Conditions,
        paths: Paths,
        ledger: Ledger,
        width: int,
        make_method: Callable[[Conditions, Ledger], Method],
    ) -> None:
        """``make_method`` gives the general method, for other conditions and accounts."""
        n_splits, depth = len(paths.node), int(paths.depth.max()) + 1
        # Made row r goes right at level d if bit d of r is set. Each tree has accounts of its own.
        by_level = Conditions(
            paths.depth.astype(np.uint32), np.full(n_splits, 0.5), np.zeros(n_splits, np.uint32)
        )
        made = np.arange(padded(1 << depth)) >> np.arange(depth)[:, None] & 1
        keys, own = np.unique(paths.tree * ledger.n_accounts + ledger.account, return_inverse=True)
        apart = Ledger(own.astype(np.int64), len(keys), np.zeros_like(ledger.first_score), width)
        tables = make_method(by_level, apart).totals(made.astype(np.float64), 1 << depth)
        self._tables = np.ascontiguousarray(tables[..., : 1 << depth].swapaxes(0, 1))

        tree, account = np.divmod(keys, ledger.n_accounts)
        self._places = ledger.first_score[tree] * ledger.n_accounts + account
        self._table_starts = np.searchsorted(tree, np.arange(len(paths.starts))).astype(np.int64)
        self._conditions, self._split_starts = conditions, paths.starts
        self._shape = ledger.n_scores, ledger.n_accounts

    def totals(self, columns: NDArray[np.float64], n_rows: int) -> NDArray[np.float64]:
        totals, (work,) = np.zeros((*self._shape, columns.shape[1])), scratch((2 * _TILE, np.uint8))
        model = self._conditions, self._split_starts, self._table_starts, self._places, self._tables
        self._call(_look_up, columns, n_rows, *model, work, totals)
        return totals


@kernel
def _look_up(
    columns: NDArray[np.float64],
    n_rows: int,
    conditions: Conditions,
    split_starts: NDArray[np.int64],
    table_starts: NDArray[np.int64],
    places: NDArray[np.int64],
    tables: NDArray[np.float64],
    work: NDArray[np.uint8],
    totals: NDArray[np.float64],
) -> None:
    """Add to ``totals``. ``tables`` is (n_tables, width, n_leaves): one for a tree and an account.

    ``places`` has each table's index in the first two axes of ``totals``.
    """
    (_, width, n_leaves), (_, n_accounts, stride) = tables.shape, totals.shape
    leaves, rights = pointer(work, 0), pointer(work, _TILE)
    for first_row in range(0, n_rows, _TILE):
        n, cells = min(_TILE, n_rows - first_row), pointer(columns, first_row)
        n_padded = -(-n // LANES) * LANES
        for tree in range(len(split_starts) - 1):
            for row in range(0, n_padded, LANES):
                store(leaves, row, full(LANES, 0, np.uint8))
            first, level = split_starts[tree], 0
            while first + (1 << level) <= split_starts[tree + 1]:
                mark_right(conditions, first + (1 << level) - 1, cells, stride, n_padded, rights)
                for row in range(0, n_padded, LANES):
                    store(leaves, row, load(leaves, row, LANES) | load(rights, row, LANES) << level)
                level += 1
            for index in range(table_starts[tree], table_starts[tree + 1]):
                for output in range(width):
                    table = pointer(tables, (index * width + output) * n_leaves)
                    place = places[index] + output * n_accounts
                    out = pointer(totals, place * stride + first_row)
                    for row in range(n):
                        out[row] += table[leaves[row]]
