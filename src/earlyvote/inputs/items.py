"""Counting and selecting rows of any kind (tables, images, texts) without converting them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.containers import Columns, as_array, frame_library, is_sparse, refuse_pool
from earlyvote.inputs.frames import as_frame, as_one_array
from earlyvote.inputs.layouts import in_plain_layout
from earlyvote.inputs.read import converted, read_rows
from earlyvote.inputs.schema import Schema
from earlyvote.support.aliases import RowsLike
from earlyvote.support.extras import has_pandas


def read_items(X: Any) -> Any:
    """Check ``X``, and return it in a form that `count_items` and `pick_items` accept."""
    refuse_pool(X := converted(X))
    if is_sparse(X):
        return read_rows(X, Schema(X.shape[-1], None, "the model")).X
    if isinstance(X, Mapping):
        X = {name: read_items(part) for name, part in X.items()}
        if len(set(map(count_items, X.values()))) != 1:
            raise ValueError(
                "X is a dictionary, so each of its values must have one entry per row."
            )
        return X
    is_list = isinstance(X, Sequence) and not isinstance(X, str | bytes)
    if not is_list and not getattr(X, "shape", ()):
        raise ValueError(
            f"X must hold one entry per row, as an array, frame or list does; got "
            f"{type(X).__name__}. For a single row, pass [row]."
        )
    return in_plain_layout(X) if frame_library(X) == "pyarrow" else X


def read_table(X: RowsLike, schema: Schema, keep_frames: bool) -> Any:
    """Check the columns, and return the same values as an array or a CSR matrix.

    With ``keep_frames``, a frame is returned as it is. scikit-learn cannot read the names of an
    Arrow table, so that becomes a pandas frame if the model has names, and otherwise an array.
    """
    rows, library = read_rows(X, schema), frame_library(X)
    if rows.names is None:
        return rows.X
    X = in_plain_layout(X, keeps_dictionaries=False) if library == "pyarrow" else X
    if keep_frames and library != "pyarrow":
        return X
    frame = as_frame(X)
    if frame and keep_frames and schema.names and has_pandas():
        import pandas

        if frame.holds_numbers:
            return pandas.DataFrame(as_one_array(X), columns=frame.names, copy=False)
        return frame.native.to_pandas(ignore_metadata=True)
    return as_one_array(X) if frame and frame.holds_numbers else as_array(X, schema.n_columns)


def count_items(X: Any) -> int:
    if isinstance(X, Mapping):
        return count_items(next(iter(X.values())))
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def pick_items(X: Any, rows: NDArray[np.intp]) -> Any:
    """Return the items at the ascending positions ``rows``, in the same kind of container."""
    if isinstance(X, Mapping):
        return {name: pick_items(part, rows) for name, part in X.items()}
    if len(rows) == count_items(X):
        return X
    if not hasattr(X, "shape"):
        return [X[row] for row in rows.tolist()]
    if type(X) is Columns or type(X).__module__.startswith("pyarrow"):
        return X.take(rows)
    first, last = int(rows[0]), int(rows[-1])
    if last - first + 1 == len(rows):
        return getattr(X, "iloc", X)[first : last + 1]
    return in_plain_layout(X).iloc[rows] if hasattr(X, "iloc") else X[rows]
