"""The tree model that every importer produces, and from which every kernel builds its layout."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from earlyvote.support.aliases import Record

LEAF = -1
MAX_CATEGORY = 2**31 - 2
_MAX_NODES = 2**30

Aggregation: TypeAlias = Literal["averaging", "boosting"]
Offsets: TypeAlias = Literal["refused", "replace the intercept", "follow the sum"]


def are_shares(values: NDArray[np.floating]) -> bool:
    """Whether all values lie in [0, 1], give or take rounding. The exact rule depends on it."""
    return bool(((values >= 0) & (values <= 1 + 2 * np.finfo(float).eps)).all())


def is_cover(leaf_cover: NDArray[Any], leaf_starts: NDArray[np.int64]) -> bool:
    """Whether each leaf has a finite weight of zero or more, and each tree has a positive one."""
    if leaf_cover.shape != (leaf_starts[-1],):
        return False
    largest = np.maximum.reduceat(leaf_cover, leaf_starts[:-1])
    return bool(leaf_cover.min() >= 0 and 0 < largest.min() <= largest.max() < np.inf)


def round_down(thresholds: NDArray[np.floating]) -> NDArray[np.float32]:
    """Round thresholds down to float32, so that every float32 value compares as it did before."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = thresholds.astype(np.float32)
        np.nextafter(narrow, np.float32(-np.inf), out=narrow, where=narrow > thresholds)
    return narrow


@dataclass(frozen=True, eq=False, repr=False)
class Splits:
    """The structure of binary trees, without their leaf values. Arrays have one entry per node.

    Tree ``t`` has the nodes from ``starts[t]`` to ``starts[t + 1]``, in breadth-first order. The
    children of its k-th split are therefore its nodes ``2k + 1`` and ``2k + 2``, so no links need
    to be stored.
    """

    n_features: int
    starts: NDArray[np.int64]
    feature: NDArray[np.int32]
    """The column that a split reads, or `LEAF`."""
    threshold: NDArray[np.floating]
    """A value goes right if it is greater than this threshold, which may be infinite."""
    missing_right: NDArray[np.bool_]
    """Whether NaN goes right."""

    @property
    def n_trees(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def leaf_starts(self) -> NDArray[np.int64]:
        """Each tree's first index among all the leaves, followed by the number of leaves."""
        return (self.starts + np.arange(len(self.starts))) // 2

    def splits(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the nodes that split, and the left child of each.

        The right child is the next node.
        """
        splits = np.flatnonzero(self.feature != LEAF).astype(np.int64, copy=False)
        n_splits = np.diff(np.searchsorted(splits, self.starts))
        left = np.arange(1, 2 * len(splits), 2, dtype=np.int64)
        left += np.arange(self.n_trees, dtype=np.int32).repeat(n_splits)
        return splits, left

    def _are_trees(self) -> bool:
        per_node = self.feature, self.threshold, self.missing_right
        if not (
            self.starts.ndim == 1
            and len(self.starts) > 1
            and self.starts[0] == 0
            and (self.starts[1:] > self.starts[:-1]).all()
            and self.starts[-1] < _MAX_NODES
            and all(array.shape == (self.starts[-1],) for array in per_node)
            and LEAF <= self.feature.min() <= self.feature.max() < self.n_features
            and not np.isnan(self.threshold).any()
        ):
            return False
        splits, left = self.splits()
        n_splits = np.diff(np.searchsorted(splits, self.starts))
        return bool((np.diff(self.starts) == 2 * n_splits + 1).all() and (left > splits).all())


class Grouping(NamedTuple):
    """The order of the trees: by group, then by member, then within the member.

    A group is the trees that add to the same scores, such as those of one class in boosting.
    """

    n_groups: int
    n_members: int
    trees_per_member: int
    """The number of trees that one member has in one group."""
    width: int
    """The number of scores that a group adds to. Group ``g`` starts at score ``g * width``."""


class Slopes(NamedTuple):
    """Linear leaves. Each adds its constant, and then its slopes times the row's values.

    If one of those values is NaN, the leaf adds its plain value instead.
    """

    constants: NDArray[np.float64] = np.empty(0)
    """(n_values,) Empty where no leaf is linear."""
    starts: NDArray[np.int64] = np.zeros(1, np.int64)
    """(n_values + 1,) Where each leaf's entries begin in ``columns`` and ``factors``."""
    columns: NDArray[np.int32] = np.empty(0, np.int32)
    factors: NDArray[np.float64] = np.empty(0)


@dataclass(frozen=True, eq=False, repr=False)
class TreeEnsemble(Splits):
    """Trees whose leaves are added to a row's scores in order, in the dtype of ``values``.

    A *member* is the unit that a stopping rule counts: a forest's tree, or a boosting round.
    """

    aggregation: Aggregation
    """How the trees relate to each other.

    With "averaging", they were grown independently and in the same way, as in a random forest,
    and they have a ``reach``. With "boosting", they are the terms of a sum in a fixed order.
    XGBoost's and LightGBM's random forests are stored as boosted rounds, and so count as boosting.
    """
    n_members: int
    intercept: NDArray[np.floating]
    """(n_scores,) The value of each score before any tree is added."""
    value_row: NDArray[np.int32]
    """For each node that is a leaf, its row of ``values``."""
    values: NDArray[np.floating]
    """(n_values, width) The table of leaf values."""
    are_votes: bool
    """Whether each tree divides one vote among the classes, whose scores start from zero.

    ``values`` then starts with the identity matrix, so a leaf that votes for one class alone has
    that class's index as its ``value_row``. Only averaged trees cast votes.
    """
    reach: NDArray[np.float32]
    """For averaged trees, the share of a tree's distinct training rows that reached each node.

    It is empty for boosting. Unlike `cover`, it counts a row once, whatever its weight. It guides
    the choice of kernel and calibration, and changes no prediction.
    """
    category_starts: NDArray[np.int64]
    """(n_nodes + 1,) Where each node's ``categories`` begin. Empty if no split is categorical."""
    categories: NDArray[np.int32]
    """The category codes that go right at each node, in ascending order. All others go left."""
    category_floor: float
    """A value above this is truncated to an integer code. Any other value matches no category."""
    offsets: Offsets = "refused"
    """How a ``base_margin`` that the user passes is applied."""
    slopes: Slopes = field(default_factory=Slopes)
    hash_seeds: NDArray[np.uint32] = field(default_factory=lambda: np.empty(0, np.uint32))
    """A seed for each node, or empty. It is 0 except at splits that divide categories by a hash.

    There, `hashes_right` replaces the list of categories, and a value that matches no category goes
    the same way as NaN.
    """
    rows_per_tree: int = 0
    """The mean number of distinct training rows for each tree, or 0 if that is unknown."""
    leaf_cover: NDArray[Any] = field(default_factory=lambda: np.empty(0, np.uint8))
    """(n_leaves,) The `cover` of each leaf, in the order of the nodes. Empty if unknown.

    Only the leaves are stored, in a narrow dtype, so that a model that is never explained pays
    little for them.
    """

    def __post_init__(self) -> None:
        is_sound = self._are_trees() and self._values_fit() and self._hash_seeds_fit()
        is_sound = is_sound and self._categories_fit() and self._slopes_fit()
        if not (is_sound and self._reach_fits() and (not self.are_votes or self._votes_fit())):
            raise ValueError("The model is damaged: its arrays do not describe trees.")
        if self.leaf_cover.shape != (0,) and not is_cover(self.leaf_cover, self.leaf_starts):
            raise ValueError("The model is damaged: the cover of its leaves is not valid.")

    def _values_fit(self) -> bool:
        return bool(
            self.values.ndim == 2
            and self.intercept.ndim == 1
            and self.values.dtype == self.intercept.dtype
            and min(self.n_members, self.width, self.n_scores) > 0
            and self.n_scores % self.width == 0
            and self.n_trees % (self.n_scores // self.width * self.n_members) == 0
            and self.value_row.shape == self.feature.shape
            and 0 <= self.value_row.min() <= self.value_row.max() < len(self.values)
            and -1e30 < self.values.min() <= self.values.max() < 1e30
            and np.abs(self.intercept).max() < 1e30
        )

    def _reach_fits(self) -> bool:
        return bool(
            self.aggregation in get_args(Aggregation)
            and self.reach.shape == (self.feature.shape if self.are_alike else (0,))
            and 0 <= self.reach.min(initial=0) <= self.reach.max(initial=0) < 1e30
        )

    def _categories_fit(self) -> bool:
        starts, listed = self.category_starts, self.categories
        if starts.shape == listed.shape == (0,):
            return True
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

    def _hash_seeds_fit(self) -> bool:
        return self.hash_seeds.shape == (0,) or bool(
            self.hash_seeds.shape == self.feature.shape
            and not self.hash_seeds[self.feature == LEAF].any()
            and -1 <= self.category_floor <= 0
        )

    def _slopes_fit(self) -> bool:
        constants, starts, columns, factors = self.slopes
        may_have = self.width == 1 and self.values.itemsize == 8 and not self.are_votes
        return bool(
            constants.shape in ((0,), (len(self.values) * may_have,))
            and starts.shape == (len(constants) + 1,)
            and columns.shape == factors.shape == (starts[-1],)
            and starts[0] == 0
            and (starts[1:] >= starts[:-1]).all()
            and 0 <= columns.min(initial=0) <= columns.max(initial=0) < self.n_features
        )

    def _votes_fit(self) -> bool:
        return bool(
            self._adds_like_a_forest
            and self.width <= len(self.values)
            and np.array_equal(self.values[: self.width], np.eye(self.width))
            and are_shares(self.values)
        )

    @cached_property
    def is_forest(self) -> bool:
        """Whether the kernels that specialise in plain forests can run these trees.

        The trees must be averaged, with finite float32 thresholds and no categorical splits. Each
        member must be one tree that adds float64 constants to all the scores, which start from
        zero.
        """
        has_categories = len(self.categories) or len(self.hash_seeds)
        has_thresholds_only = not has_categories and bool(np.isfinite(self.threshold).all())
        return self._adds_like_a_forest and has_thresholds_only

    @property
    def _adds_like_a_forest(self) -> bool:
        return bool(
            (self.n_members, self.n_scores) == (self.n_trees, self.width)
            and (self.threshold.itemsize, self.values.itemsize) == (4, 8)
            and self.are_alike
            and not (self.intercept.any() or self.has_slopes)
        )

    @property
    def are_alike(self) -> bool:
        """Whether the trees were grown independently and in the same way, as opposed to boosted."""
        return self.aggregation == "averaging"

    @property
    def has_slopes(self) -> bool:
        return len(self.slopes.constants) > 0

    @property
    def n_scores(self) -> int:
        return len(self.intercept)

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    @cached_property
    def grouping(self) -> Grouping:
        n_groups = self.n_scores // self.width
        per_member = self.n_trees // (n_groups * self.n_members)
        return Grouping(n_groups, self.n_members, per_member, self.width)

    @property
    def whole_votes(self) -> bool:
        """Whether every leaf gives all of its vote to one score."""
        return self.are_votes and len(self.values) == self.width

    @property
    def is_categorical(self) -> NDArray[np.bool_]:
        """Which nodes are categorical splits, by a list or by a hash."""
        flags = np.zeros(len(self.feature), bool)
        if len(self.category_starts):
            flags |= np.diff(self.category_starts) > 0
        if len(self.hash_seeds):
            flags |= self.hash_seeds != 0
        return flags

    def leaf_values(self) -> NDArray[np.floating]:
        """Return the values of all leaves, (n_leaves, width), in the order of the nodes."""
        return np.asarray(self.values[self.value_row[self.feature == LEAF]])

    @cached_property
    def cover(self) -> NDArray[np.float64]:
        """The training weight that reached each node. Empty if unknown.

        Path-dependent SHAP weights a branch by its cover divided by its parent's. Each library has
        its own measure: weighted rows in scikit-learn and CatBoost, rows in LightGBM and in
        histogram boosting, and the sum of the Hessians in XGBoost. A split's cover is the sum of
        its children's. A root's is positive, but any other node's may be zero.
        """
        if not len(self.leaf_cover):
            return np.empty(0)
        cover = np.zeros(len(self.feature))
        left = np.zeros(len(self.feature), np.int64)
        cover[self.feature == LEAF] = self.leaf_cover
        splits, left_children = self.splits()
        left[splits] = left_children
        levels, nodes = [], self.starts[:-1]
        while len(parents := nodes[self.feature[nodes] != LEAF]):
            levels.append(parents)
            nodes = np.concatenate([left[parents], left[parents] + 1])
        for parents in reversed(levels):
            cover[parents] = cover[left[parents]] + cover[left[parents] + 1]
        return cover

    @cached_property
    def mean_depth(self) -> float:
        """The number of splits on a typical row's path through a typical tree."""
        if not self.are_alike:
            return float(np.log2(np.diff(self.leaf_starts)).mean())
        return float(self.reach[self.feature != LEAF].sum()) / self.n_trees

    def member_extremes(self, extreme: np.ufunc) -> NDArray[np.float64]:
        """Return the least or the most that each member adds to a score: (n_members, n_scores)."""
        by_tree = extreme.reduceat(self.leaf_values(), self.leaf_starts[:-1]).astype(np.float64)
        by_member = by_tree.reshape(self.grouping).sum(axis=2)
        return np.asarray(by_member.swapaxes(0, 1).reshape(self.n_members, -1))

    def largest_score(self) -> float:
        """Return an upper bound on the absolute value of any score, after any number of trees."""
        sizes = np.maximum.reduceat(np.abs(self.leaf_values()).max(axis=1), self.leaf_starts[:-1])
        by_group = sizes.astype(float).reshape(self.grouping.n_groups, -1).sum(axis=1)
        return float(np.abs(self.intercept).max() + by_group.max())

    def on_used_columns(self) -> tuple[Self, NDArray[np.int32]]:
        """Return the same trees on only the columns that they read, and those columns."""
        # Column 0 keeps the result from being empty.
        read = np.append(self.slopes.columns, [LEAF, 0])
        used = np.union1d(self.feature, read).astype(np.int32)[1:]
        columns = np.searchsorted(used, self.slopes.columns).astype(np.int32)
        feature = np.where(self.feature == LEAF, LEAF, np.searchsorted(used, self.feature))
        moved = {
            "feature": feature.astype(np.int32),
            "slopes": self.slopes._replace(columns=columns),
        }
        return replace(self, n_features=len(used), **moved), used  # type: ignore[arg-type]

    def on_last_score(self) -> Self:
        """Return a forest's trees with only their last score. The result casts no votes."""
        values = np.ascontiguousarray(self.values[:, -1:])
        return replace(self, intercept=self.intercept[-1:], values=values, are_votes=False)

    @property
    def tree_members(self) -> NDArray[np.intp]:
        """(n_trees,) The member that each tree belongs to."""
        return np.arange(self.n_trees) // self.grouping.trees_per_member % self.n_members

    def segment(self, first: int, end: int) -> Self:
        """Return members ``first`` to ``end``, of trees without linear leaves or votes."""
        member = self.tree_members
        is_kept, sizes = (first <= member) & (member < end), np.diff(self.starts)
        nodes = np.flatnonzero(is_kept.repeat(sizes))

        def kept(by_node: NDArray[Any]) -> NDArray[Any]:
            return by_node[nodes] if len(by_node) else by_node

        used, value_row = np.unique(self.value_row[nodes], return_inverse=True)
        counts, listed, leaf_cover = np.diff(self.category_starts), self.categories, self.leaf_cover
        if len(listed):
            listed = listed[is_kept.repeat(sizes).repeat(counts)]
        if len(leaf_cover):
            leaf_cover = leaf_cover[is_kept.repeat(np.diff(self.leaf_starts))]
        return replace(
            self,
            starts=np.append(0, sizes[is_kept].cumsum()),
            feature=kept(self.feature),
            threshold=kept(self.threshold),
            missing_right=kept(self.missing_right),
            n_members=end - first,
            value_row=value_row.astype(np.int32),
            values=self.values[used],
            reach=kept(self.reach),
            leaf_cover=leaf_cover,
            hash_seeds=kept(self.hash_seeds),
            category_starts=np.append(0, kept(counts).cumsum()) if len(listed) else counts[:0],
            categories=listed,
        )

    def to_record(self) -> Record:
        record = {field.name: getattr(self, field.name) for field in fields(self)}
        return {**record, "slopes": self.slopes._asdict() if self.has_slopes else None}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(**{**record, "slopes": Slopes(**record.get("slopes") or {})})
