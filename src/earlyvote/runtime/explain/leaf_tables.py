"""SHAP values of oblivious trees, such as CatBoost's, by look-up.

Every split of a level has the same condition, so a row's leaf tells its result at every split, and
with that its values. Another method computes them once for each leaf, on rows made for the purpose.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.explain.conditions import LANES, Conditions, mark_right, padded
from earlyvote.runtime.explain.paths import BoundCall, Ledger, Method, Paths, Reserve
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
        in_tree = np.arange(n_splits) - paths.starts[paths.tree]
        firsts = np.flatnonzero(in_tree & (in_tree + 1) == 0)  # The first split of each level.
        self._level_starts = np.searchsorted(firsts, paths.starts).astype(np.int64)
        self._conditions = conditions._replace(
            column=conditions.column[firsts],
            threshold=conditions.threshold[firsts],
            kind=conditions.kind[firsts],
        )
        self._shape = ledger.n_scores, ledger.n_accounts

    def totals(self, columns: NDArray[np.float64], n_rows: int) -> NDArray[np.float64]:
        totals = np.empty((*self._shape, columns.shape[1]))
        self._call(_look_up, *self.bind(columns, n_rows, totals, scratch)[1])
        return totals

    def bind(
        self,
        columns: NDArray[np.float64],
        n_rows: int,
        totals: NDArray[np.float64],
        reserve: Reserve,
    ) -> BoundCall:
        model = self._conditions, self._level_starts, self._table_starts, self._places, self._tables
        return _look_up, (columns, n_rows, *model, *reserve((2 * _TILE, np.uint8)), totals)


@kernel
def _look_up(
    columns: NDArray[np.float64],
    n_rows: int,
    conditions: Conditions,
    level_starts: NDArray[np.int64],
    table_starts: NDArray[np.int64],
    places: NDArray[np.int64],
    tables: NDArray[np.float64],
    work: NDArray[np.uint8],
    totals: NDArray[np.float64],
) -> None:
    """Fill ``totals``. ``tables`` is (n_tables, width, n_leaves): one for a tree and an account.

    ``places`` has each table's index in the first two axes of ``totals``. ``conditions`` has one
    entry for each level, and ``level_starts`` has each tree's first.
    """
    (_, width, n_leaves), (n_scores, n_accounts, stride) = tables.shape, totals.shape
    for place in range(n_scores * n_accounts):
        for row in range(0, n_rows, LANES):
            store(totals, place * stride + row, full(LANES, 0, np.float64))
    leaves, rights = pointer(work, 0), pointer(work, _TILE)
    for first_row in range(0, n_rows, _TILE):
        n, cells = min(_TILE, n_rows - first_row), pointer(columns, first_row)
        n_padded = -(-n // LANES) * LANES
        for tree in range(len(level_starts) - 1):
            for row in range(0, n_padded, LANES):
                store(leaves, row, full(LANES, 0, np.uint8))
            for level in range(level_starts[tree + 1] - level_starts[tree]):
                mark_right(conditions, level_starts[tree] + level, cells, stride, n_padded, rights)
                for row in range(0, n_padded, LANES):
                    store(leaves, row, load(leaves, row, LANES) | load(rights, row, LANES) << level)
            for index in range(table_starts[tree], table_starts[tree + 1]):
                for output in range(width):
                    table = pointer(tables, (index * width + output) * n_leaves)
                    place = places[index] + output * n_accounts
                    out = pointer(totals, place * stride + first_row)
                    for row in range(n):
                        out[row] += table[leaves[row]]
