"""Matching a user's true labels to a model's classes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earlyvote.inputs.numbers import is_missing

UNKNOWN = -1
_SHOWN = 5


def read_truth(
    y: ArrayLike, n_rows: int, classes: NDArray[Any]
) -> tuple[NDArray[np.intp], list[str]]:
    """Give each row's class index or `UNKNOWN`, and a note if there are any of those."""
    given = np.asarray(y, object) if isinstance(y, list | tuple) else np.asarray(y)
    if given.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"y must hold one label for each of the {n_rows:,} rows of X, but its shape is "
            f"{given.shape}."
        )
    labels, places = given.ravel().tolist(), {c: i for i, c in enumerate(classes.tolist())}
    if missing := [label for label in set(labels) if is_missing(label)]:
        row = next(row for row, label in enumerate(labels) if is_missing(label))
        raise ValueError(
            f"y has no label in row {row} ({missing[0]!r}). Leave such rows out, or give no y."
        )
    truth = np.array([places.get(label, UNKNOWN) for label in labels], np.intp)
    unknown = [label for label in dict.fromkeys(labels) if label not in places]
    if (truth == UNKNOWN).all():
        raise ValueError(
            f"No label in y is one of the model's classes. y has {_listing(unknown)}, and the "
            f"model has {_listing(list(places))}. Give the labels as they were in training."
        )
    if not unknown:
        return truth, []
    return truth, [
        f"{np.mean(truth == UNKNOWN):.2%} of the true labels are not among the model's classes "
        f"({_listing(unknown)}). Those rows count as wrong for every setting."
    ]


def _listing(labels: list[object]) -> str:
    more = f" and {len(labels) - _SHOWN:,} more" if len(labels) > _SHOWN else ""
    return ", ".join(map(repr, labels[:_SHOWN])) + more
