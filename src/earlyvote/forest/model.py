"""The neutral forest: what importers make, and what every kernel's layout is made from."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

LEAF = -1
_MAX_NODES = 2**30


def are_shares(values: NDArray[np.float64]) -> bool:
    """Whether all values lie in [0, 1], give or take rounding. The exact rule depends on it."""
    return bool(((values >= 0) & (values <= 1 + 2 * np.finfo(float).eps)).all())


def round_down(thresholds: NDArray[np.floating]) -> NDArray[np.float32]:
    """Narrow thresholds so that every float32 stays on its side."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = thresholds.astype(np.float32)
        return np.where(narrow > thresholds, np.nextafter(narrow, np.float32(-np.inf)), narrow)


@dataclass(frozen=True, eq=False, repr=False)
class Trees:
    """Binary trees, without what their leaves hold.

    Tree ``t`` has the nodes from ``starts[t]`` to ``starts[t + 1]``, breadth first. So the children
    of its k-th split are its nodes ``2k + 1`` and ``2k + 2``, and no links need be stored.
    """

    n_features: int
    starts: NDArray[np.int64]
    feature: NDArray[np.int32]
    """The column that a split reads, or `LEAF`."""
    threshold: NDArray[np.floating]
    """A value goes right if it is greater."""
    missing_right: NDArray[np.bool_]

    def are_trees(self) -> bool:
        per_node = self.feature, self.threshold, self.missing_right
        if not (
            self.starts.ndim == 1
            and len(self.starts) > 1
            and self.starts[0] == 0
            and (self.starts[1:] > self.starts[:-1]).all()
            and self.starts[-1] < _MAX_NODES
            and all(array.shape == (self.starts[-1],) for array in per_node)
            and LEAF <= self.feature.min() <= self.feature.max() < self.n_features
        ):
            return False
        splits, left = self.splits()
        n_splits = np.diff(np.searchsorted(splits, self.starts))
        return bool((np.diff(self.starts) == 2 * n_splits + 1).all() and (left > splits).all())

    def splits(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Give the nodes that split, and the left child of each. The right one follows it."""
        splits = np.flatnonzero(self.feature != LEAF)
        tree = np.repeat(np.arange(self.n_trees), np.diff(np.searchsorted(splits, self.starts)))
        return splits, 2 * np.arange(len(splits)) + tree + 1

    @property
    def n_trees(self) -> int:
        return len(self.starts) - 1

    def on_used_columns(self) -> tuple[Self, NDArray[np.int32]]:
        """Give the same trees over only the columns that they read, and those columns."""
        used = np.union1d(self.feature, [LEAF, 0]).astype(np.int32)[1:]  # Never empty.
        feature = np.where(self.feature == LEAF, LEAF, np.searchsorted(used, self.feature))
        return replace(self, n_features=len(used), feature=feature.astype(np.int32)), used

    def to_plain(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False, repr=False)
class Forest(Trees):
    """Trees that each add one row of ``values`` to a tally. Thresholds are finite float32."""

    value: NDArray[np.int32]
    """A leaf's row of ``values``."""
    values: NDArray[np.float64]
    """One column per class. It starts with the identity, so a whole vote's row is its class."""
    reach: NDArray[np.float32]
    """The share of training rows that came to a node. It guides speed, never results."""

    def __post_init__(self) -> None:
        if not (self.are_trees() and self._arrays_fit()):
            raise ValueError("The forest is damaged: its arrays do not describe trees.")

    def _arrays_fit(self) -> bool:
        return bool(
            self.value.shape == self.reach.shape == self.feature.shape
            and self.values.ndim == 2
            and 0 < self.n_classes <= len(self.values)
            and 0 <= self.value.min() <= self.value.max() < len(self.values)
            and np.isfinite(self.threshold).all()
            and 0 <= self.reach.min() <= self.reach.max() < 1e30
            and np.array_equal(self.values[: self.n_classes], np.eye(self.n_classes))
            and are_shares(self.values)
        )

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
