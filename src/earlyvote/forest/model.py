"""The neutral forest: what importers make, and what every kernel's layout is made from."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEAF = -1
_MAX_NODES = 2**30


def are_shares(values: NDArray[np.float64]) -> bool:
    """Whether all values lie in [0, 1], give or take rounding. The exact rule depends on it."""
    return bool(((values >= 0) & (values <= 1 + 2 * np.finfo(float).eps)).all())


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """Trees that each add one row of ``values`` to a row's tally.

    Tree ``t`` has the nodes from ``starts[t]`` to ``starts[t + 1]``, breadth first. So the children
    of its k-th split are its nodes ``2k + 1`` and ``2k + 2``, and no links need be stored.
    """

    n_features: int
    starts: NDArray[np.int64]
    feature: NDArray[np.int32]
    """The column that a split reads, or `LEAF`."""
    threshold: NDArray[np.float32]
    """A value goes right if it is greater. Finite."""
    missing_right: NDArray[np.bool_]
    value: NDArray[np.int32]
    """A leaf's row of ``values``."""
    values: NDArray[np.float64]
    """One column per class. It starts with the identity, so a whole vote's row is its class."""
    reach: NDArray[np.float32]
    """The share of training rows that came to a node. It guides speed, never results."""

    def __post_init__(self) -> None:
        if not (self._arrays_fit() and self._nodes_form_trees()):
            raise ValueError("The forest is damaged: its arrays do not describe trees.")

    def _arrays_fit(self) -> bool:
        per_node = self.feature, self.threshold, self.missing_right, self.value, self.reach
        return bool(
            len(self.starts) > 1
            and self.starts[0] == 0
            and (np.diff(self.starts) > 0).all()
            and self.starts[-1] < _MAX_NODES
            and all(array.shape == (self.starts[-1],) for array in per_node)
            and LEAF <= self.feature.min() <= self.feature.max() < self.n_features
            and 0 <= self.value.min() <= self.value.max() < len(self.values)
            and np.isfinite(self.threshold).all()
            and np.isfinite(self.reach).all()
            and np.array_equal(self.values[: self.n_classes], np.eye(self.n_classes))
            and are_shares(self.values)
        )

    def _nodes_form_trees(self) -> bool:
        n_splits = np.add.reduceat(self.feature != LEAF, self.starts[:-1], dtype=np.int64)
        splits, left = self.splits()
        return bool((np.diff(self.starts) == 2 * n_splits + 1).all() and (left > splits).all())

    def splits(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Give the nodes that split, and the left child of each. The right one follows it."""
        splits = np.flatnonzero(self.feature != LEAF)
        tree = np.searchsorted(self.starts, splits, "right") - 1
        return splits, 2 * np.arange(len(splits)) + tree + 1

    @property
    def n_trees(self) -> int:
        return len(self.starts) - 1

    @property
    def n_classes(self) -> int:
        return int(self.values.shape[1])

    @property
    def whole_votes(self) -> bool:
        return len(self.values) == self.n_classes

    @cached_property
    def mean_depth(self) -> float:
        """The number of splits on a typical row's path through a typical tree."""
        return float(self.reach[self.feature != LEAF].sum()) / self.n_trees

    @cached_property
    def fractional_share(self) -> float:
        """The share of votes that come from impure leaves."""
        return float(self.reach[self.value >= self.n_classes].sum()) / self.n_trees

    def on_used_columns(self) -> tuple["Forest", NDArray[np.int32]]:
        """Give the same forest over only the columns that it reads, and those columns."""
        used = np.union1d(self.feature, [0]).astype(np.int32)[1:]  # Never empty, and without LEAF.
        feature = np.where(self.feature == LEAF, LEAF, np.searchsorted(used, self.feature))
        return replace(self, n_features=len(used), feature=feature.astype(np.int32)), used

    def to_plain(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
