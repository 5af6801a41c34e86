"""Converting a block of cells to floats, and naming the cell that cannot be one."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Place = Callable[[int, int], str]
"""Describes the cell at a row and column of the block."""

_ENCODE = "Encode it as a number, for example with an encoder in the model's Pipeline."


def to_floats(cells: NDArray[Any], dtype: type, place: Place) -> NDArray[Any]:
    """Give a C-contiguous, read-only array. What overflows becomes infinity."""
    if cells.dtype == dtype:
        floats = np.ascontiguousarray(cells).view()
    else:
        if cells.dtype.kind not in "fiub":
            cells = _from_objects(cells, place)
        with np.errstate(all="ignore"):
            floats = cells.astype(dtype, order="C")
    floats.flags.writeable = False  # Numba would compile writable arrays separately.
    return floats


def _from_objects(cells: NDArray[Any], place: Place) -> NDArray[np.float64]:
    if cells.dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass the real parts, or the magnitudes.")
    if cells.dtype.kind in "mMV":
        raise ValueError(f"X must hold numbers, but its type is {cells.dtype}. {_ENCODE}")
    if cells.dtype.kind != "O":
        cells = cells.astype(object)
    if set(map(type, cells.flat)) <= {float, int, bool}:
        try:
            return cells.astype(np.float64)
        except OverflowError:
            pass
    numbers = np.empty(cells.shape)
    for (row, column), cell in np.ndenumerate(cells):
        try:
            numbers[row, column] = _to_number(cell)
        except (TypeError, ValueError):
            what = "text" if isinstance(cell, str | bytes) else f"a {type(cell).__name__}"
            raise ValueError(
                f"X must hold numbers, but has {what} at {place(row, column)}: "
                f"{repr(cell)[:60]}. {_ENCODE}"
            ) from None
    return numbers


def is_null(cell: Any) -> bool:
    """Whether this is None or pandas's NA, which no comparison can test for."""
    return cell is None or cell is getattr(sys.modules.get("pandas"), "NA", None)


def _to_number(cell: Any) -> float:
    if is_null(cell):
        return np.nan
    if isinstance(cell, str | bytes | np.complexfloating | np.datetime64 | np.timedelta64):
        raise TypeError
    try:
        return float(cell)
    except OverflowError:
        return np.inf


def refuse_non_finite(floats: NDArray[Any], nan_refusal: str | None, place: Place) -> None:
    """Raise at infinity, and at NaN too if there is a reason to give for refusing it."""
    refused = np.isinf(floats) if nan_refusal is None else ~np.isfinite(floats)
    if refused.any():
        row, column = map(int, np.unravel_index(refused.argmax(), refused.shape))
        if np.isnan(floats[row, column]):
            raise ValueError(f"X contains NaN at {place(row, column)}. {nan_refusal}")
        raise ValueError(
            f"X contains infinity, or a value too large for {floats.dtype}, at "
            f"{place(row, column)}. Clip it, or treat it as missing."
        )
