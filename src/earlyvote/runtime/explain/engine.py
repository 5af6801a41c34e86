"""Explaining trees on a user's rows: choosing the method, blocks and threads."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.rows import Rows
from earlyvote.inputs.sparse import SparseRows, UsedColumns
from earlyvote.model.trees.ensemble import TreeEnsemble
from earlyvote.runtime.explain.background import Background, Interventional
from earlyvote.runtime.explain.conditions import Conditions, list_conditions, padded
from earlyvote.runtime.explain.leaf_tables import LeafTables, has_leaf_tables
from earlyvote.runtime.explain.paths import Ledger, Method, trace_paths
from earlyvote.runtime.explain.quadrature import Quadrature
from earlyvote.support.jit.decorators import inlined, kernel
from earlyvote.support.jit.simd import pointer
from earlyvote.support.jit.types import Pointer
from earlyvote.support.threads import count_threads, run_blocks, split_rows

_BLOCK_CELLS = 1 << 21
_THREAD_STEPS = 100_000  # Rows times splits: the work that a thread must have to be worth waking.


class Players(NamedTuple):
    """For each of the trees' columns, its player, and the features that share its values."""

    player: NDArray[np.intp]
    features: list[tuple[int, ...]]
    n_features: int


class Picks(NamedTuple):
    """Where a block of rows holds each column that the trees read."""

    places: NDArray[np.intp]
    merged: NDArray[np.intp] = np.empty(0, np.intp)
    """Which of the columns are one-hot columns that have been merged into a column of codes."""
    cases: NDArray[np.float64] = np.empty((3, 0, 1))
    """(3, n_merged, 1) For each of those, its code, its value at that code, and its other value."""

    def columns(self, block: NDArray[Any]) -> NDArray[np.float64]:
        """Return the columns of ``block``, as `Method.totals` takes them."""
        n_rows = len(block)
        columns = np.zeros((len(self.places), padded(n_rows)))
        picked = block.T[self.places]
        columns[:, :n_rows] = picked
        if len(self.merged):
            code, on, off = self.cases
            columns[self.merged, :n_rows] = np.where(picked[self.merged] == code, on, off)
        return columns


class ShapEngine:
    """Computes SHAP values for one set of trees. It may be called from several threads at once.

    Attributes
    ----------
    used : ndarray
        The columns that the trees read, in ascending order.
    ledger : Ledger
        The accounts that a method's totals are for.
    payees : ndarray of shape (n_payees, 3)
        The features that each account goes to, as `add_to_features` takes them.
    """

    def __init__(self, trees: TreeEnsemble, values: NDArray[np.float64], players: Players) -> None:
        """``values`` replaces the trees' own table of leaf values, and may be narrower."""
        self._trees, self._values, self._n_features = trees, values, players.n_features
        self._conditions, self.used = list_conditions(trees)
        column = self._conditions.column
        self._paths = trace_paths(trees, players.player[self.used][column])

        accounts: dict[tuple[int, ...], int] = {}
        shared_by = [players.features[place] for place in self.used.tolist()]
        account = np.array([accounts.setdefault(key, len(accounts)) for key in shared_by], np.int64)
        payees = [(index, feature, len(key)) for key, index in accounts.items() for feature in key]
        self.payees = np.array(payees, np.int64).reshape(-1, 3)
        n_groups, width = trees.grouping.n_groups, values.shape[1]
        first_score = np.arange(n_groups, dtype=np.int64).repeat(trees.n_trees // n_groups) * width
        self.ledger = Ledger(account[column], len(accounts), first_score, n_groups * width)

    def method(self, background: NDArray[np.float64] | None) -> Method:
        """Return the method for these background rows (n_rows, n_used), or else for the cover.

        The choice depends only on the model, so that a row's values are the same in any batch.
        """
        paths, values, n_used = self._paths, self._values, len(self.used)

        def general(conditions: Conditions, ledger: Ledger) -> Method:
            if background is None or not n_used:  # Without splits, every value is 0 either way.
                return Quadrature(conditions, paths, ledger, values, self._trees.cover)
            columns = Picks(np.arange(n_used)).columns(background)
            others = Background(columns, len(background), self._conditions)
            return Interventional(conditions, paths, ledger, values, others)

        if n_used and has_leaf_tables(self._trees, paths):
            return LeafTables(self._conditions, paths, self.ledger, values.shape[1], general)
        return general(self._conditions, self.ledger)

    def explain_block(
        self, method: Method, block: NDArray[Any], picks: Picks
    ) -> NDArray[np.float64]:
        """Return (n_rows, n_features, n_scores) for a block whose values have been checked."""
        values = np.zeros((len(block), self._n_features, self.ledger.n_scores))
        _pay_out(method.totals(picks.columns(block), len(block)), self.payees, values)
        return values

    def explain(
        self, method: Method, rows: Rows, picks: Picks, n_jobs: int | None
    ) -> NDArray[np.float64]:
        """Return (n_rows, n_features, n_scores)."""
        values = np.zeros((rows.n_rows, self._n_features, self.ledger.n_scores))

        def run_block(start: int, stop: int) -> None:
            totals = method.totals(self._read(rows, start, stop, picks), stop - start)
            _pay_out(totals, self.payees, values[start:stop])

        n_threads = count_threads(n_jobs, rows.n_rows * len(self._paths.node) // _THREAD_STEPS)
        blocks = split_rows(rows.n_rows, min(method.block_rows, self._most_rows(rows)), n_threads)
        run_blocks(run_block, blocks, n_threads)
        return values

    def used_cells(self, rows: Rows, picks: Picks) -> NDArray[np.float64]:
        """Return (n_rows, n_used): the rows as `method` takes a background."""
        cells = np.empty((rows.n_rows, len(self.used)))
        for start, stop in split_rows(rows.n_rows, self._most_rows(rows), 1):
            cells[start:stop] = self._read(rows, start, stop, picks)[:, : stop - start].T
        return cells

    def _most_rows(self, rows: Rows) -> int:
        n_read = 0 if type(rows) is SparseRows else rows.schema.n_columns
        n_totals = self.ledger.n_scores * self.ledger.n_accounts
        return max(_BLOCK_CELLS // max(n_read, len(self.used), n_totals, 1), 16)

    def _read(self, rows: Rows, start: int, stop: int, picks: Picks) -> NDArray[np.float64]:
        if type(rows) is not SparseRows:
            return picks.columns(rows.checked_block(start, stop))
        used, picks = self._sparse
        return picks.columns(rows.entries(start, stop, used).dense(0, stop - start))

    @cached_property
    def _sparse(self) -> tuple[UsedColumns, Picks]:
        used = self.used if len(self.used) else np.zeros(1)  # `UsedColumns` needs at least one.
        return UsedColumns(used.astype(np.int32)), Picks(np.arange(len(self.used)))


@kernel
def _pay_out(
    totals: NDArray[np.float64], payees: NDArray[np.int64], values: NDArray[np.float64]
) -> None:
    add_to_features(totals, payees, len(values), values.shape[1], pointer(values, 0))


@inlined
def add_to_features(
    totals: NDArray[np.float64],
    payees: NDArray[np.int64],
    n_rows: int,
    n_features: int,
    values: Pointer[np.float64],
) -> None:
    """Add the accounts to the features' ``values`` (n_rows, n_features, n_scores).

    Each row of ``payees`` has an account, a feature, and the number of features that share it.
    """
    for row in range(n_rows):
        for index in range(len(payees)):
            account, feature, n_shares = payees[index, 0], payees[index, 1], payees[index, 2]
            own = pointer(values, (row * n_features + feature) * len(totals))
            for score in range(len(totals)):
                own[score] += totals[score, account, row] / n_shares
