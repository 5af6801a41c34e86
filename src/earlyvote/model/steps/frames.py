"""Reading and making frames, for steps that keep each column's own dtype, as pandas does."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.column import Column
from earlyvote.inputs.containers import Columns, frame_library, is_sparse
from earlyvote.inputs.frames import as_frame, split_columns
from earlyvote.inputs.numbers import is_missing
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import ColumnSpec, Schema
from earlyvote.support.extras import has_pandas


def read_columns(X: Any, schema: Schema) -> tuple[list[Column], Sequence[int]]:
    """Return the input columns in their fitted order, and the position of each in ``X``."""
    X = X.toarray() if is_sparse(X) else X
    rows, frame = read_rows(X, schema), as_frame(X)
    places = rows.places or range(schema.n_columns)
    if frame is None:
        is_list = not hasattr(X, "shape") and rows.n_rows
        return split_columns(np.asarray(X, object) if is_list else rows.X), places
    if schema.conventions.names != "any order, as text":  # That rule ignores other columns.
        schema.check_shape((rows.n_rows, len(frame.names)))
    if frame.names != list(places) and set(frame.names) == set(places):
        raise ValueError("X has its numbered columns in another order. Sort them.")
    return [frame.columns[place] for place in places], places


def passed_on(column: Column, after: ColumnSpec) -> Any:
    """Return a column's cells as the array that pandas holds them in, or would.

    ``after`` is what the rest of the model expects in the column.
    """
    if after.kind == "unused" and column.kind == "other":
        # A column of dates that is dropped later would keep the steps from being fused.
        return np.full(len(column.native), np.nan)
    if column.is_pandas:
        cells = column.native.to_numpy() if column.is_numpy else column.native.array
    elif column.type_name in ("datetime", "duration"):
        cells = _with_zone(np.asarray(column.native), column.native)
    else:
        cells = column.numbers(np.float64)
    return typed_for(after, cells, column)


def _with_zone(times: NDArray[Any], native: Any) -> Any:
    """Give times in UTC the zone of the Polars or Arrow column that they come from."""
    dtype = getattr(native, "dtype", None) or native.type
    zone = getattr(dtype, "time_zone", None) or getattr(dtype, "tz", None)
    if zone is None or not has_pandas():
        return times
    import pandas

    return pandas.DatetimeIndex(times).tz_localize("UTC").tz_convert(zone).array


def typed_for(after: ColumnSpec, cells: Any, column: Column) -> Any:
    """Give cells that come from ``column`` the dtype "category", if it had that or needs it."""
    # Only pandas has a dtype for numeric categories.
    is_typed = column.kind == "category" or (after.typed and not column.is_pandas)
    if is_typed and isinstance(cells, np.ndarray) and has_pandas():
        return as_categorical(cells, column)
    return cells


def as_categorical(cells: NDArray[Any], column: Column) -> Any:
    """Return a pandas ``Categorical``. The input's categories keep their codes."""
    import pandas

    known = column.factorise().values[:-1] if column.kind == "category" else []
    values, index = Column(cells).factorise()
    present = dict.fromkeys(value for value in (*known, *values) if not is_missing(value))
    places = {value: code for code, value in enumerate(present)}
    codes = np.array([-1 if is_missing(value) else places[value] for value in values], np.intp)
    return pandas.Categorical.from_codes(codes[index], pandas.Index(list(present)))


def as_output(names: list[Hashable], columns: list[Any], given: Any, is_frame: bool) -> Any:
    """Join columns into a pandas frame with the index of ``given``, or into one array."""
    if not has_pandas():
        return Columns(names, columns) if is_frame else np.column_stack(columns)
    import pandas

    # An explicit dtype keeps objects as they are.
    series = (pandas.Series(cells, dtype=cells.dtype) for cells in columns)
    frame = pandas.DataFrame(dict(zip(names, series, strict=True)))
    if not is_frame:
        return frame.to_numpy()
    return frame.set_axis(given.index) if frame_library(given) == "pandas" else frame
