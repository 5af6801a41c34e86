"""Putting rows in *clean form*: the same values, in a container that no library misreads.

earlyvote's readers look only at the values. Other libraries may be misled by the container. They
may read a null as a new category, a `date` as another day than the equal `datetime64`, or a
category's value as its code. So the original model gets the clean form in an audit, and so do steps
and members that run their own code.
"""

import datetime
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.blanks import Blanks
from earlyvote.inputs.categories import Categories
from earlyvote.inputs.column import NUMBER_KINDS, Column
from earlyvote.inputs.containers import is_instance, is_sparse, refuse_masked
from earlyvote.inputs.frames import Frame, as_frame
from earlyvote.inputs.layouts import in_plain_layout
from earlyvote.inputs.names import stored_by_position
from earlyvote.inputs.numbers import is_missing, is_nat
from earlyvote.inputs.schema import UNKNOWN, ColumnSpec
from earlyvote.inputs.sparse import sorted_by_columns
from earlyvote.support.extras import has_pandas

_TIMES = datetime.date, np.datetime64
_COMPARES_NARROWLY = np.__version__.startswith("1.")
"""Whether NumPy compares categories in the column's dtype, where a nearby value may match."""


def clean(X: Any, specs: Sequence[ColumnSpec]) -> Any:
    """Return the clean form of ``X`` for a model with the columns ``specs``.

    ``X`` is never modified, and the container type is kept where possible. A Polars or Arrow frame
    becomes a pandas frame if the model needs something that only pandas can hold, such as NaN in a
    text column.
    """
    if is_sparse(X):
        return sorted_by_columns(X) if X.format == "csc" else X
    if (frame := as_frame(X)) is not None:
        plain = frame if frame.has_plain_layout else Frame(in_plain_layout(X), frame.library)
        return _clean_frame(plain, specs)
    if isinstance(X, np.ndarray):
        return _clean_array(X, specs)
    if specs and isinstance(X, list | tuple) and all(_is_row(row, len(specs)) for row in X):
        cells = np.fromiter((cell for row in X for cell in row), object).reshape(-1, len(specs))
        return X if (cleaned := _clean_array(cells, specs)) is cells else cleaned.tolist()
    return X


def clean_for_estimators(X: Any, learned: Sequence[ColumnSpec]) -> Any:
    """Like `clean`, for estimators whose input need not be a table.

    ``learned`` describes the columns that the estimators were fitted on.
    """
    is_table = as_frame(X) is not None or isinstance(X, np.ndarray | list | tuple)
    return clean(X, learned if is_table and not holds_plain_numbers(X) else ())


def clean_for_boosters(X: Any, specs: Sequence[ColumnSpec], zero: float) -> Any:
    """Like `clean`, for an ensemble that has XGBoost or LightGBM among other models.

    Where they were fitted on plain numbers, they would read a category's code in place of its
    value. LightGBM also reads ``-zero`` as 0 only from NumPy or pandas.
    """
    if (frame := as_frame(X := clean(X, specs))) is None or not has_pandas():
        return X
    changed = {}
    for place, spec in enumerate(_specs_of(frame.names, specs)):
        if spec.kind != "number" or not (column := frame.columns[place]).holds_numbers:
            continue
        is_apart = zero and frame.library != "pandas" and column.kind == "float"
        if column.kind == "category" or (is_apart and (column.numbers(float) == -zero).any()):
            changed[place] = column.cells().astype(np.float64)
    return _as_pandas(frame, changed, specs) if changed else X


def holds_plain_numbers(X: Any) -> bool:
    """Whether ``X`` is a numeric array, sparse matrix or pandas frame, with no nulls but NaN."""
    if (frame := as_frame(X)) is not None:
        return frame.library == "pandas" and bool(frame.plain_types)
    return (type(X) is np.ndarray or is_sparse(X)) and X.dtype.kind in "fiub"


def _is_row(row: object, width: int) -> bool:
    is_row = isinstance(row, list | tuple) or (isinstance(row, np.ndarray) and row.ndim == 1)
    return is_row and len(row) == width  # type: ignore[arg-type]


def _clean_array(X: NDArray[Any], specs: Sequence[ColumnSpec]) -> NDArray[Any]:
    if specs:
        refuse_masked(X)
    if not X.dtype.isnative:
        X = X.astype(X.dtype.newbyteorder("="))
    if X.dtype == np.longdouble:  # XGBoost misreads the strides of a longdouble array.
        X = np.ascontiguousarray(X)
    if X.shape[1:] != (len(specs),):
        return X
    cleaned = X
    for place, spec in enumerate(specs):
        # In an array, the numbers in a ``typed`` column are already codes.
        if spec.typed or (X.dtype != object and spec.kind != "category" and not spec.knows_none):
            continue
        if (cells := _respelled(Column(np.asarray(X)[:, place]), spec)) is not None:
            cleaned = np.array(X, object) if cleaned is X else cleaned
            cleaned[:, place] = cells
    return cleaned


def _clean_frame(frame: Frame, specs: Sequence[ColumnSpec]) -> Any:
    if not specs:
        return frame.native
    changed: dict[int, Any] = {}
    are_numbers = all(spec.kind != "category" and not spec.knows_none for spec in specs)
    if not (are_numbers and frame.plain_types) and has_pandas():
        pairs = zip(frame.columns, _specs_of(frame.names, specs), strict=True)
        for place, (column, spec) in enumerate(pairs):
            cells = _as_categorical(column, spec) if spec.typed else _respelled(column, spec)
            if cells is not None:
                changed[place] = cells
    # scikit-learn cannot pass an Arrow column through. But code whose columns are "unknown" may
    # expect Arrow, so it keeps the table.
    needs_pandas = frame.library == "pyarrow" and all(spec.kind != "unknown" for spec in specs)
    if changed or (needs_pandas and not are_numbers and has_pandas()):
        return _as_pandas(frame, changed, specs)
    if frame.library != "pyarrow":
        return frame.native
    X = in_plain_layout(frame.native, keeps_dictionaries=False)
    if is_instance(X, "pyarrow", "RecordBatch"):  # No library recognises it as a frame.
        import pyarrow

        return pyarrow.table(X)
    return X


def _specs_of(names: Sequence[Hashable], specs: Sequence[ColumnSpec]) -> list[ColumnSpec]:
    """Return the spec for each of a frame's columns, matched by name or else by position."""
    by_name = {stored_by_position(spec.name): spec for spec in specs if spec.name is not None}
    by_name |= {spec.name: spec for spec in specs if spec.name is not None}
    found = [by_name.get(str(name)) or by_name.get(stored_by_position(name)) for name in names]
    if len(names) == len(specs) and not all(found):
        is_in_place = (a is None or a is b for a, b in zip(found, specs, strict=True))
        if all(is_in_place):
            return list(specs)
    return [spec or UNKNOWN for spec in found]


def _respelled(column: Column, spec: ColumnSpec) -> NDArray[Any] | None:
    """Return a column's cells spelled as the model learned them, or None if none would change."""
    is_category = spec.kind == "category"
    if not (spec.tells_blanks or spec.kind == "number") or spec.known_hashes is not None:
        return None
    is_coded_number = spec.kind == "number" and column.has_pandas_codes and column.holds_numbers
    # Beside integers, pandas would cast a null category to the least integer.
    if is_coded_number and column.native.hasnans:
        return column.cells().astype(np.float64)
    blanks = spec.blanks if spec.tells_blanks else Blanks.learned(saw_none=True, saw_nan=True)
    if not (is_category or spec.knows_none) and _holds_no_nulls(column):
        return None
    try:
        values, index = column.factorise()
    except TypeError:  # An unhashable cell. The code that reads it will raise the error.
        return None
    is_used = np.zeros(len(values), bool)
    is_used[index] = True
    codes = [-1] * len(values)
    if is_category and not all(type(value) is str or is_missing(value) for value in values):
        codes = Categories(spec.values).look_up(values, column.kind).tolist()
    learned = np.fromiter(values, object, len(values))
    is_misread = np.zeros(len(values), bool)
    for place, (value, code) in enumerate(zip(values, codes, strict=True)):
        if is_missing(value):
            learned[place] = blanks.spell(value, column.kind)
        elif code >= 0:
            learned[place] = spec.values[code]
        # Among numbers, a decimal is left for its library to convert to a float.
        if is_category or column.type_name != "decimal" or is_missing(value):
            is_misread[place] = _is_misread(value, learned[place], column)
    if not (is_misread & is_used).any():
        return None
    if is_category:
        return np.asarray(learned[index])
    cells = np.where(is_misread[index], learned[index], column.cells())
    return cells.astype(np.float64) if column.kind == "boolean" and not spec.knows_none else cells


def _holds_no_nulls(column: Column) -> bool:
    """Whether every cell is a plain number, with NaN for missing values."""
    if column.kind == "object":
        return {float, int, bool}.issuperset(map(type, column.cells()))
    return column.kind in ("float", "integer")


def _is_misread(value: Any, learned: Any, column: Column) -> bool:
    """Whether a library might fail to match ``value``, in this column, with ``learned``."""
    if learned is None or value is None:
        return value is not learned
    if is_nat(learned):  # An encoder matches NaT only by identity, in a column of objects.
        return column.kind != "object" or value is not learned
    # Libraries recognise NaN, and NaT in a NumPy time column, but never pandas's NA.
    if is_missing(value):
        is_recognised = is_nat(value) and np.asarray(column.part(0, 1).native).dtype.kind in "mM"
        return not (is_recognised or isinstance(value, float | np.floating))
    if isinstance(value, _TIMES):
        if column.kind == "object":
            return type(value) is not type(learned)
        return type(value) is datetime.date or not isinstance(learned, np.datetime64)
    if column.type_name in ("float16", "float32") and _COMPARES_NARROWLY:
        return True
    if column.type_name == "decimal" and hasattr(column.native, "to_physical"):
        return True  # Polars converts decimals to floats if the frame also has floats.
    is_rounded = isinstance(value, int) and abs(value) > 2**53 and not column.is_numpy
    return is_rounded or bool(value != learned)


def _as_categorical(column: Column, spec: ColumnSpec) -> Any:
    """Return the column as a pandas ``Categorical`` with the training codes, or None to keep it."""
    import pandas

    has_text = any(isinstance(value, str) for value in spec.values)
    is_listed = has_text and column.has_pandas_codes
    if is_listed and tuple(column.native.array.categories.tolist()) == spec.values:
        return None
    if column.kind in NUMBER_KINDS and has_text and not np.isnan(column.numbers(float)).all():
        return None  # The categories are text, so these numbers must be codes.
    values, index = column.factorise()
    known = list(spec.values)
    codes = Categories(spec.values).look_up(values, column.kind)
    for place in np.unique(index).tolist():
        if codes[place] < 0 and not is_missing(values[place]):
            codes[place] = len(known)
            known.append(values[place])
    categories = pandas.Index(known, tupleize_cols=False)
    own = np.asarray(column.native.array.categories) if column.has_pandas_codes else None
    dtype = (column.cells() if own is None else own).dtype
    if dtype.kind in "iu" and categories.dtype.kind in "iu":  # XGBoost checks the integers' width.
        narrowed = categories.astype(dtype)
        categories = narrowed if narrowed.tolist() == known else categories
    return pandas.Categorical.from_codes(np.maximum(codes, -1)[index], categories)


def _as_pandas(frame: Frame, changed: dict[int, Any], specs: Sequence[ColumnSpec]) -> Any:
    """Return the frame as a pandas frame.

    ``changed`` has new cells for some columns, by position.
    """
    import pandas

    def series(cells: Any, index: Any = None) -> Any:
        return pandas.Series(cells, index, cells.dtype)  # An explicit dtype keeps None as None.

    if frame.library == "pandas":
        X = frame.native.copy(deep=False)
        for place, cells in changed.items():
            X.isetitem(place, series(cells, X.index))
        return X
    pairs = enumerate(zip(frame.columns, _specs_of(frame.names, specs), strict=True))
    cells = [changed[place] if place in changed else _for_pandas(*pair) for place, pair in pairs]
    return pandas.DataFrame(dict(enumerate(map(series, cells)))).set_axis(frame.names, axis=1)


def _for_pandas(column: Column, spec: ColumnSpec) -> Any:
    """Return the cells of a Polars or Arrow column as an array for a pandas frame."""
    if spec.kind == "category" and not spec.typed and column.kind in NUMBER_KINDS:
        # If the training frame also had text, the encoder saw these numbers as objects. It then
        # accepts only objects.
        values, index = column.factorise()
        return np.fromiter(values, object, len(values))[index]
    # scikit-learn scales float32 from Polars or Arrow in float64, but not float32 from pandas.
    if column.kind == "float":
        return column.cells().astype(np.float64)
    if column.kind in NUMBER_KINDS:
        return column.numbers(np.float64)
    if spec.kind == "number" and column.kind == "category" and column.holds_numbers:
        return column.cells().astype(np.float64)
    is_time = column.type_name in ("datetime", "duration")
    return np.asarray(column.native) if is_time else column.cells()
