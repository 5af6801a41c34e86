"""The neutral boosted model: what importers make, and what both kernels' layouts are made from."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.forest.assemble import breadth_first
from earlyvote.forest.model import LEAF, Trees

MAX_CATEGORY = 2**31 - 2


@dataclass(frozen=True, eq=False, repr=False)
class Boosted(Trees):
    """Trees whose leaves add to margins, one after another, in the precision of ``values``.

    A tree adds to as many margins as ``values`` has columns. Those of the first margins come first,
    round by round, then those of the next. Thresholds are float64, and may be infinite.
    """

    n_rounds: int
    intercept: NDArray[np.floating]
    """Where each margin starts."""
    values: NDArray[np.floating]
    """One row per leaf, in the order of the nodes."""
    category_starts: NDArray[np.int64]
    categories: NDArray[np.int32]
    """A node's own lie from its start to the next node's, ascending. Those alone go right."""
    category_floor: float
    """A value above this is truncated to its category. Any other is in none."""

    def __post_init__(self) -> None:
        if not (self.are_trees() and self._values_fit() and self._categories_fit()):
            raise ValueError("The boosted model is damaged: its arrays do not describe trees.")

    def _values_fit(self) -> bool:
        return bool(
            self.values.ndim == 2
            and self.intercept.ndim == 1
            and self.values.dtype == self.intercept.dtype
            and len(self.values) == np.count_nonzero(self.feature == LEAF)
            and min(self.n_rounds, self.width, len(self.intercept)) > 0
            and len(self.intercept) % self.width == 0
            and self.n_trees % (self.n_groups * self.n_rounds) == 0
            and not np.isnan(self.threshold).any()
            and np.abs(self.values).max() < 1e30
            and np.abs(self.intercept).max() < 1e30
        )

    def _categories_fit(self) -> bool:
        starts, listed = self.category_starts, self.categories
        return bool(
            starts.shape == (len(self.feature) + 1,)
            and listed.shape == (starts[-1],)
            and starts[0] == 0
            and (starts[1:] >= starts[:-1]).all()
            and not self.is_categorical[self.feature == LEAF].any()
            and 0 <= listed.min(initial=0) <= listed.max(initial=0) <= MAX_CATEGORY
            and np.isin(np.flatnonzero(np.diff(listed) <= 0) + 1, starts).all()
            and -1 <= self.category_floor <= 0
        )

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    @property
    def n_groups(self) -> int:
        return len(self.intercept) // self.width

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The groups of trees, a group's rounds, its trees in one, and a tree's margins."""
        per_round = self.n_trees // (self.n_groups * self.n_rounds)
        return self.n_groups, self.n_rounds, per_round, self.width

    @property
    def is_categorical(self) -> NDArray[np.bool_]:
        return np.diff(self.category_starts) > 0

    @cached_property
    def leaf_starts(self) -> NDArray[np.int64]:
        """Each tree's first row of ``values``."""
        return (self.starts + np.arange(len(self.starts))) // 2

    def per_round(self, extreme: np.ufunc) -> NDArray[np.float64]:
        """Give the least or the most that each round adds to each margin."""
        by_tree = extreme.reduceat(self.values, self.leaf_starts[:-1]).astype(np.float64)
        by_round = by_tree.reshape(self.sizes).sum(axis=2)
        return np.asarray(by_round.swapaxes(0, 1).reshape(self.n_rounds, -1))


class ScoredTree(NamedTuple):
    """A tree as libraries keep it: one entry per node, the root first."""

    left: NDArray[np.integer]
    """Negative for a leaf."""
    right: NDArray[np.integer]
    feature: NDArray[np.integer]
    threshold: NDArray[np.floating]
    """A value goes right if it is greater."""
    missing_right: NDArray[np.bool_]
    values: NDArray[np.floating]
    categories: dict[int, NDArray[np.integer]]
    """For each split on categories, those that go right."""

    def with_categories(self, node: int, listed: NDArray[np.integer], go_left: bool) -> None:
        """Make a node split on categories. The tree's arrays must be its own."""
        self.categories[node], self.threshold[node] = np.unique(listed), np.inf
        if go_left:
            self.left[node], self.right[node] = self.right[node], self.left[node]
            self.missing_right[node] = not self.missing_right[node]


def assemble_boosted(
    trees: Iterable[ScoredTree],
    n_features: int,
    n_rounds: int,
    intercept: NDArray[np.floating],
    category_floor: float = -1.0,
) -> Boosted:
    """Take the trees in the order in which `Boosted` keeps them."""
    parts: list[tuple[NDArray[Any], ...]] = []
    listed: dict[int, NDArray[np.integer]] = {}
    starts = [0]
    for tree in trees:
        is_split, size = tree.left >= 0, len(tree.left)
        children = np.column_stack([tree.left, tree.right]).astype(np.int64)
        if (
            {len(array) for array in tree[:-1]} != {size}
            or size == 0
            or not (
                ((children > 0) & (children < size) & (tree.feature >= 0)[:, None])[is_split].all()
            )
        ):
            raise ValueError("The model is damaged: the links between its nodes are not trees.")
        parts.append(
            (
                children + starts[-1],
                np.where(is_split, tree.feature.clip(0, n_features), LEAF).astype(np.int32),
                np.where(is_split, tree.threshold, 0).astype(np.float64),
                tree.missing_right & is_split,
                tree.values.reshape(size, -1).astype(intercept.dtype),
            )
        )
        listed |= {starts[-1] + node: own for node, own in tree.categories.items()}
        starts.append(starts[-1] + size)
    if not parts:
        raise ValueError("The boosted model has no trees. Train it for one round or more.")

    children, *per_node = map(np.concatenate, zip(*parts, strict=True))
    order, sizes = breadth_first(children, per_node[0] != LEAF, np.array(starts))
    feature, threshold, missing_right, values = (array[order] for array in per_node)
    counts = np.zeros(len(children), np.int64)
    counts[list(listed)] = [len(own) for own in listed.values()]
    categories = [listed[node] for node in order[counts[order] > 0].tolist()]
    return Boosted(
        n_features,
        np.cumsum([0, *sizes], dtype=np.int64),
        feature,
        threshold,
        missing_right,
        n_rounds,
        intercept,
        values[feature == LEAF],
        np.append(0, np.cumsum(counts[order])),
        np.concatenate([np.empty(0, int), *categories]).clip(-1, MAX_CATEGORY + 1).astype(np.int32),
        category_floor,
    )
