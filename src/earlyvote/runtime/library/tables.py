"""Moving values between a program's slots (n_slots, at least n_rows) and a matrix of rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.library.records import FAULT, OVERFLOWS
from earlyvote.support.jit.addresses import record_at
from earlyvote.support.jit.decorators import kernel


@kernel
def slots_to_rows(slots: NDArray[np.float64], rows: NDArray[Any]) -> None:
    for row in range(len(rows)):
        for slot in range(len(slots)):
            rows[row, slot] = slots[slot, row]


@kernel
def rows_to_slots(rows: NDArray[Any], columns: NDArray[np.int64], slots: NDArray[Any]) -> None:
    """Copy the column ``columns[i]`` to slot i."""
    for row in range(len(rows)):
        for slot in range(len(columns)):
            slots[slot, row] = rows[row, columns[slot]]


@kernel
def clear(rows: NDArray[Any]) -> None:
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            rows[row, column] = 0


@kernel
def refuse_overflow(scores: NDArray[np.float64], fault: int) -> int:
    """If a score is not finite, fill the `FAULT` and return -1."""
    for row in range(len(scores)):
        for place in range(scores.shape[1]):
            if not abs(scores[row, place]) < np.inf:
                found = record_at(fault, 0, FAULT)
                found.row, found.column, found.problem = row, -1, OVERFLOWS
                return -1
    return 0
