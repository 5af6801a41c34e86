"""What lies on the path to each split, and the interface of the methods that use it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.ensemble import LEAF, TreeEnsemble
from earlyvote.support.jit.decorators import entry_point

Reserve = Callable[..., tuple[NDArray[Any], ...]]
"""Returns an array of zeros for each ``(length, dtype)``, which nothing else writes to."""
BoundCall = tuple[Callable[..., None], tuple[Any, ...]]
"""A kernel and its arguments."""


class Paths(NamedTuple):
    """Arrays have one entry for each split, in the order of `TreeEnsemble.splits`."""

    node: NDArray[np.int64]
    tree: NDArray[np.int64]
    depth: NDArray[np.int64]
    children: NDArray[np.int64]
    """(n_splits, 2) Each child's index among the splits or, for a leaf, ``~value_row``."""
    child_nodes: NDArray[np.int64]
    """(n_splits, 2)"""
    earlier: NDArray[np.int64]
    """The nearest split above that has the same player, or -1."""
    side: NDArray[np.int64]
    """Which child of that earlier split leads here. It is 0 if there is no such split."""
    position: NDArray[np.int64]
    """The player's number among the path's distinct players, counted from the root."""
    n_players: NDArray[np.int64]
    """The number of distinct players on the path, with this split's."""
    starts: NDArray[np.int64]
    """(n_trees + 1,) Each tree's first split."""

    def levels(self) -> list[NDArray[np.intp]]:
        """Return the splits at each depth, from the roots down."""
        return _by_depth(self.depth)


def _by_depth(depth: NDArray[np.int64]) -> list[NDArray[np.intp]]:
    return np.split(np.argsort(depth, kind="stable"), np.cumsum(np.bincount(depth))[:-1])


def trace_paths(trees: TreeEnsemble, player: NDArray[np.intp]) -> Paths:
    """``player`` has an entry for each split."""
    node, left = trees.splits()
    n_splits, child_nodes = len(node), left[:, None] + np.arange(2)
    starts = np.searchsorted(node, trees.starts).astype(np.int64)
    tree = np.arange(trees.n_trees, dtype=np.int64).repeat(np.diff(starts))
    index = np.cumsum(trees.feature != LEAF, dtype=np.int64) - 1
    children = np.where(trees.feature == LEAF, ~trees.value_row, index)[child_nodes]
    parent, own_side = np.full(n_splits, -1), np.zeros(n_splits, np.int64)
    above, sides = np.nonzero(children >= 0)
    parent[children[above, sides]], own_side[children[above, sides]] = above, sides

    earlier = np.full(n_splits, -1, np.int64)
    depth, side, position, n_players = np.zeros((4, n_splits), np.int64)
    # All the splits climb together, each until it meets its own player or passes the root.
    climbing = at = np.arange(n_splits)
    while len(climbing := climbing[has_parent := parent[at] >= 0]):
        below = at[has_parent]
        at = parent[below]
        is_met = player[at] == player[climbing]
        earlier[climbing[is_met]], side[climbing[is_met]] = at[is_met], own_side[below[is_met]]
        climbing, at = climbing[~is_met], at[~is_met]

    level = np.flatnonzero(parent < 0)
    n_players[level] = 1
    while len(level := (below := children[level].ravel())[below >= 0]):
        is_new, n_before = earlier[level] < 0, n_players[parent[level]]
        depth[level], n_players[level] = depth[parent[level]] + 1, n_before + is_new
        position[level] = np.where(is_new, n_before, position[earlier[level]])
    return Paths(
        node, tree, depth, children, child_nodes, earlier, side, position, n_players, starts
    )


class Ledger(NamedTuple):
    """Where a method books the values that it computes."""

    account: NDArray[np.int64]
    """(n_splits,) The account of each split's player."""
    n_accounts: int
    first_score: NDArray[np.int64]
    """(n_trees,) The first of the scores that each tree adds to."""
    n_scores: int


class Method(ABC):
    """A way to compute SHAP values. Its methods may be called from several threads at once."""

    block_rows: int
    """The number of rows that it prefers to be given at once."""
    _entry: Callable[..., None] | None = None

    def _call(self, kernel: Callable[..., None], *arguments: object) -> None:
        """Call the method's one kernel. Numba's own check of the types takes about 10 µs."""
        if self._entry is None:
            self._entry = entry_point(kernel, *arguments)
        self._entry(*arguments)

    @abstractmethod
    def totals(self, columns: NDArray[np.float64], n_rows: int) -> NDArray[np.float64]:
        """Return (n_scores, n_accounts, stride), given the ``columns`` (n_columns, stride).

        The stride is ``padded(n_rows)``, and the padding may hold anything.
        """

    def bind(
        self,
        columns: NDArray[np.float64],
        n_rows: int,
        totals: NDArray[np.float64],
        reserve: Reserve,
    ) -> BoundCall:
        """Return the call that fills ``totals``, which an exported library makes in a context."""
        raise NotImplementedError(f"{type(self).__name__} cannot be exported.")
