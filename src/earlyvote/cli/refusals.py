"""Telling the user which row of the file a model refuses. The model counts only within a batch."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.numbers import CellError
from earlyvote.tables.table import TableError

Result = TypeVar("Result")


def ask(
    method: Callable[[Any], Result], X: Any, numbers: NDArray[np.int64], names: list[str]
) -> Result:
    """Call a model on rows that have these numbers, and columns these names, in the file."""
    try:
        return method(X)
    except CellError as error:
        cell = error.cell
        column = (
            f"{cell.column} of what {cell.made_by} gives"
            if cell.made_by
            else repr(names[cell.column])
        )
        cause = f"{error.before} column {column}{error.after}".removeprefix("In X, ")
        cause = cause.replace("X contains NaN at", "it has no value in", 1)
        cause = cause.replace("X contains", "it has", 1).replace("X must", "it must", 1)
        raise TableError(f"the model refuses row {numbers[cell.row]}: {cause}") from None
    except ValueError as error:  # Other code names no row, so halving finds it.
        refusal = error
    rows, first, stop = getattr(X, "iloc", X), 0, len(numbers)
    while stop - first > 1:
        middle = (first + stop) // 2
        first, stop = (first, middle) if _refusal(method, rows[first:middle]) else (middle, stop)
    if (alone := _refusal(method, rows[first:stop])) is None:
        raise refusal
    raise TableError(f"the model refuses row {numbers[first]}: {alone}")


def _refusal(method: Callable[[Any], Any], X: Any) -> ValueError | None:
    try:
        method(X)
    except ValueError as error:
        return error
    return None
