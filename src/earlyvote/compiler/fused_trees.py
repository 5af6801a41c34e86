"""Rewriting trees for fewer columns: drop unused ones, and merge one-hot ones into a category."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.model.trees.builder import breadth_first, reorder_leaves
from earlyvote.model.trees.ensemble import LEAF, TreeEnsemble


class Layout(NamedTuple):
    """Where each of the trees' original columns has moved. Arrays have one entry per column."""

    width: int
    place: NDArray[np.int32]
    """The column's new index. It has no meaning for an unused column."""
    category: NDArray[np.int32]
    """0 for a column that is kept. Otherwise the category code that this one-hot column stands for.

    The original column holds ``on`` where the new column has that code, and ``off`` elsewhere.
    """
    on: NDArray[np.float64]
    off: NDArray[np.float64]

    @classmethod
    def keeping(cls, is_used: NDArray[np.bool_]) -> "Layout":
        """Return the layout that drops the unused columns, and merges none."""
        place, unmerged = np.cumsum(is_used, dtype=np.int32) - 1, np.zeros(len(is_used), np.int32)
        return cls(int(is_used.sum()), place, unmerged, *np.zeros((2, len(is_used))))


@dataclass(frozen=True, eq=False, repr=False)
class FoldedTrees(TreeEnsemble):
    """Trees that keep their `Layout`, since an explanation is by the original columns."""

    layout: Layout = field(kw_only=True)


def _folded(trees: TreeEnsemble, layout: Layout, **changes: Any) -> FoldedTrees:
    kept = {own.name: getattr(trees, own.name) for own in fields(TreeEnsemble)}
    changes["n_features"] = layout.width
    return FoldedTrees(**kept | changes, layout=layout)


def fold_trees(trees: TreeEnsemble, layout: Layout) -> FoldedTrees:
    """Return the trees for the new columns. Rows reach the same leaves, so scores are identical."""
    splits, left = trees.splits()
    column, feature = trees.feature[splits], trees.feature.copy()
    feature[splits] = layout.place[column]
    is_folded = layout.category[column] > 0
    if not is_folded.any():
        return _folded(trees, layout, feature=feature)

    children = np.zeros((len(feature), 2), np.int64)
    children[splits] = np.column_stack([left, left + 1])
    nodes, column = splits[is_folded], column[is_folded]
    on_right, off_right = (
        (value > trees.threshold[nodes]) | (np.isnan(value) & trees.missing_right[nodes])
        for value in (layout.on[column], layout.off[column])
    )
    # Only listed categories go right, so swap the children where the unlisted ones must go right.
    children[nodes[off_right]] = children[nodes[off_right], ::-1]
    threshold, missing_right = trees.threshold.copy(), trees.missing_right.copy()
    threshold[nodes], missing_right[nodes] = np.inf, False
    order, _ = breadth_first(children, feature != LEAF, trees.starts)

    matters = on_right != off_right
    counts = np.diff(trees.category_starts) if len(trees.categories) else 0
    owners = np.append(np.repeat(np.arange(len(feature)), counts), nodes[matters])
    listed = np.append(trees.categories, layout.category[column[matters]])
    new_owners = np.argsort(order)[owners]
    starts = np.append(0, np.cumsum(np.bincount(new_owners, minlength=len(order))))
    return _folded(
        trees,
        layout,
        feature=feature[order],
        threshold=threshold[order],
        missing_right=missing_right[order],
        value_row=trees.value_row[order],
        reach=trees.reach[order] if len(trees.reach) else trees.reach,
        leaf_cover=reorder_leaves(trees.leaf_cover, feature, order),
        hash_seeds=trees.hash_seeds[order] if len(trees.hash_seeds) else trees.hash_seeds,
        category_starts=starts.astype(np.int64)[: len(starts) * bool(len(listed))],
        categories=listed[np.argsort(new_owners, kind="stable")].astype(np.int32),
    )
