"""The one way from a user's container to rows of numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import is_instance
from earlyvote.inputs.frame_rows import FrameRows
from earlyvote.inputs.rows import ArrayRows, Rows
from earlyvote.inputs.schema import Schema
from earlyvote.inputs.sparse import SparseRows

ADAPTERS: tuple[type[Rows], ...] = (FrameRows, SparseRows)
"""Tried in order. What none of them takes is left to NumPy."""
_PLAIN = "?efd" + np.typecodes["AllInteger"]


def read_rows(X: object, schema: Schema) -> Rows:
    if type(X) is not np.ndarray:
        for adapter in ADAPTERS:
            if (rows := adapter.adapt(X, schema)) is not None:
                return rows
    return ArrayRows.adapt(X, schema)


class PlainRows:
    """Spots the few rows whose reading is a mere cast, to spare a request the adapters' cost.

    It decides nothing itself. The schema gives the precision, and anything unusual gives None.
    """

    def __init__(self, schema: Schema, most_rows: int) -> None:
        self._schema, self._most_rows, self._width = schema, most_rows, schema.n_columns
        self._names = schema.names and list(schema.names)
        self._precisions: dict[np.dtype[Any], np.dtype[Any]] = {}
        looks_up = schema.categories and schema.conventions.categories == "by value"
        if looks_up or len(schema.missing_columns):
            self._most_rows = 0

    def read(self, X: Any) -> NDArray[Any] | None:
        """Give a fresh C-contiguous array of floats, or None."""
        if type(X) is not np.ndarray and (X := self._as_array(X)) is None:
            return None
        shape, dtype = X.shape, X.dtype
        if len(shape) != 2 or shape[1] != self._width or not 0 < shape[0] <= self._most_rows:
            return None
        if (precision := self._precisions.get(dtype)) is None:
            if dtype.kind not in "fiub" or not dtype.isnative:
                return None
            precision = self._precisions[dtype] = np.dtype(self._schema.precision_of(dtype))
        return X.copy() if dtype is precision else _cast(X, precision)

    def _as_array(self, X: Any) -> NDArray[Any] | None:
        schema, is_whole = self._schema, self._schema.conventions.joins_columns
        if type(X) is list and 0 < len(X) <= self._most_rows and type(X[0]) is list:
            try:
                values = np.array(X)
            except ValueError:
                return None
            # Huge integers round by the way that they take, so the adapter has the last word.
            is_huge = is_whole and values.dtype.kind in "iu" and abs(values).max(initial=0) > 2**53
            return None if is_huge else values
        if not is_instance(X, "pandas", "DataFrame") or len(X.index) > self._most_rows:
            return None
        if schema.categories or schema.ordered_categories:
            return None
        if self._names and X.columns.tolist() != self._names:
            return None
        # These libraries read a column of categories by its codes, even if it holds numbers.
        if not is_whole and not all(
            isinstance(d, np.dtype) and d.char in _PLAIN for d in X.dtypes.tolist()
        ):
            return None
        if schema.conventions.to_float32 == "everything":
            return np.asarray(X.values) if is_whole else _frame_as(X, np.float32)
        values = np.asarray(X.values)
        # A frame's integers are not an odd array's: they keep their precision.
        return values.astype(np.float64) if values.dtype.kind in "iub" else values


@np.errstate(all="ignore")
def _frame_as(X: Any, dtype: type) -> NDArray[Any]:
    return np.asarray(X.to_numpy(dtype))


@np.errstate(all="ignore")
def _cast(X: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    return X.astype(dtype, "C")
