"""Rows that come in groups, such as a query's results."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.facts import task_of


def read_groups(groups: ArrayLike, n_rows: int, model: Any) -> NDArray[np.intp]:
    """Number each row's group from 0."""
    if task_of(model) != "ranker":
        raise ValueError("groups is for a ranker, or a model made with top_k. Leave it out.")
    if (given := np.asarray(groups)).shape != (n_rows,):
        raise ValueError(f"groups must have the shape ({n_rows},); got {given.shape}.")
    return np.unique(given, return_inverse=True)[1]


def draw_sample(
    n_rows: int, max_rows: int, groups: NDArray[np.intp] | None
) -> tuple[NDArray[np.intp], NDArray[np.intp] | None]:
    """Give the positions of some rows, and their groups. Those stay whole, and one always fits."""
    random = np.random.default_rng(0)
    if groups is None:
        return np.sort(random.choice(n_rows, max_rows, replace=False)), None
    sizes = np.bincount(groups)
    order = random.permutation(len(sizes))
    n_kept = max(int(np.searchsorted(sizes[order].cumsum(), max_rows, "right")), 1)
    rows = np.flatnonzero(np.isin(groups, order[:n_kept]))
    return rows, np.unique(groups[rows], return_inverse=True)[1]
