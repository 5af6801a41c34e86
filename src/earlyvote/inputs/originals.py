"""The clean form of rows for an original model with a known schema and no steps before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from earlyvote.inputs.clean import clean
from earlyvote.inputs.containers import is_sparse
from earlyvote.inputs.frames import as_frame, is_all_sparse
from earlyvote.inputs.read import read_rows
from earlyvote.inputs.schema import NUMBER, ColumnSpec, Schema
from earlyvote.inputs.sparse import SparseRows, UsedColumns
from earlyvote.support.extras import has_pandas


def for_library(X: Any, specs: Sequence[ColumnSpec], schema: Schema | None) -> Any:
    """Like `clean`, but also avoid the library's misreadings that only the ``schema`` reveals."""
    if schema is None:
        return clean(X, specs)
    conventions = schema.conventions
    if conventions.categories != "by value" and as_frame(X):
        return _typed_frame(X, specs, schema)
    if conventions.absent == "missing" and is_sparse(X) and X.format in ("csr", "csc"):
        return _without_repeats(X, schema)
    if conventions.dense_zero and is_sparse(X):
        X = _without_negative_limit(X, conventions.dense_zero)
    if conventions.categories == "by value" and conventions.joins_columns:
        X = _dense_if_nan(X, schema)
    return clean(X, specs)


def _without_repeats(X: Any, schema: Schema) -> Any:
    """Keep only the last entry for each cell of a CSR or CSC matrix.

    XGBoost counts a row's entries to see whether the row is full, so duplicate entries would make
    it overlook missing values.
    """
    rows = SparseRows(X, schema)
    if X.has_canonical_format:
        return X
    every = UsedColumns(np.arange(schema.n_columns, dtype=np.int32))
    starts, columns, values = rows.entries(0, rows.n_rows, every).arrays
    cells = np.repeat(np.arange(rows.n_rows) * schema.n_columns, np.diff(starts)) + columns
    cells, from_end = np.unique(cells[::-1], return_index=True)
    return type(X)((values[::-1][from_end], np.divmod(cells, schema.n_columns)), X.shape)


def _without_negative_limit(X: Any, zero: float) -> Any:
    """Replace ``-zero`` with 0. LightGBM does that for dense rows, but not for sparse ones."""
    stored = X if hasattr(X, "indptr") else X.tocsr()
    if not (is_limit := stored.data == -zero).any():
        return X
    stored = stored.copy()
    stored.data[is_limit] = 0
    return stored


def _dense_if_nan(X: Any, schema: Schema) -> Any:
    """Make sparse rows with NaN dense.

    Before 1.10, scikit-learn's trees refuse NaN in sparse rows, or always send it to the right.
    """
    if is_all_sparse(X):
        return X.sparse.to_dense() if X.isna().any(axis=None) else X
    takes_nan = schema.conventions.allow_nan and schema.conventions.absent == "zero"
    if not (takes_nan and is_sparse(X) and np.isnan((rows := SparseRows(X, schema)).X.data).any()):
        return X
    every = UsedColumns(np.arange(schema.n_columns, dtype=np.int32))
    return rows.entries(0, rows.n_rows, every).dense(0, rows.n_rows).copy()


def _typed_frame(X: Any, specs: Sequence[ColumnSpec], schema: Schema) -> Any:
    """Return the clean form of a frame for XGBoost or LightGBM.

    They read categories correctly only from a pandas frame that has the training codes.
    """
    rows = read_rows(X, schema)
    frame = as_frame(rows.X)
    assert frame is not None
    n_typed = 0 if frame.plain_types else sum(c.kind == "category" for c in frame.columns)
    has_extra_categories = n_typed > len(rows.lookups) and not (
        schema.ordered_categories and rows.lookups
    )
    has_no_names = None in rows.lookups.values() or has_extra_categories
    has_decimals = not (rows.lookups or frame.plain_types) and any(
        column.type_name == "decimal" for column in frame.columns
    )
    if (has_no_names or has_decimals) and has_pandas():
        import pandas

        # The model was fitted on plain numbers. The library would read a category's code in place
        # of its value, and would refuse a decimal.
        block = rows.block(0, rows.n_rows).copy()
        # If LightGBM stored categories, it accepts their codes in an array but not in a frame.
        return block if schema.ordered_categories else pandas.DataFrame(block, columns=rows.names)
    if (zero := schema.conventions.dense_zero) and frame.library != "pandas" and not rows.lookups:
        block = rows.block(0, rows.n_rows)
        if (block == -zero).any():  # LightGBM reads this as zero only from NumPy or pandas.
            return block.copy()
    found = [NUMBER._replace(name=spec.name) for spec in specs]
    for place, lookup in rows.lookups.items():
        values = specs[place].values or tuple(lookup.values if lookup else ())
        found[place] = ColumnSpec(specs[place].name, "category", values, typed=True)
    return clean(rows.X, found)
