"""From trees with explicit links, as libraries keep them, to the neutral forest."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earlyvote.forest.model import LEAF, Forest, round_down

_LARGEST = np.finfo(np.float32).max


class LinkedTree(NamedTuple):
    """One entry per node, the root first. A float32 value goes left if ``x <= threshold``."""

    left: NDArray[np.intp]
    """Negative for a leaf."""
    right: NDArray[np.intp]
    feature: NDArray[np.intp]
    threshold: NDArray[np.float64]
    missing_left: NDArray[np.bool_]
    weight: NDArray[np.float64]
    """Of the training rows that came to the node."""
    leaf_values: NDArray[np.float64]
    """One row per leaf, in the order of the nodes, and one column per class."""


def assemble(trees: Iterable[LinkedTree], n_features: int, n_classes: int) -> Forest:
    parts, fractional, starts, n_values = [], [np.empty((0, n_classes))], [0], n_classes
    for tree in trees:  # One at a time, since a value per leaf and class takes much memory.
        is_leaf = tree.left < 0
        rows = tree.leaf_values.argmax(axis=1)
        impure = (tree.leaf_values != (rows[:, None] == np.arange(n_classes))).any(axis=1)
        fractional.append(tree.leaf_values[impure])
        rows[impure] = n_values + np.arange(len(fractional[-1]))
        n_values += len(fractional[-1])
        value = np.zeros(len(is_leaf), np.int32)
        value[is_leaf] = rows
        parts.append(
            (
                np.column_stack([tree.left, tree.right]) + starts[-1],
                np.where(is_leaf, LEAF, tree.feature).astype(np.int32),
                # A split on NaN alone has an infinite threshold.
                round_down(np.where(is_leaf, 0.0, np.minimum(tree.threshold, _LARGEST))),
                ~tree.missing_left & ~is_leaf,
                value,
                (tree.weight / (tree.weight[0] or 1.0)).clip(0, 1).astype(np.float32),
            )
        )
        starts.append(starts[-1] + len(is_leaf))

    children, *per_node = map(np.concatenate, zip(*parts, strict=True))
    order, sizes = breadth_first(children, per_node[0] != LEAF, np.array(starts))
    feature, threshold, missing_right, value, reach = (array[order] for array in per_node)
    distinct, new_row = _distinct_rows(np.concatenate(fractional))
    value = np.concatenate([np.arange(n_classes), n_classes + new_row]).astype(np.int32)[value]
    values = np.concatenate([np.eye(n_classes), distinct])
    tree_starts = np.cumsum([0, *sizes], dtype=np.int64)
    return Forest(n_features, tree_starts, feature, threshold, missing_right, value, values, reach)


def breadth_first(
    children: NDArray[np.intp], is_split: NDArray[np.bool_], starts: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Order the nodes by tree, then by level, and count each tree's. All trees go at once."""
    levels, n_seen = [starts[:-1]], 0
    while len(level := levels[-1]):
        n_seen += len(level)
        if n_seen > len(children) or level.min() < 0 or level.max() >= len(children):
            raise ValueError("The model is damaged: the links between its nodes are not trees.")
        levels.append(children[level[is_split[level]]].ravel())
    nodes = np.concatenate(levels)
    tree = np.repeat(np.arange(len(starts) - 1), np.diff(starts))[nodes]
    return nodes[np.argsort(tree, kind="stable")], np.bincount(tree)


def _distinct_rows(rows: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Merge equal rows, so that the table stays in the cache. Sorting whole rows would be slow."""
    digest = np.einsum("ij,j->i", rows, np.random.default_rng(0).random(rows.shape[1]))
    _, kept, new_row = np.unique(digest, return_index=True, return_inverse=True)
    clashes = np.flatnonzero((rows != rows[kept][new_row]).any(axis=1))
    new_row[clashes] = len(kept) + np.arange(len(clashes))
    return rows[np.concatenate([kept, clashes])], new_row
