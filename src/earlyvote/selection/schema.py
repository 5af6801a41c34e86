"""Tables of numeric and nominal columns, read as numbers: codes for categories, NaN for missing."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d, validate_data

from earlyvote.arguments import is_auto, is_integer
from earlyvote.inputs.categories import (
    CodedRows,
    cells_of,
    factorise,
    find_codes,
    is_missing,
    split_columns,
)
from earlyvote.inputs.columns import Columns
from earlyvote.inputs.rows import Rows, as_array, is_instance, is_sparse, read_rows

UNSEEN = -1.0
_DECLARE = "Make it all numbers (NaN for missing), or name it in categorical_features."


@dataclass(frozen=True, eq=False)
class Schema:
    columns: Columns
    categories: dict[int, list[Any]]
    """For each nominal column, the values that its codes stand for."""

    @property
    def nominal(self) -> NDArray[np.bool_]:
        return np.isin(np.arange(self.columns.count), list(self.categories))

    def name(self, column: int) -> str:
        return self.columns.names[column] if self.columns.names else f"x{column}"

    def read(self, X: Any) -> Rows:
        _refuse_sparse(X)
        rows = read_rows(X, self.columns)
        coders = {c: partial(_encode, known, c) for c, known in self.categories.items()}
        return CodedRows(rows, coders) if coders else rows

    def read_whole(self, X: Any) -> NDArray[np.float64]:
        rows = self.read(X)
        table = rows.block(0, rows.n_rows, np.float64)
        rows.check_values(table, 0)
        return table


@dataclass(frozen=True, eq=False)
class Training:
    schema: Schema
    X: NDArray[np.float64]
    y: NDArray[np.intp]
    """Class indices."""
    classes: NDArray[Any]


def read_training(estimator: Any, X: Any, y: Any) -> Training:
    """Check a fit's input, and note its columns on the estimator as scikit-learn expects."""
    _refuse_sparse(X)
    is_frame = is_instance(X, "pandas", "DataFrame") or is_instance(X, "polars", "DataFrame")
    X = X if is_frame else as_array(X, 0)
    if len(X.shape) != 2:
        raise ValueError(f"X must be 2-D (rows by columns), but its shape is {X.shape}.")
    for count, what in zip(X.shape, ("sample", "feature"), strict=True):
        if count == 0:
            raise ValueError(
                f"X has 0 {what}(s) (shape={X.shape}) while a minimum of 1 is required."
            )
    validate_data(estimator, X, y, skip_check_array=True)
    classes, y = read_labels(y, X.shape[0])
    names = getattr(estimator, "feature_names_in_", None)
    names = None if names is None else tuple(names)
    columns = Columns(X.shape[1], names, True, type(estimator).__name__)
    declared = estimator.categorical_features
    nominal = _find_nominal(X, is_frame) if is_auto(declared) else check_nominal(declared, columns)
    cells = split_columns(X) if nominal else []
    categories = {column: _list_categories(cells[column]) for column in nominal}
    schema = Schema(columns, categories)
    return Training(schema, schema.read_whole(X), y, classes)


def read_labels(y: Any, n_rows: int) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Give the classes, and each row's index among them."""
    y = column_or_1d(y, warn=True)
    if len(y) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but y has {len(y)} labels.")
    if y.dtype.kind in "fO" and any(is_missing(label) for label in set(y.tolist())):
        raise ValueError("y contains NaN or another missing label. Leave those rows out.")
    if y.dtype.kind == "f" and np.isinf(y).any():
        raise ValueError("y contains infinity, which is not a label.")
    check_classification_targets(y)
    classes, indices = np.unique(y, return_inverse=True)
    return classes, indices


def _list_categories(column: Any) -> list[Any]:
    values, picks = factorise(column)
    present = [values[pick] for pick in dict.fromkeys(picks.tolist())]
    present = [value for value in present if not is_missing(value)]
    try:
        return sorted(present)
    except TypeError:
        return present


def _encode(known: list[Any], column: int, values: list[Any], _: Any) -> NDArray[np.float64]:
    return find_codes(values, known, column, UNSEEN)


def _find_nominal(X: Any, is_frame: bool) -> list[int]:
    if not is_frame and X.dtype.kind not in "OUS":
        return []
    nominal, cells = [], split_columns(X)
    for column, dtype in enumerate(X.dtypes if is_frame else [X.dtype] * X.shape[1]):
        kind = str(dtype).lower()
        if kind.startswith(("categor", "enum")) or (
            (kind.startswith("str") or getattr(dtype, "kind", "") in ("O", "U", "S"))
            and _holds_text(
                cells_of(cells[column]), X.columns[column] if is_frame else column, is_frame
            )
        ):
            nominal.append(column)
    return nominal


def _holds_text(column: NDArray[Any], name: Any, is_frame: bool) -> bool:
    cells = [cell for cell in column.tolist() if not is_missing(cell)]
    texts = {cell for cell in cells if isinstance(cell, str | bytes)}
    if texts and not all(isinstance(cell, str | bytes) for cell in cells):
        raise ValueError(
            f"Column {name!r} mixes numbers with text such as {min(texts)!r}. {_DECLARE}"
        )
    n_numbers = sum(map(_reads_as_number, texts))
    # NumPy turns a whole array to text for one word. In a frame, a few numerals are likely codes.
    if texts and not is_frame and n_numbers == len(texts):
        raise ValueError(f"Column {name!r} holds numbers written as text. {_DECLARE}")
    if n_numbers > max(10, 0.8 * len(texts)):
        message = f"Column {name!r} holds numbers written as text, and is read as categories."
        warnings.warn(f"{message} {_DECLARE}", stacklevel=5)
    return bool(texts) or not cells


def _reads_as_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def check_nominal(declared: Any, columns: Columns) -> list[int]:
    if declared is None:
        return []
    given = [] if isinstance(declared, str) or not np.iterable(declared) else list(declared)
    if len(given) == columns.count and all(isinstance(flag, bool | np.bool_) for flag in given):
        return [column for column, flag in enumerate(given) if flag]
    places = {name: place for place, name in enumerate(columns.names or ())}
    found: list[Any] = [places.get(item) if isinstance(item, str) else item for item in given]
    is_list = np.iterable(declared) and not isinstance(declared, str)
    if not (
        is_list
        and all(is_integer(place) and 0 <= place < columns.count for place in found)
        and len(set(found)) == len(found)
    ):
        raise ValueError(
            'categorical_features must be "auto", None, a mask of True and False, or a list of '
            f"distinct names or positions among X's {columns.count} columns; got {declared!r}."
        )
    return sorted(set(map(int, found)))


def _refuse_sparse(X: Any) -> None:
    if is_sparse(X):
        raise TypeError("Sparse input is not supported here. Pass X.toarray().")
