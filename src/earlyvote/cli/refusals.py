"""Telling the user which row of the file a model refuses. The model counts only within a batch."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from earlyvote.tables.names import listing
from earlyvote.tables.table import TableError

Result = TypeVar("Result")
_LARGEST = float(np.finfo(np.float32).max)


def ask(
    method: Callable[[Any], Result], X: Any, numbers: NDArray[np.int64], names: list[str]
) -> Result:
    """Call a model on rows that have these numbers, and columns these names, in the file."""
    try:
        return method(X)
    except ValueError as error:
        refusal = error
    rows, first, stop = getattr(X, "iloc", X), 0, len(numbers)
    while stop - first > 1:
        middle = (first + stop) // 2
        first, stop = (first, middle) if _refusal(method, rows[first:middle]) else (middle, stop)
    if (alone := _refusal(method, rows[first:stop])) is None:
        raise refusal
    cells = dict(zip(names, np.asarray(rows[first:stop], object)[0], strict=True))
    raise TableError(f"the model refuses row {numbers[first]}: {_reword(str(alone), cells)}")


def _refusal(method: Callable[[Any], Any], X: Any) -> ValueError | None:
    try:
        method(X)
    except ValueError as error:
        return error
    return None


def _reword(cause: str, cells: dict[str, Any]) -> str:
    # Past a pipeline's steps, the model's place for a column is not the file's. So look here.
    floats = {name: cell for name, cell in cells.items() if isinstance(cell, float)}
    huge = [name for name, cell in floats.items() if abs(cell) > _LARGEST]
    missing = [name for name, cell in floats.items() if np.isnan(cell)]
    if huge and "infinity" in cause:
        return f"column {listing(huge)} is infinite or too large. Clip it, or leave it empty."
    if missing and "contains NaN" in cause:
        return f"it has no value in column {listing(missing)}, and the model needs one."
    return re.sub(r"\brow 0, | (at|in) row 0\b(?!,)", "", cause)
